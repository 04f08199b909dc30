"""Conversion of raw scores to probabilities."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.utils.jit import compile_kernel

_MAX_LINEAR_GAP = 40
"""Beyond this gap to the best score, gaps grow logarithmically, so that probabilities do not underflow."""


def apply_sigmoid(log_odds: FloatArray) -> FloatArray:
    """Return the probabilities for `log_odds`, with the same shape and dtype."""
    probabilities: FloatArray = np.exp(-np.logaddexp(0, -log_odds))
    return probabilities


@compile_kernel
def apply_softmax(scores: FloatArray, candidate_offsets: IntArray, total_probability: float) -> FloatArray:
    """Replace each query's scores by their softmax, and return its lowest probability as float32 [query].

    Args:
        scores: float32 [candidate], overwritten.
        candidate_offsets: [query + 1]. A query with no candidates has a lowest probability of 1.
        total_probability: The sum of each query's probabilities.
    """
    min_probabilities = np.ones(len(candidate_offsets) - 1, np.float32)
    for query in range(len(min_probabilities)):
        values = scores[candidate_offsets[query] : candidate_offsets[query + 1]]
        max_score = -np.inf
        for score in values:
            max_score = max(max_score, score)
        total = 0.0
        for position in range(len(values)):
            gap = max_score - values[position]
            compressed_gap = _MAX_LINEAR_GAP + np.log(max(gap - (_MAX_LINEAR_GAP - 1), 1))
            values[position] = np.exp(-min(gap, compressed_gap))
            total += values[position]
        for position in range(len(values)):
            values[position] *= total_probability / total
            min_probabilities[query] = min(min_probabilities[query], values[position])
    return min_probabilities
