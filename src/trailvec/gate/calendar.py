"""The period that a log covers, and the days on which little or no traffic is expected."""

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from itertools import groupby
from statistics import median
from zoneinfo import ZoneInfo

import numpy as np

from trailvec.gate import thresholds
from trailvec.ingest import IngestionReport
from trailvec.ingest.report import DayStats

_WEEKS_PER_YEAR = 52.18
_WEEK_ROUNDING_BIAS = 0.2
"""Rounds three years down to 156 weeks, as for one and two years, and not up to 157."""


def get_day_start(day: date, timezone: ZoneInfo) -> datetime:
    """Return the midnight at which `day` starts in `timezone`."""
    return datetime.combine(day, time(), timezone)


def get_active_days(report: IngestionReport) -> Sequence[DayStats]:
    """Return `report.days` without the sparse days that wrong clocks add at either end."""
    if not report.days:
        return ()
    row_counts = np.array([stats.rows for stats in report.days])
    # The median is weighted by rows, since outlier days can outnumber the others.
    typical_count = np.quantile(row_counts, 0.5, weights=row_counts, method="inverted_cdf")
    is_sparse = row_counts < thresholds.MAX_OUTLIER_DAY_RATIO * typical_count
    max_outlier_rows = thresholds.MAX_OUTLIER_ROW_FRACTION * row_counts.sum()
    leading_count = np.argmin(is_sparse & (row_counts.cumsum() <= max_outlier_rows))
    trailing_count = np.argmin(is_sparse[::-1] & (row_counts[::-1].cumsum() <= max_outlier_rows))
    return report.days[leading_count : len(row_counts) - trailing_count]


def get_end_time(report: IngestionReport) -> datetime | None:
    """Return the time of `report`'s last event, ignoring rows dated ahead. None for a log without times."""
    if report.span is None:
        return None
    active_days = get_active_days(report)
    return min(report.span[1], active_days[-1].last) if active_days else report.span[1]


def list_calendar_days(report: IngestionReport) -> list[date]:
    """Return every day from the log's first to its last active day, or to its cutoff if that is later.

    Args:
        report: The report of a log with times. A cutoff in the future counts only up to the present.
    """
    first_day, last_day = report.days[0].day, get_active_days(report)[-1].day
    if report.cutoff:
        end_time = min(report.cutoff, datetime.now(UTC)) - timedelta(microseconds=1)
        last_day = max(last_day, end_time.astimezone(ZoneInfo(report.timezone)).date())
    return _list_days_between(first_day, last_day)


def is_complete_day(report: IngestionReport, day: date) -> bool:
    """Return whether `day` is not in progress and lies entirely inside the window of `report`."""
    timezone = ZoneInfo(report.timezone)
    start, end = get_day_start(day, timezone), get_day_start(day + timedelta(1), timezone)
    # A simulated log may lie in the future, so only today counts as in progress.
    is_today = start <= datetime.now(UTC) < end
    starts_in_window = report.since is None or report.since <= start
    ends_in_window = report.cutoff is None or end <= report.cutoff
    return starts_in_window and ends_in_window and not is_today


def is_expected_low_traffic(day: date, holidays: Collection[date], row_counts: Mapping[date, int]) -> bool:
    """Return whether `day` is a listed holiday, or had low traffic in an earlier year.

    A holiday keeps either its weekday or its date from year to year, so both are tested.

    Args:
        day: The day to test.
        holidays: The setting `holidays`.
        row_counts: The row count of each day that has rows, oldest first.
    """
    anniversaries = []
    for years in range(1, thresholds.HOLIDAY_HISTORY_YEARS + 1):
        anniversaries.append(day - timedelta(weeks=round(_WEEKS_PER_YEAR * years - _WEEK_ROUNDING_BIAS)))
        if (day.month, day.day) != (2, 29):
            anniversaries.append(day.replace(year=day.year - years))
    return day in holidays or any(_has_low_traffic(other, row_counts) for other in anniversaries)


def is_recurring_closure(day: date, row_counts: Mapping[date, int], rejected_days: Collection[date]) -> bool:
    """Return whether `day` is empty, in a closure no longer than MIN_CLOSURES others in the past year.

    Args:
        day: The day to test.
        row_counts: The row count of each day that has rows, oldest first.
        rejected_days: Days that were empty because of an outage, and so do not count as closures.
    """
    if day in row_counts:
        return False
    first_day = next(iter(row_counts), day)
    days = _list_days_between(max(first_day, day - timedelta(365)), day)
    active_weekdays = [other.weekday() for other in days if other in row_counts]
    week_count = len(days) / 7
    open_weekdays = {weekday for weekday in range(7) if 2 * active_weekdays.count(weekday) > week_count}
    trading_days = [other for other in days if other.weekday() in open_weekdays or other == day]
    runs = groupby(trading_days, lambda other: other in row_counts)
    *closures, current_closure = [list(run) for has_rows, run in runs if not has_rows]
    lengths = [len(closure) for closure in closures if not any(other in rejected_days for other in closure)]
    return sum(length >= len(current_closure) for length in lengths) >= thresholds.MIN_CLOSURES


def _list_days_between(first_day: date, last_day: date) -> list[date]:
    return [first_day + timedelta(offset) for offset in range((last_day - first_day).days + 1)]


def _has_low_traffic(day: date, row_counts: Mapping[date, int]) -> bool:
    """Return whether `day` has far fewer rows than the same weekday in the surrounding weeks."""
    first_day = next(iter(row_counts), day)
    if day <= first_day:
        return False
    radius = thresholds.HOLIDAY_BASELINE_WEEKS
    peers = [day + timedelta(weeks=weeks) for weeks in range(-radius, radius + 1) if weeks]
    baseline = median(row_counts.get(peer, 0) for peer in peers if peer > first_day)
    return row_counts.get(day, 0) < thresholds.MAX_HOLIDAY_ROW_RATIO * baseline
