"""Artifact locations in a store that was moved or copied.

MLflow records absolute URIs, and `mlflow gc` deletes the files at those of deleted runs and models. In a copy
they name the original's files. Relative URIs would not help, since MLflow resolves them against the working
directory. So opening a store rewrites them, and until then triggers in the database refuse deletions.

Files under `artifact_root` are not copied with a store, so a copy shares them with its original. A table
lists those that existed when the store's path changed, and neither `prune` nor MLflow deletes them.
"""

import fcntl
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from trailvec.registry import local_database
from trailvec.utils.store import Store

_ARTIFACT_URI = re.compile(
    r"(?P<root>file:.*)/(?P<directory>artifacts/[^/]+/(?:models/m-)?[0-9a-f]{32})(?P<suffix>/artifacts(?:/.*)?)"
)
"""The layout of a run's or logged model's files in a store."""

_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)

_SOFT_DELETE = ("update of lifecycle_stage", "new.lifecycle_stage = 'deleted'")
_DELETION_TRIGGERS = {
    # name: (table, event, condition)
    "trailvec_delete_experiment": ("experiments", *_SOFT_DELETE),
    "trailvec_delete_run": ("runs", *_SOFT_DELETE),
    "trailvec_delete_logged_model": ("logged_models", *_SOFT_DELETE),
    "trailvec_delete_version": (
        "model_versions",
        "update of current_stage",
        "new.current_stage = 'Deleted_Internal'",
    ),
    "trailvec_delete_registered_model": ("model_versions", "delete", "1"),
}
"""Every change that lets `mlflow gc` delete files. A trigger that read a second MLflow table would make
MLflow's migrations fail, since they drop and recreate tables."""

_SHARED_TABLE = "trailvec_shared_artifacts"
_SHARED_TRIGGERS = {
    # name: (table, location column)
    "trailvec_delete_shared_run": ("runs", "artifact_uri"),
    "trailvec_delete_shared_logged_model": ("logged_models", "artifact_location"),
}
_ARTIFACT_URIS_QUERY = (
    "select artifact_uri as uri from runs union select artifact_location from logged_models"
)

_DATABASE_PATH_QUERY = "select file from pragma_database_list where name = 'main'"
_DELETION_ERROR = (
    "This trailvec store was moved or copied, and its artifact locations still name the original directory. "
    "Run `trailvec versions --store DIRECTORY` while no other command uses the store, then delete again."
)
_SHARED_DELETION_ERROR = (
    "A copy or the original of this trailvec store may use these files under artifact_root. "
    "If none does, run `trailvec prune --adopt`, then delete again."
)


def to_local_path(uri: str) -> Path | None:
    """Return the path that a file URI or absolute path names, or None for remote storage."""
    if uri.startswith("file:"):
        return Path(unquote(urlsplit(uri).path))
    return Path(uri) if uri.startswith("/") else None


def resolve_uri(store: Store, uri: str) -> str:
    """Return the URI of the store's own copy of a run's or model's files if it has one, and otherwise uri."""
    match = _match_store_artifact(store, uri)
    return f"{store.root.as_uri()}/{match['directory']}{match['suffix']}" if match else uri


def find_model_uri(store: Store, name: str, reference: str) -> str:
    """Return the URI of a version's files, without importing MLflow.

    The locations of a copy are rewritten, where it is writable. Those of a store that is only mounted at a
    second path, as in a serving container, are not, so MLflow's tools keep working at the first.

    Args:
        store: A store that uses its own database.
        name: The registered model's name.
        reference: A version number, an alias or "latest".
    """
    uri = local_database.read_storage_location(store, name, reference)
    match = _match_store_artifact(store, uri)
    if match is None:
        return uri
    with suppress(OSError, sqlite3.Error):
        original_file = to_local_path(f"{match['root']}/{local_database.DATABASE_FILE}")
        file = store.root / local_database.DATABASE_FILE
        if original_file and (original_file == file or not original_file.samefile(file)):
            with lock_locations(store):
                pass
    return resolve_uri(store, uri)


@contextmanager
def lock_locations(store: Store) -> Iterator[None]:
    """Rewrite the store's locations, and keep other processes from rewriting them within the block.

    Nothing is rewritten while another process holds them: it may be writing through another mount point.
    """
    # Locking the directory creates no file, which a query run by another user would then own.
    descriptor = os.open(store.root, os.O_RDONLY)
    try:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            rewrite_locations(store, store.root / local_database.DATABASE_FILE)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def rewrite_locations(store: Store, database_file: Path) -> None:
    """Point the locations of the store's files at store.root and install the triggers, in one transaction.

    Args:
        store: The store that holds the files. Locations outside it, under artifact_root, are unchanged.
        database_file: Its database, or a temporary copy of it.
    """
    root_uri = store.root.as_uri()
    with closing(sqlite3.connect(database_file, timeout=60, isolation_level=None)) as connection:
        recorded_uri = _read_root_uri(connection)
        if recorded_uri == root_uri and _has_triggers(connection):
            return
        with connection:
            connection.execute("begin immediate")
            for previous_uri in _find_root_uris(store, connection) | {recorded_uri or root_uri}:
                _replace_prefix(connection, f"{previous_uri}/artifacts/", f"{root_uri}/artifacts/")
            connection.execute("create table if not exists trailvec_store (root text)")
            connection.execute("replace into trailvec_store (rowid, root) values (1, ?)", [root_uri])
            connection.execute(f"create table if not exists {_SHARED_TABLE} (uri text primary key)")
            if recorded_uri != root_uri:
                connection.execute(
                    f"replace into {_SHARED_TABLE} select uri from ({_ARTIFACT_URIS_QUERY}) "
                    "where instr(uri, ?) != 1",
                    [f"{root_uri}/artifacts/"],
                )
            _create_triggers(connection)


def list_shared_artifacts(store: Store) -> set[str]:
    """Return the URIs of the runs and logged models whose files another store may use."""
    with closing(local_database.connect_read_only(store.root / local_database.DATABASE_FILE)) as connection:
        return {uri for (uri,) in connection.execute(f"select uri from {_SHARED_TABLE}")}


def adopt_shared_artifacts(store: Store) -> None:
    """Record that no other store uses this store's files under artifact_root, so it may delete them."""
    database_path = store.root / local_database.DATABASE_FILE
    with closing(sqlite3.connect(database_path, timeout=60, autocommit=True)) as connection:
        connection.execute(f"delete from {_SHARED_TABLE}")


def _match_store_artifact(store: Store, uri: str) -> re.Match[str] | None:
    """Match uri only if the store has its directory: an artifact_root can have the same layout."""
    match = _ARTIFACT_URI.fullmatch(uri)
    return match if match and (store.root / unquote(match["directory"])).is_dir() else None


def _find_root_uris(store: Store, connection: sqlite3.Connection) -> set[str]:
    """Return every root under which the store's files were recorded. Release 0.3.0 could leave several."""
    rows = connection.execute(_ARTIFACT_URIS_QUERY)
    matches = (_match_store_artifact(store, uri or "") for (uri,) in rows)
    return {match["root"] for match in matches if match}


def _read_root_uri(connection: sqlite3.Connection) -> str | None:
    if not connection.execute("select 1 from sqlite_master where name = 'trailvec_store'").fetchone():
        return None
    return str(connection.execute("select root from trailvec_store").fetchone()[0])


def _replace_prefix(connection: sqlite3.Connection, old_prefix: str, new_prefix: str) -> None:
    for table, column in _LOCATION_COLUMNS:
        connection.execute(
            f"update {table} set {column} = :new || substr({column}, length(:old) + 1) "
            f"where instr({column}, :old) = 1",
            {"old": old_prefix, "new": new_prefix},
        )


def _has_triggers(connection: sqlite3.Connection) -> bool:
    """Return whether every trigger exists. A migration that recreates a table drops its triggers."""
    rows = connection.execute("select name from sqlite_master where type = 'trigger'")
    return _DELETION_TRIGGERS.keys() | _SHARED_TRIGGERS.keys() <= {name for (name,) in rows}


def _create_triggers(connection: sqlite3.Connection) -> None:
    """Refuse every deletion while the database is at another path, and that of shared files at any path."""
    (path_literal,) = connection.execute(f"select quote(({_DATABASE_PATH_QUERY}))").fetchone()

    def create_trigger(name: str, table: str, event: str, condition: str, message: str) -> None:
        connection.execute(f"drop trigger if exists {name}")
        connection.execute(
            f"create trigger {name} before {event} on {table} when {condition} "
            f"begin select raise(abort, '{message}'); end"
        )

    is_moved = f"({_DATABASE_PATH_QUERY}) != {path_literal}"
    for name, (table, event, condition) in _DELETION_TRIGGERS.items():
        create_trigger(name, table, event, f"{condition} and {is_moved}", _DELETION_ERROR)
    event, condition = _SOFT_DELETE
    for name, (table, column) in _SHARED_TRIGGERS.items():
        is_shared = f"old.{column} in {_SHARED_TABLE}"
        create_trigger(name, table, event, f"{condition} and {is_shared}", _SHARED_DELETION_ERROR)
