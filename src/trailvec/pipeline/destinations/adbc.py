"""Table exports through any other ADBC driver. Comments are not portable, so the marker is a column."""

from typing import Any

import adbc_driver_manager
import pyarrow as pa

from trailvec.pipeline.destinations.table_spec import TableSpec
from trailvec.utils.databases import connect_database, execute_statement, get_driver_name, quote_identifier

MARKER_COLUMN = "trailvec_model"


def replace_rows(url: str, spec: TableSpec, reader: pa.RecordBatchReader) -> int:
    """Replace the table's rows with those of reader, and return the driver's count. No table is dropped."""
    driver = get_driver_name(url)
    table = ".".join(quote_identifier(part, driver) for part in (spec.schema_name, spec.name) if part)
    marker_field = pa.field(MARKER_COLUMN, pa.string())
    marked_batches = (
        batch.append_column(marker_field, pa.repeat(spec.owner.model_name, len(batch))) for batch in reader
    )
    marked_reader = pa.RecordBatchReader.from_batches(reader.schema.append(marker_field), marked_batches)
    with connect_database(url, write=True) as connection, connection.cursor() as cursor:
        column_names = _get_column_names(connection, spec)
        if column_names:
            _check_table(connection, spec, table, column_names, driver)
            # BigQuery requires a where clause.
            execute_statement(connection, f"delete from {table} where 1 = 1")
        mode = "append" if column_names else "create"
        row_count = cursor.adbc_ingest(spec.name, marked_reader, mode, db_schema_name=spec.schema_name)
        connection.commit()
    return int(row_count)


def _get_column_names(connection: Any, spec: TableSpec) -> list[str]:
    """Return the table's column names, or an empty list if the driver cannot describe it.

    Drivers report a missing table with different status codes. Treating every error as absence is safe,
    because the ingest mode "create" fails on an existing table.
    """
    try:
        return list(connection.adbc_get_table_schema(spec.name, db_schema_filter=spec.schema_name).names)
    except adbc_driver_manager.Error:
        connection.rollback()
        return []


def _check_table(connection: Any, spec: TableSpec, table: str, column_names: list[str], driver: str) -> None:
    """Raise DataError unless every row is marked for the model, or the table is being adopted."""
    marker_column = quote_identifier(MARKER_COLUMN, driver)
    is_marked = MARKER_COLUMN in column_names
    rows = execute_statement(connection, f"select distinct {marker_column} from {table}") if is_marked else []
    for (marked_name,) in rows or [(None,)]:
        spec.check_existing_table(table, column_names, marked_name)
    with connection.cursor() as cursor:
        unmarked_columns = [name for name in column_names if name != MARKER_COLUMN]
        spec.check_added_columns(cursor, table, unmarked_columns, driver)
    if not is_marked:
        text_type = "string" if driver in ("bigquery", "databricks") else "varchar(255)"
        execute_statement(connection, f"alter table {table} add {marker_column} {text_type}")
