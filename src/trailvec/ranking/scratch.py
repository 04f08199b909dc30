"""A per-thread array that kernels index by item, which is several times as fast as a hash table."""

import threading

import numpy as np

from trailvec.data.ragged import IntArray

_thread_state = threading.local()


def get_item_scratch(item_count: int) -> IntArray:
    """Return int32 [item_count] zeros, which a kernel may write if it restores them before it returns.

    The array is reused, because clearing a new one would dominate a single query of a large catalogue.
    """
    if len(getattr(_thread_state, "array", ())) <= item_count:
        _thread_state.array = np.zeros(item_count + 1, np.int32)
    scratch: IntArray = _thread_state.array[:item_count]
    return scratch
