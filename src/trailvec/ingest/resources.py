"""Divide memory_limit and threads among the workers that ingest a log."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from trailvec.errors import SettingsError
from trailvec.settings import Settings
from trailvec.utils.resources import get_cpu_count, get_memory_limit

BASE_MEMORY_BYTES = 350 * 2**20
"""Memory that the interpreter and its libraries use before any row is read."""
MIN_WORKER_BYTES = 128 * 2**20
"""Memory that one worker thread needs. A low memory_limit reduces the number of threads instead."""
SESSIONIZATION_BYTES_PER_ROW = 200
"""Peak memory for each row of a shard while it is sessionized."""


def get_working_memory(settings: Settings) -> int:
    """Return the bytes that all workers together may use."""
    return max(get_memory_limit(settings) - BASE_MEMORY_BYTES, MIN_WORKER_BYTES)


def get_worker_count(settings: Settings) -> int:
    """Return the number of worker threads that both `threads` and `memory_limit` allow."""
    return min(settings.threads or get_cpu_count(), get_working_memory(settings) // MIN_WORKER_BYTES)


def get_worker_memory(settings: Settings) -> int:
    """Return the bytes that one worker may use."""
    return get_working_memory(settings) // get_worker_count(settings)


def validate_partition_size(row_count: int, settings: Settings) -> None:
    """Raise SettingsError unless row_count rows, which must be sessionized together, fit in memory.

    Rows that share a user id or a session id cannot be split among shards.
    """
    required_bytes = row_count * SESSIONIZATION_BYTES_PER_ROW
    if required_bytes > get_working_memory(settings):
        raise SettingsError(
            f"At least {row_count:,} rows must be sessionized together, which needs about "
            f"{(BASE_MEMORY_BYTES + required_bytes) / 1e9:.2f} GB or more. If all guests share one id, "
            "add it to anonymous_ids. Otherwise raise memory_limit."
        )


def map_in_threads[Input, Output](
    function: Callable[[Input], Output], inputs: Iterable[Input], worker_count: int
) -> Iterator[Output]:
    """Yield function(input) for each input, in order, computed on worker_count threads.

    At most worker_count + 1 inputs are in progress at a time, which bounds memory.
    """
    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(function, inputs, buffersize=worker_count + 1)
