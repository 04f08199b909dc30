"""In-memory DuckDB databases that are reused, since starting one takes longer than a small log's queries."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trailvec.sql import DuckDBConnection, connect_duckdb

MAX_REUSE_SECONDS = 1.0
"""After more CPU time than this, a database is closed to return its memory. A new one takes 0.05 seconds."""

_idle_databases: defaultdict[int, list[DuckDBConnection]] = defaultdict(list)
"""By process id, since a forked process cannot use its parent's."""


@contextmanager
def borrow_duckdb(
    memory_limit: int, spill_directory: Path, disabled_optimizers: str = ""
) -> Iterator[DuckDBConnection]:
    """Yield a connection to a single-threaded database that nothing else uses during the block.

    The block must change no global setting, and create only temporary objects.

    Args:
        memory_limit: DuckDB's memory limit in bytes.
        spill_directory: Where to spill data that exceeds memory_limit. It must not exist yet.
        disabled_optimizers: The comma-separated names of the optimizers to turn off.
    """
    idle_databases = _idle_databases[os.getpid()]
    try:
        database = idle_databases.pop()
    except IndexError:
        database = connect_duckdb()
    start_time, is_reusable = time.process_time(), False
    try:
        database.execute("set memory_limit = $1", [f"{memory_limit}B"])
        database.execute("set temp_directory = $1", [str(spill_directory)])
        database.execute("set disabled_optimizers = $1", [disabled_optimizers])
        with database.cursor() as connection:
            yield connection
        # A database that has spilled cannot change its directory.
        is_reusable = time.process_time() - start_time <= MAX_REUSE_SECONDS and not spill_directory.exists()
    finally:
        if is_reusable:
            idle_databases.append(database)
        else:
            database.close()
