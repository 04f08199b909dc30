"""Merge sessions from memory-mapped sources into the corpus's order, which sql/session_order.sql defines.

The query sorts one range of start times at a time, so memory holds a few batches of events and two numbers
for each session, and nothing is written to disk. One query over all sessions would not do: DuckDB runs out of
memory, instead of spilling, on rows as wide as a session of a few hundred events.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from trailvec import sql
from trailvec.data.ragged import IntArray, compute_offsets
from trailvec.ingest.resources import map_in_threads
from trailvec.ingest.sessionization import batches
from trailvec.ingest.sessionization.batches import SessionBatch

SOURCES_PER_BATCH = 50
"""Sources beyond which batches grow in proportion, since every batch reads from every source."""
START_TIME_SAMPLE_STRIDE = 64
"""The boundaries of the ranges are chosen among the start times of one in this many sessions."""

# Big-endian unsigned integers compare bytewise as they do numerically.
_PACKED_EVENT = np.dtype([("time", ">u8"), ("item_index", ">u4")])
# XOR with this inverts every bit except the sign, which maps int64 to uint64 in reverse order.
_TIME_XOR_MASK = np.uint64(2**63 - 1)
_POSITION_WEIGHTS = np.power(1_000_003, np.arange(65_536, dtype=np.int64))


class SessionSource(Protocol):
    """Sessions on disk. They should be nearly sorted by start time, so that reads are nearly sequential."""

    def read_offsets(self) -> IntArray:
        """Return each stored session's first event index, and then the event count."""

    def read_sessions(self, session_indices: IntArray) -> SessionBatch:
        """Return these sessions without their dropped events, which may leave some empty."""


def sort_sessions(sources: Sequence[SessionSource], worker_count: int) -> Iterator[SessionBatch]:
    """Yield the non-empty sessions by start time, then by items and later times, event types and user key.

    Args:
        sources: The sessions, of which at least one must have an event.
        worker_count: The number of threads that read and sort batches.
    """
    session_orders, start_times = zip(
        *map_in_threads(_sort_by_start_time, sources, worker_count), strict=True
    )
    event_count = sum(int(source.read_offsets()[-1]) for source in sources)
    batch_event_count = batches.BATCH_EVENT_COUNT * max(1, len(sources) / SOURCES_PER_BATCH)
    sampled_times = np.sort(np.concatenate([times[::START_TIME_SAMPLE_STRIDE] for times in start_times]))
    step = max(1, int(len(sampled_times) * batch_event_count / event_count))
    # Each boundary is some session's start time and exceeds the earliest, so that no range is empty.
    boundaries = np.setdiff1d(sampled_times[step::step], sampled_times[:1])
    indices_by_source = [
        np.split(order, np.searchsorted(times, boundaries))
        for order, times in zip(session_orders, start_times, strict=True)
    ]
    del start_times

    def sort_range(connection: sql.DuckDBConnection, range_index: int) -> SessionBatch:
        parts = [
            source.read_sessions(indices[range_index])
            for source, indices in zip(sources, indices_by_source, strict=True)
            if len(indices[range_index])
        ]
        return _sort_batch(connection, SessionBatch.from_batches(parts))

    # A batch bounds the query's memory, so the connection needs no limit of its own.
    with sql.connect_shared_duckdb() as connection:
        yield from map_in_threads(partial(sort_range, connection), range(len(boundaries) + 1), worker_count)


def _sort_by_start_time(source: SessionSource) -> tuple[IntArray, IntArray]:
    """Return the indices of the source's non-empty sessions and their start times, sorted by the latter."""
    index_batches: list[IntArray] = [np.empty(0, np.int64)]
    time_batches: list[IntArray] = [np.empty(0, np.int64)]
    for start, stop in batches.iter_session_ranges(source.read_offsets()):
        batch = source.read_sessions(np.arange(start, stop))
        non_empty = np.flatnonzero(batch.sessions.lengths)
        index_batches.append(start + non_empty)
        time_batches.append(batch.times[batch.sessions.offsets[non_empty]])
    start_times = np.concatenate(time_batches)
    order = np.argsort(start_times, kind="stable")
    return np.concatenate(index_batches)[order], start_times[order]


def _sort_batch(connection: sql.DuckDBConnection, batch: SessionBatch) -> SessionBatch:
    """Return the batch's sessions, none of which may be empty, in the order of sql/session_order.sql."""
    start_times = batch.times[batch.sessions.offsets[:-1]]
    order = np.argsort(start_times, kind="stable")
    # Only sessions that share a start time need the query's other sort keys, which cost far more.
    equals_next = np.diff(start_times[order]) == 0
    is_tied = np.append(equals_next, False) | np.append(False, equals_next)
    if is_tied.any():
        tied_indices = order[is_tied]
        tied_batch = batch.take_sessions(tied_indices)
        sessions = {
            "session_index": tied_indices,
            "start_time": start_times[tied_indices],
            "events": _pack_events(tied_batch),
            "event_type_hash": _hash_event_types(tied_batch),
            "user_key": tied_batch.user_keys,
        }
        result = sql.run_query(connection, "session_order", {"sessions": pa.table(sessions)})
        order[is_tied] = result["session_index"].to_numpy()
    return batch.take_sessions(order)


def _pack_events(batch: SessionBatch) -> pa.Array:
    """Return each session's events as one blob, which DuckDB sorts thrice as fast as a list of structs."""
    events = np.empty(len(batch.times), _PACKED_EVENT)
    events["time"] = batch.times.view(np.uint64) ^ _TIME_XOR_MASK
    events["item_index"] = ~batch.sessions.values.view(np.uint32)
    byte_offsets = batch.sessions.offsets * _PACKED_EVENT.itemsize
    buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(events.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(batch.sessions), buffers)


def _hash_event_types(batch: SessionBatch) -> IntArray:
    """Return a polynomial hash, in wrapping int64 arithmetic, of each session's event type codes."""
    offsets = batch.sessions.offsets
    positions = np.arange(len(batch.times)) - np.repeat(offsets[:-1], batch.sessions.lengths)
    terms = _POSITION_WEIGHTS[positions % len(_POSITION_WEIGHTS)] * batch.event_type_codes
    prefix_sums = compute_offsets(terms)
    return np.diff(prefix_sums[offsets])
