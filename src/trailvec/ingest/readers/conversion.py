"""Normalize Arrow types, and convert typed values to the text that a CSV export of them would hold."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.id_map import format_float_ids
from trailvec.errors import DataError

_UUID_TYPE = pa.binary(16)
_MAX_EXACT_FLOAT64_INTEGER = 2**53


def to_contiguous_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `values` as one array, not dictionary-encoded, of a type that Arrow and DuckDB both support."""
    if pa.types.is_dictionary(values.type):
        encoded = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        return to_contiguous_array(encoded.dictionary).take(encoded.indices)
    dtype = _normalize_type(values.type)
    if dtype != values.type:
        values = values.cast(dtype)
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return values


def is_list_type(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a list, a large list or a fixed-size list."""
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def flatten_structs(table: pa.Table) -> pa.Table:
    """Return `table` with a column "parent.field" for each field of each struct, at any depth."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def replace_empty_text(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the strings `values` with null for each empty string."""
    return pc.if_else(pc.equal(values, ""), None, values)


def cast_to_text(values: pa.Array | pa.ChunkedArray, name: str, *, is_id: bool = True) -> pa.Array:
    """Return a column as a string array. An integer stored as a float or a decimal loses its ".0".

    Args:
        values: The column.
        name: Its name, for messages.
        is_id: Whether to reject floats that are too large to hold an integer exactly.

    Raises:
        DataError: The type has no text form, or ids have lost digits.
    """
    values = to_contiguous_array(values)
    dtype = values.type
    if pa.types.is_floating(dtype):
        if is_id:
            _validate_float_ids(values, name)
        return format_float_ids(values)
    if pa.types.is_timestamp(dtype) and dtype.tz:
        # A direct cast would need the system's time zone database.
        utc_text = values.cast(pa.timestamp(dtype.unit)).cast(pa.string())
        return pc.binary_join_element_wise(utc_text, "Z", "")
    if pa.types.is_decimal(dtype):
        return pc.replace_substring_regex(values.cast(pa.string()), r"\.0+$|^(0)E-\d+$", r"\1")
    if dtype == _UUID_TYPE:
        encoded = values.dictionary_encode()
        uuids = [str(uuid.UUID(bytes=value)) for value in encoded.dictionary.to_pylist()]
        return pa.array(uuids, pa.string()).take(encoded.indices)
    try:
        return values.cast(pa.string())
    except pa.ArrowException:
        raise DataError(
            f"The column {name!r} holds {dtype}, which is not text. Leave it out, or convert it to text."
        ) from None


def format_cell(cell: object) -> str:
    """Return a `cell` of a workbook or of a mixed-type pandas column as text, with 7.0 as "7"."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < _MAX_EXACT_FLOAT64_INTEGER:
        return str(int(cell))
    return str(cell)


def _validate_float_ids(values: pa.Array, name: str) -> None:
    """Raise DataError if a finite value is beyond the range in which its type holds every integer."""
    precision_limit = 2.0 ** (np.finfo(f"float{values.type.bit_width}").nmant + 1)
    doubles = values.cast(pa.float64())
    is_inexact = pc.and_(pc.is_finite(doubles), pc.greater_equal(pc.abs(doubles), precision_limit))
    if pc.any(is_inexact).as_py():
        raise DataError(
            f"The column {name!r} stores ids as floats of {precision_limit:,.0f} or more, which lose digits. "
            "Export it as text or as integers."
        )


def _normalize_type(dtype: pa.DataType) -> pa.DataType:
    """Return the nearest type that both Arrow's compute functions and DuckDB support."""
    if is_list_type(dtype):
        return pa.list_(_normalize_type(dtype.value_type))
    if pa.types.is_struct(dtype):
        return pa.struct([(field.name, _normalize_type(field.type)) for field in dtype])
    if pa.types.is_dictionary(dtype):
        return _normalize_type(dtype.value_type)
    if isinstance(dtype, pa.BaseExtensionType):
        return _normalize_type(dtype.storage_type)
    if dtype in (pa.large_string(), pa.string_view()) or pa.types.is_decimal256(dtype):
        return pa.string()
    return {pa.binary_view(): pa.binary(), pa.float16(): pa.float32()}.get(dtype, dtype)
