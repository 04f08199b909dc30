"""Estimation of a session's relative time in the log from its items and its position in the user's history.

Catalogues and seasons change, so a session's items date it even in a log without timestamps. Training and
the next-session features share these formulas.
"""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray

TIME_BIN_COUNT = 12
_PRIOR_WEIGHT = 24
"""Item weight that shrinks a session's estimate towards the middle of the log."""
_BIN_BANDWIDTH = 0.7
"""The standard deviation, in bins, with which a session is spread over the time bins."""
_RELIABLE_SESSION_COUNT = 6
"""From this many sessions, a position in a history has its full weight."""


def estimate_time_from_items(weighted_time_sums: FloatArray, weight_sums: FloatArray) -> FloatArray:
    """Return [session], the shrunken weighted mean of its items' centred relative times.

    Args:
        weighted_time_sums: [session], the sum of its items' weights times their centred relative times.
        weight_sums: [session], the sum of those weights.
    """
    return weighted_time_sums / (weight_sums + _PRIOR_WEIGHT)


def estimate_time_from_position(positions: IntArray, session_counts: IntArray) -> FloatArray:
    """Return [session], a centred time on the scale of item-based estimates with unit standard deviation.

    Args:
        positions: [session], its position in its user's history, from 1.
        session_counts: [session], the number of sessions in that history.
    """
    centred_positions = positions / (session_counts + 1) - 0.5
    times: FloatArray = centred_positions * np.minimum(session_counts, _RELIABLE_SESSION_COUNT) / 2
    return times


def compute_time_bin_weights(relative_times: FloatArray) -> FloatArray:
    """Return float32 [session, TIME_BIN_COUNT], Gaussian weights that sum to 1 for each session.

    Args:
        relative_times: [session], from 0 at the start of the log to 1 at its end.
    """
    distances = relative_times[:, None] * TIME_BIN_COUNT - 0.5 - np.arange(TIME_BIN_COUNT)
    weights = np.exp(-0.5 * np.square(distances / _BIN_BANDWIDTH))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
