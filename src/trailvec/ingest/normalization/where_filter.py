"""Evaluate the `where` setting on a chunk.

Columns of text files have no types, so the condition's syntax tree is rewritten to convert each text column
to the type that its use implies. The conversions are in sql/where_macros.sql.
"""

import json
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.errors import SettingsError
from trailvec.ingest.timestamps import to_microseconds
from trailvec.settings import Settings
from trailvec.settings.column_names import normalize_column_name
from trailvec.utils.databases import quote_identifier

type SyntaxNode = dict[str, Any]
"""An expression in the JSON format of DuckDB's json_serialize_sql."""

_IN_WINDOW_COLUMN = "trailvec row is in the window"
_PARSED_TIME_COLUMN = "trailvec time"
_ADDED_COLUMNS = (_IN_WINDOW_COLUMN, _PARSED_TIME_COLUMN)
_ARITHMETIC_FUNCTIONS = {
    "+",
    "-",
    "*",
    "/",
    "//",
    "%",
    "**",
    "^",
    "abs",
    "round",
    "floor",
    "ceil",
    "sqrt",
    "ln",
    "log",
}
_EQUALITY_TYPES = {"COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN"}


def evaluate_where(
    connection: sql.DuckDBConnection,
    settings: Settings,
    rows: pa.Table,
    times: pa.Array,
    roles: dict[str, str],
) -> pa.Array:
    """Return whether each row satisfies `settings.where`; boolean, without nulls.

    A row with no time, or at or after the cutoff, passes unevaluated, so that it cannot raise an error.

    Args:
        connection: Runs the condition.
        settings: Has where, cutoff and timezone.
        rows: The chunk, with the log's own columns.
        times: Each row's parsed time in microseconds since 1970 UTC, or null.
        roles: The column name of each role.

    Raises:
        SettingsError: The condition is invalid, or fails on a value.
    """
    if not settings.where:
        return pa.repeat(True, len(rows))
    if settings.cutoff:
        is_in_window = pc.less(times, to_microseconds(settings.apply_timezone(settings.cutoff)))
    else:
        is_in_window = times.is_valid()
    rows = rows.append_column(_IN_WINDOW_COLUMN, is_in_window)
    rows = rows.append_column(_PARSED_TIME_COLUMN, times.cast(pa.timestamp("us", "UTC")))
    try:
        with connection.cursor() as cursor:
            cursor.execute("set session TimeZone = $1", [settings.timezone])
            cursor.execute(sql.read_query("where_macros"))
            condition = _ConditionRewriter(cursor, rows.schema, roles).rewrite_condition(settings.where)
            expression = (
                f"case when {quote_identifier(_IN_WINDOW_COLUMN)} "
                f"then coalesce(({condition})::boolean, false) else true end"
            )
            return cursor.from_arrow(rows).project(expression).to_arrow_table().column(0).combine_chunks()
    except duckdb.Error as error:
        raise SettingsError(f"Cannot apply where {settings.where!r}: {_explain_error(error, rows)}") from None


def evaluate_number(connection: sql.DuckDBConnection, name: str, expression: str, rows: pa.Table) -> pa.Array:
    """Return a numeric SQL expression's value for each of rows; float64, and null where a value is blank.

    Raises:
        SettingsError: The expression, which the message calls `name`, is invalid or fails on a value.
    """
    try:
        with connection.cursor() as cursor:
            cursor.execute(sql.read_query("where_macros"))
            # The product makes a bare text column an arithmetic operand, which is then converted.
            product = f"({duckdb.SQLExpression(expression)}) * 1"
            number = _ConditionRewriter(cursor, rows.schema, {}).rewrite_condition(product)
            result = cursor.from_arrow(rows).project(f"({number})::double").to_arrow_table()
            return result.column(0).combine_chunks()
    except duckdb.Error as error:
        raise SettingsError(f"Cannot compute {name} {expression!r}: {_explain_error(error, rows)}") from None


def _explain_error(error: duckdb.Error, rows: pa.Table) -> str:
    """Return DuckDB's message and a sentence of trailvec's. A stored message keeps only the latter."""
    match error:
        case duckdb.BinderException() | duckdb.CatalogException():
            names = ", ".join(name for name in rows.column_names if name not in _ADDED_COLUMNS)
            cause = f"It names an unknown column or function, or mixes types. The columns are: {names}."
        case duckdb.ParserException():
            cause = "It is not a valid SQL expression."
        case _:
            cause = "It failed on the values of a row. Convert them with try_cast."
    return f"{sql.summarize_error(error)} {cause}"


class _ConditionRewriter:
    """Inserts type conversions into a condition on a table of the given schema."""

    def __init__(self, cursor: sql.DuckDBConnection, schema: pa.Schema, roles: dict[str, str]) -> None:
        self._cursor = cursor
        self._text_columns = {
            normalize_column_name(field.name): field.name for field in schema if field.type == pa.string()
        }
        self._id_columns = {
            normalize_column_name(roles[role]) for role in ("user", "session", "item") if role in roles
        }
        self._time_column = normalize_column_name(roles.get("time", ""))

    def rewrite_condition(self, condition: str) -> str:
        """Return the SQL expression with its conversions. Anything but one expression raises duckdb.Error."""
        tree = self._parse_expression(str(duckdb.SQLExpression(condition)))
        self._rewrite_tree(tree)
        return self._call_function("json_deserialize_sql", json.dumps(tree)).removeprefix("SELECT ")

    def _call_function(self, function_name: str, argument: str) -> str:
        rows = self._cursor.execute(f"select {function_name}($1::varchar)", [argument]).fetchall()
        result: str = rows[0][0]
        return result

    def _parse_expression(self, expression: str) -> Any:
        """Return the syntax tree of a statement that selects the expression."""
        return json.loads(self._call_function("json_serialize_sql", f"select {expression}"))

    def _rewrite_tree(self, node: Any) -> None:
        """Replace column operands by their conversions, in place and from the leaves up."""
        if isinstance(node, list):
            for child in node:
                self._rewrite_tree(child)
        elif isinstance(node, dict):
            for child in node.values():
                self._rewrite_tree(child)
            operands = _get_operands(node)
            replacements = [self._convert_operand(operand, node, operands) for operand in operands]
            for operand, replacement in zip(operands, replacements, strict=True):
                if replacement:
                    statement = self._parse_expression(replacement)["statements"][0]
                    operand.clear()
                    operand.update(statement["node"]["select_list"][0])

    def _convert_operand(
        self, operand: SyntaxNode, parent: SyntaxNode, operands: list[SyntaxNode]
    ) -> str | None:
        """Return the SQL that replaces one of the parent's operands, or None to keep it.

        If an id column is tested for equality with a number, the literals become strings instead.
        """
        name = normalize_column_name(".".join(operand.get("column_names", ())))
        literals = [node["literal"] for node in operands if "literal" in node]
        has_number = any(literal["kind"] in ("INTEGER", "NUMERIC") for literal in literals)
        has_string = any(literal["kind"] == "STRING" for literal in literals)
        if name and name == self._time_column and not has_number:
            return quote_identifier(_PARSED_TIME_COLUMN)
        if name not in self._text_columns:
            return None
        column = quote_identifier(self._text_columns[name])
        if parent["type"] not in _EQUALITY_TYPES:
            if has_string or any(node["class"] == "CAST" for node in operands):
                return None
            return f"to_number({column}, {duckdb.ConstantExpression(column)})"
        if has_number and name in self._id_columns:  # 7 means the id "7", never "007".
            for literal in literals:
                literal["kind"] = "STRING"
            return None
        return f"to_number_or_nan({column})" if has_number and not has_string else None


def _get_operands(node: SyntaxNode) -> list[SyntaxNode]:
    """Return the operands of a comparison or an arithmetic function, and none for any other node."""
    if node.get("class") in ("COMPARISON", "BETWEEN"):
        return [node[key] for key in ("left", "right", "input", "lower", "upper") if key in node]
    if node.get("type") in _EQUALITY_TYPES:
        return list(node["children"])
    if node.get("function_name") in _ARITHMETIC_FUNCTIONS:
        return [argument["expression"] for argument in node["arguments"]]
    return []
