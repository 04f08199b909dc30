"""Presets for well-known log schemas: the column of each role, and a reshaping query where one is needed."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trailvec import sql
from trailvec.errors import DataError
from trailvec.ingest.readers.log_reader import LogChunk
from trailvec.ingest.schema_inference.unnesting import is_record_list
from trailvec.settings.column_names import format_names, normalize_column_name


@dataclass(frozen=True)
class LogPreset:
    """A well-known log schema.

    Attributes:
        roles: The column of each role, after reshaping. An empty name disables the role.
        header: The column names of files that have no header.
        required_columns: The columns that sql/preset_NAME.sql reads; empty if there is no such query. A log
            that has all of them gets the preset automatically.
    """

    roles: dict[str, str]
    header: tuple[str, ...] = ()
    required_columns: tuple[str, ...] = ()


PRESETS = {
    "baskets": LogPreset({"session": "basket", "item": "item"}),
    "sequences": LogPreset({"session": "session", "item": "item"}),
    "diginetica": LogPreset({"time": "eventdate + timeframe"}, required_columns=("timeframe", "eventdate")),
    "ga4": LogPreset(
        {
            "user": "user_pseudo_id",
            "session": "ga_session_id",
            "item": "item_id",
            "time": "event_timestamp",
            "event": "event_name",
            "label": "item_name",
        },
        required_columns=("user_pseudo_id", "event_params"),
    ),
    "otto": LogPreset(
        {"user": "session", "session": "", "item": "aid", "time": "ts", "event": "type"},
        required_columns=("session", "events"),
    ),
    "retailrocket": LogPreset({"user": "visitorid", "item": "itemid", "time": "timestamp", "event": "event"}),
    "taobao": LogPreset({}, header=("user_id", "item_id", "category_id", "behavior_type", "timestamp")),
    "yoochoose": LogPreset({}, header=("session_id", "timestamp", "item_id", "category")),
}
_ROW_LOCATION_COLUMN = "trailvec row location"
"""Carries row locations through a preset's query."""


def detect_preset(column_names: Collection[str]) -> str | None:
    """Return the name of the first preset whose required columns are all in `column_names`, if any."""
    normalized_names = set(map(normalize_column_name, column_names))
    for name, preset in PRESETS.items():
        if preset.required_columns and normalized_names >= set(preset.required_columns):
            is_already_unnested = name == "ga4" and "item_id" in normalized_names
            return None if is_already_unnested else name
    return None


def apply_preset(connection: sql.DuckDBConnection, chunk: LogChunk, preset: str | None) -> LogChunk:
    """Return the chunk reshaped by a preset's query, or unchanged if there is no such query.

    Args:
        connection: Runs the query.
        chunk: Rows as they were read.
        preset: A key of PRESETS, or None.
    """
    if not preset or not PRESETS[preset].required_columns:
        return chunk
    table = chunk.table
    normalized_names = set(map(normalize_column_name, table.column_names))
    if missing_names := sorted(set(PRESETS[preset].required_columns) - normalized_names):
        raise DataError(
            f"The preset {preset} needs the columns {format_names(missing_names)}, which the log lacks."
        )
    if preset == "ga4":
        table = _ensure_ga4_items(table)
    table = table.append_column(_ROW_LOCATION_COLUMN, pa.array(chunk.row_locations))
    result = sql.run_query(connection, f"preset_{preset}", {"log": table})
    return LogChunk(result.drop_columns(_ROW_LOCATION_COLUMN), np.asarray(result[_ROW_LOCATION_COLUMN]))


def _ensure_ga4_items(table: pa.Table) -> pa.Table:
    """Return the table with `items` as a list of records. JSON has no such type if no event has an item."""
    names = [name for name in table.column_names if normalize_column_name(name) == "items"]
    if names and is_record_list(table[names[0]].type):
        return table
    null_items = pa.nulls(len(table), pa.list_(pa.struct({"item_id": pa.string()})))
    return table.drop_columns(names).append_column("items", null_items)
