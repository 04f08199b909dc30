"""Queries whose candidates come from the caller, such as a page of search results."""

from dataclasses import dataclass, field, fields
from typing import override

from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray
from trailvec.ranking.search.top_k import TopK, assign_slots, create_empty_top_k, sort_top_k


@dataclass(frozen=True)
class CandidateQueries(Queries):
    """Queries that are each ranked over their own candidates only.

    Attributes:
        candidates: Row i holds the distinct item indices of query i's candidates, in ascending order.
        lists_seen_last: Whether a query's own items follow its other candidates. A ranker that was fitted
            without such items would score them highest, although they are never its targets.
    """

    candidates: RaggedArray = field(kw_only=True)
    lists_seen_last: bool = field(kw_only=True)

    @classmethod
    def from_queries(
        cls, queries: Queries, candidates: RaggedArray, lists_seen_last: bool
    ) -> CandidateQueries:
        """Return `queries` with one row of `candidates` for each."""
        event_arrays = {entry.name: getattr(queries, entry.name) for entry in fields(Queries)}
        return cls(**event_arrays, candidates=candidates, lists_seen_last=lists_seen_last)

    @override
    def take_queries(self, query_indices: IntArray) -> CandidateQueries:
        candidates = self.candidates.take_rows(query_indices)
        return self.from_queries(super().take_queries(query_indices), candidates, self.lists_seen_last)


def select_best_candidates(
    candidates: RaggedArray, scores: FloatArray, k: int, allowed: BoolArray | None
) -> TopK:
    """Return the k allowed candidates of each query with the highest scores. Ties keep their order.

    Args:
        candidates: A row of item indices for each query.
        scores: float32 [candidate].
        k: Slots per query.
        allowed: bool [item], the items that may be returned. None allows all.
    """
    if allowed is not None:
        is_allowed = allowed[candidates.values]
        candidates, scores = candidates.filter_values(is_allowed), scores[is_allowed]
    query_indices = candidates.row_indices
    slots, slot_count = assign_slots(query_indices, len(candidates))
    slot_items, slot_scores = create_empty_top_k(len(candidates), max(slot_count, k))
    slot_items[query_indices, slots] = candidates.values
    slot_scores[query_indices, slots] = scores
    return sort_top_k(slot_items, slot_scores, k)
