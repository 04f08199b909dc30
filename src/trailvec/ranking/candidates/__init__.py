"""Candidate sources: their registry, and the merging of their results.

A source is one function in a module of this package, decorated with `register_source`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from trailvec.data.queries import DEFAULT_QUERY_TYPES, QueryType
from trailvec.data.ragged import IntArray, RaggedArray
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.kernels import compute_hash_capacity, find_hash_slot
from trailvec.ranking.tables import RankingTables
from trailvec.utils.jit import compile_kernel
from trailvec.utils.plugins import import_submodules

type CandidateFinder = Callable[[QueryBatch, int], IntArray]
"""Takes a batch and a size, and returns item indices [query, slot] in any order, with -1 in empty slots."""


@dataclass(frozen=True)
class CandidateSource:
    """A source's function, with the arguments of `register_source`."""

    find_candidates: CandidateFinder
    size: int
    required_arrays: tuple[str, ...]
    query_types: tuple[QueryType, ...]
    includes_seen: bool


_SOURCES: dict[str, CandidateSource] = {}


def register_source(
    key: str,
    size: int,
    required_arrays: tuple[str, ...] = (),
    query_types: tuple[QueryType, ...] = DEFAULT_QUERY_TYPES,
    includes_seen: bool = False,
) -> Callable[[CandidateFinder], CandidateFinder]:
    """Return a decorator that registers a candidate source.

    Args:
        key: The source's name in `RankerConfig.sources`. Models store it, so it must not change.
        size: The number of candidates that a new ranker requests for each query.
        required_arrays: A new ranker uses the source only if its model has these learned arrays.
        query_types: A new ranker uses the source only for these query types.
        includes_seen: Whether the source may return a query's own items. They are dropped from other
            sources' results. A new ranker that excludes seen items does not use such a source.
    """

    def register_finder(finder: CandidateFinder) -> CandidateFinder:
        _SOURCES[key] = CandidateSource(finder, size, required_arrays, query_types, includes_seen)
        return finder

    return register_finder


def list_usable_sources(tables: RankingTables, query_type: QueryType, exclude_seen: bool) -> dict[str, int]:
    """Return the sizes of the sources that a new ranker uses, by key, in key order.

    Args:
        tables: The model's tables.
        query_type: The type of the ranker's queries.
        exclude_seen: Whether its lists exclude a query's own items.
    """
    import_submodules(__name__)
    return {
        key: source.size
        for key, source in sorted(_SOURCES.items())
        if query_type in source.query_types
        and tables.has_arrays(source.required_arrays)
        and not (exclude_seen and source.includes_seen)
    }


def collect_candidates(batch: QueryBatch, sizes: Mapping[str, int]) -> CandidateSet:
    """Return the union of some sources' candidates, sorted by item index within each query.

    Args:
        batch: The queries.
        sizes: The number of candidates to request from each source, by key.
    """
    import_submodules(__name__)
    seen_results: list[IntArray] = []
    other_results: list[IntArray] = []
    for key, size in sizes.items():
        source = _SOURCES[key]
        results = seen_results if source.includes_seen else other_results
        results.append(source.find_candidates(batch, size))
    item_indices = np.concatenate([*seen_results, *other_results], axis=1, dtype=np.int64)
    seen_slot_count = sum(result.shape[1] for result in seen_results)
    items = batch.queries.items
    candidates, offsets = _deduplicate_candidates(item_indices, seen_slot_count, items.values, items.offsets)
    return CandidateSet(batch, RaggedArray(candidates, offsets))


@compile_kernel
def _deduplicate_candidates(
    item_indices: IntArray, seen_slot_count: int, query_items: IntArray, query_offsets: IntArray
) -> tuple[IntArray, IntArray]:
    """Return the values and offsets of each query's distinct, sorted candidates.

    A query's own items are accepted only from the first `seen_slot_count` columns of `item_indices`.
    """
    query_count, column_count = item_indices.shape
    candidates = np.empty(item_indices.size, np.int64)
    offsets = np.zeros(query_count + 1, np.int64)
    for query in range(query_count):
        capacity = compute_hash_capacity(column_count + query_offsets[query + 1] - query_offsets[query])
        keys = np.full(capacity, -1, np.int32)
        stop = offsets[query]
        for column in range(column_count):
            if column == seen_slot_count:
                for event in range(query_offsets[query], query_offsets[query + 1]):
                    keys[find_hash_slot(keys, capacity, query_items[event])] = query_items[event]
            item = item_indices[query, column]
            slot = find_hash_slot(keys, capacity, max(item, 0))
            if item >= 0 and keys[slot] < 0:
                keys[slot] = item
                candidates[stop] = item
                stop += 1
        candidates[offsets[query] : stop].sort()
        offsets[query + 1] = stop
    return candidates[: offsets[-1]], offsets
