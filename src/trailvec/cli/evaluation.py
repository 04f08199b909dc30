"""Commands that evaluate, compare and reproduce models, and tune settings."""

import shlex
import sys
from argparse import Namespace
from dataclasses import asdict
from itertools import count, zip_longest
from pathlib import Path
from textwrap import indent
from typing import Any

from trailvec.cli.exit_status import EXIT_NOT_REPRODUCED
from trailvec.cli.options import (
    ALL_SETTINGS,
    CommandParser,
    CommandResult,
    Subparsers,
    add_command,
    add_log_argument,
    parse_flag_value,
    parse_html_path,
    require_log_paths,
)
from trailvec.cli.tables import format_table
from trailvec.errors import SettingsError
from trailvec.settings import Settings
from trailvec.settings.log import Duration, LogSettings, SessionSettings
lazy from trailvec.cli.config_file import write_tuned_file
lazy from trailvec.cli.query_output import format_item
lazy from trailvec.evaluation import render_evaluation
lazy from trailvec.evaluation.tuning import TuningTrial
lazy from trailvec.flows.api import run_comparison, run_reproduction, run_tuning
lazy from trailvec.pipeline.comparison import ComparisonReport
lazy from trailvec.registry import open_registry
lazy from trailvec.registry.loading import resolve_model_directory, resolve_registered_reference

MODEL_HELP = "A version, an alias, a models:/ URI or a model directory."
_EXTERNAL_MODEL_HELP = (
    f"{MODEL_HELP} Or an external model's file: word2vec, .npy or Parquet vectors, or a table of item, rank "
    "and neighbour. For a file, --since is the date on which its training data ends."
)
_RUNTIME_SETTINGS = ("name", "store", "threads", "memory_limit")
_EVALUATION_SETTINGS = (
    *LogSettings.model_fields,
    *SessionSettings.model_fields,
    *("task", "exclude_seen", "target", "seed", "max_cases"),
    *_RUNTIME_SETTINGS,
)
_TUNING_SETTINGS = [name for name in ALL_SETTINGS if name != "evaluate"]
_DEFAULT_VERSION_COUNT = 5
_MAX_CELL_WIDTH = 48
_MAX_DIGEST_WIDTH = 24


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Add evaluate, compare, tune and reproduce to commands."""
    parser = add_log_argument(add_command(commands, "evaluate", handle_evaluate, _EVALUATION_SETTINGS))
    parser.add_argument("--model", default="champion", help=f"{_EXTERNAL_MODEL_HELP} Default: champion.")

    parser = add_command(commands, "compare", handle_compare, _EVALUATION_SETTINGS)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"{_EXTERNAL_MODEL_HELP} Default: the newest five."
    )
    parser.add_argument(
        "--log",
        nargs="+",
        default=[],
        help="A log with later events to compare on. Default: the runs' own test cases.",
    )
    parser.add_argument(
        "--report",
        type=parse_html_path,
        metavar="FILE",
        help="Also write an HTML page on the first two models.",
    )

    parser = add_log_argument(add_command(commands, "tune", handle_tune, _TUNING_SETTINGS))
    parser.add_argument("--budget", default="10m", metavar="SPAN", help="How long to search. Default: 10m.")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="The settings file to create. Default: trailvec.tuned.toml.",
    )

    parser = add_command(commands, "reproduce", handle_reproduce, _RUNTIME_SETTINGS)
    parser.add_argument("model", nargs="?", default="champion", metavar="MODEL", help=MODEL_HELP)


def handle_evaluate(arguments: Namespace, settings: Settings) -> CommandResult:
    """Score a stored model on the events of a log that came after its training."""
    report = run_comparison("evaluate", [arguments.model], require_log_paths(arguments, settings), settings)
    paragraphs = [f"On {report.basis}:", render_evaluation(report), *_format_differing_lists(report)]
    return CommandResult(report.to_json(), "\n\n".join(paragraphs))


def handle_compare(arguments: Namespace, settings: Settings) -> CommandResult:
    """Compare models on cases that none of them trained on, and show their dimensions and sizes."""
    references = arguments.models or _list_newest_versions(settings)
    html_path = arguments.report
    if html_path and len(set(references)) < 2:
        raise SettingsError("--report sets two models side by side. For one, use `trailvec report`.")
    report = run_comparison("compare", references, arguments.log, settings, html_path)
    value = report.to_json()
    paragraphs = [
        f"On {report.basis}:",
        render_evaluation(report),
        f"Quality against size:\n{_format_size_table(report)}",
        *_format_differing_lists(report),
    ]
    if html_path:
        value["report"] = str(html_path)
        paragraphs.append(f"Wrote {html_path}.")
    return CommandResult(value, "\n\n".join(paragraphs))


def _list_newest_versions(settings: Settings) -> list[str]:
    with open_registry(settings) as registry:
        registry.resolve_version("latest")  # Raises if the model has no version.
        return [str(version.number) for version in registry.list_versions()[:_DEFAULT_VERSION_COUNT]]


def _format_size_table(report: ComparisonReport) -> str:
    rows = [
        [
            model.model,
            model.task or "",
            model.dim or "",
            f"{model.items:,}",
            f"{model.bytes / 1e6:,.1f}",
            f"{model.metrics['ndcg_at_20']:.2%}",
            f"{model.vector_metrics['ndcg_at_20']:.2%}",
        ]
        for model in sorted(report.models, key=lambda model: model.bytes)
    ]
    return format_table(["model", "task", "dim", "items", "MB", "NDCG@20", "vectors alone"], rows)


def _format_differing_lists(report: ComparisonReport) -> list[str]:
    """Return a heading and a table for each item whose lists differ most, or [] if there are none."""
    paragraphs = []
    for difference in report.differing_lists:
        columns = [
            [format_item(entry.item, entry.label)[:_MAX_CELL_WIDTH] for entry in entries]
            for entries in difference.lists.values()
        ]
        table = format_table(list(difference.lists), zip_longest(*columns, fillvalue=""))
        paragraphs.append(f"{format_item(difference.item, difference.label)}\n{indent(table, '  ')}")
    return ["The best sellers whose similar items differ most:", *paragraphs] if paragraphs else []


def handle_tune(arguments: Namespace, settings: Settings) -> CommandResult:
    """Search settings on the validation period, score the winner once, and write it as a settings file."""
    budget_seconds = parse_flag_value(Duration, "--budget", arguments.budget).total_seconds()
    requested_path = arguments.output
    if requested_path and (requested_path.exists() or not requested_path.parent.is_dir()):
        raise SettingsError(
            f"{requested_path} exists, or its directory does not. Give --output a new file's name."
        )
    trials: list[TuningTrial] = []

    def record_trial(trial: TuningTrial) -> None:
        trials.append(trial)
        line = f"Trial {trial.number:<3} NDCG@20 {trial.value:.2%}  {_format_params(trial.params)}"
        print(f"{line}  (pruned)" if trial.pruned else line, file=sys.stderr)

    log_paths = require_log_paths(arguments, settings)
    result = run_tuning(log_paths, settings, budget_seconds, record_trial)
    path = _find_unused_settings_path(requested_path)
    omissions = write_tuned_file(path, result.settings)
    defaults_won = result.best_values == trials[0].params
    headline = f"Best of {len(trials)} trials"
    if defaults_won:
        headline = f"The defaults and your own settings won, as no other of {len(trials)} trials clearly led"
    paragraphs = [
        f"{headline}: {_format_params(result.best_values)}",
        f"On the test period:\n{render_evaluation(result.test_report)}",
        f"Wrote {path}. Train with it: trailvec train --config {shlex.quote(str(path))}",
        *omissions.describe_omissions(),
    ]
    value = {
        "run_id": result.run_id,
        "best": result.best_values,
        "defaults_won": defaults_won,
        "test": result.test_report.to_json(),
        "trials": [asdict(trial) for trial in trials],
        "settings_file": str(path),
    }
    return CommandResult(value, "\n\n".join(paragraphs))


def _format_params(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={value:.3g}" for name, value in params.items())


def _find_unused_settings_path(requested_path: Path | None) -> Path:
    """Return `requested_path`, or a default name if it is None or was created during the search."""
    if requested_path and not requested_path.exists():
        return requested_path
    path = Path("trailvec.tuned.toml")
    suffixes = count(2)
    while path.exists():
        path = Path(f"trailvec.tuned.{next(suffixes)}.toml")
    return path


def handle_reproduce(arguments: Namespace, settings: Settings) -> CommandResult:
    """Retrain a version from its recorded settings and sessions. Exits 1 if the bytes differ."""
    resolve_model_directory(arguments.model, settings)  # Rejects an unknown model before any server starts.
    outcome = run_reproduction(*resolve_registered_reference(arguments.model, settings))
    conclusion = "reproduces byte for byte" if outcome["identical"] else "DIFFERS"
    lines = [f"Version {outcome['version']} {conclusion}."]
    for name, distance in outcome["distance"].items():
        if distance is not None:
            lines.append(f"  {name.replace('_', ' ')}: {distance:.3g}")
    for name, change in outcome["differs"].items():
        recorded, current = (str(change[key])[:_MAX_DIGEST_WIDTH] for key in ("recorded", "now"))
        lines.append(f"Changed since: {name}, from {recorded} to {current}")
    return CommandResult(outcome, "\n".join(lines), 0 if outcome["identical"] else EXIT_NOT_REPRODUCED)
