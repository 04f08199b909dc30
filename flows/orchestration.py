"""Connect to a Prefect server for one flow, and leave the host program's logging and environment unchanged.

Prefect is imported only inside `connect_prefect`, after its telemetry has been disabled.
"""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module

from trailvec.errors import StoreError, TrailvecError
from trailvec.flows.credentials import ensure_auth_string
from trailvec.registry import local_database
from trailvec.settings import Settings
from trailvec.utils.environment import (
    get_child_environment,
    limit_garbage_collection,
    patch_environment,
    use_library_environment,
)
from trailvec.utils.error_redaction import redact_error_message
from trailvec.utils.redaction import redact_urls
from trailvec.utils.store import Store

DRAIN_TIMEOUT_SECONDS = 10
"""How long to wait for each of Prefect's background workers to send its queue."""
_LATE_IMPORTS = ("fastapi", "mlflow.store.tracking.sqlalchemy_store", "mlflow.store.db.utils")
"""Prefect and MLflow import these within a flow. Importing them earlier overlaps the server's start."""


@contextmanager
def connect_prefect(
    settings: Settings, flow_module: str, *, full_server_port: int | None = None, is_scheduled: bool = False
) -> Iterator[str]:
    """Make a Prefect server current for the block, and yield its API's URL.

    The server is that of an enclosing flow, else the one at PREFECT_API_URL, else a new one for the store.

    Args:
        settings: Locates the store.
        flow_module: The module of `trailvec.flows` to import while a new server starts, to save time.
        full_server_port: If set, a new server listens on this port, and has a UI and a scheduler.
        is_scheduled: Whether the enclosing flow is trailvec's own `retrain`, which redacts errors itself.

    Raises:
        StoreError: The server does not start or respond.
    """
    store = Store.from_settings(settings)
    enclosing_url = _find_enclosing_flow_url()
    is_in_host_flow = enclosing_url is not None and not is_scheduled
    with (
        _redact_errors_from_host_flow() if is_in_host_flow else nullcontext(),
        store.translate_errors(),
        use_library_environment(),
        limit_garbage_collection(),
        ExitStack() as stack,
    ):
        external_url = enclosing_url or os.environ.get("PREFECT_API_URL")
        wait_for_url = None if external_url else stack.enter_context(_start_server(store, full_server_port))
        _import_prefect()
        import_module(f"trailvec.flows.{flow_module}")
        if wait_for_url and local_database.is_in_use(store):
            for module in _LATE_IMPORTS:
                import_module(module)

        import httpx
        from prefect.settings import temporary_settings

        api_url = wait_for_url() if wait_for_url else str(external_url)
        stack.enter_context(_suppress_console_logs())
        stack.enter_context(
            temporary_settings({"api.url": api_url, "cloud.enable_orchestration_telemetry": False})
        )
        if external_url:
            _check_server_health(api_url)
        else:
            stack.enter_context(temporary_settings({"api.auth_string": ensure_auth_string(store)}))
            stack.enter_context(_exclude_loopback_from_proxy())
        stack.callback(_drain_workers)
        try:
            yield api_url
        except httpx.HTTPError as error:
            cause = redact_urls(str(error) or repr(error))
            raise store.build_error(f"use Prefect at {redact_urls(api_url)}", cause) from error


@contextmanager
def _redact_errors_from_host_flow() -> Iterator[None]:
    """Redact an error, since Prefect stores any that leaves the host's flow. stderr gets the full message."""
    try:
        yield
    except TrailvecError as error:
        sys.stderr.write(f"trailvec: {error}\n")  # With log_prints, a flow sends print's output to Prefect.
        raise type(error)(redact_error_message(error)) from None


def _find_enclosing_flow_url() -> str | None:
    """Return the API URL of the flow that is calling trailvec, or None outside a flow."""
    if "prefect.context" not in sys.modules:
        return None
    from prefect.context import FlowRunContext

    context = FlowRunContext.get()
    return str(context.client.api_url).rstrip("/") if context else None


@contextmanager
def _start_server(store: Store, full_server_port: int | None) -> Iterator[Callable[[], str]]:
    """Start the store's server in a child process, and yield a function that waits for its URL."""
    mode = "ephemeral" if full_server_port is None else "full"
    port = str(full_server_port or 0)
    variables = {"PREFECT_SERVER_API_AUTH_STRING": ensure_auth_string(store)}
    with (
        tempfile.TemporaryFile() as stderr_file,
        subprocess.Popen(
            [sys.executable, "-m", "trailvec.flows.server", str(store.root), port, mode],
            cwd=store.ensure_directory("prefect"),  # Prefect reads settings files in its working directory.
            env=get_child_environment() | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
            start_new_session=True,  # The server must outlive a Ctrl-C for long enough to record it.
        ) as process,
    ):

        def wait_for_url() -> str:
            assert process.stdout is not None
            if line := process.stdout.readline():
                return line.decode().strip()
            stderr_file.seek(0)
            cause = _find_failure_cause(stderr_file.read().decode(errors="replace"))
            raise store.build_error(f"start Prefect's server in {store.root / 'prefect'}", cause)

        yield wait_for_url


def _find_failure_cause(stderr_text: str) -> str:
    """Return the line of a failed server's output that best explains the failure."""
    lines = stderr_text.splitlines()
    error_lines = [line for line in lines if "Error" in line]
    return (error_lines or lines or ["it was killed"])[-1]


def _import_prefect() -> None:
    """Import Prefect without letting it close the host's log handlers or reconfigure the root logger."""
    if "prefect.main" in sys.modules:
        return
    root_logger = logging.getLogger()
    host_handlers, host_level = root_logger.handlers[:], root_logger.level
    # Configuring logging closes every handler in this list.
    handler_references = logging._handlerList  # type: ignore[attr-defined]
    host_references = handler_references[:]
    handler_references.clear()
    try:
        import_module("prefect.main")
    finally:
        handler_references.extend(host_references)
    if not host_handlers:
        logging.getLogger("prefect").handlers += root_logger.handlers
    root_logger.handlers, root_logger.level = host_handlers, host_level


@contextmanager
def _suppress_console_logs() -> Iterator[None]:
    """Keep Prefect's log lines and tracebacks off the console. They still reach its server."""
    loggers = [logging.getLogger(name) for name in ("prefect", "prefect._internal")]
    previous_states = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [logging.NullHandler()], False
    try:
        yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, previous_states, strict=True):
            logger.handlers, logger.propagate = handlers, propagate


def _exclude_loopback_from_proxy() -> AbstractContextManager[None]:
    """Add 127.0.0.1 to no_proxy, since an HTTP proxy cannot reach this machine's loopback interface."""
    excluded_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return patch_environment({"no_proxy": f"{excluded_hosts},127.0.0.1" if excluded_hosts else "127.0.0.1"})


def _check_server_health(api_url: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise StoreError(
                f"Cannot use Prefect at {redact_urls(api_url)}: the server does not respond. "
                "Start it, or correct PREFECT_API_URL."
            ) from error


def _drain_workers() -> None:
    """Send the queued logs and events, which include task states, before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # In a thread with a running event loop, as in a notebook, drain_all only returns a coroutine.
    with ThreadPoolExecutor(1) as executor:
        for worker in (EventsWorker, APILogWorker):
            executor.submit(worker.drain_all, DRAIN_TIMEOUT_SECONDS).result()
