"""Compute the amount of each purchase from a column or SQL expression of the log."""

import re
from dataclasses import dataclass, replace

import numpy as np

from trailvec import sql
from trailvec.data.ragged import BoolArray, FloatArray
from trailvec.errors import DataError
from trailvec.ingest.normalization.where_filter import evaluate_number
from trailvec.ingest.readers.forward_fill import ForwardFillSpec
from trailvec.ingest.readers.log_reader import LogChunk
from trailvec.ingest.schema_inference.log_schema import LogSchema, is_field_of
from trailvec.settings.column_names import normalize_column_name
from trailvec.utils.databases import quote_identifier

_IDENTIFIER_PATTERN = re.compile(r'"([^"]+)"|([^\W\d][\w.]*)')


@dataclass(frozen=True)
class RevenueExpression:
    """The amount of a purchase.

    Attributes:
        text: The SQL expression.
        identifiers: The normalized names in it, which include its columns.
        nested_columns: The nested fields that it reads, as dotted paths.
        is_per_item: Whether it reads a field of the row's list of items. Otherwise a row that lists several
            items has one amount.
    """

    text: str
    identifiers: frozenset[str]
    nested_columns: tuple[str, ...]
    is_per_item: bool

    @classmethod
    def from_text(cls, text: str, column_names: list[str], schema: LogSchema) -> RevenueExpression:
        """Return the expression in text, or the column that it names, for a log with these columns."""
        if normalize_column_name(text) in map(normalize_column_name, column_names):
            text = quote_identifier(text)
        nested_columns = []

        def quote_nested_field(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if not any(is_field_of(name, column_name) for column_name in column_names):
                return match[0]
            nested_columns.append(name)
            return quote_identifier(name)

        text = _IDENTIFIER_PATTERN.sub(quote_nested_field, text)
        identifiers = frozenset(
            normalize_column_name(match[1] or match[2]) for match in _IDENTIFIER_PATTERN.finditer(text)
        )
        item_column = schema.list_fallback_columns.get("item", schema.roles["item"])
        item_list = item_column.rpartition(".")[0]
        is_per_item = any(is_field_of(name, item_list) for name in nested_columns)
        return cls(text, identifiers, tuple(nested_columns), is_per_item)

    def exclude_from_fill(self, forward_fill: ForwardFillSpec | None) -> ForwardFillSpec | None:
        """Return forward_fill without this expression's columns, so that an order's total counts once."""
        if forward_fill is None:
            return None
        fields = [name for name in forward_fill.fields if normalize_column_name(name) not in self.identifiers]
        return replace(forward_fill, fields=tuple(fields))

    def evaluate_rows(
        self, connection: sql.DuckDBConnection, chunk: LogChunk, is_purchase: BoolArray
    ) -> FloatArray:
        """Return each row's amount, which is 0 if it is blank or the row is no purchase; float64.

        Args:
            connection: Runs the expression.
            chunk: Flattened rows, with one item in each.
            is_purchase: Whether each row has a purchase's event type.

        Raises:
            SettingsError: The expression is invalid, or a value is not a number.
            DataError: An amount is infinite.
        """
        is_counted = is_purchase
        if not self.is_per_item:
            is_counted = is_purchase & (np.diff(chunk.row_locations, prepend=-1) != 0)
        amounts = np.zeros(len(is_purchase))
        values = evaluate_number(connection, "revenue", self.text, chunk.table.filter(is_counted))
        amounts[is_counted] = values.fill_null(0).to_numpy()
        if np.isinf(amounts).any():
            raise DataError(f"The revenue {self.text!r} is infinite in some rows. Correct the expression.")
        return np.nan_to_num(amounts)
