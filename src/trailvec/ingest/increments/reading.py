"""Read an update's log as `train` would, and take the days that it does not cover from the snapshot."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.errors import DataError, NoEventsError
from trailvec.ingest import ShardRunner, ingest_log
from trailvec.ingest.increments.coverage import find_covered_days, select_days_in_window
from trailvec.ingest.increments.joining import CorpusSelection, join_corpora
from trailvec.ingest.increments.matching import DayIndex, EventMatch, match_events
from trailvec.ingest.report import DayStats, IngestionReport
from trailvec.settings import Settings

MAX_HISTORY_GAP = timedelta(7)
"""How long after the champion's first day the log of a task that needs whole histories may start."""
_INHERITED_ROLES = ("user", "session", "item", "time", "event")


@dataclass(frozen=True)
class ChampionSnapshot:
    """The corpus that the champion was trained on, and its report."""

    corpus: Corpus
    ingestion_report: IngestionReport


@dataclass(frozen=True)
class UpdateCorpus:
    """The report of an update's corpus, and how that corpus differs from the snapshot.

    Attributes:
        ingestion_report: The report of the corpus.
        snapshot_days: The number of days for which the snapshot supplied events.
        new_event_counts: For each day of the log, the number of its events that the snapshot lacks.
        removed_event_count: The number of the snapshot's events on covered days that the log lacks.
        has_edited_rows: Whether a covered day has the same row count but other values, such as labels.
    """

    ingestion_report: IngestionReport
    snapshot_days: int
    new_event_counts: dict[date, int]
    removed_event_count: int
    has_edited_rows: bool

    @property
    def is_changed(self) -> bool:
        """Whether any event was added, removed or edited."""
        return any(self.new_event_counts.values()) or self.removed_event_count > 0 or self.has_edited_rows


def ingest_update(
    sources: Any,
    settings: Settings,
    snapshot: ChampionSnapshot,
    output_directory: Path,
    *,
    excluded_days: Collection[date] = (),
    shard_runner: ShardRunner | None = None,
) -> UpdateCorpus:
    """Write an update's corpus, and return its description.

    It has the log's sessions and, on days that the log does not cover, the snapshot's events that it lacks.

    Args:
        sources: The log, as for `ingest_log`.
        settings: The update's settings.
        snapshot: The champion's sessions, which must have times.
        output_directory: Receives the corpus in `corpus/`, and any quarantine file beside it.
        excluded_days: Days whose rows are dropped from the log.
        shard_runner: As for `ingest_log`.

    Raises:
        NoEventsError: The log has no event in the window.
        DataError: The log cannot be read, or cannot be combined with the snapshot.
    """
    settings = _apply_champion_columns(settings, snapshot.ingestion_report)

    def ingest_with_min_count(min_count: int) -> UpdateCorpus:
        shutil.rmtree(output_directory, ignore_errors=True)
        report = ingest_log(
            sources,
            settings.model_copy(update={"min_count": min_count}),
            output_directory / "log",
            excluded_days=excluded_days,
            shard_runner=shard_runner,
        )
        if report.set_aside:  # Its rows may hold user ids, and the corpus directory becomes a snapshot.
            report = report.model_copy(update={"set_aside": report.set_aside.move_into(output_directory)})
        return _add_snapshot_days(report, snapshot, settings, output_directory)

    if settings.min_count > 1:
        with suppress(NoEventsError):
            update = ingest_with_min_count(settings.min_count)
            if not update.snapshot_days:
                return update
    # An item may be rare only in the log's days, so min_count is left to training, which counts all days.
    return ingest_with_min_count(1)


def _apply_champion_columns(settings: Settings, champion: IngestionReport) -> Settings:
    """Return the settings with the champion's columns, since inference on one day's rows could differ."""
    if champion.preset:
        return settings
    columns = {
        role: column
        for role, column in champion.configurable_columns.items()
        if role in _INHERITED_ROLES and getattr(settings, role) is None
    }
    return settings.model_copy(update=columns)


def _add_snapshot_days(
    log_report: IngestionReport, snapshot: ChampionSnapshot, settings: Settings, directory: Path
) -> UpdateCorpus:
    """Turn the log's corpus in `directory`/log into the update's corpus in `directory`/corpus."""
    log_corpus = Corpus.open(directory / "log")
    if log_corpus.times is None:
        raise DataError("The log has no time column. Name one with --time, or run `trailvec train`.")
    log_days = {stats.day: stats for stats in log_report.days}
    snapshot_index = DayIndex(snapshot.corpus, log_report)
    log_index = DayIndex(log_corpus, log_report)
    match = match_events(snapshot_index, log_index, log_days, join_twins=settings.join_twins)
    covered_days = find_covered_days(snapshot.ingestion_report, log_report, match)
    champion_days = select_days_in_window(snapshot.ingestion_report, log_report)
    uncovered_days = [stats for stats in champion_days if stats.day not in covered_days]
    if settings.resolved_task.query_type == "history":
        _validate_history_coverage(uncovered_days, champion_days)
        uncovered_days = []

    is_supplied = np.zeros(len(snapshot.corpus.tokens), bool)
    days = dict(log_days)
    supplied_day_count = 0
    for stats in uncovered_days:
        missing_events = match.get_missing_events(stats.day)
        if len(missing_events):
            is_supplied[missing_events] = True
            supplied_day_count += 1
        if len(missing_events) or not stats.events:  # An excluded day has no events, but keeps its record.
            days[stats.day] = _merge_day_stats(stats, log_days.get(stats.day), match)
    report = _replace_days(log_report, days, snapshot.ingestion_report)

    if supplied_day_count:
        if (snapshot.corpus.kinds is None) != (log_corpus.kinds is None):
            raise DataError(
                "Only one of the champion's log and this log has event types. "
                "Check the event setting, or run `trailvec train`."
            )
        selections = [
            CorpusSelection(snapshot.corpus, is_supplied),
            CorpusSelection(log_corpus, np.ones(len(log_corpus.tokens), bool)),
        ]
        report = join_corpora(selections, report, directory / "corpus", join_twins=settings.join_twins)
    else:
        (directory / "log").rename(directory / "corpus")
    return UpdateCorpus(
        ingestion_report=report,
        snapshot_days=supplied_day_count,
        new_event_counts={day: match.count_new_events(day) for day in log_days},
        removed_event_count=sum(len(match.get_missing_events(day)) for day in covered_days),
        has_edited_rows=any(
            _is_edited(stats, log_days.get(stats.day)) for stats in champion_days if stats.day in covered_days
        ),
    )


def _validate_history_coverage(uncovered_days: list[DayStats], champion_days: list[DayStats]) -> None:
    """Raise DataError if the log lacks most of the champion's rows, or any day after MAX_HISTORY_GAP."""
    if not uncovered_days:
        return
    last_allowed_day = champion_days[0].day + MAX_HISTORY_GAP
    uncovered_row_count = sum(stats.rows for stats in uncovered_days)
    is_mostly_uncovered = uncovered_row_count > sum(stats.rows for stats in champion_days) / 2
    if is_mostly_uncovered or uncovered_days[-1].day > last_allowed_day:
        raise DataError(
            "This task trains on users' complete histories, and the snapshot holds no user ids to which new "
            "events could be joined. Give the whole log."
        )


def _merge_day_stats(champion_day: DayStats, log_day: DayStats | None, match: EventMatch) -> DayStats:
    """Return the statistics of a day that the log only adds to. They are exact if the parts are disjoint."""
    new_event_count = match.count_new_events(champion_day.day)
    if log_day is None or not new_event_count:
        return champion_day
    new_fraction = new_event_count / log_day.events
    fingerprint = (int(champion_day.fingerprint, 16) + int(log_day.fingerprint, 16)) % 2**64
    return champion_day.model_copy(
        update={
            "rows": champion_day.rows + round(new_fraction * log_day.rows),
            "duplicates": champion_day.duplicates + round(new_fraction * log_day.duplicates),
            "first": min(champion_day.first, log_day.first),
            "last": max(champion_day.last, log_day.last),
            "fingerprint": f"{fingerprint:016x}",
        }
    )


def _replace_days(
    log: IngestionReport, days: dict[date, DayStats], champion: IngestionReport
) -> IngestionReport:
    """Return the log's report with `days`, and with the row counts of earlier days from either report."""
    first_day = min(days)
    champion_row_counts = champion.rows_before | {stats.day: stats.rows for stats in champion.days}
    rows_before = {day: count for day, count in champion_row_counts.items() if day < first_day}
    for day, count in log.rows_before.items():
        rows_before[day] = max(count, rows_before.get(day, 0))
    return log.model_copy(
        update={
            "days": tuple(days[day] for day in sorted(days)),
            "rows_before": dict(sorted(rows_before.items())),
        }
    )


def _is_edited(champion_day: DayStats, log_day: DayStats | None) -> bool:
    """Return whether the log has the day with the same row count but different content."""
    return (
        log_day is not None
        and log_day.events > 0
        and log_day.rows == champion_day.rows
        and log_day.fingerprint != champion_day.fingerprint
    )
