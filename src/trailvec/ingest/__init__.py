"""Turn a behaviour log into a corpus and an ingestion report, in three steps.

1. `readers` reads sources of any format as chunks of rows, and `schema_inference` finds each column's role.
2. `normalization` converts the chunks to events and stages them on disk (`stage_log`).
3. `sessionization` splits each shard's events into sessions (`sessionize_shard`), and merges all shards into
   one corpus (`merge_shards`).

`increments` combines such a corpus with a champion's snapshot for an update.
"""

import os
import shlex
import shutil
from collections.abc import Callable, Iterable
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from trailvec.data.memory import release_memory
from trailvec.errors import DataError, SettingsError
from trailvec.ingest.normalization.staged_log import StagedLog, choose_shard_count
from trailvec.ingest.normalization.staging import stage_log
from trailvec.ingest.readers.batches import AmbiguousInputError
from trailvec.ingest.readers.fingerprint import compute_log_fingerprint
from trailvec.ingest.readers.log_reader import to_paths
from trailvec.ingest.report import IngestionReport
from trailvec.ingest.resources import get_worker_count, map_in_threads
from trailvec.ingest.scratch import get_work_directory
from trailvec.ingest.sessionization.merging import merge_shards
from trailvec.ingest.sessionization.shards import sessionize_shard
from trailvec.ingest.tables import read_table
from trailvec.settings import Settings
from trailvec.settings.log import LogSettings, SessionSettings
from trailvec.utils.progress import show_progress
from trailvec.utils.redaction import redact_urls

__all__ = [
    "IngestionReport",
    "ShardRunner",
    "StagedLog",
    "choose_shard_count",
    "compute_log_fingerprint",
    "ingest_log",
    "merge_shards",
    "read_table",
    "sessionize_shard",
    "stage_log",
]

type ShardRunner = Callable[[StagedLog, Settings], int]
"""Chooses a shard count, calls `sessionize_shard` for every shard on any machine, and returns the count."""


def ingest_log(
    sources: Any,
    settings: Settings,
    output_directory: Path,
    *,
    excluded_days: Iterable[date] = (),
    user_ids_path: Path | None = None,
    shard_runner: ShardRunner | None = None,
) -> IngestionReport:
    """Write a log's corpus, which `Corpus.open(output_directory)` opens, and return its report.

    Args:
        sources: Paths, globs or URLs, or one in-memory table.
        settings: The log and session settings, and the limits on threads and memory.
        output_directory: Receives the corpus, and the quarantine file if any row is invalid.
        excluded_days: Days, in `settings.timezone`, whose rows are dropped.
        user_ids_path: A Parquet file to write outside output_directory, with the columns `user` (as in
            `Corpus.users`) and `user_id`. By default, no user id is written.
        shard_runner: Sessionizes the shards. By default, they run on local threads.

    Raises:
        DataError: The log is unreadable or ambiguous, or has no usable event.
        SettingsError: A setting does not fit the log, or memory_limit is too low for it.
        StoreError: output_directory cannot be written.
    """
    if user_ids_path and user_ids_path.resolve().is_relative_to(output_directory.resolve()):
        raise SettingsError(
            f"user_ids_path={user_ids_path} must be outside output_directory={output_directory}, "
            "because a corpus holds no user ids."
        )
    run_shards = shard_runner or _run_shards_in_threads
    try:
        staged = stage_log(sources, settings, output_directory, excluded_days=excluded_days)
        shard_count = run_shards(staged, settings)
        return merge_shards(staged, settings, shard_count, user_ids_path)
    except AmbiguousInputError as error:
        # A table in memory has its own column names, so the setting columns would not apply.
        is_inapplicable = "columns" in error.suggested_settings and not to_paths(sources)
        if not error.suggested_settings or is_inapplicable:
            raise DataError(str(error)) from None
        example = _format_example(sources, settings, error.suggested_settings)
        raise DataError(f"{error} For example: {example}") from None
    finally:
        shutil.rmtree(get_work_directory(output_directory), ignore_errors=True)
        release_memory()


def _run_shards_in_threads(staged: StagedLog, settings: Settings) -> int:
    shard_count = choose_shard_count(staged, settings)
    run_shard = partial(sessionize_shard, staged, settings, shard_count=shard_count)
    with show_progress("Finding sessions", shard_count) as advance:
        for _ in map_in_threads(run_shard, range(shard_count), get_worker_count(settings)):
            advance(1)
    return shard_count


def _format_example(sources: Any, settings: Settings, suggested_settings: dict[str, str]) -> str:
    """Return a command with the user's and the suggested settings, or keyword arguments for a table."""
    paths = to_paths(sources)
    if not paths:
        return ", ".join(f"{name}={value!r}" for name, value in suggested_settings.items()) + "."
    supplied_settings = settings.model_dump(
        mode="json", include={*LogSettings.model_fields, *SessionSettings.model_fields}, exclude_defaults=True
    )
    arguments = ["trailvec", "inspect", *(redact_urls(os.fspath(path)) for path in paths)]
    for name, value in (supplied_settings | suggested_settings).items():
        flag = f"--{name.replace('_', '-')}"
        text = ",".join(value) if isinstance(value, list) else str(value)
        arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(arguments)
