"""The last step of every `Searcher`: rescoring a shortlist, one (query, item) pair at a time.

A matrix product rounds differently for different shapes. Scoring each pair separately gives a query the same
scores and order by itself, in a batch, under a filter and through an index.
"""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.search.adjustments import SparseScores
from trailvec.ranking.search.top_k import TopK, sort_top_k

_MAX_GATHERED_VALUES = 1 << 20
"""Key coordinates that are copied at a time, which is 4 MiB."""


def rerank_shortlist(
    queries: FloatArray,
    keys: FloatArray,
    shortlist: IntArray,
    k: int,
    bias: FloatArray | None,
    adjustments: SparseScores | None,
) -> TopK:
    """Return the k best distinct items of each query's shortlist. Ties go to the lower item index.

    Args:
        queries: float32 [query, dim].
        keys: float32 [item, dim].
        shortlist: Item indices [query, slot], which may repeat. An empty slot holds -1.
        k: Slots to keep.
        bias: float32 [item].
        adjustments: Added to the scores of single pairs.
    """
    shortlist = _deduplicate_shortlist(shortlist)
    scores = np.empty(shortlist.shape, np.float32)
    batch_size = max(1, _MAX_GATHERED_VALUES // (shortlist.shape[1] * keys.shape[1]))
    for start in range(0, len(shortlist), batch_size):
        batch = slice(start, start + batch_size)
        scores[batch] = compute_pair_scores(queries[batch], keys, shortlist[batch])
    if bias is not None:
        scores += bias[shortlist]
    if adjustments is not None and len(adjustments.values):
        scores += adjustments.lookup_scores(shortlist)
    scores[shortlist < 0] = -np.inf
    item_indices, scores = sort_top_k(shortlist, scores, k)
    item_indices[scores == -np.inf] = -1
    return item_indices, scores


def compute_pair_scores(queries: FloatArray, keys: FloatArray, item_indices: IntArray) -> FloatArray:
    """Return float32 [query, slot], the dot product of each query with the keys of its items.

    Args:
        queries: float32 [query, dim].
        keys: float32 [item, dim].
        item_indices: [query, slot].
    """
    scores: FloatArray = np.einsum("qd,qkd->qk", queries, keys.take(item_indices, axis=0))
    return scores


def _deduplicate_shortlist(shortlist: IntArray) -> IntArray:
    """Return a copy that is sorted by item index, with each repeat replaced by -1."""
    shortlist = np.sort(shortlist, axis=1)
    is_repeat = shortlist[:, 1:] == shortlist[:, :-1]
    shortlist[:, 1:][is_repeat] = -1
    return shortlist
