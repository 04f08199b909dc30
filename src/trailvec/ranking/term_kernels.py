"""Products of sparse term vectors. `content` imports this lazily, so that other queries do not load numba."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.terms import TermMatrix
from trailvec.utils.jit import compile_inline, compile_kernel
lazy from trailvec.ranking.content import WeightedQueries

_SQUARED_NORM_EPSILON = 1e-12


@compile_kernel
def score_sparse_pairs(
    queries: WeightedQueries, matrix: TermMatrix, candidates: IntArray, candidate_offsets: IntArray
) -> FloatArray:
    """Return float32 [candidate], the product of its term vector with its query's mean term vector.

    Args:
        queries: The queries.
        matrix: The term vectors of all items.
        candidates: Item indices [candidate].
        candidate_offsets: [query + 1].
    """
    products = np.zeros(len(candidates), np.float32)
    query_vector = np.zeros(matrix.term_count, np.float32)
    query_terms = np.empty(matrix.term_count + 1, np.int32)
    for query in range(len(candidate_offsets) - 1):
        term_count = _scatter_query_terms(queries, query, matrix, query_vector, query_terms)
        for position in range(candidate_offsets[query], candidate_offsets[query + 1]):
            candidate = candidates[position]
            for entry in range(matrix.offsets[candidate], matrix.offsets[candidate + 1]):
                products[position] += query_vector[matrix.term_indices[entry]] * matrix.values[entry]
        for term in query_terms[:term_count]:
            query_vector[term] = 0
    return products


@compile_kernel
def add_sparse_scores(
    queries: WeightedQueries,
    matrix: TermMatrix,
    inverted_index: TermMatrix,
    weight: np.float32,
    max_postings: int,
    scores: FloatArray,
) -> None:
    """Add the weighted cosine between each query's mean term vector and each indexed item to `scores`.

    Args:
        queries: The queries.
        matrix: The term vectors of all items.
        inverted_index: The result of `matrix.transpose_rows` for the scored items.
        weight: The factor for the cosines.
        max_postings: The entries of `inverted_index` that one query may read. Its terms with the most
            entries are skipped to meet this limit.
        scores: float32 [query, scored item], updated in place.
    """
    query_vector = np.zeros(matrix.term_count, np.float32)
    query_terms = np.empty(matrix.term_count + 1, np.int32)
    offsets, columns, values, _ = inverted_index
    for query in range(len(scores)):
        query_scores = scores[query]
        term_count = _scatter_query_terms(queries, query, matrix, query_vector, query_terms)
        squared_norm = np.float32(_SQUARED_NORM_EPSILON)
        for term in query_terms[:term_count]:
            squared_norm += query_vector[term] ** 2
        max_length = scores.shape[1]
        while _count_postings(offsets, query_terms[:term_count], max_length) > max_postings:
            max_length = max_length * 3 // 4
        for term in query_terms[:term_count]:
            factor = weight * query_vector[term] / np.sqrt(squared_norm)
            query_vector[term] = 0
            if offsets[term + 1] - offsets[term] > max_length:
                continue
            # Unsigned indices spare numba's test for negative indices.
            for entry in range(np.uint64(offsets[term]), np.uint64(offsets[term + 1])):
                query_scores[np.uint64(columns[entry])] += factor * values[entry]


@compile_inline
def _count_postings(offsets: IntArray, terms: IntArray, max_length: int) -> int:
    """Return the total length of those of the terms' posting lists that have at most `max_length` entries."""
    posting_count = 0
    for term in terms:
        length = offsets[term + 1] - offsets[term]
        if length <= max_length:
            posting_count += length
    return posting_count


@compile_inline
def _scatter_query_terms(
    queries: WeightedQueries, query: int, matrix: TermMatrix, query_vector: FloatArray, query_terms: IntArray
) -> int:
    """Add a query's term vectors to the zeros in `query_vector`, list its terms and return their count."""
    term_count = 0
    for event in range(queries.offsets[query], queries.offsets[query + 1]):
        item, weight = queries.items[event], queries.weights[event]
        if weight > 0:
            for entry in range(matrix.offsets[item], matrix.offsets[item + 1]):
                term = matrix.term_indices[entry]
                query_terms[term_count] = term
                term_count += query_vector[term] == 0
                query_vector[term] += weight * matrix.values[entry]
    return term_count
