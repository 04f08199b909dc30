"""What the three SGNS step kernels share: scratch buffers, row addressing and the logistic loss."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels import simd
from trailvec.training.kernels.algebra import RANGE_8, compute_exp
from trailvec.training.kernels.simd import LANES, SCORE_LANES, VECTOR_BYTES, Address, Vector
from trailvec.training.kernels.tables import allocate_aligned_zeros, round_up
from trailvec.utils.intrinsics import get_row_address
from trailvec.utils.jit import compile_inline

PAIRS_PER_GROUP = SCORE_LANES
"""A group is the pairs that take one step together, one in each lane of a score vector."""
NEGATIVES_PER_TILE = 5
COMPARISONS_PER_TILE = 1 + NEGATIVES_PER_TILE
"""The positive pair, which counts only in the first tile, and the tile's negatives."""

# A group's address list holds the centres, then the contexts, then the negatives.
FIRST_CONTEXT = PAIRS_PER_GROUP
FIRST_NEGATIVE = 2 * PAIRS_PER_GROUP

RANGE_2 = RANGE_8[:2]
RANGE_5 = RANGE_8[:NEGATIVES_PER_TILE]
RANGE_6 = RANGE_8[:COMPARISONS_PER_TILE]
_ADDRESS_BYTES = 8


class StepBuffers(NamedTuple):
    """One thread's scratch memory, which the step kernels overwrite.

    Attributes:
        row_addresses: int64 [4, 16 + padded negatives]. A ring of address lists, for this step and the next.
        old_centres: float32 [8, padded dim]. The centre rows from before this step.
        zero_row: float32 [1, padded dim]. Stands in for missing pairs and skipped negatives. It stays zero.
        zero_row_addresses: int64 [8]. The address of `zero_row` in every lane.
        partial_sums: float32 [6, 4 * LANES]. A tile's dot products, before their lanes are summed.
        step_sizes: float32 [tiles, 48]. Each comparison's update factor, -learning rate * d loss / d score.
        negative_weights: float32 [8]. How many times the negatives count for each pair of the group.
    """

    row_addresses: IntArray
    old_centres: FloatArray
    zero_row: FloatArray
    zero_row_addresses: IntArray
    partial_sums: FloatArray
    step_sizes: FloatArray
    negative_weights: FloatArray


def allocate_step_buffers(table: FloatArray, negative_count: int) -> StepBuffers:
    """Return one thread's buffers for rows as wide as `table`'s and `negative_count` negatives per draw."""
    padded_negative_count = round_up(negative_count, NEGATIVES_PER_TILE)
    tile_count = padded_negative_count // NEGATIVES_PER_TILE
    zero_row = allocate_aligned_zeros(1, table.shape[1])
    return StepBuffers(
        row_addresses=np.full((4, FIRST_NEGATIVE + padded_negative_count), zero_row.ctypes.data, np.int64),
        old_centres=allocate_aligned_zeros(PAIRS_PER_GROUP, table.shape[1]),
        zero_row=zero_row,
        zero_row_addresses=np.full(PAIRS_PER_GROUP, zero_row.ctypes.data, np.int64),
        partial_sums=allocate_aligned_zeros(COMPARISONS_PER_TILE, PAIRS_PER_GROUP * LANES // 2),
        step_sizes=allocate_aligned_zeros(tile_count, COMPARISONS_PER_TILE * PAIRS_PER_GROUP),
        negative_weights=np.ones(PAIRS_PER_GROUP, np.float32),
    )


@compile_inline
def get_address_or_zero_row(table: FloatArray, row: int, buffers: StepBuffers) -> Address:
    """Return the address of `table[row]`, or that of the zero row if `row` is negative."""
    return get_row_address(table, row) if row >= 0 else get_row_address(buffers.zero_row, 0)


@compile_inline
def load_group_addresses(
    inputs: FloatArray,
    contexts: FloatArray,
    pairs: IntArray,
    group: int,
    group_count: int,
    addresses: IntArray,
    buffers: StepBuffers,
) -> None:
    """List and prefetch the rows of the group `pairs[group::group_count]`.

    A group is strided because consecutive pairs often share a row, and their joint step would overshoot.

    Args:
        inputs: The aligned input table.
        contexts: The aligned context table.
        pairs: int32 [pairs, 2]. Centre row and context row.
        group: Index of the group.
        group_count: Number of groups in `pairs`.
        addresses: The group's address list. Its centres and contexts are written.
        buffers: Supplies the zero row, for lanes without a pair.
    """
    lane_count = np.int64(np.uint32(len(pairs) - group - 1) // np.uint32(group_count)) + 1
    # A loop of unknown length is not unrolled, which would spill its addresses.
    for lane in range(lane_count):
        pair = np.uint64(group + lane * group_count)
        centre = get_row_address(inputs, pairs[pair, 0])
        context = get_row_address(contexts, pairs[pair, 1])
        addresses[lane] = centre
        addresses[FIRST_CONTEXT + lane] = context
        # Touching all the rows at once lets their page-table lookups overlap.
        simd.prefetch((centre, context), 0)
    for lane in range(lane_count, PAIRS_PER_GROUP):
        addresses[lane] = addresses[FIRST_CONTEXT + lane] = get_row_address(buffers.zero_row, 0)


@compile_inline
def gather_addresses(addresses: IntArray, start: int, indices: tuple[int, ...]) -> Address:
    """Return the tuple of `addresses[start + index]` for each of `indices`. `addresses` is int64."""
    entries = simd.compute_addresses(addresses.ctypes.data, _ADDRESS_BYTES, indices)
    return simd.load_address(entries, _ADDRESS_BYTES * start)


@compile_inline
def reduce_partial_sums(rows: Address) -> Vector:
    """Return the score vector of the group's pairs from each of `rows` of `StepBuffers.partial_sums`."""
    return simd.add_lane_groups(
        simd.add_adjacent_lanes(simd.load(rows, 0), simd.load(rows, VECTOR_BYTES)),
        simd.add_adjacent_lanes(simd.load(rows, 2 * VECTOR_BYTES), simd.load(rows, 3 * VECTOR_BYTES)),
    )


@compile_inline
def compute_logistic_steps(
    scores: Vector, signs: Vector, mask: Vector, learning_rate: float
) -> tuple[Vector, Vector, Vector]:
    """Differentiate the loss log(1 + exp(sign * score)) in each lane.

    Args:
        scores: Dot products of an input row and a context row.
        signs: -1 for a positive pair and 1 for a negative.
        mask: 1 in the lanes that count and 0 in the others.
        learning_rate: Scales the step sizes.

    Returns:
        The step sizes, a linear term and a log argument. The loss is linear term + log(log argument), a form
        in which several losses can share one logarithm.
    """
    margins = simd.multiply(scores, signs)
    exponentials = compute_exp(simd.multiply(simd.absolute(margins), -1.0))
    log_arguments = simd.fma(exponentials, mask, 1.0)
    sigmoids = simd.divide(simd.select_if_greater(margins, 0.0, 1.0, exponentials), log_arguments)
    step_sizes = simd.multiply(sigmoids, simd.multiply(simd.multiply(mask, signs), -learning_rate))
    linear_terms = simd.multiply(simd.select_if_greater(0.0, margins, 0.0, margins), mask)
    return step_sizes, linear_terms, log_arguments
