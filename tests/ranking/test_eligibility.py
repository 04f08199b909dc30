"""Stored eligibility rules, discontinued items and the fallback for low-support queries."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic_models import build_special_ids_model, get_ids

import trailvec
from trailvec import DataError, Model, SettingsError
from trailvec.data.id_map import IdList
from trailvec.model.export import export_neighbours
from trailvec.model.finalization import finalize_model
from trailvec.pipeline.catalog_inputs import read_catalog_inputs
from trailvec.settings import Settings, parse_settings

FAST_SETTINGS = {"dim": 8, "epochs": 3, "threads": 1, "evaluate": False, "task": "together"}


def generate_timed_sessions(map_day=lambda day: day, day_count=120):
    """Return 12 sessions a day. Thirty items always sell, "ended" until day 70, and "slow" every 25 days."""
    rng = np.random.default_rng(0)
    sessions = []
    for index in range(day_count * 12):
        day, hour = divmod(index, 12)
        items = [f"i{number}" for number in index % 3 * 10 + rng.choice(10, 3, replace=False)]
        if day < 70 and index % 3 == 0:
            items.append("ended")
        if index % 300 == 0:
            items.append("slow")
        time = datetime(2025, 1, 1, hour, tzinfo=UTC) + timedelta(days=map_day(day))
        sessions.append([{"item": item, "time": time} for item in items])
    return sessions


def get_sources(results):
    return {result.source for result in results}


def test_stored_rules_apply_to_every_list_unless_overridden(plain_model, tmp_path):
    denied, rare = {"boots-6", "socks-1"}, set(plain_model.items[111:])
    final_model = finalize_model(plain_model, Settings(min_events=30), None, IdList((*denied, "later")))
    final_model.save(tmp_path / "model")
    model = Model.open(tmp_path / "model")
    other_items = set(plain_model.items[1:])
    (path,) = export_neighbours(model, tmp_path / "top.parquet", 500)
    lists = [
        get_ids(model.similar("boots-0", 500)),
        get_ids(model.similar("boots-0", 500, blend=False)),
        get_ids(model.similar("boots-0", 500, plain_model.items, denied=[])),
        get_ids(model.similar(model.input_vectors[0], 500)),
        *map(get_ids, model.recommend([["boots-0"], ["unknown"]], 500)),
        pq.read_table(path)["neighbour"].to_pylist(),
    ]
    assert all(other_items - set(item_ids) == denied | rare for item_ids in lists)
    assert other_items - set(get_ids(model.similar("boots-0", 500, min_events=0))) == denied
    assert other_items - set(get_ids(model.similar("boots-0", 500, stored_denied=False))) == rare
    assert model.similar("socks-1"), "A denied item is still a valid query."
    assert "2 denied items. The model does not know the other 1" in " ".join(model.metadata.notes)
    with pytest.raises(DataError, match="leave no item"):
        finalize_model(plain_model, Settings(min_events=10**6))


def test_denied_ids_are_read_from_text_table_or_collection(tmp_path):
    model, expected = build_special_ids_model(), ("007", "a,b")
    (tmp_path / "ids.csv").write_text("\ufeff007,Postage\r\n\r\na,b\r\n")
    pq.write_table(pa.table({"code": expected}), tmp_path / "ids.parquet")
    for denied in (tmp_path / "ids.csv", tmp_path / "ids.parquet", set(expected)):
        settings = parse_settings({"denied": denied})
        denied_ids = read_catalog_inputs(settings).denied
        assert finalize_model(model, settings, None, denied_ids).rules.denied == expected


def test_discontinued_item_is_excluded_and_counted():
    default_model = trailvec.fit(generate_timed_sessions(), **FAST_SETTINGS)
    all_items = default_model.items

    def find_excluded(model, **options):
        return set(all_items) - {"i0", *get_ids(model.similar("i0", 99, **options))}

    assert find_excluded(default_model) == find_excluded(default_model, exact=True) == {"ended"}
    assert any("1 of 32 items that are discontinued" in note for note in default_model.metadata.notes)
    assert find_excluded(default_model, active_within="off") == set()
    assert find_excluded(default_model, allowed=all_items) == set()
    assert find_excluded(default_model, blend=False) == set()
    assert find_excluded(default_model, active_within="10d") == {"ended", "slow"}
    assert find_excluded(default_model, active_within=timedelta(days=60)) == set()
    strict_model = finalize_model(default_model, Settings(active_within="10d"))
    assert find_excluded(strict_model, blend=False) == {"ended", "slow"}
    assert find_excluded(strict_model, allowed=all_items) == {"ended", "slow"}


@pytest.mark.parametrize(
    "sessions",
    [
        pytest.param(generate_timed_sessions(lambda day: day + 300 * (day > 68), 70), id="after a closure"),
        pytest.param(generate_timed_sessions(lambda day: day / 30), id="log of four days"),
        pytest.param(
            [[event["item"] for event in session] for session in generate_timed_sessions()], id="no times"
        ),
    ],
)
def test_inconclusive_inactivity_excludes_no_item(sessions):
    assert len(trailvec.fit(sessions, **FAST_SETTINGS).similar("i0", 99)) == 31


def test_sparse_log_keeps_its_long_tail():
    rng = np.random.default_rng(0)
    start = datetime(2025, 1, 1, tzinfo=UTC)
    sessions = [
        [{"item": item, "time": start + timedelta(hours=hour)} for item in rng.choice(3000, 2).tolist()]
        for hour in range(5000)
    ]
    model = trailvec.fit(sessions, **FAST_SETTINGS)
    results = model.similar(model.items[-1], 3000)
    assert len(results) > 0.97 * len(model.items)
    assert results[0].source == "learned"


def test_active_within_is_rejected_for_untimed_sessions():
    with pytest.raises(SettingsError, match="needs times"):
        trailvec.fit([["a", "b"]], active_within="30d")


def test_rules_apply_in_evaluation_without_changing_rankers():
    settings = FAST_SETTINGS | {"evaluate": True}
    sessions = generate_timed_sessions(day_count=80)
    default_model = trailvec.fit(sessions, **settings)
    restricted_model = trailvec.fit(sessions, **settings, denied=[f"i{number}" for number in range(15)])
    assert default_model.metadata.report.metrics["hit_rate_at_20"] > 0.95
    assert 0.4 < restricted_model.metadata.report.metrics["hit_rate_at_20"] < 0.6
    assert restricted_model.rankers == default_model.rankers


def test_low_support_query_falls_back_to_content_then_popularity(plain_model):
    model = finalize_model(plain_model, Settings())
    rare_item = plain_model.items[-1]
    results = model.similar(rare_item)
    assert {result.item.partition("-")[0] for result in results} == {"lamps"}
    assert get_sources(results) == {"fallback"}
    assert get_sources(model.recommend([[rare_item]])[0]) == {"fallback"}
    assert get_sources(model.recommend([[rare_item, "boots-0"]])[0]) == {"learned"}
    assert len(model.similar(rare_item, 500)) == 119
    assert get_ids(model.similar(rare_item, 1, ["tents-4"])) == ["tents-4"]
    assert model.similar(rare_item, min_events=0) == plain_model.similar(rare_item)
    assert model.similar(rare_item, blend=False) == plain_model.similar(rare_item)
    unlabelled = replace(model, vocabulary=model.vocabulary.set_column(2, "label", pa.nulls(120, "string")))
    popular_items = [plain_model.items[0], *plain_model.items[2:11]]
    assert get_ids(unlabelled.similar(rare_item, denied=["socks-1"])) == popular_items
