"""A model as an MLflow pyfunc, in Python and behind a real `mlflow models serve`."""

import os
import shutil
import subprocess
import sys
import zipfile

import mlflow
import pandas as pd
import pyarrow as pa
import pytest
import requests
import synthetic_models
from model_server import start_mlflow_server
from synthetic_models import SPECIAL_IDS

from trailvec.model import Model
from trailvec.model.finalization import finalize_model
from trailvec.registry.pyfunc import add_mlflow_files
from trailvec.settings import Settings


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served") / "model"
    catalog = pa.table({"id": [*SPECIAL_IDS, "new"], "side": ["left", "right"] * 6})
    finalize_model(synthetic_models.build_special_ids_model(), Settings(), catalog).save(directory)
    add_mlflow_files(directory)
    return directory


@pytest.fixture(scope="module")
def url(directory):
    tracking_uri = f"sqlite:///{directory.parent}/mlflow.db"
    client = mlflow.MlflowClient(tracking_uri, tracking_uri)
    client.create_registered_model("items")
    model_version = client.create_model_version("items", directory.as_uri())
    client.set_registered_model_alias("items", "champion", model_version.version)
    with start_mlflow_server("models:/items@champion", MLFLOW_TRACKING_URI=tracking_uri) as server:
        yield f"{server.url}/invocations"


def post_queries(url, queries, **params):
    records = [{"items": query} for query in queries]
    return requests.post(url, json={"dataframe_records": records, "params": params})


def to_records(ranked_lists):
    return [
        {
            "items": [result.item for result in results],
            "scores": [result.score for result in results],
            "sources": [result.source for result in results],
        }
        for results in ranked_lists
    ]


def test_predict_matches_the_model(directory):
    predictions = mlflow.pyfunc.load_model(directory).predict(
        pd.DataFrame({"items": [["007"], ["new"]]}), {"k": 3}
    )
    assert predictions.to_dict("records") == to_records(
        Model.open(directory).similar_batch(["007", "new"], 3)
    )


def test_signature_keeps_the_defaults_that_stored_models_hold(directory):
    params = mlflow.models.Model.load(directory).signature.params.params
    assert {param.name: param.default for param in params} == {
        "mode": "similar",
        "k": 10,
        "allowed": [""],
        **{name: [] for name in ("denied", "where", "within", "cap", "boost")},
        **dict.fromkeys(("same", "different", "active_within", "unknown", "score", "relation"), ""),
        "min_score": -1e30,
        "min_events": -1,
        "offset": -1,
        "stored_denied": True,
        "exclude_seen": False,
        "blend": True,
        "exact": False,
    }


def test_special_ids_are_unchanged_over_http(url, directory):
    predictions = post_queries(url, [[item_id] for item_id in SPECIAL_IDS], k=20).json()["predictions"]
    assert predictions == to_records(Model.open(directory).similar_batch(SPECIAL_IDS, 20))


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({}, {}),
        ({"allowed": ["007", "7", "#5"], "denied": ["7"]}, {"allowed": ["007", "#5"]}),
        ({"allowed": []}, {"allowed": []}),
        ({"where": ["side=left"], "exclude_seen": True}, {"where": {"side": "left"}, "exclude_seen": True}),
        ({"same": "side", "unknown": "skip"}, {"same": "side", "unknown": "skip"}),
    ],
)
def test_recommend_with_filters_matches_the_model_over_http(url, directory, params, options):
    sessions = [["007", "nothing", "a b"], ["new"], []]
    predictions = post_queries(url, sessions, mode="recommend", k=4, **params).json()["predictions"]
    assert predictions == to_records(Model.open(directory).recommend(sessions, 4, **options))


@pytest.mark.parametrize(
    ("queries", "params", "expected_error"),
    [
        ([["nothing"]], {}, "Unknown item 'nothing'"),
        ([["007", "7"]], {}, "exactly one id"),
        ([["007"]], {"mode": "nearest"}, "mode cannot be"),
        ([["007"]], {"k": 0}, "k cannot be 0"),
        ([["007"]], {"k": "many"}, "many"),
        ([["007"]], {"same": "size"}, "no attribute 'size'"),
        ([["007"]], {"where": ["left"]}, "attribute=value"),
        ([["007"]], {"allowed": "7"}, "allowed"),
        (["007"], {}, "list"),
        ([None], {}, "items"),
    ],
)
def test_invalid_request_gets_400_with_its_cause(url, queries, params, expected_error):
    response = post_queries(url, queries, **params)
    assert response.status_code == 400
    assert expected_error in response.json()["message"]


def test_requirements_name_trailvec_only_as_the_bundled_wheel(directory, tmp_path):
    requirements = (directory / "requirements.txt").read_text().split()
    (wheel_requirement,) = (requirement for requirement in requirements if "trailvec" in requirement)
    assert wheel_requirement.startswith("./")
    moved_directory = shutil.copytree(directory, tmp_path / "moved")
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(moved_directory / wheel_requirement) as wheel:
        wheel.extractall(site_directory)
        assert "trailvec/schemas/__init__.py" in wheel.namelist()
    script = "import trailvec; print(trailvec.__file__, len(trailvec.Model.open('.').similar('007')))"
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=moved_directory, env=environment, text=True
    )
    assert output.split() == [str(site_directory / "trailvec" / "__init__.py"), "10"]


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        ({"dataframe_records": [{"items": ["007"]}], "params": {"deneid": ["7"]}}, "Unknown param 'deneid'"),
        ({"dataframe_records": [{"items": ["007"], "denied": ["7"]}]}, "Unknown column 'denied'"),
        ({"dataframe_records": [{"items": ["007"]}], "denied": ["7"]}, "Unknown key 'denied'"),
        ({"inputs": [{"items": ["007"], "denied": ["7"]}]}, "Unknown column 'denied'"),
        ({"items": ["007"], "deneid": ["7"]}, "Unknown key 'items'"),
    ],
)
def test_unknown_name_is_rejected_over_http(url, body, expected_error):
    response = requests.post(url, json=body)
    assert response.status_code == 400
    assert expected_error in response.json()["message"]


def test_unknown_param_is_rejected_in_python_only_for_trailvec_models(directory):
    model = mlflow.pyfunc.load_model(directory)
    frame = pd.DataFrame({"items": [["007"]]})
    with pytest.raises(mlflow.MlflowException, match="Unknown param 'deneid'"):
        model.predict(frame, {"deneid": ["7"]})
    model.metadata.flavors["python_function"]["loader_module"] = "another_library"
    assert len(model.predict(frame, {"deneid": ["7"]})) == 1
