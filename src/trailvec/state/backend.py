"""The key-value interface under the state store."""

from collections.abc import Callable, Sequence
from typing import Protocol

type Values = list[bytes | None]
"""The value of each requested key, or None where the key is absent."""
type Change = tuple[str, bytes | None, int | None]
"""A key, its new value or None to delete it, and its expiry time in microseconds since 1970 UTC or None."""

TIMEOUT_SECONDS = 10
"""How long an operation waits for a lock or a server."""


class KeyValueBackend(Protocol):
    """A durable map from text to bytes, which threads and processes share.

    Every method raises StoreError if the backend fails. No message holds a key, since keys hold user ids.

    Attributes:
        is_local: Whether a read never waits for a lock or the network, so that an event loop may call it.
        batch_size: The number of users in one transaction of an import.
    """

    is_local: bool
    batch_size: int

    def read_values(self, keys: Sequence[str]) -> Values:
        """Return the values of at least one key, from one consistent state. Some may have expired."""
        ...

    def update_values[T](
        self, keys: Sequence[str], compute_changes: Callable[[Values], tuple[list[Change], T]]
    ) -> T:
        """Read keys and apply changes in one serializable transaction, and return the function's result.

        Args:
            keys: The keys on which the changes depend. There is at least one.
            compute_changes: Returns the changes and a result. It is called again after a conflict.
        """
        ...

    def delete_expired(self) -> None:
        """Delete the keys whose expiry time has passed."""
        ...

    def purge_deleted(self) -> None:
        """Remove the copies of deleted values from the files that this process controls."""
        ...
