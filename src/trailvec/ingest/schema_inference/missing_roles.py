"""Report the required roles that no column name suggests, and guess their columns from the values.

A guess is only suggested in the error message. It is never used to ingest the log.
"""

import re

import numpy as np

from trailvec.ingest.schema_inference.column_profile import MIN_PROFILE_ROWS, ColumnProfile
from trailvec.ingest.schema_inference.role_assignment import RoleAssignment
from trailvec.settings.column_names import format_names, get_field_words, tokenize_column_name
from trailvec.settings.log import DEFAULT_SESSION_GAP

_ROLE_DESCRIPTIONS = {"item": "item ids", "user": "user or session ids", "time": "event times"}
"""The required roles, in the order in which the message lists them."""
_AMOUNT_OR_DATE_PATTERN = r"^-?\d+[.,]\d*[1-9]\d*$|^\d{4}-\d\d-|^\d+:\d\d|^\d\d?[/.]\d\d?[/.]\d\d|^[\[{]"
_MAX_AMOUNT_OR_DATE_RATE = 0.1
"""Fraction of an id column's values that may look like an amount, a date, a duration or a record."""
_CONTEXT_COLUMN_PATTERN = (
    r"\b(platform|ip|country|city|agent|browser|os|reason|shuffle|offline|incognito|skipped|mode|type|source)"
)
"""Words in the names of columns that also change slowly within one user's history."""
_MEASURE_COLUMN_PATTERN = (
    r"\b(duration|ms|seconds|secs|minutes|length|dwell|bookmark|position|rank|index|price|amount|total|value"
    r"|revenue|cost|quantity|qty|count|rating|score|weight|age|percent|progress)\b"
)
"""Words in the names of columns that hold a measure, and so no ids."""
_MIN_ITEM_COUNT = 3
"""Distinct values that a column needs to be suggested as the item. A flag has two."""
_MIN_ITEM_CARDINALITY_RATIO = 3
"""How many times more distinct values the item column has than any unrelated column of the same type."""
_MIN_TEXT_ALTERNATIVE_COUNT = 10
"""Distinct values from which a text column is as likely an item as a column of numbers with any more."""
_MIN_USER_CLUSTERING = 0.02
"""A user's rows are adjacent more often than by chance, even where many users are active at once."""

# One user's history has some, but not only, gaps that end a session, and few simultaneous events.
_MIN_SESSION_GAP_FRACTION = 0.01
_MAX_SESSION_GAP_FRACTION = 0.9
_MAX_TIED_TIME_FRACTION = 0.6
_MAX_SINGLE_USER_CLUSTERING = 0.2
"""A column whose values cluster in time more than this may distinguish users."""


def report_missing_roles(assignment: RoleAssignment) -> None:
    """Add one problem for all missing roles to `assignment`, or a note if the log is one user's history."""
    profile, roles = assignment.profile, assignment.roles
    missing_roles = set[str]()
    if "session" not in roles and "time" not in roles:
        missing_roles.add("time")
        time_columns = [
            name
            for name in assignment.unassigned_columns
            if profile.is_time_column(name) and not profile.is_time_of_day_column(name)
        ]
        if time_columns:
            _suggest_column(assignment, "time", max(time_columns, key=profile.count_distinct))
        elif "user" in roles:  # Each user's rows, in the log's order, are then one session.
            _suggest_column(assignment, "session", roles["user"])
    is_user_disabled = assignment.configured_roles.get("user") == ""
    if "user" not in roles and "session" not in roles and not is_user_disabled:
        time_column = roles.get("time")
        user_columns = _list_possible_user_columns(assignment)
        if time_column and not missing_roles and _is_single_user_log(profile, time_column, user_columns):
            assignment.notes.append(
                "The log has no user column, and is read as one person's. If it has one, set user."
            )
        else:
            missing_roles.add("user")
            likely_columns = (name for name in user_columns if _is_likely_user(profile, name, time_column))
            _suggest_column(assignment, "user" if time_column else "session", next(likely_columns, None))
    if "item" not in roles:
        missing_roles.add("item")
        _suggest_column(assignment, "item", _find_likely_item_column(assignment))
    if missing_roles:
        assignment.problems.append(_describe_missing_roles(missing_roles, profile.column_names))


def build_suggested_settings(assignment: RoleAssignment) -> dict[str, str]:
    """Return settings that would resolve every problem of `assignment`, or none if some guess failed.

    If the header looks like a data row, the result is a `columns` setting that names every column.
    """
    has_grouping_role = bool({"user", "session", "time"} & assignment.roles.keys())
    if not all(assignment.suggested_settings.values()) or not has_grouping_role:
        return {}
    column_names = assignment.profile.column_names
    data_like_count = sum(bool(re.match(r"\d|column \d", name)) for name in column_names)
    if data_like_count < len(column_names) / 2:
        return assignment.suggested_settings
    roles_by_column = {name: role for role, name in assignment.roles.items()}
    header = (roles_by_column.get(name, f"c{number}") for number, name in enumerate(column_names, 1))
    return {"columns": ",".join(header)}


def _suggest_column(assignment: RoleAssignment, role: str, name: str | None) -> None:
    """Record a guess, and assign it provisionally so that later guesses use other columns."""
    assignment.suggested_settings[role] = name or ""
    if name is not None:
        assignment.roles[role] = name


def _list_id_columns(assignment: RoleAssignment) -> list[str]:
    """Return the unassigned columns that are mostly filled, and hold no amounts, measures or times."""
    profile = assignment.profile
    return [
        name
        for name in assignment.unassigned_columns
        if not re.search(_MEASURE_COLUMN_PATTERN, " ".join(get_field_words(name)))
        and profile.is_mostly_filled(name)
        and profile.compute_match_rate(name, _AMOUNT_OR_DATE_PATTERN) < _MAX_AMOUNT_OR_DATE_RATE
    ]


def _list_possible_user_columns(assignment: RoleAssignment) -> list[str]:
    """Return the id columns whose values repeat, the most clustered first and constant ones last."""
    profile = assignment.profile
    time_column = assignment.roles.get("time")
    names = [
        name
        for name in _list_id_columns(assignment)
        if profile.count_repeats(name) and not assignment.is_item_attribute(name)
    ]

    def compute_sort_key(name: str) -> tuple[bool, float]:
        return profile.count_distinct(name) == 1, -profile.measure_clustering(name, time_column)

    return sorted(names, key=compute_sort_key)


def _is_likely_user(profile: ColumnProfile, name: str, time_column: str | None) -> bool:
    """Return whether the column's values cluster as users do, and its name suggests nothing else."""
    if _has_context_name(name) or _has_title_name(name):
        return False
    return profile.measure_clustering(name, time_column) > _MIN_USER_CLUSTERING


def _find_likely_item_column(assignment: RoleAssignment) -> str | None:
    """Return the only column whose values suit an item, or None if there are several or none."""
    profile = assignment.profile
    group_columns = [assignment.roles[role] for role in ("user", "session") if role in assignment.roles]
    names = [
        name
        for name in _list_id_columns(assignment)
        if profile.count_distinct(name) >= _MIN_ITEM_COUNT
        and not _has_context_name(name)
        and not profile.is_counter(name)
        and not any(profile.is_constant_within(name, group_column) for group_column in group_columns)
    ]
    if profile.row_count >= MIN_PROFILE_ROWS:
        names = list(filter(profile.count_repeats, names))
    if not names:
        return None
    # An id is preferred to the title that it determines.
    best_name = max(names, key=lambda name: (profile.count_distinct(name), not _has_title_name(name)))
    title_names = list(filter(_has_title_name, names))
    if len(title_names) == 1 and not profile.is_determined_by(title_names[0], best_name):
        return title_names[0]
    has_alternative = any(
        _is_alternative_item_column(profile, name, best_name) for name in names if name != best_name
    )
    return None if has_alternative else best_name


def _is_alternative_item_column(profile: ColumnProfile, name: str, best_name: str) -> bool:
    """Return whether the column may be the item, although the column `best_name` has more values."""
    if profile.is_determined_by(name, best_name):
        return False
    distinct_count = profile.count_distinct(name)
    is_text_beside_numbers = (
        profile.compute_match_rate(best_name, r"^\d+$") == 1
        and profile.compute_match_rate(name, r"^\d+$") < 1
    )
    if is_text_beside_numbers and distinct_count >= _MIN_TEXT_ALTERNATIVE_COUNT:
        return True
    return distinct_count * _MIN_ITEM_CARDINALITY_RATIO > profile.count_distinct(best_name)


def _has_context_name(name: str) -> bool:
    return re.search(_CONTEXT_COLUMN_PATTERN, " ".join(tokenize_column_name(name))) is not None


def _has_title_name(name: str) -> bool:
    return get_field_words(name)[-1:] in (["title"], ["description"])


def _is_single_user_log(profile: ColumnProfile, time_column: str, user_columns: list[str]) -> bool:
    """Return whether the times fit one user, and none of `user_columns` could distinguish users."""
    gaps_seconds = np.diff(np.sort(profile.parse_times(time_column).drop_null().to_numpy())) / 1e6
    if len(gaps_seconds) < MIN_PROFILE_ROWS:
        return False
    session_gap_fraction = np.mean(gaps_seconds > DEFAULT_SESSION_GAP.total_seconds())
    if not _MIN_SESSION_GAP_FRACTION < session_gap_fraction < _MAX_SESSION_GAP_FRACTION:
        return False
    if np.mean(gaps_seconds == 0) > _MAX_TIED_TIME_FRACTION:
        return False

    def can_distinguish_users(name: str) -> bool:
        words = tokenize_column_name(name)
        if _has_context_name(name):
            return False
        is_named_as_id = bool(words) and words[-1] in ("id", "key")
        return is_named_as_id or profile.measure_clustering(name, time_column) > _MAX_SINGLE_USER_CLUSTERING

    return not any(map(can_distinguish_users, user_columns))


def _describe_missing_roles(missing_roles: set[str], column_names: list[str]) -> str:
    roles = [role for role in _ROLE_DESCRIPTIONS if role in missing_roles]
    descriptions = ", nor of ".join(_ROLE_DESCRIPTIONS[role] for role in roles)
    flags = ", ".join("--user or --session" if role == "user" else f"--{role}" for role in roles)
    sentences = [
        f"Found no column of {descriptions} among {format_names(column_names)}.",
        f"Name {'it' if len(roles) == 1 else 'them'} with {flags}.",
    ]
    if roles == ["user"]:
        sentences.append('For one person\'s history, give --user "".')
    if len(column_names) == 1:
        sentences.append("The file was read as one column. If it has more, give --separator.")
    sentences.append("If the file has no header, give --columns or --preset.")
    if "item" in roles:
        sentences.append("If each line lists one basket, give --preset baskets.")
    return " ".join(sentences)
