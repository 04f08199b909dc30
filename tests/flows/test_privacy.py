"""No text from a row, a `where` condition or a `query` reaches Prefect, MLflow or an artifact."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest
from commands import (
    FAST_FLAGS,
    get_day,
    list_runs,
    list_task_names,
    run_command,
    run_json_command,
    train,
    wait_until,
)
from hypothesis import given
from hypothesis import strategies as st
from leaks import assert_not_in_files
lazy import prefect

from trailvec.errors import DataError
from trailvec.flows.orchestration import connect_prefect
from trailvec.settings import parse_settings
from trailvec.utils.redaction import redact_settings, redact_urls
lazy from trailvec.registry.runs import escape_markdown

SENTINELS = ("u00000", "SENTINEL")
"""The prefix of every user id, and a marker that the tests put into rows and SQL."""


def assert_no_sentinels(*directories):
    for directory in directories:
        # The quarantine file holds invalid rows on purpose, and stays on this machine.
        assert_not_in_files(directory, *map(str.encode, SENTINELS), ignored_names=["set_aside.jsonl"])


@pytest.fixture
def csv_log(daily_log):
    """Write log.csv, with a sentinel in every row's email column and one invalid row."""
    frame = pq.read_table("log").to_pandas()
    frame.assign(email="SENTINEL-" + frame["user_id"]).to_csv("log.csv", index=False)
    with Path("log.csv").open("a") as file:
        file.write("u0000007,SKU-0000001,not a time,view,Socks,SENTINEL\n")


@pytest.mark.real_flows
def test_successful_and_failed_runs_store_no_user_text(csv_log, prefect_store):
    condition = "email != 'SENTINEL-u0000009' -- SENTINEL"
    result = train("log.csv", where=condition, cutoff=get_day(8), max_cases=100)
    assert result.ledger["dropped"]["unreadable_time"] == 1
    assert "u0000007" in Path(".trailvec/set_aside.jsonl").read_text()
    assert run_json_command("reproduce")["identical"]
    assert "Give --where" in run_command("evaluate", "log.csv", status=2)
    train("log.csv", query="from log where user_id != $$u0000009$$", evaluate=False, name="other")

    failing_commands = [
        ("train", "--max-bad-share", 0),
        ("train", "--time", "email"),
        ("train", "--where", "SENTINEL = 1"),
        ("train", "--where", "email::int > 0"),
        ("train", "--query", "from 'SENTINEL.csv'"),
        ("tune", "--where", "email = 'SENTINEL"),
        ("backfill", "--from", get_day(5), "--to", get_day(5), "--where", "SENTINEL = 1"),
    ]
    for command, *flags in failing_commands:
        message = run_command(command, "log.csv", *FAST_FLAGS, *flags, status=2)
        assert command == "backfill" or any(sentinel in message for sentinel in SENTINELS), message
    failed_runs = list_runs()[-len(failing_commands) :]
    assert [run.info.status for run in failed_runs] == ["FAILED"] * len(failing_commands)
    assert all(" " in run.data.tags["error"] for run in failed_runs)
    wait_until(lambda: list_task_names(failed_runs[-1], "FAILED"))
    assert_no_sentinels(".trailvec", prefect_store)


@pytest.mark.real_flows
def test_error_in_a_host_flow_is_redacted_and_written_to_stderr(csv_log, prefect_store, capsys):
    @prefect.flow(log_prints=True)
    def run_host_flow():
        train("log.csv", max_bad_share=0)

    with connect_prefect(parse_settings({}), "train"), pytest.raises(DataError) as raised:
        run_host_flow()
    assert "u0000007" in capsys.readouterr().err
    assert "u0000007" not in str(raised.value)
    assert_no_sentinels(prefect_store)


def test_condition_without_literals_is_kept_by_the_store_and_not_the_artifact(daily_log):
    result = train(where="length(user_id) > 0 and hash(item_id) % 2 = 0", cutoff=get_day(16), evaluate=False)
    assert "hash" not in Path(result.model_dir, "manifest.json").read_text()
    filtered = run_json_command("evaluate", "log")
    unfiltered = run_json_command("evaluate", "log", "--where", "true")
    assert filtered["cases"] < unfiltered["cases"]


def test_markdown_in_a_description_is_escaped():
    assert escape_markdown("![a](b) <i> *c* _d mrr_at_20") == r"!\[a\](b) &lt;i> \*c\* \_d mrr_at_20"


@given(st.text("ABCXYZ@:%+=", min_size=1))
def test_credentials_in_urls_and_sql_are_redacted(suffix):
    secret = f"S3CRET{suffix}"
    public_logs = ["logs/day-??.csv", "http://127.0.0.1:80/a@b.csv"]
    settings = {
        "log": [*public_logs, f"https://me:{secret}@127.0.0.1/log.csv", "s3://key:with/S3CRET@bucket/log"],
        "catalog": f"https://127.0.0.1/items.csv?signature={secret}",
        "query": f"from scan(key := '{secret}')",
    }
    redacted = redact_settings(parse_settings(settings))
    assert "S3CRET" not in str(redacted) + redact_urls(f"postgresql://me:{secret}@127.0.0.1/mlflow")
    assert redacted["log"][:2] == public_logs
