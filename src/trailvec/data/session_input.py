"""Parsing of sessions as callers pass them. An event is an item id, or a mapping of item, event and time."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from trailvec.data.event_types import normalize_event_type
from trailvec.data.id_map import ItemId, normalize_id, to_iterable
from trailvec.data.queries import MISSING_EVENT_TYPE, MISSING_TIME, Queries
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, compute_offsets
from trailvec.data.time_units import EPOCH
from trailvec.errors import DataError

type EventInput = ItemId | Mapping[str, Any]
type SessionsInput = Iterable[Iterable[EventInput]]
type HistoriesInput = Iterable[Iterable[EventInput | Iterable[EventInput]]]

_EVENT_KEYS = frozenset(("item", "event", "time"))
_MISSING_VALUE_TYPE_NAMES = ("NoneType", "NAType", "NaTType")
"""The types of None, pandas.NA and pandas.NaT. They are compared by name so that pandas is not imported."""
_MAX_EXACT_FLOAT_INTEGER = 2**53


class ParsedEvent(NamedTuple):
    """An event that needs no parsing, such as one from a stored history. A session may hold these too.

    Attributes:
        item: The item's id.
        event_type: The lower-case type, if it has one.
        time: Microseconds since 1970 UTC, or MISSING_TIME.
    """

    item: str
    event_type: str | None
    time: int


@dataclass(frozen=True)
class ParsedEvents:
    """The events of all sessions, concatenated.

    Attributes:
        items: [event_count]. Item ids.
        offsets: [session_count + 1]. Session i has the events offsets[i]:offsets[i + 1].
        times: [event_count]. Microseconds since 1970 UTC or MISSING_TIME. None if no event has a time.
        event_types: [event_count]. Lower-case names. None if no event has a type.
        history_offsets: [user_count + 1]. User i has the sessions history_offsets[i]:history_offsets[i + 1].
            None unless sessions were grouped by user.
        missing_count: The number of events that were dropped because their id is None, NaN or the like.
    """

    items: list[str]
    offsets: IntArray
    times: IntArray | None = None
    event_types: list[str | None] | None = None
    history_offsets: IntArray | None = None
    missing_count: int = 0

    def filter_event_types(self, predicate: Callable[[str], bool]) -> ParsedEvents:
        """Return the events whose type satisfies predicate, which gets "" for an event with no type."""
        if self.event_types is None:
            return self
        rejected_types = {name for name in set(self.event_types) if not predicate(name or "")}
        if not rejected_types:
            return self
        is_kept = [name not in rejected_types for name in self.event_types]
        mask = np.array(is_kept, bool)
        return replace(
            self,
            items=list(compress(self.items, is_kept)),
            offsets=_filter_offsets(self.offsets, mask),
            times=None if self.times is None else self.times[mask],
            event_types=list(compress(self.event_types, is_kept)),
        )

    def to_queries(self, item_indices: IntArray, event_type_names: Sequence[str]) -> Queries:
        """Return one query for each session, or for each user if sessions are grouped by user.

        Args:
            item_indices: [event_count]. The model's index for each of items.
            event_type_names: The model's event types.
        """
        sessions = RaggedArray(item_indices, self.offsets)
        event_type_codes = self.encode_event_types(event_type_names)
        if self.history_offsets is None:
            return Queries(sessions, self.times, event_type_codes)
        histories = RaggedArray(item_indices, self.offsets[self.history_offsets])
        return Queries(histories, self.times, event_type_codes, session_numbers=sessions.row_indices)

    def encode_event_types(self, event_type_names: Sequence[str]) -> IntArray | None:
        """Return the index of each event's type in event_type_names, or MISSING_EVENT_TYPE if absent."""
        if self.event_types is None:
            return None
        codes: dict[str | None, int] = {name: code for code, name in enumerate(event_type_names)}
        return np.array([codes.get(name, MISSING_EVENT_TYPE) for name in self.event_types], np.int64)


def parse_sessions(sessions: SessionsInput, ordered: bool = True) -> ParsedEvents:
    """Return the events of sessions. A session whose events all have times is sorted by time.

    A missing id, such as the None or NaN that pads a session, is dropped. A whole float means the integer.

    Args:
        sessions: A list of events for each session.
        ordered: Whether the order of events matters, in which case a session may not be a set.

    Raises:
        DataError: If a session, id or time has an unsupported type.
    """
    if not _is_ordered_collection(sessions):
        raise DataError(f"sessions must be a list of lists of item ids, not {sessions!r:.80}.")
    session_lists = [
        session if type(session) is list else list(to_iterable(session, "Each session", ordered))
        for session in sessions
    ]
    events = list(chain.from_iterable(session_lists))
    offsets = _compute_list_offsets(session_lists)
    python_types = set(map(type, events))
    if python_types <= {str}:
        return ParsedEvents(events, offsets)
    if python_types <= {str, int}:
        return ParsedEvents(list(map(str, events)), offsets)
    if python_types == {ParsedEvent}:
        return _parse_event_mappings(events, offsets, missing_count=0)
    has_mappings = any(issubclass(python_type, Mapping | ParsedEvent) for python_type in python_types)
    has_id = [not _is_missing(item_id) for item_id in (map(_get_item, events) if has_mappings else events)]
    missing_count = has_id.count(False)
    if missing_count:
        events = list(compress(events, has_id))
        offsets = _filter_offsets(offsets, np.array(has_id, bool))
    if has_mappings and events:
        return _parse_event_mappings(events, offsets, missing_count)
    return ParsedEvents(list(map(_parse_item_id, events)), offsets, missing_count=missing_count)


def parse_histories(histories: HistoriesInput) -> ParsedEvents:
    """Return the events of histories, with history_offsets set.

    Args:
        histories: For each user, a list of sessions, oldest first, or the events of the user's only session.
    """
    if not _is_ordered_collection(histories):
        raise DataError(f"Give a list of sessions for each user, not {histories!r:.80}.")
    sessions_by_user = []
    for history in histories:
        elements = list(to_iterable(history, "Each history", ordered=True))
        sessions_by_user.append(elements if any(map(_is_session, elements)) else [elements])
    events = parse_sessions(chain.from_iterable(sessions_by_user), ordered=False)
    return replace(events, history_offsets=_compute_list_offsets(sessions_by_user))


def _parse_event_mappings(events: list[Any], offsets: IntArray, missing_count: int) -> ParsedEvents:
    """Parse events of which some are mappings, and sort each completely timed session by time."""
    item_ids, event_types, timestamps = zip(*map(_parse_event, events), strict=True)
    times = np.array(timestamps, np.int64)
    has_times = (times != MISSING_TIME).any()
    order = list(range(len(events)))
    if has_times:
        session_indices = RaggedArray(times, offsets).row_indices
        has_missing_time = np.bincount(session_indices, times == MISSING_TIME) > 0
        sort_times = np.where(has_missing_time[session_indices], 0, times)
        order = np.lexsort((sort_times, session_indices)).tolist()
    return ParsedEvents(
        items=[item_ids[position] for position in order],
        offsets=offsets,
        times=times[order] if has_times else None,
        event_types=[event_types[position] for position in order] if any(event_types) else None,
        missing_count=missing_count,
    )


def _parse_event(event: Any) -> tuple[str, str | None, int]:
    """Return the event's item id, its lower-case type or None, and its time or MISSING_TIME."""
    if type(event) is ParsedEvent:
        return event
    if not isinstance(event, Mapping):
        return _parse_item_id(event), None, MISSING_TIME
    if "item" not in event or not _EVENT_KEYS.issuperset(event):
        raise DataError(f"An entry has the key item, and may have event and time, unlike {[*event]!r:.80}.")
    raw_type, time = event.get("event"), event.get("time")
    event_type = None if _is_missing(raw_type) else normalize_event_type(str(raw_type)) or None
    microseconds = MISSING_TIME if _is_missing(time) else parse_event_time(time)
    return _parse_item_id(event["item"]), event_type, microseconds


def _get_item(event: Any) -> Any:
    """Return a mapping's item, or the event itself if it has none."""
    return event.get("item", event) if isinstance(event, Mapping) else event


def _parse_item_id(item_id: Any) -> str:
    """Return an id as text. Padding with NaN turns integer ids into floats, which are converted back."""
    if isinstance(item_id, float) and item_id.is_integer() and abs(item_id) < _MAX_EXACT_FLOAT_INTEGER:
        return str(int(item_id))
    return normalize_id(item_id)


def _is_missing(value: Any) -> bool:
    """Return whether value is None, NaN, pandas.NA, or the NaT of pandas or NumPy."""
    if type(value) is str:
        return False
    if isinstance(value, float | np.floating | np.datetime64):
        return bool(np.isnan(value))
    return type(value).__name__ in _MISSING_VALUE_TYPE_NAMES


def _filter_offsets(offsets: IntArray, event_mask: BoolArray) -> IntArray:
    """Return the sessions' offsets among the events that event_mask selects."""
    return compute_offsets(event_mask.astype(np.int64))[offsets]


def parse_event_time(time: Any, timezone: tzinfo = UTC) -> int:
    """Return a caller's time as microseconds since 1970 UTC. A time with no offset is in `timezone`."""
    try:
        value = time.astype("M8[us]").item() if type(time) is np.datetime64 else time
        timestamp = _get_datetime_adapter().validate_python(value)
        timestamp = timestamp.replace(tzinfo=timestamp.tzinfo or timezone)
        return (timestamp - EPOCH) // timedelta(microseconds=1)
    except ValidationError, TypeError, ValueError:
        raise DataError(
            f"A time is a datetime, ISO 8601 text, or seconds or milliseconds since 1970, not {time!r:.80}."
        ) from None


@cache
def _get_datetime_adapter() -> TypeAdapter[datetime]:
    return TypeAdapter(datetime)


def _compute_list_offsets(lists: Iterable[Sized]) -> IntArray:
    return compute_offsets(np.array(list(map(len, lists)), np.int64))


def _is_ordered_collection(value: object) -> bool:
    return _is_session(value) and not isinstance(value, Set)


def _is_session(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | ParsedEvent)
