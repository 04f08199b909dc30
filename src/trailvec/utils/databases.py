"""Database connections by URL. A URL may end in #table, and its credentials never appear in a message."""

import importlib
import inspect
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote
lazy import sqlite3

lazy import adbc_driver_manager
lazy import adbc_driver_manager.dbapi
lazy import pyarrow as pa

from trailvec.errors import DataError, SettingsError, StoreError, TrailvecError
from trailvec.utils.redaction import redact_urls

SQLITE_BUSY_TIMEOUT_SECONDS = 30.0
"""The wait for other connections' transactions. It is bounded because a waiting commit blocks new readers."""

_DRIVERS = (
    "postgresql|postgres|sqlite|mysql|mariadb|mssql|sqlserver|oracle|snowflake|bigquery|redshift|databricks"
    "|trino|clickhouse|exasol"
)
# SQLAlchemy's spelling, such as postgresql+psycopg://, is also accepted.
_URL = re.compile(rf"(?is)(?:adbc\+(\w+)|({_DRIVERS})(?:\+\w+)?)://(.*)")
_DRIVER_ALIASES = {"postgres": "postgresql", "mariadb": "mysql", "sqlserver": "mssql"}
_TRANSIENT_ERROR = re.compile(
    "connection refused|timeout|timed out|closed the connection|starting up|shutting down|is locked|too many"
)
"""Matches the lower-cased message of a driver error that a retry may resolve."""
_MAX_CAUSE_LENGTH = 400
_POSTGRESQL_READ_OPTIONS = (
    "transaction read only",
    # These two make a scan return rows in storage order, so that equal data gives equal results.
    "synchronize_seqscans = off",
    "max_parallel_workers_per_gather = 0",
)


def is_database_url(text: object) -> bool:
    """Return whether text is a string that starts with a known database scheme or with adbc+DRIVER://."""
    return isinstance(text, str) and bool(_URL.fullmatch(text))


def split_table_fragment(url: str) -> tuple[str, str | None]:
    """Return url without its final #table, and the decoded table name or None."""
    match = re.fullmatch(r"(?s)(.*)#([^#@/]+)", url)
    return (match[1], unquote(match[2])) if match else (url, None)


def format_display_url(url: str) -> str:
    """Return url without its credentials and query parameters, for use in messages."""
    return str(redact_urls(url)).replace("***@", "").removesuffix("?***")


def get_driver_name(url: str) -> str:
    """Return the canonical driver name of a database URL, such as "postgresql".

    Raises:
        SettingsError: If url is not a database URL.
    """
    match = _URL.fullmatch(url)
    if not match:
        raise SettingsError("A database URL starts with postgresql://, sqlite:/// or adbc+DRIVER://.")
    driver = (match[1] or match[2]).lower()
    return _DRIVER_ALIASES.get(driver, driver)


def quote_identifier(name: str, driver: str = "") -> str:
    """Return name as a quoted SQL identifier in the dialect of driver, which defaults to standard SQL."""
    quote = "`" if driver in ("mysql", "bigquery", "databricks") else '"'
    return quote + name.replace(quote, 2 * quote) + quote


@contextmanager
def connect_database(url: str, *, write: bool = False) -> Iterator[Any]:
    """Yield a DB-API connection, whose open transaction is rolled back unless the caller commits.

    A SQLite connection is the standard library's, in autocommit mode. The ADBC driver embeds a second copy
    of SQLite, and two copies in one process do not see each other's file locks, which corrupts databases.

    Args:
        url: The database URL, without #table.
        write: Whether the caller writes. Otherwise PostgreSQL and SQLite connections are read-only.

    Raises:
        StoreError: If a driver fails while write is true.
        DataError: If a driver fails otherwise. A transient failure has a ConnectionError as its cause.
    """
    driver = get_driver_name(url)
    uri = f"{driver}://{url.partition('://')[2]}"
    try:
        with _open_sqlite(url, write) if driver == "sqlite" else _open_adbc(driver, uri) as connection:
            if driver == "postgresql" and not write:
                for option in _POSTGRESQL_READ_OPTIONS:
                    execute_statement(connection, f"set {option}")
            yield connection
    except TrailvecError:
        raise
    except (adbc_driver_manager.Error, sqlite3.Error, OSError, pa.ArrowException) as error:
        description = _describe_driver_error(error, url)
        display_url = format_display_url(url)
        cause = ConnectionError(display_url) if _TRANSIENT_ERROR.search(description.lower()) else None
        if write:
            raise StoreError(f"Cannot write to {display_url}: {description}.") from cause
        raise DataError(f"Cannot read {display_url}: {description}.") from cause


def _describe_driver_error(error: Exception, url: str) -> str:
    """Return the first line of the error's message, without its status code or any secret from url."""
    description = " ".join(str(error).split("\n")[0].split())
    for secret_groups in re.findall(r"(?is)://[^:/]*:(.+)@|(?:password|token|secret)=([^&]+)", url):
        # A driver may split a password at @ or / and quote the fragments as a host or a database name.
        for fragment in filter(None, re.split("[@/]", "".join(secret_groups))):
            description = description.replace(fragment, "***").replace(unquote(fragment), "***")
    description = re.sub(r"^[A-Z_]+: (\[\w+\] )?", "", description)
    description = description[:_MAX_CAUSE_LENGTH].rstrip(".")
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
        description += (
            f". Another connection kept a transaction open for {SQLITE_BUSY_TIMEOUT_SECONDS:g} s. "
            "End it, or run `pragma journal_mode = wal` once so that readers and a writer can overlap"
        )
    return description


def execute_statement(connection: Any, statement: str) -> list[tuple[Any, ...]]:
    """Run statement on an ADBC connection. Return its rows if it starts with "select", and otherwise []."""
    with closing(connection.cursor()) as cursor:
        if not statement.startswith("select"):
            cursor.adbc_statement.set_sql_query(statement)
            cursor.adbc_statement.execute_update()
            return []
        return list(cursor.execute(statement).fetchall())


def read_query_batches(url: str, query: str, sqlite_batch_size: int) -> Generator[pa.RecordBatch]:
    """Yield the result of a query as Arrow batches.

    Args:
        url: The database URL, without #table.
        query: A select statement. For SQLite, it must cast every column to text.
        sqlite_batch_size: The number of rows in each batch from SQLite. ADBC drivers choose their own.
    """
    with connect_database(url) as connection, closing(connection.cursor()) as cursor:
        if get_driver_name(url) != "sqlite":
            yield from cursor.execute(query).fetch_record_batch()
            return
        connection.text_factory = bytes  # Arrow stores UTF-8, so decoding would be wasted.
        schema = _get_sqlite_schema(cursor.execute(query))
        row_type = pa.struct([field.with_type(pa.binary()) for field in schema])
        while rows := cursor.fetchmany(sqlite_batch_size):
            columns = pa.array(rows, row_type).flatten()
            yield pa.record_batch([column.view(pa.string()) for column in columns], schema=schema)


def read_query_schema(url: str, query: str) -> pa.Schema:
    """Return the columns of a query that selects no rows. SQLite's columns are all reported as text."""
    with connect_database(url) as connection, closing(connection.cursor()) as cursor:
        cursor.execute(query)
        if get_driver_name(url) == "sqlite":
            return _get_sqlite_schema(cursor)
        return cursor.fetch_arrow_table().schema


def _get_sqlite_schema(cursor: sqlite3.Cursor) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name, *_ in cursor.description])


def get_sqlite_path(url: str) -> Path:
    """Return the absolute path of the file that a URL such as sqlite:///shop.db names."""
    return Path(url.partition("://")[2].removeprefix("/")).expanduser().absolute()


def _open_sqlite(url: str, write: bool) -> closing[sqlite3.Connection]:
    uri = f"{get_sqlite_path(url).as_uri()}?mode={'rwc' if write else 'ro'}"
    # A generator of batches may be resumed or closed by another thread.
    return closing(
        sqlite3.connect(
            uri, timeout=SQLITE_BUSY_TIMEOUT_SECONDS, uri=True, autocommit=True, check_same_thread=False
        )
    )


def _open_adbc(driver: str, uri: str) -> Any:
    """Connect through the driver's Python package, or else through its installed ADBC manifest."""
    try:
        package = importlib.import_module(f"adbc_driver_{driver}.dbapi")
    except ImportError:
        try:
            return adbc_driver_manager.dbapi.connect(driver=driver, uri=uri)
        except adbc_driver_manager.Error as error:
            if error.status_code != adbc_driver_manager.AdbcStatusCode.NOT_FOUND:
                raise
            raise SettingsError(
                f"No ADBC driver for {driver} is installed. Install one, and run again."
            ) from None
    if "uri" not in inspect.signature(package.connect).parameters:
        raise SettingsError(f"The ADBC driver for {driver} takes no URL. Use a Parquet export of the table.")
    return package.connect(uri)
