"""Fallback lists for empty and low-support queries: items with similar content, then recent best sellers."""

from functools import cached_property

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray, compute_unique
from trailvec.ranking.content import (
    CATEGORY_SIMILARITY,
    EMBEDDING_SIMILARITY,
    MAX_CONTENT_CANDIDATES,
    TRAIT_SIMILARITY,
    TYPE_SIMILARITY,
    WORD_SIMILARITY,
    ContentScorer,
    ItemContent,
    WeightedQueries,
)
from trailvec.ranking.search.top_k import TopK, compute_top_k_threshold, create_empty_top_k
from trailvec.ranking.supplied_candidates import CandidateQueries, select_best_candidates

_CONTENT_WEIGHTS = frozendict(
    {
        TYPE_SIMILARITY: 2.0,
        CATEGORY_SIMILARITY: 2.0,
        WORD_SIMILARITY: 2.0,
        EMBEDDING_SIMILARITY: 2.0,
        TRAIT_SIMILARITY: 1.0,
    }
)
"""A rare item's list comes from its product type. Its price has no weight."""


class FallbackRanker:
    """Scores an item by its fraction of the recent sales, plus its content similarity to the query.

    The similarity is multiplied by the item's log count relative to the largest, which demotes rare items,
    and by a factor that demotes items that are out of season.

    Args:
        counts: [item], the number of events, in descending order.
        content: The items' content.
        trending_scores: float32 [item], each item's fraction of the recent sales.
        season_penalties: [item], from `compute_item_penalties`.
    """

    def __init__(
        self,
        counts: IntArray,
        content: ItemContent,
        trending_scores: FloatArray,
        season_penalties: FloatArray,
    ) -> None:
        self._content = content
        self._trending_scores = trending_scores
        self._trending_order = np.argsort(-trending_scores, kind="stable")
        season_factors = np.exp(-season_penalties[:MAX_CONTENT_CANDIDATES])
        log_counts = np.log(2 + counts[:MAX_CONTENT_CANDIDATES])
        self._similarity_weights = (season_factors * log_counts / log_counts.max()).astype(np.float32)

    def rank_items(
        self, queries: Queries, k: int, allowed: BoolArray | None, exclude_seen: bool, use_content: bool
    ) -> TopK:
        """Return the k best items for each query. An empty query gets the recent best sellers.

        Args:
            queries: The queries.
            k: Slots per query.
            allowed: bool [item], the items that may be returned. None allows all.
            exclude_seen: Whether to exclude each query's own items.
            use_content: Whether content similarity is added to the scores.
        """
        if isinstance(queries, CandidateQueries):
            candidate_scores = self._trending_scores[queries.candidates.values]
            return select_best_candidates(queries.candidates, candidate_scores, k, allowed)
        item_indices, scores = create_empty_top_k(len(queries), k)
        items, fractions = queries.items, self._trending_scores
        eligible = (
            self._trending_order if allowed is None else self._trending_order[allowed[self._trending_order]]
        )
        is_empty = items.lengths == 0
        popular = eligible[:k]
        item_indices[is_empty, : len(popular)] = popular
        scores[is_empty, : len(popular)] = fractions[popular]
        for query in np.flatnonzero(~is_empty):
            seen = np.unique(items.values[items.offsets[query] : items.offsets[query + 1]])
            similarities = self._compute_similarities(seen) if use_content else self._similarity_weights * 0
            if allowed is not None:
                similarities = similarities * allowed[:MAX_CONTENT_CANDIDATES]
            similar_items = _select_best_items(similarities, fractions, k + len(seen))
            candidates = compute_unique(np.append(similar_items, eligible[: k + len(seen)]))
            candidates = np.setdiff1d(candidates, seen, assume_unique=True)
            has_similarity = candidates < len(similarities)
            candidate_scores = (
                fractions[candidates] + similarities.take(candidates, mode="clip") * has_similarity
            )
            if not exclude_seen:  # Users often return to the items that they have just viewed.
                seen = seen if allowed is None else seen[allowed[seen]]
                candidates = np.append(candidates, seen)
                candidate_scores = np.append(candidate_scores, 1 + fractions[seen])
            best = np.argsort(-candidate_scores, kind="stable")[:k]
            item_indices[query, : len(best)] = candidates[best]
            scores[query, : len(best)] = candidate_scores[best]
        return item_indices, scores

    def _compute_similarities(self, items: IntArray) -> FloatArray:
        """Return the weighted similarity of each of the most frequent items to the mean of `items`."""
        query = RaggedArray(items, np.array([0, len(items)]))
        (cosines,) = self._content_scorer(WeightedQueries.from_weights(query, np.ones(len(items))))
        similarities: FloatArray = cosines.clip(0) * self._similarity_weights
        return similarities

    @cached_property
    def _content_scorer(self) -> ContentScorer:
        content = self._content
        weights = {name: weight for name, weight in _CONTENT_WEIGHTS.items() if content.has_similarity(name)}
        fractions = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        return ContentScorer(content, np.arange(len(self._similarity_weights)), fractions)


def _select_best_items(similarities: FloatArray, sales_fractions: FloatArray, count: int) -> IntArray:
    """Return items with a positive similarity, including the `count` whose sum of both values is highest."""
    item_indices = np.flatnonzero(similarities > 0)
    scores = similarities[item_indices] + sales_fractions[item_indices]
    is_best: BoolArray = scores > compute_top_k_threshold(scores[None], count)[0, 0]
    return item_indices[is_best]
