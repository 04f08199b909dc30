"""Table exports to real PostgreSQL, SQLite and, as another ADBC driver, DuckDB."""

import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import adbc_driver_duckdb.dbapi
import duckdb
import psycopg
import pyarrow as pa
import pytest

from trailvec import DataError
from trailvec.errors import StoreError
from trailvec.ingest import read_table
from trailvec.pipeline.destinations.ownership import ExportOwner
from trailvec.pipeline.destinations.tables import replace_table
from trailvec.settings import Settings
from trailvec.utils import databases

SHOP = ExportOwner("shop")
NATIVE_DRIVERS = ["sqlite", "postgresql"]


class Database:
    def __init__(self, url, connect):
        self.url, self.connect = url, connect

    def run_sql(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def export_items(self, items, table="items", owner=SHOP, dim=2):
        return replace_table(self.url, table, [make_vectors(items, dim)], owner)

    def get_items(self, table="items"):
        return [item for (item,) in self.run_sql(f"select item from {table} order by item")]


def make_vectors(items, dim=2):
    vectors = pa.array([[0.5] * dim] * len(items), pa.list_(pa.float32(), dim))
    return pa.table({"item": items, "label": [f"{item}'s label" for item in items], "vector": vectors})


@pytest.fixture
def sqlite_database(tmp_path):
    path = tmp_path / "a b.db"
    return Database(
        f"sqlite:///{path}", lambda: sqlite3.connect(path, autocommit=True, check_same_thread=False)
    )


@pytest.fixture
def postgresql_database(postgres_url):
    return Database(postgres_url, lambda: psycopg.connect(postgres_url, autocommit=True))


@pytest.fixture
def pgvector_database(postgresql_database):
    if not postgresql_database.run_sql("select 1 from pg_available_extensions where name = 'vector'"):
        pytest.skip("pgvector is not installed")
    return postgresql_database


@pytest.fixture
def duckdb_database(tmp_path, monkeypatch):
    path = str(tmp_path / "shop.duckdb")
    monkeypatch.setattr(databases, "_open_adbc", lambda driver, uri: adbc_driver_duckdb.dbapi.connect(path))
    return Database("adbc+duckdb://shop", lambda: duckdb.connect(path))


@pytest.fixture(params=[*NATIVE_DRIVERS, "duckdb"])
def database(request):
    return request.getfixturevalue(f"{request.param}_database")


@pytest.mark.parametrize(
    "columns",
    [
        "item text primary key, label text",
        "item text, label text, vector text",
        "item text, label text, vector text, price real",
        "item text, total real",
    ],
    ids=["subset", "same", "superset", "unrelated"],
)
def test_a_users_table_is_refused(database, columns):
    database.run_sql(f"create table items ({columns})")
    database.run_sql("insert into items (item) values ('mine')")
    with pytest.raises(DataError, match="was not changed"):
        database.export_items(["a"])
    assert database.get_items() == ["mine"]


def test_another_models_table_is_refused_until_adopted(database):
    database.export_items(["a"])
    with pytest.raises(DataError, match="belongs to the model 'shop'"):
        database.export_items(["b"], owner=ExportOwner("blog"))
    assert database.get_items() == ["a"]
    database.export_items(["b"], owner=ExportOwner("blog", adopt=True))
    database.export_items(["c"], owner=ExportOwner("blog"))
    with pytest.raises(DataError, match="belongs to the model 'blog'"):
        database.export_items(["d"])
    assert database.get_items() == ["c"]


def test_a_marker_does_not_outlive_its_table(database):
    database.export_items(["a"])
    database.run_sql("drop table items")
    database.run_sql("create table items (item text, label text, vector text)")
    with pytest.raises(DataError, match="not marked"):
        database.export_items(["b"])


def test_adopt_refuses_a_table_that_lacks_exported_columns(database):
    database.run_sql("create table items as select 'mine' as item, 'x' as label")
    with pytest.raises(DataError, match="lacks vector"):
        database.export_items(["a"], owner=ExportOwner("shop", adopt=True))
    assert database.get_items() == ["mine"]


def test_values_in_an_added_column_are_not_erased(database):
    database.export_items(["a"])
    database.run_sql("alter table items add note text")
    database.run_sql("update items set note = 'approved'")
    with pytest.raises(DataError, match="values in the column 'note'"):
        database.export_items(["b"])
    assert database.run_sql("select note from items") == [("approved",)]


def test_an_unmarked_export_is_adopted_with_its_indexes_and_views(database):
    """Release 0.3.0 created such tables: no marker and no key."""
    vector_type = "text" if database.url.startswith("sqlite") else "real[]"
    database.run_sql(f"create table items (item text, label text, vector {vector_type})")
    database.run_sql("insert into items (item) values ('old')")
    database.run_sql("create index by_label on items (label)")
    database.run_sql("create view item_ids as select item from items")
    with pytest.raises(DataError, match="--adopt"):
        database.export_items(["a"])
    database.export_items(["a"], owner=ExportOwner("shop", adopt=True))
    database.export_items(["b"], dim=3)
    assert database.get_items("item_ids") == ["b"]
    database.run_sql("drop index by_label")  # Fails if the index is gone.


@pytest.mark.parametrize("database", NATIVE_DRIVERS, indirect=True)
def test_a_table_is_replaced_atomically(database):
    name, quoted_name = 'it\'s \\ "x"; --', '"it\'s \\ ""x""; --"'
    owner = ExportOwner("a'*/ ]b")
    assert replace_table(database.url, name, [make_vectors(["007"]), make_vectors(["b"])], owner) == 2

    def fail_after_one_batch():
        yield make_vectors(["c"])
        assert database.get_items(quoted_name) == ["007", "b"]
        raise DataError("No more.")

    with pytest.raises(DataError, match="No more"):
        replace_table(database.url, name, fail_after_one_batch(), owner)
    table = read_table(f"{database.url}#{name}", Settings())
    assert table.select(["item", "vector"]).to_pydict() == {"item": ["007", "b"], "vector": [[0.5, 0.5]] * 2}
    assert database.export_items(["c"], name, owner) == 1


@pytest.mark.parametrize("database", NATIVE_DRIVERS, indirect=True)
def test_an_export_never_lands_in_a_temporary_table(database):
    database.export_items(["a"], "trailvec_new")
    assert database.get_items("trailvec_new") == ["a"]
    with pytest.raises(DataError, match="schema"):
        database.export_items(["a"], "temp.items" if database.url.startswith("sqlite") else "pg_temp.items")


def test_a_new_dim_keeps_pgvector_indexes_grants_and_comments(pgvector_database):
    database = pgvector_database
    database.export_items(["a"])
    database.run_sql(
        "create index nearest on items using hnsw (vector vector_ip_ops); grant select on items to public"
    )
    database.run_sql("comment on table items is 'For the site.'")
    database.export_items(["a"], "public.items", ExportOwner("shop", adopt=True))
    database.export_items(["b"], dim=3)
    assert database.run_sql("select item, vector <#> '[2, 2, 2]' from items") == [("b", -3.0)]
    assert database.run_sql(
        "select to_regclass('nearest')::text, has_table_privilege('public', 'items', 'select'), "
        "obj_description('items'::regclass)"
    ) == [("nearest", True, "For the site. [trailvec model=shop]")]
    database.run_sql("create view vectors as select vector from items")
    with pytest.raises(DataError, match="the view vectors"):
        database.export_items(["c"], dim=4)
    assert database.get_items() == ["b"]


def test_a_table_in_a_publication_can_be_replaced(postgresql_database):
    database = postgresql_database
    database.run_sql("create publication everything for all tables")
    database.run_sql("create table legacy as select 'old' as item, '' as label, '{}'::real[] as vector")
    lists = pa.table({"item": ["a", "a"], "rank": [1, 2], "neighbour": ["b", "c"]})
    for _ in range(2):
        database.export_items(["a"])
        database.export_items(["a"], "legacy", ExportOwner("shop", adopt=True))
        replace_table(database.url, "lists", [lists], SHOP)
    assert database.get_items() == database.get_items("legacy") == ["a"]
    assert database.get_items("lists") == ["a", "a"]


def test_a_roles_own_schema_does_not_shadow_the_table(postgresql_database):
    database = postgresql_database
    database.export_items(["a"])
    database.run_sql("create schema authorization current_user")
    database.export_items(["b"])
    assert database.get_items("public.items") == database.get_items() == ["b"]


def test_a_cascading_foreign_key_is_not_triggered(postgresql_database):
    database = postgresql_database
    database.export_items(["a"])
    database.run_sql(
        "create table notes (item text references items on delete cascade); insert into notes values ('a')"
    )
    with pytest.raises(DataError, match="would change notes"):
        database.export_items(["a"])
    assert database.get_items("notes") == ["a"]


def test_a_nul_byte_is_reported_with_its_item(postgresql_database):
    with pytest.raises(DataError, match=r"NUL byte in the id 'b\\x00'"):
        postgresql_database.export_items(["a", "b\0"])
    rows = pa.table({"item": ["a", "b"], "label": [None, "x\0"]})
    with pytest.raises(DataError, match="NUL byte in the label of 'b'"):
        replace_table(postgresql_database.url, "items", [rows], SHOP)


def test_sqlite_waits_for_a_reader_in_the_same_process(sqlite_database, monkeypatch):
    database = sqlite_database
    database.export_items(["a"])
    with closing(database.connect()) as reader:
        reader.execute("begin")
        reader.execute("select * from items").fetchall()
        with monkeypatch.context() as patch:
            patch.setattr(databases, "SQLITE_BUSY_TIMEOUT_SECONDS", 0.05)
            with pytest.raises(StoreError, match="journal_mode = wal"):
                database.export_items(["b"])
        timer = threading.Timer(2, reader.execute, ["commit"])
        timer.start()
        database.export_items(["c"])
        timer.join()
    assert database.get_items() == ["c"]


def test_reading_sqlite_does_not_release_the_processs_locks(sqlite_database, tmp_path):
    """A second copy of SQLite would release this process's POSIX locks when it closed the file."""
    database = sqlite_database
    database.export_items(["a"])
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('begin immediate')"
    with closing(database.connect()) as writer:
        writer.execute("begin immediate")
        assert len(read_table(f"{database.url}#items", Settings())) == 1
        other_writer = subprocess.run(
            [sys.executable, "-c", script, tmp_path / "a b.db"], capture_output=True
        )
    assert b"database is locked" in other_writer.stderr


def test_a_new_sqlite_file_with_user_ids_is_private(sqlite_database, tmp_path):
    replace_table(sqlite_database.url, "lists", [pa.table({"user": ["u"], "rank": [1]})], SHOP)
    assert (tmp_path / "a b.db").stat().st_mode & 0o077 == 0


def test_a_wal_reader_keeps_its_snapshot_during_an_export(sqlite_database):
    database = sqlite_database
    database.run_sql("pragma journal_mode = wal")
    database.export_items(["a"])
    with closing(database.connect()) as reader:
        reader.execute("begin")
        reader.execute("select * from items").fetchall()
        database.export_items(["b"])
        assert reader.execute("select item from items").fetchall() == [("a",)]
        reader.execute("commit")
        assert reader.execute("select item from items").fetchall() == [("b",)]
        assert reader.execute("pragma integrity_check").fetchall() == [("ok",)]
