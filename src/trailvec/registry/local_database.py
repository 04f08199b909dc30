"""The store's own MLflow database.

Queries read it directly, because importing MLflow would take most of their time. Only MLflow's client and
the module `locations` write to it.
"""

import os
import sqlite3
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from trailvec.errors import ArtifactError
from trailvec.utils.store import Store

DATABASE_FILE = "mlflow.db"
_MAX_SUGGESTED_NAMES = 5
LOCATIONS_SQL = """
    select version, storage_location from model_versions
    where name = ? and current_stage != 'Deleted_Internal'
"""
TAGS_SQL = "select key, value from registered_model_tags where name = ?"
ALIASES_SQL = "select alias, version from registered_model_aliases where name = ?"


def to_sqlite_uri(path: Path) -> str:
    """Return the SQLAlchemy URI of the SQLite file at path."""
    return "sqlite:///" + path.as_posix().replace("%", "%25").replace("?", "%3F")


def parse_sqlite_uri(uri: str) -> Path | None:
    """Return the absolute path in a SQLite URI, or None for any other URI."""
    scheme, _, path = uri.partition(":///")
    return Path(unquote(path.partition("?")[0])).resolve() if scheme == "sqlite" else None


def get_tracking_uri(store: Store) -> str:
    """Return MLFLOW_TRACKING_URI, or else the URI of the store's database."""
    return os.environ.get("MLFLOW_TRACKING_URI") or to_sqlite_uri(store.root / DATABASE_FILE)


def get_registry_uri(store: Store) -> str:
    """Return MLFLOW_REGISTRY_URI, or else the store's tracking URI."""
    return os.environ.get("MLFLOW_REGISTRY_URI") or get_tracking_uri(store)


def is_in_use(store: Store) -> bool:
    """Return whether both runs and versions are recorded in the store's own database."""
    uris = get_tracking_uri(store), get_registry_uri(store)
    return all(parse_sqlite_uri(uri) == store.root / DATABASE_FILE for uri in uris)


def read_storage_location(store: Store, name: str, reference: str) -> str:
    """Return the URI that the database records for a version number or alias of the model `name`."""
    require_database(store)
    try:
        with closing(connect_read_only(store.root / DATABASE_FILE)) as connection:
            connection.execute("begin")
            locations = dict(connection.execute(LOCATIONS_SQL, [name]))
            aliases = dict(connection.execute(ALIASES_SQL, [name]))
            model_names = [row[0] for row in connection.execute("select name from registered_models")]
    except sqlite3.Error as error:
        raise store.build_error(f"read {store.root / DATABASE_FILE}", error) from error
    number = resolve_version_number(name, reference, locations, aliases, lambda: model_names)
    return str(locations[number])


def read_model_tags(store: Store, name: str) -> dict[str, str]:
    """Return the tags of the registered model `name`, which are empty if there is no such model."""
    path = store.root / DATABASE_FILE
    if not path.exists():
        return {}
    try:
        with closing(connect_read_only(path)) as connection:
            return dict(connection.execute(TAGS_SQL, [name]))
    except sqlite3.Error as error:
        raise store.build_error(f"read {path}", error) from error


def resolve_version_number(
    name: str,
    reference: str,
    numbers: Collection[int],
    aliases: Mapping[str, int],
    list_model_names: Callable[[], list[str]],
) -> int:
    """Return the number of the version that reference stands for.

    Args:
        name: The model's name.
        reference: A version number, an alias or "latest".
        numbers: The model's version numbers.
        aliases: The version number of each alias.
        list_model_names: Returns the names of all registered models, for the error message.

    Raises:
        ArtifactError: If there is no such version or model.
    """
    numbers_by_reference = {str(number): number for number in numbers} | dict(aliases)
    numbers_by_reference["latest"] = max(numbers, default=0)
    number = numbers_by_reference.get(reference, 0)
    if number in numbers:
        return number
    model_names = [name] if numbers else list_model_names()
    if name in model_names:
        raise ArtifactError(
            f"{reference!r} is neither a version or alias of the model {name!r} nor a model directory. "
            "`trailvec versions` lists the versions."
        )
    flags = " or ".join(f"--name {other_name}" for other_name in model_names[:_MAX_SUGGESTED_NAMES])
    suggestion = f", or choose {flags}" if flags else ""
    raise ArtifactError(f"No model is named {name!r}. Train one{suggestion}.")


def require_database(store: Store) -> None:
    """Raise ArtifactError unless the store has a database."""
    if not (store.root / DATABASE_FILE).exists():
        raise ArtifactError(
            f"There are no models in {store.root}. Run `trailvec train LOG` or `trailvec demo` first, "
            "or name another store with --store."
        )


def connect_read_only(path: Path) -> sqlite3.Connection:
    """Return an autocommit connection that rejects writes to the SQLite file at path."""
    # With mode=ro, SQLite could not roll back the journal that a killed writer left.
    connection = sqlite3.connect(path, timeout=60, isolation_level=None)
    connection.execute("pragma query_only = true")
    return connection
