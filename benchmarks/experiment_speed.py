"""The speed of an experiment's analysis against `inspect`, and of serving with impressions against without.

python benchmarks/experiment_speed.py analysis DIRECTORY [--rows 10000000]
python benchmarks/experiment_speed.py serving DIRECTORY [--seconds 10]

DIRECTORY keeps the generated inputs, so a second run only measures. The analysis reads --rows impressions
and a log of --log-rows events. `inspect` reads a log of --rows events.
"""

import argparse
import json
import secrets
import sys
from pathlib import Path

import duckdb
import numpy as np
from serving import Load, measure_load
from timing import print_header, print_row, run_trailvec

import trailvec
from trailvec.simulation import write_log

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from model_server import start_trailvec_server

IMPRESSIONS_QUERY = """
    select user_id as user, if(hash(user_id) % 2 = 0, 'control', 'treatment') as variant, item_id as item,
        event_time - interval 1 second as time
    from read_parquet($files)
"""
REQUEST_COUNT = 5000
CONNECTION_COUNT = 32


def measure_analysis(directory, row_count, log_row_count):
    """Print the time and memory of both commands, on a log and on as many impressions."""
    log, impressions = directory / f"log-{row_count}", directory / f"impressions-{row_count}.parquet"
    if not impressions.exists():
        write_log(log, events=row_count, items=50_000)
        duckdb.sql(IMPRESSIONS_QUERY, params={"files": f"{log}/*.parquet"}).to_parquet(str(impressions))
    outcomes = directory / f"log-{log_row_count}"
    if not outcomes.exists():
        write_log(outcomes, events=log_row_count, items=50_000)
    inspect_seconds, inspect_gigabytes = run_trailvec(directory, "inspect", log)
    flags = ["--impressions", impressions, "--revenue", "length(product_name)"]
    seconds, gigabytes = run_trailvec(directory, "experiment", "analyze", outcomes, *flags)
    print_header("Command", "Seconds", "GB", "Ratio")
    print_row("inspect", f"{inspect_seconds:.1f}", f"{inspect_gigabytes:.2f}", "")
    print_row("experiment analyze", f"{seconds:.1f}", f"{gigabytes:.2f}", f"{seconds / inspect_seconds:.2f}")


def measure_serving(directory, seconds):
    """Print one worker's rate for the same requests with no logging, with logging, and in an experiment."""
    store = directory / ".trailvec"
    if not (directory / "shop").exists():
        write_log(directory / "shop", events=60_000)
        run_trailvec(directory, "train", "shop", "--task", "next", "--epochs", 3)
    item_ids = trailvec.load(store=store).items
    sessions = np.random.default_rng(0).choice(item_ids, (REQUEST_COUNT, 5)).tolist()
    bodies = [{"user": f"u{index}", "items": session, "k": 20} for index, session in enumerate(sessions)]

    request_file = directory / "requests.jsonl"
    request_file.write_text("".join(json.dumps(body) + "\n" for body in bodies))

    def measure_rate(name, *flags):
        with start_trailvec_server("--store", store, "--workers", 1, *flags) as server:
            load = Load(server, "/recommend", request_file)
            measure_load(load, CONNECTION_COUNT, seconds=1)
            result = measure_load(load, CONNECTION_COUNT, seconds)
        print_row(name, f"{result.rate:,.0f}", f"{result.p99_ms:.1f}", f"{result.failed_count:.0f}")

    print_header("Server", "A second", "p99 ms", "Failed")
    measure_rate("no logging")
    measure_rate("logging", "--log-impressions")
    run_trailvec(directory, "experiment", "start", secrets.token_hex(4), "--treatment", "champion")
    try:
        measure_rate("A/A experiment")
    finally:
        run_trailvec(directory, "experiment", "stop")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["analysis", "serving"])
    parser.add_argument("directory", type=lambda text: Path(text).resolve())
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--log-rows", type=int, help="Default: --rows.")
    parser.add_argument("--seconds", type=int, default=10)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    if arguments.subject == "analysis":
        measure_analysis(arguments.directory, arguments.rows, arguments.log_rows or arguments.rows)
    else:
        measure_serving(arguments.directory, arguments.seconds)


if __name__ == "__main__":
    main()
