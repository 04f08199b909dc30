"""Count which items are visited near each other, and in which direction.

Item i's neighbours are covisits_items[covisits_offsets[i]:covisits_offsets[i + 1]], strongest first, and
covisits_mass[i] is the weight of all its co-visits. These arrays have a value for each neighbour:

    covisits_shares     its fraction of the item's co-visits, weighted by proximity and recency
    covisits_lately     the same, with a much stronger recency weight
    covisits_successes  the same as the first, among target events; only with the `target` setting
    covisits_follows    the fraction of the item's events that it directly follows
    covisits_precedes   the fraction that it directly precedes
    covisits_skips      the fraction that it follows by two steps
    covisits_forward    log(1 + the number of times that it came later within RADIUS)

Baskets have no order, and so lack the last four.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trailvec.data.ragged import BoolArray, FloatArray, IntArray, compute_offsets
from trailvec.ranking.tables import NamedArrays
from trailvec.training.kernels.simd import prefetch
from trailvec.training.statistics import TrainingPeriod, register_learner
from trailvec.training.statistics.sparse_rows import compute_row_capacities, map_item_ranges
from trailvec.utils.jit import compile_inline, compile_kernel

COLUMN_NAMES = ("shares", "lately", "successes", "follows", "precedes", "skips", "forward")
SHARES, RECENT, TARGETS, FOLLOWS, PRECEDES, SKIPS, FORWARD = range(len(COLUMN_NAMES))

RADIUS = 10
"""In events on each side."""
BACKWARD_WEIGHT = 0.6
"""The weight of an earlier event relative to a later one at the same distance."""
BASKET_PAIR_BUDGET = 300_000_000
MIN_BASKET_NEIGHBOURS = 100
"""Each event of a basket gets an equal part of the pair budget, and at least this many. In a larger basket
it is paired with a strided sample, whose noise changes lists from one version to the next."""
MAX_EVENTS_PER_ITEM = 5000
"""An item's co-visits are counted around at most this many of its newest events."""
RECENT_HALF_LIFE = 0.08
"""As a fraction of all events."""
NEIGHBOURS_PER_SQRT_COUNT = 25
"""An item with n events requests a row of this many times sqrt(n) neighbours."""
MAX_NEIGHBOURS = 300
MIN_NEIGHBOURS = 10
MAX_TOTAL_NEIGHBOURS = 15_000_000

_DISTANCES = np.arange(-RADIUS, RADIUS + 1)
_PROXIMITIES = (np.where(_DISTANCES > 0, 1, BACKWARD_WEIGHT) / np.sqrt(abs(_DISTANCES).clip(1))).astype(
    np.float32
)
"""The weight of a co-visit at each of _DISTANCES."""
_PADDED_COLUMN_COUNT = 8
"""An item's float32 sums then fill half a cache line."""
_MIN_PARTITION_FACTOR = 2
"""A row with more than this multiple of its capacity is partitioned before it is sorted."""
_PREFETCH_DISTANCE = 8
"""In occurrences ahead of the current one."""


class _EventIndex(NamedTuple):
    """The sessions, and an inverted index of each item's newest events.

    Attributes:
        tokens: int32 [events]. Each event's item.
        offsets: int64 [sessions + 1].
        is_target: bool [events], or empty without the `target` setting.
        occurrence_offsets: int64 [items + 1]. Each item's range in the next two arrays.
        positions: int32 or int64. The position of each occurrence, or -1 for an unused element.
        sessions: The session of each occurrence.
        is_basket: Whether the order within a session has no meaning.
        max_basket_neighbours: The number of a basket's items that one event is paired with.
        log_recency: The log of the weight of the newest session divided by that of the oldest.
    """

    tokens: IntArray
    offsets: IntArray
    is_target: BoolArray
    occurrence_offsets: IntArray
    positions: IntArray
    sessions: IntArray
    is_basket: bool
    max_basket_neighbours: int
    log_recency: float


@register_learner("covisits")
def count_covisits(period: TrainingPeriod) -> NamedArrays:
    """Return the `covisits_*` arrays of `period`, which the module's docstring describes."""
    settings = period.settings
    counts = period.sequences.counts
    is_ordered = settings.resolved_task.is_ordered
    index = _build_event_index(period)
    requested = np.minimum(NEIGHBOURS_PER_SQRT_COUNT * np.sqrt(counts), MAX_NEIGHBOURS)
    requested = np.minimum(requested, 2 * RADIUS * counts if is_ordered else period.item_count)
    capacities = compute_row_capacities(requested, MAX_TOTAL_NEIGHBOURS, MIN_NEIGHBOURS)
    columns = [SHARES, RECENT]
    if settings.target:
        columns.append(TARGETS)
    if is_ordered:
        columns += [FOLLOWS, PRECEDES, SKIPS, FORWARD]

    def count_range(start: int, stop: int) -> dict[str, NDArray[Any]]:
        lengths, masses, neighbours, values = _count_rows(index, start, capacities[start:stop])
        # The row lengths become offsets once the ranges are joined.
        arrays = {"offsets": lengths, "mass": masses, "items": neighbours}
        for column in columns:
            # numba cannot read float16, so the two columns that candidate sources scan stay float32.
            dtype = np.float32 if column in (SHARES, TARGETS) else np.float16
            arrays[COLUMN_NAMES[column]] = values[column].astype(dtype)
        return arrays

    ranges = map_item_ranges(count_range, period.item_count, settings.thread_count)
    # Popping frees each column's parts as soon as they are joined.
    arrays = {
        f"covisits_{name}": np.concatenate([part.pop(name) for part in ranges]) for name in list(ranges[0])
    }
    return arrays | {"covisits_offsets": compute_offsets(arrays["covisits_offsets"])}


def _build_event_index(period: TrainingPeriod) -> _EventIndex:
    sequences = period.sequences
    settings = period.settings
    occurrence_offsets = compute_offsets(np.minimum(sequences.counts, MAX_EVENTS_PER_ITEM))
    dtype = np.int32 if len(sequences.tokens) < 2**31 else np.int64
    positions, sessions = np.full((2, occurrence_offsets[-1]), -1, dtype)
    _fill_newest_occurrences(sequences.tokens, sequences.offsets, occurrence_offsets, positions, sessions)
    is_target: BoolArray = np.empty(0, np.bool_)
    if settings.target:
        is_target = period.corpus.mask_target_event_types(settings.target)[sequences.event_type_codes]
    return _EventIndex(
        tokens=sequences.tokens,
        offsets=sequences.offsets,
        is_target=is_target,
        occurrence_offsets=occurrence_offsets,
        positions=positions,
        sessions=sessions,
        is_basket=not settings.resolved_task.is_ordered,
        max_basket_neighbours=max(BASKET_PAIR_BUDGET // len(positions), MIN_BASKET_NEIGHBOURS),
        log_recency=math.log(settings.recency),
    )


@compile_kernel
def _fill_newest_occurrences(
    tokens: IntArray, offsets: IntArray, occurrence_offsets: IntArray, positions: IntArray, sessions: IntArray
) -> None:
    """Write `positions` and `sessions`, filling each item's range from its end. See `_EventIndex`."""
    cursors = occurrence_offsets[1:].copy()
    for session in range(len(offsets) - 2, -1, -1):
        for position in range(offsets[session + 1] - 1, offsets[session] - 1, -1):
            item = tokens[position]
            if cursors[item] > occurrence_offsets[item]:
                cursors[item] -= 1
                positions[cursors[item]] = position
                sessions[cursors[item]] = session


@compile_inline
def _accumulate_window(
    index: _EventIndex,
    centre: int,
    session: int,
    sums: FloatArray,
    touched_items: IntArray,
    touched_count: int,
) -> int:
    """Add the co-visits of one event to `sums`, and return the new `touched_count`.

    Args:
        index: The sessions.
        centre: The event's position.
        session: The event's session.
        sums: float32 [items + 1, 8]. Written. The last row holds the denominators of the fractions.
        touched_items: int32 [items + 1]. Written: the items whose sums are not zero.
        touched_count: The number of those items so far.
    """
    start = index.offsets[session]
    stop = index.offsets[session + 1]
    age = 1 - stop / len(index.tokens)
    weight = np.exp(np.float32(index.log_recency * (0.5 - age)))
    recent_weight = np.exp2(np.float32(-age / RECENT_HALF_LIFE))
    stride = 1
    basket_proximity = np.float32(0)
    if index.is_basket:
        stride = (stop - start - 1) // index.max_basket_neighbours + 1
        # Two items of a large basket say less about each other than two of a small one.
        basket_proximity = np.float32(stride / np.sqrt(max(stop - start - 1, 1)))
        start += (centre + session) % stride
    else:
        start = max(start, centre - RADIUS)
        stop = min(stop, centre + RADIUS + 1)

    sums[-1, FOLLOWS] += weight
    centre_item = np.uint32(index.tokens[centre])
    for position in range(start, stop, stride):
        # Unsigned indices spare numba's test for negative indices.
        item = np.uint32(index.tokens[np.uint64(position)])
        if item == centre_item:
            continue
        touched_items[np.uint64(touched_count)] = item
        touched_count += sums[item, SHARES] == 0
        distance = position - centre
        proximity = basket_proximity if index.is_basket else _PROXIMITIES[np.uint64(RADIUS + distance)]
        sums[item, SHARES] += weight * proximity
        sums[item, RECENT] += recent_weight * proximity
        if len(index.is_target) and index.is_target[position]:
            sums[item, TARGETS] += weight * proximity
        if not index.is_basket:
            sums[item, FOLLOWS] += weight * np.float32(distance == 1)
            sums[item, PRECEDES] += weight * np.float32(distance == -1)
            sums[item, SKIPS] += weight * np.float32(distance == 2)
            sums[item, FORWARD] += np.float32(distance > 0)
    return touched_count


@compile_kernel
def _count_rows(
    index: _EventIndex, first_item: int, capacities: IntArray
) -> tuple[IntArray, FloatArray, IntArray, FloatArray]:
    """Count and select the neighbours of a range of items. No argument is written.

    Args:
        index: The sessions.
        first_item: The first item of the range.
        capacities: int64 [range]. The maximum length of each row.

    Returns:
        The row lengths (int64 [range]), the masses (float32 [range]), the neighbours (int32 [entries]) and
        their values (float32 [columns, entries]).
    """
    item_count = len(index.occurrence_offsets) - 1
    sums = np.zeros((item_count + 1, _PADDED_COLUMN_COUNT), np.float32)
    totals = sums[-1]
    touched_items = np.empty(item_count + 1, np.int32)
    lengths = np.zeros(len(capacities), np.int64)
    masses = np.zeros(len(capacities), np.float32)
    neighbours = np.empty(capacities.sum(), np.int32)
    values = np.empty((len(COLUMN_NAMES), capacities.sum()), np.float32)
    entry_count = 0
    for row in range(len(capacities)):
        item = first_item + row
        touched_count = 0
        for occurrence in range(index.occurrence_offsets[item], index.occurrence_offsets[item + 1]):
            later_occurrence = min(occurrence + _PREFETCH_DISTANCE, len(index.positions) - 1)
            prefetch(index.tokens.ctypes.data, 4 * index.positions[later_occurrence])
            prefetch(index.offsets.ctypes.data, 8 * index.sessions[later_occurrence])
            centre = index.positions[occurrence]
            if centre >= 0:
                session = index.sessions[occurrence]
                touched_count = _accumulate_window(index, centre, session, sums, touched_items, touched_count)

        # Positive floats sort as their bits do. Ties go to the lower index, which is the more frequent item.
        sort_keys = np.empty(touched_count, np.int64)
        for slot in range(touched_count):
            neighbour = touched_items[slot]
            share_bits = np.int64(np.float32(sums[neighbour, SHARES]).view(np.int32))
            sort_keys[slot] = -(share_bits << 32) | neighbour
            for column in range(FOLLOWS):
                totals[column] += sums[neighbour, column]
        lengths[row] = min(touched_count, capacities[row])
        if touched_count > _MIN_PARTITION_FACTOR * lengths[row]:
            sort_keys = np.partition(sort_keys, lengths[row])[: lengths[row]]
        sort_keys.sort()

        masses[row] = totals[SHARES]
        for key in sort_keys[: lengths[row]]:
            neighbour = key & 0xFFFFFFFF
            neighbours[entry_count] = neighbour
            for column in range(FORWARD):
                # A few or old co-visits would give large fractions, so these two totals are smoothed.
                smoothing = 1 if column in (RECENT, TARGETS) else 0
                # The three directional columns share one total: the weight of the item's events.
                total = totals[min(column, FOLLOWS)] + smoothing
                values[column, entry_count] = sums[neighbour, column] / total
            values[FORWARD, entry_count] = np.log1p(sums[neighbour, FORWARD])
            entry_count += 1
        for slot in range(touched_count):
            sums[touched_items[slot]] = 0
        totals[:] = 0
    return lengths, masses, neighbours[:entry_count].copy(), values[:, :entry_count]
