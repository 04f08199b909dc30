"""Compute where each item's events lie within their sessions, and within the sequence of all sessions.

All arrays are float32 [items], from 0 to 1, and are smoothed towards the mean over all events.

    item_session_position  the mean position of its events, as a fraction of their session's length
    item_log_position      the mean index of its events' sessions, as a fraction of the session count
    item_exit_rate         the fraction of its events that end their session

Where sessions are long histories without times, these show which items are newer than others.
"""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.tables import NamedArrays
from trailvec.training.statistics import TrainingPeriod, register_learner
from trailvec.utils.jit import compile_kernel

_PRIOR_EVENT_COUNT = 3
"""An item's means are smoothed with this many events at the global mean."""
_ARRAY_NAMES = ("item_session_position", "item_log_position", "item_exit_rate")
_SESSION_POSITION, _LOG_POSITION, _EXITS, _EVENTS = range(4)


@register_learner("positions", for_all_tasks=False)
def compute_item_positions(period: TrainingPeriod) -> NamedArrays:
    """Return the arrays of `period` that the module's docstring describes."""
    sums = _sum_positions(period.sequences.tokens, period.sequences.offsets, period.item_count)
    totals = sums.sum(axis=0)
    sums += _PRIOR_EVENT_COUNT * totals / totals[_EVENTS]
    return {
        name: (sums[:, column] / sums[:, _EVENTS]).astype(np.float32)
        for column, name in enumerate(_ARRAY_NAMES)
    }


@compile_kernel
def _sum_positions(tokens: IntArray, offsets: IntArray, item_count: int) -> FloatArray:
    """Return float64 [items, columns], with the columns that the constants above name."""
    sums = np.zeros((item_count, _EVENTS + 1))
    session_count = len(offsets) - 1
    for session in range(session_count):
        start, stop = offsets[session], offsets[session + 1]
        for position in range(start, stop):
            item = tokens[position]
            sums[item, _SESSION_POSITION] += (position - start + 0.5) / (stop - start)
            sums[item, _LOG_POSITION] += (session + 0.5) / session_count
            sums[item, _EXITS] += position == stop - 1
            sums[item, _EVENTS] += 1
    return sums
