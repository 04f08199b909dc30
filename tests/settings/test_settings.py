"""Parsing of settings, their flags, and the generated reference page."""

import json
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import pytest

from trailvec.cli import main
from trailvec.errors import SettingsError
from trailvec.settings import SETTINGS_GROUPS, Settings, describe_default, parse_settings

REFERENCE = Path(__file__).parents[2] / "docs" / "settings.md"
GENERATED_MARKER = "<!-- The tables below are written by `python tests/settings/test_settings.py`. -->\n"


def render_reference():
    lines = [REFERENCE.read_text().split(GENERATED_MARKER)[0] + GENERATED_MARKER]
    for group in SETTINGS_GROUPS:
        lines += [f"## {group.__doc__}", "", "| Setting | Default | Meaning |", "| --- | --- | --- |"]
        for name, schema in group.model_json_schema()["properties"].items():
            schema = schema.get("anyOf", [{}])[0] | schema
            maximum = schema.get("maximum", 1)
            limit = f" Up to {maximum:,}." if maximum != 1 and maximum < 2**32 else ""
            meaning = " ".join(schema["description"].split()) + limit
            lines.append(f"| `{name}` | {describe_default(name)} | {meaning.replace('|', '&#124;')} |")
        lines.append("")
    return "\n".join(lines)


def test_the_reference_matches_the_settings():
    assert REFERENCE.read_text() == render_reference()


def test_settings_round_trip_through_json():
    settings = parse_settings(
        {"task": "next", "event_weights": "buy=3", "session_gap": "45m", "memory_limit": "6GB"}
    )
    assert parse_settings(json.loads(settings.model_dump_json())).model_dump() == settings.model_dump()


def test_settings_parse_from_text_and_round_trip():
    values = {"session_gap": "1h 30m", "lookback": "400 days", "since": date(2024, 1, 1), "separator": "tab"}
    settings = parse_settings(values | {"cutoff": "2024-02-01T00:00+01:00", "event_types": "View, cart"})
    assert (settings.session_gap, settings.event_types) == (timedelta(minutes=90), ("view", "cart"))
    assert parse_settings(settings.model_dump(mode="json")).model_dump() == settings.model_dump()


@pytest.mark.parametrize(
    "values",
    [
        {"session_gap": "30"},
        {"lookback": "0d"},
        {"cutoff": "01/02/2024"},
        {"timezone": "Mars/Olympus"},
        {"encoding": "rot13"},
        {"time_format": "dd/MM/yyyy"},
        {"since": "2024-02-01", "cutoff": "2024-01-01"},
    ],
)
def test_an_invalid_setting_is_named_in_the_error(values):
    with pytest.raises(SettingsError, match=next(iter(values))):
        parse_settings(values)


@pytest.mark.parametrize(
    "values",
    [{"publish": "postgresql://me:S3CRET@127.0.0.1/shop"}, {"state_url": "valkey://:S3CRET@127.0.0.1/0"}],
)
def test_an_invalid_url_is_quoted_without_its_password(values):
    with pytest.raises(SettingsError, match=r"://\*\*\*@127") as raised:
        parse_settings(values)
    assert "S3CRET" not in str(raised.value)


def test_defaults_follow_the_task_and_explicit_values_are_kept():
    settings = parse_settings({"dim": 7}).with_changes(task="next")
    assert (settings.dim, settings.negatives) == (7, parse_settings({"task": "next"}).negatives)
    assert settings.negatives != parse_settings({}).negatives


def test_train_has_a_flag_for_every_setting(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    flags = capsys.readouterr().out.split()
    missing = {name for name in Settings.model_fields if f"--{name.replace('_', '-')}" not in flags}
    assert missing <= {"log"}


@pytest.mark.parametrize(
    ("arguments", "file_text", "message"),
    [
        (["--noise-exponant", "1"], "", "Did you mean --noise-exponent?"),
        ([], "noise_exponant = 1", "Did you mean 'noise_exponent'?"),
        (["--dim", "0"], "dim = 8", "dim cannot be '0'"),
        (["--task", "nxt"], "", "choose one of next, "),
        ([], "dim = ", "trailvec.toml"),
    ],
)
def test_invalid_settings_exit_2_with_one_line(arguments, file_text, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("trailvec.toml").write_text(file_text)
    assert main(["train", "log.csv", "--json", *arguments]) == 2
    stdout, stderr = capsys.readouterr()
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert message in stderr


@pytest.mark.parametrize(
    ("command_line", "suggestion"),
    [
        ("similar --user u1", "It is a flag of `trailvec recommend`, `trailvec rank`."),
        ("similar boots --dim=8", "`trailvec train`"),
        ("similar boots --k 5", "Did you mean -k?"),
        ("similar boots --alowed ids.txt", "Did you mean --allowed?"),
        ("train log.csv --noise 1", "Did you mean --noise-exponent?"),
        ("train log.csv --window 5", "Did you mean --radius?"),
        ("train log.csv --learning_rate 1", "Did you mean --learning-rate?"),
        ("train log.csv --workers 2", "Did you mean --threads?"),
        ("similar boots --zebra", "'--zebra'. See `trailvec similar --help`."),
        ("versions store", "'store'. Did you mean --store?"),
        ("versions 7", "'7'. See `trailvec versions --help`."),
    ],
)
def test_an_unknown_flag_gets_a_relevant_suggestion(command_line, suggestion, capsys):
    assert main(command_line.split()) == 2
    assert suggestion in capsys.readouterr().err


def test_an_optional_boolean_setting_has_a_negative_flag(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "--no-early-stopping" in capsys.readouterr().out


def test_help_starts_with_the_common_flags(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = capsys.readouterr().out
    assert text.splitlines()[0] == "usage: trailvec train [FLAGS] [LOG ...]"
    common = text[text.index("Common settings:") : text.index("Reading the log:")].split()
    assert {"--task", "--catalog", "--cutoff", "--no-exclude-seen"} <= set(common)
    assert "--collisions" not in common


def test_help_imports_no_heavy_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trailvec", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "trailvec.cli" in imported
    assert not imported & {"prefect", "mlflow", "numba", "duckdb", "pandas"}


if __name__ == "__main__":
    REFERENCE.write_text(render_reference())
