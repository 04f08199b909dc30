"""Bind the listening socket, and run the worker processes under uvicorn."""

import gc
import multiprocessing
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import override

import uvicorn
from fastapi import FastAPI
from threadpoolctl import threadpool_limits
from uvicorn.supervisors import Multiprocess

from trailvec.errors import SettingsError, StoreError
from trailvec.model import Model
from trailvec.serving.access import TOKEN_VARIABLE, is_loopback
from trailvec.serving.app import create_app
from trailvec.serving.polling import EXPIRY_INTERVAL_SECONDS, POLL_SECONDS, start_periodic_thread
from trailvec.serving.protocol import HeaderLimitProtocol
from trailvec.serving.reloading import ModelLocator, ModelReloader
from trailvec.serving.served_models import ServedModels
from trailvec.serving.state_client import StateClient
from trailvec.settings import Settings
from trailvec.state import StateStore
from trailvec.utils.environment import patch_environment

STATE_POLL_SECONDS = 0.25
"""The interval at which each worker checks the unavailable items, and whether the state store is back."""
_STARTUP_TIMEOUT_SECONDS = 600
"""A worker may have to compile its kernels and derive a large model's tables."""
_KEEP_ALIVE_TIMEOUT_SECONDS = 75
"""Longer than proxies keep idle connections, so that they never send a request into a closing one."""
_SHUTDOWN_TIMEOUT_SECONDS = 10
"""How long requests in progress may take to finish after SIGTERM."""
_HEALTH_CHECK_TIMEOUT_SECONDS = 60
"""How long a worker may be unresponsive, as while it loads a model, before uvicorn replaces it."""
_GIL_SWITCH_SECONDS = 0.0001
"""A small request releases the GIL in many NumPy calls, and waits this long each time while a thread runs
a heavy request. Python's default is 5 ms. It has no effect while only one thread runs."""
_GC_THRESHOLD = 20_000
"""Allocations that start a collection. A batch's results stay below it, and reference counting frees them."""
_MLFLOW_RETRIES_VARIABLE = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
_LOGGING_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"timed": {"format": "%(asctime)s %(message)s", "datefmt": "%Y-%m-%d %H:%M:%S"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "timed"}},
    "loggers": {
        "trailvec.serving": {"handlers": ["stderr"], "level": "INFO", "propagate": False},
        "uvicorn": {"handlers": ["stderr"], "level": "ERROR", "propagate": False},
    },
}


def run_server(
    references: Mapping[str, str],
    settings: Settings,
    *,
    host: str,
    port: int,
    worker_count: int,
    max_queue: int,
    token: str | None,
    on_ready: Callable[[str], None],
) -> str:
    """Serve until SIGINT or SIGTERM, finish the requests in progress, and return the server's URL.

    Args:
        references: By model name, a version number, or an alias or directory that is reloaded when it
            changes. The first model is the default.
        settings: Locates the registry and the state store.
        host: The address to bind.
        port: The port to bind. 0 selects a free one.
        worker_count: The number of processes. A single worker runs in this process.
        max_queue: The number of single queries that may wait in each worker.
        token: The bearer token that requests must send. It is required unless host is loopback.
        on_ready: Called with the URL once every worker accepts requests.
    """
    validate_host_and_token(host, token)
    StateStore(settings)  # A malformed state_url raises one error here, instead of one in each worker.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    has_subprocesses = worker_count > 1
    with (
        _bind_socket(host, port) as listener,
        tempfile.TemporaryDirectory(prefix="trailvec-serve-", ignore_cleanup_errors=True) as shared_directory,
        patch_environment(_build_worker_environment(shared_directory, has_subprocesses)),
    ):
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        locators = _locate_models(references, settings, Path(shared_directory), has_subprocesses)
        config = uvicorn.Config(
            partial(_start_worker, locators, token, max_queue),
            factory=True,
            workers=worker_count,
            http=HeaderLimitProtocol,
            ws="none",
            lifespan="on",
            log_config=_LOGGING_CONFIG,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
            timeout_worker_healthcheck=_HEALTH_CHECK_TIMEOUT_SECONDS,
        )
        if has_subprocesses:
            # A corrupt model then raises one error here, instead of one in each worker.
            for locator in locators:
                Model.open(locator.last_good_directory)
            _WorkerSupervisor(config, listener, partial(on_ready, url)).run()
        else:
            with suppress(KeyboardInterrupt):
                _InProcessServer(config, partial(on_ready, url)).run([listener])
    return url


def validate_host_and_token(host: str, token: str | None) -> None:
    """Raise a SettingsError if the token is malformed, or is missing for a host other than loopback.

    Args:
        host: The address to bind.
        token: The bearer token, or None.
    """
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise SettingsError("The token must be one word of printable ASCII characters.")
    if token is None and not is_loopback(host):
        raise SettingsError(
            f"Other machines could reach {host!r}, so it needs a token. Set {TOKEN_VARIABLE}, or give "
            "--token-file."
        )


def _locate_models(
    references: Mapping[str, str], settings: Settings, shared_directory: Path, is_shared: bool
) -> list[ModelLocator]:
    """Return a locator for each model, with the directory that its reference names now as the last good."""
    locators = []
    for index, (name, reference) in enumerate(references.items()):
        model_settings = settings.with_changes(name=name)
        locator = ModelLocator(reference, model_settings, shared_directory / f"model-{index}", is_shared)
        locator.record_last_good(locator.resolve_directory())
        locators.append(locator)
    return locators


def _build_worker_environment(shared_directory: str, has_subprocesses: bool) -> dict[str, str]:
    # The next poll is the retry. MLflow's own retries would back off for longer than a reload may take.
    variables = {_MLFLOW_RETRIES_VARIABLE: os.environ.get(_MLFLOW_RETRIES_VARIABLE, "1")}
    if has_subprocesses:
        variables["PROMETHEUS_MULTIPROC_DIR"] = shared_directory
    return variables


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a socket that does not listen yet, so that connections are refused until a worker is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        cause = str(getattr(error, "strerror", error)).rstrip(".")
        raise SettingsError(
            f"Cannot listen on port {port} of {host}: {cause}. See --port and --host."
        ) from None
    return listener


class _InProcessServer(uvicorn.Server):
    """A single worker, which calls on_ready once it accepts requests."""

    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()


class _WorkerSupervisor(Multiprocess):
    """The parent of several workers, which calls on_ready once all of them accept requests."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        super().__init__(config, [listener])
        self._on_ready = on_ready

    @override
    def init_processes(self) -> None:
        super().init_processes()
        if all(
            worker.wait_until_ready(_STARTUP_TIMEOUT_SECONDS, self.should_exit) for worker in self.processes
        ):
            self._on_ready()
        elif not self.should_exit.is_set():
            self.terminate_all()
            self.join_all()
            raise StoreError("A worker could not start. Its error is above.")


def _start_worker(locators: Sequence[ModelLocator], token: str | None, max_queue: int) -> FastAPI:
    """Load the models, tune this process for serving, start polling, and return the application."""
    models = ServedModels({locator.settings.name: ModelReloader(locator) for locator in locators})
    threadpool_limits(1)  # On products this small, BLAS's threads spin for longer than they compute.
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    state = StateClient(StateStore(locators[0].settings))
    app = create_app(models, state, token, max_queue, locators)
    gc.set_threshold(_GC_THRESHOLD)
    gc.freeze()  # A collection that scanned the libraries' objects would stall requests for 100 ms.
    # Each has its own thread, because loading a model or scanning the store can take many seconds.
    start_periodic_thread(partial(_poll_models, models), POLL_SECONDS)
    start_periodic_thread(state.refresh_unavailable, STATE_POLL_SECONDS)
    start_periodic_thread(state.delete_expired, EXPIRY_INTERVAL_SECONDS)
    return app


def _poll_models(models: ServedModels) -> None:
    """Reload each model that has changed. Stop the worker if its parent has died, to release the port."""
    parent = multiprocessing.parent_process()
    if parent is None or parent.is_alive():
        models.reload_if_changed()
    else:
        signal.raise_signal(signal.SIGTERM)
