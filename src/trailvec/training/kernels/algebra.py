"""Inline arithmetic on float32 rows that are given by their byte addresses.

`row_bytes` is always a row's length in bytes, and a multiple of the cache line size.
"""

from trailvec.training.kernels import simd
from trailvec.training.kernels.simd import FLOAT_BYTES, VECTOR_BYTES, Address, Vector
from trailvec.utils.intrinsics import CACHE_LINE_BYTES
from trailvec.utils.jit import compile_inline

RANGE_8 = (0, 1, 2, 3, 4, 5, 6, 7)
"""Indices as a tuple, which makes a `simd` operation apply once for each."""

TILE_ROWS = 6
# A register tile holds TILE_ROWS x 2 vectors, its cells. These tuples have an element for each cell.
CELL_ROWS = tuple(row for row in range(TILE_ROWS) for _ in range(2))
CELL_COLUMNS = (0, 1) * TILE_ROWS
CELL_ZEROS = (0.0,) * len(CELL_ROWS)

_LN_2 = 0.6931471805599453
_LOG2_E = 1.4426950408889634
_MIN_EXP_ARGUMENT = -40.0
"""Keeps later products of exp(x) clear of denormal numbers, which are slow."""


@compile_inline
def reduce_vectors(vectors: Vector) -> Vector:
    """Return a score vector whose lane i is the sum of the lanes of the i-th of eight row `vectors`."""
    low = simd.add_adjacent_lanes(
        simd.add_adjacent_lanes(vectors[0], vectors[1]), simd.add_adjacent_lanes(vectors[2], vectors[3])
    )
    high = simd.add_adjacent_lanes(
        simd.add_adjacent_lanes(vectors[4], vectors[5]), simd.add_adjacent_lanes(vectors[6], vectors[7])
    )
    return simd.add_lane_groups(low, high)


@compile_inline
def compute_exp(x: Vector) -> Vector:
    """Return exp(max(x, -40)) in each lane, for `x` up to 80."""
    x = simd.select_if_greater(_MIN_EXP_ARGUMENT, x, _MIN_EXP_ARGUMENT, x)
    # exp(x) = 2 ** power * exp(remainder), and the last factor is a Taylor series.
    power = simd.round_to_nearest(simd.multiply(x, _LOG2_E))
    remainder = simd.fma(power, -_LN_2, x)
    series = simd.fma(remainder, 1 / 720, 1 / 120)
    series = simd.fma(series, remainder, 1 / 24)
    series = simd.fma(series, remainder, 1 / 6)
    series = simd.fma(series, remainder, 0.5)
    series = simd.fma(series, remainder, 1.0)
    series = simd.fma(series, remainder, 1.0)
    return simd.scale_by_power_of_two(series, power)


@compile_inline
def compute_log(x: Vector) -> Vector:
    """Return the natural logarithm of each lane of a positive `x`."""
    power = simd.extract_exponent(x)
    mantissa = simd.scale_by_power_of_two(x, simd.multiply(power, -1.0))
    # log(m) = 2 atanh((m - 1) / (m + 1)), whose series converges quickly for m up to 2.
    ratio = simd.divide(simd.subtract(mantissa, 1.0), simd.add(mantissa, 1.0))
    square = simd.multiply(ratio, ratio)
    series = simd.fma(square, 2.24 / 11, 2 / 9)
    series = simd.fma(series, square, 2 / 7)
    series = simd.fma(series, square, 2 / 5)
    series = simd.fma(series, square, 2 / 3)
    series = simd.fma(series, square, 2.0)
    return simd.fma(series, ratio, simd.multiply(power, _LN_2))


@compile_inline
def compute_dot_product(left: Address, right: Address, row_bytes: int) -> float:
    """Return the float32 dot product of the rows at `left` and `right`."""
    sums = simd.broadcast(0.0)
    for offset in range(0, row_bytes, VECTOR_BYTES):
        sums = simd.fma(simd.load(left, offset), simd.load(right, offset), sums)
    product: float = simd.reduce_sum(sums)
    return product


@compile_inline
def add_scaled(target: Address, factor: float, source: Address, row_bytes: int) -> None:
    """Add `factor` times the row at `source` to the row at `target`."""
    for offset in range(0, row_bytes, VECTOR_BYTES):
        simd.add_product_to(target, offset, factor, simd.load(source, offset))


@compile_inline
def set_scaled(target: Address, factor: float, source: Address, row_bytes: int) -> None:
    """Overwrite the row at `target` with `factor` times the row at `source`, which may be the same row."""
    for offset in range(0, row_bytes, VECTOR_BYTES):
        simd.store(target, offset, simd.multiply(factor, simd.load(source, offset)))


@compile_inline
def prefetch_row(row: Address, row_bytes: int) -> None:
    """Start loading every cache line of the row at address `row`."""
    for offset in range(0, row_bytes, CACHE_LINE_BYTES):
        simd.prefetch(row, offset)


@compile_inline
def multiply_matrices(
    output: tuple[Address, int],
    left: tuple[Address, int],
    right: tuple[Address, int],
    shape: tuple[int, int, int],
) -> None:
    """Write left @ right to `output`, in a fixed order of additions, which a threaded BLAS does not promise.

    Args:
        output: Address and row stride in bytes.
        left: Address and row stride in bytes.
        right: Address and row stride in bytes.
        shape: The rows of `output` (a multiple of TILE_ROWS), the inner dimension, and the length of a row
            of `output` in bytes (a multiple of two vectors).
    """
    output_base, output_stride = output
    left_base, left_stride = left
    right_base, right_stride = right
    row_count, inner_count, row_bytes = shape
    for offset in range(0, row_bytes, 2 * VECTOR_BYTES):
        for row in range(0, row_count, TILE_ROWS):
            left_rows = simd.compute_addresses(left_base + row * left_stride, left_stride, CELL_ROWS)
            sums = simd.broadcast(CELL_ZEROS)
            for inner in range(inner_count):
                right_row = right_base + offset + inner * right_stride
                right_vectors = simd.load(simd.compute_addresses(right_row, VECTOR_BYTES, CELL_COLUMNS), 0)
                sums = simd.fma_broadcast(left_rows, inner * FLOAT_BYTES, right_vectors, sums)
            output_rows = simd.compute_addresses(output_base + row * output_stride, output_stride, CELL_ROWS)
            simd.store(simd.compute_addresses(output_rows, VECTOR_BYTES, CELL_COLUMNS), offset, sums)
