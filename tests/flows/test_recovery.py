"""Recovery from signals, concurrent runs, full disks, unreachable servers and corrupt files."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from commands import (
    FAST_FLAGS,
    find_server_processes,
    get_day,
    get_flow_run_id,
    list_runs,
    query_prefect,
    run_command,
    run_json_command,
    start_process,
    train,
    wait_until,
)
from forking import fork_command, wait_for_command
from numba.core.caching import UserProvidedCacheLocator

import trailvec
from trailvec import ingest

TRAIN_ARGUMENTS = ["train", "log", *FAST_FLAGS, "--no-evaluate"]
"""Evaluation is most of a small run's work, and is irrelevant to these tests."""
ALL_STAGES = ["sessions", "pairs", "evaluation", "training"]


def interrupt_training(signal_number, function_name, own_server=False):
    """Train in a child process that receives the signal when it calls the named function."""
    signal_at = (signal_number, function_name)
    output = wait_for_command(
        fork_command("run", *TRAIN_ARGUMENTS, own_server=own_server, signal_at=signal_at)
    )
    assert output.exit_status in (-signal_number, 128 + signal_number), output.stderr
    assert "Traceback" not in output.stderr


def assert_recovery(champion, version_count=1):
    """Assert that the store is intact and that the next training succeeds, and return its result."""
    assert trailvec.load().digest() == champion.digest
    versions = run_json_command("versions")
    assert len(versions) == version_count
    assert all(trailvec.load(version["version"]) for version in versions)
    result = train(evaluate=False)
    assert result.promoted
    assert not list(Path(".trailvec/work").iterdir())
    return result


@pytest.mark.real_flows
@pytest.mark.parametrize(
    ("signal_number", "function_name", "completed_stage_count", "version_count"),
    [
        (signal.SIGKILL, "ingest.merge_shards", 0, 1),
        (signal.SIGTERM, "pipeline.stages.fit_holdout_model", 2, 1),
        (signal.SIGKILL, "pipeline.stages.refit_model", 3, 1),
        (signal.SIGKILL, "registry.version_storage.add_mlflow_files", 4, 1),
        (signal.SIGKILL, "registry.versions.ModelRegistry.promote_version", 4, 2),
    ],
)
def test_killed_run_leaves_the_store_intact_and_its_completed_stages_are_reused(
    champion, signal_number, function_name, completed_stage_count, version_count
):
    interrupt_training(signal_number, function_name)
    assert assert_recovery(champion, version_count).reused == ALL_STAGES[:completed_stage_count]
    assert [version["gate"] for version in run_json_command("versions")] == ["promoted", "promoted"]
    runs = list_runs()
    assert [run.info.status for run in runs] == ["FINISHED", "FAILED", "FINISHED"]
    (flow_run,) = query_prefect("flow_runs/filter", flow_runs={"id": {"any_": [get_flow_run_id(runs[1])]}})
    assert flow_run["state_type"] == "CRASHED"
    run_command("prune")
    model_directories = list(Path(".trailvec/artifacts").glob("*/models/*/artifacts"))
    assert len(model_directories) == len(run_json_command("versions"))


@pytest.mark.real_flows
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_killed_run_leaves_no_server_process(champion, signal_number):
    interrupt_training(signal_number, "pipeline.stages.plan_pairs", own_server=True)
    wait_until(lambda: not find_server_processes(".trailvec"), timeout_seconds=15)
    assert_recovery(champion)


@pytest.mark.real_flows
def test_concurrent_first_runs_are_serialized(daily_log):
    processes = [fork_command(name, *TRAIN_ARGUMENTS, "--json", own_server=True) for name in ("one", "two")]
    outputs = [wait_for_command(process) for process in processes]
    assert [output.exit_status for output in outputs] == [0, 0], outputs
    assert {json.loads(output.stdout)["version"] for output in outputs} == {1, 2}
    first, second = list_runs()
    assert first.info.end_time <= second.info.start_time
    assert not find_server_processes(".trailvec")


FULL_DISK_SCRIPT = """
import shutil
from pathlib import Path

from commands import FAST_FLAGS, list_runs, run_command, train

import trailvec

store = "disk/store"
shutil.copytree(".trailvec", store)
digest = trailvec.load(store=store).digest()
for free_bytes in (0, 200_000, 450_000, 700_000):
    Path("disk/filler").write_bytes(bytes(shutil.disk_usage("disk").free - free_bytes))
    message = run_command("train", "log", *FAST_FLAGS, "--no-evaluate", "--store", store, status=2)
    assert "is full" in message and message.count("\\n") == 1, message
    assert trailvec.load("latest", store=store).digest() == digest
    Path("disk/filler").unlink()
    shutil.rmtree("disk/store/cache")
assert train(store=store, evaluate=False).promoted
assert "RUNNING" not in [run.info.status for run in list_runs(store=store)]
"""
"""Trains on the small file system at disk/, which fills at a later stage each time."""


@pytest.mark.real_flows
def test_full_disk_is_reported_and_leaves_the_store_intact(champion):
    Path("disk").mkdir()
    mount_command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=60m tmpfs disk && exec "$@"', "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*mount_command, "true"], capture_output=True).returncode
    ):
        pytest.skip("this system does not let a user mount a tmpfs")
    with start_process(sys.executable, "-c", FULL_DISK_SCRIPT, program=mount_command) as process:
        _, stderr = process.communicate()
    assert process.returncode == 0, stderr


@pytest.mark.real_flows
@pytest.mark.parametrize("variable", ["MLFLOW_TRACKING_URI", "PREFECT_API_URL"])
def test_unreachable_server_error_names_the_variable_and_omits_the_password(champion, variable):
    with socket.socket() as non_listening_socket, pytest.MonkeyPatch.context() as patch:
        non_listening_socket.bind(("127.0.0.1", 0))
        patch.setenv(variable, f"http://me:hunter2@127.0.0.1:{non_listening_socket.getsockname()[1]}")
        output = wait_for_command(fork_command("run", *TRAIN_ARGUMENTS))
    assert (output.exit_status, output.stderr.count("\n")) == (2, 1), output.stderr
    assert variable in output.stderr
    assert "hunter2" not in output.stderr
    assert_recovery(champion)


UNPRIVILEGED_SCRIPT = """
from types import FunctionType

from trailvec.cli import main
from trailvec.utils.environment import use_library_environment

assert main(["versions"]) == main(["similar", "SKU-0000001"]) == 0
assert main(["pin"]) == 2
with use_library_environment():
    import prefect.main

from trailvec.training.kernels import rng
from trailvec.utils.jit import compile_kernel

code = (lambda: 7).__code__.replace(co_filename=rng.__file__)
assert compile_kernel(FunctionType(code, {"__name__": rng.__name__}))() == 7
"""
"""Runs as a user who has no home and can write neither to the installation nor to the store."""


def copy_compiled_kernels(cache_directory, user_id):
    """Fill a user's cache with the kernels compiled so far, so that a query need not compile them."""
    cache_directory.mkdir(mode=0o700)
    package_directory = Path(trailvec.__file__).parent
    for path in [*package_directory.rglob("*.nbc"), *package_directory.rglob("*.dependencies")]:
        subdirectory = UserProvidedCacheLocator.get_suitable_cache_subpath(str(path.parent))
        destination = cache_directory / "numba" / subdirectory
        destination.mkdir(parents=True, exist_ok=True)
        path.copy_into(destination)
    for path in [cache_directory, *cache_directory.rglob("*")]:
        os.chown(path, user_id, user_id)


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="switching users requires root")
def test_user_without_home_reads_a_read_only_store_and_compiles_kernels(first_run, monkeypatch):
    # pytest's temporary directories have mode 700.
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        directory.chmod(0o755)
        shutil.copytree(first_run / ".trailvec", directory / ".trailvec")
        temporary_directory = directory / "tmp"
        temporary_directory.mkdir()
        temporary_directory.chmod(0o777)
        copy_compiled_kernels(temporary_directory / "trailvec-54321", user_id=54321)
        monkeypatch.chdir(directory)
        for variable in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
            monkeypatch.delenv(variable, raising=False)
        # The user keeps read access to everything, because Python may be installed in root's home.
        program = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
        program += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", sys.executable]
        with start_process(
            "-c", UNPRIVILEGED_SCRIPT, program=program, TMPDIR=str(temporary_directory)
        ) as process:
            stdout, stderr = process.communicate()
        assert (process.returncode, stderr.count("\n")) == (0, 1), stderr
        assert "champion" in stdout
        assert list(temporary_directory.glob("trailvec-54321/numba/*/*lambda*.nbc"))


@pytest.mark.real_flows
def test_transient_read_error_is_retried(daily_log, monkeypatch):
    pending_errors = [OSError(errno.ESTALE, "Stale file handle")]
    compute_log_fingerprint = ingest.compute_log_fingerprint

    def fail_once(*arguments):
        if pending_errors:
            raise pending_errors.pop()
        return compute_log_fingerprint(*arguments)

    monkeypatch.setattr(ingest, "compute_log_fingerprint", fail_once)
    monkeypatch.setattr("trailvec.flows.adapters.TASK_RETRY_DELAYS_SECONDS", (0, 0))
    assert train(evaluate=False).promoted
    assert not pending_errors


def test_moved_store_works_and_a_copy_is_independent(champion):
    train(cutoff=get_day(17))
    Path(".trailvec").rename("moved")
    shutil.copytree("moved", "copy")
    assert train(store="copy", cutoff=get_day(17)).model_dir.startswith(str(Path("copy").resolve()))
    assert run_json_command("prune", "--keep", 0, "--store", "copy")["deleted"] == [1]
    assert run_json_command("reproduce", 1, "--store", "moved")["identical"]
    assert trailvec.load(store="moved").record["model_version"] == 2
    assert not Path(".trailvec").exists()


def test_corrupt_or_newer_model_is_rejected_by_name_and_can_be_replaced(champion):
    model_directory = Path(train(cutoff=get_day(17)).model_dir)
    (model_directory / "input_vectors.npy").write_bytes(b"corrupt")
    for arguments in (["similar", "SKU-0000001"], ["reproduce", 2], ["promote", 2]):
        assert "input_vectors.npy" in run_command(*arguments, status=2)
    replacement = train(cutoff=get_day(17))
    assert replacement.promoted
    assert "corrupt" in replacement.notes[0]
    (model_directory / "manifest.json").write_text('{"format_version": 99}')
    assert "format version 99" in run_command("rollback", status=2)
