"""Read a log once, normalize its chunks on worker threads, and write their events to the work directory."""

import re
import shutil
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trailvec import sql
from trailvec.data.ragged import BoolArray
from trailvec.errors import DataError, NoEventsError, SettingsError, TrailvecError
from trailvec.ingest.error_translation import translate_ingest_errors
from trailvec.ingest.normalization.event_counts import EventCounts
from trailvec.ingest.normalization.item_dictionary import ItemDictionaryBuilder
from trailvec.ingest.normalization.normalizer import EventNormalizer
from trailvec.ingest.normalization.pushdown import SkippedRows, push_down_time_window
from trailvec.ingest.normalization.quarantine import Quarantine, find_plausible_day_range, iter_row_samples
from trailvec.ingest.normalization.staged_log import (
    WORKER_MEMORY_RATIO,
    StagedLog,
    read_chunk_events,
    to_display_rows,
    write_chunk_events,
)
from trailvec.ingest.readers.discovery import get_file_versions
from trailvec.ingest.readers.log_reader import LogChunk, LogReader, open_log, to_paths
from trailvec.ingest.report import DROP_REASON_CODES
from trailvec.ingest.resources import (
    get_worker_count,
    get_worker_memory,
    get_working_memory,
    map_in_threads,
    validate_partition_size,
)
from trailvec.ingest.schema_inference.inference import infer_log_schema
from trailvec.ingest.schema_inference.log_schema import LogSchema
from trailvec.ingest.schema_inference.presets import PRESETS
from trailvec.ingest.scratch import get_work_directory
from trailvec.ingest.time_parsing import TimeParser
from trailvec.ingest.timestamps import to_datetime, to_microseconds
from trailvec.settings import Settings
from trailvec.utils.progress import show_progress

MAX_READ_ATTEMPTS = 3
"""Times that a log is read before giving up on files that keep changing."""
CHUNK_BYTES = 64 * 2**20
"""The size of a chunk in memory, unless memory_limit requires less."""
EARLY_ABORT_ROW_COUNT = 100_000
"""Quarantined rows beyond which max_bad_share is enforced early, if they exceed half of the rows so far."""
_INVALID_TIME_REASONS = ("unreadable_time", "implausible_time")
_SETTINGS_BY_REQUIRED_ROLE = {
    "time": ("since", "cutoff", "lookback", "session_gap"),
    "event": ("event_types",),
}


class WrittenChunk(NamedTuple):
    """What the main thread needs from a chunk that a worker has written.

    Attributes:
        counts: The counts of its events.
        entries: Its item dictionary.
        invalid_time_rows: Its original rows for each of _INVALID_TIME_REASONS that occurred.
    """

    counts: EventCounts
    entries: pa.Table
    invalid_time_rows: dict[str, LogChunk]


@dataclass(frozen=True)
class ChunkWriter:
    """Normalizes and writes the chunks of one log. Threads may share an instance.

    Attributes:
        normalizer: Converts rows to events.
        work_directory: Receives the chunk files.
        cutoff: The window's exclusive end in microseconds since 1970 UTC, or None.
    """

    normalizer: EventNormalizer
    work_directory: Path
    cutoff: int | None

    def __call__(self, indexed_chunk: tuple[int, LogChunk]) -> WrittenChunk:
        """Write the events of a chunk, which is given with its index, and return their summary."""
        chunk_index, chunk = indexed_chunk
        chunk = self.normalizer.schema.flatten_chunk(self.normalizer.connection, chunk)
        events, entries = self.normalizer.normalize_chunk(chunk)
        reasons = events["reason"].to_numpy()
        invalid_time_rows = {}
        for reason in _INVALID_TIME_REASONS:
            row_mask = reasons == DROP_REASON_CODES[reason]
            if row_mask.any():
                invalid_time_rows[reason] = LogChunk(
                    chunk.table.filter(row_mask), chunk.row_locations[row_mask]
                )
        events = events.take(np.argsort(events["bucket"].to_numpy(), kind="stable"))
        write_chunk_events(self.work_directory, chunk_index, events)
        return WrittenChunk(
            EventCounts.from_events(events, self._mask_dated(events)), entries, invalid_time_rows
        )

    def read_rows_on_days(self, chunk_index: int, days: list[int]) -> LogChunk:
        """Return a written chunk's dated rows on `days` (since 1970-01-01), decoded and in log order."""
        events = pa.table(read_chunk_events(self.work_directory, chunk_index))
        row_mask = self._mask_dated(events) & np.isin(events["day"], days)
        matches = events.filter(row_mask).sort_by("row_location")
        return to_display_rows(matches, self.work_directory, has_times=True)

    def _mask_dated(self, events: pa.Table) -> BoolArray:
        """Return whether each event has a valid time before the cutoff."""
        reasons = events["reason"].to_numpy()
        is_dated = np.ones(len(events), bool)
        for reason in _INVALID_TIME_REASONS:
            is_dated &= reasons != DROP_REASON_CODES[reason]
        if self.cutoff is not None:
            is_dated &= events["time"].fill_null(0).to_numpy() < self.cutoff
        return is_dated


@translate_ingest_errors()
def stage_log(
    sources: Any, settings: Settings, output_directory: Path, *, excluded_days: Iterable[date] = ()
) -> StagedLog:
    """Write the log's events to the work directory, and return their description.

    If a file changes during the read, the log is read again, so that rows of two versions are never mixed.

    Args:
        sources: Paths, globs or URLs, or one in-memory table.
        settings: The log and session settings, and the limits on threads and memory.
        output_directory: Receives the work directory and the quarantine file.
        excluded_days: Days whose rows `sessionize_shard` is to drop.

    Raises:
        DataError: The log is unreadable, has too many invalid rows, or changed during every attempt.
        SettingsError: A setting needs a column that the log lacks, or memory_limit is too low.
    """
    paths = to_paths(sources) or []
    excluded_days = tuple(excluded_days)  # An iterator would be empty in a second attempt.
    for _ in range(MAX_READ_ATTEMPTS):
        versions_before = get_file_versions(paths)
        try:
            staged = _stage_log_once(sources, settings, output_directory, excluded_days)
        except TrailvecError:
            versions_after = get_file_versions(paths)
            if versions_after == versions_before:
                raise
        else:
            versions_after = get_file_versions(paths)
            if versions_after == versions_before:
                return staged
    changed_file = min(name for name, _ in versions_before.items() ^ versions_after.items())
    # The cause marks the error as transient, so that a scheduled run retries it.
    raise DataError(
        f"{changed_file} changed each of the {MAX_READ_ATTEMPTS} times that the log was read. "
        "Run again once it is complete, or exclude it with a glob."
    ) from InterruptedError(changed_file)


def _stage_log_once(
    sources: Any, settings: Settings, output_directory: Path, excluded_days: tuple[date, ...]
) -> StagedLog:
    work_directory = get_work_directory(output_directory)
    shutil.rmtree(work_directory, ignore_errors=True)
    work_directory.mkdir(mode=0o700, parents=True)  # Its files hold user ids.
    if settings.preset and not settings.columns:
        settings = settings.model_copy(update={"columns": PRESETS[settings.preset].header})
    connect_for_reading = partial(
        sql.connect_duckdb,
        memory_limit=get_working_memory(settings) // 2,
        spill_directory=work_directory / "query",
    )
    log = open_log(sources, settings, connect_for_reading)
    source_names = [source.name for source in log.sources]
    cutoff = settings.apply_timezone(settings.cutoff) if settings.cutoff else None
    cutoff_time = to_microseconds(cutoff) if cutoff else None

    with sql.connect_shared_duckdb() as connection, closing(Quarantine(output_directory)) as quarantine:
        schema = infer_log_schema(connection, log, settings)
        _validate_required_roles(schema, settings)
        time_parser = TimeParser(connection, settings, schema.make_time_scanner(connection, log))
        normalizer = EventNormalizer(connection, schema, time_parser, settings, source_names)
        writer = ChunkWriter(normalizer, work_directory, cutoff_time)
        skipped_rows = _restrict_database_sources(log, schema, time_parser, settings)
        counts, days_by_chunk = _write_chunks(log, writer, quarantine, settings, skipped_rows.row_count)
        first_day, last_day = find_plausible_day_range(counts.rows_by_day + skipped_rows.rows_by_day)
        for chunk_index, days in enumerate(days_by_chunk):
            outlier_days = [day for day in days if not first_day <= day <= last_day]
            if outlier_days:
                outliers = writer.read_rows_on_days(chunk_index, outlier_days)
                quarantine.add_rows("implausible_time", iter_row_samples(outliers, source_names))
        row_count = counts.row_count + quarantine.counts["unreadable"]
        quarantine.validate_bad_row_fraction(row_count + skipped_rows.row_count, settings.max_bad_share)
        quarantine.validate_lost_row_fraction(row_count, settings.max_bad_share, log)

    last_times = (last_time for day, (_, last_time) in counts.day_time_ranges.items() if day <= last_day)
    newest_time = max(last_times, default=0)
    # A basket's items keep their listed order, even if the baskets are listed newest first.
    descending_sources = [] if schema.has_baskets else counts.find_descending_sources()
    notes = [f"{_redact_path(name, schema)} is truncated or corrupt." for name in sorted(log.corrupt_files)]
    notes += schema.notes
    if skipped_rows.row_count:
        notes.append("The database left out the rows outside the window, so the ledger does not count them.")
    if descending_sources:
        notes.append("The log lists its newest events first, so events of the same time are taken bottom up.")
    return StagedLog(
        rows=row_count,
        columns=schema.display_columns,
        has_composite_time=schema.has_composite_time,
        baskets=schema.has_baskets,
        preset=schema.preset,
        timezone=settings.timezone,
        since=_compute_window_start(settings, newest_time if cutoff_time is None else cutoff_time),
        cutoff=cutoff,
        skipped={_redact_path(name, schema): reason for name, reason in log.skipped},
        samples=quarantine.samples,
        set_aside=quarantine.path if quarantine.counts else None,
        notes=tuple(notes),
        directory=output_directory,
        chunk_count=len(days_by_chunk),
        byte_count=counts.byte_count,
        source_names=source_names,
        plausible_days=(first_day, last_day),
        excluded_days=excluded_days,
        date_only_days=counts.find_date_only_days(first_day, last_day, settings.timezone),
        descending_sources=descending_sources,
        quarantine_counts=quarantine.counts,
    )


def _write_chunks(
    log: LogReader, writer: ChunkWriter, quarantine: Quarantine, settings: Settings, skipped_row_count: int
) -> tuple[EventCounts, list[list[int]]]:
    """Write every chunk and the item dictionary, and return the total counts and each chunk's days."""
    source_names = writer.normalizer.source_names
    chunk_bytes = min(CHUNK_BYTES, get_worker_memory(settings) // WORKER_MEMORY_RATIO)
    chunks = writer.normalizer.schema.fill_chunks(log.iter_chunks(chunk_bytes, quarantine.add_unreadable_row))
    counts = EventCounts()
    dictionary_builder = ItemDictionaryBuilder(writer.work_directory)
    days_by_chunk = []
    worker_count = get_worker_count(settings)
    with show_progress("Reading") as advance:
        for chunk_index, chunk in enumerate(map_in_threads(writer, enumerate(chunks), worker_count)):
            counts.add_counts(chunk.counts)
            dictionary_builder.add_chunk(chunk_index, chunk.entries)
            days_by_chunk.append(list(chunk.counts.rows_by_day))
            validate_partition_size(int(counts.rows_by_bucket.max()), settings)
            for reason, rows in chunk.invalid_time_rows.items():
                quarantine.add_rows(reason, iter_row_samples(rows, source_names))
            if quarantine.counts.total() > max(EARLY_ABORT_ROW_COUNT, counts.row_count / 2):
                row_count = counts.row_count + quarantine.counts["unreadable"] + skipped_row_count
                quarantine.validate_bad_row_fraction(row_count, settings.max_bad_share)
            advance(chunk.counts.row_count)
    if not counts.row_count:
        raise NoEventsError(f"{source_names[0]} has no rows in the window. Check since, cutoff and lookback.")
    dictionary_builder.write_dictionary()
    return counts, days_by_chunk


def _restrict_database_sources(
    log: LogReader, schema: LogSchema, time_parser: TimeParser, settings: Settings
) -> SkippedRows:
    """Give each source of a log in databases a defined row order and the window; return what they skip."""
    relations = [source.database for source in log.sources if source.database]
    # Forward filling depends on the rows' stored order, and on rows that have no time.
    if len(relations) < len(log.sources) or schema.forward_fill:
        return SkippedRows()
    relations, skipped_rows = push_down_time_window(relations, schema, time_parser, settings)
    time_column = schema.date_column or schema.roles.get("time")
    log.sources[:] = [relation.with_row_order(time_column).to_source() for relation in relations]
    return skipped_rows


def _redact_path(path: str, schema: LogSchema) -> str:
    """Return a path that is safe to store: a partition directory such as user_id=7 becomes user_id=*."""
    for role in ("user", "session"):
        if role in schema.roles:
            path = re.sub(rf"(?i)((?:^|/){re.escape(schema.roles[role])}=)[^/]*", r"\1*", path)
    return path


def _validate_required_roles(schema: LogSchema, settings: Settings) -> None:
    """Raise SettingsError if a setting needs a column that the log lacks."""
    for role, setting_names in _SETTINGS_BY_REQUIRED_ROLE.items():
        for name in setting_names:
            if getattr(settings, name) and role not in schema.roles:
                raise SettingsError(
                    f"{name} is set, but the log has no {role} column. Name it with --{role}."
                )


def _compute_window_start(settings: Settings, end_time: int) -> datetime | None:
    """Return the later of `since` and end_time (microseconds) minus `lookback`, or None if neither is set."""
    starts = []
    if settings.since:
        starts.append(settings.apply_timezone(settings.since))
    if settings.lookback:
        starts.append(to_datetime(end_time - settings.lookback // timedelta.resolution, settings.timezone))
    return max(starts, key=to_microseconds, default=None)
