"""Model servers as child processes on free loopback ports, for tests and benchmarks."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from trailvec.utils.environment import NO_TELEMETRY_VARIABLES
from trailvec.utils.ports import find_free_port

BIN_DIRECTORY = Path(sys.executable).parent
STARTUP_TIMEOUT_SECONDS = 300
"""Long enough for a server to compile its kernels on a busy machine."""


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    log: Path


def start_trailvec_server(*flags, python=(sys.executable,), **variables):
    """Return a context manager that runs `trailvec serve` with these flags and environment variables."""
    command = [*python, "-m", "trailvec", "serve", "--port", 0, *flags]
    return _run_server(command, r"Serving at (http://[^,]+),", variables)


def start_mlflow_server(model_uri, *flags, programs=BIN_DIRECTORY, **variables):
    """Return a context manager that runs `mlflow models serve` from the bin directory `programs`."""
    command = ["mlflow", "models", "serve", "-m", model_uri, "--env-manager", "local"]
    command += ["-p", find_free_port(0, 0), *flags]
    search_path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    ready_pattern = r"(?s)(?=.*startup complete).*running on (http://\S+)"
    return _run_server(command, ready_pattern, variables | {"PATH": search_path})


@contextmanager
def _run_server(command, ready_pattern, variables):
    """Yield a Server once its output matches `ready_pattern`, whose first group is the URL."""
    environment = os.environ | NO_TELEMETRY_VARIABLES | variables
    arguments = [str(argument) for argument in command]
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log")
        with log_path.open("w") as log:
            process = subprocess.Popen(
                arguments, env=environment, cwd=directory, stdout=log, stderr=log, process_group=0
            )
        with process:
            try:
                yield Server(_wait_for_url(process, log_path, ready_pattern), process, log_path)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)


def _wait_for_url(process, log_path, ready_pattern):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while not (match := re.search(ready_pattern, log_path.read_text())):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"The server did not start:\n{log_path.read_text()}")
        time.sleep(0.1)
    return match[1]
