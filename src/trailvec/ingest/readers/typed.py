"""Read the sources whose columns have types: Parquet files, DuckDB tables and queries, and data frames."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from trailvec import sql
from trailvec.errors import DataError
from trailvec.ingest.readers.batches import ROW_BATCH_SIZE, LogSource, RowBatch, to_row_batches
from trailvec.ingest.readers.conversion import format_cell
from trailvec.ingest.readers.file import LogFile
from trailvec.ingest.readers.table_selection import choose_table
from trailvec.settings.log import LogSettings
from trailvec.utils.databases import quote_identifier

type ConnectionFactory = Callable[..., sql.DuckDBConnection]
"""Opens a DuckDB connection: to the database file that is its argument, or else in memory."""

_PARQUET_BUFFER_BYTES = 2**20


def open_parquet(file: LogFile, settings: LogSettings) -> list[LogSource]:
    """Return the one source of a Parquet `file`. `settings` is unused: all file readers take it."""

    def read_batches() -> Iterator[RowBatch]:
        with file.open() as stream:
            parquet = _open_parquet_file(stream)
            # Spark and Hive write INT96 timestamps in UTC, and the type cannot record a time zone.
            utc_columns = {column.path for column in parquet.schema if column.physical_type == "INT96"}
            schema = pa.schema(
                field.with_type(pa.timestamp("us", "UTC")) if field.name in utc_columns else field
                for field in parquet.schema_arrow
            )
            batches = parquet.iter_batches(ROW_BATCH_SIZE, use_threads=False)
            yield from to_row_batches(batch.cast(schema) if utc_columns else batch for batch in batches)

    with file.open() as stream:
        column_names = _open_parquet_file(stream).schema_arrow.names
    return [LogSource(file.name, column_names, read_batches, file.partitions)]


def _open_parquet_file(stream: pa.NativeFile) -> pq.ParquetFile:
    # Buffered reads keep a large row group from being loaded at once.
    return pq.ParquetFile(
        stream, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
    )


def open_duckdb(name: str, connect: ConnectionFactory, settings: LogSettings) -> LogSource:
    """Return the source for a query on a DuckDB file, or else for one of its tables.

    Args:
        name: The file's name, for messages.
        connect: Opens a connection to the file when called without arguments.
        settings: Supplies `query` and `table`.
    """
    if settings.query:
        return open_query(settings.query, connect)
    with _translate_query_errors(name), connect() as connection:
        rows = connection.sql("select table_schema, table_name from information_schema.tables").fetchall()
    identifiers_by_name = {
        table if schema == "main" else f"{schema}.{table}": (schema, table) for schema, table in rows
    }
    table_name = choose_table(name, list(identifiers_by_name), settings.table)
    relation = ".".join(map(quote_identifier, identifiers_by_name[table_name]))
    return open_query(f"from {relation}", connect, f"{name}, table {table_name}")


def open_query(query: str, connect: ConnectionFactory, name: str = "the query") -> LogSource:
    """Return the source for a DuckDB query, which runs again on each pass.

    Args:
        query: One select statement.
        connect: Opens a connection when called without arguments.
        name: The source's name, for messages.
    """

    def read_batches() -> Iterator[RowBatch]:
        with _translate_query_errors(name), connect() as connection:
            yield from to_row_batches(iter(connection.sql(query).to_arrow_reader(ROW_BATCH_SIZE)))

    with _translate_query_errors(name), connect() as connection:
        statement_types = [statement.type for statement in connection.extract_statements(query)]
        if statement_types != [duckdb.StatementType.SELECT]:
            raise DataError("query must be one select statement.")
        return LogSource(name, connection.sql(query).columns, read_batches)


def open_frame(frame: Any) -> LogSource:
    """Return the source for a pandas or polars `frame`, or any object with Arrow's stream interface."""
    # The class is tested, because a pandas frame exposes its columns as attributes.
    if hasattr(type(frame), "collect"):
        frame = frame.collect()
    try:
        table = _convert_pandas_frame(frame) if hasattr(type(frame), "iloc") else pa.table(frame)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise DataError(
            f"Cannot read an object of type {type(frame).__name__} as a log. "
            "Give paths, or a pandas, polars or Arrow table."
        ) from error
    offsets = range(0, len(table), ROW_BATCH_SIZE)

    def read_batches() -> Iterator[RowBatch]:
        return to_row_batches(table.slice(offset, ROW_BATCH_SIZE) for offset in offsets)

    return LogSource("the table", table.column_names, read_batches)


def _convert_pandas_frame(frame: Any) -> pa.Table:
    """Return a pandas DataFrame as a table, with its named index levels as columns."""
    index_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_levels:
        frame = frame.reset_index(index_levels)
    columns = [_convert_pandas_series(series) for _, series in frame.items()]
    return pa.table(columns, list(map(str, frame.columns)))


def _convert_pandas_series(series: Any) -> pa.Array:
    """Return a Series as an array, or as text if it mixes numbers with strings, or mixes UTC offsets."""
    with suppress(pa.ArrowException, OverflowError):
        values = pa.array(series, from_pandas=True)
        may_mix_offsets = series.dtype == object and pa.types.is_timestamp(values.type)
        if not may_mix_offsets:
            return values
    return pa.array(series.astype(object).map(format_cell, na_action="ignore"), from_pandas=True)


@contextmanager
def _translate_query_errors(source_name: str) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {source_name}: {sql.summarize_error(error)}") from error
