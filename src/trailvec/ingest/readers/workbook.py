"""Read spreadsheets. Every sheet whose header matches best is one source."""

import io
import re
import zipfile
import zlib
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from trailvec.errors import DataError
from trailvec.ingest.readers.batches import LogSource, RowBatch, SkippedSource
from trailvec.ingest.readers.conversion import format_cell
from trailvec.ingest.readers.file import CorruptFileError, LogFile
from trailvec.ingest.readers.header import (
    HEADER_SEARCH_ROWS,
    build_column_names,
    drop_blank_and_header_rows,
    find_header,
)
from trailvec.settings.column_names import format_names
from trailvec.settings.log import LogSettings

MAX_CELLS = 100_000_000
"""Cells in a sheet's range. A sheet is loaded as a dense grid, so one distant cell could exhaust memory."""
_DIMENSION_SEARCH_BYTES = 4096

type _CellGrid = list[list[Any]]


def open_workbook(file: LogFile, settings: LogSettings) -> list[LogSource | SkippedSource]:
    """Return an entry for each non-empty sheet. A sheet with fewer recognized columns is skipped.

    Args:
        file: The workbook, which is loaded into memory.
        settings: Supplies `table` (a sheet's name), `columns` and the column names that the user set.
    """
    sheets = _load_sheets(file, settings.table)
    headers = {
        name: find_header([list(map(format_cell, row)) for row in rows[:HEADER_SEARCH_ROWS]], settings)
        for name, rows in sheets.items()
        if rows
    }
    max_recognized_count = max((header.recognized_count for header in headers.values()), default=0)
    sources: list[LogSource | SkippedSource] = []
    for sheet_name, header in headers.items():
        source_name = f"{file.name}, sheet {sheet_name}"
        if header.recognized_count == max_recognized_count:
            batch = _convert_sheet(sheets[sheet_name], header.row_index, source_name, settings)
            sources.append(_build_source(source_name, batch, file.partitions))
        else:
            sources.append(SkippedSource(source_name, "other columns"))
    return sources


def _load_sheets(file: LogFile, requested_name: str | None) -> dict[str, _CellGrid]:
    """Return the cells of the requested sheet, or of every sheet, by the sheet's name."""
    try:
        with file.open() as stream:
            content = stream.read()
        _validate_sheet_sizes(io.BytesIO(content), file.name)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if requested_name and requested_name not in workbook.sheet_names:
            raise DataError(
                f"{file.name} has no sheet {requested_name!r}, only {format_names(workbook.sheet_names)}."
            )
        names = [requested_name] if requested_name else workbook.sheet_names
        return {name: _read_cells(workbook.get_sheet_by_name(name, load_merged_cells=True)) for name in names}
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise CorruptFileError(f"{file.name} cannot be read as a workbook: {error}.") from None


def _validate_sheet_sizes(content: io.BytesIO, file_name: str) -> None:
    """Raise DataError if a sheet of an xlsx file declares a range of more than MAX_CELLS."""
    if not zipfile.is_zipfile(content):
        return
    archive = zipfile.ZipFile(content)
    for member_name in archive.namelist():
        with archive.open(member_name) as member:
            dimension = re.search(
                rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(_DIMENSION_SEARCH_BYTES)
            )
        if dimension is None:
            continue
        last_column, last_row = dimension[1].decode(), dimension[2].decode()
        if _parse_column_number(last_column) * int(last_row) > MAX_CELLS:
            raise DataError(
                f"{file_name} has a sheet that extends to {last_column}{last_row}, past the limit "
                f"of {MAX_CELLS:,} cells. Clear the cells outside the data, or save it as CSV."
            )


def _parse_column_number(letters: str) -> int:
    """Return the 1-based number of a spreadsheet column: 1 for A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = number * 26 + ord(letter) - ord("A") + 1
    return number


def _read_cells(sheet: CalamineSheet) -> _CellGrid:
    """Return the cells from A1. A vertically merged cell, such as an order id, is copied to each row."""
    rows: _CellGrid = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _convert_sheet(rows: _CellGrid, header_index: int, source_name: str, settings: LogSettings) -> RowBatch:
    """Return a sheet's data rows as text, with their spreadsheet row numbers as line numbers."""
    header = list(settings.columns or map(format_cell, rows[header_index]))
    skipped_row_count = 0 if settings.columns else header_index + 1
    column_names = build_column_names(header, source_name, settings)
    if len(column_names) != len(rows[0]):
        raise DataError(f"{source_name} has {len(rows[0])} columns, but columns names {len(column_names)}.")
    data_rows = rows[skipped_row_count:]
    columns = [
        pa.array((format_cell(row[index]) or None for row in data_rows), pa.string())
        for index in range(len(column_names))
    ]
    line_numbers = np.arange(len(data_rows)) + skipped_row_count + 1
    return drop_blank_and_header_rows(RowBatch(pa.table(columns, column_names), line_numbers), header)


def _build_source(name: str, batch: RowBatch, partitions: dict[str, str]) -> LogSource:
    return LogSource(name, batch.table.column_names, lambda: iter([batch]), partitions, is_sheet=True)
