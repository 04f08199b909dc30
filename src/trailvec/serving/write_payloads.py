"""The schemas of write requests. Their docstrings appear in the OpenAPI document."""

from typing import Any, NotRequired, TypedDict

from pydantic import BaseModel, with_config

from trailvec.ranking.filter_options import Id, JsonArray
from trailvec.serving.payloads import STRICT_CONFIG
from trailvec.serving.request_limits import MAX_BODY_BYTES, MAX_FILTER_IDS, MAX_OBJECT_KEYS, check_limit
from trailvec.state.live_events import MAX_TEXT_LENGTH

MAX_POSTED_EVENTS = 10_000
WRITE_LIMITS_DESCRIPTION = (
    f"A request may have {MAX_BODY_BYTES:,} bytes, and {MAX_POSTED_EVENTS:,} events or {MAX_FILTER_IDS:,} "
    f"unavailable ids. Each field of an event may have {MAX_TEXT_LENGTH:,} characters."
)


@with_config(STRICT_CONFIG)
class UserEventPayload(TypedDict):
    """One user's event."""

    user: Id
    item: Id
    event: NotRequired[str | None]
    """Its type, such as view or purchase."""
    time: NotRequired[str | int | float | None]
    """ISO 8601 text, or seconds or milliseconds since 1970. Default: now."""
    event_id: NotRequired[Id | None]
    """An id that a retry repeats."""


class EventsRequest(BaseModel):
    """Append events to users' histories. The next query sees them, and a retry adds nothing."""

    model_config = STRICT_CONFIG

    events: JsonArray[UserEventPayload]
    """The events, of any users."""


class AvailabilityRequest(BaseModel):
    """Replace the set of items that no list may hold, for all models."""

    model_config = STRICT_CONFIG

    unavailable: JsonArray[Id]
    """Item ids. An empty list makes every item available."""


def check_write_size(fields: dict[str, Any]) -> None:
    """Raise an HTTPException with status 413 if a decoded, unvalidated body exceeds a limit."""
    check_limit(len(fields), MAX_OBJECT_KEYS, "fields")
    events, unavailable = fields.get("events"), fields.get("unavailable")
    if isinstance(unavailable, list):
        check_limit(len(unavailable), MAX_FILTER_IDS, "ids in unavailable")
    if isinstance(events, list):
        check_limit(len(events), MAX_POSTED_EVENTS, "events")
        for event in filter(lambda event: type(event) is dict, events):
            check_limit(len(event), MAX_OBJECT_KEYS, "fields in an event")
            text_lengths = [len(value) for value in event.values() if type(value) is str]
            check_limit(max(text_lengths, default=0), MAX_TEXT_LENGTH, "characters in an event's field")
