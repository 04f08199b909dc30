"""The entry points of the flows. Each connects to Prefect, or starts the store's server, for one flow.

The flows are imported lazily: `connect_prefect` must disable telemetry before Prefect and MLflow load.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from trailvec.errors import SettingsError, UpToDateError
from trailvec.flows.orchestration import connect_prefect
from trailvec.pipeline.result import TrainResult
from trailvec.settings import Settings
from trailvec.settings.retrieval import RetrievalSettings
from trailvec.utils.store import Store
lazy from trailvec.experiments.analysis import AnalysisOptions
lazy from trailvec.experiments.results import ExperimentResult
lazy from trailvec.flows.adapters import FlowInput
lazy from trailvec.flows.backfill import BackfillRun, run_backfill_flow
lazy from trailvec.flows.evaluate import run_comparison_flow, run_reproduction_flow
lazy from trailvec.flows.experiment import run_analysis_flow
lazy from trailvec.flows.schedule import analyze, parse_schedule, retrain, serve_schedule, validate_schedule
lazy from trailvec.flows.train import run_refresh_flow, run_training_flow, run_update_flow
lazy from trailvec.flows.tune import TrialCallback, TuningResult, run_tuning_flow
lazy from trailvec.pipeline.admin import apply_retention
lazy from trailvec.pipeline.comparison import ComparisonReport
lazy from trailvec.pipeline.comparison_inputs import resolve_comparison_inputs
lazy from trailvec.pipeline.publishing import notify_on_failure, send_notification
lazy from trailvec.pipeline.reproduction import ReproductionResult
lazy from trailvec.pipeline.update import is_update_due
lazy from trailvec.simulation import write_log

DEMO_EVENT_COUNT = 60_000


def run_training(
    log: Any, settings: Settings, command: Literal["train", "update"] = "train", is_scheduled: bool = False
) -> TrainResult:
    """Train or update a version, apply `keep_versions`, and return the run's result.

    Args:
        log: Paths, globs, URLs or a table in memory. With no path, `settings.log` is used.
        settings: The user's settings.
        command: Whether to train in full or to update the champion.
        is_scheduled: Whether a schedule started the run, which then updates where `retrain_every` allows.

    Raises:
        UpToDateError: An update's log has no event that the champion lacks.
    """
    # A scheduled run reports its failure itself, after its last retry.
    should_notify = settings.notify and not is_scheduled
    with (
        notify_on_failure(settings) if should_notify else nullcontext(),
        connect_prefect(settings, "train", is_scheduled=is_scheduled),
    ):
        is_update = command == "update" or (is_scheduled and is_update_due(settings))
        flow_input = FlowInput(log, settings, is_scheduled)
        result = run_update_flow(flow_input) if is_update else run_training_flow(flow_input)
        apply_retention(settings)
    # Raised outside the flow, so that Prefect, MLflow and the webhook do not record a failure.
    if not isinstance(result, TrainResult):
        raise UpToDateError(result.reason)
    return result


def run_refresh(settings: Settings) -> TrainResult:
    """Register the champion again with the catalogue and rules in `settings`, and return the run's result."""
    if not settings.model_fields_set & RetrievalSettings.model_fields.keys():
        raise SettingsError("Say what to refresh: give a catalog, denied, active_within or min_events.")
    with (
        notify_on_failure(settings) if settings.notify else nullcontext(),
        connect_prefect(settings, "train"),
    ):
        return run_refresh_flow(FlowInput(None, settings))


def run_demo(settings: Settings) -> TrainResult:
    """Write a simulated log into the store, train on it with `settings`, and return the run's result."""
    with connect_prefect(settings, "train"):
        store = Store.from_settings(settings)
        with store.acquire_lock("demo"):
            write_log(store.ensure_directory("demo-log"), events=DEMO_EVENT_COUNT)
            return run_training_flow(FlowInput(store.root / "demo-log", settings))


def run_backfill(
    log: list[str], settings: Settings, cutoffs: list[datetime], on_run: Callable[[BackfillRun], None]
) -> None:
    """Train once for each cutoff.

    Args:
        log: Paths, globs or URLs.
        settings: The user's settings.
        cutoffs: The cutoffs, oldest first.
        on_run: Called after each training.
    """
    with connect_prefect(settings, "backfill"):
        run_backfill_flow(FlowInput(log, settings), cutoffs, on_run)


def run_schedule(settings: Settings, cron: str, port: int | None, on_ready: Callable[[str], None]) -> None:
    """Serve scheduled trainings until the process is interrupted.

    Args:
        settings: The settings of each run.
        cron: A cron expression in `settings.timezone`.
        port: The port for a full local Prefect server, since an ephemeral one runs no schedule. None uses
            the server at PREFECT_API_URL.
        on_ready: Called with the API's URL once the schedule and the log are validated.
    """
    with connect_prefect(settings, "schedule", full_server_port=port) as api_url:
        validate_schedule(settings, cron)
        serve_schedule(retrain, settings, cron, is_shared=port is None, on_ready=lambda: on_ready(api_url))


def run_analysis(
    log: list[str], settings: Settings, options: AnalysisOptions, is_scheduled: bool = False
) -> tuple[ExperimentResult, list[str]]:
    """Analyse an experiment and post its sentence to `notify`. Return the result and any delivery errors.

    Args:
        log: The behaviour log's paths, globs or URLs. With none, `settings.log` is used.
        settings: The user's settings.
        options: Selects the experiment, and defines a purchase.
        is_scheduled: Whether a schedule started the run, which then reports a failure itself.
    """
    with (
        notify_on_failure(settings) if settings.notify and not is_scheduled else nullcontext(),
        connect_prefect(settings, "experiment", is_scheduled=is_scheduled),
    ):
        result = run_analysis_flow(FlowInput(log, settings, is_scheduled), options)
    subject = f"experiment {result.experiment}" if result.experiment else "experiment"
    return result, send_notification(settings, f"{subject}. {result.sentence}")


def run_analysis_schedule(
    options: AnalysisOptions, settings: Settings, cron: str, port: int | None, on_ready: Callable[[str], None]
) -> None:
    """Serve scheduled analyses with options until interrupted. The other arguments are run_schedule's."""
    with connect_prefect(settings, "schedule", full_server_port=port) as api_url:
        parse_schedule(settings, cron)
        serve_schedule(
            analyze, settings, cron, port is None, lambda: on_ready(api_url), options=asdict(options)
        )


def run_comparison(
    command: str, references: list[str], log: list[str], settings: Settings, report_path: Path | None = None
) -> ComparisonReport:
    """Return the evaluation of stored or external models on the same test cases.

    Args:
        command: "evaluate" for one model, or "compare".
        references: For each model, a version, alias, URI or directory, or an external model's file.
        log: The paths of a later log. With none, "compare" uses the versions' own test cases.
        settings: The user's settings, which override the first version's.
        report_path: Where to write an HTML report on the first two models, if anywhere.
    """
    with connect_prefect(settings, "evaluate"):
        reads_log = bool(log) or command == "evaluate"
        inputs, settings = resolve_comparison_inputs(references, settings.with_changes(log=log), reads_log)
        if command == "evaluate":
            inputs = replace(inputs, paths={"model": next(iter(inputs.paths.values()))})
        inputs = replace(inputs, report_path=report_path)
        return run_comparison_flow(FlowInput(log, settings), command, inputs)


def run_tuning(
    log: list[str], settings: Settings, budget_seconds: float, on_trial: TrialCallback
) -> TuningResult:
    """Search settings on a log's validation period, and return the best with their test evaluation.

    Args:
        log: Paths, globs or URLs.
        settings: The user's settings. An explicitly set value is not searched.
        budget_seconds: The wall time after which no trial starts.
        on_trial: Called after each trial.
    """
    with connect_prefect(settings, "tune"):
        return run_tuning_flow(FlowInput(log, settings.with_changes(evaluate=True)), budget_seconds, on_trial)


def run_reproduction(reference: str, settings: Settings) -> ReproductionResult:
    """Retrain a version, and return how the result compares with the stored model.

    Args:
        reference: A version number or an alias.
        settings: Locates the registry, and gives `threads` and `memory_limit`.
    """
    with connect_prefect(settings, "evaluate"):
        return run_reproduction_flow(FlowInput(None, settings), reference)
