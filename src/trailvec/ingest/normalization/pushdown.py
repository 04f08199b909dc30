"""Add the time window to a database source's query, so that a nightly run does not fetch all history.

The database counts its rows by day, and the query skips only days that lie outside the window and whose rows
are valid. With those counts, the window, the outliers and max_bad_share come out as for the whole table.
sql/sessions.sql applies the exact window later.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.ingest.normalization.quarantine import find_plausible_day_range
from trailvec.ingest.readers.conversion import cast_to_text, to_contiguous_array
from trailvec.ingest.readers.database import DatabaseRelation
from trailvec.ingest.schema_inference.log_schema import LogSchema
from trailvec.ingest.time_parsing import TimeParser
from trailvec.ingest.timestamps import to_day_numbers, to_microseconds
from trailvec.settings import Settings
from trailvec.utils.databases import quote_identifier

EPOCH_UNITS_PER_SECOND = {10: 1, 13: 10**3, 16: 10**6, 19: 10**9}
"""The unit of a present-day Unix time, by its number of digits."""
EPOCH_RANGE_SECONDS = (10**8, 9 * 10**9)
"""Unix times from 1973 to 2255. A number outside this range is in another unit, and is always fetched."""
_MIN_COMPARABLE_FRACTION = 0.99
"""The fraction of sampled values that must have one format. Others play no part in finding the window."""
_MIN_INT64 = np.iinfo(np.int64).min
_SECONDS_PER_DAY = 86_400
_EXACT_MARGIN_MICROSECONDS = MICROSECONDS_PER_DAY // 24
"""The hour by which daylight saving time can reorder local times."""
_DATE_MARGIN_MICROSECONDS = 2 * MICROSECONDS_PER_DAY
"""How far a time of day and a UTC offset can move a time from the date that the database compares."""
_SAFE_LITERAL_PATTERN = r"[\w :.+-]+"
"""Only such a value is written into a query, so a table's text never needs escaping."""


@dataclass(frozen=True)
class SkippedRows:
    """The rows that the databases leave out.

    Attributes:
        row_count: Their number.
        rows_by_day: Those before the cutoff, by day since 1970-01-01. A row may count under an adjacent day.
    """

    row_count: int = 0
    rows_by_day: Counter[int] = field(default_factory=Counter)


class _TimeExpressions(NamedTuple):
    """How a database compares a time column, in SQL.

    Attributes:
        value: The expression to compare.
        day: An expression that groups its values into consecutive days.
        is_incomparable: A condition for the rows without such a value, which are always fetched.
        literal_format: The format string of a literal.
        margin: The microseconds by which a row's time may lie outside the range of its day's values.
    """

    value: str
    day: str
    is_incomparable: str
    literal_format: str = "'{}'"
    margin: int = _EXACT_MARGIN_MICROSECONDS


class _DayGroup(NamedTuple):
    """One day of a source.

    Attributes:
        row_count: The number of its rows.
        literals: The SQL literals of its least and greatest value.
        times: The same values in microseconds since 1970 UTC, or None unless both are plausible times.
        days: The same values as days since 1970-01-01 in the configured time zone.
    """

    row_count: int
    literals: tuple[str, str]
    times: tuple[int, int] | None
    days: tuple[int, int]


def push_down_time_window(
    relations: list[DatabaseRelation], schema: LogSchema, time_parser: TimeParser, settings: Settings
) -> tuple[list[DatabaseRelation], SkippedRows]:
    """Return the relations restricted to the window, and what they skip. Unsuitable ones are unchanged.

    Args:
        relations: The tables or queries that are all of the log's sources.
        schema: The log's schema.
        time_parser: Parses the values of its time column.
        settings: Has since, cutoff, lookback, time_format and timezone.
    """
    has_window = settings.since or settings.cutoff or settings.lookback
    if not has_window or settings.time_format:
        return relations, SkippedRows()
    all_expressions = list(filter(None, (_find_time_expressions(relation, schema) for relation in relations)))
    if len(all_expressions) < len(relations):
        return relations, SkippedRows()
    groups_by_source = [
        _query_day_groups(relation, expressions, time_parser, settings.timezone)
        for relation, expressions in zip(relations, all_expressions, strict=True)
    ]
    window = _Window.from_groups([group for groups in groups_by_source for group in groups], settings)

    restricted_relations = []
    skipped_groups: list[_DayGroup] = []
    for relation, expressions, groups in zip(relations, all_expressions, groups_by_source, strict=True):
        is_skipped = [window.can_skip(group, expressions.margin) for group in groups]
        skipped_groups += compress(groups, is_skipped)
        restricted_relations.append(
            relation.with_condition(_format_condition(expressions, groups, is_skipped))
        )
    row_count = sum(group.row_count for group in skipped_groups)
    return restricted_relations, SkippedRows(row_count, _count_rows_by_day(skipped_groups, window.cutoff))


class _Window(NamedTuple):
    """The window in microseconds since 1970 UTC, and the first and last day that are no outliers."""

    start: int | None
    cutoff: int | None
    plausible_days: tuple[int, int]

    @classmethod
    def from_groups(cls, groups: list[_DayGroup], settings: Settings) -> _Window:
        """Return the window of `settings`, in a log whose days are `groups`."""
        cutoff = to_microseconds(settings.apply_timezone(settings.cutoff)) if settings.cutoff else None
        first_day, last_day = find_plausible_day_range(_count_rows_by_day(groups, cutoff))
        starts = [to_microseconds(settings.apply_timezone(settings.since))] if settings.since else []
        last_times = [group.times[1] for group in groups if group.times and group.days[1] <= last_day]
        end_time = max(last_times, default=None) if cutoff is None else cutoff
        if settings.lookback and end_time is not None:
            starts.append(end_time - settings.lookback // timedelta.resolution)
        return cls(max(starts, default=None), cutoff, (first_day, last_day))

    def can_skip(self, group: _DayGroup, margin: int) -> bool:
        """Return whether all rows of `group` are outside the window by `margin`, and none is an outlier."""
        if group.times is None:
            return False
        first_time, last_time = group.times
        if self.cutoff is not None and first_time - margin >= self.cutoff:
            return True
        is_plausible = self.plausible_days[0] <= group.days[0] <= self.plausible_days[1]
        return is_plausible and self.start is not None and last_time + margin < self.start


def _count_rows_by_day(groups: list[_DayGroup], cutoff: int | None) -> Counter[int]:
    """Return the valid rows before `cutoff` by day. A group that spans two days has one row on the second."""
    rows_by_day = Counter[int]()
    for group in groups:
        if group.times and (cutoff is None or group.times[0] < cutoff):
            rows_by_day[group.days[0]] += group.row_count - 1
            rows_by_day[group.days[1]] += 1
    return +rows_by_day


def _query_day_groups(
    relation: DatabaseRelation, expressions: _TimeExpressions, time_parser: TimeParser, timezone: str
) -> list[_DayGroup]:
    """Return the days of the relation's comparable rows, in the database's order."""
    comparable_rows = relation.with_condition(f"not ({expressions.is_incomparable})")
    groups = []
    for table in comparable_rows.query_value_ranges(expressions.value, expressions.day):
        bounds = [to_contiguous_array(table[name]) for name in ("min_value", "max_value")]
        texts = [cast_to_text(values, "time", is_id=False).fill_null("").to_pylist() for values in bounds]
        times = np.array([time_parser.parse_times(values).fill_null(_MIN_INT64) for values in bounds])
        plausible_times = np.clip(times, time_parser.min_time, time_parser.max_time)
        days = to_day_numbers(plausible_times.ravel(), timezone).reshape(times.shape)
        is_plausible = (times == plausible_times).all(axis=0)
        for index, row_count in enumerate(table["row_count"].cast(pa.int64()).to_pylist()):
            first_text, last_text = texts[0][index], texts[1][index]
            is_valid = is_plausible[index] and re.fullmatch(_SAFE_LITERAL_PATTERN, first_text + last_text)
            format_literal = expressions.literal_format.format
            groups.append(
                _DayGroup(
                    row_count=row_count,
                    literals=(format_literal(first_text), format_literal(last_text)),
                    times=tuple(times[:, index].tolist()) if is_valid else None,
                    days=tuple(days[:, index].tolist()),
                )
            )
    return groups


def _format_condition(expressions: _TimeExpressions, groups: list[_DayGroup], is_skipped: list[bool]) -> str:
    """Return a condition that excludes the skipped groups, as ranges that an index can serve; "" if none."""
    if not any(is_skipped):
        return ""
    ranges: list[list[str]] = [[]]
    for is_skipped_run, run in groupby(zip(groups, is_skipped, strict=True), key=lambda pair: pair[1]):
        if is_skipped_run:
            run_groups = [group for group, _ in run]
            ranges[-1].append(f"{expressions.value} < {run_groups[0].literals[0]}")
            ranges.append([f"{expressions.value} > {run_groups[-1].literals[1]}"])
    return " or ".join([*(f"({' and '.join(bounds)})" for bounds in ranges), expressions.is_incomparable])


def _find_time_expressions(relation: DatabaseRelation, schema: LogSchema) -> _TimeExpressions | None:
    """Return the expressions of the log's time or date column, if the database can compare its values."""
    time_name = schema.roles["time"]
    name = schema.date_column or time_name
    if not relation.sample_batches or not {name, time_name} <= set(relation.column_names):
        return None
    values = to_contiguous_array(relation.sample_batches[0].table[name]).drop_null()
    expressions = _match_time_type(values, quote_identifier(name, relation.driver), relation.driver)
    if expressions is None or schema.date_column is None:
        return expressions
    time_column = quote_identifier(time_name, relation.driver)
    is_incomparable = f"{expressions.is_incomparable} or {time_column} is null"
    return expressions._replace(is_incomparable=is_incomparable, margin=_DATE_MARGIN_MICROSECONDS)


def _match_time_type(values: pa.Array, column: str, driver: str) -> _TimeExpressions | None:
    """Return the expressions that suit the sampled values of the quoted `column`, if any do."""
    is_null = f"{column} is null"
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return _TimeExpressions(column, f"cast({column} as date)", is_null)
    if not len(values) or pa.types.is_nested(values.type):
        return None
    texts = cast_to_text(values, column, is_id=False)
    is_text_column = values.type == pa.string()

    def is_mostly(pattern: str) -> bool:
        return bool(
            pc.match_substring_regex(texts, pattern).true_count >= _MIN_COMPARABLE_FRACTION * len(texts)
        )

    if is_text_column and is_mostly(r"^\d{4}-\d\d-\d\d"):
        is_incomparable = f"{is_null} or {column} not like '____-__-__%'"
        return _TimeExpressions(
            column, f"substr({column}, 1, 10)", is_incomparable, margin=_DATE_MARGIN_MICROSECONDS
        )
    if is_text_column and driver != "sqlite":  # Only SQLite casts arbitrary text to a number without error.
        return None
    value = f"cast({column} as numeric)" if is_text_column else column
    for digit_count, units_per_second in EPOCH_UNITS_PER_SECOND.items():
        if is_mostly(rf"^1\d{{{digit_count - 1}}}(\.\d*)?$"):
            minimum, maximum = (seconds * units_per_second for seconds in EPOCH_RANGE_SECONDS)
            day = f"cast({value} / {_SECONDS_PER_DAY * units_per_second} as integer)"
            return _TimeExpressions(
                value, day, f"{is_null} or {value} not between {minimum} and {maximum}", "{}"
            )
    return None
