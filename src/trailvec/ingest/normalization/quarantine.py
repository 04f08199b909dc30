"""Detect implausible days, write invalid rows to a quarantine file, and enforce max_bad_share."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.errors import DataError
from trailvec.ingest.readers.batches import UnreadableRow
from trailvec.ingest.readers.conversion import cast_to_text
from trailvec.ingest.readers.log_reader import LINE_NUMBER_BITS, LogChunk, LogReader
from trailvec.ingest.report import RowSample
from trailvec.ingest.timestamps import to_microseconds
from trailvec.utils.filesystem import PRIVATE_FILE_MODE
from trailvec.utils.store import QUARANTINE_FILE

OUTLIER_GAP_DAYS = 365
"""A gap longer than this separates outliers from the rest of the log."""
MAX_OUTLIER_FRACTION = 0.01
"""The largest fraction of rows beyond such a gap that counts as outliers."""
FUTURE_GAP_DAYS = 7
"""A gap longer than this separates rows dated in the future from a log that is mostly in the past."""
SAMPLE_BATCH_SIZE = 10_000
"""Rows converted to Python objects at a time."""
_LOCATION_COLUMN = "\0row_location"
_REMEDIES = {
    "unreadable": "Check the quoting, or set separator or columns",
    "unreadable_time": "Check the time column, or set time_format",
    "implausible_time": "Check the time column, or set time_format: --time-format days, seconds or excel",
}


class Quarantine:
    """A JSON Lines file of invalid rows, which only its owner can read since rows hold user ids.

    Attributes:
        path: The file. `close` deletes it if it is empty.
        counts: The number of rows for each drop reason.
        samples: The first row for each drop reason.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / QUARANTINE_FILE
        self.counts: Counter[str] = Counter()
        self.samples: dict[str, RowSample] = {}
        self.path.unlink(missing_ok=True)
        self.path.touch(PRIVATE_FILE_MODE)
        self._file = self.path.open("w", encoding="utf-8")

    def add_rows(self, reason: str, rows: Iterable[RowSample]) -> None:
        """Write and count rows that are dropped for `reason`, a key of DROP_REASONS."""
        for row in rows:
            self.counts[reason] += 1
            self.samples.setdefault(reason, row)
            self._file.write(json.dumps({"reason": reason, **row.model_dump()}, ensure_ascii=False) + "\n")

    def add_unreadable_row(self, source_name: str, row: UnreadableRow) -> None:
        """Write and count a row that the reader of source_name could not parse."""
        self.add_rows("unreadable", [RowSample(file=source_name, line=row.line, text=row.text)])

    def close(self) -> None:
        """Close the file, and delete it if no row was added."""
        self._file.close()
        if not self.counts:
            self.path.unlink()

    def validate_bad_row_fraction(self, row_count: int, max_bad_share: float) -> None:
        """Raise DataError if the quarantined rows exceed max_bad_share, or are the whole log.

        Args:
            row_count: The number of rows read, quarantined ones included.
            max_bad_share: The largest allowed fraction. Unless it is 0, one bad row is allowed in a log of
                any size, since a truncated last line is common.
        """
        bad_count = self.counts.total()
        max_bad_count = max(max_bad_share * row_count, 1) if max_bad_share else 0
        if bad_count > max_bad_count or 0 < bad_count == row_count:
            reason = self.counts.most_common(1)[0][0]
            raise DataError(
                f"{bad_count:,} of {row_count:,} rows cannot be used, which is more than max_bad_share "
                f"({max_bad_share:g}). Most are {reason.replace('_', ' ')}, such as {self.samples[reason]}. "
                f"{_REMEDIES[reason]}."
            )

    def validate_lost_row_fraction(self, row_count: int, max_bad_share: float, log: LogReader) -> None:
        """Raise DataError if the rows lost in corrupt files and the quarantined rows exceed max_bad_share.

        Args:
            row_count: The number of rows read, quarantined ones included.
            max_bad_share: The largest allowed fraction, from 0 to 1.
            log: The log, read to its end.
        """
        bad_fraction = log.lost_fraction + (1 - log.lost_fraction) * self.counts.total() / row_count
        if log.corrupt_files and bad_fraction > max_bad_share:
            raise DataError(
                f"{min(log.corrupt_files)} is truncated or corrupt. An estimated {bad_fraction:.1%} of the "
                f"log's rows cannot be used, which is more than max_bad_share ({max_bad_share:g}). "
                "Restore or remove the file, or raise max_bad_share."
            )


def iter_row_samples(chunk: LogChunk, source_names: list[str]) -> Iterator[RowSample]:
    """Yield each row of the chunk as text, such as "user=u1, item=a", with its source's name and its line."""
    # A time beyond the year 9999 has no Python form.
    columns = [
        _format_times(column, name) if _is_time_type(column.type) else column
        for name, column in zip(chunk.table.column_names, chunk.table.columns, strict=True)
    ]
    table = pa.table([*columns, chunk.row_locations], [*chunk.table.column_names, _LOCATION_COLUMN])
    for batch in table.to_batches(SAMPLE_BATCH_SIZE):
        for row in batch.to_pylist():
            source_index, line = divmod(row.pop(_LOCATION_COLUMN), 1 << LINE_NUMBER_BITS)
            text = ", ".join(f"{name}={value}" for name, value in row.items() if value is not None)
            yield RowSample(file=source_names[source_index], line=line, text=text)


def _format_times(times: pa.ChunkedArray, name: str) -> pa.Array:
    """Return the times of the column `name` as text, without a fraction of zero."""
    return pc.replace_substring_regex(cast_to_text(times, name), r"\.0+(Z?)$", r"\1")


def _is_time_type(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(dtype) or pa.types.is_date(dtype))


def find_plausible_day_range(rows_by_day: Counter[int]) -> tuple[int, int]:
    """Return the log's first and last day, ignoring outliers and days in the future; (0, 0) if it has none.

    Args:
        rows_by_day: The row count of each day, in days since 1970-01-01.
    """
    if not rows_by_day:
        return 0, 0
    days = np.array(sorted(rows_by_day))
    row_counts = np.array([rows_by_day[day] for day in days])
    total_count = row_counts.sum()
    max_outlier_count = MAX_OUTLIER_FRACTION * total_count
    tomorrow = to_microseconds(datetime.now(UTC)) // MICROSECONDS_PER_DAY + 1

    # The arrays below have one element for each pair of consecutive days.
    earlier_days, later_days = days[:-1], days[1:]
    gaps = later_days - earlier_days
    counts_before = np.cumsum(row_counts)[:-1]
    follows_outliers = (gaps > OUTLIER_GAP_DAYS) & (counts_before <= max_outlier_count)
    precedes_outliers = (gaps > OUTLIER_GAP_DAYS) & (total_count - counts_before <= max_outlier_count)
    spans_present = (earlier_days <= tomorrow) & (later_days > tomorrow)
    precedes_future = spans_present & (gaps > FUTURE_GAP_DAYS) & (counts_before > total_count / 2)
    first_day = later_days[follows_outliers].max(initial=days[0])
    last_day = earlier_days[precedes_outliers | precedes_future].min(initial=days[-1])
    return int(first_day), int(last_day)
