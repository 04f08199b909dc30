"""Split JSON Lines files and JSON arrays into records, each with its line number.

DuckDB parses the records (see `json_parsing`). Its file readers are not used, because they report no line
numbers and discard the text of an invalid line.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv

from trailvec import sql
from trailvec.errors import DataError
from trailvec.ingest.readers.batches import LogSource, RowBatch, UnreadableRow, to_row_batches
from trailvec.ingest.readers.conversion import to_contiguous_array
from trailvec.ingest.readers.file import LogFile
from trailvec.ingest.readers.json_parsing import parse_json_objects
from trailvec.ingest.readers.text import MAX_ROW_BYTES, open_text, read_text_prefix
from trailvec.settings.log import LogSettings

MAX_RECORD_CHARACTERS = 64 * 2**20
"""The longest value in an array or an indented file. It bounds the buffer when a value never ends."""
_LAYOUT_SAMPLE_BYTES = 4096
_VALUE_START = re.compile(r"[^\s,]")

type _RecordSplitter = Callable[[pa.NativeFile], Iterator[RowBatch]]
"""Yields batches whose one column, "line", holds the unparsed text of each record."""


def open_json_lines(file: LogFile, settings: LogSettings) -> list[LogSource]:
    """Return the source of a JSON file, or no source if the file is blank or an empty array.

    Args:
        file: JSON Lines, an array of objects, or consecutive indented objects.
        settings: Supplies `encoding`.
    """
    prefix = read_text_prefix(file, settings, _LAYOUT_SAMPLE_BYTES).lstrip("\ufeff \t\r\n")
    if not prefix or re.fullmatch(r"\[\s*\]\s*", prefix):
        return []
    is_array_or_indented = re.match(r"\[|\{\s*\n", prefix)
    split_records = _split_values if is_array_or_indented else _split_lines
    read_batches = partial(_read_batches, split_records, file, settings)
    column_names = next(read_batches()).table.column_names
    if not column_names:
        raise DataError(
            f"{file.name} is neither JSON Lines nor an array of objects in {settings.encoding}. "
            "Save it with one object for each row, or name its encoding."
        )
    return [LogSource(file.name, column_names, read_batches, file.partitions)]


def _read_batches(split_records: _RecordSplitter, file: LogFile, settings: LogSettings) -> Iterator[RowBatch]:
    with open_text(file, settings) as stream, sql.connect_shared_duckdb() as connection:
        for records in split_records(stream):
            table, is_object = parse_json_objects(connection, to_contiguous_array(records.table["line"]))
            invalid = records.filter_rows(~is_object)
            invalid_lines = zip(invalid.line_numbers.tolist(), invalid.table["line"].to_pylist(), strict=True)
            unreadable_rows = [UnreadableRow(line, text) for line, text in invalid_lines if text.strip()]
            # The table is empty if no object has a key.
            line_numbers = records.line_numbers[is_object][: len(table)]
            yield RowBatch(table, line_numbers, unreadable_rows)


def _split_lines(stream: pa.NativeFile) -> Iterator[RowBatch]:
    """Return batches with one record for each line."""
    # JSON never holds a raw control character, so this delimiter makes each line one field.
    reader = pa.csv.open_csv(
        stream,
        pa.csv.ReadOptions(use_threads=False, block_size=MAX_ROW_BYTES, column_names=["line"]),
        pa.csv.ParseOptions(delimiter="\x01", quote_char=False, ignore_empty_lines=False),
        pa.csv.ConvertOptions(column_types={"line": pa.string()}),
    )
    return to_row_batches(batch for batch in reader if len(batch))


def _split_values(stream: pa.NativeFile) -> Iterator[RowBatch]:
    """Yield the elements of a top-level array, or consecutive top-level values, one block at a time."""
    reader = io.TextIOWrapper(stream, "utf-8")
    decoder = json.JSONDecoder(strict=False, parse_int=str)
    buffer = reader.read(MAX_ROW_BYTES).removeprefix("\ufeff")
    position = len(buffer) - len(buffer.lstrip())  # The first character that is not consumed.
    terminator = ""
    if buffer[position] == "[":
        terminator = "]"
        position += 1
    line, line_position = 1, 0  # `line` is the line number of buffer[line_position].
    record_number = 0
    while True:
        # The buffer at least doubles while a value is incomplete, which keeps decoding linear.
        block = reader.read(max(MAX_ROW_BYTES, len(buffer) - position))
        line += buffer.count("\n", line_position, position)
        buffer = buffer[position:] + block
        position = line_position = 0
        records, line_numbers = [], []
        with suppress(ValueError, RecursionError):  # The last value is incomplete, or the array ends.
            while match := _VALUE_START.search(buffer, position):
                start = match.start()
                _, position = decoder.raw_decode(buffer, start)
                line += buffer.count("\n", line_position, start)
                line_position = start
                # Values that share a line get consecutive numbers, so that every row's number is distinct.
                record_number = max(line, record_number + 1)
                records.append(buffer[start:position])
                line_numbers.append(record_number)
        if records:
            yield RowBatch(pa.table({"line": records}), np.array(line_numbers))
        if not block and buffer[position:].strip() == terminator:
            return
        if not block or len(buffer) - position > MAX_RECORD_CHARACTERS:
            # LogFile.open translates this into a CorruptFileError that names the file.
            raise pa.ArrowInvalid(
                f"no complete JSON value follows line {line}, "
                f"within the limit of {MAX_RECORD_CHARACTERS >> 20} MB"
            )
