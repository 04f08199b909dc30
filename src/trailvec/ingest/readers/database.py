"""Stream a table or a query from SQLite, PostgreSQL or another ADBC database as Arrow batches."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from trailvec.errors import DataError
from trailvec.ingest.readers.batches import SAMPLE_ROW_COUNT, LogSource, RowBatch, to_row_batches
from trailvec.ingest.readers.conversion import replace_empty_text
from trailvec.ingest.readers.table_selection import choose_table
from trailvec.settings.log import LogSettings
from trailvec.utils import databases

_TABLE_LIST_QUERIES = {
    "sqlite": """select '', name from sqlite_master
        where type in ('table', 'view') and substr(name, 1, 7) <> 'sqlite_'""",
    "postgresql": """select case when pg_table_is_visible(c.oid) then '' else nspname::text end, relname::text
        from pg_class c join pg_namespace n on n.oid = relnamespace
        where relkind in ('r', 'p', 'v', 'm', 'f') and nspname not in ('pg_catalog', 'information_schema')""",
}
"""For each driver, a query of (schema, table) rows. The schema is empty where the name alone suffices."""
_SQLITE_TEXT_EXPRESSION = (
    "case typeof({0}) when 'null' then '' when 'blob' then lower(hex({0})) "
    "when 'real' then cast(iif({0} = cast({0} as integer), cast({0} as integer), {0}) as text) "
    "else cast({0} as text) end"
)
"""Casts column {0} to text, with "" for null. A SQLite column may mix types, but an Arrow column cannot."""
_POSTGRESQL_EXPRESSIONS = {
    "numeric": r"regexp_replace({0}::text, '\.0+$', '')",
    "money": r"regexp_replace({0}::numeric::text, '\.0+$', '')",
    "bpchar": "{0}::text",
    "_bpchar": "{0}::text[]",
    "bytea": "encode({0}, 'hex')",
    "interval": "extract(epoch from {0})::float8::text",
    **dict.fromkeys(
        ("date", "timestamp", "timestamptz"),
        "case when {0} between '0001-01-02' and '9999-12-30' then {0} end",
    ),
}
"""Converts column {0}, by the name of its type, where the driver's value would differ from the meaning.

The driver gives money in cents and char(n) with its padding. A time such as 'infinity' becomes null.
"""
_POSTGRESQL_KEY_QUERY = """select attname::text
    from pg_index join pg_attribute on attrelid = indrelid and attnum = any(indkey)
    where indisprimary and indrelid = {}::regclass order by array_position(indkey::int2[], attnum)"""
_SQLITE_ROWID_QUERY = "select name from pragma_table_list({}) where type = 'table' and not wr"
_SQLITE_KEY_QUERY = "select name from pragma_table_info({}) where pk > 0 order by pk"
_ROW_ALIAS = "trailvec_log"
_DRIVERS_WITHOUT_LIMIT_CLAUSE = ("mssql", "oracle")


@dataclass(frozen=True)
class DatabaseRelation:
    """The rows of a table or a query, optionally restricted by a condition.

    Attributes:
        url: The database's URL, which may hold credentials.
        name: The name to show in messages, without credentials.
        relation: A quoted table name, or a query in parentheses.
        table_name: The table's unquoted name, or "" for a query.
        condition: An SQL condition in the database's dialect, or "" for all rows.
        order_by: The SQL sort keys of the rows, or "" for the database's own order.
    """

    url: str
    name: str
    relation: str
    table_name: str = ""
    condition: str = ""
    order_by: str = ""

    @property
    def driver(self) -> str:
        """The driver's name, such as "sqlite" or "postgresql"."""
        return databases.get_driver_name(self.url)

    @property
    def column_names(self) -> list[str]:
        """The names of the columns."""
        return list(self._schema.names)

    @cached_property
    def sample_batches(self) -> list[RowBatch]:
        """The batches that hold the first SAMPLE_ROW_COUNT rows."""
        return list(self._read_batches(SAMPLE_ROW_COUNT))

    def to_source(self) -> LogSource:
        """Return a source that runs the query again on each full pass."""
        return LogSource(
            self.name,
            self.column_names,
            self._read_batches,
            read_sample=lambda: iter(self.sample_batches),
            database=self,
        )

    def with_condition(self, condition: str) -> DatabaseRelation:
        """Return a copy with `condition` in place of the current condition."""
        return replace(self, condition=condition)

    def with_row_order(self, time_column: str | None) -> DatabaseRelation:
        """Return a copy whose rows come in a defined order, which then orders events of the same time.

        A SQLite table is in the order of its rowids. PostgreSQL stores no order, so its rows are sorted by
        primary key, or else by time and then by every column. A query keeps its own `order by`.

        Args:
            time_column: The log's time column. Without one, only an integer key is taken for the order.
        """
        if self.driver == "sqlite":
            return replace(self, order_by=self._query_sqlite_order())
        has_order_by = not self.table_name and re.search(r"(?i)\border\s+by\b", self.relation)
        if self.driver != "postgresql" or has_order_by:
            return self
        key_names = self._query_column(_POSTGRESQL_KEY_QUERY, self.relation) if self.table_name else []
        if key_names and (time_column or pa.types.is_integer(self._schema.field(key_names[-1]).type)):
            return replace(self, order_by=", ".join(map(self._qualify_column, key_names)))
        if not time_column:
            return self
        fields = sorted(self._schema, key=lambda field: field.name != time_column)
        return replace(self, order_by=", ".join(map(self._format_sort_key, fields)))

    def query_value_ranges(self, value: str, group: str) -> Iterator[pa.Table]:
        """Yield tables of each group's min_value, max_value and row_count, in the order of the values.

        Args:
            value: The SQL expression whose range is found.
            group: The SQL expression that groups the rows.
        """
        columns = f"min({value}) as min_value, max({value}) as max_value, count(*) as row_count"
        subquery = f"(select {columns} {self._from_clause} group by {group})"
        ranges = DatabaseRelation(self.url, self.name, subquery, order_by=f"{_ROW_ALIAS}.min_value")
        return (batch.table for batch in ranges._read_batches())

    def _query_sqlite_order(self) -> str:
        """Return a table's rowid or, if it has none, its primary key; or "" for a view or a query."""
        if not self.table_name:
            return ""
        if self._query_column(_SQLITE_ROWID_QUERY, self.table_name):
            return f"{_ROW_ALIAS}._rowid_"
        return ", ".join(map(self._qualify_column, self._query_column(_SQLITE_KEY_QUERY, self.table_name)))

    def _query_column(self, query_format: str, text: str) -> list[str]:
        """Return the only column of a query, in which {} stands for `text` as a string literal."""
        query = query_format.format("'" + text.replace("'", "''") + "'")
        with databases.connect_database(self.url) as connection:
            return [value for (value,) in databases.execute_statement(connection, query)]

    def _qualify_column(self, name: str) -> str:
        """Return a reference to the stored column. A bare name would mean its text in the select list."""
        return f"{_ROW_ALIAS}.{databases.quote_identifier(name, self.driver)}"

    def _format_sort_key(self, field: pa.Field) -> str:
        """Return a PostgreSQL sort key. Text suits every type, and its bytewise order every locale."""
        column = self._qualify_column(field.name)
        return column if pa.types.is_primitive(field.type) else f'{column}::text collate "C"'

    @property
    def _from_clause(self) -> str:
        where_clause = f" where {self.condition}" if self.condition else ""
        return f"from {self.relation} {_ROW_ALIAS}{where_clause}"

    @cached_property
    def _schema(self) -> pa.Schema:
        return databases.read_query_schema(self.url, f"select * {self.with_condition('1 = 0')._from_clause}")

    def _read_batches(self, row_limit: int | None = None) -> Iterator[RowBatch]:
        select_list = ", ".join(map(self._format_select_item, self._schema))
        query = f"select {select_list} {self._from_clause}"
        if self.order_by and not row_limit:
            query += f" order by {self.order_by}"
        if row_limit and self.driver not in _DRIVERS_WITHOUT_LIMIT_CLAUSE:
            query += f" limit {row_limit}"
        with closing(databases.read_query_batches(self.url, query, SAMPLE_ROW_COUNT)) as record_batches:
            for batch in to_row_batches(filter(len, record_batches)):
                if self.driver == "sqlite":
                    columns = [replace_empty_text(column) for column in batch.table.columns]
                    batch = replace(batch, table=pa.table(columns, batch.table.column_names))
                yield batch
                if row_limit and batch.line_numbers[-1] >= row_limit:
                    return

    def _format_select_item(self, field: pa.Field) -> str:
        """Return "expression as name" for a column, cast to text if its type has no Arrow equivalent."""
        column = databases.quote_identifier(field.name, self.driver)
        expression = column
        if self.driver == "sqlite":
            expression = _SQLITE_TEXT_EXPRESSION.format(column)
        elif self.driver == "postgresql":
            type_name = (field.metadata or {}).get(b"POSTGRESQL:type", b"").decode()
            # Types such as uuid and vector would arrive in PostgreSQL's binary format.
            default_format = "{0}::text" if isinstance(field.type, pa.BaseExtensionType) else "{0}"
            expression = _POSTGRESQL_EXPRESSIONS.get(type_name, default_format).format(column)
        return f"{expression} as {column}"


def open_database(url: str, settings: LogSettings, file_name: str | None = None) -> LogSource:
    """Return the source for a query on a database, or else for one of its tables.

    Args:
        url: The database's URL. Unless `file_name` is given, it may end in "#table".
        settings: Supplies `query` and `table`.
        file_name: The name to show for a SQLite file that was given as a path.
    """
    fragment_table = None
    if not file_name:
        url, fragment_table = databases.split_table_fragment(url)
    name = file_name or databases.format_display_url(url)
    driver = databases.get_driver_name(url)
    if settings.query:
        # The newline ends any trailing comment.
        subquery = f"({settings.query.strip().rstrip(';')}\n)"
        return DatabaseRelation(url, f"{name}, the query", subquery).to_source()
    table_name, identifiers = _resolve_table(url, name, fragment_table or settings.table)
    relation = ".".join(databases.quote_identifier(part, driver) for part in identifiers if part)
    return DatabaseRelation(url, f"{name}, table {table_name}", relation, identifiers[-1]).to_source()


def _resolve_table(url: str, database_name: str, requested_name: str | None) -> tuple[str, list[str]]:
    """Return the table's display name, and the unquoted parts of its qualified name."""
    driver = databases.get_driver_name(url)
    if driver not in _TABLE_LIST_QUERIES:
        if not requested_name:
            raise DataError(f"Name the table of {database_name} with --table, or give --query.")
        return requested_name, requested_name.split(".")
    with databases.connect_database(url) as connection:
        rows = databases.execute_statement(connection, _TABLE_LIST_QUERIES[driver])
    identifiers_by_name = {
        f"{schema}.{table}" if schema else table: [schema, table] for schema, table in rows
    }
    # A table on the search path is listed without its schema, but may be requested with it.
    if requested_name and "." in requested_name and requested_name not in identifiers_by_name:
        return requested_name, requested_name.split(".")
    table_name = choose_table(database_name, list(identifiers_by_name), requested_name)
    return table_name, identifiers_by_name[table_name]
