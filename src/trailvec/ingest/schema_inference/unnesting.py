"""Flatten nested values: structs, maps, lists of records, and JSON or lists that are written into a cell."""

import ast
import json
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.ingest.readers.conversion import flatten_structs, is_list_type, to_contiguous_array
from trailvec.ingest.readers.json_parsing import parse_json_objects
from trailvec.ingest.readers.log_reader import LogChunk

_RECORD_TEXT_PATTERN = r"""^\s*(\[\s*)?\{\s*["'][^"']*["']\s*:"""
"""The start of an object, or of a list of objects, in JSON or Python syntax."""
_RECORD_PROBE_ROW_COUNT = 2000


def flatten_nested_columns(
    connection: sql.DuckDBConnection,
    chunk: LogChunk,
    should_flatten: Callable[[str, pa.Array], bool],
    item_column: str | None = None,
) -> LogChunk:
    """Return the chunk with a column "parent.field" for each nested field, and a row for each list record.

    Args:
        connection: Runs the parsing queries.
        chunk: The rows. Struct columns are always flattened.
        should_flatten: Decides from a text or nested column's name and values whether to flatten it. It is
            called again with the parsed values if they are lists of records.
        item_column: A row with a value in this column stays one row, because its list is only context,
            such as the contents of a cart.
    """
    table = flatten_structs(chunk.table)
    row_locations = chunk.row_locations
    visited_names = set[str]()
    # Flattening appends columns, which are visited in turn.
    while name := next((name for name in table.column_names if name not in visited_names), None):
        visited_names.add(name)
        dtype = table.schema.field(table.column_names.index(name)).type
        if dtype not in (pa.string(), pa.large_string()) and not pa.types.is_nested(dtype):
            continue
        values = to_contiguous_array(table[name])
        if not should_flatten(name, values):
            continue
        values = _convert_to_records(connection, values)
        if is_record_list(values.type):
            if not should_flatten(name, values):
                continue
            if item_column in table.column_names:
                has_item = np.asarray(table[item_column].is_valid())
                values = values.take(pa.array(np.arange(len(values)), mask=has_item))
            other_columns = LogChunk(table.drop_columns(name), row_locations)
            (table, row_locations), values = explode_lists(other_columns, values)
        if pa.types.is_struct(values.type):
            fields = flatten_structs(pa.table({name: values}))
            for field_name in fields.column_names:
                if field_name not in table.column_names:
                    table = table.append_column(field_name, fields[field_name])
    return LogChunk(table, row_locations)


def explode_lists(
    chunk: LogChunk, lists: pa.Array, parallel_columns: Iterable[str] = ()
) -> tuple[LogChunk, pa.Array]:
    """Repeat each row for each element of its list. A row with an empty or null list appears once.

    Args:
        chunk: The rows, without the column of lists.
        lists: One list for each row.
        parallel_columns: Columns to explode in step with `lists`, if they are lists of the same lengths.

    Returns:
        The repeated rows, and the element of each, which is null for an empty list.
    """
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    row_indices = np.repeat(np.arange(len(lists)), np.maximum(lengths, 1))
    is_empty = lengths[row_indices] == 0
    element_positions = pa.array(np.cumsum(~is_empty) - 1, mask=is_empty)
    table = chunk.table
    exploded_columns = {}
    for name in parallel_columns:
        values = to_contiguous_array(table[name])
        if is_list_type(values.type) and np.array_equal(values.value_lengths().fill_null(0), lengths):
            exploded_columns[name] = values.flatten().take(element_positions)
            table = table.drop_columns(name)
    columns = {name: table[name].take(row_indices) for name in table.column_names} | exploded_columns
    # Selecting no column preserves the row count, where the lists were the only column.
    table = pa.table(columns) if columns else pa.table({"": row_indices}).select([])
    return LogChunk(table, chunk.row_locations[row_indices]), lists.flatten().take(element_positions)


def is_record_list(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a list of structs."""
    return is_list_type(dtype) and pa.types.is_struct(dtype.value_type)


def is_key_value_list(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a list of key-value structs, which stands for a single record."""
    return is_record_list(dtype) and {"key", "value"} <= set(dtype.value_type.names)


def contains_records(values: pa.Array) -> bool:
    """Return whether `values` are maps, or text among whose first values is a record or a list of them."""
    if values.type != pa.string():
        return bool(pa.types.is_map(values.type))
    probe = values.drop_null()[:_RECORD_PROBE_ROW_COUNT]
    return bool(pc.any(pc.match_substring_regex(probe, _RECORD_TEXT_PATTERN)).as_py())


def list_field_names(name: str, dtype: pa.DataType) -> list[str]:
    """Return the names of the columns that flattening a column `name` of type `dtype` would produce."""
    if is_record_list(dtype):
        return list_field_names(name, dtype.value_type)
    if pa.types.is_struct(dtype):
        return [path for field in dtype for path in list_field_names(f"{name}.{field.name}", field.type)]
    return [name]


def parse_list_cells(connection: sql.DuckDBConnection, cells: pa.Array, separator: str) -> pa.Array:
    """Return each cell as a list of strings.

    Args:
        connection: Runs the parsing query.
        cells: Strings. A cell in brackets is parsed as a list literal.
        separator: Splits any other cell. If it is empty, such a cell is one element.
    """
    result = sql.run_query(
        connection, "list_cells", {"cells": pa.table({"cell": cells})}, separator=separator
    )
    return to_contiguous_array(result["items"])


def _convert_to_records(connection: sql.DuckDBConnection, values: pa.Array) -> pa.Array:
    """Return maps, key-value lists and text as structs or lists of structs. Other types are unchanged."""
    if pa.types.is_map(values.type):
        entry_type = pa.struct({"key": values.type.key_type, "value": values.type.item_type})
        values = values.cast(pa.list_(entry_type))
    if is_key_value_list(values.type):
        json_objects = sql.run_query(connection, "map_cells", {"cells": pa.table({"cell": values})})
        values = to_contiguous_array(json_objects["cell"])
    return _parse_record_cells(connection, values) if values.type == pa.string() else values


def _parse_record_cells(connection: sql.DuckDBConnection, cells: pa.Array) -> pa.Array:
    """Parse either the objects or the lists of objects, whichever is more common. Other cells are null."""
    is_object_cell = pc.match_substring_regex(cells, r"""^\s*\{\s*["']""")
    is_list_cell = pc.match_substring_regex(cells, r"^\s*\[\s*\{")
    is_majority = is_list_cell if is_list_cell.true_count > is_object_cell.true_count else is_object_cell
    cells = pc.if_else(is_majority, cells, None)
    is_python = pc.match_substring_regex(cells, r"^[\s\[]*\{\s*'").fill_null(False)
    converted_cells = pa.array(map(_convert_python_literal, cells.filter(is_python).to_pylist()), pa.string())
    json_cells = pc.replace_with_mask(cells, is_python, converted_cells)
    # The parser accepts only objects, so each cell is wrapped in one.
    lines = pc.binary_join_element_wise('{"v":', json_cells, "}", "")
    table, is_valid = parse_json_objects(connection, lines.fill_null(""))
    if "v" not in table.column_names:
        return pa.nulls(len(cells))
    return to_contiguous_array(table["v"]).take(pa.array(np.cumsum(is_valid) - 1, mask=~is_valid))


def _convert_python_literal(cell: str) -> str | None:
    """Return a Python literal, as pandas writes a dict to a CSV file, as JSON; or None if it is invalid."""
    try:
        return json.dumps(ast.literal_eval(cell.strip()), default=str)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return None
