"""Exact top-k search by dot product, in bounded memory."""

from dataclasses import dataclass

import numpy as np

from trailvec.data.ragged import BoolArray, FloatArray, IntArray
from trailvec.ranking.search.adjustments import SparseScores
from trailvec.ranking.search.batching import search_in_batches
from trailvec.ranking.search.rescoring import compute_pair_scores, rerank_shortlist
from trailvec.ranking.search.spaces import EmbeddingSpace
from trailvec.ranking.search.top_k import (
    TopK,
    assign_slots,
    compute_top_k_threshold,
    concatenate_slots,
    create_empty_top_k,
    sort_top_k,
)

EXACT_SEARCH_BATCH_SIZE = 256
SCORE_TILE_SIZE = 1 << 21
"""Scores per tile. Rows of 8,192 or more bypass NumPy's buffers, and compare three times as fast."""
TIE_MARGIN = 4
"""Extra shortlist slots, because rounding can swap near ties across rank k."""
_SUBSET_RATIO = 4
"""If a filter allows under one key in this many, the allowed keys are copied and searched separately."""


@dataclass(frozen=True, eq=False)
class ExactSearcher:
    """A `Searcher` that scans every key and rescores the best.

    Attributes:
        keys: float32 [item, dim].
        bias: float32 [item], added to every query's scores.
    """

    keys: FloatArray
    bias: FloatArray | None = None

    def search_top_k(
        self,
        queries: FloatArray,
        k: int,
        *,
        adjustments: SparseScores | None = None,
        allowed: BoolArray | None = None,
        threads: int | None = None,
    ) -> TopK:
        """Return the k best items for each query. See `Searcher.search_top_k` for the arguments."""
        keys, bias = self.keys, self.bias
        shortlist, _ = find_top_k(
            queries,
            keys,
            k + TIE_MARGIN,
            bias=bias,
            adjustments=adjustments,
            allowed=allowed,
            threads=threads,
        )
        return rerank_shortlist(queries, keys, shortlist, k, bias, adjustments)


def find_nearest_to_item(
    space: EmbeddingSpace, item_index: int, k: int, excluded_indices: IntArray
) -> tuple[list[int], list[float]]:
    """Return the indices and scores that `ExactSearcher` gives for one item, in a fifth of the NumPy calls.

    Args:
        space: The query and key vectors.
        item_index: The query item, which is excluded from the result.
        k: The maximum length of the result.
        excluded_indices: Further items to exclude.
    """
    query = space.queries[item_index : item_index + 1]
    scan_scores = space.keys @ query[0]
    scan_scores[item_index] = scan_scores[excluded_indices] = -np.inf
    threshold = compute_top_k_threshold(scan_scores[None], k + TIE_MARGIN)[0, 0]
    (shortlist,) = (scan_scores > threshold).nonzero()
    (scores,) = compute_pair_scores(query, space.keys, shortlist[None])
    best_slots = (-scores).argsort(kind="stable")[:k]
    return shortlist[best_slots].tolist(), scores[best_slots].tolist()


def find_top_k(
    queries: FloatArray,
    keys: FloatArray,
    k: int,
    *,
    bias: FloatArray | None = None,
    adjustments: SparseScores | None = None,
    allowed: BoolArray | None = None,
    threads: int | None = None,
) -> TopK:
    """Return the k best keys by `queries @ keys.T + bias + adjustments`. Ties go to the lower index.

    The last bits of a score depend on the batch's shape. Lists that are served use a `Searcher` instead.

    Args:
        queries: float32 [query, dim].
        keys: float32 [item, dim].
        k: Slots per query.
        bias: float32 [item].
        adjustments: Added to the scores of single pairs. A value of -inf excludes its pair.
        allowed: bool [item], the items that may be returned. None allows all.
        threads: Threads for batches of queries. None uses every CPU.
    """
    if allowed is not None:
        if np.count_nonzero(allowed) < len(keys) // _SUBSET_RATIO:
            return _search_subset(np.flatnonzero(allowed), queries, keys, k, bias, adjustments, threads)
        bias = np.where(allowed, np.float32(0) if bias is None else bias, np.float32(-np.inf))

    def scan_batch(batch: FloatArray, batch_adjustments: SparseScores | None) -> TopK:
        return _scan_tiles(batch, keys, k, bias, batch_adjustments)

    return search_in_batches(scan_batch, queries, adjustments, EXACT_SEARCH_BATCH_SIZE, threads)


def _scan_tiles(
    queries: FloatArray, keys: FloatArray, k: int, bias: FloatArray | None, adjustments: SparseScores | None
) -> TopK:
    """Score one tile of keys at a time, and sort only the scores that exceed each query's k-th best."""
    query_count = len(queries)
    item_indices, scores = create_empty_top_k(query_count, k)
    if not (query_count and k):
        return item_indices, scores
    tile_width = max(SCORE_TILE_SIZE // query_count, k)
    for start in range(0, len(keys), tile_width):
        stop = start + tile_width
        tile = queries @ keys[start:stop].T
        if bias is not None:
            tile += bias[start:stop]
        if adjustments is not None:
            adjusted_queries, adjusted_items, values = adjustments
            in_tile = (adjusted_items >= start) & (adjusted_items < stop)
            tile[adjusted_queries[in_tile], adjusted_items[in_tile] - start] += values[in_tile]
        threshold = scores[:, -1:] if start else compute_top_k_threshold(tile, k)
        query_indices, columns = np.divmod(np.flatnonzero(tile > threshold), tile.shape[1])
        slots, slot_count = assign_slots(query_indices, query_count)
        tile_indices, tile_scores = create_empty_top_k(query_count, slot_count)
        tile_indices[query_indices, slots] = start + columns
        tile_scores[query_indices, slots] = tile[query_indices, columns]
        merged = concatenate_slots((item_indices, scores), (tile_indices, tile_scores))
        item_indices, scores = sort_top_k(*merged, k)
    return item_indices, scores


def _search_subset(
    subset: IntArray,
    queries: FloatArray,
    keys: FloatArray,
    k: int,
    bias: FloatArray | None,
    adjustments: SparseScores | None,
    threads: int | None,
) -> TopK:
    """Search a copy of `keys[subset]`, and map the result back to item indices. `subset` is ascending."""
    padded_subset = np.append(subset, -1)  # An empty slot, -1, maps to itself.
    if adjustments is not None:
        query_indices, item_indices, values = adjustments
        positions = np.searchsorted(subset, item_indices)
        in_subset = padded_subset[positions] == item_indices
        adjustments = SparseScores(query_indices[in_subset], positions[in_subset], values[in_subset])
    bias = None if bias is None else bias[subset]
    best, scores = find_top_k(queries, keys[subset], k, bias=bias, adjustments=adjustments, threads=threads)
    return padded_subset[best], scores
