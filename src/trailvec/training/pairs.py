"""Generate the seeded (centre, context) pairs of an epoch, one chunk of events at a time.

A pair holds the positions of two events in `PairSource.tokens`. An epoch's pairs are never all in memory.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.settings import Settings
from trailvec.training.kernels.rng import derive_key, generate_random_bits, to_bounded_integer, to_unit_float
from trailvec.training.kernels.workers import map_ranges
from trailvec.training.sequences import TrainingSequences
from trailvec.utils.jit import compile_inline, compile_nonallocating_kernel

WINDOW, BASKET, PREFIX = range(3)
_PAIR_TYPE_CODES = frozendict(window=WINDOW, basket=BASKET, prefix=PREFIX)
_MAX_CHUNK_PAIRS = 1 << 19
_MIN_CHUNK_COUNT = 16
"""Even a small corpus has many chunks, since the learning rate decays between them."""
_SMALL_CHUNK_EVENTS = 64
"""_MIN_CHUNK_COUNT does not shrink a chunk below this."""
_MAX_COUNTING_THREADS = 8
"""Each thread of `count_contexts` holds a count for every item."""


class PairSource(NamedTuple):
    """All that determines an epoch's pairs. The kernels only read it.

    Attributes:
        tokens: int32 [events]. Each event's item index.
        offsets: int64 [sessions + 1]. Where each session starts.
        event_type_codes: uint16 [events], or empty if no setting needs event types.
        event_type_weights: float64 [event types]. The expected number of copies of a pair, by its context.
        conversion_positions: int64, ascending. The positions of the conversion events.
        keep_probabilities: float32 [items]. The probability that subsampling retains an event of the item.
            Empty without subsampling.
        pair_type: WINDOW, BASKET or PREFIX.
        radius: Maximum number of contexts on each side of a centre.
        shrink_window: Whether each centre samples its radius uniformly from 1 to `radius`.
        forward_only: Whether contexts only follow their centre.
        key: Key of the random stream.
        chunk_events: Centre events in one chunk.
        chunk_capacity: Maximum number of pairs in one chunk.
        chunk_count: Chunks in one epoch.
    """

    tokens: IntArray
    offsets: IntArray
    event_type_codes: IntArray
    event_type_weights: FloatArray
    conversion_positions: IntArray
    keep_probabilities: FloatArray
    pair_type: int
    radius: int
    shrink_window: bool
    forward_only: bool
    key: int
    chunk_events: int
    chunk_capacity: int
    chunk_count: int


def build_pair_source(
    sequences: TrainingSequences, settings: Settings, max_chunk_events: int = 1 << 16
) -> PairSource:
    """Return the source of the task's pairs.

    Args:
        sequences: The sessions.
        settings: Supplies the task, the window, `subsample` and `seed`.
        max_chunk_events: Maximum number of centre events in a chunk. It does not affect the pairs.
    """
    keep_probabilities = np.empty(0, np.float32)
    if settings.subsample:
        # word2vec's formula.
        ratio = settings.subsample * sequences.counts.sum() / sequences.counts
        keep_probabilities = (np.sqrt(ratio) + ratio).astype(np.float32)
    pair_type = _PAIR_TYPE_CODES[settings.resolved_task.pair_type]
    max_context_count = 1 if pair_type == PREFIX else 2 * settings.radius
    # A centre may have one more pair, with a conversion event.
    max_pairs_per_event = (max_context_count + 1) * math.ceil(sequences.event_type_weights.max())
    event_count = len(sequences.tokens)
    chunk_events = min(
        max_chunk_events,
        _MAX_CHUNK_PAIRS // max_pairs_per_event,
        max(_SMALL_CHUNK_EVENTS, event_count // _MIN_CHUNK_COUNT),
    )
    chunk_events = max(1, chunk_events)
    return PairSource(
        tokens=sequences.tokens,
        offsets=sequences.offsets,
        event_type_codes=sequences.event_type_codes,
        event_type_weights=sequences.event_type_weights,
        conversion_positions=sequences.conversion_positions,
        keep_probabilities=keep_probabilities,
        pair_type=pair_type,
        radius=settings.radius,
        shrink_window=settings.shrink_window,
        forward_only=settings.forward_only,
        key=derive_key(settings.seed, "pairs"),
        chunk_events=chunk_events,
        chunk_capacity=chunk_events * max_pairs_per_event,
        chunk_count=-(-event_count // chunk_events),
    )


def allocate_pair_buffers(source: PairSource) -> tuple[IntArray, IntArray]:
    """Return one thread's `retained_positions` and `pairs` arguments of `fill_pairs` for `source`."""
    retained_positions = np.empty(source.chunk_events + 2 * source.radius, np.int64)
    pairs = np.empty((2, source.chunk_capacity), np.int64)
    return retained_positions, pairs


def iter_pair_chunks(source: PairSource, epoch: int) -> Iterator[IntArray]:
    """Yield each chunk of `source` in `epoch`, as int64 [pairs, 2] centre and context positions.

    Each chunk overwrites the previous one.
    """
    retained_positions, pairs = allocate_pair_buffers(source)
    for chunk in range(source.chunk_count):
        pair_count = fill_pairs(source, epoch, chunk, retained_positions, pairs)
        yield pairs[:, :pair_count].T


def count_contexts(source: PairSource, item_count: int, thread_count: int) -> IntArray:
    """Return how often each item is a context in the first epoch, as int64 [item_count].

    Args:
        source: Generates the pairs.
        item_count: Number of items.
        thread_count: Maximum number of threads.
    """

    def count_range(start: int, stop: int) -> IntArray:
        counts = np.zeros(item_count, np.int64)
        retained_positions, pairs = allocate_pair_buffers(source)
        for chunk in range(start, stop):
            pair_count = fill_pairs(source, 0, chunk, retained_positions, pairs)
            _count_items_at(source.tokens, pairs[1, :pair_count], counts)
        return counts

    thread_count = min(thread_count, _MAX_COUNTING_THREADS)
    chunks_per_thread = -(-source.chunk_count // thread_count)
    partial_counts = map_ranges(count_range, source.chunk_count, chunks_per_thread, thread_count)
    return sum(partial_counts, np.zeros(item_count, np.int64))


@compile_inline
def _find_lower_bound(sorted_values: IntArray, value: int) -> int:
    """Return the index of the first element that is at least `value`."""
    low = 0
    high = len(sorted_values)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sorted_values[middle] < value else (low, middle)
    return low


@compile_inline
def _is_retained(source: PairSource, key: int, position: int) -> bool:
    """Return whether subsampling retains the event at `position` in the epoch of `key`."""
    if not len(source.keep_probabilities):
        return True
    probability: float = source.keep_probabilities[source.tokens[position]]
    return to_unit_float(generate_random_bits(key, position)) < probability


@compile_inline
def _append_pair(
    source: PairSource, key: int, centre: int, context: int, pairs: IntArray, pair_count: int
) -> int:
    """Append copies of a pair, according to its context's event type. Return the new pair count."""
    if not len(source.event_type_codes):
        pairs[0, np.uint64(pair_count)] = centre
        pairs[1, np.uint64(pair_count)] = context
        return pair_count + 1
    # A weight of 2.5 gives two or three copies with equal probability.
    weight = source.event_type_weights[source.event_type_codes[context]]
    copy_count = int(weight + to_unit_float(generate_random_bits(key + centre, context)))
    for index in range(pair_count, pair_count + copy_count):
        pairs[0, index] = centre
        pairs[1, index] = context
    return pair_count + copy_count


@compile_inline
def _collect_retained_events(
    source: PairSource, key: int, session: int, start: int, stop: int, retained_positions: IntArray
) -> tuple[int, int, int]:
    """List a session's retained events in [start, stop), and up to `radius` more on each side.

    Returns:
        Three indices into `retained_positions`: the start of the list, the end of the centres, and the end
        of the list. The centres, which are the events in [start, stop), begin at index `radius`.
    """
    list_start = source.radius
    position = start - 1
    while position >= source.offsets[session] and list_start > 0:
        if _is_retained(source, key, position):
            list_start -= 1
            retained_positions[list_start] = position
        position -= 1
    list_stop = source.radius
    centres_stop = source.radius
    position = start
    while position < source.offsets[session + 1] and (
        position < stop or list_stop < centres_stop + source.radius
    ):
        if _is_retained(source, key, position):
            retained_positions[list_stop] = position
            list_stop += 1
            centres_stop += position < stop
        position += 1
    return list_start, centres_stop, list_stop


@compile_inline
def _append_basket_pairs(
    source: PairSource, key: int, session: int, centre: int, pairs: IntArray, pair_count: int
) -> int:
    """Pair a centre with its basket's other items, or a sample of 2 * radius. Return the new pair count."""
    start = source.offsets[session]
    size = source.offsets[session + 1] - start
    is_sampled = size - 1 > 2 * source.radius
    for index in range(min(size - 1, 2 * source.radius)):
        if is_sampled:
            bits = generate_random_bits(generate_random_bits(key, centre), index)
            context = centre + 1 + to_bounded_integer(bits, size - 1)
        else:
            context = centre + 1 + index
        # Wrap around the end of the basket.
        context -= size * (context >= start + size)
        if _is_retained(source, key, context):
            pair_count = _append_pair(source, key, centre, context, pairs, pair_count)
    return pair_count


@compile_nonallocating_kernel
def fill_pairs(
    source: PairSource, epoch: int, chunk: int, retained_positions: IntArray, pairs: IntArray
) -> int:
    """Generate the pairs whose centres lie in one chunk, and return their number.

    Args:
        source: The sessions and the pairing rules.
        epoch: Selects the random stream.
        chunk: Index of the chunk.
        retained_positions: int64 [chunk_events + 2 * radius]. Written, as scratch memory.
        pairs: int64 [2, chunk_capacity]. Written: centre positions in row 0, context positions in row 1.
    """
    key = generate_random_bits(source.key, epoch)
    start = chunk * source.chunk_events
    stop = min(start + source.chunk_events, len(source.tokens))
    session = _find_lower_bound(source.offsets, start + 1) - 1
    allows_earlier_context = source.pair_type != PREFIX and not source.forward_only
    pair_count = 0
    while start < stop:
        session_stop = source.offsets[session + 1]
        list_start, centres_stop, list_stop = _collect_retained_events(
            source, key, session, start, stop, retained_positions
        )
        first_conversion = _find_lower_bound(source.conversion_positions, source.offsets[session])
        conversion_count = _find_lower_bound(source.conversion_positions, session_stop) - first_conversion
        for index in range(source.radius, centres_stop):
            centre = retained_positions[index]
            bits = generate_random_bits(key, centre)
            if source.pair_type == BASKET:
                pair_count = _append_basket_pairs(source, key, session, centre, pairs, pair_count)
            else:
                radius = source.radius
                if source.pair_type == PREFIX:
                    radius = 1
                elif source.shrink_window:
                    radius = 1 + to_bounded_integer(bits, source.radius)
                window_start = max(list_start, index - radius * allows_earlier_context)
                # One loop covers both sides and skips the centre, since a CPU cannot predict where each ends.
                for other in range(window_start, min(list_stop - 1, index + radius)):
                    context = retained_positions[np.uint64(other + (other >= index))]
                    pair_count = _append_pair(source, key, centre, context, pairs, pair_count)
            # One random conversion of the session is a context at any distance.
            if conversion_count:
                choice = to_bounded_integer(generate_random_bits(bits, 1), conversion_count)
                conversion = source.conversion_positions[first_conversion + choice]
                if conversion > centre or (conversion < centre and allows_earlier_context):
                    pair_count = _append_pair(source, key, centre, conversion, pairs, pair_count)
        start = session_stop
        session += 1
    return pair_count


@compile_nonallocating_kernel
def _count_items_at(tokens: IntArray, positions: IntArray, counts: IntArray) -> None:
    """Add 1 to `counts` (int64 [items]) for the item at each of `positions` (int64) in `tokens`."""
    for position in positions:
        counts[np.uint32(tokens[np.uint64(position)])] += 1
