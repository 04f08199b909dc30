"""The flow that runs one training for each of a range of cutoffs, oldest first."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from trailvec.errors import DataError, TrainingError
from trailvec.flows.adapters import FlowInput, make_flow, make_task, open_flow_workspace
from trailvec.flows.cluster import open_cluster
from trailvec.flows.train import run_training_flow
from trailvec.pipeline.cache import Workspace
from trailvec.pipeline.publishing import notify_on_failure
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.train import prefetch_training_stages
from trailvec.registry import open_registry
from trailvec.settings import Settings


@dataclass(frozen=True)
class BackfillRun:
    """The outcome of one cutoff.

    Attributes:
        cutoff: The cutoff in ISO format.
        result: The training's result, or None if it failed.
        error_message: Why it failed.
    """

    cutoff: str
    result: TrainResult | None = None
    error_message: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return this run's entry in `trailvec backfill --json`."""
        if self.result is None:
            return {
                "cutoff": self.cutoff,
                "status": "failed",
                "promoted": False,
                "reasons": [self.error_message],
            }
        return {"cutoff": self.cutoff} | vars(self.result)


@make_flow("trailvec-backfill")
def run_backfill_flow(
    flow_input: FlowInput, cutoffs: list[datetime], on_run: Callable[[BackfillRun], None]
) -> None:
    """Train once for each cutoff. A Dask cluster trains several at once, and the gate takes them in order.

    Args:
        flow_input: The log and the settings.
        cutoffs: The cutoffs, oldest first.
        on_run: Called after each training, including one that fails on its data.
    """
    if flow_input.settings.dask_scheduler:  # Its workers have other working directories.
        absolute_paths = [
            path if "://" in path else Path(path).expanduser().absolute() for path in flow_input.log
        ]
        flow_input = FlowInput(absolute_paths, flow_input.settings)
    pending_settings = [flow_input.settings.with_changes(cutoff=cutoff) for cutoff in cutoffs]
    with open_flow_workspace(flow_input.settings) as workspace:
        while pending_settings:
            batch_size = 1
            if flow_input.settings.dask_scheduler:
                batch_size = _prefetch_on_cluster(workspace, flow_input, pending_settings)
            for settings in pending_settings[:batch_size]:
                on_run(_train_to_cutoff(flow_input.log, settings))
            workspace.release_cache_entries(flow_input.settings.cache_limit)
            pending_settings = pending_settings[batch_size:]


def _train_to_cutoff(log: Any, settings: Settings) -> BackfillRun:
    cutoff = settings.model_dump(mode="json")["cutoff"]
    try:
        with notify_on_failure(settings):
            return BackfillRun(cutoff, result=run_training_flow(FlowInput(log, settings)))
    except (DataError, TrainingError) as error:
        return BackfillRun(cutoff, error_message=str(error))


def _prefetch_on_cluster(
    workspace: Workspace, flow_input: FlowInput, pending_settings: list[Settings]
) -> int:
    """Fill the cache for the next runs, one on each worker, and return how many runs that is."""
    with open_registry(flow_input.settings, create=True) as registry:
        day_decisions = registry.get_day_decisions()
    with open_cluster(flow_input.settings) as cluster:
        arguments = [{"settings": settings} for settings in pending_settings[: cluster.worker_count]]
        task = make_task("train ahead", prefetch_training_stages)
        cluster.map_task(
            task, arguments, workspace=workspace, log=flow_input.log, day_decisions=day_decisions
        )
    return len(arguments)
