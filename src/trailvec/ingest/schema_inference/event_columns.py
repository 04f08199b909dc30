"""Find the rows that show no interest although their event column does not say so.

Such a row has a type like `remove` in a second column, or lists items that were only displayed.
"""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.event_types import is_interest_type, normalize_event_type
from trailvec.data.ragged import BoolArray, IntArray
from trailvec.ingest.readers.conversion import cast_to_text
from trailvec.ingest.schema_inference.column_profile import ColumnProfile
from trailvec.ingest.schema_inference.role_assignment import RoleAssignment
from trailvec.ingest.schema_inference.value_rules import has_scalar_column
from trailvec.settings.column_names import NESTED_MATCH_RANK, get_field_words, rank_columns_for_role

EVENT_VALUE_PATTERN = (
    "view|click|purchas|cart|buy|order|like|play|read|visit|search|checkout|impression|rat(e|ing)|sale"
    "|detail|remove|^add"
)
"""Occurs in the usual names of event types."""
MAX_EVENT_TYPES_FOR_WEAK_NAME = 100
"""Distinct values that a column of event types may have, unless its name clearly suggests the role."""

_ACTION_VALUE_PATTERN = (
    "((product|item|page)[ _-]?)?(view|click|detail|purchase|buy|add|cart|checkout|like|play|watch|pv|fav)"
    "(s|d|ed)?([ _-]?(to[ _-]?\\w+|item|product))?"
)
"""A whole event type that shows interest. It identifies a column whose name suggests nothing."""
_OTHER_SUBJECT_WORDS = {"status", "state", "reason", "prev", "previous", "last", "next", "first"}
"""Words in the name of a column whose actions are not those of its row."""
_CHOSEN_LIST_PATTERN = (
    "order|purchas|checkout|cart|basket|bag|buy|bought|transaction|pay|sale|sold|wish|save|shipping|conver"
    "|book|add|click|select|like|(?<!dis)play(?!list)|detail|(view.?(item|product)|product.?view(ed)?)$"
    "|kauf|bestell|command|achat|pedido|compra"
)
"""Occurs in the types of events in which a user chooses all the listed items."""
_SUGGESTED_LIST_PATTERN = "recommend|suggest|related|upsell|list.?view"
_MIN_DISPLAYED_LIST_LENGTH = 3
"""The median number of items from which an event lists what was displayed, unless it is a purchase."""


@dataclass(frozen=True)
class EventTypeRules:
    """What decides, besides the names in the event column, whether a row shows interest.

    Attributes:
        secondary_columns: Further columns of event types. A type in one of them that shows no interest
            becomes the row's type.
        displayed_types: The normalized types of events that only list displayed items.
    """

    secondary_columns: tuple[str, ...] = ()
    displayed_types: frozenset[str] = field(default_factory=frozenset)

    def is_interest_type(self, event_type: str, requested_types: tuple[str, ...] = ()) -> bool:
        """Return `is_interest_type` of the arguments, with `displayed_types` excluded by default too."""
        is_displayed = not requested_types and event_type in self.displayed_types
        return not is_displayed and is_interest_type(event_type, requested_types)

    def apply_secondary_columns(self, table: pa.Table, raw_types: pa.Array) -> pa.Array:
        """Return `raw_types`, the event column of `table` as text, overridden by the secondary columns."""
        for name in self.secondary_columns:
            if has_scalar_column(table, name):
                secondary_types = cast_to_text(table[name], name, is_id=False)
                raw_types = pc.if_else(self.mask_no_interest(secondary_types), secondary_types, raw_types)
        return raw_types

    def mask_no_interest(self, raw_types: pa.Array) -> BoolArray:
        """Return whether each of the strings `raw_types` shows no interest by default."""
        distinct_types = pc.unique(raw_types).to_pylist()
        matches = [name for name in distinct_types if not self.is_interest_type(normalize_event_type(name))]
        return np.asarray(pc.is_in(raw_types, pa.array(matches, pa.string())), bool)


def infer_event_type_rules(
    assignment: RoleAssignment, item_columns: list[str], row_locations: IntArray
) -> tuple[EventTypeRules, list[str]]:
    """Return the rules of a log, and a note for each secondary column that drops a sampled row.

    Args:
        assignment: The final roles. A disabled event role disables all rules.
        item_columns: The item column, and the field of a list that completes it, if any.
        row_locations: The source and line of each row of the profile. The items of one list share theirs.
    """
    if assignment.configured_roles.get("event") == "":
        return EventTypeRules(), []
    profile, event_column = assignment.profile, assignment.roles.get("event")
    candidates = _list_secondary_columns(assignment)
    displayed_types = set[str]()
    if (row_locations[1:] == row_locations[:-1]).any():
        for name in filter(None, [event_column, *candidates]):
            displayed_types |= _find_displayed_types(assignment, name, item_columns, row_locations)
    rules = EventTypeRules(displayed_types=frozenset(displayed_types))
    secondary_columns, notes = [], []
    for name in candidates:
        no_interest_mask = rules.mask_no_interest(profile.get_text(name))
        if no_interest_mask.all():
            continue  # It names the table, such as "impression", and another column has the outcome.
        secondary_columns.append(name)
        if no_interest_mask.any():
            notes.append(f"{name} also holds event types, and those that show no interest are dropped.")
    return EventTypeRules(tuple(secondary_columns), rules.displayed_types), notes


def _list_secondary_columns(assignment: RoleAssignment) -> list[str]:
    """Return the columns without a role that hold event types, by their names or else by their values."""
    profile, event_column = assignment.profile, assignment.roles.get("event")
    names = [
        name
        for name, rank in rank_columns_for_role("event", assignment.unassigned_columns).items()
        if (rank < NESTED_MATCH_RANK and get_field_words(name) != ["type"])
        or profile.compute_match_rate(name, EVENT_VALUE_PATTERN) > 0
    ]
    if not event_column or profile.count_distinct(event_column) < 2:
        other_names = [name for name in assignment.unassigned_columns if name not in names]
        names += [name for name in other_names if _has_action_values(profile, name)]
    return [
        name
        for name in names
        if profile.count_distinct(name) <= MAX_EVENT_TYPES_FOR_WEAK_NAME
        and not profile.is_constant_within(name, assignment.roles["item"])
    ]


def _has_action_values(profile: ColumnProfile, name: str) -> bool:
    """Return whether most of the column's first distinct values are event types, and one shows interest."""
    if _OTHER_SUBJECT_WORDS.intersection(get_field_words(name)):
        return False
    values = list(map(normalize_event_type, profile.list_leading_values(name)))
    action_count = sum(re.fullmatch(_ACTION_VALUE_PATTERN, value) is not None for value in values)
    if not action_count:
        return False
    return action_count + sum(not is_interest_type(value) for value in values) > len(values) / 2


def _find_displayed_types(
    assignment: RoleAssignment, event_column: str, item_columns: list[str], row_locations: IntArray
) -> set[str]:
    """Return the types that list several items without buying them, where other events name one item."""
    profile, time_column = assignment.profile, assignment.roles.get("time")
    quantity_columns = [
        name for name in profile.column_names if {"quantity", "qty"}.intersection(get_field_words(name))
    ]
    rows = pa.table(
        {
            "location": row_locations,
            "type": profile.get_text(event_column),
            # A list of records that each have a time is a history, and not one event.
            "time": profile.get_text(time_column) if time_column else row_locations,
            "has_quantity": _mask_any_present(profile, quantity_columns),
        }
    ).filter(_mask_any_present(profile, item_columns))
    events = rows.group_by(["location", "type", "time"], use_threads=False).aggregate(
        [([], "count_all"), ("has_quantity", "any")]
    )
    summaries = events.group_by("type", use_threads=False).aggregate(
        [("count_all", "approximate_median"), ("has_quantity_any", "all")]
    )
    median_lengths = summaries["count_all_approximate_median"].to_numpy()
    if not (median_lengths < 2).any():
        return set()
    has_quantities = np.asarray(summaries["has_quantity_any_all"], bool)
    list_types = summaries["type"].filter((median_lengths >= _MIN_DISPLAYED_LIST_LENGTH) & ~has_quantities)
    return {
        name
        for name in map(normalize_event_type, list_types.drop_null().to_pylist())
        if re.search(_SUGGESTED_LIST_PATTERN, name) or not re.search(_CHOSEN_LIST_PATTERN, name)
    }


def _mask_any_present(profile: ColumnProfile, names: list[str]) -> BoolArray:
    """Return whether each row of the profile has a value in any of the columns `names`."""
    is_present = np.zeros(profile.row_count, bool)
    for name in names:
        is_present |= np.asarray(profile.get_text(name).is_valid(), bool)
    return is_present
