"""`init` writes no credentials, and names what it left out."""

import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trailvec.cli import main
from trailvec.cli.config_file import OmittedSettings, write_config_file
from trailvec.settings import parse_settings
from trailvec.utils.redaction import remove_database_password


def write_settings(path, **settings):
    omissions = write_config_file(path, parse_settings(settings))
    assert "S3CRET" not in path.read_text()
    return tomllib.loads(path.read_text()), omissions


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("notify", "https://127.0.0.1/hooks/S3CRET"),
        ("catalog", "https://me:S3CRET@127.0.0.1/items.csv"),
        ("catalog", "https://S3CRET@127.0.0.1/items.csv"),
        ("log", ["day.csv", "s3://key:with/S3CRET@bucket/log"]),
        ("publish", ["site", "https://127.0.0.1/lists.csv?X-Amz-Signature=S3CRET"]),
        ("required_pairs", "https://127.0.0.1/pairs.csv?sv=1&sig=S3CRET"),
        ("query", "from postgres_scan('host=db password=S3CRET', 'public', 'events')"),
        ("where", "item in (from 'https://me:S3CRET@127.0.0.1/items.csv')"),
    ],
)
def test_a_setting_with_credentials_is_left_out(tmp_path, name, value):
    assert write_settings(tmp_path / "file", dim=8, **{name: value}) == (
        {"dim": 8},
        OmittedSettings([], [name]),
    )


def test_values_without_credentials_are_written_unchanged(tmp_path):
    settings = {
        "log": [
            "day-??.csv",
            "http://127.0.0.1:80/a@b.csv?format=csv&design=1",
            "abfs://container@account/log",
        ],
        "catalog": "postgresql://me@127.0.0.1:5432/shop?sslmode=require&sslkey=me.key#items",
        "publish": ["sqlite:///shop.db#neighbours"],
        "where": "token='a' and email not like '%@shop.example'",
    }
    assert write_settings(tmp_path / "file", **settings) == (settings, OmittedSettings([], []))


@given(st.text("aZ09@:/%+=#!", min_size=1))
def test_any_database_password_is_removed(password):
    url = f"postgresql://me:{password}@127.0.0.1:5432/shop?sslpassword=x&sslmode=require&password=y#items"
    assert remove_database_password(url) == "postgresql://me@127.0.0.1:5432/shop?sslmode=require#items"


def test_init_names_each_omission_and_writes_a_private_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("session,item\n1,a\n1,b\n2,b\n2,a\n")
    url = "postgresql://me:S3CRET@127.0.0.1/shop"
    flags = ["--catalog", f"{url}#items", "--publish", f"{url}#lists", "--notify", "https://127.0.0.1/S3CRET"]
    assert main(["init", "log.csv", *flags]) == 0
    file, output = Path("trailvec.toml"), capsys.readouterr().out
    assert "S3CRET" not in file.read_text() + output and file.stat().st_mode & 0o777 == 0o600
    assert tomllib.loads(file.read_text())["publish"] == ["postgresql://me@127.0.0.1/shop#lists"]
    assert "password in catalog, publish is not" in output and "Pass --notify" in output
    assert "needs no arguments" not in output
    file.unlink()
    assert main(["init", "log.csv", *flags, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["omitted_passwords"], result["omitted_settings"]) == (["catalog", "publish"], ["notify"])
