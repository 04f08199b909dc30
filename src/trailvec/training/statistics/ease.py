"""Fit EASE (Steck, 2019): a ridge regression of each item on the other items of its session or user.

The weights follow from the inverse of the items' Gram matrix. That is cubic in the items, so only the head of
the catalogue takes part, and only each item's strongest weights are stored, as an `EaseModel`.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from threadpoolctl import threadpool_limits

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.errors import TrainingError
from trailvec.ranking.ease import EASE_ARRAY_NAMES, EaseModel
from trailvec.ranking.tables import NamedArrays
from trailvec.training.statistics import TrainingPeriod, register_learner
from trailvec.training.statistics.item_groups import (
    collect_distinct_items,
    group_counted_sessions_by_user,
    select_counted_sessions,
)
from trailvec.utils.jit import compile_kernel

MAX_HEAD_ITEMS = 4096
"""The matrix then takes 67 MB, and its inversion about 2 CPU seconds."""
HEAD_ITEMS_PER_SQRT_OCCURRENCE = 6
"""Limits the head of a small log, so that the inversion remains a small part of its run."""
HEAD_WEIGHT_FRACTION = 0.98
"""The weight that the head covers. On Online Retail that saves 70% of the time for 0.2 points."""
MAX_WEIGHTS_PER_ITEM = 400
"""On Online Retail, 500 do as well as all, and 250 lose 0.4 points on baskets of over 20 items."""
MAX_FITTED_EVENTS, MAX_COUNTED_PAIRS = 4_000_000, 300_000_000
"""Only the newest sessions are used, up to about this many events and this many pairs of head items."""
GROUP_SIZE_EXPONENT = 0.6
"""A group of n items weighs n ** -GROUP_SIZE_EXPONENT, since two items of a large group are less related."""
RELATIVE_RIDGE_PENALTY = 0.5
"""An item's penalty grows by this fraction of its weighted count, so that it keeps pace with a large log."""
_ROW_BATCH_SIZE = 256
"""Rows whose strongest weights are selected together."""


class _Hyperparameters(NamedTuple):
    """Values that were chosen on validation cases of Online Retail and Ta-Feng.

    Attributes:
        half_life: The age that halves an occurrence's weight, as a fraction of all occurrences.
        ridge_penalty: The constant part of the L2 penalty, in occurrences of mean weight.
    """

    half_life: float
    ridge_penalty: float


_SESSION_HYPERPARAMETERS = _Hyperparameters(half_life=0.3, ridge_penalty=100)
_USER_HYPERPARAMETERS = _Hyperparameters(half_life=0.1, ridge_penalty=400)


@register_learner("ease", for_all_tasks=False)
def fit_ease(period: TrainingPeriod) -> NamedArrays:
    """Return the arrays of `period`'s `EaseModel`. Its groups are users if queries are histories."""
    previous_model = period.previous_model
    if period.phase.is_update and previous_model and EASE_ARRAY_NAMES[0] not in previous_model.arrays:
        return {}  # An update keeps the previous rankers, which do not read these arrays.
    if period.settings.resolved_task.query_type == "history":
        hyperparameters = _USER_HYPERPARAMETERS
        groups, ages = _collect_user_groups(period)
    else:
        hyperparameters = _SESSION_HYPERPARAMETERS
        groups, ages = _collect_session_groups(period)
    size_weights = np.maximum(groups.lengths, 1) ** -GROUP_SIZE_EXPONENT
    weights = 0.5 ** (ages / hyperparameters.half_life) * size_weights.repeat(groups.lengths)
    model = solve_ease(groups, weights, period.item_count, hyperparameters.ridge_penalty)
    return dict(zip(EASE_ARRAY_NAMES, model, strict=True))


def solve_ease(groups: RaggedArray, weights: FloatArray, item_count: int, ridge_penalty: float) -> EaseModel:
    """Return the model of some groups. Its bytes do not depend on the number of BLAS threads.

    Args:
        groups: Each row holds distinct item indices. Later rows are newer.
        weights: [occurrence], for `groups.values`. A pair of items weighs the geometric mean of its two.
        item_count: Number of items.
        ridge_penalty: The constant part of the L2 penalty, in occurrences of mean weight.

    Raises:
        TrainingError: LAPACK could not invert the matrix.
    """
    # A group of one item would only add to the diagonal, and so shrink that item's weights.
    weights = weights * (groups.lengths > 1).repeat(groups.lengths)
    head_items = _select_head_items(np.bincount(groups.values, weights, item_count), len(weights))
    item_slots = np.full(item_count, -1, np.int32)
    item_slots[head_items] = np.arange(len(head_items))
    is_counted = (item_slots[groups.values] >= 0) & (weights > 0)
    head_groups = RaggedArray(item_slots[groups.values], groups.offsets).filter_values(is_counted)
    weights = weights[is_counted]
    values = np.sqrt(weights * len(weights) / (weights.sum() or 1)).astype(np.float32)

    gram = _compute_gram_matrix(head_groups.values, head_groups.offsets, values, len(head_items))
    np.fill_diagonal(gram, (1 + RELATIVE_RIDGE_PENALTY) * gram.diagonal() + ridge_penalty)
    return EaseModel(head_items, *_select_strongest_weights(_invert_in_place(gram)))


def _select_newest_sessions(period: TrainingPeriod) -> IntArray:
    """Return the ascending corpus indices of the sessions that hold the last MAX_FITTED_EVENTS events."""
    sessions = select_counted_sessions(period)
    stops = period.corpus.offsets[sessions + 1]
    newest_sessions: IntArray = sessions[stops >= stops[-1] - MAX_FITTED_EVENTS]
    return newest_sessions


def _collect_session_groups(period: TrainingPeriod) -> tuple[RaggedArray, FloatArray]:
    """Return each session's distinct items, and their ages as fractions of all occurrences."""
    groups = collect_distinct_items(period, RaggedArray.from_singletons(_select_newest_sessions(period)))
    session_ages = 1 - groups.offsets[1:] / max(len(groups.values), 1)
    return groups, session_ages.repeat(groups.lengths)


def _collect_user_groups(period: TrainingPeriod) -> tuple[RaggedArray, FloatArray]:
    """Return each user's distinct items, and the ages of their last occurrences, in the same unit."""
    histories = group_counted_sessions_by_user(period, include_anonymous=True)
    histories = histories.filter_values(histories.values >= _select_newest_sessions(period)[0])
    sessions = collect_distinct_items(period, RaggedArray.from_singletons(histories.values))
    chronological_order = np.argsort(histories.values)
    session_ages = np.empty(len(sessions))
    elapsed_counts = sessions.lengths[chronological_order].cumsum()
    session_ages[chronological_order] = 1 - elapsed_counts / max(len(sessions.values), 1)
    user_items = RaggedArray(sessions.values, sessions.offsets[histories.offsets])
    # In reverse order, the first occurrence of a user's item is its newest.
    pair_keys, positions = np.unique(user_items.pair_keys[::-1], return_index=True)
    offsets = np.searchsorted(pair_keys, np.arange(len(histories) + 1) << 32)
    reversed_ages = session_ages.repeat(sessions.lengths)[::-1]
    return RaggedArray(pair_keys & 0xFFFFFFFF, offsets), reversed_ages[positions]


def _select_head_items(item_weights: FloatArray, occurrence_count: int) -> IntArray:
    """Return the ascending int32 indices of the items with the highest `item_weights`: at least one."""
    order = np.argsort(-item_weights, kind="stable")
    cumulative_weights = item_weights[order].cumsum()
    head_size = min(
        1 + int(np.searchsorted(cumulative_weights, HEAD_WEIGHT_FRACTION * cumulative_weights[-1])),
        1 + HEAD_ITEMS_PER_SQRT_OCCURRENCE * isqrt(occurrence_count),
    )
    # A catalogue that fits in one row of weights costs too little to be cut.
    head_size = min(max(head_size, MAX_WEIGHTS_PER_ITEM), MAX_HEAD_ITEMS)
    return np.sort(order[:head_size]).astype(np.int32)


@compile_kernel
def _compute_gram_matrix(slots: IntArray, offsets: IntArray, values: FloatArray, size: int) -> FloatArray:
    """Return float32 [size, size], whose lower triangle is that of X'X. The rest is 0.

    Args:
        slots: int32 [occurrence]. The columns of the sparse matrix X, distinct within each group.
        offsets: int64 [group + 1]. The last groups are counted, up to MAX_COUNTED_PAIRS pairs.
        values: float32 [occurrence]. The values of X.
        size: The number of columns.
    """
    gram = np.zeros((size, size), np.float32)
    pair_count = 0
    for group in range(len(offsets) - 2, -1, -1):
        start, stop = offsets[group], offsets[group + 1]
        for first in range(start, stop):
            for second in range(start, first + 1):
                row, column = max(slots[first], slots[second]), min(slots[first], slots[second])
                gram[np.uint32(row), np.uint32(column)] += values[first] * values[second]
        pair_count += (stop - start) ** 2 // 2
        if pair_count > MAX_COUNTED_PAIRS:
            break
    return gram


def _invert_in_place(matrix: FloatArray) -> FloatArray:
    """Return the lower triangle of the inverse of a positive definite `matrix`, given its lower triangle."""
    # How BLAS splits a long sum among threads would change the last digits.
    with threadpool_limits(1, "blas"):
        # LAPACK reads columns, so it works on the upper triangle of the transpose without a copy.
        factor, status = lapack.spotrf(matrix.T, overwrite_a=True, clean=False)
        if not status:
            factor, status = lapack.spotri(factor, overwrite_c=True)
    if status:
        raise TrainingError(
            f"LAPACK could not invert the item Gram matrix (info={status}). Report this error."
        )
    inverse: FloatArray = factor.T
    return inverse


def _select_strongest_weights(inverse: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return the `columns` and `weights` of an `EaseModel`, from the lower triangle of the `inverse`."""
    size = len(inverse)
    entry_count = min(MAX_WEIGHTS_PER_ITEM, size)
    columns, weights = np.empty((size, entry_count), np.uint16), np.empty((size, entry_count), np.float32)
    for start in range(0, size, _ROW_BATCH_SIZE):
        rows = slice(start, start + _ROW_BATCH_SIZE)
        row_weights = (inverse[rows] + inverse[:, rows].T) / -inverse.diagonal()
        np.fill_diagonal(row_weights[:, rows], 0)
        strongest = np.argpartition(-np.abs(row_weights), entry_count - 1, axis=1)[:, :entry_count]
        columns[rows] = np.sort(strongest, axis=1)
        weights[rows] = np.take_along_axis(row_weights, columns[rows], axis=1)
    return columns, weights
