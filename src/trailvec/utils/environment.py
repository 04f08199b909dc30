"""Environment variables and garbage collector settings for importing and running Prefect and MLflow."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from trailvec.utils.filesystem import get_user_cache_directory

NO_TELEMETRY_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
_LIBRARY_DEFAULTS = {
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's own defaults retry an unreachable server for four minutes.
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "4",
    # A pooled connection would keep using a database file that has been deleted or replaced.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Importing pandera would set this permanently, which disconnects a host program's Spark driver.
    "SPARK_LOCAL_IP": "127.0.0.1",
}


def use_library_environment() -> AbstractContextManager[None]:
    """Return a context that turns telemetry off and applies the library defaults that are not already set."""
    variables = {name: os.environ.get(name, value) for name, value in _LIBRARY_DEFAULTS.items()}
    variables |= NO_TELEMETRY_VARIABLES
    # Importing Prefect requires a home directory, which a container's user may lack.
    if not os.path.isdir(os.path.expanduser("~")):  # noqa: PTH111, PTH112
        variables["HOME"] = str(get_user_cache_directory())
    return patch_environment(variables)


def get_child_environment() -> dict[str, str]:
    """Return the environment for a Python child process that must import the same modules as this one."""
    python_path = os.pathsep.join(str(Path(path).absolute()) for path in sys.path if path)
    return os.environ | {"PYTHONPATH": python_path}


def disable_telemetry() -> None:
    """Turn telemetry off permanently, in a process that runs only trailvec, such as a Dask worker."""
    os.environ.update(NO_TELEMETRY_VARIABLES)


@contextmanager
def limit_garbage_collection() -> Iterator[None]:
    """Raise the garbage collector's thresholds for the block.

    Prefect and MLflow create about a million long-lived objects, and scanning them takes seconds.
    """
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(2_000_000, 20, 100)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)


@contextmanager
def patch_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set the given environment variables for the block, and restore their previous values afterwards."""
    changed_names = [name for name, value in variables.items() if os.environ.get(name) != value]
    previous_values = {name: os.environ.get(name) for name in changed_names}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
