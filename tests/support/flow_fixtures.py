"""Fixtures for tests that run flows: servers, the simulated log, and a store with a champion."""

import os
import pickle
import shutil
import subprocess
import sys

import httpx
import psutil
import pytest
from commands import (
    DAY_COUNT,
    EVENTS_PER_DAY,
    ITEM_COUNT,
    SILENT_PYTHON,
    get_day,
    open_test_registry,
    start_process,
    train,
    wait_until,
)
from inline_flows import build_once, bypass_prefect, share_builds, share_wheel

from trailvec.simulation import write_log
from trailvec.utils.environment import use_library_environment
from trailvec.utils.ports import find_free_port


def isolate_environment(monkeypatch, working_directory):
    """Change the working directory, unset the servers' variables, and disable MLflow's retry delays."""
    monkeypatch.chdir(working_directory)
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL"):
        monkeypatch.delenv(name, raising=False)
    for name in ("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER"):
        monkeypatch.setenv(name, "0")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run every test in its own directory."""
    isolate_environment(monkeypatch, tmp_path)
    with use_library_environment():
        yield


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory that all workers of this test session share."""
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    directory = session_directory / "shared-builds"
    directory.mkdir(exist_ok=True)
    return directory


@pytest.fixture(scope="session")
def prefect_store(tmp_path_factory):
    """The store that holds the database of the server at prefect_url."""
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture(scope="session")
def prefect_url(prefect_store):
    """The API URL of one Prefect server, for all real flows except those that test starting a server."""
    command = [sys.executable, "-m", "trailvec.flows.server", prefect_store, "0", "ephemeral"]
    with use_library_environment():
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with server:
        yield server.stdout.readline().strip()


@pytest.fixture(scope="session")
def tracking_directory(tmp_path_factory):
    """The directory of the database and the artifacts of the server at tracking_url."""
    return tmp_path_factory.mktemp("team")


@pytest.fixture(scope="session")
def tracking_url(tracking_directory):
    """The URL of one MLflow tracking server. Each test must use a model name of its own."""
    port = find_free_port(0, 0)
    url = f"http://127.0.0.1:{port}"
    with open_test_registry(store=tracking_directory, create=True) as registry:
        flags = ["--backend-store-uri", registry.uri, "--artifacts-destination", tracking_directory / "files"]
    flags += ["--workers", 1, "--host", "127.0.0.1", "--port", port]
    program = [*SILENT_PYTHON, "-m", "mlflow", "server"]
    with start_process(*flags, program=program, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as server:
        try:
            wait_until(lambda: _is_healthy(url), timeout_seconds=300)
            yield url
        finally:
            for child in psutil.Process(server.pid).children(recursive=True):
                child.kill()


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", timeout=60).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def flow_engine(request, isolated, monkeypatch, shared_directory):
    """Run flows on the Prefect server in a test marked `real_flows`, and else as inline_flows describes."""
    share_wheel(monkeypatch, shared_directory)
    if request.node.get_closest_marker("real_flows"):
        monkeypatch.setenv("PREFECT_API_URL", request.getfixturevalue("prefect_url"))
    else:
        bypass_prefect(monkeypatch)
        share_builds(monkeypatch, shared_directory)


@pytest.fixture(scope="session")
def simulated_log(shared_directory):
    """A directory with a Parquet file for each of the simulated shop's DAY_COUNT days."""

    def write_shop_log(directory):
        write_log(directory, events=DAY_COUNT * EVENTS_PER_DAY, items=ITEM_COUNT, days=DAY_COUNT)

    return build_once(shared_directory / "log", write_shop_log)


@pytest.fixture
def daily_log(simulated_log, flow_engine, tmp_path_factory, monkeypatch):
    """Change to a directory that holds only a copy of simulated_log, as log/.

    The path is the same for all tests of a worker, because MLflow compiles its SQL once per database path.
    """
    directory = tmp_path_factory.getbasetemp() / "shop"
    if directory.exists():
        shutil.rmtree(directory)
    shutil.copytree(simulated_log, directory / "log")
    monkeypatch.chdir(directory)


@pytest.fixture(scope="session")
def first_run(simulated_log, shared_directory):
    """A directory with a store whose version 1 was trained on days 1 to 15, and that run's pickled result."""

    def train_first_version(directory):
        with pytest.MonkeyPatch.context() as patch:
            isolate_environment(patch, directory)
            bypass_prefect(patch)
            share_builds(patch, shared_directory)
            share_wheel(patch, shared_directory)
            shutil.copytree(simulated_log, "log")
            (directory / "result.pickle").write_bytes(pickle.dumps(train(cutoff=get_day(16))))

    return build_once(shared_directory / "first-run", train_first_version)


@pytest.fixture
def champion(daily_log, first_run):
    """Copy first_run's store beside log/, and return that run's TrainResult."""
    shutil.copytree(first_run / ".trailvec", ".trailvec")
    return pickle.loads((first_run / "result.pickle").read_bytes())
