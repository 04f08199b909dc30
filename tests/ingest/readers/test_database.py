"""Logs in real PostgreSQL and SQLite databases."""

import socket
import uuid
from datetime import UTC

import duckdb
import pyarrow as pa
import pytest
from database_fixtures import INSERT_EVENT, Database
from ingest_harness import get_timestamp
from sample_logs import SHOP_ROWS

from trailvec import DataError, SettingsError
from trailvec.cli import main
from trailvec.ingest import compute_log_fingerprint
from trailvec.ingest.readers.log_reader import open_log
from trailvec.pipeline.retry import is_transient_error
from trailvec.settings import Settings
from trailvec.utils.databases import is_database_url


def test_table_or_query_is_read_and_writes_are_rejected(harness, clean_report, database):
    database.create_shop_log()
    assert harness.ingest_log(database.url).digest == clean_report.digest
    database.execute_statement("create table other (x int)")
    with pytest.raises(DataError, match=r"'my events', 'other'.*--table"):
        harness.ingest_log(database.url)
    assert harness.ingest_log(database.url, table="my events").digest == clean_report.digest
    commented_query = 'select * from "my events" -- all\n;'
    assert harness.ingest_log(database.url, query=commented_query).digest == clean_report.digest
    for query in (
        'delete from "my events"',
        'with x as (delete from "my events" returning *) select * from x',
    ):
        with pytest.raises(DataError, match="Cannot read"):
            harness.ingest_log(database.url, query=query)
    assert database.execute_statement('select count(*) from "my events"') == [(120,)]
    assert compute_log_fingerprint(database.url, Settings()) is None


@pytest.mark.parametrize(
    ("time_type", "format_time"),
    [
        ("timestamp", str),
        ("timestamptz", lambda time: f"{time}+00:00"),
        ("text", lambda time: time.isoformat()),
        ("bigint", lambda time: int(time.replace(tzinfo=UTC).timestamp() * 1000)),
    ],
)
def test_time_window_is_pushed_down(harness, database, time_type, format_time):
    database.create_shop_log(time_type, format_time)
    old_rows = [["u", "a", format_time(get_timestamp(-1440 * days)), "view"] for days in range(9, 59)]
    database.insert_rows(INSERT_EVENT, old_rows)
    columns = zip(*database.execute_statement('select * from "my events"'), strict=True)
    full_log = pa.table([list(map(str, column)) for column in columns], ["user", "item", "ts", "event"])
    for window in (
        {"since": SHOP_ROWS[30][2], "cutoff": SHOP_ROWS[90][2], "timezone": "Asia/Tokyo"},
        {"lookback": "1d"},
    ):
        report = harness.ingest_log(database.url, **window)
        assert report.rows <= 120
        assert "outside the window" in report.notes[0]
        assert report.digest == harness.ingest_log(full_log, **window).digest
    with pytest.raises(DataError, match="no rows in the window"):
        harness.ingest_log(database.url, since="2031-01-01")


def test_sqlite_column_may_change_type_after_the_first_batch(harness, tmp_path):
    database = Database(f"sqlite:///{tmp_path}/shop.db")
    database.execute_statement("create table lines (order_id, sku, user_id)")
    integer_rows = [[index // 2, index % 2, None] for index in range(21_000)]
    mixed_rows = [["x", sku, "u"] for sku in ("007", 7.0, 1.5)]
    database.insert_rows("insert into lines values (?, ?, ?)", integer_rows + mixed_rows)
    harness.ingest_log(tmp_path / "shop.db")
    assert harness.sessions[-1] == ["007", "7", "1.5"]


def test_postgresql_types_are_read_as_text(harness, postgres_url):
    database = Database(postgres_url)
    user_id = uuid.UUID(int=5)
    database.execute_statement(
        "create schema raw; create table raw.log (session numeric(9, 2), data jsonb, user_id uuid, ip inet)"
    )
    rows = [[7, '{"sku": "a"}', user_id], [7, '{"sku": 3}', user_id]]
    database.insert_rows("insert into raw.log values (?, ?, ?, '::1')", rows)
    harness.ingest_log(
        postgres_url.replace("postgresql", "postgresql+psycopg"),
        table="raw.log",
        where=f"user_id = '{user_id}' and session = 7",
    )
    assert harness.sessions == [["a", "3"]]


def test_unreachable_server_is_reported_without_credentials(harness):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}/shop"
        with pytest.raises(DataError, match=f"Cannot read postgresql://{address}:") as error_info:
            harness.ingest_log(f"postgresql://alice:secret@{address}?password=secret")
        assert is_transient_error(error_info.value)
        assert "secret" not in str(error_info.value)
        with pytest.raises(SettingsError, match="No ADBC driver for nosuch"):
            harness.ingest_log(f"adbc+nosuch://{address}#events")


def test_missing_sqlite_file_is_not_created(harness):
    with pytest.raises(DataError, match="Cannot read"):
        harness.ingest_log(f"sqlite:///{harness.directory}/missing.db")
    assert not (harness.directory / "missing.db").exists()


def test_object_store_url_is_not_a_database_url():
    assert not is_database_url("s3://bucket/log")


def test_init_omits_the_password_from_the_settings_file(postgres_url, tmp_path, monkeypatch):
    Database(postgres_url).create_shop_log()
    monkeypatch.chdir(tmp_path)
    assert main(["init", postgres_url.replace("@", ":secret@") + "?password=secret"]) == 0
    assert f'"{postgres_url}"' in (tmp_path / "trailvec.toml").read_text()
    assert main(["inspect"]) == 0


def test_postgresql_values_keep_their_meaning(harness, postgres_url):
    sql_types = {"user_id": "char(6)", "sku": "char(6)", "ts": "timestamptz", "price": "money"}
    rows = [
        ["u", "a", get_timestamp(0), "12.50"],
        ["u", "b", get_timestamp(1), "99"],
        ["u", "c", "infinity", "1"],
    ]
    Database(postgres_url).create_table("events", sql_types, rows)
    report = harness.ingest_log(postgres_url, where="price < 13")
    assert harness.sessions == [["a"]]
    assert report.dropped == {"unreadable_time": 1, "where": 1}


def test_postgresql_binary_columns_are_hexadecimal_and_intervals_are_seconds(postgres_url):
    sql_types = {"id": "text", "image": "bytea", "warranty": "interval"}
    Database(postgres_url).create_table("products", sql_types, [["a", b"\xff\x00", "2 years"]])
    [(table, _)] = open_log(postgres_url, Settings()).iter_chunks(1)
    assert table.to_pylist() == [{"id": "a", "image": "ff00", "warranty": "63115200"}]


@pytest.mark.parametrize("id_type", ["integer primary key", "integer"])
def test_order_of_tied_rows_survives_an_update(harness, database, id_type):
    sql_types = {"id": id_type, "order_id": "text", "sku": "text", "ts": "timestamp"}
    item_ids = list("badcfehgjilk")
    rows = [[index, "o", item_id, get_timestamp(0)] for index, item_id in enumerate(item_ids)]
    database.create_table("lines", sql_types, rows)
    database.execute_statement("update lines set sku = sku where id % 3 = 0")
    harness.ingest_log(database.url)
    assert harness.sessions == [item_ids]
    harness.ingest_log(database.url, query="select * from lines order by sku")
    assert harness.sessions == [sorted(item_ids)]


def test_duckdb_url_opens_the_file(harness):
    path = harness.directory / "shop.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute(
            "create table other (x int); create table lines as select 1 as order_id, 'a' as sku"
        )
    harness.ingest_log(f"adbc+duckdb:///{path}#lines")
    assert harness.sessions == [["a"]]
