"""Access control: the bearer token, and the guards that keep web pages away from user data."""

import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

TOKEN_VARIABLE = "TRAILVEC_TOKEN"
_PROXY_HEADERS = frozenset(("forwarded", "x-forwarded-for", "x-real-ip"))


class AccessPolicy:
    """Decides which requests may query, read a user's history and write.

    Args:
        token: The bearer token that requests must send, or None on a loopback address.
    """

    def __init__(self, token: str | None) -> None:
        self._token = token

    def is_authorized(self, request: Request) -> bool:
        """Return whether the request has the token, or the server has none."""
        if self._token is None:
            return True
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(), self._token.encode())

    def require_token(self, request: Request) -> None:
        """Raise an HTTPException with status 401 unless the request is authorized."""
        if not self.is_authorized(request):
            message = "Send the server's token in a header: Authorization: Bearer TOKEN."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def require_user_access(self, request: Request) -> None:
        """Raise an HTTPException unless the request has the token (401), or was sent to loopback (403).

        A web page can point its own domain at 127.0.0.1 (DNS rebinding), which makes its requests
        same-origin. Their Host header still names that domain.
        """
        self.require_token(request)
        if self._token is not None:
            return
        headers = request.headers
        is_proxied = not _PROXY_HEADERS.isdisjoint(headers.keys())
        if is_proxied or not _is_loopback_header(headers.get("host", "")):
            raise HTTPException(
                403,
                "Without a token, user data and stock are available only at a loopback address such as "
                f"127.0.0.1, with no proxy. Start the server with {TOKEN_VARIABLE} or --token-file.",
            )

    def require_write_access(self, request: Request) -> None:
        """Raise an HTTPException as `require_user_access` does, or if another origin may be the sender."""
        self.require_user_access(request)
        if _is_cross_origin(request):
            raise HTTPException(403, "A web page of another origin may not write. Call from your backend.")
        # Of all writes, browsers send only a POST of a form's content type without a CORS preflight.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise HTTPException(415, "Send the header Content-Type: application/json.")


def is_loopback(host: str) -> bool:
    """Return whether host, a name or an IP address, is localhost or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(16)
def _is_loopback_header(host_header: str) -> bool:
    """Return whether a Host header, with any port and brackets, names a loopback address."""
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def _is_cross_origin(request: Request) -> bool:
    """Prefer Sec-Fetch-Site, which stays correct behind a proxy that rewrites Host. Old browsers lack it."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
