"""Read a log that has a column for each item, and a flag or a count in each cell, as one basket a row."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.placeholder_ids import ANONYMOUS_IDS
from trailvec.data.ragged import compute_offsets
from trailvec.errors import DataError
from trailvec.ingest.readers.conversion import cast_to_text, to_contiguous_array
from trailvec.ingest.readers.log_reader import LogChunk
from trailvec.ingest.schema_inference.placeholders import replace_placeholders
from trailvec.ingest.schema_inference.unnesting import contains_records
from trailvec.ingest.schema_inference.value_rules import (
    EXPONENT_PATTERN,
    MIN_VALID_CELL_FRACTION,
    POSITIVE_VALUE_PATTERN,
    ZERO_VALUE_PATTERN,
    ValueRule,
    mask_matching_rows,
)
from trailvec.settings.column_names import MATRIX_ITEM_COLUMN, format_names, rank_columns_for_role

ROW_ID_COLUMN = "row number"
"""Identifies the baskets of a matrix that has no column of basket or session ids."""
_MIN_ITEM_COLUMNS = 3
_MIN_ITEM_COLUMNS_BESIDE_UNKNOWN_COLUMNS = 20
"""With fewer flags, a column that has no recognized name may be the item, and the flags its context."""
_MAX_KEY_NAMED_DENSITY = 0.3
"""The fraction of positive cells up to which a column is an item, even with a name such as "basket"."""
_MAX_COUNT_DENSITY = 0.75
"""The fraction of positive cells above which a column of counts is an id or a measure."""
_PROBE_ROW_COUNT = 100
_CELL_PATTERN = rf"^\s*(\d{{1,3}}([.,]\d+)?{EXPONENT_PATTERN}|t|true|y|yes|x|\?)\s*$|{ZERO_VALUE_PATTERN}"
_COUNT_PATTERN = r"^\s*([2-9]|1\d)"
_FLAG_NAME_PATTERN = r"(?i:is|has|was)([_ ]|[A-Z])"
_CELL_TYPE_TESTS = (
    *(pa.types.is_string, pa.types.is_null, pa.types.is_boolean),
    *(pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal),
)
_TOTAL_PATTERN = r"^\s*((grand |sub)?totals?|sum|summe|gesamt|all)\s*:?\s*$"
"""Names the row or the column of a pivot table's totals."""
_KEY_ROLES = ("user", "session", "basket", "time")


@dataclass(frozen=True)
class ItemMatrix:
    """The layout of a log that has a column for each item.

    Attributes:
        other_columns: The columns that are no items, such as the basket's id. Any other column is an item.
        needs_row_ids: Whether none of those identifies baskets or sessions.
    """

    other_columns: tuple[str, ...]
    needs_row_ids: bool

    @property
    def roles(self) -> dict[str, str]:
        """The columns of `collect_items`, by role."""
        return {"item": MATRIX_ITEM_COLUMN} | ({"session": ROW_ID_COLUMN} if self.needs_row_ids else {})

    def collect_items(self, chunk: LogChunk) -> LogChunk:
        """Return the chunk with each row's list of item ids in place of the item columns."""
        table = chunk.table
        item_ids = [name for name in table.column_names if name not in self.other_columns]
        # A label of totals is in the first column, even if that is an item's.
        is_basket = ~mask_matching_rows(table, [ValueRule(table.column_names[0], _TOTAL_PATTERN)])
        rows_by_item = [
            np.flatnonzero(is_basket & mask_matching_rows(table, [ValueRule(name, POSITIVE_VALUE_PATTERN)]))
            for name in item_ids
        ]
        row_indices = np.concatenate([np.empty(0, np.int64), *rows_by_item])
        item_indices = np.repeat(np.arange(len(item_ids)), list(map(len, rows_by_item)))
        items = pa.array(item_ids, pa.string()).take(item_indices[np.argsort(row_indices, kind="stable")])
        offsets = compute_offsets(np.bincount(row_indices, minlength=len(table)))
        columns = {name: table[name] for name in self.other_columns if name in table.column_names}
        columns[MATRIX_ITEM_COLUMN] = pa.ListArray.from_arrays(offsets, items)
        if self.needs_row_ids:
            columns[ROW_ID_COLUMN] = pa.array(chunk.row_locations)
        return LogChunk(pa.table(columns), chunk.row_locations)


def detect_item_matrix(table: pa.Table, configured_roles: dict[str, str]) -> ItemMatrix | None:
    """Return the layout of a log whose first rows are `table`, if it has a column for each item.

    Args:
        table: The first rows, as they were read.
        configured_roles: The columns that settings name. An item of MATRIX_ITEM_COLUMN forces a matrix.

    Raises:
        DataError: A matrix is required, and no column holds flags or counts.
    """
    is_required = configured_roles.get("item") == MATRIX_ITEM_COLUMN
    names = table.column_names
    if not is_required:
        named_columns = rank_columns_for_role("item", names) | rank_columns_for_role("label", names)
        if "item" in configured_roles or not all(_is_item_column(table, name) for name in named_columns):
            return None
    item_columns = {
        name for name in names if name not in configured_roles.values() and _is_item_column(table, name)
    }
    other_columns = [name for name in names if name not in item_columns]
    if is_required and not item_columns:
        raise DataError(
            f"item={MATRIX_ITEM_COLUMN!r} needs columns of flags or counts, unlike {format_names(names)}."
        )
    if not is_required and not _is_matrix(table, item_columns, other_columns):
        return None
    has_basket_ids = any(rank_columns_for_role(role, other_columns) for role in ("session", "basket"))
    return ItemMatrix(tuple(other_columns), needs_row_ids=not has_basket_ids)


def _is_item_column(table: pa.Table, name: str) -> bool:
    """Return whether the column holds flags, or counts that are often zero."""
    if _is_total_name(name) or not any(has_type(table[name].type) for has_type in _CELL_TYPE_TESTS):
        return False
    for values in (table[name][:_PROBE_ROW_COUNT], table[name]):
        texts = replace_placeholders(cast_to_text(values, name, is_id=False), ANONYMOUS_IDS).fill_null("0")
        if ValueRule(name, _CELL_PATTERN).mask_values(texts).mean() < MIN_VALID_CELL_FRACTION:
            return False
    density = mask_matching_rows(table, [ValueRule(name, POSITIVE_VALUE_PATTERN)]).mean()
    if density <= _MAX_KEY_NAMED_DENSITY:
        return True
    is_flag = (~ValueRule(name, _COUNT_PATTERN).mask_values(texts)).mean() >= MIN_VALID_CELL_FRACTION
    return bool(is_flag or density <= _MAX_COUNT_DENSITY) and not _has_key_name(name)


def _is_matrix(table: pa.Table, item_columns: set[str], other_columns: list[str]) -> bool:
    """Return whether there are enough item columns, and none of `other_columns` may hold the item instead."""
    used_item_count = sum(
        not re.match(_FLAG_NAME_PATTERN, name)
        and mask_matching_rows(table, [ValueRule(name, POSITIVE_VALUE_PATTERN)]).any()
        for name in item_columns
    )
    if used_item_count < _MIN_ITEM_COLUMNS:
        return False
    unknown_columns = [
        to_contiguous_array(table[name])
        for name in other_columns
        if not _has_key_name(name) and not _is_total_name(name)
    ]
    if any(pa.types.is_nested(values.type) or contains_records(values) for values in unknown_columns):
        return False
    is_row_id_only = len(unknown_columns) == 1 and len(pc.unique(unknown_columns[0])) == len(table)
    return bool(
        not unknown_columns or is_row_id_only or used_item_count >= _MIN_ITEM_COLUMNS_BESIDE_UNKNOWN_COLUMNS
    )


def _is_total_name(name: str) -> bool:
    return re.match(_TOTAL_PATTERN, name, re.IGNORECASE) is not None


def _has_key_name(name: str) -> bool:
    return any(rank_columns_for_role(role, [name]) for role in _KEY_ROLES)
