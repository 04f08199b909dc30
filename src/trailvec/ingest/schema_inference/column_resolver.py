"""Choose the column of each role. Names propose candidates, and the sampled values decide among them."""

import re

from trailvec.ingest.readers.batches import AmbiguousInputError
from trailvec.ingest.schema_inference.column_profile import MIN_PROFILE_ROWS
from trailvec.ingest.schema_inference.event_columns import EVENT_VALUE_PATTERN, MAX_EVENT_TYPES_FOR_WEAK_NAME
from trailvec.ingest.schema_inference.feedback import is_flag_column
from trailvec.ingest.schema_inference.missing_roles import build_suggested_settings, report_missing_roles
from trailvec.ingest.schema_inference.role_assignment import (
    Candidates,
    RoleAssignment,
    keep_best_ranked,
    keep_first,
    keep_preferred,
)
from trailvec.ingest.schema_inference.shared_titles import report_shared_titles
from trailvec.settings.column_names import (
    COLUMN_ROLES,
    FALLBACK_MATCH_RANK,
    NESTED_MATCH_RANK,
    SUFFIX_MATCH_RANK,
    describe_ambiguous_columns,
    format_names,
    get_field_words,
    rank_columns_for_role,
    tokenize_column_name,
)

_NON_EVENT_TIME_PATTERN = (
    r"\b(process|receiv|upload|ingest|load|etl|collector|sent|updat|modif|ship|deliver|paid|cancel|refund"
    r"|fulfil|clos|birth|sign|regist|join|first|last|prev|expir|releas|publish|export|sync|due|session|user"
    r"|customer)"
)
"""Words in the name of a column that holds the time of something other than the event."""

_MIN_RELATIVE_FILL = 0.5
"""A candidate needs this fraction of the fullest candidate's number of values."""
_MIN_RELATIVE_ITEM_FILL_WITH_EVENT_TYPES = 0.1
"""The same for the item, in a log with event types, where many rows correctly have no item."""
_NEARLY_ALL_FRACTION = 0.9
"""A column counts as full, or as no worse than the best candidate, at this fraction."""
_LABEL_AS_ITEM_RANK = 2 * FALLBACK_MATCH_RANK
"""The rank of a label column as a candidate for the item: after every name that suggests an item."""
_MIN_ITEM_LIKE_COUNT = 5
"""Distinct values, and repeats, that a column needs to be preferred to a counter as the item."""
_MAX_SHARED_ACCOUNTS = 3
"""A column with so few values is a shop's own account or its tills, if another has many more."""
_MIN_USER_CARDINALITY_RATIO = 5
"""How many times more distinct values that other column must have."""
_MIN_ITEMS_PER_SHARED_LABEL = 5
"""With more items per value than this, a label may be a category or a rating."""
_MAX_LABEL_VIOLATION_RATE = 0.5
"""Limit on the dependency violation rate of a label given the item. Items are often renamed."""
_MAX_SHARED_LABEL_VIOLATION_RATE = 0.1
"""The same limit for a label that many items share."""
_MIN_EVENT_ID_DISTINCT_FRACTION = 0.8
"""Distinct values of an event id, as a fraction of the distinct events that the other roles show."""


def resolve_item_column(assignment: RoleAssignment, list_fields: set[str]) -> None:
    """Assign the item role. This comes first, because the sample's lists of items are then exploded.

    Args:
        assignment: Updated in place.
        list_fields: Columns that came from lists of records. A row's own item is preferred to these.
    """
    profile = assignment.profile

    def is_line_number(name: str) -> bool:
        return profile.is_counter(name) and profile.count_repeats(name) > 0

    has_event_types = bool(rank_columns_for_role("event", profile.column_names))
    min_fill = _MIN_RELATIVE_ITEM_FILL_WITH_EVENT_TYPES if has_event_types else _MIN_RELATIVE_FILL
    candidates = assignment.keep_fullest(assignment.get_candidates("item"), min_fill)
    candidates = keep_preferred(candidates, lambda name: profile.count_distinct(name) > 1)
    if candidates and all(map(is_line_number, candidates)):
        # The log may identify items by name alone.
        candidates = dict.fromkeys(assignment.get_candidates("label"), _LABEL_AS_ITEM_RANK) | candidates
    candidates = keep_best_ranked(_drop_unrelated_counters(assignment, candidates))
    candidates = keep_preferred(candidates, lambda name: name not in list_fields)
    _assign_role(assignment, "item", assignment.keep_fullest(candidates, _NEARLY_ALL_FRACTION))
    if candidates and is_line_number(assignment.roles["item"]):
        assignment.notes.append(
            f"{assignment.roles['item']} counts up like a line number. If it is one, set item."
        )


def resolve_remaining_columns(
    assignment: RoleAssignment, group_key: str | None, composite_date: str | None
) -> dict[str, str]:
    """Assign every role but the item, and return the column of each role, in the order of COLUMN_ROLES.

    Args:
        assignment: Updated in place. Its profile has one item in each row.
        group_key: The key column of the log's forward fill, if any, which may identify sessions.
        composite_date: The column that joins a year, a month and a day, if any. It is the time by default.

    Raises:
        AmbiguousInputError: Roles are missing or ambiguous. One message names all of them.
    """
    _resolve_time_column(assignment)
    if composite_date and "time" not in assignment.configured_roles:
        assignment.roles.setdefault("time", composite_date)
    _resolve_event_column(assignment)
    _resolve_session_column(assignment, group_key)
    _resolve_user_column(assignment)
    _resolve_label_column(assignment)
    _resolve_event_id_column(assignment)
    report_missing_roles(assignment)
    report_shared_titles(assignment)
    if assignment.problems:
        raise AmbiguousInputError(" ".join(assignment.problems), build_suggested_settings(assignment))
    return {role: assignment.roles[role] for role in COLUMN_ROLES if role in assignment.roles}


def _drop_unrelated_counters(assignment: RoleAssignment, candidates: Candidates) -> Candidates:
    """Drop each counter that fails to determine another candidate whose values vary and repeat."""
    if len(candidates) < 2:
        return candidates
    profile = assignment.profile
    item_like_columns = [
        name
        for name in candidates
        if profile.count_distinct(name) >= _MIN_ITEM_LIKE_COUNT
        and profile.count_repeats(name) >= _MIN_ITEM_LIKE_COUNT
    ]

    def can_be_item(name: str) -> bool:
        other_names = (other_name for other_name in item_like_columns if other_name != name)
        return not profile.is_counter(name) or all(
            profile.is_determined_by(other_name, name) for other_name in other_names
        )

    return keep_preferred(candidates, can_be_item)


def _resolve_time_column(assignment: RoleAssignment) -> None:
    profile = assignment.profile

    def can_be_time(name: str, rank: int) -> bool:
        if rank < NESTED_MATCH_RANK:
            return True  # Accepted whatever its values, so that any error is about those values.
        if rank == FALLBACK_MATCH_RANK:
            return profile.is_mostly_filled(name)
        if rank > FALLBACK_MATCH_RANK and _is_non_event_time(name):
            return False
        return profile.is_time_column(name)

    candidates = assignment.get_candidates("time")
    candidates = {name: rank for name, rank in candidates.items() if can_be_time(name, rank)}
    if len(candidates) > 1:
        valid_rates = {name: profile.compute_valid_time_rate(name) for name in candidates}
        min_valid_rate = _NEARLY_ALL_FRACTION * max(valid_rates.values())
        candidates = keep_preferred(candidates, lambda name: valid_rates[name] >= min_valid_rate)
        candidates = keep_preferred(candidates, lambda name: not _is_non_event_time(name))
    if len(candidates) > 1:
        candidates = _keep_precise_times(assignment, candidates)
    _assign_role(assignment, "time", candidates)


def _is_non_event_time(name: str) -> bool:
    return re.search(_NON_EVENT_TIME_PATTERN, " ".join(tokenize_column_name(name))) is not None


def _keep_precise_times(assignment: RoleAssignment, candidates: Candidates) -> Candidates:
    """Prefer a time of day to a bare date of the same event, and keep one of several columns that agree."""
    profile = assignment.profile
    best_name = min(candidates, key=candidates.__getitem__)

    def is_precise_event_time(name: str) -> bool:
        return profile.has_time_of_day(name) and (
            profile.is_time_of_day_column(name)
            or candidates[name] == candidates[best_name]
            or profile.has_matching_dates(name, best_name)
        )

    finalists = keep_best_ranked(keep_preferred(candidates, is_precise_event_time))
    min_distinct_count = _NEARLY_ALL_FRACTION * max(map(profile.count_distinct, finalists))
    finalists = keep_preferred(finalists, lambda name: profile.count_distinct(name) >= min_distinct_count)
    first_name = next(iter(finalists))
    all_agree = all(profile.has_matching_dates(name, first_name) for name in finalists)
    return keep_first(finalists) if all_agree and profile.row_count >= MIN_PROFILE_ROWS else finalists


def _resolve_event_column(assignment: RoleAssignment) -> None:
    profile = assignment.profile

    def has_event_values(name: str) -> bool:
        return profile.compute_match_rate(name, EVENT_VALUE_PATTERN) > 0

    def can_be_event(name: str, rank: int) -> bool:
        if has_event_values(name):
            return rank < SUFFIX_MATCH_RANK or profile.count_distinct(name) <= MAX_EVENT_TYPES_FOR_WEAK_NAME
        is_product_type = tokenize_column_name(name) == ["type"] and assignment.is_item_attribute(name)
        return rank < NESTED_MATCH_RANK and not is_product_type

    candidates = assignment.get_candidates("event")
    candidates = {name: rank for name, rank in candidates.items() if can_be_event(name, rank)}
    item_columns = [assignment.roles["item"]] if "item" in assignment.roles else []
    candidates = assignment.keep_fullest(candidates, _MIN_RELATIVE_FILL, *item_columns)
    candidates = keep_preferred(candidates, has_event_values)
    _assign_role(
        assignment, "event", keep_preferred(candidates, lambda name: profile.count_distinct(name) > 1)
    )


def _resolve_session_column(assignment: RoleAssignment, group_key: str | None) -> None:
    """Assign a column of session ids or, if none has values, of basket ids, or else the group key."""
    profile = assignment.profile
    candidates = {
        name: rank
        for name, rank in assignment.get_candidates("session").items()
        if rank < NESTED_MATCH_RANK or profile.count_repeats(name)
    }
    if "session" not in assignment.configured_roles and not any(map(profile.count_non_null, candidates)):
        user_columns = list(assignment.get_candidates("user"))
        if "user" in assignment.roles:
            user_columns.append(assignment.roles["user"])
        if basket_candidates := _find_basket_candidates(assignment, user_columns):
            candidates = basket_candidates
        elif group_key and group_key in assignment.unassigned_columns and group_key not in user_columns:
            candidates = {group_key: 0}
    candidates = assignment.keep_fullest(candidates, _MIN_RELATIVE_FILL)
    candidates = keep_preferred(candidates, lambda name: profile.count_repeats(name) > 0)
    _assign_role(assignment, "session", candidates)


def _find_basket_candidates(assignment: RoleAssignment, user_columns: list[str]) -> Candidates:
    """Return the columns of order, invoice or receipt ids that can serve as sessions."""
    profile = assignment.profile
    has_users = any(profile.is_mostly_filled(name, _NEARLY_ALL_FRACTION) for name in user_columns)
    has_user_histories = "time" in assignment.roles and any(
        profile.count_repeats(name) >= MIN_PROFILE_ROWS for name in user_columns
    )

    def can_be_basket(name: str, rank: int) -> bool:
        has_repeats = profile.count_repeats(name) > 0
        if rank >= NESTED_MATCH_RANK and not (has_repeats and profile.is_mostly_filled(name)):
            return False
        if has_user_histories and not has_repeats:
            return False  # It identifies rows, and sessions can be cut from the users' histories.
        if "event" in assignment.roles:
            # In a log with event types, usually only purchases have an order id.
            return not has_users and profile.is_mostly_filled(name, _NEARLY_ALL_FRACTION)
        return True

    ranks = rank_columns_for_role("basket", assignment.unassigned_columns)
    return {name: rank for name, rank in ranks.items() if can_be_basket(name, rank)}


def _resolve_user_column(assignment: RoleAssignment) -> None:
    profile = assignment.profile
    candidates = {
        name: rank
        for name, rank in assignment.get_candidates("user").items()
        if rank < NESTED_MATCH_RANK
        or (profile.count_non_null(name) and not assignment.is_item_attribute(name))
    }
    distinct_counts = [profile.count_distinct(name) for name in candidates if profile.count_repeats(name)]
    max_distinct_count = max(distinct_counts, default=0)
    if max_distinct_count >= _MIN_USER_CARDINALITY_RATIO:
        max_shared_count = min(_MAX_SHARED_ACCOUNTS, max_distinct_count / _MIN_USER_CARDINALITY_RATIO)
        candidates = keep_preferred(candidates, lambda name: profile.count_distinct(name) > max_shared_count)
    # Without session ids a row that lacks a user is dropped, so the column must be nearly the fullest.
    session_column = assignment.roles.get("session")
    has_sessions = session_column is not None and profile.is_mostly_filled(
        session_column, _NEARLY_ALL_FRACTION
    )
    min_fill = _MIN_RELATIVE_FILL if has_sessions else _NEARLY_ALL_FRACTION
    _assign_role(assignment, "user", assignment.keep_fullest(candidates, min_fill))


def _resolve_label_column(assignment: RoleAssignment) -> None:
    profile = assignment.profile
    item_column = assignment.roles.get("item")
    if not item_column:
        return

    def can_be_label(name: str, rank: int) -> bool:
        if get_field_words(name) == ["label"] and is_flag_column(profile, name):
            return False
        item_count = profile.count_distinct(item_column)
        label_count = profile.count_distinct(name)
        if rank >= SUFFIX_MATCH_RANK:
            return profile.is_determined_by(name, item_column) and label_count >= item_count / 2
        violation_rate = profile.compute_dependency_violation_rate(name, item_column) or 0
        pair_count = profile.count_distinct(item_column, name)
        is_shared = (
            label_count < pair_count / _MIN_ITEMS_PER_SHARED_LABEL and item_count >= MIN_PROFILE_ROWS / 2
        )
        if is_shared:
            return violation_rate < _MAX_SHARED_LABEL_VIOLATION_RATE and label_count != 1
        return violation_rate < _MAX_LABEL_VIOLATION_RATE

    candidates = assignment.get_candidates("label")
    candidates = {name: rank for name, rank in candidates.items() if can_be_label(name, rank)}
    _assign_optional_role(assignment, "label", candidates)


def _resolve_event_id_column(assignment: RoleAssignment) -> None:
    """Assign a column that identifies events, and not their type or a concert that tickets are sold for."""
    profile, roles = assignment.profile, assignment.roles
    id_columns = [roles[role] for role in ("user", "session") if role in roles]
    fullest_id_columns = [max(id_columns, key=profile.count_non_null)] if id_columns else []
    detail_columns = [roles[role] for role in ("item", "time") if role in roles]

    def is_unique_per_event(name: str) -> bool:
        event_counts = (
            profile.count_distinct(name, column, *fullest_id_columns) for column in detail_columns
        )
        event_count = max(min(event_counts, default=0), 1)
        return profile.count_distinct(name) >= _MIN_EVENT_ID_DISTINCT_FRACTION * event_count

    candidates = assignment.get_candidates("event_id")
    candidates = {name: rank for name, rank in candidates.items() if is_unique_per_event(name)}
    _assign_optional_role(assignment, "event_id", candidates)


def _assign_optional_role(assignment: RoleAssignment, role: str, candidates: Candidates) -> None:
    """Assign the first of the best candidates, without reporting a tie."""
    best_candidates = keep_best_ranked(assignment.keep_fullest(candidates, _MIN_RELATIVE_FILL))
    _assign_role(assignment, role, keep_first(best_candidates))


def _assign_role(assignment: RoleAssignment, role: str, candidates: Candidates) -> None:
    """Assign the first of the best candidates. A tie is a problem, unless the columns are equivalent."""
    if not candidates:
        return
    profile = assignment.profile
    names = list(keep_best_ranked(candidates))
    first_name, *other_names = names
    assignment.roles[role] = first_name
    are_equivalent = all(
        profile.is_determined_by(first_name, name) and profile.is_determined_by(name, first_name)
        for name in other_names
    )
    if not are_equivalent:
        assignment.suggested_settings[role] = first_name
        assignment.problems.append(describe_ambiguous_columns(role, names, role))
    elif other_names and role == "item":
        assignment.notes.append(
            f"{format_names(names)} name the same items, and the first is used. To change that, set item."
        )
