"""Candidate sources for one item's substitutes and complements. Similar items use the first two too."""

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import register_source
from trailvec.ranking.content import (
    DESIGN_SIMILARITY,
    EMBEDDING_SIMILARITY,
    MAX_CONTENT_CANDIDATES,
    TRAIT_SIMILARITY,
    TYPE_SIMILARITY,
    WORD_SIMILARITY,
    ContentScorer,
    WeightedQueries,
)
from trailvec.ranking.memoization import memoize_with_lock
from trailvec.ranking.relations import LABEL_MATRICES, has_label_counts, list_cooccurrence_matrices
from trailvec.ranking.sparse import SparseItemMatrix
from trailvec.ranking.tables import RankingTables
from trailvec.ranking.type_counts import get_type_counts

_FIRST_HOP_SIZE = 6
"""The number of an item's co-occurring items whose own co-occurring items become candidates."""
_MAX_TYPE_ITEMS = 300
"""Only this many of a type's most frequent items are considered."""
_PRICE_GAP_WEIGHT = 3.0
"""Among a type's items, a price that differs by a factor of e costs as much as this many of log count."""
_TYPE_SEARCH_WEIGHTS = frozendict(
    {TYPE_SIMILARITY: 2.0, WORD_SIMILARITY: 1.0, TRAIT_SIMILARITY: 0.5, EMBEDDING_SIMILARITY: 1.0}
)
_DESIGN_SEARCH_WEIGHTS = frozendict({DESIGN_SIMILARITY: 1.0, TYPE_SIMILARITY: -0.5})
_MIN_SIMILARITY_FRACTION = 0.25
"""A content search omits the items with less than this fraction of the best one's similarity."""


@register_source("alike", 30, required_arrays=("alike_items",), query_types=("item",))
def find_user_overlap_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the items whose users overlap most with those of the query item."""
    matrix = SparseItemMatrix.from_named_arrays(batch.tables.arrays, "alike")
    return matrix.get_top_items(batch.queries.items.last_values, size)


@register_source("same_company", 60, required_arrays=("company_items",), query_types=("item",))
def find_shared_context_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], items two co-occurrences away, which need never occur with the query."""
    matrix = SparseItemMatrix.from_named_arrays(batch.tables.arrays, "company")
    first_hop = matrix.get_top_items(batch.queries.items.last_values, _FIRST_HOP_SIZE)
    return matrix.get_top_items(first_hop, size // _FIRST_HOP_SIZE).reshape(len(first_hop), -1)


@register_source("described_alike", 40, query_types=())
def find_similar_content_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the frequent or inferred items with the most similar type and words."""
    content = batch.tables.content
    assert content is not None
    has_descriptions = content.has_similarity(WORD_SIMILARITY) or content.has_similarity(EMBEDDING_SIMILARITY)
    if not has_descriptions and (content.product_types.has_types or not content.feature_names):
        return np.full((len(batch.queries), 1), -1)
    return _find_by_content(batch, _TYPE_SEARCH_WEIGHTS, size)


@register_source("same_design", 30, query_types=())
def find_same_design_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the frequent or inferred items of a similar design and another type."""
    if batch.tables.content is None or not batch.tables.content.find_term_matrix(DESIGN_SIMILARITY):
        return np.full((len(batch.queries), 1), -1)
    return _find_by_content(batch, _DESIGN_SEARCH_WEIGHTS, size)


@register_source("same_type", 60, query_types=())
def find_same_type_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, size], popular items of the query item's type, preferring those of a similar price."""
    tables, query_items = batch.tables, batch.queries.items.last_values
    types = tables.product_types
    rows, offsets = types.codes[query_items] + 1, types.items_by_type.offsets
    if not rows.any():
        return np.full((len(rows), 1), -1)
    positions = offsets[rows, None] + np.arange(max(size, _MAX_TYPE_ITEMS))
    items = types.items_by_type.values.take(positions, mode="clip")
    price_gaps = np.abs(types.compute_price_gaps(query_items[:, None], items))
    costs = _PRICE_GAP_WEIGHT * price_gaps - np.log(tables.get_item_values(None)[items])
    is_filled = positions < offsets[rows + 1, None]
    best = np.argpartition(np.where(is_filled, costs, np.inf), size - 1, axis=1)[:, :size]
    return np.take_along_axis(np.where(is_filled, items, -1), best, 1)


@register_source("bought_instead", 40, query_types=())
def find_items_bought_instead(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, slot], the items that were bought after a view of the query item, or of its type."""
    if not has_label_counts(batch.tables.arrays):
        return np.full((len(batch.queries), 1), -1)
    name = LABEL_MATRICES["substitute"]
    matrix = SparseItemMatrix.from_named_arrays(batch.tables.arrays, name)
    return np.hstack(
        [matrix.get_top_items(batch.queries.items.last_values, size), _find_by_type(batch, name, size)]
    )


@register_source("taken_with", 150, query_types=())
def find_cooccurring_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, slot], up to `size` co-occurring items from each co-occurrence matrix."""
    arrays, query_items = batch.tables.arrays, batch.queries.items.last_values
    names = list_cooccurrence_matrices(arrays)
    if has_label_counts(arrays):
        names.append(LABEL_MATRICES["complement"])
    matrices = [SparseItemMatrix.from_named_arrays(arrays, name) for name in names]
    return np.hstack([matrix.get_top_items(query_items, size) for matrix in matrices])


@register_source("taken_with_type", 40, query_types=())
def find_items_bought_with_type(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, slot], the items that were bought most often with those of the query item's type."""
    return _find_by_type(batch, list_cooccurrence_matrices(batch.tables.arrays)[-1], size, skip_own_type=True)


def _find_by_type(batch: QueryBatch, matrix_name: str, size: int, skip_own_type: bool = False) -> IntArray:
    """Return [query, at most size], the items with the highest sums over the query item's type."""
    query_items, types = batch.queries.items.last_values, batch.tables.product_types
    top_items = get_type_counts(batch.tables, matrix_name).top_items
    items = top_items.get_top_items(types.codes[query_items], _MAX_TYPE_ITEMS if skip_own_type else size)
    if not skip_own_type:
        return items
    items = np.where(types.mask_same_type(query_items[:, None], items), -1, items)
    return np.take_along_axis(items, np.argsort(items < 0, axis=1, kind="stable")[:, :size], 1)


def _find_by_content(batch: QueryBatch, weights: frozendict[str, float], size: int) -> IntArray:
    items = batch.queries.items
    item_indices, scorer = _build_content_scorer(batch.tables, weights)
    similarities = scorer(WeightedQueries.from_weights(items, batch.event_weights))
    # Most similarities are 0, and partitioning equal values is slow.
    is_match = similarities > _MIN_SIMILARITY_FRACTION * similarities.max(axis=1, keepdims=True).clip(0)
    query_indices, columns = np.divmod(np.flatnonzero(is_match), is_match.shape[1])
    order = np.lexsort((-similarities[query_indices, columns], query_indices))
    offsets = np.searchsorted(query_indices, np.arange(len(items) + 1))
    matches = SparseItemMatrix.from_components(offsets, item_indices[columns[order]], np.empty(0))
    return matches.get_top_items(np.arange(len(items)), size)


@memoize_with_lock
def _build_content_scorer(
    tables: RankingTables, weights: frozendict[str, float]
) -> tuple[IntArray, ContentScorer]:
    """Return the first MAX_CONTENT_CANDIDATES of the learned and of the inferred items, and their scorer."""
    assert tables.content is not None
    learned_count = len(tables.counts)
    learned_items = np.arange(min(learned_count, MAX_CONTENT_CANDIDATES))
    inferred_items = learned_count + np.arange(min(tables.inferred_count, MAX_CONTENT_CANDIDATES))
    item_indices = np.append(learned_items, inferred_items)
    return item_indices, ContentScorer(tables.content, item_indices, weights)
