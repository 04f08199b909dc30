"""Turn a request body into a job: check its size, validate it, and estimate its cost. Then execute it.

Costs are weights. One unit is about the work of one short query with no filters.
"""

from collections.abc import Hashable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import orjson
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from trailvec.model import Model
from trailvec.model.results import to_dicts
from trailvec.model.unknown_items import QueryOutcome, isolate_unknown_items
from trailvec.ranking.postprocessing import MAX_BOOST_FACTORS
from trailvec.serving.payloads import QueryRequest
from trailvec.serving.request_limits import (
    MAX_DETAIL_VALUES,
    MAX_OFFSET,
    MAX_RESULTS,
    RequestSize,
    check_container_count,
    check_limit,
    check_request_size,
)
from trailvec.serving.validation_errors import format_validation_error

MAX_LIGHT_WEIGHT = 64
"""The largest worst-case weight of a request that is ranked on the event loop."""

# The amounts of other work that cost about one unit of weight.
_EVENTS_PER_WEIGHT = 50
_RESULTS_PER_WEIGHT = 200
_BODY_BYTES_PER_WEIGHT = 4096

type JobResult = bytes | Exception


class QueryJob(NamedTuple):
    """A validated request, ready for ranking.

    Attributes:
        batch_key: Jobs with equal keys can share one call of the model.
        request: The validated body.
        queries: Its queries. A single query is a list of one.
        is_batch: Whether the response holds a list for each query, instead of one list.
        weight: Its expected cost.
        max_weight: Its worst-case cost.
        max_pass_count: How often each query may be ranked in the worst case.
        listed_ids: If set, it receives the id of each result, for the impression log.
    """

    batch_key: Hashable
    request: QueryRequest
    queries: list[Any]
    is_batch: bool
    weight: int
    max_weight: int
    max_pass_count: int
    listed_ids: list[str] | None = None

    @property
    def is_heavy(self) -> bool:
        """Whether it may take too long for the event loop."""
        return self.max_weight > MAX_LIGHT_WEIGHT

    def with_query(self, query: list[Any]) -> QueryJob:
        """Return this job with another session or history as its only query, and with that cost added."""
        event_count = sum(map(len, query)) if query and type(query[0]) is list else len(query)
        added_weight = event_count // _EVENTS_PER_WEIGHT
        return self._replace(
            queries=[query],
            weight=self.weight + added_weight,
            max_weight=self.max_weight + added_weight * self.max_pass_count,
        )


def parse_job(request_type: type[QueryRequest], body: bytes) -> QueryJob:
    """Return the job for a request body.

    Args:
        request_type: The schema of the request's path.
        body: The undecoded JSON.

    Raises:
        HTTPException: The body is malformed (400), too large (413) or invalid (422). The message names the
            limit or the field.
        DataError: The body has no query, or both a query and a batch.
    """
    fields = decode_object(body or request_type.DEFAULT_BODY)
    size = check_request_size(fields, request_type.SINGLE_FIELD, request_type.BATCH_FIELD)
    request = validate_fields(request_type, fields)

    queries, is_batch = request.get_queries()
    check_limit(request.offset or 0, MAX_OFFSET, "skipped results (offset)")
    result_count = len(queries) * request.depth
    check_limit(result_count, MAX_RESULTS, "results (queries times k, plus any offset)")
    detail_count = len(queries) * request.page_size * (len(request.fields or ()) + request.reasons)
    check_limit(detail_count, MAX_DETAIL_VALUES, "field values and reasons")

    options = request.get_options()
    ranking_weight = max(1, len(queries)) * (1 + request.reasons)
    ranking_weight += size.event_count // _EVENTS_PER_WEIGHT
    ranking_weight += (result_count + detail_count) // _RESULTS_PER_WEIGHT
    decoding_weight = get_decoding_weight(body)
    max_pass_count = _count_max_passes(size, request.depth, has_cap=bool(options.get("cap")))
    max_weight = ranking_weight * max_pass_count + size.condition_count + decoding_weight
    return QueryJob(
        batch_key=(request_type, request.get_query_type(queries), repr(options)),
        request=request,
        queries=queries,
        is_batch=is_batch,
        weight=ranking_weight + decoding_weight,
        max_weight=max_weight,
        max_pass_count=max_pass_count,
    )


def execute_job_group(model: Model, jobs: list[QueryJob]) -> list[JobResult]:
    """Return each job's JSON response, or the error for its unknown item. Other errors propagate.

    Args:
        model: The model in use.
        jobs: Jobs with one batch key, which share one call of the model.
    """
    queries = [job.request.bind_query(query) for job in jobs for query in job.queries]
    outcomes = iter(isolate_unknown_items(partial(jobs[0].request.execute_queries, model), queries))
    return [_encode_response(model, job, list(islice(outcomes, len(job.queries)))) for job in jobs]


def get_decoding_weight(body: bytes) -> int:
    """Return the cost of decoding and validating a body.

    Args:
        body: The undecoded JSON.
    """
    return len(body) // _BODY_BYTES_PER_WEIGHT


def _encode_response(model: Model, job: QueryJob, outcomes: list[QueryOutcome]) -> JobResult:
    """Return a job's JSON response. An error fails a single query's request, but only its slot of a batch."""
    if job.listed_ids is not None:
        job.listed_ids[:] = [
            result.item for outcome in outcomes if not isinstance(outcome, Exception) for result in outcome
        ]
    response: dict[str, Any] = {"version": model.metadata.model_version}
    if not job.is_batch:
        (outcome,) = outcomes
        if isinstance(outcome, Exception):
            return outcome
        return orjson.dumps(response | {"results": to_dicts(outcome)})
    response["results"] = [
        [] if isinstance(outcome, Exception) else to_dicts(outcome) for outcome in outcomes
    ]
    errors = [
        {"index": index, "error": str(outcome)}
        for index, outcome in enumerate(outcomes)
        if isinstance(outcome, Exception)
    ]
    if errors:
        response["errors"] = errors
    return orjson.dumps(response)


def validate_fields[Payload: BaseModel](payload_type: type[Payload], fields: dict[str, Any]) -> Payload:
    """Return a decoded body as payload_type, or raise an HTTPException with status 422."""
    try:
        return payload_type.model_validate(fields)
    except ValidationError as error:
        raise HTTPException(422, format_validation_error(payload_type, error)) from None


def _count_max_passes(size: RequestSize, k: int, *, has_cap: bool) -> int:
    """Return how often a query may be ranked: per distinct boost factor, and under a cap per result."""
    factor_count = min(1 << size.boost_count, MAX_BOOST_FACTORS)
    return factor_count * k if has_cap else factor_count


def decode_object(body: bytes) -> dict[str, Any]:
    """Return a body's JSON object, or raise an HTTPException with status 400 or 413."""
    check_container_count(body)
    # orjson would decode an integer id of more than 64 bits as a float.
    try:
        fields = from_json(body)
    except ValueError as error:
        raise HTTPException(400, f"The body must be a JSON object. Invalid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise HTTPException(400, "The body must be a JSON object.")
    return fields
