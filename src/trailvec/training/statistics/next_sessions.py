"""Fit two estimates of the probability that a user's next session contains each item.

One is a ridge regression on the history's state, a decayed sum of item vectors. The other depends on the time
bin of the history's last session. Every step of every history is an example. The arrays are float32, and
their names start with `next_session_`:

    basis       [items, at most MAX_STATE_DIM]  the item vectors that are summed into a state
    slopes      [items, at most MAX_STATE_DIM]  the regression's coefficients
    intercepts  [items]
    shares      [items]             the baseline probability
    moments     [items]             the mean relative time of the item's sessions, from 0 to 1
    weights     [items]             the inverse variance of that time
    spread      [1]                 the standard deviation of the sessions' item-based time scores
    quantiles   [101]               the percentiles of their combined time scores
    by_stage    [items, time bins]  the probability after a session in each time bin
"""

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.ranking.history_profiles import STATE_DECAY
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.ranking.session_dating import (
    compute_time_bin_weights,
    estimate_time_from_items,
    estimate_time_from_position,
)
from trailvec.ranking.tables import NamedArrays
from trailvec.training.statistics import TrainingPeriod, register_learner
from trailvec.training.statistics.item_groups import collect_distinct_items, group_counted_sessions_by_user
from trailvec.utils.jit import compile_kernel

MAX_SESSIONS = 500_000
"""With more sessions, a strided sample of the users is used."""
MAX_STATE_DIM = 64
FULL_WEIGHT_SESSION_SIZE = 10
"""The items of a session with n items, if that is more, are targets with the weight sqrt(10 / n)."""
TIME_ESTIMATION_ITERATIONS = 6

_MIN_PROBABILITY = 1e-4
_TIME_BIN_PRIOR_SESSIONS = 30
"""A time bin's probabilities are smoothed with this many sessions at the baseline."""
# An item's times are smoothed towards the uniform distribution on [0, 1], with these total weights.
_MEAN_PRIOR_WEIGHT = 10
_SECOND_MOMENT_PRIOR_WEIGHT = 20
_MIN_TIME_VARIANCE = 0.005
# A session's weight in those means grows with the number of its user's other sessions.
_MIN_SESSION_WEIGHT = 0.1
_MAX_COUNTED_OTHER_SESSIONS = 10


@register_learner("next_sessions", for_all_tasks=False)
def fit_next_session_models(period: TrainingPeriod) -> NamedArrays:
    """Return the `next_session_*` arrays of `period`, or nothing if no user has two sessions."""
    histories = group_counted_sessions_by_user(period, include_anonymous=False)
    user_stride = 1 + len(histories.values) // MAX_SESSIONS
    histories = histories.take_rows(np.arange(0, len(histories), user_stride))
    # Each session's number within its history, from 1.
    session_numbers = np.arange(len(histories.values)) - histories.offsets[histories.row_indices] + 1
    next_sessions = np.flatnonzero(session_numbers > 1)
    if period.input_vectors is None or not len(next_sessions):
        return {}
    previous_sessions = next_sessions - 1

    sessions = collect_distinct_items(period, RaggedArray.from_singletons(histories.values))
    session_items = sparse.csr_array(
        (np.ones(len(sessions.values), np.float32), sessions.values, sessions.offsets),
        shape=(len(sessions), period.item_count),
    )
    session_items.sort_indices()  # So that the order within a basket changes no sum.
    sizes = np.maximum(sessions.lengths, 1).astype(np.float32)
    target_weights = np.minimum(1, np.sqrt(FULL_WEIGHT_SESSION_SIZE / sizes))
    targets = (sparse.diags_array(target_weights) @ session_items)[next_sessions].T  # [items, examples]
    baseline = targets.mean(axis=1) + _MIN_PROBABILITY

    # How BLAS splits a long sum among threads would change the last digits.
    with threadpool_limits(1, "blas"):
        basis = _project_to_principal_axes(period.input_vectors, period.sequences.counts)
        states = session_items @ basis / np.sqrt(sizes)[:, None]
        _accumulate_states(states, session_numbers)
        states = normalize_rows(states[previous_sessions])
        slopes, intercepts = _fit_ridge_regression(states, targets, baseline)
        history_lengths = histories.lengths[histories.row_indices]
        times, time_arrays = _estimate_session_times(session_items, session_numbers, history_lengths)

    bin_weights = compute_time_bin_weights(times[previous_sessions])
    bin_totals = targets @ bin_weights + _TIME_BIN_PRIOR_SESSIONS * baseline[:, None]
    arrays = {
        "basis": basis,
        "slopes": slopes,
        "intercepts": intercepts,
        "shares": baseline,
        **time_arrays,
        "by_stage": bin_totals / (bin_weights.sum(axis=0) + _TIME_BIN_PRIOR_SESSIONS),
    }
    return {f"next_session_{name}": np.asarray(array, np.float32) for name, array in arrays.items()}


def _project_to_principal_axes(input_vectors: FloatArray, counts: IntArray) -> FloatArray:
    """Return the count-weighted principal components of the normalized vectors."""
    vectors = normalize_rows(input_vectors)
    weights = (counts / counts.sum()).astype(np.float32)
    vectors -= weights @ vectors
    covariance = (vectors.T * weights) @ vectors
    components: FloatArray = vectors @ np.linalg.eigh(covariance).eigenvectors[:, -MAX_STATE_DIM:]
    return components


def _fit_ridge_regression(
    states: FloatArray, targets: sparse.csc_array, target_means: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each item's slopes and intercept. `states` [examples, dim] is centred in place."""
    mean_state = states.mean(axis=0)
    states -= mean_state
    gram = (states.T @ states).astype(np.float64)
    # The penalty is the mean eigenvalue.
    gram += (np.trace(gram) / len(gram) + 1e-6) * np.eye(len(gram))
    slopes = targets @ states @ np.linalg.inv(gram)
    return slopes, target_means - slopes @ mean_state


def _estimate_session_times(
    session_items: sparse.csr_array, session_numbers: IntArray, history_lengths: IntArray
) -> tuple[FloatArray, dict[str, FloatArray]]:
    """Estimate the sessions' times from their items, and the items' times from their sessions, in turn.

    Args:
        session_items: [sessions, items], with 1 where a session contains an item.
        session_numbers: [sessions]. Each session's number within its history, from 1.
        history_lengths: [sessions]. The number of sessions in that history.

    Returns:
        Each session's relative time from 0 to 1, and the stored arrays that estimate a new session's time.
    """
    times = session_numbers / (history_lengths + 1)
    session_weights = np.minimum(history_lengths - 1, _MAX_COUNTED_OTHER_SESSIONS) + _MIN_SESSION_WEIGHT
    item_masses = session_items.T @ session_weights
    for _ in range(TIME_ESTIMATION_ITERATIONS):
        time_sums = session_items.T @ (times * session_weights) + _MEAN_PRIOR_WEIGHT / 2
        square_sums = session_items.T @ (times**2 * session_weights) + _SECOND_MOMENT_PRIOR_WEIGHT / 3
        means = time_sums / (item_masses + _MEAN_PRIOR_WEIGHT)
        variances = square_sums / (item_masses + _SECOND_MOMENT_PRIOR_WEIGHT) - means**2
        precisions = 1 / np.maximum(variances, _MIN_TIME_VARIANCE)
        item_scores = estimate_time_from_items(
            session_items @ (precisions * (means - 0.5)), session_items @ precisions
        )
        spread = item_scores.std() + 1e-6
        scores = item_scores / spread + estimate_time_from_position(session_numbers, history_lengths)
        times = np.searchsorted(np.sort(scores), scores) / len(scores)
    return times, {
        "moments": means,
        "weights": precisions,
        "spread": np.array([spread]),
        "quantiles": np.quantile(scores, np.linspace(0, 1, 101)),
    }


@compile_kernel
def _accumulate_states(vectors: FloatArray, session_numbers: IntArray) -> None:
    """Turn each session's vector into the decayed sum over its history so far.

    Args:
        vectors: float32 [sessions, dim], history by history. Written.
        session_numbers: int64 [sessions]. Each session's number within its history, from 1.
    """
    for session in range(len(vectors)):
        if session_numbers[session] > 1:
            for column in range(vectors.shape[1]):
                vectors[session, column] += STATE_DECAY * vectors[session - 1, column]
