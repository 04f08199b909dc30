"""The flows that deployments run, and a process that serves one on a schedule.

Deployments store the entry point `trailvec.flows.schedule:retrain`. A worker imports this module before
telemetry is disabled, so it must not import MLflow eagerly. Prefect pickles a flow with the globals that its
body names, and a lazy import cannot be pickled, so flows use those only through other functions.
"""

import base64
import json
import os
import sys
import zlib
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from prefect import Flow, flow
from prefect.client.schemas.objects import ConcurrencyLimitConfig, State
from prefect.runtime import flow_run
from prefect.schedules import Cron, Schedule
from prefect.states import Completed, Failed
from prefect.types.entrypoint import EntrypointType

from trailvec.errors import SettingsError, TrailvecError, UpToDateError
from trailvec.flows.api import run_analysis, run_training
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.retry import is_transient_error
from trailvec.settings import Settings, parse_settings, read_settings_file
from trailvec.utils.environment import patch_environment
from trailvec.utils.error_redaction import redact_error_message
from trailvec.utils.redaction import redact_settings
from trailvec.utils.retry import call_with_retries
from trailvec.utils.store import Store
lazy from trailvec import ingest
lazy from trailvec.experiments.analysis import AnalysisOptions
lazy from trailvec.pipeline.cache import open_workspace
lazy from trailvec.pipeline.publishing import notify_failure
lazy from trailvec.pipeline.user_histories import import_histories

RETRY_DELAYS_SECONDS = (30, 120, 600)
"""A scheduled run is unattended, so it waits longer for a server or a disk than a task's retries do."""
MAX_PARAMETER_LENGTH = 2000
"""Characters of one setting in a deployment's parameters, whose total size Prefect limits."""
MAX_VARIABLE_LENGTH = 120_000
"""Characters of an environment variable. Linux allows 128 KiB."""
_PRIVATE_SETTINGS_VARIABLE = "TRAILVEC_PRIVATE_SETTINGS"
"""Passes secret and long settings to the runs, because Prefect stores a deployment's parameters."""
_DELIVERY_FAILED_STATE = "DeliveryFailed"
_CRON_FIELD_COUNT = 5


def _notify_failed_run(_flow: Any, run: Any, state: State[Any]) -> None:
    """Post to the webhook. Prefect also calls this for a killed process, as when memory runs out."""
    if state.name == _DELIVERY_FAILED_STATE:  # The run has already posted its delivery errors.
        return
    values = _merge_setting_values(run.parameters.get("settings"), run.parameters.get("config"))
    settings = parse_settings({name: values[name] for name in ("name", "notify") if name in values})
    notify_failure(settings, str(state.message))


def _declare_scheduled_flow[**P, R](name: str) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Return the decorator of a flow that stores no result or output, and posts its failures to `notify`."""
    hooks: list[Any] = [_notify_failed_run]
    return flow(name=name, persist_result=False, log_prints=False, on_failure=hooks, on_crashed=hooks)


@_declare_scheduled_flow("trailvec-retrain")
def retrain(settings: dict[str, Any] | None = None, config: str | None = None) -> State[Any]:
    """Train with the run's scheduled time as the cutoff. With `retrain_every`, most runs update instead.

    Args:
        settings: Settings that override those in `config`.
        config: The path of a settings file on the machine that runs the flow.

    Returns:
        The final state, named Completed, Rejected, Skipped, Failed or DeliveryFailed.
    """
    cutoff = flow_run.scheduled_start_time

    def run_once() -> tuple[Settings, TrainResult]:
        run_settings = parse_settings(
            _merge_setting_values(settings, config) | {"cutoff": cutoff.isoformat()}
        )
        return run_settings, run_training(None, run_settings, is_scheduled=True)

    def should_retry(error: Exception) -> bool:
        if is_transient := is_transient_error(error):
            _print_status(cutoff, f"failed, and will be retried. {error}")
        return is_transient

    try:
        run_settings, result = call_with_retries(run_once, RETRY_DELAYS_SECONDS, should_retry)
    except UpToDateError as error:  # If the feed has stopped, the next full training reports it.
        _print_status(cutoff, str(error))
        return Completed(name="Skipped", message=redact_error_message(error))
    except Exception as error:
        _print_status(cutoff, f"failed. {error}")
        return Failed(message=redact_error_message(error))
    findings = filter(None, [*result.reasons, result.stale, *result.delivery_faults])
    message = " ".join([f"Version {result.version} is {result.status}.", *findings])
    _print_status(cutoff, message)
    if run_settings.import_histories:
        try:
            _import_run_histories(cutoff, run_settings)
        except TrailvecError as error:
            _print_status(cutoff, f"the import of histories failed. {error}")
            return Failed(message=f"{message} Histories were not imported. {redact_error_message(error)}")
    if result.delivery_faults:
        return Failed(name=_DELIVERY_FAILED_STATE, message=message)
    return Completed(name="Rejected" if result.reasons else "Completed", message=message)


@_declare_scheduled_flow("trailvec-scheduled-analysis")
def analyze(settings: dict[str, Any], options: dict[str, Any]) -> State[Any]:
    """Analyse an experiment, and return the final state, named Completed, Failed or DeliveryFailed.

    Args:
        settings: The run's settings.
        options: The fields of `AnalysisOptions`.
    """
    start_time = flow_run.scheduled_start_time
    try:
        run_settings = parse_settings(_merge_setting_values(settings, None))
        result, errors = run_analysis([], run_settings, _parse_analysis_options(options), is_scheduled=True)
    except Exception as error:
        _print_status(start_time, f"failed. {error}")
        return Failed(message=redact_error_message(error))
    message = " ".join([result.sentence, *errors])
    _print_status(start_time, message)
    return Failed(name=_DELIVERY_FAILED_STATE, message=message) if errors else Completed(message=message)


def validate_schedule(settings: Settings, cron: str) -> None:
    """Parse the schedule and read the log once, so that an error which would fail every run is raised now.

    Args:
        settings: The settings of each run.
        cron: A cron expression.

    Raises:
        SettingsError: `cron` is invalid, or the log has no time column.
    """
    parse_schedule(settings, cron)
    unbounded_settings = settings.with_changes(lookback=None, since=None)
    with open_workspace(Store.from_settings(settings), str(uuid4()), settings.cache_limit) as workspace:
        staged_log = ingest.stage_log(settings.log, unbounded_settings, workspace.create_directory())
    if "time" not in staged_log.columns:
        raise SettingsError(
            "A scheduled run takes the events before its own time, and this log has no time column. "
            "Name one with --time, or run `trailvec train` from cron."
        )


def serve_schedule(
    scheduled_flow: Flow[..., Any],
    settings: Settings,
    cron: str,
    is_shared: bool,
    on_ready: Callable[[], None],
    **parameters: Any,
) -> None:
    """Serve a flow until the process is interrupted, which pauses the deployment.

    Args:
        scheduled_flow: `retrain` or `analyze`.
        settings: The settings of each run.
        cron: A cron expression in `settings.timezone`.
        is_shared: Whether other machines may serve the same deployment from this Prefect server.
        on_ready: Called just before serving starts.
        **parameters: The flow's parameters other than `settings`.
    """
    values = settings.model_dump(mode="json", exclude_unset=True)
    redacted_values = redact_settings(settings)
    private_values = {
        name: value
        for name, value in values.items()
        if value != redacted_values[name] or len(str(value)) > MAX_PARAMETER_LENGTH
    }
    public_values = {name: value for name, value in values.items() if name not in private_values}
    encoded_values = base64.b64encode(zlib.compress(json.dumps(private_values).encode())).decode()
    if len(encoded_values) > MAX_VARIABLE_LENGTH:
        raise SettingsError(
            "A schedule cannot list so many files. Give their directory, or a glob in quotes."
        )
    on_ready()
    with patch_environment({_PRIVATE_SETTINGS_VARIABLE: encoded_values}):
        scheduled_flow.serve(
            settings.name,
            schedule=parse_schedule(settings, cron),
            parameters={"settings": public_values, **parameters},
            limit=1,
            # The store's lock serializes this machine's runs, and unlike a lease it ends with a crash.
            global_limit=ConcurrencyLimitConfig(limit=1) if is_shared else None,
            entrypoint_type=EntrypointType.MODULE_PATH,
            print_starting_message=False,
        )


def _print_status(cutoff: datetime, message: str) -> None:
    print(f"{cutoff:%Y-%m-%d %H:%M}  {message}", file=sys.stderr)


def _merge_setting_values(parameters: dict[str, Any] | None, config_path: str | None) -> dict[str, Any]:
    """Return the settings file's values, overridden by the private settings and then by the parameters."""
    file_values = read_settings_file(Path(config_path)) if config_path else {}
    return file_values | _read_private_settings() | (parameters or {})


def _read_private_settings() -> dict[str, Any]:
    encoded_values = os.environ.get(_PRIVATE_SETTINGS_VARIABLE)
    if not encoded_values:
        return {}
    return dict(json.loads(zlib.decompress(base64.b64decode(encoded_values))))


def parse_schedule(settings: Settings, cron: str) -> Schedule:
    """Return the cron expression's schedule in `settings.timezone`, or raise SettingsError."""
    fields = cron.split()
    remedy = "Give five fields: 0 3 * * * means 03:00 every day."
    # Prefect reads seconds from a sixth field and other tools from the first, so only "every n seconds"
    # is unambiguous.
    if len(fields) > _CRON_FIELD_COUNT and fields[:-1] != ["*"] * _CRON_FIELD_COUNT:
        raise SettingsError(f"The schedule {cron!r} has {len(fields)} fields. {remedy}")
    try:
        return Cron(cron, timezone=settings.timezone)
    except ValueError:
        raise SettingsError(f"Cannot read the schedule {cron!r}. {remedy}") from None


def _import_run_histories(cutoff: datetime, settings: Settings) -> None:
    _print_status(cutoff, f"Imported {import_histories(None, settings).users:,} histories.")


def _parse_analysis_options(options: dict[str, Any]) -> AnalysisOptions:
    return AnalysisOptions(**options)
