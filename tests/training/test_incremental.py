"""The sessions that an incremental update trains on, and how far it moves the vectors."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_sessions import build_timed_corpus, generate_topic_sessions, get_topic

from trailvec.data.corpus_encoding import encode_sessions
from trailvec.data.ragged import RaggedArray
from trailvec.pipeline.fitting import update_model
from trailvec.settings import parse_settings
from trailvec.training import train_model
from trailvec.training.incremental import damp_vector_changes, sample_update_sessions
from trailvec.training.sequences import select_sequences


@pytest.fixture(scope="module")
def corpus():
    """The last event is new. It belongs to the first session's user, and the fifth session ends with it."""
    sessions = [[f"old-{index % 90}", f"old-{index % 89 + 90}"][: 1 + index % 3] for index in range(60_000)]
    sessions[4] = ["old-1", "old-2", "long-running"]
    sessions[-1] = ["merged"]
    corpus = build_timed_corpus(sessions, gap=10, step=1)
    corpus.times[corpus.offsets[5] - 1] = corpus.times[-1]
    return replace(corpus, users=np.arange(len(sessions)) % (len(sessions) - 1))


@pytest.mark.parametrize("task", ["similar", "together", "personal"])
def test_update_includes_every_session_with_new_events_at_any_position(corpus, task):
    sequences = select_sequences(corpus, parse_settings({"task": task}), since=corpus.times[-1])
    sample = sample_update_sessions(sequences, new_fraction=1e-4, seed=0)
    recent_sessions = RaggedArray(sample.tokens, sample.offsets).take_rows(np.flatnonzero(sample.is_recent))
    expected_ids = {"old-1", "old-2", "long-running"}
    if task == "personal":
        expected_ids |= {"old-0", "merged"}
    assert set(sequences.vocabulary["item"].take(recent_sessions.values).to_pylist()) == expected_ids
    assert len(sample.tokens) < len(sequences.tokens) / 3


def test_update_moves_only_the_items_with_new_events():
    old_sessions = generate_topic_sessions(count=2000, topics=10)
    new_sessions = generate_topic_sessions(count=200, topics=10, seed=1)
    new_sessions = [session for session in new_sessions if get_topic(session[0]) == "0"]
    settings = parse_settings({"dim": 16, "epochs": 4, "task": "similar", "evaluate": False})
    previous_model = train_model(encode_sessions(old_sessions), settings)
    corpus = encode_sessions(old_sessions + new_sessions)
    model = update_model(corpus, settings, previous_model, since=len(old_sessions))
    previous_vectors = previous_model.input_vectors[
        [previous_model.items.index(item) for item in model.items]
    ]
    distances = np.linalg.norm(model.input_vectors - previous_vectors, axis=1)
    has_new_events = np.isin(model.items, np.concatenate(new_sessions))
    assert distances[has_new_events].min() > 0
    assert distances[~has_new_events].max() == 0


def test_damping_keeps_unit_vectors_and_new_items():
    table = np.array([[0, 1], [0, 1], [0, 1]], np.float32)
    previous_table = np.array([[1, 0]], np.float32)
    damp_vector_changes(table, previous_table, np.array([0, 0, -1]), np.array([0.5, 1, 0], np.float32))
    np.testing.assert_allclose(table, [[0.5**0.5, 0.5**0.5], [0, 1], [0, 1]], rtol=1e-6)
