"""Features of whether a candidate usually occurs earlier or later than its query's items."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.features import register_features
from trailvec.ranking.memoization import memoize
from trailvec.ranking.tables import RankingTables
from trailvec.utils.jit import compile_kernel

_ARRAY_NAMES = ("item_session_position", "item_log_position", "item_exit_rate")
_SESSION_COLUMN, _LOG_COLUMN, _EXIT_COLUMN = range(len(_ARRAY_NAMES))
_FEATURE_NAMES = (
    "session_position",
    "session_position_step_last",
    "session_position_step_mean",
    "log_position_step_last",
    "log_position_step_mean",
    "log_position_gap_last",
    "exit_rate",
)
_POSITION, _STEP, _MEAN_STEP, _LOG_STEP, _MEAN_LOG_STEP, _LOG_GAP, _EXIT_RATE = range(len(_FEATURE_NAMES))


@register_features(*_FEATURE_NAMES, required_arrays=_ARRAY_NAMES, query_types=("session",))
def compute_position_features(candidate_set: CandidateSet) -> FloatArray:
    """Return a candidate's mean positions, and their differences from those of the query's items.

    session_position: Its mean position within a session, from 0 to 1.
    session_position_step_last, session_position_step_mean: That minus the last item's, and the query's mean.
    log_position_step_last, log_position_step_mean: The same for its mean position among the log's sessions.
    log_position_gap_last: The absolute value of `log_position_step_last`.
    exit_rate: The fraction of its events that end their session.
    """
    batch, candidates = candidate_set.batch, candidate_set.candidates
    table, items = _build_position_table(batch.tables), batch.queries.items
    return _compare_positions(table, items.values, items.offsets, candidates.values, candidates.offsets)


@memoize
def _build_position_table(tables: RankingTables) -> FloatArray:
    """Return float32 [item, column], with a column for each of _ARRAY_NAMES."""
    return np.stack([tables.get_item_values(name) for name in _ARRAY_NAMES], axis=1)


@compile_kernel
def _compare_positions(
    table: FloatArray,
    query_items: IntArray,
    query_offsets: IntArray,
    candidates: IntArray,
    candidate_offsets: IntArray,
) -> FloatArray:
    """Return the features of `compute_position_features`."""
    features = np.empty((len(_FEATURE_NAMES), len(candidates)), np.float32)
    for query in range(len(query_offsets) - 1):
        items = query_items[query_offsets[query] : query_offsets[query + 1]]
        mean_session_position = mean_log_position = 0.0
        for item in items:
            mean_session_position += table[item, _SESSION_COLUMN] / len(items)
            mean_log_position += table[item, _LOG_COLUMN] / len(items)
        for index in range(candidate_offsets[query], candidate_offsets[query + 1]):
            candidate = candidates[index]
            session_position, log_position = table[candidate, _SESSION_COLUMN], table[candidate, _LOG_COLUMN]
            features[_POSITION, index] = session_position
            features[_STEP, index] = session_position - table[items[-1], _SESSION_COLUMN]
            features[_MEAN_STEP, index] = session_position - mean_session_position
            features[_LOG_STEP, index] = log_position - table[items[-1], _LOG_COLUMN]
            features[_MEAN_LOG_STEP, index] = log_position - mean_log_position
            features[_LOG_GAP, index] = abs(features[_LOG_STEP, index])
            features[_EXIT_RATE, index] = table[candidate, _EXIT_COLUMN]
    return features
