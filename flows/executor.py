"""Run a pipeline's stages as Prefect tasks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from prefect.events import emit_event

from trailvec.flows.adapters import FlowInput, make_task, open_flow_workspace, run_task
from trailvec.flows.cluster import sessionize_on_cluster
from trailvec.ingest import ShardRunner
from trailvec.pipeline.context import Executor, RunResources, open_run
from trailvec.pipeline.result import TrainResult
from trailvec.settings import Settings

_EVENT_PAYLOAD_FIELDS = ("version", "champion", "reasons", "rejected_days", "run_id")


class PrefectExecutor(Executor):
    """Runs each stage as a task of the current flow, and shards on Dask if `dask_scheduler` is set."""

    def execute[**P, R](self, name: str, stage: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `stage(*args, **kwargs)`, run as the task `name` and retried after a transient error."""
        return run_task(make_task(name, stage), *args, **kwargs)

    def get_shard_runner(self, settings: Settings) -> ShardRunner | None:
        """Return the Dask shard runner if `settings.dask_scheduler` is set, and else None."""
        return sessionize_on_cluster if settings.dask_scheduler else None

    def emit_version_event(self, result: TrainResult) -> None:
        """Emit `trailvec.version.STATUS` for `result`, on which Prefect automations can trigger."""
        emit_event(
            f"trailvec.version.{result.status}",
            {"prefect.resource.id": f"trailvec.model.{result.name}", "prefect.resource.name": result.name},
            payload={name: result[name] for name in _EVENT_PAYLOAD_FIELDS},
        )


@contextmanager
def open_flow_run(command: str, flow_input: FlowInput, lock_model: bool = False) -> Iterator[RunResources]:
    """Yield the resources of the current flow run.

    Args:
        command: The command that the run executes, such as "train".
        flow_input: The flow's argument.
        lock_model: Whether to wait for other runs of the same model, as one that registers a version must.
    """
    settings = flow_input.settings
    with ExitStack() as stack:
        workspace = stack.enter_context(open_flow_workspace(settings))
        if lock_model:
            stack.enter_context(workspace.store.acquire_model_lock(settings.name))
        yield stack.enter_context(
            open_run(command, settings, workspace, PrefectExecutor(), flow_input.is_scheduled)
        )
