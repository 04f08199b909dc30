"""Stores written by earlier releases. Never regenerate them: later releases must open them as they are.

format_1.tar.xz holds two versions trained on write_log(events=3000, items=64, days=7), the second warm.

format_2.tar.xz was written by release 0.3.0 (commit fa761da) in /tmp/shop, from
write_log(events=3429, items=64, days=8). Version 1 is `train` on days 1 to 7 with dim=8 and epochs=10,
version 2 an `update` with day 8, and version 3 a `refresh` with catalog.csv and one denied id. Each was
published to site/.

Wheels, reports, caches and Prefect's database were removed from both to keep them small.
"""

import json
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest
from commands import get_day, run_command, run_json_command, start_process
from model_server import start_trailvec_server

import trailvec
from trailvec.cli import main
from trailvec.flows.api import run_training
from trailvec.settings import parse_settings
from trailvec.simulation import write_log

ITEM, OTHER_ITEM = "SKU-0000001", "SKU-0000002"
TRAINING_FLAGS = ("--dim", 8, "--epochs", 10, "--threads", 1)


@dataclass(frozen=True)
class StoredVersions:
    format_version: int
    champion: int
    expected: dict
    """The digest, directory and lists that the release that wrote the store returned for its champion."""


@pytest.fixture(params=[1, 2], ids=["format_1", "format_2"])
def old_store(request, isolated):
    """Unpack a store into the working directory, beside the log that its champion was trained on."""
    with tarfile.open(Path(__file__).with_name(f"format_{request.param}.tar.xz")) as archive:
        archive.extractall(filter="data")
    if request.param == 1:
        write_log(Path("log"), events=3000, items=64, days=7)
    expected = json.loads(Path("answers.json").read_text())
    return StoredVersions(format_version=request.param, champion=request.param + 1, expected=expected)


def append_day():
    """Add the next day's file to log/, and return that day's number."""
    day_count = len(list(Path("log").iterdir())) + 1
    new_file = write_log(Path("longer"), events=429 * day_count, items=64, days=day_count)[-1]
    new_file.rename(Path("log") / new_file.name)
    return day_count


def get_items(results):
    return [result["item"] for result in results]


def test_champion_returns_the_recorded_lists(old_store):
    for model in (trailvec.load(), trailvec.load(old_store.expected["folder"])):
        assert model.digest() == old_store.expected["digest"]
        assert dict(model.similar(ITEM, 5)) == pytest.approx(old_store.expected["similar"], abs=1e-4)
        (results,) = model.recommend([[ITEM, OTHER_ITEM]], 5)
        assert dict(results) == pytest.approx(old_store.expected["recommend"], abs=1e-4)
    model.save("saved")
    assert trailvec.load("saved").similar(ITEM, 5) == model.similar(ITEM, 5)


def test_queries_and_exports_return_the_recorded_lists(old_store):
    assert get_items(run_json_command("similar", ITEM, "-k", 5)) == list(old_store.expected["similar"])
    recommendations = run_json_command("recommend", ITEM, OTHER_ITEM, "-k", 5)
    assert get_items(recommendations) == list(old_store.expected["recommend"])
    assert "corrupt" not in run_command("explain", ITEM, OTHER_ITEM)
    assert run_json_command("explain", ITEM, OTHER_ITEM)["scores"]
    run_command("export", "neighbours.parquet", "--table", "neighbours", "-k", 5)
    neighbours = pq.read_table("neighbours.parquet", filters=[("item", "=", ITEM)])
    assert neighbours["neighbour"].to_pylist() == list(old_store.expected["similar"])
    run_command("export", "keys.parquet")
    assert pq.read_table("keys.parquet").num_rows >= 64
    # In format 2, site/ is the directory that release 0.3.0 published.
    run_command("publish", "--publish", "site")
    assert json.loads(Path("site/version.json").read_text())["version"] == old_store.champion


def test_trending_rank_and_result_details_need_no_new_arrays(old_store):
    model = trailvec.load()
    trending = model.get_trending(5, fields=["label"])
    assert trending == model.recommend([[]], 5)[0]
    assert all(result.score > 0 and result.fields["label"] for result in trending)
    candidates = ["unknown", *old_store.expected["recommend"]]
    results = model.rank_candidates([ITEM, OTHER_ITEM], candidates, reasons=True)
    assert sorted(result.item for result in results) == sorted(candidates)
    assert [result.reason["type"] == "unknown" for result in results] == [False] * 5 + [True]


def test_user_queries_name_the_required_task(old_store):
    for arguments in (["recommend", "--user", "u0000007"], ["audience", ITEM]):
        assert "--task personal" in run_command(*arguments, "--log", "log", status=2)


def test_every_version_has_a_report(old_store):
    for version in range(1, old_store.champion + 1):
        run_command("report", "--model", version, "report.html")
        page = Path("report.html").read_text()
        assert f"version {old_store.champion} was the champion" in page
        assert "The best baseline, co-visitation," in page


def test_version_commands_move_the_champion(old_store):
    champion = old_store.champion
    *earlier_aliases, newest_aliases = (version["aliases"] for version in run_json_command("versions"))
    assert earlier_aliases == [[]] * (champion - 1)
    assert newest_aliases == ["champion"]
    assert run_json_command("rollback", "--publish", "site")["champion"] == champion - 1
    assert json.loads(Path("site/version.json").read_text())["version"] == champion - 1
    assert run_json_command("unpin") == {"champion": champion - 1, "pinned": False}
    assert run_json_command("promote", champion, "--publish", "site")["champion"] == champion
    assert run_json_command("pin") == {"champion": champion, "pinned": True}
    assert "not a rejected day" in run_command("accept", get_day(3), status=2)
    assert champion in run_json_command("prune", "--keep", 0)["kept"]
    assert trailvec.load().digest() == old_store.expected["digest"]


def test_evaluate_and_compare_find_cases(old_store, flow_engine):
    # Only a full training has test cases of its own. In format 2, that is version 1.
    trained_versions = [1, 2] if old_store.format_version == 1 else [1]
    assert run_json_command("compare", *trained_versions)["cases"] > 0
    append_day()
    assert run_json_command("evaluate", "log")["cases"] > 0
    comparison = run_json_command("compare", "--log", "log", "--report", "comparison.html")
    assert len(comparison["models"]) == old_store.champion
    assert "Differences from" in Path("comparison.html").read_text()


def test_reproduce_is_identical_or_reports_changed_code(old_store, flow_engine, capsys):
    """Exit status 1 is valid here: another release or CPU need not give the same bytes, and must say so."""
    for version in range(1, old_store.champion + 1):
        status = main(["reproduce", str(version), "--json"])
        outcome = json.loads(capsys.readouterr().out)
        assert status == (0 if outcome["identical"] else 1)
        assert outcome["version"] == version
        assert outcome["identical"] or "code" in outcome["differs"]


def test_refresh_adds_a_rule(old_store, flow_engine):
    before = trailvec.load()
    first, *others = before.similar(ITEM, 5)
    denied = [first.item, *old_store.expected.get("denied", [])]
    assert trailvec.refresh(denied=denied, active_within="30d").promoted
    after = trailvec.load()
    assert first.item not in dict(after.similar(ITEM, 64))
    assert after.similar(ITEM, 4, blend=False) == before.similar(ITEM, 4, blend=False, denied=denied)
    if old_store.format_version == 1:  # Format 2's store has a catalog, whose weights a refresh fits again.
        assert after.similar(ITEM, 4) == others
    assert after.metadata.trained_format == old_store.format_version


def test_update_adds_a_day(old_store, flow_engine):
    before = trailvec.load()
    append_day()
    result = run_json_command("update", "log")
    assert (result["promoted"], result["version"]) == (True, old_store.champion + 1)
    assert 400 < result["ledger"]["events"] - before.metadata.ledger["events"] < 429
    after = trailvec.load()
    assert after.rankers == before.rankers
    assert list(after.rules.denied) == old_store.expected.get("denied", [])
    assert run_json_command("reproduce")["identical"]


def test_training_commands_register_further_versions(old_store, flow_engine, few_ranker_cases):
    last_day = append_day()
    assert run_json_command("inspect", "log")["items"] == 64
    run_command("init", "log", *TRAINING_FLAGS, "--max-cases", 200)
    (backfilled,) = run_json_command("backfill", "--from", get_day(last_day), "--to", get_day(last_day))
    assert backfilled["version"] == old_store.champion + 1
    trained = run_json_command("train")
    assert (trained["promoted"], trained["version"]) == (True, old_store.champion + 2)
    assert {"drift", "gate_cases"} <= trained["metrics"].keys()
    assert trailvec.load(old_store.champion).digest() == old_store.expected["digest"]


def test_tune_and_demo_leave_the_champion(old_store, flow_engine, counted_seconds, monkeypatch):
    monkeypatch.setattr("trailvec.flows.api.DEMO_EVENT_COUNT", 4000)
    assert run_json_command("tune", "log", *TRAINING_FLAGS, "--holdout", 0.025, "--budget", "2s")["trials"]
    assert run_json_command("demo", "--no-evaluate", "--dim", 8, "--epochs", 1)["promoted"]
    assert trailvec.load().digest() == old_store.expected["digest"]


def test_serve_returns_the_recorded_list(old_store):
    with start_trailvec_server("--store", Path(".trailvec").resolve()) as server:
        response = httpx.post(f"{server.url}/similar", json={"item": ITEM, "k": 5}, timeout=60).json()
    assert response["version"] == old_store.champion
    assert get_items(response["results"]) == list(old_store.expected["similar"])


def test_ui_serves_the_files_of_stored_versions(old_store):
    with start_process("ui", "--port", 0) as process:
        origin = re.search(r"http://[^/]+", process.stderr.readline())[0]
        parameters = {"name": "items", "version": old_store.champion, "path": "manifest.json"}
        response = httpx.get(f"{origin}/model-versions/get-artifact", params=parameters, timeout=60)
    assert response.raise_for_status().json()["model_version"] == old_store.champion


def test_scheduled_run_updates_the_stored_champion(old_store, flow_engine):
    """Calls what each run of `schedule` calls. Waiting for a cron line would not involve the store."""
    cutoff = get_day(append_day() + 1)
    settings = parse_settings({"log": "log", "dim": 8, "epochs": 10, "retrain_every": "7d", "cutoff": cutoff})
    result = run_training(None, settings, is_scheduled=True)
    assert result.promoted
    assert trailvec.load().metadata.warm_start == old_store.champion
