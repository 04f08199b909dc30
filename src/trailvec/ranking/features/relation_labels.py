"""The features of the relation rankers that are fitted on labels, and the scores of their counting baselines.

Counts enter as logarithms of fractions, which keep their meaning when the model is refitted on more events.
"""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.features import register_features
from trailvec.ranking.features.relations import compute_similarity_signals, count_query_pairs, get_query_items
from trailvec.ranking.memoization import memoize
from trailvec.ranking.product_types import compare_codes
from trailvec.ranking.relations import LABEL_MATRICES, has_label_counts, list_cooccurrence_matrices
from trailvec.ranking.sparse import SparseItemMatrix, sum_weighted_rows
from trailvec.ranking.tables import RankingTables
from trailvec.ranking.type_counts import get_type_counts

_SIGNALS = (
    *("user_overlap", "shared_context", "input_cosine", "event_lift", "purchase_lift"),
    *("type", "design", "words", "traits", "embedding", "price_gap"),
)
_PAIR_FEATURES = (
    *("same_type", "same_parent", "price_rise", "same_type_price_gap"),
    *("viewed_with", "viewed_with_fraction", "bought_with", "bought_by_user", "bought_instead"),
    *(
        "type_instead",
        "type_item_instead",
        "type_with",
        "type_item_with",
        "type_viewed_with",
        "type_item_viewed_with",
    ),
)
_ITEM_FEATURES = (
    "events",
    "purchases",
    "recent_purchases",
    "conversion",
    "sales_short",
    "sales_medium",
    "idle",
    "is_new",
)
FITTED_FEATURES = tuple(f"related_{name}" for name in (*_SIGNALS, *_PAIR_FEATURES, *_ITEM_FEATURES))
"""The stored names of the features."""

_MIN_FRACTION = 0.002
"""Added to a fraction so that its logarithm is finite."""
_PRIOR_PAIR_COUNT = 5
"""Added to the denominator of a fraction, so that one pair of a rare item or type is weak evidence."""
_PRIOR_CONVERSION_EVENTS = 20
"""An item's conversion rate is smoothed with this many events at the global rate."""
_PRIOR_RECENT_SALES = 0.1
_WRONG_TYPE_PENALTY = 30
"""Exceeds the range of a baseline's log counts."""
_TYPE_BACKOFF_WEIGHT, _POPULARITY_BACKOFF_WEIGHT = 0.5, 1e-4
"""In a baseline, the type's counts only order equal item counts, and popularity only equal type counts."""


@register_features(*FITTED_FEATURES, query_types=())
def compute_fitted_features(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return the similarity signals, the features of each pair, and those of the candidate alone."""
    signals = compute_similarity_signals(candidate_set)
    item_features = _get_item_features(candidate_set.batch.tables)[:, candidate_set.candidates.values]
    return [*(signals[name] for name in _SIGNALS), *_compute_pair_features(candidate_set), *item_features]


@register_features("substitute_count", query_types=())
def count_substitutes(candidate_set: CandidateSet) -> FloatArray:
    """Return the sessions that bought the candidate instead, or without labels those that hold both items.

    A candidate of another type comes last, since no case has one as its target.
    """
    if has_label_counts(candidate_set.batch.tables.arrays):
        name = LABEL_MATRICES["substitute"]
        counts = _lookup_counts(candidate_set, name)
    else:
        name, counts = "pairs", count_query_pairs(candidate_set)[0].observed
    scores = _back_off_counts(candidate_set, counts, name)
    return scores - _WRONG_TYPE_PENALTY * (_compare_types(candidate_set) < 0)


@register_features("complement_count", query_types=())
def count_complements(candidate_set: CandidateSet) -> FloatArray:
    """Return the sessions or users that bought both items. A candidate of the same type comes last."""
    arrays = candidate_set.batch.tables.arrays
    counts = count_query_pairs(candidate_set)[1].observed
    if has_label_counts(arrays):
        counts = np.maximum(counts, _lookup_counts(candidate_set, LABEL_MATRICES["complement"]))
    scores = _back_off_counts(candidate_set, counts, list_cooccurrence_matrices(arrays)[-1])
    return scores - _WRONG_TYPE_PENALTY * (_compare_types(candidate_set) > 0)


def _compute_pair_features(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return the values of _PAIR_FEATURES."""
    tables = candidate_set.batch.tables
    types = tables.product_types
    query_items, candidates = get_query_items(candidate_set), candidate_set.candidates.values
    is_same_type = types.mask_same_type(query_items, candidates)
    price_gaps = compute_similarity_signals(candidate_set)["price_gap"]
    event_counts, purchase_counts = count_query_pairs(candidate_set)
    query_event_counts = tables.get_item_values(None)[query_items]
    features = [
        is_same_type,
        compare_codes(types.parent_codes, query_items, candidates) > 0,
        price_gaps * (types.compute_price_gaps(query_items, candidates) > 0),
        price_gaps * is_same_type,
        np.log1p(event_counts.observed),
        _compute_log_fractions(event_counts.observed, query_event_counts),
        np.log1p(purchase_counts.observed),
        np.log1p(_lookup_counts(candidate_set, LABEL_MATRICES["complement"])),
        np.log1p(_lookup_counts(candidate_set, LABEL_MATRICES["substitute"])),
    ]
    query_types = types.codes[query_items]
    for name in (LABEL_MATRICES["substitute"], "bought", "pairs"):
        counts = get_type_counts(tables, name)
        totals = counts.totals[query_types]
        type_sums = counts.by_type.lookup_sums(query_types, types.codes[candidates])
        item_sums = counts.by_item.lookup_sums(query_types, candidates)
        features.append(_compute_log_fractions(type_sums, totals))
        features.append(_compute_log_fractions(item_sums, totals))
    return features


@memoize
def _get_item_features(tables: RankingTables) -> FloatArray:
    """Return float32 [_ITEM_FEATURES, item]. An inferred item has a median item's values."""
    events, purchases = tables.get_item_values(None), tables.get_item_values("purchases")
    prior_purchases = _PRIOR_CONVERSION_EVENTS * purchases.sum() / events.sum()
    recent_names = ("recent_purchases", "sales_short", "sales_medium")
    recent = [np.log(tables.get_item_values(name) + _PRIOR_RECENT_SALES) for name in recent_names]
    features = [
        np.log1p(events),
        np.log1p(purchases),
        recent[0],
        (purchases + prior_purchases) / (events + _PRIOR_CONVERSION_EVENTS),
        *recent[1:],
        tables.get_item_values("item_idle"),
        np.arange(len(tables)) >= len(tables.counts),
    ]
    return np.array(features, np.float32)


def _lookup_counts(candidate_set: CandidateSet, matrix_name: str) -> FloatArray:
    """Return [candidate], its value in the row of its query's item."""
    items, candidates = candidate_set.batch.queries.items, candidate_set.candidates
    matrix = SparseItemMatrix.from_named_arrays(candidate_set.batch.tables.arrays, matrix_name)
    weights = candidate_set.batch.event_weights
    return sum_weighted_rows(
        matrix, items.values, items.offsets, weights, candidates.values, candidates.offsets
    )


def _compute_log_fractions(counts: FloatArray, totals: FloatArray) -> FloatArray:
    log_fractions: FloatArray = np.log1p(counts / (totals + _PRIOR_PAIR_COUNT) / _MIN_FRACTION)
    return log_fractions


def _compare_types(candidate_set: CandidateSet) -> IntArray:
    """Return [candidate], 1 for its query item's type, -1 for another, or 0 if the types are unknown."""
    types = candidate_set.batch.tables.product_types
    signs = compare_codes(types.codes, get_query_items(candidate_set), candidate_set.candidates.values)
    return signs * types.has_types


def _back_off_counts(candidate_set: CandidateSet, counts: FloatArray, matrix_name: str) -> FloatArray:
    """Return the log of `counts` plus less than 1 for the counts of the query item's type and popularity."""
    tables, candidates = candidate_set.batch.tables, candidate_set.candidates.values
    query_types = tables.product_types.codes[get_query_items(candidate_set)]
    type_counts = get_type_counts(tables, matrix_name)
    item_sums = type_counts.by_item.lookup_sums(query_types, candidates)
    type_fractions = item_sums / (type_counts.totals[query_types] + 1)
    event_counts = tables.get_item_values(None)
    popularity = event_counts[candidates] / event_counts[0]
    scores: FloatArray = np.log(
        counts + _TYPE_BACKOFF_WEIGHT * type_fractions + _POPULARITY_BACKOFF_WEIGHT * popularity
    )
    return scores
