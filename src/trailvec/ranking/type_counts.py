"""Item-to-item counts, summed by product type. They give a rare item the evidence of its whole type.

They are derived from the stored item counts on first use, so a new catalogue needs no training.
"""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, compute_offsets
from trailvec.ranking.memoization import memoize, memoize_with_lock
from trailvec.ranking.sparse import SparseItemMatrix
from trailvec.ranking.tables import RankingTables

_MAX_ROW_ENTRIES = 50
_MAX_SUMMED_ITEMS = 50_000
"""Only the strongest entries of the most frequent items are summed, which bounds the first query's time."""


class PairSums(NamedTuple):
    """Sums by pair of non-negative codes.

    Attributes:
        pair_keys: int64 [pair], ascending, `first << 32 | second`. A last key of no pair ends every search.
        sums: [pair].
    """

    pair_keys: IntArray
    sums: FloatArray

    @classmethod
    def from_entries(cls, first_codes: IntArray, second_codes: IntArray, values: FloatArray) -> PairSums:
        """Return the sum of `values` for each pair of int64 codes, without the pairs that have a -1."""
        is_known = (first_codes >= 0) & (second_codes >= 0)
        pair_keys, entries = np.unique_inverse((first_codes << 32 | second_codes)[is_known])
        sums = np.bincount(entries, values[is_known], len(pair_keys) + 1).astype(np.float32)
        return cls(np.append(pair_keys, np.iinfo(np.int64).max), sums)

    def lookup_sums(self, first_codes: IntArray, second_codes: IntArray) -> FloatArray:
        """Return each pair's sum, or 0."""
        pair_keys = first_codes << 32 | second_codes
        positions = np.searchsorted(self.pair_keys, pair_keys)
        return np.where(self.pair_keys[positions] == pair_keys, self.sums[positions], 0)


class TypeCounts(NamedTuple):
    """The sums of one item-by-item matrix.

    Attributes:
        by_type: By the types of the row and of the column.
        by_item: By the type of the row, and the column's item index.
        top_items: A row for each type code, with the items of `by_item`, highest sum first.
        totals: [type code], the sum of its rows. The last element, which the code -1 reads, is 0.
    """

    by_type: PairSums
    by_item: PairSums
    top_items: SparseItemMatrix
    totals: FloatArray


@memoize_with_lock
def get_type_counts(tables: RankingTables, matrix_name: str) -> TypeCounts:
    """Return the sums of the stored matrix `matrix_name`."""
    codes = tables.product_types.codes
    matrix = SparseItemMatrix.from_named_arrays(tables.arrays, matrix_name)
    offsets = matrix.offsets[: _MAX_SUMMED_ITEMS + 1]
    entries = RaggedArray.from_ranges(offsets[:-1], np.minimum(offsets[1:], offsets[:-1] + _MAX_ROW_ENTRIES))
    row_types, values = codes[entries.row_indices], matrix.values[entries.values]
    by_item = PairSums.from_entries(row_types, matrix.items[entries.values].astype(np.int64), values)

    types, items, sums = by_item.pair_keys[:-1] >> 32, by_item.pair_keys[:-1] & 0xFFFFFFFF, by_item.sums[:-1]
    type_count = codes.max() + 2
    order = np.lexsort((-sums, types))
    type_offsets = compute_offsets(np.bincount(types, minlength=type_count))
    return TypeCounts(
        by_type=PairSums.from_entries(types, codes[items], sums),
        by_item=by_item,
        top_items=SparseItemMatrix.from_components(type_offsets, items[order], sums[order]),
        totals=np.bincount(types, sums, type_count),
    )


@memoize
def get_type_marginals(tables: RankingTables, matrix_name: str) -> FloatArray:
    """Return [type code], the sum of its items' marginals. The last element, for the code -1, is 0."""
    marginals = tables.arrays[f"{matrix_name}_reach"]
    codes = tables.product_types.codes
    sums = np.bincount(codes[: len(marginals)] + 1, marginals, codes.max() + 2)
    return np.append(sums[1:], 0)
