"""Experiments through the commands, the registry and a real server."""

import json
import signal
from datetime import UTC, datetime
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from commands import list_runs, open_test_registry, run_command, run_json_command, wait_until
from model_server import start_trailvec_server

import trailvec
from trailvec.experiments.definition import find_running_experiment
from trailvec.experiments.results import parse_experiment_results

SHOPPER_COUNT = 500
IMPRESSIONS = Path(".trailvec/impressions")


def register_copies(count):
    """Register version 1's files as this many further versions."""
    with open_test_registry() as registry:
        version = registry.get_version(1)
        for _ in range(count):
            registry.client.create_model_version("items", version.source, version.run_id)


def get_running_experiment():
    with open_test_registry() as registry:
        return find_running_experiment(registry.get_tags())


def simulate_shoppers(client, model):
    """Return the log and the responses of shoppers who buy a listed item only if it is a close neighbour."""
    rng = np.random.default_rng(0)
    rows, responses = [], {}
    for index, item_id in enumerate(rng.choice(model.items, SHOPPER_COUNT).tolist()):
        user_id = f"shopper-{index}"
        rows.append((user_id, item_id, "view", 0, datetime.now(UTC)))
        body = {"user": user_id, "item": item_id, "k": 2}
        responses[user_id] = client.post("/similar", json=body).raise_for_status().json()
        listed_id = responses[user_id]["results"][0]["item"]
        if listed_id in dict(model.similar(item_id, 2)) and rng.random() < 0.8:
            rows.append((user_id, listed_id, "purchase", rng.uniform(10, 30), datetime.now(UTC)))
    return pd.DataFrame(rows, columns=["user", "item", "event", "price", "time"]), responses


def test_shoppers_through_the_server_lead_to_a_decision_in_mlflow(champion):
    model = trailvec.load()
    with (
        start_trailvec_server("--store", Path(".trailvec").resolve(), "--workers", 1) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):

        def post_query(path, user_id, **fields):
            return client.post(path, json={"user": user_id, **fields}).raise_for_status().json()

        assert "variant" not in post_query("/trending", "early")
        assert not IMPRESSIONS.exists()
        run_command("experiment", "start", "holdout", "--control", "trending", "--treatment", "champion")
        wait_until(lambda: "variant" in post_query("/trending", "probe"))
        experiment = get_running_experiment()
        log, responses = simulate_shoppers(client, model)
        users_by_variant = {response["variant"]: user_id for user_id, response in responses.items()}

        # The holdout applies a request's filters, on every path.
        holdout_user, item_ids = users_by_variant["control"], model.items[:4]
        expected = model.get_trending(3, item=item_ids[1], denied=item_ids[:1])
        response = post_query("/recommend", holdout_user, items=item_ids[1:2], k=3, denied=item_ids[:1])
        assert [result["item"] for result in response["results"]] == [result.item for result in expected]
        response = post_query("/rank", holdout_user, items=model.items[-1:], candidates=item_ids)
        expected = model.rank_candidates([], item_ids)
        assert [result["item"] for result in response["results"]] == [result.item for result in expected]
        assert "variant" not in post_query("/trending", "guest")

        client.delete("/users/probe").raise_for_status()
        assert 'trailvec_impressions_total{status="written"}' in client.get("/metrics").text
        failed_body = {"user": users_by_variant["treatment"], "item": "missing", "unknown": "error"}
        assert client.post("/similar", json=failed_body).status_code == 404
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(60)

    impressions = pd.read_parquet(IMPRESSIONS)
    assert set(impressions["user"]) == responses.keys()
    assert (len(impressions), len(impressions["item"].iloc[-1])) == (SHOPPER_COUNT + 3, 0)
    assert {response["recommendation_id"] for response in responses.values()} < set(
        impressions["recommendation_id"]
    )
    assert list(impressions["item"].iloc[0]) == [
        result["item"] for result in responses["shopper-0"]["results"]
    ]
    assert list(impressions["variant"]) == list(map(experiment.assign_variant, impressions["user"]))

    log.to_parquet("outcomes.parquet")
    # The salt is random, so the observed traffic keeps a chance mismatch from failing this test.
    traffic = np.mean([response["variant"] == "treatment" for response in responses.values()])
    result = run_json_command(
        "experiment", "analyze", "outcomes.parquet", "--revenue", "price", "--traffic", traffic
    )
    assert result["sentence"].startswith("Keep version 1:")
    assert result["metrics"]["click_through_rate"]["low"] > 0
    run = list_runs()[-1]
    assert run.data.tags["experiment_conclusion"] == result["sentence"]
    with open_test_registry() as registry:
        artifact_names = {artifact.path for artifact in registry.client.list_artifacts(run.info.run_id)}
        assert artifact_names == {"difference.png", "result.json"}
        assert parse_experiment_results(registry.get_version(1).tags)["holdout"].run_id == run.info.run_id
        assert "Keep version 1" in registry.client.get_model_version("items", "1").description
    assert b"shopper-" not in Path(".trailvec/mlflow.db").read_bytes() + json.dumps(result).encode()
    assert result["sentence"] in run_command("experiment", "status")

    run_command("erase-user", "shopper-7")
    assert set(pd.read_parquet(IMPRESSIONS)["user"]) == responses.keys() - {"shopper-7"}


def test_prune_spares_the_versions_of_a_running_experiment(champion):
    register_copies(2)
    run_command("experiment", "start", "a", "--treatment", "2", "--traffic", "0.1")
    assert run_json_command("prune", "--keep", 0, "--dry-run")["deleted"] == [3]
    assert "experiment stop" in run_command("prune", "--purge", status=2)
    assert "is running" in run_command("experiment", "start", "b", "--treatment", "2", status=2)
    assert "not running" in run_command("experiment", "stop", "b", status=2)
    run_command("experiment", "stop")
    expired_file = IMPRESSIONS / f"impressions-2020-01-01-{'0' * 16}-items.parquet"
    IMPRESSIONS.mkdir()
    expired_file.touch()
    assert run_json_command("prune", "--keep", 0)["deleted"] == [3, 2]
    assert not expired_file.exists()
    assert "already run" in run_command("experiment", "start", "a", "--treatment", "2", status=2)
    (record,) = run_json_command("experiment", "status")
    assert (record["running"], record["traffic"], record["variants"]["control"]["version"]) == (False, 0.1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "--treatment", "9"], "neither a version"),
        (["a", "--treatment", "1", "--traffic", "50"], "--traffic cannot be '50'"),
        (["../a", "--treatment", "1"], "name cannot be"),
    ],
)
def test_start_rejects_bad_input_and_records_nothing(champion, arguments, message):
    assert message in run_command("experiment", "start", *arguments, status=2)
    assert get_running_experiment() is None
