"""MLflow's UI on the store, through its own `mlflow server` command."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import httpx

from trailvec.errors import StoreError
from trailvec.registry import local_database
from trailvec.registry.connection import MlflowConnection
from trailvec.registry.runs_view import save_runs_view
from trailvec.utils.ports import find_free_port
from trailvec.utils.redaction import redact_urls

VIEW_PAGE_PATH = "/trailvec"
VIEW_VARIABLE = "TRAILVEC_RUNS_VIEW"
"""The environment variable that passes the view to `ui_app`."""
TOKEN_VARIABLE = "TRAILVEC_UI_TOKEN"
"""The one that passes the token that writes require."""
_DEFAULT_PORT = 5000
_POLL_INTERVAL_SECONDS = 0.2
# Kills its process group, which holds the server and its workers, when the server exits or stdin closes.
# The operating system closes stdin however the parent process dies.
_SUPERVISOR_SCRIPT = """
import os, signal, subprocess, sys, threading
def kill_group_after(wait):
    wait()
    os.killpg(0, signal.SIGKILL)
threading.Thread(target=kill_group_after, args=[sys.stdin.read]).start()
server = subprocess.Popen([sys.executable, "-m", "mlflow", *sys.argv[1:]], stdin=subprocess.DEVNULL)
kill_group_after(server.wait)
"""


def serve_ui(
    connection: MlflowConnection, port: int | None, metrics: Sequence[str], on_ready: Callable[[str], None]
) -> str:
    """Serve the UI on loopback until interrupted, and return the URL of the model's runs table.

    A tracking server has its own UI, so for one this returns at once.

    Args:
        connection: The model's connection.
        port: The port to listen on. By default 5000, or any free port if that is taken.
        metrics: The metrics that the runs table shows.
        on_ready: Called with the URL once it can be opened.
    """
    view = save_runs_view(connection, metrics)
    if connection.uri.startswith("http"):
        url = f"{redact_urls(connection.uri).rstrip('/')}/{view.shared_page}"
        on_ready(url)
        return url
    port = find_free_port(port, _DEFAULT_PORT)
    tracking_uri = connection.client.tracking_uri
    registry_uri = local_database.get_registry_uri(connection.store)
    token = secrets.token_urlsafe()
    # These are not passed as flags, which would show a database's password to every local user.
    variables = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri,
        "MLFLOW_REGISTRY_STORE_URI": tracking_uri if registry_uri == connection.uri else registry_uri,
        "MLFLOW_DEFAULT_ARTIFACT_ROOT": (connection.store.root / "artifacts").as_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        VIEW_VARIABLE: json.dumps([view.experiment_id, view.state]),
        TOKEN_VARIABLE: token,
    }
    flags = ["server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    flags += ["--app-name", "trailvec"]
    url = f"http://127.0.0.1:{port}{VIEW_PAGE_PATH}?token={token}{view.page}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryFile() as server_log,
        subprocess.Popen(
            [sys.executable, "-c", _SUPERVISOR_SCRIPT, *flags],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=server_log,
            stderr=server_log,
            start_new_session=True,
        ) as server,
    ):
        while server.poll() is None and not _is_healthy(port):
            time.sleep(_POLL_INTERVAL_SECONDS)
        if server.poll() is None:
            on_ready(url)
            server.wait()
        server_log.seek(0)
        last_line = server_log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise StoreError(f"MLflow's server stopped: {redact_urls(last_line) or 'it was killed'}")
    return url


def _is_healthy(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False
