"""Decide which days an update's log covers, on which its rows replace those of the snapshot."""

from collections.abc import Iterable
from datetime import date

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.ingest.increments.matching import EventMatch
from trailvec.ingest.report import DayStats, IngestionReport
from trailvec.ingest.timestamps import to_microseconds

MIN_TYPICAL_DAY_RATIO = 0.1
"""A day's rows, relative to the typical day's, below which they are late rows or have wrong timestamps."""
MIN_SNAPSHOT_DAY_RATIO = 0.25
"""The fraction of the champion's rows of a day that the log must exceed to replace that day.

Erasing users rarely removes more than the remainder, and the gate rejects a replaced day that has lost over a
quarter of its rows.
"""
MAX_ERASED_EDGE_USERS = 3
"""Users whom a log may lack before its first and after its last row of a day, and still cover that day.

With a fifth of all users erased, a day's first four are all among them 0.2% of the time.
"""
MAX_OUTSIDE_EVENT_FRACTION = 0.5
"""The fraction of a snapshot day's events outside the log's hours from which the log has only part of it."""
MAX_VOLUME_RATIO = 2
"""The factor within which two row counts for the same hours are taken to describe the same events."""


def find_covered_days(champion: IngestionReport, log: IngestionReport, match: EventMatch) -> set[date]:
    """Return the champion's days in the log's window for which only the log's rows count.

    Args:
        champion: The report of the champion's snapshot.
        log: The report of the update's log.
        match: The events that the two share.
    """
    champion_days = {stats.day: stats for stats in select_days_in_window(champion, log)}
    log_days = {stats.day: stats for stats in log.days}
    covered_days = _find_spanned_days(champion_days, log_days)
    for day in (champion_days.keys() & log_days.keys()) - covered_days:
        if _is_restated(champion_days[day], log_days[day], match):
            covered_days.add(day)
    if not covered_days:
        return covered_days
    # A log of the champion's whole period also covers the few rows that wrong clocks dated after it.
    min_row_count = MIN_TYPICAL_DAY_RATIO * _compute_typical_row_count(champion.days)
    last_covered_day = max(covered_days)
    other_days = champion_days.keys() - covered_days
    if all(day > last_covered_day and champion_days[day].rows < min_row_count for day in other_days):
        return set(champion_days)
    return covered_days


def select_days_in_window(champion: IngestionReport, log: IngestionReport) -> list[DayStats]:
    """Return the days of the `champion` report that have rows between the `log` report's since and cutoff."""
    return [
        stats
        for stats in champion.days
        if (log.since is None or stats.last >= log.since) and (log.cutoff is None or stats.first < log.cutoff)
    ]


def _find_spanned_days(champion_days: dict[date, DayStats], log_days: dict[date, DayStats]) -> set[date]:
    """Return the champion's days inside the log's span, including those whose file was deleted.

    The span's first and last day may be partial, and are excluded unless the span starts on the champion's
    first day. A log that lacks half of its span's rows is a selection of days, and spans none.
    """
    min_row_count = MIN_TYPICAL_DAY_RATIO * _compute_typical_row_count(log_days.values())
    present_days = {
        day
        for day, stats in log_days.items()
        if stats.rows >= min_row_count
        and (day not in champion_days or stats.rows > MIN_SNAPSHOT_DAY_RATIO * champion_days[day].rows)
    }
    if not present_days:
        return set()
    first_day, last_day = min(present_days), max(present_days)
    row_counts = {day: stats.rows for day, stats in champion_days.items() if first_day <= day <= last_day}
    present_row_count = sum(count for day, count in row_counts.items() if day in present_days)
    if present_row_count <= sum(row_counts.values()) / 2:
        return set()
    spanned_days = {day for day in row_counts if first_day < day < last_day}
    if spanned_days and first_day == min(champion_days):
        spanned_days.add(first_day)
    return spanned_days


def _is_restated(champion_day: DayStats, log_day: DayStats, match: EventMatch) -> bool:
    """Return whether the log holds the whole day again, as opposed to another part of it or late rows."""
    events = match.snapshot.get_events(champion_day.day)
    if not (len(events.indices) and log_day.events):
        return log_day.rows > MIN_SNAPSHOT_DAY_RATIO * champion_day.rows
    is_outside = (events.times < to_microseconds(log_day.first)) | (
        events.times > to_microseconds(log_day.last)
    )
    if is_outside.mean() >= MAX_OUTSIDE_EVENT_FRACTION:
        return False
    if _count_users(match, events.session_indices[is_outside]) > MAX_ERASED_EDGE_USERS:
        return False
    has_times_of_day = np.ptp(events.times) > 0
    has_similar_volume = (
        champion_day.rows / MAX_VOLUME_RATIO < log_day.rows < champion_day.rows * MAX_VOLUME_RATIO
    )
    if has_times_of_day and has_similar_volume:
        return True  # Ids or times may have been corrected, so that few events match.
    return bool(match.is_in_log[events.indices].mean() > MIN_SNAPSHOT_DAY_RATIO)


def _count_users(match: EventMatch, session_indices: IntArray) -> int:
    """Return the number of users of these sessions of the snapshot. An anonymous session counts as one."""
    if match.snapshot.corpus.users is None:
        return len(np.unique(session_indices))
    users = match.snapshot.corpus.users[session_indices]
    return len(np.unique(np.where(users < 0, -1 - session_indices, users)))


def _compute_typical_row_count(days: Iterable[DayStats]) -> float:
    """Return the days' median row count, weighted by rows since sparse days can outnumber the others."""
    row_counts = np.array([stats.rows for stats in days])
    return float(np.quantile(row_counts, 0.5, weights=row_counts, method="inverted_cdf"))
