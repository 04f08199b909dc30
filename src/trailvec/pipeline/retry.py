"""Classification of errors as transient, and so worth a retry, or permanent."""

import errno
import re

import duckdb
import httpx

from trailvec.errors import TRANSIENT_HTTP_STATUSES, iter_causes
from trailvec.utils.store import is_disk_full_error

_PERMANENT_OS_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_PERMANENT_ERRNOS = (errno.EFBIG, errno.EROFS)


def is_transient_error(error: BaseException | None) -> bool:
    """Return whether error was caused by a disk, database or network failure that may soon clear."""
    if is_disk_full_error(error):
        return False
    for cause in iter_causes(error):
        if isinstance(cause, httpx.HTTPStatusError):
            return cause.response.status_code in TRANSIENT_HTTP_STATUSES
        if isinstance(cause, OSError):
            return not isinstance(cause, _PERMANENT_OS_ERRORS) and cause.errno not in _PERMANENT_ERRNOS
        if isinstance(cause, duckdb.IOException | httpx.TransportError):
            return True
        # Every database driver has an OperationalError of its own.
        if _has_class_prefix(cause, "Operational"):
            return True
        # MLflow gives a proxy's status only in its message.
        status_match = re.search(r"error code (\d+)", str(cause))
        if status_match and _has_class_prefix(cause, "Mlflow", "Rest"):
            return int(status_match[1]) in TRANSIENT_HTTP_STATUSES
        if getattr(cause, "error_code", None) in ("TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED"):
            return True
    return False


def _has_class_prefix(error: BaseException, *prefixes: str) -> bool:
    return type(error).__name__.startswith(prefixes)
