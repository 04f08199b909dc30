"""Managing versions: rejected days, promotion, rollback, pinning, backfills, alignment and reproduction."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from commands import (
    FAST_FLAGS,
    add_foreign_prefix,
    get_day,
    list_runs,
    open_test_registry,
    query_prefect,
    rewrite_day,
    run_command,
    run_json_command,
    train,
    wait_until,
)

import trailvec
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.registry.loading import resolve_model_directory
from trailvec.settings import parse_settings


def get_champion_version():
    return trailvec.load().record["model_version"]


def has_foreign_items():
    """Return whether the champion has an item id from add_foreign_prefix."""
    return any(item.startswith("other") for item in trailvec.load().items)


def list_rejection_payloads(run_id):
    """Return the payloads of the rejection events that Prefect has recorded for an MLflow run."""
    response = query_prefect("events/filter", filter={"event": {"name": ["trailvec.version.rejected"]}})
    return [event["payload"] for event in response["events"] if event["payload"]["run_id"] == run_id]


@pytest.mark.real_flows
def test_rejection_emits_a_prefect_event_with_its_reasons(champion):
    rewrite_day(17, add_foreign_prefix)
    rejected = train(cutoff=get_day(18), evaluate=False)
    payloads = wait_until(lambda: list_rejection_payloads(rejected.run_id))
    assert "foreign ids" in rejected.reasons[0]
    assert payloads[0]["reasons"] == rejected.reasons


def test_invalid_day_is_reported_then_excluded_until_it_is_fixed(champion, simulated_log):
    rewrite_day(17, add_foreign_prefix)
    rejected = run_json_command("train", "log", *FAST_FLAGS, "--cutoff", get_day(18), status=3)
    assert (rejected["version"], rejected["promoted"], get_champion_version()) == (2, False, 1)
    assert "2025-03-17, foreign ids" in list_runs()[-1].data.tags["gate_reasons"]
    assert "Excluded: 2025-03-17" in run_command("versions")

    windows = [{"cutoff": get_day(19)}, {"cutoff": "2025-03-20T12:00", "lookback": "3d", "evaluate": False}]
    for window in windows:
        without_day = train(**window, gate_tolerance=1)
        assert without_day.promoted
        assert without_day.ledger["dropped"]["left_out_day"] > 0
        assert not has_foreign_items()

    shutil.copy(simulated_log / f"{get_day(17)}.parquet", "log")
    with_day = train()
    assert with_day.promoted
    assert "left_out_day" not in with_day.ledger["dropped"]
    assert "Excluded" not in run_command("versions")


def test_day_that_changes_but_stays_invalid_is_rejected_again_until_accepted(champion):
    day_path = Path(f"log/{get_day(17)}.parquet")
    table = pq.read_table(day_path)
    day_path.unlink()
    assert train(cutoff=get_day(18)).rejected_days == ["2025-03-17"]
    pq.write_table(add_foreign_prefix(table), day_path)
    assert "foreign ids" in train(cutoff=get_day(19)).reasons[0]
    assert "not a rejected day" in run_command("accept", get_day(5), status=2)
    run_command("accept", get_day(17))
    assert train().promoted
    assert has_foreign_items()


def test_worse_ranking_is_rejected_and_can_be_promoted_and_rolled_back(champion):
    worse = train(learning_rate=1e-7)
    assert "Ranking" in worse.reasons[0]
    assert worse.metrics["gate_cases"] >= 100
    assert get_champion_version() == 1
    assert "No earlier champion" in run_command("rollback", status=2)

    run_command("promote", 2)
    unevaluated = train(evaluate=False)
    assert unevaluated.promoted
    assert "Not checked: the ranker" in " ".join(unevaluated.notes)
    assert [run_json_command("rollback")["champion"] for _ in range(2)] == [2, 1]
    statuses = [(version["gate"], version["aliases"]) for version in run_json_command("versions")]
    assert statuses == [("promoted", ["champion"]), ("rejected", []), ("promoted", [])]


def test_rollback_pins_and_every_decision_records_its_reference_and_metrics(champion):
    second = train(cutoff=get_day(30), evaluate=False)
    assert "Rejected in favour of version 1" in second.decision
    third = train(cutoff=get_day(17))
    first_rate, third_rate = (f"{result.metrics['hit_rate_at_20']:.1%}" for result in (champion, third))
    assert all(text in third.decision for text in ("Promoted over version 1", first_rate, third_rate, "10%"))

    assert "unpin" in run_command("rollback")
    held = run_json_command("train", "log", *FAST_FLAGS, "--cutoff", get_day(17))
    assert (held["status"], held["promoted"], held["champion"]) == ("held", False, 1)
    versions = run_json_command("versions")
    assert [version["pinned"] for version in versions] == [True, False, False, False]
    assert versions[1]["data_until"].startswith(str(get_day(21)))
    assert versions[1]["cutoff"].startswith(str(get_day(30)))
    expected_texts = ("from version 3", "in favour of version 1", "Rolled back to version 1", "1 is pinned")
    for version, expected_text in zip(versions, expected_texts, strict=True):
        assert all(text in version["decision"] for text in (expected_text, "10%", first_rate))

    run_command("unpin")
    assert train(cutoff=get_day(17)).promoted
    assert run_json_command("pin") == {"champion": 5, "pinned": True}
    assert "pinned" in run_command("promote", 4)
    with open_test_registry() as registry:
        descriptions = {
            number: registry.client.get_model_version("items", number).description for number in "145"
        }
    assert all(text in descriptions["1"] for text in ("Promoted", "Restored and pinned", "Unpinned"))
    assert "by hand over version 5" in descriptions["4"]
    assert "Pinned" in descriptions["5"]


@pytest.mark.real_flows
def test_backfill_neither_replaces_a_newer_champion_nor_warm_starts_from_it(champion):
    flags = ["--from", get_day(13), "--to", get_day(17), "--every", "4d", "--warm-start"]
    results = run_json_command("backfill", "log", *FAST_FLAGS, *flags)
    assert [(result["status"], result["champion"]) for result in results] == [
        ("superseded", 1),
        ("promoted", 3),
    ]
    assert [trailvec.load(number).record["warm_start"] for number in (2, 3)] == [None, 1]


def compute_mean_cosine(model, reference):
    """Return the mean cosine between the two models' input vectors of each item of `reference`."""
    item_indices = [model.items.index(item) for item in reference.items]
    products = normalize_rows(model.input_vectors[item_indices]) * normalize_rows(reference.input_vectors)
    return products.sum(axis=1).mean()


def test_alignment_reduces_drift_and_changes_no_score(champion):
    aligned_result = train(cutoff=get_day(16), seed=1)
    unaligned_result = train(cutoff=get_day(16), seed=1, align=False, name="unaligned")
    first, aligned, unaligned = trailvec.load(1), trailvec.load(2), trailvec.load(name="unaligned")
    assert aligned_result.digest == unaligned_result.digest == unaligned.digest() != aligned.digest()
    for score in ("input", "context", "input-context", "combined"):
        aligned_scores, unaligned_scores = (
            [result.score for result in model.similar(first.items[0], score=score)]
            for model in (aligned, unaligned)
        )
        np.testing.assert_allclose(aligned_scores, unaligned_scores, atol=1e-4)

    assert compute_mean_cosine(aligned, first) > 0.8
    assert compute_mean_cosine(unaligned, first) < 0.5
    assert aligned_result.metrics["drift"] == pytest.approx(1 - compute_mean_cosine(aligned, first), abs=1e-4)
    assert 0 < aligned_result.metrics["neighbour_churn"] < 0.7
    other_dim_result = train(dim=24, evaluate=False)
    assert trailvec.load(other_dim_result.model_dir).record["alignment"]["to"] is None


def test_warm_started_aligned_version_reproduces_after_pruning_without_its_log(champion):
    for day_number in (17, 18, 19, 20):
        assert train(cutoff=get_day(day_number), warm_start=day_number == 18).reasons == []
    with open_test_registry() as registry:
        registry.client.set_registered_model_alias("items", "canary", "3")
    assert run_json_command("prune", "--keep", 0, "--dry-run")["deleted"] == [1]
    assert trailvec.load(1)
    first_directory = Path(resolve_model_directory(1, parse_settings({})))
    assert run_json_command("prune", "--keep", 0)["kept"] == [5, 4, 3, 2]
    assert not first_directory.exists()
    assert len(list(Path(".trailvec/snapshots").iterdir())) == 4

    shutil.rmtree("log")
    outcome = run_json_command("reproduce", 3)
    assert (outcome["identical"], outcome["warm_start"], outcome["aligned_to"]) == (True, 2, 2)
    assert outcome["same_scoring"]
    assert get_champion_version() == 5
    assert len(run_json_command("versions")) == 4


def test_manifest_has_its_version_number_after_the_newest_version_was_deleted(champion):
    deleted_version = train(evaluate=False).version
    with open_test_registry() as registry:
        registry.client.delete_model_version("items", str(deleted_version))
        registry.client.delete_registered_model_tag("items", "highest_version")
    assert train(evaluate=False).version == get_champion_version() == 3


def test_reproduce_reports_what_differs_and_by_how_much(champion):
    (tokens_path,) = Path(".trailvec/snapshots").glob("*/tokens.npy")
    np.save(tokens_path, np.roll(np.load(tokens_path), 1))
    (manifest_path,) = Path(".trailvec/artifacts").glob("items/models/*/artifacts/manifest.json")
    manifest = json.loads(manifest_path.read_text())
    manifest["libraries"]["numba"] = "0.1"
    manifest_path.write_text(json.dumps(manifest))
    outcome = run_json_command("reproduce", manifest_path.parent, status=1)
    assert not outcome["identical"]
    assert {"data", "numba"} <= outcome["differs"].keys()
    assert outcome["distance"]["largest_difference"] > 0
    assert outcome["distance"]["neighbour_churn"] > 0
