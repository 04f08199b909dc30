"""Detects a log whose feed has stopped delivering events."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

from trailvec.gate import thresholds
from trailvec.gate.calendar import get_active_days
from trailvec.ingest import IngestionReport
from trailvec.settings import Settings


def check_feed_freshness(report: IngestionReport, settings: Settings) -> str | None:
    """Return a warning if the gap before the cutoff is longer than recent pauses and holidays explain.

    Args:
        report: The log's ingestion report. Without a cutoff, no end is expected and the feed is never stale.
        settings: The run's settings, which supply `holidays`.
    """
    days = get_active_days(report)[-thresholds.FRESHNESS_HISTORY_DAYS :]
    if not (days and report.cutoff):
        return None
    last_time, expected_time = days[-1].last, min(report.cutoff, datetime.now(UTC))
    pauses = (later.first - earlier.last for earlier, later in pairwise(days))
    longest_pause = max(pauses, default=timedelta(0))
    expected_day = expected_time.astimezone(ZoneInfo(report.timezone)).date()
    holiday_count = sum(days[-1].day < holiday <= expected_day for holiday in settings.holidays)
    delay = expected_time - last_time
    if delay <= thresholds.MAX_FEED_DELAY + longest_pause + timedelta(days=holiday_count):
        return None
    return (
        f"The feed is stale: its last event was at {last_time:%Y-%m-%d %H:%M %Z}, "
        f"{delay / timedelta(days=1):.1f} days too early."
    )
