"""Scores of the linear item-to-item model EASE, which its candidate sources and features share.

The model covers only the head of the catalogue. A slot is an item's position among the head items.
"""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.history_profiles import compute_preference_weights
from trailvec.ranking.kernels import push_top_k
from trailvec.ranking.memoization import memoize
from trailvec.ranking.tables import RankingTables
from trailvec.utils.jit import compile_kernel

EASE_ARRAY_NAMES = ("ease_items", "ease_columns", "ease_weights")
"""The learned arrays that store the fields of an `EaseModel`."""


class EaseModel(NamedTuple):
    """The strongest weights of each head item.

    Attributes:
        items: int32 [slot], ascending. The item index of each slot.
        columns: uint16 [slot, entry]. The slots to whose scores the row's item contributes.
        weights: float32 [slot, entry]. Those contributions, which may be negative.
    """

    items: IntArray
    columns: IntArray
    weights: FloatArray


@memoize
def compute_session_scores(batch: QueryBatch) -> FloatArray:
    """Return float32 [query, slot + 1], the scores of sessions or baskets. See `_compute_scores`."""
    return _compute_scores(batch.tables, batch.queries.items, batch.event_weights)


@memoize
def compute_history_scores(batch: QueryBatch) -> FloatArray:
    """Return float32 [query, slot + 1], the scores of users' histories. See `_compute_scores`."""
    return _compute_scores(batch.tables, *compute_preference_weights(batch))


@memoize
def get_item_slots(tables: RankingTables) -> IntArray:
    """Return int32 [item], its slot, or -1 outside the head."""
    head_items = _get_model(tables).items
    slots = np.full(len(tables), -1, np.int32)
    slots[head_items] = np.arange(len(head_items))
    return slots


def select_top_items(batch: QueryBatch, scores: FloatArray, size: int) -> IntArray:
    """Return int32 [query, size], the items with the highest positive scores, excluding the query's own.

    Args:
        batch: The queries.
        scores: Their scores, from `compute_session_scores` or `compute_history_scores`.
        size: The number of items. The result is unsorted, and is padded with -1.
    """
    items = batch.queries.items
    query_slots = get_item_slots(batch.tables)[items.values]
    return _select_top_items(scores, _get_model(batch.tables).items, query_slots, items.offsets, size)


@memoize
def _get_model(tables: RankingTables) -> EaseModel:
    return EaseModel(*(tables.arrays[name] for name in EASE_ARRAY_NAMES))


def _compute_scores(tables: RankingTables, items: RaggedArray, weights: FloatArray) -> FloatArray:
    """Return the weighted sum of each query's rows. An extra column of zeros serves the slot -1."""
    query_slots = get_item_slots(tables)[items.values]
    return _sum_rows(_get_model(tables), query_slots, items.offsets, weights.astype(np.float32))


@compile_kernel
def _sum_rows(
    model: EaseModel, query_slots: IntArray, query_offsets: IntArray, event_weights: FloatArray
) -> FloatArray:
    """Return the result of `_compute_scores`. `query_slots` and `event_weights` are indexed by event."""
    scores = np.zeros((len(query_offsets) - 1, len(model.items) + 1), np.float32)
    for query in range(len(scores)):
        query_scores = scores[query]
        for event in range(query_offsets[query], query_offsets[query + 1]):
            slot, event_weight = query_slots[event], event_weights[event]
            if slot >= 0:
                columns, weights = model.columns[slot], model.weights[slot]
                for entry in range(len(columns)):
                    query_scores[columns[entry]] += event_weight * weights[entry]
    return scores


@compile_kernel
def _select_top_items(
    scores: FloatArray, head_items: IntArray, query_slots: IntArray, query_offsets: IntArray, size: int
) -> IntArray:
    """Return the result of `select_top_items`. `query_slots` is indexed by event."""
    best_items = np.full((len(scores), size), -1, np.int32)
    for query in range(len(scores)):
        query_scores = scores[query].copy()
        for event in range(query_offsets[query], query_offsets[query + 1]):
            query_scores[query_slots[event]] = 0
        heap_items, heap_scores = best_items[query], np.zeros(size, np.float32)
        for slot in range(len(head_items)):
            if query_scores[slot] > heap_scores[0]:
                push_top_k(heap_items, heap_scores, head_items[slot], query_scores[slot])
    return best_items
