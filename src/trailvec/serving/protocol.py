"""uvicorn's HTTP protocol, with the header timeout and size limit that it lacks, and with fewer writes."""

import asyncio
from typing import Any, override

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_SECONDS = 30
MAX_HEADER_BYTES = 64 * 1024
"""Twice nginx's default for all headers. The parser buffers an incomplete header without bound."""
BODY_COMPLETE_KEY = "trailvec.is_body_complete"
"""Appears in a request's ASGI scope once its whole body has been received."""


class _CoalescingTransport:
    """One response's transport, which sends the headers together with the first write of the body.

    Two writes would cost two system calls, and wake the client twice. uvicorn always writes a body of known
    length, even an empty one, unless the request's method is HEAD.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._headers: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._headers is None:
            self._headers = data
        else:
            self._transport.write(self._headers + data)
            self._headers = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class HeaderLimitProtocol(HttpToolsProtocol):
    """Closes a connection that does not deliver a request's headers within HEADER_TIMEOUT_SECONDS.

    The timer starts when the connection opens, and again at the first byte after each response. Further bytes
    do not restart it, so it also bounds the remaining body of a request that was rejected early. A request
    whose headers arrive in one read on an open connection starts no timer.
    """

    _header_timer: asyncio.TimerHandle | None = None
    _header_byte_count = 0

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        is_responding = self.cycle is not None and not self.cycle.response_complete
        if is_responding or self.transport.is_closing():
            return
        self._start_header_timer()
        if self._has_partial_headers():
            self._header_byte_count += len(data)
            if self._header_byte_count > MAX_HEADER_BYTES:
                self.send_400_response(f"A request's headers may have {MAX_HEADER_BYTES:,} bytes.")

    @override
    def on_headers_complete(self) -> None:
        self._cancel_header_timer()
        self._header_byte_count = 0
        super().on_headers_complete()
        if self.scope["method"] == "POST" and not self.expect_100_continue:
            self.cycle.transport = _CoalescingTransport(self.transport)  # type: ignore[assignment]

    @override
    def on_message_complete(self) -> None:
        self.scope[BODY_COMPLETE_KEY] = True  # type: ignore[literal-required]
        super().on_message_complete()

    @override
    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and self._has_partial_headers():  # A pipelined request has begun.
            self._start_header_timer()

    def _has_partial_headers(self) -> bool:
        """uvicorn creates a scope at a request's first byte, and a cycle once its headers are complete."""
        return self.cycle is None or self.cycle.scope is not self.scope

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.close)

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None
