"""Inline building blocks of the ranking kernels: a dot product, a hash table and a top-k heap.

The hash table is an int32 array of item indices with open addressing, in which -1 marks a free slot.

Kernels in this package take a ragged array as its two parts. For example, the items of query i are
`query_items[query_offsets[i]:query_offsets[i + 1]]`.
"""

from functools import partial

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.utils.jit import compile_inline

_MIN_HASH_CAPACITY = 64
_SLOTS_PER_ENTRY = 3
"""A load factor of at most a third keeps probe sequences short."""
_FIBONACCI_MULTIPLIER = 0x9E3779B1
"""About 2**32 divided by the golden ratio."""


@partial(compile_inline, fastmath={"reassoc", "contract"})
def multiply_rows(left: FloatArray, left_row: int, right: FloatArray, right_row: int) -> float:
    """Return the float32 dot product of `left[left_row]` and `right[right_row]`.

    Unlike with BLAS, its bits do not depend on the batch in which it is computed.
    """
    total = np.float32(0)
    for column in range(left.shape[1]):
        total += left[left_row, column] * right[right_row, column]
    return total  # type: ignore[return-value]


@compile_inline
def compute_hash_capacity(entry_count: int) -> int:
    """Return the number of slots, a power of two, of a hash table for `entry_count` keys."""
    capacity = _MIN_HASH_CAPACITY
    while capacity < _SLOTS_PER_ENTRY * entry_count:
        capacity *= 2
    return capacity


@compile_inline
def find_hash_slot(keys: IntArray, capacity: int, item: int) -> int:
    """Return the slot of `keys[:capacity]` that holds `item`, or else the free slot where it belongs."""
    slot = (item * _FIBONACCI_MULTIPLIER >> 12) & (capacity - 1)
    # An unsigned index spares numba's test for negative indices.
    while keys[np.uint64(slot)] != item and keys[np.uint64(slot)] >= 0:
        slot = (slot + 1) & (capacity - 1)
    return slot


@compile_inline
def compute_index_capacity(item_count: int) -> int:
    """Return the slots that `index_candidates` uses for `item_count` items.

    Most lookups in that table miss, so it has half the default load factor.
    """
    return compute_hash_capacity(2 * item_count)


@compile_inline
def compute_max_index_capacity(offsets: IntArray) -> int:
    """Return the slots that `index_candidates` uses for the longest row of a ragged array with `offsets`."""
    max_length = 0
    for row in range(len(offsets) - 1):
        max_length = max(max_length, offsets[row + 1] - offsets[row])
    return compute_index_capacity(max_length)


@compile_inline
def index_candidates(keys: IntArray, positions: IntArray, items: IntArray, start: int, stop: int) -> int:
    """Fill a hash table that maps each of `items[start:stop]` to its position, and return its capacity.

    Args:
        keys: int32, overwritten. Its length is at least `compute_index_capacity(stop - start)`.
        positions: int32 of the same length, overwritten with the table's values.
        items: Item indices, distinct within the range.
        start: The first position to index.
        stop: The end of the range, exclusive.
    """
    capacity = compute_index_capacity(stop - start)
    for slot in range(capacity):
        keys[slot] = -1
    for position in range(start, stop):
        slot = find_hash_slot(keys, capacity, items[position])
        keys[slot] = items[position]
        positions[slot] = position
    return capacity


@compile_inline
def lookup_position(keys: IntArray, positions: IntArray, capacity: int, item: int) -> int:
    """Return the position of `item` in a table that `index_candidates` filled, or -1."""
    slot = find_hash_slot(keys, capacity, item)
    return positions[slot] if keys[slot] >= 0 else -1


@compile_inline
def _is_worse(score: float, item: int, other_score: float, other_item: int) -> bool:
    """Return whether an item ranks below another. Ties go to the lower item index."""
    return score < other_score or (score == other_score and item > other_item)


@compile_inline
def push_top_k(heap_items: IntArray, heap_scores: FloatArray, item: int, score: float) -> None:
    """Replace the worst entry of a min-heap, which is at index 0, if the new item ranks above it.

    Args:
        heap_items: Item indices [k], initially -1.
        heap_scores: Their scores [k], initially -inf.
        item: The new item's index.
        score: Its score.
    """
    if not _is_worse(heap_scores[0], heap_items[0], score, item):
        return
    node = 0
    while 2 * node + 1 < len(heap_items):
        child = 2 * node + 1
        if child + 1 < len(heap_items):
            child += _is_worse(
                heap_scores[child + 1], heap_items[child + 1], heap_scores[child], heap_items[child]
            )
        if not _is_worse(heap_scores[child], heap_items[child], score, item):
            break
        heap_items[node] = heap_items[child]
        heap_scores[node] = heap_scores[child]
        node = child
    heap_items[node] = item
    heap_scores[node] = score
