"""Read and flatten the sample of a log from which its schema is inferred."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.errors import DataError, NoEventsError
from trailvec.ingest.readers.batches import SAMPLE_ROW_COUNT, UnreadableRow
from trailvec.ingest.readers.conversion import flatten_structs, is_list_type
from trailvec.ingest.readers.forward_fill import ForwardFillSpec, detect_forward_fill
from trailvec.ingest.readers.log_reader import LogChunk, LogReader
from trailvec.ingest.report import RowSample
from trailvec.ingest.schema_inference import unnesting
from trailvec.ingest.schema_inference.composite_columns import NAME_SEPARATOR
from trailvec.ingest.schema_inference.item_matrix import ItemMatrix, detect_item_matrix
from trailvec.ingest.schema_inference.log_schema import is_field_of
from trailvec.ingest.schema_inference.presets import apply_preset
from trailvec.settings.column_names import (
    FALLBACK_MATCH_RANK,
    format_names,
    normalize_column_name,
    rank_columns_for_role,
)

_SAMPLE_CHUNK_BYTES = 2**18
_MAX_LEADING_UNREADABLE_ROWS = 100_000
"""Unreadable rows before the first chunk, after which reading stops with an error."""
_MAX_ITEM_SEARCH_CHUNKS = 200
"""Chunks to search for a first item, since a log may begin with many events that have none."""
_MIN_ROW_ITEM_FRACTION = 0.99
"""If more rows than this fraction have their own item, lists of records are not searched for items."""
_DISPLAYED_ITEMS_PATTERN = (
    "impression|promo|recommend|related|suggest|displayed|shown|slate|exposed|candidate"
)
"""Names of lists whose items were shown to the user, and not chosen by the user."""


@dataclass(frozen=True)
class LogSample:
    """Flattened rows from a log.

    Attributes:
        chunks: The start of the first, middle and last sources. If those have no item, a later chunk too.
        forward_fill: The forward fill that was detected and applied, if any.
        list_fields: The columns that came from lists of records.
        matrix: The layout that was detected and applied, if the log has a column for each item.
    """

    chunks: list[LogChunk]
    forward_fill: ForwardFillSpec | None
    list_fields: set[str]
    matrix: ItemMatrix | None


def read_log_sample(
    connection: sql.DuckDBConnection,
    log: LogReader,
    configured_roles: dict[str, str],
    preset: str | None,
    preset_columns: Collection[str],
) -> LogSample:
    """Return a sample of the log.

    Args:
        connection: Runs the reshaping queries.
        log: The log.
        configured_roles: The column that a setting or the preset names for each role; "" disables a role.
        preset: The name of the preset that applies, if any.
        preset_columns: The columns that the preset names. One that a chunk lacks is added as null.

    Raises:
        NoEventsError: The log has no rows.
        DataError: No row can be parsed.
    """
    leading_chunks = _iter_leading_chunks(log)
    first_chunk = next(leading_chunks)
    chunks = [first_chunk]
    matrix = None if preset else detect_item_matrix(first_chunk.table, configured_roles)
    forward_fill = None if preset or matrix else _detect_order_lines(first_chunk.table, configured_roles)
    if matrix:
        configured_roles = matrix.roles | configured_roles
    list_fields = set[str]()

    def flatten_chunk(chunk: LogChunk, any_list: bool = False) -> LogChunk:
        if forward_fill:
            chunk = LogChunk(forward_fill.fill_table(chunk.table), chunk.row_locations)
        chunk = matrix.collect_items(chunk) if matrix else apply_preset(connection, chunk, preset)
        return _flatten_for_inference(
            connection, chunk, configured_roles, preset_columns, list_fields, any_list
        )

    other_source_indices = sorted({len(log.sources) // 2, len(log.sources) - 1} - {0})
    for source_index in other_source_indices:
        first_chunks = islice(log.iter_chunks(1, sampled_sources=[source_index]), 1)
        chunks += map(_truncate_chunk, first_chunks)
    chunks = list(map(flatten_chunk, chunks))
    for _ in range(_MAX_ITEM_SEARCH_CHUNKS):
        if any(_has_items(chunk.table, configured_roles) for chunk in chunks):
            break
        next_chunk = next(leading_chunks, None)
        if next_chunk is None:
            break
        # It replaces the previously searched chunk, which bounds the sample's size.
        chunks[1 + len(other_source_indices) :] = [flatten_chunk(next_chunk)]
    has_item_name = any(rank_columns_for_role("item", chunk.table.column_names) for chunk in chunks)
    if not has_item_name and "item" not in configured_roles:
        chunks = [flatten_chunk(first_chunk, any_list=True)]
    return LogSample(chunks, forward_fill, list_fields, matrix)


def _iter_leading_chunks(log: LogReader) -> Iterator[LogChunk]:
    """Yield at least one chunk from the start of the log. The first has at most SAMPLE_ROW_COUNT rows."""
    unreadable_rows: list[RowSample] = []
    first_chunk = None

    def build_error() -> DataError:
        return DataError(
            f"No row fits the log's columns ({format_names(log.columns)}), from {unreadable_rows[0]} on. "
            "Check the header, or set separator or columns."
        )

    def record_unreadable_row(source_name: str, row: UnreadableRow) -> None:
        if first_chunk is None:
            unreadable_rows.append(RowSample(file=source_name, line=row.line, text=row.text))
            if len(unreadable_rows) > _MAX_LEADING_UNREADABLE_ROWS:
                raise build_error()

    chunks = log.iter_chunks(_SAMPLE_CHUNK_BYTES, record_unreadable_row, range(len(log.sources)))
    first_chunk = next(chunks, None)
    if first_chunk is None:
        if unreadable_rows:
            raise build_error()
        raise NoEventsError(f"The log is empty: {log.sources[0].name} has no rows.")
    yield _truncate_chunk(first_chunk)
    if len(first_chunk.table) > SAMPLE_ROW_COUNT:
        yield LogChunk(first_chunk.table[SAMPLE_ROW_COUNT:], first_chunk.row_locations[SAMPLE_ROW_COUNT:])
    yield from chunks


def _truncate_chunk(chunk: LogChunk) -> LogChunk:
    return LogChunk(chunk.table[:SAMPLE_ROW_COUNT], chunk.row_locations[:SAMPLE_ROW_COUNT])


def _detect_order_lines(table: pa.Table, configured_roles: dict[str, str]) -> ForwardFillSpec | None:
    """Return the forward fill of an export of order lines, if the table is one.

    A log with event types gets none, because a field on only the first event belongs to that event.
    """
    names = table.column_names
    if "event" in configured_roles:
        has_event_types = bool(configured_roles["event"])
    else:
        has_event_types = 0 in rank_columns_for_role("event", names).values()
    if has_event_types:
        return None
    session_columns = _filter_by_name(names, configured_roles.get("session", ""))
    basket_columns = session_columns or list(rank_columns_for_role("basket", names))
    role_columns = {
        name for role in ("item", "time", "session", "user") for name in rank_columns_for_role(role, names)
    }
    other_columns = [name for name in names if name not in role_columns]
    # A row without a time cannot be a separate event, so the first other column may be its order's key.
    has_missing_times = any(table[name].null_count for name in rank_columns_for_role("time", names))
    first_row_keys = basket_columns + other_columns[:1] if has_missing_times else basket_columns
    return detect_forward_fill(table, basket_columns + other_columns, first_row_keys)


def _flatten_for_inference(
    connection: sql.DuckDBConnection,
    chunk: LogChunk,
    configured_roles: dict[str, str],
    preset_columns: Collection[str],
    list_fields: set[str],
    any_list: bool,
) -> LogChunk:
    """Flatten every cell that holds a record, and the lists of records that may hold the items.

    The columns that those lists produce are added to `list_fields`. With `any_list`, a list is flattened
    even if no field's name suggests an item, so that an error message can suggest one by its values.
    """
    has_row_items = _has_items(flatten_structs(chunk.table), configured_roles, _MIN_ROW_ITEM_FRACTION)

    def should_flatten(name: str, values: pa.Array) -> bool:
        if unnesting.is_key_value_list(values.type):
            return not preset_columns
        if not unnesting.is_record_list(values.type):
            return unnesting.contains_records(values)
        field_names = unnesting.list_field_names(name, values.type)
        is_configured = any(is_field_of(path, name) for path in configured_roles.values())
        may_hold_items = not has_row_items and _is_item_list(name, field_names, list_fields, any_list)
        if not is_configured and not may_hold_items:
            return False
        list_fields.update(field_names)
        return True

    table, row_locations = unnesting.flatten_nested_columns(connection, chunk, should_flatten)
    for name in preset_columns:
        if name and not _filter_by_name(table.column_names, name):
            table = table.append_column(name, pa.nulls(len(table)))
    return LogChunk(table, row_locations)


def _is_item_list(name: str, field_names: list[str], list_fields: set[str], any_list: bool) -> bool:
    """Return whether a list of records holds chosen items, and is on the one path of lists to explode."""
    if re.search(_DISPLAYED_ITEMS_PATTERN, name.lower()):
        return False
    item_ranks = rank_columns_for_role("item", field_names).values()
    if not any_list and not any(rank < FALLBACK_MATCH_RANK for rank in item_ranks):
        return False
    return not list_fields or any(path == name or path.startswith(f"{name}.") for path in list_fields)


def _has_items(table: pa.Table, configured_roles: dict[str, str], min_fraction: float = 0) -> bool:
    """Return whether a possible item column has a value in more than `min_fraction` of the rows."""
    if configured_roles.get("item"):
        item_name = configured_roles["item"]
        names = _filter_by_name(table.column_names, item_name)
        if not names:  # A composite id has a value wherever its first part does.
            names = _filter_by_name(table.column_names, item_name.partition(NAME_SEPARATOR)[0])
    else:
        names = list(rank_columns_for_role("item", table.column_names))
    for name in names:
        values = table[name]
        if values.null_count >= (1 - min_fraction) * len(table) or unnesting.is_record_list(values.type):
            continue
        if not is_list_type(values.type) or len(pc.list_flatten(values)):
            return True
    return False


def _filter_by_name(names: list[str], requested_name: str) -> list[str]:
    return [name for name in names if normalize_column_name(name) == normalize_column_name(requested_name)]
