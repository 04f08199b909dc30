"""Approximate search: a faiss index selects a shortlist from compressed keys, which is rescored exactly."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from trailvec.data.ragged import BoolArray, FloatArray, IntArray
from trailvec.ranking.search.adjustments import SparseScores, slice_adjustments
from trailvec.ranking.search.batching import search_in_batches
from trailvec.ranking.search.exact import ExactSearcher, find_top_k
from trailvec.ranking.search.inverted_lists import LISTS_PER_KEY, InvertedLists, build_inverted_lists
from trailvec.ranking.search.rescoring import rerank_shortlist
from trailvec.ranking.search.top_k import TopK, assign_slots

RECALL_K = 20
"""The list length at which recall is tuned and measured."""
MIN_INDEXED_ITEMS = 10_000
"""Below this, exact search takes well under a millisecond and an index has too few keys to train on."""
APPROXIMATE_SEARCH_BATCH_SIZE = 512
"""faiss scans a list once for all the queries of a batch that probe it."""
MAX_SHORTLIST_ENTRIES = 1 << 22
"""A batch's shortlists are all as long as its longest, and a huge basket can add most of the catalogue."""
SHORTLIST_FACTORS = (5, 10, 20, 50)
"""The values of `IndexConfig.shortlist_factor` that tuning tries."""

_RESCORE_COST = 200
"""The time to rescore one shortlisted key, in scans of a compressed key."""
_PROBE_COST = 500
"""The time to choose and open one list, in scans of a compressed key."""
_HIGH_BIAS_RATIO = 400
"""One key in this many, by highest bias, is scored exactly for every query."""
_MIN_ALLOWED_FRACTION = 0.25
"""Under a narrower filter, exact search scans only the allowed keys."""
_MIN_ITEMS_PER_SLOT = 100
"""With fewer items for each of the k slots, search is exact."""
_LISTS_PER_ROOT, _MIN_KEYS_PER_LIST = 4, 50
"""An index of n keys has 4 * sqrt(n) lists, or fewer if they would average under 50 keys."""
_MIN_PROBE_COUNT, _PROBE_GRID_SIZE = 4, 100
"""Tuning tries probe counts on a geometric grid, from this minimum to all lists."""


class IndexConfig(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """What an index holds and how it is searched. Aliases are the keys in stored models.

    Attributes:
        score: The named score whose keys are indexed.
        popularity: The weight of the popularity bias that is indexed with them.
        probe_count: Lists scanned for a query.
        shortlist_factor: The shortlist's size divided by RECALL_K.
        recall_at_20: The measured fraction of the exact top 20 that is returned.
    """

    score: str
    popularity: float
    probe_count: Annotated[int, Field(alias="probes")] = 1
    shortlist_factor: Annotated[int, Field(alias="widen")] = 1
    recall_at_20: float = 0


@dataclass(eq=False)
class ApproximateIndex:
    """An index as a model stores it.

    Attributes:
        data: The serialised faiss index, uint8.
        config: Its contents and search parameters.
    """

    data: IntArray
    config: IndexConfig

    @cached_property
    def inverted_lists(self) -> InvertedLists:
        """The index, deserialised on first use."""
        return InvertedLists(self.data)

    @property
    def scanned_fraction(self) -> float:
        """The compressed keys that a query scans on average, divided by the number of items."""
        return LISTS_PER_KEY * self.config.probe_count / self.inverted_lists.list_count


class FaissSearcher:
    """A `Searcher` that rescores a shortlist from an index.

    It falls back to exact search under a narrow filter, for a large k, and where a shortlist is exhausted.

    Args:
        index: An index of `keys` and `bias`.
        keys: float32 [item, dim].
        bias: float32 [item], added to every query's scores.
    """

    def __init__(self, index: ApproximateIndex, keys: FloatArray, bias: FloatArray | None) -> None:
        self._index = index
        self._keys = keys
        self._bias = bias
        self._exact = ExactSearcher(keys, bias)

    def search_top_k(
        self,
        queries: FloatArray,
        k: int,
        *,
        adjustments: SparseScores | None = None,
        allowed: BoolArray | None = None,
        threads: int | None = None,
    ) -> TopK:
        """Return about the k best items for each query. See `Searcher.search_top_k` for the arguments."""
        item_count = len(self._keys)
        allowed_fraction = 1.0 if allowed is None else np.count_nonzero(allowed) / item_count
        if allowed_fraction < _MIN_ALLOWED_FRACTION or k > item_count // _MIN_ITEMS_PER_SLOT:
            return self._exact.search_top_k(
                queries, k, adjustments=adjustments, allowed=allowed, threads=threads
            )
        config, inverted_lists = self._index.config, self._index.inverted_lists
        unfiltered_size = RECALL_K * config.shortlist_factor + SHORTLIST_FACTORS[0] * max(k - RECALL_K, 0)
        shortlist_size = int(unfiltered_size / allowed_fraction)
        probe_count = min(int(config.probe_count / allowed_fraction), inverted_lists.list_count)

        def search_batch(batch: FloatArray, batch_adjustments: SparseScores | None) -> TopK:
            shortlist = inverted_lists.search_shortlist(batch, shortlist_size, probe_count)
            return self._extend_and_rerank(batch, shortlist, k, batch_adjustments, allowed)

        item_indices, scores = search_in_batches(
            search_batch, queries, adjustments, APPROXIMATE_SEARCH_BATCH_SIZE, threads
        )
        for query in np.flatnonzero(item_indices[:, -1] < 0).tolist():
            row = slice(query, query + 1)
            row_adjustments = slice_adjustments(adjustments, query, query + 1)
            item_indices[row], scores[row] = self._exact.search_top_k(
                queries[row], k, adjustments=row_adjustments, allowed=allowed
            )
        return item_indices, scores

    def _extend_and_rerank(
        self,
        queries: FloatArray,
        shortlist: IntArray,
        k: int,
        adjustments: SparseScores | None,
        allowed: BoolArray | None,
    ) -> TopK:
        """Add the best high-bias items and all adjusted items to the shortlist, and return its k best."""
        if self._bias is not None:
            indices, keys, bias = self._high_bias_items
            best, _ = find_top_k(queries, keys, min(k, len(indices)), bias=bias, threads=1)
            shortlist = np.hstack([shortlist, indices[best]])
        if adjustments is not None:
            slots, slot_count = assign_slots(adjustments.query_indices, len(queries))
            if slot_count * len(queries) > MAX_SHORTLIST_ENTRIES:
                return self._exact.search_top_k(queries, k, adjustments=adjustments, allowed=allowed)
            shortlist = np.hstack([np.full((len(queries), slot_count), -1), shortlist])
            shortlist[adjustments.query_indices, slots] = adjustments.item_indices
        if allowed is not None:
            shortlist[~allowed[shortlist]] = -1
        return rerank_shortlist(queries, self._keys, shortlist, k, self._bias, adjustments)

    @cached_property
    def _high_bias_items(self) -> tuple[IntArray, FloatArray, FloatArray]:
        """The indices, keys and bias of the highest-bias items, which can win from unprobed lists."""
        assert self._bias is not None
        count = len(self._bias) // _HIGH_BIAS_RATIO
        indices = np.sort(np.argpartition(-self._bias, count)[:count])
        return indices, self._keys[indices], self._bias[indices]


def build_index(
    config: IndexConfig,
    keys: FloatArray,
    bias: FloatArray | None,
    queries: FloatArray,
    adjustments: SparseScores | None,
    target_recall: float,
    seed: int,
) -> ApproximateIndex:
    """Return an index with the cheapest search parameters that reach `target_recall`, or else the widest.

    Args:
        config: The `score` and `popularity` of the index. Its other fields are replaced.
        keys: float32 [item, dim].
        bias: float32 [item].
        queries: float32 [query, dim]. The first half tunes the parameters and the rest measures recall.
        adjustments: The exclusions of those queries.
        target_recall: The required fraction of the exact top RECALL_K.
        seed: Selects the keys on which the index is trained.
    """
    list_count = min(int(_LISTS_PER_ROOT * np.sqrt(len(keys))), len(keys) // _MIN_KEYS_PER_LIST)
    index = ApproximateIndex(build_inverted_lists(keys, bias, list_count, seed), config)
    searcher = FaissSearcher(index, keys, bias)
    expected, _ = ExactSearcher(keys, bias).search_top_k(queries, RECALL_K, adjustments=adjustments)
    tuning_count = len(queries) // 2

    def measure_recall(probe_count: int, factor: int, start: int = 0, stop: int = tuning_count) -> float:
        index.config = config.model_copy(update={"probe_count": probe_count, "shortlist_factor": factor})
        exclusions = slice_adjustments(adjustments, start, stop)
        actual, _ = searcher.search_top_k(queries[start:stop], RECALL_K, adjustments=exclusions)
        return float((expected[start:stop, :, None] == actual[:, None, :]).any(axis=2).mean())

    def estimate_cost(probe_count: int, factor: int) -> float:
        cost_per_probe = LISTS_PER_KEY * len(keys) / list_count + _PROBE_COST
        return probe_count * cost_per_probe + factor * RECALL_K * _RESCORE_COST

    grid = np.geomspace(_MIN_PROBE_COUNT, list_count, _PROBE_GRID_SIZE)
    probe_counts = np.unique(grid.round().astype(int)).tolist()
    best = list_count, SHORTLIST_FACTORS[-1]
    for factor in SHORTLIST_FACTORS:
        cheaper_counts = [
            count for count in probe_counts if estimate_cost(count, factor) < estimate_cost(*best)
        ]
        first = bisect_left(
            cheaper_counts, True, key=lambda count: measure_recall(count, factor) >= target_recall
        )
        if first < len(cheaper_counts):
            best = cheaper_counts[first], factor
    recall = measure_recall(*best, start=tuning_count, stop=len(queries))
    # A new object, so that the deserialised copy of the index is freed.
    return ApproximateIndex(index.data, index.config.model_copy(update={"recall_at_20": recall}))
