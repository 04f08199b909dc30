"""Helpers that run trailvec's commands on the simulated shop's log and inspect the results."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import httpx
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import trailvec
from trailvec.cli import main
from trailvec.registry import open_registry
from trailvec.settings import parse_settings
from trailvec.simulation import FIRST_DAY

DAY_COUNT = 21
EVENTS_PER_DAY = 400
"""Enough for the gate to compare rankings on one day."""
ITEM_COUNT = 144
"""Three of the simulator's collections. The cost of ranking is proportional to it."""

FAST_SETTINGS = {"dim": 16, "epochs": 3, "holdout": 0.025, "max_cases": 150, "threads": 1}
"""The small holdout leaves too few ranker examples for LightGBM, which would triple the time of a run."""
FAST_FLAGS = [
    word for name, value in FAST_SETTINGS.items() for word in (f"--{name.replace('_', '-')}", str(value))
]
TRAILVEC = [sys.executable, "-m", "trailvec"]
SILENT_PYTHON = ["sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh", sys.executable]
"""Python with its output discarded, for a server that would otherwise fill its pipes and block."""


def get_day(number):
    """Return the date of the simulated log's day `number`, counted from 1."""
    return FIRST_DAY + timedelta(number - 1)


def train(log="log", **settings):
    """Call trailvec.train with `settings` over FAST_SETTINGS."""
    return trailvec.train(log, **FAST_SETTINGS | settings)


def run_command(*arguments, status=0):
    """Run a CLI command in this process, assert its exit status, and return its stdout or else its stderr."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        exit_status = main([str(argument) for argument in arguments])
    assert exit_status == status, stderr.getvalue() + stdout.getvalue()
    return stdout.getvalue() or stderr.getvalue()


def run_json_command(*arguments, status=0):
    """Run a CLI command with --json, and return its parsed output."""
    return json.loads(run_command(*arguments, "--json", status=status))


def get_child_environment(own_server):
    """Return the environment for a child process. With `own_server`, it must start a Prefect server."""
    environment = dict(os.environ)
    if own_server:
        environment.pop("PREFECT_API_URL", None)
    search_paths = [environment.get("PYTHONPATH"), str(Path(__file__).parent)]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, search_paths))}


@contextlib.contextmanager
def start_process(*arguments, own_server=False, program=TRAILVEC, **variables):
    """Yield a child process with piped text output, and kill it on exit.

    Args:
        *arguments: The arguments of `program`.
        own_server: If true, PREFECT_API_URL is removed from the child's environment.
        program: The first words of the command line.
        **variables: Further environment variables.
    """
    command = [*program, *map(str, arguments)]
    environment = get_child_environment(own_server) | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def open_test_registry(create=False, **settings):
    """Return a context manager for the model registry that `settings` select."""
    return open_registry(parse_settings(settings), create=create)


def list_runs(**settings):
    """Return the model's MLflow runs, oldest first."""
    with open_test_registry(**settings) as registry:
        return registry.client.search_runs(registry.list_experiment_ids(), order_by=["start_time"])


def get_flow_run_id(mlflow_run):
    """Return the id of the Prefect flow run that created an MLflow run."""
    return mlflow_run.data.tags["trailvec.workspace"].split("/")[1]


def query_prefect(path, url=None, auth=None, **body):
    """POST `body` to an endpoint of Prefect's API, with `auth` as (user, password), and return the JSON."""
    api_url = url or os.environ["PREFECT_API_URL"]
    return httpx.post(f"{api_url}/{path}", json=body, auth=auth, timeout=30).raise_for_status().json()


def list_task_names(mlflow_run, state):
    """Return the set of task names that Prefect has recorded in `state` for the flow of an MLflow run."""
    task_filter = {"flow_run_id": {"any_": [get_flow_run_id(mlflow_run)]}}
    task_runs = query_prefect("task_runs/filter", task_runs=task_filter)
    return {run["name"].rpartition("-")[0] for run in task_runs if run["state_type"] == state}


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s"
        time.sleep(0.2)
    return result


def find_server_processes(store):
    """Return the processes that have the store's path as an argument, as its Prefect server does."""
    store_path = str(Path(store).resolve())
    processes = psutil.process_iter(["cmdline"])
    return [process for process in processes if store_path in (process.info["cmdline"] or [])]


def rewrite_day(number, change):
    """Replace the table of day `number` in log/ with change(table)."""
    path = Path("log") / f"{get_day(number)}.parquet"
    pq.write_table(change(pq.read_table(path)), path)


def replace_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, values)


def add_foreign_prefix(table):
    """Return the table with item ids that no other day has."""
    return replace_column(table, "item_id", pc.binary_join_element_wise("other", table["item_id"], "-"))


def truncate_day(table):
    """Return the earliest third of the table's rows."""
    return table.sort_by("event_time")[: len(table) // 3]


def duplicate_rows(table):
    return pa.concat_tables([table, table])
