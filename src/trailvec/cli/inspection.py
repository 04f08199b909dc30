"""The inspect and init commands, which ingest a log without training on it."""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

lazy import pyarrow as pa

from trailvec.cli.options import (
    ALL_SETTINGS,
    CommandParser,
    CommandResult,
    Subparsers,
    add_command,
    add_log_argument,
)
from trailvec.cli.tables import format_section
from trailvec.errors import SettingsError, StoreError
from trailvec.settings import DEFAULT_SETTINGS_FILE, Settings
from trailvec.settings.log import LogSettings, SessionSettings
lazy from trailvec.cli.catalog_output import format_catalog_summary
lazy from trailvec.cli.config_file import write_config_file
lazy from trailvec.cli.query_output import format_item
lazy from trailvec.data.corpus import Corpus
lazy from trailvec.ingest import IngestionReport, ingest_log
lazy from trailvec.ingest.non_products import find_non_products
lazy from trailvec.ingest.tables import read_catalog_table
lazy from trailvec.model.catalog.normalization import normalize_catalog
lazy from trailvec.model.catalog.summary import summarize_catalog
lazy from trailvec.pipeline.task_selection import describe_basket_column, select_task
lazy from trailvec.utils.redaction import redact_urls

_INSPECT_SETTINGS = (
    *LogSettings.model_fields,
    *SessionSettings.model_fields,
    *("threads", "memory_limit", "store", "task"),
    *(name for name in Settings.model_fields if name.startswith("catalog")),
)


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Add inspect and init to commands."""
    add_log_argument(add_command(commands, "inspect", handle_inspect, _INSPECT_SETTINGS))
    add_log_argument(add_command(commands, "init", handle_init, ALL_SETTINGS))


def handle_inspect(arguments: argparse.Namespace, settings: Settings) -> CommandResult:
    """Read a log without training, and show its columns, dropped rows and any catalogue's types."""
    catalog = normalize_catalog(read_catalog_table(settings), settings) if settings.catalog else None
    value: dict[str, Any] = {}
    lines = []
    item_ids = None
    if catalog is None or arguments.logs or settings.log or settings.query:
        report, task, summary, vocabulary = _inspect_log(arguments, settings)
        item_ids = vocabulary["item"].combine_chunks()
        non_products = find_non_products(vocabulary)
        value = report.model_dump(mode="json") | {"task": task, "non_products": non_products.to_pylist()}
        lines = [
            summary,
            *_format_non_products(non_products, settings),
            *format_section("Digest", [report.digest]),
        ]
    if catalog is not None:
        catalog_summary = summarize_catalog(catalog, item_ids)
        value["catalog"] = catalog_summary.model_dump(mode="json")
        lines += format_catalog_summary(catalog_summary)
    return CommandResult(value, "\n".join(lines))


def handle_init(arguments: argparse.Namespace, settings: Settings) -> CommandResult:
    """Check a log and write a commented trailvec.toml for it."""
    if DEFAULT_SETTINGS_FILE.exists():
        raise SettingsError(
            f"{DEFAULT_SETTINGS_FILE} already exists. Edit it, or move it and run init again."
        )
    report, _, summary, _ = _inspect_log(arguments, settings)
    resolved_settings = settings.with_changes(
        **report.configurable_columns, preset=report.preset, log=arguments.logs or settings.log
    )
    omissions = write_config_file(DEFAULT_SETTINGS_FILE, resolved_settings)
    sentences = [f"Wrote {DEFAULT_SETTINGS_FILE}."]
    if not omissions.settings:
        sentences.append("`trailvec train` now needs no arguments.")
    sentences += omissions.describe_omissions()
    value = {
        "file": str(DEFAULT_SETTINGS_FILE),
        "columns": report.columns,
        "omitted_passwords": omissions.passwords,
        "omitted_settings": omissions.settings,
    }
    return CommandResult(value, f"{summary}\n\n{' '.join(sentences)}")


def _format_non_products(non_products: pa.Table, settings: Settings) -> list[str]:
    """Return lines that list the likely non-products, and say how to deny them."""
    denied_ids = settings.denied if isinstance(settings.denied, tuple) else ()
    rows = [row for row in non_products.to_pylist() if row["item"] not in denied_ids]
    if not rows:
        return []
    lines = ["These items look like charges or adjustments rather than products:"]
    lines += [f"{row['count']:>8,}  {format_item(row['item'], row['label'])}" for row in rows]
    if isinstance(settings.denied, str) and settings.denied:
        lines.append(f"To keep them out of lists, list their ids in {redact_urls(settings.denied)}.")
    else:
        all_ids = [*denied_ids, *(row["item"] for row in rows)]
        lines.append(f"To keep them out of lists, put this line in {DEFAULT_SETTINGS_FILE}:")
        lines.append(format_item(f"denied = {json.dumps(all_ids, ensure_ascii=False)}", None))
    return format_section("Deny", lines)


def _inspect_log(
    arguments: argparse.Namespace, settings: Settings
) -> tuple[IngestionReport, str | None, str, pa.Table]:
    """Return the ingestion report, the task that `train` would use, a summary of both, and the vocabulary.

    The corpus goes to a temporary directory. Only the quarantined rows are kept, in the store.
    """
    store_directory = settings.store.expanduser()
    # The system's temporary directory is often in memory, so an existing store is better for spilling.
    parent_directory = store_directory if os.access(store_directory, os.W_OK) else None
    try:
        with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
            report = ingest_log(arguments.logs or settings.log, settings, Path(directory))
            corpus = Corpus.open(Path(directory))
            task_settings, task_notes = select_task(corpus, settings, describe_basket_column(report))
            if report.set_aside:
                store_directory.mkdir(parents=True, exist_ok=True)
                quarantine_path = shutil.move(report.set_aside, store_directory / report.set_aside.name)
                report = report.model_copy(update={"set_aside": Path(quarantine_path)})
    except OSError as error:
        raise StoreError(
            f"Cannot write to {store_directory}: {error.strerror}. Name another store."
        ) from error
    summary = "\n".join([report.format_summary(), *format_section("Task", task_notes)])
    return report, task_settings.task, summary, corpus.vocabulary
