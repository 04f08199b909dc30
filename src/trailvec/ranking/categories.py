"""The items' categories, brands and prices at the time of training, with each category's recent sales."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, compute_offsets
from trailvec.ranking.memoization import memoize
from trailvec.ranking.tables import RankingTables

CATEGORY_ARRAYS = ("category_codes",)
"""A new ranker uses the category source and features only if its model has these."""
UNKNOWN_PRICE_GAP = 0.5
"""The absolute difference of log prices that is assumed if either is unknown."""
PRICE_GAP_WEIGHT = 2.0
"""An item's affinity is the log of its fraction of its category's sales, less this times the price gap."""
_LIFETIME_SALES_WEIGHT = 0.02
"""The weight of all-time sales beside recent ones, which orders the items that have not sold lately."""
_MIN_SALES = 1e-3


class CategoryTable(NamedTuple):
    """Every array but the last four has one element for each item. An unknown code is -1.

    Attributes:
        codes: int64. The category.
        brands: int64.
        log_prices: float32, or NaN.
        log_sales_fractions: float32. The log of the item's fraction of its category's recent sales.
        member_offsets: [category + 1]. Each category's range in `members`.
        members: The learned items that have a category, by category and then by descending recent sales.
        pair_keys: Ascending, `first category << 32 | second category`. The last exceeds all real keys.
        pair_fractions: float32 [pair]. The second's fraction of the events that follow the first.
    """

    codes: IntArray
    brands: IntArray
    log_prices: FloatArray
    log_sales_fractions: FloatArray
    member_offsets: IntArray
    members: IntArray
    pair_keys: IntArray
    pair_fractions: FloatArray


@memoize
def get_category_table(tables: RankingTables) -> CategoryTable:
    """Return the table of `tables`. After an update without a category column, every code is unknown."""
    arrays, learned_count = tables.arrays, len(tables.counts)
    codes, brands = np.full((2, len(tables)), -1)
    prices = np.zeros(len(tables), np.float32)
    codes[:learned_count] = arrays.get("category_codes", -1)
    brands[:learned_count] = arrays.get("category_brands", -1)
    prices[:learned_count] = arrays.get("category_prices", 0)
    log_prices = np.log(np.where(prices > 0, prices, np.nan))
    sales = tables.get_item_values("sales_medium") + _MIN_SALES
    sales += _LIFETIME_SALES_WEIGHT * tables.get_item_values("sales_ever")
    category_sales = np.bincount(codes + 1, sales)[codes + 1]
    members = np.lexsort((-sales, codes))[np.count_nonzero(codes < 0) :]
    if tables.inferred_count and tables.content is not None:
        # This comes last, so that an inferred item is no member of its category and adds no sales to it.
        product_types = tables.content.product_types
        codes[learned_count:] = _translate_codes(product_types.category_codes, codes[:learned_count])
        log_prices[learned_count:] = product_types.log_prices[learned_count:]
    return CategoryTable(
        codes=codes,
        brands=brands,
        log_prices=log_prices,
        log_sales_fractions=np.log(sales / category_sales).astype(np.float32),
        member_offsets=compute_offsets(np.bincount(codes[members])),
        members=members,
        pair_keys=np.append(arrays.get("category_pair_keys", np.empty(0, np.int64)), np.iinfo(np.int64).max),
        pair_fractions=np.append(arrays.get("category_pair_fractions", ()), 0).astype(np.float32),
    )


def _translate_codes(catalog_codes: IntArray, stored_codes: IntArray) -> IntArray:
    """Return [inferred item], the stored code of the most frequent learned item of its category, or -1.

    Args:
        catalog_codes: [item]. The categories in the current catalogue, which numbers them differently.
        stored_codes: [learned item]. The categories at the time of training.
    """
    learned_count = len(stored_codes)
    categories, first_items = np.unique(catalog_codes[:learned_count], return_index=True)
    translation = np.full(catalog_codes.max() + 2, -1)
    translation[categories] = stored_codes[first_items]
    translation[-1] = -1
    return translation[catalog_codes[learned_count:]]
