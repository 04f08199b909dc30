"""Features of the times and event types in a session. They are MISSING_VALUE if the caller omits those."""

import numpy as np

from trailvec.data.queries import MISSING_TIME
from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.features import MISSING_VALUE, register_features
from trailvec.ranking.kernels import (
    compute_max_index_capacity,
    index_candidates,
    lookup_position,
)
from trailvec.ranking.memoization import memoize
from trailvec.utils.jit import compile_kernel

TIME_FEATURES = (
    "seconds_since",
    "seconds_on_item",
    "last_pause",
    "session_seconds",
    "cosine_by_time",
    "cosine_by_dwell",
)
EVENT_TYPE_FEATURES = ("kind_of_item", "rarest_kind_of_item", "last_kind", "cosine_by_kind")
_HALF_WEIGHT_SECONDS = 120
"""In `cosine_by_time`, an event of this age has half the weight of the last one."""
_LAST_DWELL_SECONDS = 30
"""The dwell time assumed for the last event, which has no successor."""
_MICROSECONDS_PER_SECOND = 1e6


@register_features(
    *TIME_FEATURES, required_arrays=("log_is_timed",), query_types=("session",), reads_event_details=True
)
def compute_time_features(candidate_set: CandidateSet) -> FloatArray:
    """Return features of the query's event times. Durations are log(1 + seconds).

    seconds_since: From the candidate's last event to the query's, or 0 if it is not in the query.
    seconds_on_item: The dwell time of that event, or 0.
    last_pause: Between the query's last two events.
    session_seconds: Between its first and last events.
    cosine_by_time: The candidate's similarity to the query, with events weighted by their age.
    cosine_by_dwell: The same, with the decayed weights multiplied by the log dwell time.
    """
    batch, query_indices = candidate_set.batch, candidate_set.query_indices
    times, items = batch.queries.times, batch.queries.items
    if times is None:
        return np.full((len(TIME_FEATURES), len(query_indices)), MISSING_VALUE, np.float32)
    first_events, last_events = items.offsets[:-1], items.offsets[1:] - 1
    second_last_events = np.maximum(last_events - 1, first_events)
    age_seconds = np.maximum(times[last_events].repeat(items.lengths) - times, 0) / _MICROSECONDS_PER_SECOND
    dwell_seconds = np.maximum(age_seconds - np.roll(age_seconds, -1), 0)
    log_dwell = np.log(2 + np.where(batch.steps_from_end, dwell_seconds, _LAST_DWELL_SECONDS))
    rows = [
        _take_last_event_values(candidate_set, np.log1p(age_seconds)),
        _take_last_event_values(candidate_set, np.log1p(dwell_seconds)),
        np.log1p(age_seconds[second_last_events])[query_indices],
        np.log1p(age_seconds[first_events])[query_indices],
        candidate_set.compute_query_similarity(
            batch.base.score, 1 / (1 + age_seconds / _HALF_WEIGHT_SECONDS)
        ),
        candidate_set.compute_query_similarity(batch.base.score, batch.event_weights * log_dwell),
    ]
    features = np.array(rows, np.float32)
    lacks_any_time = np.minimum.reduceat(times, first_events) == MISSING_TIME
    features[:, lacks_any_time[query_indices]] = MISSING_VALUE
    return features


@register_features(
    *EVENT_TYPE_FEATURES,
    required_arrays=("log_kind_rarity",),
    query_types=("session",),
    reads_event_details=True,
)
def compute_event_type_features(candidate_set: CandidateSet) -> FloatArray:
    """Return features of the query's event types.

    A type is represented by its rarity, the negative log of its frequency: a purchase says more than a view.

    kind_of_item: The rarity of the candidate's last event, or 0 if it is not in the query.
    rarest_kind_of_item: The highest rarity among its events, or 0.
    last_kind: The rarity of the query's last event.
    cosine_by_kind: The candidate's similarity to the query, with decayed weights divided by the frequency.
    """
    batch, query_indices = candidate_set.batch, candidate_set.query_indices
    codes, items = batch.queries.event_type_codes, batch.queries.items
    if codes is None:
        return np.full((len(EVENT_TYPE_FEATURES), len(query_indices)), MISSING_VALUE, np.float32)
    rarities = np.append(batch.tables.arrays["log_kind_rarity"], 0)[codes]  # A missing type, -1, reads the 0.
    _, pair_indices = np.unique(items.pair_keys, return_inverse=True)
    max_rarities = np.zeros(len(rarities))
    np.maximum.at(max_rarities, pair_indices, rarities)
    rows = [
        _take_last_event_values(candidate_set, rarities),
        _take_last_event_values(candidate_set, max_rarities[pair_indices]),
        rarities[items.offsets[1:] - 1][query_indices],
        candidate_set.compute_query_similarity(batch.base.score, batch.event_weights * np.exp(rarities)),
    ]
    features = np.array(rows, np.float32)
    lacks_all_types = np.maximum.reduceat(codes, items.offsets[:-1]) < 0
    features[:, lacks_all_types[query_indices]] = MISSING_VALUE
    return features


def _take_last_event_values(candidate_set: CandidateSet, values: FloatArray) -> FloatArray:
    """Return [candidate], the one of `values` [event] at its last event in its query, or 0."""
    events = _find_last_events(candidate_set)
    return np.where(events >= 0, values[events], 0)


@memoize
def _find_last_events(candidate_set: CandidateSet) -> IntArray:
    """Return [candidate], the position of its last event in its query, or -1."""
    items, candidates = candidate_set.batch.queries.items, candidate_set.candidates
    return _match_last_events(items.values, items.offsets, candidates.values, candidates.offsets)


@compile_kernel
def _match_last_events(
    query_items: IntArray, query_offsets: IntArray, candidates: IntArray, candidate_offsets: IntArray
) -> IntArray:
    last_events = np.full(len(candidates), -1)
    keys, positions = np.empty((2, compute_max_index_capacity(candidate_offsets)), np.int32)
    for query in range(len(query_offsets) - 1):
        start, stop = candidate_offsets[query], candidate_offsets[query + 1]
        capacity = index_candidates(keys, positions, candidates, start, stop)
        for event in range(query_offsets[query], query_offsets[query + 1]):
            position = lookup_position(keys, positions, capacity, query_items[event])
            if position >= 0:
                last_events[position] = event
    return last_events
