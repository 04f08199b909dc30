"""Holdout evaluation: trains on the oldest events, fits rankers on the next, and tests on the newest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trailvec.data.cases import Cases
from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_memory
from trailvec.data.ordering import order_for_evaluation, select_sessions_since
from trailvec.data.ragged import FloatArray
from trailvec.evaluation.early_stopping import EarlyStopping
from trailvec.evaluation.evaluator import evaluate_on_ordered_corpus
from trailvec.evaluation.metrics import NDCG, compute_case_metrics
from trailvec.evaluation.ranker_training import fit_rankers
from trailvec.evaluation.relations.fitting import fit_relations
from trailvec.evaluation.splits import (
    MIN_EVALUATION_CASES,
    ListType,
    compute_case_limit,
    find_split_boundaries,
    get_list_types,
    sample_period_cases,
)
from trailvec.evaluation.trending import select_trending_sales
from trailvec.evaluation.validation import ValidationSet, compute_target_ranks
from trailvec.evaluation.vector_scoring import build_default_rankers, tune_vector_ranker
from trailvec.model import Model
from trailvec.model.metadata import STOPPED_AFTER_METRIC, EvaluationReport
from trailvec.ranking.config import RankerConfig, RankerSet
from trailvec.settings import Settings
from trailvec.training import train_model
from trailvec.training.memory_estimate import count_concurrent_steps
from trailvec.training.schedule import TrainingPhase, plan_phases
from trailvec.training.sequences import NoPairsError
from trailvec.utils.concurrency import map_concurrently
from trailvec.utils.progress import show_progress

MAX_VECTOR_TUNING_QUERIES = 3000
"""Validation queries on which the vector ranker for recommendations is tuned."""
SCORING_STRIDE = 2
"""A tuning trial is scored on one in this many validation sessions, and fits its ranker on the others."""


@dataclass(frozen=True)
class HoldoutResult:
    """The outcome of a holdout evaluation.

    Attributes:
        model: The holdout model, whose vectors and counts use no event from `trained_until` on. It is None if
            the evaluation was skipped.
        rankers: The rankers by list type. They are the defaults where there were too few cases to fit any.
        report: The metrics on the test period, or the reason why there are none.
    """

    model: Model | None
    rankers: Mapping[str, RankerSet]
    report: EvaluationReport

    @classmethod
    def from_model(cls, model: Model) -> HoldoutResult:
        """Return the result with the rankers and the report that `model` holds."""
        return cls(model, model.rankers, model.metadata.report)

    def trim_for_refit(self, continues_training: bool) -> HoldoutResult:
        """Return a copy without the arrays that the refit does not need, so that they can be freed.

        Args:
            continues_training: Whether the refit starts from the holdout model's vectors.
        """
        if not (continues_training and self.model):
            return replace(self, model=None)
        vectors = {name: array for name, array in self.model.arrays.items() if name.endswith("_vectors")}
        return replace(self, model=replace(self.model, arrays=vectors))


class InsufficientDataError(Exception):
    """The corpus is too small to split. The message is a clause that gives the cause."""


class _TrainedHoldout(NamedTuple):
    """The holdout model before it has rankers, with the data on which they are fitted.

    Attributes:
        model: The vectors and statistics of the training period.
        corpus: The sessions that the validation and test cases need, in evaluation order.
        period: The start and the exclusive end of the validation period.
        tuning_cases: The validation cases on which the vector ranker for recommendations is tuned.
        has_stopped_early: Whether early stopping ended the training.
    """

    model: Model
    corpus: Corpus
    period: tuple[int, int]
    tuning_cases: Cases
    has_stopped_early: bool


def run_holdout_evaluation(corpus: Corpus, settings: Settings) -> HoldoutResult:
    """Return the result of `fit_holdout_model`, evaluated with no catalogue and under the default rules."""
    holdout = fit_holdout_model(corpus, settings)
    if holdout.model is None:
        return holdout
    ordered_corpus = order_for_evaluation(corpus, settings.resolved_task, settings.seed)
    return HoldoutResult.from_model(evaluate_holdout_model(holdout.model, ordered_corpus, settings))


def fit_holdout_model(corpus: Corpus, settings: Settings) -> HoldoutResult:
    """Train the holdout model, and fit its rankers on the validation period. No test event is read.

    Args:
        corpus: All sessions.
        settings: The run's settings.

    Returns:
        The model, its rankers, and a report with only the periods and the validation metrics. There is no
        model if `evaluate` is off or `corpus` is too small.
    """
    rankers = build_default_rankers(settings)
    if not settings.evaluate:
        return HoldoutResult(None, rankers, EvaluationReport.from_skip_reason("evaluate is off"))
    try:
        holdout = _train_before_validation(corpus, settings)
        vector_ranker, ndcg = _tune_recommendation_vectors(holdout, settings)
    except InsufficientDataError as error:
        return HoldoutResult(None, rankers, EvaluationReport.from_skip_reason(str(error)))
    model = holdout.model
    validation_start, test_start = holdout.period

    def fit_list_type(list_type: ListType) -> RankerSet:
        tuned_ranker = vector_ranker if list_type.name == "recommend" else None
        ranker_set = _fit_list_type(holdout, list_type, settings, tuned_ranker)
        return ranker_set or rankers[list_type.name]

    list_types = get_list_types(settings)
    with show_progress("Fitting rankers"):
        ranker_sets = map_concurrently(fit_list_type, list_types, count_concurrent_steps(corpus, settings))
    rankers = {
        list_type.name: ranker_set for list_type, ranker_set in zip(list_types, ranker_sets, strict=True)
    }
    trending_sales = select_trending_sales(model, holdout.corpus, settings, holdout.period)
    rankers["recommend"] = rankers["recommend"].model_copy(update={"trending_sales": trending_sales})
    metrics = {"validation_ndcg_at_20": ndcg}
    if holdout.has_stopped_early:
        metrics[STOPPED_AFTER_METRIC] = len(model.metadata.loss)
    report = EvaluationReport.from_skip_reason("the test is pending").with_changes(
        metrics=metrics, validation_start=validation_start, test_start=test_start
    )
    metadata = model.metadata.with_changes(trained_until=validation_start, evaluation=report)
    return HoldoutResult.from_model(replace(model, rankers=rankers, metadata=metadata))


def evaluate_holdout_model(
    model: Model, corpus: Corpus, settings: Settings, max_test_cases: int | None = None
) -> Model:
    """Fit a holdout model's relations, which depend on its catalogue, and evaluate it on the test period.

    Args:
        model: A holdout model with the catalogue and rules to evaluate. Its report supplies the periods.
        corpus: The sessions from its validation period on, as `order_for_evaluation` returns them.
        settings: The run's settings.
        max_test_cases: A further limit on the test's cases, which changes no ranker.

    Returns:
        The model with its relation rankers, and with the test's report in its metadata.
    """
    previous_report = model.metadata.report
    validation_start, test_start = previous_report.validation_start, previous_report.test_start
    # A case also scores the inferred items, which `corpus` lacks.
    max_cases = min(settings.max_cases, compute_case_limit(len(model.retriever.id_map)))
    settings = settings.model_copy(update={"max_cases": max_cases})
    with show_progress("Evaluating"):
        model = fit_relations(model, corpus, settings, (validation_start or 0, test_start or 0))
        release_memory()
        settings = settings.model_copy(update={"max_cases": min(max_cases, max_test_cases or max_cases)})
        report = evaluate_on_ordered_corpus({"model": model}, corpus, test_start or 0, settings)
    validation_metrics = {
        name: value for name, value in previous_report.metrics.items() if name.startswith("validation")
    }
    report = report.with_changes(
        metrics=report.metrics | validation_metrics, validation_start=validation_start, test_start=test_start
    )
    # The copy has none of the search tables that the evaluation cached.
    return replace(model, metadata=model.metadata.with_changes(evaluation=report))


def plan_training_phases(corpus: Corpus, settings: Settings) -> tuple[TrainingPhase, ...]:
    """Return the phases of training on `corpus`. If the refit continues the holdout model, there are two."""
    validation_start, _ = find_split_boundaries(corpus, settings)
    return plan_phases(corpus, settings, validation_start)


def score_deployed_lists(corpus: Corpus, settings: Settings) -> FloatArray:
    """Return each scoring session's contribution to the validation NDCG@20 of the deployed recommendations.

    One validation session in SCORING_STRIDE is scored, and the ranker is fitted on the others. The sessions
    depend only on `corpus` and the seed, so results are paired. The test period has no effect.

    Args:
        corpus: All sessions.
        settings: The settings of one tuning trial.

    Raises:
        InsufficientDataError: If `corpus` is too small to split.
    """
    # With refit="restart", the holdout model trains for all epochs, as the deployed model does.
    settings = settings.model_copy(update={"evaluate": True, "refit": "restart", "early_stopping": False})
    holdout = _train_before_validation(corpus, settings)
    list_type, _ = get_list_types(settings)
    sampling_settings = settings.model_copy(update={"max_cases": SCORING_STRIDE * settings.max_cases})
    cases = sample_period_cases(holdout.corpus, sampling_settings, list_type, *holdout.period)
    cases = cases.filter_cases(cases.session_indices % SCORING_STRIDE == 0)
    _require_cases(cases)
    vector_ranker, _ = _tune_recommendation_vectors(holdout, settings)
    ranker_set = _fit_list_type(holdout, list_type, settings, vector_ranker, skip_scoring_sessions=True)
    ranker = ranker_set.deployed if ranker_set else vector_ranker
    ranks = compute_target_ranks(
        holdout.model, list_type, ranker, holdout.corpus, cases, settings.thread_count
    )
    gains = compute_case_metrics(ranks, cases.target_counts)[NDCG] * cases.weights
    _, session_numbers = np.unique_inverse(cases.session_indices)
    return np.bincount(session_numbers, gains / cases.weights.sum())


def _train_before_validation(corpus: Corpus, settings: Settings) -> _TrainedHoldout:
    """Train on the events before the validation period. The reordered copy of `corpus` is freed on return."""
    corpus = order_for_evaluation(corpus, settings.resolved_task, settings.seed)
    period = validation_start, _ = find_split_boundaries(corpus, settings)
    later_corpus = select_sessions_since(corpus, settings.resolved_task, validation_start)
    list_type, _ = get_list_types(settings)
    cases = sample_period_cases(later_corpus, settings, list_type, *period)
    cases = cases.take_first_queries(MAX_VECTOR_TUNING_QUERIES)
    _require_cases(cases)
    early_stopping = EarlyStopping(later_corpus, settings, period) if settings.early_stopping else None
    phases = plan_training_phases(corpus, settings)
    phase = phases[0] if len(phases) > 1 else TrainingPhase(until=validation_start)
    try:
        model = train_model(corpus, settings, phase=phase, should_stop=early_stopping)
    except NoPairsError:
        raise InsufficientDataError(
            "the log is too small to split, since its training period has no pairs"
        ) from None
    has_stopped_early = early_stopping is not None and early_stopping.has_stopped
    return _TrainedHoldout(model, later_corpus, period, cases, has_stopped_early)


def _tune_recommendation_vectors(holdout: _TrainedHoldout, settings: Settings) -> tuple[RankerConfig, float]:
    """Return the best vector ranker for recommendations, and its validation NDCG."""
    list_type, _ = get_list_types(settings)
    cases = holdout.tuning_cases
    validation = _build_validation_set(holdout, list_type, cases, settings)
    _require_cases(validation.cases)
    with show_progress("Choosing scores"):
        vector_ranker = tune_vector_ranker(validation, settings)
        ranks = validation.rank_targets(vector_ranker)
    return vector_ranker, float(compute_case_metrics(ranks)[NDCG].sum()) / len(cases)


def _build_validation_set(
    holdout: _TrainedHoldout, list_type: ListType, cases: Cases, settings: Settings
) -> ValidationSet:
    """Return a set with its own copy of the model, so that the search tables are freed together with it."""
    release_memory()
    model = replace(holdout.model)
    return ValidationSet.from_cases(model, list_type, holdout.corpus, cases, settings.thread_count)


def _fit_list_type(
    holdout: _TrainedHoldout,
    list_type: ListType,
    settings: Settings,
    vector_ranker: RankerConfig | None,
    skip_scoring_sessions: bool = False,
) -> RankerSet | None:
    """Return the rankers fitted on the validation period, or None if it has too few cases."""
    corpus, max_cases = holdout.corpus, settings.resolved_task.max_training_cases
    cases = sample_period_cases(corpus, settings, list_type, *holdout.period, max_training_cases=max_cases)
    if skip_scoring_sessions:
        cases = cases.filter_cases(cases.session_indices % SCORING_STRIDE != 0)
    cases = replace(cases, weights=cases.weights * _get_target_weights(corpus, cases, settings))
    validation = _build_validation_set(holdout, list_type, cases, settings)
    if len(validation.cases) < MIN_EVALUATION_CASES:
        return None
    return fit_rankers(validation, vector_ranker or tune_vector_ranker(validation, settings), settings.seed)


def _get_target_weights(corpus: Corpus, cases: Cases, settings: Settings) -> FloatArray | float:
    """Return each target's `event_weights`, without which a ranker would undo their effect on the vectors."""
    if corpus.kinds is None or not settings.event_weights:
        return 1.0
    type_weights = np.array([settings.event_weights.get(name, 1.0) for name in corpus.event_type_names])
    return type_weights[corpus.kinds[cases.target_positions]]


def _require_cases(cases: Cases) -> None:
    if len(cases) < MIN_EVALUATION_CASES:
        raise InsufficientDataError(
            f"the log is too small to split ({len(cases)} usable validation cases, "
            f"{MIN_EVALUATION_CASES} needed)"
        )
