"""Features of single items, the candidate or the query's last item, from their learned statistics."""

import numpy as np

from trailvec.data.ragged import FloatArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.features import register_features
from trailvec.ranking.memoization import memoize
from trailvec.ranking.tables import RankingTables

_STATIC_FEATURES = ("count", "repeat_rate", "session_length")
_RECENCY_FEATURES = ("trend_short", "trend_medium", "trend_long", "age", "idle")
_COLUMNS = (*_STATIC_FEATURES, *_RECENCY_FEATURES, "success_rate")
"""The columns of `_build_item_table`."""
_LAST_ITEM_COLUMNS = tuple(_COLUMNS.index(name) for name in ("count", "repeat_rate", "trend_medium"))
_TREND_PRIOR = 0.2
"""Target events that are added to the observed and the expected count, shrinking a trend towards 0."""


@register_features(*_STATIC_FEATURES, required_arrays=("sales_medium",))
def compute_item_statistics(candidate_set: CandidateSet) -> FloatArray:
    """Return a candidate's log event count, in-session repeat rate and mean log session length."""
    return _gather_candidate_columns(candidate_set)[: len(_STATIC_FEATURES)]


# Item queries omit these, because an item's neighbours would drift towards the currently popular items.
@register_features(
    *_COLUMNS[len(_STATIC_FEATURES) :],
    required_arrays=("sales_medium",),
    query_types=("session", "basket"),
    recency_names=_RECENCY_FEATURES,
)
def compute_item_trends(candidate_set: CandidateSet) -> FloatArray:
    """Return a candidate's trends and age, all as logarithms.

    trend_short, trend_medium, trend_long: Time-decayed target events over those expected at a constant rate.
    age, idle: The time since its first and its last event, as a fraction of the log's span.
    success_rate: The fraction of its events that are target events.
    """
    return _gather_candidate_columns(candidate_set)[len(_STATIC_FEATURES) :]


@register_features(
    "last_count",
    "last_repeat_rate",
    "last_trend",
    required_arrays=("sales_medium",),
    recency_names=("last_trend",),
)
def compute_last_item_statistics(candidate_set: CandidateSet) -> FloatArray:
    """Return `count`, `repeat_rate` and `trend_medium` of the last item of each candidate's query."""
    batch = candidate_set.batch
    last_item_rows = _build_item_table(batch.tables)[batch.queries.items.last_values]
    return last_item_rows[:, _LAST_ITEM_COLUMNS][candidate_set.query_indices].T


@memoize
def _gather_candidate_columns(candidate_set: CandidateSet) -> FloatArray:
    """Return float32 [column, candidate]."""
    return _build_item_table(candidate_set.batch.tables).take(candidate_set.candidates.values, axis=0).T


@memoize
def _build_item_table(tables: RankingTables) -> FloatArray:
    """Return float32 [item, column], so that one memory access fetches all of an item's statistics."""
    event_counts = tables.get_item_values(None)
    target_counts = tables.get_item_values("sales_ever")
    total_targets = max(tables.arrays["sales_ever"].sum(dtype=np.float64), 1)
    columns = {
        "count": np.log(event_counts),
        "success_rate": np.log((target_counts + 1) / (event_counts + 1)),
    }
    for name in ("repeat_rate", "session_length", "age", "idle"):
        columns[name] = tables.get_item_values(f"item_{name}")
    for horizon in ("short", "medium", "long"):
        observed = tables.get_item_values(f"sales_{horizon}")
        decayed_fraction = tables.arrays[f"sales_{horizon}"].sum(dtype=np.float64) / total_targets
        expected = target_counts * decayed_fraction
        columns[f"trend_{horizon}"] = np.log((observed + _TREND_PRIOR) / (expected + _TREND_PRIOR))
    return np.stack([columns[name] for name in _COLUMNS], axis=1, dtype=np.float32)
