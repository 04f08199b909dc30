"""The order of events within sessions: whether it reflects behaviour, and a canonical order for ties."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_mapped_pages
from trailvec.data.queries import QueryType
from trailvec.data.ragged import IntArray, RaggedArray, compute_unique
from trailvec.data.time_units import MICROSECONDS_PER_DAY

_SAMPLE_EVENT_COUNT = 200_000
_CHUNK_EVENT_COUNT = 1 << 22
_MIN_UNTIMED_STEP_FRACTION = 0.5
"""Fraction of steps that time must leave unordered before their order by id characterises whole sessions.

The clickstreams REES46 and YOOCHOOSE tie on at most 1% of steps, and basket logs on over 99%.
"""
_MIN_SIMULTANEOUS_STEP_FRACTION = 0.75
"""With more tied steps, sessions are baskets."""
_MAX_BASKET_REVISIT_FRACTION = 0.05
"""Clicks with date-only times tie too, but revisit items more often than this."""
_MIN_TIED_FRACTION_TO_SORT_SESSIONS = 1 / 20
"""With more tied events, sessions that start at the same time are ordered canonically too."""
_MIN_TIE_RUNS = 20
"""Fewer runs of tied events are no evidence that ties are sorted."""
_MAX_FACTORIAL_LENGTH = 20
"""A longer run is treated as having this length, at which it is practically never sorted at random."""
_MAX_CONSTANT_STRIDE_FRACTION = 0.7
"""If more steps advance by the same number of ids, they are real sequences, such as episodes or tracks."""
_MIN_EXCESS_SORTED_FRACTION = 0.6
"""Of the events that a random order would leave in unsorted runs, the fraction required in sorted ones."""


class _OrderingTask(Protocol):
    """The part of a task that determines the order of events."""

    query_type: QueryType

    @property
    def is_ordered(self) -> bool: ...

    def order_sessions(self, corpus: Corpus, /) -> Corpus: ...


@dataclass(frozen=True)
class OrderStatistics:
    """Statistics of a sample of sessions. A step is an event that follows another in its session.

    Attributes:
        tied_share: The fraction of steps that have the same time as the previous event.
        has_date_only_times: Whether the times are dates, which give no order within a day.
        revisit_fraction: The fraction of steps whose item occurred earlier in the session.
        are_ties_sorted_by_id: Whether the events that time does not order are sorted by item id. Only this
            attribute depends on the order of tied events.
        has_times: Whether the corpus has times.
    """

    tied_share: float
    has_date_only_times: bool
    revisit_fraction: float
    are_ties_sorted_by_id: bool
    has_times: bool

    @property
    def is_sorted_by_id(self) -> bool:
        """Whether item ids, rather than time or behaviour, determine most of the order within sessions."""
        is_mostly_untimed = not self.has_times or self.tied_share > _MIN_UNTIMED_STEP_FRACTION
        return self.are_ties_sorted_by_id and is_mostly_untimed

    @property
    def is_simultaneous(self) -> bool:
        """Whether a session's events happen at once, as a basket's do."""
        has_revisits = self.revisit_fraction > _MAX_BASKET_REVISIT_FRACTION
        is_dated_clickstream = self.has_date_only_times and has_revisits
        return self.tied_share > _MIN_SIMULTANEOUS_STEP_FRACTION and not is_dated_clickstream


def analyze_order(corpus: Corpus) -> OrderStatistics:
    """Return the order statistics of evenly spaced sessions of corpus."""
    session_stride = 1 + len(corpus.tokens) // _SAMPLE_EVENT_COUNT
    session_indices = np.arange(0, corpus.session_count, session_stride)
    sessions = RaggedArray(corpus.tokens, corpus.offsets).take_rows(session_indices)
    event_count = len(sessions.values)
    step_count = max(event_count - len(sessions), 1)
    revisit_count = event_count - len(compute_unique(sessions.pair_keys))
    tie_runs, tied_share, has_date_only_times = sessions, 0.0, False
    if corpus.times is not None:
        times = RaggedArray(corpus.times, corpus.offsets).take_rows(session_indices)
        tie_runs = RaggedArray(sessions.values, _find_tie_offsets(times))
        tied_share = (event_count - len(tie_runs)) / step_count
        # In a zone with daylight saving time, local midnight falls at two times of the UTC day.
        has_date_only_times = len(compute_unique(times.values % MICROSECONDS_PER_DAY)) <= 2
    return OrderStatistics(
        tied_share=tied_share,
        has_date_only_times=has_date_only_times,
        revisit_fraction=revisit_count / step_count,
        are_ties_sorted_by_id=_is_sorted_by_id(tie_runs, corpus.vocabulary["item"]),
        has_times=corpus.times is not None,
    )


def order_for_evaluation(corpus: Corpus, task: _OrderingTask, seed: int) -> Corpus:
    """Return corpus in a canonical order for task, which depends on seed and not on how ties were ordered."""
    corpus = task.order_sessions(corpus)
    if not task.is_ordered:
        return corpus if corpus.times is None else _sort_tied_sessions(corpus)
    shuffle_untimed = corpus.times is None and analyze_order(corpus).is_sorted_by_id
    return shuffle_ties(corpus, seed, shuffle_untimed=shuffle_untimed)


def order_for_training(corpus: Corpus, task: _OrderingTask, seed: int) -> Corpus:
    """Return corpus in row order if that can reflect behaviour, or else as order_for_evaluation does."""
    if task.is_ordered:
        statistics = analyze_order(corpus)
        if not (statistics.is_simultaneous or statistics.are_ties_sorted_by_id):
            return task.order_sessions(corpus)
    return order_for_evaluation(corpus, task, seed)


def select_sessions_since(corpus: Corpus, task: _OrderingTask, since: int) -> Corpus:
    """Return only the sessions that later cases need, which avoids reordering all of a large corpus.

    Args:
        corpus: The sessions. They are all needed if they have no times.
        task: One whose queries are histories also needs all sessions.
        since: The time of the earliest target, in microseconds since 1970 UTC.
    """
    if corpus.times is None or task.query_type == "history":
        return corpus
    return corpus.take_sessions(np.flatnonzero(corpus.get_end_times() >= since))


def shuffle_ties(corpus: Corpus, seed: int, *, shuffle_untimed: bool = False) -> Corpus:
    """Return corpus with each run of tied events in an order that depends only on its content and seed.

    Args:
        corpus: The sessions. Their arrays are copied only if there is a tie.
        seed: Selects the permutations.
        shuffle_untimed: Whether all events of a session without times are tied. Otherwise none are.
    """
    if corpus.times is None and not shuffle_untimed:
        return corpus
    tokens, event_type_codes = corpus.tokens, corpus.kinds
    tied_event_count = 0
    chunk_starts = np.unique(np.searchsorted(corpus.offsets, np.arange(0, len(tokens), _CHUNK_EVENT_COUNT)))
    for first_session, stop_session in pairwise([*chunk_starts, corpus.session_count]):
        tie_runs = _find_tie_runs(corpus, first_session, stop_session)
        if not len(tie_runs):
            continue
        if not tied_event_count:
            tokens = tokens.copy()
            event_type_codes = None if event_type_codes is None else event_type_codes.copy()
        tied_event_count += len(tie_runs.values)
        source_positions = _shuffle_runs(corpus, tie_runs, seed)
        tokens[tie_runs.values] = corpus.tokens[source_positions]
        if event_type_codes is not None and corpus.kinds is not None:
            event_type_codes[tie_runs.values] = corpus.kinds[source_positions]
    corpus = replace(corpus, tokens=tokens, kinds=event_type_codes)
    if corpus.times is not None and tied_event_count > _MIN_TIED_FRACTION_TO_SORT_SESSIONS * len(tokens):
        return _sort_tied_sessions(corpus)
    return corpus


def hash_sessions(corpus: Corpus, session_indices: IntArray) -> IntArray:
    """Return uint64 [len(session_indices)]: a hash of each session's events that ignores their order."""
    starts, stops = corpus.offsets[session_indices], corpus.offsets[session_indices + 1]
    hashes = np.zeros(len(session_indices), np.uint64)
    chunk_count = 1 + (stops - starts).sum() // _CHUNK_EVENT_COUNT
    for chunk in np.array_split(np.arange(len(session_indices)), chunk_count):
        positions = RaggedArray.from_ranges(starts[chunk], stops[chunk])
        hashes[chunk] = np.add.reduceat(_hash_events(corpus, positions.values), positions.offsets[:-1])
        release_mapped_pages()
    return hashes


def _find_tie_offsets(times: RaggedArray) -> IntArray:
    """Return the offsets that split each row of times into runs of equal times."""
    starts_run = np.append(np.diff(times.values, prepend=0) != 0, True)
    starts_run[times.offsets] = True
    return np.flatnonzero(starts_run)


def _find_tie_runs(corpus: Corpus, first_session: int, stop_session: int) -> RaggedArray:
    """Return the positions of each run of two or more tied events in a range of sessions."""
    start, stop = corpus.offsets[first_session], corpus.offsets[stop_session]
    offsets = corpus.offsets[first_session : stop_session + 1] - start
    if corpus.times is not None:
        offsets = _find_tie_offsets(RaggedArray(corpus.times[start:stop], offsets))
    run_indices = np.flatnonzero(np.diff(offsets) > 1)
    return RaggedArray.from_ranges(start + offsets[run_indices], start + offsets[run_indices + 1])


def _shuffle_runs(corpus: Corpus, runs: RaggedArray, seed: int) -> IntArray:
    """Return the positions of each run, sorted by event hash and then permuted by a hash of the run."""
    run_indices = runs.row_indices
    event_hashes = _hash_events(corpus, runs.values)
    canonical_order = np.lexsort((event_hashes, run_indices))
    run_hashes = np.add.reduceat(event_hashes, runs.offsets[:-1])
    ranks = (np.arange(len(run_indices)) - runs.offsets[run_indices]).astype(np.uint64)
    random_keys = _hash_integers(run_hashes[run_indices] + _hash_integers(ranks + np.uint64(seed)))
    permutation = np.lexsort((random_keys, run_indices))
    return runs.values[canonical_order[permutation]]


def _sort_tied_sessions(corpus: Corpus) -> Corpus:
    """Order sessions with the same start time by a hash of their events, not by their position in the log."""
    start_times = corpus.get_start_times()
    ties_with_next = np.diff(start_times) == 0
    tied_sessions = np.flatnonzero(np.append(ties_with_next, False) | np.append(False, ties_with_next))
    if not len(tied_sessions):
        return corpus
    hashes = np.zeros(corpus.session_count, np.uint64)
    hashes[tied_sessions] = hash_sessions(corpus, tied_sessions)
    return corpus.take_sessions(np.lexsort((hashes, start_times)))


def _hash_events(corpus: Corpus, positions: IntArray) -> IntArray:
    """Return a uint64 hash of the item id, time and type of the event at each position."""
    hashes = _hash_integers(corpus.hash_item_ids()[corpus.tokens[positions]])
    for column in (corpus.times, corpus.kinds):
        if column is not None:
            hashes = _hash_integers(hashes + column[positions].astype(np.uint64))
    return hashes


def _hash_integers(values: IntArray) -> IntArray:
    """Apply SplitMix64's finalizer to uint64 values."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


def _is_sorted_by_id(runs: RaggedArray, item_ids: pa.ChunkedArray) -> bool:
    """Return whether far more events are in sorted runs than a random order would give.

    Args:
        runs: The item indices of each run of tied events. Ascending and descending runs both count.
        item_ids: The vocabulary, which is in text order. Numeric order is tested too.
    """
    differs_from_previous = np.diff(runs.pair_keys, prepend=-1) != 0
    runs = runs.filter_values(differs_from_previous)
    runs = runs.take_rows(np.flatnonzero(runs.lengths > 1))
    if len(runs) < _MIN_TIE_RUNS:
        return False
    inverse_factorials = np.exp(-np.cumsum(np.log(np.arange(1, _MAX_FACTORIAL_LENGTH + 1))))
    sorted_probabilities = inverse_factorials[np.minimum(runs.lengths, _MAX_FACTORIAL_LENGTH) - 1]
    expected_fraction = np.average(sorted_probabilities, weights=runs.lengths)

    text_ranks = np.arange(len(item_ids))
    # Numbers of one length are in text order.
    numeric_ranks = np.empty_like(text_ranks)
    numeric_ranks[np.argsort(pc.utf8_length(item_ids).to_numpy(), kind="stable")] = text_ranks
    is_within_run = np.diff(runs.row_indices) == 0
    step_run_indices = runs.row_indices[1:][is_within_run]
    sorted_fraction = 0.0
    for ranks in (text_ranks, numeric_ranks):
        strides = np.diff(ranks[runs.values])[is_within_run]
        if np.unique_counts(strides).counts.max() > _MAX_CONSTANT_STRIDE_FRACTION * len(strides):
            return False
        for is_inversion in (strides < 0, strides > 0):
            is_sorted_run = np.bincount(step_run_indices, is_inversion, len(runs)) == 0
            sorted_fraction = max(sorted_fraction, np.average(is_sorted_run, weights=runs.lengths))
    return bool(sorted_fraction - expected_fraction > _MIN_EXCESS_SORTED_FRACTION * (1 - expected_fraction))
