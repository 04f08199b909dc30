"""Declare Prefect flows and tasks that store no user data, and open the workspace of a flow run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any
from uuid import UUID

from prefect import Flow, Task, get_client
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Crashed
from prefect.utilities.annotations import opaque

from trailvec.ingest.readers.log_reader import to_paths
from trailvec.pipeline.cache import Workspace, clear_dead_workspaces, open_workspace
from trailvec.pipeline.retry import is_transient_error
from trailvec.settings import Settings
from trailvec.utils.error_redaction import redact_error_message
from trailvec.utils.redaction import redact_settings
from trailvec.utils.store import Store

TASK_RETRY_DELAYS_SECONDS = (1, 4)
"""The delay before each retry of a task that raised a transient error."""
MAX_DISPLAYED_LOG_PATHS = 20
"""Prefect limits the size of a flow's parameters, and a log may have thousands of files."""


class FlowInput:
    """A flow's log and settings.

    It is not a dataclass, so that Prefect neither traverses nor stores a table or a credential inside it.

    Args:
        log: Paths, globs, URLs or a table in memory. With no path, `settings.log` is used.
        settings: The user's settings.
        is_scheduled: Whether a schedule started the flow.
    """

    def __init__(self, log: Any, settings: Settings, is_scheduled: bool = False) -> None:
        paths = to_paths(log)
        if paths is not None:
            log = [str(path) for path in paths or settings.log]
            settings = settings.with_changes(log=log)
        self.log = log
        self.settings = settings
        self.is_scheduled = is_scheduled

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Yield the explicitly set, redacted settings, which Prefect shows as the run's parameters."""
        values = redact_settings(self.settings)
        hidden_count = len(values["log"]) - MAX_DISPLAYED_LOG_PATHS
        if hidden_count > 0:
            values["log"][MAX_DISPLAYED_LOG_PATHS:] = [f"and {hidden_count:,} more"]
        for name, value in values.items():
            if name in self.settings.model_fields_set:
                yield name, value


class RedactedError(Exception):
    """Replaces an error while Prefect handles it: Prefect stores messages, and ours may quote a row.

    Attributes:
        error: The original error.
    """

    error: Exception


def make_task[**P, R](name: str, function: Callable[P, R], is_retried: bool = True) -> Task[P, R]:
    """Return a Prefect task that stores neither its result nor an unredacted error.

    Prefect's cache is off, because it hashes a path and not the file. The workspace caches stages instead.

    Args:
        name: The task's name in Prefect.
        function: What the task runs.
        is_retried: Whether to retry it after a transient error.
    """
    return Task(
        _redact_exceptions(function),
        name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(TASK_RETRY_DELAYS_SECONDS) if is_retried else 0,
        retry_delay_seconds=list(TASK_RETRY_DELAYS_SECONDS),
        retry_condition_fn=_has_transient_error,
        log_prints=False,
    )


def run_task[**P, R](task: Task[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Run `task`, from `make_task`, in this thread. Return its result, or raise its original error."""
    # Prefect would otherwise traverse every argument, including each id of a long `denied` list.
    opaque_args = [opaque(value) for value in args]
    opaque_kwargs = {name: opaque(value) for name, value in kwargs.items()}
    result: R = _call_unredacted(task, *opaque_args, **opaque_kwargs)
    return result


def make_flow[**P, R](name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that runs a function as the Prefect flow `name`.

    The caller gets the function's original error, and Prefect stores only a redacted message.
    """

    def wrap_in_flow(function: Callable[P, R]) -> Callable[P, R]:
        flow = Flow(
            _redact_exceptions(function),
            name=name,
            validate_parameters=False,
            persist_result=False,
            log_prints=False,
        )
        return partial(_call_unredacted, flow)

    return wrap_in_flow


@contextmanager
def open_flow_workspace(settings: Settings) -> Iterator[Workspace]:
    """Yield the current flow run's workspace in `settings.store`, after cleaning up after killed runs."""
    store = Store.from_settings(settings)
    dead_run_ids = clear_dead_workspaces(store)
    with open_workspace(store, str(flow_run.id), settings.cache_limit) as workspace:
        if dead_run_ids:
            _mark_crashed(dead_run_ids)
        yield workspace


def _redact_exceptions[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return the function with any error that it raises wrapped in a RedactedError."""

    @wraps(function)
    def call_redacted(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except RedactedError:
            raise
        except Exception as error:
            redacted_error = RedactedError(redact_error_message(error))
            redacted_error.error = error
        raise redacted_error  # Outside the handler, it has no __context__ for Prefect to print.

    return call_redacted


def _call_unredacted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a flow or a task, and raise the original error in place of a RedactedError."""
    try:
        return function(*args, **kwargs)
    except RedactedError as redacted_error:
        error = redacted_error.error
    raise error


def _has_transient_error(_task: Any, _task_run: Any, state: Any) -> bool:
    return is_transient_error(getattr(state.result(raise_on_failure=False), "error", None))


def _mark_crashed(flow_run_ids: list[str]) -> None:
    """Set the state of each unfinished flow run to Crashed."""
    with get_client(sync_client=True) as client:
        for run_id in flow_run_ids:
            with suppress(ObjectNotFound, ValueError):  # The run belongs to another server.
                state = client.read_flow_run(UUID(run_id)).state
                if state and not state.is_final():
                    client.set_flow_run_state(UUID(run_id), Crashed(message="The process died."), force=True)
