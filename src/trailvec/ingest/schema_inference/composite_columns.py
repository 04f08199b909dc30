"""Columns that are assembled from several others: an id such as title and artist, or a date in parts."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.placeholder_ids import MISSING_ITEM_IDS
from trailvec.ingest.readers.conversion import cast_to_text
from trailvec.ingest.schema_inference.column_profile import ColumnProfile
from trailvec.ingest.schema_inference.placeholders import replace_placeholders
from trailvec.settings.column_names import get_field_words, normalize_column_name, resolve_column

NAME_SEPARATOR = " + "
"""Joins the parts' names in the name of a composite column, and in a setting that requests one."""
_ID_SEPARATOR = " - "
_ID_ROLES = ("user", "session", "item", "event_id")
_DATE_UNIT_PATTERNS = {
    "year": "year|yr|yyyy",
    "month": "month|mon|mm",
    "day": "day|dd|day of month",
    "hour": "hour|hr|hh|hour of day",
    "minute": "minute|min",
    "second": "second|sec",
}
_EVENT_DATE_PREFIX_PATTERN = "((event|order|invoice|purchase|transaction|sale|visit|view|click|date|time) )?"
"""Excludes the parts of other dates, such as `birth_year` or `release_month`."""
_DAY_OF_MONTH_PATTERN = r"^\s*([012]?\d|3[01])(\.0+)?\s*$"
_MIN_DAY_OF_MONTH_FRACTION = 0.9


class CompositeColumn(NamedTuple):
    """A column that is computed from the columns `parts`.

    Attributes:
        name: Its name.
        parts: The columns of an id, or those of the year, month and day and any hour, minute and second.
        is_date: Whether the parts are those of a date.
    """

    name: str
    parts: tuple[str, ...]
    is_date: bool = False

    def compute_values(self, table: pa.Table) -> pa.Array:
        """Return the column as text. An id is null where its first part is, and a date where any part is."""
        parts = [
            cast_to_text(table[name], name)
            if name in table.column_names
            else pa.nulls(len(table), pa.string())
            for name in self.parts
        ]
        if self.is_date:
            return _join_date_parts(parts)
        ids, *qualifiers = (replace_placeholders(part, MISSING_ITEM_IDS) for part in parts)
        for qualifier in qualifiers:
            ids = pc.coalesce(pc.binary_join_element_wise(ids, qualifier, _ID_SEPARATOR), ids)
        return ids


def append_composite_columns(table: pa.Table, composites: Iterable[CompositeColumn]) -> pa.Table:
    """Return the flattened `table` with a column for each of `composites`."""
    for composite in composites:
        table = table.append_column(composite.name, composite.compute_values(table))
    return table


def parse_composite_ids(configured_roles: dict[str, str], column_names: list[str]) -> list[CompositeColumn]:
    """Return a composite for each id role whose setting is "A + B", and is not itself a column's name.

    Raises:
        DataError: A part is not among `column_names`.
    """
    normalized_names = set(map(normalize_column_name, column_names))
    composites = {}
    for role in _ID_ROLES:
        name = configured_roles.get(role, "")
        if NAME_SEPARATOR in name and normalize_column_name(name) not in normalized_names:
            parts = (resolve_column(role, part, column_names) for part in name.split(NAME_SEPARATOR))
            composites[name] = CompositeColumn(name, tuple(parts))
    return list(composites.values())


def find_date_parts(profile: ColumnProfile) -> dict[str, str]:
    """Return the column of each unit from year to second, if the log has a month and a day of the month."""
    columns_by_prefix: dict[str, dict[str, str]] = {}
    for name in profile.column_names:
        words = " ".join(get_field_words(name))
        for unit, unit_pattern in _DATE_UNIT_PATTERNS.items():
            if match := re.fullmatch(f"{_EVENT_DATE_PREFIX_PATTERN}(?:{unit_pattern})", words):
                columns_by_prefix.setdefault(match[1] or "", {}).setdefault(unit, name)
    for columns in columns_by_prefix.values():
        has_month_and_day = "month" in columns and "day" in columns
        if (
            has_month_and_day
            and profile.compute_match_rate(columns["day"], _DAY_OF_MONTH_PATTERN) > _MIN_DAY_OF_MONTH_FRACTION
        ):
            return columns
    return {}


def build_composite_date(columns_by_unit: dict[str, str]) -> CompositeColumn | None:
    """Return the date of a result of `find_date_parts`, or None if it lacks the year."""
    parts = []
    for unit in _DATE_UNIT_PATTERNS:
        if unit not in columns_by_unit:
            break
        parts.append(columns_by_unit[unit])
    return CompositeColumn(NAME_SEPARATOR.join(parts), tuple(parts), is_date=True) if parts else None


def _join_date_parts(parts: list[pa.Array]) -> pa.Array:
    """Return text such as "2024-03-22" or "2024-03-22 09:00". A month may also be a name."""
    numbers = (pc.replace_substring_regex(part, r"^\s+|(\.0+)?\s*$", "") for part in parts)
    year, month, day, *clock_parts = (pc.utf8_lpad(number, 2, "0") for number in numbers)
    year = pc.replace_substring_regex(year, r"^(\d\d)$", r"20\1")
    dates = pc.binary_join_element_wise(year, month, day, "-")
    if not clock_parts:
        return dates
    padded_parts = [*clock_parts, "00", "00"][:3]
    return pc.binary_join_element_wise(dates, pc.binary_join_element_wise(*padded_parts, ":"), " ")
