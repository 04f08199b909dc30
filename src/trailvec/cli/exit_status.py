"""The exit statuses of commands."""

from collections.abc import Collection

EXIT_NOT_REPRODUCED = 1
EXIT_FAILED = 2
EXIT_REJECTED = 3
EXIT_DELIVERY_FAILED = 4
"""The command took effect in the store, so it must not be retried, but an export or the webhook failed."""
EXIT_INTERRUPTED = 130


def get_exit_status(run_statuses: Collection[str] = (), *, delivery_errors: Collection[str]) -> int:
    """Return the most severe exit status that applies, or 0.

    Args:
        run_statuses: The `status` of each run that the command started.
        delivery_errors: A message for each export or webhook request that failed.
    """
    if "failed" in run_statuses:
        return EXIT_FAILED
    if "rejected" in run_statuses:
        return EXIT_REJECTED
    return EXIT_DELIVERY_FAILED if delivery_errors else 0
