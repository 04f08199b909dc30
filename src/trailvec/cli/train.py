"""Commands that train: the main job, updates, the demo, backfills and schedules."""

import os
import shlex
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import Any

from trailvec.cli.exit_status import get_exit_status
from trailvec.cli.options import (
    ALL_SETTINGS,
    CommandParser,
    CommandResult,
    Subparsers,
    add_command,
    add_log_argument,
    get_setting_flags,
    parse_flag_value,
    require_log_paths,
)
from trailvec.errors import SettingsError, UpToDateError
from trailvec.settings import REFRESH_SETTINGS, Settings, parse_settings
from trailvec.settings.log import Duration, Timestamp
from trailvec.settings.training import EvaluationSettings, TrainingSettings
from trailvec.utils.redaction import redact_urls
from trailvec.utils.store import Store
lazy from trailvec.cli.train_output import format_backfill_line, format_training_summary
lazy from trailvec.flows.api import run_backfill, run_demo, run_refresh, run_schedule, run_training
lazy from trailvec.flows.backfill import BackfillRun
lazy from trailvec.flows.credentials import get_auth_path
lazy from trailvec.pipeline.result import TrainResult
lazy from trailvec.utils.ports import find_free_port

_DEMO_SETTINGS = (*TrainingSettings.model_fields, *EvaluationSettings.model_fields, "store")
_SCHEDULED_SETTINGS = [name for name in ALL_SETTINGS if name != "cutoff"]
_MAX_BACKFILL_STEPS = 10_000
_DEFAULT_PREFECT_PORT = 4200


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Add the commands that register versions to commands."""
    add_command(commands, "demo", handle_demo, _DEMO_SETTINGS)
    add_log_argument(add_command(commands, "train", handle_train, ALL_SETTINGS))
    add_command(commands, "refresh", handle_refresh, REFRESH_SETTINGS)
    add_log_argument(add_command(commands, "update", handle_update, ALL_SETTINGS))

    parser = add_log_argument(add_command(commands, "backfill", handle_backfill, _SCHEDULED_SETTINGS))
    parser.add_argument(
        "--from", "--start", dest="start", required=True, metavar="DATE", help="The first cutoff."
    )
    parser.add_argument("--to", "--end", dest="end", required=True, metavar="DATE", help="The last cutoff.")
    parser.add_argument(
        "--every", default="1d", metavar="SPAN", help="The step between cutoffs. Default: 1d."
    )

    parser = add_log_argument(add_command(commands, "schedule", handle_schedule, _SCHEDULED_SETTINGS))
    parser.add_argument("--cron", required=True, help='When to run, in timezone: "0 3 * * *" is 03:00 daily.')
    add_prefect_port_flag(parser)


def add_prefect_port_flag(parser: CommandParser) -> None:
    """Add --port to the parser of a command that serves a schedule."""
    parser.add_argument(
        "--port",
        type=int,
        help=f"The local Prefect server's port. Default: {_DEFAULT_PREFECT_PORT}, if free.",
    )


def handle_demo(arguments: Namespace, settings: Settings) -> CommandResult:
    """Simulate a shop's log and train a model named demo on it."""
    # trailvec.toml describes the user's own log, so only its store applies.
    settings = parse_settings(get_setting_flags(arguments) | {"store": settings.store, "name": "demo"})
    return _build_run_result(run_demo(settings), arguments, settings)


def handle_train(arguments: Namespace, settings: Settings) -> CommandResult:
    """Learn vectors from a log, evaluate them and register a version. Exits 3 if the gate rejects it."""
    result = run_training(require_log_paths(arguments, settings), settings)
    return _build_run_result(result, arguments, settings)


def handle_refresh(arguments: Namespace, settings: Settings) -> CommandResult:
    """Register the champion again with another catalogue or other rules. Exits 3 if the gate rejects it."""
    return _build_run_result(run_refresh(settings), arguments, settings)


def handle_update(arguments: Namespace, settings: Settings) -> CommandResult:
    """Register a version from the champion and the log's new events. Exits 3 if the gate rejects it."""
    try:
        result = run_training(require_log_paths(arguments, settings), settings, "update")
    except UpToDateError as error:
        return CommandResult({"status": "skipped", "promoted": False, "notes": [str(error)]}, str(error))
    return _build_run_result(result, arguments, settings)


def handle_backfill(arguments: Namespace, settings: Settings) -> CommandResult:
    """Train once for each cutoff in a range, as a schedule would have."""
    cutoffs = _parse_backfill_cutoffs(arguments, settings)
    runs: list[BackfillRun] = []
    # Dask pickles record_run with the globals that it names, and a lazy import cannot be pickled.
    format_line = format_backfill_line

    def record_run(run: Any) -> None:
        runs.append(run)
        print(format_line(run), file=sys.stderr)

    run_backfill(require_log_paths(arguments, settings), settings, cutoffs, record_run)
    statuses = [run.result.status if run.result else "failed" for run in runs]
    text = ", ".join(f"{count} {status}" for status, count in Counter(statuses).items())
    delivery_errors = [message for run in runs if run.result for message in run.result.delivery_faults]
    if delivery_errors:
        text += f". Failed deliveries: {len(delivery_errors)}"
    exit_status = get_exit_status(statuses, delivery_errors=delivery_errors)
    return CommandResult([run.to_json() for run in runs], f"Runs: {text}.", exit_status)


def _parse_backfill_cutoffs(arguments: Namespace, settings: Settings) -> list[datetime]:
    """Return the cutoffs from --from to --to inclusive, at intervals of --every."""
    start = settings.apply_timezone(parse_flag_value(Timestamp, "--from", arguments.start))
    end = settings.apply_timezone(parse_flag_value(Timestamp, "--to", arguments.end))
    interval = parse_flag_value(Duration, "--every", arguments.every)
    step_count = (end - start) // interval
    if not 0 <= step_count < _MAX_BACKFILL_STEPS:
        raise SettingsError(
            f"--from must not be after --to, and at most {_MAX_BACKFILL_STEPS:,} steps before it."
        )
    return [start + step * interval for step in range(step_count + 1)]


def handle_schedule(arguments: Namespace, settings: Settings) -> CommandResult:
    """Retrain on a schedule until stopped, with each run's scheduled time as its cutoff."""
    return run_schedule_command(arguments, settings, "Training", run_schedule)


def run_schedule_command(
    arguments: Namespace,
    settings: Settings,
    activity: str,
    serve: Callable[[Settings, str, int | None, Callable[[str], None]], None],
) -> CommandResult:
    """Serve the schedule in --cron until it is interrupted, and return the command's result.

    Args:
        arguments: Has the logs, --cron and --port.
        settings: The settings of each run.
        activity: The first word of the message that announces the schedule.
        serve: Takes the arguments of `run_schedule`.
    """
    store = Store.from_settings(settings)
    settings = settings.with_changes(log=require_log_paths(arguments, settings), store=store.root)
    has_shared_server = bool(os.environ.get("PREFECT_API_URL"))

    def print_schedule(api_url: str) -> None:
        ui_url = redact_urls(api_url).removesuffix("/api")
        print(
            f"{activity} {settings.name!r} at {arguments.cron!r} ({settings.timezone}). Prefect: {ui_url}",
            file=sys.stderr,
        )
        if not has_shared_server:
            print(f"Log in to Prefect with the line in {get_auth_path(store)}.", file=sys.stderr)

    port = None if has_shared_server else find_free_port(arguments.port, _DEFAULT_PREFECT_PORT)
    serve(settings, arguments.cron, port, print_schedule)
    return CommandResult({"stopped": True}, "The schedule is paused.")


def _build_run_result(result: TrainResult, arguments: Namespace, settings: Settings) -> CommandResult:
    text = format_training_summary(result, _build_example_query(result, arguments, settings))
    exit_status = get_exit_status([result.status], delivery_errors=result.delivery_faults)
    return CommandResult(vars(result), text, exit_status)


def _build_example_query(result: TrainResult, arguments: Namespace, settings: Settings) -> str | None:
    """Return a shell command that queries the new version from this directory, or None if it has no lists."""
    if not result.neighbours:
        return None
    setting_flags = get_setting_flags(arguments)
    flags = []
    if arguments.config:
        flags += ["--config", str(arguments.config)]
    if "store" in setting_flags:
        flags += ["--store", str(settings.store)]
    if "name" in setting_flags or result.name != Settings.model_fields["name"].default:
        flags += ["--name", result.name]
    if not result.promoted:
        flags += ["--model", str(result.version)]
    item_id = result.neighbours[0]["item"]
    words = [*flags, "--", item_id] if item_id.startswith("-") else [item_id, *flags]
    program = "uv run trailvec" if "UV_RUN_RECURSION_DEPTH" in os.environ else "trailvec"
    return f"{program} similar {shlex.join(words)}"
