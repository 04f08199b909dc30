"""The background threads of a worker."""

import threading
import time
from collections.abc import Callable

POLL_SECONDS = 1
"""The interval at which each worker checks whether a model or an experiment has changed."""
EXPIRY_INTERVAL_SECONDS = 3600
"""The interval at which each worker deletes expired histories and impressions."""


def start_periodic_thread(task: Callable[[], None], interval_seconds: float) -> None:
    """Call task in a daemon thread at each multiple of interval_seconds, so all workers switch together."""

    def repeat_task() -> None:
        while True:
            time.sleep(interval_seconds - time.time() % interval_seconds)
            task()

    threading.Thread(target=repeat_task, daemon=True).start()
