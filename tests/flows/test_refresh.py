"""The refresh command: a new version with another catalog or other rules, and no training."""

from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest
from commands import ITEM_COUNT, get_day, run_command, run_json_command, train
from synthetic_models import get_ids

import trailvec
from trailvec import SettingsError


def write_catalog(model):
    """Write catalog.csv: the model's items, and a cold-start item `fresh` in the top item's category."""
    neighbour_lists = model.similar_batch(model.items, 3, blend=False)
    categories = [f"kind {min(get_ids(neighbours))}" for neighbours in neighbour_lists]
    items = [*model.items, "fresh"]
    prices = [round(1 + index / 7, 2) for index in range(len(items))]
    table = pa.table({"sku": items, "item kind": [*categories, categories[0]], "price": prices})
    pyarrow.csv.write_csv(table, "catalog.csv")


def test_refresh_changes_only_the_given_settings_and_is_reproducible(champion):
    first = trailvec.load()
    item = first.items[0]
    nearest = first.similar(item)[0].item
    write_catalog(first)
    Path("denied.txt").write_text(f"{nearest}\n")
    result = run_json_command("refresh", "--catalog", "catalog.csv", "--denied", "denied.txt")
    assert (result["version"], result["promoted"], result["digest"]) == (2, True, champion.digest)
    assert result.keys() == vars(champion).keys()
    assert "gate_cases" in result["metrics"]
    assert any("1 denied" in note for note in result["choices"])
    assert result["metrics"]["hit_rate_at_20"] != champion.metrics["hit_rate_at_20"]

    Path("catalog.csv").unlink()
    Path("denied.txt").unlink()
    assert trailvec.refresh(min_events=3).promoted
    third = trailvec.load()
    assert (third.metadata.refreshed_from, third.rules.min_events, third.digest()) == (2, 3, first.digest())
    assert third.catalog == trailvec.load("2").catalog
    assert nearest not in get_ids(third.similar(item, 999))
    assert third.similar("fresh", where="price < 5")

    assert trailvec.refresh(catalog="", denied="", min_events=None).promoted
    assert trailvec.load().similar(item) == first.similar(item)
    run_command("prune", "--keep", "1")
    assert run_json_command("reproduce", "4")["identical"]


def test_catalog_used_in_training_is_stored_for_reproduction(champion):
    first = trailvec.load()
    write_catalog(first)
    result = train(cutoff=get_day(16), catalog="catalog.csv")
    assert trailvec.load(result.model_dir).metadata.sampling.shared_rows > 0
    assert result.digest != first.digest()
    Path("catalog.csv").unlink()
    assert run_json_command("reproduce", result.version)["identical"]


@pytest.mark.real_flows
def test_training_with_rules_matches_refreshing_with_them(champion):
    rules = {"denied": trailvec.load().items[5:7], "active_within": "9d"}
    refreshed = trailvec.refresh(**rules)
    trained = train(cutoff=get_day(16), align=False, **rules)
    assert "training" in trained.reused
    assert trained.verdict == refreshed.verdict
    refreshed_model, trained_model = trailvec.load(refreshed.model_dir), trailvec.load(trained.model_dir)
    items = refreshed_model.items[:50]
    assert refreshed_model.similar_batch(items) == trained_model.similar_batch(items)


def test_gate_rejects_denying_the_top_items(champion):
    Path("denied.txt").write_text("\n".join(trailvec.load().items[: ITEM_COUNT * 3 // 8]))
    result = run_json_command("refresh", "--denied", "denied.txt", status=3)
    assert (result["status"], result["champion"]) == ("rejected", 1)


def test_refresh_errors_state_the_missing_or_invalid_input(daily_log):
    assert "Say what to refresh" in run_command("refresh", status=2)
    assert "trailvec train" in run_command("refresh", "--min-events", "3", status=2)
    with pytest.raises(SettingsError, match="cannot change dim"):
        trailvec.refresh(dim=8, min_events=3)


def test_adding_products_refits_no_content_weights_and_runs_no_dense_comparison(champion, monkeypatch):
    write_catalog(trailvec.load())
    assert trailvec.refresh(catalog="catalog.csv").promoted
    with Path("catalog.csv").open("a") as file:
        file.write(Path("catalog.csv").read_text().splitlines()[-1].replace("fresh", "fresher") + "\n")
    monkeypatch.delattr("trailvec.pipeline.catalog_inputs.fit_content_weights")
    monkeypatch.delattr("trailvec.gate.model_checks.run_plan")
    assert trailvec.refresh(catalog="catalog.csv", denied=trailvec.load().items[5:7]).promoted
    assert trailvec.load().similar("fresher")
