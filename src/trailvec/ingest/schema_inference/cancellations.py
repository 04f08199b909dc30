"""Find the rows that reverse a purchase, from the columns' names and values."""

import re
from collections.abc import Collection

from trailvec.ingest.schema_inference.column_profile import ColumnProfile
from trailvec.ingest.schema_inference.value_rules import NEGATIVE_VALUE_PATTERN, ValueRule
from trailvec.settings.column_names import tokenize_column_name

MAX_CANCELLED_FRACTION = 0.8
"""Fraction of sampled rows above which a column cannot be marking cancellations.

A stock ledger logs every sale as a negative quantity, and a library sets `returned_at` on every loan.
"""

_REVERSED_WORDS = "cancell?ed|refunded|returned|voided"
_REVERSAL_WORDS = "cancel|cancellation|refund|return|void"
_STATUS_PATTERN = rf"^\s*(({_REVERSED_WORDS}|failed)([^a-z]|$)|({_REVERSAL_WORDS})\s*$)"
_SUBJECT_WORDS = (
    "(order|invoice|transaction|payment|financial|purchase|sale|line|lineitem|line item|order item)"
)
_VALUE_PATTERNS = {
    # A negative quantity, unless the column is a stock level.
    r"(?!.*(stock|inventory|available|remaining|hand|balance))"
    r"(.* )?(qty|quantity|units|menge|cantidad)( (ordered|sold|purchased|refund))?": NEGATIVE_VALUE_PATTERN,
    # A status such as "Cancelled by customer", but not "returning" or "refund denied".
    f"status|(.* )?({_SUBJECT_WORDS}|{_REVERSAL_WORDS}) status|{_SUBJECT_WORDS} (state|type)": (
        _STATUS_PATTERN
    ),
    # A flag, an amount or a date that is set. A `return_date` belongs to a trip or a loan.
    f"(?!return (at|on|date))(is |was )?(order |product )?"
    f"({_REVERSED_WORDS}|{_REVERSAL_WORDS})( (at|on|date|flag))?": (
        rf"[1-9]|^\s*(t|true|y|yes|x)\s*$|{_STATUS_PATTERN}"
    ),
}
"""For each pattern of column names, the pattern of the values that mark a cancellation."""


def infer_cancellation_rules(
    profile: ColumnProfile, role_columns: Collection[str]
) -> tuple[tuple[ValueRule, ...], list[str]]:
    """Return the rules that apply to a log, and a note for each column that marks too many rows.

    Args:
        profile: A sample of the log.
        role_columns: Columns that have a role. The event column is left to `event_types`.
    """
    candidates = [
        ValueRule(column, value_pattern)
        for column in profile.column_names
        for name_pattern, value_pattern in _VALUE_PATTERNS.items()
        if column not in role_columns and re.fullmatch(name_pattern, " ".join(tokenize_column_name(column)))
    ]
    rules, notes = [], []
    for rule in candidates:
        cancelled_fraction = rule.mask_values(profile.get_raw_text(rule.column)).mean()
        if cancelled_fraction <= MAX_CANCELLED_FRACTION:
            rules.append(rule)
        else:
            notes.append(
                f"{rule.column} would mark over {MAX_CANCELLED_FRACTION:.0%} of the sampled rows as "
                "cancellations, so it is ignored. To drop rows by it, set where."
            )
    return tuple(rules), notes
