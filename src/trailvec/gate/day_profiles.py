"""Statistics of each calendar day of a corpus, which the day checks compare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache, partial
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, compute_unique, find_indices
from trailvec.gate import thresholds
from trailvec.gate.calendar import get_day_start
from trailvec.gate.coherence import ItemPairs, ScoredPairs, deduplicate_items, score_pairs
from trailvec.gate.id_aliases import AliasFinder
from trailvec.ingest import IngestionReport

type PairType = Literal["items", "users"]
"""Pairs of two items in a session, or of a session's user and one of its items."""

MAX_SAMPLED_TIMES = 2000
"""Event times that represent a day's distribution of traffic."""
MAX_SAMPLED_EVENTS = 10_000
"""Events of a day from which its pairs and sessions are sampled."""
BACKGROUND_DAYS = 21
"""Latest valid days whose pairs score a day's pairs."""


@dataclass(frozen=True)
class SessionSample:
    """A sample of one day's sessions.

    Attributes:
        items: Each session's distinct item indices on the day.
        is_returning: Whether each session's user was first seen MIN_USER_AGE before, shape (sessions,).
        is_new_item: Whether both the champion and the earlier valid days lack each item, shape (items,).
        is_rejected_item: Whether a day that this run rejected holds each item, shape (items,).
    """

    items: RaggedArray
    is_returning: BoolArray
    is_new_item: BoolArray
    is_rejected_item: BoolArray


@dataclass(frozen=True)
class DayProfile:
    """The statistics of one day. Those that few days need are functions, evaluated on demand.

    Attributes:
        day: The calendar day, in the log's timezone.
        event_count: The number of its events in the corpus.
        session_count: The number of sessions with an event on the day.
        duplicate_fraction: The fraction of its rows that were dropped as duplicates.
        event_mix: The number of its events of each type.
        time_offsets: A sorted sample of its distinct event times, in microseconds after midnight.
        seen_fraction: The fraction of its events on items that an earlier valid day holds.
        known_fraction: The same fraction, also counting the champion's items.
        top_item_fractions: The fractions of its sessions that hold its first and second most frequent item.
        sample_pairs: Returns a sample of its pairs.
        score_pairs: Returns those pairs scored by the earlier valid days, or None if there are no such days.
        mask_established_items: Returns whether an earlier valid day holds each item, shape (items,).
        compute_alias_fraction: Returns the fraction of its events on new ids that are aliases of known ids.
        sample_sessions: Returns a sample of its sessions.
    """

    day: date
    event_count: int
    session_count: int
    duplicate_fraction: float
    event_mix: dict[str, int]
    time_offsets: IntArray
    seen_fraction: float
    known_fraction: float
    top_item_fractions: tuple[float, float]
    sample_pairs: Callable[[PairType], ItemPairs]
    score_pairs: Callable[[PairType], ScoredPairs | None]
    mask_established_items: Callable[[], BoolArray]
    compute_alias_fraction: Callable[[], float]
    sample_sessions: Callable[[], SessionSample]

    @property
    def mean_session_length(self) -> float:
        """The number of events per session. The day must have events."""
        return self.event_count / self.session_count


class DayProfiler:
    """Builds the profiles of a log's days, relative to the days that have been accepted so far.

    Args:
        report: The log's ingestion report.
        corpus: The log's sessions, with times, in order of their start.
        champion_items: The item ids that the champion has learned.
        is_ordered: Whether the order of events within a session is meaningful.
    """

    def __init__(
        self, report: IngestionReport, corpus: Corpus, champion_items: pa.ChunkedArray, is_ordered: bool
    ) -> None:
        assert corpus.times is not None
        item_ids = corpus.vocabulary["item"]
        self._corpus, self._times, self._is_ordered = corpus, corpus.times, is_ordered
        self._session_items = RaggedArray(corpus.tokens, corpus.offsets)
        self._timezone = ZoneInfo(report.timezone)
        self._day_stats = {stats.day: stats for stats in report.days}
        self._start_times = corpus.get_start_times()
        self._running_end_times = np.maximum.accumulate(corpus.get_end_times())
        self._is_champion_item = find_indices(item_ids, champion_items) >= 0
        self._is_rejected_item = np.zeros(len(item_ids), np.bool_)
        self._alias_finder = AliasFinder(item_ids)
        self._valid_days: list[DayProfile] = []
        # For each item, the index of the first valid day that holds it.
        self._first_day_indices = np.full(len(item_ids), np.iinfo(np.int32).max)

    def build_profile(self, day: date) -> DayProfile:
        """Return the profile of `day`. Days that are accepted later do not affect it."""
        positions = self._select_events(day)
        day_start, _ = self._get_day_bounds(day)
        items, time_offsets = self._corpus.tokens[positions], self._times[positions] - day_start
        sessions = compute_unique(np.searchsorted(self._corpus.offsets, positions, "right") - 1)
        event_count, valid_day_count, stats = len(positions), len(self._valid_days), self._day_stats.get(day)
        is_seen = self._first_day_indices[items] < valid_day_count
        is_known = is_seen | self._is_champion_item[items]
        sampled_sessions = sessions[:: 1 + event_count // MAX_SAMPLED_EVENTS]
        sample_pairs = cache(partial(self._sample_pairs, sessions))
        return DayProfile(
            day=day,
            event_count=event_count,
            session_count=len(sessions),
            duplicate_fraction=stats.duplicates / stats.rows if stats else 0,
            event_mix=stats.event_mix if stats else {},
            time_offsets=np.unique(time_offsets[:: 1 + event_count // MAX_SAMPLED_TIMES]),
            seen_fraction=int(is_seen.sum()) / max(event_count, 1),
            known_fraction=int(is_known.sum()) / max(event_count, 1),
            top_item_fractions=self._compute_top_item_fractions(sampled_sessions),
            sample_pairs=sample_pairs,
            score_pairs=cache(partial(self._score_pairs, sample_pairs, self._valid_days[-BACKGROUND_DAYS:])),
            mask_established_items=partial(self._mask_seen_items, valid_day_count),
            compute_alias_fraction=cache(partial(self._compute_alias_fraction, day, valid_day_count)),
            sample_sessions=partial(self._sample_sessions, day, sampled_sessions, valid_day_count),
        )

    def accept_day(self, profile: DayProfile) -> None:
        """Mark the items of `profile`'s day as seen. Days must be accepted in calendar order."""
        if profile.event_count:
            items = self._corpus.tokens[self._select_events(profile.day)]
            self._first_day_indices[items] = np.minimum(self._first_day_indices[items], len(self._valid_days))
            self._valid_days.append(profile)

    def record_rejection(self, day: date) -> None:
        """Mark the items of `day` as belonging to a rejected day."""
        self._is_rejected_item[self._corpus.tokens[self._select_events(day)]] = True

    def _get_day_bounds(self, day: date) -> tuple[int, int]:
        """Return the day's start and exclusive end, in microseconds since 1970 UTC."""
        start, end = get_day_start(day, self._timezone), get_day_start(day + timedelta(1), self._timezone)
        return int(start.timestamp()) * 10**6, int(end.timestamp()) * 10**6

    def _select_events(self, day: date) -> IntArray:
        """Return the corpus positions of the day's events, ascending."""
        start, end = self._get_day_bounds(day)
        first_position = self._corpus.offsets[np.searchsorted(self._running_end_times, start)]
        stop_position = self._corpus.offsets[np.searchsorted(self._start_times, end)]
        times = self._times[first_position:stop_position]
        positions: IntArray = first_position + np.flatnonzero((times >= start) & (times < end))
        return positions

    def _mask_seen_items(self, valid_day_count: int) -> BoolArray:
        """Return whether the first `valid_day_count` valid days hold each item."""
        return self._first_day_indices < valid_day_count

    def _mask_known_items(self, valid_day_count: int) -> BoolArray:
        return self._mask_seen_items(valid_day_count) | self._is_champion_item

    def _compute_top_item_fractions(self, sessions: IntArray) -> tuple[float, float]:
        distinct_items = deduplicate_items(self._session_items.take_rows(sessions))
        session_counts = np.unique_counts(distinct_items.values).counts
        second, first = np.sort(np.append(session_counts, [0, 0]))[-2:] / max(len(sessions), 1)
        return first, second

    def _compute_alias_fraction(self, day: date, valid_day_count: int) -> float:
        is_known = self._mask_known_items(valid_day_count)
        event_counts = np.bincount(self._corpus.tokens[self._select_events(day)], minlength=len(is_known))
        return self._alias_finder.compute_alias_fraction(event_counts, is_known)

    def _sample_pairs(self, sessions: IntArray, pair_type: PairType) -> ItemPairs:
        if pair_type == "users":
            return ItemPairs.from_users(self._corpus, sessions, MAX_SAMPLED_EVENTS)
        return ItemPairs.from_sessions(self._corpus, sessions, self._is_ordered, MAX_SAMPLED_EVENTS)

    def _score_pairs(
        self,
        sample_pairs: Callable[[PairType], ItemPairs],
        background_days: Sequence[DayProfile],
        pair_type: PairType,
    ) -> ScoredPairs | None:
        if not background_days:
            return None
        background = [profile.sample_pairs(pair_type) for profile in background_days]
        return score_pairs(sample_pairs(pair_type), background, len(self._corpus.vocabulary))

    def _sample_sessions(self, day: date, sessions: IntArray, valid_day_count: int) -> SessionSample:
        start, end = self._get_day_bounds(day)
        # A logged session id can span weeks, so its events on other days are removed.
        times = RaggedArray(self._times, self._corpus.offsets).take_rows(sessions).values
        items = self._session_items.take_rows(sessions).filter_values((times >= start) & (times < end))
        users, is_returning = self._corpus.users, np.zeros(len(sessions), np.bool_)
        if users is not None:
            max_start_time, _ = self._get_day_bounds(day - thresholds.MIN_USER_AGE)
            earlier_users = users[: np.searchsorted(self._start_times, max_start_time)]
            is_returning = (users[sessions] >= 0) & np.isin(users[sessions], earlier_users)
        return SessionSample(
            items=deduplicate_items(items),
            is_returning=is_returning,
            is_new_item=~self._mask_known_items(valid_day_count),
            is_rejected_item=self._is_rejected_item,
        )
