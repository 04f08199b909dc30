"""Whole tables, such as catalogues, are read with their numbers, lists and embeddings."""

import duckdb
import psycopg
import pyarrow as pa
import pytest
from ingest_harness import to_csv
from sample_logs import to_parquet

from trailvec import DataError
from trailvec.ingest import read_table
from trailvec.settings import Settings
from trailvec.settings.catalog import InMemoryTable
from trailvec.settings.column_names import find_column


def test_csv_catalog_is_forward_filled_and_its_embeddings_are_parsed(harness):
    rows = []
    for index in range(9):
        product_cells = [f"T{index}", "mug"] if index % 3 == 0 else ["", ""]
        rows.append([f"h{index // 3}", *product_cells, f"0{index}", f"[{index}.5, 1]"])
    path = harness.write_file(to_csv(rows, ["Handle", "Title", "Type", "Variant SKU", "vector"]))
    table = read_table(path, Settings())
    assert find_column("item", table.column_names) == "Variant SKU"
    assert list(table.to_pylist()[4].values()) == ["h1", "T3", "mug", "04", [4.5, 1.0]]


def test_typed_numbers_and_embeddings_are_unchanged(harness):
    table = pa.table({"id": [1], "price": [2.5], "vector": pa.array([[1.0, 2.0]], pa.list_(pa.float32()))})
    assert read_table(harness.write_file(to_parquet(table), "items.parquet"), Settings()) == table


def test_integer_lists_become_lists_of_text(harness):
    path = harness.write_file(to_parquet(pa.table({"sku": [7.0], "tags": [[1, 2]]})), "items.parquet")
    assert read_table(path, Settings()).to_pylist() == [{"sku": 7.0, "tags": ["1", "2"]}]


def test_header_is_detected_above_sparse_rows(harness):
    path = harness.write_file("Stock list\nsku;brand;size\n007;;\n8;;\n9;Elm;S\n")
    assert read_table(path, Settings())["sku"].to_pylist() == ["007", "8", "9"]


def test_invalid_row_is_an_error(harness):
    with pytest.raises(DataError, match="line 3"):
        read_table(harness.write_file("sku,title\n1,a\n2,b,c\n"), Settings())


def test_database_table_is_selected_by_a_fragment(tmp_path):
    path = tmp_path / "shop.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute("create table items as select 'a' as sku; create table other as select 1 as x")
    with pytest.raises(DataError, match=r"has the tables 'items', 'other'\. Name one by adding #name\.$"):
        read_table(path, Settings())
    assert read_table(f"{path}#items", Settings()).to_pylist() == [{"sku": "a"}]


BINARY_AND_INTERVAL_ROWS = [
    {"sku": "a", "digest": "ff00", "lead_time": "90000"},
    {"sku": "b", "digest": None, "lead_time": None},
]
BINARY_AND_INTERVAL_SQL = """create table items (sku text, digest bytea, lead_time interval);
    insert into items values ('a', {}, '1 day 1 hour'), ('b', null, null)"""


def test_duckdb_blobs_intervals_and_records_are_read(tmp_path):
    with duckdb.connect(tmp_path / "shop.duckdb") as connection:
        connection.execute(BINARY_AND_INTERVAL_SQL.format("unhex('ff00')"))
    assert read_table(tmp_path / "shop.duckdb", Settings()).to_pylist() == BINARY_AND_INTERVAL_ROWS
    frame = InMemoryTable(pa.table({"images": [[{"url": "x"}]], "age": pa.array([1500], pa.duration("ms"))}))
    assert read_table(frame, Settings()).to_pylist() == [{"images": ['{"url": "x"}'], "age": "1.5"}]


def test_postgresql_bytea_and_interval_are_read(postgres_url):
    with psycopg.connect(postgres_url) as connection:
        connection.execute(BINARY_AND_INTERVAL_SQL.format("decode('ff00', 'hex')"))
    assert read_table(f"{postgres_url}#items", Settings()).to_pylist() == BINARY_AND_INTERVAL_ROWS
