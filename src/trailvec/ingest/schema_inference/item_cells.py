"""Detect logs whose rows hold several items: as a list in one cell, or as a list of records."""

import numpy as np
import pyarrow.compute as pc

from trailvec.ingest.schema_inference.column_profile import MIN_PROFILE_ROWS, ColumnProfile
from trailvec.settings.column_names import get_field_words, rank_columns_for_role, tokenize_column_name

_BRACKETED_LIST_PATTERN = r"""(?s)^\s*(\[.*\]|\{.*\}|\(['"\d].*\))\s*$"""
_LIST_PUNCTUATION_PATTERN = r"""[,'"]|\d\s+\d"""
"""Distinguishes a list from a single id in brackets."""
_SEPARATORS = "|;, "
_UNAMBIGUOUS_SEPARATORS = "|;"
"""Separators that, unlike commas and spaces, rarely occur inside an item's name."""
_PLURAL_SUFFIXES = ("s", "list", "seq", "sequence", "history")
_MIN_MULTI_ITEM_FRACTION = 0.2
"""Fraction of cells that must contain a separator."""
_MIN_DISTINCT_LIST_LENGTHS = 3
"""Lists vary in length, whereas a composite id has a fixed number of parts."""
_MIN_VARIED_POSITION_FRACTION = 0.25
"""The fraction of lists of one length whose first element must also occur as a second element."""


def detect_item_separator(profile: ColumnProfile, item_column: str) -> str | None:
    """Return the separator of lists in text cells, "" for bracketed lists, or None for no such lists.

    A separator counts only if the column's name is plural, or if no basket or session has two rows.

    Args:
        profile: A sample of the log.
        item_column: The item column's name.
    """
    if profile.is_list_column(item_column):
        return None
    # A plural may also be in a type after the name, as in "history:token_seq".
    last_words = tokenize_column_name(item_column)[-1:] + get_field_words(item_column)[-1:]
    is_plural = any(word.endswith(_PLURAL_SUFFIXES) for word in last_words)
    bracketed_rate = profile.compute_match_rate(item_column, _BRACKETED_LIST_PATTERN)
    if is_plural and bracketed_rate > 0:
        return ""
    if bracketed_rate > 0.5 and profile.compute_match_rate(item_column, _LIST_PUNCTUATION_PATTERN):
        return ""
    if not is_plural and not _has_one_row_per_session(profile):
        return None
    for separator in _SEPARATORS:
        if _is_list_separator(profile, item_column, separator, is_plural):
            return separator
    return None


def find_list_fallbacks(
    profile: ColumnProfile, roles: dict[str, str], list_fields: set[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Pair a row's own item and label with those in its list of records.

    In some logs a view names one item, and an order lists its items under the same key.

    Args:
        profile: A sample of the log.
        roles: The column of each role.
        list_fields: The columns that came from lists of records.

    Returns:
        `roles` with the row's own column for each paired role; and the list's field for each paired role.
    """
    row_columns = dict(roles)
    fallback_columns: dict[str, str] = {}
    if not list_fields:
        return row_columns, fallback_columns
    for role in ("item", "label"):
        name = roles.get(role)
        counterpart = _find_counterpart(profile, role, name, list_fields) if name else None
        if name is None or counterpart is None:
            break  # A label is paired only if the item is.
        if name in list_fields:
            row_columns[role], fallback_columns[role] = counterpart, name
        else:
            fallback_columns[role] = counterpart
    return row_columns, fallback_columns


def _has_one_row_per_session(profile: ColumnProfile) -> bool:
    session_columns = [
        *rank_columns_for_role("basket", profile.column_names),
        *rank_columns_for_role("session", profile.column_names),
    ]
    if not session_columns or profile.row_count < MIN_PROFILE_ROWS:
        return False
    return not any(map(profile.count_repeats, session_columns))


def _is_list_separator(profile: ColumnProfile, item_column: str, separator: str, is_plural: bool) -> bool:
    """Return whether splitting the cells gives lists, whose elements recur at varied positions."""
    lists = pc.split_pattern(profile.get_text(item_column).drop_null(), separator)
    lengths = lists.value_lengths().to_numpy()
    if not len(lengths) or np.mean(lengths > 1) <= _MIN_MULTI_ITEM_FRACTION:
        return False
    if is_plural and separator in _UNAMBIGUOUS_SEPARATORS:
        return True
    distinct_element_count = pc.count_distinct(pc.utf8_trim_whitespace(lists.flatten())).as_py()
    has_recurring_elements = distinct_element_count < lengths.sum() / 2
    has_recurring_cells = profile.count_repeats(item_column) > profile.row_count / 2
    has_varied_lengths = len(set(lengths)) >= _MIN_DISTINCT_LIST_LENGTHS
    # Each part of a composite id has its own values, whereas an item may be anywhere in a list.
    long_lists = lists.filter(lengths > 1)
    is_also_second = pc.is_in(
        pc.list_element(long_lists, 0), pc.utf8_trim_whitespace(pc.list_element(long_lists, 1))
    )
    has_varied_positions = is_also_second.true_count > _MIN_VARIED_POSITION_FRACTION * len(long_lists)
    is_list = has_varied_lengths or has_varied_positions
    return bool(has_recurring_elements and is_list and not has_recurring_cells)


def _find_counterpart(profile: ColumnProfile, role: str, name: str, list_fields: set[str]) -> str | None:
    """Return the column that matches `name`, inside a list if `name` is outside one, and vice versa.

    It has the same field name or, failing that, a name that suggests the role and a value in common.
    """
    other_names: list[str] = [
        other_name
        for other_name in profile.column_names
        if (other_name in list_fields) != (name in list_fields) and profile.count_non_null(other_name)
    ]
    field_name = _get_field_name(name)
    for other_name in other_names:
        if field_name != "id" and _get_field_name(other_name) == field_name:
            return other_name
    for other_name in rank_columns_for_role(role, other_names):
        if pc.is_in(profile.get_text(other_name).drop_null(), profile.get_text(name)).true_count:
            return other_name
    return None


def _get_field_name(path: str) -> str:
    """Return the last part of a dotted path, in lower case and without punctuation."""
    return "".join(tokenize_column_name(path.rpartition(".")[2]))
