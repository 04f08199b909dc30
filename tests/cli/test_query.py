"""The commands similar, recommend, explain, export and report, on a saved model."""

import json
import os
import subprocess

import psycopg
import pytest
import synthetic_models
from commands import TRAILVEC

from trailvec.cli import main

ITEM_COUNT = 126
"""The catalogue model's learned and inferred items."""


@pytest.fixture
def run_on_model(model_directory, capsys, tmp_path, monkeypatch):
    """A function that runs a command on a model, and returns its stdout, its JSON value or its error."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, model=model_directory, status=0):
        assert main([*arguments, "--model", str(model)]) == status
        stdout, stderr = capsys.readouterr()
        if status:
            return stderr
        return json.loads(stdout) if "--json" in arguments else stdout

    return run_command


def assert_same_results(records, expected_results):
    actual = [(record["item"], record["score"], record["source"]) for record in records]
    assert actual == [(result.item, result.score, result.source) for result in expected_results]


def test_json_output_matches_the_model(run_on_model, catalog_model):
    assert_same_results(
        run_on_model("similar", "boots-0", "-k", "25", "--json"), catalog_model.similar("boots-0", 25)
    )
    flags = ["--exclude-seen", "--no-blend", "--where", "colour=red", "--different", "category", "--json"]
    options = {"exclude_seen": True, "blend": False, "where": {"colour": "red"}, "different": "category"}
    (expected_results,) = catalog_model.recommend([["boots-0", "socks-1"]], **options)
    assert_same_results(run_on_model("recommend", "boots-0", "socks-1", *flags), expected_results)


def test_text_output_shows_labels_and_sources(run_on_model):
    assert "boots-0  Fine boots no. 0  [fallback]" in run_on_model("recommend", "nothing", "-k", "1")
    assert "nothing  (unknown)" in run_on_model("recommend", "nothing", "boots-0")
    assert "[inferred]" in run_on_model("similar", "boots-0", "-k", "30")


def test_items_are_resolved_by_label(run_on_model):
    expected_output = run_on_model("similar", "teacups-116")
    assert run_on_model("similar", "fine TEACUPS no. 116") == expected_output
    assert run_on_model("similar", "116 teacups", "--by-label") == expected_output
    assert "and 12 more" in run_on_model("similar", "teacups", "--by-label", status=2)
    assert "No item's label" in run_on_model("recommend", "piano", "--by-label", status=2)
    assert "teacups-2  Fine teacups no. 2" in run_on_model("similar", "teacups", status=2)


def test_id_and_batch_files_accept_spreadsheet_formatting(run_on_model, catalog_model, tmp_path):
    (tmp_path / "stock.csv").write_bytes(b'\xef\xbb\xbfsocks-1\r\n\r\n"tents-4",7\r\n lamps-5 \r\nboots-6')
    (tmp_path / "denied.txt").write_text("boots-6\n")
    records = run_on_model("similar", "boots-0", "--allowed", "stock.csv", "--denied", "denied.txt", "--json")
    assert {record["item"] for record in records} == {"socks-1", "tents-4", "lamps-5"}
    expected_output = run_on_model("similar", "socks-1", "tents-4", "lamps-5", "boots-6")
    assert run_on_model("similar", "--batch", "stock.csv") == expected_output

    (tmp_path / "sessions.csv").write_text("boots-0, socks-1\n\nlamps-5\n")
    sessions = [["boots-0", "socks-1"], [], ["lamps-5"]]
    batch_records = run_on_model("recommend", "--batch", "sessions.csv", "--json")
    assert [record["query"] for record in batch_records] == sessions
    for record, expected_results in zip(batch_records, catalog_model.recommend(sessions), strict=True):
        assert_same_results(record["results"], expected_results)


def test_control_characters_in_labels_are_escaped(run_on_model, tmp_path):
    synthetic_models.build_special_ids_model().save(tmp_path / "special")
    output = run_on_model("similar", "007", model=tmp_path / "special")
    assert "\x1b" not in output
    assert len(output.splitlines()) == 11


def test_explain_export_and_report_work_on_a_directory(run_on_model, tmp_path):
    assert "not counted" in run_on_model("explain", "boots-0", "Fine boots no. 6")
    assert run_on_model("export", "top.csv", "-k", "2", "--json") == {
        "files": ["top.csv"],
        "table": "neighbours",
    }
    assert len((tmp_path / "top.csv").read_text().splitlines()) == 1 + 2 * ITEM_COUNT
    assert "--table queries" in run_on_model("export", "keys.npy", "--for", "recommend")
    run_on_model("report")
    assert "Fine boots no. 0" in (tmp_path / "report.html").read_text()


def test_closed_output_pipe_is_not_an_error(model_directory):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [*TRAILVEC, "explain", "boots-0", "boots-6", "--model", model_directory]
    with os.fdopen(write_descriptor, "wb") as closed_pipe:
        process = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_export_replaces_a_database_table(run_on_model, postgres_url):
    url = postgres_url.replace("@", ":secret@")
    assert "secret" not in run_on_model("export", f"{url}#keys")
    for k in (3, 2):
        assert (
            run_on_model("export", f"{url}#shop_neighbours", "-k", str(k), "--json")["rows"] == k * ITEM_COUNT
        )
    with psycopg.connect(postgres_url) as connection:
        count_query = "select count(*), (select count(vector) from keys) from shop_neighbours"
        assert connection.execute(count_query).fetchone() == (2 * ITEM_COUNT, ITEM_COUNT)
    assert "#neighbours" in run_on_model("export", url, status=2)
    assert "belongs to the model 'items'" in run_on_model(
        "export", f"{url}#keys", "--name", "other", status=2
    )
    run_on_model("export", f"{url}#keys", "--name", "other", "--adopt")


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "vectors.txt", "vectors.npy"])
def test_export_replaces_only_its_own_files(run_on_model, tmp_path, name):
    (tmp_path / name).write_text("user,item\n")
    assert "--adopt" in run_on_model("export", name, status=2)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["user,item\n"]
    run_on_model("export", name, "--adopt")
    run_on_model("export", name)
    assert "belongs to the model 'items'" in run_on_model("export", name, "--name", "other", status=2)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("similar", "either ITEM or --batch"),
        ("similar 3", "Unknown item '3'"),
        ("similar boots-0 -k -1", "k cannot be -1"),
        ("similar boots-0 --where red", "attribute=value"),
        ("similar boots-0 --allowed missing.txt", "Cannot read missing.txt"),
        ("recommend nothing --unknown error", "Unknown item 'nothing'"),
        ("explain boots-0 nothing", "Unknown item 'nothing'"),
        ("export vectors.xlsx", "End the name in"),
        ("export vectors.npy --same category", "only to --table neighbours"),
        ("report 3", "--model names the model"),
    ],
)
def test_invalid_input_exits_2_with_its_cause(run_on_model, arguments, expected_error):
    assert expected_error in run_on_model(*arguments.split(), status=2)
