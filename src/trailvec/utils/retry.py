"""Retry an operation after fixed delays."""

import time
from collections.abc import Callable, Iterable


def call_with_retries[Result](
    function: Callable[[], Result],
    delays_seconds: Iterable[float],
    should_retry: Callable[[Exception], bool],
) -> Result:
    """Return the result of the first call of function that succeeds, or raise its last error.

    Args:
        function: An operation that is safe to repeat.
        delays_seconds: The delay before each retry.
        should_retry: Returns whether an error may clear. It is not called after the last attempt.
    """
    for delay_seconds in delays_seconds:
        try:
            return function()
        except Exception as error:
            if not should_retry(error):
                raise
            time.sleep(delay_seconds)
    return function()
