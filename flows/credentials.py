"""The credentials of a store's own Prefect server.

Every local user can connect to a loopback port, and a deployment runs code as the scheduler's user. A run's
temporary server shares the scheduler's database, so it requires the same credentials.
"""

import secrets
from pathlib import Path

from trailvec.utils.filesystem import write_atomically
from trailvec.utils.store import Store


def get_auth_path(store: Store) -> Path:
    """Return the owner-only file that holds the store's auth string."""
    return store.root / "prefect" / "auth"


def ensure_auth_string(store: Store) -> str:
    """Return the store's auth string, in Prefect's form USER:PASSWORD. It is created on first use."""
    auth_path = get_auth_path(store)
    with store.acquire_lock("prefect-auth"):
        if not auth_path.exists():
            with write_atomically(auth_path, private=True) as temporary_path:
                temporary_path.write_text(f"trailvec:{secrets.token_urlsafe()}\n")
        return auth_path.read_text().strip()
