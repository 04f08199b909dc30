"""Detect and fill exports that write an order's or a product's fields only on the first of its rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.ragged import BoolArray
from trailvec.ingest.readers.conversion import to_contiguous_array
from trailvec.ingest.readers.log_reader import LogChunk

_MIN_MULTI_ROW_GROUPS = 3
"""Groups of two or more rows that are needed to detect the layout."""
_MIN_GROUPS_FOR_ONE_FIELD = 9
"""Multi-row groups at which one field is enough evidence beside a repeated key. Fewer need two fields."""
_MIN_DISTINCT_KEY_FRACTION = 0.99
"""Distinct keys per group. A column whose values recur in separate runs of rows is not a key."""
_MIN_FIRST_ROW_FILL_RATE = 0.9
"""Fraction of first rows on which a field must have a value to count as evidence."""


@dataclass(frozen=True)
class ForwardFillSpec:
    """How to copy the values on each group's first row to its other rows.

    Attributes:
        key_column: The column that identifies a group of consecutive rows.
        fields: The columns to fill.
        is_key_on_first_row_only: Whether a group continues while the key is empty, instead of unchanged.
    """

    key_column: str
    fields: tuple[str, ...]
    is_key_on_first_row_only: bool

    def fill_chunks(self, chunks: Iterable[LogChunk]) -> Iterator[LogChunk]:
        """Yield the filled `chunks`. A group may continue from one chunk into the next."""
        previous_row = None
        for table, row_locations in chunks:
            if previous_row is not None and previous_row.schema == table.schema:
                table = self.fill_table(pa.concat_tables([previous_row, table]))[1:]
            else:
                table = self.fill_table(table)
            previous_row = table[-1:]
            yield LogChunk(table, row_locations)

    def fill_table(self, table: pa.Table) -> pa.Table:
        """Return `table` with each empty value of `fields` taken from the first row of its group."""
        row_indices = np.arange(len(table))
        is_group_start = _mask_group_starts(table[self.key_column], self.is_key_on_first_row_only)
        first_row_indices = np.maximum.accumulate(np.where(is_group_start, row_indices, 0))
        for name in self.fields:
            if name not in table.column_names:
                continue
            values = to_contiguous_array(table[name])
            if values.type != pa.null():
                source_indices = np.where(_mask_non_empty(values), row_indices, first_row_indices)
                table = table.set_column(table.column_names.index(name), name, values.take(source_indices))
        return table


def detect_forward_fill(
    table: pa.Table, repeated_keys: Iterable[str], first_row_keys: Iterable[str]
) -> ForwardFillSpec | None:
    """Return the first layout in which some fields are on nearly all first rows and on no other row.

    Args:
        table: Consecutive rows.
        repeated_keys: Columns to try as a key that is repeated on every row of its group.
        first_row_keys: Columns to try next, as a key that is only on the first row of its group.

    Returns:
        The layout, or None if no candidate key shows one.
    """
    non_empty_masks = {name: _mask_non_empty(table[name]) for name in table.column_names}
    if len(table) < 2 * _MIN_MULTI_ROW_GROUPS or all(mask.all() for mask in non_empty_masks.values()):
        return None
    for keys, is_key_on_first_row_only in ((repeated_keys, False), (first_row_keys, True)):
        for key in keys:
            if spec := _match_layout(table, non_empty_masks, key, is_key_on_first_row_only):
                return spec
    return None


def _match_layout(
    table: pa.Table, non_empty_masks: dict[str, BoolArray], key: str, is_key_on_first_row_only: bool
) -> ForwardFillSpec | None:
    """Return the layout with this key column, or None if the rows do not support it."""
    has_key = non_empty_masks[key]
    if pa.types.is_nested(table[key].type) or not has_key[0]:
        return None
    has_empty_keys = not has_key.all()
    if has_empty_keys != is_key_on_first_row_only:
        return None
    is_group_start = _mask_group_starts(table[key], is_key_on_first_row_only)
    is_group_end = np.append(is_group_start[1:], True)
    is_multi_row_start = is_group_start & ~is_group_end
    multi_row_group_count = is_multi_row_start.sum()
    if multi_row_group_count < _MIN_MULTI_ROW_GROUPS:
        return None
    distinct_key_count = pc.count_distinct(to_contiguous_array(table[key])).as_py()
    if distinct_key_count < _MIN_DISTINCT_KEY_FRACTION * is_group_start.sum():
        return None
    fields = tuple(name for name, mask in non_empty_masks.items() if not mask[~is_group_start].any())
    populated_field_count = sum(
        non_empty_masks[name][is_multi_row_start].mean() >= _MIN_FIRST_ROW_FILL_RATE for name in fields
    )
    is_one_field_enough = is_key_on_first_row_only or multi_row_group_count >= _MIN_GROUPS_FOR_ONE_FIELD
    if populated_field_count < (1 if is_one_field_enough else 2):
        return None
    return ForwardFillSpec(key, fields, is_key_on_first_row_only)


def _mask_non_empty(column: pa.Array | pa.ChunkedArray) -> BoolArray:
    """Return whether each value is other than null, NaN and the empty string."""
    values = to_contiguous_array(column)
    if values.type == pa.string():
        return np.asarray(pc.not_equal(values, "").fill_null(False), bool)
    return np.asarray(pc.invert(values.is_null(nan_is_null=True)), bool)


def _mask_group_starts(key_column: pa.ChunkedArray, is_key_on_first_row_only: bool) -> BoolArray:
    """Return whether each row is the first of its group."""
    keys = to_contiguous_array(key_column)
    if is_key_on_first_row_only:
        return _mask_non_empty(keys)
    if keys.type == pa.null():
        return np.ones(len(keys), bool)
    differs_from_previous = pc.not_equal(keys[1:], keys[:-1]).fill_null(True)
    return np.append(True, np.asarray(differs_from_previous, bool))
