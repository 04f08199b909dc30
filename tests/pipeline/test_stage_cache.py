"""The cached ingestion stage: when it is reused, and its file permissions."""

import stat
from pathlib import Path

import pytest
from ingest_harness import generate_shop_rows, to_csv

from trailvec.ingest.readers.fingerprint import is_pure_condition
from trailvec.pipeline.cache import open_workspace
from trailvec.pipeline.stages import run_ingest_stage
from trailvec.settings import parse_settings
from trailvec.utils.store import Store


@pytest.fixture
def store(tmp_path):
    """An empty store, with log.csv beside it in the working directory."""
    Path("log.csv").write_text(to_csv(generate_shop_rows()))
    return Store(tmp_path / "store")


def ingest_into_store(store, **settings):
    with open_workspace(store, "run", 10**9) as workspace:
        return run_ingest_stage(workspace, "log.csv", parse_settings(settings), {})


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_longer_opt_out_file_takes_effect(store):
    condition = "user_id not in (select user_id from 'opt_out.csv')"
    user_ids = [row[0] for row in generate_shop_rows()]
    Path("opt_out.csv").write_text("user_id,reason\nu0,requested\n")
    first = ingest_into_store(store, where=condition).ingestion_report
    Path("opt_out.csv").write_text("user_id,reason\nu0,requested\nu1,requested\n")
    second = ingest_into_store(store, where=condition).ingestion_report
    assert first.dropped["where"] == user_ids.count("u0")
    assert second.dropped["where"] == user_ids.count("u0") + user_ids.count("u1")


def test_pure_condition_is_cached(store):
    assert [ingest_into_store(store, where="user_id <> 'u0'").is_cached for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("condition", "is_pure"),
    [
        ("Quantity > 0 and price * 2 between 1 and 5", True),
        ("lower(country) in ('de', 'fr') and sku not like 'X%' -- comment", True),
        ("coalesce(brand, '') <> '' and time >= date '2024-01-01'", True),
        ("time > now() - interval 30 day", False),
        ("time::date < current_date", False),
        ("time < CURRENT_TIMESTAMP", False),
        ("time < localtimestamp", False),
        ("time < today()", False),
        ("random() < 0.5", False),
        ("exists (from 'blocked.parquet' where id = user_id)", False),
        ("not valid sql (", False),
    ],
)
def test_only_conditions_without_files_or_clocks_are_pure(condition, is_pure):
    assert is_pure_condition(condition) == is_pure


def test_user_data_becomes_private_in_a_store_of_an_earlier_release(store):
    for name in (
        "cache/events-0123/batch",
        "inventories",
        "snapshots/0123",
        "downloads",
        "work",
        "artifacts",
    ):
        (store.root / name).mkdir(parents=True)
        (store.root / Path(name).parts[0]).chmod(0o755)
    (store.root / "set_aside.jsonl").touch(0o644)
    with Path("log.csv").open("a") as file:
        file.write("u1,a,no time,view\n")

    sessions = ingest_into_store(store)
    assert {get_mode(store.root / name) for name in ("cache", "snapshots", "downloads", "work")} == {0o700}
    assert get_mode(store.root / "artifacts") == 0o755
    quarantine_path = sessions.ingestion_report.set_aside
    assert "u1" in quarantine_path.read_text()
    assert get_mode(quarantine_path) == 0o600
    assert {get_mode(path) for path in sessions.corpus_directory.iterdir()} == {0o600}
    assert not (store.root / "inventories").exists()
    assert not list(store.root.glob("cache/events-*"))
