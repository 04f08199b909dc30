"""Batching of concurrent requests."""

import asyncio
import json

import pytest
import synthetic_histories
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

import trailvec
from trailvec.errors import DataError, UnknownItemError
from trailvec.model import Model
from trailvec.serving.batching import RequestBatcher, execute_jobs
from trailvec.serving.jobs import parse_job
from trailvec.serving.payloads import RecommendRequest, SimilarRequest

IDS = st.sampled_from(["t0-1", "t0-2", "t1-3", "milk", "nothing"])
EVENTS = st.fixed_dictionaries({"item": IDS}, optional={"time": st.sampled_from([5, 900, "soon"])})
SESSIONS = st.lists(IDS | EVENTS, max_size=3)
HISTORIES = st.lists(SESSIONS, max_size=2)
QUERIES = st.one_of(
    st.tuples(st.just(SimilarRequest), st.fixed_dictionaries({"item": IDS})),
    st.tuples(st.just(SimilarRequest), st.fixed_dictionaries({"items": st.lists(IDS, max_size=3)})),
    st.tuples(st.just(RecommendRequest), st.fixed_dictionaries({"items": SESSIONS | HISTORIES})),
    st.tuples(st.just(RecommendRequest), st.fixed_dictionaries({"sessions": st.lists(SESSIONS, max_size=3)})),
)
OPTIONS = st.sampled_from([{}, {}, {}, {"k": 3}, {"denied": ["t0-3"]}, {"unknown": "error"}])


@pytest.fixture(scope="module", params=["next", "personal"])
def fitted_model(request):
    """A model of each query type, whose deployed ranker re-ranks candidates."""
    histories = synthetic_histories.generate_histories(500)
    sessions = [basket for history in histories for basket in history]
    training_data = sessions if request.param == "next" else histories
    model = trailvec.fit(training_data, task=request.param, dim=8, epochs=2, threads=1, max_cases=400)
    assert model.rankers["recommend"].deployed.sources
    return model


def create_job(request_type, fields):
    return parse_job(request_type, json.dumps(fields).encode())


@given(st.lists(st.tuples(QUERIES, OPTIONS), min_size=4, max_size=20))
def test_batching_changes_no_response_or_error(fitted_model, requests):
    jobs = [create_job(request_type, query | options) for (request_type, query), options in requests]
    individual_results = [execute_jobs(fitted_model, [job])[0] for job in jobs]
    assert list(map(repr, execute_jobs(fitted_model, jobs))) == list(map(repr, individual_results))


def test_history_matches_python_and_needs_the_personal_task(fitted_model):
    history = [["t0-1", "t0-2"], [{"item": "t1-3", "time": 900}]]
    jobs = [create_job(RecommendRequest, fields) for fields in ({"items": history}, {"sessions": [history]})]
    single_result, batch_result = execute_jobs(fitted_model, jobs)
    if fitted_model.takes_histories:
        expected = [result.to_dict() for result in fitted_model.recommend([history])[0]]
        assert json.loads(single_result)["results"] == expected
        assert json.loads(batch_result)["results"] == [expected]
    else:
        assert "task personal" in str(single_result)
        assert isinstance(batch_result, DataError)


def test_queued_requests_share_a_call_and_overflow_is_rejected(catalog_model):
    batch_sizes = []

    class RecordingModel(Model):
        def similar_batch(self, items, **options):
            batch_sizes.append(len(items))
            return catalog_model.similar_batch(items, **options)

    async def submit_requests(item_ids):
        batcher = RequestBatcher(capacity=8)
        model = RecordingModel(catalog_model.vocabulary, None, None)
        jobs = [create_job(SimilarRequest, {"item": item_id}) for item_id in item_ids]
        results = await asyncio.gather(
            *(batcher.submit_job(model, job) for job in jobs), return_exceptions=True
        )
        return list(map(type, results))

    assert asyncio.run(submit_requests(catalog_model.items[:10])) == [bytes] * 8 + [HTTPException] * 2
    assert batch_sizes == [8]
    assert asyncio.run(submit_requests(["boots-0", "?", "socks-1"])) == [bytes, UnknownItemError, bytes]
