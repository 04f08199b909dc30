"""The single path from queries to ranked lists, shared by evaluation, the gate, exports and serving."""

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray
from trailvec.ranking.config import LAST_ITEM_DECAY, BaseScorerConfig, NewItemScorerConfig, RankerConfig
from trailvec.ranking.search.adjustments import SparseScores, build_exclusions
from trailvec.ranking.search.batching import map_batches
from trailvec.ranking.search.spaces import compute_session_vectors
from trailvec.ranking.search.top_k import TopK, concatenate_queries, concatenate_slots
from trailvec.ranking.supplied_candidates import CandidateQueries, select_best_candidates
from trailvec.ranking.tables import RankingTables
lazy from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
lazy from trailvec.ranking.cold_start import merge_new_items, score_new_items
lazy from trailvec.ranking.relation_scoring import score_related_items
lazy from trailvec.ranking.scoring import (
    build_query_batch,
    generate_candidates,
    get_candidate_scorer,
    select_scored_candidates,
)

RANKING_BATCH_SIZE = 128
"""Queries whose candidates and features are in memory together."""
_BASE_SCORE_RANKER = RankerConfig(weights={"base": 1})
"""Gives each supplied candidate its base score, for a ranker that has no features."""


def rank_items(
    tables: RankingTables,
    ranker: RankerConfig,
    queries: Queries,
    k: int,
    *,
    exclude_seen: bool,
    allowed: BoolArray | None = None,
    exact: bool = False,
    threads: int | None = None,
) -> TopK:
    """Return the k best items for each query.

    A query defines one order of all items, which does not depend on its batch, on k or on the filters.

    Args:
        tables: The model's tables.
        ranker: The ranker to apply.
        queries: The queries, none of them empty. `CandidateQueries` are ranked over their own candidates.
        k: Slots per query.
        exclude_seen: Whether to exclude each query's own items.
        allowed: bool [item], the items that may be returned. None allows all.
        exact: Whether to ignore approximate indexes.
        threads: Threads for batches of queries. None uses every CPU.
    """
    if isinstance(queries, CandidateQueries):
        return _rank_supplied_candidates(tables, ranker, queries, k, exclude_seen, allowed, threads)
    if not ranker.sources:
        items = (queries.to_baskets() if ranker.is_basket else queries).items
        exclusions = build_exclusions(items) if exclude_seen else None
        vectors = _compute_query_vectors(tables, ranker.base, items)
        return search_by_base_score(tables, ranker.base, vectors, k, exclusions, allowed, exact, threads)
    scorer = get_candidate_scorer(tables, ranker)
    has_probabilities = ranker.coverage is not None

    def rank_batch(start: int, stop: int) -> TopK:
        subset = queries if stop - start == len(queries) else queries.take_queries(np.arange(start, stop))
        if ranker.relation:
            candidate_set, candidate_scores, min_scores = score_related_items(tables, ranker, subset, exact)
            item_indices, scores = select_scored_candidates(
                candidate_set, candidate_scores, k, exclude_seen, allowed
            )
        else:
            candidate_set = generate_candidates(tables, ranker, subset, exact)
            (item_indices, scores), min_scores = scorer.select_top_k(candidate_set, k, exclude_seen, allowed)
        # With probabilities, other items only fill empty slots. With raw scores, they compete in every query.
        pending = np.flatnonzero(item_indices[:, -1] < 0) if has_probabilities else np.arange(len(subset))
        if len(pending):
            items = candidate_set.batch.queries.items.take_rows(pending)
            candidates = candidate_set.candidates.take_rows(pending)
            exclusions = build_exclusions(candidates, items) if exclude_seen else build_exclusions(candidates)
            vectors = _compute_query_vectors(tables, ranker.base, items)
            other_indices, other_scores = search_by_base_score(
                tables, ranker.base, vectors, k, exclusions, allowed, exact, threads=1
            )
            if has_probabilities:
                other_scores = _compress_scores(other_scores, min_scores[pending, None])
            item_indices[pending], scores[pending] = _merge_top_k(
                (item_indices[pending], scores[pending]), (other_indices, other_scores), has_probabilities
            )
        if ranker.new_items and tables.inferred_count:
            new_items = _score_new_items_once(candidate_set.batch, ranker.new_items, k, exclude_seen, allowed)
            return merge_new_items((item_indices, scores), new_items)
        return item_indices, scores

    return concatenate_queries(map_batches(rank_batch, len(queries), RANKING_BATCH_SIZE, threads))


def search_by_base_score(
    tables: RankingTables,
    base: BaseScorerConfig,
    vectors: FloatArray,
    k: int,
    exclusions: SparseScores | None,
    allowed: BoolArray | None,
    exact: bool,
    threads: int | None,
) -> TopK:
    """Return the k items with the highest base score for each query vector.

    Args:
        tables: The model's tables.
        base: Selects the keys and the popularity bias.
        vectors: float32 [query, dim].
        k: Slots per query.
        exclusions: The (query, item) pairs that may not be returned.
        allowed: bool [item], the items that may be returned. None allows all.
        exact: Whether to ignore approximate indexes.
        threads: Threads for batches of queries. None uses every CPU.
    """
    if base.score is None and base.popularity:
        # Without vectors, all queries order the items identically, so only the first few can be returned.
        max_excluded = 0 if exclusions is None else int(np.bincount(exclusions.query_indices).max(initial=0))
        allowed = _mask_first_items(tables.get_popularity_order(base), allowed, k + max_excluded)
    searcher = tables.get_searcher(base, bool(exact))
    return searcher.search_top_k(vectors, k, adjustments=exclusions, allowed=allowed, threads=threads)


def _rank_supplied_candidates(
    tables: RankingTables,
    ranker: RankerConfig,
    queries: CandidateQueries,
    k: int,
    exclude_seen: bool,
    allowed: BoolArray | None,
    threads: int | None,
) -> TopK:
    """Return the k best of each query's own candidates. No candidate source or vector search runs."""
    scorer = get_candidate_scorer(tables, ranker if ranker.sources else _BASE_SCORE_RANKER)

    def rank_batch(start: int, stop: int) -> TopK:
        subset = queries if stop - start == len(queries) else queries.take_queries(np.arange(start, stop))
        batch, candidates = build_query_batch(tables, ranker, subset), subset.candidates
        is_seen = np.zeros(len(candidates.values), bool)
        if exclude_seen or subset.lists_seen_last:
            is_seen = np.isin(candidates.pair_keys, subset.items.pair_keys)
        scored_candidates = candidates.filter_values(~is_seen)
        scores, _ = scorer.compute_scores(CandidateSet(batch, scored_candidates))
        top_k = select_best_candidates(scored_candidates, scores, k, allowed)
        if exclude_seen or not is_seen.any():
            return top_k
        # A seen item gets 0, or its query's lowest score if that is negative.
        min_scores = np.zeros(len(subset), np.float32)
        np.minimum.at(min_scores, scored_candidates.row_indices, scores)
        seen = candidates.filter_values(is_seen)
        seen_top_k = select_best_candidates(seen, min_scores[seen.row_indices], k, allowed)
        return _merge_top_k(top_k, seen_top_k, append_second=True)

    return concatenate_queries(map_batches(rank_batch, len(queries), RANKING_BATCH_SIZE, threads))


def _score_new_items_once(
    batch: QueryBatch, config: NewItemScorerConfig, k: int, exclude_seen: bool, allowed: BoolArray | None
) -> TopK:
    """Return the result of `score_new_items`, which the rankers that share `batch` reuse."""
    key = (score_new_items, config, k, exclude_seen, None if allowed is None else id(allowed))
    if key not in batch.cache:
        # The entry holds `allowed`, so that no other mask gets its id.
        batch.cache[key] = score_new_items(batch, config, k, exclude_seen, allowed), allowed
    new_items: TopK = batch.cache[key][0]
    return new_items


def _compute_query_vectors(tables: RankingTables, base: BaseScorerConfig, items: RaggedArray) -> FloatArray:
    """Return float32 [query, dim] with NumPy, so that a vectors-only ranker does not import numba."""
    vectors = tables.get_space(base.score).queries
    if base.decay == LAST_ITEM_DECAY or base.score is None:  # Without a score, every vector is zero.
        return vectors[items.last_values]
    return compute_session_vectors(items, vectors, base.decay)[:, 0]


def _mask_first_items(order: IntArray, allowed: BoolArray | None, count: int) -> BoolArray:
    """Return a mask of the first `count` allowed items in `order`, a permutation of all items."""
    mask = np.zeros(len(order), bool)
    mask[(order if allowed is None else order[allowed[order]])[:count]] = True
    return mask


def _compress_scores(scores: FloatArray, upper_bounds: FloatArray) -> FloatArray:
    """Map scores monotonically into (0, upper_bounds). Empty slots keep -inf."""
    with np.errstate(invalid="ignore"):
        compressed = upper_bounds * (1 + scores / (1 + np.abs(scores))) / 2
    return np.where(scores > -np.inf, compressed, scores)


def _merge_top_k(first: TopK, second: TopK, append_second: bool) -> TopK:
    """Return k slots of two results: all of `first` before `second` if `append_second`, or else by score."""
    k = first[0].shape[1]
    item_indices, scores = concatenate_slots(first, second)
    if append_second:
        order = (item_indices < 0).argsort(axis=1, kind="stable")
    else:
        order = np.lexsort((item_indices, -scores), axis=1)
    return np.take_along_axis(item_indices, order[:, :k], 1), np.take_along_axis(scores, order[:, :k], 1)
