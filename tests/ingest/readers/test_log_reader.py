"""Every file format gives the same corpus as the clean CSV file, alone or among other files."""

import gzip
import io
import json

import pyarrow as pa
import pytest
from ingest_harness import HEADER, get_timestamp, to_csv
from sample_logs import SHOP_RECORDS, SHOP_ROWS, SHOP_TABLE, to_json_lines, to_parquet

from trailvec import DataError

JSON_LINES = to_json_lines(SHOP_RECORDS)
FILE_CONTENTS = {
    "log.csv.gz": gzip.compress(to_csv(SHOP_ROWS).encode()),
    "log.tsv.zst": pa.compress(to_csv(SHOP_ROWS, delimiter="\t").encode(), "zstd", asbytes=True),
    "log.jsonl": JSON_LINES,
    "LOG.NDJSON.GZ": gzip.compress(b"\xef\xbb\xbf" + JSON_LINES.replace("\n", "\r\n\n").encode()),
    "log.parquet": to_parquet(SHOP_TABLE),
    "no_suffix": to_parquet(SHOP_TABLE),
    "part-0": gzip.compress(JSON_LINES.encode()),
    "array.json": json.dumps(SHOP_RECORDS, default=str, indent=2),
    "user_id=9/it's [1].csv": to_csv(SHOP_ROWS),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_file_format_matches_the_clean_file(harness, clean_report, name):
    # This file would be read if the name with brackets were expanded as a glob.
    harness.write_file("item,user,time\nwrong,u,2024-01-01\n", "user_id=9/it's 1.csv")
    report = harness.ingest_log(harness.write_file(FILE_CONTENTS[name], name))
    assert report.digest == clean_report.digest
    assert report.dropped == {}
    assert {item_id for session in harness.sessions for item_id in session} == {row[1] for row in SHOP_ROWS}


@pytest.mark.parametrize("name", ["log.csv.gz", "log.parquet"])
def test_standard_input_can_be_read_twice(harness, clean_report, monkeypatch, name):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FILE_CONTENTS[name])))
    assert harness.ingest_log("-").digest == clean_report.digest
    assert harness.ingest_log("-").digest == clean_report.digest


def test_files_may_reorder_recase_and_add_columns_but_not_omit_them(harness, clean_report):
    harness.write_file(to_csv(SHOP_ROWS[:60]), "log/1.csv")
    reordered_rows = [["", *row[::-1]] for row in SHOP_ROWS[59:]]
    reordered_header = ["title", *(name.upper() for name in HEADER[::-1])]
    harness.write_file(to_csv(reordered_rows, reordered_header, delimiter=";"), "log/2.csv")
    harness.write_file("", "log/3.csv")
    report = harness.ingest_log(str(harness.directory / "log/*.csv"))
    assert report.digest == clean_report.digest
    assert report.dropped == {"duplicate": 1}
    assert report.columns["label"] == "title"
    harness.write_file("user_id,timestamp\nu,2024-03-12\n", "log/4.csv")
    with pytest.raises(DataError, match=r"4\.csv lacks the column 'item_id'"):
        harness.ingest_log(harness.directory / "log")


def test_query_over_files_counts_their_unreadable_rows(harness, clean_report):
    text = to_csv(SHOP_ROWS, ["who", *HEADER[1:]]) + "cut,sh"
    report = harness.ingest_log(text, query="select who as user, * exclude (who) from log")
    assert report.digest == clean_report.digest
    assert report.dropped == {"unreadable": 1}


@pytest.mark.parametrize("name", ["log.csv.gz", "log.parquet"])
def test_rows_lost_in_a_corrupt_file_count_against_max_bad_share(harness, name):
    corrupt_path = harness.write_file(FILE_CONTENTS[name][:-200], f"log/{name}")
    expected_message = f"{name} is truncated or corrupt"
    with pytest.raises(DataError, match=expected_message):
        harness.ingest_log(corrupt_path)
    for index in range(20):
        harness.write_file(to_csv([["u", "a", get_timestamp(index), "view"]]), f"log/{index}.csv")
    for query in (None, "from log"):
        with pytest.raises(DataError, match=f"{expected_message}.*more than max_bad_share"):
            harness.ingest_log(corrupt_path.parent, max_bad_share=0.1, query=query)
    report = harness.ingest_log(corrupt_path.parent, max_bad_share=0.99)
    assert report.dropped == {"unreadable": 1}
    assert expected_message in report.notes[0]


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("missing.csv", "no log file at missing.csv"),
        ([], "No log was given"),
        (7, "Cannot read an object of type int"),
    ],
)
def test_invalid_source_is_rejected(harness, source, expected_message):
    with pytest.raises(DataError, match=expected_message):
        harness.ingest_log(source)
