"""Fixed costs beside the previous release's: a tiny `train`, a one-shot query, and first compilation."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from unittest.mock import patch

from peers import RELEASED_PYTHON, RELEASED_VERSION
from timing import print_header, print_row, run_python

from trailvec.simulation import write_log

QUERY_ARGUMENTS = ["similar", "SKU-0000003"]
QUERIES_PER_REPEAT = 3


def time_command(directory: Path, python: list[str], *arguments: str) -> float:
    """Return the seconds of a trailvec command that the interpreter `python` runs in `directory`."""
    return run_python(directory, "-m", "trailvec", *arguments, python=python)[0]


def measure_small_jobs(directory: Path, python: list[str], repeat_count: int) -> dict[str, float]:
    """Return the seconds of `train` on 2,000 events, and of `similar` on its model."""
    write_log(directory / "log", events=2000, items=100, days=7)
    time_command(directory, python, "train", "log", "--store=warm-up")  # Compiles.
    # Another seed and gap in each run keep any stage from being cached.
    train_seconds = [
        time_command(directory, python, "train", "log", f"--seed={run}", f"--session-gap={30 + run}m")
        for run in range(repeat_count + 1)
    ]
    query_count = QUERIES_PER_REPEAT * repeat_count
    query_seconds = [time_command(directory, python, *QUERY_ARGUMENTS) for _ in range(query_count)]
    return {
        "`train` in a new store": train_seconds[0],
        "Later runs": median(train_seconds[1:]),
        "`similar`": median(query_seconds),
    }


def measure_first_demo(directory: Path, python: list[str], _repeat_count: int) -> dict[str, float]:
    """Return the seconds of `demo` without and with cached kernels, each in a new store."""
    with patch.dict(os.environ, NUMBA_CACHE_DIR=str(directory / "kernels")):
        cold_seconds, warm_seconds = (
            time_command(directory, python, "demo", f"--store={store}") for store in ("cold", "warm")
        )
    return {"First `demo`": cold_seconds, "Second": warm_seconds, "Compilation": cold_seconds - warm_seconds}


BENCHMARKS = {"small": measure_small_jobs, "demo": measure_first_demo}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=BENCHMARKS, default="small")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--released", nargs=1, metavar="PYTHON", help=f"One that has {RELEASED_VERSION}.")
    options = parser.parse_args()
    pythons = {"Today": [sys.executable], RELEASED_VERSION: options.released or RELEASED_PYTHON}
    for index, (title, python) in enumerate(pythons.items()):
        with tempfile.TemporaryDirectory() as directory:
            seconds = BENCHMARKS[options.benchmark](Path(directory), python, options.repeats)
        if index == 0:
            print_header("", *seconds)
        print_row(title, *(f"{value:.2f} s" for value in seconds.values()))


if __name__ == "__main__":
    main()
