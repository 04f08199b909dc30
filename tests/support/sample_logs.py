"""Two small logs for the tests of readers and schema inference, and functions that serialize logs.

The shop log (SHOP_*) has the same events as the `clean_report` fixture. The order log has 30 orders of 11
customers: ORDERS lists their items, and each of the Series below it has one value for each order line.
"""

import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from ingest_harness import HEADER, generate_shop_rows, get_timestamp

SHOP_ROWS = generate_shop_rows()
SHOP_RECORDS = [dict(zip(HEADER, row, strict=True)) for row in SHOP_ROWS]
SHOP_TABLE = pa.Table.from_pylist(SHOP_RECORDS)

_rng = random.Random(4)
ORDERS = [[f"P{index}" for index in _rng.sample(range(15), _rng.randint(2, 5))] for _ in range(30)]
_order_lines = pd.DataFrame(
    {
        "order": order_id,
        "line": line_index + 1,
        "user": f"c{order_id % 11}",
        "item": item_id,
        "time": get_timestamp(order_id * 300 + line_index),
    }
    for order_id, item_ids in enumerate(ORDERS)
    for line_index, item_id in enumerate(item_ids)
)
ORDER_IDS = _order_lines["order"]
LINE_NUMBERS = _order_lines["line"]
USER_IDS = _order_lines["user"]
ITEM_IDS = _order_lines["item"]
TIMES = _order_lines["time"]
ROW_NUMBERS = pd.Series(_order_lines.index + 100)
IS_FIRST_LINE = LINE_NUMBERS == 1


def format_csv_columns(columns):
    """Return CSV text for a dict of columns. A scalar is repeated on every row."""
    return pd.DataFrame(columns).to_csv(index=False)


def to_json_lines(records):
    """Return JSON Lines text with one line for each record."""
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def to_parquet(table):
    """Return the bytes of a Parquet file that holds an Arrow table."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return sink.getvalue().to_pybytes()
