"""Parse times in any common format into microseconds since 1970-01-01 UTC."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.data.ragged import FloatArray, IntArray
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.errors import DataError, SettingsError
from trailvec.ingest.readers.conversion import cast_to_text
from trailvec.ingest.timestamps import convert_local_to_utc, to_microseconds
from trailvec.settings.log import MICROSECONDS_PER_EPOCH_UNIT, SECONDS_PER_CALENDAR_UNIT, LogSettings

_MIN_PLAUSIBLE_YEAR = 1980
"""Earlier times are small numbers that were mistaken for epoch times."""
_MIN_PLAUSIBLE_YEAR_WITH_UNIT = 1900
"""Applies where `time_format` names a unit, since such numbers may count from zero."""
_MAX_PLAUSIBLE_YEAR = 2100
_EPOCH_UNIT_BOUNDS = (10**11, 10**14, 10**17)
"""Magnitudes that separate plausible epoch times in seconds, milliseconds, microseconds and nanoseconds."""
_EXCEL_EPOCH_DAY = 25_569
"""Excel's serial number for 1970-01-01."""

# Numbers are clipped to these bounds so that their conversion cannot overflow int64.
_MAX_NUMBER = 9e18
_MIN_NUMBER = -(10**9)
_MAX_EXCEL_DAY = 10**6
_MAX_CALENDAR_SECONDS = 10**10
_MAX_MICROSECONDS = 2**62

_PROBE_ROW_COUNT = 100
"""Leading values that are tested before a method is tried on a whole column."""
_UTC_SUFFIX_PROBE_ROW_COUNT = 9
_UTC_SUFFIXES = (" +0000 UTC", " UTC")
"""As Go and BigQuery print a time in UTC."""

_ISO_PATTERN = r"^(19|20)\d\d-(0[1-9]|1[0-2])-([0-2]\d|3[01])[ T]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?"
_CASTABLE_PATTERNS = (
    rf"{_ISO_PATTERN}$",
    rf"{_ISO_PATTERN}(Z|[+-]\d\d:?\d\d)$",
    r"^(\d{10}|\d{13}|\d{16}|[1-8]\d{18})$",
)
"""Formats that one Arrow cast parses: ISO 8601 without and with an offset, and integer epoch times."""
_NUMERIC_DATE_PATTERN = r"^\D{0,12}\d\d?[-/. ]+\d\d?[-/. ]+\d\d"
_MONTH_PATTERN = r"(?:0?[1-9]|1[0-2])"
_DAY_OVER_12_PATTERN = r"(?:1[3-9]|2\d|3[01])"
_DATE_ORDER_PATTERNS = {
    "day-first": rf"^\D{{0,12}}{_DAY_OVER_12_PATTERN}[-/. ]+{_MONTH_PATTERN}[-/. ]+\d\d",
    "month-first": rf"^\D{{0,12}}{_MONTH_PATTERN}[-/. ]+{_DAY_OVER_12_PATTERN}[-/. ]+\d\d",
}
"""For each date order, the dates that are valid in that order only."""


class _DateOrder(NamedTuple):
    """A key of _DATE_ORDER_PATTERNS, and a value that proves it. Both are empty if the order is unknown."""

    name: str = ""
    example: str = ""


class TimeParser:
    """Parses the times of one log. Threads may share an instance.

    Args:
        connection: Runs the parsing queries.
        settings: Supplies `time_format`, `timezone` and `max_bad_share`.
        scan_times: Starts a pass over the log's whole time column. It is called at most once, to find the
            order of day and month.

    Attributes:
        min_time: The earliest plausible time, in microseconds since the epoch.
        max_time: The latest plausible time.
    """

    def __init__(
        self,
        connection: sql.DuckDBConnection,
        settings: LogSettings,
        scan_times: Callable[[], Iterator[pa.Array]],
    ) -> None:
        self._connection = connection
        self._settings = settings
        self._scan_times = scan_times
        self._format = settings.time_format or ""
        self._date_order: _DateOrder | None = None
        self._date_order_lock = threading.Lock()
        has_unit = self._format in (*MICROSECONDS_PER_EPOCH_UNIT, *SECONDS_PER_CALENDAR_UNIT)
        min_year = _MIN_PLAUSIBLE_YEAR_WITH_UNIT if has_unit else _MIN_PLAUSIBLE_YEAR
        self.min_time = to_microseconds(datetime(min_year, 1, 1, tzinfo=UTC))
        self.max_time = to_microseconds(datetime(_MAX_PLAUSIBLE_YEAR, 1, 1, tzinfo=UTC))

    def parse_times(self, values: pa.Array) -> pa.Array:
        """Return microseconds since the epoch, with null where a value cannot be parsed; int64.

        Args:
            values: Timestamps, dates, numbers or text. A value without an offset is in `timezone`.

        Raises:
            DataError: The order of day and month is ambiguous or inconsistent.
            SettingsError: `time_format` is an invalid pattern.
        """
        if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
            zone = getattr(values.type, "tz", None)
            times = values.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
            return times if zone else self._convert_to_utc(times)
        if "%" in self._format:
            return _parse_distinct_values(values, self._parse_with_pattern)
        times = self._parse_by_cast(values)
        if times is not None:
            return times
        return self._parse_mixed_text(cast_to_text(values, "time", is_id=False))

    def _parse_mixed_text(self, texts: pa.Array) -> pa.Array:
        """Cast the values in the majority format, so that a few odd rows do not make all rows slow."""
        probe = texts[:_UTC_SUFFIX_PROBE_ROW_COUNT]
        utc_suffix = next(
            (suffix for suffix in _UTC_SUFFIXES if pc.ends_with(probe, suffix).true_count), None
        )
        iso_texts = texts
        if utc_suffix:
            iso_texts = pc.replace_substring(texts, utc_suffix, "Z")
            timestamps = _try_casts(iso_texts, pa.timestamp("us", "UTC"))
            if timestamps is not None:
                return self.parse_times(timestamps)
        for pattern in _CASTABLE_PATTERNS:
            if len(_filter_matches(iso_texts[:_PROBE_ROW_COUNT], pattern)) <= _PROBE_ROW_COUNT // 2:
                continue
            is_castable = pc.match_substring_regex(iso_texts, pattern)
            cast_times = self._parse_by_cast(pc.if_else(is_castable, iso_texts, None))
            if cast_times is not None:
                other_texts = pc.if_else(is_castable, None, texts)
                return pc.coalesce(cast_times, _parse_distinct_values(other_texts, self._parse_free_text))
        return _parse_distinct_values(texts, self._parse_free_text)

    def _parse_by_cast(self, values: pa.Array) -> pa.Array | None:
        """Return the times if all values are numbers, or all are in one ISO 8601 form; otherwise None."""
        numbers = _try_casts(values, pa.int64(), pa.float64())
        if numbers is not None and (self._format or not _is_compact_date(numbers)):
            finite_numbers = numbers.fill_null(0).to_numpy()
            finite_numbers = np.where(np.abs(finite_numbers) < _MAX_NUMBER, finite_numbers, 0)
            integers = finite_numbers.astype(np.int64)
            return pc.if_else(
                numbers.is_valid(), self._convert_numbers(integers, finite_numbers - integers), None
            )
        if values.type != pa.string():
            return None
        timestamp_types = (pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC"))
        timestamps = _try_casts(values, *timestamp_types)
        return None if timestamps is None else self.parse_times(timestamps)

    def _parse_with_pattern(self, texts: pa.Array) -> pa.Array:
        """Parse text with the strptime pattern in `time_format`."""
        try:
            result = self._run_query("patterned_times", texts, pattern=self._format)
        except DataError as error:
            raise SettingsError(f"time_format {self._format!r} is not a valid pattern. {error}") from None
        times = result["time"].combine_chunks()
        return times if "%z" in self._format.lower() else self._convert_to_utc(times)

    def _parse_free_text(self, texts: pa.Array) -> pa.Array:
        """Parse text in any format that text_times.sql recognizes, each value independently."""
        result = self._run_query("text_times", texts, date_order=self._resolve_date_order(texts))
        integers, fractions, local_times, utc_offsets = (column.combine_chunks() for column in result.columns)
        numeric_times = self._convert_numbers(
            integers.fill_null(0).to_numpy(), fractions.fill_null(0).to_numpy()
        )
        return pc.coalesce(
            pc.subtract(local_times, utc_offsets),
            self._convert_to_utc(pc.if_else(utc_offsets.is_null(), local_times, None)),
            pc.if_else(integers.is_valid(), numeric_times, None),
        )

    def _convert_numbers(self, integers: IntArray, fractions: FloatArray) -> pa.Array:
        """Return the times of numbers, given as integer and fractional parts, in the unit of `time_format`.

        Excel days and calendar units are local times, rounded to milliseconds.
        """
        integers = np.maximum(integers, _MIN_NUMBER)
        if self._format == "excel":
            days = np.minimum(integers, _MAX_EXCEL_DAY) - _EXCEL_EPOCH_DAY
            milliseconds = np.rint(fractions * MICROSECONDS_PER_DAY / 1000).astype(np.int64)
            return self._convert_to_utc(pa.array(days * MICROSECONDS_PER_DAY + milliseconds * 1000))
        if unit_seconds := SECONDS_PER_CALENDAR_UNIT.get(self._format):
            min_count = -_MAX_CALENDAR_SECONDS // unit_seconds
            max_count = _MAX_CALENDAR_SECONDS // unit_seconds
            unit_counts = np.clip(integers, min_count, max_count) + fractions
            milliseconds = np.rint(unit_counts * unit_seconds * 1000).astype(np.int64)
            return self._convert_to_utc(pa.array(milliseconds * 1000))
        unit_microseconds = self._get_epoch_units(integers)
        multipliers = np.ceil(unit_microseconds).astype(np.int64)
        times = np.minimum(integers, _MAX_MICROSECONDS // multipliers) * multipliers
        times += np.rint(fractions * unit_microseconds).astype(np.int64)
        is_nanoseconds = unit_microseconds < 1
        return pa.array(np.where(is_nanoseconds, integers // 1000, times))

    def _get_epoch_units(self, integers: IntArray) -> FloatArray:
        """Return the microseconds per unit of each epoch time, or a scalar if all have the same unit."""
        if self._format in MICROSECONDS_PER_EPOCH_UNIT:
            return np.array(MICROSECONDS_PER_EPOCH_UNIT[self._format])
        unit_microseconds = np.array(list(MICROSECONDS_PER_EPOCH_UNIT.values()))
        extremes = [integers.min(initial=_MAX_MICROSECONDS), integers.max(initial=0)]
        min_unit_index, max_unit_index = np.searchsorted(_EPOCH_UNIT_BOUNDS, extremes)
        if min_unit_index == max_unit_index:
            return np.array(unit_microseconds[min_unit_index])
        return unit_microseconds[np.searchsorted(_EPOCH_UNIT_BOUNDS, integers)]

    def _convert_to_utc(self, local_times: pa.Array) -> pa.Array:
        return convert_local_to_utc(local_times, self._settings.timezone)

    def _detect_date_order(self) -> _DateOrder:
        """Return the first date order that the log proves. The result is cached."""
        with self._date_order_lock:
            if self._date_order is None:
                text_columns = (column for column in self._scan_times() if column.type == pa.string())
                orders = (order for column in text_columns for order in _iter_date_orders(column))
                self._date_order = next(orders, _DateOrder())
            return self._date_order

    def _resolve_date_order(self, texts: pa.Array) -> str:
        """Return "day-first" or "month-first" for the numeric dates in `texts`, or "" to reject them."""
        if self._format.endswith("-first"):
            return self._format
        dates = _filter_matches(texts, _NUMERIC_DATE_PATTERN)
        if not len(dates):
            return ""
        order = self._detect_date_order()
        for other_order in _iter_date_orders(dates):
            if other_order.name != order.name:
                raise DataError(
                    f"The log has both {order.example!r} and {other_order.example!r}, so the order of day "
                    "and month is inconsistent. Export it in one format, or set time_format to day-first or "
                    "month-first."
                )
        if len(dates) <= self._settings.max_bad_share * len(texts):
            return order.name  # So few dates can be quarantined if their order is unknown.
        if not order.name or (order.name == "day-first" and _can_start_with_year(dates)):
            raise DataError(
                f"Cannot determine the order of day, month and year in times such as {dates[0].as_py()!r}. "
                'Set time_format to day-first, month-first or a pattern such as "%d/%m/%Y %H:%M".'
            )
        return order.name

    def _run_query(self, query_name: str, texts: pa.Array, **parameters: str) -> pa.Table:
        tables = {"time_texts": pa.table({"time_text": texts})}
        return sql.run_query(self._connection, query_name, tables, **parameters)


def _parse_distinct_values(values: pa.Array, parse_texts: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Return the times of `values`, parsing each distinct value once."""
    encoded = cast_to_text(values, "time", is_id=False).dictionary_encode()
    return parse_texts(encoded.dictionary).take(encoded.indices)


def _try_casts(values: pa.Array, *dtypes: pa.DataType) -> pa.Array | None:
    """Return the values as the first type that can hold all of them, or None."""
    probe = values[:_PROBE_ROW_COUNT]
    # A spreadsheet that writes 1.43322E+12 has rounded away the time of day.
    if values.type == pa.string() and len(_filter_matches(probe, r"\d[eE]\+?\d")):
        return None
    for dtype in dtypes:
        with suppress(pa.ArrowException):
            probe.cast(dtype)  # A failing cast of the whole column is slow.
            return values.cast(dtype)
    return None


def _is_compact_date(numbers: pa.Array) -> bool:
    """Return whether the maximum is like 20240131, 202401311200 or 20240131120000.

    Such numbers are implausible as epoch times in every unit.
    """
    maximum = pc.max(numbers).as_py() or 0
    return any(
        _MIN_PLAUSIBLE_YEAR * 10**digits_after_year < maximum < _MAX_PLAUSIBLE_YEAR * 10**digits_after_year
        for digits_after_year in (4, 8, 10)
    )


def _filter_matches(texts: pa.Array, pattern: str) -> pa.Array:
    return texts.filter(pc.match_substring_regex(texts, pattern))


def _iter_date_orders(texts: pa.Array) -> Iterator[_DateOrder]:
    """Yield each date order that some value proves."""
    for name, pattern in _DATE_ORDER_PATTERNS.items():
        matches = _filter_matches(texts, pattern)
        if len(matches):
            yield _DateOrder(name, matches[0].as_py())


def _can_start_with_year(dates: pa.Array) -> bool:
    """Return whether dates with two-digit years may be year-first.

    24-01-15 is as likely in 2024 as in 2015. So is 24/01/15, if its last part varies more than its first.
    """
    parts = pc.extract_regex(dates, r"^\s*(?P<first>\d\d)(?P<separator>[-/.])\d\d?[-/.](?P<last>\d\d)\b")
    first_parts, separators, last_parts = (
        pc.unique(field).to_pylist() for field in parts.drop_null().flatten()
    )
    return "-" in separators or len(last_parts) > len(first_parts)
