"""The candidate source of recently popular items, which does not depend on the query."""

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import register_source
from trailvec.ranking.memoization import memoize
from trailvec.ranking.tables import RankingTables


@register_source("best_sellers", 20, required_arrays=("sales_medium",), query_types=("session", "basket"))
def find_popular_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, at most size], the items with the highest time-decayed count of target events."""
    return _select_popular_items(batch.tables, size)[None].repeat(len(batch.queries), axis=0)


@memoize
def _select_popular_items(tables: RankingTables, size: int) -> IntArray:
    # The copy frees the rest of the sorted array.
    return np.argsort(-tables.arrays["sales_medium"], kind="stable")[:size].copy()
