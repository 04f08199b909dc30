"""A user's stored history, and the rules that bound it and merge new events into it.

A history has two values, so that an import never overwrites a live event: the sessions that imports read from
a log, and the live events that callers appended. Both are JSON arrays. Times are microseconds since 1970 UTC.
"""

from bisect import bisect_right
from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

import orjson

from trailvec.data.queries import MISSING_TIME
from trailvec.data.time_units import MICROSECONDS_PER_DAY

RETRY_WINDOW = 60_000_000
"""Microseconds in which a repeat of a user's last untimed events is a retry. Clients time out sooner."""
MATCH_TOLERANCE = 60_000_000
"""Microseconds by which a log's time for an event may differ from the time of its live copy."""

type StoredEvent = tuple[str, str | None, int]
"""An item id, an event type, and a time or MISSING_TIME. Decoded JSON has a list in place of the tuple."""
type StoredSession = list[StoredEvent]


class HistoryLimits(NamedTuple):
    """The bounds of a history.

    Attributes:
        max_events: The number of its newest events that are retained.
        max_age: Microseconds for which an event is retained.
    """

    max_events: int
    max_age: int


class LiveEvent(NamedTuple):
    """An event that a caller appended.

    Attributes:
        item: The item's id.
        event_type: The lower-case type, if it has one.
        time: The caller's time, or else received_time.
        received_time: When it was appended.
        event_id: The caller's id for it, if it has one.
    """

    item: str
    event_type: str | None
    time: int
    received_time: int
    event_id: str | None

    def get_expiry_time(self, max_age: int) -> int:
        """Return when the event is dropped. One that continues an old imported log ages from its receipt."""
        expiry_time = self.time + max_age
        return expiry_time if expiry_time > self.received_time else self.received_time + max_age

    def get_identity(self) -> tuple[str, str | None, str | int] | None:
        """Return a value that only a retry shares, or None if the caller gave no id and no time."""
        if self.event_id is not None:
            return self.item, self.event_type, self.event_id
        return None if self.time == self.received_time else (self.item, self.event_type, self.time)


class ImportedHistory(NamedTuple):
    """The sessions that imports read for one user.

    Attributes:
        clock_offset: The import's time minus the time of the log's last event. Age is measured on the log's
            clock, so that an old log can be imported, and then ages like a current one.
        has_dates_only: Whether the log's times have no time of day.
        sessions: Non-empty sessions, in order of their start.
    """

    clock_offset: int
    has_dates_only: bool
    sessions: list[StoredSession]


def decode_imported(value: bytes) -> ImportedHistory:
    """Return the history that a stored value holds."""
    return ImportedHistory(*orjson.loads(value))


def decode_live(value: bytes | None, limits: HistoryLimits, now: int) -> list[LiveEvent]:
    """Return the live events of a stored value that have not expired at the time now, in time order."""
    events = map(LiveEvent._make, orjson.loads(value)) if value else ()
    return [event for event in events if event.get_expiry_time(limits.max_age) > now]


def encode_live(events: list[LiveEvent]) -> bytes:
    """Return the stored value for live events."""
    return orjson.dumps(list(map(tuple, events)))


def append_live_events(
    stored_events: list[LiveEvent], new_events: list[LiveEvent], max_events: int
) -> tuple[list[LiveEvent], int]:
    """Return a user's live events with the new ones, in time order, and the number of dropped duplicates.

    Args:
        stored_events: The user's live events, in time order.
        new_events: The user's events in one request, in its order.
        max_events: The number of newest events to retain.
    """
    is_retry = _is_untimed_retry(stored_events, new_events)
    identities = {event.get_identity() for event in stored_events}
    events = list(stored_events)
    for event in new_events:
        identity = event.get_identity()
        is_duplicate = is_retry if identity is None else identity in identities
        if not is_duplicate:
            identities.add(identity)
            events.append(event)
    duplicate_count = len(stored_events) + len(new_events) - len(events)
    return sorted(events, key=attrgetter("time"))[-max_events:], duplicate_count


def _is_untimed_retry(stored_events: list[LiveEvent], new_events: list[LiveEvent]) -> bool:
    """Return whether the new events with no identity repeat those of the user's previous, recent request."""
    new_untimed = [event for event in new_events if event.get_identity() is None]
    stored_untimed = [event for event in stored_events if event.get_identity() is None]
    if not new_untimed or not stored_untimed:
        return False
    previous_time = stored_untimed[-1].time
    previous_request = [event[:2] for event in stored_untimed if event.time == previous_time]
    is_recent = new_untimed[0].time - previous_time <= RETRY_WINDOW
    return is_recent and previous_request == [event[:2] for event in new_untimed]


def filter_sessions(sessions: list[StoredSession], start_time: int, stop_time: int) -> list[StoredSession]:
    """Return the non-empty sessions of the events from start_time until the exclusive stop_time."""
    filtered = ([event for event in session if start_time <= event[2] < stop_time] for session in sessions)
    return list(filter(None, filtered))


def truncate_sessions(sessions: list[StoredSession], max_events: int) -> list[StoredSession]:
    """Return the sessions of the last max_events events. The first of them may lose its start."""
    remaining_count = max_events
    for index in reversed(range(len(sessions))):
        if len(sessions[index]) >= remaining_count:
            return [sessions[index][-remaining_count:], *sessions[index + 1 :]]
        remaining_count -= len(sessions[index])
    return sessions


def merge_history(
    imported_value: bytes | None, live_value: bytes | None, limits: HistoryLimits, session_gap: int, now: int
) -> list[StoredSession]:
    """Return a user's sessions within the limits, oldest first.

    Args:
        imported_value: The user's stored `ImportedHistory`, if any.
        live_value: The user's stored live events, if any.
        limits: The bounds of the result.
        session_gap: Microseconds. A live event after a longer pause starts a new session.
        now: The current time.
    """
    sessions: list[StoredSession] = []
    live_events = decode_live(live_value, limits, now)
    if imported_value:
        imported = decode_imported(imported_value)
        sessions = imported.sessions
        min_time = now - imported.clock_offset - limits.max_age
        if MISSING_TIME < sessions[0][0][2] < min_time:
            sessions = filter_sessions(sessions, min_time, -MISSING_TIME)
        if live_events:
            live_events = _drop_imported_copies(live_events, imported)
    # A log whose local times were read as UTC may end in the future. Live events still follow it.
    last_time = sessions[-1][-1][2] if sessions else MISSING_TIME
    min_live_time = last_time if last_time > now else MISSING_TIME
    session_index = 0
    for item, event_type, live_time, _, _ in live_events:
        time = max(live_time, min_live_time)
        # The event joins the last session that starts no later than it, if that session is still open.
        while session_index < len(sessions) and sessions[session_index][0][2] <= time:
            session_index += 1
        if session_index and time - sessions[session_index - 1][-1][2] <= session_gap:
            session = sessions[session_index - 1]
            session.insert(bisect_right(session, time, key=_get_time), (item, event_type, time))
        else:
            sessions.insert(session_index, [(item, event_type, time)])
    return truncate_sessions(sessions, limits.max_events)


def _drop_imported_copies(live_events: list[LiveEvent], imported: ImportedHistory) -> list[LiveEvent]:
    """Return the live events that the log lacks. Each imported event accounts for at most one of them."""
    max_delay = MICROSECONDS_PER_DAY if imported.has_dates_only else MATCH_TOLERANCE
    min_time = live_events[0].time - max_delay
    unmatched_by_item = defaultdict(list)
    for session in imported.sessions:
        if session[-1][2] >= min_time:
            for imported_event in session:
                unmatched_by_item[imported_event[0]].append(imported_event)

    def consume_match(event: LiveEvent) -> bool:
        unmatched = unmatched_by_item[event.item]
        for index, (_, event_type, time) in enumerate(unmatched):
            has_same_type = event_type == event.event_type or None in (event_type, event.event_type)
            if has_same_type and -MATCH_TOLERANCE <= event.time - time <= max_delay:
                del unmatched[index]
                return True
        return False

    return [event for event in live_events if not consume_match(event)]


def _get_time(event: StoredEvent) -> int:
    return event[2]
