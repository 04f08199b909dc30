"""The production page's settings and systemd units. No test starts a system service."""

import configparser
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from commands import FAST_FLAGS, run_command, start_process
from manual import DOCS, list_code_blocks
from requirements import skip_or_fail

from trailvec import simulation

DOCUMENTED_PROGRAM = "/opt/trailvec/bin/trailvec"
DOCUMENTED_LOG = "/srv/shop/events"
UNIT_NAMES = ("trailvec-schedule.service", "trailvec-serve.service")
FILES = {words[1]: content for words, content in list_code_blocks(DOCS / "production.md") if len(words) > 1}
"""The content of each file that the page shows, by name."""
STOP_TIMEOUT_SECONDS = 90
"""systemd's default TimeoutStopSec."""


def parse_exec_start(unit_name):
    """Return the arguments of the unit's ExecStart line, without the program."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(FILES[unit_name])
    program, *arguments = shlex.split(unit["Service"]["ExecStart"])
    assert program == DOCUMENTED_PROGRAM
    return arguments


def wait_for_match(process, pattern):
    """Read the process's stderr until a line matches `pattern`, and return the match."""
    lines = []
    for line in process.stderr:
        lines.append(line)
        if match := re.search(pattern, line):
            return match
    pytest.fail(f"The process exited without printing {pattern!r}:\n{''.join(lines)}")


@pytest.mark.parametrize("unit_name", UNIT_NAMES)
def test_systemd_accepts_the_unit(unit_name, tmp_path):
    if not shutil.which("systemd-analyze"):
        skip_or_fail("systemd-analyze is not installed")
    unit_path = tmp_path / unit_name
    # systemd-analyze requires that the program exists.
    unit_path.write_text(FILES[unit_name].replace(DOCUMENTED_PROGRAM, sys.executable))
    process = subprocess.run(
        ["systemd-analyze", "verify", unit_path], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    assert unit_name not in process.stderr  # An unknown key or an invalid value is only a warning.


def test_the_units_commands_start_with_the_settings_and_stop_on_sigterm(flow_engine):
    simulation.write_log("events", 2000)
    Path("trailvec.toml").write_text(FILES["trailvec.toml"].replace(DOCUMENTED_LOG, "events"))
    token = "0123456789abcdef" * 4
    Path("token").write_text(f"{token}\n")
    run_command("train", *FAST_FLAGS)

    schedule_arguments, serve_arguments = map(parse_exec_start, UNIT_NAMES)
    with (
        start_process(*schedule_arguments, own_server=True) as schedule,
        start_process(*serve_arguments, "--port", 0, "--workers", 1) as server,
    ):
        wait_for_match(schedule, r"Training 'items' at '0 3 \* \* \*'")
        url = wait_for_match(server, r"Serving at (http://[^,]+),")[1]
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            assert client.get("/health").json()["version"] == 1
            assert client.post("/trending", json={}).status_code == 401
            response = client.post("/trending", json={}, headers={"Authorization": f"Bearer {token}"})
            assert response.json()["results"]

        server.terminate()
        schedule.terminate()
        assert server.wait(STOP_TIMEOUT_SECONDS) == 0
        schedule.wait(STOP_TIMEOUT_SECONDS)
