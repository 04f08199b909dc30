"""Rules that select rows by a pattern in one column, and the patterns of flags."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.ragged import BoolArray
from trailvec.ingest.readers.conversion import cast_to_text, to_contiguous_array

EXPONENT_PATTERN = r"(e[+-]?\d+)?"
"""The optional end of a number, as in NumPy's 1.0e+00."""
POSITIVE_VALUE_PATTERN = rf"^\s*(\+?[0.,]*[1-9]\d*([.,]\d*)?{EXPONENT_PATTERN}|t|true|y|yes|x)\s*$"
"""A flag that is set, or a number above zero."""
ZERO_VALUE_PATTERN = rf"^\s*(0+([.,]0*)?{EXPONENT_PATTERN}|f|false|n|no)\s*$"
"""A flag that is not set, or the number zero."""
NEGATIVE_VALUE_PATTERN = r"^\s*[-\x{2212}][0.,]*[1-9]"
"""A number below zero."""
MIN_VALID_CELL_FRACTION = 0.95
"""The fraction of a column's cells that must be flags or numbers, which allows for a few such as #VALUE!."""


class ValueRule(NamedTuple):
    """Selects the rows whose value in `column` matches the regex `value_pattern`, in any case."""

    column: str
    value_pattern: str

    def mask_values(self, values: pa.Array) -> BoolArray:
        """Return whether each of `values` matches. Each distinct value is matched once."""
        distinct_values = pc.unique(values)
        texts = cast_to_text(distinct_values, self.column, is_id=False)
        is_match = pc.match_substring_regex(texts, self.value_pattern, ignore_case=True)
        return np.asarray(pc.is_in(values, distinct_values.filter(is_match)), bool)


def mask_matching_rows(table: pa.Table, rules: Iterable[ValueRule]) -> BoolArray:
    """Return whether each row of `table` matches any of `rules`; shape (len(table),)."""
    is_match = np.zeros(len(table), bool)
    for rule in rules:
        if has_scalar_column(table, rule.column):
            is_match |= rule.mask_values(to_contiguous_array(table[rule.column]))
    return is_match


def has_scalar_column(table: pa.Table, name: str) -> bool:
    """Return whether `table` has the column `name`, with a type that is not nested."""
    index = table.schema.get_field_index(name)
    return index >= 0 and not pa.types.is_nested(table.schema.field(index).type)
