"""Merge the shards into one corpus, drop bots, and assemble the ingestion report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from trailvec import schemas, sql
from trailvec.data.bots import find_bot_events, rebuild_vocabulary
from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_memory
from trailvec.data.ragged import IntArray
from trailvec.errors import NoEventsError
from trailvec.ingest.error_translation import translate_ingest_errors
from trailvec.ingest.normalization.item_dictionary import read_item_dictionary
from trailvec.ingest.normalization.normalizer import validate_event_type_count
from trailvec.ingest.normalization.staged_log import StagedLog
from trailvec.ingest.report import DROP_REASONS, IngestionReport, RowSample
from trailvec.ingest.resources import get_worker_count, get_working_memory
from trailvec.ingest.sessionization import diagnostics
from trailvec.ingest.sessionization.batches import write_corpus
from trailvec.ingest.sessionization.corpus_stats import compute_corpus_stats
from trailvec.ingest.sessionization.diagnostics import ItemIdWarning
from trailvec.ingest.sessionization.ledger import Ledger, count_rows_by_reason, merge_ledgers
from trailvec.ingest.sessionization.shards import Shard
from trailvec.ingest.sessionization.sorting import sort_sessions
from trailvec.ingest.sessionization.sources import CorpusSource, ShardSource
from trailvec.ingest.sessionization.user_ids import write_user_ids
from trailvec.ingest.sessionization.vocabulary import (
    Vocabulary,
    build_vocabulary,
    count_item_ids,
    find_canonical_ids,
)
from trailvec.settings import Settings
from trailvec.sql.pool import borrow_duckdb


@translate_ingest_errors()
def merge_shards(
    staged: StagedLog, settings: Settings, shard_count: int, user_ids_path: Path | None = None
) -> IngestionReport:
    """Write the corpus to `staged.directory` and return its report. Neither depends on shard_count.

    Args:
        staged: The result of `stage_log`.
        settings: The settings that the log was staged with.
        shard_count: The number of shards, all of which `sessionize_shard` has written.
        user_ids_path: As for `ingest_log`.

    Raises:
        NoEventsError: Every row was dropped.
        AmbiguousInputError: Most rows have no value in an inferred id column.
    """
    shards = [Shard.from_index(staged, index, shard_count) for index in range(shard_count)]
    timezone = settings.timezone if staged.has_times else None
    with borrow_duckdb(
        memory_limit=get_working_memory(settings) // 2, spill_directory=staged.work_directory / "spill"
    ) as connection:
        ledger = merge_ledgers(connection, [shard.read_ledger() for shard in shards], timezone)
        vocabulary, id_warnings = _build_log_vocabulary(connection, shards, staged, settings)
        dropped = _count_dropped_rows(staged, ledger, vocabulary)
        event_type_notes = list(diagnostics.describe_event_types(ledger, settings))
        if not len(vocabulary.table):
            reasons = "; ".join(f"{count:,} {name} ({DROP_REASONS[name]})" for name, count in dropped.items())
            message = f"No events are left of the log's {staged.rows:,} rows: {reasons}."
            raise NoEventsError(" ".join([message, *event_type_notes]))
        diagnostics.validate_id_coverage(staged, ledger, settings)
        schemas.validate_table("vocabulary", vocabulary.table)
        event_type_names = ledger.list_event_types("kept") if "event" in staged.columns else []
        validate_event_type_count(len(event_type_names), staged.columns)
        release_memory()

        user_keys, bot_event_count = _write_sorted_corpus(
            shards, vocabulary, event_type_names, staged, settings
        )
        if bot_event_count:
            dropped["bot"] = dropped.get("bot", 0) + bot_event_count
        corpus = Corpus.open(staged.directory)
        if user_ids_path:
            write_user_ids(connection, user_keys, shards, user_ids_path)
        stats = compute_corpus_stats(connection, corpus, timezone)

    samples = _collect_samples(staged, shards, vocabulary)
    samples |= {warning.name: warning.sample for warning in id_warnings}
    report = IngestionReport(
        **dict(staged.model_copy(update={"samples": samples})),
        **dict(stats.summary),
        dropped=dropped,
        days=stats.fill_event_counts(ledger.days),
        rows_before=ledger.rows_before,
    )
    report.validate_totals(corpus)
    notes = (
        *staged.notes,
        *diagnostics.describe_skipped_files(staged.skipped),
        *event_type_notes,
        *diagnostics.describe_item_overlap(corpus, report.event_mix),
        *(warning.note for warning in id_warnings),
        *diagnostics.describe_session_anomalies(report),
        *diagnostics.describe_missing_days([day.day for day in report.days]),
    )
    if not staged.has_times:  # The array holds row locations, which served only to order the events.
        (staged.directory / "times.npy").unlink()
    return report.model_copy(update={"notes": notes})


def _build_log_vocabulary(
    connection: sql.DuckDBConnection, shards: Sequence[Shard], staged: StagedLog, settings: Settings
) -> tuple[Vocabulary, list[ItemIdWarning]]:
    """Return the vocabulary of the shards' events, and warnings about their item ids."""
    entries = read_item_dictionary(staged.work_directory)
    entry_counts = np.zeros(len(entries), np.int64)
    for shard in shards:
        entry_counts += np.bincount(shard.read_events()["entry_index"], minlength=len(entries))
    ids = count_item_ids(connection, entries, entry_counts)
    canonical_indices = find_canonical_ids(ids.table)
    id_warnings = list(diagnostics.find_rounded_ids(ids.table, staged.source_names))
    if not settings.join_twins:
        id_warnings += diagnostics.find_id_variants(ids.table, canonical_indices, staged.source_names)
        canonical_indices = np.arange(len(ids.table))
    return build_vocabulary(connection, ids, canonical_indices, settings.min_count), id_warnings


def _count_dropped_rows(staged: StagedLog, ledger: Ledger, vocabulary: Vocabulary) -> dict[str, int]:
    """Return the row count of each drop reason that occurred, in the order of DROP_REASONS."""
    row_counts = count_rows_by_reason(ledger.totals)
    row_counts["unreadable"] = staged.quarantine_counts.get("unreadable", 0)
    row_counts["rare_item"] = pc.sum(vocabulary.rare_items["count"], min_count=0).as_py()
    return {reason: row_counts[reason] for reason in DROP_REASONS if row_counts[reason]}


def _write_sorted_corpus(
    shards: Sequence[Shard],
    vocabulary: Vocabulary,
    event_type_names: list[str],
    staged: StagedLog,
    settings: Settings,
) -> tuple[IntArray, int]:
    """Write the shards' sessions without bots; return each session's user key and the bots' event count."""
    worker_count = get_worker_count(settings)
    shard_sources = [ShardSource(shard, vocabulary.item_indices, event_type_names) for shard in shards]
    sorted_batches = sort_sessions(shard_sources, worker_count)
    user_keys = write_corpus(staged.directory, sorted_batches, vocabulary.table, event_type_names)
    if not settings.bot_threshold:
        return user_keys, 0
    # Bots are detected from statistics of the whole corpus, so a corpus that has any is written again.
    corpus = Corpus.open(staged.directory)
    bot_events = find_bot_events(corpus if staged.has_times else replace(corpus, times=None))
    if len(bot_events):
        is_bot = np.zeros(len(corpus.tokens), bool)
        is_bot[bot_events] = True
        remaining_items, new_item_indices = rebuild_vocabulary(corpus, bot_events)
        source = CorpusSource(corpus, user_keys, is_bot, new_item_indices)
        sorted_batches = sort_sessions([source], worker_count)
        user_keys = write_corpus(staged.directory, sorted_batches, remaining_items, event_type_names)
    return user_keys, len(bot_events)


def _collect_samples(
    staged: StagedLog, shards: Sequence[Shard], vocabulary: Vocabulary
) -> dict[str, RowSample]:
    """Return the log's first dropped row for each drop reason that has a sample."""
    samples = dict(staged.samples)
    shard_samples = [shard.read_summary().samples for shard in shards]
    for reason in DROP_REASONS:
        if candidates := [by_reason[reason] for by_reason in shard_samples if reason in by_reason]:
            first = min(candidates, key=lambda candidate: (candidate.row_location, str(candidate.sample)))
            samples[reason] = first.sample
    rare_items = vocabulary.rare_items
    if len(rare_items):
        first_row = int(np.argmin(rare_items["row_location"]))
        samples["rare_item"] = diagnostics.get_item_sample(rare_items, first_row, staged.source_names)
    return samples
