"""Convert a chunk of any log to events with a fixed schema. No later step knows the log's own columns."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import schemas, sql
from trailvec.data.event_types import normalize_event_type
from trailvec.data.ragged import BoolArray, IntArray
from trailvec.errors import DataError
from trailvec.ingest.normalization.item_dictionary import encode_item_entries
from trailvec.ingest.normalization.where_filter import evaluate_where
from trailvec.ingest.readers.conversion import cast_to_text, to_contiguous_array
from trailvec.ingest.readers.log_reader import LINE_NUMBER_BITS, LogChunk
from trailvec.ingest.report import DROP_REASON_CODES
from trailvec.ingest.schema_inference.log_schema import LogSchema
from trailvec.ingest.schema_inference.placeholders import replace_placeholders
from trailvec.ingest.schema_inference.value_rules import mask_matching_rows
from trailvec.ingest.time_parsing import TimeParser
from trailvec.ingest.timestamps import to_day_numbers
from trailvec.settings import Settings
from trailvec.settings.column_names import normalize_column_name

BUCKET_COUNT = 1024
"""Hash buckets of session or user ids; a power of two. A shard is a range of buckets."""
MAX_EVENT_TYPES = 1000
"""Distinct values beyond which a column is taken to hold something other than event types."""
MAX_LABEL_LENGTH = 1000
"""Characters at which an item's label is truncated."""
TIE_BREAK_PREFIX = "tie_break_"
IMPLICIT_USER_ID = "the only user"
"""The user of a log that has neither a user nor a session column. Days' fingerprints depend on it."""


class NormalizedChunk(NamedTuple):
    """One chunk's events and the items that they refer to.

    Attributes:
        events: One row for each row of the chunk, in order, with these columns:

            - user, session, event_id: text ids, each only if the log has that role
            - entry_index: the row of `entries`
            - time: microseconds since 1970 UTC, or row_location if the log has no times
            - day: days since 1970-01-01 in the configured time zone, or 0 if the log has no times
            - event_type: dictionary-encoded text, which is empty if the row has none
            - row_location: the source index and line number, as in `LogChunk`
            - reason, bucket, content_hash: the result of sql/events.sql
            - tie_break_0, tie_break_1, ...: integers that order events of the same time, if any
        entries: The chunk's item dictionary, as in `EncodedItems`.
    """

    events: pa.Table
    entries: pa.Table


@dataclass(frozen=True)
class EventNormalizer:
    """Normalizes the chunks of one log. Threads may share an instance.

    Attributes:
        connection: Runs the queries.
        schema: The log's inferred schema.
        time_parser: Parses the log's time column.
        settings: The log and session settings.
        source_names: The name of each source, for error messages.
    """

    connection: sql.DuckDBConnection
    schema: LogSchema
    time_parser: TimeParser
    settings: Settings
    source_names: list[str]

    def normalize_chunk(self, chunk: LogChunk) -> NormalizedChunk:
        """Return the events of a chunk that `LogSchema.flatten_chunk` has flattened.

        Raises:
            DataError: An id is too long, or there are too many event types.
        """
        table, row_locations = chunk.table, chunk.row_locations
        has_times = "time" in self.schema.roles
        if has_times:
            times = self.time_parser.parse_times(self.schema.extract_times(table))
            min_time, max_time = self.time_parser.min_time, self.time_parser.max_time
            clipped_times = np.clip(times.fill_null(0).to_numpy(), min_time, max_time)
        else:
            times = pa.array(row_locations)
            min_time, max_time = 0, np.iinfo(np.int64).max
            clipped_times = np.zeros_like(row_locations)

        id_columns = self._extract_id_columns(chunk)
        other_columns_hashes, label_hashes = self._hash_other_columns(table)
        item_ids, entry_indices, entries = self._encode_items(chunk, label_hashes)
        event_types, is_interest = self._normalize_event_types(chunk)
        null_ids = pa.nulls(len(table), pa.string())
        query_input = pa.table(
            {
                "user": id_columns.get("user", null_ids),
                "session": id_columns.get("session", null_ids),
                "item": item_ids,
                "time": times,
                "row_location": row_locations,
                "event_type": event_types,
                "is_interest": is_interest,
                "is_negative_feedback": self.schema.feedback_rules.mask_negative_rows(table),
                "is_cancellation": mask_matching_rows(table, self.schema.cancellation_rules),
                "passes_where": evaluate_where(
                    self.connection, self.settings, table, times, self.schema.roles
                ),
                "other_columns_hash": other_columns_hashes,
            }
        )
        result = sql.run_query(
            self.connection,
            "events",
            {"chunk": query_input},
            min_time=min_time,
            max_time=max_time,
            has_times=has_times,
            bucket_count=BUCKET_COUNT,
            **DROP_REASON_CODES,
        ).combine_chunks()
        required_columns = query_input.select(["user", "session", "item", "time"])
        schemas.validate_table("events", required_columns.append_column("reason", result["reason"]))

        tie_break_keys = self.schema.extract_tie_break_keys(table)
        events = {
            **id_columns,
            "entry_index": entry_indices,
            "time": times,
            "day": to_day_numbers(clipped_times, self.settings.timezone),
            "event_type": event_types,
            "row_location": row_locations,
            **{name: result[name] for name in result.column_names},
            **{f"{TIE_BREAK_PREFIX}{index}": keys for index, keys in enumerate(tie_break_keys)},
        }
        return NormalizedChunk(pa.table(events), entries)

    def _extract_id_columns(self, chunk: LogChunk) -> dict[str, pa.Array]:
        """Return the user, session and event ids that the log has, with placeholders replaced by null."""
        id_columns: dict[str, pa.Array] = {
            role: replace_placeholders(self._extract_ids(chunk, role), self.schema.placeholders[role])
            for role in ("user", "session", "event_id")
            if role in self.schema.roles
        }
        if "user" not in id_columns and "session" not in id_columns:
            id_columns["user"] = pa.repeat(IMPLICIT_USER_ID, len(chunk.table))
        return id_columns

    def _extract_ids(self, chunk: LogChunk, role: str) -> pa.Array:
        """Return the role's column as text of at most MAX_ID_BYTES, or nulls if the log lacks the role."""
        column_name = self.schema.roles.get(role)
        if not column_name:
            return pa.nulls(len(chunk.table), pa.string())
        ids = cast_to_text(chunk.table[column_name], column_name, is_id=True)
        lengths = pc.binary_length(ids)
        max_length = pc.max(lengths).as_py() or 0
        if max_length > schemas.MAX_ID_BYTES:
            row_location = int(chunk.row_locations[pc.index(lengths, max_length).as_py()])
            source_index, line = divmod(row_location, 1 << LINE_NUMBER_BITS)
            raise DataError(
                f"{self.source_names[source_index]}, line {line}: {column_name!r} holds {max_length:,} "
                f"bytes, and the limit for an id is {schemas.MAX_ID_BYTES:,}. "
                f"Shorten it, or name another {role} column."
            )
        return ids

    def _extract_labels(self, table: pa.Table) -> pa.Array:
        column_name = self.schema.roles.get("label")
        if not column_name:
            return pa.nulls(len(table), pa.string())
        labels = cast_to_text(table[column_name], column_name, is_id=False)
        max_length = pc.max(pc.binary_length(labels)).as_py() or 0
        if max_length > MAX_LABEL_LENGTH:
            return pc.utf8_slice_codeunits(labels, 0, MAX_LABEL_LENGTH)
        return labels

    def _encode_items(self, chunk: LogChunk, label_hashes: IntArray) -> tuple[pa.Array, IntArray, pa.Table]:
        """Return each row's item id, each row's entry index, and the entries. Placeholder ids become null."""
        item_ids = self._extract_ids(chunk, "item")
        rows = {
            "item": item_ids,
            "label": self._extract_labels(chunk.table),
            "label_hash": label_hashes,
            "row_location": chunk.row_locations,
        }
        entry_indices, entries = encode_item_entries(pa.table(rows))
        # Placeholders are matched once for each entry, not once for each row.
        entry_ids = replace_placeholders(
            to_contiguous_array(entries["item"]), self.schema.placeholders["item"]
        )
        if entry_ids.null_count:
            item_ids = pc.if_else(entry_ids.is_valid().take(entry_indices), item_ids, None)
        return item_ids, entry_indices, entries.set_column(0, "item", entry_ids)

    def _normalize_event_types(self, chunk: LogChunk) -> tuple[pa.Array, BoolArray]:
        """Return each row's normalized event type, dictionary-encoded, and whether it shows interest."""
        rules, requested_types = self.schema.event_type_rules, self.settings.event_types
        raw_types = rules.apply_secondary_columns(chunk.table, self._extract_ids(chunk, "event"))
        encoded = raw_types.dictionary_encode(null_encoding="encode")
        validate_event_type_count(len(encoded.dictionary), self.schema.roles)
        names = list(map(normalize_event_type, encoded.dictionary.to_pylist()))
        is_interest = np.array([rules.is_interest_type(name, requested_types) for name in names], bool)
        normalized = pa.array(names, pa.string()).dictionary_encode()
        raw_codes = encoded.indices.to_numpy()
        codes = normalized.indices.to_numpy()[raw_codes]
        event_types = pa.DictionaryArray.from_arrays(codes, normalized.dictionary, safe=False)
        return event_types, is_interest[raw_codes]

    def _hash_other_columns(self, table: pa.Table) -> tuple[IntArray, IntArray]:
        """Return two uint64 hashes for each row: of the columns that events.sql lacks, and of the label.

        The first covers the label and the event id. It ignores column order, and treats a missing column
        like an empty one.
        """
        roles = self.schema.roles
        query_columns = {name for role, name in roles.items() if role not in ("label", "event_id")}
        other_columns = table.drop_columns(list(query_columns))
        row_hashes = np.zeros(len(table), np.uint64)
        label_hashes = np.zeros(len(table), np.uint64)
        if not other_columns.num_columns:
            return row_hashes, label_hashes
        safe_names = [f"c{index}" for index in range(other_columns.num_columns)]
        tables = {"other_columns": other_columns.rename_columns(safe_names)}
        hash_table = sql.run_query(self.connection, "column_hashes", tables)
        for index, name in enumerate(other_columns.column_names):
            value_hashes = np.asarray(hash_table.column(index))
            odd_multiplier = np.uint64(zlib.crc32(normalize_column_name(name).encode()) * 2 + 1)
            row_hashes += value_hashes * odd_multiplier * np.asarray(_mask_non_empty(other_columns[index]))
            if name == roles.get("label"):
                label_hashes = value_hashes
        return row_hashes, label_hashes


def _mask_non_empty(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if values.type == pa.string():
        return pc.binary_length(values).cast(pa.bool_()).fill_null(False)
    return values.is_valid()


def validate_event_type_count(event_type_count: int, roles: dict[str, str]) -> None:
    """Raise DataError if event_type_count exceeds MAX_EVENT_TYPES. `roles` has each role's column name."""
    if event_type_count > MAX_EVENT_TYPES:
        raise DataError(
            f"The event column {roles.get('event')!r} has more than {MAX_EVENT_TYPES:,} values, which is "
            'the limit. Name the column of event types with --event, or none with --event "".'
        )
