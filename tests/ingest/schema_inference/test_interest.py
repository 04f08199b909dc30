"""Rows that were only displayed, disliked or labelled 0 are not learned, and all others are."""

import json

import pandas as pd
import pytest
from sample_logs import ITEM_IDS, ORDER_IDS, ORDERS, TIMES, to_json_lines

from trailvec import DataError

POSITIVE_ROWS = pd.DataFrame({"session": ORDER_IDS, "item": ITEM_IDS, "time": TIMES})
NEGATIVE_ROWS = POSITIVE_ROWS.assign(item=ITEM_IDS[::-1].to_numpy(), time=TIMES + pd.Timedelta(seconds=1))
DISPLAYED_RECORDS = [{"id": f"P{index}"} for index in range(6)]


def format_mixed_log(columns):
    """Return CSV text that alternates both kinds of row. `columns` has their two values for each name."""
    frames = [
        rows.assign(**{name: values[index] for name, values in columns.items()})
        for index, rows in enumerate([POSITIVE_ROWS, NEGATIVE_ROWS])
    ]
    return pd.concat(frames).sort_values("time").to_csv(index=False)


def format_list_log(click_fields, list_fields):
    """Return JSON Lines in which each session has a row for each item, and one row with `list_fields`."""
    records = [{**row, **click_fields} for row in POSITIVE_ROWS.to_dict("records")]
    first_rows = POSITIVE_ROWS.drop_duplicates("session").drop(columns="item")
    return to_json_lines(records + [{**row, **list_fields} for row in first_rows.to_dict("records")])


@pytest.mark.parametrize(
    "columns",
    [
        {"label:float": (1, 0)},
        {"label": (1.0, -1.0)},
        {"is_click": (True, False)},
        {"relevance": (3, 0)},
        {"rating": (4, -1)},
        {"rating": (1, 0)},
        {"feedback": (1, -1)},
        {"liked": ("yes", "no")},
        {"is_disliked": (0, 1)},
        {"clicked": (0, 0), "purchased": (1, 0)},
        {"properties": (json.dumps({"label": 1}), json.dumps({"label": 0}))},
    ],
    ids=str,
)
def test_negative_feedback_is_dropped(harness, columns):
    report = harness.ingest_log(format_mixed_log(columns))
    assert report.dropped == {"negative_feedback": len(NEGATIVE_ROWS)}
    assert harness.sessions == ORDERS
    assert "label" not in report.columns


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"label": (1, 0)}, {"drop_negative_feedback": False}),
        ({"rating": (5, 0)}, {}),
        ({"purchased": (1, 0)}, {}),
        ({"label": (1, 0), "event": ("purchase", "view")}, {}),
        ({"label": ((ORDER_IDS % 2).to_numpy(),) * 2}, {}),
        ({"clicked": (1, 0), "event": ("open", "purchase")}, {}),
        ({"is_reward": (1, 0), "order_id": (ORDER_IDS.to_numpy(),) * 2}, {"session": "order_id"}),
        ({"previous_action": ("view", "remove")}, {}),
        ({"event": ("view", "view"), "type": ("single", "return")}, {}),
    ],
)
def test_column_that_does_not_label_its_row_drops_nothing(harness, columns, settings):
    assert harness.ingest_log(format_mixed_log(columns), **settings).dropped == {}


def test_label_applies_despite_a_corrupt_cell(harness):
    text = format_mixed_log({"label": (1, 0)}).replace(",1\n", ",#VALUE!\n", 1)
    harness.ingest_log(text)
    assert harness.sessions == ORDERS


def test_log_of_only_negative_rows_is_rejected(harness):
    with pytest.raises(DataError, match="drop_negative_feedback"):
        harness.ingest_log(format_mixed_log({"label": (0, 0)}))


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"event_type": ("product", "product"), "action": ("detail", "remove")}, {}),
        ({"event_type": ("product", "product"), "action": ("detail", "remove")}, {"event": "event_type"}),
        ({"event": ("view", "view"), "activity": ("open", "dismiss")}, {}),
        ({"event": ("product", "product"), "verb": ("detail", "remove")}, {}),
        ({"op": ("add", "delete")}, {}),
    ],
    ids=str,
)
def test_type_in_any_event_column_drops_the_row(harness, columns, settings):
    report = harness.ingest_log(format_mixed_log(columns), **settings)
    assert report.dropped == {"event_type": len(NEGATIVE_ROWS)}
    assert harness.sessions == ORDERS


@pytest.mark.parametrize(
    ("click_fields", "list_type"),
    [({"event": "interaction", "type": "click"}, "ranking"), ({"event": "click"}, "Search Performed")],
)
def test_displayed_list_is_dropped(harness, click_fields, list_type):
    text = format_list_log(click_fields, {"event": list_type, "items": DISPLAYED_RECORDS})
    path = harness.write_file(text, "log.jsonl")
    report = harness.ingest_log(path)
    assert harness.sessions == ORDERS
    assert list(report.event_mix) == ["click"]
    assert f"Not taken as interest: {list_type.lower()}." in " ".join(report.notes)
    assert harness.ingest_log(path, event_types=["click", list_type]).dropped == {}


@pytest.mark.parametrize(
    "list_fields",
    [
        {"event": "Order Completed", "items": DISPLAYED_RECORDS},
        {"event": "zamówienie", "items": [record | {"quantity": 1} for record in DISPLAYED_RECORDS]},
    ],
)
def test_purchased_list_is_kept(harness, list_fields):
    path = harness.write_file(format_list_log({"event": "click"}, list_fields), "log.jsonl")
    assert harness.ingest_log(path).dropped == {}
