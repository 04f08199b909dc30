"""Text from a log cannot control a terminal, and files that hold its rows are private."""

import json
import stat
import sys

import pytest
from ingest_harness import generate_shop_rows, get_timestamp, to_csv

from trailvec.cli import main
from trailvec.ingest import stage_log
from trailvec.settings import Settings
from trailvec.utils.terminal import escape_output

ESCAPE_SEQUENCES = "\x1b]0;title\x07\x9b2j\u202e"
ESCAPED = r"\x1b]0;title\x07\x9b2j\u202e"


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--event-types", "absent"], 2)])
def test_inspect_escapes_control_characters(harness, capsys, monkeypatch, flags, status):
    monkeypatch.chdir(harness.directory)
    log = harness.write_file(to_csv([*generate_shop_rows(), ["u1", "7", get_timestamp(1), ESCAPE_SEQUENCES]]))
    assert main(["inspect", str(log), *flags]) == status
    output = "".join(capsys.readouterr())
    assert ESCAPED in output
    assert output.replace("\n", "").isprintable()


def test_both_streams_are_escaped_and_json_keeps_its_value(capsys):
    with escape_output():
        print(json.dumps(ESCAPE_SEQUENCES))
        print(f"чайник\t{ESCAPE_SEQUENCES}", file=sys.stderr)
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout) == ESCAPE_SEQUENCES
    assert stderr == f"чайник\t{ESCAPED}\n"


def test_files_with_user_ids_are_private(harness):
    log = harness.write_file(to_csv(generate_shop_rows()) + "alice,a,soon,view\n")
    staged = stage_log(log, Settings(), harness.directory / "output")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in staged.directory.iterdir()}
    assert modes == {"work": 0o700, "set_aside.jsonl": 0o600}
