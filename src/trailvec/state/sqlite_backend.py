"""The default backend: one SQLite file, which the processes of one machine share."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import batched

from trailvec.errors import StoreError
from trailvec.state.backend import TIMEOUT_SECONDS, Change, Values
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.store import STATE_DIRECTORY, Store

_FILE_NAME = "state.db"
_SCHEMA = """
pragma page_size = 16384;
pragma journal_mode = wal;
create table entries (key text primary key, expiry_time integer, value blob not null) strict;
"""
_UPSERT = """
insert into entries (key, value, expiry_time) values (?, ?, ?)
on conflict do update set value = excluded.value, expiry_time = excluded.expiry_time
"""
_CONNECTION_PRAGMAS = "pragma synchronous = full; pragma secure_delete = on;"
"""A commit survives a power failure, and deleted values are overwritten."""


class _ThreadConnection:
    """One thread's connection, with the inode of its file. It is closed when it is discarded."""

    def __init__(self, path: str, inode: int) -> None:
        self.inode = inode
        self.connection = sqlite3.connect(
            path, timeout=TIMEOUT_SECONDS, autocommit=True, check_same_thread=False
        )
        self.connection.executescript(_CONNECTION_PRAGMAS)

    def __del__(self) -> None:
        if hasattr(self, "connection"):
            self.connection.close()


class SqliteBackend:
    """A `KeyValueBackend` in a store's private directory. The first write creates its file.

    Args:
        store: The store.
    """

    is_local = True  # In WAL mode, a writer does not block readers.
    batch_size = 5000

    def __init__(self, store: Store) -> None:
        self._store = store
        self._path = store.root / STATE_DIRECTORY / _FILE_NAME
        self._thread_state = threading.local()

    def read_values(self, keys: Sequence[str]) -> Values:
        """See `KeyValueBackend`."""
        try:
            connection = self._find_connection()
            return _select_values(connection, keys) if connection else [None] * len(keys)
        except (sqlite3.Error, OSError) as error:
            raise self._build_error(error) from None

    def update_values[T](
        self, keys: Sequence[str], compute_changes: Callable[[Values], tuple[list[Change], T]]
    ) -> T:
        """See `KeyValueBackend`."""
        try:
            connection = self._find_connection() or self._create_database()
            connection.execute("begin immediate")
            try:
                changes, result = compute_changes(_select_values(connection, keys))
                connection.executemany(_UPSERT, [change for change in changes if change[1] is not None])
                deleted_keys = [(key,) for key, value, _ in changes if value is None]
                connection.executemany("delete from entries where key = ?", deleted_keys)
                connection.execute("commit")
            finally:
                if connection.in_transaction:
                    connection.execute("rollback")
        except (sqlite3.Error, OSError) as error:
            raise self._build_error(error) from None
        return result

    def delete_expired(self) -> None:
        """See `KeyValueBackend`. The scan holds no lock, and each batch of deletions holds it briefly."""
        now = time.time_ns() // 1000
        try:
            connection = self._find_connection()
            if connection is None:
                return
            cursor = connection.execute("select rowid from entries where expiry_time < ?", [now])
            for row_ids in batched([row_id for (row_id,) in cursor], self.batch_size, strict=False):
                condition = f"expiry_time < ? and rowid in ({_format_placeholders(len(row_ids))})"
                connection.execute(f"delete from entries where {condition}", [now, *row_ids])
        except (sqlite3.Error, OSError) as error:
            raise self._build_error(error) from None

    def purge_deleted(self) -> None:
        """See `KeyValueBackend`. The write-ahead log holds earlier versions of pages."""
        try:
            if connection := self._find_connection():
                connection.execute("pragma wal_checkpoint(truncate)").fetchall()
        except (sqlite3.Error, OSError) as error:
            raise self._build_error(error) from None

    def _find_connection(self) -> sqlite3.Connection | None:
        """Return this thread's connection, or None if there is no file.

        The file is checked on each call, because a write to a deleted or replaced file would be lost.
        """
        try:
            inode = os.stat(self._path).st_ino  # noqa: PTH116
        except FileNotFoundError:
            return None
        current: _ThreadConnection | None = getattr(self._thread_state, "current", None)
        if current is None or current.inode != inode:
            current = self._thread_state.current = _ThreadConnection(str(self._path), inode)
        return current.connection

    def _create_database(self) -> sqlite3.Connection:
        """Create the file with its schema in one step, so that no reader sees it without its table."""
        self._store.ensure_directory(STATE_DIRECTORY)
        with self._store.acquire_lock(STATE_DIRECTORY):
            if not self._path.exists():
                for suffix in ("-wal", "-shm"):  # Those of a deleted database would corrupt the new one.
                    self._path.with_name(_FILE_NAME + suffix).unlink(missing_ok=True)
                with (
                    write_atomically(self._path, private=True) as temporary_path,
                    closing(sqlite3.connect(temporary_path, autocommit=True)) as new_connection,
                ):
                    new_connection.executescript(_SCHEMA)
        return self._find_connection() or self._create_database()

    def _build_error(self, cause: Exception) -> StoreError:
        self._thread_state.current = None  # A new connection sees a file that was restored in place.
        return self._store.build_error(f"use the state store {self._path}", cause)


def _select_values(connection: sqlite3.Connection, keys: Sequence[str]) -> Values:
    query = f"select key, value from entries where key in ({_format_placeholders(len(keys))})"
    return list(map(dict(connection.execute(query, keys)).get, keys))


def _format_placeholders(count: int) -> str:
    return ",".join("?" * count)
