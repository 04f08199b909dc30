"""CSV files in many dialects and encodings, and with invalid rows."""

import csv
import json
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ingest_harness import HEADER, IngestHarness, to_csv
from sample_logs import SHOP_ROWS

from trailvec import DataError
from trailvec.ingest.readers.log_reader import open_log
from trailvec.settings import Settings

CLEAN_CSV = to_csv(SHOP_ROWS)
CSV_VARIANTS = {
    "semicolons, BOM and CRLF": "\ufeff" + to_csv(SHOP_ROWS, delimiter=";", lineterminator="\r\n"),
    "pipes, all quoted": "\ufeff" + to_csv(SHOP_ROWS, delimiter="|", quoting=csv.QUOTE_ALL),
    "mixed line endings": CLEAN_CSV.replace("\n", "\r\n", 30).replace("view\n", "view\r"),
    "blank rows": "\n\n" + CLEAN_CSV.replace("view\n", "view\n\n,,,\n  \n"),
    "title rows": 'Export of 12" items; March,,,\nMade by,the shop\n\n' + CLEAN_CSV,
    "padded and re-cased header": to_csv(SHOP_ROWS, [" User ID", "ITEM_ID ", " TimeStamp ", "Event-Type"]),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "space after separators": to_csv(SHOP_ROWS, delimiter="~").replace('~"', ',"').replace("~", ", "),
    "concatenated files": to_csv(SHOP_ROWS[:50]) + to_csv(SHOP_ROWS[50:]),
    "shuffled rows": to_csv(random.Random(0).sample(SHOP_ROWS, len(SHOP_ROWS))),
    "renamed users": to_csv([[f"x{9 - int(user_id[1])}", *cells] for user_id, *cells in SHOP_ROWS]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_the_clean_file(harness, clean_report, variant):
    report = harness.ingest_log(CSV_VARIANTS[variant])
    assert report.digest == clean_report.digest
    assert report.rows == clean_report.rows
    assert report.event_mix == clean_report.event_mix


def test_file_without_a_header_requires_the_columns_setting(harness, clean_report):
    text = to_csv(SHOP_ROWS, header=None)
    with pytest.raises(DataError, match="--columns or --preset"):
        harness.ingest_log(text)
    assert harness.ingest_log(text, columns=",".join(HEADER)).digest == clean_report.digest


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-be"])
def test_non_utf8_file_requires_the_encoding_setting(harness, clean_report, encoding):
    path = harness.write_file(CLEAN_CSV.encode(encoding))
    with pytest.raises(DataError, match="--encoding"):
        harness.ingest_log(path)
    assert harness.ingest_log(path, encoding=encoding).digest == clean_report.digest


@pytest.mark.parametrize("content", [b"session,item\n1,a\n1,b,\xe9\n", b"session,item,caf\xe9\n1,a,b\n"])
def test_invalid_utf8_is_detected_in_an_invalid_row_or_the_header(harness, content):
    with pytest.raises(DataError, match="--encoding"):
        harness.ingest_log(harness.write_file(content))


@settings(max_examples=12)
@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), min_size=1), min_size=5, unique=True
    )
)
def test_arbitrary_item_ids_are_preserved(tmp_path_factory, texts):
    harness = IngestHarness(tmp_path_factory.mktemp("log"))
    item_ids = ["first", *(text for text in texts if text.strip())]
    harness.ingest_log(to_csv([[1, item_id] for item_id in item_ids], ["session", "item"]))
    assert harness.sessions == [item_ids]


def test_ids_and_line_numbers_are_exact_after_the_first_block(harness):
    lines = [f"{index // 5},{index % 90},{1_710_000_000 + index},x\n" for index in range(150_000)]
    lines[10] = '2,1,1710000010,"two\nlines"\n'
    lines[20] = "\n"
    lines[100_000] = "too,few\n"
    lines += ["a,007,1710000000,x\n", "a,7.6,1710000001,x\n", "a,,1710000002,x\n", "a,7,17100,x"]
    report = harness.ingest_log("Title\nsession,item,time,note\n" + "".join(lines))
    assert ["007", "7.6"] in harness.sessions
    line_numbers = {reason: sample.line for reason, sample in report.samples.items()}
    assert line_numbers == {"unreadable": 100_004, "no_item": 150_006, "implausible_time": 150_007}
    quarantined_rows = [json.loads(line) for line in report.set_aside.read_text().splitlines()]
    assert [(row["reason"], row["line"]) for row in quarantined_rows] == [
        ("unreadable", 100_004),
        ("implausible_time", 150_007),
    ]
    assert quarantined_rows[0]["text"] == "too,few"


def test_invalid_rows_above_max_bad_share_are_an_error(harness):
    text = CLEAN_CSV + "u1,a,2024-03-12 09:00:00,view,extra\n" * 5
    with pytest.raises(DataError, match=r"5 of 125 rows.*max_bad_share.*log\.csv, line 122"):
        harness.ingest_log(text)
    assert harness.ingest_log(text, max_bad_share=0.05).dropped == {"unreadable": 5}


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ('1,a,x\n1,b,"12 inch\n1,c,y\n1,d,z\n', "line 3: a quote opens and is not closed"),
        ('1,a,x\n1,"b,x\n1,c,y\n1,d,z\n', "3 of 4 rows"),
        ('1,"a,x\n1,b,y\n1,c",z\n', "line 2: a quote opens"),
    ],
)
def test_unclosed_quote_is_an_error(harness, rows, expected_message):
    with pytest.raises(DataError, match=expected_message):
        harness.ingest_log("session,item,title\n" + rows)


def test_multiline_cell_is_not_an_unclosed_quote(harness):
    titles = ["Mug\nred, tall, and wide", '{\n"sizes":[1,2,3]\n}']
    text = to_csv([[1, "a", title] for title in titles], ["session", "item", "title"])
    assert harness.ingest_log(text).events == 2


INVALID_FILES = {
    "blank": ("\n", "The log is empty"),
    "header only": ("user,item,time\n", "The log is empty"),
    "no valid row": ("user,item,time\nu,a,1,2\n", "No row fits.*line 2: 'u,a,1,2'"),
    "ambiguous item": ("user,item,sku,time\nu,a,b,2024-01-01\n", "'item' and 'sku' could each be the item"),
    "repeated name": ("user,item,Item,time\nu,a,b,2024-01-01\n", "two columns named 'Item'"),
    "no time": ("user,item,when\nu,a,2024-01-01\n", "no column of event times among 'user', 'item', 'when'"),
    "no user": ("item,time\na,2024-01-01\n", "--user or --session"),
    "long id": ("session,item\n1," + "x" * 20_000 + "\n", "line 2: 'item' holds 20,000 bytes"),
    "long row": ("session,item\n1,a\n1," + "x" * 9_000_000 + "\n", "row of more than 2 MB"),
    "too many event types": (
        "session,item,type\n" + "".join(f"1,a,{index}\n" for index in range(1001)),
        "more than 1,000 values",
    ),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_raises_a_specific_error(harness, case):
    text, expected_message = INVALID_FILES[case]
    with pytest.raises(DataError, match=expected_message):
        harness.ingest_log(text)


def test_error_while_arrow_reads_ahead_exits_with_one_message(harness):
    path = harness.write_file(("user,item,time\n" + "u,é,soon\n" * 4_000_000).encode("cp1252"))
    command = [sys.executable, "-m", "trailvec", "inspect", path, "--encoding", "cp1252", "--item", "thing"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=harness.directory)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1


def test_sample_pass_yields_the_rows_of_a_full_pass(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("user_id,item_id\n" + "".join(f"{index},{'x' * 999}\n" for index in range(5000)))
    [source] = open_log(path, Settings()).sources
    sampled_tables = [batch.table for batch in source.read_sample()]
    assert len(sampled_tables) == 3
    assert sampled_tables == [batch.table for batch in source.read_batches()]
