"""Statistics of each column over a sample of the log's rows, from which the columns' roles are inferred."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.data.placeholder_ids import ANONYMOUS_IDS
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.errors import DataError
from trailvec.ingest.readers.conversion import cast_to_text, is_list_type, to_contiguous_array
from trailvec.ingest.schema_inference.placeholders import replace_placeholders
from trailvec.ingest.time_parsing import TimeParser
from trailvec.settings.log import LogSettings

MIN_PROFILE_ROWS = 20
"""Fewer rows than this give no evidence about how values repeat."""
_TIME_SAMPLE_ROWS = 2000
"""Leading rows whose values are parsed as times."""
_LEADING_ROW_COUNT = 200
_MIN_DEPENDENCY_REPEATS = 10
"""Repeated values of a determinant that are needed to test a functional dependency."""
_MAX_REPEATS_PER_VALUE = 4
"""Caps the violation rate's denominator, so that a few frequent values cannot dilute the violations."""
_MAX_VIOLATION_RATE = 0.05
"""Below this violation rate a dependency holds. It allows for a few renamed items."""
_MIN_COUNTER_STEP_FRACTION = 0.9
"""Fraction of consecutive values that must follow a counter's pattern."""
_MAX_FIRST_LINE_NUMBER = 10
"""Order lines are numbered 0, 1, 2 or 1, 2, 3, or in steps as large as 10, 20, 30."""
_MAX_MIDNIGHT_OFFSETS = 2
"""Distinct UTC times of day among dates without a time: local midnight, with and without daylight saving."""
_MICROSECONDS_PER_HALF_HOUR = MICROSECONDS_PER_DAY // 48
_MAX_DATE_DIFFERENCE_MICROSECONDS = 2 * MICROSECONDS_PER_DAY
"""Two columns describe the same event if they are this close, which allows for a date in any time zone."""
_MIN_DATE_MATCH_FRACTION = 0.8
_NUMERIC_DATE_PATTERN = r"^\s*\d\d?[-/. ]\d\d?[-/. ]"
"""The start of a date whose day and month are numbers, in either order."""


class ColumnProfile:
    """A sample of a log. Unless a method says otherwise, it treats ANONYMOUS_IDS as null.

    Every `name` parameter is a column's name. A column that a table lacks is null there.

    Args:
        connection: Runs the queries that parse times.
        tables: The sampled rows, with nested columns flattened. Their columns may differ.
        settings: Supplies the settings for parsing times.

    Attributes:
        column_names: The columns of all tables, in order of first appearance.
        row_count: The number of rows in all tables.
    """

    def __init__(
        self, connection: sql.DuckDBConnection, tables: Sequence[pa.Table], settings: LogSettings
    ) -> None:
        self._connection = connection
        self._tables = tables
        self._settings = settings
        self.column_names = list(dict.fromkeys(name for table in tables for name in table.column_names))
        self.row_count = sum(map(len, tables))
        self._text_cache: dict[str, pa.Array] = {}
        self._time_cache: dict[str, pa.Array] = {}

    def get_raw_text(self, name: str) -> pa.Array:
        """Return the column as text, with its placeholders; shape (row_count,).

        A list is joined with commas, and a value that has no text form is null.
        """
        return pa.concat_arrays([_extract_text(table, name) for table in self._tables])

    def get_text(self, name: str) -> pa.Array:
        """Return the column as text, with null for each placeholder; shape (row_count,)."""
        if name not in self._text_cache:
            self._text_cache[name] = replace_placeholders(self.get_raw_text(name), ANONYMOUS_IDS)
        return self._text_cache[name]

    def is_list_column(self, name: str) -> bool:
        """Return whether the column has a list type in any table."""
        return any(is_list_type(table[name].type) for table in self._tables if name in table.column_names)

    def count_non_null(self, *names: str) -> int:
        """Return the number of rows that have a value in every column of `names`."""
        return len(self._select_complete_rows(names))

    def count_distinct(self, *names: str) -> int:
        """Return the number of distinct combinations among the rows that have every column of `names`."""
        rows = self._select_complete_rows(names)
        return len(rows.group_by(rows.column_names, use_threads=False).aggregate([]))

    def count_distinct_within(self, name: str, other_name: str) -> int:
        """Return the number of distinct values among the rows that also have a value in `other_name`."""
        return len(pc.unique(self._select_complete_rows((name, other_name)).column(0)))

    def count_repeats(self, name: str) -> int:
        """Return the number of rows whose value also occurs in an earlier row."""
        return self.count_non_null(name) - self.count_distinct(name)

    def is_mostly_filled(self, name: str, min_fraction: float = 0.5) -> bool:
        """Return whether more than `min_fraction` of the rows have a value."""
        return self.count_non_null(name) > min_fraction * self.row_count

    def compute_match_rate(self, name: str, pattern: str) -> float:
        """Return the fraction of non-null values that contain the regex `pattern`, ignoring case."""
        is_match = pc.match_substring_regex(self.get_text(name), pattern, ignore_case=True)
        return float(is_match.true_count / max(self.count_non_null(name), 1))

    def compute_dependency_violation_rate(self, name: str, determinant: str) -> float | None:
        """Return how often a repeated value of the column `determinant` comes with a new value of `name`.

        The rate is 0 for a functional dependency, may exceed 1, and is None if too few values repeat.
        """
        rows = self._select_complete_rows((determinant, name))
        distinct_count = pc.count_distinct(rows.column(0)).as_py()
        repeat_count = len(rows) - distinct_count
        if repeat_count < _MIN_DEPENDENCY_REPEATS:
            return None
        violation_count = self.count_distinct(determinant, name) - distinct_count
        return float(violation_count / min(repeat_count, _MAX_REPEATS_PER_VALUE * distinct_count))

    def is_determined_by(self, name: str, determinant: str) -> bool:
        """Return whether the sample shows that the column is a function of the column `determinant`."""
        violation_rate = self.compute_dependency_violation_rate(name, determinant)
        return violation_rate is not None and violation_rate < _MAX_VIOLATION_RATE

    def is_constant_within(self, name: str, group_column: str) -> bool:
        """Return whether the column varies, but never among rows that share a value of `group_column`."""
        varies = self.count_distinct_within(name, group_column) > 1
        return varies and self.compute_dependency_violation_rate(name, group_column) == 0

    def list_leading_values(self, name: str) -> list[str]:
        """Return the distinct values of the first rows. It is cheap enough to call for every column."""
        texts = _extract_text(self._tables[0][:_LEADING_ROW_COUNT], name)
        values: list[str] = pc.unique(texts).drop_null().to_pylist()
        return values

    def is_counter(self, name: str) -> bool:
        """Return whether the column only numbers the rows, or the lines of each order."""
        if self.count_non_null(name) < MIN_PROFILE_ROWS:
            return False
        if self.compute_match_rate(name, r"^\d{1,15}(\.0+)?$") < 1:
            return False
        numbers = self.get_text(name).drop_null().cast(pa.float64()).to_numpy()
        steps = np.diff(numbers)
        monotonic_fraction = max((steps > 0).mean(), (steps < 0).mean())
        if not self.count_repeats(name) and monotonic_fraction > _MIN_COUNTER_STEP_FRACTION:
            return True
        first_number = int(numbers.min())
        restarts_or_increments = (numbers[1:] == first_number) | (steps == max(first_number, 1))
        return first_number <= _MAX_FIRST_LINE_NUMBER and bool(
            restarts_or_increments.mean() > _MIN_COUNTER_STEP_FRACTION
        )

    def parse_times(self, name: str) -> pa.Array:
        """Return the first rows as microseconds since the epoch, with null for an implausible time.

        For numeric dates, the order of day and month that parses more values is used.
        """
        if name not in self._time_cache:
            texts = self.get_text(name)[:_TIME_SAMPLE_ROWS]
            time_formats = [self._settings.time_format]
            if not self._settings.time_format and self.compute_match_rate(name, _NUMERIC_DATE_PATTERN):
                time_formats = ["day-first", "month-first"]
            attempts = [self._parse_plausible_times(texts, time_format) for time_format in time_formats]
            self._time_cache[name] = min(attempts, key=lambda times: times.null_count)
        return self._time_cache[name]

    def compute_valid_time_rate(self, name: str) -> float:
        """Return the fraction of rows that hold a plausible time, or a time of day alone."""
        if self.is_time_of_day_column(name):
            return self.count_non_null(name) / self.row_count
        times = self.parse_times(name)
        return float(1 - times.null_count / len(times))

    def is_time_column(self, name: str) -> bool:
        """Return whether most rows hold a plausible time, or a time of day alone."""
        return self.compute_valid_time_rate(name) > 0.5

    def is_time_of_day_column(self, name: str) -> bool:
        """Return whether most values are a time of day without a date."""
        return self.compute_match_rate(name, r"^\s*\d\d?:\d\d") > 0.5

    def has_time_of_day(self, name: str) -> bool:
        """Return whether the column's times are finer than dates, which are midnight in some time zone."""
        times = self.parse_times(name).drop_null().to_numpy()
        return (
            self.is_time_of_day_column(name)
            or len(np.unique(times % MICROSECONDS_PER_DAY)) > _MAX_MIDNIGHT_OFFSETS
            or bool((times % _MICROSECONDS_PER_HALF_HOUR).any())
        )

    def has_matching_dates(self, name: str, other_name: str) -> bool:
        """Return whether the times in the columns `name` and `other_name` are close on most rows."""
        differences = pc.subtract(self.parse_times(name), self.parse_times(other_name))
        is_close = pc.abs(differences).drop_null().to_numpy() < _MAX_DATE_DIFFERENCE_MICROSECONDS
        return len(is_close) > 0 and bool(is_close.mean() > _MIN_DATE_MATCH_FRACTION)

    def measure_clustering(self, name: str, time_column: str | None) -> float:
        """Return Cohen's kappa between each value and the previous one: 0 for a random order, at most 1.

        Args:
            name: The column to measure.
            time_column: The column that orders the rows, or None for the log's order.
        """
        values = self.get_text(name)
        if time_column:
            values = values.take(pc.sort_indices(self.parse_times(time_column)))
        codes = values.drop_null().dictionary_encode().indices.to_numpy()
        expected_agreement = float(np.sum((np.bincount(codes) / max(len(codes), 1)) ** 2))
        if not 0 < expected_agreement < 1:
            return 0
        observed_agreement = float(np.mean(codes[1:] == codes[:-1]))
        return (observed_agreement - expected_agreement) / (1 - expected_agreement)

    def has_similar_codes(self, name: str, code: str) -> bool:
        """Return whether `code` and most values are upper-case codes of one length, like NA and DE."""
        distinct_values = pc.unique(self.get_text(name).drop_null())
        similar_count = pc.match_substring_regex(distinct_values, rf"^[A-Z]{{{len(code)}}}$").true_count
        return bool(re.fullmatch("[A-Z]+", code) and similar_count > len(distinct_values) / 2)

    def _parse_plausible_times(self, texts: pa.Array, time_format: str | None) -> pa.Array:
        settings = self._settings.model_copy(update={"time_format": time_format})
        parser = TimeParser(self._connection, settings, lambda: iter(()))
        with suppress(DataError):
            times = parser.parse_times(texts)
            is_plausible = pc.and_(pc.greater(times, parser.min_time), pc.less(times, parser.max_time))
            return pc.if_else(is_plausible, times, None)
        return pa.nulls(len(texts), pa.int64())

    def _select_complete_rows(self, names: Sequence[str]) -> pa.Table:
        """Return the rows that have all of the columns. Columns are numbered, since a name may repeat."""
        return pa.table({str(index): self.get_text(name) for index, name in enumerate(names)}).drop_null()


def _extract_text(table: pa.Table, name: str) -> pa.Array:
    with suppress(KeyError, DataError, pa.ArrowException):
        values = to_contiguous_array(table[name])
        if is_list_type(values.type):
            return pc.binary_join(values.cast(pa.list_(pa.string())), ",")
        return cast_to_text(values, name, is_id=False)
    return pa.nulls(len(table), pa.string())
