"""The import of histories from a log, and how it combines with live events, erasure and earlier imports."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.csv
import pytest
from commands import run_command, run_json_command
from synthetic_models import with_metadata

import trailvec
from trailvec.state import importing, store
lazy from trailvec.flows import schedule

DAY = 86_400
NOW = int(time.time())
OLD_TIME = 1_300_000_000
COLUMNS = {"user": "user", "item": "item", "time": "time", "event": "event"}


@pytest.fixture(scope="module")
def personal_model(plain_model):
    return with_metadata(plain_model, settings={"task": "personal"})


@pytest.fixture
def sqlite_settings(tmp_path):
    return {"store": tmp_path / "store"}


def create_log(*rows):
    """Return a table of (user, item, seconds since 1970) rows, or of rows that also have an event type."""
    records = [
        {
            "user": user,
            "item": item,
            "time": datetime.fromtimestamp(seconds, UTC),
            "event": next(iter(event_types), "view"),
        }
        for user, item, seconds, *event_types in rows
    ]
    return pa.Table.from_pylist(records)


def import_rows(settings, *rows, **other_settings):
    return trailvec.import_histories(create_log(*rows), **settings, **COLUMNS, **other_settings, threads=1)


def fetch_sessions(settings, model, user="ann"):
    history = trailvec.open_state(**settings).fetch_query(model, user)
    return [[event.item for event in session] for session in history]


def test_an_old_log_is_imported_within_the_limits(state_settings, personal_model, monkeypatch):
    monkeypatch.setattr(importing, "_BATCH_EVENTS", 3)
    quoted_user = 'b"o\\b, é'
    result = import_rows(
        state_settings,
        ("ann", "lamps-5", OLD_TIME - 20 * DAY),
        ("ann", "tents-4", OLD_TIME - DAY - 5),
        ("ann", "boots-0", OLD_TIME - DAY),
        (quoted_user, 'an "unknown" item', OLD_TIME - 9),
        (quoted_user, "boots-6", OLD_TIME - 8, "Purchase"),
        ("ann", "socks-1", OLD_TIME - 5),
        ("ann", "lamps-5", OLD_TIME - 3, "remove_from_cart"),
        ("ann", "boots-6", OLD_TIME),
        ("cy", "boots-6", OLD_TIME - 15 * DAY),
        history_max_events=3,
        history_max_age="10d",
    )
    assert result == (2, 5, 0, {"event_type": 1, "too_old": 2, "too_many": 1})
    assert fetch_sessions(state_settings, personal_model) == [["boots-0"], ["socks-1", "boots-6"]]
    state = trailvec.open_state(**state_settings, history_max_age="10d")
    assert state.fetch_query(personal_model, quoted_user) == [
        [("boots-6", "purchase", (OLD_TIME - 8) * 10**6)]
    ]
    assert state.add_events([{"user": "cy", "item": "boots-0", "time": OLD_TIME + 5}]).accepted == 1

    monkeypatch.setattr(store, "get_current_time", lambda: int((NOW + 9.5 * DAY) * 1e6))
    assert len(state.fetch_query(personal_model, "ann")) == 1


def test_an_import_keeps_live_events_and_doubles_none(state_settings, personal_model):
    live_events = [("boots-0", NOW - 300), ("tents-4", NOW - 200), ("boots-0", NOW - 5)]
    trailvec.open_state(**state_settings).add_events(
        [{"user": "ann", "item": item, "time": seconds} for item, seconds in live_events]
    )
    import_rows(state_settings, ("ann", "boots-0", NOW - 302), ("ann", "socks-1", NOW - 100))
    assert fetch_sessions(state_settings, personal_model) == [["boots-0", "tents-4", "socks-1", "boots-0"]]


def test_an_import_replaces_only_its_own_period(sqlite_settings, personal_model):
    import_rows(sqlite_settings, *(("ann", "boots-0", NOW - days * DAY) for days in (9, 6, 3)))
    import_rows(sqlite_settings, ("ann", "socks-1", NOW - 7 * DAY), ("bob", "socks-1", NOW - 5 * DAY))
    assert fetch_sessions(sqlite_settings, personal_model) == [["boots-0"], ["socks-1"], ["boots-0"]]


def test_a_longer_log_replaces_the_imported_events(sqlite_settings, personal_model):
    import_rows(sqlite_settings, ("ann", "boots-0", NOW - 2 * DAY))
    import_rows(sqlite_settings, ("ann", "socks-1", NOW - 3 * DAY), ("ann", "tents-4", NOW - DAY))
    assert fetch_sessions(sqlite_settings, personal_model) == [["socks-1"], ["tents-4"]]


def test_a_scheduled_run_imports_its_log(tmp_path, personal_model, sqlite_settings, monkeypatch):
    log = tmp_path / "log.csv"
    pyarrow.csv.write_csv(create_log(("ann", "boots-0", NOW - DAY), ("ann", "socks-1", NOW + DAY)), log)
    result = SimpleNamespace(version=1, status="promoted", reasons=[], stale=None, delivery_faults=[])
    monkeypatch.setattr(schedule, "run_training", lambda *_, **__: result)
    settings = sqlite_settings | COLUMNS | {"log": log, "threads": 1}
    assert schedule.retrain.fn(settings).is_completed()
    assert fetch_sessions(sqlite_settings, personal_model) == []
    assert schedule.retrain.fn(settings | {"import_histories": True}).is_completed()
    assert fetch_sessions(sqlite_settings, personal_model) == [["boots-0"]]
    failed_state = schedule.retrain.fn(settings | {"import_histories": True, "user": "absent"})
    assert failed_state.is_failed()
    assert "Histories were not imported" in failed_state.message


def test_an_import_does_not_restore_an_erased_user(state_settings, personal_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "get_current_time", lambda: (NOW - 5 * DAY) * 10**6)
        for user in ("ann", "bob"):
            trailvec.open_state(**state_settings).erase_user(user)
    rows = [(user, "boots-0", NOW - 6 * DAY) for user in ("ann", "bob", "cy")]
    result = import_rows(state_settings, *rows, ("bob", "socks-1", NOW - DAY))
    assert (result.users, result.erased_users) == (2, 1)
    assert fetch_sessions(state_settings, personal_model) == []
    assert fetch_sessions(state_settings, personal_model, "bob") == [["socks-1"]]


def test_commands_import_an_untimed_log_and_erase_a_user(tmp_path, personal_model, sqlite_settings):
    log = tmp_path / "orders.csv"
    columns = {"user": ["ann"] * 3, "order": ["o1", "o1", "o2"], "item": ["boots-0", "socks-1", "tents-4"]}
    pyarrow.csv.write_csv(pa.table(columns), log)
    store_flags = ["--store", sqlite_settings["store"]]
    flags = [*store_flags, "--session", "order", "--threads", 1]
    assert "user column" in run_command("import-histories", log, *flags, "--user", "", status=2)
    assert run_json_command("import-histories", log, *flags)["users"] == 1
    trailvec.open_state(**sqlite_settings).add_events([{"user": "ann", "item": "lamps-5"}])
    assert fetch_sessions(sqlite_settings, personal_model) == [
        ["boots-0", "socks-1"],
        ["tents-4"],
        ["lamps-5"],
    ]

    run_command("erase-user", "ann", *store_flags)
    assert "Skipped 1 erased" in run_command("import-histories", log, *flags)
    assert fetch_sessions(sqlite_settings, personal_model) == []
    assert not any((sqlite_settings["store"] / "work").iterdir())


def test_the_availability_command_replaces_the_set(tmp_path):
    file = tmp_path / "sold-out.txt"
    for text, expected in [("b\na\n\na\n", ["a", "b"]), ('"c",0\n d \n', ["c", "d"]), ("", [])]:
        file.write_text(text)
        run_command("availability", "--unavailable", file, "--store", tmp_path)
        assert run_json_command("availability", "--store", tmp_path) == {"unavailable": expected}
