"""Logs whose items or times are not one plain column, and the commands that an error suggests for them."""

import json
import shlex

import pandas as pd
import pytest
from ingest_harness import get_timestamp
from sample_logs import ITEM_IDS, ORDER_IDS, ORDERS, ROW_NUMBERS, TIMES, USER_IDS, format_csv_columns

import trailvec
from trailvec import DataError
from trailvec.cli import main

COUNT_FRAME = pd.crosstab(ORDER_IDS.rename("order_id"), ITEM_IDS)
SORTED_ORDERS = [sorted(order) for order in ORDERS]
DURATIONS = (ROW_NUMBERS * 37 % 59).map("00:{0:02}:{0:02}".format)


def run_inspect(capsys, *arguments):
    """Return the result of inspect, after following the command that an error suggests, if there is one."""
    if main(["inspect", *map(str, arguments), "--json"]):
        suggestion = capsys.readouterr().err.partition("For example: trailvec ")[2]
        assert main([*shlex.split(suggestion), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "text",
    [
        pd.crosstab(ORDER_IDS.rename("order_id"), ITEM_IDS, margins=True).to_csv(),
        (COUNT_FRAME * 3.0).to_csv(float_format="%.1e"),
        (COUNT_FRAME > 0).to_csv(index=False),
        COUNT_FRAME.map({1: "t", 0: "?"}.get).rename_axis("TID").to_csv(),
        COUNT_FRAME.replace(0, None).rename_axis("customer").to_csv(),
    ],
    ids=["flags with totals", "counts", "booleans without id", "unknown id", "empty cells"],
)
def test_matrix_is_read_as_baskets(harness, text):
    report = harness.ingest_log(text)
    assert harness.sessions == SORTED_ORDERS
    assert report.baskets


def test_matrix_is_read_with_the_columns_that_init_writes(harness):
    text = COUNT_FRAME.to_csv(index=False)
    report = harness.ingest_log(text)
    assert harness.ingest_log(text, **report.configurable_columns).digest == report.digest


def test_flags_beside_a_possible_item_column_are_no_matrix(harness):
    flags = dict.fromkeys(("mobile", "member", "weekend", "promoted"), ROW_NUMBERS % 2)
    with pytest.raises(DataError, match="--item what"):
        harness.ingest_log(format_csv_columns({"order_id": ORDER_IDS, "what": ITEM_IDS} | flags))


def test_fit_rejects_a_matrix_in_a_frame():
    with pytest.raises(DataError, match=r"matrix.*one row for each event"):
        trailvec.fit(COUNT_FRAME)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("item_id_list:token_seq", {}), ("sku", {}), ("seen:token_seq", {"item": "seen:token_seq"})],
)
def test_lists_of_one_length_are_split(harness, name, settings):
    pairs = [order[:2] for order in ORDERS]
    harness.ingest_log(format_csv_columns({"session": range(30), name: map(" ".join, pairs)}), **settings)
    assert harness.sessions == pairs


def test_id_of_two_parts_is_not_split(harness):
    item_ids = [f"shirt{index % 6} size{index % 5}" for index in range(30)]
    assert harness.ingest_log(format_csv_columns({"session": range(30), "sku": item_ids})).events == 30


@pytest.mark.parametrize(
    "text",
    ["[507, 518]\n\n[3]\n", "['507', '518'],\n['3']\n", "{507,518}\n{3}\n", "[[507, 518],\n [3]]\n"],
)
def test_list_literals_are_baskets(harness, text):
    harness.ingest_log(text, preset="baskets")
    assert harness.sessions == [["507", "518"], ["3"]]


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("session,item,year,month,day\n1,a,2024,3,12\n", -540),
        ("session,item,order_day,order_month,order_year\n1,a,12.0,March,24\n", -540),
        ("session,item,year,month,day,hour,minute\n1,a,2024,3,12,9,5\n", 5),
        ("session,item,year,month,day,time\n1,a,2024,3,12,9:05\n", 5),
        ("session,item,year,month,day,timestamp\n1,a,2020,1,1,2024-03-12 09:05\n", 5),
        ("user item time\nu a 2024-03-12T09:05\n", 5),
        ("user,item,time\nu,a,2024-03-12 09:05:00 +0000 UTC\n", 5),
        ("user,item,time\nu,a,2024-03-12 09:05:00 +0000 UTC m=+0.0001\n", 5),
        ("user,item,time\nu,a,2024-03-12 10:05:00 +0100 CET\n", 5),
    ],
)
def test_time_is_read(harness, text, minutes):
    harness.ingest_log(text)
    assert harness.times == [get_timestamp(minutes)]


def test_date_parts_can_be_named_as_init_writes_them(harness):
    harness.ingest_log(
        "session,item,year,month,day,hour\n1,a,2024,3,12,9\n", time="year + month + day + hour"
    )
    assert harness.times == [get_timestamp(0)]


def test_day_of_the_month_without_a_year_is_no_time(harness):
    assert not harness.ingest_log("session,item,month,day\n1,a,3,12\n").has_times


def test_single_column_message_names_the_separator(harness):
    with pytest.raises(DataError, match="--separator"):
        harness.ingest_log("user^item^time\nu^a^1711098000\n")


SUGGESTION_LOGS = {
    "title beside a duration": {
        "Profile": USER_IDS,
        "Start Time": TIMES,
        "Duration": DURATIONS,
        "Title": ITEM_IDS,
    },
    "measure": {"order_id": ORDER_IDS, "dwell_ms": ROW_NUMBERS * 37 % 59, "thing": ITEM_IDS},
    "nested list beside a constant": {
        "order_id": ORDER_IDS,
        "tracking_id": "UA-1",
        "payload": [json.dumps([{"ref": item_id}]) for item_id in ITEM_IDS],
    },
    "constant with an item's name": {
        "order_id": ORDER_IDS,
        "product": "web",
        "payload": [json.dumps({"sku": item_id}) for item_id in ITEM_IDS],
    },
    "shared title": {
        "order_id": ORDER_IDS,
        "book_title": ITEM_IDS.map(lambda item_id: f"Volume {int(item_id[1:]) % 5}"),
        "author": ITEM_IDS.map(lambda item_id: f"Author {int(item_id[1:]) // 5}"),
    },
}


@pytest.mark.parametrize("case", SUGGESTION_LOGS)
def test_suggested_command_gives_the_right_items(harness, capsys, case):
    result = run_inspect(capsys, harness.write_file(format_csv_columns(SUGGESTION_LOGS[case])))
    assert (result["sessions"], result["events"], result["items"]) == (30, len(ITEM_IDS), 15)


@pytest.mark.parametrize(
    "columns",
    [{"tracking_id": "UA-1"}, {"elapsed": DURATIONS}, {"a": ITEM_IDS, "b": ROW_NUMBERS * 37 % 59}],
    ids=["constant", "duration", "two candidates"],
)
def test_no_command_is_suggested_without_evidence(harness, columns):
    with pytest.raises(DataError, match="Found no column of item ids") as error_info:
        harness.ingest_log(format_csv_columns({"order_id": ORDER_IDS} | columns))
    assert "For example" not in str(error_info.value)


@pytest.mark.parametrize(
    "name",
    [
        *("cancellations.csv", "constant_event_column.csv", "date_parts.csv", "displayed_items.jsonl"),
        *("list_field.inter", "negative_rows.inter", "one_hot.csv", "same_title.json"),
        *("space_separated.txt", "viewing_activity.csv", "zone_name_times.csv"),
    ],
)
def test_shared_input_gives_the_expected_counts(shared_data, capsys, name):
    result = run_inspect(capsys, shared_data.parent / "inputs" / name)
    assert (result["sessions"], result["events"], result["items"]) == (30, 120, 20)
