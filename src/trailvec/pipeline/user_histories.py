"""Read users' histories from a log for one command or for the state store, with a model's settings."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import time
from pathlib import Path
from typing import Any
from uuid import uuid4
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow.parquet as pq

from trailvec import ingest
from trailvec.data.corpus import Corpus
from trailvec.errors import ArtifactError, DataError, SettingsError
from trailvec.ingest.timestamps import to_microseconds
from trailvec.model import Model
from trailvec.model.persistence import read_manifest
from trailvec.registry.loading import resolve_model_directory
from trailvec.settings import Settings
from trailvec.settings.inheritance import (
    LOG_FORMAT_SETTINGS,
    TIME_WINDOW_SETTINGS,
    drop_default_values,
    inherit_settings,
)
from trailvec.utils.store import Store
lazy from trailvec.model.user_lists import UserRecommender
lazy from trailvec.pipeline.cache import open_workspace
lazy from trailvec.state import StateStore
lazy from trailvec.state.importing import HistoryImporter, ImportResult, LogPeriod
lazy from trailvec.state.live_events import MAX_CLOCK_SKEW


@contextmanager
def open_user_recommender(
    model: Model, settings: Settings, log: Sequence[str] = ()
) -> Iterator[UserRecommender]:
    """Yield a recommender for a log's users, except erased ones. Their ids are on disk only in the block.

    Args:
        model: A model of a task that takes histories.
        settings: The user's settings, which override those that the model records.
        log: The paths to read. By default, the model's training log within its time window.

    Raises:
        DataError: The model takes no histories, or no log can be read.
    """
    if not model.takes_histories:
        raise DataError(
            f"This model was trained for the task {model.metadata.task}, which knows sessions and not users. "
            "Train one with --task personal. After `trailvec import-histories`, --user works with any task."
        )
    # The query that produced the training log does not apply to another log.
    names = LOG_FORMAT_SETTINGS - {"query"} if log else LOG_FORMAT_SETTINGS | TIME_WINDOW_SETTINGS
    settings = inherit_settings(settings, drop_default_values(model.metadata.settings), names, "--log-")
    settings = settings.with_changes(min_count=1)
    sources = list(log or _get_training_log(model) or settings.log)
    if not sources and not settings.query:
        raise DataError("A model holds no user, and this one does not say where its log is. Give --log.")
    with tempfile.TemporaryDirectory(prefix="trailvec-") as directory:
        corpus_directory = Path(directory, "corpus")
        user_ids_path = Path(directory, "users.parquet")
        try:
            ingest.ingest_log(sources, settings, corpus_directory, user_ids_path=user_ids_path)
        except DataError as error:
            if log:
                raise
            raise DataError(f"{error} Histories are read from the model's log, or from --log.") from None
        recommender = UserRecommender(model, Corpus.open(corpus_directory), user_ids_path)
        _drop_erased_users(recommender, StateStore(settings))
        yield recommender


def _drop_erased_users(recommender: UserRecommender, state: StateStore) -> None:
    """Remove from the recommender's id file each user whose history starts before the user's erasure."""
    corpus, sessions = recommender.corpus, recommender.sessions
    users = pq.read_table(recommender.user_ids_path)
    erasure_times = state.fetch_erasure_times(user_id.as_py() for user_id in users["user_id"])
    is_retained = np.ones(len(users), bool)
    for position, erasure_time in enumerate(erasure_times):
        if erasure_time is not None:
            first_session = sessions.values[sessions.offsets[users["user"][position].as_py()]]
            first_time = None if corpus.times is None else corpus.times[corpus.offsets[first_session]]
            is_retained[position] = first_time is not None and first_time >= erasure_time + MAX_CLOCK_SKEW
    if is_retained.all():
        return
    if not is_retained.any():
        raise DataError("Every user of the log has been erased. Give another log with --log.")
    pq.write_table(users.filter(is_retained), recommender.user_ids_path)


def import_histories(log: Any, settings: Settings) -> ImportResult:
    """Write the histories of a log's users to the state store, and return the counts.

    Args:
        log: The sources of `ingest_log`, or None for `settings.log`.
        settings: Locates the state store. Unset settings for reading the log default to the champion's.

    Raises:
        DataError: The log cannot be read, or has no user column.
        StoreError: The state store cannot be used.
    """
    sources = settings.log if log is None else log
    if log is None and not (settings.log or settings.query):
        raise SettingsError("No log was given. Name one, or write trailvec.toml with `trailvec init LOG`.")
    state = StateStore(settings)
    state.has_imported()  # An unreachable server fails now, and not after the log is read.
    with suppress(ArtifactError):  # Histories may be imported before there is a champion.
        recorded = drop_default_values(read_manifest(resolve_model_directory(None, settings)).settings)
        settings = inherit_settings(settings, recorded, LOG_FORMAT_SETTINGS - {"query"})
    settings = settings.with_changes(min_count=1)
    store = Store.from_settings(settings)
    with (
        store.acquire_lock("import-histories", "Waiting for another import of histories to end."),
        open_workspace(store, str(uuid4()), settings.cache_limit) as workspace,
    ):
        corpus_directory = workspace.create_directory()
        user_ids_path = workspace.create_directory() / "users.parquet"
        report = ingest.ingest_log(sources, settings, corpus_directory, user_ids_path=user_ids_path)
        corpus = Corpus.open(corpus_directory)
        if "user" not in report.columns or corpus.users is None:
            raise DataError("Histories need a log with a user column. Name that column with --user.")
        importer = HistoryImporter(state, corpus, _find_log_period(report))
        result = importer.import_users(pq.read_table(user_ids_path))
    return result._replace(dropped=dict(Counter(report.dropped) + Counter(result.dropped)))


def _find_log_period(report: ingest.IngestionReport) -> LogPeriod | None:
    """Return the period of a log's events, or None if it has no times."""
    if report.span is None:
        return None
    timezone = ZoneInfo(report.timezone)
    has_dates_only = all(day.last.astimezone(timezone).time() == time() for day in report.days)
    first_time, last_time = map(to_microseconds, report.span)
    return LogPeriod(first_time, last_time, has_dates_only)


def _get_training_log(model: Model) -> list[str]:
    """Return the recorded paths of the model's log, or no path if any has redacted credentials."""
    paths = model.metadata.log
    return [] if any("***" in path for path in paths) else paths
