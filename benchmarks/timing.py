"""Measurement of time and peak memory, and Markdown tables for the results."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

POLL_INTERVAL_SECONDS = 0.05


def run_python(
    directory: Path,
    *arguments: object,
    python: list[str] | None = None,
    allowed_statuses: tuple[int, ...] = (0,),
) -> tuple[float, float]:
    """Run Python, and return its seconds and the peak resident gigabytes of its process tree.

    Args:
        directory: The working directory.
        *arguments: Python's arguments.
        python: The command that starts Python. By default, this interpreter.
        allowed_statuses: The exit statuses that raise no error.
    """
    command = [*(python or [sys.executable]), *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        peak_bytes = 0
        process = psutil.Popen(command, cwd=directory, stdout=output, stderr=output)
        while process.poll() is None:
            try:
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
            except psutil.NoSuchProcess:
                continue
            time.sleep(POLL_INTERVAL_SECONDS)
        if process.returncode not in allowed_statuses:
            output.seek(0)
            print(output.read(), file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return time.perf_counter() - start_time, peak_bytes / 1e9


def run_trailvec(directory: Path, *arguments: object) -> tuple[float, float]:
    """Run a trailvec command in directory, and return what run_python does."""
    return run_python(directory, "-m", "trailvec", *arguments)


def time_call[T](function: Callable[..., T], *args: object, **kwargs: object) -> tuple[float, T]:
    """Return the seconds that function(*args, **kwargs) takes, and its result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def measure_seconds(function: Callable[..., object], *args: object, **kwargs: object) -> float:
    """Return the seconds that function(*args, **kwargs) takes."""
    return time_call(function, *args, **kwargs)[0]


def format_flags(settings: dict[str, object]) -> list[str]:
    """Return a command-line flag for each setting."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    """Print the header of a Markdown table."""
    print_row(*titles)
    print_row(*["---"] * len(titles))
