"""The corpus: a log's sessions as flat arrays of item indices, without user ids, which training reads."""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trailvec.data.memory import gather_in_chunks, map_array, release_mapped_pages
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, expand_ranges
from trailvec.errors import CorruptCorpusError

CORPUS_DTYPES = {
    "tokens": np.int32,
    "offsets": np.int64,
    "times": np.int64,
    "kinds": np.uint16,
    "users": np.int32,
}
"""The dtype of each array of a corpus, which is stored as NAME.npy."""
VOCABULARY_FILE = "vocabulary.parquet"
EVENT_TYPES_FILE = "kinds.json"
CATALOG_FILE = "catalog.parquet"
VALIDATION_CHUNK_SIZE = 1 << 21
"""Array elements validated at a time, which bounds validation's memory to about 50 MB."""


@dataclass
class _ItemHashCache:
    """The item id hashes of the vocabulary that was hashed last. Copies of a corpus share one instance."""

    entry: tuple[pa.Table, IntArray] | None = None


@dataclass(frozen=True)
class Corpus:
    """Non-empty sessions, sorted by the time of their first event.

    Session i is tokens[offsets[i]:offsets[i + 1]]. Arrays have the dtypes of CORPUS_DTYPES.

    Attributes:
        vocabulary: The columns item (its id), count and label, sorted by the bytes of the id.
        tokens: Each event's item index, which is a row of the vocabulary; shape (event_count,).
        offsets: Each session's start in tokens, and then event_count; shape (session_count + 1,).
        times: Each event's microseconds since 1970 UTC, or None if the log has no times.
        kinds: Each event's index in event_type_names, or None if the log has no event types.
        event_type_names: The sorted names of the event types.
        users: Each session's user index, in order of first appearance, or -1 if it is anonymous; shape
            (session_count,). None if no session has a user.
        catalog: The catalogue's label and attributes for each row of the vocabulary, if training has them.
    """

    vocabulary: pa.Table
    tokens: IntArray
    offsets: IntArray
    times: IntArray | None = None
    kinds: IntArray | None = None
    event_type_names: tuple[str, ...] = ()
    users: IntArray | None = None
    catalog: pa.Table | None = None
    _hash_cache: _ItemHashCache = field(default_factory=_ItemHashCache, repr=False, compare=False)

    @property
    def session_count(self) -> int:
        """The number of sessions."""
        return len(self.offsets) - 1

    def get_start_times(self) -> IntArray:
        """Return the time of each session's first event; shape (session_count,). Requires `times`."""
        assert self.times is not None
        return gather_in_chunks(self.times, self.offsets[:-1])

    def get_end_times(self) -> IntArray:
        """Return the time of each session's last event; shape (session_count,). Requires `times`."""
        assert self.times is not None
        return gather_in_chunks(self.times, self.offsets[1:] - 1)

    def get_event_indices(self, session_indices: IntArray) -> RaggedArray:
        """Return a row for each of session_indices, which holds that session's positions in `tokens`."""
        return RaggedArray.from_ranges(self.offsets[session_indices], self.offsets[session_indices + 1])

    def hash_item_ids(self) -> IntArray:
        """Return each item id's CRC-32; uint64, shape (item_count,).

        Unlike an item index, it does not change when later events add items.
        """
        entry = self._hash_cache.entry
        if entry is None or entry[0] is not self.vocabulary:
            item_ids = self.vocabulary["item"].cast(pa.binary()).to_pylist()
            entry = self.vocabulary, np.fromiter(map(crc32, item_ids), np.uint64, len(item_ids))
            self._hash_cache.entry = entry
        return entry[1]

    def find_session_stops(self, until: int | None) -> IntArray:
        """Return each session's end offset without the events from `until` on; shape (session_count,).

        Args:
            until: An exclusive time in microseconds, or a session index if the corpus has no times. None
                keeps all events.
        """
        starts, stops = self.offsets[:-1], self.offsets[1:]
        if until is None:
            return stops
        if self.times is None:
            return np.concatenate([stops[:until], starts[until:]])
        stops = np.where(self.get_start_times() < until, stops, starts)
        truncated_sessions = np.flatnonzero((stops > starts) & (self.get_end_times() >= until))
        times = RaggedArray(self.times, self.offsets).take_rows(truncated_sessions)
        retained_lengths = times.filter_values(times.values < until).lengths
        stops[truncated_sessions] = starts[truncated_sessions] + retained_lengths
        release_mapped_pages()
        return stops

    def take_sessions(self, session_indices: IntArray) -> Corpus:
        """Return an in-memory corpus of these sessions, in this order, with the same vocabulary."""
        events = self.get_event_indices(session_indices)
        return replace(
            self,
            tokens=self.tokens[events.values],
            offsets=events.offsets,
            times=None if self.times is None else self.times[events.values],
            kinds=None if self.kinds is None else self.kinds[events.values],
            users=None if self.users is None else self.users[session_indices],
        )

    def mask_target_event_types(self, target: Collection[str]) -> BoolArray:
        """Return whether each event type is in `target`; all are if it is empty.

        A corpus without event types gets a single True.
        """
        if not self.event_type_names:
            return np.array([True])
        return np.array([not target or name in target for name in self.event_type_names])

    def count_items_before(self, stops: IntArray) -> IntArray:
        """Return each item's event count if each session ends at its stop; shape (item_count,).

        Args:
            stops: The result of `find_session_stops`.
        """
        truncated_sessions = np.flatnonzero(stops < self.offsets[1:])
        excluded_events = expand_ranges(stops[truncated_sessions], self.offsets[truncated_sessions + 1])
        excluded_counts = np.bincount(self.tokens[excluded_events], minlength=len(self.vocabulary))
        counts: IntArray = self.vocabulary["count"].to_numpy() - excluded_counts
        return counts

    @classmethod
    def open(cls, directory: Path) -> Corpus:
        """Return the validated corpus in `directory`, with its arrays memory-mapped.

        Raises:
            CorruptCorpusError: A file is missing or unreadable, or `validate` fails.
        """
        paths = {name: directory / f"{name}.npy" for name in CORPUS_DTYPES}
        catalog_path = directory / CATALOG_FILE
        try:
            arrays = {
                name: np.asarray(map_array(path))
                for name, path in paths.items()
                if name in ("tokens", "offsets") or path.exists()
            }
            corpus = cls(
                vocabulary=pq.read_table(directory / VOCABULARY_FILE),
                tokens=arrays["tokens"],
                offsets=arrays["offsets"],
                times=arrays.get("times"),
                kinds=arrays.get("kinds"),
                event_type_names=tuple(json.loads((directory / EVENT_TYPES_FILE).read_bytes())),
                users=arrays.get("users"),
                catalog=pq.read_table(catalog_path) if catalog_path.exists() else None,
            )
            corpus.validate()
        except (FileNotFoundError, EOFError, ValueError) as error:
            raise CorruptCorpusError(
                f"The sessions in {directory} are corrupt ({error}). "
                "Restore them from a copy, or run `trailvec train` on the log again."
            ) from None
        return corpus

    def validate(self) -> None:
        """Check the invariants that kernels rely on, since they index without bounds checks.

        Raises:
            ValueError: The message names the first violated invariant.
        """
        self._validate_shapes()
        event_count = len(self.tokens)
        if self.offsets[0] != 0 or self.offsets[-1] != event_count:
            raise ValueError(
                f"offsets span {self.offsets[0]:,} to {self.offsets[-1]:,}, expected 0 to {event_count:,}"
            )
        for starts, stops in zip(
            _iter_chunks(self.offsets[:-1]), _iter_chunks(self.offsets[1:]), strict=True
        ):
            if (stops <= starts).any():
                raise ValueError("offsets are not strictly increasing")
        _validate_range("tokens", self.tokens, 0, len(self.vocabulary))
        _validate_range("kinds", self.kinds, 0, len(self.event_type_names))
        _validate_range("users", self.users, -1, self.session_count)
        token_counts = np.zeros(len(self.vocabulary), np.int64)
        for tokens in _iter_chunks(self.tokens):
            token_counts += np.bincount(tokens, minlength=len(token_counts))
        if not np.array_equal(token_counts, self.vocabulary["count"].to_numpy()):
            raise ValueError("the vocabulary's counts differ from the counts of tokens")

    def _validate_shapes(self) -> None:
        """Check each array's dtype and length, and the catalogue's row count."""
        expected_lengths = dict.fromkeys(CORPUS_DTYPES, self.tokens.size)
        expected_lengths["offsets"] = max(self.offsets.size, 1)
        expected_lengths["users"] = self.offsets.size - 1
        for name, length in expected_lengths.items():
            array = getattr(self, name)
            if array is not None and (array.dtype != CORPUS_DTYPES[name] or array.shape != (length,)):
                raise ValueError(
                    f"{name} has dtype {array.dtype} and shape {array.shape}, "
                    f"expected {np.dtype(CORPUS_DTYPES[name])} and {(length,)}"
                )
        if self.catalog is not None and len(self.catalog) != len(self.vocabulary):
            raise ValueError(f"catalog has {len(self.catalog):,} rows, expected {len(self.vocabulary):,}")

    def digest(self) -> str:
        """Return the hexadecimal SHA-256 of the item ids and the sessions' item sequences alone."""
        digest = hashlib.sha256(json.dumps(self.vocabulary["item"].to_pylist()).encode())
        for name in ("offsets", "tokens"):
            digest.update(np.ascontiguousarray(getattr(self, name), CORPUS_DTYPES[name]).data)
        return digest.hexdigest()


def _iter_chunks(array: IntArray) -> Iterator[IntArray]:
    """Yield consecutive slices of VALIDATION_CHUNK_SIZE elements, releasing mapped pages after each."""
    for start in range(0, len(array), VALIDATION_CHUNK_SIZE):
        yield array[start : start + VALIDATION_CHUNK_SIZE]
        release_mapped_pages()


def _validate_range(name: str, array: IntArray | None, start: int, stop: int) -> None:
    """Raise ValueError if the array has a value outside the half-open interval from start to stop."""
    if array is None:
        return
    for chunk in _iter_chunks(array):
        if chunk.min() < start or chunk.max() >= stop:
            raise ValueError(f"{name} has a value outside [{start}, {stop:,})")
