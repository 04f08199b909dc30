"""Conversion of sessions that were passed in Python to a corpus."""

from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.corpus import Corpus
from trailvec.data.queries import MISSING_TIME
from trailvec.data.ragged import IntArray, RaggedArray, compute_offsets
from trailvec.data.session_input import ParsedEvents, SessionsInput, parse_sessions
from trailvec.errors import DataError

MISSING_IDS = ("", "nan", "NaN", "None", "<NA>", "NaT")
"""The text that Python, NumPy and pandas produce for missing values."""


def encode_sessions(sessions: SessionsInput) -> Corpus:
    """Return the corpus of a caller's ordered sessions, in any form that `parse_sessions` accepts."""
    return encode_events(parse_sessions(sessions))


def encode_text_sessions(sessions: object) -> Corpus | None:
    """Return what `encode_sessions` does if `sessions` is a list of lists of valid text ids, and else None.

    Arrow reads this usual input in one pass, where `parse_sessions` visits every Python object four times.
    """
    if type(sessions) is not list or set(map(type, sessions)) != {list}:
        return None
    if type(next(chain.from_iterable(sessions), None)) is not str:
        return None
    try:
        lists = pa.array(sessions)
    except pa.ArrowException, UnicodeError:  # A later event is not text.
        return None
    # Over 2 GB of text gives a ChunkedArray.
    if not isinstance(lists, pa.ListArray) or lists.values.type != pa.string() or lists.values.null_count:
        return None
    item_ids, tokens = _encode_item_ids(lists.values)
    if tokens.min() < 0:
        return None
    lengths = np.diff(lists.offsets.to_numpy()).astype(np.int64)
    return Corpus(_build_vocabulary(item_ids, tokens), tokens, compute_offsets(lengths[lengths > 0]))


def encode_events(events: ParsedEvents) -> Corpus:
    """Return the corpus of events, without those whose id is in MISSING_IDS and without empty sessions.

    Raises:
        DataError: If no event remains, or only some events have times.
    """
    item_ids, item_indices = _encode_item_ids(pa.array(events.items, pa.large_string()))
    positions = RaggedArray(np.arange(len(item_indices)), events.offsets).filter_values(item_indices >= 0)
    positions, session_indices = _order_sessions(positions, events.times)
    tokens = item_indices[positions.values]
    event_type_names = tuple(sorted({name or "" for name in events.event_types or ()}))
    event_type_codes = events.encode_event_types(event_type_names)
    if event_type_codes is not None:
        # An event with no type gets code 0, whose name is the empty string.
        event_type_codes = np.maximum(event_type_codes[positions.values], 0).astype(np.uint16)
    history_offsets = events.history_offsets
    return Corpus(
        vocabulary=_build_vocabulary(item_ids, tokens),
        tokens=tokens,
        offsets=positions.offsets,
        times=None if events.times is None else events.times[positions.values],
        kinds=event_type_codes,
        event_type_names=event_type_names,
        users=None if history_offsets is None else _encode_users(history_offsets, session_indices),
    )


def _build_vocabulary(item_ids: pa.Array, tokens: IntArray) -> pa.Table:
    labels = pa.nulls(len(item_ids), pa.string())
    return pa.table({"item": item_ids, "count": np.bincount(tokens), "label": labels})


def _encode_item_ids(event_item_ids: pa.Array) -> tuple[pa.Array, IntArray]:
    """Return the sorted distinct ids, and each event's index among them, or -1 for a missing id."""
    encoded = event_item_ids.dictionary_encode()
    distinct_ids = encoded.dictionary.cast(pa.string())
    is_missing = pc.is_in(pc.utf8_trim_whitespace(distinct_ids), pa.array(MISSING_IDS))
    order = pc.sort_indices(distinct_ids).to_numpy()
    order = order[~is_missing.to_numpy(zero_copy_only=False)[order]]
    if not len(order):
        raise DataError("There are no events. Give sessions as lists of ids, such as [['boots', 'socks']].")
    sorted_indices = np.full(len(distinct_ids), -1, np.int32)
    sorted_indices[order] = np.arange(len(order))
    return distinct_ids.take(order), sorted_indices[encoded.indices.to_numpy()]


def _order_sessions(positions: RaggedArray, times: IntArray | None) -> tuple[RaggedArray, IntArray]:
    """Return the non-empty rows of event positions, sorted by start time if any, and their old indices."""
    session_indices: IntArray = np.flatnonzero(positions.lengths)
    if times is None:
        offsets = compute_offsets(positions.lengths[session_indices])
        return RaggedArray(positions.values, offsets), session_indices
    if (times == MISSING_TIME).any():
        raise DataError("Some entries have a time and others have none. Give every entry a time, or none.")
    start_times = times[positions.values[positions.offsets[session_indices]]]
    session_indices = session_indices[np.argsort(start_times, kind="stable")]
    return positions.take_rows(session_indices), session_indices


def _encode_users(history_offsets: IntArray, session_indices: IntArray) -> IntArray:
    """Return each session's user, numbered in order of first appearance."""
    history_numbers = np.searchsorted(history_offsets, session_indices, "right")
    user_indices: IntArray = pa.array(history_numbers).dictionary_encode().indices.to_numpy()
    return user_indices
