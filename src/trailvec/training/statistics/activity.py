"""Compute how long each item has been idle, and whether it is evidently discontinued.

Gaps are measured in bins of equal traffic, not in days, so a closure or a logging outage discontinues
nothing. Bin 0 is the most recent.
"""

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.memory import gather_in_chunks, release_mapped_pages
from trailvec.data.ragged import IntArray, make_read_only
from trailvec.ranking.eligibility import DISCONTINUED_ARRAY, IDLE_SECONDS_ARRAY
from trailvec.ranking.tables import NamedArrays
from trailvec.utils.jit import compile_kernel

BIN_COUNT = 256
"""The log's days are grouped into this many bins of equal traffic."""
RECENT_BIN_COUNT = BIN_COUNT // 4
MIN_IDLE_DAYS = 7
"""No item is discontinued sooner, in calendar days or in days of average traffic."""
MAX_RETURN_FRACTION = 0.001
"""An idle period is long if at most this fraction of the recent events ended a gap as long."""
MIN_GAP_RATIO = 2
"""A long idle period must also exceed this multiple of the item's longest gap."""
REGULAR_MIN_ACTIVE_BINS = 20
REGULAR_MIN_GAP_RATIO = 6
"""An item with REGULAR_MIN_ACTIVE_BINS needs only to be idle for this multiple of its longest gap."""

_END_QUANTILE = 0.9999
"""The log's end is this quantile of the sessions' last times, so a few wrong timestamps do not move it."""
_MICROSECONDS_PER_SECOND = 1_000_000
_MICROSECONDS_PER_DAY = 86_400 * _MICROSECONDS_PER_SECOND
_MAX_AGE_DAYS = 36_500
_NO_TIME = -(2**62)


def compute_item_activity(
    corpus: Corpus, model_indices: IntArray, item_count: int, until: int | None
) -> NamedArrays:
    """Return each item's idle seconds (int64) and discontinued flag (bool), or nothing without times.

    Args:
        corpus: The sessions.
        model_indices: [corpus items]. Each corpus item's index in the model, or -1.
        item_count: Number of items in the model.
        until: Only events before this time, in microseconds, are used. None means all events.
    """
    if corpus.times is None:
        return {}
    times = make_read_only(corpus.times)
    stop_time = np.iinfo(np.int64).max if until is None else until
    stops = corpus.find_session_stops(until)
    last_positions = stops[stops > corpus.offsets[:-1]] - 1
    end_time = int(np.quantile(gather_in_chunks(times, last_positions), _END_QUANTILE, method="higher"))

    # Both are indexed by days before the end. A day belongs to the bin of its middle event.
    daily_counts = _count_daily_events(times, stop_time, end_time)
    day_bins = BIN_COUNT * (daily_counts.cumsum() - daily_counts // 2 - 1).clip(0) // daily_counts.sum()
    tokens = make_read_only(corpus.tokens)
    model_indices = make_read_only(model_indices.astype(np.int32))
    last_times, longest_gaps, active_bin_counts, gap_histogram = _measure_gaps(
        tokens, times, model_indices, stop_time, end_time, day_bins, item_count
    )
    release_mapped_pages()

    idle_microseconds = np.maximum(end_time - last_times, 0)
    idle_days = np.minimum(idle_microseconds // _MICROSECONDS_PER_DAY, _MAX_AGE_DAYS)
    idle_bins = day_bins[idle_days] - day_bins[0]
    gaps_at_least_as_long = gap_histogram[::-1].cumsum()[::-1]
    recent_event_count = daily_counts[day_bins < RECENT_BIN_COUNT].sum()
    min_long_gap = np.count_nonzero(gaps_at_least_as_long > MAX_RETURN_FRACTION * recent_event_count)
    is_regular = active_bin_counts >= REGULAR_MIN_ACTIVE_BINS

    is_discontinued = (idle_bins >= min_long_gap) & (idle_bins > MIN_GAP_RATIO * longest_gaps)
    is_discontinued |= is_regular & (idle_bins > REGULAR_MIN_GAP_RATIO * longest_gaps)
    is_discontinued &= idle_microseconds > MIN_IDLE_DAYS * _MICROSECONDS_PER_DAY
    is_discontinued &= idle_bins > MIN_IDLE_DAYS * BIN_COUNT / np.count_nonzero(daily_counts)
    return {
        IDLE_SECONDS_ARRAY: idle_microseconds // _MICROSECONDS_PER_SECOND,
        DISCONTINUED_ARRAY: is_discontinued,
    }


@compile_kernel
def _count_daily_events(times: IntArray, stop_time: int, end_time: int) -> IntArray:
    """Return the number of `times` before `stop_time`, as int64 [days before `end_time`]."""
    daily_counts = np.zeros(_MAX_AGE_DAYS + 1, np.int64)
    for time in times:
        if time < stop_time:
            daily_counts[min(max(end_time - time, 0) // _MICROSECONDS_PER_DAY, _MAX_AGE_DAYS)] += 1
    return daily_counts


@compile_kernel
def _measure_gaps(
    tokens: IntArray,
    times: IntArray,
    model_indices: IntArray,
    stop_time: int,
    end_time: int,
    day_bins: IntArray,
    item_count: int,
) -> tuple[IntArray, IntArray, IntArray, IntArray]:
    """Measure the gaps between the bins in which each item was active. No argument is written.

    Args:
        tokens: int32 [events]. Corpus item indices.
        times: int64 [events], in microseconds.
        model_indices: int32 [corpus items]. Each item's model index, or -1.
        stop_time: Events at or after it are ignored.
        end_time: The time from which days are counted back.
        day_bins: int64 [days before the end]. Each day's bin.
        item_count: Number of items in the model.

    Returns:
        Each item's last time, longest gap in bins and number of active bins, as int64 [items]; and the number
        of gaps of each length that ended in a recent bin, as int64 [bins].
    """
    last_times = np.full(item_count, _NO_TIME)
    active_bits = np.zeros((item_count, BIN_COUNT // 8), np.uint8)
    for position, time in enumerate(times):
        item = model_indices[tokens[position]]
        if item >= 0 and time < stop_time:
            bin_index = day_bins[min(max(end_time - time, 0) // _MICROSECONDS_PER_DAY, _MAX_AGE_DAYS)]
            active_bits[item, bin_index >> 3] |= 1 << (bin_index & 7)
            last_times[item] = max(last_times[item], time)

    longest_gaps = np.zeros(item_count, np.int64)
    active_bin_counts = np.zeros(item_count, np.int64)
    gap_histogram = np.zeros(BIN_COUNT, np.int64)
    for item in range(item_count):
        newer_bin = -1
        for bin_index in range(BIN_COUNT):
            if active_bits[item, bin_index >> 3] >> (bin_index & 7) & 1:
                if newer_bin >= 0:
                    gap = bin_index - newer_bin
                    longest_gaps[item] = max(longest_gaps[item], gap)
                    gap_histogram[gap] += newer_bin < RECENT_BIN_COUNT
                active_bin_counts[item] += 1
                newer_bin = bin_index
    return last_times, longest_gaps, active_bin_counts, gap_histogram
