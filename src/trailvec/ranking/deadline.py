"""A cooperative timeout for ranking, since a thread cannot be interrupted."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline = ContextVar("ranking_deadline", default=math.inf)


@contextmanager
def limit_ranking_time(timeout_seconds: float) -> Iterator[None]:
    """Make a query in this block raise TimeoutError at its first ranking pass after timeout_seconds."""
    token = _deadline.set(time.monotonic() + timeout_seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_deadline() -> None:
    """Raise TimeoutError if the enclosing limit_ranking_time has expired."""
    if time.monotonic() >= _deadline.get():
        raise TimeoutError("Ranking exceeded its timeout.")
