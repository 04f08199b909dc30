"""The result type of ranking, and the array operations that select and sort the k best scores."""

from collections.abc import Sequence

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray

TopK = tuple[IntArray, FloatArray]
"""Item indices and float32 scores, both [query, k], best first. An empty slot holds -1 and -inf."""

_MIN_GROUP_COUNT = 512
_GROUPS_PER_SLOT = 4
"""With this many groups for each of k slots, few of the k best scores share a group."""
_MIN_GROUP_SIZE = 8
"""Smaller groups do not repay the pass that computes their maxima."""


def create_empty_top_k(query_count: int, k: int) -> TopK:
    """Return a result of shape [query_count, k] in which every slot is empty."""
    return np.full((query_count, k), -1), np.full((query_count, k), -np.inf, np.float32)


def concatenate_queries(results: Sequence[TopK]) -> TopK:
    """Return one result that holds the queries of all `results`, which have the same k."""
    if len(results) == 1:
        return results[0]
    item_indices, scores = zip(*results, strict=True)
    return np.concatenate(item_indices), np.concatenate(scores)


def concatenate_slots(*results: TopK) -> TopK:
    """Return the slots of all `results` side by side, unsorted. The results have the same queries."""
    item_indices, scores = zip(*results, strict=True)
    return np.hstack(item_indices), np.hstack(scores)


def sort_top_k(item_indices: IntArray, scores: FloatArray, k: int) -> TopK:
    """Return the k highest-scoring slots of each query. Ties keep their order.

    Args:
        item_indices: [query, slot].
        scores: [query, slot].
        k: Slots to keep.
    """
    best_slots = (-scores).argsort(axis=1, kind="stable")[:, :k]
    selection = np.arange(len(item_indices))[:, None], best_slots
    return item_indices[selection], scores[selection]


def compute_top_k_threshold(scores: FloatArray, k: int) -> FloatArray:
    """Return float32 [query, 1], a value slightly below each query's k-th best score.

    Wide rows are first reduced to the maxima of strided groups, which is faster than partitioning them and
    can only lower the threshold.

    Args:
        scores: float32 [query, item].
        k: The minimum number of scores above the threshold. With fewer items, the threshold is -inf.
    """
    query_count, item_count = scores.shape
    if item_count < k:
        return np.full((query_count, 1), -np.inf, np.float32)
    group_count = max(_GROUPS_PER_SLOT * k, _MIN_GROUP_COUNT)
    if item_count >= _MIN_GROUP_SIZE * group_count:
        grouped_count = item_count - item_count % group_count
        scores = scores[:, :grouped_count].reshape(query_count, -1, group_count).max(axis=1)
    kth_best = np.partition(scores, -k, axis=1)[:, -k, None]
    threshold: FloatArray = np.nextafter(kth_best, -np.inf)
    return threshold


def assign_slots(query_indices: IntArray, query_count: int) -> tuple[IntArray, int]:
    """Return each entry's position among the entries of its query, and the largest count of any query.

    Args:
        query_indices: [entry], ascending.
        query_count: The number of queries, including those with no entry.
    """
    entry_counts = np.bincount(query_indices, minlength=query_count)
    offsets = entry_counts.cumsum() - entry_counts
    return np.arange(len(query_indices)) - offsets[query_indices], int(entry_counts.max(initial=0))
