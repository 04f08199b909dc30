"""Build the groups in which co-occurrence is counted: the distinct items of a session or of a user."""

import numpy as np

from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, make_read_only
from trailvec.training.statistics import TrainingPeriod
from trailvec.utils.jit import compile_kernel

MAX_COUNTED_EVENTS = 30_000_000
"""Only the newest sessions, up to about this many events, are counted."""


def select_counted_sessions(period: TrainingPeriod) -> IntArray:
    """Return the corpus indices of the newest sessions that have events in `period`, oldest first."""
    stops = period.corpus.find_session_stops(period.until)
    sessions = np.flatnonzero(stops > period.corpus.offsets[:-1])
    newest_sessions: IntArray = sessions[stops[sessions] >= stops[sessions[-1]] - MAX_COUNTED_EVENTS]
    return newest_sessions


def group_counted_sessions_by_user(period: TrainingPeriod, include_anonymous: bool) -> RaggedArray:
    """Return a row for each user, with the corpus indices of their counted sessions, oldest first.

    Args:
        period: If its corpus has no users, every session is a row.
        include_anonymous: Whether each anonymous session is a row too, or is dropped.
    """
    sessions = select_counted_sessions(period)
    users = period.corpus.users
    if users is None:
        return RaggedArray.from_singletons(sessions)
    if not include_anonymous:
        sessions = sessions[users[sessions] >= 0]
    sessions = sessions[np.argsort(users[sessions], kind="stable")]
    session_users = users[sessions]
    starts_row = (np.diff(session_users, prepend=-1) != 0) | (session_users < 0)
    return RaggedArray(sessions, np.append(np.flatnonzero(starts_row), len(sessions)))


def collect_distinct_items(
    period: TrainingPeriod, session_groups: RaggedArray, event_type_mask: BoolArray | None = None
) -> RaggedArray:
    """Return the distinct model item indices of each group of sessions, in order of first occurrence.

    Args:
        period: Only its events are used.
        session_groups: Each row holds corpus session indices.
        event_type_mask: bool [event types]. The types of event to use, or None for all.
    """
    corpus = period.corpus
    event_type_codes: IntArray = np.empty(0, np.uint16)
    if event_type_mask is None:
        event_type_mask = np.ones(1, bool)
    elif corpus.kinds is not None:
        event_type_codes = corpus.kinds
    values, offsets = _collect_distinct_items(
        make_read_only(corpus.tokens),
        make_read_only(event_type_codes),
        make_read_only(event_type_mask),
        make_read_only(period.sequences.corpus_to_model_indices),
        corpus.offsets[session_groups.values],
        corpus.find_session_stops(period.until)[session_groups.values],
        session_groups.offsets,
    )
    release_mapped_pages()
    return RaggedArray(values, offsets)


@compile_kernel
def _collect_distinct_items(
    tokens: IntArray,
    event_type_codes: IntArray,
    event_type_mask: BoolArray,
    model_indices: IntArray,
    starts: IntArray,
    stops: IntArray,
    group_offsets: IntArray,
) -> tuple[IntArray, IntArray]:
    """Return the int32 values and int64 offsets of each group's distinct items. No argument is written.

    Args:
        tokens: int32 [events]. Corpus item indices.
        event_type_codes: uint16 [events], or empty to use every event.
        event_type_mask: bool [event types]. The types to use.
        model_indices: int32 [corpus items]. Each item's model index, or -1.
        starts: int64 [sessions]. The first position of each session, in group order.
        stops: int64 [sessions]. The end of each.
        group_offsets: int64 [groups + 1]. Each group's range in `starts` and `stops`.
    """
    values = np.empty((stops - starts).sum(), np.int32)
    offsets = np.zeros(len(group_offsets), np.int64)
    last_groups = np.full(len(model_indices), -1)
    value_count = 0
    for group in range(len(group_offsets) - 1):
        for session in range(group_offsets[group], group_offsets[group + 1]):
            for position in range(starts[session], stops[session]):
                item = model_indices[tokens[position]]
                if item < 0 or last_groups[item] == group:
                    continue
                if not len(event_type_codes) or event_type_mask[event_type_codes[position]]:
                    last_groups[item] = group
                    values[value_count] = item
                    value_count += 1
        offsets[group + 1] = value_count
    return values[:value_count], offsets
