"""The commands for a personal model: gating, evaluation, and lists whose histories are read from a log."""

from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import synthetic_histories
from commands import run_command, run_json_command
from flow_fixtures import isolate_environment
from inline_flows import bypass_prefect
from leaks import assert_not_in_files

import trailvec
from trailvec.model import user_lists

USER_COUNT = 500
HISTORIES = synthetic_histories.generate_histories(USER_COUNT)
FIRST_CUTOFF = "2025-03-05"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The `log` and `store` of two versions, and the second's `result`. Version 1 ends at FIRST_CUTOFF."""
    directory = tmp_path_factory.mktemp("users")
    purchases = pd.DataFrame(synthetic_histories.to_log_rows(HISTORIES)).assign(quantity=1)
    returns = purchases[:50].assign(item_id="t0-0", quantity=-1)
    pd.concat([purchases, returns]).to_csv(directory / "orders.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        isolate_environment(patch, directory)
        bypass_prefect(patch)
        for cutoff in (FIRST_CUTOFF, None):
            result = trailvec.train(
                "orders.csv", where="quantity > 0", cutoff=cutoff, **synthetic_histories.SMALL
            )
            assert result.promoted, result.reasons
    return SimpleNamespace(log=directory / "orders.csv", store=directory / ".trailvec", result=result)


@pytest.fixture
def run_json(shop, flow_engine):
    """Runs a command on the shop's store, from another directory than the one in which it was trained."""
    return lambda *arguments: run_json_command(*arguments, "--store", shop.store)


def test_personal_model_is_gated_compared_and_reproduced(shop, run_json):
    assert shop.result.metrics["gate_cases"] >= 100
    assert "buying again" in shop.result.verdict
    assert run_json("compare", 2, 1)["differences"]["v1"]["metric"] == "ndcg_at_10"
    assert run_json("evaluate", shop.log, "--model", 1)["metrics"]["buy_again.ndcg_at_10"] > 0.3
    assert run_json("reproduce", 2)["identical"]


def test_recommend_export_and_audience_agree(run_json, monkeypatch):
    monkeypatch.setattr(user_lists, "BATCH_USERS", 200)
    monkeypatch.setattr(user_lists, "BATCH_EVENTS", 1500)
    run_json("export", "lists.parquet", "--table", "users", "-k", 12)
    assert Path("lists.parquet").stat().st_mode & 0o777 == 0o600
    table = pd.read_parquet("lists.parquet")
    assert table["user"].nunique() == USER_COUNT
    assert table["rank"].tolist() == [*range(1, 13)] * USER_COUNT

    exported_items = table[table["user"] == "customer-1"]["item"].tolist()
    results = run_json("recommend", "--user", "customer-1", "-k", 12)
    assert [result["item"] for result in results] == exported_items
    assert "t0-0" not in exported_items

    audience = run_json("audience", "t2-3", "-k", 5)
    top_scores = table[table["item"] == "t2-3"].nlargest(5, "score")["score"].tolist()
    assert [member["score"] for member in audience] == pytest.approx(top_scores)
    new_audience = run_json("audience", "t2-3", "-k", 5, "--exclude-seen")
    assert len(audience) == len(new_audience) == 5
    for member in new_audience:
        user_index = int(member["user"].partition("-")[2])
        assert user_index % synthetic_histories.SEGMENT_COUNT == 2
        assert not any("t2-3" in basket for basket in HISTORIES[user_index])


def test_histories_are_read_from_the_log_and_never_stored(shop, run_json):
    assert_not_in_files(shop.store, b"customer-")
    assert {result["source"] for result in run_json("recommend", "--user", "unknown")} == {"fallback"}
    Path("other.csv").write_text(
        "user_id,order_id,item_id,time,quantity\n"
        "=new,1,t5-1,2025-04-01,1\n=new,2,t5-1,2025-04-02,1\nother,3,unknown-item,2025-04-02,1\n"
    )
    run_json("export", "lists.csv", "--table", "users", "-k", 1, "--log", "other.csv")
    rows = pd.read_csv("lists.csv")[["user", "source"]].to_numpy().tolist()
    assert rows == [["'=new", "learned"], ["other", "fallback"]]
    assert "Unknown item" in run_command("audience", "unknown-item", "--store", shop.store, status=2)
    assert "only one of" in run_command(
        "recommend", "milk", "--user", "other", "--store", shop.store, status=2
    )


def test_training_log_is_read_up_to_the_models_cutoff(shop, run_json):
    log = pd.read_csv(shop.log)
    log[log["time"] < FIRST_CUTOFF].to_csv("early.csv", index=False)
    user_with_later_orders = log[log["time"] > FIRST_CUTOFF]["user_id"].iloc[0]
    arguments = ("recommend", "--user", user_with_later_orders, "--model", 1)
    default_results = run_json(*arguments)
    assert default_results == run_json(*arguments, "--log", "early.csv")
    assert default_results != run_json(*arguments, "--log", shop.log)


def test_an_erased_user_is_in_no_list_although_the_log_has_the_rows(run_json, shop):
    top_user, *other_users = [member["user"] for member in run_json("audience", "t2-3", "-k", 3)]
    trailvec.open_state().erase_user(top_user)
    model_flags = ("--model", shop.result.model_dir, "--log-where", "quantity > 0")
    audience = run_json_command("audience", "t2-3", "-k", 2, *model_flags)
    assert [member["user"] for member in audience] == other_users
    run_json_command("export", "lists.parquet", "--table", "users", "-k", 1, *model_flags)
    exported_users = set(pd.read_parquet("lists.parquet")["user"])
    assert len(exported_users) == USER_COUNT - 1
    assert top_user not in exported_users
