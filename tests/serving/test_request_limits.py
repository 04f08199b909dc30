"""Size limits, timeouts and the isolation of heavy requests in `trailvec serve`."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from starlette.exceptions import HTTPException

from trailvec.model import Model
from trailvec.serving import app, heavy_requests, jobs, messages, protocol
from trailvec.serving.jobs import parse_job
from trailvec.serving.payloads import RecommendRequest, SimilarRequest
from trailvec.serving.served_models import ServedModels

HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
PARTIAL_HEADER = b"POST /similar HTTP/1.1\r\nHost: loc"
TEST_TIMEOUT_SECONDS = 30


def create_app(model):
    models = ServedModels({"items": SimpleNamespace(model=model, version=1, problem=None)})
    state = SimpleNamespace(stock=SimpleNamespace(unavailable_ids=frozenset()), problem=None)
    return app.create_app(models, state, None, 1024)


def create_client(model):
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(model)), base_url="http://localhost")


def create_mapping(key_count, value):
    return dict.fromkeys(map(str, range(key_count)), value)


@pytest.mark.parametrize(
    ("create_body", "expected_limit"),
    [
        (lambda: {"items": [None] * 800_000}, "100,000 events"),
        (lambda: {"sessions": [None] * 1001}, "1,000 queries"),
        (lambda: {"sessions": [[[]] * 100_001]}, "100,000 sessions"),
        (lambda: {"unknown_field": [[]] * 250_000}, "250,000 opening brackets"),
        (lambda: {"items": [create_mapping(101, 0)]}, "100 fields in an event"),
        (lambda: create_mapping(101, 0), "100 fields"),
        (lambda: {"allowed": [0] * 500_001}, "500,000 ids in allowed"),
        (lambda: {"denied": [0] * 500_001}, "500,000 ids in denied"),
        (lambda: {"where": ["price<5"] * 1001}, "1,000 conditions in where"),
        (lambda: {"where": {"brand": {"!=": ["a"] * 10_001}}}, "10,000 listed values in where"),
        (lambda: {"boost": {"brand": create_mapping(1001, 2)}}, "1,000 conditions in boost"),
        (lambda: {"within": create_mapping(1001, 2)}, "1,000 conditions in within"),
        (lambda: {"cap": create_mapping(1001, 2)}, "1,000 conditions in cap"),
    ],
)
def test_sizes_are_checked_before_validation(create_body, expected_limit, monkeypatch):
    monkeypatch.setattr(RecommendRequest, "model_validate", lambda _: pytest.fail("Validation ran."))
    with pytest.raises(HTTPException) as raised:
        parse_job(RecommendRequest, json.dumps(create_body()).encode())
    assert raised.value.status_code == 413
    assert expected_limit in raised.value.detail


@pytest.mark.parametrize(
    ("request_type", "create_body"),
    [
        (RecommendRequest, lambda count: {"items": [None] * count}),
        (RecommendRequest, lambda count: {"sessions": [[[{"time": []}] * 3] * 3] * count}),
        (RecommendRequest, lambda count: {"denied": [None] * count, "allowed": [None] * count}),
        (SimilarRequest, lambda count: {"item": [None] * count, "items": [None] * count}),
        (SimilarRequest, lambda count: {"where": {"brand": [None] * count}}),
        (
            SimilarRequest,
            lambda count: dict.fromkeys(["where", "boost", "within", "cap"], create_mapping(count, None)),
        ),
    ],
)
def test_validation_stops_at_the_first_invalid_entry(request_type, create_body):
    def count_errors(entry_count):
        with pytest.raises(HTTPException) as raised:
            parse_job(request_type, json.dumps(create_body(entry_count)).encode())
        return raised.value.__context__.error_count()

    assert count_errors(500) == count_errors(1)


def test_an_integer_id_of_any_length_is_exact():
    assert parse_job(SimilarRequest, b'{"item": 12345678901234567890123}').queries == [
        12345678901234567890123
    ]


@pytest.mark.parametrize(
    ("options", "is_heavy"),
    [
        ({"where": {"brand": "a", "price": {"<": 5}}, "cap": {"brand": 2}, "boost": {"price<3": 2}}, False),
        ({"where": ["price<5"] * 100}, True),
        ({"cap": {"brand": 1}, "k": 100}, True),
        ({"cap": {"brand": 1}, "boost": {"brand": create_mapping(5, 2)}}, True),
    ],
)
def test_a_short_body_is_heavy_if_it_may_need_many_passes(options, is_heavy):
    assert parse_job(SimilarRequest, json.dumps({"item": "a"} | options).encode()).is_heavy == is_heavy


@pytest.mark.parametrize(
    ("owner", "function_name", "options"),
    [
        (jobs, "check_request_size", {"denied": ["boots-1"] * 10_000}),
        (Model, "similar_batch", {"where": ["colour!=red"] * 100}),
    ],
    ids=["validation", "ranking"],
)
def test_a_blocked_heavy_request_stalls_no_other_request(
    catalog_model, monkeypatch, owner, function_name, options
):
    started, released = threading.Event(), threading.Event()
    original = getattr(owner, function_name)

    def pause_first_call(*arguments, **keywords):
        if not started.is_set():
            started.set()
            assert released.wait(TEST_TIMEOUT_SECONDS)
        return original(*arguments, **keywords)

    async def send_requests():
        async with create_client(catalog_model) as client:
            blocked = asyncio.create_task(client.post("/similar", json={"item": "boots-0"} | options))
            await asyncio.to_thread(started.wait, TEST_TIMEOUT_SECONDS)
            light = await client.post("/similar", json={"item": "boots-0"})
            heavy = await client.post("/similar", json={"items": ["boots-0"] * 200})
            assert not blocked.done()
            released.set()
            return [response.status_code for response in (light, heavy, await blocked)]

    monkeypatch.setattr(owner, function_name, pause_first_call)
    assert asyncio.run(send_requests()) == [200, 200, 200]


def test_ranking_a_heavy_request_times_out(catalog_model, monkeypatch):
    async def send_batch():
        async with create_client(catalog_model) as client:
            return await client.post("/similar", json={"items": ["boots-0"] * 200})

    monkeypatch.setattr(heavy_requests, "RANKING_TIMEOUT_SECONDS", 0)
    response = asyncio.run(send_batch())
    assert response.status_code == 413
    assert "Ranking a request may take 0 s" in response.json()["error"]


@asynccontextmanager
async def open_connection(model):
    """Yield a reader and a writer that are connected to an in-process server on loopback."""
    config = uvicorn.Config(
        create_app(model),
        port=0,
        http=protocol.HeaderLimitProtocol,
        lifespan="off",
        log_config=None,
        timeout_keep_alive=75,
    )
    server = uvicorn.Server(config)
    server_task = asyncio.create_task(server.serve())
    async with asyncio.timeout(TEST_TIMEOUT_SECONDS):
        while not server.started:
            await asyncio.sleep(0.01)
        reader, writer = await asyncio.open_connection(*server.servers[0].sockets[0].getsockname())
        try:
            yield reader, writer
        finally:
            writer.close()
            server.should_exit = True
            await server_task


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(messages, "BODY_TIMEOUT_SECONDS", 0.3)


@pytest.mark.parametrize(
    ("first_bytes", "bytes_after_response"),
    [
        (b"", None),
        (PARTIAL_HEADER, None),
        (HEALTH_REQUEST + PARTIAL_HEADER, None),
        (PARTIAL_HEADER + b"\r\nContent-Length: 9\r\n\r\n{", None),
        (HEALTH_REQUEST, PARTIAL_HEADER),
        (HEALTH_REQUEST, b"\r\n"),
        (PARTIAL_HEADER + b"\r\nContent-Length: 9000000\r\n\r\n", b"{"),
    ],
    ids=["nothing", "header", "pipelined", "body", "second header", "blank line", "rejected body"],
)
def test_an_incomplete_request_is_disconnected(
    catalog_model, short_timeouts, first_bytes, bytes_after_response
):
    async def read_until_closed():
        async with open_connection(catalog_model) as (reader, writer):
            writer.write(first_bytes)
            if bytes_after_response:
                await reader.readuntil(b"}")
                writer.write(bytes_after_response)
            await reader.read()
            return reader.at_eof()

    assert asyncio.run(read_until_closed())


def test_an_idle_keep_alive_connection_outlives_the_header_timeout(catalog_model, short_timeouts):
    async def send_two_requests():
        async with open_connection(catalog_model) as (reader, writer):
            writer.write(HEALTH_REQUEST)
            await reader.readuntil(b"}")
            await asyncio.sleep(0.6)
            writer.write(HEALTH_REQUEST)
            return await reader.readline()

    assert b"200 OK" in asyncio.run(send_two_requests())


def test_oversized_headers_are_rejected(catalog_model):
    async def send_long_header():
        async with open_connection(catalog_model) as (reader, writer):
            writer.write(PARTIAL_HEADER.ljust(protocol.MAX_HEADER_BYTES + 1, b"a"))
            return await reader.read()

    assert b"65,536 bytes" in asyncio.run(send_long_header())
