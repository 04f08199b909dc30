"""The FastAPI application: its routes, and the OpenAPI document that FastAPI generates from them."""

from collections.abc import Callable, Coroutine, Sequence
from copy import deepcopy
from importlib.metadata import version
from typing import Annotated, Any, override

from fastapi import Depends, FastAPI, Path
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from trailvec.serving.access import AccessPolicy
from trailvec.serving.examples import EXAMPLE_USER, add_request_examples
from trailvec.serving.experiments import ServedExperiments
from trailvec.serving.handlers import RequestHandlers
from trailvec.serving.metrics import ServerMetrics
from trailvec.serving.payloads import REQUEST_TYPES
from trailvec.serving.reloading import ModelLocator
from trailvec.serving.request_limits import LIMITS_DESCRIPTION
from trailvec.serving.responses import (
    AvailabilityResponse,
    ErasureResponse,
    ErrorResponse,
    EventsResponse,
    HealthResponse,
    QueryResponse,
)
from trailvec.serving.served_models import ServedModels
from trailvec.serving.state_client import StateClient
from trailvec.serving.write_handlers import WriteHandlers
from trailvec.serving.write_payloads import WRITE_LIMITS_DESCRIPTION, AvailabilityRequest, EventsRequest

type _Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]

_ERROR_DESCRIPTIONS = {
    400: "The body is not a JSON object.",
    401: "The server has a token, and the request lacks it.",
    403: "The server has no token, and a request that names a user was not sent directly to loopback.",
    408: "The body did not arrive in time.",
    422: "A field is unknown, or its value is invalid.",
}
_QUERY_ERROR_DESCRIPTIONS = _ERROR_DESCRIPTIONS | {
    404: "The model is not served, or it does not know an item and the policy for unknown items is error.",
    413: f"The request is too large, or ranking it timed out. {LIMITS_DESCRIPTION}",
    503: "The server is overloaded.",
}
_WRITE_ERROR_DESCRIPTIONS = _ERROR_DESCRIPTIONS | {
    403: "A web page of another origin sent it, or it has no token and was not sent directly to loopback.",
    413: f"The request is too large. {WRITE_LIMITS_DESCRIPTION}",
    415: "A POST lacks the header Content-Type: application/json.",
    503: "The server is overloaded, or the state store is down. It is safe to retry.",
}


class _Application(FastAPI):
    """Passes queries straight to their handler, because middleware and routing would slow each by 7%."""

    handle_query: _Endpoint

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and scope["path"] in REQUEST_TYPES:
            response = await self.handle_query(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)


class _RawRequestRoute(APIRoute):
    """A route whose endpoint receives the raw request. Its dependencies are documented, but never run.

    FastAPI would decode and validate a body on the event loop, before its size is checked.
    """

    @override
    def get_route_handler(self) -> _Endpoint:
        return self.endpoint


def create_app(
    models: ServedModels,
    state: StateClient,
    token: str | None,
    max_queue: int,
    locators: Sequence[ModelLocator] = (),
) -> FastAPI:
    """Return the application of one worker process.

    Args:
        models: The models in use.
        state: The state store.
        token: The bearer token that queries, writes and /metrics require, or None.
        max_queue: The total weight of the light requests that may wait, in single queries.
        locators: The models whose experiments are followed and whose impressions are logged.
    """
    access = AccessPolicy(token)
    metrics = ServerMetrics()
    experiments = ServedExperiments(locators, metrics)
    handlers = RequestHandlers(models, state, experiments, access, metrics, max_queue)
    app = _Application(
        title="trailvec",
        version=version("trailvec"),
        servers=[{"url": "."}],  # Relative, so that the documentation works behind a path prefix.
        openapi_url=None,
        docs_url=None,
        redoc_url=None,
        lifespan=experiments.run_in_background,
        exception_handlers={HTTPException: handlers.handle_error},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.handle_query = handlers.handle_query
    app.router.route_class = _RawRequestRoute
    security = [] if token is None else [Depends(HTTPBearer(scheme_name="token"))]

    for path, request_type in REQUEST_TYPES.items():
        app.add_api_route(
            path,
            handlers.handle_query,
            methods=["POST"],
            operation_id=path.removeprefix("/"),
            summary=request_type.__doc__,
            description="The body holds the query and its options.",
            dependencies=[Depends(_declare_body(request_type)), *security],
            response_model=QueryResponse,
            responses=_describe_errors(_QUERY_ERROR_DESCRIPTIONS),
        )
    _add_write_routes(app, WriteHandlers(models, state, experiments, access, metrics), security)
    app.add_api_route(
        "/health",
        handlers.handle_health,
        operation_id="health",
        summary="The version in use.",
        description="It needs no token.",
        response_model=HealthResponse,
    )
    app.add_api_route(
        "/metrics",
        handlers.handle_metrics,
        operation_id="metrics",
        summary="Counts and durations of requests.",
        description="The response has Prometheus's text format.",
        dependencies=security,
        response_class=PlainTextResponse,
    )
    # Load balancers probe with HEAD, which FastAPI's GET routes do not accept.
    app.add_route("/health", handlers.handle_health, methods=["HEAD"])
    app.add_route("/metrics", handlers.handle_metrics, methods=["HEAD"])

    def render_openapi_document(request: Request) -> Response:
        # The examples name the model's items, which a reader without the token may not see.
        model = models.get_reloader(None).model if access.is_authorized(request) else None
        return JSONResponse(add_request_examples(deepcopy(app.openapi()), model))

    app.add_route("/openapi.json", render_openapi_document)
    app.add_route("/", lambda _: RedirectResponse("docs"))
    app.add_route("/docs", _render_swagger_page)
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
    return app


def _add_write_routes(app: FastAPI, handlers: WriteHandlers, security: list[Any]) -> None:
    responses = _describe_errors(_WRITE_ERROR_DESCRIPTIONS)
    for method, path, handler, request_type, response_type in (
        ("POST", "/events", handlers.handle_events, EventsRequest, EventsResponse),
        ("PUT", "/availability", handlers.handle_availability, AvailabilityRequest, AvailabilityResponse),
    ):
        app.add_api_route(
            path,
            handler,
            methods=[method],
            operation_id=path.removeprefix("/"),
            summary=request_type.__doc__,
            description="Executing the example writes to the live state store.",
            dependencies=[Depends(_declare_body(request_type)), *security],
            response_model=response_type,
            responses=responses,
        )
    app.add_api_route(
        "/users/{user:path}",
        handlers.handle_erasure,
        methods=["DELETE"],
        operation_id="erase_user",
        summary="Erase a user's stored data.",
        description="Later imports and retries skip the user's events up to this time.",
        dependencies=[Depends(_declare_user), *security],
        response_model=ErasureResponse,
        responses={status: responses[status] for status in (401, 403, 422, 503)},
    )


def _describe_errors(descriptions: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {
        status: {"description": description, "model": ErrorResponse}
        for status, description in sorted(descriptions.items())
    }


def _declare_user(user: Annotated[str, Path(openapi_examples={"A user": {"value": EXAMPLE_USER}})]) -> None:
    """Tell FastAPI the schema of the path's parameter."""


def _declare_body(request_type: type[BaseModel]) -> Callable[..., None]:
    """Return a dependency whose signature tells FastAPI the schema of a route's body."""

    def accept_body(body: request_type) -> None: ...  # type: ignore[valid-type]

    return accept_body


def _render_swagger_page(_: Request) -> Response:
    """Return Swagger UI with local assets only, so that the page works offline."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="trailvec API",
        swagger_js_url="swagger/swagger-ui-bundle.js",
        swagger_css_url="swagger/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )
