"""SGNS steps on groups of positive pairs alone. Another pair of the same centre takes their negatives."""

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels import simd
from trailvec.training.kernels.algebra import RANGE_8, compute_log, reduce_vectors
from trailvec.training.kernels.simd import FLOAT_BYTES, VECTOR_BYTES, Address, Vector
from trailvec.training.sgns.steps.buffers import (
    FIRST_CONTEXT,
    PAIRS_PER_GROUP,
    RANGE_2,
    StepBuffers,
    compute_logistic_steps,
    gather_addresses,
    load_group_addresses,
)
from trailvec.utils.intrinsics import CACHE_LINE_BYTES, get_row_address
from trailvec.utils.jit import compile_inline, compile_nonallocating_kernel

_GROUP_ZEROS = (0.0,) * PAIRS_PER_GROUP
_RANGE_4 = RANGE_8[:4]
_GROUPS_PER_LOGARITHM = 64
"""Groups whose losses share one logarithm. Each factor is at most 2, so their product stays finite."""


@compile_inline
def _get_copy_addresses(buffers: StepBuffers, line: int, first_pair: int, pairs: tuple[int, ...]) -> Address:
    """Return where `old_centres` holds the cache line at byte `line` of the centres `first_pair + pairs`."""
    first_copy = (
        get_row_address(buffers.old_centres, 0) + PAIRS_PER_GROUP * line + CACHE_LINE_BYTES * first_pair
    )
    return simd.compute_addresses(first_copy, CACHE_LINE_BYTES, pairs)


@compile_inline
def _score_group(
    buffers: StepBuffers, addresses: IntArray, next_addresses: IntArray, row_bytes: int
) -> Vector:
    """Return each pair's dot product. Copy the centres to `old_centres`, and prefetch the next group's."""
    centres = gather_addresses(addresses, 0, RANGE_8)
    sums = simd.broadcast(_GROUP_ZEROS)
    for line in range(0, row_bytes, CACHE_LINE_BYTES):
        simd.prefetch(gather_addresses(next_addresses, 0, RANGE_8), line)
        for part in range(0, CACHE_LINE_BYTES, VECTOR_BYTES):
            centre_values = simd.load(centres, line + part)
            contexts = gather_addresses(addresses, FIRST_CONTEXT, RANGE_8)
            sums = simd.fma_load(contexts, line + part, centre_values, sums)
            simd.store(_get_copy_addresses(buffers, line, 0, RANGE_8), part, centre_values)
    return reduce_vectors(sums)


@compile_inline
def _update_group(
    buffers: StepBuffers, addresses: IntArray, next_addresses: IntArray, row_bytes: int
) -> None:
    """Update the centres and then the contexts, and prefetch the next group's contexts.

    Each loop takes half of the group, so that the addresses that it writes stay in registers.
    """
    step_sizes = simd.compute_addresses(get_row_address(buffers.step_sizes, 0), FLOAT_BYTES, _RANGE_4)
    for pair in range(0, PAIRS_PER_GROUP, len(_RANGE_4)):
        centres = gather_addresses(addresses, pair, _RANGE_4)
        contexts = gather_addresses(addresses, FIRST_CONTEXT + pair, _RANGE_4)
        next_contexts = gather_addresses(next_addresses, FIRST_CONTEXT + pair, RANGE_2)
        factors = simd.load_broadcast(step_sizes, FLOAT_BYTES * pair)
        for line in range(0, row_bytes, CACHE_LINE_BYTES):
            simd.prefetch(next_contexts, line)
            for part in range(0, CACHE_LINE_BYTES, VECTOR_BYTES):
                simd.add_scaled_to(centres, line + part, factors, contexts)
    for pair in range(0, PAIRS_PER_GROUP, len(_RANGE_4)):
        contexts = gather_addresses(addresses, FIRST_CONTEXT + pair, _RANGE_4)
        next_contexts = gather_addresses(next_addresses, FIRST_CONTEXT + pair + 2, RANGE_2)
        factors = simd.load_broadcast(step_sizes, FLOAT_BYTES * pair)
        for line in range(0, row_bytes, CACHE_LINE_BYTES):
            simd.prefetch(next_contexts, line)
            copies = _get_copy_addresses(buffers, line, pair, _RANGE_4)
            for part in range(0, CACHE_LINE_BYTES, VECTOR_BYTES):
                simd.add_product_to(contexts, line + part, factors, simd.load(copies, part))


@compile_nonallocating_kernel
def train_positive_pairs(
    inputs: FloatArray, contexts: FloatArray, pairs: IntArray, learning_rate: float, buffers: StepBuffers
) -> float:
    """Take one step for each group of eight pairs, with no negatives. Return the summed loss.

    Args:
        inputs: The aligned input table, float32 [rows, padded dim]. Written.
        contexts: The aligned context table, of the same shape. Written.
        pairs: int32 [pairs, 2]. Centre row and context row.
        learning_rate: The rate of every step.
        buffers: This thread's scratch memory. Written.
    """
    loss = 0.0
    zeros = simd.multiply(simd.get_lane_indices(), 0.0)
    linear_sums = zeros
    log_products = simd.add(zeros, 1.0)
    row_bytes = inputs.strides[0]
    group_count = -(-len(pairs) // PAIRS_PER_GROUP)
    # Iteration -1 only lists the rows of the first group.
    for group in range(-1, group_count):
        addresses = buffers.row_addresses[group & 1]
        next_addresses = buffers.row_addresses[(group + 1) & 1]
        if group + 1 < group_count:
            load_group_addresses(inputs, contexts, pairs, group + 1, group_count, next_addresses, buffers)
        if group < 0:
            continue
        pair_mask = simd.zero_if_equal(addresses.ctypes.data, get_row_address(buffers.zero_row, 0), 1.0)
        scores = _score_group(buffers, addresses, next_addresses, row_bytes)
        step_sizes, linear_terms, log_arguments = compute_logistic_steps(
            scores, -1.0, pair_mask, learning_rate
        )
        simd.store(get_row_address(buffers.step_sizes, 0), 0, step_sizes)
        linear_sums = simd.add(linear_sums, linear_terms)
        log_products = simd.multiply(log_products, log_arguments)
        _update_group(buffers, addresses, next_addresses, row_bytes)
        if (group + 1) % _GROUPS_PER_LOGARITHM == 0 or group + 1 == group_count:
            loss += simd.reduce_sum(simd.add(linear_sums, compute_log(log_products)))
            linear_sums = zeros
            log_products = simd.add(zeros, 1.0)
    return loss
