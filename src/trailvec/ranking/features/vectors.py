"""Features of the vector similarity between a candidate and its query, or the query's single items."""

from functools import partial

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.features import register_features
from trailvec.ranking.intrinsics import prefetch_upcoming_row
from trailvec.ranking.kernels import multiply_rows
from trailvec.ranking.tables import NEXT_VECTORS
from trailvec.utils.jit import compile_inline, compile_kernel

_MAX_COMPARED_EVENTS = 8
"""A candidate is compared with the items of this many of the query's last events."""
_SHORT_DECAY = 0.35
_NORM_EPSILON = 1e-9
_WINDOW_VECTORS = "window_vectors"

_ITEM_FEATURES = (
    "cosine_last",
    "cosine_second",
    "cosine_third",
    "cosine_max",
    "cosine_next_max",
    "agreement",
)
_BEST_ROW, _SECOND_BEST_ROW, _AGREEMENT_ROW = 3, 4, 5
"""The rows before these are indexed by steps from the end of the query."""
_INPUT_CONTEXT_FEATURES = (
    "input_cosine",
    "input_cosine_last",
    "context_product",
    "context_product_last",
    "reverse_product",
)
_INPUT_COSINE_ROW, LAST_INPUT_COSINE_ROW, CONTEXT_PRODUCT_ROW, _LAST_PRODUCT_ROW, _REVERSE_PRODUCT_ROW = (
    range(5)
)


@register_features("base")
def get_base_scores(candidate_set: CandidateSet) -> FloatArray:
    """Return each candidate's score under the base scorer."""
    return candidate_set.base_scores


@register_features("base_rank", "base_gap")
def compute_base_ranks(candidate_set: CandidateSet) -> FloatArray:
    """Return a candidate's log rank by base score in its query, and that score minus the query's mean."""
    return rank_within_queries(candidate_set.base_scores, candidate_set.candidates.offsets)


@register_features(*_ITEM_FEATURES)
def compute_item_similarities(candidate_set: CandidateSet) -> FloatArray:
    """Return a candidate's similarities to the query's last items, in the base scorer's space.

    cosine_last, cosine_second, cosine_third: To each of the last three. A short query repeats its first.
    cosine_max, cosine_next_max: The two highest, ignoring events of the candidate itself.
    agreement: The mean similarity of the earlier items to the last one.
    """
    batch, candidates = candidate_set.batch, candidate_set.candidates
    space, items = batch.tables.get_space(batch.base.score), batch.queries.items
    return _compare_with_last_items(
        space.queries, space.keys, items.values, items.offsets, candidates.values, candidates.offsets
    )


@register_features("cosine_short", "cosine_whole", query_types=("session",))
def compute_decay_variants(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return a candidate's similarity to the query's vector with a fast decay, and with no decay."""
    batch = candidate_set.batch
    return [
        candidate_set.compute_query_similarity(batch.base.score, decay**batch.steps_from_end)
        for decay in (_SHORT_DECAY, 1.0)
    ]


@register_features(*_INPUT_CONTEXT_FEATURES)
def compute_input_context_features(candidate_set: CandidateSet) -> FloatArray:
    """Return products of the input and context vectors as they were trained.

    input_cosine, input_cosine_last: The input cosine to the query's vector, and to its last item.
    context_product, context_product_last: Those two input vectors times the candidate's context vector.
    reverse_product: The candidate's input vector times the last item's context vector.
    """
    batch = candidate_set.batch
    space = batch.tables.get_space("input-context")
    return _multiply_inputs_and_contexts(
        space.queries,
        space.keys,
        batch.aggregate_vectors("input-context", batch.event_weights),
        batch.queries.items.last_values,
        candidate_set.query_indices,
        candidate_set.candidates.values,
    )


@register_features("next_cosine", required_arrays=(NEXT_VECTORS,))
def compute_next_vector_similarity(candidate_set: CandidateSet) -> FloatArray:
    """Return a candidate's cosine to the query, by the vectors that are trained to predict the next item."""
    return candidate_set.compute_query_similarity(NEXT_VECTORS, candidate_set.batch.event_weights)


@register_features(
    "window_cosine", "window_cosine_whole", "window_cosine_last", required_arrays=(_WINDOW_VECTORS,)
)
def compute_window_similarities(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return a candidate's cosine by the window vectors: to the decayed query, its mean and its last item."""
    batch = candidate_set.batch
    equal_weights = np.ones(len(batch.steps_from_end))
    last_event = (batch.steps_from_end == 0).astype(float)
    return [
        candidate_set.compute_query_similarity(_WINDOW_VECTORS, weights)
        for weights in (batch.event_weights, equal_weights, last_event)
    ]


@compile_kernel
def rank_within_queries(scores: FloatArray, candidate_offsets: IntArray) -> FloatArray:
    """Return float32 [2, candidate]: its log rank by score in its query, and its score minus their mean."""
    features = np.empty((2, len(scores)), np.float32)
    for query in range(len(candidate_offsets) - 1):
        start = candidate_offsets[query]
        query_scores = scores[start : candidate_offsets[query + 1]]
        mean = np.float32(0)
        for score in query_scores:
            mean += score / np.float32(len(query_scores))
        for position in range(len(query_scores)):
            score = query_scores[position]
            rank = np.int32(1)  # Counting in 32 bits vectorises well, and needs no sort.
            for other in range(len(query_scores)):
                rank = np.int32(rank + (query_scores[other] > score))
            features[0, start + position] = np.log(np.float32(rank))
            features[1, start + position] = score - mean
    return features


@compile_kernel
def _compare_with_last_items(
    query_vectors: FloatArray,
    keys: FloatArray,
    query_items: IntArray,
    query_offsets: IntArray,
    candidates: IntArray,
    candidate_offsets: IntArray,
) -> FloatArray:
    """Return the features of `compute_item_similarities`. Both vector tables are indexed by item."""
    features = np.empty((len(_ITEM_FEATURES), len(candidates)), np.float32)
    for query in range(len(query_offsets) - 1):
        last_event = query_offsets[query + 1] - 1
        event_count = min(query_offsets[query + 1] - query_offsets[query], _MAX_COMPARED_EVENTS)
        agreement = np.float32(0)
        for steps in range(1, event_count):
            product = multiply_rows(
                query_vectors, query_items[last_event - steps], keys, query_items[last_event]
            )
            agreement += product / np.float32(event_count - 1)
        for position in range(candidate_offsets[query], candidate_offsets[query + 1]):
            prefetch_upcoming_row(keys, candidates, position)
            candidate = candidates[position]
            best = second_best = np.float32(-1)
            for steps in range(event_count):
                item = query_items[last_event - steps]
                similarity = np.float32(multiply_rows(query_vectors, item, keys, candidate))
                for row in range(steps, _BEST_ROW):
                    features[row, position] = similarity
                if item != candidate:
                    second_best = max(second_best, min(best, similarity))
                    best = max(best, similarity)
            features[_BEST_ROW, position] = best
            features[_SECOND_BEST_ROW, position] = second_best if event_count > 1 else best
            features[_AGREEMENT_ROW, position] = agreement
    return features


@compile_kernel
def _multiply_inputs_and_contexts(
    inputs: FloatArray,
    contexts: FloatArray,
    query_vectors: FloatArray,
    last_items: IntArray,
    query_indices: IntArray,
    candidates: IntArray,
) -> FloatArray:
    """Return the features of `compute_input_context_features`. `query_vectors` have unit length."""
    features = np.empty((len(_INPUT_CONTEXT_FEATURES), len(candidates)), np.float32)
    last_norms = np.empty(len(last_items), np.float32)
    for query, item in enumerate(last_items):
        last_norms[query] = np.sqrt(multiply_rows(inputs, item, inputs, item)) + _NORM_EPSILON
    for position, candidate in enumerate(candidates):
        prefetch_upcoming_row(inputs, candidates, position)
        prefetch_upcoming_row(contexts, candidates, position)
        query = query_indices[position]
        last_item = last_items[query]
        squared_norm, query_input, last_input, query_context, last_context, reverse = _multiply_candidate(
            inputs[candidate],
            contexts[candidate],
            query_vectors[query],
            inputs[last_item],
            contexts[last_item],
        )
        norm = np.sqrt(squared_norm) + _NORM_EPSILON
        features[_INPUT_COSINE_ROW, position] = query_input / norm
        features[LAST_INPUT_COSINE_ROW, position] = last_input / (norm * last_norms[query])
        features[CONTEXT_PRODUCT_ROW, position] = query_context
        features[_LAST_PRODUCT_ROW, position] = last_context
        features[_REVERSE_PRODUCT_ROW, position] = reverse
    return features


@partial(compile_inline, fastmath={"reassoc", "contract"})
def _multiply_candidate(
    own_input: FloatArray,
    own_context: FloatArray,
    query_vector: FloatArray,
    last_input: FloatArray,
    last_context: FloatArray,
) -> tuple[np.float32, ...]:
    """Return the six dot products that a candidate's features need, in one pass over its two vectors."""
    squared_norm = by_query = by_last = context_by_query = context_by_last = reverse = np.float32(0)
    for column in range(len(own_input)):
        squared_norm += own_input[column] * own_input[column]
        by_query += own_input[column] * query_vector[column]
        by_last += own_input[column] * last_input[column]
        context_by_query += own_context[column] * query_vector[column]
        context_by_last += own_context[column] * last_input[column]
        reverse += own_input[column] * last_context[column]
    return squared_norm, by_query, by_last, context_by_query, context_by_last, reverse
