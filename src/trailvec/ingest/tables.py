"""Read a whole table, such as a catalogue, from any type of source that a log may have."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.data.numbers import PLAIN_NUMBERS_KEY
from trailvec.data.ragged import compute_offsets
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.errors import DataError, NoEventsError
from trailvec.ingest.readers.batches import UnreadableRow
from trailvec.ingest.readers.conversion import (
    cast_to_text,
    flatten_structs,
    is_list_type,
    to_contiguous_array,
)
from trailvec.ingest.readers.forward_fill import detect_forward_fill
from trailvec.ingest.readers.log_reader import LogReader, open_log
from trailvec.ingest.readers.table_selection import AmbiguousTableError
from trailvec.ingest.readers.text import EncodingError
from trailvec.ingest.schema_inference.unnesting import parse_list_cells
from trailvec.settings import Settings
from trailvec.settings.catalog import InMemoryTable
from trailvec.settings.log import LogSettings
from trailvec.utils.databases import split_table_fragment
from trailvec.utils.redaction import redact_urls
lazy from trailvec.model.catalog.parents import is_variant_column

_CHUNK_BYTES = 64 * 2**20
_MAX_QUOTED_CHARACTERS = 200
_MAX_BINARY_BYTES = 256
"""A longer binary value, such as an image, is no id or category, and is read as missing."""
_DAYS_PER_MONTH = 30
"""As in PostgreSQL's conversion of an interval to seconds."""

type TableSource = str | os.PathLike[str] | InMemoryTable


def read_catalog_table(settings: Settings) -> pa.Table:
    """Return all rows of `settings.catalog`, which has its own encoding and column names."""
    assert settings.catalog
    reader_settings = LogSettings(
        encoding=settings.catalog_encoding,
        item=settings.catalog_item or settings.item,
        label=settings.catalog_label or settings.label,
    )
    try:
        return read_table(settings.catalog, reader_settings)
    except EncodingError as error:
        raise EncodingError(error.file_name, settings.catalog_encoding, "--catalog-encoding") from None


def read_table(source: TableSource, settings: LogSettings) -> pa.Table:
    """Return all rows of a source.

    Typed numbers stay numbers, and an embedding is a list of floats. Every other column is text, or a list
    of text. Fields that are written only on the first row of a group are copied to its other rows. The schema
    has PLAIN_NUMBERS_KEY if a number's text comes from a typed value.

    Args:
        source: A data frame, path, glob or URL. "#name" selects a table, a sheet or an archive's member.
        settings: Supplies `encoding`, and `item` and `label`, which help to find the header.

    Raises:
        DataError: The source is empty, or a row cannot be read.
    """
    reader = _open_table(source, settings)
    tables = [flatten_structs(chunk.table) for chunk in reader.iter_chunks(_CHUNK_BYTES, _reject_row)]
    if not tables:
        raise DataError(f"{reader.sources[0].name} has no rows.")
    column_names = dict.fromkeys(name for table in tables for name in table.column_names)
    table = pa.table({name: _concatenate_column(tables, name) for name in column_names})
    forward_fill = detect_forward_fill(table, table.column_names, [])
    if forward_fill:
        shared_fields = tuple(name for name in forward_fill.fields if not is_variant_column(name))
        table = replace(forward_fill, fields=shared_fields).fill_table(table)
    has_typed_cells = any(log_source.database or log_source.is_sheet for log_source in reader.sources)
    has_typed_numbers = has_typed_cells or any(map(pa.types.is_decimal, tables[0].schema.types))
    return table.replace_schema_metadata({PLAIN_NUMBERS_KEY: ""}) if has_typed_numbers else table


def _open_table(source: TableSource, settings: LogSettings) -> LogReader:
    if isinstance(source, InMemoryTable):
        return open_log(source.frame, LogSettings())
    table_name = None
    if not os.path.exists(source):  # noqa: PTH110
        source, table_name = split_table_fragment(os.fspath(source))
    reader_settings = LogSettings(
        encoding=settings.encoding, item=settings.item or "id", label=settings.label, table=table_name
    )
    try:
        return open_log(source, reader_settings)
    except NoEventsError:
        raise DataError(f"{redact_urls(os.fspath(source))} has no rows.") from None
    except AmbiguousTableError as error:
        raise DataError(f"{error.description} Name one by adding #name.") from None


def _reject_row(source_name: str, row: UnreadableRow) -> NoReturn:
    excerpt = row.text[:_MAX_QUOTED_CHARACTERS]
    raise DataError(f"{source_name}, line {row.line} cannot be read: {excerpt!r}. Fix or remove it.")


def _concatenate_column(tables: list[pa.Table], name: str) -> pa.Array:
    """Return one column of all tables: numeric if they agree on a numeric type, and otherwise text."""
    arrays = [
        to_contiguous_array(table[name]) if name in table.column_names else pa.nulls(len(table))
        for table in tables
    ]
    dtypes = list({array.type for array in arrays} - {pa.null()})
    if len(dtypes) == 1 and _is_numeric(dtypes[0]):
        return pa.concat_arrays([array.cast(dtypes[0]) for array in arrays])
    text_tables = [pa.table({name: _cast_values_to_text(array, name)}) for array in arrays]
    values = to_contiguous_array(pa.concat_tables(text_tables, promote_options="default")[name])
    if values.type == pa.null():
        return values.cast(pa.string())
    if values.type == pa.string():
        if not _is_list_text(values):
            return values
        values = _parse_lists(values)
    return _try_cast_to_embeddings(values)


def _is_numeric(dtype: pa.DataType) -> bool:
    """Return whether the type is an integer, a float or a list of floats."""
    element_type = dtype.value_type if is_list_type(dtype) else dtype
    return bool(pa.types.is_floating(element_type) or pa.types.is_integer(dtype))


def _cast_values_to_text(values: pa.Array, name: str) -> pa.Array:
    """Return scalars as text, and lists as lists of text. An array of the null type is unchanged."""
    if values.type == pa.null():
        return values
    if not is_list_type(values.type):
        return _format_scalars(values, name)
    offsets = compute_offsets(values.value_lengths().fill_null(0).to_numpy())
    elements = _format_scalars(values.flatten(), name)
    return pa.ListArray.from_arrays(offsets, elements, mask=values.is_null())


def _format_scalars(values: pa.Array, name: str) -> pa.Array:
    """Return values of any type as text: a duration in seconds, bytes as hex, and a record as JSON."""
    dtype = values.type
    if pa.types.is_duration(dtype):
        values = pa.array(values.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    elif pa.types.is_interval(dtype):
        values = pa.array(
            [interval and _to_seconds(*interval) for interval in values.to_pylist()], pa.float64()
        )
    elif pa.types.is_nested(dtype):
        records = values.to_pylist()
        texts = [
            json.dumps(record, ensure_ascii=False, default=str) if record else None for record in records
        ]
        return pa.array(texts, pa.string())
    elif dtype in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(dtype):
        with suppress(DataError):  # Some writers store text and UUIDs as bytes.
            return cast_to_text(values, name, is_id=False)
        short_values = pc.if_else(pc.less_equal(pc.binary_length(values), _MAX_BINARY_BYTES), values, None)
        return pa.array([value and value.hex() for value in short_values.to_pylist()], pa.string())
    return cast_to_text(values, name, is_id=False)


def _to_seconds(months: int, days: int, nanoseconds: int) -> float:
    return (months * _DAYS_PER_MONTH + days) * MICROSECONDS_PER_DAY / 1e6 + nanoseconds / 1e9


def _is_list_text(texts: pa.Array) -> bool:
    """Return whether every value is in square brackets, and some value has several elements."""
    is_bracketed = pc.match_substring_regex(texts, r"(?s)^\[.*\]$")
    return not is_bracketed.false_count and bool(pc.match_substring_regex(texts, r"[,\s]").true_count)


def _parse_lists(texts: pa.Array) -> pa.Array:
    """Return bracketed text as lists of text, with nulls preserved."""
    with sql.connect_shared_duckdb() as connection:
        lists = parse_list_cells(connection, texts, "")
    return lists.take(pa.array(np.arange(len(texts)), mask=np.asarray(texts.is_null())))


def _try_cast_to_embeddings(lists: pa.Array) -> pa.Array:
    """Return lists of text as float32 lists if they have one length above 1 and hold decimal numbers."""
    lengths = set(pc.unique(lists.value_lengths()).to_pylist()) - {None, 0}
    if len(lengths) == 1 and lengths != {1} and pc.match_substring(lists.flatten(), ".").true_count:
        with suppress(pa.ArrowInvalid):
            return lists.cast(pa.list_(pa.float32()))
    return lists
