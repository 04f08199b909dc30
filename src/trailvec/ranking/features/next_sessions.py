"""Features that estimate the probability that a user's next session holds a candidate."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.features import register_features
from trailvec.ranking.history_profiles import STATE_DECAY, get_history_profiles
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.ranking.session_dating import (
    compute_time_bin_weights,
    estimate_time_from_items,
    estimate_time_from_position,
)

_REQUIRED_ARRAYS = ("next_session_shares",)


@register_features(
    "next_share", "next_share_lift", required_arrays=_REQUIRED_ARRAYS, query_types=("history",)
)
def compute_regression_estimates(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return the estimate of a ridge regression on the history's vector, and its lift over the base rate."""
    batch, candidates = candidate_set.batch, candidate_set.candidates.values
    profiles = get_history_profiles(batch)
    weights = profiles.sum_by_item(STATE_DECAY**profiles.sessions_from_end / np.sqrt(profiles.session_sizes))
    item_vectors = _take_rows(batch, "basis", profiles.items.values) * weights.astype(np.float32)[:, None]
    history_vectors = normalize_rows(np.add.reduceat(item_vectors, profiles.items.offsets[:-1]))
    slopes = _take_rows(batch, "slopes", candidates)
    estimates = np.einsum("ij,ij->i", history_vectors[candidate_set.query_indices], slopes)
    estimates += _take_rows(batch, "intercepts", candidates)
    return [estimates, estimates / _take_rows(batch, "shares", candidates)]


@register_features(
    "stage_share",
    "stage_lift",
    "moment",
    "item_moment",
    "moment_gap",
    required_arrays=_REQUIRED_ARRAYS,
    query_types=("history",),
)
def compute_time_bin_estimates(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return features of the relative time of the history's last session, from 0 to 1 over the log.

    stage_share: The fraction of next sessions that held the candidate after sessions of that time.
    stage_lift: That fraction divided by the base rate.
    moment: The relative time of the last session.
    item_moment: The mean relative time of the candidate's sessions.
    moment_gap: `item_moment - moment`.
    """
    batch, candidates = candidate_set.batch, candidate_set.candidates.values
    relative_times = _estimate_last_session_times(batch)
    bin_weights = compute_time_bin_weights(relative_times)[candidate_set.query_indices]
    estimates = np.einsum("ij,ij->i", bin_weights, _take_rows(batch, "by_stage", candidates))
    lifts = estimates / _take_rows(batch, "shares", candidates)
    query_times = relative_times[candidate_set.query_indices]
    item_times = _take_rows(batch, "moments", candidates)
    return [estimates, lifts, query_times, item_times, item_times - query_times]


def _estimate_last_session_times(batch: QueryBatch) -> FloatArray:
    """Return [query], the relative time of its last session, as a quantile of the training sessions."""
    profiles, arrays = get_history_profiles(batch), batch.tables.arrays
    items = profiles.items
    is_in_last_session = profiles.sum_by_item(profiles.sessions_from_end == 0)
    weights = _take_rows(batch, "weights", items.values) * is_in_last_session
    centred_times = _take_rows(batch, "moments", items.values) - 0.5
    weighted_time_sums = np.add.reduceat(weights * centred_times, items.offsets[:-1])
    weight_sums = np.add.reduceat(weights, items.offsets[:-1])
    estimates = estimate_time_from_items(weighted_time_sums, weight_sums) / arrays["next_session_spread"]
    estimates += estimate_time_from_position(profiles.session_counts, profiles.session_counts)
    quantiles = arrays["next_session_quantiles"]
    relative_times: FloatArray = np.interp(estimates, quantiles, np.linspace(0, 1, len(quantiles)))
    return relative_times


def _take_rows(batch: QueryBatch, name: str, item_indices: IntArray) -> FloatArray:
    """Return rows of the array `next_session_{name}`. An inferred item gets the rarest learned item's."""
    return batch.tables.arrays[f"next_session_{name}"].take(item_indices, axis=0, mode="clip")
