"""Find the rows that a label, a click flag or a rating marks as showing no interest."""

import re
from dataclasses import dataclass

import pyarrow as pa

from trailvec.data.ragged import BoolArray
from trailvec.ingest.schema_inference.column_profile import ColumnProfile
from trailvec.ingest.schema_inference.event_columns import EVENT_VALUE_PATTERN
from trailvec.ingest.schema_inference.value_rules import (
    MIN_VALID_CELL_FRACTION,
    NEGATIVE_VALUE_PATTERN,
    POSITIVE_VALUE_PATTERN,
    ZERO_VALUE_PATTERN,
    ValueRule,
    mask_matching_rows,
)
from trailvec.settings.column_names import get_field_words

_MAX_GRADE_COUNT = 11
"""Distinct values of a graded label: 0 to 10. A column with more holds codes."""
_MIN_EXPLICIT_LIKE_FRACTION = 0.25
"""A `liked` flag that is set this often records verdicts. A rarer one is a bonus on ordinary plays."""

# Patterns of column names, as words without "is", "was", "has" or "user" before them.
_GRADED_LABEL_NAMES = "label|click(s|ed)?|clk|click (count|flag|label)|relevance"
_BINARY_LABEL_NAMES = "relevant|reward|feedback|interaction|interacted|engaged|positive|target|interested"
_RATING_NAMES = "rating|stars|vote|preference"
_LIKE_NAMES = "liked?|thumbs up"
_DISLIKE_NAMES = "disliked?|hated?|not interested|thumbs down"
_CONVERSION_NAMES = (
    "purchase[ds]?|bought|buy|ordered|conversions?|converted|booked|booking|(add(ed)? to )?cart"
    "|follow|share|forward|comment|favou?rite|saved?|long view"
)
_PURCHASE_TYPE_PATTERN = "purchas|order|buy|cart|checkout|transaction"
_NUMBER_OR_FLAG_PATTERN = f"{POSITIVE_VALUE_PATTERN}|{ZERO_VALUE_PATTERN}|{NEGATIVE_VALUE_PATTERN}"
_BINARY_VALUE_PATTERN = rf"^\s*(-?1([.,]0*)?(e\+?0+)?|t|true|y|yes)\s*$|{ZERO_VALUE_PATTERN}"


@dataclass(frozen=True)
class FeedbackRules:
    """The rules that identify negative feedback.

    Attributes:
        rejections: Select the rows that reject their item, as a negative rating does.
        non_responses: Select the rows with a label or click flag of 0.
        responses: Select the rows that show interest despite that, such as a purchase without a click.
    """

    rejections: tuple[ValueRule, ...] = ()
    non_responses: tuple[ValueRule, ...] = ()
    responses: tuple[ValueRule, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The columns that the rules read."""
        return [rule.column for rule in (*self.rejections, *self.non_responses, *self.responses)]

    def mask_negative_rows(self, table: pa.Table) -> BoolArray:
        """Return whether each row of `table` is negative feedback; shape (len(table),)."""
        has_no_response = mask_matching_rows(table, self.non_responses)
        if has_no_response.any():
            has_no_response &= ~mask_matching_rows(table, self.responses)
        return has_no_response | mask_matching_rows(table, self.rejections)


def infer_feedback_rules(
    profile: ColumnProfile, roles: dict[str, str], has_baskets: bool
) -> tuple[FeedbackRules, list[str]]:
    """Return the rules that apply to a log, and a note for each label that is ignored.

    Args:
        profile: A sample of the log.
        roles: The column of each role. Of those, only the event column may also be feedback.
        has_baskets: Whether rows are order lines.
    """
    id_columns = {name for role, name in roles.items() if role != "event"}
    rejections, non_responses, responses, notes = [], [], [], []
    for column in profile.column_names:
        name = re.sub("^(is|was|has|user) ", "", " ".join(get_field_words(column)))
        is_response_name = re.fullmatch(
            f"{_GRADED_LABEL_NAMES}|{_BINARY_LABEL_NAMES}|{_LIKE_NAMES}|{_CONVERSION_NAMES}", name
        )
        if not is_response_name and not re.fullmatch(f"{_RATING_NAMES}|{_DISLIKE_NAMES}", name):
            continue
        if column in id_columns or not _has_mostly_values(profile, column, _NUMBER_OR_FLAG_PATTERN):
            continue
        is_binary = _has_mostly_values(profile, column, _BINARY_VALUE_PATTERN)
        # Negative samples may be other items than the positive ones, so a binary label is never an attribute.
        is_binary_label = is_binary and is_response_name
        if not is_binary_label and profile.is_constant_within(column, roles["item"]):
            continue
        if re.fullmatch(_DISLIKE_NAMES, name):
            rejections.append(ValueRule(column, POSITIVE_VALUE_PATTERN))
            continue
        if is_response_name:
            responses.append(ValueRule(column, POSITIVE_VALUE_PATTERN))
        # A purchase shows interest whether or not it was clicked or reviewed, unless it is a negative sample.
        is_label = _is_label(profile, column, name, is_binary) and (name == "label" or not has_baskets)
        if is_label and (group_column := _find_described_column(profile, column, roles)):
            notes.append(
                f"{column} only follows {group_column}, so it drops no row. To drop by it, set where."
            )
            continue
        if is_label or re.fullmatch(f"{_RATING_NAMES}|{_LIKE_NAMES}", name):
            rejections.append(ValueRule(column, NEGATIVE_VALUE_PATTERN))
        if is_label:
            non_responses.append(ValueRule(column, ZERO_VALUE_PATTERN))
    if (
        "event" in roles
        and non_responses
        and all(get_field_words(rule.column) != ["label"] for rule in non_responses)
    ):
        responses.append(ValueRule(roles["event"], _PURCHASE_TYPE_PATTERN))
    return FeedbackRules(tuple(rejections), tuple(non_responses), tuple(responses)), notes


def is_flag_column(profile: ColumnProfile, column: str) -> bool:
    """Return whether `column` has values, and nearly each is 0, 1, -1, or a word such as true or no."""
    return profile.count_non_null(column) > 0 and _has_mostly_values(profile, column, _BINARY_VALUE_PATTERN)


def _is_label(profile: ColumnProfile, column: str, name: str, is_binary: bool) -> bool:
    """Return whether a 0 in the column means that the user showed no interest."""
    if re.fullmatch(_GRADED_LABEL_NAMES, name):
        return name != "label" or profile.count_distinct(column) <= _MAX_GRADE_COUNT
    if not is_binary:
        return False
    positive_fraction = profile.compute_match_rate(column, POSITIVE_VALUE_PATTERN)
    if re.fullmatch(_LIKE_NAMES, name):
        return positive_fraction >= _MIN_EXPLICIT_LIKE_FRACTION
    if re.fullmatch(_RATING_NAMES, name):
        # On a scale of -1, 0 and 1, or with 0 alone, 0 means "not rated".
        is_negative = ValueRule(column, NEGATIVE_VALUE_PATTERN).mask_values(profile.get_raw_text(column))
        return 0 < positive_fraction < 1 and not is_negative.any()
    return re.fullmatch(_BINARY_LABEL_NAMES, name) is not None


def _find_described_column(profile: ColumnProfile, column: str, roles: dict[str, str]) -> str | None:
    """Return the role's column whose outcome a label states, as "the session ended in a purchase" does."""
    for role in ("session", "user", "event"):
        role_column = roles.get(role)
        if not role_column or role_column == column or not profile.is_constant_within(column, role_column):
            continue
        if role != "event" or profile.compute_match_rate(role_column, EVENT_VALUE_PATTERN) == 1:
            return role_column
    return None


def _has_mostly_values(profile: ColumnProfile, column: str, pattern: str) -> bool:
    """Return whether nearly every value other than a placeholder matches the regex `pattern`."""
    values = profile.get_text(column).drop_null()
    return not len(values) or bool(
        ValueRule(column, pattern).mask_values(values).mean() >= MIN_VALID_CELL_FRACTION
    )
