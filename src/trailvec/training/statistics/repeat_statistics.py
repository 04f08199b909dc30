"""Compute from users' histories how often each item is repeated, and which items have the same users.

The stored arrays are:

    habit_columns  float32 [items, 7]: the log fraction of users who have the item; three repeat rates (in any
                   later session, in the directly following one, and in each of the next few); and its log
                   fraction of recent occurrences for each of SESSION_DECAYS
    taste          a `SparseItemMatrix` of co-occurrence in one user's history
    sequel         the same for two consecutive sessions of one user
    log_successes  bool [event types]: the target event types, only with the `target` setting

Neither matrix holds a pair that was seen only once.
"""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.ranking.sparse import SparseItemMatrix
from trailvec.ranking.tables import NamedArrays
from trailvec.training.statistics import TrainingPeriod, register_learner
from trailvec.training.statistics.cooccurrence import count_cooccurrences
from trailvec.training.statistics.item_groups import collect_distinct_items, group_counted_sessions_by_user
from trailvec.utils.jit import compile_kernel

MAX_NEIGHBOURS = 200
# Groups with more items than these weigh less.
FULL_WEIGHT_HISTORY_SIZE = 50
FULL_WEIGHT_SESSION_PAIR_SIZE = 20
SESSION_DECAYS = (0.0, 0.5, 0.85)
"""A session weighs decay ** (the number of its user's later sessions)."""
REPEAT_HORIZON = 5
"""In sessions after a user's first with the item."""
_PRIOR_COUNT = 8
"""Pseudo-observations that smooth each rate."""

# The columns of the kernel's result. Each rate is a count of successes over a count of trials.
_USERS = 0
_RETURN_TRIALS, _RETURNS = 1, 2
_NEXT_TRIALS, _NEXT_REPEATS = 3, 4
_HORIZON_TRIALS, _HORIZON_REPEATS = 5, 6
_FIRST_DECAYED_COUNT = 7


@register_learner("habits", for_all_tasks=False)
def compute_repeat_statistics(period: TrainingPeriod) -> NamedArrays:
    """Return the arrays of `period` that the module's docstring describes."""
    histories = group_counted_sessions_by_user(period, include_anonymous=False)
    repeat_columns = _compute_repeat_columns(period, histories)
    by_user = _compute_excess_rates(period, histories, FULL_WEIGHT_HISTORY_SIZE)
    by_pair = _compute_excess_rates(period, _group_session_pairs(histories), FULL_WEIGHT_SESSION_PAIR_SIZE)
    arrays = {
        "habit_columns": repeat_columns,
        **by_user.to_named_arrays("taste"),
        **by_pair.to_named_arrays("sequel"),
    }
    if period.settings.target:
        arrays["log_successes"] = period.corpus.mask_target_event_types(period.settings.target)
    return arrays


def _compute_repeat_columns(period: TrainingPeriod, histories: RaggedArray) -> FloatArray:
    sessions = collect_distinct_items(period, RaggedArray.from_singletons(histories.values))
    counts = _count_repeats(
        sessions.values, sessions.offsets, histories.offsets, period.item_count, np.array(SESSION_DECAYS)
    ).T
    columns = [
        np.log((counts[_USERS] + 0.5) / (len(histories) + 1)),
        _compute_smoothed_rates(counts[_RETURNS], counts[_RETURN_TRIALS]),
        _compute_smoothed_rates(counts[_NEXT_REPEATS], counts[_NEXT_TRIALS]),
        _compute_smoothed_rates(counts[_HORIZON_REPEATS], counts[_HORIZON_TRIALS]),
    ]
    for decayed_counts in counts[_FIRST_DECAYED_COUNT:]:
        columns.append(np.log((decayed_counts + 0.5) / (decayed_counts.sum() + 1)))
    return np.column_stack(columns).astype(np.float32)


def _compute_smoothed_rates(successes: FloatArray, trials: FloatArray) -> FloatArray:
    prior_successes = _PRIOR_COUNT * successes.sum() / max(float(trials.sum()), 1)
    rates: FloatArray = (successes + prior_successes) / (trials + _PRIOR_COUNT)
    return rates


def _group_session_pairs(histories: RaggedArray) -> RaggedArray:
    """Split each history into pairs of sessions, from its end. An odd first session stays single."""
    user_indices = histories.row_indices
    session_indices = np.arange(len(histories.values)) - histories.offsets[user_indices]
    remaining_counts = histories.lengths[user_indices] - session_indices
    starts_pair = (remaining_counts % 2 == 0) | (session_indices == 0)
    return RaggedArray(histories.values, np.append(np.flatnonzero(starts_pair), len(histories.values)))


def _compute_excess_rates(
    period: TrainingPeriod, session_groups: RaggedArray, full_weight_size: int
) -> SparseItemMatrix:
    """Return how much more often than expected each neighbour occurs in the groups that contain an item."""
    counts = count_cooccurrences(
        collect_distinct_items(period, session_groups),
        period.item_count,
        max_neighbours=MAX_NEIGHBOURS,
        min_group_count=2,
        full_weight_size=full_weight_size,
        thread_count=period.settings.thread_count,
    )
    matrix = counts.matrix
    row_items = np.repeat(np.arange(period.item_count), np.diff(matrix.offsets))
    expected_counts = counts.marginals[row_items] * counts.marginals[matrix.items]
    excess_rates = (matrix.values - expected_counts) / (counts.item_weights[row_items] + _PRIOR_COUNT)
    return matrix._replace(values=np.maximum(excess_rates, 0).astype(np.float32))


@compile_kernel
def _count_repeats(
    items: IntArray, session_offsets: IntArray, user_offsets: IntArray, item_count: int, decays: FloatArray
) -> FloatArray:
    """Return float64 [items, columns], with the columns that the constants above name.

    Args:
        items: int32. Each session's distinct items, user by user, oldest session first.
        session_offsets: int64 [sessions + 1]. Each session's range in `items`.
        user_offsets: int64 [users + 1]. Each user's range of sessions.
        item_count: Number of items.
        decays: float64. One decayed count is computed for each.
    """
    counts = np.zeros((item_count, _FIRST_DECAYED_COUNT + len(decays)))
    first_sessions = np.full(item_count, -1)
    last_sessions = np.full(item_count, -1)
    for user in range(len(user_offsets) - 1):
        start = user_offsets[user]
        stop = user_offsets[user + 1]
        for session in range(start, stop):
            later_session_count = stop - 1 - session
            weights = decays**later_session_count
            for item in items[session_offsets[session] : session_offsets[session + 1]]:
                if last_sessions[item] < start:  # The user's first session with the item.
                    first_sessions[item] = session
                    counts[item, _USERS] += 1
                    counts[item, _RETURN_TRIALS] += later_session_count > 0
                    counts[item, _HORIZON_TRIALS] += min(later_session_count, REPEAT_HORIZON)
                else:
                    counts[item, _RETURNS] += last_sessions[item] == first_sessions[item]
                    counts[item, _NEXT_REPEATS] += last_sessions[item] == session - 1
                    counts[item, _HORIZON_REPEATS] += session - first_sessions[item] <= REPEAT_HORIZON
                counts[item, _NEXT_TRIALS] += later_session_count > 0
                for index in range(len(decays)):
                    counts[item, _FIRST_DECAYED_COUNT + index] += weights[index]
                last_sessions[item] = session
    return counts
