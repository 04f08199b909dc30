"""Table exports to PostgreSQL. The marker is part of the table's comment."""

import secrets
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trailvec.errors import DataError
from trailvec.pipeline.destinations.ownership import MARKER_PATTERN, parse_marker
from trailvec.pipeline.destinations.table_spec import TableSpec
from trailvec.utils.databases import connect_database, execute_statement, quote_identifier

_CAN_CREATE_PGVECTOR = """select 1 from pg_available_extension_versions where name = 'vector' and (
    current_setting('is_superuser')::boolean
    or (trusted and has_database_privilege(current_database(), 'create'))
)"""


def replace_rows(url: str, spec: TableSpec, reader: pa.RecordBatchReader) -> int:
    """Replace the table's rows with those of reader, and return their count.

    The table is never dropped or truncated, so it keeps its indexes, grants and views, and readers see
    the old rows until the commit.
    """
    staging_name = f"trailvec_{secrets.token_hex(8)}"
    staging_table = f"pg_temp.{staging_name}"
    with connect_database(url, write=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest(staging_name, reader, temporary=True)
        execute_statement(
            connection, f"select 1 from pg_advisory_xact_lock(hashtext({_quote_literal(spec.name)}))"
        )
        table = _find_table(connection, spec)
        if table is None:
            table = _create_table(connection, spec, staging_table)
        else:
            _check_table(connection, spec, table)
        _mark_table(connection, spec, table)
        _clear_table(connection, spec, table)
        columns = spec.format_columns()
        execute_statement(
            connection, f"insert into {table} ({columns}) select {columns} from {staging_table}"
        )
        row_count = execute_statement(connection, f"select count(*) from {staging_table}")[0][0]
        connection.commit()
    return int(row_count)


def check_no_nul_bytes(rows: pa.Table) -> None:
    """Raise DataError, naming the id, if a text value contains a NUL byte, which PostgreSQL cannot store."""
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if column.type != pa.string():
            continue
        invalid_rows = rows.filter(pc.match_substring(column, "\0"))
        if len(invalid_rows):
            # `label` describes `item`, and `neighbour_label` describes `neighbour`.
            id_column = {"label": "item", "neighbour_label": "neighbour"}.get(name, name)
            value = f"the {'id' if name == id_column else 'label of'} {invalid_rows[id_column][0].as_py()!r}"
            raise DataError(
                f"PostgreSQL cannot store the NUL byte in {value}, so the table was not changed. "
                "Remove that byte from the log or the catalogue, or export to a file."
            )


def _find_table(connection: Any, spec: TableSpec) -> str | None:
    """Return the quoted name of the table that a query would resolve through search_path, or None."""
    name = ".".join(quote_identifier(part) for part in (spec.schema_name, spec.name) if part)
    ((table,),) = execute_statement(connection, f"select to_regclass({_quote_literal(name)})::text")
    return str(table) if table else None


def _create_table(connection: Any, spec: TableSpec, staging_table: str) -> str:
    """Create the empty table and return its quoted name. Vectors use pgvector where the server has it."""
    schema_name = spec.schema_name or execute_statement(connection, "select current_schema()::text")[0][0]
    if not schema_name or schema_name.startswith("pg_temp"):
        raise DataError(f"No permanent schema is selected for {spec.name!r}. End the URL in #SCHEMA.TABLE.")
    expressions = []
    for field in spec.fields:
        column = quote_identifier(field.name)
        vector_type = _enable_pgvector(connection) if pa.types.is_fixed_size_list(field.type) else None
        expressions.append(f"{column}::{vector_type}({field.type.list_size})" if vector_type else column)
    table = f"{quote_identifier(schema_name)}.{quote_identifier(spec.name)}"
    query = f"select {', '.join(expressions)} from {staging_table}"
    execute_statement(connection, f"create table {table} as {query} with no data")
    return table


def _enable_pgvector(connection: Any) -> str | None:
    """Return pgvector's qualified type name, or None. Create the extension if this role may do so."""
    if execute_statement(connection, _CAN_CREATE_PGVECTOR):
        execute_statement(connection, "create extension if not exists vector")
    query = "select extnamespace::regnamespace::text from pg_extension where extname = 'vector'"
    schemas = execute_statement(connection, query)
    return f"{schemas[0][0]}.vector" if schemas else None


def _check_table(connection: Any, spec: TableSpec, table: str) -> None:
    """Raise DataError if replacing the rows would destroy anything but an earlier export of the model."""
    oid = _format_oid(table)
    if not execute_statement(
        connection, f"select 1 from pg_class where oid = {oid} and relkind in ('r', 'p')"
    ):
        raise DataError(f"{table} exists and is not a table, so it was not changed. Choose another name.")
    columns = execute_statement(
        connection,
        "select attname::text, attgenerated <> '' from pg_attribute "
        f"where attrelid = {oid} and attnum > 0 and not attisdropped order by attnum",
    )
    stored_columns = [name for name, is_generated in columns if not is_generated]
    spec.check_existing_table(table, stored_columns, parse_marker(_get_comment(connection, table)))
    with connection.cursor() as cursor:
        spec.check_added_columns(cursor, table, stored_columns, "postgresql")
    cascading_tables = execute_statement(
        connection,
        "select conrelid::regclass::text from pg_constraint "
        f"where confrelid = {oid} and confdeltype in ('c', 'n', 'd')",
    )
    if cascading_tables:
        raise DataError(
            f"Replacing the rows of {table} would change {cascading_tables[0][0]} through a foreign key's "
            "ON DELETE action, so nothing was changed. Drop that foreign key, or choose another table name."
        )


def _get_comment(connection: Any, table: str) -> str:
    return (
        execute_statement(connection, f"select obj_description({_format_oid(table)}, 'pg_class')")[0][0] or ""
    )


def _mark_table(connection: Any, spec: TableSpec, table: str) -> None:
    """Put the model's marker in the table's comment, keeping the user's own text."""
    comment = _get_comment(connection, table)
    if parse_marker(comment) != spec.owner.model_name:
        comment = f"{MARKER_PATTERN.sub('', comment).strip()} {spec.owner.format_marker()}".strip()
        execute_statement(connection, f"comment on table {table} is {_quote_literal(comment)}")


def _clear_table(connection: Any, spec: TableSpec, table: str) -> None:
    """Delete the rows, and give a pgvector column the export's dimension."""
    oid = _format_oid(table)
    # A table in a logical replication publication needs a key before rows can be deleted.
    if not execute_statement(connection, f"select 1 from pg_index where indrelid = {oid} and indisprimary"):
        execute_statement(connection, f"alter table {table} add {spec.format_primary_key()}")
    execute_statement(connection, f"delete from {table}")
    for field in spec.fields:
        if pa.types.is_fixed_size_list(field.type):
            _resize_vector_column(connection, table, field.name, field.type.list_size)


def _resize_vector_column(connection: Any, table: str, column: str, dim: int) -> None:
    """Change an emptied pgvector column to dim dimensions, if it differs. PostgreSQL rebuilds its indexes."""
    oid = _format_oid(table)
    outdated_columns = execute_statement(
        connection,
        "select atttypid::regtype::text, attnum from pg_attribute join pg_type on pg_type.oid = atttypid "
        f"where attrelid = {oid} and attname = {_quote_literal(column)} "
        f"and typname in ('vector', 'halfvec') and atttypmod not in (-1, {dim})",
    )
    if not outdated_columns:
        return
    ((type_name, column_number),) = outdated_columns
    views = execute_statement(
        connection,
        "select ev_class::regclass::text from pg_depend join pg_rewrite on pg_rewrite.oid = objid "
        f"where classid = 'pg_rewrite'::regclass and refobjid = {oid} and refobjsubid = {column_number}",
    )
    if views:
        raise DataError(
            f"PostgreSQL cannot change {table} to {dim} dimensions while the view {views[0][0]} uses its "
            f"column {column!r}, so nothing was changed. Drop the view, export, and create the view again."
        )
    execute_statement(
        connection, f"alter table {table} alter {quote_identifier(column)} type {type_name}({dim}) using null"
    )


def _format_oid(table: str) -> str:
    return f"{_quote_literal(table)}::regclass"


def _quote_literal(text: str) -> str:
    """Return text as an escape string constant, which does not depend on standard_conforming_strings."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
