"""Users' histories in a corpus: as queries, as cases, and as the time axis of a log that has no times."""

from dataclasses import replace

import numpy as np

from trailvec.data.cases import Cases, SamplingSpec, build_queries
from trailvec.data.corpus import Corpus
from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, compute_offsets, expand_ranges
from trailvec.errors import DataError

MAX_HISTORY_SESSIONS = 200
"""The sessions in the query of a case. A caller's history may have any length."""
MERGED_SESSION_LENGTH = 10
"""The approximate number of events in a session that merge_short_sessions builds."""
_MAX_QUERY_EVENTS = 10_000_000
"""Bounds the memory of all sampled queries together."""
_TARGET_OVERSAMPLING = 50
"""This multiple of max_cases is searched for sessions that contain a target event."""
_MIN_TEST_USERS = 300
_TEST_USER_STRIDE_RANGE = (2, 6)
"""In an untimed log, every nth returning user is a test user, with n chosen to reach _MIN_TEST_USERS."""
_TEST_STEP, _VALIDATION_STEP, _LAST_TRAINING_STEP = 0, 1, 2


def group_sessions_by_user(corpus: Corpus) -> RaggedArray:
    """Return one row of session indices for each user of corpus, oldest first. Anonymous ones are dropped.

    Raises:
        DataError: If the corpus has no users.
    """
    if corpus.users is None:
        raise DataError("Lists for users need a log with a user column. Name that column with --user.")
    anonymous_count = np.count_nonzero(corpus.users < 0)
    session_indices = np.argsort(corpus.users, kind="stable")[anonymous_count:]
    return RaggedArray(session_indices, compute_offsets(np.bincount(corpus.users[session_indices])))


def split_by_event_count(corpus: Corpus, histories: RaggedArray, event_count: int) -> list[IntArray]:
    """Return consecutive groups of row indices of histories, each with about event_count events.

    Args:
        corpus: The sessions.
        histories: One row of session indices for each user.
        event_count: The number of events at which a group ends.
    """
    session_lengths = corpus.offsets[histories.values + 1] - corpus.offsets[histories.values]
    preceding_event_counts = compute_offsets(session_lengths)[histories.offsets[:-1]]
    group_starts = 1 + np.flatnonzero(np.diff(preceding_event_counts // event_count))
    return np.split(np.arange(len(histories)), group_starts)


def build_history_queries(corpus: Corpus, histories: RaggedArray) -> Queries:
    """Return one query for each row of histories, which lists the indices of sessions in corpus."""
    sessions = corpus.get_event_indices(histories.values)
    queries = build_queries(corpus, RaggedArray(sessions.values, sessions.offsets[histories.offsets]))
    return replace(queries, session_numbers=sessions.row_indices)


def sample_history_cases(corpus: Corpus, spec: SamplingSpec) -> Cases:
    """Return next-session cases from corpus, as spec requests.

    Each item of a user's last session in the period is a target, and the earlier sessions are the query. For
    training, the period's other sessions are targets too. spec.max_cases counts sessions, each of weight 1.
    """
    user_sessions = group_sessions_by_user(corpus)
    history_starts, target_slots = _sample_target_slots(corpus, spec, user_sessions)
    target_sessions = user_sessions.values[target_slots]
    history_slots = RaggedArray.from_ranges(history_starts, target_slots)
    histories = RaggedArray(user_sessions.values[history_slots.values], history_slots.offsets)
    queries = build_history_queries(corpus, histories)
    if corpus.times is not None and queries.times is not None:
        # A user's sessions may overlap or start at the same time.
        target_start_times = corpus.times[corpus.offsets[target_sessions]]
        queries = queries.filter_events(queries.times < target_start_times[queries.items.row_indices])

    target_events = _find_target_events(corpus, spec, target_sessions)
    query_indices = target_events.row_indices
    targets = corpus.tokens[target_events.values]
    cases = Cases(
        queries=queries,
        targets=targets,
        target_positions=target_events.values,
        session_indices=target_sessions[query_indices],
        is_repeat=np.isin(query_indices << 32 | targets, queries.items.pair_keys),
        weights=np.ones(len(targets)),
        shared_query_indices=query_indices,
    )
    is_usable = (queries.items.lengths > 0)[query_indices]
    if spec.exclude_seen:
        is_usable &= ~cases.is_repeat
    return cases.filter_cases(is_usable).with_uniform_query_weights()


def _sample_target_slots(
    corpus: Corpus, spec: SamplingSpec, user_sessions: RaggedArray
) -> tuple[IntArray, IntArray]:
    """Return each sampled history's first session and target session, as indices of user_sessions.values."""
    starts_in_period = (spec.period_starts == corpus.offsets[:-1]) & (spec.period_stops > spec.period_starts)
    user_indices = user_sessions.row_indices
    slots = np.flatnonzero(starts_in_period[user_sessions.values])
    has_earlier_session = slots > user_sessions.offsets[user_indices[slots]]
    slots = slots[has_earlier_session]
    if spec.target_type_mask is not None:
        slots = slots[spec.sample_indices(len(slots), _TARGET_OVERSAMPLING * spec.max_cases)]
        has_target = _find_target_events(corpus, spec, user_sessions.values[slots]).lengths > 0
        slots = np.sort(slots[has_target])
    if not spec.for_training:
        is_last_of_user = np.diff(user_indices[slots], append=-1) != 0
        slots = slots[is_last_of_user]
    slots = slots[spec.sample_indices(len(slots))]

    history_starts = np.maximum(user_sessions.offsets[user_indices[slots]], slots - MAX_HISTORY_SESSIONS)
    event_offsets = compute_offsets(np.diff(corpus.offsets)[user_sessions.values])
    query_lengths = event_offsets[slots] - event_offsets[history_starts]
    is_within_limit = compute_offsets(query_lengths)[:-1] < _MAX_QUERY_EVENTS
    return history_starts[is_within_limit], slots[is_within_limit]


def _find_target_events(corpus: Corpus, spec: SamplingSpec, session_indices: IntArray) -> RaggedArray:
    """Return, for each session, the position of the first target event of each distinct item."""
    positions = RaggedArray.from_ranges(
        spec.period_starts[session_indices], spec.period_stops[session_indices]
    )
    positions = positions.filter_values(spec.is_target_event(corpus, positions.values))
    items = RaggedArray(corpus.tokens[positions.values], positions.offsets)
    pair_keys, first_occurrences = np.unique(items.pair_keys, return_index=True)
    offsets = np.searchsorted(pair_keys, np.arange(len(session_indices) + 1) << 32)
    return RaggedArray(positions.values[first_occurrences], offsets)


def merge_short_sessions(
    corpus: Corpus, until: int | None, session_mask: BoolArray
) -> tuple[Corpus, BoolArray]:
    """Merge each user's consecutive short sessions, because a session of one event yields no pairs.

    Args:
        corpus: The sessions.
        until: Events from this time on are dropped, as in Corpus.find_session_stops.
        session_mask: [session_count]. A flag to carry over.

    Returns:
        The merged corpus, without times or users, and whether any part of each merged session was flagged.
    """
    stops = corpus.find_session_stops(until)
    session_lengths = stops - corpus.offsets[:-1]
    group_heads = _find_merge_groups(corpus, session_lengths)
    order = np.argsort(group_heads, kind="stable")
    positions = expand_ranges(corpus.offsets[order], stops[order])
    group_offsets = np.flatnonzero(np.diff(group_heads[order], prepend=-1, append=-1))
    merged_corpus = replace(
        corpus,
        tokens=corpus.tokens[positions],
        offsets=compute_offsets(session_lengths[order])[group_offsets],
        times=None,
        kinds=None if corpus.kinds is None else corpus.kinds[positions],
        users=None,
    )
    return merged_corpus, np.logical_or.reduceat(session_mask[order], group_offsets[:-1])


def _find_merge_groups(corpus: Corpus, session_lengths: IntArray) -> IntArray:
    """Return [session_count]: the first session of the group that each session is merged into."""
    user_sessions = group_sessions_by_user(corpus)
    session_indices, user_indices = user_sessions.values, user_sessions.row_indices
    event_offsets = compute_offsets(session_lengths[session_indices])
    user_event_offsets = event_offsets[user_sessions.offsets]
    preceding_event_counts = event_offsets[:-1] - user_event_offsets[user_indices]
    # The cap keeps a user's last event from forming a group by itself.
    max_preceding_counts = np.maximum(np.diff(user_event_offsets) - 2, 0)[user_indices]
    group_numbers = np.minimum(preceding_event_counts, max_preceding_counts) // MERGED_SESSION_LENGTH
    starts_group = (np.diff(user_indices, prepend=-1) != 0) | (np.diff(group_numbers, prepend=-1) != 0)
    group_heads = np.arange(corpus.session_count)
    group_heads[session_indices] = session_indices[starts_group][starts_group.cumsum() - 1]
    return group_heads


def order_by_history_position(corpus: Corpus) -> Corpus:
    """Return an untimed corpus sorted by a proxy for time: how many of its user's sessions follow each."""
    return corpus.take_sessions(np.argsort(-_count_steps_from_end(corpus), kind="stable"))


def find_last_session_boundaries(corpus: Corpus) -> tuple[int, int]:
    """Return the indices of the first validation and test sessions, in order_by_history_position's order."""
    steps = _count_steps_from_end(corpus)
    return int(np.count_nonzero(steps > _VALIDATION_STEP)), int(np.count_nonzero(steps > _TEST_STEP))


def _count_steps_from_end(corpus: Corpus) -> IntArray:
    """Return [session_count]: each session's distance from the end of the proxy time axis.

    A returning user's last session is at _TEST_STEP or _VALIDATION_STEP. Earlier sessions count up from
    _LAST_TRAINING_STEP, which is also the step of anonymous sessions and of a user's only session.
    """
    user_sessions = group_sessions_by_user(corpus)
    user_indices = user_sessions.row_indices
    is_returning = user_sessions.lengths > 1
    later_session_counts = user_sessions.offsets[user_indices + 1] - 1 - np.arange(len(user_indices))
    test_user_stride = np.clip(np.count_nonzero(is_returning) // _MIN_TEST_USERS, *_TEST_USER_STRIDE_RANGE)
    holdout_steps = np.where(user_indices % test_user_stride == 0, _TEST_STEP, _VALIDATION_STEP)
    last_session_steps = np.where(is_returning[user_indices], holdout_steps, _LAST_TRAINING_STEP)
    earlier_session_steps = later_session_counts - 1 + _LAST_TRAINING_STEP
    steps = np.full(corpus.session_count, _LAST_TRAINING_STEP)
    steps[user_sessions.values] = np.where(
        later_session_counts > 0, earlier_session_steps, last_session_steps
    )
    return steps
