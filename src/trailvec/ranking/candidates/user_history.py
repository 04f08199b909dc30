"""Candidate sources for a history: the user's previous items, and the items of users who share them."""

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import register_source
from trailvec.ranking.candidates.covisitation import find_top_neighbours
from trailvec.ranking.history_profiles import (
    NO_DECAY,
    RECENT_DECAY,
    compute_preference_weights,
    get_history_profiles,
)
from trailvec.ranking.sparse import SparseItemMatrix


@register_source("taken_before", 150, query_types=("history",), includes_seen=True)
def find_previous_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the items that are most frequent in the history, overall and recently."""
    profiles = get_history_profiles(batch)
    overall_frequencies = profiles.compute_decayed_frequencies(NO_DECAY)
    recent_frequencies = profiles.compute_decayed_frequencies(RECENT_DECAY)
    items, _ = profiles.select_top_items(overall_frequencies + recent_frequencies, size)
    query_indices = items.row_indices
    slots = np.arange(len(items.values)) - items.offsets[query_indices]
    item_indices = np.full((len(items), int(items.lengths.max())), -1)
    item_indices[query_indices, slots] = items.values
    return item_indices


@register_source("same_taste", 50, required_arrays=("taste_values",), query_types=("history",))
def find_user_cooccurrences(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the items that share the most users with the history's items."""
    items, weights = compute_preference_weights(batch)
    matrix = SparseItemMatrix.from_named_arrays(batch.tables.arrays, "taste")
    return find_top_neighbours(*matrix, items.values, items.offsets, weights, size)
