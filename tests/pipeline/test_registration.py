"""Registration under interruptions, lost responses and retries, for each kind of MLflow backend."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from commands import (
    FAST_SETTINGS,
    get_day,
    list_runs,
    open_test_registry,
    run_command,
    run_json_command,
    train,
)
lazy import mlflow
lazy from alembic.script import ScriptDirectory
lazy from mlflow.cli import gc as collect_mlflow_garbage
lazy from mlflow.exceptions import MlflowException
lazy from mlflow.store import db_migrations
lazy from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

import trailvec
from trailvec.flows import api
from trailvec.registry.loading import resolve_model_directory
from trailvec.settings import parse_settings
from trailvec.utils.filesystem import list_files_recursively
lazy from trailvec.flows import schedule
lazy from trailvec.pipeline import release

WRITE_METHOD_PREFIXES = ("create_", "set_", "log_", "update_", "delete_", "finalize_")
DROP_RESPONSE = object()
"""Tells the proxy to forward a request, and then to close the connection without a response."""
CHAMPION, FORMER_CHAMPION = ("promoted", ["champion"]), ("promoted", [])


def list_statuses(name="items"):
    """Return (gate status, aliases) for each version of a model, oldest first."""
    return [(version["gate"], version["aliases"]) for version in run_json_command("versions", "--name", name)]


class SimulatedKill(BaseException):
    """Like a signal, it passes through every `except Exception`."""


class InterruptingClient:
    """Wraps an MlflowClient, and raises SimulatedKill after the first write of each kind."""

    def __init__(self, client, seen_writes):
        self._client = client
        self._seen_writes = seen_writes

    def __getattr__(self, name):
        def call_method(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            # Each tag of each version counts as a kind of its own.
            write_key = (name, *arguments[1:-1]) if name.endswith("_tag") else (name,)
            if name.startswith(WRITE_METHOD_PREFIXES) and write_key not in self._seen_writes:
                self._seen_writes.add(write_key)
                raise SimulatedKill
            return result

        return call_method


@pytest.fixture(
    params=[
        pytest.param(None, id="store"),
        pytest.param("tracking_url", id="server", marks=pytest.mark.xdist_group("servers")),
        pytest.param("postgres_url", id="postgres"),
    ]
)
def mlflow_backend(request, daily_log, monkeypatch):
    """Use the store's own database, a tracking server or PostgreSQL."""
    if request.param:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", request.getfixturevalue(request.param))


def test_tags_are_consistent_after_every_write_and_retries_register_one_version(mlflow_backend, monkeypatch):
    train(name="steps", cutoff=get_day(16), evaluate=False)
    register_candidate = release.register_candidate
    seen_writes = set()
    consistent_states = (
        [CHAMPION],
        [CHAMPION, ("passed", [])],
        [FORMER_CHAMPION, ("passed", ["champion"])],
        [FORMER_CHAMPION, CHAMPION],
    )

    def register_until_complete(context, *arguments):
        client = context.registry.client
        context.registry.client = InterruptingClient(client, seen_writes)
        while True:
            with suppress(SimulatedKill):
                result = register_candidate(context, *arguments)
                context.registry.client = client
                return result
            assert list_statuses("steps") in consistent_states

    monkeypatch.setattr(release, "register_candidate", register_until_complete)
    result = train(name="steps", cutoff=get_day(17), evaluate=False)
    assert {("create_model_version",), ("set_registered_model_alias",)} < seen_writes
    assert (result.version, result.promoted) == (2, True)
    assert "over version 1" in result.decision
    assert list_statuses("steps") == [FORMER_CHAMPION, CHAMPION]
    with open_test_registry(name="steps") as registry:
        assert registry.client.get_model_version("steps", "2").description.count("Promoted over") == 1
        assert len(registry.client.get_metric_history(result.run_id, "loss")) == FAST_SETTINGS["epochs"]
        assert registry.list_former_champions() == [1]


class ProxyHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        failure = self.server.choose_failure(self.command, self.path, body)
        if isinstance(failure, int):
            response = httpx.Response(failure, text="busy")
        else:
            headers = {"Content-Type": self.headers.get("Content-Type", "application/json")}
            response = self.server.upstream.request(self.command, self.path, content=body, headers=headers)
        if failure is not DROP_RESPONSE:
            self.send_response_only(response.status_code)
            self.send_header("Content-Length", str(len(response.content)))
            self.end_headers()
            self.wfile.write(response.content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request


@pytest.fixture
def proxy(tracking_url, monkeypatch):
    """A proxy for the tracking server, at MLFLOW_TRACKING_URI.

    The test sets `choose_failure(method, path, body)`, which returns an HTTP status, DROP_RESPONSE or None.
    """
    with (
        httpx.Client(base_url=tracking_url, timeout=60) as upstream,
        ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server,
    ):
        server.upstream = upstream
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.fixture
def task_retries(monkeypatch):
    """Let Prefect retry a task without delay."""
    monkeypatch.setattr("trailvec.flows.adapters.TASK_RETRY_DELAYS_SECONDS", (0, 0))


@pytest.mark.real_flows
def test_registration_survives_a_lost_response_to_every_write(daily_log, proxy, task_retries):
    seen_requests = set()

    def drop_first_response(method, path, body):
        # Two attempts to create something differ in their timestamps and ids.
        is_creation = path.endswith(("/create", "logged-models"))
        request_key = (method, path) if is_creation else (method, path, body)
        is_first = request_key not in seen_requests
        seen_requests.add(request_key)
        return DROP_RESPONSE if method != "GET" and is_first else None

    proxy.choose_failure = drop_first_response
    first, second = (train(name="lost", cutoff=get_day(number), evaluate=False) for number in (16, 17))
    assert list_statuses("lost") == [FORMER_CHAMPION, CHAMPION]
    assert [run.info.status for run in list_runs(name="lost")] == ["FINISHED"] * 2
    with open_test_registry(name="lost") as registry:
        assert len(registry.client.search_logged_models([registry.experiment_id])) == 2
    other_store_settings = parse_settings({"name": "lost", "store": "other"})
    for result in (first, second):
        model_directory = resolve_model_directory(result.version, other_store_settings)
        manifest = json.loads(Path(model_directory, "manifest.json").read_text())
        assert manifest["model_version"] == result.version
    assert run_json_command("rollback", "--name", "lost") == {"champion": first.version}


@pytest.mark.real_flows
def test_registration_retries_after_gateway_errors(daily_log, proxy, task_retries, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    endpoints = ("runs/create", "log-batch", "model-versions/create", "alias")
    pending_statuses = {endpoint: [502, 503] for endpoint in endpoints}

    def pop_status(method, path, body):
        for endpoint, statuses in pending_statuses.items():
            if statuses and path.endswith(endpoint):
                return statuses.pop()
        return None

    proxy.choose_failure = pop_status
    assert train(name="busy", evaluate=False).promoted
    assert not any(pending_statuses.values())
    assert list_statuses("busy") == [CHAMPION]


def test_retried_scheduled_run_registers_its_cutoff_once(champion, monkeypatch):
    pending_errors = [ConnectionResetError()]
    run_training_flow = api.run_training_flow

    def fail_after_registering(flow_input):
        result = run_training_flow(flow_input)
        if pending_errors:
            Path(f"log/{get_day(2)}.parquet").unlink()
            raise pending_errors.pop()
        return result

    monkeypatch.setattr(api, "run_training_flow", fail_after_registering)
    monkeypatch.setattr(schedule, "RETRY_DELAYS_SECONDS", (0,))
    scheduled_time = datetime(2025, 3, 17, tzinfo=UTC)
    monkeypatch.setenv("PREFECT__RUNTIME__FLOW_RUN__SCHEDULED_START_TIME", str(scheduled_time))
    state = schedule.retrain.fn(FAST_SETTINGS | {"log": "log"})
    assert state.message == "Version 2 is promoted."
    assert not pending_errors
    assert list_statuses() == [FORMER_CHAMPION, CHAMPION]


def test_stores_of_one_database_share_artifacts_and_never_replace_an_unreachable_champion(
    daily_log, postgres_url, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", postgres_url)
    assert any("set artifact_root" in note for note in train(store="one", evaluate=False).notes)
    Path("one").rename("moved")
    assert "Cannot reach version 1" in run_command("train", "log", "--dim", 1, "--store", "two", status=2)
    assert list_statuses() == [CHAMPION]
    assert not Path("one").exists()

    first = train(store="moved", artifact_root="team", name="shared", evaluate=False)
    shutil.rmtree("moved")
    assert trailvec.load(store="two", name="shared").digest() == first.digest
    assert "drift" in train(store="two", name="shared", evaluate=False).metrics


def test_artifacts_of_a_shared_sqlite_database_are_stored_beside_it(champion, monkeypatch):
    team_directory = Path("team").resolve()
    team_directory.mkdir()
    shutil.copy(".trailvec/mlflow.db", team_directory / "team.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{team_directory / 'team.db'}")
    result = train(name="team", store="one", evaluate=False)
    assert Path(result.model_dir).is_relative_to(team_directory)
    assert "tokens.npy" not in [path.name for path in list_files_recursively(team_directory)]


def test_versions_are_registered_at_the_registry_uri(daily_log, tracking_url, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_url)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{Path('models.db').resolve()}")
    with open_test_registry(name="separate", store="first") as registry:
        assert registry.list_versions() == []
    result = train(name="separate", evaluate=False)
    assert trailvec.load(name="separate", store="other").digest() == result.digest
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    assert "No model is named" in run_command("versions", "--name", "separate", status=2)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    assert "not supported" in run_command("versions", status=2)


def test_corrupt_download_of_the_champion_is_fetched_again(daily_log, tracking_url, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_url)
    first = train(name="download", evaluate=False)
    Path(first.model_dir, "input_vectors.npy").write_bytes(b"corrupt")
    assert "drift" in train(name="download", evaluate=False).metrics


def test_corrupt_snapshot_is_never_read_and_the_next_version_repairs_it(champion):
    (tokens_path,) = Path(".trailvec/snapshots").glob("*/tokens.npy")
    tokens_path.write_bytes(tokens_path.read_bytes()[:-4] + b"\x01" * 4)
    assert "are corrupt" in run_command("explain", "SKU-0000001", "SKU-0000002")
    for command in ("compare", "reproduce"):
        assert "are corrupt" in run_command(command, status=2)
    train(cutoff=get_day(16))
    assert run_json_command("reproduce", 1)["identical"]


def test_training_continues_after_mlflow_gc_removed_the_champions_run(champion):
    with open_test_registry() as registry:
        registry.client.delete_run(champion.run_id)
    flags = ["--backend-store-uri", registry.uri, "--tracking-uri", registry.uri]
    collect_mlflow_garbage(flags, standalone_mode=False)
    mlflow.set_tracking_uri(None)
    assert not list_runs()
    assert train(cutoff=get_day(17)).promoted
    assert train(cutoff=get_day(18)).promoted
    assert run_json_command("prune", "--keep", 0)["deleted"] == [1]


def test_deleted_store_is_recreated_in_the_same_process(champion):
    assert len(run_json_command("versions")) == 1
    shutil.rmtree(".trailvec")
    assert train(evaluate=False).version == 1


def copy_store_with_revision(store, revision):
    """Copy .trailvec to `store`, and mark the copy's database as being at this Alembic revision."""
    shutil.copytree(".trailvec", store)
    with closing(sqlite3.connect(f"{store}/mlflow.db")) as connection, connection:
        connection.execute("update alembic_version set version_num = ?", [revision])


def test_older_database_is_migrated_and_newer_database_is_rejected(champion):
    def skip_migration(**_):
        """The tables are already as the migration would leave them."""

    scripts = ScriptDirectory(db_migrations.__path__[0])
    copy_store_with_revision("older", scripts.get_revision(scripts.get_current_head()).down_revision)
    with pytest.MonkeyPatch.context() as patch:
        constant_property = property(lambda _: skip_migration, lambda *_: None)
        patch.setattr("alembic.runtime.migration.RevisionStep.migration_fn", constant_property, raising=False)
        assert len(run_json_command("versions", "--store", "older")) == 1
    copy_store_with_revision("newer", "0123456789ab")
    assert "Upgrade MLflow" in run_command("versions", "--store", "newer", status=2)


def test_prune_reports_files_that_it_cannot_delete_and_retries_them(champion):
    def raise_not_implemented(*_):
        raise MlflowException("Not implemented yet")

    for _ in range(2):
        train(evaluate=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalArtifactRepository, "delete_artifacts", raise_not_implemented)
        outcome = run_json_command("prune", "--keep", 0)
    assert outcome["deleted"] == [1]
    assert outcome["undeleted_files"]
    assert not run_json_command("prune")["undeleted_files"]
    assert len(list(Path(".trailvec/artifacts").glob("*/models/*/artifacts"))) == 2
