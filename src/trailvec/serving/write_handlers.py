"""The handlers that write to the state store: events, erasure and availability."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from trailvec.errors import StoreError
from trailvec.serving.access import AccessPolicy
from trailvec.serving.experiments import ServedExperiments
from trailvec.serving.jobs import decode_object, validate_fields
from trailvec.serving.messages import build_error_response, build_json_response, read_body
from trailvec.serving.metrics import ServerMetrics
from trailvec.serving.responses import AvailabilityResponse, ErasureResponse, EventsResponse
from trailvec.serving.served_models import ServedModels
from trailvec.serving.state_client import StateClient
from trailvec.serving.write_payloads import AvailabilityRequest, EventsRequest, check_write_size


class WriteHandlers:
    """The write endpoints of one worker process. Each takes the raw request, and decodes it in a thread.

    Args:
        models: The models in use, whose log settings apply to events.
        state: The state store.
        experiments: Holds the impressions, which an erasure covers.
        access: Authorizes each write.
        metrics: Records each write.
    """

    def __init__(
        self,
        models: ServedModels,
        state: StateClient,
        experiments: ServedExperiments,
        access: AccessPolicy,
        metrics: ServerMetrics,
    ) -> None:
        self._models = models
        self._state = state
        self._experiments = experiments
        self._access = access
        self._metrics = metrics

    async def handle_events(self, request: Request) -> Response:
        """Return the response to POST /events, once the events are durable."""
        return await self._handle_write(request, "/events", self._add_events)

    async def handle_erasure(self, request: Request) -> Response:
        """Return the response to DELETE /users/ID."""
        user_id = request.path_params["user"]
        erase_impressions = partial(self._experiments.erase_user, user_id)
        return await self._handle_write(
            request, "/users", lambda _: self._erase_user(user_id), erase_impressions
        )

    async def handle_availability(self, request: Request) -> Response:
        """Return the response to PUT /availability."""
        return await self._handle_write(request, "/availability", self._set_unavailable)

    async def _handle_write(
        self,
        request: Request,
        route: str,
        write: Callable[[bytes], BaseModel],
        after_write: Callable[[], Awaitable[None]] | None = None,
    ) -> Response:
        """Return the result of write for the body. Logs and metrics get route, which holds no user id."""
        start_time = time.perf_counter()
        try:
            self._access.require_write_access(request)
            result = await self._state.run_write(partial(write, await read_body(request)))
            if after_write:
                await after_write()
            response = build_json_response(result.model_dump_json().encode())
        except StoreError as error:
            retry_error = HTTPException(503, f"{error} It is safe to retry.", {"Retry-After": "1"})
            response = build_error_response(retry_error, route, self._models.default_version)
        except Exception as error:
            response = build_error_response(error, route, self._models.default_version)
        self._metrics.record_request(route, response.status_code, time.perf_counter() - start_time)
        return response

    def _add_events(self, body: bytes) -> EventsResponse:
        events = _parse_body(EventsRequest, body).events
        models = [reloader.model for reloader in self._models.reloaders.values()]
        return EventsResponse(**self._state.store.add_events(events, models)._asdict())

    def _erase_user(self, user_id: str) -> ErasureResponse:
        if not user_id:
            raise HTTPException(422, "Name the user in the path: /users/ID, with ID percent-encoded.")
        self._state.store.erase_user(user_id)
        return ErasureResponse(erased=True)

    def _set_unavailable(self, body: bytes) -> AvailabilityResponse:
        count = self._state.store.set_unavailable(_parse_body(AvailabilityRequest, body).unavailable)
        self._state.refresh_unavailable()
        return AvailabilityResponse(unavailable=count)


def _parse_body[Payload: BaseModel](payload_type: type[Payload], body: bytes) -> Payload:
    fields = decode_object(body)
    check_write_size(fields)
    return validate_fields(payload_type, fields)
