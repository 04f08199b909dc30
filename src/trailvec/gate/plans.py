"""Chooses which models the gate compares, and on which cases.

A final model has trained on every event of its log, so versions are compared by their holdout models, on
cases that neither has trained on. A final candidate is also compared with a reference that has not trained on
the cases. That comparison favours the candidate, so it can reject it but never counts as a gain.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.ordering import hash_sessions, order_for_evaluation
from trailvec.data.ragged import IntArray
from trailvec.evaluation.splits import find_split_boundaries
from trailvec.gate.list_statistics import mask_recommendable_items
from trailvec.gate.results import Exposure
from trailvec.gate.versions import ModelVersion, VersionPair, get_test_start
from trailvec.ingest.timestamps import to_microseconds
from trailvec.model import Model
from trailvec.model.finalization import strip_catalog_weights
from trailvec.settings import Settings


@dataclass(frozen=True)
class ComparisonPlan:
    """Two models, and the sessions from which their cases are drawn.

    Attributes:
        candidate_model: The candidate's holdout or final model.
        reference_model: The reference's holdout or final model.
        corpus: The sessions of one of the two versions.
        since: The first time of a case in microseconds, or the first session index if `corpus` has no times.
        case_description: Describes the cases, after their count.
        exposure: Which of the models has trained on the cases.
        excluded_hashes: The hashes of training sessions that `since` does not exclude.
        is_dense: Whether each basket gives more cases. Five a basket cannot detect a loss of one point.
    """

    candidate_model: Model
    reference_model: Model
    corpus: Corpus
    since: int
    case_description: str
    exposure: Exposure
    excluded_hashes: IntArray | None = None
    is_dense: bool = False


def plan_holdout_comparisons(pair: VersionPair, settings: Settings) -> Iterator[ComparisonPlan]:
    """Yield the comparisons on cases that neither model has trained on, the most reliable first.

    Args:
        pair: The candidate and one reference. There are no plans unless both have a holdout model.
        settings: The run's settings.
    """
    candidate, reference = pair.candidate, pair.reference
    if candidate.holdout_model is None or reference.holdout_model is None:
        return
    models = candidate.holdout_model, reference.holdout_model
    reference_cases = f"of {reference.name}'s own cases"
    if candidate.corpus is None:  # A refresh keeps the reference's sessions and split.
        if reference.corpus is not None:
            since = max(map(get_test_start, models))
            yield ComparisonPlan(*models, reference.corpus, since, reference_cases, "neither")
        return
    sources = [(candidate, reference, "cases new to both")]
    if _has_current_reference_cases(pair):
        if not pair.is_reference_data_retained:
            # The log may be corrupt, so the reference's snapshot is more reliable.
            sources.insert(0, (reference, candidate, reference_cases))
        elif pair.is_untimed:
            # Without times, session hashes do not detect reordered events.
            sources.append((reference, candidate, reference_cases))
    for source, other, description in sources:
        if source.corpus is None:
            continue
        if case_filter := _find_case_filter(source, other, pair, settings):
            since, hashes = case_filter.since, case_filter.excluded_hashes
            yield ComparisonPlan(*models, source.corpus, since, description, "neither", hashes)


def plan_final_model_comparisons(pair: VersionPair, settings: Settings) -> Iterator[ComparisonPlan]:
    """Yield alternative comparisons of the candidate's final model, the most sensitive first.

    Args:
        pair: The candidate and one reference.
        settings: The run's settings.
    """
    candidate = pair.candidate
    if candidate.is_update and candidate.corpus is not None and pair.is_reference_data_retained:
        yield from _plan_on_new_events(pair, settings)
        yield from _plan_against_holdout_model(pair, settings)
    else:
        yield from _plan_against_holdout_model(pair, settings)
        yield from _plan_on_new_events(pair, settings)
    yield from _plan_on_training_events(pair, settings)


def plan_same_events_comparison(pair: VersionPair, settings: Settings) -> ComparisonPlan | None:
    """Return the comparison in which any significant loss counts, or None if the candidate has new data.

    Both models get the candidate's `min_events` and lose their items without events. Those are business
    decisions that may cost hits, within `gate_tolerance`. The result is also None if no loss is possible.

    Args:
        pair: The candidate and one reference.
        settings: The run's settings.
    """
    if not pair.has_same_events or retains_learned_scores(pair):
        return None
    plan = next(plan_holdout_comparisons(pair, settings), None)
    if plan is None:
        return None
    candidate_end = plan.candidate_model.metadata.trained_until or 0
    reference_end = plan.reference_model.metadata.trained_until or 0
    if candidate_end < reference_end:  # A larger holdout loses hits even if the final model is as good.
        return None
    min_events = plan.candidate_model.rules.min_events
    return replace(
        plan,
        is_dense=True,
        candidate_model=_remove_business_rules(plan.candidate_model, min_events),
        reference_model=_remove_business_rules(plan.reference_model, min_events),
    )


def retains_learned_scores(pair: VersionPair) -> bool:
    """Return whether the candidate of `pair` is a refresh that retains the learned items' scores.

    Besides its `min_events` and its items without events, it may differ only by excluding more items. No
    remaining target can then rank lower among the learned items.
    """
    models = pair.candidate.holdout_model, pair.reference.holdout_model
    if pair.candidate.corpus is not None or models[0] is None or models[1] is None:
        return False
    refreshed_model = _remove_business_rules(models[0], models[0].rules.min_events)
    model = _remove_business_rules(models[1], models[0].rules.min_events)
    has_same_rankers = all(
        refreshed_model.rankers[name].deployed == rankers.deployed for name, rankers in model.rankers.items()
    )
    if not has_same_rankers or refreshed_model.catalog != model.catalog:
        return False
    return not (mask_recommendable_items(refreshed_model) & ~mask_recommendable_items(model)).any()


def find_test_start(version: ModelVersion, corpus: Corpus, settings: Settings) -> int:
    """Return the start of a version's test period, in the unit of `ComparisonPlan.since`.

    Args:
        version: The version. If it has a holdout model, that model's test period is used.
        corpus: The sessions that are split if it has none.
        settings: The settings of that split.
    """
    if version.holdout_model:
        return get_test_start(version.holdout_model)
    _, test_start = find_split_boundaries(corpus, settings)
    return test_start


@dataclass(frozen=True)
class _CaseFilter:
    since: int
    excluded_hashes: IntArray | None = None


def _find_case_filter(
    source: ModelVersion, other: ModelVersion, pair: VersionPair, settings: Settings
) -> _CaseFilter | None:
    """Return the part of `source`'s test period that is new to `other.holdout_model`, or None if unknown."""
    assert source.corpus is not None and other.holdout_model is not None
    since = find_test_start(source, source.corpus, settings)
    other_test_start = get_test_start(other.holdout_model)
    if pair.reference_end_time is not None:
        return _CaseFilter(max(since, other_test_start))
    if not pair.is_untimed or other.corpus is None:
        return None
    other_corpus = order_for_evaluation(other.corpus, other.task, settings.seed)
    return _CaseFilter(since, hash_sessions(other_corpus, np.arange(other_test_start)))


def _plan_against_holdout_model(pair: VersionPair, settings: Settings) -> Iterator[ComparisonPlan]:
    """Yield comparisons with the reference's holdout model, on its own cases and then on the candidate's."""
    candidate, reference = pair.candidate, pair.reference
    if reference.holdout_model is None:
        return
    models = candidate.model, reference.holdout_model
    if reference.corpus is not None and (candidate.corpus is None or _has_current_reference_cases(pair)):
        since, description = get_test_start(reference.holdout_model), f"of {reference.name}'s own cases"
        yield ComparisonPlan(*models, reference.corpus, since, description, "candidate")
    if candidate.corpus is None:
        return
    if case_filter := _find_case_filter(candidate, reference, pair, settings):
        since, hashes = case_filter.since, case_filter.excluded_hashes
        description = f"cases new to {reference.name}"
        yield ComparisonPlan(*models, candidate.corpus, since, description, "candidate", hashes)


def _plan_on_new_events(pair: VersionPair, settings: Settings) -> Iterator[ComparisonPlan]:
    """Yield the comparison with the reference's final model, on sessions that its log did not have."""
    candidate, reference = pair.candidate, pair.reference
    if candidate.corpus is None:
        return
    models, description = (candidate.model, reference.model), f"cases new to {reference.name}"
    if reference.corpus is None:
        if reference.ingestion_report.span and candidate.corpus.times is not None:
            since = to_microseconds(reference.ingestion_report.span[1]) + 1
            yield ComparisonPlan(*models, candidate.corpus, since, description, "candidate")
        return
    if pair.reference_end_time is not None:
        since = pair.reference_end_time + 1
        # The reference has also trained on sessions that fast clocks dated ahead.
        trained_sessions = np.flatnonzero(reference.corpus.get_end_times() >= since)
    elif pair.is_untimed:
        since = find_test_start(candidate, candidate.corpus, settings)
        trained_sessions = np.arange(reference.corpus.session_count)
    else:
        return
    hashes = hash_sessions(reference.corpus, trained_sessions) if len(trained_sessions) else None
    yield ComparisonPlan(*models, candidate.corpus, since, description, "candidate", hashes)


def _plan_on_training_events(pair: VersionPair, settings: Settings) -> Iterator[ComparisonPlan]:
    """Yield the fallback for an unevaluated reference, if both trained on the cases in the same way."""
    candidate, reference = pair.candidate, pair.reference
    if reference.holdout_model is not None or reference.corpus is None:
        return
    # An update weights its newest events more than a full training does.
    has_update = reference.is_update or candidate.is_update
    if candidate.corpus is None or (pair.is_reference_data_retained and not has_update):
        since = find_test_start(reference, reference.corpus, settings)
        description = "cases that both have trained on"
        yield ComparisonPlan(candidate.model, reference.model, reference.corpus, since, description, "both")


def _has_current_reference_cases(pair: VersionPair) -> bool:
    """Return whether the reference's cases represent the new log, whose period and settings may differ."""
    if pair.has_different_event_filter or pair.is_disjoint or pair.candidate.task is not pair.reference.task:
        return False
    holdout_model = pair.candidate.holdout_model
    if not pair.is_reference_data_retained or pair.reference_end_time is None or holdout_model is None:
        return True
    return pair.reference_end_time >= (holdout_model.metadata.trained_until or 0)


def _remove_business_rules(model: Model, min_events: int | None) -> Model:
    """Return `model` with the supplied `min_events`, and without catalogue items that have no events."""
    return replace(
        model,
        rules=model.rules.model_copy(update={"min_events": min_events}),
        rankers=strip_catalog_weights(model.rankers, keep_content_weights=True),
        catalog=None if model.catalog is None else model.catalog.slice(0, len(model.vocabulary)),
        inferred=None,
    )
