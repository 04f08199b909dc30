"""The `trailvec` program: the CLI, with the optimizations that only the owner of a process may make."""

import atexit
import gc
import os
import sys
from contextlib import suppress

from trailvec.utils.environment import limit_garbage_collection
from trailvec.utils.import_policy import install_import_policy
lazy from trailvec.cli import main


def run_program() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    exit_status: int | None = None

    @atexit.register  # The handler that is registered first runs last.
    def skip_finalization() -> None:
        """Exit without freeing a million objects one by one, which takes longer than a query."""
        if exit_status is not None:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError):
                    stream.flush()
            os._exit(exit_status)

    install_import_policy()
    with limit_garbage_collection():
        exit_status = main()
        gc.freeze()  # Otherwise the restored thresholds would start a full collection.
    sys.exit(exit_status)


if __name__ == "__main__":
    run_program()
