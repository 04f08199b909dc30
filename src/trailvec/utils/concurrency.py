"""Run independent steps at the same time, so that one's serial phases overlap with the others' work."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from operator import call
from typing import Any

from threadpoolctl import threadpool_limits


def map_concurrently[Value, Result](
    function: Callable[[Value], Result], values: Sequence[Value], thread_count: int
) -> list[Result]:
    """Return `function(value)` for each of `values`, in order. BLAS is single-threaded meanwhile.

    The calling thread processes the first value, so an interrupt does not wait for the other threads. It then
    takes those that no thread has started, last first. All calls see the caller's context variables.

    Args:
        function: It must be safe to call on several threads, and may start threads of its own.
        values: The arguments, of which the first should take the longest.
        thread_count: The maximum number of calls at a time.
    """
    # BLAS's limit is global. Without this one, a call that restores its own would lift that of another.
    with threadpool_limits(1, "blas"):
        if thread_count == 1 or not values:
            return [function(value) for value in values]
        executor = ThreadPoolExecutor(thread_count - 1)
        try:
            futures = {
                index: executor.submit(copy_context().run, function, values[index])
                for index in range(1, len(values))
            }
            results = {0: function(values[0])}
            for index, future in reversed(futures.items()):
                if future.cancel():
                    results[index] = function(values[index])
            return [
                results[index] if index in results else futures[index].result()
                for index in range(len(values))
            ]
        except Exception:
            executor.shutdown(cancel_futures=True)  # The caller may delete files that a running call uses.
            raise
        finally:
            executor.shutdown(wait=False, cancel_futures=True)


def call_both[First, Second](
    first: Callable[[], First], second: Callable[[], Second], thread_count: int
) -> tuple[First, Second]:
    """Return the results of two steps, which run at the same time if `thread_count` exceeds 1."""
    steps: list[Callable[[], Any]] = [first, second]
    first_result, second_result = map_concurrently(call, steps, thread_count)
    return first_result, second_result
