"""Features of the sequence of items in a query: its repeats of a candidate, and its overall shape."""

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.features import register_features
from trailvec.ranking.kernels import (
    compute_hash_capacity,
    compute_max_index_capacity,
    find_hash_slot,
    index_candidates,
    lookup_position,
)
from trailvec.utils.jit import compile_kernel

_REPEAT_FEATURES = (
    "seen",
    "seen_last",
    "seen_recently",
    "times_seen",
    "steps_since",
    "followed_last",
    "seen_first",
)
_IS_SEEN, _IS_LAST, _WEIGHT, _LOG_COUNT, _LOG_STEPS, _FOLLOWED_LAST, _IS_FIRST = range(len(_REPEAT_FEATURES))
_SHAPE_FEATURES = ("length", "distinct_share", "steps_since_repeat", "times_last_seen")
_LOG_LENGTH, _DISTINCT_FRACTION, _LOG_STEPS_SINCE_REPEAT, _LAST_ITEM_COUNT = range(len(_SHAPE_FEATURES))


@register_features(*_REPEAT_FEATURES, query_types=("session",))
def compute_session_repeats(candidate_set: CandidateSet) -> FloatArray:
    """Return features of a candidate's events in its query. All are 0 if it has none.

    seen: 1.
    seen_last: Whether it is the last item of an ordered query.
    seen_recently: Its events' fraction of the query's decayed weight.
    times_seen: log(1 + its events).
    steps_since: log(1 + the events after its last one).
    followed_last: How often it directly followed an earlier event of the query's last item.
    seen_first: Whether it is the query's first item.
    """
    batch, candidates = candidate_set.batch, candidate_set.candidates
    items = batch.queries.items
    return _count_repeats(
        items.values,
        items.offsets,
        batch.event_weights,
        batch.is_ordered,
        candidates.values,
        candidates.offsets,
    )


@register_features(*_SHAPE_FEATURES, query_types=("session", "basket"))
def compute_session_shape(candidate_set: CandidateSet) -> FloatArray:
    """Return features of each candidate's query.

    length: The log of its event count.
    distinct_share: Its distinct items divided by its events.
    steps_since_repeat: log(1 + the events since an item was last repeated).
    times_last_seen: The number of events of its last item.
    """
    items = candidate_set.batch.queries.items
    return _describe_sessions(items.values, items.offsets).take(candidate_set.query_indices, axis=1)


@compile_kernel
def _count_repeats(
    query_items: IntArray,
    query_offsets: IntArray,
    weights: FloatArray,
    is_ordered: bool,
    candidates: IntArray,
    candidate_offsets: IntArray,
) -> FloatArray:
    """Return the features of `compute_session_repeats`."""
    features = np.zeros((len(_REPEAT_FEATURES), len(candidates)), np.float32)
    keys, positions = np.empty((2, compute_max_index_capacity(candidate_offsets)), np.int32)
    for query in range(len(query_offsets) - 1):
        start, stop = candidate_offsets[query], candidate_offsets[query + 1]
        capacity = index_candidates(keys, positions, candidates, start, stop)
        first_event, last_event = query_offsets[query], query_offsets[query + 1] - 1
        total_weight = weights[first_event : last_event + 1].sum()
        for event in range(first_event, last_event + 1):
            position = lookup_position(keys, positions, capacity, query_items[event])
            if position >= 0:
                features[_IS_SEEN, position] = 1
                features[_IS_LAST, position] = is_ordered and event == last_event
                features[_WEIGHT, position] += weights[event] / total_weight
                features[_LOG_COUNT, position] = np.log1p(np.exp(features[_LOG_COUNT, position]))
                features[_LOG_STEPS, position] = np.log(1 + last_event - event)
                if event > first_event and query_items[event - 1] == query_items[last_event]:
                    features[_FOLLOWED_LAST, position] += 1
                features[_IS_FIRST, position] += event == first_event
    return features


@compile_kernel
def _describe_sessions(query_items: IntArray, query_offsets: IntArray) -> FloatArray:
    """Return the features of `compute_session_shape` as float32 [feature, query]."""
    features = np.zeros((len(_SHAPE_FEATURES), len(query_offsets) - 1), np.float32)
    for query in range(len(query_offsets) - 1):
        items = query_items[query_offsets[query] : query_offsets[query + 1]]
        keys = np.full(compute_hash_capacity(len(items)), -1, np.int32)
        distinct_count = steps_since_repeat = 0
        for item in items:
            slot = find_hash_slot(keys, len(keys), item)
            is_new = keys[slot] < 0
            keys[slot] = item
            distinct_count += is_new
            steps_since_repeat = steps_since_repeat + 1 if is_new else 0
            features[_LAST_ITEM_COUNT, query] += item == items[-1]
        features[_LOG_LENGTH, query] = np.log(len(items))
        features[_DISTINCT_FRACTION, query] = distinct_count / len(items)
        features[_LOG_STEPS_SINCE_REPEAT, query] = np.log1p(steps_since_repeat)
    return features
