"""Convert the first argument of `trailvec.fit`, a table of events or a list of sessions, to a corpus."""

import tempfile
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trailvec.data.bots import drop_events, find_bot_events
from trailvec.data.corpus import Corpus
from trailvec.data.corpus_encoding import encode_events, encode_text_sessions
from trailvec.data.event_types import is_interest_type
from trailvec.data.matrix_input import reject_matrix
from trailvec.data.session_input import parse_histories, parse_sessions
from trailvec.errors import DataError, SettingsError
from trailvec.model.metadata import ModelMetadata
from trailvec.pipeline.task_selection import describe_basket_column, select_task
from trailvec.settings import Settings
from trailvec.settings.column_names import MATRIX_ITEM_COLUMN
from trailvec.settings.inheritance import INGESTION_SETTINGS
lazy from trailvec.ingest import IngestionReport, ingest_log

_LOG_ONLY_SETTINGS = INGESTION_SETTINGS - {"min_count", "bot_threshold", "event_types"}
_CATALOG_READING_SETTINGS = {"item", "label", "encoding"}


@dataclass(frozen=True)
class FitInput:
    """The data that `fit` trains on.

    Attributes:
        corpus: The sessions, without bots.
        settings: The user's settings, with the task and schedule that are selected for the corpus.
        notes: What was dropped and selected, for the user.
        ingestion_report: How a table was read. None for a list of sessions.
    """

    corpus: Corpus
    settings: Settings
    notes: list[str]
    ingestion_report: IngestionReport | None = None

    def add_to_metadata(self, metadata: ModelMetadata) -> ModelMetadata:
        """Return a trained model's `metadata` with the notes, and with a table's ledger and digest."""
        metadata = metadata.with_changes(notes=self.notes + metadata.notes)
        if self.ingestion_report is None:
            return metadata
        report = self.ingestion_report
        return metadata.with_changes(ledger=report.to_stored_json(), data_digest=report.digest)


def validate_input_settings(data: Any, settings: Settings) -> None:
    """Raise SettingsError if `data` is a list of sessions, and one of `settings` applies only to a log."""
    if _is_table(data):
        return
    unsupported_names = _LOG_ONLY_SETTINGS & settings.model_fields_set
    if settings.catalog:
        unsupported_names -= _CATALOG_READING_SETTINGS
    if unsupported_names:
        raise SettingsError(
            f"{min(unsupported_names)} applies to a log, and these are finished sessions. "
            "Give fit a table of events, or use trailvec.train."
        )


@contextmanager
def open_fit_input(data: Any, settings: Settings) -> Iterator[FitInput]:
    """Yield the corpus of `data`. That of a table is mapped from temporary files, which exit deletes.

    Args:
        data: Sessions or a table of events, as for `trailvec.fit`.
        settings: The user's settings.

    Raises:
        DataError: `data` is a matrix, is ambiguous or has no usable event.
    """
    if not _is_table(data):
        yield _encode_sessions(list(data) if isinstance(data, Iterator) else data, settings)
        return
    with tempfile.TemporaryDirectory(prefix="trailvec-fit-") as directory:
        yield _ingest_table(data, settings, Path(directory))


def _is_table(data: Any) -> bool:
    """Return whether data is a table or a stream of record batches. A Series of lists is neither."""
    return hasattr(type(data), "columns") or hasattr(type(data), "read_next_batch")


def _ingest_table(table: Any, settings: Settings, directory: Path) -> FitInput:
    report = ingest_log(table, settings, directory)
    if report.columns["item"] == MATRIX_ITEM_COLUMN and settings.item is None:
        raise DataError(
            "The table is a matrix with a column for each item, and fit takes one row for each event. Melt "
            f"it and drop the zeros or, if each row is one basket, give item={MATRIX_ITEM_COLUMN!r}."
        )
    corpus = Corpus.open(directory)
    settings, task_notes = select_task(corpus, settings, describe_basket_column(report))
    return FitInput(corpus, settings, [*report.notes, *task_notes], report)


def _encode_sessions(sessions: Any, settings: Settings) -> FitInput:
    reject_matrix(sessions)
    accepts_sets = settings.task is None or not settings.resolved_task.is_ordered
    corpus, drop_notes = _parse_corpus(sessions, settings, is_ordered=not accepts_sets)
    has_sets = accepts_sets and any(
        issubclass(session_type, Set) for session_type in set(map(type, sessions))
    )
    settings, notes = select_task(corpus, settings, "sessions are given as sets" if has_sets else None)
    notes += drop_notes
    bot_indices = find_bot_events(corpus) if settings.bot_threshold else None
    if bot_indices is not None and len(bot_indices):
        corpus = drop_events(corpus, bot_indices)
        notes.append(
            f"{len(bot_indices):,} events were dropped, since they flood one item or are in oversized "
            "sessions. bot_threshold=0 keeps them."
        )
    return FitInput(corpus, settings, notes)


def _parse_corpus(sessions: Any, settings: Settings, is_ordered: bool) -> tuple[Corpus, list[str]]:
    """Return the corpus of the events that have an id and show interest, and notes on the others."""
    takes_histories = settings.resolved_task.query_type == "history"
    if not (takes_histories or settings.event_types):
        text_corpus = encode_text_sessions(sessions)
        if text_corpus is not None:
            return text_corpus, []
    all_events = parse_histories(sessions) if takes_histories else parse_sessions(sessions, is_ordered)
    if settings.event_types and all_events.event_types is None:
        raise SettingsError(
            "event_types is set, but no entry has the key event. Add it, or omit the setting."
        )
    events = all_events.filter_event_types(partial(is_interest_type, requested_types=settings.event_types))
    notes = []
    if excluded_count := len(all_events.items) - len(events.items):
        excluded_types = {*(all_events.event_types or ())} - {*(events.event_types or ())}
        names = ", ".join(sorted(name or "(none)" for name in excluded_types))
        notes.append(
            f"{excluded_count:,} entries were not taken as interest: {names}. "
            "List them in event_types to use them."
        )
        if not events.items:
            raise DataError(f"No events are left. {notes[0]}")
    corpus = encode_events(events)
    if missing_count := events.missing_count + len(events.items) - len(corpus.tokens):
        notes.append(
            f"{missing_count:,} entries were dropped, because their id is empty or a missing value "
            "such as nan."
        )
    return corpus, notes
