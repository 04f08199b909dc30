"""Detect the separator and the header of a CSV or TSV file from its first lines."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from trailvec.ingest.readers.batches import AmbiguousInputError
from trailvec.ingest.readers.header import (
    HEADER_SEARCH_ROWS,
    HeaderMatch,
    build_column_names,
    count_non_blank_cells,
    find_header,
)
from trailvec.settings.log import LogSettings

SUBSTITUTE_SEPARATOR = "\x1f"
"""Replaces a multi-character separator, which neither Arrow nor the csv module supports."""
_SEPARATORS = (",", "\t", ";", "|", "::")
_MIN_ITEM_LIST_WIDTHS = 3
"""Distinct row widths that suggest lists of items."""
_MIN_TABLE_WIDTH_FRACTION = 0.8
"""Fraction of rows with one width at which a file is a table, and not lists of items."""


@dataclass(frozen=True)
class DelimitedLayout:
    """How to parse a delimited file.

    Attributes:
        separator: The field separator, of one or more characters.
        column_names: A distinct name for each field of a data row.
        header: The header's cells as written, or the `columns` setting.
        skipped_line_count: The number of lines before the first data row.
        has_space_after_separator: Whether a space follows every separator.
    """

    separator: str
    column_names: list[str]
    header: list[str]
    skipped_line_count: int
    has_space_after_separator: bool


def detect_layout(prefix: str, file_name: str, settings: LogSettings) -> DelimitedLayout:
    """Return the layout of a delimited file.

    Args:
        prefix: The start of the file's text, without a byte order mark. Its last line may be incomplete.
        file_name: The file's name, for messages.
        settings: Supplies `separator`, `columns` and the column names that the user set.

    Raises:
        AmbiguousInputError: The file has no header, and its lines look like lists of items.
    """
    lines = list(islice(io.StringIO(prefix, newline=""), 2 * HEADER_SEARCH_ROWS))
    if settings.separator:
        candidates = [settings.separator]
    else:
        candidates = [candidate for candidate in _SEPARATORS if candidate in prefix]
    # Each line is split separately, so that an unbalanced quote in a title cannot hide the header.
    rows_by_separator = {
        candidate: [_split_line(line, candidate) for line in lines] for candidate in candidates or [","]
    }
    headers = {candidate: find_header(rows, settings) for candidate, rows in rows_by_separator.items()}

    def score_separator(candidate: str) -> tuple[bool, int, int]:
        match = headers[candidate]
        return match.width == len(settings.columns), match.recognized_count, match.width

    separator = max(headers, key=score_separator)
    rows = rows_by_separator[separator]
    header_match = headers[separator]
    if not settings.separator and not header_match.recognized_count:
        space_rows = [_split_line(line, " ") for line in lines]
        space_match = find_header(space_rows, settings)
        if _is_space_separated(space_rows, space_match, header_match, settings):
            separator, rows, header_match = " ", space_rows, space_match
    if not (header_match.recognized_count or settings.columns or settings.item):
        _reject_item_lists(file_name, rows if candidates else [line.split() for line in lines])
    if settings.columns:
        header = list(settings.columns)
        skipped_line_count = 0
    else:
        header = rows[header_match.row_index]
        skipped_line_count = header_match.row_index + 1
    data_rows = [row for row in rows[skipped_line_count:] if any(map(str.strip, row))]
    return DelimitedLayout(
        separator=separator,
        column_names=build_column_names(_align_trailing_separator(header, data_rows), file_name, settings),
        header=header,
        skipped_line_count=skipped_line_count,
        has_space_after_separator=_has_space_after(separator, lines[skipped_line_count:], data_rows),
    )


def _split_line(line: str, separator: str) -> list[str]:
    delimiter = separator if len(separator) == 1 else SUBSTITUTE_SEPARATOR
    return next(csv.reader([line.replace(separator, delimiter)], delimiter=delimiter), [])


def _is_space_separated(
    rows: list[list[str]], match: HeaderMatch, best_other_match: HeaderMatch, settings: LogSettings
) -> bool:
    """Return whether splitting at spaces gives known column names, and rows with that many fields.

    Spaces also occur within names and values, so they are tried only after the other separators.
    """
    if settings.columns:
        return match.width == len(settings.columns) != best_other_match.width
    if any(separator in name for name in rows[match.row_index] for separator in _SEPARATORS):
        return False
    widths = [len(row) for row in rows[match.row_index + 1 :] if row]
    has_uniform_rows = widths.count(match.width) >= _MIN_TABLE_WIDTH_FRACTION * max(len(widths), 1)
    return match.recognized_count > 0 and has_uniform_rows


def _align_trailing_separator(header: list[str], data_rows: list[list[str]]) -> list[str]:
    """Return the header at the data rows' width, where only one of the two ends in a separator."""
    if not data_rows:
        return header
    complete_rows = data_rows[:-1] or data_rows
    if all(len(row) == len(header) + 1 and not row[-1].strip() for row in complete_rows):
        return [*header, ""]
    if not header[-1].strip() and all(len(row) < len(header) for row in data_rows):
        return header[:-1]
    return header


def _has_space_after(separator: str, data_lines: list[str], data_rows: list[list[str]]) -> bool:
    """Return whether whitespace follows every separator outside quotes."""
    complete_lines = data_lines[:-1] or data_lines
    unquoted_text = re.sub(r'"[^"]*"', " ", "".join(complete_lines))
    return (
        f"{separator} " in unquoted_text
        and not re.search(rf"{re.escape(separator)}\S", unquoted_text)
        and any(cell.startswith(" ") for row in data_rows for cell in row[1:])
    )


def _reject_item_lists(file_name: str, rows: list[list[str]]) -> None:
    """Raise AmbiguousInputError if the rows vary in width, and a first cell recurs in a later column."""
    row_counts_by_width = Counter(width for width in map(count_non_blank_cells, rows) if width)
    if len(row_counts_by_width) < _MIN_ITEM_LIST_WIDTHS:
        return
    if max(row_counts_by_width.values()) >= _MIN_TABLE_WIDTH_FRACTION * row_counts_by_width.total():
        return
    # A list ends at its last item, whereas a sparse table has empty cells between its values.
    rows_with_gaps = [row for row in rows if not all(row[: count_non_blank_cells(row)])]
    if len(rows_with_gaps) > len(rows) / 2:
        return
    later_cells = {cell for row in rows for cell in row[1:]}
    if any(row[0] in later_cells for row in rows if row):
        raise AmbiguousInputError(
            f"{file_name} has no header, and each line seems to list items. Give --preset baskets, or "
            "--preset sequences if their order matters.",
            {"preset": "baskets"},
        )
