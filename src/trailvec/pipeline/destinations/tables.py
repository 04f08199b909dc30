"""Replaces the rows of a database table with an export."""

from collections.abc import Iterable, Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from trailvec.errors import DataError
from trailvec.pipeline.destinations import adbc, postgresql, sqlite
from trailvec.pipeline.destinations.ownership import ExportOwner
from trailvec.pipeline.destinations.table_spec import TableSpec
from trailvec.utils import databases

_WRITERS = {"postgresql": postgresql.replace_rows, "sqlite": sqlite.replace_rows}


def replace_table(
    url: str, table: str, batches: Iterable[pa.Table | pa.RecordBatch], owner: ExportOwner
) -> int:
    """Replace a table's rows in one transaction, creating and marking it if absent. Return the row count.

    Args:
        url: The database URL, without #table.
        table: A table name, or schema.table.
        batches: The rows. The first column holds the item or user id.
        owner: The model that the rows belong to.

    Raises:
        DataError: The table exists and is not an export of `owner`. Nothing has been changed.
    """
    driver = databases.get_driver_name(url)
    tables = map(pa.table, batches)
    first_table = next(tables, None)
    if first_table is None:
        raise DataError(f"There are no rows to write to {table}.")
    *schema_names, name = table.split(".", 1)
    spec = TableSpec(schema_names[0] if schema_names else None, name, first_table.schema, owner)
    stream_errors: list[BaseException] = []

    def stream_batches() -> Iterator[pa.RecordBatch]:
        try:
            for rows in chain([first_table], tables):
                yield from _convert_columns(rows, driver).to_batches()
        except (Exception, KeyboardInterrupt) as error:
            stream_errors.append(error)
            raise

    schema = _convert_columns(first_table[:0], driver).schema
    reader = pa.RecordBatchReader.from_batches(schema, stream_batches())
    try:
        return _WRITERS.get(driver, adbc.replace_rows)(url, spec, reader)
    finally:
        if stream_errors:  # A driver replaces the stream's exception with one of its own.
            raise stream_errors[0]


def _convert_columns(rows: pa.Table, driver: str) -> pa.Table:
    """Return rows with column types that the driver can store."""
    columns = []
    for column in rows.columns:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        elif pa.types.is_null(column.type):
            column = column.cast(pa.string())
        elif isinstance(column.type, pa.ListType | pa.FixedSizeListType):
            column = column.cast(pa.list_(column.type.value_type))
            if driver == "sqlite":
                numbers = pc.binary_join(column.cast(pa.list_(pa.string())), ",")
                column = pc.binary_join_element_wise("[", numbers, "]", "")
        columns.append(column)
    converted_rows = pa.table(columns, rows.column_names)
    if driver == "postgresql":
        postgresql.check_no_nul_bytes(converted_rows)
    return converted_rows
