"""Sums and dot products of dense vectors, whose bits do not depend on the batch."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.intrinsics import prefetch_upcoming_row
from trailvec.ranking.kernels import multiply_rows
from trailvec.ranking.search.spaces import MIN_EVENT_WEIGHT
from trailvec.utils.jit import compile_kernel


@compile_kernel
def sum_query_vectors(
    vectors: FloatArray, query_items: IntArray, query_offsets: IntArray, weights: FloatArray, normalize: bool
) -> FloatArray:
    """Return float32 [query, dim], the weighted sum of the vectors of each query's events.

    Args:
        vectors: float32 [item, dim].
        query_items: Item indices [event].
        query_offsets: [query + 1].
        weights: [event], not negative.
        normalize: Whether to scale each non-zero sum to unit length.
    """
    sums = np.zeros((len(query_offsets) - 1, vectors.shape[1]), np.float32)
    for query in range(len(sums)):
        total = sums[query]
        for event in range(query_offsets[query], query_offsets[query + 1]):
            # The loop below vectorises only if it reads no index from memory.
            weight, vector = np.float32(weights[event]), vectors[query_items[event]]
            if weight > MIN_EVENT_WEIGHT:
                for column in range(len(total)):
                    total[column] += weight * vector[column]
        if normalize:
            norm = np.sqrt(multiply_rows(sums, query, sums, query))
            if norm > 0:
                for column in range(len(total)):
                    total[column] /= norm
    return sums


@compile_kernel
def score_dense_pairs(
    query_vectors: FloatArray, keys: FloatArray, candidates: IntArray, candidate_offsets: IntArray
) -> FloatArray:
    """Return float32 [candidate], the dot product of each candidate's key with its query's vector.

    Args:
        query_vectors: float32 [query, dim].
        keys: float32 [item, dim].
        candidates: Item indices [candidate].
        candidate_offsets: [query + 1].
    """
    products = np.empty(len(candidates), np.float32)
    for query in range(len(query_vectors)):
        for position in range(candidate_offsets[query], candidate_offsets[query + 1]):
            prefetch_upcoming_row(keys, candidates, position)
            products[position] = multiply_rows(query_vectors, query, keys, candidates[position])
    return products
