"""Copy logs that arrive over HTTP or through a pipe to temporary files, and classify network errors."""

import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, NoReturn

lazy import httpx

from trailvec import sql
from trailvec.errors import TRANSIENT_HTTP_STATUSES, DataError, StoreError

RETRY_DELAYS_SECONDS = (0.5, 2.0)
"""The delay before each retry of a download."""
_MAX_RETRY_AFTER_SECONDS = 30
_HTTP_TIMEOUT_SECONDS = 60


class TemporaryCopy:
    """A seekable copy of a sequential stream, in a file that is deleted with this object."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(  # noqa: SIM115
            prefix="trailvec-", buffering=0, delete_on_close=False
        )

    def __call__(self) -> IO[bytes]:
        """Return a new binary reader of the copy."""
        return Path(self._file.name).open("rb")

    @contextmanager
    def open_for_writing(self, name: str) -> Iterator[IO[bytes]]:
        """Yield the truncated file. A failed write raises a StoreError that names the source `name`."""
        try:
            with Path(self._file.name).open("wb") as file:
                yield file
        except OSError as error:
            raise StoreError(
                f"Cannot copy {name} to {tempfile.gettempdir()}: {error.strerror}. "
                "Free disk space, or set TMPDIR."
            ) from error


def download_url(url: str, name: str) -> TemporaryCopy:
    """Return a copy of an HTTP resource, retrying after transient errors.

    Each attempt is one plain GET, so the server needs no range support and cannot mix two versions.

    Args:
        url: The URL to fetch.
        name: The URL without credentials, for messages.

    Raises:
        DataError: The download failed. Its cause is a ConnectionError if the failure is transient.
    """
    copy = TemporaryCopy()
    remaining_delays = list(RETRY_DELAYS_SECONDS)
    headers = {"Accept-Encoding": "identity"}
    while True:
        try:
            with httpx.stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_HTTP_TIMEOUT_SECONDS
            ) as response:
                if response.is_success:
                    with copy.open_for_writing(name) as file:
                        file.writelines(response.iter_raw())
                    return copy
            failure = f"{response.status_code} {response.reason_phrase}"
            retry_after = response.headers.get("retry-after", "")
            if response.status_code not in TRANSIENT_HTTP_STATUSES:
                raise DataError(f"Cannot read {name}: the server returned {failure}.")
        except httpx.TransportError as error:
            failure = str(error) or type(error).__name__
            retry_after = ""
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise DataError(f"Cannot read {name}: {sql.summarize_error(error)}") from None
        if not remaining_delays:
            message = f"Cannot read {name}: {failure.rstrip('.')}. Try again later."
            raise DataError(message) from ConnectionError(failure)
        requested_delay = min(int(retry_after), _MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0
        time.sleep(max(remaining_delays.pop(0), requested_delay))


def copy_standard_input() -> TemporaryCopy:
    """Return a copy of standard input. Every call returns the same copy."""
    if sys.stdin is None or sys.stdin.isatty():
        raise DataError("The log - means standard input, but nothing is piped to it.")
    return _copy_pipe(sys.stdin.buffer)


@cache
def copy_named_pipe(path: Path) -> TemporaryCopy:
    """Return a copy of the FIFO at `path`. Every call returns the same copy."""
    with path.open("rb") as pipe:
        return _copy_pipe(pipe)


@cache
def _copy_pipe(pipe: IO[bytes]) -> TemporaryCopy:
    """Return a copy that is cached until the process ends, since a run may read its log again."""
    copy = TemporaryCopy()
    with copy.open_for_writing("the piped log") as file:
        shutil.copyfileobj(pipe, file)
    return copy


def raise_read_error(name: str, error: Exception) -> NoReturn:
    """Raise a DataError for a failed read.

    Flows retry an error whose cause is an OSError, so a library's network error becomes a ConnectionError.

    Args:
        name: The source's name, without credentials.
        error: The exception that a file system library raised.
    """
    cause = ConnectionError(name) if _is_network_error(error) else error
    raise DataError(f"Cannot read {name}: {sql.summarize_error(error)}") from cause


def _is_network_error(error: BaseException | None) -> bool:
    """Return whether an error, or any cause or suppressed context of it, is a transient network error."""
    while error is not None:
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        if getattr(error, "status", None) in TRANSIENT_HTTP_STATUSES:
            return True
        error = error.__cause__ or error.__context__
    return False
