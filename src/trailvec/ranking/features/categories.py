"""Features of a candidate's category, brand and price, relative to those of its session's items."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.categories import CATEGORY_ARRAYS, UNKNOWN_PRICE_GAP, CategoryTable, get_category_table
from trailvec.ranking.features import register_features
from trailvec.utils.jit import compile_kernel

_FEATURE_NAMES = (
    "category_last",
    "category_mean",
    "brand_last",
    "brand_mean",
    "price_step_last",
    "price_gap_last",
    "price_gap_mean",
    "category_transition",
    "category_sales",
)
(
    _SAME_CATEGORY,
    _MEAN_CATEGORY,
    _SAME_BRAND,
    _MEAN_BRAND,
    _PRICE_STEP,
    _PRICE_GAP,
    _MEAN_PRICE_GAP,
    _TRANSITION,
    _SALES,
) = range(len(_FEATURE_NAMES))
_MAX_COMPARED_EVENTS = 8
"""A candidate is compared with the items of this many of the query's last events."""
_MIN_TRANSITION_FRACTION = 1e-3
_PRICE_GAP_OFFSET = 0.1
"""Added to a gap before its logarithm is taken. Prices within about 10% are then equally close."""


@register_features(*_FEATURE_NAMES, required_arrays=CATEGORY_ARRAYS, query_types=("session",))
def compute_category_features(candidate_set: CandidateSet) -> FloatArray:
    """Return a candidate's comparisons with the query's last item, and their weighted means over its events.

    category_last, category_mean, brand_last, brand_mean: Whether the two have the same category or brand.
    price_step_last: The log of the candidate's price over the item's, or 0 if either is unknown.
    price_gap_last, price_gap_mean: The absolute value of that, on a logarithmic scale.
    category_transition: The log of the fraction of events after the last item's category that had its own.
    category_sales: The log of its fraction of its category's recent sales.
    """
    batch, candidates = candidate_set.batch, candidate_set.candidates
    table, items = get_category_table(batch.tables), batch.queries.items
    return _compare_with_session(
        table, items.values, items.offsets, batch.event_weights, candidates.values, candidates.offsets
    )


@compile_kernel
def _compare_with_session(
    table: CategoryTable,
    query_items: IntArray,
    query_offsets: IntArray,
    event_weights: FloatArray,
    candidates: IntArray,
    candidate_offsets: IntArray,
) -> FloatArray:
    """Return the features of `compute_category_features`."""
    codes, brands, log_prices = table.codes, table.brands, table.log_prices
    features = np.zeros((len(_FEATURE_NAMES), len(candidates)), np.float32)
    for query in range(len(query_offsets) - 1):
        stop = query_offsets[query + 1]
        start = max(query_offsets[query], stop - _MAX_COMPARED_EVENTS)
        total_weight = event_weights[start:stop].sum()
        last_code = codes[query_items[stop - 1]]
        first_pair = np.searchsorted(table.pair_keys, last_code << 32)
        pair_keys = table.pair_keys[first_pair : np.searchsorted(table.pair_keys, last_code + 1 << 32) + 1]
        for position in range(candidate_offsets[query], candidate_offsets[query + 1]):
            candidate = candidates[position]
            values = features[:, position]
            for event in range(start, stop):  # The last event's comparisons overwrite the others'.
                item, weight = query_items[event], event_weights[event] / total_weight
                step = log_prices[candidate] - log_prices[item]
                values[_SAME_CATEGORY] = codes[item] >= 0 and codes[item] == codes[candidate]
                values[_SAME_BRAND] = brands[item] >= 0 and brands[item] == brands[candidate]
                values[_PRICE_STEP] = 0 if np.isnan(step) else step
                values[_PRICE_GAP] = UNKNOWN_PRICE_GAP if np.isnan(step) else abs(step)
                values[_MEAN_CATEGORY] += weight * values[_SAME_CATEGORY]
                values[_MEAN_BRAND] += weight * values[_SAME_BRAND]
                values[_MEAN_PRICE_GAP] += weight * values[_PRICE_GAP]
            pair_key = last_code << 32 | codes[candidate]
            pair = np.searchsorted(pair_keys, pair_key)
            if pair_keys[pair] == pair_key:
                values[_TRANSITION] = table.pair_fractions[first_pair + pair]
            values[_SALES] = table.log_sales_fractions[candidate]
    for row, offset in (
        (_PRICE_GAP, _PRICE_GAP_OFFSET),
        (_MEAN_PRICE_GAP, _PRICE_GAP_OFFSET),
        (_TRANSITION, _MIN_TRANSITION_FRACTION),
    ):
        for position in range(len(candidates)):
            features[row, position] = np.log(np.float32(features[row, position] + offset))
    return features
