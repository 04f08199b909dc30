"""Detect events that would let a few bots steer the recommendations. Thresholds scale with the log itself.

An actor is a user or a single session, and both are screened. A pair key is `actor << 32 | item_index`.
NumPy screens the corpus for suspects, and sql/bot_events.sql decides which of their events to drop. Most
corpora have no suspect, so that `fit` need not load DuckDB.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, compute_unique
from trailvec.data.time_units import MICROSECONDS_PER_DAY
lazy from trailvec import sql

MIN_ACTOR_COUNT = 50
"""Actors needed to estimate a baseline. A smaller log has no bots."""
BASELINE_QUANTILE = 0.9
"""The quantile of actors that represents a very active human."""
MIN_BASELINE_COUNT = 2.5
"""Floor, in events, of the baseline: that quantile of each actor's largest count on one item."""
HEAVY_MULTIPLE = 6
"""Baselines from which a pair is suspect, if such pairs alone make the item popular."""
EXTREME_MULTIPLE = 15
"""Baselines from which a pair is suspect on any item.

On REES46, whose baseline is near the floor, real buyers have up to 18 purchases of one item in a day.
"""
POPULAR_ITEM_COUNT = 50
"""The number of most frequent items that count as popular."""
MIN_FRACTION_RATIO = 3
"""An item's fraction of a suspect's events, over its fraction of other events. A guest id is near 1."""
MIN_ACTOR_FRACTION = 0.01
"""The fraction of an actor's events that a suspect item must exceed."""
LONG_SESSION_MULTIPLE = 20
"""An oversized session's distinct times, in multiples of the baseline session length."""
MIN_BASELINE_LENGTH = 10
"""Floor, in events, of the baseline session length."""
MIN_OVERSIZED_EVENT_FRACTION = 0.1
"""The fraction of all events that oversized sessions must exceed to be dropped."""
MAX_OVERSIZED_SESSION_FRACTION = 0.02
"""The fraction of sessions from which oversized ones are normal for the log."""

SAMPLE_EVENT_COUNT = 200_000
"""The approximate number of events from which the baseline and the most common event type are estimated."""
CHUNK_EVENT_COUNT = 1 << 22
"""The approximate number of events whose pairs are counted at a time."""


def find_bot_events(corpus: Corpus) -> IntArray:
    """Return the sorted indices of the events that inflate an item's count or lie in an oversized session."""
    event_indices = [
        corpus.get_event_indices(_find_oversized_sessions(corpus)).values,
        _find_inflating_events(corpus, np.arange(corpus.session_count)),
    ]
    if corpus.users is not None:
        event_indices.append(_find_inflating_events(corpus, corpus.users))
    release_mapped_pages()
    return compute_unique(np.concatenate(event_indices))


def drop_events(corpus: Corpus, event_indices: IntArray) -> Corpus:
    """Return an in-memory corpus without these events, and without sessions and items left empty."""
    vocabulary, new_item_indices = rebuild_vocabulary(corpus, event_indices)
    is_kept = np.ones(len(corpus.tokens), bool)
    is_kept[event_indices] = False
    sessions = RaggedArray(corpus.tokens, corpus.offsets).filter_values(is_kept)
    filtered = replace(
        corpus,
        vocabulary=vocabulary,
        tokens=new_item_indices[sessions.values],
        offsets=sessions.offsets,
        times=None if corpus.times is None else corpus.times[is_kept],
        kinds=None if corpus.kinds is None else corpus.kinds[is_kept],
    )
    session_indices = np.flatnonzero(sessions.lengths)
    if filtered.times is not None:  # A session may have lost its first event.
        start_times = filtered.times[sessions.offsets[session_indices]]
        session_indices = session_indices[np.argsort(start_times, kind="stable")]
    return filtered.take_sessions(session_indices)


def rebuild_vocabulary(corpus: Corpus, dropped_indices: IntArray) -> tuple[pa.Table, IntArray]:
    """Return the vocabulary without the events at dropped_indices, and each remaining item's index in it.

    The array is indexed by the corpus's item indices; int32, shape (item_count,).
    """
    dropped_counts = np.bincount(corpus.tokens[dropped_indices], minlength=len(corpus.vocabulary))
    counts = corpus.vocabulary["count"].to_numpy() - dropped_counts
    column_index = corpus.vocabulary.column_names.index("count")
    vocabulary = corpus.vocabulary.set_column(column_index, "count", [counts])
    return vocabulary.filter(counts > 0), np.cumsum(counts > 0, dtype=np.int32) - 1


def _find_inflating_events(corpus: Corpus, actors: IntArray) -> IntArray:
    """Return the indices of the events that sql/bot_events.sql drops.

    Args:
        corpus: The whole log.
        actors: Each session's actor index, or -1 for none; shape (session_count,).
    """
    no_events = np.empty(0, np.int64)
    actor_event_counts = np.bincount(actors + 1, np.diff(corpus.offsets))[1:].astype(np.int64)
    if np.count_nonzero(actor_event_counts) < MIN_ACTOR_COUNT:
        return no_events
    baseline = _estimate_baseline(corpus, actors, len(actor_event_counts))
    pair_keys, min_counts = _find_suspect_pairs(corpus, actors, actor_event_counts, baseline)
    if not len(pair_keys):
        return no_events
    suspects = {"actor": pair_keys >> 32, "item": pair_keys & 0xFFFFFFFF, "min_count": min_counts}
    tables = {"suspects": pa.table(suspects), "events": _build_suspect_events(corpus, actors, pair_keys)}
    with sql.connect_shared_duckdb() as connection:
        result = sql.run_query(
            connection,
            "bot_events",
            tables,
            heavy_count=HEAVY_MULTIPLE * baseline,
            extreme_count=EXTREME_MULTIPLE * baseline,
            most_common_event_type=_find_most_common_event_type(corpus),
        )
    return np.asarray(result["event_index"], np.int64)


def _find_most_common_event_type(corpus: Corpus) -> int:
    """Return the code of the most frequent event type in a sample, or 0 if the log has no types."""
    if corpus.kinds is None:
        return 0
    stride = 1 + len(corpus.kinds) // SAMPLE_EVENT_COUNT
    return int(np.bincount(corpus.kinds[::stride]).argmax())


def _pack_pair_keys(corpus: Corpus, actors: IntArray, session_indices: IntArray) -> RaggedArray:
    """Return the pair key of each event of these sessions."""
    sessions = RaggedArray(corpus.tokens, corpus.offsets).take_rows(session_indices)
    event_actors = np.repeat(actors[session_indices].astype(np.int64), sessions.lengths)
    return RaggedArray(event_actors << 32 | sessions.values, sessions.offsets)


def _count_pairs(corpus: Corpus, actors: IntArray, actor_mask: BoolArray) -> tuple[IntArray, IntArray]:
    """Return the sorted pair keys of the actors in actor_mask, and each pair's event count."""
    session_mask = np.append(actor_mask, False)[actors]  # The appended element is for actor -1.
    return np.unique(_pack_pair_keys(corpus, actors, np.flatnonzero(session_mask)).values, return_counts=True)


def _estimate_baseline(corpus: Corpus, actors: IntArray, actor_count: int) -> float:
    """Return a very active human's event count on one item, from a sample of the actors."""
    stride = min(1 + len(corpus.tokens) // SAMPLE_EVENT_COUNT, actor_count // MIN_ACTOR_COUNT)
    pair_keys, counts = _count_pairs(corpus, actors, np.arange(actor_count) % stride == 0)
    actor_starts = np.flatnonzero(np.diff(pair_keys >> 32, prepend=-1))
    max_counts = np.maximum.reduceat(counts, actor_starts)
    return max(float(np.quantile(max_counts, BASELINE_QUANTILE)), MIN_BASELINE_COUNT)


def _count_heavy_pairs(
    corpus: Corpus, actors: IntArray, actor_event_counts: IntArray, heavy_count: float
) -> tuple[IntArray, IntArray]:
    """Return the sorted keys of the pairs that have at least heavy_count events, and their event counts."""
    is_candidate = actor_event_counts >= heavy_count
    chunk_indices = np.cumsum(actor_event_counts * is_candidate) // CHUNK_EVENT_COUNT
    key_chunks: list[IntArray] = [np.empty(0, np.int64)]
    count_chunks: list[IntArray] = [np.empty(0, np.int64)]
    for chunk_index in np.unique(chunk_indices[is_candidate]):
        pair_keys, counts = _count_pairs(corpus, actors, is_candidate & (chunk_indices == chunk_index))
        is_heavy = counts >= heavy_count
        key_chunks.append(pair_keys[is_heavy])
        count_chunks.append(counts[is_heavy])
    return np.concatenate(key_chunks), np.concatenate(count_chunks)


def _find_suspect_pairs(
    corpus: Corpus, actors: IntArray, actor_event_counts: IntArray, baseline: float
) -> tuple[IntArray, IntArray]:
    """Return the keys of the pairs whose event count reaches their threshold, and those thresholds."""
    heavy_count = HEAVY_MULTIPLE * baseline
    pair_keys, counts = _count_heavy_pairs(corpus, actors, actor_event_counts, heavy_count)
    item_indices = pair_keys & 0xFFFFFFFF
    item_totals = corpus.vocabulary["count"].to_numpy()
    heavy_totals = np.bincount(item_indices, counts, len(item_totals))[item_indices]
    other_totals = item_totals[item_indices] - heavy_totals
    is_popular = item_totals[item_indices] >= np.sort(item_totals)[-POPULAR_ITEM_COUNT:][0]
    is_inflated = is_popular & (heavy_totals > other_totals)
    min_counts = np.where(is_inflated, heavy_count, EXTREME_MULTIPLE * baseline)

    # An id that all guests share has many events on each popular item, but only in proportion.
    actor_fractions = counts / actor_event_counts[pair_keys >> 32]
    other_fractions = other_totals / max(len(corpus.tokens) - counts.sum(), 1)
    is_disproportionate = actor_fractions > np.maximum(
        MIN_FRACTION_RATIO * other_fractions, MIN_ACTOR_FRACTION
    )
    is_suspect = is_disproportionate & (counts >= min_counts)
    return pair_keys[is_suspect], min_counts[is_suspect]


def _build_suspect_events(corpus: Corpus, actors: IntArray, pair_keys: IntArray) -> pa.Table:
    """Return a row for each event of the sessions that contain such a pair. An untimed log is one day."""
    session_indices = np.flatnonzero(np.isin(actors, pair_keys >> 32))
    session_keys = _pack_pair_keys(corpus, actors, session_indices)
    has_suspect_pair = session_keys.filter_values(np.isin(session_keys.values, pair_keys)).lengths > 0
    session_indices = session_indices[has_suspect_pair]
    events = corpus.get_event_indices(session_indices)
    lengths = events.lengths
    zeros = np.zeros(len(events.values), np.int8)
    return pa.table(
        {
            "event_index": events.values,
            "actor": np.repeat(actors[session_indices], lengths),
            "session": np.repeat(session_indices, lengths),
            "session_length": np.repeat(lengths, lengths),
            "item": corpus.tokens[events.values],
            "event_type": zeros if corpus.kinds is None else corpus.kinds[events.values],
            "day": zeros if corpus.times is None else corpus.times[events.values] // MICROSECONDS_PER_DAY,
        }
    )


def _find_oversized_sessions(corpus: Corpus) -> IntArray:
    """Return the indices of the oversized sessions, if they are rare and yet hold many of the events.

    Distinct times are counted, since a wholesale basket has many items but few times.
    """
    lengths = np.diff(corpus.offsets)
    baseline_length = max(float(np.quantile(lengths, BASELINE_QUANTILE)), MIN_BASELINE_LENGTH)
    max_length = LONG_SESSION_MULTIPLE * baseline_length
    session_indices = np.flatnonzero(lengths > max_length)
    if corpus.times is not None:
        times = RaggedArray(corpus.times, corpus.offsets).take_rows(session_indices)
        distinct_time_counts = times.filter_values(np.diff(times.values, prepend=0) != 0).lengths
        session_indices = session_indices[distinct_time_counts > max_length]
    has_baseline = corpus.session_count >= MIN_ACTOR_COUNT
    are_rare = len(session_indices) < MAX_OVERSIZED_SESSION_FRACTION * corpus.session_count
    are_dominant = lengths[session_indices].sum() > MIN_OVERSIZED_EVENT_FRACTION * len(corpus.tokens)
    return session_indices if has_baseline and are_rare and are_dominant else session_indices[:0]
