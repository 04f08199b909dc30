"""Aligned tables: float32 matrices whose rows start on a cache line and are zero-padded to full lines."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels.algebra import prefetch_row, set_scaled
from trailvec.training.kernels.rng import generate_random_bits
from trailvec.training.kernels.simd import FLOAT_BYTES
from trailvec.training.kernels.workers import map_ranges
from trailvec.utils.intrinsics import CACHE_LINE_BYTES, get_row_address
from trailvec.utils.jit import compile_nonallocating_kernel

CACHE_LINE_FLOATS = CACHE_LINE_BYTES // FLOAT_BYTES
_INITIALIZATION_BATCH_ROWS = 1 << 14


def round_up(count: int, multiple: int = CACHE_LINE_FLOATS) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


def allocate_aligned_zeros(row_count: int, dim: int) -> FloatArray:
    """Return an aligned table of zeros, float32 [row_count, round_up(dim)]."""
    size = row_count * round_up(dim)
    memory = np.zeros(size + CACHE_LINE_FLOATS, np.float32)
    start = -memory.ctypes.data % CACHE_LINE_BYTES // FLOAT_BYTES
    return memory[start : start + size].reshape(row_count, round_up(dim))


def initialize_random_table(
    row_count: int, dim: int, bound: float, key: int, thread_count: int
) -> FloatArray:
    """Return an aligned table of uniform random values, float32 [row_count, round_up(dim)].

    Args:
        row_count: Number of rows.
        dim: Number of random columns. The others are zero.
        bound: The values lie between -bound and bound.
        key: Key of the random stream.
        thread_count: Number of threads, which does not affect the result.
    """
    table = allocate_aligned_zeros(row_count, dim)

    def fill_range(start: int, stop: int) -> None:
        _fill_random_rows(table, start, stop, dim, bound, key)

    map_ranges(fill_range, row_count, _INITIALIZATION_BATCH_ROWS, thread_count)
    return table


def move_rows(
    tables: tuple[FloatArray, ...], old_rows: IntArray, new_rows: IntArray, thread_count: int
) -> None:
    """Move row `old_rows[i]` of each table to row `new_rows[i]`, in place.

    Args:
        tables: Aligned tables with the same number of rows.
        old_rows: A permutation of the row indices.
        new_rows: Another permutation of the row indices.
        thread_count: Maximum number of tables that are permuted at once.
    """
    source_rows = np.empty(len(old_rows), np.int32)
    source_rows[new_rows] = old_rows

    def reorder_table(index: int, _stop: int) -> None:
        table = tables[index]
        _reorder_rows(table, source_rows.copy(), allocate_aligned_zeros(1, table.shape[1]))

    map_ranges(reorder_table, len(tables), 1, thread_count)


def pack_rows(table: FloatArray, rows: IntArray, dim: int) -> FloatArray:
    """Return `table[rows, :dim]` as a contiguous array that overwrites and reuses the table's memory.

    Args:
        table: An aligned table, which is invalid afterwards.
        rows: Row indices in ascending order.
        dim: Number of columns without the padding.
    """
    values = table.reshape(-1)
    if table.shape != (len(rows), dim):
        _copy_rows_to_front(values, rows, table.shape[1], dim)
    return values[: len(rows) * dim].reshape(len(rows), dim)


@compile_nonallocating_kernel
def _fill_random_rows(table: FloatArray, start: int, stop: int, dim: int, bound: float, key: int) -> None:
    """Overwrite `table[start:stop, :dim]`, taking four 16-bit values from each 64 random bits."""
    for row in range(start, stop):
        values = table[row]
        for first_column in range(0, dim, 4):
            bits = generate_random_bits(key, row * dim + first_column)
            # The padding keeps all four writes inside the row.
            for part in range(4):
                value = np.float32(np.int16(bits >> 16 * part) | 1) * np.float32(bound / 2**15)
                values[np.uint64(first_column + part)] = value if first_column + part < dim else 0


@compile_nonallocating_kernel
def _reorder_rows(table: FloatArray, source_rows: IntArray, buffer: FloatArray) -> None:
    """Set `table[:] = table[source_rows]` by following the permutation's cycles.

    Args:
        table: An aligned table, float32 [rows, padded dim]. Written.
        source_rows: int32 [rows]. Overwritten with the identity, which marks the finished rows.
        buffer: float32 [1, padded dim]. Written: it holds the first row of the current cycle.
    """
    row_bytes = table.strides[0]
    for first_row in range(len(source_rows)):
        if source_rows[first_row] == first_row:
            continue
        set_scaled(get_row_address(buffer, 0), 1.0, get_row_address(table, first_row), row_bytes)
        row = first_row
        while source_rows[row] != first_row:
            source_row = source_rows[row]
            source_rows[row] = row
            prefetch_row(get_row_address(table, source_rows[source_rows[source_row]]), row_bytes)
            set_scaled(get_row_address(table, row), 1.0, get_row_address(table, source_row), row_bytes)
            row = source_row
        set_scaled(get_row_address(table, row), 1.0, get_row_address(buffer, 0), row_bytes)
        source_rows[row] = row


@compile_nonallocating_kernel
def _copy_rows_to_front(values: FloatArray, rows: IntArray, padded_dim: int, dim: int) -> None:
    """Copy the first `dim` columns of `rows` (int64, ascending) to the front of the flat table `values`."""
    for index in range(len(rows)):
        source = values[rows[index] * padded_dim :]
        target = values[index * dim :]
        for column in range(dim):
            target[column] = source[column]
