"""The input stage of an update: the log's sessions, joined with the champion's snapshot."""

from dataclasses import dataclass
from datetime import date
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import IntArray
from trailvec.errors import ArtifactError, NoEventsError, SettingsError
from trailvec.gate.calendar import get_active_days, get_end_time
from trailvec.gate.freshness import check_feed_freshness
from trailvec.gate.versions import parse_ingestion_report
from trailvec.ingest import IngestionReport
from trailvec.ingest.increments.matching import DayIndex, match_events
from trailvec.ingest.increments.reading import ChampionSnapshot, UpdateCorpus, ingest_update
from trailvec.ingest.timestamps import to_microseconds
from trailvec.model.manifest import Manifest
from trailvec.model.metadata import UpdateRecord
from trailvec.model.persistence import read_manifest
from trailvec.pipeline.champion import ChampionLocation
from trailvec.pipeline.context import RunResources
from trailvec.pipeline.stages import PreparedSessions, copy_quarantine_file, ingest_without_rejected_days
from trailvec.pipeline.tracking import log_dataset
from trailvec.registry.versions import ModelRegistry
from trailvec.settings import Settings
from trailvec.settings.inheritance import save_local_sql
from trailvec.utils.hashing import hash_directory

MIN_NEW_DAY_FRACTION = 0.5
"""A day is trained on as new if more than this fraction of its events is absent from the snapshot."""


class RetrainingRequiredError(SettingsError):
    """The champion cannot be updated, and a full training would succeed."""


@dataclass(frozen=True)
class UpdateData:
    """The sessions of an update, and which of them are new to the champion.

    Attributes:
        sessions: The log's sessions, and the snapshot's for the days that the log does not cover.
        record: The `update` entry of the new version's manifest.
        test_start: The first time after the champion's events, in microseconds since 1970 UTC.
        seen_session_indices: The sessions with an event from `test_start` on that the champion trained on.
        note: A sentence on how many days each source supplied.
    """

    sessions: PreparedSessions
    record: UpdateRecord
    test_start: int
    seen_session_indices: IntArray
    note: str


@dataclass(frozen=True)
class SkippedUpdate:
    """The result of an update whose log has nothing that the champion lacks. `reason` is for the user."""

    reason: str


def prepare_update_data(
    resources: RunResources, log: Any, settings: Settings, champion: ChampionLocation
) -> UpdateData | SkippedUpdate:
    """Return the log's sessions without its rejected days, joined with the snapshot's for the other days.

    Args:
        resources: The open run, which records the dataset.
        log: Paths, globs, URLs or a table in memory.
        settings: The update's final settings.
        champion: The version to update.
    """
    manifest = read_manifest(champion.require_directory())
    snapshot = fetch_champion_snapshot(resources.registry, manifest)
    directory = resources.workspace.create_directory()
    shard_runner = resources.executor.get_shard_runner(settings)

    def read_log(excluded_days: list[date]) -> UpdateCorpus:
        return ingest_update(
            log, settings, snapshot, directory, excluded_days=excluded_days, shard_runner=shard_runner
        )

    try:
        update = ingest_without_rejected_days(resources.registry.get_day_decisions(), read_log)
    except NoEventsError as error:
        return _skip_update(snapshot.ingestion_report, settings, str(error))
    if not update.is_changed:
        return _skip_update(snapshot.ingestion_report, settings, "Run again once there are later events.")

    report = copy_quarantine_file(resources.workspace, update.ingestion_report, directory)
    corpus_directory = directory / "corpus"
    sessions = PreparedSessions(corpus_directory, report, hash_directory(corpus_directory), is_cached=False)
    test_start, seen_session_indices = _find_test_period(snapshot, sessions, settings)
    # A corrected or newly accepted day is new too, though it precedes the champion's last event.
    new_day_starts = [
        to_microseconds(day.first)
        for day in get_active_days(report)
        if update.new_event_counts.get(day.day, 0) > MIN_NEW_DAY_FRACTION * day.events
    ]
    record = UpdateRecord(
        since=min([test_start, *new_day_starts]),
        retrained_until=get_full_training_end(manifest),
        steps=manifest.update.steps + 1 if manifest.update else 1,
        snapshot_days=update.snapshot_days,
    )
    save_local_sql(settings)
    log_dataset(resources.tracked_run, log, report)
    return UpdateData(sessions, record, test_start, seen_session_indices, _describe_sources(champion, update))


def fetch_champion_snapshot(registry: ModelRegistry, manifest: Manifest) -> ChampionSnapshot:
    """Return the sessions that the champion was trained on.

    Args:
        registry: The model's registry.
        manifest: The champion's manifest.

    Raises:
        RetrainingRequiredError: The snapshot is missing or corrupt.
    """
    try:
        corpus = Corpus.open(registry.fetch_snapshot_directory(str(manifest.run_id), str(manifest.snapshot)))
    except ArtifactError as error:
        raise RetrainingRequiredError(f"An update needs the champion's sessions. {error}") from None
    return ChampionSnapshot(corpus, parse_ingestion_report(manifest))


def get_full_training_end(manifest: Manifest) -> int:
    """Return the end of the last full training's data in `manifest`, in microseconds since 1970 UTC."""
    if manifest.update:
        return manifest.update.retrained_until
    report = parse_ingestion_report(manifest)
    end_time = report.cutoff or get_end_time(report)
    assert end_time is not None
    return to_microseconds(end_time)


def _skip_update(champion_report: IngestionReport, settings: Settings, detail: str) -> SkippedUpdate:
    """Return the reason for skipping. A stale feed is reported in place of `detail`."""
    reason = (
        "The log has no new event to learn from: the champion has read it up to "
        f"{get_end_time(champion_report):%Y-%m-%d %H:%M %Z}."
    )
    cutoff = settings.apply_timezone(settings.cutoff) if settings.cutoff else None
    staleness = check_feed_freshness(champion_report.model_copy(update={"cutoff": cutoff}), settings)
    return SkippedUpdate(f"{reason} {staleness or detail}")


def _find_test_period(
    snapshot: ChampionSnapshot, sessions: PreparedSessions, settings: Settings
) -> tuple[int, IntArray]:
    """Return `UpdateData.test_start` and `UpdateData.seen_session_indices`.

    The snapshot may have later events from skewed clocks and, where times are dates, part of its last day.
    """
    corpus, report = sessions.open_corpus(), sessions.ingestion_report
    end_time = get_end_time(snapshot.ingestion_report)
    assert end_time is not None and corpus.times is not None
    end_microseconds = to_microseconds(end_time)
    later_days = [day.day for day in report.days if day.last >= end_time]
    day_index = DayIndex(corpus, report)
    match = match_events(
        DayIndex(snapshot.corpus, report), day_index, later_days, join_twins=settings.join_twins
    )
    last_day_events = day_index.get_events(end_time.astimezone(ZoneInfo(report.timezone)).date())
    positions_at_end = last_day_events.indices[last_day_events.times == end_microseconds]
    has_new_events_at_end = not match.is_in_snapshot[positions_at_end].all()
    test_start = end_microseconds if has_new_events_at_end else end_microseconds + 1
    seen_positions = np.flatnonzero(match.is_in_snapshot)
    seen_positions = seen_positions[corpus.times[seen_positions] >= test_start]
    return test_start, np.unique(corpus.offsets.searchsorted(seen_positions, "right") - 1)


def _describe_sources(champion: ChampionLocation, update: UpdateCorpus) -> str:
    changes = f"{sum(update.new_event_counts.values()):,} new events"
    if update.removed_event_count:
        changes += f", less {update.removed_event_count:,} that the log no longer has"
    day_count = sum(day.events > 0 for day in update.ingestion_report.days)
    return (
        f"Version {champion.number} was updated with {changes}. Its snapshot supplied "
        f"{update.snapshot_days:,} of {day_count:,} days, and the log the rest."
    )
