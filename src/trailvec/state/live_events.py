"""Parse live events, and drop those that the ingestion of a log would drop."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta, tzinfo
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary
from zoneinfo import ZoneInfo

from trailvec.data.event_types import is_interest_type, normalize_event_type
from trailvec.data.id_map import normalize_id
from trailvec.data.placeholder_ids import ANONYMOUS_IDS
from trailvec.data.session_input import parse_event_time
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.errors import DataError
from trailvec.settings import Settings, parse_settings
from trailvec.settings.log import DEFAULT_SESSION_GAP
from trailvec.state.histories import LiveEvent
lazy from trailvec.model import Model

MAX_TEXT_LENGTH = 1000
"""Characters of a live event's user, item, type and event id."""
MAX_CLOCK_SKEW = MICROSECONDS_PER_DAY
"""How far ahead of the server's clock a time may be. A local time that is read as UTC is up to 14 h ahead."""
_EVENT_KEYS = frozenset(("user", "item", "event", "time", "event_id"))
_RULE_SETTINGS = ("event_types", "anonymous_ids", "timezone", "session_gap", "drop_repeats")


class EventRules(NamedTuple):
    """The settings of a log that apply to live events too.

    Attributes:
        event_types: The setting of that name.
        anonymous_ids: The lower-case user ids that mean "no user".
        timezone: The zone of times with no offset.
        session_gap: Microseconds. A longer pause ends a session.
        drop_repeats: The setting of that name.
    """

    event_types: tuple[str, ...]
    anonymous_ids: frozenset[str]
    timezone: tzinfo
    session_gap: int
    drop_repeats: bool

    @classmethod
    def from_settings(cls, settings: Settings) -> EventRules:
        """Return the rules of a log that is read with these settings."""
        return cls(
            settings.event_types,
            frozenset(user_id.lower() for user_id in (*ANONYMOUS_IDS, *settings.anonymous_ids)),
            ZoneInfo(settings.timezone),
            (settings.session_gap or DEFAULT_SESSION_GAP) // timedelta(microseconds=1),
            settings.drop_repeats,
        )

    @classmethod
    def from_model(cls, model: Model) -> EventRules:
        """Return the rules of the model's training log, which are cached for the model's lifetime."""
        rules = _RULES_BY_MODEL.get(model)
        if rules is None:
            recorded = model.metadata.settings
            values = {name: recorded[name] for name in _RULE_SETTINGS if recorded.get(name)}
            rules = _RULES_BY_MODEL[model] = cls.from_settings(parse_settings(values))
        return rules

    def accepts_event_type(self, event_type: str | None) -> bool:
        """Return whether events of this lower-case type belong in a history. Those with no type do."""
        return event_type is None or is_interest_type(event_type, self.event_types)

    def is_anonymous(self, user_id: str) -> bool:
        """Return whether user_id is a placeholder, such as guest, that many visitors share."""
        return user_id.strip().lower() in self.anonymous_ids


_RULES_BY_MODEL: WeakKeyDictionary[Model, EventRules] = WeakKeyDictionary()


def parse_live_events(
    events: Iterable[Mapping[str, Any]], model_rules: Sequence[EventRules], now: int
) -> tuple[dict[str, list[LiveEvent]], Counter[str]]:
    """Return the usable events by user id, and the number of events dropped for each reason.

    Args:
        events: Mappings with `user` and `item`, and optionally `event`, `time` and `event_id`.
        model_rules: The rules of each model that reads the histories. An event is retained if any of them
            uses its type. The first supplies the time zone.
        now: The current time, in microseconds since 1970 UTC.

    Raises:
        DataError: An event is malformed. The message names its index.
    """
    events_by_user = defaultdict(list)
    drop_counts: Counter[str] = Counter()
    for index, fields in enumerate(events):
        try:
            user_id, event = _parse_event(fields, model_rules[0].timezone, now)
        except DataError as error:
            raise DataError(f"events[{index}]: {error}") from None
        if event.time > now + MAX_CLOCK_SKEW:
            drop_counts["implausible_time"] += 1
        elif not any(rules.accepts_event_type(event.event_type) for rules in model_rules):
            drop_counts["event_type"] += 1
        elif any(rules.is_anonymous(user_id) for rules in model_rules):
            drop_counts["no_user"] += 1
        else:
            events_by_user[user_id].append(event)
    return events_by_user, drop_counts


def normalize_user_id(user_id: Any) -> str:
    """Return a user id as text, or raise a DataError that does not quote it."""
    try:
        text = normalize_id(user_id)
        text.encode()
    except DataError, UnicodeError:
        raise DataError("A user id is Unicode text or an integer.") from None
    return text


def _parse_event(fields: Any, timezone: tzinfo, now: int) -> tuple[str, LiveEvent]:
    if not isinstance(fields, Mapping) or not {"user", "item"} <= fields.keys() <= _EVENT_KEYS:
        raise DataError("An event has the keys user and item, and may have event, time and event_id.")
    user_id = normalize_user_id(fields["user"])
    time, event_id = fields.get("time"), fields.get("event_id")
    event = LiveEvent(
        item=normalize_id(fields["item"]),
        event_type=normalize_event_type(str(fields.get("event") or "")) or None,
        time=now if time is None else parse_event_time(time, timezone),
        received_time=now,
        event_id=None if event_id in (None, "") else str(event_id),
    )
    texts = (user_id, event.item, event.event_type or "", event.event_id or "")
    if not event.item or max(map(len, texts)) > MAX_TEXT_LENGTH:
        raise DataError(
            f"item must not be empty, and user, item, event and event_id may have {MAX_TEXT_LENGTH:,} "
            "characters each."
        )
    return user_id, event
