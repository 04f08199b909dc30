"""`StateStore`: every operation on users' histories, the unavailable items and shared records."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import batched, chain
from typing import Any, NamedTuple

import orjson

from trailvec.data.id_map import ItemId, normalize_ids, to_iterable
from trailvec.settings import Settings
from trailvec.state.backend import Change, KeyValueBackend, Values
from trailvec.state.histories import (
    HistoryLimits,
    LiveEvent,
    append_live_events,
    decode_live,
    encode_live,
    merge_history,
)
from trailvec.state.live_events import EventRules, normalize_user_id, parse_live_events
from trailvec.state.sqlite_backend import SqliteBackend
from trailvec.state.user_queries import build_user_query
from trailvec.utils.store import Store
lazy from trailvec.model import Model
lazy from trailvec.state.redis_backend import RedisBackend

IMPORTED_PREFIX = "imported:"
_LIVE_PREFIX = "live:"
_RECORD_PREFIX = "record:"
LOG_END_RECORD = "log-end"
"""The time of the last event of the most recently imported log."""
_UNAVAILABLE_KEY = "unavailable"
_UNAVAILABLE_DIGEST_KEY = "unavailable-digest"
"""Workers poll this, since the list itself may have megabytes."""


class StoredHistory(NamedTuple):
    """One user's undecoded values. Each is None if the user has no such events."""

    imported: bytes | None
    live: bytes | None


class AppendResult(NamedTuple):
    """The numbers of stored and dropped events in one call.

    Attributes:
        accepted: The number of events that were stored.
        dropped: The number of the other events, by reason.
    """

    accepted: int
    dropped: dict[str, int]


class StateStore:
    """Users' histories and the unavailable items, which all models of a store share. It is thread-safe.

    Methods that read or write raise StoreError if the SQLite file or the Redis server cannot be used.

    Args:
        settings: `state_url` or else `store` locates the data, and `history_max_events` and
            `history_max_age` bound each history.
    """

    def __init__(self, settings: Settings) -> None:
        self.url = settings.state_url
        self.backend: KeyValueBackend = (
            RedisBackend(self.url) if self.url else SqliteBackend(Store.from_settings(settings))
        )
        max_age = settings.history_max_age // timedelta(microseconds=1)
        self.limits = HistoryLimits(settings.history_max_events, max_age)
        self._default_rules = EventRules.from_settings(settings)

    def add_events(self, events: Iterable[Mapping[str, Any]], models: Sequence[Model] = ()) -> AppendResult:
        """Append events to their users' histories. They are durable once this returns, and a retry is safe.

        Args:
            events: Mappings with `user` and `item`, and optionally `event`, `time` and `event_id`.
            models: The models whose `event_types`, `anonymous_ids` and `timezone` apply. By default, those of
                this store's settings do.

        Raises:
            DataError: An event is malformed. None is stored then.
        """
        now = get_current_time()
        model_rules = list(map(EventRules.from_model, models)) or [self._default_rules]
        events_by_user, counts = parse_live_events(to_iterable(events, "events", True), model_rules, now)
        for user_events in batched(events_by_user.items(), self.backend.batch_size, strict=False):
            counts += self._append_events(dict(user_events), now)
        return AppendResult(counts.pop("accepted", 0), dict(+counts))

    def erase_user(self, user: ItemId) -> None:
        """Delete a user's history. Later imports and retries skip the user's events up to this time.

        Args:
            user: The user's id. Only its SHA-256 remains in the store.
        """
        user_id = normalize_user_id(user)
        changes: list[Change] = [
            (IMPORTED_PREFIX + user_id, None, None),
            (_LIVE_PREFIX + user_id, None, None),
            (get_erasure_key(user_id), b"%d" % get_current_time(), None),
        ]
        self._write_values(changes)
        self.backend.purge_deleted()

    def fetch_erasure_times(self, user_ids: Iterable[str]) -> list[int | None]:
        """Return when each user was last erased, in microseconds since 1970 UTC, or None if never."""
        key_batches = batched(map(get_erasure_key, user_ids), self.backend.batch_size, strict=False)
        values = chain.from_iterable(map(self.backend.read_values, key_batches))
        return [int(value) if value else None for value in values]

    def fetch_query(
        self, model: Model, user: ItemId, items: Sequence[Any] = (), unknown: str | None = None
    ) -> list[Any]:
        """Return a user's query for `Model.recommend` or `Model.rank_candidates`, as the server builds it.

        Args:
            model: The model. One of the task personal gets the whole history, and others the last session.
            user: The user's id. An unknown user has an empty history.
            items: The current session's events that may not be stored yet.
            unknown: The policy for unknown items that the query will have. Default: the model's.
        """
        (history,) = self.fetch_histories([normalize_user_id(user)])
        return self.build_query(model, history, list(to_iterable(items, "items", True)), unknown)

    def has_history(self, user: ItemId) -> bool:
        """Return whether any event of this user is stored."""
        return any(self.fetch_histories([normalize_user_id(user)])[0])

    def has_imported(self) -> bool:
        """Return whether an import of histories has completed."""
        return self.fetch_record(LOG_END_RECORD) is not None

    def fetch_histories(self, user_ids: Sequence[str]) -> list[StoredHistory]:
        """Return the stored values of each of at least one user, with one read."""
        keys = [prefix + user_id for user_id in user_ids for prefix in (IMPORTED_PREFIX, _LIVE_PREFIX)]
        values = self.backend.read_values(keys)
        return list(map(StoredHistory, values[::2], values[1::2], strict=True))

    def build_query(
        self, model: Model, history: StoredHistory, items: Sequence[Any], unknown: str | None = None
    ) -> list[Any]:
        """Return the result of `fetch_query` for a fetched history, under a policy for unknown items."""
        now = get_current_time()
        session_gap = EventRules.from_model(model).session_gap
        sessions = merge_history(*history, self.limits, session_gap, now)
        return build_user_query(model, sessions, items, now, unknown)

    def set_unavailable(self, items: Iterable[ItemId]) -> int:
        """Replace the set of items that no served list may hold, and return its size.

        Args:
            items: Item ids, which no model needs to know yet. An empty list makes every item available.
        """
        item_ids = sorted(set(normalize_ids(items, "unavailable")))
        value = orjson.dumps(item_ids)
        digest = hashlib.sha256(value).digest()
        self._write_values([(_UNAVAILABLE_KEY, value, None), (_UNAVAILABLE_DIGEST_KEY, digest, None)])
        return len(item_ids)

    def fetch_unavailable(self) -> frozenset[str]:
        """Return the ids of the unavailable items."""
        return self.fetch_unavailable_with_digest()[1]

    def apply_availability(self, model: Model) -> None:
        """Exclude the items that are unavailable now from all of the model's lists, until the next call."""
        model.retriever.set_unavailable(self.fetch_unavailable())

    def fetch_unavailable_with_digest(self) -> tuple[bytes | None, frozenset[str]]:
        """Return the results of `fetch_unavailable_digest` and `fetch_unavailable`, from one read."""
        digest, value = self.backend.read_values([_UNAVAILABLE_DIGEST_KEY, _UNAVAILABLE_KEY])
        return digest, frozenset(orjson.loads(value) if value else ())

    def fetch_unavailable_digest(self) -> bytes | None:
        """Return a short value that changes with the result of `fetch_unavailable`."""
        return self.backend.read_values([_UNAVAILABLE_DIGEST_KEY])[0]

    def fetch_record(self, name: str) -> bytes | None:
        """Return the small shared record with this name, or None."""
        return self.backend.read_values([_RECORD_PREFIX + name])[0]

    def update_record(self, name: str, compute_value: Callable[[bytes | None], bytes]) -> None:
        """Replace a shared record atomically.

        Args:
            name: The record's name.
            compute_value: Returns the new value from the current one, which is None if absent. It may be
                called again after a conflict. If it raises an exception, the record is unchanged.
        """
        key = _RECORD_PREFIX + name
        self.backend.update_values([key], lambda values: ([(key, compute_value(values[0]), None)], None))

    def _write_values(self, changes: list[Change]) -> None:
        self.backend.update_values([key for key, _, _ in changes], lambda _: (changes, None))

    def _append_events(self, events_by_user: dict[str, list[LiveEvent]], now: int) -> Counter[str]:
        """Store the events in one transaction, and return their counts under "accepted" or a drop reason."""
        live_keys = [_LIVE_PREFIX + user_id for user_id in events_by_user]
        max_age = self.limits.max_age

        def compute_changes(values: Values) -> tuple[list[Change], Counter[str]]:
            log_end, *user_values = values
            min_time = min(now, int(log_end or now)) - max_age
            live_values, erasure_times = user_values[: len(live_keys)], user_values[len(live_keys) :]
            changes: list[Change] = []
            counts: Counter[str] = Counter()
            for key, new_events, live_value, erasure_time in zip(
                live_keys, events_by_user.values(), live_values, erasure_times, strict=True
            ):
                recent = [event for event in new_events if event.time >= min_time]
                permitted = [event for event in recent if not erasure_time or event.time > int(erasure_time)]
                stored_events = decode_live(live_value, self.limits, now)
                events, duplicate_count = append_live_events(stored_events, permitted, self.limits.max_events)
                counts["too_old"] += len(new_events) - len(recent)
                counts["erased"] += len(recent) - len(permitted)
                counts["duplicate"] += duplicate_count
                counts["accepted"] += len(permitted) - duplicate_count
                if len(permitted) > duplicate_count:
                    expiry_time = max(event.get_expiry_time(max_age) for event in events)
                    changes.append((key, encode_live(events), expiry_time))
            return changes, counts

        keys = [_RECORD_PREFIX + LOG_END_RECORD, *live_keys, *map(get_erasure_key, events_by_user)]
        return self.backend.update_values(keys, compute_changes)


def get_erasure_key(user_id: str) -> str:
    """Return the key of the time at which a user was erased."""
    return "erased:" + hashlib.sha256(user_id.encode()).hexdigest()


def get_current_time() -> int:
    """Return the microseconds since 1970 UTC."""
    return time.time_ns() // 1000
