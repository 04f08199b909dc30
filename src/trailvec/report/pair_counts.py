"""Count the sessions of the listed pairs whose count a model does not store."""

import numpy as np
from numpy.typing import NDArray

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import IntArray

MAX_PAIR_SESSIONS = 2**35
"""The largest product of pairs and sessions that is counted, which takes about two seconds."""
_SESSION_BATCH_SIZE = 32_768
"""Each item's bitset then has 4 KiB."""
_PAIR_BATCH_SIZE = 256


def count_pair_sessions(corpus: Corpus, pairs: IntArray) -> IntArray:
    """Return the number of sessions that hold both items of each pair, [pair_count].

    Args:
        corpus: The sessions.
        pairs: The corpus's item indices, [pair_count, 2].
    """
    items, pair_rows = np.unique(pairs, return_inverse=True)
    item_rows = np.full(len(corpus.vocabulary), -1)
    item_rows[items] = np.arange(len(items))
    counts = np.zeros(len(pairs), np.int64)
    for first_session in range(0, corpus.session_count, _SESSION_BATCH_SIZE):
        offsets = corpus.offsets[first_session : first_session + _SESSION_BATCH_SIZE + 1]
        event_rows = item_rows[corpus.tokens[offsets[0] : offsets[-1]]]
        bitsets = _build_session_bitsets(event_rows, np.diff(offsets), len(items))
        for start in range(0, len(pairs), _PAIR_BATCH_SIZE):
            first_rows, second_rows = pair_rows[start : start + _PAIR_BATCH_SIZE].T
            shared_bits = np.bitwise_count(bitsets[first_rows] & bitsets[second_rows])
            counts[start : start + _PAIR_BATCH_SIZE] += shared_bits.sum(axis=1, dtype=np.int32)
    return counts


def _build_session_bitsets(
    event_rows: IntArray, session_lengths: IntArray, row_count: int
) -> NDArray[np.uint64]:
    """Return [row_count, words], with a bit for each session that has an event of the row's item."""
    is_counted = event_rows >= 0
    sessions = np.repeat(np.arange(len(session_lengths)), session_lengths)[is_counted]
    bitsets = np.zeros((row_count, len(session_lengths) // 64 + 1), np.int64)
    np.bitwise_or.at(bitsets, (event_rows[is_counted], sessions >> 6), 1 << (sessions & 63))
    return bitsets.view(np.uint64)
