"""Per-item summaries of users' histories, which the history sources and features share.

An occurrence is one distinct item in one session of a history.
"""

from dataclasses import dataclass

import numpy as np

from trailvec.data.queries import MISSING_TIME
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray, compute_offsets
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.memoization import memoize

# A session's weight is a decay to the power of the number of later sessions.
NO_DECAY = 1.0
RECENT_DECAY = 0.85
PREFERENCE_DECAY = 0.7
STATE_DECAY = 0.9
"""The decay of the history vector on which the next-session regression is trained."""
MAX_PROFILE_ITEMS = 150
"""Only this many of a history's highest-weighted items contribute their co-occurring items."""


@dataclass(frozen=True)
class HistoryProfiles:
    """The occurrences of a batch of histories, sorted by query, item and time.

    Attributes:
        items: Row i holds the distinct items of query i, ascending. Each of its values is a profile item.
        occurrence_offsets: [profile item + 1], the range of its occurrences.
        sessions_from_end: [occurrence], the number of later sessions in its query.
        session_sizes: [occurrence], the number of distinct items in its session.
        age_days: [occurrence], the days from its session to its query's last event. NaN if the query lacks
            a time, and None if no query has times.
        occurrence_indices: [event], its occurrence.
        session_counts: [query].
    """

    items: RaggedArray
    occurrence_offsets: IntArray
    sessions_from_end: IntArray
    session_sizes: IntArray
    age_days: FloatArray | None
    occurrence_indices: IntArray
    session_counts: IntArray

    @property
    def occurrence_counts(self) -> IntArray:
        """[profile item], the number of sessions that hold it."""
        return np.diff(self.occurrence_offsets)

    @property
    def first_occurrences(self) -> IntArray:
        """[profile item], the index of its oldest occurrence."""
        return self.occurrence_offsets[:-1]

    @property
    def last_occurrences(self) -> IntArray:
        """[profile item], the index of its newest occurrence."""
        return self.occurrence_offsets[1:] - 1

    def sum_by_item(self, values: FloatArray | BoolArray) -> FloatArray:
        """Return float64 [profile item], the sum of `values` [occurrence] over its occurrences."""
        return np.add.reduceat(values, self.first_occurrences, dtype=np.float64)

    def compute_decayed_frequencies(self, decay: float, weights: FloatArray | float = 1.0) -> FloatArray:
        """Return [profile item], the decayed fraction of its query's sessions that hold it.

        The denominator includes one pseudo-session, which keeps the fraction below 1.

        Args:
            decay: The factor by which a session's weight falls for each later session.
            weights: [occurrence], or one value for all.
        """
        totals = self.session_counts if decay == 1 else (1 - decay**self.session_counts) / (1 - decay)
        sums = self.sum_by_item(weights * decay**self.sessions_from_end)
        frequencies: FloatArray = sums / (totals + 1).repeat(self.items.lengths)
        return frequencies

    def select_top_items(self, weights: FloatArray, max_count: int) -> tuple[RaggedArray, FloatArray]:
        """Return each query's items with the highest positive weights, by item index, and those weights.

        Args:
            weights: [profile item].
            max_count: The maximum number of items per query.
        """
        query_indices = self.items.row_indices
        order = np.lexsort((-weights, query_indices))
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order)) - self.items.offsets[query_indices]
        is_selected = (ranks < max_count) & (weights > 0)
        return self.items.filter_values(is_selected), weights[is_selected]


@memoize
def get_history_profiles(batch: QueryBatch) -> HistoryProfiles:
    """Return the profiles of the queries in `batch`. A query without session numbers is one session.

    The result does not depend on the order of events within a session.
    """
    queries, items = batch.queries, batch.queries.items
    query_indices = items.row_indices
    starts_session = np.diff(query_indices, prepend=-1) != 0
    if queries.session_numbers is not None:
        starts_session |= np.diff(queries.session_numbers, prepend=-1) != 0
    event_sessions = starts_session.cumsum() - 1
    last_sessions = event_sessions[items.offsets[1:] - 1]

    # Sort the events by (query, item), and keep one for each occurrence.
    pair_keys = query_indices << 32 | items.values
    order = np.argsort(pair_keys, kind="stable")
    pair_keys, sessions = pair_keys[order], event_sessions[order]
    starts_occurrence = (np.diff(pair_keys, prepend=-1) != 0) | (np.diff(sessions, prepend=-1) != 0)
    occurrence_indices = np.empty(len(order), np.int64)
    occurrence_indices[order] = starts_occurrence.cumsum() - 1
    pair_keys, sessions = pair_keys[starts_occurrence], sessions[starts_occurrence]
    occurrence_queries = pair_keys >> 32
    occurrence_offsets = np.flatnonzero(np.diff(pair_keys, prepend=-1, append=-1))
    distinct_keys = pair_keys[occurrence_offsets[:-1]]

    age_days = None
    if queries.times is not None:
        session_ends = np.maximum.reduceat(queries.times, np.flatnonzero(starts_session))
        query_ends = np.maximum.reduceat(queries.times, items.offsets[:-1]).astype(float)
        query_ends[np.minimum.reduceat(queries.times, items.offsets[:-1]) == MISSING_TIME] = np.nan
        age_days = (query_ends[occurrence_queries] - session_ends[sessions]) / MICROSECONDS_PER_DAY
    return HistoryProfiles(
        items=RaggedArray(distinct_keys & 0xFFFFFFFF, compute_offsets(np.bincount(distinct_keys >> 32))),
        occurrence_offsets=occurrence_offsets,
        sessions_from_end=last_sessions[occurrence_queries] - sessions,
        session_sizes=np.bincount(sessions)[sessions],
        age_days=age_days,
        occurrence_indices=occurrence_indices,
        session_counts=np.diff(last_sessions, prepend=-1),
    )


@memoize
def compute_preference_weights(batch: QueryBatch) -> tuple[RaggedArray, FloatArray]:
    """Return the items that represent each history in `batch`, and weights that sum to 1 for each."""
    profiles = get_history_profiles(batch)
    decayed_counts = profiles.sum_by_item(PREFERENCE_DECAY**profiles.sessions_from_end)
    items, weights = profiles.select_top_items(np.sqrt(decayed_counts), MAX_PROFILE_ITEMS)
    return items, weights / np.add.reduceat(weights, items.offsets[:-1]).repeat(items.lengths)
