"""Checks of the trained model: its numerical health, and its ranking quality against a reference."""

from collections.abc import Iterator, Sequence

import numpy as np

from trailvec.data.ordering import order_for_evaluation
from trailvec.evaluation.metrics import HIT_RATE, compute_paired_difference, estimate_standard_error
from trailvec.evaluation.splits import get_list_types, map_corpus_to_model, sample_period_cases
from trailvec.gate import thresholds
from trailvec.gate.comparisons import CaseScorer, run_plan
from trailvec.gate.plans import find_test_start, plan_same_events_comparison
from trailvec.gate.results import (
    CheckResult,
    FailureCode,
    ListVariant,
    MetricCode,
    MetricComparison,
    SkipCode,
)
from trailvec.gate.versions import VersionPair, get_test_start
from trailvec.model import Model
from trailvec.ranking.relations import RELATIONS
from trailvec.settings import Settings

MAX_SAMPLED_VECTORS = 10_000
"""Vectors whose variance is measured."""
_SERVED_VARIANTS: tuple[ListVariant, ...] = ("deployed", "new_items", "similar")
_DIFFERENCE_CODES = {
    "deployed": MetricCode.DEPLOYED_DIFFERENCE,
    "new_items": MetricCode.NEW_ITEMS_DIFFERENCE,
    "vectors": MetricCode.VECTORS_DIFFERENCE,
    "similar": MetricCode.SIMILAR_DIFFERENCE,
    "substitute": MetricCode.SUBSTITUTE_DIFFERENCE,
    "complement": MetricCode.COMPLEMENT_DIFFERENCE,
}


def check_model_health(model: Model) -> Iterator[CheckResult]:
    """Yield a failure if `model`'s vectors have collapsed to one point, and another if its loss diverged."""
    stride = 1 + len(model.input_vectors) // MAX_SAMPLED_VECTORS
    vectors = np.asarray(model.input_vectors[::stride], np.float64)
    if len(vectors) >= thresholds.MIN_VECTOR_SAMPLE_SIZE:
        variance = float(vectors.var(axis=0).sum())
        min_variance = thresholds.MIN_VECTOR_VARIANCE_RATIO * float(np.square(vectors).sum(axis=1).mean())
        if variance <= min_variance:
            yield CheckResult(FailureCode.COLLAPSED_VECTORS, variance, min_variance)
    losses = model.metadata.loss or [0]
    max_loss = thresholds.MAX_LOSS_GROWTH * losses[0]
    if losses[-1] > max_loss > 0:
        yield CheckResult(FailureCode.DIVERGED_LOSS, losses[-1], max_loss, baseline=losses[0])


def check_ranking(
    pair: VersionPair, plan_results: Sequence[Sequence[MetricComparison]], settings: Settings
) -> Iterator[CheckResult]:
    """Yield the failures, skipped checks and metrics that follow from the ranking comparisons.

    Args:
        pair: The candidate and one reference.
        plan_results: The result of `compare_ranking` for `pair`.
        settings: The run's settings, which supply `gate_tolerance`.
    """
    comparisons = [comparison for plan_result in plan_results for comparison in plan_result]
    if result := _check_comparability(pair, comparisons, settings):
        yield result
    if not comparisons:
        return
    tolerance = settings.gate_tolerance
    if worst := _find_worst_regression(comparisons, tolerance):
        yield CheckResult(FailureCode.RANKING_LOSS, worst.relative_loss, tolerance, comparison=worst)
    elif loss := _find_same_events_loss(pair, plan_results[0], settings):
        yield CheckResult(FailureCode.SAME_EVENTS_LOSS, loss.relative_loss, tolerance, comparison=loss)
    yield CheckResult(MetricCode.CASE_COUNT, comparisons[0].case_count)
    for comparison in comparisons:
        if not comparison.is_final_model:
            code = _DIFFERENCE_CODES[comparison.list_variant]
            yield CheckResult(code, comparison.difference, comparison=comparison)


def has_holdout_loss(comparisons: Sequence[MetricComparison]) -> bool:
    """Return whether any list variant has a mean relative loss in `comparisons`, however small.

    Comparisons of the final model are ignored, since it has trained on the cases. So are relations,
    whose few cases would often show a small loss by chance.
    """
    losses: dict[ListVariant, list[float]] = {}
    for comparison in comparisons:
        if not comparison.is_final_model and comparison.list_variant not in RELATIONS:
            losses.setdefault(comparison.list_variant, []).append(comparison.relative_loss)
    return any(np.mean(variant_losses) > 0 for variant_losses in losses.values())


def check_recorded_hit_rate(pair: VersionPair, settings: Settings) -> Iterator[CheckResult]:
    """Yield a failure if the champion's hit rate on the new log is far below the one that it recorded.

    It replaces the coherence checks when the champion's snapshot is unavailable.

    Args:
        pair: The candidate, which must have a corpus, and the champion.
        settings: The run's settings.
    """
    model = pair.reference.holdout_model
    if model is None or pair.changed_filter or not _has_same_case_settings(model, settings):
        return
    recorded_rate = model.metadata.report.metrics.get(HIT_RATE)
    if not recorded_rate:
        return
    corpus = order_for_evaluation(pair.candidate_corpus, settings.resolved_task, settings.seed)
    list_type, _ = get_list_types(settings)
    since, until = find_test_start(pair.candidate, corpus, settings), None
    min_ratio = thresholds.MIN_RECORDED_HIT_RATE_RATIO
    if pair.reference_end_time and corpus.times is not None and corpus.times[0] < get_test_start(model):
        # The log covers the champion's own test period, where its hit rate should be reproduced.
        since, until = get_test_start(model), pair.reference_end_time + 1
        min_ratio = 1 - settings.gate_tolerance
    cases = sample_period_cases(corpus, settings, list_type, since, until)
    cases = cases.take_first_queries(thresholds.MAX_GATE_CASES)
    if until is None:  # A later period has targets that the champion cannot know.
        cases = cases.filter_cases(map_corpus_to_model(model, corpus)[cases.targets] >= 0)
    if len(cases) < thresholds.MIN_GATE_CASES:
        return
    ranks = CaseScorer(list_type, corpus, cases, settings.thread_count).rank_variant(model, "deployed")
    # The difference from a model without hits is the hit rate itself, with its interval.
    estimate = compute_paired_difference(HIT_RATE, ranks, np.full(len(ranks), np.inf), cases.session_indices)
    hit_rate, min_rate = estimate.difference, min_ratio * recorded_rate
    is_significant = recorded_rate - hit_rate > thresholds.Z_SCORE * estimate_standard_error(estimate)
    if is_significant and hit_rate < min_rate:
        yield CheckResult(
            FailureCode.RECORDED_HIT_RATE, hit_rate, min_rate, recorded_rate, pair.reference.name
        )


def _has_same_case_settings(model: Model, settings: Settings) -> bool:
    """Return whether `model` was evaluated on the same type of cases as `settings` requests."""
    requested = {
        "task": settings.task,
        "exclude_seen": settings.exclude_seen,
        "target": list(settings.target),
    }
    return all(model.metadata.settings.get(name) == value for name, value in requested.items())


def _check_comparability(
    pair: VersionPair, comparisons: Sequence[MetricComparison], settings: Settings
) -> CheckResult | None:
    """Return a result if the versions' rankers could not be compared. It fails if the log has shrunk."""
    name, is_evaluated = pair.reference.name, pair.candidate.model.metadata.report.evaluated
    reference_case_count = pair.reference.model.metadata.report.cases
    if settings.evaluate and not is_evaluated and reference_case_count >= thresholds.MIN_REFERENCE_TEST_CASES:
        return CheckResult(FailureCode.NOT_EVALUATED, baseline=reference_case_count, reference_name=name)
    if comparisons:
        return None if is_evaluated else CheckResult(SkipCode.NO_RANKER, reference_name=name)
    if pair.reference.corpus is None:
        return CheckResult(SkipCode.NO_SNAPSHOT_FOR_RANKING, reference_name=name)
    return CheckResult(SkipCode.TOO_FEW_CASES, threshold=thresholds.MIN_GATE_CASES, reference_name=name)


def _find_worst_regression(
    comparisons: Sequence[MetricComparison], tolerance: float
) -> MetricComparison | None:
    """Return the regression to report: of deployed lists first, then of the hit rate, then the largest."""

    def get_priority(comparison: MetricComparison) -> tuple[bool, bool, float]:
        return comparison.list_variant == "deployed", comparison.metric == HIT_RATE, comparison.relative_loss

    regressions = (comparison for comparison in comparisons if comparison.is_regression(tolerance))
    return max(regressions, key=get_priority, default=None)


def _find_same_events_loss(
    pair: VersionPair, screening: Sequence[MetricComparison], settings: Settings
) -> MetricComparison | None:
    """Return a significant loss of a candidate that has no new data, if there is one.

    The test uses up to `max_cases` cases, so it is skipped if the smaller `screening` shows a gain.
    A loss in similar items is accepted in exchange for a significant gain in recommendations.
    """
    served = [comparison for comparison in screening if comparison.list_variant in _SERVED_VARIANTS]
    if all(comparison.difference >= comparison.standard_error for comparison in served):
        return None
    plan = plan_same_events_comparison(pair, settings)
    if plan is None:
        return None
    comparisons = run_plan(plan, pair, settings, _SERVED_VARIANTS)
    significant = [comparison for comparison in comparisons if comparison.is_significant]
    losses = [comparison for comparison in significant if comparison.difference < 0]
    has_gain = len(losses) < len(significant)
    if losses and (losses[0].list_variant != "similar" or not has_gain):
        return losses[0]
    return None
