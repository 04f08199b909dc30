"""The types that every reader returns: sources, and the batches of rows that they yield."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from trailvec.data.ragged import BoolArray, IntArray
from trailvec.errors import DataError

if TYPE_CHECKING:
    from trailvec.ingest.readers.database import DatabaseRelation

ROW_BATCH_SIZE = 131_072
"""Rows in one batch of a typed source."""
SAMPLE_ROW_COUNT = 20_000
"""Rows that schema inference reads from the start of a source."""


class AmbiguousInputError(DataError):
    """The input has several interpretations, and a setting must select one.

    Args:
        message: What is ambiguous, and which setting resolves it.
        settings: Setting values that resolve it, if any are known. Stored as `suggested_settings`.
    """

    def __init__(self, message: str, settings: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.suggested_settings = settings or {}


class UnreadableRow(NamedTuple):
    """A line that cannot be split into its source's columns: its 1-based number and its raw text."""

    line: int
    text: str


@dataclass(frozen=True)
class RowBatch:
    """Consecutive rows of one source.

    Attributes:
        table: The rows that were parsed.
        line_numbers: The 1-based line on which each row starts; int64, shape (len(table),).
        unreadable_rows: The lines in the same range that could not be parsed.
    """

    table: pa.Table
    line_numbers: IntArray
    unreadable_rows: Sequence[UnreadableRow] = ()

    @classmethod
    def from_unreadable_rows(cls, unreadable_rows: Sequence[UnreadableRow]) -> RowBatch:
        """Return a batch that holds `unreadable_rows` and no parsed row."""
        return cls(pa.table({}), np.empty(0, np.int64), unreadable_rows)

    def filter_rows(self, mask: BoolArray | pa.ChunkedArray) -> RowBatch:
        """Return the rows where the boolean `mask` is true, with all of the unreadable rows."""
        return RowBatch(self.table.filter(mask), self.line_numbers[np.asarray(mask)], self.unreadable_rows)


@dataclass(frozen=True)
class LogSource:
    """One file, sheet, table or query, which can be read more than once.

    Attributes:
        name: The name to show in messages, without credentials.
        columns: Column names, without partition keys.
        read_batches: Starts a new pass over all rows.
        partitions: Constant columns, from `key=value` directories.
        read_sample: Starts a pass that may end early. Set where a full pass is expensive to start.
        database: The relation behind a database source, to which a time window can be pushed down.
        is_sheet: Whether the source is a workbook's sheet.
    """

    name: str
    columns: Sequence[str]
    read_batches: Callable[[], Iterator[RowBatch]]
    partitions: dict[str, str] = field(default_factory=dict)
    read_sample: Callable[[], Iterator[RowBatch]] | None = None
    database: DatabaseRelation | None = None
    is_sheet: bool = False


class SkippedSource(NamedTuple):
    """A file or a sheet that is not read, and the reason that the ingestion report gives."""

    name: str
    reason: str


def to_row_batches(tables: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[RowBatch]:
    """Yield a batch for each of `tables`, with 1-based row numbers as its line numbers."""
    row_count = 0
    for table in tables:
        yield RowBatch(pa.table(table), np.arange(len(table)) + row_count + 1)
        row_count += len(table)
