"""The placeholder values that logs and live events hold in place of a missing id."""

MISSING_ITEM_IDS = (
    *("", "\\N", "(not set)", "NA", "N/A", "#N/A", "<NA>", "NaN", "null", "(null)", "none", "(none)", "nil"),
    *("-", "undefined", "unknown"),
)
"""Values that mean "no item"."""
ANONYMOUS_IDS = (
    *MISSING_ITEM_IDS,
    "anonymous",
    "guest",
    "-1",
    "-1.0",
    "00000000-0000-0000-0000-000000000000",
)
"""Values that mean "no user" or "no session"."""
