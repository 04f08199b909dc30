"""The schedule command."""

import signal
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pyarrow.compute as pc
import pytest
from commands import (
    DAY_COUNT,
    find_server_processes,
    get_day,
    list_runs,
    query_prefect,
    replace_column,
    rewrite_day,
    run_command,
    start_process,
    wait_until,
)
from leaks import assert_not_in_files

import trailvec
from trailvec.settings import parse_settings
lazy from trailvec.flows import schedule
lazy from trailvec.flows.adapters import FlowInput


def shift_log_to_yesterday():
    """Shift all event times so that the log's last day is yesterday."""
    shift = datetime.now(UTC).date() - get_day(DAY_COUNT + 1)

    def shift_times(table):
        return replace_column(table, "event_time", pc.add(table["event_time"], shift))

    for day_number in range(1, DAY_COUNT + 1):
        rewrite_day(day_number, shift_times)


def list_completed_scheduled_runs(origin):
    state_filter = {"state": {"type": {"any_": ["COMPLETED"]}}}
    auth = tuple(Path(".trailvec/prefect/auth").read_text().strip().split(":"))
    flow_runs = query_prefect("flow_runs/filter", f"{origin}/api", auth, flow_runs=state_filter)
    return [run for run in flow_runs if run["deployment_id"]]


@pytest.mark.real_flows
def test_scheduled_run_uses_its_scheduled_time_as_cutoff_and_the_server_stops(daily_log):
    shift_log_to_yesterday()
    Path("trailvec.toml").write_text('log = "log"\nlookback = "7d"\ndim = 16\nepochs = 3\nevaluate = false\n')
    # The sixth cron field is seconds.
    flags = ("--cron", "* * * * * */10", "--port", 0, "--where", "user_id > 'u0000099'")
    with start_process("schedule", *flags, own_server=True) as process:
        origin = process.stderr.readline().split()[-1]
        assert "<html" in httpx.get(origin, headers={"Accept": "text/html"}, follow_redirects=True).text
        assert httpx.post(f"{origin}/api/deployments/filter").status_code == 401
        assert Path(".trailvec/prefect/auth").stat().st_mode & 0o777 == 0o600
        flow_run = wait_until(lambda: list_completed_scheduled_runs(origin), timeout_seconds=120)[0]
        process.send_signal(signal.SIGTERM)
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    assert "Version 1 is promoted" in stderr
    assert "Traceback" not in stderr

    ledger = trailvec.load(1).record["ledger"]
    scheduled_time = datetime.fromisoformat(flow_run["expected_start_time"])
    assert datetime.fromisoformat(ledger["cutoff"]) == scheduled_time
    assert datetime.fromisoformat(ledger["since"]) == scheduled_time - timedelta(7)
    assert ledger["dropped"]["where"]
    assert_not_in_files(".trailvec/prefect", b"u0000099")
    assert not find_server_processes(".trailvec")
    assert "RUNNING" not in [run.info.status for run in list_runs()]


@pytest.mark.real_flows
def test_schedule_that_could_never_run_is_rejected_at_startup(daily_log):
    assert "0 3 * * *" in run_command("schedule", "log", "--cron", "nightly", status=2)
    assert "five fields" in run_command("schedule", "log", "--cron", "0 0 3 * * *", status=2)
    Path("untimed.csv").write_text("session,item\n1,a\n1,b\n")
    assert "no time column" in run_command("schedule", "untimed.csv", "--cron", "0 3 * * *", status=2)
    assert "No log was given" in run_command("schedule", "--cron", "0 3 * * *", status=2)
    assert "absent" in run_command("schedule", "absent", "--cron", "0 3 * * *", status=2)


def test_year_of_hourly_files_stays_out_of_prefect_parameters(monkeypatch):
    paths = [
        f"/data/warehouse/exports/events/year=2025/hour={hour:04}/part-0.parquet" for hour in range(8760)
    ]
    settings = parse_settings({"log": paths})
    calls = []

    def record_call(name, parameters, **_):
        calls.append((parameters, schedule._read_private_settings()))

    monkeypatch.setattr(schedule.retrain, "serve", record_call)
    schedule.serve_schedule(schedule.retrain, settings, "0 3 * * *", is_shared=False, on_ready=lambda: None)
    assert calls == [({"settings": {}}, {"log": paths})]
    assert len(str(dict(FlowInput(None, settings)))) < 5000


def test_scheduled_flows_can_be_pickled_before_any_lazy_import_is_resolved():
    script = "import cloudpickle, trailvec.flows.schedule as m; cloudpickle.dumps([m.retrain, m.analyze])"
    with start_process("-c", script, program=[sys.executable]) as process:
        _, stderr = process.communicate()
    assert process.returncode == 0, stderr
