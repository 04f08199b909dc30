"""The server's request rates beside the previous release's, and the time of importing users' histories.

python benchmarks/serving.py MODEL [--released PYTHON] [--mlflow BIN MODEL]

MODEL is a `next` model of Diginetica that both releases can open. wrk runs on the same cores, and each
request is the next of Diginetica's test sessions, with k = 20. Each simulated user's last session is one of
those too. The loads alternate, and each figure is the median of their rounds. --mlflow adds
`mlflow models serve`, from the bin directory of any environment and on a model that it registered.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from peers import RELEASED_PYTHON, RELEASED_VERSION
from public_data import read_protocol
from timing import print_header, print_row, run_trailvec

import trailvec
from trailvec.data.ragged import RaggedArray, compute_offsets

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from model_server import Server, start_mlflow_server, start_trailvec_server

EVENTS_PER_USER = 10
CANDIDATE_COUNT = 200
MAX_BODIES = 50_000
FIRST_SECOND, DAY_SECONDS, DAY_COUNT, STEP_SECONDS = 1_750_000_000, 86_400, 28, 30
RELEASED_LOAD, SESSION_LOAD = f"Sessions, {RELEASED_VERSION}", "Sessions"
USER_LOAD, RANK_LOAD = "By user", f"/rank of {CANDIDATE_COUNT}"
WRK_SCRIPT = """
local requests, index = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  index = index % #requests + 1
  return requests[index]
end
function done(summary, latency)
  local errors = summary.errors
  local failed = errors.status + errors.connect + errors.read + errors.write + errors.timeout
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), failed)
end
"""


class Load(NamedTuple):
    """The requests that wrk sends: the file has one body on each line."""

    server: Server
    path: str
    file: Path


class Measurement(NamedTuple):
    rate: float
    median_ms: float
    p99_ms: float
    cpu_ms: float
    failed_count: float


def get_cpu_seconds(server):
    """Return the user and system time of the server and its workers."""
    parent = psutil.Process(server.process.pid)
    return sum(sum(process.cpu_times()[:2]) for process in [parent, *parent.children(recursive=True)])


def write_user_log(path, item_ids, sessions, user_count):
    """Write about EVENTS_PER_USER events for each user: random ones, and a day later one of sessions."""
    rng = np.random.default_rng(0)
    session_ids = pa.array([item_id for session in sessions for item_id in session])
    offsets = compute_offsets(np.array(list(map(len, sessions))))
    recent = RaggedArray(np.arange(len(session_ids)), offsets).take_rows(
        np.arange(user_count) % len(sessions)
    )
    earlier_count = max(EVENTS_PER_USER * user_count - len(recent.values), 0)
    earlier_users = np.sort(rng.integers(user_count, size=earlier_count))
    users = np.concatenate([earlier_users, recent.row_indices])
    earlier_steps = np.arange(earlier_count) - np.searchsorted(earlier_users, earlier_users)
    recent_steps = np.arange(len(recent.values)) - recent.offsets[recent.row_indices]
    delays = np.concatenate([STEP_SECONDS * earlier_steps, DAY_SECONDS + STEP_SECONDS * recent_steps])
    seconds = FIRST_SECOND + rng.integers(DAY_COUNT * DAY_SECONDS, size=user_count)[users] + delays
    earlier_ids = pa.array(item_ids).take(rng.integers(len(item_ids), size=earlier_count))
    columns = {
        "user_id": pc.binary_join_element_wise("user-", pa.array(users).cast(pa.string()), ""),
        "item_id": pa.concat_arrays([earlier_ids, session_ids.take(recent.values)]),
        "time": pa.array(seconds, pa.timestamp("s")),
    }
    pq.write_table(pa.table(columns).take(np.argsort(seconds, kind="stable")), path)
    return len(users)


def measure_import(directory, state_flags, event_count):
    """Print the time and memory of inspect and of import-histories on log.parquet in directory."""
    print_header(f"{event_count:,} events", "Seconds", "Peak GB", "Times inspect's (target: at most 2)")
    inspect_seconds, gigabytes = run_trailvec(directory, "inspect", "log.parquet")
    print_row("inspect", f"{inspect_seconds:.1f}", f"{gigabytes:.2f}", "")
    for name in ("import-histories", "The same again"):
        seconds, gigabytes = run_trailvec(directory, "import-histories", "log.parquet", *state_flags)
        print_row(name, f"{seconds:.1f}", f"{gigabytes:.2f}", f"{seconds / inspect_seconds:.2f}")


def measure_load(load, connection_count, seconds):
    """Return the Measurement of one run of wrk."""
    script = load.file.with_suffix(".lua")
    script.write_text(WRK_SCRIPT)
    flags = ["-t1", f"-c{connection_count}", f"-d{seconds}", "--timeout", "10", "-s", script]
    cpu_before = get_cpu_seconds(load.server)
    output = subprocess.check_output(["wrk", *flags, load.server.url + load.path, "--", load.file], text=True)
    count, microseconds, median, p99, failed_count = map(float, output.splitlines()[-1].split())
    cpu_ms = 1000 * (get_cpu_seconds(load.server) - cpu_before) / max(count, 1)
    return Measurement(1e6 * count / microseconds, median / 1000, p99 / 1000, cpu_ms, failed_count)


def compare_loads(loads, worker_count, options):
    """Print the median Measurement of each load, and the ratios that have a target."""
    for load in loads.values():
        measure_load(load, options.connections, seconds=1)
    rounds = [
        [measure_load(load, options.connections, options.seconds) for load in loads.values()]
        for _ in range(options.rounds)
    ]
    medians = dict(zip(loads, map(Measurement._make, np.median(rounds, axis=0)), strict=True))
    failed_counts = np.sum(rounds, axis=0)[:, -1]
    print()
    print_header(f"Workers: {worker_count}", "A second", "Median ms", "p99 ms", "CPU ms", "Failed")
    for (name, median), failed_count in zip(medians.items(), failed_counts, strict=True):
        times = (f"{median.median_ms:.1f}", f"{median.p99_ms:.1f}", f"{median.cpu_ms:.2f}")
        print_row(name, f"{median.rate:,.0f}", *times, f"{failed_count:.0f}")
    session, released = medians[SESSION_LOAD], medians[RELEASED_LOAD]
    print(f"\nSessions over {RELEASED_VERSION}: {session.rate / released.rate:.2f} (target: at least 1.5)")
    print(f"Their p99 over {RELEASED_VERSION}'s: {session.p99_ms / released.p99_ms:.2f} (target: at most 1)")
    for name, target in ((USER_LOAD, 0.8), (RANK_LOAD, 0.5)):
        print(f"{name} over sessions: {medians[name].rate / session.rate:.2f} (target: at least {target})")


def write_bodies(directory, item_ids, sessions, user_count):
    """Write the request bodies of each load, and return the files by name."""
    rng = np.random.default_rng(0)
    params = {"mode": "recommend", "k": 20}
    candidates = rng.choice(item_ids, (MAX_BODIES // 10, CANDIDATE_COUNT)).tolist()
    bodies_by_name = {
        "sessions": [{"items": session, "k": 20} for session in sessions[:MAX_BODIES]],
        "users": [{"user": f"user-{user}", "k": 20} for user in rng.integers(user_count, size=MAX_BODIES)],
        "rank": [
            {"items": items, "candidates": ids} for items, ids in zip(sessions, candidates, strict=False)
        ],
        "mlflow": [
            {"dataframe_records": [{"items": items}], "params": params} for items in sessions[:MAX_BODIES]
        ],
    }
    for name, bodies in bodies_by_name.items():
        (directory / name).write_text("\n".join(map(json.dumps, bodies)))
    return {name: directory / name for name in bodies_by_name}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda text: Path(text).resolve())
    parser.add_argument("--released", nargs=1, metavar="PYTHON", help=f"One that has {RELEASED_VERSION}.")
    parser.add_argument("--mlflow", nargs=2, type=lambda text: Path(text).resolve(), metavar=("BIN", "MODEL"))
    parser.add_argument("--state-url", default="", help="An empty Redis database. Default: SQLite.")
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--workers", nargs="+", type=int, default=[2])
    parser.add_argument("--connections", type=int, default=16)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main():
    options = parse_options()
    item_ids = trailvec.Model.open(options.model).items
    sessions = read_protocol("diginetica").prefixes
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        state_flags = ["--store", directory / "store", f"--state-url={options.state_url}"]
        event_count = write_user_log(directory / "log.parquet", item_ids, sessions, options.users)
        measure_import(directory, state_flags, event_count)
        files = write_bodies(directory, item_ids, sessions, options.users)
        for worker_count in options.workers:
            flags = ["--model", options.model, "--workers", worker_count]
            with ExitStack() as stack:
                released_python = options.released or RELEASED_PYTHON
                released_server = stack.enter_context(start_trailvec_server(*flags, python=released_python))
                server = stack.enter_context(start_trailvec_server(*flags, *state_flags))
                loads = {
                    RELEASED_LOAD: Load(released_server, "/recommend", files["sessions"]),
                    SESSION_LOAD: Load(server, "/recommend", files["sessions"]),
                    USER_LOAD: Load(server, "/recommend", files["users"]),
                    RANK_LOAD: Load(server, "/rank", files["rank"]),
                }
                if options.mlflow:
                    programs, model = options.mlflow
                    mlflow_context = start_mlflow_server(model, "--workers", worker_count, programs=programs)
                    mlflow_server = stack.enter_context(mlflow_context)
                    loads["mlflow models serve"] = Load(mlflow_server, "/invocations", files["mlflow"])
                compare_loads(loads, worker_count, options)


if __name__ == "__main__":
    main()
