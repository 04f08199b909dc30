"""Route each query to the model or to the fallback, under the filters and the stored rules."""

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, RaggedArray
from trailvec.model.paging import validate_k
from trailvec.model.results import RESULT_SOURCES, RankedLists
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.filters import Filters
from trailvec.ranking.postprocessing import RankFunction
from trailvec.ranking.products import ProductRule, wrap_with_list_rules
lazy from trailvec.model.retriever import Retriever


def rank_filtered(
    retriever: Retriever,
    queries: Queries,
    k: int,
    filters: Filters,
    rank_with_model: RankFunction,
    rank_with_fallback: RankFunction,
    *,
    apply_automatic_rules: bool = False,
    product_rule: ProductRule | None = None,
    ranker: RankerConfig | None = None,
    use_popular_fallback: bool = False,
) -> RankedLists:
    """Return the lists under the filters, routing each query to the model or to the fallback.

    Args:
        retriever: The model's retriever.
        queries: The queries, as item indices.
        k: The number of slots, which is limited to the item count.
        filters: The filters, without an offset. They apply in addition to the stored rules.
        rank_with_model: Ranks the queries that have a supported item.
        rank_with_fallback: Ranks the others.
        apply_automatic_rules: Whether to exclude discontinued items, and send low-support queries to the
            fallback.
        product_rule: Limits a list to one id of each product, if set.
        ranker: The model's ranker, which decides the threshold for low support.
        use_popular_fallback: Whether an empty query goes to the fallback, instead of getting an empty list.
    """
    slot_count = min(validate_k(k), len(retriever.id_map))
    item_indices = np.full((len(queries), slot_count), -1)
    scores = np.full((len(queries), slot_count), -np.inf, np.float32)

    query_items = queries.items
    has_items = query_items.lengths > 0
    uses_model = (
        _mask_supported_queries(retriever, query_items, filters, ranker)
        if apply_automatic_rules
        else has_items
    )
    routes = [(uses_model, rank_with_model)]
    if not uses_model.all():
        uses_fallback = ~uses_model & (has_items | use_popular_fallback)
        routes.append((uses_fallback, rank_with_fallback))
    routes = [
        (route_mask, wrap_with_list_rules(rank, filters, retriever.attributes, product_rule))
        for route_mask, rank in routes
    ]

    eligible_mask = retriever.eligibility.mask_eligible_items(filters, apply_automatic_rules)
    groups = filters.group_queries_by_mask(queries, retriever.id_map, retriever.attributes, eligible_mask)
    for group_indices, allowed_mask in groups:
        for route_mask, rank in routes:
            query_indices = group_indices[route_mask[group_indices]]
            if not len(query_indices):
                continue
            batch = queries if len(query_indices) == len(queries) else queries.take_queries(query_indices)
            item_indices[query_indices], scores[query_indices] = rank(batch, slot_count, allowed_mask)

    source_codes = (item_indices >= retriever.learned_count).view(np.int8)
    source_codes[~uses_model] = RESULT_SOURCES.index("fallback")
    return RankedLists(item_indices, scores, source_codes)


def _mask_supported_queries(
    retriever: Retriever, query_items: RaggedArray, filters: Filters, ranker: RankerConfig | None
) -> BoolArray:
    """Return the mask of the queries with an item that is inferred or has sufficient events."""
    min_event_count = retriever.eligibility.get_low_support_threshold(filters, ranker)
    is_supported = retriever.counts[query_items.values] >= min_event_count
    is_supported |= query_items.values >= retriever.learned_count
    supported_items = query_items if is_supported.all() else query_items.filter_values(is_supported)
    return supported_items.lengths > 0
