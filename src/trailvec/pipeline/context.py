"""The immutable state that the stages of a run share.

`open_run` yields the run's `RunResources`. The input stages use them to find the champion, read the
catalogue and prepare the sessions, which together determine the final settings. The `RunContext` is then
created once, and every later stage reads it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from trailvec.data.memory import release_memory
from trailvec.ingest import ShardRunner
from trailvec.pipeline.cache import Workspace, is_owner_dead
from trailvec.pipeline.catalog_inputs import CatalogInputs
from trailvec.pipeline.champion import ChampionLocation
from trailvec.pipeline.precompilation import precompile_on_cold_cache
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.tracking import format_run_title
from trailvec.registry import open_registry
from trailvec.registry.runs import WORKSPACE_TAG, TrackedRun, fail_dead_runs, start_tracked_run
from trailvec.registry.versions import ModelRegistry
from trailvec.settings import Settings
from trailvec.utils.compilation_progress import show_compilation_progress


class Executor(Protocol):
    """What a pipeline needs from its orchestrator. `flows.executor` implements it with Prefect."""

    def execute[**P, R](self, name: str, stage: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `stage(*args, **kwargs)`. The call may be retried, and is recorded under `name`."""

    def get_shard_runner(self, settings: Settings) -> ShardRunner | None:
        """Return the function that sessionizes a log's shards under `settings`, or None for local threads."""

    def emit_version_event(self, result: TrainResult) -> None:
        """Report the version in `result` to the orchestrator."""


@dataclass(frozen=True)
class RunResources:
    """What a run holds open from its start to its end.

    Attributes:
        workspace: The run's scratch directory and the stage cache.
        registry: The registry of the model that the run's settings name.
        tracked_run: The run's record in MLflow.
        executor: Runs the stages.
        is_scheduled: Whether a schedule started the run.
    """

    workspace: Workspace
    registry: ModelRegistry
    tracked_run: TrackedRun
    executor: Executor
    is_scheduled: bool

    def run_stage[**P, R](self, name: str, stage: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Release the previous stage's memory, and return the result of `stage(*args, **kwargs)`.

        Args:
            name: The name under which the executor records the stage. Prefect's task names are public.
            stage: The stage function. It must be safe to call again after a transient error.
        """
        release_memory()
        return self.executor.execute(name, stage, *args, **kwargs)


@dataclass(frozen=True)
class RunContext:
    """The resolved inputs of a run that registers a version.

    Attributes:
        resources: The run's workspace, registry, MLflow run and executor.
        settings: The final settings, with inherited and automatically selected values.
        champion: The champion at the start of the run.
        catalog_inputs: The supplied or inherited catalogue and denied ids.
        title: Describes the run in its MLflow name.
        notes: Sentences on what the input stages chose, for the model's manifest.
        log_paths: The log's absolute paths and redacted URLs.
    """

    resources: RunResources
    settings: Settings
    champion: ChampionLocation
    catalog_inputs: CatalogInputs
    title: str
    notes: tuple[str, ...] = ()
    log_paths: tuple[str, ...] = ()

    @property
    def workspace(self) -> Workspace:
        return self.resources.workspace

    @property
    def registry(self) -> ModelRegistry:
        return self.resources.registry

    @property
    def tracked_run(self) -> TrackedRun:
        return self.resources.tracked_run


@contextmanager
def open_run(
    command: str, settings: Settings, workspace: Workspace, executor: Executor, is_scheduled: bool
) -> Iterator[RunResources]:
    """Start an MLflow run and yield its resources. Runs whose process has died are first marked as failed.

    Args:
        command: The command that the run executes, such as "train".
        settings: The user's settings, which locate the registry.
        workspace: The run's open workspace.
        executor: Runs the stages.
        is_scheduled: Whether a schedule started the run.
    """
    with (
        open_registry(settings, create=True) as registry,
        show_compilation_progress(),
        precompile_on_cold_cache(settings.thread_count),
    ):
        fail_dead_runs(registry, partial(is_owner_dead, workspace.store))
        tags = {
            WORKSPACE_TAG: workspace.owner_id,
            "command": command,
            "mlflow.source.name": f"trailvec {command}",
        }
        run_name = f"{command} {format_run_title(settings)}" if command in ("train", "tune") else command
        with start_tracked_run(registry, run_name, tags) as tracked_run:
            yield RunResources(workspace, registry, tracked_run, executor, is_scheduled)
