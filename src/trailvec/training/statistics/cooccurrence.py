"""Count the groups (sessions or users) that contain each pair of items, in bounded time and memory."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray, compute_offsets
from trailvec.ranking.sparse import SparseItemMatrix
from trailvec.training.kernels.simd import prefetch
from trailvec.training.statistics.selection import partition_keys
from trailvec.training.statistics.sparse_rows import compute_row_capacities, map_item_ranges
from trailvec.utils.jit import compile_kernel

MAX_COUNTED_PAIRS = 1_000_000_000
"""If the groups hold more pairs, the largest groups are reduced to a sample of their items."""
MIN_SAMPLED_GROUP_SIZE = 30
NEIGHBOURS_PER_SQRT_COUNT = 30
"""An item in n groups requests a row of this many times sqrt(n) neighbours."""
MAX_TOTAL_NEIGHBOURS = 8_000_000
MIN_NEIGHBOURS = 5

_WEIGHTED, _UNWEIGHTED, _ITEM_WEIGHT = range(3)
_SCORE_RESOLUTION = 4096
"""Scores are sorted as fixed-point numbers with this many steps per unit."""
# In groups ahead of the current one. A group's items can be prefetched only once its offset has arrived.
_OFFSET_PREFETCH_DISTANCE = 12
_ITEM_PREFETCH_DISTANCE = 6


class CooccurrenceCounts(NamedTuple):
    """The result of `count_cooccurrences`. Floats are float32.

    Attributes:
        matrix: Each item's neighbours, furthest above the expected count first. A value is the total weight
            of the groups that the two items share.
        marginals: [items]. A pair's expected value is the product of its items' marginals, which allows for
            the groups' sizes.
        unweighted_counts: [entries]. The matrix's values if every group weighs 1.
        unweighted_marginals: [items]. The marginals if every group weighs 1.
        is_row_complete: [items]. Whether the item's row holds all its neighbours.
        item_weights: [items]. The total weight of the groups that contain the item.
    """

    matrix: SparseItemMatrix
    marginals: FloatArray
    unweighted_counts: FloatArray
    unweighted_marginals: FloatArray
    is_row_complete: BoolArray
    item_weights: FloatArray


class _GroupIndex(NamedTuple):
    """The groups and their inverted index.

    Attributes:
        items: int32. Group g holds items[offsets[g]:offsets[g + 1]].
        offsets: int64 [groups + 1].
        weights: float32 [groups].
        postings: int32. Item i is in the groups postings[posting_offsets[i]:posting_offsets[i + 1]].
        posting_offsets: int64 [items + 1].
    """

    items: IntArray
    offsets: IntArray
    weights: FloatArray
    postings: IntArray
    posting_offsets: IntArray


def count_cooccurrences(
    groups: RaggedArray,
    item_count: int,
    max_neighbours: int,
    min_group_count: int,
    full_weight_size: int,
    thread_count: int,
    entry_allowance: int = 0,
) -> CooccurrenceCounts:
    """Return each item's most significant co-occurring items.

    Args:
        groups: Each row holds distinct int32 item indices.
        item_count: Number of items.
        max_neighbours: Maximum length of an item's row, unless `entry_allowance` permits more.
        min_group_count: A pair must share this many groups to be kept.
        full_weight_size: A group of n items weighs min(1, full_weight_size / n), since two items of a huge
            order say little about each other.
        thread_count: Number of threads, which does not affect the result.
        entry_allowance: Every row may have at least `entry_allowance / item_count` entries, so a small
            catalogue keeps more neighbours.
    """
    groups = _limit_pair_count(groups)
    weights = np.minimum(1, full_weight_size / np.maximum(groups.lengths, 1)).astype(np.float32)
    postings, posting_offsets, totals = _invert_groups(groups.values, groups.offsets, weights, item_count)
    index = _GroupIndex(groups.values, groups.offsets, weights, postings, posting_offsets)
    requested = np.minimum(NEIGHBOURS_PER_SQRT_COUNT * np.sqrt(np.diff(posting_offsets)), max_neighbours)
    capacities = compute_row_capacities(requested, MAX_TOTAL_NEIGHBOURS, MIN_NEIGHBOURS)
    capacities = np.maximum(capacities, min(entry_allowance // item_count, item_count))

    def count_range(start: int, stop: int) -> tuple[IntArray, IntArray, FloatArray, BoolArray]:
        return _count_rows(index, totals[_WEIGHTED], start, capacities[start:stop], min_group_count)

    ranges = map_item_ranges(count_range, item_count, thread_count)
    lengths, neighbours, counts, is_row_complete = map(np.concatenate, zip(*ranges, strict=True))
    return CooccurrenceCounts(
        matrix=SparseItemMatrix(compute_offsets(lengths), neighbours, counts[:, _WEIGHTED].copy()),
        marginals=totals[_WEIGHTED],
        unweighted_counts=counts[:, _UNWEIGHTED].copy(),
        unweighted_marginals=totals[_UNWEIGHTED],
        is_row_complete=is_row_complete,
        item_weights=totals[_ITEM_WEIGHT],
    )


def _limit_pair_count(groups: RaggedArray) -> RaggedArray:
    """Return `groups`, with the largest ones sampled down if they hold more than MAX_COUNTED_PAIRS pairs."""
    sizes, group_counts = np.unique_counts(groups.lengths)

    def is_over_budget(max_size: int) -> bool:
        return bool(np.minimum(sizes, max_size).astype(float) ** 2 @ group_counts > MAX_COUNTED_PAIRS)

    if not is_over_budget(2**31):
        return groups
    max_size = max(bisect_left(range(2**31), True, key=is_over_budget) - 1, MIN_SAMPLED_GROUP_SIZE)
    return groups.filter_values(_mask_sampled_items(groups.values, groups.offsets, max_size))


@compile_kernel
def _mask_sampled_items(items: IntArray, offsets: IntArray, max_size: int) -> BoolArray:
    """Return a mask over `items` that retains about `max_size` of each larger group.

    The choice is a hash of the item and the group, so it does not depend on the order within a basket.
    """
    is_retained = np.empty(len(items), np.bool_)
    for group in range(len(offsets) - 1):
        size = offsets[group + 1] - offsets[group]
        for position in range(offsets[group], offsets[group + 1]):
            item_hash = (items[position] + 1) * (2 * group + 1) * 0x9E3779B1 >> 11
            is_retained[position] = item_hash % size < max_size
    return is_retained


@compile_kernel
def _invert_groups(
    items: IntArray, offsets: IntArray, weights: FloatArray, item_count: int
) -> tuple[IntArray, IntArray, FloatArray]:
    """Build the inverted index from the first three arrays of a `_GroupIndex`, which are only read.

    Returns:
        The postings, their offsets, and float32 [3, items]: the weighted marginals, the unweighted marginals
        and the item weights.
    """
    # Element i + 1 is item i's write cursor, and so ends as the start of item i + 1.
    cursors = np.zeros(item_count + 2, np.int64)
    for item in items:
        cursors[item + 2] += 1
    for item in range(item_count):
        cursors[item + 2] += cursors[item + 1]

    postings = np.empty(len(items), np.int32)
    sums = np.zeros((item_count, 3))
    for group in range(len(offsets) - 1):
        neighbour_count = offsets[group + 1] - offsets[group] - 1
        for item in items[offsets[group] : offsets[group + 1]]:
            postings[cursors[item + 1]] = group
            cursors[item + 1] += 1
            sums[item, _WEIGHTED] += neighbour_count * weights[group]
            sums[item, _UNWEIGHTED] += neighbour_count
            sums[item, _ITEM_WEIGHT] += weights[group]

    totals = np.empty((3, item_count), np.float32)
    for column in range(3):
        divisor = 1.0 if column == _ITEM_WEIGHT else np.sqrt(sums[:, column].sum()) + 1e-9
        for item in range(item_count):
            totals[column, item] = sums[item, column] / divisor
    return postings, cursors[:-1], totals


@compile_kernel
def _count_rows(
    index: _GroupIndex, marginals: FloatArray, first_item: int, capacities: IntArray, min_group_count: int
) -> tuple[IntArray, IntArray, FloatArray, BoolArray]:
    """Count and select the neighbours of a range of items. No argument is written.

    Args:
        index: The groups.
        marginals: float32 [items].
        first_item: The first item of the range.
        capacities: int64 [range]. The maximum length of each row.
        min_group_count: A pair must share this many groups to be kept.

    Returns:
        The row lengths (int64 [range]), the neighbours (int32 [entries]), their weighted and unweighted
        counts (float32 [entries, 2]), and whether each row is complete (bool [range]).
    """
    items, offsets, weights, postings, posting_offsets = index
    sums = np.zeros((len(marginals), 2), np.float32)
    touched_items = np.empty(len(marginals) + 1, np.int32)
    sort_keys = np.empty(len(marginals), np.int64)
    lengths = np.zeros(len(capacities), np.int64)
    is_row_complete = np.zeros(len(capacities), np.bool_)
    neighbours = np.empty(capacities.sum(), np.int32)
    counts = np.empty((capacities.sum(), 2), np.float32)
    entry_count = 0
    for row in range(len(capacities)):
        item = first_item + row
        touched_count = 0
        for posting in range(posting_offsets[item], posting_offsets[item + 1]):
            far_group = postings[min(posting + _OFFSET_PREFETCH_DISTANCE, len(postings) - 1)]
            near_group = postings[min(posting + _ITEM_PREFETCH_DISTANCE, len(postings) - 1)]
            prefetch(offsets.ctypes.data, 8 * far_group)
            prefetch(weights.ctypes.data, 4 * far_group)
            prefetch(items.ctypes.data, 4 * offsets[near_group])
            group = postings[posting]
            weight = weights[group]
            for position in range(offsets[group], offsets[group + 1]):
                other = np.uint32(items[np.uint64(position)])
                # An append without a branch: the count advances only at an item's first occurrence.
                touched_items[np.uint64(touched_count)] = other
                touched_count += sums[other, _UNWEIGHTED] == 0
                sums[other, _WEIGHTED] += weight
                sums[other, _UNWEIGHTED] += np.float32(1)

        key_count = 0
        for other in touched_items[:touched_count]:
            if other != item and sums[other, _UNWEIGHTED] >= min_group_count:
                expected_count = marginals[item] * marginals[other]
                z_score = (sums[other, _WEIGHTED] - expected_count) / np.sqrt(expected_count + 1)
                # Ties go to the lower index, which is the more frequent item.
                sort_keys[key_count] = -np.int64(_SCORE_RESOLUTION * z_score) << 32 | other
                key_count += 1

        capacity = capacities[row]
        lengths[row] = min(key_count, capacity)
        is_row_complete[row] = key_count <= capacity
        if not is_row_complete[row]:
            partition_keys(sort_keys[:key_count], capacity)
        top_keys = sort_keys[: lengths[row]]
        top_keys.sort()
        for key in top_keys:
            neighbour = key & 0xFFFFFFFF
            neighbours[entry_count] = neighbour
            counts[entry_count, _WEIGHTED] = sums[neighbour, _WEIGHTED]
            counts[entry_count, _UNWEIGHTED] = sums[neighbour, _UNWEIGHTED]
            entry_count += 1
        for other in touched_items[:touched_count]:
            sums[other, _WEIGHTED] = sums[other, _UNWEIGHTED] = 0
    return lengths, neighbours[:entry_count].copy(), counts[:entry_count].copy(), is_row_complete
