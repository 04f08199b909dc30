"""Processing of queries in fixed-size batches on a thread pool."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from threadpoolctl import ThreadpoolController

from trailvec.data.ragged import FloatArray
from trailvec.ranking.search.adjustments import SparseScores, slice_adjustments
from trailvec.ranking.search.top_k import TopK, concatenate_queries
from trailvec.utils.resources import get_cpu_count


def map_batches[T](
    function: Callable[[int, int], T], total_count: int, batch_size: int, threads: int | None
) -> list[T]:
    """Return `function(start, stop)` for each batch, in order. Batches do not depend on `threads`.

    Args:
        function: Processes the elements in [start, stop).
        total_count: The number of elements.
        batch_size: Elements per batch.
        threads: The size of the thread pool, during which BLAS is single-threaded. None uses every CPU.
    """

    def process_batch(start: int) -> T:
        return function(start, min(start + batch_size, total_count))

    starts = range(0, total_count, batch_size)
    if len(starts) < 2:
        return [process_batch(start) for start in starts]
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        if threads == 1:
            return [process_batch(start) for start in starts]
        with ThreadPoolExecutor(threads or get_cpu_count()) as executor:
            return list(executor.map(process_batch, starts))


def search_in_batches(
    search: Callable[[FloatArray, SparseScores | None], TopK],
    queries: FloatArray,
    adjustments: SparseScores | None,
    batch_size: int,
    threads: int | None,
) -> TopK:
    """Return the concatenated results of `search` on each batch of queries.

    Args:
        search: Takes the queries of one batch and their adjustments.
        queries: float32 [query, dim].
        adjustments: The adjustments of all queries.
        batch_size: Queries per batch.
        threads: The size of the thread pool. None uses every CPU.
    """
    if len(queries) <= batch_size:
        return search(queries, adjustments)

    def search_batch(start: int, stop: int) -> TopK:
        return search(queries[start:stop], slice_adjustments(adjustments, start, stop))

    return concatenate_queries(map_batches(search_batch, len(queries), batch_size, threads))


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Return a shared controller, because creating one inspects every loaded library."""
    return ThreadpoolController()
