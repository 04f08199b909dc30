"""Request bodies from parsing to their JSON responses, without the transport."""

import json

import pytest
from starlette.exceptions import HTTPException

from trailvec.errors import DataError, UnknownItemError
from trailvec.serving.batching import execute_jobs
from trailvec.serving.examples import build_request_examples
from trailvec.serving.jobs import parse_job
from trailvec.serving.payloads import REQUEST_TYPES


def build_job(path, body):
    return parse_job(REQUEST_TYPES[path], json.dumps(body).encode())


def execute_bodies(model, path, *bodies):
    """Return the decoded response or the exception of each body, after executing all of them together."""
    results = execute_jobs(model, [build_job(path, body) for body in bodies])
    return [result if isinstance(result, Exception) else json.loads(result) for result in results]


def to_dicts(results):
    return [result.to_dict() for result in results]


def test_merged_rank_requests_keep_their_own_candidates(catalog_model):
    bodies = [
        {"items": ["boots-0"], "candidates": ["x", "tents-4", "boots-6"]},
        {"items": [{"item": "tents-4"}], "candidates": ["socks-1", 5]},
        {"candidates": ["lamps-5", "socks-1"]},
    ]
    assert len({build_job("/rank", body).batch_key for body in bodies}) == 1
    for body, response in zip(bodies, execute_bodies(catalog_model, "/rank", *bodies), strict=True):
        expected = catalog_model.rank_candidates(body.get("items", []), body["candidates"])
        assert response["results"] == to_dicts(expected)
        assert len(expected) == len(body["candidates"])


def test_trending_requests_match_the_model(catalog_model):
    bodies = [{}, {}, {"item": "boots-0"}, {"offset": 3, "fields": ["label", "colour"], "reasons": True}]
    for body, response in zip(bodies, execute_bodies(catalog_model, "/trending", *bodies), strict=True):
        assert response["results"] == to_dicts(catalog_model.get_trending(**body))
    assert parse_job(REQUEST_TYPES["/trending"], b"").request.k == 20


def test_unknown_id_fails_only_its_own_query(catalog_model):
    bodies = {"items": ["x", "boots-0", "y"]}, {"item": "z"}, {"items": ["boots-0"]}, {"items": ["x"]}
    mixed, single, valid, failed = execute_bodies(catalog_model, "/similar", *bodies)
    expected = to_dicts(catalog_model.similar("boots-0"))
    assert mixed["results"] == [[], expected, []]
    messages = {error["index"]: error["error"][:16] for error in mixed["errors"]}
    assert messages == {0: "Unknown item 'x'", 2: "Unknown item 'y'"}
    assert isinstance(single, UnknownItemError)
    assert valid == {"version": None, "results": [expected]}
    assert (failed["results"], len(failed["errors"])) == ([[]], 1)

    body = {"sessions": [["boots-0"], ["boots-0", "x", "y"]], "unknown": "error"}
    (response,) = execute_bodies(catalog_model, "/recommend", body)
    assert (list(map(len, response["results"])), response["errors"][0]["index"]) == ([20, 0], 1)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/trending", {"offset": 10_001}, "10,000 skipped results"),
        ("/similar", {"items": ["a"] * 20, "offset": 9000}, "100,000 results"),
        ("/rank", {"candidates": [None] * 5001}, "5,000 candidates"),
        ("/trending", {"fields": [None] * 51}, "50 names in fields"),
        ("/trending", {"k": 70_000, "fields": ["a", "b"], "reasons": True}, "200,000 field values"),
    ],
)
def test_limits_apply_before_ranking(path, body, message):
    with pytest.raises(HTTPException, match=f"413: .*{message}"):
        build_job(path, body)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/similar", {"sessions": [["a"]]}, "a batch of ids in items"),
        ("/similar", {"item": ["a", "b"]}, "a batch of ids in items"),
        ("/similar", {"items": [["a", "b"]]}, "For a session, use /recommend"),
        ("/recommend", {"item": "a"}, "one session in items"),
        ("/recommend", {"items": ["a"], "candidates": ["b"]}, "'candidates' belongs to /rank"),
        ("/rank", {"items": ["a"]}, "the ids to order in candidates"),
        ("/trending", {"ofset": 1}, "Did you mean 'offset'"),
        ("/trending", {"limit": 1}, "The fields are: active_within, allowed"),
        ("/trending", {"page": 1}, "The fields are: "),
    ],
)
def test_error_names_the_field_to_use(path, body, message):
    with pytest.raises(HTTPException, match=f"422: .*{message}"):
        build_job(path, body)


def test_batch_in_the_session_field_names_the_batch_field(catalog_model):
    (error,) = execute_bodies(catalog_model, "/recommend", {"items": [["boots-0"], ["socks-1"]]})
    assert isinstance(error, DataError)
    assert "a batch of sessions in sessions" in str(error)


@pytest.mark.parametrize("model_fixture", ["plain_model", "catalog_model"])
@pytest.mark.parametrize("path", REQUEST_TYPES)
def test_every_documented_example_returns_results(request, model_fixture, path):
    model = request.getfixturevalue(model_fixture)
    bodies = build_request_examples(model)[path].values()
    assert bodies
    for response in execute_bodies(model, path, *bodies):
        assert response["results"]
        assert all(response["results"])
        assert "errors" not in response
