"""Threads that decode and rank heavy requests, so that they block neither the event loop nor each other."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from starlette.exceptions import HTTPException

from trailvec.model import Model
from trailvec.ranking.deadline import limit_ranking_time
from trailvec.serving.batching import check_queue_capacity, execute_jobs
from trailvec.serving.jobs import QueryJob

THREAD_COUNT = 3
"""Heavy requests that run concurrently in a worker. Each adds its memory and competes for the GIL."""
RANKING_TIMEOUT_SECONDS = 60
"""nginx's default read timeout, after which a client behind a proxy no longer gets the response."""


class _QueuedTask(NamedTuple):
    enqueue_time: float
    weight: int


class HeavyRequestPool:
    """THREAD_COUNT threads behind a bounded FIFO queue.

    Args:
        capacity: The largest total weight of the tasks that wait for a thread, in single queries.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._executor = ThreadPoolExecutor(THREAD_COUNT)
        self._free_threads = asyncio.Semaphore(THREAD_COUNT)
        self._queue: deque[_QueuedTask] = deque()

    async def submit_job(self, model: Model, job: QueryJob) -> bytes:
        """Return a job's JSON response, or raise its error.

        Args:
            model: The model that ranks it.
            job: A heavy job.
        """
        return await self.run_task(partial(self._rank_job, model, job), job.weight)

    async def run_task[T](self, task: Callable[[], T], weight: int) -> T:
        """Return a task's result from a thread, or raise an HTTPException (503) if the queue is full.

        Args:
            task: The function to call.
            weight: Its expected cost, in single queries.
        """
        now = time.monotonic()
        if self._queue:
            queued_weight = sum(queued.weight for queued in self._queue)
            check_queue_capacity(queued_weight + weight, self._capacity, now - self._queue[0].enqueue_time)
        queued_task = _QueuedTask(now, weight)
        self._queue.append(queued_task)
        try:
            await self._free_threads.acquire()
        finally:
            self._queue.remove(queued_task)
        try:
            return await asyncio.wrap_future(self._executor.submit(task))
        finally:
            self._free_threads.release()

    def _rank_job(self, model: Model, job: QueryJob) -> bytes:
        with limit_ranking_time(RANKING_TIMEOUT_SECONDS):
            (result,) = execute_jobs(model, [job])
        if isinstance(result, TimeoutError):
            raise HTTPException(
                413,
                f"Ranking a request may take {RANKING_TIMEOUT_SECONDS} s. Send fewer queries, or lower k, "
                "or use fewer entries in boost and cap.",
            )
        if isinstance(result, Exception):
            raise result
        return result
