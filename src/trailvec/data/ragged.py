"""Array type aliases, and ragged arrays: rows of different lengths, stored as values and offsets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import pyarrow.compute as pc

FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]


def compute_offsets(lengths: IntArray) -> IntArray:
    """Return int64 [len(lengths) + 1]: the start of each row of these lengths, and then the total length."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand_ranges(starts: IntArray, stops: IntArray) -> IntArray:
    """Return the concatenation of arange(start, stop) for each pair of starts and stops."""
    lengths = stops - starts
    offsets = compute_offsets(lengths)
    positions: IntArray = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    return positions


def find_indices(values: pa.Array | pa.ChunkedArray, vocabulary: pa.Array | pa.ChunkedArray) -> IntArray:
    """Return the index in vocabulary of each of values, or -1 where it is absent."""
    indices: IntArray = pc.index_in(values, vocabulary).fill_null(-1).to_numpy()
    return indices


def make_read_only[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """Return a contiguous read-only view of array.

    numba compiles a kernel separately for writable and read-only arrays, and mapped arrays are read-only.
    """
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def compute_unique(values: IntArray) -> IntArray:
    """Return the sorted distinct values. On large integer arrays, np.unique is tens of times slower."""
    sorted_values = np.sort(values, axis=None)
    is_first = np.append(True, sorted_values[1:] != sorted_values[:-1])
    unique_values: IntArray = sorted_values[is_first[: len(sorted_values)]]
    return unique_values


@dataclass(frozen=True)
class RaggedArray:
    """Rows of different lengths. Row i is values[offsets[i]:offsets[i + 1]].

    Attributes:
        values: [value_count]. All rows, concatenated.
        offsets: [row_count + 1], non-decreasing.
    """

    values: IntArray
    offsets: IntArray

    @classmethod
    def from_singletons(cls, values: IntArray) -> RaggedArray:
        """Return a ragged array with one row for each of values."""
        return cls(values, np.arange(len(values) + 1))

    @classmethod
    def from_ranges(cls, starts: IntArray, stops: IntArray) -> RaggedArray:
        """Return a ragged array whose row i is arange(starts[i], stops[i])."""
        return cls(expand_ranges(starts, stops), compute_offsets(stops - starts))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> IntArray:
        """[row_count]. The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def row_indices(self) -> IntArray:
        """[value_count]. The row that each value belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def last_values(self) -> IntArray:
        """[row_count]. The last value of each row. No row may be empty."""
        return self.values[self.offsets[1:] - 1]

    @property
    def pair_keys(self) -> IntArray:
        """int64 [value_count]. row_index << 32 | value, for values from 0 to 2**32 - 1."""
        return self.row_indices << 32 | self.values

    def take_rows(self, row_indices: IntArray) -> RaggedArray:
        """Return a copy of the rows with these indices, in the given order."""
        positions = RaggedArray.from_ranges(self.offsets[row_indices], self.offsets[row_indices + 1])
        return RaggedArray(self.values[positions.values], positions.offsets)

    def filter_values(self, mask: BoolArray) -> RaggedArray:
        """Return the same rows with only the values where mask, of shape [value_count], is true."""
        retained_before = compute_offsets(mask.view(np.uint8))
        return RaggedArray(self.values[mask], retained_before[self.offsets])
