"""Worker threads that synchronize on atomic counters, so that dependent tasks run in one fixed order.

In every function, `counters` is an array from `allocate_counters`, and `index` selects one of its counters.
"""

from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from trailvec.data.ragged import IntArray
from trailvec.utils.jit import compile_inline

TICKET_COUNTER = 0
"""Counts the tasks that threads have taken, and so gives each task its sequence number."""
STOP_COUNTER = 1
"""Positive once the threads must return."""
FIRST_FREE_COUNTER = 2

# An idle thread spins up to the first count of attempts, yields its core up to the second, and then sleeps.
_MAX_SPIN_COUNT = 300
MAX_YIELD_COUNT = 600
_SLEEP_INCREMENT_MICROSECONDS = 20
_MAX_SLEEP_MICROSECONDS = 500
_PROGRESS_INTERVAL_SECONDS = 0.1

_sched_yield: Any = types.ExternalFunction("sched_yield", types.int32())
_usleep: Any = types.ExternalFunction("usleep", types.int32(types.uint32))


def allocate_counters(free_count: int) -> IntArray:
    """Return zeroed counters, int64 [FIRST_FREE_COUNTER + free_count, 16].

    Only column 0 counts. The padding gives each counter its own cache line.

    Args:
        free_count: Number of counters for the caller's use, indexed from FIRST_FREE_COUNTER.
    """
    return np.zeros((FIRST_FREE_COUNTER + free_count, 16), np.int64)


def _create_atomic_operation(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic `(address, operand) -> previous value` from `emit(builder, pointer, operand)`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, operand = arguments
        return emit(builder, builder.inttoptr(address, address.type.as_pointer()), operand)

    return intrinsic(lambda _, address, operand: (types.int64(types.int64, types.int64), generate_code))


_atomic_load = _create_atomic_operation(
    lambda builder, pointer, _: builder.load_atomic(pointer, "acquire", 8)
)
_atomic_add = _create_atomic_operation(
    lambda builder, pointer, operand: builder.atomic_rmw("add", pointer, operand, "acq_rel")
)
_atomic_max = _create_atomic_operation(
    lambda builder, pointer, operand: builder.atomic_rmw("max", pointer, operand, "acq_rel")
)


@compile_inline
def read_counter(counters: IntArray, index: int) -> int:
    """Return the counter's value."""
    value: int = _atomic_load(counters[index].ctypes.data, 0)
    return value


@compile_inline
def increment_counter(counters: IntArray, index: int) -> int:
    """Add one and return the previous value. A thread that reads the new value sees all earlier writes."""
    previous_value: int = _atomic_add(counters[index].ctypes.data, 1)
    return previous_value


@compile_inline
def claim_task(counters: IntArray, index: int, task: int) -> bool:
    """Advance the counter from `task` to `task + 1`. Return True in the one thread that did so."""
    if read_counter(counters, index) != task:
        return False
    return bool(_atomic_max(counters[index].ctypes.data, task + 1) == task)


@compile_inline
def is_stopped(counters: IntArray) -> bool:
    """Return whether the threads must return, because of an error or an interrupt."""
    return read_counter(counters, STOP_COUNTER) > 0


@compile_inline
def wait_with_backoff(idle_count: int) -> int:
    """Spin, yield or sleep after `idle_count` consecutive failed attempts. Return `idle_count + 1`.

    A long wait means that the awaited thread has no core, so this thread gives up its own.
    """
    if idle_count > MAX_YIELD_COUNT:
        _usleep(min(_SLEEP_INCREMENT_MICROSECONDS * (idle_count - MAX_YIELD_COUNT), _MAX_SLEEP_MICROSECONDS))
    elif idle_count > _MAX_SPIN_COUNT:
        _sched_yield()
    return idle_count + 1


def run_workers(
    worker: Callable[[int], None],
    thread_count: int,
    counters: IntArray,
    ticket_count: int,
    report_progress: Callable[[float], None],
) -> None:
    """Run `worker` on several threads until all return. The calling thread stays free to handle signals.

    Args:
        worker: Called once on each thread, with the thread's index.
        thread_count: Number of threads.
        counters: The workers' counters. STOP_COUNTER is set on return, on an error and on an interrupt.
        ticket_count: The value of TICKET_COUNTER when all tasks are taken.
        report_progress: Called with the fraction of the tasks taken since its previous call.
    """
    reported_fraction = 0.0
    with ThreadPoolExecutor(thread_count) as executor:
        try:
            running = {executor.submit(worker, thread_index) for thread_index in range(thread_count)}
            while running:
                finished, running = wait(running, _PROGRESS_INTERVAL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                fraction = min(1.0, int(counters[TICKET_COUNTER, 0]) / max(ticket_count, 1))
                report_progress(fraction - reported_fraction)
                reported_fraction = fraction
        finally:
            counters[STOP_COUNTER, 0] = 1


def map_ranges[Result](
    function: Callable[[int, int], Result], total: int, range_size: int, thread_count: int
) -> list[Result]:
    """Return `function(start, stop)` for consecutive ranges that cover [0, total), in order.

    Args:
        function: Called on a pool of threads.
        total: End of the last range.
        range_size: Length of every range but the last.
        thread_count: Size of the pool.
    """
    starts = range(0, total, range_size)
    stops = [min(start + range_size, total) for start in starts]
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, starts, stops))
