"""Batches of sessions, and the functions that stream them to and from a corpus's files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trailvec.data.corpus import CORPUS_DTYPES, EVENT_TYPES_FILE, VOCABULARY_FILE, Corpus
from trailvec.data.memory import release_mapped_pages, release_memory
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, compute_offsets

BATCH_EVENT_COUNT = 250_000
"""The approximate number of events in a batch, whose arrays then take a few megabytes."""


class SessionBatch(NamedTuple):
    """Sessions and their events, with the dtypes of CORPUS_DTYPES.

    Attributes:
        sessions: The item indices of each session's events.
        times: Each event's microseconds since 1970 UTC, or its row location if the log has no times.
        event_type_codes: Each event's index in the corpus's event type names, or 0 if there are none.
        user_keys: A uint64 that identifies each session's user, or 0 if it has none.
    """

    sessions: RaggedArray
    times: IntArray
    event_type_codes: IntArray
    user_keys: IntArray

    @classmethod
    def from_batches(cls, batches: Sequence[SessionBatch]) -> SessionBatch:
        """Return the concatenation of one or more batches."""
        item_indices = np.concatenate([batch.sessions.values for batch in batches])
        lengths = np.concatenate([batch.sessions.lengths for batch in batches])
        return cls(
            RaggedArray(item_indices, compute_offsets(lengths)),
            np.concatenate([batch.times for batch in batches]),
            np.concatenate([batch.event_type_codes for batch in batches]),
            np.concatenate([batch.user_keys for batch in batches]),
        )

    def filter_events(self, event_mask: BoolArray) -> SessionBatch:
        """Return the same sessions with only the events for which event_mask is true."""
        if event_mask.all():
            return self
        sessions = self.sessions.filter_values(event_mask)
        return SessionBatch(
            sessions, self.times[event_mask], self.event_type_codes[event_mask], self.user_keys
        )

    def take_sessions(self, session_indices: IntArray) -> SessionBatch:
        """Return the sessions at session_indices, in that order."""
        offsets = self.sessions.offsets
        positions = RaggedArray.from_ranges(offsets[session_indices], offsets[session_indices + 1])
        return SessionBatch(
            RaggedArray(self.sessions.values[positions.values], positions.offsets),
            self.times[positions.values],
            self.event_type_codes[positions.values],
            self.user_keys[session_indices],
        )


def iter_session_ranges(offsets: IntArray) -> Iterator[tuple[int, int]]:
    """Yield the start and stop indices of runs of sessions that have about BATCH_EVENT_COUNT events.

    Memory-mapped pages are released after each run.

    Args:
        offsets: As in `Corpus.offsets`.
    """
    event_boundaries = np.arange(0, offsets[-1], BATCH_EVENT_COUNT)
    session_boundaries = np.append(np.searchsorted(offsets, event_boundaries), len(offsets) - 1)
    for start, stop in pairwise(np.unique(session_boundaries).tolist()):
        yield start, stop
        release_mapped_pages()


def iter_corpus_batches(corpus: Corpus) -> Iterator[SessionBatch]:
    """Yield the sessions of a corpus that has a `times` array, in order and with user keys of 0."""
    assert corpus.times is not None
    for start, stop in iter_session_ranges(corpus.offsets):
        offsets = corpus.offsets[start : stop + 1]
        events = slice(offsets[0], offsets[-1])
        times = corpus.times[events]
        yield SessionBatch(
            RaggedArray(corpus.tokens[events], offsets - offsets[0]),
            times,
            np.zeros(len(times), CORPUS_DTYPES["kinds"]) if corpus.kinds is None else corpus.kinds[events],
            np.zeros(stop - start, np.uint64),
        )


def write_corpus(
    directory: Path, batches: Iterable[SessionBatch], vocabulary: pa.Table, event_type_names: Sequence[str]
) -> IntArray:
    """Write the files that `Corpus.open` reads, and return each session's user key.

    Args:
        directory: An existing directory. `batches` may be read from the corpus that it holds so far.
        batches: All sessions, in the corpus's order.
        vocabulary: As in `Corpus.vocabulary`.
        event_type_names: The name of each event type code. If empty, no codes are written.
    """
    paths = {name: directory / f"{name}.npy" for name in CORPUS_DTYPES}
    for path in paths.values():
        path.unlink(missing_ok=True)  # Unlike truncation, this leaves existing memory maps valid.
    array_names = (
        ["tokens", "offsets", "times", "kinds"] if event_type_names else ["tokens", "offsets", "times"]
    )
    user_keys = _write_arrays({name: paths[name] for name in array_names}, batches)
    release_memory()
    encoded_users = pa.array(user_keys, mask=user_keys == 0).dictionary_encode()
    if len(encoded_users.dictionary):
        np.save(paths["users"], encoded_users.indices.fill_null(-1).to_numpy())
    pq.write_table(vocabulary.combine_chunks(), directory / VOCABULARY_FILE, use_dictionary=False)
    (directory / EVENT_TYPES_FILE).write_text(json.dumps(list(event_type_names)))
    return user_keys


def _write_arrays(paths: dict[str, Path], batches: Iterable[SessionBatch]) -> IntArray:
    """Stream the named arrays of the corpus to .npy files, and return each session's user key."""
    event_count = 0
    user_key_batches: list[IntArray] = []
    with ExitStack() as stack:
        files = {name: stack.enter_context(path.open("wb")) for name, path in paths.items()}
        for name, file in files.items():
            _write_header(file, name, 0)
        files["offsets"].write(np.zeros(1, CORPUS_DTYPES["offsets"]).data)
        for batch in batches:
            arrays = {
                "tokens": batch.sessions.values,
                "offsets": batch.sessions.offsets[1:] + event_count,
                "times": batch.times,
                "kinds": batch.event_type_codes,
            }
            for name, file in files.items():
                file.write(arrays[name].data)
            event_count += len(batch.times)
            user_key_batches.append(batch.user_keys)
        user_keys = np.concatenate(user_key_batches)
        for name, file in files.items():
            _write_header(file, name, len(user_keys) + 1 if name == "offsets" else event_count)
    return user_keys


def _write_header(file: BinaryIO, array_name: str, length: int) -> None:
    """Write or overwrite a .npy header. NumPy pads it so that its size does not depend on `length`."""
    header = {"descr": np.dtype(CORPUS_DTYPES[array_name]).str, "fortran_order": False, "shape": (length,)}
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header)
