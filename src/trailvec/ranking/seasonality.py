"""Detect the items whose evidence is old, because they sell far less now than they did over the whole log."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.memoization import memoize
from trailvec.ranking.tables import NamedArrays, RankingTables

MIN_IN_SEASON_RATIO = 0.4
"""An item is in season while its fraction of recent sales is at least this multiple of its overall one."""
_PRIOR_SALES = 0.4
"""Added to the recent and to the expected sales, so that a rare item is not out of season by chance."""
_PENALTY_WEIGHT = 4.0
"""The log odds that an item loses for each factor of e by which its ratio is below MIN_IN_SEASON_RATIO."""


def compute_season_penalties(tables: RankingTables, query_items: IntArray, items: IntArray) -> FloatArray:
    """Return the log odds to subtract from each of `items` in the list of the query item at its position.

    An item that is no further out of season than the query item loses nothing.
    """
    penalties = _get_item_penalties(tables)
    return np.maximum(penalties[items] - penalties[query_items], 0)


def compute_item_penalties(arrays: NamedArrays, item_count: int) -> FloatArray:
    """Return float32 [item], the penalty in log odds. It is 0 for inferred items, and in an untimed log."""
    penalties = np.zeros(item_count, np.float32)
    if "log_is_timed" in arrays:
        sales, recent_sales = arrays["sales_ever"], arrays["sales_medium"]
        expected_sales = sales * (recent_sales.sum() / max(sales.sum(), 1))
        ratios = (recent_sales + _PRIOR_SALES) / (expected_sales + _PRIOR_SALES)
        penalties[: len(sales)] = _PENALTY_WEIGHT * np.maximum(np.log(MIN_IN_SEASON_RATIO / ratios), 0)
    return penalties


@memoize
def _get_item_penalties(tables: RankingTables) -> FloatArray:
    return compute_item_penalties(tables.arrays, len(tables))
