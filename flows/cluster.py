"""Run tasks on a Dask cluster. Its workers must see the log and the store at the same paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import Task

from trailvec import ingest
from trailvec.errors import SettingsError, StoreError
from trailvec.flows.adapters import make_task
from trailvec.ingest import StagedLog
from trailvec.settings import Settings
from trailvec.utils.environment import disable_telemetry

CONNECT_TIMEOUT_SECONDS = 15
"""How long to wait for the scheduler, and then for its first worker."""
MIN_SHARDS_PER_WORKER = 2
"""More than one, so that a worker which finishes early can take another shard."""


class DaskCluster:
    """A connection to a Dask scheduler.

    Args:
        runner: A started `DaskTaskRunner`.
    """

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.worker_count = len(runner.client.nthreads())

    def map_task(
        self, task: Task[..., Any], arguments: list[dict[str, Any]], **shared_arguments: Any
    ) -> list[Any]:
        """Return the results of parallel calls of a task, in order. Dask reassigns a dead worker's calls.

        Args:
            task: A task from `make_task`.
            arguments: The keyword arguments of each call.
            **shared_arguments: Further keyword arguments of every call.
        """
        futures = [
            self.runner.submit(task, call_arguments | shared_arguments) for call_arguments in arguments
        ]
        return [future.result() for future in futures]


@contextmanager
def open_cluster(settings: Settings) -> Iterator[DaskCluster]:
    """Yield a connection to `settings.dask_scheduler`, once it has a worker.

    Raises:
        SettingsError: The dask extra is not installed.
        StoreError: The scheduler is unreachable or has no worker.
    """
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise SettingsError(
            "dask_scheduler needs trailvec's dask extra. Install it, or unset dask_scheduler."
        ) from None
    client_options = {"timeout": CONNECT_TIMEOUT_SECONDS, "set_as_default": False}
    with DaskTaskRunner(address=settings.dask_scheduler, client_kwargs=client_options) as runner:
        try:
            runner.client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
        except OSError, ValueError:
            raise StoreError(
                f"No Dask scheduler with a worker responds at {settings.dask_scheduler}. "
                "Start them, or correct dask_scheduler."
            ) from None
        runner.client.run(disable_telemetry, on_error="ignore")
        yield DaskCluster(runner)


def sessionize_on_cluster(staged_log: StagedLog, settings: Settings) -> int:
    """Sessionize every shard of a log on the cluster, and return the shard count. This is a `ShardRunner`.

    Args:
        staged_log: The log's normalized events on disk.
        settings: The session settings and `dask_scheduler`.
    """
    with open_cluster(settings) as cluster:
        min_shards = MIN_SHARDS_PER_WORKER * cluster.worker_count
        shard_count = ingest.choose_shard_count(staged_log, settings, min_shards=min_shards)
        cluster.map_task(
            make_task("find sessions", _sessionize_shard),
            [{"shard_index": shard_index} for shard_index in range(shard_count)],
            staged_log=staged_log,
            settings=settings,
            shard_count=shard_count,
        )
    return shard_count


def _sessionize_shard(staged_log: StagedLog, settings: Settings, shard_index: int, shard_count: int) -> None:
    ingest.sessionize_shard(staged_log, settings, shard_index, shard_count)
