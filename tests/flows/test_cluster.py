"""Flows that distribute work over a Dask cluster on loopback."""

import json
import signal
import socket
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import (
    FAST_FLAGS,
    SILENT_PYTHON,
    get_day,
    run_command,
    run_json_command,
    start_process,
    train,
    wait_until,
)

from trailvec.utils.environment import use_library_environment

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.real_flows

LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The `address` of a scheduler, a `client`, and the processes of two `workers` named a and b."""
    scheduler_file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    with ExitStack() as stack, use_library_environment():

        def start_node(role, *flags):
            program = [*SILENT_PYTHON, "-m", f"distributed.cli.dask_{role}"]
            node = start_process(*LOOPBACK_FLAGS, "--scheduler-file", scheduler_file, *flags, program=program)
            return stack.enter_context(node)

        start_node("scheduler", "--port", 0)
        workers = [start_node("worker", "--no-nanny", "--nthreads", 1, "--name", name) for name in "ab"]
        scheduler_json = wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text())
        address = json.loads(scheduler_json)["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield SimpleNamespace(address=address, client=client, workers=workers)


def count_executed_tasks(client):
    """Return the number of tasks that each worker has executed."""
    return list(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_backfill_and_tuning_use_every_worker_and_match_local_digests(champion, cluster, counted_seconds):
    arguments = ["log", *FAST_FLAGS, "--dask-scheduler", cluster.address, "--store", "distributed"]
    results = run_json_command("backfill", *arguments, "--from", get_day(16), "--to", get_day(17))
    local_result = train(cutoff=get_day(17), name="local")
    assert [result["digest"] for result in results] == [champion.digest, local_result.digest]
    assert all("training" in result["reused"] for result in results)
    counts_before = count_executed_tasks(cluster.client)
    assert min(counts_before) >= 1

    trials = run_json_command("tune", *arguments, "--cutoff", get_day(17), "--budget", "3s")["trials"]
    assert len(trials) >= 3
    counts_after = count_executed_tasks(cluster.client)
    assert all(after > before for after, before in zip(counts_after, counts_before, strict=True))


def test_worker_killed_during_its_shard_loses_no_event(champion, cluster):
    def kill_after_first_shard(dask_worker):
        import os

        from trailvec import ingest

        sessionize_shard = ingest.sessionize_shard

        def sessionize_and_exit(*arguments):
            sessionize_shard(*arguments)
            os.kill(os.getpid(), 9)

        if dask_worker.name == "a":
            ingest.sessionize_shard = sessionize_and_exit

    cluster.client.run(kill_after_first_shard)
    result = train(cutoff=get_day(16), dask_scheduler=cluster.address, store="distributed")
    assert cluster.workers[0].poll() == -signal.SIGKILL
    assert (result.digest, result.ledger) == (champion.digest, champion.ledger)
    actual, expected = (Path(run.model_dir, "input_vectors.npy").read_bytes() for run in (result, champion))
    assert actual == expected


def test_unreachable_scheduler_error_names_the_setting(daily_log, monkeypatch):
    monkeypatch.setattr("trailvec.flows.cluster.CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        assert "correct dask_scheduler" in run_command("train", "log", "--dask-scheduler", address, status=2)
