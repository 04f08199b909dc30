"""Read text files in which each line lists the items of one basket or session."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched

import numpy as np
import pyarrow as pa

from trailvec.errors import DataError
from trailvec.ingest.readers.batches import LogSource, RowBatch
from trailvec.ingest.readers.file import LogFile
from trailvec.ingest.readers.text import open_text, read_text_prefix
from trailvec.settings.log import LogSettings

ITEM_LIST_PRESETS = {"baskets": "basket", "sequences": "session"}
"""For each preset that selects this reader, the name of the column that identifies a line."""
_SEPARATOR_SAMPLE_BYTES = 65_536
_LINE_BATCH_SIZE = 20_000
_LIST_LITERAL_START_PATTERN = r"\ufeff?\s*([\[({][^\])}\n]*[\])}],?\s*(\n|$)|\[\s*\[)"
"""A first line that is one list in brackets, or the start of a list of lists."""

type _LineReader = Callable[[], Iterator[tuple[int, list[str] | str]]]
"""Yields each line's number, and its items or its list literal."""


def open_item_lists(file: LogFile, settings: LogSettings) -> list[LogSource]:
    """Return a source with a row for each line: an id and a list of items. A blank file has no source.

    Args:
        file: The file.
        settings: Supplies `encoding`, `separator`, and a `preset` that is a key of ITEM_LIST_PRESETS.
    """
    prefix = read_text_prefix(file, settings, _SEPARATOR_SAMPLE_BYTES)
    separator = settings.separator or _detect_separator(prefix)
    if len(separator) > 1:
        raise DataError(f"The preset {settings.preset} needs a separator of one character.")
    if not prefix.strip():
        return []
    read_lines: _LineReader = partial(_iter_item_lists, file, settings, separator)
    if re.match(_LIST_LITERAL_START_PATTERN, prefix):
        read_lines = partial(_iter_list_literals, file, settings)
    column_names = [ITEM_LIST_PRESETS[settings.preset or ""], "item"]
    read_batches = partial(_read_batches, file.name, read_lines, column_names)
    return [LogSource(file.name, column_names, read_batches, file.partitions)]


def _detect_separator(prefix: str) -> str:
    """Return the most frequent punctuation separator, or a space if there is none."""
    separator = max(",\t;|", key=prefix.count)
    return separator if separator in prefix else " "


def _read_batches(file_name: str, read_lines: _LineReader, column_names: list[str]) -> Iterator[RowBatch]:
    for lines in batched(read_lines(), _LINE_BATCH_SIZE, strict=False):
        line_numbers, item_lists = zip(*lines, strict=True)
        line_ids = [f"{file_name}:{line_number}" for line_number in line_numbers]
        yield RowBatch(pa.table([line_ids, item_lists], column_names), np.array(line_numbers))


def _iter_item_lists(file: LogFile, settings: LogSettings, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the items of each line that has an item."""
    with open_text(file, settings) as stream:
        lines = io.TextIOWrapper(stream, "utf-8", newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if items := [cell for cell in row if cell.strip()]:
                    yield reader.line_num, items
        except csv.Error as error:
            raise DataError(f"{file.name}, line {reader.line_num}: {error}. Check its quotes.") from None


def _iter_list_literals(file: LogFile, settings: LogSettings) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each list such as [507, 518]. Schema inference parses such a cell.

    A file is one list on each line, or else one JSON array of lists, which are numbered by position.
    """
    with open_text(file, settings) as stream:
        lines = io.TextIOWrapper(stream, "utf-8-sig")
        if not re.match(r"\ufeff?\s*\[\s*\[", read_text_prefix(file, settings, _SEPARATOR_SAMPLE_BYTES)):
            literals = (line.strip().removesuffix(",") for line in lines)
            yield from ((number, literal) for number, literal in enumerate(literals, 1) if literal)
            return
        try:
            item_lists = json.load(lines)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{file.name} is not a JSON array of lists: {error}. Put one list on each line."
            ) from None
        yield from enumerate(map(json.dumps, item_lists), 1)
