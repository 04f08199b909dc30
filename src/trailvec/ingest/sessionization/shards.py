"""Split one shard's events into sessions. Shards are independent, so any machine can process any of them."""

import shutil
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trailvec import schemas, sql
from trailvec.data.ragged import IntArray, RaggedArray, compute_offsets
from trailvec.data.time_units import EPOCH
from trailvec.ingest.error_translation import translate_ingest_errors
from trailvec.ingest.normalization.item_dictionary import read_item_dictionary
from trailvec.ingest.normalization.quarantine import iter_row_samples
from trailvec.ingest.normalization.staged_log import StagedLog, to_display_rows
from trailvec.ingest.report import DROP_REASON_CODES, DROP_REASONS, FrozenRecord, RowSample
from trailvec.ingest.resources import get_worker_memory
from trailvec.ingest.scratch import map_arrow_file, write_arrow_file
from trailvec.ingest.timestamps import to_microseconds
from trailvec.settings import Settings
from trailvec.settings.log import DEFAULT_SESSION_GAP
from trailvec.sql.pool import borrow_duckdb

MAX_SAMPLE_CANDIDATES = 1000
"""Dropped rows of one line, such as the items of a list, among which a sample is chosen."""
_SUMMARY_FILE = "summary.json"


class LocatedSample(NamedTuple):
    """A dropped row and its location, as in `LogChunk.row_locations`."""

    row_location: int
    sample: RowSample


class ShardSummary(FrozenRecord):
    """A shard's metadata.

    Attributes:
        event_type_names: The name of each event_type_code in the shard's events.
        samples: The shard's first dropped row for each drop reason.
    """

    event_type_names: list[str]
    samples: dict[str, LocatedSample]


@dataclass(frozen=True)
class Shard:
    """The files that `sessionize_shard` writes for one shard. Tables are memory-mapped."""

    directory: Path

    @classmethod
    def from_index(cls, staged: StagedLog, shard_index: int, shard_count: int) -> Shard:
        """Return the staged log's shard of that index, whose files need not exist yet."""
        return cls(staged.work_directory / f"shard-{shard_index}-of-{shard_count}")

    def read_events(self) -> pa.Table:
        """Return entry_index, time and event_type_code of each kept event, session after session."""
        return map_arrow_file(self.directory / "events")

    def read_sessions(self) -> pa.Table:
        """Return each session's start and stop among the events, and its user_key or 0, by start time."""
        return map_arrow_file(self.directory / "sessions")

    def read_users(self) -> pa.Table:
        """Return the result of sql/user_keys.sql: each user's user_id and user_key."""
        return map_arrow_file(self.directory / "users")

    def read_ledger(self) -> pa.Table:
        """Return the result of sql/ledger.sql: row counts by day, event type and drop reason."""
        return map_arrow_file(self.directory / "ledger")

    def read_summary(self) -> ShardSummary:
        """Return the shard's event type names and samples."""
        return ShardSummary.model_validate_json((self.directory / _SUMMARY_FILE).read_bytes())


class _SessionAssignment(NamedTuple):
    """The result of sql/sessions.sql as arrays, with the sessions sorted by start time.

    Attributes:
        reasons: Each row's drop reason code; uint8, shape (row_count,).
        kept_rows: The indices of the kept rows, session after session; shape (event_count,).
        session_lengths: Each session's event count; shape (session_count,).
        session_users: Each session's user code, or -1 if it has none; shape (session_count,).
    """

    reasons: IntArray
    kept_rows: IntArray
    session_lengths: IntArray
    session_users: IntArray


@translate_ingest_errors()
def sessionize_shard(staged: StagedLog, settings: Settings, shard_index: int, shard_count: int) -> None:
    """Write one shard's directory atomically. Repeated and concurrent calls for one shard are safe.

    Args:
        staged: The result of `stage_log`.
        settings: The settings that the log was staged with.
        shard_index: The shard to process, from 0 to shard_count - 1.
        shard_count: The total number of shards, at most BUCKET_COUNT.
    """
    directory = Shard.from_index(staged, shard_index, shard_count).directory
    if directory.exists():
        return
    temporary_directory = Path(tempfile.mkdtemp(dir=staged.work_directory))
    with borrow_duckdb(
        memory_limit=get_worker_memory(settings) // 2,
        spill_directory=temporary_directory / "spill",
        # DuckDB has no row counts for Arrow tables, and would build each hash join on the wrong side.
        disabled_optimizers="join_order,build_side_probe_side",
    ) as connection:
        events = staged.read_shard_events(shard_index, shard_count)
        _write_shard(connection, events, staged, settings, temporary_directory)
    try:
        temporary_directory.rename(directory)
    except OSError:
        if not directory.exists():
            raise
        shutil.rmtree(temporary_directory)  # A concurrent call finished first.


def _write_shard(
    connection: sql.DuckDBConnection, events: pa.Table, staged: StagedLog, settings: Settings, directory: Path
) -> None:
    """Sessionize the staged events, and write the files that `Shard` reads to `directory`."""
    users = _encode_column(events, "user")
    event_types = _encode_column(events, "event_type")
    event_type_names = event_types.dictionary.to_pylist()
    columns = {
        name: events[name].combine_chunks()
        for name in ("time", "day", "row_location", "content_hash", "reason", "entry_index")
    }
    item_codes = (
        read_item_dictionary(staged.work_directory)["item_code"].chunk(0).take(columns["entry_index"])
    )
    # Ids are replaced by codes, so that the query sorts and groups integers.
    columns |= {
        "user": users.indices,
        "session": _encode_column(events, "session").indices,
        "event_id": _encode_column(events, "event_id").indices,
        "event_type_code": event_types.indices,
        "item": item_codes,
        "row_index": np.arange(len(events), dtype=np.int32),
    }
    rows = pa.table(columns)
    since = to_microseconds(staged.since) if staged.since else None
    cutoff = to_microseconds(staged.cutoff) if staged.cutoff else None
    assignment = _assign_sessions(connection, rows, staged, settings, since, cutoff)

    lengths = assignment.session_lengths
    kept_events = rows.select(["entry_index", "time", "event_type_code", "user"]).take(assignment.kept_rows)
    session_indices = np.repeat(np.arange(len(lengths)), lengths)
    schemas.validate_sessions(kept_events.append_column("session", [session_indices]), since, cutoff)
    write_arrow_file(directory / "events", kept_events.drop_columns("user"))

    user_table = sql.run_query(connection, "user_keys", {"user_ids": pa.table({"user_id": users.dictionary})})
    write_arrow_file(directory / "users", user_table)
    user_keys = np.zeros(len(lengths), np.uint64)
    if "user" in staged.columns:
        has_user = assignment.session_users >= 0
        user_keys[has_user] = np.asarray(user_table["user_key"])[assignment.session_users[has_user]]
    offsets = compute_offsets(lengths)
    sessions = pa.table({"start": offsets[:-1], "stop": offsets[1:], "user_key": user_keys})
    write_arrow_file(directory / "sessions", sessions)

    tables = {"shard": pa.table(columns | {"reason": assignment.reasons})}
    ledger = sql.run_query(connection, "ledger", tables, event_type_names=event_type_names)
    write_arrow_file(directory / "ledger", ledger)
    samples = _find_first_dropped_rows(events, assignment.reasons, staged)
    summary = ShardSummary(event_type_names=event_type_names, samples=samples)
    (directory / _SUMMARY_FILE).write_text(summary.model_dump_json(), encoding="utf-8")


def _encode_column(events: pa.Table, name: str) -> pa.DictionaryArray:
    """Return a text column dictionary-encoded, or all nulls if the events have no such column."""
    if name not in events.column_names:
        return pa.nulls(len(events), pa.string()).dictionary_encode()
    return events[name].dictionary_encode().combine_chunks()


def _assign_sessions(
    connection: sql.DuckDBConnection,
    rows: pa.Table,
    staged: StagedLog,
    settings: Settings,
    since: int | None,
    cutoff: int | None,
) -> _SessionAssignment:
    """Run sql/sessions.sql on the encoded rows. `since` and `cutoff` are in microseconds."""
    first_day, last_day = staged.plausible_days
    session_gap = settings.session_gap
    result = sql.run_query(
        connection,
        "sessions",
        {"shard": rows},
        has_times=staged.has_times,
        since=since,
        cutoff=cutoff,
        first_day=first_day,
        last_day=last_day,
        excluded_days=[(day - EPOCH.date()).days for day in staged.excluded_days if staged.has_times],
        date_only_days=staged.date_only_days,
        max_gap=(session_gap or DEFAULT_SESSION_GAP) // timedelta.resolution if staged.has_times else None,
        max_gap_with_session_id=None if session_gap is None else session_gap // timedelta.resolution,
        drop_duplicates=settings.drop_duplicates,
        drop_repeats=settings.drop_repeats,
        bot_threshold=settings.bot_threshold,
        **DROP_REASON_CODES,
    )
    row_indices = result["row_index"].to_numpy()
    positions = result["position"].to_numpy()
    is_dropped = positions == 0
    reasons = np.zeros(len(rows), np.uint8)
    reasons[row_indices[is_dropped]] = result["reason"].to_numpy()[is_dropped]

    # Positions count from 1 without gaps, so a scatter orders the result with no second sort.
    order = np.empty(np.count_nonzero(positions) + 1, np.int32)
    order[positions] = np.arange(len(result), dtype=np.int32)
    order = order[1:]
    order = order[reasons[row_indices[order]] == DROP_REASON_CODES["kept"]]
    session_starts = np.flatnonzero(np.asarray(result["starts_session"], bool)[order])
    first_events = order[session_starts]
    session_order = np.argsort(rows["time"].take(row_indices[first_events]).to_numpy())
    sessions = RaggedArray(row_indices[order], np.append(session_starts, len(order))).take_rows(session_order)
    return _SessionAssignment(
        reasons=reasons,
        kept_rows=sessions.values,
        session_lengths=sessions.lengths,
        session_users=result["user"].to_numpy()[first_events[session_order]],
    )


def _find_first_dropped_rows(
    events: pa.Table, reasons: IntArray, staged: StagedLog
) -> dict[str, LocatedSample]:
    """Return the first row for each drop reason, except for the reasons that the quarantine has sampled."""
    row_locations = events["row_location"].to_numpy()
    samples = {}
    for reason in DROP_REASONS:
        dropped_rows = np.flatnonzero(reasons == DROP_REASON_CODES[reason])
        if reason in staged.quarantine_counts or not len(dropped_rows):
            continue
        first_location = int(row_locations[dropped_rows].min())
        first_rows = dropped_rows[row_locations[dropped_rows] == first_location][:MAX_SAMPLE_CANDIDATES]
        candidates = pa.concat_tables(events[row : row + 1] for row in first_rows)
        display_rows = to_display_rows(candidates, staged.work_directory, has_times=staged.has_times)
        sample = min(iter_row_samples(display_rows, staged.source_names), key=str)
        samples[reason] = LocatedSample(first_location, sample)
    return samples
