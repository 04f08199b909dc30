"""What the counters of item pairs share: a budget of entries for each item's row, and parallel ranges."""

from collections.abc import Callable

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels.workers import map_ranges

# Each range of items allocates accumulators for all items, so there are few ranges.
_RANGE_COUNT = 64
_MIN_RANGE_ITEMS = 256


def compute_row_capacities(requested: FloatArray, max_total: int, min_capacity: int) -> IntArray:
    """Return the maximum number of entries in each item's row, as int64 [items].

    Args:
        requested: [items]. The capacities before the budget is applied.
        max_total: If the requests sum to more, all are scaled down in proportion.
        min_capacity: A floor that is applied after scaling.
    """
    scale = min(1, max_total / max(float(requested.sum()), 1))
    capacities: IntArray = np.maximum(requested * scale, min_capacity).astype(np.int64)
    return capacities


def map_item_ranges[Result](
    function: Callable[[int, int], Result], item_count: int, thread_count: int
) -> list[Result]:
    """Return `function(start, stop)` for ranges that cover `item_count` items, on `thread_count` threads."""
    return map_ranges(function, item_count, max(_MIN_RANGE_ITEMS, item_count // _RANGE_COUNT), thread_count)
