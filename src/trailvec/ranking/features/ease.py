"""Features of a candidate's score under the linear item-to-item model, which is 0 outside its head."""

import numpy as np

from trailvec.data.ragged import FloatArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.ease import (
    EASE_ARRAY_NAMES,
    compute_history_scores,
    compute_session_scores,
    get_item_slots,
)
from trailvec.ranking.features import register_features
from trailvec.ranking.features.vectors import rank_within_queries

_SCORE_FEATURES = ("ease", "ease_relative", "ease_log")
_MIN_TOP_SCORE = 1e-6
"""Keeps the relative scores finite for a query with no head item."""
_LOG_SCALE = 20
"""`arcsinh(_LOG_SCALE * relative score)` is logarithmic above a twentieth of the highest score."""


@register_features(
    *_SCORE_FEATURES, "ease_rank", required_arrays=EASE_ARRAY_NAMES, query_types=("session", "basket")
)
def compute_session_ease_features(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return features of a candidate's score for a session or a basket.

    ease: The score.
    ease_relative: The score divided by the highest score of any item for the query.
    ease_log: That ratio on a logarithmic scale.
    ease_rank: The log of its rank by score among the query's candidates.
    """
    features = _compute_score_features(candidate_set, compute_session_scores(candidate_set.batch))
    log_ranks, _ = rank_within_queries(features[0], candidate_set.candidates.offsets)
    return [*features, log_ranks]


@register_features(
    *(f"history_{name}" for name in _SCORE_FEATURES),
    required_arrays=EASE_ARRAY_NAMES,
    query_types=("history",),
)
def compute_history_ease_features(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return the features of `compute_session_ease_features` for a user's history, except the rank.

    An audience scores one item for each user, so a history's features must not depend on other candidates.
    """
    return _compute_score_features(candidate_set, compute_history_scores(candidate_set.batch))


def _compute_score_features(candidate_set: CandidateSet, head_scores: FloatArray) -> list[FloatArray]:
    candidates, query_indices = candidate_set.candidates, candidate_set.query_indices
    scores = head_scores[query_indices, get_item_slots(candidate_set.batch.tables)[candidates.values]]
    relative_scores = scores / head_scores.max(axis=1, initial=_MIN_TOP_SCORE)[query_indices]
    return [scores, relative_scores, np.arcsinh(_LOG_SCALE * relative_scores)]
