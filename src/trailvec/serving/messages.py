"""What all routes share: reading a body within limits, and encoding responses and errors."""

import asyncio
import logging
from collections.abc import Mapping

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from trailvec.errors import DataError, SettingsError, UnknownItemError
from trailvec.serving.protocol import BODY_COMPLETE_KEY
from trailvec.serving.request_limits import MAX_BODY_BYTES

BODY_TIMEOUT_SECONDS = 30

_logger = logging.getLogger(__name__)


async def read_body(request: Request) -> bytes:
    """Return the body, within limits of size and time. FastAPI's size error does not state the limit.

    Raises:
        HTTPException: The body is too large (413) or late (408), or the URL has a query string (422).
    """
    if request.scope["query_string"]:
        names = ", ".join(map(repr, request.query_params))
        raise HTTPException(422, f"Fields belong in the JSON body, but the address has {names:.200}.")
    if BODY_COMPLETE_KEY in request.scope:  # This is the common case, and it needs no timer.
        body: bytes = (await request.receive()).get("body", b"")
        _check_body_size(len(body))
        return body
    _check_body_size(int(request.headers.get("content-length", 0)))
    chunks = []
    byte_count = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                byte_count += len(chunk)
                _check_body_size(byte_count)
                chunks.append(chunk)
    except TimeoutError, ClientDisconnect:
        message = f"The body did not arrive completely within {BODY_TIMEOUT_SECONDS} s."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    return b"".join(chunks)


def build_json_response(
    content: bytes, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Return a response whose body is content, which is already encoded as JSON."""
    return Response(content, status, headers, "application/json")


def build_error_response(error: Exception, route: str, version: int | None) -> Response:
    """Return the `ErrorResponse` for an exception. An unexpected one is logged, and not disclosed.

    Args:
        error: The exception.
        route: The path template, for the log. The path itself may hold a user id.
        version: The version of the model that the request addressed.
    """
    headers = None
    match error:
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case UnknownItemError():
            status, message = 404, str(error)
        case DataError() | SettingsError():
            status, message = 422, str(error)
        case _:
            _logger.error("A request to %s failed.", route, exc_info=error)
            status, message = 500, "The server failed. Its log has the cause."
    return build_json_response(orjson.dumps({"version": version, "error": message}), status, headers)


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"A request may have {MAX_BODY_BYTES:,} bytes.")
