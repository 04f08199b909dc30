"""Fits the ranker for user histories. A query has many targets, so each candidate is a binary example."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import BoolArray, FloatArray
from trailvec.evaluation.ranker_training.boosting import train_lightgbm
from trailvec.evaluation.validation import ValidationSet
from trailvec.ranking.candidates import list_usable_sources
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.engine import RANKING_BATCH_SIZE
from trailvec.ranking.features import FeatureExtractor, list_usable_features
from trailvec.ranking.scoring import generate_candidates
from trailvec.ranking.search.batching import map_batches

MIN_TARGETS = 200
"""Targets among the candidates that are required to train trees."""
NEGATIVES_PER_QUERY = 30
"""The expected number of sampled candidates for each query."""
SAMPLING_EXPONENT = 0.5
"""Candidates are sampled by their initial odds to this power."""
MIN_TREES, MAX_TREES, TARGETS_PER_TREE = 100, 300, 60
"""The number of trees grows from the minimum, by one for each TARGETS_PER_TREE targets, up to the maximum."""
MAX_FULL_WEIGHT_TARGETS = 10
"""Targets of one query above which its rows weigh less, since a list of ten cannot hold them all."""
PARAMETERS = {"objective": "binary", "learning_rate": 0.04, "lambda_l2": 20, "feature_fraction": 0.5}
"""Additions to `boosting.LIGHTGBM_PARAMETERS`."""
INITIAL_WEIGHTS = {"again_0.85": 0.5, "latest_few": 0.3}
"""The linear weights that give the initial log-odds, which the trees correct."""
_GENERAL_SOURCES = {"best_sellers": 60, "nearest": 20}
_GENERAL_FEATURES = ("session_length", "repeat_rate")
_TIMED_FEATURES = ("trend_short", "trend_medium", "trend_long", "age", "idle", "success_rate")


class _BinaryExamples(NamedTuple):
    """Targets and sampled negatives. `features` has shape (rows, features), and the others (rows,)."""

    features: FloatArray
    is_target: BoolArray
    initial_scores: FloatArray
    weights: FloatArray


def fit_history_ranker(training: ValidationSet, vector_ranker: RankerConfig, seed: int) -> list[RankerConfig]:
    """Return a list with the boosted ranker, or an empty list if there are too few examples.

    Args:
        training: The model and the cases to train on.
        vector_ranker: Its base scorer generates the nearest candidates.
        seed: The seed of all sampling.
    """
    tables, list_type = training.tables, training.list_type
    feature_names = [*list_usable_features(tables, list_type.query_type), *_GENERAL_FEATURES]
    if tables.has_arrays(["log_is_timed"]):
        feature_names += _TIMED_FEATURES
    ranker = RankerConfig(
        name="trees",
        base=vector_ranker.base,
        sources=list_usable_sources(tables, list_type.query_type, list_type.exclude_seen) | _GENERAL_SOURCES,
        weights=INITIAL_WEIGHTS,
        features=tuple(feature_names),
        coverage=1,
        is_pointwise=True,
    )
    features, is_target, initial_scores, weights = _collect_binary_examples(training, ranker, seed)
    target_count = int(is_target.sum())
    if target_count < MIN_TARGETS or is_target.all():
        return []
    weights = weights / weights[is_target].mean()
    trees = train_lightgbm(
        features,
        feature_names,
        dataset_fields={"label": is_target, "init_score": initial_scores, "weight": weights},
        parameter_overrides=PARAMETERS,
        tree_count=min(MAX_TREES, MIN_TREES + target_count // TARGETS_PER_TREE),
        seed=seed,
        thread_count=training.thread_count,
    )
    return [ranker.model_copy(update={"trees": trees})]


def _collect_binary_examples(training: ValidationSet, ranker: RankerConfig, seed: int) -> _BinaryExamples:
    cases, extractor = training.cases, FeatureExtractor([*ranker.features, *ranker.weights])
    columns = [extractor.feature_indices[name] for name in ranker.features]
    case_queries = cases.query_indices
    target_keys, target_counts = case_queries << 32 | cases.targets, np.bincount(case_queries)

    def collect_batch(start: int, stop: int) -> _BinaryExamples:
        queries = cases.queries.take_queries(np.arange(start, stop))
        candidate_set = generate_candidates(training.tables, ranker, queries)
        values, query_indices = extractor(candidate_set), candidate_set.query_indices
        first_case, stop_case = np.searchsorted(case_queries, [start, stop])
        candidate_keys = (query_indices + start) << 32 | candidate_set.candidates.values
        is_target = np.isin(candidate_keys, target_keys[first_case:stop_case])
        scores = sum(
            weight * values[extractor.feature_indices[name]] for name, weight in ranker.weights.items()
        )
        sampling_weights = np.exp(SAMPLING_EXPONENT * scores)
        query_totals = np.bincount(query_indices, sampling_weights)[query_indices]
        probabilities = np.minimum(NEGATIVES_PER_QUERY * sampling_weights / query_totals, 1)
        draws = np.random.default_rng([seed, start]).random(len(query_indices))
        is_sampled = is_target | (draws < probabilities)
        # Subsampling the negatives divides each row's odds by its sampling probability.
        initial_scores = scores - np.log(probabilities)
        row_target_counts = target_counts[query_indices[is_sampled] + start]
        return _BinaryExamples(
            features=values.T[is_sampled][:, columns],
            is_target=is_target[is_sampled],
            initial_scores=initial_scores[is_sampled],
            weights=np.minimum(1, np.sqrt(MAX_FULL_WEIGHT_TARGETS / row_target_counts)),
        )

    batches = map_batches(collect_batch, len(cases.queries), RANKING_BATCH_SIZE, training.thread_count)
    return _BinaryExamples(*map(np.concatenate, zip(*batches, strict=True)))
