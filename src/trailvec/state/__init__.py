"""The state store: users' histories, the unavailable items, and small records that all workers share.

`backend` defines the key-value interface that SQLite and Redis implement, and `store` builds every operation
on it once.
"""

from trailvec.state.store import StateStore

__all__ = ["StateStore"]
