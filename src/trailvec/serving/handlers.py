"""The handlers that read: authenticate, read the body, select the model and dispatch the job to a queue."""

import time
from collections.abc import Awaitable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response

from trailvec.model import Model
from trailvec.serving.access import AccessPolicy
from trailvec.serving.batching import RequestBatcher
from trailvec.serving.experiments import ServedExperiments
from trailvec.serving.heavy_requests import HeavyRequestPool
from trailvec.serving.jobs import QueryJob, get_decoding_weight, parse_job
from trailvec.serving.messages import build_error_response, build_json_response, read_body
from trailvec.serving.metrics import ServerMetrics
from trailvec.serving.payloads import REQUEST_TYPES, QueryRequest, SessionRequest
from trailvec.serving.responses import HealthResponse, ModelHealth
from trailvec.serving.served_models import ServedModels
from trailvec.serving.state_client import StateClient

HEAVY_CAPACITY_FACTOR = 8
"""The capacity of the heavy requests' queue, as a multiple of max_queue."""
MAX_INLINE_BODY_BYTES = 64 * 1024
"""The largest body that is decoded and validated on the event loop, which takes a few milliseconds."""
_STORED_HISTORY, _EMPTY_HISTORY = b'"history":"stored"', b'"history":"empty"'
_UNAVAILABLE_HISTORY = (
    b'"history":"unavailable","warning":"The state store is down, so this list comes from the request alone."'
)


class RequestHandlers:
    """The read endpoints of one worker process, with its queues. Each takes the raw request.

    Args:
        models: The models in use.
        state: Supplies histories and the unavailable items.
        experiments: Selects a user's variant, and logs impressions.
        access: Authorizes queries and /metrics.
        metrics: Records each query.
        max_queue: The total weight of the light requests that may wait, in single queries.
    """

    def __init__(
        self,
        models: ServedModels,
        state: StateClient,
        experiments: ServedExperiments,
        access: AccessPolicy,
        metrics: ServerMetrics,
        max_queue: int,
    ) -> None:
        self._models = models
        self._state = state
        self._experiments = experiments
        self._access = access
        self._metrics = metrics
        # Heavy requests have their own queue, so that an interactive request never waits behind a bulk one.
        self._batcher = RequestBatcher(max_queue)
        self._heavy_pool = HeavyRequestPool(HEAVY_CAPACITY_FACTOR * max_queue)

    async def handle_query(self, request: Request) -> Response:
        """Return the lists for a request to one of REQUEST_TYPES' paths, or an error response."""
        start_time = time.perf_counter()
        path = request.scope["path"]
        model = self._models.get_reloader(None).model
        try:
            self._access.require_token(request)
            job = await self._parse_body(REQUEST_TYPES[path], await read_body(request))
            if job.request.user is not None:
                self._access.require_user_access(request)
            model = self._models.get_reloader(job.request.model).model
            response = build_json_response(await self._route_job(model, job))
        except Exception as error:
            response = build_error_response(error, path, model.metadata.model_version)
        self._metrics.record_request(path, response.status_code, time.perf_counter() - start_time)
        return response

    async def handle_health(self, request: Request) -> Response:
        """Return the versions in use, and any reason why a newer one is not."""
        is_authorized = self._access.is_authorized(request)

        def format_problem(problem: str | None) -> str | None:
            # The message names directories and servers.
            return "Send the token to see it." if problem and not is_authorized else problem

        models = self._models
        problem = models.find_problem() or self._state.problem or self._experiments.find_problem()
        health = HealthResponse(status="ok", version=models.default_version, problem=format_problem(problem))
        if len(models.reloaders) > 1:
            health.models = {
                name: ModelHealth(version=reloader.version, problem=format_problem(reloader.problem))
                for name, reloader in models.reloaders.items()
            }
        return build_json_response(health.model_dump_json(exclude_unset=True).encode())

    async def handle_metrics(self, request: Request) -> Response:
        """Return the metrics of all workers, in Prometheus's text format."""
        self._access.require_token(request)
        return Response(
            self._metrics.render_metrics(self._models, self._state.problem is None),
            media_type=CONTENT_TYPE_LATEST,
        )

    async def handle_error(self, request: Request, error: Exception) -> Response:
        """Return the `ErrorResponse` for an HTTPException from the router or from /metrics."""
        return build_error_response(error, "the router", self._models.default_version)

    def _route_job(self, model: Model, job: QueryJob) -> Awaitable[bytes]:
        """Return a job's pending response: from model, or from its user's variant in an experiment."""
        if job.request.user is not None:
            model_name = job.request.model or self._models.default_name
            if self._experiments.is_logging(model_name):
                return self._experiments.execute_job(model_name, model, job, self._execute_job)
        return self._execute_job(model, job)

    async def _execute_job(self, model: Model, job: QueryJob) -> bytes:
        """Return a job's JSON response, without the unavailable items and with any user's history."""
        model.retriever.set_unavailable(self._state.stock.unavailable_ids)
        query = job.request
        if query.user is None or not isinstance(query, SessionRequest):
            return await self._submit_job(model, job)
        history = await self._state.fetch_history(str(query.user))
        if history is None:
            members = _UNAVAILABLE_HISTORY
        elif any(history):
            members = _STORED_HISTORY
            job = job.with_query(self._state.store.build_query(model, history, job.queries[0], query.unknown))
        else:
            members = _EMPTY_HISTORY
        content = await self._submit_job(model, job)
        return b"%b,%b}" % (content.removesuffix(b"}"), members)

    def _submit_job(self, model: Model, job: QueryJob) -> Awaitable[bytes]:
        queue = self._heavy_pool if job.is_heavy else self._batcher
        return queue.submit_job(model, job)

    async def _parse_body(self, request_type: type[QueryRequest], body: bytes) -> QueryJob:
        """Return the job for a body. A large body is decoded and validated in a thread."""
        if len(body) <= MAX_INLINE_BODY_BYTES:
            return parse_job(request_type, body)
        parse_body = partial(parse_job, request_type, body)
        return await self._heavy_pool.run_task(parse_body, get_decoding_weight(body))
