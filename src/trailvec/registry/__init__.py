"""Runs and model versions in MLflow. No other package uses MLflow, which is imported only when needed."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

lazy from mlflow.exceptions import MlflowException
lazy from sqlalchemy.exc import SQLAlchemyError

from trailvec.registry import local_database
from trailvec.settings import Settings
from trailvec.utils.environment import use_library_environment
from trailvec.utils.redaction import redact_urls
from trailvec.utils.store import Store
lazy from trailvec.registry.clients import open_client
lazy from trailvec.registry.local_versions import LocalModelRegistry
lazy from trailvec.registry.versions import ModelRegistry

CHAMPION_ALIAS = "champion"
CHALLENGER_ALIAS = "challenger"

# MLflow logs a traceback for an error that it also raises. A host program's handlers still receive it.
logging.getLogger("mlflow.store").addHandler(logging.NullHandler())


@contextmanager
def open_registry(settings: Settings, *, create: bool = False) -> Iterator[ModelRegistry]:
    """Yield the registry of one model. In the block, errors of the server or disk become StoreError.

    Args:
        settings: Provides the store and the model's name.
        create: Whether to create the database if it is missing, in order to write to it.
    """
    store = Store.from_settings(settings)
    with use_library_environment(), store.translate_errors(), ExitStack() as stack:
        try:
            registry_class = LocalModelRegistry if local_database.is_in_use(store) else ModelRegistry
            yield registry_class(stack.enter_context(open_client(store, create)), settings)
        except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
            tracking_uri = local_database.get_tracking_uri(store)
            uris = dict.fromkeys([tracking_uri, local_database.get_registry_uri(store)])
            cause = redact_urls(str(error))
            if "API request to" in cause:
                cause = "the server does not respond. Start it, or correct MLFLOW_TRACKING_URI"
            raise store.build_error(f"use MLflow at {' or '.join(map(redact_urls, uris))}", cause) from error
