"""The update command, and the choice between updating and training in a schedule."""

import shutil
from datetime import datetime
from pathlib import Path

import pyarrow.compute as pc
import pytest
from commands import (
    EVENTS_PER_DAY,
    ITEM_COUNT,
    duplicate_rows,
    get_day,
    replace_column,
    rewrite_day,
    run_command,
    run_json_command,
)

import trailvec
from trailvec.flows.api import run_training
from trailvec.settings import parse_settings
from trailvec.simulation import COLLECTION_SIZE
lazy from trailvec.pipeline.update import is_update_due


def replace_with_new_item(table):
    is_replaced = pc.equal(table["item_id"], "SKU-0000001")
    return replace_column(table, "item_id", pc.if_else(is_replaced, "brand-new", table["item_id"]))


@pytest.mark.real_flows
def test_chain_of_updates_is_evaluated_and_reproducible(champion):
    rewrite_day(16, replace_with_new_item)
    previous_model = trailvec.load()
    result = run_json_command("update", "log", "--cutoff", get_day(17))
    model = trailvec.load()
    assert result.keys() == vars(champion).keys()
    assert (result["promoted"], result["version"], result["snapshot_days"]) == (True, 2, 0)
    assert "supplied 0 of 16 days" in result["choices"][0]
    assert "before it saw them" in result["choices"][1]
    assert 100 < result["metrics"]["test_cases"] < EVENTS_PER_DAY
    assert result["metrics"]["drift"] < 0.05
    assert model.rankers == previous_model.rankers
    assert model.input_vectors.shape[1] == 16
    assert model.arrays.keys() == previous_model.arrays.keys()
    assert model.counts.sum() > previous_model.counts.sum()
    # The new item replaced one of the first collection.
    assert sum(neighbour.item < f"SKU-{COLLECTION_SIZE:07}" for neighbour in model.similar("brand-new")) > 7

    Path("log").rename("archive")
    third = trailvec.update(f"archive/{get_day(17)}.parquet", threads=1)
    assert third.promoted
    assert third.snapshot_days >= 16
    assert run_json_command("update", f"archive/{get_day(17)}.parquet")["status"] == "skipped"
    Path("empty.csv").write_text("user_id,item_id,event_time,event_type\n")
    with pytest.raises(trailvec.UpToDateError, match="no new event"):
        trailvec.update("empty.csv")

    # Version 2 is the rollback target, and reproducing it requires version 1.
    assert run_json_command("prune", "--keep", 1)["deleted"] == []
    assert all(run_json_command("reproduce", version)["identical"] for version in (2, 3))
    assert [version.get("updates") for version in run_json_command("versions")] == [None, 1, 2]


def test_invalid_day_is_rejected_then_excluded_until_it_is_fixed(champion, simulated_log):
    rewrite_day(16, duplicate_rows)
    rejected = run_json_command("update", "log", "--cutoff", get_day(17), status=3)
    assert (rejected["rejected_days"], rejected["champion"]) == ([str(get_day(16))], 1)
    without_day = trailvec.update("log", cutoff=get_day(18))
    assert without_day.promoted
    assert without_day.ledger["dropped"]["left_out_day"] == 2 * EVENTS_PER_DAY

    # The catalog's last ten items have no events, and share the brand of the last collection.
    brands = [min(index, ITEM_COUNT - 1) // COLLECTION_SIZE for index in range(ITEM_COUNT + 10)]
    rows = [f"SKU-{index:07},b{brand}\n" for index, brand in enumerate(brands)]
    Path("catalog.csv").write_text("item_id,brand\n" + "".join(rows))
    assert trailvec.refresh(catalog="catalog.csv", denied=["SKU-0000002"]).promoted
    Path("catalog.csv").unlink()

    shutil.copy(simulated_log / f"{get_day(16)}.parquet", "log")
    with_day = trailvec.update("log", cutoff=get_day(18))
    assert with_day.promoted
    assert with_day.ledger["events"] > without_day.ledger["events"] + 0.9 * EVENTS_PER_DAY
    model = trailvec.load()
    assert model.rules.denied == ("SKU-0000002",)
    assert model.similar(f"SKU-{ITEM_COUNT + 9:07}", same="brand")


def test_update_requires_a_champion_and_its_dim(champion):
    assert "train` first" in run_command("update", "log", "--name", "other", status=2)
    with pytest.raises(trailvec.SettingsError, match="champion's dim"):
        trailvec.update("log", dim=8)
    assert len(run_json_command("versions")) == 1


def test_schedule_updates_until_a_full_training_is_due(champion):
    def build_settings(cutoff_day, **changes):
        cutoff = datetime.fromisoformat(str(get_day(cutoff_day)))
        return parse_settings({"log": "log", "retrain_every": "3d", "cutoff": cutoff} | changes)

    assert not is_update_due(build_settings(17, dim=8))
    assert not is_update_due(build_settings(17, name="other"))
    assert run_training(None, build_settings(17), is_scheduled=True).promoted
    assert trailvec.load().metadata.update.steps == 1
    assert is_update_due(build_settings(18))
    assert not is_update_due(build_settings(19))
