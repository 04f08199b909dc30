"""Products that have several ids, such as sizes. A list holds one id of each, and none of its query's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray
from trailvec.ranking.attributes import AttributeTable, ItemCodes
from trailvec.ranking.filters import Filters
from trailvec.ranking.postprocessing import RankFunction
from trailvec.ranking.search.top_k import TopK, create_empty_top_k
from trailvec.ranking.tables import NamedArrays

PRODUCT_COLUMN = "product"
"""The catalogue's column of codes that the variations of one parent share. Null is an unlisted item."""
PRODUCT_ARRAY = "product_codes"
"""The learned array of codes that the log's ids of one product share, with -1 for other items."""
_DEPTH_FACTOR = 4
"""The first ranking pass requests this many times k items, and each further pass this many times more."""
_MAX_PASS_SLOTS = 1 << 22
"""Queries times depth in one pass, which bounds its memory to about 200 MB."""


class Products(ItemCodes):
    """The product of each item, as its only code.

    Args:
        product_codes: [item], from 0 to the item count.
    """

    def __init__(self, product_codes: IntArray) -> None:
        super().__init__(RaggedArray.from_singletons(product_codes), len(product_codes))

    @classmethod
    def from_model_parts(cls, item_table: pa.Table, arrays: NamedArrays) -> Products | None:
        """Return the products that the catalogue and the log give, or None if each has one id.

        Args:
            item_table: A row for each item, with PRODUCT_COLUMN if the catalogue has parents.
            arrays: The learned arrays, with PRODUCT_ARRAY if the log has several ids for a product.
        """
        groupings = []
        if PRODUCT_COLUMN in item_table.column_names:
            groupings.append(item_table[PRODUCT_COLUMN].fill_null(-1).to_numpy())
        if PRODUCT_ARRAY in arrays:
            learned_codes = arrays[PRODUCT_ARRAY]
            groupings.append(
                np.pad(learned_codes, (0, len(item_table) - len(learned_codes)), constant_values=-1)
            )
        if not groupings:
            return None
        product_codes = merge_groups(groupings)
        return cls(product_codes) if product_codes.max() + 1 < len(product_codes) else None

    def wrap_ranker(
        self, rank: RankFunction, *, exclude_seen: bool, is_distinct: bool = True, fills_slots: bool = False
    ) -> RankFunction:
        """Return `rank` without the ids that repeat a product. The best-ranked id stands for its product.

        Args:
            rank: The function to wrap. It may be called several times for one query.
            exclude_seen: Whether to remove every id of the products in the query.
            is_distinct: Whether to remove the later ids of a listed product.
            fills_slots: Whether removed ids fill the slots that would stay empty, with scores that are
                capped so that the list still descends.
        """

        def rank_products(queries: Queries, k: int, allowed: BoolArray | None) -> TopK:
            item_indices, scores = create_empty_top_k(len(queries), k)
            pending, depth = np.arange(len(queries)), k
            while len(pending):
                depth = min(_DEPTH_FACTOR * depth, len(self.codes))
                is_complete = np.zeros(len(queries), bool)
                batch_size = max(_MAX_PASS_SLOTS // depth, 1)
                for batch in np.split(pending, range(batch_size, len(pending), batch_size)):
                    subset = queries if len(batch) == len(queries) else queries.take_queries(batch)
                    ranked = rank(subset, depth, allowed)
                    is_retained = self._mask_retained_slots(ranked[0], subset, exclude_seen, is_distinct)
                    item_indices[batch], scores[batch] = _compact_slots(ranked, is_retained, k, fills_slots)
                    is_complete[batch] = (is_retained.sum(axis=1) >= k) | (ranked[0][:, -1] < 0)
                pending = pending[~is_complete[pending]] if depth < len(self.codes) else pending[:0]
            return item_indices, scores

        return rank_products

    def _mask_retained_slots(
        self, item_indices: IntArray, queries: Queries, exclude_seen: bool, is_distinct: bool
    ) -> BoolArray:
        """Return bool [query, slot]: the filled slots that repeat no product, as the flags define it."""
        product_codes = self.codes.values
        pair_keys = np.arange(len(queries))[:, None] << 32 | product_codes[item_indices]
        is_retained: BoolArray = item_indices >= 0
        if is_distinct:
            is_first = np.zeros(pair_keys.size, bool)
            filled_positions = np.flatnonzero(is_retained)
            is_first[filled_positions[np.unique(pair_keys[is_retained], return_index=True)[1]]] = True
            is_retained = is_first.reshape(pair_keys.shape)
        if exclude_seen:
            seen_products = RaggedArray(product_codes[queries.items.values], queries.items.offsets)
            is_retained &= ~np.isin(pair_keys, seen_products.pair_keys)
        return is_retained


class ProductRule(NamedTuple):
    """How one batch of queries treats the products that have several ids.

    Attributes:
        products: The model's products.
        exclude_seen: Whether a query's own items, and so their products, are excluded.
        is_relation: Whether the lists are substitutes or complements, which never repeat a product.
    """

    products: Products
    exclude_seen: bool
    is_relation: bool


def wrap_with_list_rules(
    rank: RankFunction, filters: Filters, attributes: AttributeTable, product_rule: ProductRule | None
) -> RankFunction:
    """Return `rank` followed by a query's boosts, minimum score and caps, and by the rule on products.

    Args:
        rank: The function to wrap.
        filters: The query's filters. `same` on the parent column requests variations, and lifts the rule.
            Variations also fill the slots that a `where` leaves empty.
        attributes: The catalogue's attributes.
        product_rule: The rule, or None to treat each id as a product.
    """
    postprocessor = filters.postprocessor
    if product_rule is None or (filters.same is not None and attributes[filters.same].is_parent):
        return postprocessor.wrap_ranker(rank, attributes) if postprocessor else rank
    products, exclude_seen, is_relation = product_rule
    if postprocessor and postprocessor.caps:
        # An id that a cap rejects must not stand for its product, so the caps also remove the repeats.
        if exclude_seen:
            rank = products.wrap_ranker(rank, exclude_seen=True, is_distinct=False)
        return postprocessor.wrap_ranker(rank, attributes, products)
    if postprocessor:
        rank = postprocessor.wrap_ranker(rank, attributes)
    fills_slots = bool(filters.conditions) and not is_relation
    return products.wrap_ranker(rank, exclude_seen=exclude_seen, fills_slots=fills_slots)


def merge_groups(groupings: Sequence[IntArray]) -> IntArray:
    """Return consecutive codes from 0, which two elements share if any grouping links them, even indirectly.

    Args:
        groupings: Arrays of one length, each with a group code for every element, or -1 for no group.
    """
    elements = np.arange(len(groupings[0]))
    representatives = []
    for codes in groupings:
        _, first_elements, inverse = np.unique(codes, return_index=True, return_inverse=True)
        representatives.append(np.where(codes < 0, elements, first_elements[inverse]))
    if len(groupings) == 1:  # This spares a query the import of SciPy.
        return np.unique(representatives[0], return_inverse=True)[1]
    edges = np.tile(elements, len(groupings)), np.concatenate(representatives)
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(elements), len(elements)))
    component_codes: IntArray = connected_components(graph, directed=False)[1]
    return component_codes


def _compact_slots(ranked: TopK, is_retained: BoolArray, k: int, fills_slots: bool) -> TopK:
    """Return k slots: the retained ones in order, followed by the others only if `fills_slots`."""
    item_indices, scores = ranked
    if not fills_slots:
        item_indices, scores = np.where(is_retained, item_indices, -1), np.where(is_retained, scores, -np.inf)
    order = np.lexsort((~is_retained, item_indices < 0), axis=1)[:, :k]
    scores = np.take_along_axis(scores, order, 1)
    return np.take_along_axis(item_indices, order, 1), np.minimum.accumulate(scores, axis=1)
