"""Fits the weights that a catalogue's content similarities add to an already fitted ranker."""

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import RaggedArray
from trailvec.evaluation.ranker_training.examples import RankerExamples
from trailvec.evaluation.ranker_training.linear import fit_linear_weights
from trailvec.evaluation.splits import get_list_types, sample_period_cases
from trailvec.evaluation.validation import ValidationSet
from trailvec.model import Model
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.config import RankerConfig, RankerSet
from trailvec.ranking.content import CONTENT_FEATURES
from trailvec.ranking.features.content_similarity import compute_content_similarities
from trailvec.settings import Settings

MAX_CASES = 6000
"""Validation cases that are sampled for each list type."""
CANDIDATES_PER_CASE = 60
"""The ranker's top items, among which the target's likelihood is maximized."""
MIN_HITS = 100
"""Cases with their target among those items that are required to fit any weight."""
MIN_Z_SCORE = 3
"""Standard errors by which a feature must matter. Noise in a weight would distort highly similar pairs."""


def fit_content_weights(model: Model, corpus: Corpus, settings: Settings) -> dict[str, RankerSet]:
    """Return `model`'s rankers, with weights for the content features that are significant on validation.

    Args:
        model: A holdout model with a catalogue.
        corpus: Its sessions, as `order_for_evaluation` returns them.
        settings: The run's settings.
    """
    rankers, report = dict(model.rankers), model.metadata.report
    for list_type in get_list_types(settings):
        ranker = rankers[list_type.name].deployed
        # The weights are fitted by a softmax over candidates, which does not suit a history's many targets.
        is_softmax_ranker = ranker.coverage is not None and list_type.query_type != "history"
        if not (is_softmax_ranker and model.retriever.content.feature_names):
            continue
        period = report.validation_start or 0, report.test_start
        cases = sample_period_cases(corpus, settings, list_type, *period, max_training_cases=MAX_CASES)
        validation = ValidationSet.from_cases(model, list_type, corpus, cases, settings.thread_count)
        deployed = ranker.model_copy(update={"weights": ranker.weights | _fit_weights(validation, ranker)})
        rankers[list_type.name] = rankers[list_type.name].model_copy(update={"deployed": deployed})
    return rankers


def _fit_weights(validation: ValidationSet, ranker: RankerConfig) -> dict[str, float]:
    """Return the weights that maximize each target's likelihood, starting from `ranker`'s probabilities."""
    cases, list_type = validation.cases, validation.list_type
    lists, probabilities, _ = validation.model.retriever.rank_queries(
        list_type.name,
        cases.queries,
        CANDIDATES_PER_CASE,
        ranker=ranker,
        exclude_seen=list_type.exclude_seen,
        threads=validation.thread_count,
        one_per_product=False,
    )
    lists, probabilities = lists[cases.query_indices], probabilities[cases.query_indices]
    is_target = (lists == cases.targets[:, None]) & (probabilities > 0)
    hit_indices = np.flatnonzero(is_target.any(axis=1))
    if len(hit_indices) < MIN_HITS:
        return {}
    target_first = hit_indices[:, None], np.argsort(~is_target[hit_indices], axis=1, kind="stable")
    lists, probabilities = lists[target_first], probabilities[target_first]
    cases, is_candidate = cases.take_cases(hit_indices), probabilities > 0
    slots = RaggedArray(lists.ravel(), np.arange(len(lists) + 1) * lists.shape[1])
    candidates, probabilities = slots.filter_values(is_candidate.ravel()), probabilities[is_candidate]
    queries = cases.queries.take_queries(cases.query_indices)
    queries = queries.to_baskets() if ranker.is_basket else queries
    candidate_set = CandidateSet(QueryBatch(validation.tables, ranker.base, queries), candidates)
    features = np.transpose(compute_content_similarities(candidate_set))
    case_weights, target_rows = cases.weights / cases.weights.mean(), candidates.offsets[:-1]
    # A score test: each target's features, less their expectation under the ranker's probabilities.
    weighted_sums = np.add.reduceat(features * probabilities[:, None], target_rows)
    expected_features = weighted_sums / np.add.reduceat(probabilities, target_rows)[:, None]
    gradients = (features[target_rows] - expected_features) * case_weights[:, None]
    standard_errors = np.linalg.norm(gradients, axis=0)
    columns = np.flatnonzero(np.abs(gradients.sum(axis=0)) > MIN_Z_SCORE * standard_errors)
    if not len(columns):
        return {}
    examples = RankerExamples(
        feature_names=tuple(CONTENT_FEATURES[column] for column in columns),
        features=features[:, columns],
        offsets=candidates.offsets,
        initial_scores=np.log(probabilities),
        weights=case_weights,
        coverage=1,
    )
    return fit_linear_weights(examples)
