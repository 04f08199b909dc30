"""Candidate sources of the items that were visited close to a query's items."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import register_source
from trailvec.ranking.kernels import push_top_k
from trailvec.ranking.memoization import memoize
from trailvec.ranking.scratch import get_item_scratch
from trailvec.ranking.sparse import SparseItemMatrix
from trailvec.ranking.tables import RankingTables
from trailvec.utils.jit import compile_kernel

MAX_COVISIT_EVENTS = 10
"""In an ordered query, only this many of the last events contribute co-visits."""


@register_source("covisited", 60, required_arrays=("covisits_shares",), query_types=("session", "basket"))
def find_covisited_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the items most often co-visited with the query's."""
    return _find_top_covisits(batch, "shares", compute_covisit_weights(batch), size)


@register_source(
    "led_to_success", 20, required_arrays=("covisits_successes",), query_types=("session", "basket")
)
def find_covisited_targets(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the co-visited items that most often had a target event."""
    return _find_top_covisits(batch, "successes", compute_covisit_weights(batch), size)


@register_source("partners", 100, required_arrays=("covisits_shares",), query_types=("item",))
def find_item_covisits(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the items most often co-visited with a single item.

    Its registered size is larger than a session's, because an item's rarer co-visits are often its closest.
    """
    return _find_top_covisits(batch, "shares", batch.event_weights, size)


def compute_covisit_weights(batch: QueryBatch) -> FloatArray:
    """Return [event], the weights in `batch`, limited to MAX_COVISIT_EVENTS events if order matters."""
    if not batch.is_ordered:
        return batch.event_weights
    weights: FloatArray = batch.event_weights * (batch.steps_from_end < MAX_COVISIT_EVENTS)
    return weights


@memoize
def get_covisit_matrix(tables: RankingTables, column: str) -> SparseItemMatrix:
    """Return the co-visit matrix of `tables` whose values are the array `covisits_{column}`."""
    return SparseItemMatrix.from_named_arrays(tables.arrays, "covisits", column)


def _find_top_covisits(batch: QueryBatch, column: str, weights: FloatArray, size: int) -> IntArray:
    items = batch.queries.items
    return find_top_neighbours(
        *get_covisit_matrix(batch.tables, column), items.values, items.offsets, weights, size
    )


def find_top_neighbours(
    row_offsets: IntArray,
    neighbours: IntArray,
    values: FloatArray,
    query_items: IntArray,
    query_offsets: IntArray,
    weights: FloatArray,
    size: int,
) -> IntArray:
    """Return int32 [query, slot], the columns with the highest positive weighted sum of the query's rows.

    The result is unsorted, is padded with -1, and excludes the query's own items.

    Args:
        row_offsets: The `offsets` of a `SparseItemMatrix`.
        neighbours: Its `items`.
        values: Its `values`.
        query_items: Item indices [event]. Inferred items have no row and are skipped.
        query_offsets: [query + 1].
        weights: [event].
        size: The maximum number of slots.
    """
    sums = get_item_scratch(len(row_offsets) - 1).view(np.float32)
    return _select_top_neighbours(
        row_offsets, neighbours, values, query_items, query_offsets, weights, size, sums
    )


@compile_kernel
def _select_top_neighbours(
    row_offsets: IntArray,
    neighbours: IntArray,
    values: FloatArray,
    query_items: IntArray,
    query_offsets: IntArray,
    weights: FloatArray,
    size: int,
    sums: FloatArray,
) -> IntArray:
    """Return the result of `find_top_neighbours`. `sums` [learned item] is zero on entry and on return."""
    learned_count, query_count = len(row_offsets) - 1, len(query_offsets) - 1
    max_entry_count = 0
    for query in range(query_count):
        entry_count = 0
        for event in range(query_offsets[query], query_offsets[query + 1]):
            item = query_items[event]
            if weights[event] > 0 and item < learned_count:
                entry_count += row_offsets[item + 1] - row_offsets[item]
        max_entry_count = max(max_entry_count, entry_count)
    slot_count = max(1, min(size, max_entry_count, learned_count))
    best_items = np.full((query_count, slot_count), -1, np.int32)
    best_scores = np.full((query_count, slot_count), -np.inf, np.float32)
    touched_items = np.empty(max_entry_count + 1, np.uint32)
    for query in range(query_count):
        start, stop = query_offsets[query], query_offsets[query + 1]
        touched_count = np.uint64(0)
        for event in range(start, stop):
            item, weight = query_items[event], np.float32(weights[event])
            if weights[event] > 0 and item < learned_count:
                # Unsigned indices spare numba's test for negative indices.
                for entry in range(np.uint64(row_offsets[item]), np.uint64(row_offsets[item + 1])):
                    neighbour = np.uint32(neighbours[entry])
                    touched_items[touched_count] = neighbour
                    touched_count += np.uint64(sums[neighbour] == 0)
                    sums[neighbour] += weight * values[entry]
        for item in query_items[start:stop]:
            if item < learned_count:
                sums[item] = 0
        heap_items, heap_scores = best_items[query], best_scores[query]
        for position in range(touched_count):
            neighbour = touched_items[position]
            if sums[neighbour] > 0:
                push_top_k(heap_items, heap_scores, int(neighbour), sums[neighbour])
            sums[neighbour] = 0
    return best_items
