"""Write the histories of an ingested log to the state store, in batches of bounded size."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.corpus import Corpus
from trailvec.data.histories import group_sessions_by_user, split_by_event_count
from trailvec.data.memory import release_mapped_pages
from trailvec.data.queries import MISSING_TIME
from trailvec.data.ragged import IntArray, RaggedArray
from trailvec.state.backend import Change, Values
from trailvec.state.histories import (
    HistoryLimits,
    ImportedHistory,
    decode_imported,
    filter_sessions,
    truncate_sessions,
)
from trailvec.state.live_events import MAX_CLOCK_SKEW
from trailvec.state.store import (
    IMPORTED_PREFIX,
    LOG_END_RECORD,
    StateStore,
    get_current_time,
    get_erasure_key,
)
from trailvec.utils.progress import show_progress

_BATCH_EVENTS = 500_000
"""Events that are encoded together, which takes about 150 MB."""
_BATCH_USERS = 100_000
_PERIOD_RECORD = "imported-period"
"""The first and the last time of all imported logs."""

type _EncodedUser = tuple[str, bytes, int]
"""A user id, the stored value of the user's `ImportedHistory`, and its expiry time."""


class LogPeriod(NamedTuple):
    """The times that a log covers, in microseconds since 1970 UTC.

    Attributes:
        first_time: The time of its first event.
        last_time: The time of its last event.
        has_dates_only: Whether its times have no time of day.
    """

    first_time: int
    last_time: int
    has_dates_only: bool


class ImportResult(NamedTuple):
    """What an import did with the log's users and events.

    Attributes:
        users: The number of users whose history was written.
        events: The number of the log's events within the limits of a history, erased users' included.
        erased_users: The number of users who were skipped because they had been erased.
        dropped: The number of the log's other rows, by reason.
    """

    users: int
    events: int
    erased_users: int
    dropped: dict[str, int]


class HistoryImporter:
    """Imports one corpus. For each of its users, it replaces the imported events of the log's period.

    Args:
        state: The state store.
        corpus: The log's sessions, with user indices.
        period: The log's period, or None if it has no times. It then replaces a user's imported events.
    """

    def __init__(self, state: StateStore, corpus: Corpus, period: LogPeriod | None) -> None:
        self._state = state
        self._corpus = corpus
        self._period = period
        self._now = get_current_time()
        self._log_end = period.last_time if period else self._now
        self._clock_offset = self._now - self._log_end
        self._drop_counts = {"no_user": len(corpus.tokens), "too_old": 0, "too_many": 0}
        self._item_texts = _encode_json_elements(corpus.vocabulary["item"].to_pylist())
        event_types = [name or None for name in corpus.event_type_names]
        self._type_texts = _encode_json_elements(event_types or [None])

    def import_users(self, user_ids: pa.Table) -> ImportResult:
        """Write every user's history, and return the counts. If it is interrupted, it can be run again.

        Args:
            user_ids: The columns `user`, an index as in `Corpus.users`, and `user_id`.
        """
        user_count = erased_count = 0
        replaces_all = self._extend_imported_period()
        with show_progress("Storing histories", len(user_ids)) as advance_progress:
            for users in batched(self._iter_users(user_ids), self._state.backend.batch_size, strict=False):
                written_count = self._write_users(users, replaces_all)
                user_count += written_count
                erased_count += len(users) - written_count
                advance_progress(len(users))
        self._state.update_record(LOG_END_RECORD, lambda _: b"%d" % self._log_end)
        self._state.backend.delete_expired()
        dropped = {reason: count for reason, count in self._drop_counts.items() if count}
        event_count = len(self._corpus.tokens) - sum(dropped.values())
        return ImportResult(user_count, event_count, erased_count, dropped)

    def _extend_imported_period(self) -> bool:
        """Record this log's period, and return whether it covers those of all earlier imports."""
        if self._period is None:
            return True
        times = [self._period.first_time, self._period.last_time]

        def merge_periods(value: bytes | None) -> bytes:
            all_times = [*times, *orjson.loads(value or b"[]")]
            return orjson.dumps([min(all_times), max(all_times)])

        self._state.update_record(_PERIOD_RECORD, merge_periods)
        return self._state.fetch_record(_PERIOD_RECORD) == orjson.dumps(times)

    def _iter_users(self, user_ids: pa.Table) -> Iterator[_EncodedUser]:
        """Yield the encoded users. A thread encodes the next batch while the caller writes."""
        with ThreadPoolExecutor(1) as executor:
            batches = self._iter_batches(user_ids)
            for users in executor.map(lambda batch: self._encode_users(*batch), batches, buffersize=1):
                yield from users
                release_mapped_pages()

    def _iter_batches(self, user_ids: pa.Table) -> Iterator[tuple[pa.Array, RaggedArray]]:
        """Yield users' ids and session indices in id order, in which SQLite's index grows sequentially."""
        sessions_by_user = group_sessions_by_user(self._corpus)
        for record_batch in user_ids.sort_by("user_id").to_batches(_BATCH_USERS):
            batch_sessions = sessions_by_user.take_rows(record_batch["user"].to_numpy())
            for positions in split_by_event_count(self._corpus, batch_sessions, _BATCH_EVENTS):
                yield record_batch["user_id"].take(positions), batch_sessions.take_rows(positions)

    def _encode_users(self, user_ids: pa.Array, user_sessions: RaggedArray) -> Iterator[_EncodedUser]:
        """Return the users who have an event within the limits. Each row has a user's session indices."""
        corpus, limits = self._corpus, self._state.limits
        sessions = corpus.get_event_indices(user_sessions.values)
        # Each row holds one user's positions in sessions.values.
        histories = RaggedArray(np.arange(len(sessions.values)), sessions.offsets[user_sessions.offsets])
        self._drop_counts["no_user"] -= len(histories.values)
        if corpus.times is None:
            times = np.full(len(sessions.values), MISSING_TIME)
        else:
            times = corpus.times[sessions.values]
            histories = histories.filter_values(times >= self._log_end - limits.max_age)
        recent_count = len(histories.values)
        steps_from_end = np.repeat(histories.offsets[1:], histories.lengths) - np.arange(recent_count)
        histories = histories.filter_values(steps_from_end <= limits.max_events)
        self._drop_counts["too_old"] += len(sessions.values) - recent_count
        self._drop_counts["too_many"] += recent_count - len(histories.values)
        if not len(histories.values):
            return iter(())

        retained = histories.values
        user_offsets = np.unique(histories.offsets)
        times = times[retained]
        values = self._encode_histories(
            sessions.values[retained], times, sessions.row_indices[retained], user_offsets
        )
        last_times = np.maximum.reduceat(times, user_offsets[:-1])
        if corpus.times is None:
            last_times[:] = self._log_end
        expiry_times = last_times + self._clock_offset + limits.max_age
        retained_ids = user_ids.filter(histories.lengths > 0)
        return zip(retained_ids.to_pylist(), values.to_pylist(), expiry_times.tolist(), strict=True)

    def _encode_histories(
        self, event_indices: IntArray, times: IntArray, session_numbers: IntArray, user_offsets: IntArray
    ) -> pa.Array:
        """Return each user's `ImportedHistory` as JSON. Arrow joins the text, so no Python runs per event.

        Args:
            event_indices: [event], its position in the corpus.
            times: [event], its time.
            session_numbers: [event], a number that changes where a session starts.
            user_offsets: [user + 1], each user's first event, and then the event count. No user is empty.
        """
        corpus = self._corpus
        # The depth of the boundary before each event: 0 within a session, 1 of a session, 2 of a user.
        depths = np.ones(len(times) + 1, np.int8)
        depths[1:-1] = session_numbers[1:] != session_numbers[:-1]
        depths[user_offsets] = 2
        has_dates_only = self._period is not None and self._period.has_dates_only
        header = orjson.dumps(tuple(ImportedHistory(self._clock_offset, has_dates_only, [])))[:-2].decode()
        type_codes = np.zeros(len(times), np.int8) if corpus.kinds is None else corpus.kinds[event_indices]
        text_type = pa.large_string()
        event_texts = pc.binary_join_element_wise(
            pa.array(["[", "[[", f"{header}[["], text_type).take(depths[:-1]),
            self._item_texts.take(corpus.tokens[event_indices]),
            self._type_texts.take(type_codes),
            pa.array(times).cast(text_type),
            pa.array(["],", "]],", "]]]]"], text_type).take(depths[1:]),
            pa.scalar("", text_type),
        )
        _, offset_buffer, data_buffer = event_texts.buffers()
        value_offsets = pa.py_buffer(np.frombuffer(offset_buffer, np.int64)[user_offsets])
        buffers = [None, value_offsets, data_buffer]
        return pa.Array.from_buffers(pa.large_binary(), len(user_offsets) - 1, buffers)

    def _write_users(self, users: tuple[_EncodedUser, ...], replaces_all: bool) -> int:
        """Write the users who were not erased, in one transaction with that check, and return their count.

        Args:
            users: The users' new values.
            replaces_all: Whether no stored event is outside the log's period, so that none need be read.
        """
        keys = [IMPORTED_PREFIX + user_id for user_id, _, _ in users]
        erasure_keys = [get_erasure_key(user_id) for user_id, _, _ in users]

        def compute_changes(values: Values) -> tuple[list[Change], int]:
            erasure_times = values[: len(users)]
            stored_values = values[len(users) :] or [None] * len(users)
            changes: list[Change] = []
            for key, (_, new_value, expiry_time), stored_value, erasure_time in zip(
                keys, users, stored_values, erasure_times, strict=True
            ):
                change: Change | None = (key, new_value, expiry_time)
                if erasure_time or (stored_value and self._has_events_outside_period(stored_value)):
                    change = self._merge_user(key, new_value, stored_value, erasure_time)
                if change:
                    changes.append(change)
            return changes, len(changes)

        read_keys = erasure_keys if replaces_all else erasure_keys + keys
        return self._state.backend.update_values(read_keys, compute_changes)

    def _has_events_outside_period(self, stored_value: bytes) -> bool:
        if self._period is None:
            return False
        sessions = decode_imported(stored_value).sessions
        if MISSING_TIME < sessions[0][0][2] < self._period.first_time:
            return True
        return max(session[-1][2] for session in sessions) > self._period.last_time

    def _merge_user(
        self, key: str, new_value: bytes, stored_value: bytes | None, erasure_time: bytes | None
    ) -> Change | None:
        """Return the change that merges a user's new and stored events, or None if the new are erased."""
        if self._period is None:  # Only an erased user gets here, and no event is known to be later.
            return None
        clock_offset, has_dates_only, sessions = decode_imported(new_value)
        if erasure_time:
            # The margin covers a log whose local times were read as UTC.
            sessions = filter_sessions(sessions, int(erasure_time) + MAX_CLOCK_SKEW, self._now)
            if not sessions:
                return None
        if stored_value:
            stored = decode_imported(stored_value)
            later_sessions = filter_sessions(stored.sessions, self._period.last_time + 1, -MISSING_TIME)
            earlier_sessions = filter_sessions(stored.sessions, MISSING_TIME + 1, self._period.first_time)
            sessions = [*earlier_sessions, *sessions, *later_sessions]
            if later_sessions:  # This log is a backfill, so the newer one remains the clock.
                clock_offset = stored.clock_offset
        return _encode_change(
            key, ImportedHistory(clock_offset, has_dates_only, sessions), self._state.limits
        )


def _encode_change(key: str, history: ImportedHistory, limits: HistoryLimits) -> Change:
    """Return the change that stores a timed history within the limits."""
    last_time = max(session[-1][2] for session in history.sessions)
    sessions = filter_sessions(history.sessions, last_time - limits.max_age, -MISSING_TIME)
    value = orjson.dumps(tuple(history._replace(sessions=truncate_sessions(sessions, limits.max_events))))
    return key, value, last_time + history.clock_offset + limits.max_age


def _encode_json_elements(values: list[str | None]) -> pa.Array:
    """Return each value as JSON text followed by a comma."""
    return pa.array([orjson.dumps(value) + b"," for value in values], pa.large_string())
