"""SGNS steps on groups of eight pairs that share their negatives.

Loads and stores limit these loops, so each handles two rows or one cache line at a time and reuses what it
loads. In a score vector, each lane is one pair of the group. `addresses` is the group's address list, and
`next_addresses` that of the next group, whose rows are prefetched.
"""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels import simd
from trailvec.training.kernels.algebra import CELL_COLUMNS, CELL_ROWS, CELL_ZEROS, compute_log
from trailvec.training.kernels.simd import FLOAT_BYTES, SCORE_BYTES, VECTOR_BYTES, Address
from trailvec.training.sgns.steps.buffers import (
    FIRST_CONTEXT,
    FIRST_NEGATIVE,
    NEGATIVES_PER_TILE,
    PAIRS_PER_GROUP,
    RANGE_2,
    RANGE_5,
    RANGE_6,
    StepBuffers,
    compute_logistic_steps,
    gather_addresses,
    get_address_or_zero_row,
    load_group_addresses,
    reduce_partial_sums,
)
from trailvec.utils.intrinsics import CACHE_LINE_BYTES, get_row_address
from trailvec.utils.jit import compile_inline, compile_nonallocating_kernel

_COMPARISON_SIGNS = (-1.0,) + (1.0,) * NEGATIVES_PER_TILE
# An element for each of a tile's negatives with each of two centres.
_NEGATIVES_TWICE = CELL_ROWS[: 2 * NEGATIVES_PER_TILE]
_ZEROS_TWICE = CELL_ZEROS[: 2 * NEGATIVES_PER_TILE]
# An element for each vector (part) of one cache line of each of a tile's negatives.
_PARTS_PER_LINE = CACHE_LINE_BYTES // VECTOR_BYTES
_PARTS = RANGE_2[:_PARTS_PER_LINE]
_LINE_NEGATIVES = tuple(negative for negative in RANGE_5 for _ in _PARTS)
_LINE_PARTS = _PARTS * NEGATIVES_PER_TILE
_LINE_ZEROS = CELL_ZEROS[: len(_LINE_NEGATIVES)]


@compile_inline
def _load_negative_addresses(
    contexts: FloatArray, negatives: IntArray, addresses: IntArray, buffers: StepBuffers
) -> None:
    """Write the addresses of one draw's negatives to the address list, and prefetch them."""
    for index in range(len(negatives)):
        addresses[FIRST_NEGATIVE + index] = get_address_or_zero_row(contexts, negatives[index], buffers)
        simd.prefetch(addresses[FIRST_NEGATIVE + index], 0)


@compile_inline
def _get_partial_sum_addresses(buffers: StepBuffers) -> Address:
    """Return the address of each comparison's row of partial sums."""
    partial_sums = buffers.partial_sums
    return simd.compute_addresses(get_row_address(partial_sums, 0), partial_sums.strides[0], RANGE_6)


@compile_inline
def _score_tile(
    buffers: StepBuffers, addresses: IntArray, next_addresses: IntArray, tile: int, row_bytes: int
) -> None:
    """Fill `partial_sums`, and copy the centres to `old_centres` in the order of `_update_contexts`."""
    negatives = gather_addresses(addresses, FIRST_NEGATIVE + NEGATIVES_PER_TILE * tile, _NEGATIVES_TWICE)
    for pair in range(0, PAIRS_PER_GROUP, 2):
        centres = gather_addresses(addresses, pair, RANGE_2)
        contexts = gather_addresses(addresses, FIRST_CONTEXT + pair, RANGE_2)
        next_centres = gather_addresses(next_addresses, pair, RANGE_2)
        first_copy = get_row_address(buffers.old_centres, 0) + CACHE_LINE_BYTES * pair
        copies = simd.compute_addresses(first_copy, CACHE_LINE_BYTES, RANGE_2)
        positive_sums = simd.broadcast((0.0, 0.0))
        negative_sums = simd.broadcast(_ZEROS_TWICE)
        for line in range(0, row_bytes, CACHE_LINE_BYTES):
            simd.prefetch(next_centres, line)
            for part in range(0, CACHE_LINE_BYTES, VECTOR_BYTES):
                values = simd.load(centres, line + part)
                simd.store(copies, PAIRS_PER_GROUP * line + part, values)
                positive_sums = simd.fma_load(contexts, line + part, values, positive_sums)
                # On tuples, + concatenates: this repeats the two centres for each negative.
                repeated_values = values + values + values + values + values
                negative_sums = simd.fma_load(negatives, line + part, repeated_values, negative_sums)
        sums = positive_sums + negative_sums
        partial_sums = simd.add_adjacent_lanes(sums[::2], sums[1::2])
        simd.store(_get_partial_sum_addresses(buffers), VECTOR_BYTES * pair // 2, partial_sums)


@compile_inline
def _compute_step_sizes(
    buffers: StepBuffers, addresses: IntArray, tile: int, skip_collisions: bool, learning_rate: float
) -> float:
    """Fill `step_sizes[tile]` from `partial_sums`, and return the tile's loss.

    The six comparisons are interleaved, since each is one long chain of dependent operations.
    """
    scores = reduce_partial_sums(_get_partial_sum_addresses(buffers))

    negatives = gather_addresses(addresses, FIRST_NEGATIVE + NEGATIVES_PER_TILE * tile, RANGE_5)
    zero_rows = buffers.zero_row_addresses.ctypes.data
    excluded_rows = addresses[FIRST_CONTEXT:].ctypes.data if skip_collisions else zero_rows
    pair_mask = simd.zero_if_equal(addresses.ctypes.data, get_row_address(buffers.zero_row, 0), 1.0)
    negative_masks = simd.zero_if_equal(excluded_rows, negatives, pair_mask)
    negative_masks = simd.zero_if_equal(zero_rows, negatives, negative_masks)
    masks = (simd.multiply(pair_mask, 0.0 if tile else 1.0), *negative_masks)

    steps, terms, arguments = compute_logistic_steps(scores, _COMPARISON_SIGNS, masks, learning_rate)
    weights = simd.load_scores(buffers.negative_weights.ctypes.data, 0)
    weighted_steps = (steps[0], *simd.multiply(steps[1:], weights))
    step_addresses = simd.compute_addresses(get_row_address(buffers.step_sizes, tile), SCORE_BYTES, RANGE_6)
    simd.store(step_addresses, 0, weighted_steps)

    # The five negatives share one logarithm.
    negative_term = simd.add(simd.add(terms[1], terms[2]), simd.add(terms[3], terms[4]))
    negative_term = simd.add(negative_term, terms[5])
    negative_argument = simd.multiply(
        simd.multiply(arguments[1], arguments[2]), simd.multiply(arguments[3], arguments[4])
    )
    negative_argument = simd.multiply(negative_argument, arguments[5])
    logarithms = compute_log((arguments[0], negative_argument))
    positive_losses, negative_losses = simd.add((terms[0], negative_term), logarithms)
    loss: float = simd.reduce_sum(simd.fma(negative_losses, weights, positive_losses))
    return loss


@compile_inline
def _update_centres(
    buffers: StepBuffers, addresses: IntArray, next_addresses: IntArray, tile: int, row_bytes: int
) -> None:
    """Add each centre's context and the tile's negatives, each times its step size, to the centre."""
    negatives = gather_addresses(addresses, FIRST_NEGATIVE + NEGATIVES_PER_TILE * tile, RANGE_5)
    for pair in range(0, PAIRS_PER_GROUP, 2):
        centres = gather_addresses(addresses, pair, RANGE_2)
        contexts = gather_addresses(addresses, FIRST_CONTEXT + pair, RANGE_2)
        next_contexts = gather_addresses(next_addresses, FIRST_CONTEXT + pair, RANGE_2)
        first_step = get_row_address(buffers.step_sizes, tile) + FLOAT_BYTES * pair
        comparisons = simd.compute_addresses(first_step, SCORE_BYTES, CELL_ROWS)
        # Element 2 * comparison + i is the step size for centre i.
        steps = simd.load_broadcast(simd.compute_addresses(comparisons, FLOAT_BYTES, CELL_COLUMNS), 0)
        for line in range(0, row_bytes, CACHE_LINE_BYTES):
            simd.prefetch(next_contexts, line)
            for part in range(0, CACHE_LINE_BYTES, VECTOR_BYTES):
                offset = line + part
                deltas = simd.multiply(steps[:2], simd.load(contexts, offset))
                deltas = simd.fma_load(negatives[0], offset, steps[2:4], deltas)
                deltas = simd.fma_load(negatives[1], offset, steps[4:6], deltas)
                deltas = simd.fma_load(negatives[2], offset, steps[6:8], deltas)
                deltas = simd.fma_load(negatives[3], offset, steps[8:10], deltas)
                deltas = simd.fma_load(negatives[4], offset, steps[10:], deltas)
                simd.add_to(centres, offset, deltas)


@compile_inline
def _update_contexts(
    buffers: StepBuffers, addresses: IntArray, next_addresses: IntArray, tile: int, row_bytes: int
) -> None:
    """Add the old centres, each times its step size, to their contexts and to the tile's negatives."""
    start = FIRST_NEGATIVE + NEGATIVES_PER_TILE * tile
    negative_rows = gather_addresses(addresses, start, _LINE_NEGATIVES)
    negatives = simd.compute_addresses(negative_rows, VECTOR_BYTES, _LINE_PARTS)
    positive_steps = get_row_address(buffers.step_sizes, tile)
    negative_steps = simd.compute_addresses(positive_steps + SCORE_BYTES, SCORE_BYTES, _LINE_NEGATIVES)
    for line in range(0, row_bytes, CACHE_LINE_BYTES):
        simd.prefetch(gather_addresses(next_addresses, start, RANGE_5), line)
        deltas = simd.broadcast(_LINE_ZEROS)
        # With the constant PAIRS_PER_GROUP, the compiler would unroll this loop and run out of registers.
        for pair in range(len(buffers.old_centres)):
            copy = get_row_address(buffers.old_centres, 0) + PAIRS_PER_GROUP * line + CACHE_LINE_BYTES * pair
            centre_values = simd.load(simd.compute_addresses(copy, VECTOR_BYTES, _LINE_PARTS), 0)
            deltas = simd.fma_broadcast(negative_steps, FLOAT_BYTES * pair, centre_values, deltas)
            context = simd.compute_addresses(addresses[FIRST_CONTEXT + pair], VECTOR_BYTES, _PARTS)
            positive_step = simd.load_broadcast(positive_steps, FLOAT_BYTES * pair)
            simd.add_product_to(context, line, positive_step, centre_values[:_PARTS_PER_LINE])
        simd.add_to(negatives, line, deltas)


@compile_nonallocating_kernel
def train_with_shared_negatives(
    inputs: FloatArray,
    contexts: FloatArray,
    pairs: IntArray,
    negative_weights: IntArray,
    negatives: IntArray,
    skip_collisions: bool,
    learning_rate: float,
    buffers: StepBuffers,
) -> float:
    """Take one step for each group of eight pairs, against the group's negatives. Return the summed loss.

    Args:
        inputs: The aligned input table, float32 [rows, padded dim]. Written.
        contexts: The aligned context table, of the same shape. Written.
        pairs: int32 [pairs, 2]. Centre row and context row.
        negative_weights: uint8 [at least pairs]. How many times each pair's negatives count.
        negatives: int32 [draws, negatives]. Rows of `contexts`, or -1 for a skipped negative. Each draw
            serves an equal run of consecutive groups.
        skip_collisions: Whether a negative is ignored for a pair whose context it equals.
        learning_rate: The rate of every step.
        buffers: This thread's scratch memory. Written.
    """
    loss = 0.0
    row_bytes = inputs.strides[0]
    group_count = -(-len(pairs) // PAIRS_PER_GROUP)
    tile_count = len(buffers.step_sizes)
    # Iteration -1 only lists the rows of the first group.
    for group in range(-1, group_count):
        addresses = buffers.row_addresses[group & 1]
        next_addresses = buffers.row_addresses[(group + 1) & 1]
        if group + 1 < group_count:
            draw = np.uint32((group + 1) * len(negatives)) // np.uint32(group_count)
            load_group_addresses(inputs, contexts, pairs, group + 1, group_count, next_addresses, buffers)
            _load_negative_addresses(contexts, negatives[draw], next_addresses, buffers)
        if group < 0:
            continue
        for lane in range(PAIRS_PER_GROUP):
            pair = min(group + lane * group_count, len(pairs) - 1)
            buffers.negative_weights[lane] = negative_weights[np.uint64(pair)]
        for tile in range(tile_count):
            _score_tile(buffers, addresses, next_addresses, tile, row_bytes)
            loss += _compute_step_sizes(buffers, addresses, tile, skip_collisions, learning_rate)
        for tile in range(tile_count):
            _update_centres(buffers, addresses, next_addresses, tile, row_bytes)
        for tile in range(tile_count):
            _update_contexts(buffers, addresses, next_addresses, tile, row_bytes)
    return loss
