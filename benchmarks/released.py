"""A default `train` beside the previous release's, with both models' hit rates on later events.

python benchmarks/released.py [rees46 online_retail tafeng nowplaying 300k 3M 10M] [--released PYTHON]
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from peers import RELEASED_PYTHON, RELEASED_VERSION
from public_data import DATA_DIRECTORY, read_protocol
from timing import format_flags, print_header, print_row, run_python

from trailvec.data.corpus import Corpus
from trailvec.data.ordering import order_for_evaluation
from trailvec.evaluation.splits import get_list_types, sample_period_cases
from trailvec.ingest import ingest_log
from trailvec.settings import Settings
from trailvec.simulation import write_log

SIMULATED_CUTOFF = "2025-03-29"
SIMULATED_DAY_COUNT = 29
CASE_COUNT = 10_000
TRAIN_ARGUMENTS = ["-m", "trailvec", "train"]
HIT_RATE_SCRIPT = """
import json, trailvec
model, test = trailvec.load(), json.load(open("../cases.json"))
lists = model.recommend([case[:-1] for case in test["cases"]], 20, exclude_seen=test["exclude_seen"])
print(sum(case[-1] in dict(results) for case, results in zip(test["cases"], lists)) / len(lists))
"""


@dataclass(frozen=True)
class Workload:
    """A log with its test cases.

    Attributes:
        log: The path of the log.
        settings: The settings of both releases.
        cases: The item ids of each query, followed by its target.
        exclude_seen: Whether a list omits its query's items.
        released_settings: Further settings, with which the previous release trains on the same sessions.
    """

    log: Path
    settings: dict[str, object]
    cases: list[list[str]]
    exclude_seen: bool
    released_settings: dict[str, object] = field(default_factory=dict)


def sample_cases(log: Path, cutoff: str, task: str, exclude_seen: bool, directory: Path) -> list[list[str]]:
    """Return up to CASE_COUNT cases of `task` from the events since `cutoff`, ingested into `directory`."""
    settings = Settings(since=cutoff, task=task, exclude_seen=exclude_seen, max_cases=CASE_COUNT, min_count=1)
    ingest_log(log, settings, directory / "test")
    corpus = order_for_evaluation(Corpus.open(directory / "test"), settings.resolved_task, settings.seed)
    list_type, _ = get_list_types(settings)
    cases = sample_period_cases(corpus, settings, list_type, since=0)
    item_ids, items = np.array(corpus.vocabulary["item"]), cases.queries.items
    queries = np.split(item_ids[items.values], items.offsets[1:-1])
    return [[*query, target] for query, target in zip(queries, item_ids[cases.targets], strict=True)]


def prepare_rees46(directory: Path) -> Workload:
    """Return REES46 with its catalogue. A target is new to its session."""
    log, cutoff = DATA_DIRECTORY / "rees46/events.csv.gz", "2021-01-01"
    return Workload(
        log,
        {"cutoff": cutoff, "catalog": DATA_DIRECTORY / "rees46/products.csv.gz"},
        sample_cases(log, cutoff, "similar", True, directory),
        exclude_seen=True,
        released_settings={"bot_threshold": 0, "task": "similar"},
    )


def prepare_baskets(log_name: str, cutoff: str, directory: Path) -> Workload:
    """Return a log of purchases, whose targets are hidden items of the baskets since `cutoff`."""
    log = DATA_DIRECTORY / log_name
    cases = sample_cases(log, cutoff, "together", True, directory)
    # The previous release's bot rule corrupts the sessions of a log in which it drops a customer.
    return Workload(log, {"cutoff": cutoff}, cases, exclude_seen=True, released_settings={"bot_threshold": 0})


def prepare_nowplaying(directory: Path) -> Workload:
    """Return Nowplaying's training sessions under the task next, with a sample of its test prefixes."""
    protocol, log = read_protocol("nowplaying"), directory / "log.csv"
    with log.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["session_id", "item_id"])
        writer.writerows((index, item) for index, items in enumerate(protocol.sessions) for item in items)
    case_indices = np.random.default_rng(0).permutation(len(protocol.targets))[:CASE_COUNT]
    cases = [[*protocol.prefixes[index], protocol.targets[index]] for index in case_indices]
    return Workload(log, {"task": "next"}, cases, exclude_seen=False)


def prepare_simulated(event_count: int, directory: Path) -> Workload:
    """Return a simulated log with `event_count` events before its last day, which has the targets."""
    log = directory / "log"
    total_count = event_count * SIMULATED_DAY_COUNT // (SIMULATED_DAY_COUNT - 1)
    write_log(log, total_count, items=event_count // 50, days=SIMULATED_DAY_COUNT)
    cases = sample_cases(log, SIMULATED_CUTOFF, "similar", False, directory)
    return Workload(log, {"cutoff": SIMULATED_CUTOFF}, cases, exclude_seen=False)


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "rees46": prepare_rees46,
    "online_retail": partial(prepare_baskets, "online_retail", "2011-11-28"),
    "tafeng": partial(prepare_baskets, "tafeng/purchases.parquet", "2001-02-22"),
    "nowplaying": prepare_nowplaying,
    "300k": partial(prepare_simulated, 300_000),
    "3M": partial(prepare_simulated, 3_000_000),
    "10M": partial(prepare_simulated, 10_000_000),
}


def get_child_cpu_seconds() -> float:
    """Return the CPU time of this process's finished children."""
    times = os.times()
    return times.children_user + times.children_system


def measure_release(directory: Path, python: list[str], arguments: list[object]) -> tuple[float, list[str]]:
    """Train in the new `directory`, and return the wall seconds and the cells of the table's row."""
    directory.mkdir()
    start_cpu_seconds = get_child_cpu_seconds()
    seconds, peak_gb = run_python(directory, *TRAIN_ARGUMENTS, *arguments, python=python)
    cpu_seconds = get_child_cpu_seconds() - start_cpu_seconds
    hit_rate = float(subprocess.check_output([*python, "-c", HIT_RATE_SCRIPT], cwd=directory))
    return seconds, [f"{seconds:.0f} s", f"{cpu_seconds:.0f} s", f"{peak_gb:.1f} GB", f"{hit_rate:.2%}"]


def compare_releases(name: str, released_python: list[str], run_count: int) -> float:
    """Print both releases' rows for the workload `name`, and return today's speed-up in the median runs."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        workload = WORKLOADS[name](directory)
        test = {"cases": workload.cases, "exclude_seen": workload.exclude_seen}
        (directory / "cases.json").write_text(json.dumps(test))
        arguments = [workload.log, *format_flags(workload.settings)]
        released_arguments = [*arguments, *format_flags(workload.released_settings)]
        released_runs, runs = [], []
        for run in range(run_count):  # Alternating exposes both releases to the same load on the host.
            released_runs.append(
                measure_release(directory / f"released-{run}", released_python, released_arguments)
            )
            runs.append(measure_release(directory / f"today-{run}", [sys.executable], arguments))
    released_seconds, released_cells = statistics.median_low(released_runs)
    seconds, cells = statistics.median_low(runs)
    print_row(name, RELEASED_VERSION, *released_cells, "")
    print_row(name, "Today", *cells, f"{released_seconds / seconds:.2f}")
    return released_seconds / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="By default, all of them.")
    parser.add_argument("--released", nargs=1, metavar="PYTHON", help=f"One that has {RELEASED_VERSION}.")
    parser.add_argument(
        "--runs", type=int, default=3, help="The median is reported. The first run may compile kernels."
    )
    options = parser.parse_args()
    print_header("Log", "Release", "`train`", "CPU time", "Peak memory", "HR@20", "Speed-up")
    speedups = [
        compare_releases(name, options.released or RELEASED_PYTHON, options.runs)
        for name in options.workloads or WORKLOADS
    ]
    print(f"\nThe geometric mean of the speed-ups is {statistics.geometric_mean(speedups):.2f}.")


if __name__ == "__main__":
    main()
