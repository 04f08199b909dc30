"""Follow the unavailable items, also in a process that starts while the state store is down."""

import hashlib
from contextlib import suppress
from pathlib import Path

import orjson

from trailvec.errors import StoreError
from trailvec.state.store import StateStore
from trailvec.utils.filesystem import get_user_cache_directory, write_atomically

_UNREAD_DIGEST = b""
"""Differs from every digest, and from the None of a state store that has no set."""


class StockTracker:
    """The last known unavailable items. Those of a Redis server are also cached in a local file.

    The file is in the user's cache directory, because a server's store may be read-only.

    Args:
        state: The state store, which is read at once.

    Attributes:
        unavailable_ids: The last set that was read. It is replaced, never modified.
        startup_error: Why the first read failed, so that the cached set was used, or None.
    """

    def __init__(self, state: StateStore) -> None:
        self.unavailable_ids: frozenset[str] = frozenset()
        self.startup_error: StoreError | None = None
        self._state = state
        self._digest: bytes | None = _UNREAD_DIGEST
        self._cache_path = _get_cache_path(state.url) if state.url else None
        try:
            self.refresh_ids()
        except StoreError as error:
            self.unavailable_ids, self.startup_error = self._read_cache(), error

    def refresh_ids(self) -> None:
        """Read the set if it has changed, or raise StoreError and keep the last one."""
        if self._state.fetch_unavailable_digest() != self._digest:
            self._digest, self.unavailable_ids = self._state.fetch_unavailable_with_digest()
            self._write_cache()

    def _read_cache(self) -> frozenset[str]:
        """Return the cached set, which is empty on a machine that has never reached the state store."""
        if self._cache_path:
            with suppress(OSError, ValueError):
                return frozenset(orjson.loads(self._cache_path.read_bytes()))
        return frozenset()

    def _write_cache(self) -> None:
        """Replace the cached set. If that fails, as on a full disk, the outdated one is deleted."""
        if self._cache_path is None:
            return
        try:
            with write_atomically(self._cache_path, durable=False, private=True) as temporary_path:
                temporary_path.write_bytes(orjson.dumps(list(self.unavailable_ids)))
        except StoreError:
            with suppress(OSError):
                self._cache_path.unlink()


def _get_cache_path(state_url: str) -> Path:
    return get_user_cache_directory() / f"unavailable-{hashlib.sha256(state_url.encode()).hexdigest()}.json"
