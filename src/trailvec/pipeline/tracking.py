"""Record a run's settings and input data in MLflow, without credentials or user ids."""

import os
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

from trailvec.ingest import IngestionReport
from trailvec.ingest.readers.log_reader import to_paths
from trailvec.registry.runs import TrackedRun, format_mlflow_value
from trailvec.settings import Settings
from trailvec.settings.training import TrainingSettings
from trailvec.utils.redaction import redact_settings, redact_urls

MAX_TITLE_SETTINGS = 3
"""Changed settings that a run's title shows, so that it fits MLflow's table of runs."""
MAX_DATASET_PATHS = 10
"""Paths that the MLflow dataset's source lists. A log may have thousands of files."""


def log_settings(tracked_run: TrackedRun, settings: Settings, excluded_names: Collection[str] = ()) -> None:
    """Log the redacted settings as MLflow params.

    Args:
        tracked_run: The MLflow run.
        settings: The settings to log.
        excluded_names: Settings whose values are not final yet. A logged param cannot be changed.
    """
    values = redact_settings(settings)
    # The tag `gate` records this one. As a param, it would be an axis of MLflow's compare plot, on which the
    # lines of all challengers meet.
    del values["promote"]
    tracked_run.log_params({name: value for name, value in values.items() if name not in excluded_names})


def log_dataset(tracked_run: TrackedRun, log: Any, ingestion_report: IngestionReport) -> None:
    """Log a log's digest, sizes and ledger.

    Args:
        tracked_run: The MLflow run.
        log: The log's paths, or a table in memory.
        ingestion_report: The result of reading `log`.
    """
    paths = [redact_urls(str(path)) for path in to_paths(log) or []]
    name = (PurePath(paths[0]).name or "log") if paths else "table"
    source = ", ".join(paths[:MAX_DATASET_PATHS]) or "memory"
    sizes = ingestion_report.model_dump(include={"rows", "events", "sessions", "items"})
    tracked_run.log_params({"data_digest": ingestion_report.digest})
    tracked_run.log_dataset(name, ingestion_report.digest, source, sizes)
    tracked_run.log_json("ledger.json", ingestion_report.to_stored_json())


def normalize_log_paths(log: Any) -> tuple[str, ...]:
    """Return the absolute paths and redacted URLs of `log`. A table in memory and stdin have none."""
    paths = [os.fspath(path) for path in to_paths(log) or []]
    return tuple(
        redact_urls(path) if "://" in path else str(Path(path).expanduser().absolute())
        for path in paths
        if path != "-"
    )


def format_run_title(settings: Settings) -> str:
    """Return a title with the non-default training settings, the task and the cutoff of `settings`."""
    defaults = TrainingSettings.model_validate({"task": settings.task}).model_dump(exclude={"threads"})
    changed_names = [name for name in defaults if getattr(settings, name) != defaults[name]]
    # These three are commonly set to the same value in all runs, so they distinguish runs least.
    changed_names.sort(key=lambda name: name in ("dim", "epochs", "seed"))
    parts = [
        f"{name}={format_mlflow_value(getattr(settings, name))}"
        for name in changed_names[:MAX_TITLE_SETTINGS]
    ]
    if settings.task:
        parts.append(settings.task)
    if settings.cutoff:
        parts.append(f"to {settings.cutoff:%Y-%m-%d %H:%M}".removesuffix(" 00:00"))
    return " ".join(parts)
