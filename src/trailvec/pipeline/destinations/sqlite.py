"""Table exports to SQLite. The marker is a comment in the table's CREATE statement."""

import re
import secrets
import sqlite3
from contextlib import suppress

import pyarrow as pa

from trailvec.errors import DataError
from trailvec.pipeline.destinations.ownership import MARKER_PATTERN, parse_marker
from trailvec.pipeline.destinations.table_spec import TableSpec
from trailvec.utils.databases import connect_database, get_sqlite_path, quote_identifier
from trailvec.utils.filesystem import PRIVATE_FILE_MODE


def replace_rows(url: str, spec: TableSpec, reader: pa.RecordBatchReader) -> int:
    """Replace the table's rows with those of reader, and return their count."""
    if spec.schema_name not in (None, "main"):
        raise DataError(f"SQLite has no schema {spec.schema_name!r}. Use a table name without a dot.")
    table = f"main.{quote_identifier(spec.name)}"
    columns = spec.format_columns()
    if "user" in spec.fields.names:
        with suppress(OSError):  # An existing database keeps its mode, and connect reports any other error.
            get_sqlite_path(url).touch(PRIVATE_FILE_MODE, exist_ok=False)
    with connect_database(url, write=True) as connection:
        staging_table = _stage_rows(connection, reader)
        connection.execute("begin immediate")
        _prepare_table(connection, spec, table, reader.schema)
        connection.execute(f"delete from {table}")
        cursor = connection.execute(f"insert into {table} ({columns}) select * from {staging_table}")
        connection.execute("commit")
        return int(cursor.rowcount)


def _stage_rows(connection: sqlite3.Connection, reader: pa.RecordBatchReader) -> str:
    """Copy the rows to a temporary table, which does not lock the database, and return its name."""
    staging_table = f"temp.trailvec_{secrets.token_hex(8)}"
    placeholders = ", ".join("?" * len(reader.schema))
    connection.execute(f"create table {staging_table} ({_format_column_definitions(reader.schema)})")
    connection.execute("begin")
    for batch in reader:
        rows = zip(*batch.to_pydict().values(), strict=True)
        connection.executemany(f"insert into {staging_table} values ({placeholders})", rows)
    connection.execute("commit")
    return staging_table


def _prepare_table(connection: sqlite3.Connection, spec: TableSpec, table: str, schema: pa.Schema) -> None:
    """Create the table, or check that the existing one may be replaced. Either way it ends up marked."""
    marker = f"/* {spec.owner.format_marker()} */"
    query = "select sql from sqlite_master where type = 'table' and name = ? collate nocase"
    row = connection.execute(query, [spec.name]).fetchone()
    if row is None:
        definitions = f"{_format_column_definitions(schema)}, {spec.format_primary_key()}"
        connection.execute(f"create table {table} ({definitions} {marker})")
        return
    (create_statement,) = row
    marked_name = parse_marker(create_statement)
    # pragma_table_info omits generated columns.
    column_names = [
        name for (name,) in connection.execute("select name from pragma_table_info(?)", [spec.name])
    ]
    spec.check_existing_table(quote_identifier(spec.name), column_names, marked_name)
    spec.check_added_columns(connection, quote_identifier(spec.name), column_names, "sqlite")
    if marked_name != spec.owner.model_name:
        unmarked_statement = re.sub(rf" ?/\* {MARKER_PATTERN.pattern} \*/", "", create_statement)
        definition, _, table_options = unmarked_statement.rpartition(")")
        _rebuild_table(connection, spec.name, f"{definition} {marker}){table_options}")


def _rebuild_table(connection: sqlite3.Connection, name: str, create_statement: str) -> None:
    """Give a table another CREATE statement, which SQLite cannot edit, keeping its indexes and triggers."""
    dependent_statements = connection.execute(
        "select sql from sqlite_master "
        "where type in ('index', 'trigger') and tbl_name = ? collate nocase and sql is not null",
        [name],
    ).fetchall()
    connection.execute(f"drop table main.{quote_identifier(name)}")
    connection.execute(create_statement)
    for (statement,) in dependent_statements:
        connection.execute(statement)


def _format_column_definitions(schema: pa.Schema) -> str:
    return ", ".join(f"{quote_identifier(field.name)} {_get_column_type(field.type)}" for field in schema)


def _get_column_type(arrow_type: pa.DataType) -> str:
    if pa.types.is_integer(arrow_type):
        return "integer"
    return "real" if pa.types.is_floating(arrow_type) else "text"
