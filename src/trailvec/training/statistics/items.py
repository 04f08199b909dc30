"""Compute each item's sales, age and repeat rate, and record which event properties the log has.

All arrays are float32, with a value for each item unless stated. Ages are fractions of the log's time span.

    sales_ever           the number of target events
    sales_<half-life>    the same with exponential decay, for each of HALF_LIVES
    item_repeat_rate     the smoothed fraction of its events that repeat it within a session
    item_session_length  the smoothed mean of the log lengths of its sessions
    item_age, item_idle  the log ages of its oldest and its newest event
    log_is_timed         [1], present if the log has times
    log_kind_rarity      [event types], log(1 / frequency), present if there are several types
"""

from typing import NamedTuple

import numpy as np

from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, make_read_only
from trailvec.ranking.tables import NamedArrays
from trailvec.training.statistics import TrainingPeriod, register_learner
from trailvec.utils.jit import compile_kernel

HALF_LIVES = frozendict(short=0.01, medium=0.04, long=0.15)
"""As fractions of the log's time span, so that they suit both a week of clicks and a year of orders."""
_PRIOR_EVENT_COUNT = 5
"""An item's means are smoothed with this many events at the global mean."""
_SPAN_QUANTILES = (0.001, 0.9999)
"""The time span lies between these quantiles, so a few wrong timestamps do not stretch it."""
_AGE_OFFSET = 0.002
"""Added to an age so that its logarithm is finite."""
_AGE_STEP_COUNT = 4096
"""The resolution of the lookup table of decay factors."""

# The columns of the kernel's result. One column for each half-life follows _SALES.
_EVENTS, _REPEATS, _LOG_LENGTHS, _MAX_AGE, _MIN_AGE, _SALES, _FIRST_DECAYED_SALES = range(7)


class _Events(NamedTuple):
    """The period's events, as read-only arrays.

    Attributes:
        tokens: int32 [events]. Corpus item indices.
        times: int64 [events], or empty. If empty, a session's last position serves as its time.
        event_type_codes: uint16 [events], or empty.
        starts: int64 [sessions]. Each session's first position.
        stops: int64 [sessions]. The end of each session's events in the period.
        model_indices: int32 [corpus items]. Each item's model index, or -1.
        is_target_type: bool [event types].
    """

    tokens: IntArray
    times: IntArray
    event_type_codes: IntArray
    starts: IntArray
    stops: IntArray
    model_indices: IntArray
    is_target_type: BoolArray


@register_learner("item_statistics")
def compute_item_statistics(period: TrainingPeriod) -> NamedArrays:
    """Return the arrays of `period` that the module's docstring describes."""
    corpus = period.corpus
    times: IntArray = np.empty(0, np.int64) if corpus.times is None else corpus.times
    event_type_codes: IntArray = np.empty(0, np.uint16) if corpus.kinds is None else corpus.kinds
    events = _Events(
        tokens=make_read_only(corpus.tokens),
        times=make_read_only(times),
        event_type_codes=make_read_only(event_type_codes),
        starts=make_read_only(corpus.offsets[:-1]),
        stops=make_read_only(corpus.find_session_stops(period.until)),
        model_indices=make_read_only(period.sequences.corpus_to_model_indices),
        is_target_type=make_read_only(corpus.mask_target_event_types(period.settings.target)),
    )
    last_positions = events.stops[events.stops > events.starts] - 1
    session_times = last_positions if corpus.times is None else corpus.times[last_positions]
    start_time, end_time = np.quantile(session_times, _SPAN_QUANTILES, method="higher")
    time_span = max(end_time - start_time, 1)
    half_lives = np.array([*HALF_LIVES.values()])
    type_counts = np.zeros(max(len(corpus.event_type_names), 1))
    sums = _sum_item_events(events, half_lives, end_time, time_span, period.item_count, type_counts)
    release_mapped_pages()

    arrays = {"sales_ever": sums[:, _SALES]}
    for column, name in enumerate(HALF_LIVES, start=_FIRST_DECAYED_SALES):
        arrays[f"sales_{name}"] = sums[:, column]
    arrays["item_repeat_rate"] = _compute_smoothed_means(sums[:, _REPEATS], sums[:, _EVENTS])
    arrays["item_session_length"] = _compute_smoothed_means(sums[:, _LOG_LENGTHS], sums[:, _EVENTS])
    arrays["item_age"] = np.log(sums[:, _MAX_AGE] + _AGE_OFFSET)
    arrays["item_idle"] = np.log(sums[:, _MIN_AGE] + _AGE_OFFSET)
    if corpus.times is not None:
        arrays["log_is_timed"] = np.ones(1)
    if np.count_nonzero(type_counts) > 1:
        rarities = np.log(type_counts.sum() / np.maximum(type_counts, 1))
        arrays["log_kind_rarity"] = np.where(type_counts > 0, rarities, 0)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def _compute_smoothed_means(totals: FloatArray, event_counts: FloatArray) -> FloatArray:
    prior_total = _PRIOR_EVENT_COUNT * totals.sum() / event_counts.sum()
    means: FloatArray = (totals + prior_total) / (event_counts + _PRIOR_EVENT_COUNT)
    return means


@compile_kernel
def _sum_item_events(
    events: _Events,
    half_lives: FloatArray,
    end_time: int,
    time_span: int,
    item_count: int,
    type_counts: FloatArray,
) -> FloatArray:
    """Return float64 [items, columns], with the columns that the constants above name.

    Args:
        events: The period's events.
        half_lives: float64 [half-lives], as fractions of `time_span`.
        end_time: The time whose age is 0.
        time_span: The duration whose age is 1.
        item_count: Number of items in the model.
        type_counts: float64 [event types] of zeros. Written: the number of events of each type.
    """
    tokens, times, event_type_codes, starts, stops, model_indices, is_target_type = events
    sums = np.zeros((item_count, _FIRST_DECAYED_SALES + len(half_lives)))
    sums[:, _MIN_AGE] = 1
    last_sessions = np.full(item_count, -1)
    decay_factors = 0.5 ** (np.arange(_AGE_STEP_COUNT + 1).reshape(-1, 1) / _AGE_STEP_COUNT / half_lives)
    for session in range(len(starts)):
        log_length = np.log(max(stops[session] - starts[session], 1))
        for position in range(starts[session], stops[session]):
            event_type = event_type_codes[position] if len(event_type_codes) else 0
            type_counts[event_type] += 1
            item = model_indices[tokens[position]]
            if item < 0:
                continue
            time = times[position] if len(times) else stops[session] - 1
            age = min(max(end_time - time, 0) / time_span, 1)
            sums[item, _EVENTS] += 1
            sums[item, _REPEATS] += last_sessions[item] == session
            sums[item, _LOG_LENGTHS] += log_length
            sums[item, _MAX_AGE] = max(sums[item, _MAX_AGE], age)
            sums[item, _MIN_AGE] = min(sums[item, _MIN_AGE], age)
            last_sessions[item] = session
            if is_target_type[event_type]:
                sums[item, _SALES] += 1
                age_step = int(_AGE_STEP_COUNT * age)
                for index in range(len(half_lives)):
                    sums[item, _FIRST_DECAYED_SALES + index] += decay_factors[age_step, index]
    return sums
