"""Data frames, Parquet and DuckDB sources, and the conversion of their typed values to ids."""

import uuid
from datetime import UTC
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ingest_harness import get_timestamp
from sample_logs import ITEM_IDS, SHOP_TABLE, TIMES, USER_IDS, to_parquet

from trailvec import DataError


@pytest.mark.parametrize(
    "frame",
    [
        SHOP_TABLE,
        SHOP_TABLE.to_pandas().astype({"event_type": "category"}).set_index("timestamp"),
        pl.from_arrow(SHOP_TABLE).with_columns(pl.col("item_id").cast(pl.Categorical)).lazy(),
    ],
    ids=["arrow", "pandas", "polars"],
)
def test_data_frame_matches_the_clean_file(harness, clean_report, frame):
    assert harness.ingest_log(frame).digest == clean_report.digest


def test_duckdb_file_is_read_by_table_or_select_query(harness, clean_report):
    path = harness.directory / "shop.db"
    with duckdb.connect(path) as connection:
        connection.from_arrow(SHOP_TABLE).create("plain")
        connection.execute('create table "odd ""name""; --" as from plain')
    assert harness.ingest_log(path, table='odd "name"; --').digest == clean_report.digest
    assert harness.ingest_log(path, query="from plain order by item_id").digest == clean_report.digest
    with pytest.raises(DataError, match=r"'plain'.*--table"):
        harness.ingest_log(path)
    with pytest.raises(DataError, match="one select"):
        harness.ingest_log(path, query="drop table plain")


def test_query_needs_no_other_source(harness, clean_report):
    path = harness.write_file(to_parquet(SHOP_TABLE), "log.parquet")
    assert harness.ingest_log([], query=f"from '{path}'").digest == clean_report.digest


def test_duckdb_file_is_read_without_changing_an_open_connection(harness, clean_report):
    path = harness.directory / "shop.duckdb"
    with duckdb.connect(path) as connection:
        connection.from_arrow(SHOP_TABLE).create("events")
        connection.execute("set TimeZone = 'Asia/Tokyo'")
        assert harness.ingest_log(path).digest == clean_report.digest
        assert connection.sql("select current_setting('TimeZone')").fetchall() == [("Asia/Tokyo",)]


def test_query_does_not_download_extensions(harness):
    with pytest.raises(DataError, match="excel extension"):
        harness.ingest_log([], query="from read_xlsx('log.xlsx')")


def test_parquet_int96_timestamps_are_utc(harness):
    path = harness.directory / "x.parquet.gzip"
    table = pa.table({"user": USER_IDS, "item": ITEM_IDS, "time": TIMES})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True)
    assert harness.ingest_log(path, timezone="Asia/Tokyo").span[0] == get_timestamp(0).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("values", "expected_ids"),
    [
        (pa.array([17850.0, 1.5, float("nan"), 1e15]), ["17850", "1.5", "1000000000000000"]),
        (pa.array([Decimal("7.00"), Decimal("1.10")]), ["7", "1.10"]),
        (pa.array([Decimal(0)], pa.decimal128(38, 9)), ["0"]),
        (pa.array([2**64 - 1], pa.uint64()), ["18446744073709551615"]),
        (pa.array([uuid.UUID(int=5).bytes], pa.uuid()), [str(uuid.UUID(int=5))]),
        (pd.Series([85123, "85123A", 7.0, None], dtype=object), ["85123", "85123A", "7"]),
    ],
)
def test_typed_ids_are_converted_to_text(harness, values, expected_ids):
    make_frame = pd.DataFrame if isinstance(values, pd.Series) else pa.table
    harness.ingest_log(make_frame({"session": [1] * len(values), "item": values}))
    assert harness.sessions == [expected_ids]


def test_float_ids_beyond_exact_precision_are_rejected(harness):
    with pytest.raises(DataError, match="lose digits"):
        harness.ingest_log(pa.table({"session": [1], "item": [1e19]}))


def test_unusual_types_in_unused_columns_are_accepted(harness):
    nested_frame = pl.DataFrame({"session": [1], "items": [["a", "b"]], "tags": [[{"colour": "red"}]]})
    assert harness.ingest_log(nested_frame).events == 2
    pandas_frame = pd.DataFrame(
        {
            "session": [1],
            "item": ["a"],
            "month": [pd.Period("2024-01")],
            "band": pd.cut([1], 2),
            "score": pd.Series([1], dtype="float16"),
        }
    )
    assert harness.ingest_log(pandas_frame).events == 1
