"""Which event types show interest in an item. Logs, `fit` and queries share this rule."""

import re
from collections.abc import Collection
from functools import lru_cache

_DISPLAY_PATTERN = (
    "impression"
    "|^(view_?item_?list|view_?promotion|view_?search_?results|product_list_viewed|promotion_viewed)$"
    "|^((item|product|rec|recommendation|list)s?_?)?(ranking|slate|display(ed)?|shown|exposure|exposed)$"
    "|^(item|product|rec|recommendation|list)s?_?served$"
)
"""Types whose items were shown to the user, and not chosen by the user."""
_NEGATIVE_PATTERN = (
    "remove|^(not_?interested|thumbs?_?down|negative(_?feedback)?|no_?click|not_?clicked)$"
    "|(^|_)(dislike|unlike|unfav|unfavou?rite|unfollow|unsave|downvote|skip|hide|dismiss|delete|refund"
    "|return|cancel|cancellation)(s|d|[lp]?ed)?(_|$)"
)
"""Types that reject an item, or reverse an earlier event."""
_NO_INTEREST_REGEX = re.compile(f"{_DISPLAY_PATTERN}|{_NEGATIVE_PATTERN}")


def normalize_event_type(raw_type: str | None) -> str:
    """Return an event type in lower case and without outer whitespace. A missing type is ""."""
    return (raw_type or "").strip().lower()


def is_interest_type(event_type: str, requested_types: Collection[str] = ()) -> bool:
    """Return whether events of a type are learned from.

    Args:
        event_type: A result of `normalize_event_type`.
        requested_types: The setting event_types. If it is empty, every type is learned from except
            impressions and negative feedback.
    """
    return event_type in requested_types if requested_types else not _matches_no_interest(event_type)


@lru_cache(4096)
def _matches_no_interest(event_type: str) -> bool:
    return _NO_INTEREST_REGEX.search(re.sub(r"[\W_]+", "_", event_type)) is not None
