"""Roles are inferred from column names and values, and every unresolved role is reported in one message."""

import json
import shlex

import pandas as pd
import pyarrow as pa
import pytest
from ingest_harness import get_timestamp, to_csv
from sample_logs import (
    IS_FIRST_LINE,
    ITEM_IDS,
    LINE_NUMBERS,
    ORDER_IDS,
    ORDERS,
    ROW_NUMBERS,
    TIMES,
    USER_IDS,
    format_csv_columns,
    to_json_lines,
)

from trailvec import DataError
from trailvec.cli import main
from trailvec.ingest import IngestionReport

IS_NINTH_ROW = ROW_NUMBERS % 9 == 0


def format_order_records(build_record):
    """Return JSON Lines with `build_record(order_id, item_ids)` for each order."""
    return to_json_lines(build_record(order_id, item_ids) for order_id, item_ids in enumerate(ORDERS))


def format_order_cells(format_items, column_name="items"):
    """Return CSV text with a row for each order, and `format_items(item_ids)` in one cell."""
    return format_csv_columns({"order_id": range(len(ORDERS)), column_name: map(format_items, ORDERS)})


def build_sku_records(item_ids):
    return [{"sku": item_id} for item_id in item_ids]


FLAT_EXPORTS = {
    "sparse user id and date without time": {
        "user_id": USER_IDS.where(IS_NINTH_ROW),
        "web_visitor_id": USER_IDS,
        "date": TIMES.dt.date,
        "hit_tstamp": TIMES,
        "sku": ITEM_IDS,
    },
    "line number and name": {"Invoice #": ORDER_IDS, "Item": LINE_NUMBERS * 10, "Product Name": ITEM_IDS},
    "line number and description": {
        "order_id": ORDER_IDS,
        "Item": LINE_NUMBERS * 1.0,
        "Description": ITEM_IDS,
    },
    "session id always 0": {"user": USER_IDS, "session": 0, "sku": ITEM_IDS, "time": TIMES},
    "session id always -1": {"user": USER_IDS, "session": -1, "sku": ITEM_IDS, "time": TIMES},
    "order key in the last column": {
        "Total": ORDER_IDS.where(IS_FIRST_LINE),
        "SKU": ITEM_IDS,
        "x": 1,
        "Name": ORDER_IDS,
    },
    "point-of-sale payments": {
        "SKU": ITEM_IDS.where(IS_NINTH_ROW),
        "Item": ITEM_IDS,
        "Event Type": "Payment",
        "Receipt": ORDER_IDS,
        "Customer": USER_IDS.where(IS_NINTH_ROW),
        "Time": TIMES,
    },
    "id as a prefix": {"id_cart": ORDER_IDS, "id_product": ITEM_IDS},
    "date on the first line only": {
        "Ref": ORDER_IDS.where(IS_FIRST_LINE),
        "Date": TIMES.where(IS_FIRST_LINE),
        "SKU": ITEM_IDS,
    },
    "order id on the first line only": {
        "Order ID": ORDER_IDS.astype(str).where(IS_FIRST_LINE),
        "SKU": ITEM_IDS,
    },
    "row number as item_id": {"item_id": ROW_NUMBERS, "sales_order_id": ORDER_IDS, "variant_sku": ITEM_IDS},
    "row number as transaction_id": {
        "transaction_id": ROW_NUMBERS,
        "customer": USER_IDS,
        "sku": ITEM_IDS,
        "time": TIMES,
    },
    "constant account id": {"account_id": "shop", "email": USER_IDS, "sku": ITEM_IDS, "time": TIMES},
    "product type": {"order_id": ORDER_IDS, "sku": ITEM_IDS, "type": ITEM_IDS.str[-1]},
    "processing time": {
        "uid": USER_IDS,
        "sku": ITEM_IDS,
        "load_timestamp": get_timestamp(0),
        "seen_at": TIMES,
    },
    "qualified names": {"session_id_hash": ORDER_IDS, "product_sku_hash": ITEM_IDS, "parent_sku": "x"},
    "single user": {"played_at": TIMES, "platform": ORDER_IDS // 9, "song_title": ITEM_IDS},
}
SESSION_FRAME = pd.DataFrame({"session": ORDER_IDS, "item": ITEM_IDS})
USER_FRAME = pd.DataFrame({"user": USER_IDS, "sku": ITEM_IDS, "ts": TIMES.astype(str)})
EXPORTS = {name: format_csv_columns(columns) for name, columns in FLAT_EXPORTS.items()} | {
    "two-character separator": SESSION_FRAME.to_csv(index=False).replace(",", "::"),
    "key-value lists": to_json_lines(
        {"session": order_id, "params": [{"key": "page", "value": 1}, {"key": "sku", "value": item_id}]}
        for order_id, item_id in zip(ORDER_IDS, ITEM_IDS, strict=True)
    ),
    "JSON lists": format_order_cells(json.dumps, "sku"),
    "Python lists": format_order_cells(str),
    "NumPy lists": format_order_cells(lambda item_ids: str(item_ids).replace(",", "")),
    "PostgreSQL lists": format_order_cells(lambda item_ids: "{" + ",".join(item_ids) + "}"),
    "pipe-separated lists": format_order_cells("|".join, "sku"),
    "comma-separated lists": format_order_cells(", ".join, "products"),
    "JSON records in a cell": format_order_cells(
        lambda item_ids: json.dumps(build_sku_records(item_ids)), "lines"
    ),
    "Python records in a cell": format_order_cells(
        lambda item_ids: str({"items": [{"id": item_id} for item_id in item_ids]}), "data"
    ),
    "nested lists": format_order_records(
        lambda order_id, item_ids: {
            "user": {"id": order_id},
            "hits": [{"ts": get_timestamp(order_id), "product": build_sku_records(item_ids)}],
        }
    ),
    "parallel lists": format_order_records(
        lambda order_id, item_ids: {
            "user": order_id,
            "items": item_ids,
            "ts": [get_timestamp(order_id)] * len(item_ids),
        }
    ),
    "field of mixed types": format_order_records(
        lambda order_id, item_ids: {"session": order_id, "p": {"lines": build_sku_records(item_ids)}}
    ).replace("\n", '\n{"session": 0, "p": "none"}\n', 1),
    "top-level array": json.dumps(SESSION_FRAME.to_dict("records")),
    "array inside an object": json.dumps({"data": USER_FRAME.to_dict("records")}, indent=1),
    "deep nesting": format_order_records(
        lambda order_id, item_ids: {"session": order_id, "items": item_ids, "x": "?"}
    )
    .replace('"?"', "[" * 100_000 + "]" * 100_000, 1)
    .replace('"?"', '{"a":' * 500 + "1" + "}" * 500, 1),
}


@pytest.mark.parametrize("export_name", EXPORTS)
def test_export_is_read_with_default_settings(harness, export_name):
    harness.ingest_log(harness.write_file(EXPORTS[export_name], "export"))
    assert harness.sessions == ORDERS


def test_map_column_is_flattened(harness):
    properties = pa.array([{"sku": item_id} for item_id in ITEM_IDS], pa.map_(pa.string(), pa.string()))
    table = pa.table({"session": ORDER_IDS, "properties": properties})
    harness.ingest_log(table, where=""" "properties.sku" <> 'x' """)
    assert harness.sessions == ORDERS


def test_list_column_gives_one_row_per_item(harness):
    report = harness.ingest_log(pa.table({"order_id": [1, 2, 3], "items": [["b", "a"], [], ["c"]]}))
    assert harness.sessions == [["b", "a"], ["c"]]
    assert report.dropped == {"no_item": 1}


def test_shared_exports_give_the_expected_counts(harness, shared_data):
    default_counts = (30, 96, 20)
    special_cases = {
        "gorse.jsonl": ({}, (30, 83, 20)),
        "segment.jsonl": ({}, (30, 126, 20)),
        "newest_first.csv": ({}, (150, 900, 30)),
        "sorted_baskets.csv": ({}, (400, 3200, 60)),
        "day_numbers.csv": ({"time_format": "days"}, default_counts),
        "basket_per_line.csv": ({"preset": "baskets"}, default_counts),
        "ratings.dat": ({"columns": "user,item,rating,timestamp"}, default_counts),
        "shopify_orders.csv": ({"where": "\"Financial Status\" = 'paid'"}, (27, 85, 20)),
    }
    paths = list((shared_data.parent / "logs").iterdir())
    assert special_cases.keys() <= {path.name for path in paths}
    for path in paths:
        if path.name not in ("README.md", "shopify_products.csv", "float32_times.parquet"):
            settings, expected_counts = special_cases.get(path.name, ({}, default_counts))
            report = harness.ingest_log(path, **settings)
            assert (report.sessions, report.events, report.items) == expected_counts, path.name


UNRESOLVED_LOGS = {
    "unknown names": (
        format_csv_columns({"who": USER_IDS, "what": ITEM_IDS, "when": TIMES}),
        ["--item", "--user or --session", "--time"],
    ),
    "two ambiguous roles": (
        format_csv_columns(
            {
                "user_id": USER_IDS,
                "customer_id": ROW_NUMBERS % 7,
                "sku": ITEM_IDS,
                "item_id": ROW_NUMBERS * 7 % 13,
                "ts": TIMES,
            }
        ),
        ["'user_id' and 'customer_id'", "'sku' and 'item_id'"],
    ),
    "unknown user column": (
        format_csv_columns({"badge": USER_IDS, "sku": ITEM_IDS, "ts": TIMES}),
        ["--user badge"],
    ),
    "sparse user column": (
        format_csv_columns({"user_id": USER_IDS.where(ORDER_IDS < 9), "sku": ITEM_IDS, "ts": TIMES}),
        ["rows have no id in 'user_id'"],
    ),
    "no header": (
        format_csv_columns({"a": ORDER_IDS, "b": ITEM_IDS, "c": TIMES}).partition("\n")[2],
        ["--columns user,item,time"],
    ),
    "item lists": (to_csv(ORDERS, header=None), ["--preset baskets"]),
}


@pytest.mark.parametrize("case", UNRESOLVED_LOGS)
def test_one_message_names_every_unresolved_role_and_a_working_command(harness, capsys, case):
    text, expected_fragments = UNRESOLVED_LOGS[case]
    assert main(["inspect", str(harness.write_file(text, "my log.csv")), "--no-drop-duplicates"]) == 2
    [message] = capsys.readouterr().err.splitlines()
    for fragment in expected_fragments:
        assert fragment in message
    suggested_arguments = shlex.split(message.partition("For example: trailvec ")[2])
    assert main([*suggested_arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["sessions"], result["items"]) == ((9, 13) if case == "sparse user column" else (30, 15))


def test_configured_column_name_is_matched_as_text(harness):
    sql_like_name = 'x"); drop table log; --'
    text = to_csv([["u", "a", get_timestamp(0), "b", "c"]], ["Who", sql_like_name, "WHEN", "item", "sku"])
    report = harness.ingest_log(text, user="who", item=sql_like_name, time="when")
    assert report.columns == {"user": "Who", "item": sql_like_name, "time": "WHEN"}
    assert harness.sessions == [["a"]]
    with pytest.raises(DataError, match=r"'skuu' is not among.*Did you mean 'sku'"):
        harness.ingest_log(text, item="skuu")


def test_sparse_item_column_is_accepted_if_an_event_type_has_no_items(harness):
    columns = {
        "user": USER_IDS,
        "event": IS_NINTH_ROW.map({True: "view", False: "page"}),
        "sku": ITEM_IDS.where(IS_NINTH_ROW),
        "ts": TIMES,
    }
    assert harness.ingest_log(format_csv_columns(columns)).events == IS_NINTH_ROW.sum()


def test_label_must_be_determined_by_the_item(harness):
    ratings = (ROW_NUMBERS % 3).map("{} stars".format)
    columns = {"order_id": ORDER_IDS, "sku": ITEM_IDS, "title": ratings, "buyer_name": USER_IDS}
    assert "label" not in harness.ingest_log(format_csv_columns(columns)).columns
    columns |= {"description": "NULL", "name": ITEM_IDS + "!"}
    assert harness.ingest_log(format_csv_columns(columns)).columns["label"] == "name"


def test_event_type_code_is_not_an_event_id(harness):
    rows = [[index % 2 + 1, f"u{index // 20}", f"i{index % 3}", get_timestamp(index)] for index in range(60)]
    assert harness.ingest_log(to_csv(rows, ["event_id", "user", "item", "time"])).dropped == {}


def test_placeholders_are_distinguished_from_ids(harness):
    assert harness.ingest_log("order_id,sku\n1,a\n1,N/A\n1,NULL\n1,b\n1,c\n").dropped == {"no_item": 2}
    assert harness.ingest_log("session,item\n1,DE\n1,NA\n1,FR\n").dropped == {}


def test_dominant_user_id_zero_is_anonymous(harness):
    customer_ids = (ORDER_IDS + 1).where(ORDER_IDS % 2 == 1, 0)
    columns = {"customer_id": customer_ids, "order_id": ORDER_IDS, "sku": ITEM_IDS}
    report = harness.ingest_log(format_csv_columns(columns))
    assert harness.corpus.users.tolist()[:3] == [-1, 0, -1]
    assert "id 0" in report.notes[0]


@pytest.mark.parametrize(
    ("name", "is_basket"),
    [("InvoiceNo", True), ("ORDERID", True), ("Receipt #", True), ("visit", False), ("recorder_id", False)],
)
def test_baskets_are_detected_from_the_session_column_name(harness, name, is_basket):
    assert harness.ingest_log(f"{name},item\n1,a\n", session=name).baskets is is_basket


@pytest.mark.parametrize("stored_type", [pa.float32(), pa.int64()])
def test_times_rounded_to_float32_are_rejected(harness, stored_type):
    rounded_times = pa.array(TIMES.astype("datetime64[s]").astype("int64").astype("float32"))
    table = pa.table({"user": USER_IDS, "item": ITEM_IDS, "time": rounded_times.cast(stored_type)})
    with pytest.raises(DataError, match="float32"):
        harness.ingest_log(table)


def test_separate_date_and_time_columns_are_combined(harness):
    report = harness.ingest_log("user,item,Date,Time\nu,a,2024-03-12,9:05\n")
    assert report.columns["time"] == "Date + Time"
    assert report.configurable_columns == {"user": "user", "item": "item"}
    assert harness.times == [get_timestamp(5)]
    stored_report = IngestionReport.model_validate_json(report.model_dump_json())
    assert stored_report.configurable_columns == report.configurable_columns


def test_time_column_with_a_plus_in_its_name_is_not_composite(harness):
    report = harness.ingest_log("user,item,Date + Time\nu,a,2024-03-12 9:05\n")
    assert report.configurable_columns["time"] == "Date + Time"
