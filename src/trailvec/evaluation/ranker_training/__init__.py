"""Fits rankers on validation cases, and selects the one to deploy on cases that none was fitted on."""

from dataclasses import replace

import numpy as np

from trailvec.data.cases import Cases
from trailvec.data.queries import MISSING_EVENT_TYPE, MISSING_TIME
from trailvec.evaluation.baselines import tune_baselines
from trailvec.evaluation.metrics import select_significant_best
from trailvec.evaluation.ranker_training.boosting import MIN_TREE_EXAMPLES, fit_softmax_trees
from trailvec.evaluation.ranker_training.examples import collect_examples
from trailvec.evaluation.ranker_training.histories import fit_history_ranker
from trailvec.evaluation.ranker_training.lightgbm_client import start_idle_worker
from trailvec.evaluation.ranker_training.linear import (
    calibrate_ranker,
    fit_linear_weights,
    get_candidate_base,
    refine_linear_ranker,
)
from trailvec.evaluation.validation import ValidationSet
from trailvec.evaluation.vector_scoring import replace_base_config, tune_decay_and_popularity
from trailvec.ranking.candidates import list_usable_sources
from trailvec.ranking.config import RankerConfig, RankerSet
from trailvec.ranking.features import list_recency_features, list_usable_features
from trailvec.ranking.tables import NEXT_VECTORS

SELECTION_FRACTION, MAX_SELECTION_CASES = 0.3, 2000
"""The fraction of the cases, and their maximum number, that is reserved for selecting a ranker."""
SELECTION_Z_SCORE = 1
"""Standard errors by which a simpler ranker must beat the first fitted one, as a smaller gain is noise."""
MIN_CASES_TO_PREFER_FITTED = 200
"""Selection cases below which that margin is dropped, since the rankers were then fitted on few cases."""
MAX_LINEAR_CASES, LINEAR_NEGATIVES_PER_CASE = 2000, 40
"""Cases on which linear weights are first fitted, and the negative examples sampled for each."""
MASKED_TIME_FRACTION = 0.5
"""Queries whose uniform draw is below this lose their times."""
RETAINED_EVENT_TYPE_RANGE = (0.35, 0.85)
"""Queries whose draw is outside this range lose their event types. So 35% keep ids only, and 35% keep all."""


def fit_rankers(validation: ValidationSet, vector_ranker: RankerConfig, seed: int) -> RankerSet:
    """Fit rankers and baselines on part of the cases, and deploy the one that is best on the other part.

    Args:
        validation: The model and its validation cases.
        vector_ranker: The tuned ranker that uses vectors only.
        seed: The seed of the split and of all sampling.
    """
    rng, query_type = np.random.default_rng(seed), validation.list_type.query_type
    masked_cases = _mask_optional_inputs(validation.cases, rng)
    training_cases, selection_cases = _split_by_session(masked_cases, rng)
    training, selection = validation.with_cases(training_cases), validation.with_cases(selection_cases)
    baselines = tune_baselines(training)
    fit_function = fit_history_ranker if query_type == "history" else _fit_softmax_rankers
    fitted_rankers = fit_function(training, _select_candidate_vectors(training, vector_ranker), seed)
    # A baseline without sources would give every item the same neighbours, however often they hit.
    eligible_baselines = [ranker for ranker in baselines.values() if ranker.sources or query_type != "item"]
    rankers = [*fitted_rankers, vector_ranker, *eligible_baselines]
    gains = dict(enumerate(selection.score_rankers(rankers)))
    z_score = SELECTION_Z_SCORE if len(selection_cases) >= MIN_CASES_TO_PREFER_FITTED else 0
    best_index = select_significant_best(gains, z_score)
    deployed = rankers[best_index]
    if best_index >= len(fitted_rankers) and query_type != "history":
        deployed = calibrate_ranker(_sample_linear_cases(training), deployed, seed)
    return RankerSet(deployed=deployed, vectors=vector_ranker, baselines=baselines)


def _fit_softmax_rankers(
    training: ValidationSet, vector_ranker: RankerConfig, seed: int
) -> list[RankerConfig]:
    """Return the boosted ranker if there are enough cases, followed by the linear ranker that it corrects."""
    list_type, tables = training.list_type, training.tables
    untrained = RankerConfig(
        name="linear",
        base=get_candidate_base(vector_ranker),
        is_basket=list_type.query_type == "basket",
        sources=list_usable_sources(tables, list_type.query_type, list_type.exclude_seen),
        weights={"base": 0.0},
    )
    feature_names = list_usable_features(tables, list_type.query_type)
    sample = _sample_linear_cases(training)
    linear_examples = collect_examples(sample, untrained, feature_names, seed, LINEAR_NEGATIVES_PER_CASE)
    if not len(linear_examples):
        return []
    weights = fit_linear_weights(linear_examples)
    linear = untrained.model_copy(update={"weights": weights, "coverage": linear_examples.coverage})
    if linear_examples.coverage * len(training.cases) < MIN_TREE_EXAMPLES:
        return [linear]
    # Without times, recency is only inferred from the order of sessions, and trees would overfit it.
    excluded_names = set() if tables.has_arrays(["log_is_timed"]) else list_recency_features()
    tree_features = [name for name in linear_examples.list_varying_features() if name not in excluded_names]
    start_idle_worker()
    examples = collect_examples(training, linear, tree_features, seed)
    linear, examples = refine_linear_ranker(linear, examples)
    trees = fit_softmax_trees(examples, seed, training.thread_count)
    boosted = linear.model_copy(update={"name": "trees", "features": examples.feature_names, "trees": trees})
    return [boosted, linear]


def _sample_linear_cases(training: ValidationSet) -> ValidationSet:
    """Return the first queries, which have about MAX_LINEAR_CASES cases."""
    cases = training.cases
    return training.take_first_queries(MAX_LINEAR_CASES * len(cases.queries) // max(len(cases), 1))


def _select_candidate_vectors(validation: ValidationSet, vector_ranker: RankerConfig) -> RankerConfig:
    """Return the ranker by any next-item vectors, unless `vector_ranker` is significantly better."""
    if not validation.tables.has_arrays([NEXT_VECTORS]):
        return vector_ranker
    next_ranker = replace_base_config(vector_ranker, score=NEXT_VECTORS, popularity=0.0)
    next_ranker, next_gains = tune_decay_and_popularity(validation, next_ranker)
    _, sgns_gains = tune_decay_and_popularity(validation, vector_ranker, decays=())
    best = select_significant_best({"next": next_gains, "sgns": sgns_gains})
    return next_ranker if best == "next" else vector_ranker


def _split_by_session(cases: Cases, rng: np.random.Generator) -> tuple[Cases, Cases]:
    """Return the training and the selection cases. A session is never split, as its cases overlap."""
    _, sessions = np.unique(cases.session_indices, return_inverse=True)
    draws = rng.random(sessions.max() + 1)[sessions]
    fraction = min(SELECTION_FRACTION, MAX_SELECTION_CASES / len(cases))
    is_selection = draws <= np.quantile(draws, fraction)
    if is_selection.all():  # One session has most of the cases, so queries are split instead.
        is_selection = cases.query_indices < SELECTION_FRACTION * len(cases.queries)
    return cases.filter_cases(~is_selection), cases.filter_cases(is_selection)


def _mask_optional_inputs(cases: Cases, rng: np.random.Generator) -> Cases:
    """Return the cases with the times or event types of some queries missing, as requests may omit them."""
    queries = cases.queries
    draws = rng.random(len(queries))[queries.items.row_indices]
    times, event_type_codes = queries.times, queries.event_type_codes
    if times is not None:
        times = np.where(draws < MASKED_TIME_FRACTION, MISSING_TIME, times)
    if event_type_codes is not None:
        low, high = RETAINED_EVENT_TYPE_RANGE
        event_type_codes = np.where((draws < low) | (draws > high), MISSING_EVENT_TYPE, event_type_codes)
    return replace(cases, queries=replace(queries, times=times, event_type_codes=event_type_codes))
