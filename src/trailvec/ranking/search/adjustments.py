"""Sparse adjustments to the scores of single (query, item) pairs, such as exclusions."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, compute_unique


class SparseScores(NamedTuple):
    """Values for distinct (query, item) pairs, sorted by query and then by item.

    Attributes:
        query_indices: int64 [pair].
        item_indices: int64 [pair].
        values: float32 [pair].
    """

    query_indices: IntArray
    item_indices: IntArray
    values: FloatArray

    def lookup_scores(self, item_indices: IntArray) -> FloatArray:
        """Return the value for each of `item_indices` [query, slot], or 0. At least one pair must exist."""
        stored_keys = self.query_indices << 32 | self.item_indices
        requested_keys = np.arange(len(item_indices))[:, None] << 32 | item_indices
        # Leaving out the last key keeps every position in bounds.
        positions = stored_keys[:-1].searchsorted(requested_keys)
        values: FloatArray = self.values[positions]
        values[stored_keys[positions] != requested_keys] = 0
        return values


def slice_adjustments(adjustments: SparseScores | None, start: int, stop: int) -> SparseScores | None:
    """Return the adjustments of the queries in [start, stop), renumbered from 0. None stays None."""
    if adjustments is None:
        return None
    query_indices, item_indices, values = adjustments
    pairs = slice(*np.searchsorted(query_indices, (start, stop)))
    return SparseScores(query_indices[pairs] - start, item_indices[pairs], values[pairs])


def build_exclusions(*item_lists: RaggedArray) -> SparseScores:
    """Return adjustments of -inf that remove items from the results.

    Args:
        item_lists: In each, row i holds item indices to exclude for query i. Items may repeat.
    """
    keys_by_list = [items.pair_keys for items in item_lists]
    pair_keys = compute_unique(np.concatenate(keys_by_list))
    return SparseScores(pair_keys >> 32, pair_keys & 0xFFFFFFFF, np.full(len(pair_keys), -np.inf, np.float32))


def build_self_exclusions(item_indices: IntArray) -> SparseScores:
    """Return adjustments of -inf that remove `item_indices[i]` from the results of query i."""
    query_count = len(item_indices)
    return SparseScores(np.arange(query_count), item_indices, np.full(query_count, -np.inf, np.float32))
