"""Sort one chunk's pairs into buckets, one for each combination of centre block and context block."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import BoolArray, IntArray
from trailvec.training.kernels import simd
from trailvec.training.kernels.rng import generate_random_bits, to_bounded_integer
from trailvec.training.pairs import PairSource
from trailvec.utils.jit import compile_inline

SLOT_COUNT = 12
"""Sorted chunks that can await training. Chunk c uses slot c % SLOT_COUNT."""
_PAIRS_PER_CACHE_LINE = 8


class PairBuckets(NamedTuple):
    """A ring buffer of sorted chunks, shared by the threads of one epoch.

    Attributes:
        pairs: int32 [slots, chunk capacity, 2]. Centre row and context row, in bucket order.
        packed_pairs: int64 [slots, chunk capacity]. The same memory, with each pair as one number.
        negative_weights: uint8 [slots, chunk capacity]. How many times each pair's negatives count.
        offsets: int64 [slots, 2 * blocks ** 2 + 1]. For b = centre block * blocks + context block, bucket
            b's pairs of weight 0 start at offsets[2 * b], its others at offsets[2 * b + 1], and it ends at
            offsets[2 * b + 2].
        block_count: Number of blocks in each table.
    """

    pairs: IntArray
    packed_pairs: IntArray
    negative_weights: IntArray
    offsets: IntArray
    block_count: int


def allocate_buckets(chunk_capacity: int, block_count: int) -> PairBuckets:
    """Return empty buckets for chunks of up to `chunk_capacity` pairs and tables of `block_count` blocks."""
    packed_pairs = np.empty((SLOT_COUNT, chunk_capacity), np.int64)
    return PairBuckets(
        pairs=packed_pairs.view(np.int32).reshape(SLOT_COUNT, chunk_capacity, 2),
        packed_pairs=packed_pairs,
        negative_weights=np.empty((SLOT_COUNT, chunk_capacity), np.uint8),
        offsets=np.zeros((SLOT_COUNT, 2 * block_count * block_count + 1), np.int64),
        block_count=block_count,
    )


@compile_inline
def assign_negative_weights(
    centres: IntArray, max_run_length: int, key: int, run_starts: IntArray, weights: IntArray
) -> None:
    """Split each centre's pairs into runs, and let one random pair of a run take the negatives for all.

    Args:
        centres: int64 [pairs]. Each pair's centre position.
        max_run_length: Maximum number of pairs in a run.
        key: Key of the random stream.
        run_starts: int32 [more than pairs]. Written, as scratch memory.
        weights: int32 [at least pairs]. Written: the run's length for the chosen pair, and 0 for the others.
    """
    if max_run_length == 1:
        for pair in range(len(centres)):
            weights[pair] = 1
        return
    run_count = 0
    run_length = 0
    previous_centre = -1
    # This loop has no branches, since the CPU could not predict where a run ends.
    for pair in range(len(centres)):
        continues_run = (centres[pair] == previous_centre) & (run_length < max_run_length)
        run_starts[np.uint64(run_count)] = pair
        weights[pair] = 0
        previous_centre = centres[pair]
        run_count = run_count + 1 - continues_run
        run_length = 1 + run_length * continues_run
    run_starts[run_count] = len(centres)
    for run in range(run_count):
        run_length = run_starts[run + 1] - run_starts[run]
        chosen_pair = run_starts[run] + to_bounded_integer(generate_random_bits(key, run), run_length)
        weights[np.uint64(chosen_pair)] = run_length


@compile_inline
def fill_buckets(
    buckets: PairBuckets,
    source: PairSource,
    chunk: int,
    item_locations: IntArray,
    pair_participation: BoolArray,
    centres: IntArray,
    contexts: IntArray,
    weights: IntArray,
) -> None:
    """Write a chunk's pairs to its slot with a counting sort. Unsigned indices avoid numba's sign check.

    Args:
        buckets: The chunk's slot is written.
        source: Supplies each event's item.
        chunk: Index of the chunk.
        item_locations: int64 [items]. Each item's block << 32 | its row.
        pair_participation: bool [2, items], or empty. Written: set for each centre and each context.
        centres: int64 [pairs]. Each pair's centre position. Overwritten.
        contexts: int64 [pairs]. Each pair's context position. Overwritten.
        weights: int32 [at least pairs]. How many times each pair's negatives count.
    """
    tokens = source.tokens
    offsets = buckets.offsets[chunk % SLOT_COUNT]
    sorted_pairs = buckets.packed_pairs[chunk % SLOT_COUNT]
    sorted_weights = buckets.negative_weights[chunk % SLOT_COUNT]
    for item in tokens[chunk * source.chunk_events : (chunk + 1) * source.chunk_events]:
        simd.prefetch(item_locations.ctypes.data, 8 * item)
    if pair_participation.size:
        for pair in range(len(centres)):
            centre_item = np.uint32(tokens[np.uint64(centres[pair])])
            context_item = np.uint32(tokens[np.uint64(contexts[pair])])
            # Writing only when needed keeps these cache lines shared among the cores.
            if not pair_participation[0, centre_item] & pair_participation[1, context_item]:
                pair_participation[0, centre_item] = pair_participation[1, context_item] = True

    # `centres` receives the packed rows, and `contexts` the sort keys. The keys are counted in a loop of
    # their own, since a store to an address that is still being looked up would hold up the later loads.
    for pair in range(len(centres)):
        centre = item_locations[np.uint32(tokens[np.uint64(centres[pair])])]
        context = item_locations[np.uint32(tokens[np.uint64(contexts[pair])])]
        bucket = (centre >> 32) * buckets.block_count + (context >> 32)
        centres[pair] = context << 32 | centre & 0xFFFFFFFF
        contexts[pair] = 2 * bucket + 1 + (weights[pair] > 0)
    for index in range(len(offsets)):
        offsets[index] = 0
    for pair in range(len(centres)):
        offsets[np.uint64(contexts[pair])] += 1
    # Another core last read these cache lines. Reclaiming them in order is far faster than at random.
    for pair in range(0, len(centres), _PAIRS_PER_CACHE_LINE):
        sorted_pairs[pair] = sorted_weights[pair] = 0

    start = 0
    for index in range(len(offsets)):
        pair_count = offsets[index]
        offsets[index] = start
        start += pair_count
    for pair in range(len(centres)):
        packed_pair = centres[pair]
        sort_key = np.uint64(contexts[pair])
        position = offsets[sort_key]
        offsets[sort_key] = position + 1
        weight = weights[pair]
        sorted_pairs[np.uint64(position)] = packed_pair
        sorted_weights[np.uint64(position)] = weight
