"""Find the totals rows that spreadsheets and reports add to a catalogue."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.numbers import parse_numbers
from trailvec.data.ragged import BoolArray
from trailvec.model.catalog.cells import CellValues

_TOTAL_PATTERN = (
    r"(?i)^\W*((grand|sub|overall)[ -]?)?"
    r"(total(s|e|es|t)?|totaal|sum|summe|somme|suma|gesamt(summe|ergebnis)?|razem|итого|合计|合計|总计)"
    r"( (g[eé]n[eé]ral|all|items|products|rows))?(\W+\d[\d,.]*( \pL+)?)?\W*$"
)
"""Matches "Total", "Grand total:" and "Total (20 items)"."""
_MIN_SUMMED_ROWS = 5
"""With fewer rows, one value may equal the sum of the others by chance."""


def mask_totals_rows(attributes: pa.Table, item_ids: pa.Array, labels: pa.Array) -> BoolArray:
    """Return whether each row sums up other rows, and so is not an item.

    Such a row has a word like "Total" as its id and no label. The last row may have the word as either, or
    else have no label and hold the sum of a column.

    Args:
        attributes: The catalogue's other columns, as read.
        item_ids: Each row's id, or null.
        labels: Each row's label, or null.
    """
    # "TOTAL-5" and "SUM 100" are plausible ids, unlike "Total: 5".
    is_code = pc.match_substring_regex(item_ids, r"^\pL+[-_ ./]\d+$")
    has_total_id = _to_mask(pc.and_not(pc.match_substring_regex(item_ids, _TOTAL_PATTERN), is_code))
    has_label = _to_mask(pc.match_substring_regex(labels, r"\pL"))
    is_total = has_total_id & ~has_label
    has_total_label = _to_mask(pc.match_substring_regex(labels[-1:], _TOTAL_PATTERN))[0]
    has_count_as_id = item_ids[-1].as_py() in (None, str(len(item_ids) - 1))
    if has_total_id[-1] or (has_total_label and has_count_as_id):
        is_total[-1] = True
    elif has_total_label or (has_label.any() and not has_label[-1]):
        is_total[-1] = any(_ends_with_sum(attributes, name) for name in attributes.column_names)
    return is_total


def _to_mask(values: pa.Array) -> BoolArray:
    return np.array(values.fill_null(False), bool)


def _ends_with_sum(table: pa.Table, name: str) -> bool:
    """Return whether the last cell of a column is a number that equals the sum of the others."""
    if pa.types.is_nested(table[name].type) or not table[name][-1].is_valid:
        return False
    numbers = parse_numbers(CellValues.from_column(table, name).texts, trust_plain=True).values
    addends = numbers[:-1][numbers[:-1] > 0]
    return len(addends) >= _MIN_SUMMED_ROWS and bool(np.isclose(addends.sum(), numbers[-1]))
