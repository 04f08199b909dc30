"""SGNS steps on one pair at a time, each with its own negatives.

A pair's address list holds its centre, its context and then its negatives. In a score vector, lane 0 is the
positive comparison and lanes 1 to 5 are a tile's negatives.
"""

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels import simd
from trailvec.training.kernels.algebra import compute_log, reduce_vectors
from trailvec.training.kernels.simd import FLOAT_BYTES, VECTOR_BYTES, Address, Vector
from trailvec.training.sgns.steps.buffers import (
    NEGATIVES_PER_TILE,
    RANGE_2,
    RANGE_5,
    StepBuffers,
    compute_logistic_steps,
    gather_addresses,
    get_address_or_zero_row,
)
from trailvec.utils.intrinsics import CACHE_LINE_BYTES, get_row_address
from trailvec.utils.jit import compile_inline, compile_nonallocating_kernel

_CENTRE, _CONTEXT, _FIRST_NEGATIVE = range(3)
_PREFETCH_DISTANCE = 2
"""In pairs. It must be less than the four address lists of the ring."""
_TILE_ZEROS = (0.0,) * NEGATIVES_PER_TILE


@compile_inline
def _score_tile(
    centre: Address,
    context: Address,
    negatives: Address,
    old_centre: Address,
    prefetch_rows: Address,
    row_bytes: int,
) -> Vector:
    """Return the centre's unreduced products with the context and five negatives. Copy it to `old_centre`."""
    positive_sum = simd.broadcast(0.0)
    negative_sums = simd.broadcast(_TILE_ZEROS)
    for line in range(0, row_bytes, CACHE_LINE_BYTES):
        simd.prefetch(prefetch_rows, line)
        for part in range(0, CACHE_LINE_BYTES, VECTOR_BYTES):
            centre_values = simd.load(centre, line + part)
            simd.store(old_centre, line + part, centre_values)
            positive_sum = simd.fma(centre_values, simd.load(context, line + part), positive_sum)
            negative_sums = simd.fma(centre_values, simd.load(negatives, line + part), negative_sums)
    return positive_sum, negative_sums


@compile_inline
def _update_centre(
    centre: Address,
    context: Address,
    negatives: Address,
    positive_step: float,
    negative_steps: Vector,
    prefetch_rows: Address,
    row_bytes: int,
) -> None:
    """Add the context and five negatives, each times its step size, to the centre."""
    for line in range(0, row_bytes, CACHE_LINE_BYTES):
        simd.prefetch(prefetch_rows, line)
        for part in range(0, CACHE_LINE_BYTES, VECTOR_BYTES):
            offset = line + part
            negative_values = simd.load(negatives, offset)
            values = simd.fma(positive_step, simd.load(context, offset), simd.load(centre, offset))
            values = simd.fma(negative_steps[4], negative_values[4], values)
            values = simd.fma(negative_steps[3], negative_values[3], values)
            values = simd.fma(negative_steps[2], negative_values[2], values)
            values = simd.fma(negative_steps[1], negative_values[1], values)
            values = simd.fma(negative_steps[0], negative_values[0], values)
            simd.store(centre, offset, values)


@compile_inline
def _add_old_centre(
    target: Address, step_size: float, old_centre: Address, prefetch_row: Address, row_bytes: int
) -> None:
    for line in range(0, row_bytes, CACHE_LINE_BYTES):
        simd.prefetch(prefetch_row, line)
        for part in range(0, CACHE_LINE_BYTES, VECTOR_BYTES):
            simd.add_product_to(target, line + part, step_size, simd.load(old_centre, line + part))


@compile_nonallocating_kernel
def train_with_independent_negatives(
    inputs: FloatArray,
    contexts: FloatArray,
    pairs: IntArray,
    negatives: IntArray,
    learning_rate: float,
    buffers: StepBuffers,
) -> float:
    """Take one step for each pair, against its own row of negatives. Return the summed loss.

    Args:
        inputs: The aligned input table, float32 [rows, padded dim]. Written.
        contexts: The aligned context table, of the same shape. Written.
        pairs: int32 [pairs, 2]. Centre row and context row.
        negatives: int32 [pairs, negatives]. Rows of `contexts`, or -1 for a skipped negative.
        learning_rate: The rate of every step.
        buffers: This thread's scratch memory. Written.
    """
    loss = 0.0
    row_bytes = inputs.strides[0]
    tile_count = len(buffers.step_sizes)
    zeros = simd.broadcast(0.0)
    lanes = simd.get_lane_indices()
    signs = simd.select_if_greater(lanes, 0.0, 1.0, -1.0)
    old_centre = get_row_address(buffers.old_centres, 0)
    # The negative iterations only list the rows of the first pairs.
    for pair in range(-_PREFETCH_DISTANCE, len(pairs)):
        later_pair = pair + _PREFETCH_DISTANCE
        addresses = buffers.row_addresses[pair & 3]
        later_addresses = buffers.row_addresses[later_pair & 3]
        if later_pair < len(pairs):
            later_addresses[_CENTRE] = get_row_address(inputs, pairs[later_pair, 0])
            later_addresses[_CONTEXT] = get_row_address(contexts, pairs[later_pair, 1])
            for index in range(negatives.shape[1]):
                row = negatives[later_pair, index]
                later_addresses[_FIRST_NEGATIVE + index] = get_address_or_zero_row(contexts, row, buffers)
        if pair < 0:
            continue

        for tile in range(tile_count):
            start = _FIRST_NEGATIVE + NEGATIVES_PER_TILE * tile
            positive_sum, negative_sums = _score_tile(
                addresses[_CENTRE],
                addresses[_CONTEXT],
                gather_addresses(addresses, start, RANGE_5),
                old_centre,
                gather_addresses(later_addresses, _CENTRE, RANGE_2),
                row_bytes,
            )
            # Mask the positive after the first tile, the two unused lanes, and skipped negatives.
            mask = simd.select_if_greater(lanes, 0.0 if tile else -1.0, 1.0, 0.0)
            mask = simd.select_if_greater(NEGATIVES_PER_TILE + 1.0, lanes, mask, 0.0)
            zero_row = get_row_address(buffers.zero_row, 0)
            mask = simd.zero_if_equal(addresses[start - 1 :].ctypes.data, zero_row, mask)
            scores = reduce_vectors((positive_sum, *negative_sums, zeros, zeros))
            steps, linear_terms, log_arguments = compute_logistic_steps(scores, signs, mask, learning_rate)
            simd.store(get_row_address(buffers.step_sizes, tile), 0, steps)
            loss += simd.reduce_sum(simd.add(linear_terms, compute_log(log_arguments)))

        for tile in range(tile_count):
            start = _FIRST_NEGATIVE + NEGATIVES_PER_TILE * tile
            tile_steps = get_row_address(buffers.step_sizes, tile)
            negative_steps = simd.load_broadcast(
                simd.compute_addresses(tile_steps, FLOAT_BYTES, RANGE_5), FLOAT_BYTES
            )
            _update_centre(
                addresses[_CENTRE],
                addresses[_CONTEXT],
                gather_addresses(addresses, start, RANGE_5),
                buffers.step_sizes[tile, 0],
                negative_steps,
                gather_addresses(later_addresses, start, RANGE_2),
                row_bytes,
            )

        _add_old_centre(addresses[_CONTEXT], buffers.step_sizes[0, 0], old_centre, old_centre, row_bytes)
        for tile in range(tile_count):
            for lane in range(1, NEGATIVES_PER_TILE + 1):
                entry = _CONTEXT + NEGATIVES_PER_TILE * tile + lane
                # _update_centre has already prefetched the tile's first two negatives.
                prefetch_row = later_addresses[entry] if lane > 2 else old_centre
                step_size = buffers.step_sizes[tile, lane]
                _add_old_centre(addresses[entry], step_size, old_centre, prefetch_row, row_bytes)
    return loss
