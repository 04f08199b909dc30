"""Rows that reverse a purchase are recognized from their columns' names and values."""

import pyarrow as pa
import pytest
from ingest_harness import get_timestamp, to_csv


def make_invoice_log(column, values):
    """Return CSV text for one invoice of the items a, b and c, with `values` in a third column."""
    rows = [[1, item_id, value] for item_id, value in zip("abc", values, strict=True)]
    return to_csv(rows, ["invoice", "sku", column])


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("Quantity", ["2", "1", "-1"]),
        ("Lineitem qty", ["", "1", "-2.0"]),
        ("order_status", ["", "paid", "Cancelled by alice"]),
        ("Cancelled at", ["", "NULL", "2024-03-13"]),
        ("is_return", ["False", "0", "True"]),
    ],
)
def test_cancellations_are_dropped_unless_kept_by_setting(harness, column, values):
    text = make_invoice_log(column, values)
    assert harness.ingest_log(text).dropped == {"cancellation": 1}
    assert harness.sessions == [["a", "b"]]
    assert harness.ingest_log(text, drop_cancellations=False).dropped == {}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("customer_status", ["new", "returning", "cancelled"]),
        ("status", ["returning", "refund denied", "partially_refunded"]),
        ("returned", ["Not returned", "0,00", "no"]),
        ("return_date", ["", "", "2024-03-13"]),
        ("stock_quantity", ["4", "0", "-2"]),
        ("quantity", ["0", "-0", "-0.0"]),
    ],
)
def test_similar_columns_and_values_are_not_cancellations(harness, column, values):
    assert harness.ingest_log(make_invoice_log(column, values)).dropped == {}


def test_column_that_marks_nearly_every_row_is_ignored_with_a_note(harness):
    report = harness.ingest_log(make_invoice_log("quantity", [-1, -2, -1]))
    assert report.dropped == {}
    assert "quantity would mark over 80%" in report.notes[0]


def test_typed_columns_mark_cancellations(harness):
    columns = {
        "invoice": [1] * 4,
        "sku": list("abcd"),
        "quantity": [1.0, -0.5, None, 2.0],
        "is_cancelled": [False, None, True, False],
        "refunded_at": [None, None, None, get_timestamp(0)],
        "status": pa.array(["paid"] * 4).dictionary_encode(),
        "cancelled_at": pa.nulls(4),
    }
    assert harness.ingest_log(pa.table(columns)).dropped == {"cancellation": 3}
    assert harness.sessions == [["a"]]
