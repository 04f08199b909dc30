"""Join the log's sessions and a part of the champion's snapshot into one corpus with one report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.data.corpus import CORPUS_DTYPES, Corpus
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, compute_offsets, find_indices
from trailvec.ingest.report import IngestionReport
from trailvec.ingest.sessionization.batches import SessionBatch, iter_session_ranges, write_corpus
from trailvec.ingest.sessionization.corpus_stats import compute_corpus_stats
from trailvec.ingest.sessionization.vocabulary import find_canonical_ids


@dataclass(frozen=True)
class CorpusSelection:
    """A subset of a corpus's events.

    Attributes:
        corpus: A corpus that has times.
        is_selected: Whether each event is in the subset; shape (event_count,).
    """

    corpus: Corpus
    is_selected: BoolArray

    def get_event_indices(self, session_indices: IntArray) -> RaggedArray:
        """Return a row for each of session_indices, which holds the indices of its selected events."""
        events = self.corpus.get_event_indices(session_indices)
        return events.filter_values(self.is_selected[events.values])

    def count_items(self) -> pa.Table:
        """Return the corpus's vocabulary with the counts of the selected events."""
        counts = np.zeros(len(self.corpus.vocabulary), np.int64)
        for start, stop in iter_session_ranges(self.corpus.offsets):
            events = self.get_event_indices(np.arange(start, stop))
            counts += np.bincount(self.corpus.tokens[events.values], minlength=len(counts))
        return self.corpus.vocabulary.set_column(1, "count", [counts])


class _SessionOrder(NamedTuple):
    """The sessions of the joined corpus, in order. Each array has one element per session.

    Attributes:
        selection_indices: The index of its selection.
        session_indices: Its index in that selection's corpus.
        lengths: Its number of selected events.
    """

    selection_indices: IntArray
    session_indices: IntArray
    lengths: IntArray


def join_corpora(
    selections: Sequence[CorpusSelection],
    report: IngestionReport,
    output_directory: Path,
    *,
    join_twins: bool,
) -> IngestionReport:
    """Write the selected events as one corpus, and return `report` with that corpus's statistics.

    No corpus holds user ids, so two selections never share a session or a user.

    Args:
        selections: The events to join. Either all have event types, or none has.
        report: The log's report, with the days of all selections.
        output_directory: The corpus directory to create.
        join_twins: Whether variants of an id are one item.
    """
    vocabularies = [selection.count_items() for selection in selections]
    vocabulary, item_mappings = _join_vocabularies(vocabularies, join_twins)
    event_type_names = sorted(
        {name for selection in selections for name in selection.corpus.event_type_names}
    )
    batches = _iter_joined_batches(selections, _sort_sessions(selections), item_mappings, event_type_names)
    output_directory.mkdir(parents=True)
    write_corpus(output_directory, batches, vocabulary, event_type_names)
    corpus = Corpus.open(output_directory)
    with sql.connect_shared_duckdb() as connection:
        stats = compute_corpus_stats(connection, corpus, report.timezone)
    row_count = stats.summary.events + sum(report.dropped.values())
    changes = dict(stats.summary, rows=row_count, days=stats.fill_event_counts(report.days))
    joined_report = report.model_copy(update=changes)
    joined_report.validate_totals(corpus)
    return joined_report


def _sort_sessions(selections: Sequence[CorpusSelection]) -> _SessionOrder:
    """Return the sessions that have selected events, stably sorted by the time of the first."""
    selection_indices, session_indices, lengths, start_times = [], [], [], []
    for selection_index, selection in enumerate(selections):
        assert selection.corpus.times is not None
        for start, stop in iter_session_ranges(selection.corpus.offsets):
            events = selection.get_event_indices(np.arange(start, stop))
            non_empty = np.flatnonzero(events.lengths)
            selection_indices.append(np.full(len(non_empty), selection_index, np.int8))
            session_indices.append(start + non_empty)
            lengths.append(events.lengths[non_empty])
            start_times.append(selection.corpus.times[events.values[events.offsets[non_empty]]])
    order = np.argsort(np.concatenate(start_times), kind="stable")
    return _SessionOrder(
        selection_indices=np.concatenate(selection_indices)[order],
        session_indices=np.concatenate(session_indices)[order],
        lengths=np.concatenate(lengths)[order],
    )


def _iter_joined_batches(
    selections: Sequence[CorpusSelection],
    order: _SessionOrder,
    item_mappings: list[IntArray],
    event_type_names: list[str],
) -> Iterator[SessionBatch]:
    """Yield the sessions in `order`, with the joined corpus's item indices and event type codes."""
    for start, stop in iter_session_ranges(compute_offsets(order.lengths)):
        lengths = order.lengths[start:stop]
        offsets = compute_offsets(lengths)
        item_indices = np.zeros(offsets[-1], CORPUS_DTYPES["tokens"])
        times = np.zeros(offsets[-1], CORPUS_DTYPES["times"])
        event_type_codes = np.zeros(offsets[-1], CORPUS_DTYPES["kinds"])
        user_keys = np.zeros(len(lengths), np.uint64)
        for selection_index, selection in enumerate(selections):
            corpus = selection.corpus
            assert corpus.times is not None
            session_mask = order.selection_indices[start:stop] == selection_index
            event_mask = np.repeat(session_mask, lengths)
            session_indices = order.session_indices[start:stop][session_mask]
            event_indices = selection.get_event_indices(session_indices).values
            item_indices[event_mask] = item_mappings[selection_index][corpus.tokens[event_indices]]
            times[event_mask] = corpus.times[event_indices]
            if corpus.kinds is not None:
                joined_codes = np.array([event_type_names.index(name) for name in corpus.event_type_names])
                event_type_codes[event_mask] = joined_codes[corpus.kinds[event_indices]]
            if corpus.users is not None:
                users = corpus.users[session_indices].astype(np.int64)
                user_keys[session_mask] = np.where(
                    users < 0, 0, 1 + users * len(selections) + selection_index
                )
        yield SessionBatch(RaggedArray(item_indices, offsets), times, event_type_codes, user_keys)


def _join_vocabularies(vocabularies: list[pa.Table], join_twins: bool) -> tuple[pa.Table, list[IntArray]]:
    """Return the items that have events, and for each vocabulary the new index of each of its items.

    As when a whole log is read, an item gets the label that most of its events have.
    """
    entries = pa.concat_tables(vocabularies).combine_chunks()
    entry_counts = entries["count"].to_numpy()
    ids = pc.unique(entries["item"]).sort()
    id_indices = find_indices(entries["item"], ids)
    if join_twins:
        id_counts = np.bincount(id_indices, entry_counts).astype(np.int64)
        id_indices = find_canonical_ids(pa.table({"item": ids, "count": id_counts}))[id_indices]
    counts = np.bincount(id_indices, entry_counts, len(ids)).astype(np.int64)

    label_order = np.lexsort([-entry_counts, entries["label"].is_null().to_numpy(), id_indices])
    used_ids, first_positions = np.unique(id_indices[label_order], return_index=True)
    labels = entries["label"].take(label_order[first_positions])
    vocabulary = pa.table([ids.take(used_ids), counts[used_ids], labels], schema=entries.schema)

    item_indices = (np.cumsum(counts > 0) - 1)[id_indices]
    boundaries = np.cumsum([len(table) for table in vocabularies[:-1]])
    return vocabulary.filter(counts[used_ids] > 0), np.split(item_indices, boundaries)
