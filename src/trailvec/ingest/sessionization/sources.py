"""The two implementations of `SessionSource`: a shard, and a corpus from which events are being dropped."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.corpus import CORPUS_DTYPES, Corpus
from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray
from trailvec.ingest.sessionization.batches import SessionBatch
from trailvec.ingest.sessionization.shards import Shard


class ShardSource:
    """A shard's sessions with the corpus's item indices and event type codes, and without rare items.

    Files are mapped anew for each read, so that their pages do not stay resident.
    """

    def __init__(self, shard: Shard, item_indices: IntArray, event_type_names: list[str]) -> None:
        """Read `shard` for a corpus with these event types, where item_indices is as in `Vocabulary`."""
        self._shard = shard
        self._item_indices = item_indices
        shard_names = pa.array(shard.read_summary().event_type_names, pa.string())
        corpus_codes = pc.index_in(shard_names, pa.array(event_type_names, pa.string())).fill_null(0)
        self._event_type_codes = np.asarray(corpus_codes, CORPUS_DTYPES["kinds"])

    def read_offsets(self) -> IntArray:
        """Return each stored session's first event index, and then the event count."""
        return np.append(0, self._shard.read_sessions()["stop"])

    def read_sessions(self, session_indices: IntArray) -> SessionBatch:
        """Return these sessions without the events of rare items."""
        sessions, events = self._shard.read_sessions(), self._shard.read_events()
        positions = RaggedArray.from_ranges(
            np.asarray(sessions["start"])[session_indices], np.asarray(sessions["stop"])[session_indices]
        )
        item_indices = self._item_indices[np.asarray(events["entry_index"])[positions.values]]
        batch = SessionBatch(
            RaggedArray(item_indices, positions.offsets),
            np.asarray(events["time"])[positions.values],
            self._event_type_codes[np.asarray(events["event_type_code"])[positions.values]],
            np.asarray(sessions["user_key"])[session_indices],
        )
        return batch.filter_events(item_indices >= 0)


@dataclass(frozen=True)
class CorpusSource:
    """A corpus's sessions without some of their events.

    Attributes:
        corpus: A corpus that has a `times` array.
        user_keys: Each session's user key; uint64, shape (session_count,).
        is_dropped: Whether each event is dropped; shape (event_count,).
        new_item_indices: The new index of each item that has remaining events; int32, shape (item_count,).
    """

    corpus: Corpus
    user_keys: IntArray
    is_dropped: BoolArray
    new_item_indices: IntArray

    def read_offsets(self) -> IntArray:
        """Return each stored session's first event index, and then the event count."""
        return self.corpus.offsets

    def read_sessions(self, session_indices: IntArray) -> SessionBatch:
        """Return these sessions without their dropped events."""
        corpus = self.corpus
        assert corpus.times is not None
        positions = corpus.get_event_indices(session_indices)
        events = positions.values
        batch = SessionBatch(
            RaggedArray(self.new_item_indices[corpus.tokens[events]], positions.offsets),
            corpus.times[events],
            np.zeros(len(events), CORPUS_DTYPES["kinds"]) if corpus.kinds is None else corpus.kinds[events],
            self.user_keys[session_indices],
        )
        release_mapped_pages()
        return batch.filter_events(~self.is_dropped[events])
