"""Users, live events and stock over HTTP, against real servers on loopback."""

import json
import signal
import time
from datetime import date
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from commands import run_json_command, wait_until
from model_server import start_trailvec_server
from synthetic_models import with_metadata

import trailvec
from trailvec.experiments.impressions import ImpressionStore
from trailvec.settings import parse_settings

USER = "ann/b@example.com"
EVENTS = {"events": [{"user": USER, "item": "boots-0"}]}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def served_directory(catalog_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served") / "shop"
    with_metadata(catalog_model, model_version=1).save(directory)
    return directory


@pytest.fixture(scope="module")
def server(served_directory, store):
    with start_trailvec_server("--model", served_directory, "--store", store, "--workers", 1) as server:
        yield server


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client
        client.put("/availability", json={"unavailable": []})


def fetch_item_ids(client, path, **fields):
    response = client.post(path, json=fields).raise_for_status()
    return [result["item"] for result in response.json()["results"]]


def test_a_click_reaches_the_next_query_until_the_user_is_erased(
    client, server, catalog_model, store, served_directory
):
    anonymous_response = client.post("/recommend", json={"items": []}).json()
    assert client.post("/recommend", json={"user": USER}).json() == anonymous_response | {"history": "empty"}

    assert client.post("/events", json=EVENTS).json() == {"accepted": 1, "dropped": {}}
    assert client.post("/events", json=EVENTS).json() == {"accepted": 0, "dropped": {"duplicate": 1}}
    query = trailvec.open_state(store=store).fetch_query(catalog_model, USER)
    assert [event.item for event in query] == ["boots-0"]
    expected = [result.to_dict() for result in catalog_model.recommend([query])[0]]
    assert expected != anonymous_response["results"]
    response = client.post("/recommend", json={"user": USER}).json()
    assert (response["results"], response["history"]) == (expected, "stored")
    flags = ["--user", USER, "--store", store, "--model", served_directory]
    assert [result["item"] for result in run_json_command("recommend", *flags)] == [
        result["item"] for result in expected
    ]

    candidates = ["boots-0", "tents-4", "boots-6"]
    ranked_ids = fetch_item_ids(client, "/rank", user=USER, candidates=candidates, exclude_seen=True)
    assert ranked_ids == ["boots-6", "tents-4"]

    assert client.delete(f"/users/{quote(USER, safe='')}").json() == {"erased": True}
    assert client.post("/recommend", json={"user": USER}).json() == anonymous_response | {"history": "empty"}
    metrics = client.get("/metrics").text
    assert 'path="/users",status="200"' in metrics
    assert "example.com" not in metrics + server.log.read_text()


def test_failed_erasure_of_impressions_can_be_retried(client, store):
    impression_store = ImpressionStore.from_settings(parse_settings({"store": store}))
    path = Path(impression_store.location, impression_store.create_file_name(date(2025, 3, 1)))
    path.parent.mkdir(exist_ok=True)
    path.write_text("not Parquet")
    response = client.delete("/users/ann")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    path.unlink()
    assert client.delete("/users/ann").json() == {"erased": True}


def test_stored_item_without_events_does_not_fail_a_strict_query(catalog_model, store, served_directory):
    inferred_id = catalog_model.catalog["item"][len(catalog_model.items)].as_py()
    events = [{"user": "bob", "item": item_id} for item_id in ("boots-0", inferred_id)]
    state = trailvec.open_state(store=store)
    state.add_events(events, [catalog_model])
    query = state.fetch_query(catalog_model, "bob", unknown="error")
    assert [event.item for event in query] == ["boots-0"]
    flags = ["--unknown", "error", "--store", store, "--model", served_directory]
    results = run_json_command("recommend", "--user", "bob", *flags)
    assert [result["item"] for result in results] == list(dict(catalog_model.recommend([query])[0]))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/similar", {"item": "boots-0", "stored_denied": False}),
        ("/similar", {"item": "boots-0", "blend": False}),
        ("/similar", {"item": "boots-0", "relation": "complement"}),
        ("/similar", {"item": [1.0, 0.0] * 8}),
        ("/recommend", {"items": ["boots-0"]}),
        ("/recommend", {"user": "nobody"}),
        ("/trending", {}),
        ("/rank", {"items": ["boots-0"], "candidates": ["nothing", "other", "boots-6", "tents-4"]}),
    ],
    ids=str,
)
def test_no_list_holds_an_unavailable_item(client, path, fields):
    item_ids = fetch_item_ids(client, path, **fields)
    unavailable = [item_ids[0], item_ids[-1]]
    assert client.put("/availability", json={"unavailable": unavailable}).json() == {"unavailable": 2}
    expected = item_ids[1:-1]
    assert fetch_item_ids(client, path, **fields)[: len(expected)] == expected
    assert not set(unavailable) & set(fetch_item_ids(client, path, **fields))
    assert fetch_item_ids(client, path, **fields, allowed=unavailable) == []
    client.put("/availability", json={"unavailable": []})
    assert fetch_item_ids(client, path, **fields) == item_ids


def test_stock_from_another_process_outlives_a_new_version(client, store, served_directory, catalog_model):
    best_seller = fetch_item_ids(client, "/trending")[0]
    trailvec.open_state(store=store).set_unavailable([best_seller])
    wait_until(lambda: best_seller not in fetch_item_ids(client, "/trending"))
    with_metadata(catalog_model, model_version=2).save(served_directory)
    wait_until(lambda: client.get("/health").json()["version"] == 2)
    assert best_seller not in fetch_item_ids(client, "/trending")
    results = run_json_command("trending", "--store", store, "--model", served_directory)
    assert [result["item"] for result in results] == fetch_item_ids(client, "/trending")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.rebound.example"},
        {"X-Forwarded-For": "192.0.2.1"},
    ],
    ids=str,
)
def test_a_web_page_or_proxy_cannot_write(client, headers):
    events = {"events": [{"user": "mallory", "item": "boots-0"}]}
    responses = [
        client.post("/events", json=events, headers=headers),
        client.put("/availability", json={"unavailable": ["boots-0"]}, headers=headers),
        client.delete("/users/mallory", headers=headers),
    ]
    assert [response.status_code for response in responses] == [403] * 3
    assert client.post("/recommend", json={"user": "mallory"}).json()["history"] == "empty"


def test_the_documented_examples_work(client):
    paths = client.get("/openapi.json").json()["paths"]
    for method, path in [("post", "/events"), ("put", "/availability")]:
        (example,) = paths[path][method]["requestBody"]["content"]["application/json"]["examples"].values()
        client.request(method, path, json=example["value"]).raise_for_status()
    (parameter,) = paths["/users/{user}"]["delete"]["parameters"]
    (user,) = (example["value"] for example in parameter["examples"].values())
    assert client.post("/recommend", json={"user": user}).json()["history"] == "stored"
    client.delete(f"/users/{user}").raise_for_status()
    assert client.post("/recommend", json={"user": user}).json()["history"] == "empty"


def test_a_form_a_preflight_and_a_rebound_read_fail(client, server):
    assert (
        client.post("/events", content=json.dumps(EVENTS), headers={"Content-Type": "text/plain"}).status_code
        == 415
    )
    preflight_headers = {"Origin": "https://other.example", "Access-Control-Request-Method": "PUT"}
    assert (
        "access-control-allow-origin"
        not in client.options("/availability", headers=preflight_headers).headers
    )
    rebound_headers = {"Host": "rebound.example"}
    assert client.post("/recommend", json={"user": USER}, headers=rebound_headers).status_code == 403
    assert client.post("/recommend", json={"items": []}, headers=rebound_headers).status_code == 200
    assert client.delete("/users/nobody", headers={"Origin": server.url}).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_status", "expected_error"),
    [
        ("POST", "/events", {"events": [None] * 10_001}, 413, "10,000 events"),
        ("POST", "/events", {"events": [{"user": "a" * 1001}]}, 413, "1,000 characters"),
        ("POST", "/events", {"events": [{"item": "a"}]}, 422, "events[0].user: Field required"),
        ("POST", "/events", {"events": [{"user": 1, "item": "a", "time": "soon"}]}, 422, "events[0]: A time"),
        ("PUT", "/availability", {"unavailable": [None] * 500_001}, 413, "500,000 ids"),
        ("PUT", "/availability", {}, 422, "unavailable: Field required"),
        ("DELETE", "/users/", None, 422, "/users/ID"),
        ("DELETE", "/users/ann?x", None, 422, "the address has"),
        ("POST", "/recommend", {"user": "a" * 1001}, 413, "1,000 characters in user"),
        ("POST", "/recommend", {"user": "a", "sessions": [[]]}, 422, "cannot be combined with sessions"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_request_reports_its_cause(client, method, path, body, expected_status, expected_error):
    response = client.request(method, path, json=body)
    assert response.status_code == expected_status
    assert expected_error in response.json()["error"]


def test_two_workers_share_redis_and_respond_through_an_outage(served_directory, redis_server):
    flags = ["--model", served_directory, "--state-url", redis_server.url, "--workers", 2]
    # Each request opens a new connection, which either worker may accept.
    headers = {"Authorization": "Bearer sesame", "Connection": "close"}
    with (
        start_trailvec_server(*flags, TRAILVEC_TOKEN="sesame") as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=60) as client,
    ):

        def recommend_for_user():
            return client.post("/recommend", json={"user": USER, "items": ["socks-1"]}).json()

        for method, path in [("POST", "/events"), ("PUT", "/availability"), ("DELETE", "/users/ann")]:
            assert client.request(method, path, json=EVENTS, headers={"Authorization": ""}).status_code == 401
        client.post("/events", json=EVENTS, headers={"Host": "shop.example"}).raise_for_status()
        wait_until(lambda: recommend_for_user()["history"] == "stored")
        unavailable_id = fetch_item_ids(client, "/recommend", items=["socks-1"])[0]
        client.put("/availability", json={"unavailable": [unavailable_id]}).raise_for_status()
        time.sleep(2)
        for _ in range(10):
            assert unavailable_id not in fetch_item_ids(client, "/recommend", items=["socks-1"])
        expected = client.post("/recommend", json={"items": ["socks-1"]}).json()["results"]

        redis_server.process.send_signal(signal.SIGSTOP)
        assert recommend_for_user()["history"] == "unavailable"
        redis_server.kill_process()
        response = recommend_for_user()
        assert (response["results"], response["history"]) == (expected, "unavailable")
        assert "state store is down" in response["warning"]
        assert client.delete(f"/users/{quote(USER, safe='')}").status_code == 503
        wait_until(lambda: "state store" in (client.get("/health").json()["problem"] or ""))

        redis_server.start_process()
        wait_until(lambda: recommend_for_user()["history"] == "stored")
        assert "example.com" not in server.log.read_text()
        assert "Traceback" not in server.log.read_text()


def test_acknowledged_writes_survive_a_kill(served_directory, tmp_path, catalog_model):
    with start_trailvec_server("--model", served_directory, "--store", tmp_path, "--workers", 1) as server:
        httpx.post(f"{server.url}/events", json=EVENTS, timeout=60).raise_for_status()
        httpx.put(f"{server.url}/availability", json={"unavailable": [7]}, timeout=60).raise_for_status()
        server.process.kill()
    state = trailvec.open_state(store=tmp_path)
    assert [event.item for event in state.fetch_query(catalog_model, USER)] == ["boots-0"]
    assert state.fetch_unavailable() == {"7"}
