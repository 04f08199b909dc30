"""Find the header among the first rows of a delimited file or a sheet, and name the columns."""

from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from trailvec.errors import DataError
from trailvec.ingest.readers.batches import RowBatch
from trailvec.settings.column_names import count_recognized_columns, normalize_column_name
from trailvec.settings.log import LogSettings

HEADER_SEARCH_ROWS = 50
"""Rows at the start of a file that may be the header."""
_MIN_RECOGNIZED_NAMES = 2
"""Recognized column names that make a row a candidate header."""
_CONCLUSIVE_RECOGNIZED_NAMES = 3
"""Recognized column names that end the search, since no title row has so many."""


class HeaderMatch(NamedTuple):
    """The row that was chosen as the header.

    Attributes:
        recognized_count: The number of its cells that suggest a role, or 0 if no row has enough.
        width: The number of columns.
        row_index: Its 0-based index.
    """

    recognized_count: int
    width: int
    row_index: int


def find_header(rows: Sequence[Sequence[str]], settings: LogSettings) -> HeaderMatch:
    """Return the row with the most recognized names or, failing that, the first that is over half full.

    Args:
        rows: The first rows, as cells of text.
        settings: Supplies the column names that the user set, which count as recognized.
    """
    rows = rows[:HEADER_SEARCH_ROWS]
    recognized_counts = []
    for row in rows:
        recognized_counts.append(count_recognized_columns(row, settings) if len(row) > 1 else 0)
        if recognized_counts[-1] >= _CONCLUSIVE_RECOGNIZED_NAMES:
            break
    max_count = max(recognized_counts, default=0)
    if max_count >= _MIN_RECOGNIZED_NAMES:
        row_index = recognized_counts.index(max_count)
        return HeaderMatch(max_count, len(rows[row_index]), row_index)
    width = mode([len(row) for row in rows if any(row)] or [0])
    populated_indices = (index for index, row in enumerate(rows) if 2 * count_non_blank_cells(row) > width)
    return HeaderMatch(0, width, next(populated_indices, 0))


def count_non_blank_cells(row: Sequence[str]) -> int:
    """Return the number of cells in `row` that hold more than whitespace."""
    return sum(bool(cell.strip()) for cell in row)


def build_column_names(cells: Sequence[str], source_name: str, settings: LogSettings) -> list[str]:
    """Return a distinct name for each column. A blank or repeated name becomes "column N", from 1.

    Args:
        cells: The header's cells.
        source_name: The file or sheet, for messages.
        settings: Supplies the column names that the user set.

    Raises:
        DataError: A name that suggests a role is repeated.
    """
    names_by_key: dict[str, str] = {}
    for number, cell in enumerate(cells, 1):
        name = cell.strip().strip("\ufeff")
        is_repeated = bool(name) and normalize_column_name(name) in names_by_key
        if is_repeated and count_recognized_columns([name], settings):
            raise DataError(f"{source_name} has two columns named {name!r}. Rename one of them.")
        if is_repeated or not name:
            name = f"column {number}"
        names_by_key[normalize_column_name(name)] = name
    return list(names_by_key.values())


def drop_blank_and_header_rows(batch: RowBatch, header: Sequence[str]) -> RowBatch:
    """Return `batch` without blank rows, and without the copies of `header` in concatenated files."""
    blank_row = [""] * len(header)
    return _drop_equal_rows(_drop_equal_rows(batch, blank_row), header)


def _drop_equal_rows(batch: RowBatch, cells: Sequence[str]) -> RowBatch:
    """Return the batch without the rows that equal `cells`. An empty cell matches null or whitespace."""
    is_match: pa.ChunkedArray | None = None
    for column, cell in zip(batch.table.columns, cells, strict=False):
        if cell:
            is_equal = pc.equal(column, cell).fill_null(False)
        else:
            is_equal = pc.ascii_is_space(column).fill_null(True)
        is_match = is_equal if is_match is None else pc.and_(is_match, is_equal)
        if not pc.any(is_match).as_py():
            return batch
    return batch.filter_rows(pc.invert(is_match))
