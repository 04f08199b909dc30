"""The commands inspect and init."""

import json
import tomllib
from pathlib import Path

import pytest
from ingest_harness import generate_shop_rows, to_csv

from trailvec.cli import main
from trailvec.settings import Settings


@pytest.fixture(autouse=True)
def log_in_working_directory(harness, monkeypatch):
    monkeypatch.chdir(harness.directory)
    harness.write_file(to_csv(generate_shop_rows(), ["who", "sku", "ts", "action"]) + "u1,cut")


def test_inspect_shows_the_ledger_and_keeps_the_quarantined_rows(capsys, clean_report):
    assert main(["inspect", "log.csv", "--user", "who"]) == 0
    text = capsys.readouterr().out
    assert "user = who, item = sku, time = ts, event = action" in text
    assert "log.csv, line 122: 'u1,cut'" in text
    assert "u1,cut" in Path(".trailvec/set_aside.jsonl").read_text()
    assert main(["inspect", "log.csv", "--user", "who", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["rows"], result["events"], result["digest"]) == (121, 120, clean_report.digest)


def test_inspect_expands_a_tilde_in_store(harness, monkeypatch):
    monkeypatch.setenv("HOME", str(harness.directory))
    assert main(["inspect", "log.csv", "--user", "who", "--store", "~/shop"]) == 0
    assert "u1,cut" in Path("shop/set_aside.jsonl").read_text()


def test_init_writes_a_file_that_replaces_the_flags(capsys, clean_report):
    assert main(["init", "log.csv", "--user", "who", "--lookback", "90d", "--task", "together"]) == 0
    text = Path("trailvec.toml").read_text()
    columns = {"user": "who", "item": "sku", "time": "ts", "event": "action"}
    assert tomllib.loads(text) == columns | {"lookback": "P90D", "task": "together", "log": ["log.csv"]}
    assert all(f"\n# {name} =" in text or f"\n{name} =" in text for name in Settings.model_fields)
    assert main(["inspect"]) == 0
    assert clean_report.digest in capsys.readouterr().out
    assert main(["init", "log.csv"]) == 2
    assert Path("trailvec.toml").read_text() == text
