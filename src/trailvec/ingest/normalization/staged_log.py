"""A log whose events are staged on disk, sorted by bucket, so that any shard can read its own rows."""

import math
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.ingest.normalization.item_dictionary import read_entry_mapping, read_item_dictionary
from trailvec.ingest.normalization.normalizer import BUCKET_COUNT, TIE_BREAK_PREFIX
from trailvec.ingest.readers.log_reader import LINE_NUMBER_BITS, LogChunk
from trailvec.ingest.report import LogSummary
from trailvec.ingest.resources import get_worker_count, get_worker_memory
from trailvec.ingest.scratch import get_work_directory, map_arrow_file, write_arrow_file
from trailvec.settings import Settings

TARGET_SHARD_BYTES = 32 * 2**20
"""Staged bytes in a shard, unless a limit below applies."""
MIN_SHARD_BYTES = 2 * 2**20
"""Staged bytes below which a shard is not worth another thread."""
TARGET_MAX_SHARD_COUNT = 64
"""Shards beyond which they grow instead, memory permitting, since each shard opens every chunk file."""
WORKER_MEMORY_RATIO = 16
"""A worker's memory divided by the size of the largest chunk or shard that it is given."""
LINE_NUMBER_MASK = (1 << LINE_NUMBER_BITS) - 1


class StagedLog(LogSummary):
    """The location and properties of staged events. It is small, and valid wherever `directory` is visible.

    Attributes:
        directory: The corpus's output directory.
        chunk_count: The number of chunk files.
        byte_count: The total size of the staged events.
        source_names: The name of each source, by the source index in a row location.
        plausible_days: The first and last day with plausible times, in days since 1970-01-01.
        excluded_days: Days whose rows are to be dropped.
        date_only_days: Days since 1970-01-01 whose times are only dates, so equal rows are not duplicates.
        descending_sources: The indices of the sources that list their newest events first.
        quarantine_counts: The number of quarantined rows for each drop reason.
    """

    directory: Path
    chunk_count: int
    byte_count: int
    source_names: list[str]
    plausible_days: tuple[int, int]
    excluded_days: tuple[date, ...]
    date_only_days: list[int]
    descending_sources: list[int]
    quarantine_counts: dict[str, int]

    @property
    def work_directory(self) -> Path:
        """The directory of the staged files."""
        return get_work_directory(self.directory)

    def read_shard_events(self, shard_index: int, shard_count: int) -> pa.Table:
        """Return one shard's events, in which rows of the same bucket and time are in event order."""
        start_bucket = BUCKET_COUNT * shard_index // shard_count
        stop_bucket = BUCKET_COUNT * (shard_index + 1) // shard_count
        events = pa.Table.from_batches(
            [
                read_chunk_events(self.work_directory, chunk_index, start_bucket, stop_bucket)
                for chunk_index in range(self.chunk_count)
            ]
        )
        sort_keys = {name: events[name] for name in events.column_names if name.startswith(TIE_BREAK_PREFIX)}
        if self.descending_sources:
            locations = events["row_location"].to_numpy()
            is_descending = np.isin(locations >> LINE_NUMBER_BITS, self.descending_sources)
            sort_keys["row_location"] = np.where(is_descending, locations ^ LINE_NUMBER_MASK, locations)
        if not sort_keys:
            return events
        return events.take(pc.sort_indices(pa.table(sort_keys), [(name, "ascending") for name in sort_keys]))


def write_chunk_events(work_directory: Path, chunk_index: int, events: pa.Table) -> None:
    """Write a chunk's file. `events` is `NormalizedChunk.events`, stably sorted by bucket."""
    write_arrow_file(_get_chunk_path(work_directory, chunk_index), events)


def read_chunk_events(
    work_directory: Path, chunk_index: int, start_bucket: int = 0, stop_bucket: int = BUCKET_COUNT
) -> pa.RecordBatch:
    """Return a chunk's events in the buckets from start_bucket up to, but excluding, stop_bucket.

    The bucket column is dropped, and entry_index refers to the whole log's item dictionary.
    """
    [chunk] = map_arrow_file(_get_chunk_path(work_directory, chunk_index)).to_batches()
    start, stop = np.searchsorted(
        chunk["bucket"].to_numpy(), np.array([start_bucket, stop_bucket], np.uint16)
    )
    events = chunk[start:stop]
    entry_indices = read_entry_mapping(work_directory, chunk_index).take(events["entry_index"])
    # Every buffer is copied, since one that points into the file would keep all its pages resident.
    compacted = pa.concat_batches([events.drop_columns(["bucket", "entry_index"])])
    return compacted.copy_to(pa.default_cpu_memory_manager()).append_column("entry_index", entry_indices)


def _get_chunk_path(work_directory: Path, chunk_index: int) -> Path:
    return work_directory / f"{chunk_index}.events"


def to_display_rows(events: pa.Table, work_directory: Path, *, has_times: bool) -> LogChunk:
    """Return staged events with their ids, times and event types decoded, to be quoted as samples.

    Args:
        events: Rows from `read_chunk_events`.
        work_directory: The directory of the item dictionary.
        has_times: Whether the time column holds real times.
    """
    columns = {role: events[role] for role in ("user", "session") if role in events.column_names}
    columns["item"] = read_item_dictionary(work_directory)["item"].take(events["entry_index"])
    if has_times:
        columns["time"] = events["time"].cast(pa.timestamp("us", "UTC"))
    event_types = events["event_type"].cast(pa.string())
    columns["event"] = pc.if_else(pc.equal(event_types, ""), None, event_types)
    return LogChunk(pa.table(columns), np.asarray(events["row_location"]))


def choose_shard_count(staged: StagedLog, settings: Settings, min_shards: int = 1) -> int:
    """Return a shard count that keeps each shard within memory and every worker busy.

    The corpus does not depend on it.

    Args:
        staged: The staged log.
        settings: The limits on threads and memory.
        min_shards: A lower bound, such as a multiple of a cluster's worker count.
    """
    worker_count = get_worker_count(settings)
    preferred_bytes = max(TARGET_SHARD_BYTES, staged.byte_count // TARGET_MAX_SHARD_COUNT)
    shard_bytes = min(preferred_bytes, get_worker_memory(settings) // WORKER_MEMORY_RATIO)
    shards_per_worker = math.ceil(staged.byte_count / (shard_bytes * worker_count))
    shard_count = min(shards_per_worker * worker_count, staged.byte_count // MIN_SHARD_BYTES)
    return min(max(shard_count, min_shards), BUCKET_COUNT)
