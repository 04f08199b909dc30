"""The candidate source of a category's recent best sellers at a price close to that of the last item."""

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import register_source
from trailvec.ranking.categories import (
    CATEGORY_ARRAYS,
    PRICE_GAP_WEIGHT,
    UNKNOWN_PRICE_GAP,
    CategoryTable,
    get_category_table,
)
from trailvec.ranking.kernels import push_top_k
from trailvec.utils.jit import compile_kernel

MAX_SCANNED_ITEMS = 1000
"""Only this many of a category's best sellers are compared by price."""


@register_source("same_category", 60, required_arrays=CATEGORY_ARRAYS, query_types=("session",))
def find_category_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, size], the items of the last item's category with the highest affinity to it."""
    return _select_category_items(get_category_table(batch.tables), batch.queries.items.last_values, size)


@compile_kernel
def _select_category_items(table: CategoryTable, last_items: IntArray, size: int) -> IntArray:
    """Return int32 [query, size], unsorted and padded with -1, for one item index per query."""
    best_items = np.full((len(last_items), size), -1, np.int32)
    for query, last_item in enumerate(last_items):
        category = table.codes[last_item]
        if category < 0:
            continue
        start = table.member_offsets[category]
        stop = min(table.member_offsets[category + 1], start + MAX_SCANNED_ITEMS)
        heap_items, heap_scores = best_items[query], np.full(size, -np.inf, np.float32)
        for item in table.members[start:stop]:
            if table.log_sales_fractions[item] < heap_scores[0]:  # No later item can score higher.
                break
            gap = abs(table.log_prices[item] - table.log_prices[last_item])
            penalty = PRICE_GAP_WEIGHT * (UNKNOWN_PRICE_GAP if np.isnan(gap) else gap)
            push_top_k(heap_items, heap_scores, item, table.log_sales_fractions[item] - penalty)
    return best_items
