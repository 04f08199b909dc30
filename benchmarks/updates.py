"""`update`: its time beside the previous release's, its quality over 30 days, and how much it changes lists.

python benchmarks/updates.py day [online_retail|simulated] [--events 10000000] [--released PYTHON]
python benchmarks/updates.py replay [online_retail|simulated] [--every 10] [--dim 128]
python benchmarks/updates.py stability [--days 5]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from peers import RELEASED_PYTHON, RELEASED_VERSION
from public_data import DATA_DIRECTORY
from released import HIT_RATE_SCRIPT, get_child_cpu_seconds, sample_cases
from timing import format_flags, print_header, print_row, run_python

import trailvec
from trailvec.data.corpus import Corpus
from trailvec.data.ordering import order_for_evaluation
from trailvec.evaluation.evaluator import evaluate_cases
from trailvec.evaluation.metrics import HIT_RATE
from trailvec.evaluation.splits import get_list_types, sample_period_cases
from trailvec.flows.orchestration import connect_prefect
from trailvec.ingest import ingest_log
from trailvec.settings import parse_settings
from trailvec.simulation import FIRST_DAY, write_log
from trailvec.utils.environment import patch_environment

WINDOW_DAYS, REPLAYED_DAYS = 60, 30
BEST_SELLER_COUNT, LIST_LENGTH = 200, 8


def compare_models(models, log, first: date, days: int, **settings) -> str:
    """Return each model's hit rate on the days from `first`, and the first two's difference."""
    since = datetime.combine(first, time(), UTC)
    window = {"since": since, "cutoff": since + timedelta(days), "lookback": None, "max_cases": 20_000}
    settings = parse_settings(settings | window | {"task": next(iter(models.values())).metadata.task})
    with tempfile.TemporaryDirectory() as directory:
        ingest_log(log, settings, Path(directory))
        corpus = order_for_evaluation(Corpus.open(Path(directory)), settings.resolved_task, 0)
        list_type, _ = get_list_types(settings)
        report = evaluate_cases(
            models,
            corpus,
            sample_period_cases(corpus, settings, list_type, 0),
            list_type,
            settings.thread_count,
        )
    difference = report.differences[[*models][1]]
    rates = ", ".join(f"{name} {report.rankers[name][HIT_RATE]:.2%}" for name in models)
    interval = f"{difference.low:+.2%} to {difference.high:+.2%}"
    return f"HR@20 on {report.cases:,} cases: {rates}; difference {interval}"


def benchmark_day(directory: Path, options: argparse.Namespace) -> None:
    """Print the time of one day's update in both releases, with hit rates on the days that follow it."""
    if options.log == "simulated":
        log, cutoff, test_day_count = directory / "log", FIRST_DAY + timedelta(WINDOW_DAYS), 1
        day_count = WINDOW_DAYS + 2
        write_log(log, options.events * day_count // WINDOW_DAYS, options.events // 50, day_count)
        settings, task, exclude_seen = {"lookback": f"{WINDOW_DAYS}d"}, "similar", False
    else:
        log, cutoff, test_day_count = DATA_DIRECTORY / options.log, date(2011, 11, 28), 7
        settings, task, exclude_seen = {}, "together", True
    settings |= {"threads": options.threads} if options.threads else {}
    files = sorted(log.iterdir())
    new_file = next(file for file in files if file.name.startswith(str(cutoff)))
    test_files = files[files.index(new_file) + 1 :][:test_day_count]
    cases = sample_cases(test_files, str(cutoff + timedelta(1)), task, exclude_seen, directory)
    (directory / "cases.json").write_text(json.dumps({"cases": cases, "exclude_seen": exclude_seen}))

    def measure_command(release: str, python: list[str], *arguments: object) -> float:
        run_directory = directory / release
        run_directory.mkdir(exist_ok=True)
        start_cpu_seconds = get_child_cpu_seconds()
        seconds, peak_gb = run_python(
            run_directory, "-m", "trailvec", *arguments, *format_flags(settings), python=python
        )
        cpu_seconds = get_child_cpu_seconds() - start_cpu_seconds
        hit_rate = float(subprocess.check_output([*python, "-c", HIT_RATE_SCRIPT], cwd=run_directory))
        cells = f"{seconds:.1f} s", f"{cpu_seconds:.0f} s", f"{peak_gb:.1f} GB", f"{hit_rate:.2%}"
        print_row(release, f"`{arguments[0]}`", *cells)
        return seconds

    print_header("Release", "Command", "Time", "CPU time", "Peak memory", "HR@20")
    update_seconds = []
    for release, python in {
        RELEASED_VERSION: options.released or RELEASED_PYTHON,
        "Today": [sys.executable],
    }.items():
        measure_command(release, python, "train", log, f"--cutoff={cutoff}")
        update_seconds.append(measure_command(release, python, "update", new_file))
    print(f"\nToday's update takes {update_seconds[1] / update_seconds[0]:.0%} of {RELEASED_VERSION}'s time.")


def benchmark_replay(directory: Path, options: argparse.Namespace) -> None:
    """Update daily through the gate, and periodically compare with a full training on the next 3 days."""
    settings = {"store": directory / "store", "lookback": f"{WINDOW_DAYS}d", "threads": options.threads}
    settings |= {"dim": options.dim, "task": options.task}
    if options.log == "simulated":
        log, start = directory / "log", FIRST_DAY + timedelta(WINDOW_DAYS)
        write_log(log, options.events, options.events // 50, WINDOW_DAYS + REPLAYED_DAYS + 3)
    else:
        log, start = DATA_DIRECTORY / options.log, date(2011, 8, 30)
    with (
        connect_prefect(parse_settings(settings), "train") as url,
        patch_environment({"PREFECT_API_URL": url}),
    ):
        first, statuses = trailvec.load(trailvec.train(log, cutoff=start, **settings).model_dir), []
        for number in range(1, REPLAYED_DAYS + 1):
            cutoff = start + timedelta(number)
            try:
                result = trailvec.update(log, cutoff=cutoff, **settings)
                statuses.append(result.status)
                if result.reasons:
                    print(f"Day {number}:", *result.reasons, flush=True)
            except trailvec.UpToDateError:
                statuses.append("with no new event")
            if number % options.every == 0:
                models = {"updated": trailvec.load(store=settings["store"])}
                # The last full training also has to get past the updated champion.
                name = "items" if number == REPLAYED_DAYS else f"full-{number}"
                full = trailvec.train(log, cutoff=cutoff, name=name, **settings)
                models |= {"retrained": trailvec.load(full.model_dir), "never updated": first}
                print(
                    f"Day {number}, {full.ledger['events']:,} events, full training {full.status}.", end=" "
                )
                print(*full.reasons, compare_models(models, log, cutoff, 3, **settings), flush=True)
    print("Updates:", ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)))


def compute_list_churn(previous_model, model) -> dict[str, float]:
    """Return, for each type of list, the fraction of the best sellers' entries that `model` replaces."""
    item_ids = previous_model.items[:BEST_SELLER_COUNT]

    def get_entries(source, list_name):
        if list_name == "recommend":
            lists = source.recommend([[item_id] for item_id in item_ids], LIST_LENGTH)
        else:
            relation = None if list_name == "similar" else list_name
            lists = source.similar_batch(item_ids, LIST_LENGTH, relation=relation)
        return {(index, result.item) for index, results in enumerate(lists) for result in results}

    churn = {}
    for list_name in ("similar", "substitute", "complement", "recommend"):
        previous_entries = get_entries(previous_model, list_name)
        churn[list_name] = len(previous_entries - get_entries(model, list_name)) / len(previous_entries)
    return churn


def benchmark_stability(directory: Path, options: argparse.Namespace) -> None:
    """Print how much each daily update changes lists on Online Retail, and the hit rate after the last."""
    log, start = DATA_DIRECTORY / "online_retail", date(2011, 11, 14)
    settings = {"store": directory / "store", "threads": options.threads}
    result = trailvec.train(log, cutoff=start, **settings)
    first_model = model = trailvec.load(result.model_dir)
    for day in range(1, options.days + 1):
        previous_model, previous_event_count = model, result.ledger["events"]
        result = trailvec.update(log, cutoff=start + timedelta(day), **settings)
        model = trailvec.load(result.model_dir)
        growth = result.ledger["events"] / previous_event_count - 1
        churn = ", ".join(
            f"{name} {value:.1%}" for name, value in compute_list_churn(previous_model, model).items()
        )
        print(f"Day {day}, {growth:.1%} more events, {result.status}. Replaced: {churn}", flush=True)
    cutoff = start + timedelta(options.days)
    retrained_model = trailvec.load(trailvec.train(log, cutoff=cutoff, name="full", **settings).model_dir)
    models = {"updated": model, "retrained": retrained_model, "never updated": first_model}
    print(compare_models(models, log, cutoff, 7, **settings))


if __name__ == "__main__":
    parts = {"day": benchmark_day, "replay": benchmark_replay, "stability": benchmark_stability}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("log", nargs="?", choices=("online_retail", "simulated"), default="online_retail")
    parser.add_argument("--events", type=int, default=10_000_000, help="Of a simulated log.")
    parser.add_argument("--released", nargs=1, metavar="PYTHON", help=f"One that has {RELEASED_VERSION}.")
    parser.add_argument("--every", type=int, default=10, help="Days between the replay's full trainings.")
    parser.add_argument("--days", type=int, default=5, help="Daily updates of the stability benchmark.")
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--task")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        parts[arguments.part](Path(temporary_directory), arguments)
