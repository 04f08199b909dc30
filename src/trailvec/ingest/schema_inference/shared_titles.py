"""Detect items that are identified by a title which several artists, authors or brands share."""

import re

from trailvec.ingest.schema_inference.composite_columns import NAME_SEPARATOR
from trailvec.ingest.schema_inference.role_assignment import RoleAssignment
from trailvec.settings.column_names import get_field_words

_TITLE_NAME_PATTERN = "(.* )?(name|title|description)|track|song|book|movie|episode|product"
_CREATOR_NAME_PATTERN = (
    "(.* )?(artist|author|band|performer|singer|composer|creator|director|brand|manufacturer|show|series"
    "|podcast)s?( (name|id|title))?"
)


def report_shared_titles(assignment: RoleAssignment) -> None:
    """Add a problem to `assignment` if the inferred item column is a title that several creators use.

    The remedy changes every item's id, so it is suggested and not applied.
    """
    profile, item_column = assignment.profile, assignment.roles.get("item")
    if not item_column or "item" in assignment.configured_roles:
        return
    if not re.fullmatch(_TITLE_NAME_PATTERN, " ".join(get_field_words(item_column))):
        return
    label_column = assignment.roles.get("label")
    for name in filter(None, [label_column, *assignment.unassigned_columns]):
        if not re.fullmatch(_CREATOR_NAME_PATTERN, " ".join(get_field_words(name))):
            continue
        if profile.count_distinct(item_column, name) > profile.count_distinct_within(item_column, name):
            composite_name = NAME_SEPARATOR.join([item_column, name])
            assignment.suggested_settings["item"] = composite_name
            assignment.problems.append(
                f"Some values of {item_column!r} occur with more than one {name!r}, so different items would "
                f"be merged. Give --item {composite_name!r} to keep them apart, or --item {item_column!r} "
                "if they are the same."
            )
            return
