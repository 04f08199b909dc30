"""A reused database has only the settings of its current borrower."""

from collections import defaultdict

import pytest

from trailvec.sql import pool

SETTINGS_QUERY = """
    select current_setting('memory_limit'), current_setting('temp_directory'),
        current_setting('disabled_optimizers'), current_setting('TimeZone')
"""
MIB = 2**20


@pytest.fixture
def started_databases(monkeypatch):
    """Every database that the pool starts, beginning with none idle."""
    databases, connect_duckdb = [], pool.connect_duckdb

    def record_database():
        databases.append(connect_duckdb())
        return databases[-1]

    monkeypatch.setattr(pool, "_idle_databases", defaultdict(list))
    monkeypatch.setattr(pool, "connect_duckdb", record_database)
    monkeypatch.setattr(pool, "MAX_REUSE_SECONDS", 60)
    return databases


def test_database_is_reused_with_new_settings_but_never_shared(started_databases, tmp_path):
    with pool.borrow_duckdb(64 * MIB, tmp_path / "it's", "join_order") as connection:
        expected = ("64.0 MiB", str(tmp_path / "it's"), "join_order", "UTC")
        assert connection.execute(SETTINGS_QUERY).fetchall()[0] == expected
    with pool.borrow_duckdb(128 * MIB, tmp_path / "second") as connection:
        assert len(started_databases) == 1
        with pool.borrow_duckdb(32 * MIB, tmp_path / "third"):
            assert len(started_databases) == 2
        assert connection.execute(SETTINGS_QUERY).fetchall()[0] == (
            "128.0 MiB",
            str(tmp_path / "second"),
            "",
            "UTC",
        )


def test_database_is_closed_after_a_spill_an_error_or_long_work(started_databases, tmp_path, monkeypatch):
    spill_directory = tmp_path / "spill"
    with pool.borrow_duckdb(16 * MIB, spill_directory) as connection:
        connection.execute("create temp table numbers as select hash(range) from range(4_000_000)")
        assert spill_directory.exists()
    assert not spill_directory.exists()
    with pytest.raises(KeyError), pool.borrow_duckdb(64 * MIB, spill_directory):
        raise KeyError
    monkeypatch.setattr(pool, "MAX_REUSE_SECONDS", 0)
    for _ in range(2):
        with pool.borrow_duckdb(64 * MIB, spill_directory):
            pass
    assert len(started_databases) == 4
