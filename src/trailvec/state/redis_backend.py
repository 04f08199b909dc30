"""The backend for several machines: a Redis or Valkey server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import redis

from trailvec.errors import SettingsError, StoreError
from trailvec.state.backend import TIMEOUT_SECONDS, Change, Values
from trailvec.utils.redaction import redact_urls

KEY_PREFIX = "trailvec:"
"""Separates trailvec's keys from other applications' keys in the same database."""


class RedisBackend:
    """A `KeyValueBackend` that connects on first use, and again after a failure.

    Args:
        url: A redis://, rediss:// or unix:// URL.
    """

    is_local = False
    batch_size = 250  # WATCH takes time quadratic in the number of keys.

    def __init__(self, url: str) -> None:
        self._redacted_url = redact_urls(url)
        try:
            self._client = redis.Redis.from_url(
                url, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS, protocol=2
            )
            # This opens no socket, but it rejects an unknown parameter of the URL.
            self._client.connection_pool.make_connection()
        except ValueError, TypeError:
            raise SettingsError(
                f"Cannot read state_url={self._redacted_url}. Write it as redis://:PASSWORD@HOST:6379/0."
            ) from None

    def read_values(self, keys: Sequence[str]) -> Values:
        """See `KeyValueBackend`."""
        with self._translate_errors():
            return cast(Values, self._client.mget(_add_prefix(keys)))

    def update_values[T](
        self, keys: Sequence[str], compute_changes: Callable[[Values], tuple[list[Change], T]]
    ) -> T:
        """See `KeyValueBackend`. The transaction is optimistic: it restarts if one of keys changes."""
        prefixed_keys = _add_prefix(keys)

        def queue_changes(pipeline: Any) -> Any:
            changes, result = compute_changes(pipeline.mget(prefixed_keys))
            pipeline.multi()
            for key, value, expiry_time in changes:
                if value is None:
                    pipeline.delete(KEY_PREFIX + key)
                else:
                    pipeline.set(KEY_PREFIX + key, value, pxat=expiry_time and expiry_time // 1000)
            return result

        with self._translate_errors():
            return cast(T, self._client.transaction(queue_changes, *prefixed_keys, value_from_callable=True))

    def delete_expired(self) -> None:
        """Do nothing: the server deletes expired keys itself."""

    def purge_deleted(self) -> None:
        """Do nothing: the server's operator controls its snapshots and its append-only file."""

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            # Other errors quote the failed command, whose key holds a user id.
            is_safe = isinstance(error, redis.ConnectionError | redis.TimeoutError)
            cause = str(error).rstrip(".") if is_safe else type(error).__name__
            raise StoreError(
                f"Cannot use the state store {self._redacted_url}: {cause}. Check the server and state_url."
            ) from None


def _add_prefix(keys: Sequence[str]) -> list[str]:
    return [KEY_PREFIX + key for key in keys]
