"""Order the candidates that a caller supplies, such as search results or a category's items."""

from itertools import chain

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray, compute_offsets
from trailvec.model.paging import validate_k
from trailvec.model.results import RankedLists, Result, UnknownResult
from trailvec.model.retriever import Retriever
from trailvec.ranking.filters import Filters
from trailvec.ranking.supplied_candidates import CandidateQueries


def rank_candidate_ids(
    retriever: Retriever,
    queries: Queries,
    candidate_ids: list[list[str]],
    k: int | None,
    filters: Filters,
    *,
    blend: bool,
    exclude_seen: bool,
) -> list[list[Result]]:
    """Return each query's distinct candidates: the known ones by score, and then the others as supplied.

    Args:
        retriever: The model's retriever.
        queries: The sessions or histories. An empty one gets the order of recent best sellers.
        candidate_ids: The candidates of each query.
        k: The page size, or None for all candidates.
        filters: The filters, with the offset of the page.
        blend: False ranks by the vectors alone.
        exclude_seen: Whether a query's own items are removed from its candidates.
    """
    page = slice(filters.offset, None if k is None else filters.offset + validate_k(k))
    flat_ids = list(chain.from_iterable(candidate_ids))
    offsets = compute_offsets(np.array(list(map(len, candidate_ids)), np.int64))
    candidates = RaggedArray(retriever.id_map.lookup_indices(flat_ids), offsets)
    ranked_lists = rank_candidate_indices(
        retriever, queries, candidates, filters, blend=blend, exclude_seen=exclude_seen
    )
    result_lists = retriever.to_results(ranked_lists)

    unknown_positions = np.flatnonzero(candidates.values < 0)
    if len(unknown_positions):
        unknown_ids = [flat_ids[position] for position in unknown_positions.tolist()]
        retained_ids = _select_unknown_ids(retriever, set(unknown_ids), filters)
        boundaries = np.searchsorted(unknown_positions, offsets).tolist()
        for results, start, stop in zip(result_lists, boundaries, boundaries[1:], strict=False):
            # A list stays in descending order of score, also where the vectors give negative scores.
            score = min(results[-1].score, 0.0) if results else 0.0
            distinct_ids = dict.fromkeys(unknown_ids[start:stop])
            results.extend(
                UnknownResult(item_id, score) for item_id in distinct_ids if item_id in retained_ids
            )
    return [results[page] for results in result_lists]


def rank_candidate_indices(
    retriever: Retriever,
    queries: Queries,
    candidates: RaggedArray,
    filters: Filters,
    *,
    blend: bool = True,
    exclude_seen: bool = False,
    threads: int | None = None,
) -> RankedLists:
    """Return all of each query's known candidates that pass the filters, best first.

    Args:
        retriever: The model's retriever.
        queries: The sessions or histories.
        candidates: A row of item indices for each query, in any order. Repeats and -1 are ignored.
        filters: The filters. Their offset is ignored.
        blend: False ranks by the vectors alone.
        exclude_seen: Whether a query's own items are removed from its candidates.
        threads: The number of ranking threads, or None for the engine's default.
    """
    known_candidates = candidates.filter_values(candidates.values >= 0)
    candidates = Queries(known_candidates).to_baskets().items  # Distinct and ascending.
    # The caller has selected these items, so the stored rules on activity and event counts remove none.
    filters = filters.without_offset()
    filters.active_within = filters.active_within or "off"
    filters.min_events = filters.min_events or 0
    return retriever.rank_queries(
        "recommend",
        CandidateQueries.from_queries(queries, candidates, lists_seen_last=retriever.model.exclude_seen),
        int(candidates.lengths.max(initial=1)),
        ranker=retriever.get_ranker("recommend", blend),
        filters=filters,
        exclude_seen=exclude_seen,
        use_popular_fallback=True,
        threads=threads,
    )


def _select_unknown_ids(retriever: Retriever, item_ids: set[str], filters: Filters) -> set[str]:
    """Return those of the unknown `item_ids` that pass the filters. They have no attributes or events."""
    has_min_score = filters.postprocessor is not None and filters.postprocessor.min_score is not None
    requires_attributes = filters.conditions or filters.same is not None or filters.within_tolerances
    if requires_attributes or has_min_score or filters.min_events:
        return set()
    if filters.allowed is not None:
        item_ids = item_ids.intersection(filters.allowed)
    stored_denied_ids = retriever.model.rules.denied if filters.stored_denied else ()
    return (
        item_ids.difference(filters.denied or (), stored_denied_ids) - retriever.eligibility.unavailable_ids
    )
