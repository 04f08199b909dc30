"""The corpus's session order, compared with a sort in plain Python."""

import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trailvec.data.ragged import RaggedArray, compute_offsets
from trailvec.ingest.sessionization import batches, sorting
from trailvec.ingest.sessionization.batches import SessionBatch


class InMemorySource:
    """A SessionSource of sessions given as lists of (time, item index)."""

    def __init__(self, sessions):
        events = np.array([event for session in sessions for event in session], np.int64).reshape(-1, 2)
        offsets = compute_offsets(np.array([len(session) for session in sessions], np.int64))
        self.batch = SessionBatch(
            RaggedArray(events[:, 1].astype(np.int32), offsets),
            events[:, 0],
            np.zeros(len(events), np.uint16),
            np.zeros(len(sessions), np.uint64),
        )

    def read_offsets(self):
        return self.batch.sessions.offsets

    def read_sessions(self, session_indices):
        return self.batch.take_sessions(session_indices)


# The values differ in sign and in high and low bytes, which the packed sort key must all get right.
EVENT_STRATEGY = st.tuples(
    st.sampled_from([-(2**40), -1, 0, 256, 2**50]), st.sampled_from([0, 1, 256, 2**31 - 1])
)
SOURCE_STRATEGY = st.lists(st.lists(EVENT_STRATEGY, max_size=3), max_size=15)


@settings(max_examples=20)
@given(st.lists(SOURCE_STRATEGY, max_size=3))
def test_sessions_sort_by_events_with_a_prefix_last(sessions_by_source):
    sessions_by_source = [*sessions_by_source, [[(0, 1)], [(0, 1), (0, 0)], [(0, 1), (-1, 256)], [(0, 0)]]]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(batches, "BATCH_EVENT_COUNT", 5)
        monkeypatch.setattr(sorting, "START_TIME_SAMPLE_STRIDE", 2)
        sources = [InMemorySource(sessions) for sessions in sessions_by_source]
        result = SessionBatch.from_batches(list(sorting.sort_sessions(sources, worker_count=2)))
    events = list(zip(result.times.tolist(), result.sessions.values.tolist(), strict=True))
    expected = [session for sessions in sessions_by_source for session in sessions if session]
    expected.sort(key=lambda session: [*session, (math.inf, 0)])
    assert [events[start:stop] for start, stop in pairwise(result.sessions.offsets)] == expected
