"""The HTTP interface of `trailvec serve`, against a real process on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import synthetic_models
from model_server import start_trailvec_server
from prometheus_client.parser import text_string_to_metric_families

from trailvec.model import Model
from trailvec.serving.payloads import RecommendRequest, SimilarRequest
from trailvec.serving.request_limits import MAX_BODY_BYTES

VERSION = 7
SESSION = ["boots-0", "nothing", "socks-1"]
COMMON_OPTIONS = [
    {},
    {"k": 500},
    {"allowed": ["boots-6", "tents-4", "boots-new", 5], "denied": ["tents-4"]},
    {"allowed": []},
    {"where": {"colour": ["red", "blue"], "category": "lamps"}},
    {"same": "category", "different": "colour"},
    {"blend": False, "exact": True},
    {"unknown": "popular"},
    {"where": "colour=green", "cap": {"category": 2}, "boost": {"category": {"tents": 2}}, "min_score": 0.1},
    {"min_events": 200, "active_within": "off", "stored_denied": False},
]


@pytest.fixture(scope="module")
def served_directory(catalog_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served") / "shop"
    synthetic_models.with_metadata(catalog_model, model_version=VERSION).save(directory)
    return directory


@pytest.fixture(scope="module")
def model(served_directory):
    return Model.open(served_directory)


@pytest.fixture(scope="module")
def client(served_directory):
    with (
        start_trailvec_server("--model", served_directory, "--workers", 1, "--max-queue", 64) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        yield client
        assert "Traceback" not in server.log.read_text()


def to_dicts(results):
    return [result.to_dict() for result in results]


def fetch_metric_values(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


@pytest.mark.parametrize("options", [*COMMON_OPTIONS, {"score": "context"}, {"relation": "complement"}])
def test_similar_matches_python(client, model, options):
    item_ids = ["boots-0", "socks-new", "tents-4"]
    expected = list(map(to_dicts, model.similar_batch(item_ids, **options)))
    assert client.post("/similar", json={"items": item_ids} | options).json()["results"] == expected
    single_response = client.post("/similar", json={"item": item_ids[0]} | options).json()
    assert single_response == {"version": VERSION, "results": to_dicts(model.similar(item_ids[0], **options))}


@pytest.mark.parametrize("options", [*COMMON_OPTIONS, {"exclude_seen": True}, {"relation": "complement"}])
def test_recommend_matches_python(client, model, options):
    timed_session = [
        {"item": "tents-4", "event": "cart", "time": "2025-03-01T10:05:00Z"},
        {"item": "lamps-5", "time": 1740823200},
    ]
    sessions = [SESSION, timed_session, ["socks-new", {"item": "boots-6"}], [], [12]]
    expected = list(map(to_dicts, model.recommend(sessions, **options)))
    assert client.post("/recommend", json={"sessions": sessions} | options).json()["results"] == expected
    single_response = client.post("/recommend", json={"items": timed_session} | options).json()
    assert single_response == {"version": VERSION, "results": expected[1]}


def test_vector_accepts_integer_components(client, model):
    results = client.post("/similar", json={"item": [1, 0] * 8, "k": 3}).json()["results"]
    assert results == to_dicts(model.similar([1.0, 0.0] * 8, 3))


def test_empty_batch_returns_no_lists(client):
    assert client.post("/similar", json={"items": []}).json()["results"] == []
    assert client.post("/recommend", json={"sessions": []}).json()["results"] == []


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_error"),
    [
        ("/similar", {"item": "boots-0", "deneid": ["a"]}, 422, "field 'deneid'. Did you mean 'denied'?"),
        ("/similar", {"item": "boots-0", "exclude_seen": True}, 422, "'exclude_seen'"),
        ("/recommend", {"items": [{"item": "a", "tme": 1}]}, 422, "Unknown field 'tme' in items"),
        ("/recommend", {"items": ["a", {"event": "view"}]}, 422, "items[1].item: Field required"),
        ("/recommend", {"items": [{"item": "a", "time": "soon"}]}, 422, "A time is"),
        ("/recommend", {"items": "boots-0"}, 422, "items: Input should be a valid array"),
        ("/recommend", {"items": [], "sessions": []}, 422, "exactly one"),
        ("/recommend", {"items": [], "denied": "boots-0"}, 422, "denied"),
        ("/similar", {"k": 3}, 422, "exactly one of these fields: item, items"),
        ("/similar", {"item": "nothing"}, 404, "Unknown item 'nothing'"),
        ("/similar", {"item": 1.5}, 422, "item"),
        ("/similar", {"item": [0.5, 1.5]}, 422, "16 finite numbers"),
        ("/similar", {"item": [10**400] * 16}, 422, "item"),
        ("/similar", {"item": []}, 422, "item"),
        ("/similar", {"item": "boots-0", "k": 0}, 422, "k:"),
        ("/similar", {"item": "boots-0", "k": True}, 422, "k:"),
        ("/similar", {"item": "boots-0", "same": "size"}, 422, "no attribute 'size'"),
        ("/similar", {"item": "boots-0", "where": {"category": "bots"}}, 422, "'boots'"),
        ("/similar?denied=socks-1", {"item": "boots-0"}, 422, "'denied'"),
        ("/similar", ["boots-0"], 400, "JSON object"),
        ("/similar", b'{"item": ', 400, "JSON object"),
        ("/similar", b'{"item": "\\ud800"}', 400, "JSON object"),
        ("/similar", b"[" * 100_000, 400, "JSON object"),
        ("/similar", {"item": "boots-0", "k": 10**30}, 413, "100,000 results"),
        ("/similar", {"items": ["boots-0"] * 1001}, 413, "1,000 queries"),
        ("/recommend", {"sessions": [[["a"] * 50_001] * 2]}, 413, "100,000 events"),
        ("/nearest", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_reports_its_cause(client, path, body, expected_status, expected_error):
    response = client.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert (response.status_code, response.json()["version"]) == (expected_status, VERSION)
    assert expected_error in response.json()["error"]


def test_unsupported_method_gets_an_error_body(client):
    response = client.get("/similar")
    assert (response.status_code, response.json()) == (
        405,
        {"version": VERSION, "error": "Method Not Allowed"},
    )


def test_oversized_body_is_rejected_with_or_without_content_length(client):
    for content in (b" " * (MAX_BODY_BYTES + 1), iter([b" " * 2**20] * 5)):
        response = client.post("/similar", content=content)
        assert response.status_code == 413
        assert "4,194,304 bytes" in response.json()["error"]


def test_heavy_overload_gets_503_while_light_requests_succeed(client):
    heavy_body = json.dumps({"sessions": [SESSION * 30] * 1000, "k": 100})
    with ThreadPoolExecutor(12) as pool:
        futures = [pool.submit(client.post, "/recommend", content=heavy_body) for _ in range(12)]
        assert client.post("/similar", json={"item": "boots-0"}).status_code == 200
    responses = {future.result().status_code: future.result() for future in futures}
    assert responses.keys() == {200, 503}
    assert responses[503].headers["Retry-After"] == "1"
    assert client.post("/recommend", content=heavy_body).status_code == 200


def test_health_reports_the_version(client):
    assert client.get("/health").json() == {"status": "ok", "version": VERSION, "problem": None}
    assert client.head("/health").status_code == 200


def test_metrics_count_requests_and_report_the_version(client):
    key = ("trailvec_requests_total", "/similar", "404")
    previous_count = fetch_metric_values(client).get(key, 0)
    client.post("/similar", json={"item": "nothing"})
    values = fetch_metric_values(client)
    assert values[key] == previous_count + 1
    assert values["trailvec_model_version",] == VERSION


@pytest.mark.parametrize(
    ("path", "request_type"), [("/similar", SimilarRequest), ("/recommend", RecommendRequest)]
)
def test_openapi_document_describes_every_field_and_error(client, path, request_type):
    document = client.get("/openapi.json").json()
    operation = document["paths"][path]["post"]
    schema_name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    properties = document["components"]["schemas"][schema_name]["properties"]
    assert properties.keys() == request_type.model_fields.keys()
    assert all(field["description"] for field in properties.values())
    assert operation["responses"].keys() == {"200", "400", "401", "403", "404", "408", "413", "422", "503"}


def test_swagger_page_works_offline_and_sends_a_request(client, page):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(str(client.base_url))
    page.get_by_text("/recommend", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    with page.expect_response("**/recommend") as response_info:
        page.get_by_role("button", name="Execute").click()
    assert len(response_info.value.json()["results"]) == 5
    assert all(url.startswith((str(client.base_url), "data:", "blob:")) for url in requested_urls)
