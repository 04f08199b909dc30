"""Compute the item-by-item tables behind substitutes, complements and the evidence for a neighbour.

Each table is stored as a `SparseItemMatrix` under one of these prefixes:

    pairs    the sessions that contain both items
    bought   the same for purchases alone, if the log has other events too
    company  an item's shared context: the co-occurring items with the highest lift
    alike    an item itself, and the items that share its users and have a similar vector
"""

import numpy as np

from trailvec.data.memory import release_memory
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, compute_offsets, compute_unique
from trailvec.ranking.kernels import multiply_rows
from trailvec.ranking.sparse import SparseItemMatrix, normalize_sparse_rows
from trailvec.ranking.tables import NamedArrays
from trailvec.training.statistics import TrainingPeriod, register_learner
from trailvec.training.statistics.cooccurrence import CooccurrenceCounts, count_cooccurrences
from trailvec.training.statistics.item_groups import (
    collect_distinct_items,
    group_counted_sessions_by_user,
    select_counted_sessions,
)
from trailvec.training.statistics.relation_labels import MIN_USERS_PER_PAIR, mask_purchase_types
from trailvec.utils.jit import compile_kernel

# Maximum row lengths.
MAX_SESSION_NEIGHBOURS = 300
MAX_PURCHASE_NEIGHBOURS = 150
MAX_USER_NEIGHBOURS = 150
MAX_CONTEXT_NEIGHBOURS = 30
MAX_OVERLAP_NEIGHBOURS = 45
SESSION_ENTRY_ALLOWANCE = 2_000_000
"""With up to 1,400 items, `pairs` therefore holds every pair."""

# Added to both the observed and the expected count of a lift.
SESSION_LIFT_SMOOTHING = 2.0
USER_LIFT_SMOOTHING = 3.0
COSINE_WEIGHT = 1.0
"""The weight of the vectors' cosine beside the log lift, in `alike`."""
# Groups with more items than these weigh less.
FULL_WEIGHT_SESSION_SIZE = 20
FULL_WEIGHT_HISTORY_SIZE = 1000
MIN_SESSIONS_PER_USER = 1.2
"""Unless users have more sessions than this on average, `alike` counts sessions in their place."""

_MIN_SELF_SCORE = 1e-3


@register_learner("relations")
def compute_relations(period: TrainingPeriod) -> NamedArrays:
    """Return the four tables of `period`. A model without vectors gets none."""
    vectors = period.input_vectors
    if vectors is None:
        return {}
    sessions = RaggedArray.from_singletons(select_counted_sessions(period))
    counts = count_cooccurrences(
        collect_distinct_items(period, sessions),
        period.item_count,
        max_neighbours=MAX_SESSION_NEIGHBOURS,
        min_group_count=1,
        full_weight_size=FULL_WEIGHT_SESSION_SIZE,
        thread_count=period.settings.thread_count,
        entry_allowance=SESSION_ENTRY_ALLOWANCE,
    )
    arrays = {
        **counts.matrix.to_named_arrays("pairs"),
        "pairs_reach": counts.marginals,
        "pairs_whole": counts.is_row_complete,
        "pairs_counts": counts.unweighted_counts,
        "pairs_count_reach": counts.unweighted_marginals,
        **_count_purchase_pairs(period, sessions),
    }
    release_memory()
    context = _select_neighbours(counts, vectors, MAX_CONTEXT_NEIGHBOURS, SESSION_LIFT_SMOOTHING, 0.0)
    context = normalize_sparse_rows(context.offsets, context.items, np.square(context.values))
    arrays |= context.to_named_arrays("company")

    if _has_returning_users(period, sessions):
        counts = count_cooccurrences(
            collect_distinct_items(period, group_counted_sessions_by_user(period, include_anonymous=True)),
            period.item_count,
            max_neighbours=MAX_USER_NEIGHBOURS,
            min_group_count=MIN_USERS_PER_PAIR,
            full_weight_size=FULL_WEIGHT_HISTORY_SIZE,
            thread_count=period.settings.thread_count,
        )
    release_memory()
    overlap = _select_neighbours(counts, vectors, MAX_OVERLAP_NEIGHBOURS, USER_LIFT_SMOOTHING, COSINE_WEIGHT)
    arrays |= normalize_sparse_rows(*overlap).to_named_arrays("alike")
    return arrays


def _has_returning_users(period: TrainingPeriod, sessions: RaggedArray) -> bool:
    """Return whether the known users have over MIN_SESSIONS_PER_USER of `sessions` on average."""
    if period.corpus.users is None:
        return False
    session_users = period.corpus.users[sessions.values]
    session_users = session_users[session_users >= 0]
    return len(session_users) > MIN_SESSIONS_PER_USER * len(compute_unique(session_users))


def _count_purchase_pairs(period: TrainingPeriod, sessions: RaggedArray) -> NamedArrays:
    """Return the `bought` table, or nothing if all event types or none are purchases."""
    is_purchase_type = mask_purchase_types(period.corpus, period.settings)
    if is_purchase_type is None:
        return {}
    counts = count_cooccurrences(
        collect_distinct_items(period, sessions, is_purchase_type),
        period.item_count,
        max_neighbours=MAX_PURCHASE_NEIGHBOURS,
        min_group_count=1,
        full_weight_size=FULL_WEIGHT_SESSION_SIZE,
        thread_count=period.settings.thread_count,
    )
    return {**counts.matrix.to_named_arrays("bought"), "bought_reach": counts.marginals}


def _select_neighbours(
    counts: CooccurrenceCounts,
    vectors: FloatArray,
    max_neighbours: int,
    smoothing: float,
    cosine_weight: float,
) -> SparseItemMatrix:
    """Return the result of `_rerank_rows` as a matrix."""
    lengths, neighbours, scores = _rerank_rows(
        counts.matrix, counts.marginals, vectors, max_neighbours, smoothing, cosine_weight
    )
    return SparseItemMatrix(compute_offsets(lengths), neighbours, scores)


@compile_kernel
def _rerank_rows(
    matrix: SparseItemMatrix,
    marginals: FloatArray,
    vectors: FloatArray,
    max_neighbours: int,
    smoothing: float,
    cosine_weight: float,
) -> tuple[IntArray, IntArray, FloatArray]:
    """Select each item's neighbours with the highest positive scores. No argument is written.

    A score is log(lift) + cosine_weight * cosine. With a positive `cosine_weight`, scores are relative to the
    best omitted neighbour's, and each item is also its own first neighbour, with the row's highest score.

    Args:
        matrix: Co-occurrence counts.
        marginals: float32 [items]. A pair's expected count is the product of its two.
        vectors: float32 [items, dim].
        max_neighbours: Maximum length of a row, besides the item itself.
        smoothing: Added to both the observed and the expected count.
        cosine_weight: The weight of the cosine of the two items' vectors.

    Returns:
        The row lengths (int64 [items]), the neighbours (int32 [entries]) and their scores (float32).
    """
    item_count = len(marginals)
    uses_cosine = cosine_weight > 0
    capacity = 0
    for item in range(item_count):
        capacity += min(matrix.offsets[item + 1] - matrix.offsets[item], max_neighbours) + int(uses_cosine)
    lengths = np.zeros(item_count, np.int64)
    neighbours = np.empty(capacity, np.int32)
    values = np.empty(capacity, np.float32)
    norms = np.ones(item_count)
    if uses_cosine:
        for item in range(item_count):
            norms[item] = np.sqrt(multiply_rows(vectors, item, vectors, item)) + 1e-9

    entry_count = 0
    for item in range(item_count):
        start = matrix.offsets[item]
        stop = matrix.offsets[item + 1]
        scores = np.empty(stop - start)
        for index, other in enumerate(matrix.items[start:stop]):
            expected_count = marginals[item] * marginals[other]
            scores[index] = np.log((matrix.values[start + index] + smoothing) / (expected_count + smoothing))
            if uses_cosine:
                product = multiply_rows(vectors, item, vectors, other)
                scores[index] += cosine_weight * product / (norms[item] * norms[other])

        order = np.argsort(-scores, kind="mergesort")
        threshold = 0.0
        if uses_cosine and len(order) > max_neighbours:
            threshold = max(scores[order[max_neighbours]], 0)
        row_start = entry_count
        if uses_cosine and len(order):
            neighbours[entry_count] = item
            values[entry_count] = max(scores[order[0]] - threshold, _MIN_SELF_SCORE)
            entry_count += 1
        for index in order[:max_neighbours]:
            if scores[index] > threshold:
                neighbours[entry_count] = matrix.items[start + index]
                values[entry_count] = scores[index] - threshold
                entry_count += 1
        lengths[item] = entry_count - row_start
    return lengths, neighbours[:entry_count], values[:entry_count]
