"""Decides which days of a log are rejected, and which rejected days a later run excludes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from statistics import median
from zoneinfo import ZoneInfo

from trailvec.data.day_decision import DayDecision
from trailvec.gate import thresholds
from trailvec.gate.calendar import (
    get_active_days,
    get_day_start,
    is_complete_day,
    is_expected_low_traffic,
    is_recurring_closure,
    list_calendar_days,
)
from trailvec.gate.day_checks import check_day_content, check_day_volume, compute_outage_fraction
from trailvec.gate.day_profiles import DayProfile, DayProfiler
from trailvec.gate.messages import format_day_reason
from trailvec.gate.results import CheckResult, FailureCode
from trailvec.gate.versions import VersionPair
from trailvec.gate.volume import check_low_volume
from trailvec.ingest import IngestionReport
from trailvec.settings import Settings

DayDecisionMap = dict[date, DayDecision]
"""The stored decision on each day that a run has rejected."""

_DAYS_PER_WEEK = 7


@dataclass(frozen=True)
class DayCheckResult:
    """The outcome of checking a log's days.

    Attributes:
        failures: The failure of each day that this run rejects, oldest first.
        cleared: The days that an earlier run rejected and that are now valid.
        fingerprints: The fingerprint of each day that has rows.
    """

    failures: Mapping[date, CheckResult] = field(default_factory=dict)
    cleared: tuple[date, ...] = ()
    fingerprints: Mapping[date, str] = field(default_factory=dict)

    @property
    def rejected(self) -> DayDecisionMap:
        """The decisions to store for the rejected days."""
        return {
            day: DayDecision(reason=format_day_reason(failure), fingerprint=self.fingerprints.get(day))
            for day, failure in self.failures.items()
        }


def list_excluded_days(day_decisions: DayDecisionMap, report: IngestionReport | None = None) -> list[date]:
    """Return the rejected days that a run must exclude.

    Args:
        day_decisions: The stored decisions. A day that a user has accepted is never excluded.
        report: The ingested log. If supplied, a day for which it holds new, complete data is not excluded.
    """
    days = [day for day, decision in day_decisions.items() if not decision.accepted]
    if report is None:
        return days
    fingerprints = _get_fingerprints(report)
    # A part of a day has another fingerprint than the complete day, although its rows were not fixed.
    return [
        day
        for day in days
        if fingerprints.get(day) == day_decisions[day].fingerprint
        or not is_complete_day(report, day)
        or _is_nearly_empty(report, day)
    ]


def check_days(pair: VersionPair, day_decisions: DayDecisionMap, settings: Settings) -> DayCheckResult:
    """Check each day that is new or changed since the champion against the valid days before it.

    Args:
        pair: The candidate, which must have a corpus, and the champion.
        day_decisions: The stored decisions on days that earlier runs rejected.
        settings: The run's settings, which supply `holidays` and the task.

    Returns:
        The rejected and cleared days. There are none unless both logs have times in the same timezone.
    """
    report, champion_report = pair.candidate.ingestion_report, pair.reference.ingestion_report
    if not (report.days and champion_report.days) or report.timezone != champion_report.timezone:
        return DayCheckResult()
    return _DayChecker(pair, day_decisions, settings).check_all_days()


class _DayChecker:
    """One pass over a log's calendar, in which each valid day joins the baseline of the following days."""

    def __init__(self, pair: VersionPair, day_decisions: DayDecisionMap, settings: Settings) -> None:
        report, champion = pair.candidate.ingestion_report, pair.reference
        self.report, self.champion_report = report, champion.ingestion_report
        self.day_decisions, self.holidays = day_decisions, settings.holidays
        self.profiler = DayProfiler(
            report,
            pair.candidate_corpus,
            champion.model.vocabulary["item"],
            settings.resolved_task.is_ordered,
        )
        self.days = list_calendar_days(report)
        self.first_active_day = get_active_days(report)[0].day
        self.first_new_day = _get_first_new_day(self.champion_report)
        self.excluded_days = list_excluded_days(day_decisions, report)
        self.fingerprints = _get_fingerprints(report)
        self.champion_stats = {stats.day: stats for stats in self.champion_report.days}
        self.row_counts = {stats.day: stats.rows for stats in report.days}
        self.row_count_history = report.rows_before | self.row_counts
        # Another query or preset scales the rows of all days equally.
        shared_days = self.row_counts.keys() & self.champion_stats.keys()
        row_ratios = [self.row_counts[day] / self.champion_stats[day].rows for day in shared_days]
        self.row_scale = median(row_ratios or [1])
        self.baseline_days: list[DayProfile] = []
        self.failures: dict[date, CheckResult] = {}

    def check_all_days(self) -> DayCheckResult:
        cleared_days = []
        for day in self.days:
            if day in self.excluded_days:
                continue
            profile, decision = self.profiler.build_profile(day), self.day_decisions.get(day)
            # A decided day that is unchanged and not excluded has been accepted by a user.
            is_accepted = decision is not None and decision.fingerprint == self.fingerprints.get(day)
            failure = None if is_accepted else self._check_day(profile)
            if failure:
                self.failures[day] = failure
                self.profiler.record_rejection(day)
                continue
            if decision and not is_accepted:
                cleared_days.append(day)
            self.profiler.accept_day(profile)
            is_representative = profile.event_count or day < self.first_new_day or is_accepted
            if is_representative and self._is_ordinary_day(day):
                self.baseline_days.append(profile)
        return DayCheckResult(self.failures, tuple(cleared_days), self.fingerprints)

    def _check_day(self, profile: DayProfile) -> CheckResult | None:
        """Run the checks that apply, depending on what the champion read for this day."""
        day, champion_stats = profile.day, self.champion_stats.get(profile.day)
        if day >= self.first_new_day or day in self.day_decisions:
            return self._check_new_day(profile)
        if champion_stats is None or champion_stats.fingerprint == self.fingerprints.get(day):
            return None
        if not champion_stats.events:
            return self._check_new_day(profile)
        return self._check_row_loss(day) or check_day_content(profile, self.baseline_days)

    def _check_row_loss(self, day: date) -> CheckResult | None:
        """Return a failure if the day has far fewer rows than the champion read for it."""
        row_count, champion_count = self.row_counts.get(day, 0), self.champion_stats[day].rows
        if not is_complete_day(self.report, day) or champion_count < thresholds.MIN_DAILY_EVENTS:
            return None
        min_count = thresholds.MIN_RETAINED_ROW_RATIO * self.row_scale * champion_count
        if row_count >= min_count:
            return None
        code = FailureCode.ROWS_LOST if row_count else FailureCode.ALL_ROWS_LOST
        return CheckResult(code, row_count, min_count, baseline=champion_count)

    def _check_new_day(self, profile: DayProfile) -> CheckResult | None:
        """Check the day's content and, if normal traffic is expected, its volume."""
        day, last_day = profile.day, self.days[-1]
        # Without a cutoff, the log may have been exported during its last day.
        may_be_partial = self.report.cutoff is None and day == last_day
        is_expired = not profile.event_count and (last_day - day).days >= thresholds.MAX_MISSING_DAY_AGE
        if is_expired or not self._is_ordinary_day(day) or (may_be_partial and self._is_exported_early()):
            return check_day_content(profile, self.baseline_days)
        rejected_days = {*self.excluded_days, *self.failures}
        if is_recurring_closure(day, self.row_count_history, rejected_days):
            return None
        # Broken sessions also lower the session count, so content is checked before low volume.
        return (
            check_day_volume(profile, self.baseline_days, may_be_partial=may_be_partial)
            or check_day_content(profile, self.baseline_days)
            or self._check_low_volume(profile, rejected_days)
        )

    def _check_low_volume(self, profile: DayProfile, rejected_days: set[date]) -> CheckResult | None:
        """Check the session count, unless the day is next to a holiday or continues a lasting decline."""
        day = profile.day
        adjacent_days = day - timedelta(1), day + timedelta(1)
        if not profile.event_count or any(map(self._is_holiday, adjacent_days)):
            return None
        rejected_count = sum(day - thresholds.REJECTION_WINDOW <= other < day for other in rejected_days)
        if rejected_count >= thresholds.MAX_REJECTED_DAYS:
            return None
        later_days = (other for other in self.days if other > day and self._is_ordinary_day(other))
        later_profiles = map(self.profiler.build_profile, later_days)
        open_profiles = (other for other in later_profiles if other.event_count)
        return check_low_volume(profile, self.baseline_days, open_profiles)

    def _is_holiday(self, day: date) -> bool:
        return is_expected_low_traffic(day, self.holidays, self.row_count_history)

    def _is_ordinary_day(self, day: date) -> bool:
        """Return whether the log covers all of `day` and normal traffic is expected on it."""
        return (
            day >= self.first_active_day and is_complete_day(self.report, day) and not self._is_holiday(day)
        )

    def _is_exported_early(self) -> bool:
        """Return whether the champion's log, too, was exported in the middle of its last day."""
        last_stats = get_active_days(self.champion_report)[-1]
        profile = next((other for other in self.baseline_days if other.day == last_stats.day), None)
        if self.champion_report.cutoff or profile is None:
            return False
        day_start = get_day_start(last_stats.day, ZoneInfo(self.champion_report.timezone))
        last_offset = (last_stats.last - day_start) // timedelta(microseconds=1)
        exported = replace(profile, time_offsets=profile.time_offsets[profile.time_offsets <= last_offset])
        gap_fraction = compute_outage_fraction(exported, self.baseline_days[-_DAYS_PER_WEEK:])
        return gap_fraction > thresholds.MIN_EXPORT_GAP_FRACTION


def _get_fingerprints(report: IngestionReport) -> dict[date, str]:
    return {stats.day: stats.fingerprint for stats in report.days}


def _is_nearly_empty(report: IngestionReport, day: date) -> bool:
    """Return whether the log holds at most a few late rows of `day`, as when its file was not supplied."""
    row_count = sum(stats.rows for stats in report.days if stats.day == day)
    earlier_counts = [stats.rows for stats in report.days if stats.day < day][-thresholds.RECENT_DAYS :]
    return row_count <= thresholds.MAX_OUTLIER_DAY_RATIO * median(earlier_counts or [0])


def _get_first_new_day(champion_report: IngestionReport) -> date:
    """Return the day of the champion's cutoff, or the day after its last if no cutoff limited its log."""
    last_stats, cutoff = get_active_days(champion_report)[-1], champion_report.cutoff
    if cutoff is None or cutoff > datetime.now(UTC) > last_stats.last:
        return last_stats.day + timedelta(1)
    return cutoff.astimezone(ZoneInfo(champion_report.timezone)).date()
