"""A store's Prefect server: `python -m trailvec.flows.server STORE PORT full|ephemeral`.

It prints its API's URL, and exits when its stdin closes. The operating system closes that pipe however the
parent process dies, so the server is never orphaned.
"""

import asyncio
import gc
import os
import shutil
import socket
import sqlite3
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trailvec.utils.filesystem import get_user_cache_directory
from trailvec.utils.import_policy import install_import_policy
from trailvec.utils.store import Store

SHUTDOWN_TIMEOUT_SECONDS = 10
"""How long a graceful shutdown may take before the process exits regardless."""
_STARTUP_POLL_SECONDS = 0.02
_FLOW_ROUTER_PREFIXES = ("", "/admin", "/csrf-token", "/events", "/logs", "/flows", "/flow_runs")
"""The routers that every flow run calls."""


def main(store: Store, port: int, is_full: bool) -> None:
    """Serve on the loopback interface until stdin closes, and then exit the process.

    Args:
        store: The store whose `prefect/` directory holds the database.
        port: The port to listen on, or 0 for any free port.
        is_full: Whether to run the UI and the scheduler too.
    """
    gc.disable()  # Importing creates little garbage, and collecting during it doubles the startup time.
    install_import_policy()
    server_future: Future[Any] = Future()
    threading.Thread(target=_stop_when_stdin_closes, args=[server_future], daemon=True).start()
    listener = socket.create_server(("127.0.0.1", port))
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    home_directory = store.ensure_directory("prefect")
    os.environ.update(_build_environment(home_directory, origin, is_full))

    # Prefect reads its settings from the environment when it is imported.
    import uvicorn
    from prefect.server.api import server as prefect_server

    with store.acquire_lock("prefect"):
        _migrate_database(home_directory / "prefect.db")
    # FastAPI builds a router's models when a request first reaches it, which takes a second for all of them.
    routers = sorted(
        prefect_server.API_ROUTERS, key=lambda router: router.prefix not in _FLOW_ROUTER_PREFIXES
    )
    prefect_server.API_ROUTERS = tuple(routers)  # type: ignore[assignment]
    app = prefect_server.create_app(ephemeral=not is_full)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    server_future.set_result(server)
    gc.freeze()
    gc.enable()
    threading.Thread(target=_print_url_when_started, args=[server, f"{origin}/api"], daemon=True).start()
    server.run([listener])
    os._exit(0)  # Finalizing the interpreter would keep the parent waiting for another second.


def _build_environment(home_directory: Path, origin: str, is_full: bool) -> dict[str, str]:
    """Return the environment variables that configure the server."""
    database_path = (home_directory / "prefect.db").as_posix().replace("%", "%25").replace("?", "%3F")
    variables = {
        "PREFECT_HOME": str(home_directory),
        "PREFECT_API_URL": f"{origin}/api",
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database_path}",
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home_directory / "ui"),
        # By default any web page may call the API, through which a deployment can run code.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    if not is_full:  # Blocks, such as those that send an automation's alerts, are only set up in the UI.
        variables["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
        variables["PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION"] = "false"
        if not _has_automations(home_directory / "prefect.db"):  # Their services take a second to start.
            variables["PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED"] = "false"
    return variables


def _has_automations(database_path: Path) -> bool:
    """Return whether the database defines an automation. A locked or corrupt one is assumed to."""
    if not database_path.exists():
        return False
    try:
        with closing(sqlite3.connect(database_path)) as connection:
            return connection.execute("select 1 from automation").fetchone() is not None
    except sqlite3.Error:
        return True


def _migrate_database(database_path: Path) -> None:
    """Create or upgrade the database. Migrations take seconds, so a new store copies a cached empty one."""
    from prefect.server.database import provide_database_interface

    prefect_version = version("prefect")
    marker_path = database_path.with_name("migrated")
    is_new = not (database_path.exists() and marker_path.exists())
    if not is_new and marker_path.read_text() == prefect_version:
        return
    template_path = get_user_cache_directory() / f"prefect-{prefect_version}.db"
    if is_new:
        # A killed first start may have left a partial database and its journal.
        for partial_path in database_path.parent.glob(f"{database_path.name}*"):
            partial_path.unlink()
    if is_new and template_path.exists():
        shutil.copyfile(template_path, database_path)
    else:
        asyncio.run(provide_database_interface().create_db())
        if is_new:
            _save_template(database_path, template_path)
    marker_path.write_text(prefect_version)


def _save_template(database_path: Path, template_path: Path) -> None:
    """Cache a copy of the empty database. A failure only slows the next new store, so it is ignored."""
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(database_path)) as connection:
        temporary_path = template_path.with_name(f".{os.getpid()}.db")
        connection.execute("vacuum into ?", [str(temporary_path)])
        temporary_path.replace(template_path)


def _print_url_when_started(server: Any, api_url: str) -> None:
    while not server.started:
        time.sleep(_STARTUP_POLL_SECONDS)
    print(api_url, flush=True)


def _stop_when_stdin_closes(server_future: Future[Any]) -> None:
    """Wait for the end of stdin, shut down the server gracefully if it has started, and exit the process."""
    os.read(sys.stdin.fileno(), 1)
    if server_future.done() and server_future.result().started:
        server_future.result().should_exit = True
        time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main(Store(Path(sys.argv[1])), port=int(sys.argv[2]), is_full=sys.argv[3] == "full")
