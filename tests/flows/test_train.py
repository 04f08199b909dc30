"""The training flow: what it records, its errors, its stage cache, and its effect on a host program."""

import json
import shlex
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from commands import (
    DAY_COUNT,
    EVENTS_PER_DAY,
    FAST_FLAGS,
    get_day,
    list_runs,
    list_task_names,
    open_test_registry,
    rewrite_day,
    run_command,
    run_json_command,
    start_process,
    train,
    wait_until,
)
from synthetic_models import get_ids
lazy import mlflow
lazy import pandas as pd
lazy import polars as pl

import trailvec
from trailvec.settings import Settings


def count_written_pairs():
    (pairs_path,) = Path(".trailvec").rglob("pairs.parquet")
    return pq.read_metadata(pairs_path).num_rows


def test_run_is_recorded_in_mlflow_and_its_model_loads_as_pyfunc(champion, monkeypatch):
    (run,) = list_runs()
    manifest = json.loads(Path(champion.model_dir, "manifest.json").read_text())
    assert (champion.version, champion["promoted"], run.info.status) == (1, True, "FINISHED")
    hit_rate = champion.metrics["hit_rate_at_20"]
    assert run.info.run_name == f"v1 promoted HR {hit_rate:.1%} dim=16 epochs=3 similar to 2025-03-16"
    assert run.data.params.keys() == {*Settings.model_fields, "data_digest"} - {"promote"}
    assert manifest["settings"].keys() == Settings.model_fields.keys()
    assert manifest["model_version"] == 1
    metrics = run.data.metrics
    dropped_count = sum(count for name, count in metrics.items() if name.startswith("dropped_"))
    assert metrics["rows"] == metrics["events"] + dropped_count == DAY_COUNT * EVENTS_PER_DAY
    assert manifest["data_digest"].startswith(run.inputs.dataset_inputs[0].dataset.digest)
    with open_test_registry() as registry:
        loss_curve = registry.client.get_metric_history(run.info.run_id, "loss")
        artifacts = registry.client.list_artifacts(run.info.run_id)
    assert [point.step for point in loss_curve] == [1, 2, 3]
    assert "report.html" in [artifact.path for artifact in artifacts]

    model = trailvec.load("models:/items@champion")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", registry.uri)
    pyfunc_model = mlflow.pyfunc.load_model(champion.model_uri)
    predictions = pyfunc_model.predict(pd.DataFrame({"items": [model.items[:1]]}))
    assert list(predictions["items"][0]) == get_ids(model.similar(model.items[0]))
    assert model.digest() == champion.digest


@pytest.mark.real_flows
def test_stages_are_prefect_tasks_and_pairs_can_be_written(daily_log):
    result = train(write_pairs=True, evaluate=False)
    (run,) = list_runs()
    expected_tasks = {"prepare sessions", "generate pairs", "train", "gate", "register"}
    wait_until(lambda: list_task_names(run, "COMPLETED") >= expected_tasks)
    assert count_written_pairs() == result.metrics["pairs"]


def test_early_stop_is_recorded_and_applies_to_pairs_and_reproduction(daily_log):
    # At this learning rate, no round changes a list.
    settings = {"task": "similar", "dim": 8, "learning_rate": 1e-7, "score": "input", "max_cases": 100}
    result = trailvec.train("log", early_stopping=True, write_pairs=True, **settings)
    (run,) = list_runs()
    metadata = trailvec.load(result.model_dir).metadata
    assert run.data.metrics["validation_stopped_after"] == len(metadata.loss) == 2
    assert int(run.data.params["epochs"]) == metadata.settings["epochs"] < 20
    assert "after 2 epochs" in " ".join(result.choices)
    assert count_written_pairs() == result.metrics["pairs"]
    assert run_json_command("reproduce", "1")["identical"]


def test_demo_keeps_the_champion_and_prints_a_working_query(champion, monkeypatch):
    monkeypatch.setattr("trailvec.flows.api.DEMO_EVENT_COUNT", 4000)
    Path("trailvec.toml").write_text('item = "a column of the user\'s log"')
    output = run_command("demo", *FAST_FLAGS)
    query_arguments = shlex.split(output.splitlines()[-1].partition("trailvec ")[2])
    assert len(run_json_command(*query_arguments)) == 10
    assert trailvec.load().digest() == champion.digest


@pytest.mark.real_flows
def test_tables_in_memory_match_their_files_in_a_store_with_special_characters(daily_log):
    expected_digest = train(evaluate=False).digest
    table = pq.read_table("log")
    store = "another 100% störe?#"
    for index, frame in enumerate((table, table.to_pandas(), pl.from_arrow(table))):
        result = train(frame, evaluate=False, store=store, name=f"m{index}")
        assert (result.digest, result.version) == (expected_digest, 1)
    assert trailvec.load(1, store=store, name="m2").digest() == expected_digest


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        pytest.param(["--item", "sku"], "sku", marks=pytest.mark.real_flows),
        (["--cutoff", "2001-01-01"], "cutoff"),
        (["--session-gap", "1s", "--where", "user_id like 'u00000%'"], "pair"),
        pytest.param(["--learning-rate", "1000"], "diverged", marks=pytest.mark.real_flows),
        (["--dim", "2048", "--memory-limit", "1MB"], "needs about"),
        (["--catalog", "absent.csv"], "absent.csv"),
    ],
)
def test_failed_run_prints_one_line_and_registers_nothing(champion, flags, expected_text):
    message = run_command("train", "log", *FAST_FLAGS, *flags, status=2)
    assert expected_text in message
    assert message.count("\n") == 1
    assert [version["version"] for version in run_json_command("versions")] == [1]
    assert list_runs()[-1].info.status == "FAILED"


HOST_SCRIPT = """
import gc, logging, os, sys

from commands import get_day, train

from trailvec.utils.environment import NO_TELEMETRY_VARIABLES

assert not {"mlflow", "prefect"} & sys.modules.keys()
for name in NO_TELEMETRY_VARIABLES:
    del os.environ[name]
logging.basicConfig(filename="host.log", filemode="w", level=logging.INFO)
environment, thresholds = dict(os.environ), gc.get_threshold()
first = train(store="one", cutoff=get_day(8))
assert gc.get_threshold() == thresholds
changed_names = {name for name, _ in os.environ.items() ^ environment.items()}
# Importing Arrow, OpenMP, polars or their dependents sets these.
allowed_names = {"PYARROW_IGNORE_TIMEZONE", "KMP_DUPLICATE_LIB_OK", "_RJEM_MALLOC_CONF"}
assert changed_names <= allowed_names, changed_names

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow, prefect.settings
with mlflow.start_run() as host_run:
    tracking_uri = mlflow.get_tracking_uri()
    second = train(store="two", cutoff=get_day(8))
    assert (mlflow.active_run(), mlflow.get_tracking_uri()) == (host_run, tracking_uri)
assert prefect.settings.get_current_settings().api.url is None
assert (first.version, second.version, first.digest) == (1, 1, second.digest)
logging.info("still logging")
"""


def test_host_program_keeps_its_environment_logging_and_mlflow_run(daily_log):
    with start_process("-c", HOST_SCRIPT, program=[sys.executable], own_server=True) as process:
        stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (0, ""), stderr
    assert "still logging" in Path("host.log").read_text()


def test_vector_query_imports_neither_mlflow_prefect_nor_numba(champion):
    script = (
        "import sys; from trailvec.cli import main;"
        "assert main(['similar', 'SKU-0000001', '--no-blend']) == 0;"
        "assert not {'mlflow', 'prefect', 'numba'} & sys.modules.keys()"
    )
    with start_process("-c", script, program=[sys.executable]) as process:
        assert process.wait() == 0, process.stderr.read()


def test_unknown_model_error_states_a_remedy(champion):
    assert "trailvec versions" in run_command("similar", "x", "--model", "7", status=2)
    assert "--name items" in run_command("similar", "x", "--name", "shoes", status=2)
    assert "no models in" in run_command("versions", "--store", "empty", status=2)
    assert not Path("empty").exists()


@pytest.mark.real_flows
def test_stages_are_reused_until_their_data_or_settings_change(champion):
    assert train(cutoff=get_day(16), threads=2).reused == ["sessions", "pairs", "evaluation", "training"]
    assert train(cutoff=get_day(16), seed=1).reused == ["sessions"]
    rewrite_day(3, lambda table: table[20:])
    result = train(cutoff=get_day(16))
    assert result.reused == []
    assert result.digest != champion.digest
    assert result.promoted
