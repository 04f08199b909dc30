"""Candidate sources of the items with the highest score under the linear item-to-item model."""

from trailvec.data.ragged import IntArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import register_source
from trailvec.ranking.ease import (
    EASE_ARRAY_NAMES,
    compute_history_scores,
    compute_session_scores,
    select_top_items,
)


@register_source("ease", 50, required_arrays=EASE_ARRAY_NAMES, query_types=("session", "basket"))
def find_session_ease_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, size], the items that best complete a session or a basket."""
    return select_top_items(batch, compute_session_scores(batch), size)


@register_source("history_ease", 50, required_arrays=EASE_ARRAY_NAMES, query_types=("history",))
def find_history_ease_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, size], the items that best complete a user's history."""
    return select_top_items(batch, compute_history_scores(batch), size)
