"""SQL queries, one in each .sql file of this package, and the function that runs them on DuckDB."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from trailvec.errors import DataError, SettingsError, StoreError

DuckDBConnection = duckdb.DuckDBPyConnection

MAX_ERROR_LENGTH = 400
"""Characters of a library's error message that are shown, since it may quote a very long row."""
_EXTENSION_OPTIONS = (
    "autoinstall_known_extensions",
    "autoload_known_extensions",
    "allow_community_extensions",
)


class BatchStream:
    """A query's input table that is generated batch by batch while the query runs. It can be scanned once.

    Attributes:
        error: The exception that the iterator raised, if any. DuckDB reports only its text, so
            `run_query` raises this one instead, and an interrupt is not mistaken for bad data.
    """

    def __init__(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self._schema = schema
        self._batches = batches
        self.error: BaseException | None = None

    def export_capsule(self) -> object:
        """Return an Arrow C stream. DuckDB scans that without reading ahead, unlike a RecordBatchReader."""
        return pa.RecordBatchReader.from_batches(self._schema, self._iter_batches()).__arrow_c_stream__()

    def _iter_batches(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._batches
        except GeneratorExit:  # The query ended early.
            raise
        except BaseException as error:
            self.error = error
            raise


type InputTables = Mapping[str, pa.Table | BatchStream]


def connect_duckdb(
    database: Path | None = None,
    *,
    threads: int = 1,
    memory_limit: int | None = None,
    spill_directory: Path | None = None,
) -> DuckDBConnection:
    """Return a connection that works in UTC and never downloads an extension.

    Args:
        database: A DuckDB file to open read-only, or None for an in-memory database.
        threads: DuckDB's thread count.
        memory_limit: DuckDB's memory limit in bytes, or None for its default.
        spill_directory: Where to spill data that exceeds memory_limit. None disables spilling.
    """
    config: dict[str, Any] = dict.fromkeys(_EXTENSION_OPTIONS, False)
    config["threads"] = threads
    config["temp_directory"] = str(spill_directory or "")
    if memory_limit:
        config["memory_limit"] = f"{memory_limit}B"
    try:
        connection = duckdb.connect(database or ":memory:", read_only=bool(database), config=config)
    except duckdb.ConnectionException:
        return _connect_to_open_database(str(database))
    connection.execute("set global TimeZone = 'UTC'; set enable_progress_bar = false")
    return connection


def connect_shared_duckdb() -> DuckDBConnection:
    """Return a connection to this process's in-memory database, with the defaults of `connect_duckdb`.

    Starting a database costs more than most queries on a small log. Use this one for queries that change no
    global setting and create only temporary objects, which belong to their connection.
    """
    return _start_shared_database(os.getpid()).cursor()


@cache
def _start_shared_database(process_id: int) -> DuckDBConnection:
    """Return a new database for each `process_id`, since a forked process cannot use its parent's."""
    return connect_duckdb()


def _connect_to_open_database(database: str) -> DuckDBConnection:
    """Connect to a file that the host program has open: in the same mode, changing no global setting."""
    try:
        connection = duckdb.connect(database)
    except duckdb.ConnectionException:
        connection = duckdb.connect(database, read_only=True)
    return connection.execute("set session TimeZone = 'UTC'; begin transaction read only")


@cache
def read_query(name: str) -> str:
    """Return the text of the file `name`.sql."""
    return files("trailvec.sql").joinpath(f"{name}.sql").read_text(encoding="utf-8")


def run_query(connection: DuckDBConnection, name: str, tables: InputTables, **parameters: Any) -> pa.Table:
    """Run a query and return its complete result.

    Args:
        connection: Threads may share it, since each query gets its own cursor.
        name: The query's file name, without .sql.
        tables: The input tables, by the names that the query uses.
        **parameters: A value for each $parameter of the query. Unused ones are ignored.

    Raises:
        SettingsError: The query ran out of memory.
        StoreError: It could not spill to disk.
        DataError: It failed for any other reason.
    """
    query = read_query(name)
    used_parameters = {key: parameters[key] for key in re.findall(r"\$([a-z_]+)", query)}
    try:
        with connection.cursor() as cursor:
            for table_name, table in tables.items():
                cursor.register(
                    table_name, table.export_capsule() if isinstance(table, BatchStream) else table
                )
            return cursor.sql(query, params=used_parameters).to_arrow_table()
    except duckdb.OutOfMemoryException as error:
        raise SettingsError(f"{name}.sql ran out of memory. Raise memory_limit.") from error
    except duckdb.IOException as error:
        raise StoreError(f"{name}.sql could not use the disk: {summarize_error(error)}") from error
    except duckdb.Error as error:
        raise DataError(f"{name}.sql failed: {summarize_error(error)}") from error
    finally:
        for table in tables.values():
            if isinstance(table, BatchStream) and table.error:
                raise table.error


def summarize_error(error: Exception) -> str:
    """Return the first line of an error as a sentence, which omits the SQL excerpt that DuckDB appends."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line.rstrip(".!")[:MAX_ERROR_LENGTH] + "."
