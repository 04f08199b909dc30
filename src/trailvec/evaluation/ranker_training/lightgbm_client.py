"""Starts, reuses and stops the processes that run `lightgbm_worker`."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

from trailvec.data.ragged import FloatArray
from trailvec.errors import TrainingError
from trailvec.evaluation.ranker_training import lightgbm_worker

_MAX_LOG_CHARACTERS = 1000

type Derivatives = Callable[[FloatArray], tuple[FloatArray, FloatArray]]
"""Maps the rows' scores to their gradients and Hessians."""


class _Worker:
    """A child process that trains one model at a time, and exits when this process does."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", lightgbm_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # OpenMP's threads otherwise spin, which on a busy machine doubles the CPU time.
            env={"OMP_WAIT_POLICY": "passive", **os.environ},
        )

    def is_running(self) -> bool:
        """Return whether the process is alive. Ctrl-C, for example, also reaches an idle worker."""
        return self._process.poll() is None

    def train_model(self, request: object, derivatives: Derivatives | None) -> str:
        """Return the model text for `request`, or raise TrainingError if the process exits."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        try:
            lightgbm_worker.send_message(stdin, request)
            while True:
                message = pickle.load(stdout)
                if isinstance(message, str):
                    return message
                assert derivatives is not None
                lightgbm_worker.send_message(stdin, derivatives(message))
        except BrokenPipeError, EOFError, pickle.UnpicklingError:
            exit_status = self._process.wait()
        self._log.seek(0)
        output = self._log.read().strip()[-_MAX_LOG_CHARACTERS:]
        cause = output or "It logged no error. Check the free memory."
        raise TrainingError(f"The LightGBM process exited with status {exit_status}. {cause}")

    def stop(self) -> None:
        """Kill the process, and close its pipes and its log."""
        with self._log, suppress(BrokenPipeError), self._process:
            self._process.kill()


_idle_workers: list[_Worker] = []
os.register_at_fork(after_in_child=_idle_workers.clear)  # Two processes must not share a worker's pipes.


def start_idle_worker() -> None:
    """Start a worker unless one is idle, so that it imports LightGBM while the caller prepares a request."""
    _idle_workers.append(_take_idle_worker() or _Worker())


def request_model_text(request: object, derivatives: Derivatives | None, keep_worker: bool) -> str:
    """Return the text of the model that a worker trains. Threads may call this at the same time.

    Args:
        request: The tuple that `lightgbm_worker` describes.
        derivatives: The objective, if the request's is "custom".
        keep_worker: Whether the worker stays idle for a later call, instead of exiting.

    Raises:
        TrainingError: If the worker fails.
    """
    worker = _take_idle_worker() or _Worker()
    try:
        model_text = worker.train_model(request, derivatives)
    except BaseException:
        worker.stop()
        raise
    if keep_worker:
        _idle_workers.append(worker)
    else:
        worker.stop()
    return model_text


@atexit.register
def stop_idle_workers() -> None:
    """Stop every worker that is not training."""
    while worker := _take_idle_worker():
        worker.stop()


def _take_idle_worker() -> _Worker | None:
    """Remove a running worker from the idle ones and return it, or return None if there is none."""
    while True:
        try:
            worker = _idle_workers.pop()
        except IndexError:
            return None
        if worker.is_running():
            return worker
        worker.stop()
