"""Sparse item-by-item matrices, and the kernels that read them."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, make_read_only
from trailvec.ranking.kernels import (
    compute_max_index_capacity,
    index_candidates,
    lookup_position,
)
from trailvec.ranking.scratch import get_item_scratch
from trailvec.ranking.tables import NamedArrays
from trailvec.utils.jit import compile_kernel

_NORM_EPSILON = np.float32(1e-9)


class SparseItemMatrix(NamedTuple):
    """A CSR matrix with a row for each learned item. The rows of inferred items, past its end, are empty.

    Attributes:
        offsets: [learned item + 1]. Row i has the entries in `offsets[i]:offsets[i + 1]`, strongest first.
        items: int32 [entry], its column.
        values: float32 [entry].
    """

    offsets: IntArray
    items: IntArray
    values: FloatArray

    @classmethod
    def from_components(cls, offsets: IntArray, items: IntArray, values: FloatArray) -> SparseItemMatrix:
        """Return a matrix of read-only arrays, with the dtypes for which the kernels are compiled."""
        items, values = np.asarray(items, np.int32), np.asarray(values, np.float32)
        return cls(make_read_only(offsets), make_read_only(items), make_read_only(values))

    @classmethod
    def from_named_arrays(cls, arrays: NamedArrays, name: str, column: str = "values") -> SparseItemMatrix:
        """Return the matrix in the arrays `{name}_offsets`, `{name}_items` and `{name}_{column}`."""
        return cls.from_components(
            arrays[f"{name}_offsets"], arrays[f"{name}_items"], arrays[f"{name}_{column}"]
        )

    def to_named_arrays(self, name: str) -> NamedArrays:
        """Return the arrays that `from_named_arrays` reads under `name`."""
        return {f"{name}_{field}": array for field, array in self._asdict().items()}

    def get_top_items(self, item_indices: IntArray, size: int) -> IntArray:
        """Return the first columns of some rows along a new last axis, padded with -1.

        Args:
            item_indices: The rows, in any shape. Row -1 is empty.
            size: The length of the new axis. It is 1 instead if the matrix has no entries.
        """
        if not len(self.items):
            return np.full((*item_indices.shape, 1), -1)
        starts = self.offsets.take(item_indices, mode="clip")[..., None]
        stops = self.offsets.take(item_indices + 1, mode="clip")[..., None]
        entries = starts + np.arange(size)
        return np.where(entries < stops, self.items.take(entries, mode="clip"), -1)


def normalize_sparse_rows(offsets: IntArray, items: IntArray, values: FloatArray) -> SparseItemMatrix:
    """Return the matrix of these components with rows of unit length, so that row products are cosines."""
    row_indices = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    norms = np.sqrt(np.bincount(row_indices, np.square(values))).astype(np.float32) + _NORM_EPSILON
    return SparseItemMatrix.from_components(offsets, items, values / norms[row_indices])


@compile_kernel
def lookup_pair_values(matrix: SparseItemMatrix, first_items: IntArray, second_items: IntArray) -> FloatArray:
    """Return float32 [pair], the value from whichever of the pair's two rows stores it, or 0.

    Args:
        matrix: A symmetric matrix whose rows were truncated independently.
        first_items: Item indices [pair], or -1.
        second_items: Item indices [pair], or -1.
    """
    values = np.zeros(len(first_items), np.float32)
    row_count = len(matrix.offsets) - 1
    for pair in range(len(values)):
        first, second = np.int64(first_items[pair]), np.int64(second_items[pair])
        for row, column in ((first, second), (second, first)):
            if 0 <= row < row_count and not values[pair]:
                start = matrix.offsets[row]
                row_items, item = matrix.items[start : matrix.offsets[row + 1]], np.int32(column)
                # Counting matches vectorises, unlike a search that stops at the first. Most rows have none.
                match_count = np.int32(0)
                for position in range(len(row_items)):
                    match_count = np.int32(match_count + (row_items[position] == item))
                for position in range(len(row_items) if match_count else 0):
                    if row_items[position] == item:
                        values[pair] = matrix.values[start + position]
                        break
    return values


def compute_row_products(
    matrix: SparseItemMatrix, query_items: IntArray, candidates: IntArray, candidate_offsets: IntArray
) -> FloatArray:
    """Return float32 [candidate], the dot product of its row with the row of its query's item.

    Args:
        matrix: The matrix.
        query_items: One item index per query.
        candidates: Item indices [candidate].
        candidate_offsets: [query + 1].
    """
    query_row = get_item_scratch(len(matrix.offsets) - 1).view(np.float32)
    return _multiply_sparse_rows(matrix, query_items, candidates, candidate_offsets, query_row)


@compile_kernel
def _multiply_sparse_rows(
    matrix: SparseItemMatrix,
    query_items: IntArray,
    candidates: IntArray,
    candidate_offsets: IntArray,
    query_row: FloatArray,
) -> FloatArray:
    """Return the result of `compute_row_products`. `query_row` is zero on entry and on return."""
    offsets, items, values = matrix
    products = np.zeros(len(candidates), np.float32)
    for query, item in enumerate(query_items):
        if item >= len(query_row):
            continue
        for entry in range(offsets[item], offsets[item + 1]):
            query_row[items[entry]] = values[entry]
        for position in range(candidate_offsets[query], candidate_offsets[query + 1]):
            candidate, product = candidates[position], np.float32(0)
            if candidate < len(query_row):
                # Unsigned indices spare numba's test for negative indices.
                for entry in range(np.uint64(offsets[candidate]), np.uint64(offsets[candidate + 1])):
                    product += query_row[np.uint32(items[entry])] * values[entry]
            products[position] = product
        for entry in range(offsets[item], offsets[item + 1]):
            query_row[items[entry]] = 0
    return products


@compile_kernel
def sum_weighted_rows(
    matrix: SparseItemMatrix,
    query_items: IntArray,
    query_offsets: IntArray,
    weights: FloatArray,
    candidates: IntArray,
    candidate_offsets: IntArray,
) -> FloatArray:
    """Return float32 [candidate], the sum of `weight * matrix[item, candidate]` over its query's items.

    Args:
        matrix: The matrix.
        query_items: Item indices [event].
        query_offsets: [query + 1].
        weights: [event].
        candidates: Item indices [candidate].
        candidate_offsets: [query + 1].
    """
    # The extra element, at position -1, absorbs the entries of other items without a branch.
    sums = np.zeros(len(candidates) + 1, np.float32)
    keys, positions = np.empty((2, compute_max_index_capacity(candidate_offsets)), np.int32)
    for query in range(len(candidate_offsets) - 1):
        start, stop = candidate_offsets[query], candidate_offsets[query + 1]
        capacity = index_candidates(keys, positions, candidates, start, stop)
        for event in range(query_offsets[query], query_offsets[query + 1]):
            item = query_items[event]
            if item < len(matrix.offsets) - 1:
                for entry in range(matrix.offsets[item], matrix.offsets[item + 1]):
                    position = lookup_position(keys, positions, capacity, matrix.items[entry])
                    sums[position] += weights[event] * matrix.values[entry]
    return sums[:-1]
