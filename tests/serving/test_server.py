"""Startup, shutdown, authentication and worker processes of `trailvec serve`."""

import json
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import mlflow
import psutil
import pytest
import synthetic_models
from commands import run_command, wait_until
from model_server import start_trailvec_server
from prometheus_client.parser import text_string_to_metric_families

from trailvec.errors import SettingsError
from trailvec.registry import open_registry
from trailvec.serving.server import validate_host_and_token
from trailvec.settings import parse_settings

SESSION = ["boots-0", "nothing", "socks-1"]
TOKEN = "sesame"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(autouse=True)
def restored_sigterm_handler():
    """`serve` installs a handler, and some tests run it in this process."""
    original_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, original_handler)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "shop.example", "127.0.0.1.example"])
def test_non_loopback_host_needs_a_token(host, monkeypatch):
    monkeypatch.delenv("TRAILVEC_TOKEN", raising=False)
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("Validation must precede binding."))
    assert "needs a token" in run_command("serve", "--host", host, status=2)
    with pytest.raises(SettingsError, match="one word"):
        validate_host_and_token(host, "")
    validate_host_and_token(host, TOKEN)


def test_startup_failure_reports_its_cause(model_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        occupied_port = listener.getsockname()[1]
        error = run_command("serve", "--model", model_directory, "--port", occupied_port, status=2)
    assert "Cannot listen" in error
    assert "no models" in run_command("serve", "--store", tmp_path, "--port", 0, status=2)
    assert "--workers cannot be" in run_command("serve", "--workers", 0, status=2)
    assert "Cannot read the token" in run_command("serve", "--token-file", tmp_path / "none", status=2)


def test_server_imports_no_training_library_and_exits_cleanly(model_directory):
    flags = ["--model", model_directory, "--workers", 1, "--json"]
    with start_trailvec_server(*flags, PYTHONPROFILEIMPORTTIME="1") as server:
        httpx.post(f"{server.url}/recommend", json={"items": SESSION}).raise_for_status()
        server.process.terminate()
        assert server.process.wait(60) == 0
        log_lines = server.log.read_text().splitlines()
    imported_modules = {line.rpartition("|")[2].strip() for line in log_lines}
    assert imported_modules & {"prefect", "duckdb", "mlflow", "lightgbm", "uvicorn"} == {"uvicorn"}
    assert json.dumps({"url": server.url}) in log_lines


@contextmanager
def send_continuous_requests(url):
    """Send requests on three connections while the block runs, and yield the growing list of responses."""
    responses = []
    stop_event = threading.Event()

    def send_requests():
        with httpx.Client(base_url=url, headers=AUTH_HEADERS, timeout=60) as client:
            while not stop_event.wait(0.02):
                responses.append(client.post("/recommend", json={"items": SESSION}))

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(send_requests) for _ in range(3)]
        try:
            yield responses
        finally:
            stop_event.set()
    for future in futures:
        future.result()


def register_versions(mlflow_client, base_model, directory):
    """Register versions 1 to 3 with different vectors, and return each one's expected results for SESSION."""
    mlflow_client.create_registered_model("items")
    expected_results = {}
    for version in (1, 2, 3):
        input_vectors = synthetic_models.generate_clustered_vectors(120, 16, 6, seed=10 + version)
        model = replace(base_model, input_vectors=input_vectors)
        synthetic_models.with_metadata(model, model_version=version).save(directory / str(version))
        mlflow_client.create_model_version("items", (directory / str(version)).as_uri())
        expected_results[version] = [result.to_dict() for result in model.recommend([SESSION])[0]]
    return expected_results


def fetch_success_count(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", headers=AUTH_HEADERS).text)
    (count,) = (
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == "trailvec_requests_total"
        and sample.labels == {"path": "/recommend", "status": "200"}
    )
    return count


def list_mapped_arrays(process):
    return {mapping.path for mapping in process.memory_maps() if ".npy" in mapping.path}


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_two_workers_reload_through_corruption_and_outage_without_a_failed_request(plain_model, tmp_path):
    store = tmp_path / "store"
    with open_registry(parse_settings({"store": store}), create=True) as registry:
        mlflow_client = mlflow.MlflowClient(registry.uri, registry.uri)
    expected_results = register_versions(mlflow_client, plain_model, tmp_path)
    corrupt_file = tmp_path / "3" / "input_vectors.npy"
    backup_file = shutil.copy(corrupt_file, tmp_path)
    corrupt_file.write_bytes(corrupt_file.read_bytes()[:-4] + b"oops")

    def promote_version(version):
        mlflow_client.set_registered_model_alias("items", "champion", str(version))

    def fetch_health(headers=AUTH_HEADERS):
        return httpx.get(f"{server.url}/health", headers=headers, timeout=60).json()

    def wait_for_both_workers(log_text):
        wait_until(lambda: server.log.read_text().count(log_text) == 2)

    promote_version(1)
    with start_trailvec_server("--store", store, "--workers", 2, TRAILVEC_TOKEN=TOKEN) as server:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer é".encode()}):
            assert httpx.post(f"{server.url}/similar", json={}, headers=headers).status_code == 401
        assert httpx.get(f"{server.url}/metrics").status_code == 401
        document = httpx.get(f"{server.url}/openapi.json").json()
        assert document["paths"]["/similar"]["post"]["security"] == [{"token": []}]

        with send_continuous_requests(server.url) as responses:
            wait_until(lambda: responses)
            promote_version(2)
            wait_for_both_workers("Now serving version 2.")

            promote_version(3)
            wait_for_both_workers("Keeping version 2.")
            assert "is corrupt" in fetch_health()["problem"]
            assert fetch_health({}) == {"status": "ok", "version": 2, "problem": "Send the token to see it."}

            (store / "mlflow.db").rename(store / "moved.db")
            wait_for_both_workers("There are no models")
            assert fetch_health()["version"] == 2

            shutil.copy(backup_file, corrupt_file)
            (store / "moved.db").rename(store / "mlflow.db")
            wait_for_both_workers("Now serving version 3.")
            wait_until(lambda: responses[-1].json()["version"] == 3)
        bodies = [response.raise_for_status().json() for response in responses]
        assert {body["version"] for body in bodies} == {1, 2, 3}
        assert all(body["results"] == expected_results[body["version"]] for body in bodies)
        assert fetch_success_count(server.url) == len(bodies)

        children = psutil.Process(server.process.pid).children()
        if sys.platform == "linux":
            first_worker_paths, second_worker_paths = filter(None, map(list_mapped_arrays, children))
            assert first_worker_paths == second_worker_paths
            assert {Path(path).name for path in first_worker_paths} >= {"input_vectors.npy", "keys.npy"}
            assert not any(str(tmp_path / "1") in path for path in first_worker_paths)
        server.process.kill()
        wait_until(lambda: all(map(has_exited, children)))
