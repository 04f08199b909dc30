"""One worker's access to the state store. It never blocks the event loop on a lock or on the network."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from trailvec.errors import StoreError
from trailvec.serving.request_limits import build_overload_error
from trailvec.state import StateStore
from trailvec.state.stock import StockTracker
from trailvec.state.store import StoredHistory

READ_TIMEOUT_SECONDS = 0.5
"""How long a query waits for a remote store before it is answered without its history."""
MAX_PENDING_WRITES = 256
"""Writes that may wait in a worker. Each holds a body of up to MAX_BODY_BYTES."""
_MAX_READ_BATCH_SIZE = 256
_WRITE_THREAD_COUNT = 4
_READ_THREAD_COUNT = 2
"""The second takes over while the first waits on a connection that was dropped."""

_logger = logging.getLogger(__name__)

type _PendingRead = tuple[str, asyncio.Future[StoredHistory | None]]


class StateClient:
    """Reads histories, runs writes in threads, and caches the unavailable items.

    Attributes:
        store: The state store.
        stock: The unavailable items, which survive an outage.
        problem: Why the last read failed, or None. Until `refresh_unavailable` succeeds, queries do not wait
            for a remote store.
    """

    def __init__(self, store: StateStore) -> None:
        self.store = store
        self.stock = StockTracker(store)
        self.problem: str | None = None
        self._refresh_lock = threading.Lock()
        self._read_executor = ThreadPoolExecutor(_READ_THREAD_COUNT)
        self._write_executor = ThreadPoolExecutor(_WRITE_THREAD_COUNT)
        self._pending_reads: list[_PendingRead] = []
        self._read_task: asyncio.Task[None] | None = None
        self._pending_write_count = 0
        if self.stock.startup_error:
            self._set_problem(str(self.stock.startup_error))

    async def fetch_history(self, user_id: str) -> StoredHistory | None:
        """Return a user's stored values, or None if the store is down."""
        future = asyncio.get_running_loop().create_future()
        self._pending_reads.append((user_id, future))
        if self._read_task is None:
            self._read_task = asyncio.create_task(self._drain_reads())
        history: StoredHistory | None = await future
        return history

    async def run_write[T](self, write: Callable[[], T]) -> T:
        """Return the result of a function that writes, or raise an overload error if too many are pending."""
        if self._pending_write_count >= MAX_PENDING_WRITES:
            raise build_overload_error()
        self._pending_write_count += 1
        try:
            return await asyncio.wrap_future(self._write_executor.submit(write))
        finally:
            self._pending_write_count -= 1

    def refresh_unavailable(self) -> None:
        """Read the unavailable items if they have changed. A failure is stored in `problem`, not raised."""
        with self._refresh_lock:
            try:
                self.stock.refresh_ids()
            except StoreError as error:
                self._set_problem(str(error))
            else:
                self._set_problem(None)

    def delete_expired(self) -> None:
        """Delete expired histories. If the store is down, the next call does so."""
        with suppress(StoreError):
            self.store.backend.delete_expired()

    async def _drain_reads(self) -> None:
        """Read the pending histories, in one transaction or round trip for all that arrived together."""
        try:
            while self._pending_reads:
                reads = self._pending_reads[:_MAX_READ_BATCH_SIZE]
                del self._pending_reads[:_MAX_READ_BATCH_SIZE]
                histories = await self._read_histories([user_id for user_id, _ in reads])
                for index, (_, future) in enumerate(reads):
                    if not future.done():  # A cancelled request no longer waits for it.
                        future.set_result(histories[index] if histories else None)
        finally:
            self._read_task = None

    async def _read_histories(self, user_ids: list[str]) -> list[StoredHistory] | None:
        try:
            if self.store.backend.is_local:
                return self.store.fetch_histories(user_ids)
            if self.problem:
                return None
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                future = self._read_executor.submit(self.store.fetch_histories, user_ids)
                return await asyncio.wrap_future(future)
        except TimeoutError:
            self._set_problem(f"The state store did not respond within {READ_TIMEOUT_SECONDS} s.")
        except StoreError as error:
            self._set_problem(str(error))
        return None

    def _set_problem(self, problem: str | None) -> None:
        if problem and not self.problem:
            _logger.warning("Answering without users' histories. %s", problem)
        elif self.problem and not problem:
            _logger.info("The state store is available again.")
        self.problem = problem
