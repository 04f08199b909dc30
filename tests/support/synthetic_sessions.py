"""Synthetic sessions with known structure. An item id has the form <topic>-<number>."""

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.corpus_encoding import encode_sessions


def generate_topic_sessions(count=3000, topics=30, size=20, length=6, seed=0):
    """Return `count` sessions of `length` items, each from one of `topics` topics of `size` items."""
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(1, size + 1) ** 0.7
    item_numbers = rng.choice(size, (count, length), p=weights / weights.sum())
    session_topics = rng.integers(topics, size=count)
    return [
        [f"{topic}-{number}" for number in numbers]
        for topic, numbers in zip(session_topics.tolist(), item_numbers.tolist(), strict=True)
    ]


def generate_chain_sessions(count=3000, topics=30, size=20, seed=0):
    """Return `count` sessions of four consecutive item numbers, modulo `size`, within one topic."""
    rng = np.random.default_rng(seed)
    starts = zip(rng.integers(topics, size=count), rng.integers(size, size=count), strict=True)
    return [[f"{topic}-{(start + step) % size}" for step in range(4)] for topic, start in starts]


def get_topic(item):
    return item.split("-")[0]


def build_timed_corpus(sessions, gap=10, step=7):
    """Return a corpus whose sessions start `gap` microseconds apart, with events `step` apart.

    With the defaults, consecutive sessions overlap in time.
    """
    corpus = encode_sessions(sessions)
    times = [
        gap * session_index + step * position
        for session_index, session in enumerate(sessions)
        for position in range(len(session))
    ]
    return Corpus(corpus.vocabulary, corpus.tokens, corpus.offsets, np.array(times))


def build_typed_corpus(sessions):
    """Return a corpus of sessions whose events are (item id, event type) pairs."""
    corpus = encode_sessions([[item for item, _ in session] for session in sessions])
    event_types = [event_type for session in sessions for _, event_type in session]
    names, codes = np.unique(event_types, return_inverse=True)
    return Corpus(
        corpus.vocabulary, corpus.tokens, corpus.offsets, None, codes.astype(np.uint16), tuple(names.tolist())
    )
