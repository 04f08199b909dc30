"""A SQLite and a PostgreSQL database to fill with logs."""

import sqlite3
from contextlib import closing
from datetime import date, time

import pytest
lazy import psycopg
lazy from sample_logs import SHOP_ROWS

INSERT_EVENT = 'insert into "my events" values (?, ?, ?, ?)'


class Database:
    """Runs statements on a SQLite or PostgreSQL database, without trailvec's own database code."""

    def __init__(self, url):
        self.url = url
        self.is_sqlite = url.startswith("sqlite")

    def execute_statement(self, statement):
        """Run and commit a statement, and return its rows if it has a result."""
        with closing(self._open_connection()) as connection, connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def insert_rows(self, statement, rows):
        """Run an insert statement, with ? as its placeholder, for each row."""
        with closing(self._open_connection()) as connection, connection:
            connection.cursor().executemany(
                statement if self.is_sqlite else statement.replace("?", "%s"), rows
            )

    def create_table(self, name, sql_types, rows):
        """Replace the table `name` with one that has `rows`. `sql_types` has the type of each column."""
        self.execute_statement(f"drop table if exists {name}")
        columns = ", ".join(f'"{column}" {sql_type}' for column, sql_type in sql_types.items())
        self.execute_statement(f"create table {name} ({columns})")
        text_rows = [[str(cell) if isinstance(cell, date | time) else cell for cell in row] for row in rows]
        self.insert_rows(f"insert into {name} values ({', '.join('?' * len(sql_types))})", text_rows)

    def create_shop_log(self, time_type="timestamp", format_time=str):
        """Create the table "my events", with the shop log's rows."""
        self.execute_statement(
            f'create table "my events" (user_id text, item_id text, ts {time_type}, event_type text)'
        )
        rows = [[user, item, format_time(ts), event] for user, item, ts, event in SHOP_ROWS]
        self.insert_rows(INSERT_EVENT, rows)

    def _open_connection(self):
        if self.is_sqlite:
            return sqlite3.connect(self.url.removeprefix("sqlite:///"))
        return psycopg.connect(self.url)


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return Database(f"sqlite:///{tmp_path}/a b.db")
    return Database(request.getfixturevalue("postgres_url"))
