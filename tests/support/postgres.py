"""Fixtures for a PostgreSQL server on loopback, started once per test process."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from requirements import skip_or_fail
lazy import psycopg

from trailvec.utils.ports import find_free_port

_database_numbers = itertools.count(1)


def _find_bin_directory():
    """Return the directory of the server's executables, which Debian does not put on PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        skip_or_fail("PostgreSQL is not installed")
    return Path(initdb).parent


@pytest.fixture(scope="session")
def postgres_server():
    """The server's URL, without a database."""
    bin_directory = _find_bin_directory()
    port = find_free_port(0, 0)
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    # pytest's temporary directories have mode 700, which excludes that user.
    with tempfile.TemporaryDirectory(prefix="trailvec-postgres-") as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(program, *arguments):
            command = [bin_directory / program, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run_program(
            "initdb", "--username=trailvec", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"
        )
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories='' -c fsync=off"
        run_program("pg_ctl", "start", "--wait", "--log", f"{directory}/log", "-o", options)
        try:
            yield f"postgresql://trailvec@127.0.0.1:{port}"
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a new, empty database."""
    name = f"test_{next(_database_numbers)}"
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as connection:
        connection.execute(f"create database {name}")
    return f"{postgres_server}/{name}"
