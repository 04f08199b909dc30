"""Challenger versions, and the stored rules that later versions inherit."""

from pathlib import Path

import pyarrow as pa
from commands import FAST_FLAGS, get_day, open_test_registry, run_command, run_json_command, train

import trailvec
from trailvec.model.catalog.table import align_catalog
from trailvec.pipeline.champion import find_champion
from trailvec.pipeline.inheritance import _recover_catalog, inherit_rules
from trailvec.settings import parse_settings


def get_inherited_rules():
    """Return the denied ids and min_events of a run that sets neither."""
    with open_test_registry() as registry:
        settings, catalog_inputs = inherit_rules(registry, find_champion(registry), parse_settings({}), set())
    return catalog_inputs.denied.entries, settings.min_events


def test_first_version_can_be_a_challenger_and_is_not_published(daily_log):
    flags = ["--cutoff", get_day(16), "--no-promote", "--publish", "site"]
    result = run_json_command("train", "log", *FAST_FLAGS, *flags)
    assert (result["status"], result["promoted"], result["champion"]) == ("challenger", False, None)
    assert not Path("site").exists()
    assert run_json_command("similar", trailvec.load("challenger").items[0], "--model", "challenger")
    assert run_json_command("promote", "challenger")["champion"] == 1


def test_rejected_challenger_changes_neither_champion_nor_day_decisions(champion):
    Path(f"log/{get_day(17)}.parquet").unlink()
    result = trailvec.update("log", cutoff=get_day(19), denied=["SKU-0000002"], promote=False)
    assert (result.status, result.rejected_days) == ("rejected", [str(get_day(17))])
    with open_test_registry() as registry:
        assert registry.get_aliases() == {"champion": 1, "challenger": 2}
        assert registry.get_day_decisions() == {}
    assert get_inherited_rules() == ((), None)


def test_stored_rules_survive_training_and_rollback_until_removed(champion):
    denied = tuple(sorted(trailvec.load().items[5:7]))
    assert trailvec.refresh(denied=denied, min_events=3).promoted
    assert run_json_command("rollback")["no_longer_denied"] == list(denied)
    run_command("unpin")
    assert trailvec.load().rules.denied == ()

    result = train(cutoff=get_day(16))
    assert result.promoted
    assert "Version 2's list of 2 denied ids stays in force" in " ".join(result.choices)
    rules = trailvec.load().rules
    assert (rules.denied, rules.min_events) == get_inherited_rules() == (denied, 3)

    assert run_json_command("refresh", "--denied", "", "--min-events", "")["promoted"]
    assert get_inherited_rules() == ((), None)


def test_inherited_catalog_omits_items_that_only_the_log_had():
    settings = parse_settings({})
    vocabulary = pa.table({"item": ["listed", "unlisted"], "label": ["A mug", "Postage"]})
    catalog = pa.table({"item": ["listed", "new"], "kind": ["mug", "mug"]})
    stored = align_catalog(catalog, vocabulary, settings)
    inherited = align_catalog(_recover_catalog(stored, vocabulary), vocabulary.slice(0, 1), settings)
    assert inherited["item"].to_pylist() == ["listed", "new"]


def test_the_commands_that_a_rollback_names_deny_the_ids_again(champion):
    denied = (trailvec.load().items[5],)
    trailvec.refresh(denied=denied)
    run_command("rollback")
    trailvec.refresh(denied=denied)
    run_command("promote", "latest")
    assert trailvec.load().rules.denied == denied
