"""Generation of a ranker's candidates, their scoring by features, and selection of the k best."""

from dataclasses import dataclass, replace

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.candidate_sharing import get_or_collect_candidates
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.features import FeatureExtractor
from trailvec.ranking.kernels import compute_hash_capacity, find_hash_slot, push_top_k
from trailvec.ranking.memoization import memoize
from trailvec.ranking.probabilities import apply_sigmoid, apply_softmax
from trailvec.ranking.search.top_k import TopK
from trailvec.ranking.tables import RankingTables
from trailvec.ranking.trees import add_tree_scores, parse_trees
from trailvec.utils.jit import compile_inline, compile_kernel

_ALLOW_ALL = np.empty(0, bool)
"""Stands for None in the kernel, so that it is compiled for one type."""
_SENTINEL_ITEM = 2**31
"""With a score of -inf, ranks below every real item."""


def generate_candidates(
    tables: RankingTables, ranker: RankerConfig, queries: Queries, exact: bool = False
) -> CandidateSet:
    """Return the candidates that a ranker's sources give for some queries.

    Args:
        tables: The model's tables.
        ranker: Supplies the sources and the base scorer.
        queries: The queries, none of them empty.
        exact: Whether to ignore approximate indexes.
    """
    return get_or_collect_candidates(build_query_batch(tables, ranker, queries, exact), ranker.sources)


def build_query_batch(
    tables: RankingTables, ranker: RankerConfig, queries: Queries, exact: bool = False
) -> QueryBatch:
    """Return the queries in the form that `ranker` reads. The arguments are as for `generate_candidates`."""
    if ranker.is_basket:
        queries = queries.to_baskets()
    elif queries.items.values.dtype != np.int64:  # Another dtype would compile every kernel again.
        items = RaggedArray(queries.items.values.astype(np.int64), queries.items.offsets)
        queries = replace(queries, items=items)
    return QueryBatch(tables, ranker.base, queries, exact)


class CandidateScorer:
    """A ranker with its features resolved and its trees parsed.

    Attributes:
        ranker: The configuration.
        features: Computes the features of the ranker's weights and trees.
        weights: float32 [feature], the linear weights in the order of `features`.
        trees: The parsed trees, or None.
    """

    def __init__(self, ranker: RankerConfig) -> None:
        self.ranker = ranker
        self.features = FeatureExtractor([*ranker.weights, *ranker.features])
        feature_indices = self.features.feature_indices
        self.weights = np.array([ranker.weights.get(name, 0) for name in feature_indices], np.float32)
        tree_inputs = [feature_indices[name] for name in ranker.features]
        self.trees = parse_trees(ranker.trees, tree_inputs) if ranker.trees else None

    def compute_raw_scores(self, candidate_set: CandidateSet) -> FloatArray:
        """Return float32 [candidate], the weighted sum of its features plus the trees' output."""
        feature_values = self.features(candidate_set)
        scores = _sum_weighted_features(feature_values, self.weights)
        if self.trees:
            add_tree_scores(self.trees, feature_values, scores)
        return scores

    def compute_scores(self, candidate_set: CandidateSet) -> tuple[FloatArray, FloatArray]:
        """Return float32 [candidate], the final scores, and float32 [query], the lowest probabilities."""
        candidates = candidate_set.candidates
        scores = self.compute_raw_scores(candidate_set)
        min_probabilities: FloatArray = np.ones(len(candidates), np.float32)
        if self.ranker.is_pointwise:
            scores = apply_sigmoid(scores)
            np.minimum.at(min_probabilities, candidate_set.query_indices, scores)
        elif self.ranker.coverage is not None:
            min_probabilities = apply_softmax(scores, candidates.offsets, self.ranker.coverage)
        return scores, min_probabilities

    def select_top_k(
        self, candidate_set: CandidateSet, k: int, exclude_seen: bool, allowed: BoolArray | None
    ) -> tuple[TopK, FloatArray]:
        """Score all candidates, and then filter them, so that no filter changes a score.

        Args:
            candidate_set: The queries and their candidates.
            k: Slots per query.
            exclude_seen: Whether to exclude each query's own items.
            allowed: bool [item], the items that may be returned. None allows all.

        Returns:
            The k best candidates that pass the filters, and float32 [query], the lowest probability of any
            candidate. That is 1 if the scores are not probabilities.
        """
        scores, min_probabilities = self.compute_scores(candidate_set)
        return select_scored_candidates(candidate_set, scores, k, exclude_seen, allowed), min_probabilities


def select_scored_candidates(
    candidate_set: CandidateSet, scores: FloatArray, k: int, exclude_seen: bool, allowed: BoolArray | None
) -> TopK:
    """Return the k best candidates by `scores`, float32 [candidate]. See `CandidateScorer.select_top_k`."""
    candidates, items = candidate_set.candidates, candidate_set.batch.queries.items
    excluded_offsets = items.offsets if exclude_seen else np.zeros_like(items.offsets)
    allowed = _ALLOW_ALL if allowed is None else allowed
    return _select_best_candidates(
        scores, candidates.values, candidates.offsets, items.values, excluded_offsets, allowed, k
    )


def get_candidate_scorer(tables: RankingTables, ranker: RankerConfig) -> CandidateScorer:
    """Return the scorer of `ranker`, which is built once and kept with `tables`."""
    return _build_scorer(tables, _RankerKey(ranker))


@dataclass(eq=False, slots=True)
class _RankerKey:
    """A cache key that compares rankers by identity, because they hold dicts and cannot be hashed."""

    ranker: RankerConfig

    def __hash__(self) -> int:
        return id(self.ranker)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RankerKey) and other.ranker is self.ranker


@memoize
def _build_scorer(_tables: RankingTables, key: _RankerKey) -> CandidateScorer:
    return CandidateScorer(key.ranker)


@compile_kernel
def _sum_weighted_features(feature_values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return `weights @ feature_values`, with bits that do not depend on the batch."""
    scores = np.zeros(feature_values.shape[1], np.float32)
    for feature, weight in enumerate(weights):
        if weight:
            for position in range(len(scores)):
                scores[position] += weight * feature_values[feature, position]
    return scores


@compile_kernel
def _select_best_candidates(
    scores: FloatArray,
    candidates: IntArray,
    candidate_offsets: IntArray,
    excluded_items: IntArray,
    excluded_offsets: IntArray,
    allowed: BoolArray,
    k: int,
) -> TopK:
    """Return each query's k best candidates that are allowed and not excluded. An empty mask allows all."""
    query_count = len(candidate_offsets) - 1
    best_items = np.full((query_count, k), -1)
    best_scores = np.full((query_count, k), -np.inf, np.float32)
    for query in range(query_count):
        capacity = compute_hash_capacity(excluded_offsets[query + 1] - excluded_offsets[query])
        excluded = np.full(capacity, -1, np.int32)
        for item in excluded_items[excluded_offsets[query] : excluded_offsets[query + 1]]:
            excluded[find_hash_slot(excluded, capacity, item)] = item
        heap_size = min(k, candidate_offsets[query + 1] - candidate_offsets[query])
        heap_items, heap_scores = best_items[query, :heap_size], best_scores[query, :heap_size]
        for position in range(candidate_offsets[query], candidate_offsets[query + 1]):
            item = candidates[position]
            if excluded[find_hash_slot(excluded, capacity, item)] < 0 and (not len(allowed) or allowed[item]):
                push_top_k(heap_items, heap_scores, item, scores[position])
        _sort_heap(heap_items, heap_scores)
    return best_items, best_scores


@compile_inline
def _sort_heap(heap_items: IntArray, heap_scores: FloatArray) -> None:
    """Sort a heap in place, best first, by repeatedly moving its worst entry behind it."""
    for size in range(len(heap_items) - 1, 0, -1):
        item, score = heap_items[size], heap_scores[size]
        heap_items[size], heap_scores[size] = heap_items[0], heap_scores[0]
        heap_items[0], heap_scores[0] = _SENTINEL_ITEM, -np.inf
        push_top_k(heap_items[:size], heap_scores[:size], item, score)
