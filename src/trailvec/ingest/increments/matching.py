"""Find the events that two corpora share. A corpus holds no user or row ids, so events match by content."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zlib import crc32
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import BoolArray, IntArray
from trailvec.ingest.report import IngestionReport
from trailvec.ingest.sessionization.vocabulary import find_canonical_ids
from trailvec.ingest.timestamps import to_microseconds

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class DayEvents(NamedTuple):
    """One day's events in corpus order. Each array has one element per event.

    Attributes:
        indices: The event's position in the corpus.
        session_indices: The index of its session.
        times: Its microseconds since 1970 UTC.
    """

    indices: IntArray
    session_indices: IntArray
    times: IntArray


class DayIndex:
    """Looks up a corpus's events by calendar day."""

    def __init__(self, corpus: Corpus, report: IngestionReport) -> None:
        """Index `corpus`, which must have times, for the time zone, since and cutoff of `report`."""
        self.corpus = corpus
        self._report = report
        self._start_times = corpus.get_start_times()
        self._end_times = corpus.get_end_times()
        self._running_max_end_times = np.maximum.accumulate(self._end_times)

    def get_events(self, day: date) -> DayEvents:
        """Return the day's events that lie in the report's window."""
        assert self.corpus.times is not None
        start_time, stop_time = self._get_time_range(day)
        first_session = self._running_max_end_times.searchsorted(start_time)
        stop_session = self._start_times.searchsorted(stop_time)
        candidates = np.arange(first_session, stop_session)
        session_indices = candidates[self._end_times[candidates] >= start_time]
        events = self.corpus.get_event_indices(session_indices)
        times = self.corpus.times[events.values]
        is_in_day = (times >= start_time) & (times < stop_time)
        event_sessions = np.repeat(session_indices, events.lengths)
        return DayEvents(events.values[is_in_day], event_sessions[is_in_day], times[is_in_day])

    def _get_time_range(self, day: date) -> tuple[int, int]:
        """Return the half-open interval, in microseconds, that the day shares with the window."""
        timezone = ZoneInfo(self._report.timezone)
        start_time = to_microseconds(datetime.combine(day, time(), timezone))
        stop_time = to_microseconds(datetime.combine(day + timedelta(1), time(), timezone))
        if self._report.since:
            start_time = max(start_time, to_microseconds(self._report.since))
        if self._report.cutoff:
            stop_time = min(stop_time, to_microseconds(self._report.cutoff))
        return start_time, stop_time


@dataclass(frozen=True)
class EventMatch:
    """A one-to-one matching between the events of the champion's snapshot and those of the log.

    Attributes:
        snapshot: The snapshot's events.
        log: The log's events.
        is_in_log: Whether each event of the snapshot has a match.
        is_in_snapshot: Whether each event of the log has a match.
    """

    snapshot: DayIndex
    log: DayIndex
    is_in_log: BoolArray
    is_in_snapshot: BoolArray

    def count_new_events(self, day: date) -> int:
        """Return the number of the log's events on the day that the snapshot lacks."""
        return int(np.count_nonzero(~self.is_in_snapshot[self.log.get_events(day).indices]))

    def get_missing_events(self, day: date) -> IntArray:
        """Return the indices of the snapshot's events on the day that the log lacks."""
        indices = self.snapshot.get_events(day).indices
        return indices[~self.is_in_log[indices]]


def match_events(snapshot: DayIndex, log: DayIndex, days: Iterable[date], *, join_twins: bool) -> EventMatch:
    """Return the matching of events that agree in time, item and event type.

    On a day whose times are only dates, events must also agree in the rest of their session.

    Args:
        snapshot: The champion's sessions.
        log: The sessions to compare with them.
        days: The days to compare. Events of other days stay unmatched.
        join_twins: Whether variants of an id are one item.
    """
    vocabulary = pa.concat_tables([snapshot.corpus.vocabulary, log.corpus.vocabulary])
    if join_twins:
        item_keys = find_canonical_ids(vocabulary)
    else:
        item_keys = vocabulary["item"].combine_chunks().dictionary_encode().indices.to_numpy()
    snapshot_item_keys, log_item_keys = np.split(item_keys, [len(snapshot.corpus.vocabulary)])
    is_in_log = np.zeros(len(snapshot.corpus.tokens), bool)
    is_in_snapshot = np.zeros(len(log.corpus.tokens), bool)
    for day in days:
        snapshot_events, log_events = snapshot.get_events(day), log.get_events(day)
        if not (len(snapshot_events.indices) and len(log_events.indices)):
            continue
        is_date_only = not (np.ptp(snapshot_events.times) or np.ptp(log_events.times))
        snapshot_hashes = _hash_events(snapshot.corpus, snapshot_events, snapshot_item_keys, is_date_only)
        log_hashes = _hash_events(log.corpus, log_events, log_item_keys, is_date_only)
        _, snapshot_matches, log_matches = np.intersect1d(
            snapshot_hashes, log_hashes, assume_unique=True, return_indices=True
        )
        is_in_log[snapshot_events.indices[snapshot_matches]] = True
        is_in_snapshot[log_events.indices[log_matches]] = True
        release_mapped_pages()
    return EventMatch(snapshot, log, is_in_log, is_in_snapshot)


def _hash_events(corpus: Corpus, events: DayEvents, item_keys: IntArray, include_session: bool) -> IntArray:
    """Return a distinct uint64 for each event. Equal events are distinguished by their occurrence number."""
    hashes = _combine_hashes(np.zeros(len(events.times), np.uint64), events.times)
    hashes = _combine_hashes(hashes, item_keys[corpus.tokens[events.indices]])
    if corpus.kinds is not None:
        event_type_hashes = np.array([crc32(name.encode()) for name in corpus.event_type_names])
        hashes = _combine_hashes(hashes, event_type_hashes[corpus.kinds[events.indices]])
    if include_session:
        _, starts, lengths = np.unique(events.session_indices, return_index=True, return_counts=True)
        session_hashes = np.add.reduceat(hashes, starts)
        hashes = _combine_hashes(hashes * _HASH_MULTIPLIER, session_hashes.repeat(lengths))
    order = np.argsort(hashes, kind="stable")
    sorted_hashes = hashes[order]
    occurrence_numbers = np.empty(len(hashes), np.int64)
    occurrence_numbers[order] = np.arange(len(hashes)) - sorted_hashes.searchsorted(sorted_hashes)
    return _combine_hashes(hashes, occurrence_numbers)


def _combine_hashes(hashes: IntArray, values: IntArray) -> IntArray:
    """Return each hash mixed with its value by a multiply-xorshift step."""
    product = (hashes ^ values.astype(np.uint64)) * _HASH_MULTIPLIER
    combined: IntArray = product ^ (product >> np.uint64(29))
    return combined
