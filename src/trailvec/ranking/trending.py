"""The scores of recent best sellers, which `trending` lists and the fallback builds on."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.tables import NamedArrays

ALL_TIME_SALES = "sales_ever"
"""The learned array of each item's target events, without decay."""
_DEFAULT_DECAYED_SALES = "sales_medium"
_PRIOR_SALES = "sales_long"
_PRIOR_EVENTS_PER_ITEM = 0.25
"""Decayed counts are smoothed with this many events for each item, distributed as _PRIOR_SALES. A short
half-life leaves most items under one event, which is too few to order a category. On REES46, smoothing raised
the events that each category's top 5 held from 32.8% to 35.2%, and cost the overall top 20 nothing."""


def get_default_sales_name(arrays: NamedArrays) -> str:
    """Return the name of the sales array that applies unless validation selects another.

    Args:
        arrays: A model's learned arrays. Without times, the order of the sessions may not be chronological.
    """
    return _DEFAULT_DECAYED_SALES if "log_is_timed" in arrays else ALL_TIME_SALES


def compute_trending_scores(counts: IntArray, arrays: NamedArrays, sales_name: str | None) -> FloatArray:
    """Return float32 [item], each item's fraction of the time-decayed target events.

    Args:
        counts: [item], the number of events. It applies if the model stores no sales, as in format 1.
        arrays: The model's learned arrays, which cover learned items only.
        sales_name: The array of decayed counts that validation selected, or None for the default.
    """
    sales_name = sales_name or get_default_sales_name(arrays)
    sales = arrays.get(sales_name, counts).astype(np.float64)
    if sales_name != ALL_TIME_SALES and _PRIOR_SALES in arrays:
        sales += _PRIOR_EVENTS_PER_ITEM * len(sales) * _to_fractions(arrays[_PRIOR_SALES])
    scores = np.zeros(len(counts), np.float32)
    scores[: len(sales)] = _to_fractions(sales)
    return scores


def _to_fractions(sales: FloatArray) -> FloatArray:
    """Return `sales` divided by their sum. Without any target event, all are 0."""
    fractions: FloatArray = sales / (sales.sum(dtype=np.float64) or 1)
    return fractions
