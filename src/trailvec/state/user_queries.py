"""Turn a stored history, and the items of a request, into a query for one model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, groupby
from typing import Any

from trailvec.data.session_input import ParsedEvent
from trailvec.state.histories import StoredSession
from trailvec.state.live_events import EventRules
lazy from trailvec.model import Model


def build_user_query(
    model: Model, sessions: list[StoredSession], items: Sequence[Any], now: int, unknown: str | None = None
) -> list[Any]:
    """Return one query for `Model.recommend`: a history if the model takes one, and otherwise a session.

    Args:
        model: The model that is queried.
        sessions: The user's stored sessions, oldest first.
        items: The request's current session, or for a model that takes histories its newest sessions.
        now: The current time, in microseconds since 1970 UTC.
        unknown: The request's policy for unknown items. Default: the model's.
    """
    rules = EventRules.from_model(model)
    is_history = any(type(element) is list for element in items)
    takes_baskets = model.rankers["recommend"].deployed.is_basket
    if not model.takes_histories and (is_history or (items and takes_baskets)):
        return list(items)  # A cart is complete: the stored session also holds items that were only viewed.

    newest_first = _iter_usable_sessions(model, rules, sessions, unknown or model.unknown)
    last_session = next(newest_first, [])
    recent_sessions: list[list[Any]]
    if is_history:
        recent_sessions = [last_session, *items]
    elif not items:
        recent_sessions = [last_session]
    elif last_session and now - last_session[-1].time <= rules.session_gap:
        recent_sessions = [[*last_session, *items[_count_overlap(last_session, items) :]]]
    else:
        recent_sessions = [last_session, list(items)]
    if not model.takes_histories:
        return recent_sessions[-1]
    return [*reversed(list(newest_first)), *filter(None, recent_sessions)]


def _iter_usable_sessions(
    model: Model, rules: EventRules, sessions: list[StoredSession], unknown: str
) -> Iterator[list[ParsedEvent]]:
    """Yield the sessions, newest first, without the event types and items that the model cannot use.

    A stored id is not the caller's mistake, so it must not fail a request under the policy "error".
    """
    retriever = model.retriever
    item_count = len(retriever.id_map) if unknown.startswith("attributes") else retriever.learned_count
    for session in reversed(sessions):
        item_indices = retriever.id_map.lookup_indices([event[0] for event in session]).tolist()
        known_events = compress(session, [0 <= index < item_count for index in item_indices])
        # tuple.__new__ skips the named tuple's Python constructor.
        events = [tuple.__new__(ParsedEvent, event) for event in known_events]
        if not all(map(rules.accepts_event_type, {event.event_type for event in events})):
            events = [event for event in events if rules.accepts_event_type(event.event_type)]
        if rules.drop_repeats:
            events = [next(repeats) for _, repeats in groupby(events, lambda event: event[:2])]
        if events:
            yield events


def _count_overlap(session: list[ParsedEvent], items: Sequence[Any]) -> int:
    """Return how many of the first items repeat the end of session, as when a caller posted them too."""
    stored_ids = [event.item for event in session]
    item_ids = [str(item["item"] if isinstance(item, Mapping) else item) for item in items[: len(session)]]
    for count in range(len(item_ids), 0, -1):
        if stored_ids[-count:] == item_ids[:count]:
            return count
    return 0
