"""Rank the light requests that wait at the same time in one call, which costs far less than a call for each.

Weights are those of `serving.jobs`: one unit is about one short query.
"""

import asyncio
import time
from collections import defaultdict, deque
from typing import NamedTuple

from trailvec.model import Model
from trailvec.serving.jobs import JobResult, QueryJob, execute_job_group
from trailvec.serving.request_limits import build_overload_error

MAX_BATCH_WEIGHT = 64
"""A batch takes no further job once it has this weight, which bounds the latency of its first job."""
MAX_QUEUE_SECONDS = 1.0
"""New requests are rejected while the oldest queued one has waited longer."""
MAX_EVENT_LOOP_SECONDS = 0.05
"""A batch that is expected to take longer is ranked in a thread, so that it does not block the event loop."""
_MAX_EVENT_LOOP_WEIGHT = 2 * MAX_BATCH_WEIGHT
"""A heavier batch is ranked in a thread, regardless of its expected duration."""
_MAX_IDLE_ITERATIONS = 4
"""The event loop iterations that a received request needs to reach the queue."""


class _QueuedJob(NamedTuple):
    model: Model
    job: QueryJob
    enqueue_time: float
    result: asyncio.Future[JobResult]


class RequestBatcher:
    """A bounded queue of light jobs. It has no timer: a batch is whatever arrived during the previous one.

    Args:
        capacity: The largest total weight of the queued jobs.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._queue: deque[_QueuedJob] = deque()
        self._queued_weight = 0
        self._seconds_per_weight = MAX_EVENT_LOOP_SECONDS  # Pessimistic until the first batch is timed.
        self._drain_task: asyncio.Task[None] | None = None

    async def submit_job(self, model: Model, job: QueryJob) -> bytes:
        """Return a job's JSON response, or raise its error, or an HTTPException (503) if the queue is full.

        Args:
            model: The model that ranks it.
            job: A light job.
        """
        now = time.monotonic()
        if self._queue:
            wait_seconds = now - self._queue[0].enqueue_time
            check_queue_capacity(self._queued_weight + job.weight, self._capacity, wait_seconds)
        future = asyncio.get_running_loop().create_future()
        self._queue.append(_QueuedJob(model, job, now, future))
        self._queued_weight += job.weight
        if self._drain_task is None:
            self._drain_task = asyncio.create_task(self._drain_queue())
        result: JobResult = await future
        if isinstance(result, Exception):
            raise result
        return result

    async def _drain_queue(self) -> None:
        try:
            while self._queue:
                await self._wait_for_arrivals()
                batch, batch_weight = self._pop_batch()
                results = await self._execute_batch(batch, batch_weight)
                for queued, result in zip(batch, results, strict=True):
                    if not queued.result.done():  # A cancelled request no longer waits for it.
                        queued.result.set_result(result)
        finally:
            self._drain_task = None

    async def _wait_for_arrivals(self) -> None:
        """Let the event loop send the previous responses, and read the requests that have already arrived."""
        idle_iteration_count = 0
        while idle_iteration_count < _MAX_IDLE_ITERATIONS:
            previous_weight = self._queued_weight
            await asyncio.sleep(0)
            is_filling = previous_weight < self._queued_weight < MAX_BATCH_WEIGHT
            idle_iteration_count = 0 if is_filling else idle_iteration_count + 1

    def _pop_batch(self) -> tuple[list[_QueuedJob], int]:
        """Remove the oldest jobs from the queue, and return them with their total weight."""
        batch = []
        batch_weight = 0
        while self._queue and batch_weight < MAX_BATCH_WEIGHT:
            queued = self._queue.popleft()
            batch.append(queued)
            batch_weight += queued.job.weight
        self._queued_weight -= batch_weight
        return batch, batch_weight

    async def _execute_batch(self, batch: list[_QueuedJob], weight: int) -> list[JobResult]:
        """Return the jobs' results. Short batches run on the event loop, since GIL handoffs slow a thread."""
        start_time = time.monotonic()
        if weight <= _MAX_EVENT_LOOP_WEIGHT and weight * self._seconds_per_weight < MAX_EVENT_LOOP_SECONDS:
            results = _execute_by_model(batch)
        else:
            results = await asyncio.to_thread(_execute_by_model, batch)
        self._seconds_per_weight = (time.monotonic() - start_time) / weight
        return results


def _execute_by_model(batch: list[_QueuedJob]) -> list[JobResult]:
    """Return the result of each job of a batch, whose jobs may address different models."""
    jobs_by_model = defaultdict(list)
    for queued in batch:
        jobs_by_model[queued.model].append(queued.job)
    results_by_model = {model: iter(execute_jobs(model, jobs)) for model, jobs in jobs_by_model.items()}
    return [next(results_by_model[queued.model]) for queued in batch]


def check_queue_capacity(weight: int, capacity: int, wait_seconds: float) -> None:
    """Raise an HTTPException with status 503 if a non-empty queue cannot take another request.

    Args:
        weight: The total weight of the queued requests and the new one.
        capacity: The largest total weight.
        wait_seconds: How long the oldest queued request has waited.
    """
    if weight > capacity or wait_seconds > MAX_QUEUE_SECONDS:
        raise build_overload_error()


def execute_jobs(model: Model, jobs: list[QueryJob]) -> list[JobResult]:
    """Return each job's JSON response, or the exception that it would have raised on its own.

    Args:
        model: The model in use.
        jobs: The jobs. Those with equal batch keys share one call of the model.
    """
    job_indices_by_key = defaultdict(list)
    for job_index, job in enumerate(jobs):
        job_indices_by_key[job.batch_key].append(job_index)
    results: dict[int, JobResult] = {}
    for job_indices in job_indices_by_key.values():
        group_results = _execute_group(model, [jobs[job_index] for job_index in job_indices])
        results.update(zip(job_indices, group_results, strict=True))
    return [results[job_index] for job_index in range(len(jobs))]


def _execute_group(model: Model, jobs: list[QueryJob]) -> list[JobResult]:
    """Return the results of jobs with one batch key. Bisection isolates those that raise an exception."""
    try:
        return execute_job_group(model, jobs)
    except Exception as error:
        if len(jobs) == 1:
            return [error]
    middle = len(jobs) // 2
    return _execute_group(model, jobs[:middle]) + _execute_group(model, jobs[middle:])
