"""Creation of MLflow clients, including the creation and migration of the store's own database."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from mlflow import MlflowClient
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR
from mlflow.exceptions import MlflowException
lazy import mlflow.db
lazy from alembic.util import CommandError

from trailvec.errors import StoreError
from trailvec.registry import local_database
from trailvec.registry.locations import lock_locations, rewrite_locations
from trailvec.utils.filesystem import copy_template, write_atomically
from trailvec.utils.redaction import redact_urls
from trailvec.utils.retry import call_with_retries
from trailvec.utils.store import Store

_RETRY_DELAYS_SECONDS = (1, 4, 10)


@contextmanager
def open_client(store: Store, create: bool) -> Iterator[MlflowClient]:
    """Yield a dedicated client, which leaves a host program's active run and URIs unchanged.

    Args:
        store: Holds the database, unless MLFLOW_TRACKING_URI names another.
        create: Whether to create the database if it is missing.
    """
    tracking_uri = local_database.get_tracking_uri(store)
    registry_uri = local_database.get_registry_uri(store)
    if any(uri.startswith("databricks") for uri in (tracking_uri, registry_uri)):
        raise StoreError("Databricks is not supported. Name a tracking server or a database, or unset both.")
    database_path = store.root / local_database.DATABASE_FILE
    is_writable = os.access(database_path, os.W_OK) and os.access(store.root, os.W_OK)

    if local_database.parse_sqlite_uri(tracking_uri) != database_path:
        yield _create_shared_client(store, tracking_uri, registry_uri, create)
    elif database_path.exists() and not create and not is_writable:
        # MLflow takes locks and may migrate even to read, so it gets a temporary copy.
        with tempfile.TemporaryDirectory() as directory:
            copy_path = Path(directory) / database_path.name
            _copy_database(database_path, copy_path)
            if registry_uri == tracking_uri:
                registry_uri = local_database.to_sqlite_uri(copy_path)
            client = _create_local_client(Store(copy_path.parent), registry_uri)
            rewrite_locations(store, copy_path)
            yield client
    else:
        if create or registry_uri != tracking_uri:
            with store.acquire_lock("database"):
                if not database_path.exists():
                    copy_template(f"mlflow-{version('mlflow')}.db", database_path, _create_database)
        local_database.require_database(store)
        client = _create_local_client(store, registry_uri)
        with lock_locations(store):
            yield client


class _RetryingClient:
    """A proxy that retries idempotent writes. MLflow's client does not retry one that may have arrived."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._client, name)
        # A duplicate version would consume a number, so the task looks for the first before it retries.
        if name.startswith(("get_", "search_", "list_")) or name == "create_model_version":
            return method

        def call_method(*args: Any, **kwargs: Any) -> Any:
            delays = [delay * MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR.get() for delay in _RETRY_DELAYS_SECONDS]
            return call_with_retries(partial(method, *args, **kwargs), delays, _is_server_unavailable)

        return call_method


def _is_server_unavailable(error: Exception) -> bool:
    return isinstance(error, MlflowException) and (
        "API request to" in str(error) or error.error_code == "TEMPORARILY_UNAVAILABLE"
    )


def _create_shared_client(store: Store, tracking_uri: str, registry_uri: str, create: bool) -> MlflowClient:
    """Return a client of a tracking server, or of a database outside the store."""
    try:
        # The first client of an empty database creates its tables, which two processes must not do at once.
        with store.acquire_lock("database") if create else nullcontext():
            client = MlflowClient(tracking_uri, registry_uri)
    except ImportError as error:
        raise StoreError(
            f"MLflow needs {error.name} to use {redact_urls(tracking_uri)}. Install it."
        ) from None
    uses_http = tracking_uri.startswith("http") or registry_uri.startswith("http")
    return cast(MlflowClient, _RetryingClient(client)) if uses_http else client


def _create_local_client(store: Store, registry_uri: str) -> MlflowClient:
    """Return a client of the store's database, which is migrated first if an older MLflow wrote it."""
    database_path = store.root / local_database.DATABASE_FILE
    tracking_uri = local_database.to_sqlite_uri(database_path)
    try:
        return MlflowClient(tracking_uri, registry_uri)
    except MlflowException as error:
        if "out-of-date database schema" not in str(error):
            raise
    with _rebuild_database_atomically(store) as copy_uri:
        try:
            mlflow.db.commands(["upgrade", copy_uri], standalone_mode=False)
        except CommandError:
            raise StoreError(f"A newer MLflow wrote {database_path}. Upgrade MLflow here too.") from None
    return MlflowClient(tracking_uri, registry_uri)


@contextmanager
def _rebuild_database_atomically(store: Store) -> Iterator[str]:
    """Yield the URI of a copy of the store's database, which replaces the original if the block succeeds.

    MLflow's migrations are not transactional, so an interrupted one would corrupt the database.
    """
    database_path = store.root / local_database.DATABASE_FILE
    with store.acquire_lock("database"), write_atomically(database_path) as temporary_path:
        _copy_database(database_path, temporary_path)
        yield local_database.to_sqlite_uri(temporary_path)


def _create_database(path: Path) -> None:
    uri = local_database.to_sqlite_uri(path)
    MlflowClient(uri, uri)


def _copy_database(source_path: Path, target_path: Path) -> None:
    with (
        closing(local_database.connect_read_only(source_path)) as source,
        closing(sqlite3.connect(target_path)) as target,
    ):
        source.backup(target)
