"""Tunes the ranker that uses vectors only: its score, its decay and its weight of popularity."""

from typing import get_args

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.evaluation.metrics import NDCG, compute_case_metrics, select_significant_best
from trailvec.evaluation.validation import ValidationSet
from trailvec.ranking.config import (
    LAST_ITEM_DECAY,
    BaseScorerConfig,
    RankerConfig,
    RankerSet,
    build_repeat_purchase_ranker,
    build_vector_rankers,
)
from trailvec.ranking.search.spaces import EmbeddingSpace, compute_session_vectors
from trailvec.settings import Settings
from trailvec.settings.training import ScoreName

VECTOR_DECAY_GRID = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
"""Factors by which a query item's weight falls with each step from the end."""
POPULARITY_WEIGHT_GRID = (0.0, 0.005, 0.01, 0.02, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.3, 0.5)
"""Weights of an item's log count, on the scale of a cosine."""
DEFAULT_POPULARITY_WEIGHT = 0.035
"""The weight for SGNS vectors without validation. Softmax vectors get none."""
DEFAULT_REPEAT_FEATURE = "again_0.85"
"""The feature that ranks a user's history without validation."""
NEAREST_SHORTLIST_SIZE, POPULAR_SHORTLIST_SIZE = 100, 25
"""Nearest and most popular items of each case that are reranked for every point of the grid."""
SCORE_SELECTION_QUERIES, GRID_SEARCH_QUERIES = 1000, 2000
"""Queries on which the score is selected, and on which the decay and popularity weight are."""
FULL_SAMPLE_ITEMS, MIN_SAMPLE_FRACTION = 8000, 0.35
"""Each query scans all items. Above this many items, those counts fall with the square root of their number,
down to this fraction."""
NORM_SAMPLE_SIZE = 1000
"""Vectors from which the mean norm is estimated."""
SCORING_BATCH_SIZE = 64
"""Cases whose shortlists are scored in one matrix product."""


def build_default_rankers(settings: Settings) -> dict[str, RankerSet]:
    """Return the rankers, by list type, that a model with `settings` stores when it has no validation."""
    task = settings.resolved_task
    has_tied_tables = task.objective == "softmax"
    score = settings.score or ("input" if has_tied_tables else "combined")
    decay = settings.decay if task.is_ordered else 1.0
    popularity_weight = 0.0 if has_tied_tables else DEFAULT_POPULARITY_WEIGHT
    rankers = build_vector_rankers(score, decay, popularity_weight)
    if task.query_type == "history":
        vector_ranker = rankers["recommend"].vectors
        repeat_ranker = build_repeat_purchase_ranker(DEFAULT_REPEAT_FEATURE, vector_ranker.base)
        rankers["recommend"] = RankerSet(deployed=repeat_ranker, vectors=vector_ranker)
    return rankers


def replace_base_config(ranker: RankerConfig, **changes: object) -> RankerConfig:
    """Return a copy of `ranker` with `changes` applied to the fields of its base scorer."""
    return ranker.model_copy(update={"base": ranker.base.model_copy(update=changes)})


def tune_vector_ranker(validation: ValidationSet, settings: Settings) -> RankerConfig:
    """Return the vector ranker with the best score, decay and popularity weight.

    Args:
        validation: The model and the cases to tune on.
        settings: The run's settings, which supply the defaults. An explicit `score` is kept.
    """
    model = validation.model
    ranker = build_default_rankers(settings)[validation.list_type.name].vectors
    # With tied tables, all scores give the same order.
    if not settings.score and model.input_vectors is not model.context_vectors:
        sample, gains = _sample_queries(validation, SCORE_SELECTION_QUERIES), {}
        for score in dict.fromkeys((str(ranker.base.score), *get_args(ScoreName))):
            _, gains[score] = tune_decay_and_popularity(sample, replace_base_config(ranker, score=score), ())
            model.retriever.clear_tables()
        ranker = replace_base_config(ranker, score=select_significant_best(gains))
    if ranker.base.decay != LAST_ITEM_DECAY:
        ranker, _ = tune_decay_and_popularity(validation, ranker)
    return ranker


def tune_decay_and_popularity(
    validation: ValidationSet, ranker: RankerConfig, decays: tuple[float, ...] = VECTOR_DECAY_GRID
) -> tuple[RankerConfig, FloatArray]:
    """Search a grid of decays and popularity weights, by reranking one shortlist for each case.

    Args:
        validation: The model and the cases to tune on.
        ranker: A vector ranker. Its own decay and weight are tried first, and win ties.
        decays: The other decays to try. They are ignored for baskets.

    Returns:
        The best ranker, and its weighted NDCG on each of the cases that were used.
    """
    validation = _sample_queries(validation, GRID_SEARCH_QUERIES)
    cases, tables, base = validation.cases, validation.tables, ranker.base
    if base.decay == LAST_ITEM_DECAY:  # Similar items use the plain score, which exported vectors reproduce.
        return ranker, compute_case_metrics(validation.rank_targets(ranker))[NDCG] * cases.weights
    space = tables.get_space(base.score)
    # Dot products of unnormalized vectors have a larger scale than cosines.
    sampled_keys = space.keys[:: 1 + len(space.keys) // NORM_SAMPLE_SIZE]
    scale = round(float(np.linalg.norm(sampled_keys, axis=1).mean()), 3)
    scaled_ranker = replace_base_config(ranker, popularity=base.popularity * scale)
    shortlists = _build_shortlists(validation, scaled_ranker)
    is_target = shortlists == cases.targets[:, None]
    is_listed = is_target.any(axis=1)
    shortlists, is_target = shortlists[is_listed], is_target[is_listed]
    log_counts = tables.get_popularity_bias(BaseScorerConfig(popularity=1))[shortlists]
    queries = cases.queries.items.take_rows(cases.query_indices[is_listed])
    decays = (base.decay,) if ranker.is_basket else (base.decay, *decays)
    similarities_by_decay = _score_shortlists(space, queries, shortlists, decays)
    gains = {}
    for decay, similarities in zip(decays, similarities_by_decay, strict=True):
        for weight in (base.popularity, *POPULARITY_WEIGHT_GRID):
            scores = similarities + scale * weight * log_counts
            ranks = np.full(len(cases), np.inf)
            ranks[is_listed] = (scores >= scores[is_target][:, None]).sum(axis=1)
            gains[decay, scale * weight] = compute_case_metrics(ranks)[NDCG] * cases.weights
    best_decay, best_weight = max(gains, key=lambda choice: gains[choice].sum())
    best_ranker = replace_base_config(ranker, decay=best_decay, popularity=best_weight)
    return best_ranker, gains[best_decay, best_weight]


def _sample_queries(validation: ValidationSet, count: int) -> ValidationSet:
    fraction = np.clip(np.sqrt(FULL_SAMPLE_ITEMS / len(validation.model.vocabulary)), MIN_SAMPLE_FRACTION, 1)
    return validation.take_first_queries(int(fraction * count))


def _build_shortlists(validation: ValidationSet, ranker: RankerConfig) -> IntArray:
    """Return each case's nearest items and then the popular ones, shape (cases, slots). A duplicate is -1."""
    nearest = validation.rank_items(ranker, NEAREST_SHORTLIST_SIZE)
    # Without popular items, a higher weight could not show its gain where the vectors are uninformative.
    popularity_ranker = replace_base_config(ranker, score=None, popularity=1.0)
    popular = validation.rank_items(popularity_ranker, POPULAR_SHORTLIST_SIZE)
    is_duplicate = (popular[:, :, None] == nearest[:, None]).any(axis=2)
    return np.hstack([nearest, np.where(is_duplicate, -1, popular)])


def _score_shortlists(
    space: EmbeddingSpace, queries: RaggedArray, shortlists: IntArray, decays: tuple[float, ...]
) -> FloatArray:
    """Return each shortlisted item's score, shape (decays, cases, slots). An empty slot is -inf."""
    scores = np.empty((len(decays), *shortlists.shape), np.float32)
    for start in range(0, len(shortlists), SCORING_BATCH_SIZE):
        batch = np.arange(start, min(start + SCORING_BATCH_SIZE, len(shortlists)))
        query_vectors = compute_session_vectors(queries.take_rows(batch), space.queries, *decays)
        item_vectors = space.keys.take(shortlists[batch], axis=0)
        scores[:, batch] = (item_vectors @ query_vectors.mT).transpose(2, 0, 1)
    scores[:, shortlists < 0] = -np.inf
    return scores
