"""Read CSV and TSV files with Arrow. Every field is text, or null if empty, and every row has its line.

DuckDB's `read_csv` is not used because it reports no line number for the rows that it accepts, and reads
neither mixed line endings in strict mode nor most encodings.
"""

import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trailvec.errors import DataError
from trailvec.ingest.readers.batches import LogSource, RowBatch, UnreadableRow
from trailvec.ingest.readers.conversion import replace_empty_text, to_contiguous_array
from trailvec.ingest.readers.delimited_layout import SUBSTITUTE_SEPARATOR, DelimitedLayout, detect_layout
from trailvec.ingest.readers.file import LogFile
from trailvec.ingest.readers.header import drop_blank_and_header_rows
from trailvec.ingest.readers.text import MAX_ROW_BYTES, EncodingError, open_text, read_text_prefix
from trailvec.settings.log import LogSettings

_LAYOUT_SAMPLE_CHARACTERS = 65_536
_MAX_UTF8_CHARACTER_BYTES = 4
_SAMPLE_PREFIX_BYTES = 2 * MAX_ROW_BYTES
"""The text from which a sample's first batch is parsed. A second block marks the first as not final."""
_NUL_SEARCH_CHARACTERS = 100
"""A NUL among this many first characters indicates UTF-16 or binary data."""
_MAX_REGEX_REPEAT_COUNT = 200
"""Larger repeat counts are matched as "at least this many", because RE2 limits a pattern's size."""


def open_delimited(file: LogFile, settings: LogSettings) -> list[LogSource]:
    """Return the source of a delimited file, or no source if the file is blank.

    Args:
        file: The file.
        settings: Supplies `encoding`, `separator`, `columns` and the column names that the user set.
    """
    prefix = read_text_prefix(file, settings, _LAYOUT_SAMPLE_CHARACTERS)
    if not prefix.isascii():
        prefix = read_text_prefix(file, settings, _MAX_UTF8_CHARACTER_BYTES * _LAYOUT_SAMPLE_CHARACTERS)
    prefix = prefix[:_LAYOUT_SAMPLE_CHARACTERS]
    if "\0" in prefix[:_NUL_SEARCH_CHARACTERS]:
        raise EncodingError(file.name, settings.encoding)
    if not prefix.strip("\ufeff \t\r\n"):
        return []
    layout = detect_layout(prefix.removeprefix("\ufeff"), file.name, settings)
    read_batches = partial(_read_batches, file, layout, settings)

    def read_sample() -> Iterator[RowBatch]:
        # Arrow reads and decompresses 32 blocks ahead, and schema inference rarely needs a second one.
        yield from islice(read_batches(_SAMPLE_PREFIX_BYTES), 1)
        yield from islice(read_batches(), 1, None)

    return [LogSource(file.name, layout.column_names, read_batches, file.partitions, read_sample)]


class _SeparatorReplacingStream(io.RawIOBase):
    """A stream in which SUBSTITUTE_SEPARATOR replaces each multi-character separator."""

    def __init__(self, stream: pa.NativeFile, separator: str) -> None:
        self._reader = io.BufferedReader(stream)
        self._separator = separator.encode()
        self._buffer = b""

    @override
    def readable(self) -> bool:
        return True

    @override
    def read(self, size: int = MAX_ROW_BYTES, /) -> bytes:
        if len(self._buffer) < size:
            # Reading to the end of a line keeps a separator from being split between two blocks.
            block = self._reader.read(size) + self._reader.readline(MAX_ROW_BYTES)
            self._buffer += block.replace(self._separator, SUBSTITUTE_SEPARATOR.encode())
        block = self._buffer[:size]
        self._buffer = self._buffer[size:]
        return block


def _read_batches(
    file: LogFile, layout: DelimitedLayout, settings: LogSettings, max_bytes: int | None = None
) -> Iterator[RowBatch]:
    """Yield the rows of the file's text, or of its first `max_bytes` bytes."""
    # Arrow reads ahead, so this queue may hold rows of later tables. A row number ignores quoted newlines.
    pending_invalid_rows: deque[tuple[int, str]] = deque()

    def record_invalid_row(row: pa.csv.InvalidRow) -> str:
        pending_invalid_rows.append((row.number, row.text))
        return "skip"

    with open_text(file, settings) as stream:
        if max_bytes:
            stream = pa.BufferReader(stream.read_buffer(max_bytes))
        if len(layout.separator) > 1:
            stream = pa.PythonFile(_SeparatorReplacingStream(stream, layout.separator), "r")
            layout = replace(layout, separator=SUBSTITUTE_SEPARATOR)
        first_row_number = first_line = layout.skipped_line_count + 1
        for table in _parse_tables(stream, layout, record_invalid_row):
            if not len(table) and not pending_invalid_rows:
                continue
            invalid_rows: dict[int, str] = {}
            while pending_invalid_rows:
                row_number, text = pending_invalid_rows[0]
                row_index = row_number - first_row_number
                if len(table) and row_index > len(table) + len(invalid_rows):
                    break
                invalid_rows[row_index] = text
                pending_invalid_rows.popleft()
            batch, line_count = _assign_line_numbers(table, invalid_rows, first_line, file.name, layout)
            first_row_number += len(table) + len(invalid_rows)
            first_line += line_count
            if layout.has_space_after_separator:
                batch = replace(batch, table=_strip_separator_spaces(table))
            yield drop_blank_and_header_rows(batch, layout.header)


def _parse_tables(
    stream: pa.NativeFile, layout: DelimitedLayout, on_invalid_row: Callable[[pa.csv.InvalidRow], str]
) -> Iterator[pa.Table]:
    """Yield the non-empty tables of valid rows, and then an empty one for any trailing invalid rows."""
    # Empty lines are kept as rows and one thread parses, so that every row's line number is known.
    reader = pa.csv.open_csv(
        stream,
        pa.csv.ReadOptions(
            use_threads=False,
            block_size=MAX_ROW_BYTES,
            skip_rows=layout.skipped_line_count,
            column_names=layout.column_names,
        ),
        pa.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_invalid_row,
        ),
        pa.csv.ConvertOptions(
            column_types=dict.fromkeys(layout.column_names, pa.string()),
            check_utf8=False,
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    yield from (pa.table(batch) for batch in reader if len(batch))
    yield pa.Table.from_batches([], reader.schema)


def _assign_line_numbers(
    table: pa.Table, invalid_rows: dict[int, str], first_line: int, file_name: str, layout: DelimitedLayout
) -> tuple[RowBatch, int]:
    """Return the rows as a batch, and the number of lines that the valid and invalid rows span.

    Args:
        table: The valid rows.
        invalid_rows: The text of each invalid row, by its index among the valid and invalid rows together.
        first_line: The line number of the row at index 0.
        file_name: The file's name, for messages.
        layout: The file's layout.
    """
    line_counts = np.ones(len(table) + len(invalid_rows), np.int64)
    invalid_indices = list(invalid_rows)
    valid_indices = np.delete(np.arange(len(line_counts)), invalid_indices)
    line_counts[invalid_indices] += np.array([text.count("\n") for text in invalid_rows.values()], np.int64)
    multiline_columns = {
        index: to_contiguous_array(column)
        for index, column in enumerate(table.columns)
        if _has_newline(column)
    }
    for column in multiline_columns.values():
        line_counts[valid_indices] += pc.count_substring(column, "\n").fill_null(0).to_numpy()
    start_lines = np.cumsum(line_counts) - line_counts + first_line
    line_numbers = start_lines[valid_indices]
    for column_index, column in multiline_columns.items():
        row_index = _find_unclosed_quote(column, column_index, layout)
        if row_index is not None:
            raise DataError(
                f"{file_name}, line {line_numbers[row_index]}: a quote opens and is not closed, so the rows "
                "after it read as one field. Close or remove it."
            )
    unreadable_rows = [
        UnreadableRow(int(start_lines[row_index]) + line_offset, line)
        for row_index, text in invalid_rows.items()
        for line_offset, line in enumerate(text.split("\n"))
        if line.strip(f" \t\r\x1a{layout.separator}")  # \x1a is the DOS end-of-file mark.
    ]
    return RowBatch(table, line_numbers, unreadable_rows), int(line_counts.sum())


def _strip_separator_spaces(table: pa.Table) -> pa.Table:
    """Remove the space after each separator, and the quotes that the parser kept because of that space."""
    stripped_columns = [
        replace_empty_text(pc.replace_substring_regex(column, '^ (?:"(.*)"$)?', r"\1"))
        for column in table.columns[1:]
    ]
    return pa.table([table.column(0), *stripped_columns], table.column_names)


def _has_newline(column: pa.ChunkedArray) -> bool:
    """Return whether a string column's data buffers contain a newline."""
    return any(b"\n" in chunk.buffers()[2].to_pybytes() for chunk in column.chunks)


def _find_unclosed_quote(column: pa.Array, column_index: int, layout: DelimitedLayout) -> int | None:
    """Return the index of the first value that an unclosed quote extended over other rows, if any.

    Such a value holds the remaining fields of its row, and all rows up to the next quote or the file's end.
    """
    separator = re.escape(layout.separator)
    last_column_index = len(layout.column_names) - 1

    def build_fields_pattern(separator_count: int) -> str:
        repeats = min(separator_count, _MAX_REGEX_REPEAT_COUNT)
        quantifier = f"{{{repeats},}}" if repeats == _MAX_REGEX_REPEAT_COUNT else f"{{{repeats}}}"
        return rf"(?:[^\n{separator}]*{separator}){quantifier}[^\n{separator}]*"

    row_remainder = build_fields_pattern(last_column_index - column_index)
    complete_row = build_fields_pattern(last_column_index)
    row_start = build_fields_pattern(column_index)
    spans_rows = pc.match_substring_regex(
        column, rf"^{row_remainder}\n(?:.*\n)*(?:{complete_row}\s*|{row_start})$"
    )
    # In multi-line prose, a space follows each comma.
    is_not_prose = pc.match_substring_regex(column, rf"\n.*{separator}\S")
    row_index = int(pc.index(pc.and_(spans_rows, is_not_prose), True).as_py())
    return row_index if row_index >= 0 else None
