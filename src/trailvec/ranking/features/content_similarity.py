"""Features of the similarity between a candidate's content and that of its query's items.

They let a rare item benefit from what is known about items with similar content.
"""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.content import CONTENT_FEATURES, WORD_ARRAY_NAMES, WeightedQueries
from trailvec.ranking.features import register_features
from trailvec.ranking.kernels import compute_hash_capacity, find_hash_slot
from trailvec.utils.jit import compile_kernel

CONTENT_DECAY = 0.6
"""The factor by which an event's content weight falls per step from the end of an ordered query."""
MAX_CONTENT_EVENTS = 10
"""Only this many of an ordered query's last events have a content weight."""
_MEAN, _BEST, _SECOND_BEST = range(3)
"""The statistics of a word's weight over a query's events."""


# No query type selects these. They are added to a fitted ranker, so that a new catalogue needs no new trees.
@register_features(*CONTENT_FEATURES, query_types=())
def compute_content_similarities(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return each candidate's mean cosine to its query's items, for each of CONTENT_FEATURES."""
    content = candidate_set.batch.tables.content
    assert content is not None
    queries = weight_query_events(candidate_set.batch)
    return [content.compute_similarity(name, queries, candidate_set.candidates) for name in CONTENT_FEATURES]


def weight_query_events(batch: QueryBatch) -> WeightedQueries:
    """Return the queries of `batch` with their content weights, which are equal in an unordered query."""
    steps = batch.steps_from_end
    weights = CONTENT_DECAY**steps * (steps < MAX_CONTENT_EVENTS) if batch.is_ordered else np.ones(len(steps))
    return WeightedQueries.from_weights(batch.queries.items, weights)


@register_features("words_shared", "words_matched", "words_repeated", required_arrays=WORD_ARRAY_NAMES)
def compute_word_overlap(candidate_set: CandidateSet) -> FloatArray:
    """Return the square roots of three products of a candidate's label words with its query's.

    words_shared: With each word's mean weight over the query's events, which gives the mean cosine.
    words_matched: With its highest weight in any event.
    words_repeated: With its second highest, which is 0 unless two events have the word.
    """
    batch, candidates = candidate_set.batch, candidate_set.candidates
    items = batch.queries.items
    word_offsets, words, word_weights = (batch.tables.arrays[name] for name in WORD_ARRAY_NAMES)
    return _match_words(
        word_offsets,
        words,
        word_weights,
        items.values,
        items.offsets,
        batch.event_weights,
        candidates.values,
        candidates.offsets,
    )


@compile_kernel
def _match_words(
    word_offsets: IntArray,
    words: IntArray,
    word_weights: FloatArray,
    query_items: IntArray,
    query_offsets: IntArray,
    event_weights: FloatArray,
    candidates: IntArray,
    candidate_offsets: IntArray,
) -> FloatArray:
    """Return the features of `compute_word_overlap`. Clipped offsets give inferred items no words."""
    features = np.zeros((3, len(candidates)), np.float32)
    learned_count = len(word_offsets) - 1
    for query in range(len(query_offsets) - 1):
        start, stop = query_offsets[query], query_offsets[query + 1]
        total_weight = event_weights[start:stop].sum()
        word_count = 0
        for item in query_items[start:stop]:
            word_count += word_offsets[min(item + 1, learned_count)] - word_offsets[min(item, learned_count)]
        capacity = compute_hash_capacity(word_count)
        keys = np.full(capacity, -1, np.int32)
        statistics = np.zeros((capacity, 3), np.float32)
        for event in range(start, stop):
            item = query_items[event]
            for entry in range(
                word_offsets[min(item, learned_count)], word_offsets[min(item + 1, learned_count)]
            ):
                slot = find_hash_slot(keys, capacity, words[entry])
                keys[slot] = words[entry]
                weight = event_weights[event] * word_weights[entry]
                best = statistics[slot, _BEST]
                statistics[slot, _MEAN] += weight / total_weight
                statistics[slot, _SECOND_BEST] = max(statistics[slot, _SECOND_BEST], min(best, weight))
                statistics[slot, _BEST] = max(best, weight)
        for position in range(candidate_offsets[query], candidate_offsets[query + 1]):
            item = candidates[position]
            for entry in range(
                word_offsets[min(item, learned_count)], word_offsets[min(item + 1, learned_count)]
            ):
                slot = find_hash_slot(keys, capacity, words[entry])
                for feature in range(3):
                    features[feature, position] += word_weights[entry] * statistics[slot, feature]
    return np.sqrt(features)
