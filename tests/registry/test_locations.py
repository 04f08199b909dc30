"""A moved or copied store uses its own files, also under MLflow's tools."""

import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import mlflow.cli
import pytest
import synthetic_models
from commands import open_test_registry, run_json_command
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import trailvec
from trailvec.registry import local_database, open_registry
from trailvec.registry.runs import start_tracked_run
from trailvec.registry.version_storage import add_version
from trailvec.settings import parse_settings
from trailvec.utils.hashing import hash_directory

COPIED_STORE = "the copy's 100% #1"
"""A directory name that needs escaping in SQL and in a URI."""


def execute_sql(store, statement, *parameters):
    with closing(sqlite3.connect(Path(store, "mlflow.db"))) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def get_database_uri(store):
    return local_database.to_sqlite_uri(Path(store, "mlflow.db").resolve())


def create_client(store):
    return MlflowClient(get_database_uri(store), get_database_uri(store))


def collect_garbage(store):
    uri = get_database_uri(store)
    mlflow.cli.gc(["--backend-store-uri", uri, "--tracking-uri", uri], standalone_mode=False)
    mlflow.set_tracking_uri(None)


def delete_everything(store):
    client = create_client(store)
    client.delete_registered_model("items")
    client.delete_experiment(client.get_experiment_by_name("trailvec-items").experiment_id)
    collect_garbage(store)


def register_model(**settings):
    """Register a small model without training, and return its version number."""
    with (
        open_registry(parse_settings(settings), create=True) as registry,
        start_tracked_run(registry, "run", {}) as run,
    ):
        run.log_json("ledger.json", {})
        return add_version(
            registry, run.id, synthetic_models.build_special_ids_model(), {}, {}, "", Path("scratch")
        ).number


@pytest.fixture
def original_store(isolated):
    """A store as release 0.3.0 left it: absolute locations that name it, and no triggers."""
    with tarfile.open(Path(__file__).with_name("format_2.tar.xz")) as archive:
        archive.extractall(filter="data")
    store = Path(".trailvec").resolve()
    for table, column in (
        ("experiments", "artifact_location"),
        ("runs", "artifact_uri"),
        ("logged_models", "artifact_location"),
        ("model_versions", "source"),
        ("model_versions", "storage_location"),
    ):
        statement = f"update {table} set {column} = replace({column}, 'file:///tmp/shop/.trailvec', ?)"
        execute_sql(store, statement, store.as_uri())
    return store


parametrize_open_store = pytest.mark.parametrize(
    "open_store",
    [lambda store: run_json_command("versions", "--store", store), lambda store: trailvec.load(store=store)],
    ids=["registry", "query"],
)


@parametrize_open_store
def test_gc_on_an_opened_copy_deletes_only_the_copys_files(original_store, open_store):
    digest = hash_directory(original_store / "artifacts")
    shutil.copytree(original_store, COPIED_STORE)
    open_store(COPIED_STORE)
    assert list(Path(COPIED_STORE).rglob("input_vectors.npy"))
    delete_everything(COPIED_STORE)
    assert not list(Path(COPIED_STORE, "artifacts").rglob("input_vectors.npy"))
    assert hash_directory(original_store / "artifacts") == digest


@parametrize_open_store
def test_an_unopened_copy_refuses_every_deletion(original_store, open_store):
    open_store(original_store)
    digest = hash_directory(original_store / "artifacts")
    shutil.copytree(original_store, COPIED_STORE)
    client = create_client(COPIED_STORE)
    version = client.get_model_version("items", "1")
    for delete, *arguments in (
        (client.delete_run, version.run_id),
        (client.delete_logged_model, version.tags["model_id"]),
        (client.delete_experiment, client.get_run(version.run_id).info.experiment_id),
        (client.delete_model_version, "items", "1"),
        (client.delete_registered_model, "items"),
    ):
        with pytest.raises(MlflowException, match="Run `trailvec versions"):
            delete(*arguments)
    collect_garbage(COPIED_STORE)
    assert hash_directory(original_store / "artifacts") == digest
    run_json_command("versions", "--store", COPIED_STORE)
    delete_everything(COPIED_STORE)
    assert hash_directory(original_store / "artifacts") == digest
    delete_everything(original_store)
    assert not list((original_store / "artifacts").rglob("input_vectors.npy"))


def test_a_new_store_protects_its_copies():
    register_model()
    shutil.copytree(".trailvec", COPIED_STORE)
    with pytest.raises(MlflowException, match="moved or copied"):
        delete_everything(COPIED_STORE)


def test_mlflow_finds_the_models_of_a_moved_store(original_store):
    original_store.rename("moved")
    assert register_model(store="moved") == 4
    client = create_client("moved")
    for version in ("1", "4"):
        assert client.get_model_version_download_uri("items", version).startswith(
            Path("moved").resolve().as_uri()
        )
    assert len(client.search_experiments(filter_string="name LIKE 'trailvec-%'")) == 1
    assert not original_store.exists()


def test_a_query_at_a_second_mount_point_changes_no_location(original_store):
    run_json_command("versions")
    original_store.rename("mounted")
    before = Path("mounted/mlflow.db").read_bytes()
    assert trailvec.load(store="mounted").metadata.model_version == 3
    assert Path("mounted/mlflow.db").read_bytes() == before


def test_locations_do_not_change_while_a_command_uses_them(original_store):
    with open_test_registry():
        original_store.rename("mounted")
        assert len(run_json_command("versions", "--store", "mounted")) == 3
        assert execute_sql("mounted", "select root from trailvec_store") == [(original_store.as_uri(),)]


def test_an_artifact_root_named_artifacts_is_not_a_moved_store():
    assert register_model(artifact_root="team/artifacts") == 1
    shutil.copytree(".trailvec", COPIED_STORE)
    for store in (".trailvec", COPIED_STORE):
        with open_test_registry(store=store) as registry:
            assert registry.fetch_model_directory(registry.resolve_version("1")).is_relative_to(
                Path("team/artifacts").resolve()
            )
        assert trailvec.load(1, store=store).items == synthetic_models.SPECIAL_IDS


def test_a_remote_location_is_downloaded(original_store, monkeypatch):
    source = shutil.copytree(next(original_store.glob("artifacts/items/models/*/artifacts")), "bucket")
    expected_digest = trailvec.load("bucket").digest()
    execute_sql(original_store, "update model_versions set storage_location = 's3://bucket/items/artifacts'")
    requested_uris = []

    def download_artifacts(uri, dst_path, **_):
        requested_uris.append(uri)
        return shutil.copytree(source, dst_path)

    monkeypatch.setattr("trailvec.registry.connection.download_artifacts", download_artifacts)
    assert trailvec.load().digest() == expected_digest
    assert requested_uris == ["s3://bucket/items/artifacts"]


def test_a_copy_deletes_only_its_own_files_under_artifact_root():
    def list_models():
        return set(Path("team").rglob("input_vectors.npy"))

    for _ in range(2):
        register_model(artifact_root="team")
    original_models = list_models()
    shutil.copytree(".trailvec", COPIED_STORE)
    with pytest.raises(MlflowException, match="moved or copied"):
        delete_everything(COPIED_STORE)
    for _ in range(2):
        register_model(artifact_root="team", store=COPIED_STORE)

    result = run_json_command("prune", "--keep", 1, "--store", COPIED_STORE)
    assert (result["deleted"], len(result["undeleted_files"])) == ([3, 2, 1], 2)
    with pytest.raises(MlflowException, match="prune --adopt"):
        delete_everything(COPIED_STORE)
    assert len(list_models()) == 3
    assert original_models < list_models()


def test_a_moved_store_prunes_its_files_under_artifact_root_after_adopting_them():
    for _ in range(2):
        register_model(artifact_root="team")
    Path(".trailvec").rename("moved")
    result = run_json_command("prune", "--keep", 1, "--store", "moved", "--adopt")
    assert (result["deleted"], result["undeleted_files"]) == ([1], [])
    assert len(list(Path("team").rglob("input_vectors.npy"))) == 1
