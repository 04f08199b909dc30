"""Checks of the whole log. They detect errors that affect all days equally, so that no day is an outlier."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import date

import numpy as np
import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.ordering import analyze_order
from trailvec.data.ragged import find_indices
from trailvec.gate import thresholds
from trailvec.gate.calendar import get_active_days, get_end_time
from trailvec.gate.coherence import ItemPairs, check_coherence, estimate_repeat_coherence, score_pairs
from trailvec.gate.composition import check_duplicates, check_event_mix, check_session_length
from trailvec.gate.day_decisions import DayDecisionMap, list_excluded_days
from trailvec.gate.id_aliases import AliasFinder, get_min_alias_fraction
from trailvec.gate.results import CheckResult, FailureCode, MetricCode, NoteCode, SkipCode
from trailvec.gate.versions import VersionPair
from trailvec.ingest import IngestionReport

MAX_SAMPLED_EVENTS = 150_000
"""Events of each log from which its coherence is estimated."""
HOLDOUT_STRIDE = 4
"""One in this many of the reference's sampled sessions is held out as the baseline of cross coherence."""
_WINDOW_SETTINGS = ("since", "lookback")


def check_item_overlap(pair: VersionPair) -> CheckResult | None:
    """Return a failure if the two logs of `pair` have few events on items that both hold."""
    vocabulary, reference_vocabulary = pair.candidate_corpus.vocabulary, pair.reference.model.vocabulary
    # A growing catalogue lowers only one of the two fractions.
    fraction = max(
        _compute_shared_fraction(vocabulary, reference_vocabulary),
        _compute_shared_fraction(reference_vocabulary, vocabulary),
    )
    if fraction >= thresholds.MIN_SHARED_EVENT_FRACTION:
        return None
    return CheckResult(FailureCode.FOREIGN_IDS, fraction, thresholds.MIN_SHARED_EVENT_FRACTION)


def describe_unchecked_days(pair: VersionPair, day_decisions: DayDecisionMap) -> Iterator[CheckResult]:
    """Yield a result if the logs' days are not comparable, and another if rejected days are excluded.

    Args:
        pair: The candidate and the champion.
        day_decisions: The stored decisions on days that earlier runs rejected.
    """
    report, champion_report = pair.candidate.ingestion_report, pair.reference.ingestion_report
    if bool(report.days) != bool(champion_report.days) or report.timezone != champion_report.timezone:
        yield CheckResult(SkipCode.INCOMPARABLE_DAYS)
    first_day = report.days[0].day if report.days else date.max
    excluded_days = [day for day in list_excluded_days(day_decisions, report) if day >= first_day]
    if excluded_days:
        yield CheckResult(NoteCode.EXCLUDED_DAYS, len(excluded_days), subjects=(str(max(excluded_days)),))


def check_log_totals(pair: VersionPair, decided_days: Collection[date]) -> Iterator[CheckResult]:
    """Yield the findings on the log's volume, last day and composition, relative to the champion's.

    Args:
        pair: The candidate and the champion.
        decided_days: Days that this run or an earlier one rejected. The log is not expected to hold them.
    """
    report, champion_report = pair.candidate.ingestion_report, pair.reference.ingestion_report
    changed_setting = pair.changed_filter or _find_changed_window_setting(pair)
    if changed_setting:
        yield CheckResult(SkipCode.CHANGED_SETTING, subjects=(changed_setting,))
    else:
        yield from _check_log_extent(report, champion_report, decided_days)
        yield from _check_log_composition(report, champion_report)
    end_time = get_end_time(report)
    if end_time and end_time == get_end_time(champion_report):
        yield CheckResult(NoteCode.NO_NEW_EVENTS)


def check_session_coherence(pair: VersionPair) -> list[CheckResult]:
    """Return the findings on whether the candidate's sessions keep the reference's order and item pairs.

    Args:
        pair: The candidate, which must have a corpus, and one reference.
    """
    return [replace(result, reference_name=pair.reference.name) for result in _check_sessions(pair)]


def _compute_shared_fraction(vocabulary: pa.Table, other_vocabulary: pa.Table) -> float:
    """Return the fraction of `vocabulary`'s events that are on items of `other_vocabulary`."""
    is_shared = find_indices(vocabulary["item"], other_vocabulary["item"]) >= 0
    return float(np.average(is_shared, weights=vocabulary["count"].to_numpy()))


def _find_changed_window_setting(pair: VersionPair) -> str | None:
    settings = pair.candidate.model.metadata.settings
    reference_settings = pair.reference.model.metadata.settings
    return next((name for name in _WINDOW_SETTINGS if reference_settings.get(name) != settings[name]), None)


def _check_log_extent(
    report: IngestionReport, champion_report: IngestionReport, decided_days: Collection[date]
) -> Iterator[CheckResult]:
    """Yield failures if the log has far fewer events than the champion's, or ends before it."""
    expected_days = [
        stats
        for stats in get_active_days(champion_report)
        if stats.day not in decided_days and (report.since is None or report.since <= stats.first)
    ]
    expected_count = champion_report.events
    if champion_report.days:
        expected_count = sum(stats.events for stats in expected_days)
    min_count = thresholds.MIN_LOG_EVENT_RATIO * expected_count
    if expected_count >= thresholds.MIN_DAILY_EVENTS and report.events < min_count:
        yield CheckResult(FailureCode.TOO_FEW_EVENTS, report.events, min_count, baseline=expected_count)
    active_days = get_active_days(report)
    if expected_days and active_days and active_days[-1].day < expected_days[-1].day:
        last_days = str(active_days[-1].day), str(expected_days[-1].day)
        yield CheckResult(FailureCode.EARLIER_END, subjects=last_days)


def _check_log_composition(report: IngestionReport, champion_report: IngestionReport) -> list[CheckResult]:
    if report.events < thresholds.MIN_DAILY_EVENTS:
        return []
    champion_session_length = champion_report.events / champion_report.sessions
    results = [
        check_session_length(report.events / report.sessions, [champion_session_length]),
        check_event_mix(report.event_mix, [champion_report.event_mix]),
        check_duplicates(_get_duplicate_fraction(report), [_get_duplicate_fraction(champion_report)]),
    ]
    return [result for result in results if result]


def _get_duplicate_fraction(report: IngestionReport) -> float:
    duplicate_count = report.dropped.get("duplicate", 0) + report.dropped.get("duplicate_id", 0)
    return duplicate_count / (duplicate_count + report.events)


def _check_sessions(pair: VersionPair) -> list[CheckResult]:
    """Run the session checks in order, up to the first that fails or cannot run."""
    corpus, reference_corpus = pair.candidate_corpus, pair.reference.corpus
    if reference_corpus is None:
        return [CheckResult(SkipCode.NO_SNAPSHOT_FOR_SESSIONS)]
    is_ordered = pair.reference.task.is_ordered and _has_order(reference_corpus)
    if is_ordered and not _has_order(corpus):
        return [CheckResult(FailureCode.ORDER_LOST)]
    uses_histories = pair.reference.task.query_type == pair.candidate.task.query_type == "history"
    if uses_histories and (failure := _check_repeat_coherence(corpus, reference_corpus)):
        return [failure]
    if pair.is_reference_data_retained and pair.reference_end_time is not None:
        return []  # The old days are unchanged, and the new days have their own checks.
    if failure := _check_id_aliases(corpus.vocabulary, reference_corpus.vocabulary):
        return [failure]
    if pair.changed_filter:  # A filter changes how coherent sessions are, but not which items co-occur.
        min_ratio = thresholds.MIN_FILTERED_CROSS_COHERENCE_RATIO
        return _check_cross_coherence(pair, reference_corpus, is_ordered, min_ratio)
    results = _check_item_coherence(pair, reference_corpus, is_ordered)
    if all(isinstance(result.code, MetricCode) for result in results):
        min_ratio = thresholds.MIN_CROSS_COHERENCE_RATIO
        results += _check_cross_coherence(pair, reference_corpus, is_ordered, min_ratio)
    return results


def _has_order(corpus: Corpus) -> bool:
    order = analyze_order(corpus)
    return not (order.is_simultaneous or order.is_sorted_by_id)


def _check_repeat_coherence(corpus: Corpus, reference_corpus: Corpus) -> CheckResult | None:
    estimate, baseline = estimate_repeat_coherence(corpus), estimate_repeat_coherence(reference_corpus)
    min_ratio = thresholds.MIN_OTHER_PERIOD_COHERENCE_RATIO
    return check_coherence(FailureCode.REPEAT_COHERENCE, estimate, baseline, min_ratio)


def _check_id_aliases(vocabulary: pa.Table, reference_vocabulary: pa.Table) -> CheckResult | None:
    """Return a failure if most events on new ids are on the reference's ids, truncated or in another case."""
    event_counts = vocabulary["count"].to_numpy()
    is_known = find_indices(vocabulary["item"], reference_vocabulary["item"]) >= 0
    min_fraction = get_min_alias_fraction(float(np.average(~is_known, weights=event_counts)))
    fraction = AliasFinder(vocabulary["item"]).compute_alias_fraction(event_counts, is_known)
    if fraction < min_fraction:
        return None
    return CheckResult(FailureCode.ALTERED_IDS, fraction, min_fraction)


def _check_item_coherence(pair: VersionPair, reference_corpus: Corpus, is_ordered: bool) -> list[CheckResult]:
    """Compare the coherence that each log's pairs have within that same log."""
    corpus, item_count = pair.candidate_corpus, len(reference_corpus.vocabulary)
    # Coherence grows with the number of sessions, so both samples have the same size.
    max_events = min(MAX_SAMPLED_EVENTS, len(reference_corpus.tokens), len(corpus.tokens))
    reference_sessions = np.arange(reference_corpus.session_count)
    reference_pairs = ItemPairs.from_sessions(reference_corpus, reference_sessions, is_ordered, max_events)
    baseline = score_pairs(reference_pairs, [], item_count).estimate_coherence()
    if baseline is None:
        return [CheckResult(SkipCode.TOO_FEW_PAIRS)]
    item_pairs = ItemPairs.from_sessions(corpus, np.arange(corpus.session_count), is_ordered, max_events)
    item_pairs = item_pairs.remap_items(corpus.vocabulary, reference_corpus.vocabulary)
    estimate = score_pairs(item_pairs, [], item_count).estimate_coherence()
    min_ratio = thresholds.MIN_SAME_PERIOD_COHERENCE_RATIO
    if pair.is_disjoint:
        min_ratio = thresholds.MIN_OTHER_PERIOD_COHERENCE_RATIO
    if estimate is None:
        return [CheckResult(FailureCode.ITEM_COHERENCE, 0, min_ratio)]
    results = []
    if baseline.mean > 0:
        results.append(CheckResult(MetricCode.COHERENCE_RATIO, estimate.mean / baseline.mean))
    if failure := check_coherence(FailureCode.ITEM_COHERENCE, estimate, baseline, min_ratio):
        results.append(failure)
    return results


def _check_cross_coherence(
    pair: VersionPair, reference_corpus: Corpus, is_ordered: bool, min_ratio: float
) -> list[CheckResult]:
    """Score the candidate's pairs by the reference's sessions, which detects swapped item ids."""
    corpus, item_count = pair.candidate_corpus, len(reference_corpus.vocabulary)
    is_new = pair.mask_new_sessions() if pair.is_reference_data_retained else None
    sessions = np.arange(corpus.session_count) if is_new is None else np.flatnonzero(is_new)
    item_pairs = ItemPairs.from_sessions(corpus, sessions, is_ordered, MAX_SAMPLED_EVENTS)
    item_pairs = item_pairs.remap_items(corpus.vocabulary, reference_corpus.vocabulary)
    reference_pairs = ItemPairs.from_sessions(
        reference_corpus, np.arange(reference_corpus.session_count), is_ordered, MAX_SAMPLED_EVENTS
    )
    is_held_out = reference_pairs.session_indices % HOLDOUT_STRIDE == 0
    background = [reference_pairs.filter_pairs(~is_held_out)]
    baseline = score_pairs(reference_pairs.filter_pairs(is_held_out), background, item_count)
    estimate = score_pairs(item_pairs, background, item_count)
    failure = check_coherence(
        FailureCode.CROSS_COHERENCE, estimate.estimate_coherence(), baseline.estimate_coherence(), min_ratio
    )
    return [failure] if failure else []
