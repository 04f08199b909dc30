"""The candidate source of a query's own items, to which users often return."""

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import register_source


@register_source("seen", 60, includes_seen=True)
def find_seen_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the items of the last events. A short query repeats its first item."""
    items = batch.queries.items
    steps_from_end = np.arange(min(size, int(items.lengths.max())))
    positions = np.maximum(items.offsets[1:, None] - 1 - steps_from_end, items.offsets[:-1, None])
    item_indices: IntArray = items.values[positions]
    return item_indices
