"""CLI commands in real child processes, forked from a server that has already imported the libraries."""

import logging
import multiprocessing
import os
import pkgutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

from commands import get_child_environment

from trailvec.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["prefect.main", "trailvec.flows.train", "mlflow.store.tracking.sqlalchemy_store", __name__]
)


class CommandOutput(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str


def fork_command(name, *arguments, own_server=False, signal_at=None):
    """Start a command, and return its process for wait_for_command.

    Args:
        name: The stem of the files, <name>.out and <name>.err, that receive its output.
        *arguments: The CLI's arguments.
        own_server: If true, the command must start its own Prefect server.
        signal_at: (signal number, dotted name of a function in trailvec). The process sends itself the
            signal when it calls that function.
    """
    words = [str(argument) for argument in arguments]
    environment = get_child_environment(own_server)
    process = _CONTEXT.Process(name=name, target=_run_child, args=(name, words, environment, signal_at))
    process.start()
    return process


def wait_for_command(process):
    """Wait for a process from fork_command, and return its CommandOutput."""
    process.join(300)
    process.kill()
    stdout, stderr = (Path(f"{process.name}.{suffix}").read_text() for suffix in ("out", "err"))
    return CommandOutput(process.exitcode, stdout, stderr)


def _run_child(name, arguments, environment, signal_at):
    # Preloading let Prefect install root handlers, which the command itself prevents.
    logging.getLogger().handlers.clear()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, suffix in ((1, "out"), (2, "err")):
        with Path(f"{name}.{suffix}").open("w") as file:
            os.dup2(file.fileno(), descriptor)
    if signal_at:
        _replace_with_signal(*signal_at)
    sys.exit(main(arguments))


def _replace_with_signal(signal_number, function_name):
    def send_signal(*_, **__):
        os.kill(os.getpid(), signal_number)
        time.sleep(60)

    owner_name, _, attribute = function_name.rpartition(".")
    owner = pkgutil.resolve_name(f"trailvec.{owner_name}")
    assert hasattr(owner, attribute), function_name
    setattr(owner, attribute, send_signal)
