"""Live events, erasure, availability and shared records, on SQLite and on a real Redis server."""

import shutil
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from synthetic_models import with_metadata

import trailvec
from trailvec.errors import DataError, SettingsError, StoreError
from trailvec.state import store

DAY = 86_400


@pytest.fixture
def now():
    return int(time.time())


@pytest.fixture
def state(state_settings):
    return trailvec.open_state(**state_settings)


@pytest.fixture(scope="module")
def personal_model(plain_model):
    return with_metadata(plain_model, settings={"task": "personal"})


def create_events(*item_ids, user="ann", **fields):
    return [{"user": user, "item": item_id, **fields} for item_id in item_ids]


def fetch_item_ids(state, model, items=(), user="ann"):
    def to_ids(element):
        return list(map(to_ids, element)) if type(element) is list else getattr(element, "item", element)

    return to_ids(state.fetch_query(model, user, items))


def advance_clock(monkeypatch, seconds):
    monkeypatch.setattr(store, "get_current_time", lambda: int((time.time() + seconds) * 1e6))


def test_events_form_sessions_in_time_order(state, plain_model, personal_model, now):
    state.add_events(create_events("boots-0", "nothing", "socks-1"))
    state.add_events(create_events("tents-4", time=now - 60) + create_events("lamps-5", time=now - DAY))
    assert fetch_item_ids(state, personal_model) == [["lamps-5"], ["tents-4", "boots-0", "socks-1"]]
    assert fetch_item_ids(state, plain_model) == ["tents-4", "boots-0", "socks-1"]
    assert fetch_item_ids(state, plain_model, user="bob") == []


def test_a_stored_query_ranks_like_the_same_events_in_a_request(state, plain_model, now):
    session = [{"item": "boots-0", "event": "View", "time": now - 9}, {"item": "tents-4", "time": now - 5}]
    state.add_events([event | {"user": 7} for event in session])
    assert plain_model.recommend([state.fetch_query(plain_model, "7")]) == plain_model.recommend([session])


def test_request_items_continue_an_open_session_only(state, plain_model, personal_model, monkeypatch):
    state.add_events(create_events("boots-0", "socks-1"))
    assert fetch_item_ids(state, plain_model, ["tents-4"]) == ["boots-0", "socks-1", "tents-4"]
    assert fetch_item_ids(state, plain_model, ["socks-1", "tents-4"]) == ["boots-0", "socks-1", "tents-4"]
    advance_clock(monkeypatch, 3600)
    assert fetch_item_ids(state, plain_model, ["tents-4"]) == ["tents-4"]
    assert fetch_item_ids(state, personal_model, ["tents-4"]) == [["boots-0", "socks-1"], ["tents-4"]]


@pytest.mark.parametrize("identifying_key", [None, "time", "event_id"])
def test_a_retry_adds_nothing(state, plain_model, identifying_key, now):
    events = create_events("boots-0", "socks-1", **{identifying_key: now - 5} if identifying_key else {})
    assert state.add_events(events) == (2, {})
    assert state.add_events(events) == (0, {"duplicate": 2})
    assert fetch_item_ids(state, plain_model) == ["boots-0", "socks-1"]


def test_a_revisit_is_kept(state, plain_model, monkeypatch):
    for item_id in ("boots-0", "socks-1", "boots-0"):
        state.add_events(create_events(item_id))
    advance_clock(monkeypatch, 120)
    state.add_events(create_events("boots-0"))
    assert fetch_item_ids(state, plain_model) == ["boots-0", "socks-1", "boots-0", "boots-0"]


def test_events_that_a_log_would_drop_are_counted(state, plain_model, now):
    events = [
        *create_events("boots-0", event=" Remove_From_Cart"),
        *create_events("boots-0", event="impression"),
        *create_events("boots-0", user="Guest"),
        *create_events("boots-0", time=now + 2 * DAY),
        *create_events("boots-0", time=now - 401 * DAY),
        *create_events("socks-1", event="purchase"),
    ]
    assert state.add_events(events) == (
        1,
        {"event_type": 2, "no_user": 1, "implausible_time": 1, "too_old": 1},
    )
    assert fetch_item_ids(state, plain_model) == ["socks-1"]


def test_log_settings_apply_per_model(state, plain_model, now):
    settings = {"event_types": ["purchase"], "timezone": "Asia/Tokyo", "anonymous_ids": ["0"]}
    purchase_model = with_metadata(plain_model, settings=settings)
    naive_time = datetime.fromtimestamp(now, UTC).replace(tzinfo=None).isoformat()
    events = create_events("boots-0", event="purchase", time=naive_time) + create_events(
        "socks-1", event="view"
    )
    result = state.add_events(events + create_events("boots-0", user=0), [purchase_model, plain_model])
    assert result == (2, {"no_user": 1})
    assert state.fetch_query(purchase_model, "ann") == [("boots-0", "purchase", (now - 9 * 3600) * 10**6)]
    assert fetch_item_ids(state, plain_model) == ["socks-1"]


def test_a_stored_unknown_item_does_not_fail_the_policy_error(state, plain_model):
    strict_model = replace(plain_model, unknown="error")
    state.add_events(create_events("boots-0", "nothing"))
    assert len(strict_model.recommend([state.fetch_query(strict_model, "ann")], k=3)[0]) == 3


@pytest.mark.parametrize(
    "fields",
    [{"time": "soon"}, {"item": ""}, {"user": "a" * 1001}, {"user": 1.5}, {"colour": "red"}],
    ids=lambda fields: str(fields)[:20],
)
def test_a_malformed_event_stores_nothing(tmp_path, plain_model, fields):
    state = trailvec.open_state(store=tmp_path)
    with pytest.raises(DataError, match=r"events\[1\]"):
        state.add_events([*create_events("boots-0"), {"user": "ann", "item": "socks-1"} | fields])
    assert fetch_item_ids(state, plain_model) == []


def test_a_history_is_bounded_in_length_and_age(state_settings, plain_model, monkeypatch):
    state = trailvec.open_state(**state_settings, history_max_events=2, history_max_age="1h")
    state.add_events(create_events("boots-0", "socks-1", "tents-4"))
    assert fetch_item_ids(state, plain_model) == ["socks-1", "tents-4"]
    assert b"boots-0" not in state.fetch_histories(["ann"])[0].live
    advance_clock(monkeypatch, 3601)
    assert fetch_item_ids(state, plain_model) == []


def test_an_expired_history_is_deleted(state_settings):
    state = trailvec.open_state(**state_settings, history_max_age="0.05s")
    assert state.add_events(create_events("boots-0")).accepted == 1
    time.sleep(0.06)
    state.backend.delete_expired()
    assert state.fetch_histories(["ann"]) == [(None, None)]


def test_concurrent_appends_lose_no_event(state_settings, plain_model):
    def append_event(index):
        trailvec.open_state(**state_settings).add_events(create_events("boots-0", event_id=index))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(append_event, range(30)))
    assert len(fetch_item_ids(trailvec.open_state(**state_settings), plain_model)) == 30


def test_an_erased_user_is_not_restored_by_a_late_retry(state, plain_model, now):
    events = create_events("boots-0", time=now - 5)
    state.add_events(events + create_events("boots-0", user="bob"))
    state.erase_user("ann")
    assert state.add_events(events) == (0, {"erased": 1})
    assert fetch_item_ids(state, plain_model, user="bob") == ["boots-0"]
    state.add_events(create_events("socks-1"))
    assert fetch_item_ids(state, plain_model) == ["socks-1"]


def test_the_sqlite_files_are_private_and_lose_an_erased_id(tmp_path):
    state = trailvec.open_state(store=tmp_path / "store")
    assert state.fetch_unavailable() == set()
    assert not (tmp_path / "store").exists()

    def search_files():
        # Another process reads them, because closing a file here would release SQLite's locks on it.
        return subprocess.run(["grep", "-rq", "ann@example.com", directory], check=False).returncode == 0

    directory = tmp_path / "store" / "state"
    state.add_events(create_events("boots-0", user="ann@example.com"))
    assert search_files()
    state.erase_user("ann@example.com")
    assert not search_files()
    for path in (directory, *directory.iterdir()):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def test_a_write_after_the_file_was_deleted_reaches_other_connections(tmp_path):
    state = trailvec.open_state(store=tmp_path)
    state.set_unavailable(["a"])
    shutil.rmtree(tmp_path / "state")
    state.set_unavailable(["b", 7])
    assert trailvec.open_state(store=tmp_path).fetch_unavailable() == {"b", "7"}


def test_a_record_is_updated_atomically(state):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(state.update_record, ["count"] * 20, [lambda value: (value or b"") + b"x"] * 20))
    with pytest.raises(ZeroDivisionError):
        state.update_record("count", lambda _: 1 / 0)
    assert state.fetch_record("count") == b"x" * 20
    assert state.fetch_record("absent") is None


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1", "redis://127.0.0.1:port", "redis://127.0.0.1?colour=red"]
)
def test_a_malformed_state_url_is_rejected(url):
    with pytest.raises(SettingsError, match="state_url"):
        trailvec.open_state(state_url=url)


def test_a_redis_error_holds_no_user_id_or_password(redis_server):
    redis_server.client.config_set("requirepass", "sesame")
    state = trailvec.open_state(state_url=redis_server.url.replace("//", "//:sesame@"))
    redis_server.client.config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="OutOfMemory") as raised:
        state.add_events(create_events("boots-0", user="ann@example.com"))
    assert "ann@" not in str(raised.value)
    assert "sesame" not in str(raised.value)
