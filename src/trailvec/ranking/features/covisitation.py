"""Features of how often, and in which direction, a candidate was visited close to its query's items."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.candidates.covisitation import compute_covisit_weights
from trailvec.ranking.features import register_features
from trailvec.ranking.memoization import memoize
from trailvec.ranking.scratch import get_item_scratch
from trailvec.utils.jit import compile_kernel

_LOG_SCALE = 200
"""`log1p(_LOG_SCALE * fraction)` is logarithmic above a fraction of about 0.5%."""
_COUNT_FEATURES = (
    "covisit_count",
    "covisit_support",
    "covisit_strongest",
    "covisit_reverse",
    "covisit_cosine",
    "covisit_lately",
    "covisit_count_last",
    "covisit_rank",
)
_LOG_COUNT, _SUPPORT, _STRONGEST, _REVERSE, _COSINE, _RECENT, _LAST_LOG_COUNT, _RANK = range(
    len(_COUNT_FEATURES)
)


class _CovisitLinks(NamedTuple):
    """The entries of the co-visit matrix that lead from a query's event to one of its candidates.

    Attributes:
        offsets: [event + 1]. Event i of the batch has the links in `offsets[i]:offsets[i + 1]`.
        entries: [link], the position in the `covisits_*` arrays.
        positions: uint32 [link], the candidate's position in the candidate set.
        event_weights: [event], the decayed weights, normalised to sum to 1 in each query.
    """

    offsets: IntArray
    entries: IntArray
    positions: IntArray
    event_weights: FloatArray


@register_features("covisit", "covisit_log", "covisit_last", required_arrays=("covisits_shares",))
def compute_covisit_fractions(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return a candidate's fraction of the query items' co-visits.

    covisit: The weighted mean over the query's events.
    covisit_log: The same on a logarithmic scale.
    covisit_last: For the last event only, on that scale. It is 0 in an unordered query.
    """
    batch = candidate_set.batch
    mean_fractions = _sum_links(candidate_set, "shares")
    last_fractions = _sum_links(
        candidate_set, "shares", (batch.steps_from_end == 0) * float(batch.is_ordered)
    )
    return [mean_fractions, np.log1p(_LOG_SCALE * mean_fractions), np.log1p(_LOG_SCALE * last_fractions)]


@register_features("follows_last", required_arrays=("covisits_follows",))
def compute_transition_probability(candidate_set: CandidateSet) -> FloatArray:
    """Return the square root of the fraction of the last item's events that a candidate directly followed."""
    last_event = (candidate_set.batch.steps_from_end == 0).astype(float)
    return np.sqrt(_sum_links(candidate_set, "follows", last_event))


@register_features(*_COUNT_FEATURES, required_arrays=("covisits_mass",), recency_names=("covisit_lately",))
def compute_covisit_counts(candidate_set: CandidateSet) -> FloatArray:
    """Return the counts behind the co-visit fractions. Means are weighted, over the query's events.

    covisit_count: The mean of log(1 + co-visit count).
    covisit_support: The total weight of the events that have a co-visit with the candidate.
    covisit_strongest: The square root of the highest fraction for any event.
    covisit_reverse: The square root of the mean fraction of the candidate's own co-visits.
    covisit_cosine: The square root of the mean count, relative to the geometric mean of both items' totals.
    covisit_lately: The square root of the mean fraction of recent co-visits.
    covisit_count_last: log(1 + co-visit count) for the last event.
    covisit_rank: The mean of 1 / sqrt(the candidate's rank among the item's co-visits).
    """
    batch, arrays = candidate_set.batch, candidate_set.batch.tables.arrays
    links = _find_covisit_links(candidate_set)
    items, totals = batch.queries.items.values, arrays["covisits_mass"]
    fractions = _gather_link_values(candidate_set, "shares")
    # An inferred item has no links, so its clipped total is not used.
    log_counts = np.log1p(fractions * totals.take(items, mode="clip").repeat(np.diff(links.offsets)))
    return _accumulate_counts(
        links,
        batch.steps_from_end,
        items,
        candidate_set.candidates.values,
        arrays["covisits_offsets"],
        fractions,
        _gather_link_values(candidate_set, "lately"),
        log_counts,
        totals,
    )


@register_features(
    "covisit_forward",
    "covisit_forward_last",
    "precedes_last",
    "skips_one",
    "follows_any",
    required_arrays=("covisits_forward",),
)
def compute_covisit_directions(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return features of the order in which a candidate and the query's items were visited.

    covisit_forward: The weighted mean of log(1 + the times that the candidate came later).
    covisit_forward_last: The same for the last event only.
    precedes_last: The square root of the fraction of the last item's events that it directly preceded.
    skips_one: The same for following the second-last item by two steps.
    follows_any: The same for directly following, as a weighted mean over the query's events.
    """
    steps_from_end = candidate_set.batch.steps_from_end
    last_event = (steps_from_end == 0).astype(float)
    second_last_event = (steps_from_end == 1).astype(float)
    return [
        _sum_links(candidate_set, "forward"),
        _sum_links(candidate_set, "forward", last_event),
        np.sqrt(_sum_links(candidate_set, "precedes", last_event)),
        np.sqrt(_sum_links(candidate_set, "skips", second_last_event)),
        np.sqrt(_sum_links(candidate_set, "follows")),
    ]


@register_features(
    "success", "success_log", required_arrays=("covisits_successes",), query_types=("session", "basket")
)
def compute_target_covisits(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return `covisit` and `covisit_log`, for the co-visits in which a candidate had a target event."""
    mean_fractions = _sum_links(candidate_set, "successes")
    return [mean_fractions, np.log1p(_LOG_SCALE * mean_fractions)]


@memoize
def _find_covisit_links(candidate_set: CandidateSet) -> _CovisitLinks:
    batch, candidates = candidate_set.batch, candidate_set.candidates
    items, arrays = batch.queries.items, batch.tables.arrays
    offsets, entries, positions = _match_entries(
        arrays["covisits_offsets"],
        arrays["covisits_items"],
        items.values,
        items.offsets,
        compute_covisit_weights(batch),
        candidates.values,
        candidates.offsets,
        get_item_scratch(len(arrays["covisits_offsets"]) - 1),
    )
    total_weights = np.add.reduceat(batch.event_weights, items.offsets[:-1])
    return _CovisitLinks(
        offsets, entries, positions, batch.event_weights / total_weights.repeat(items.lengths)
    )


def _sum_links(
    candidate_set: CandidateSet, column: str, event_weights: FloatArray | None = None
) -> FloatArray:
    """Return [candidate], the sum of `covisits_{column}` over its links, weighted by their events."""
    links = _find_covisit_links(candidate_set)
    event_weights = links.event_weights if event_weights is None else event_weights
    values = _gather_link_values(candidate_set, column)
    candidate_count = len(candidate_set.candidates.values)
    return _sum_by_candidate(values, event_weights, links.offsets, links.positions, candidate_count)


@memoize
def _gather_link_values(candidate_set: CandidateSet, column: str) -> FloatArray:
    """Return float32 [link], its value in `covisits_{column}`. numba cannot read float16."""
    values = candidate_set.batch.tables.arrays[f"covisits_{column}"]
    return values.take(_find_covisit_links(candidate_set).entries).astype(np.float32, copy=False)


@compile_kernel
def _sum_by_candidate(
    values: FloatArray,
    event_weights: FloatArray,
    offsets: IntArray,
    positions: IntArray,
    candidate_count: int,
) -> FloatArray:
    """Return float64 [candidate], the weighted sum of its links' values."""
    sums = np.zeros(candidate_count)
    for event, weight in enumerate(event_weights):
        if weight:
            for link in range(np.uint64(offsets[event]), np.uint64(offsets[event + 1])):
                sums[positions[link]] += values[link] * weight
    return sums


@compile_kernel
def _match_entries(
    row_offsets: IntArray,
    neighbours: IntArray,
    query_items: IntArray,
    query_offsets: IntArray,
    weights: FloatArray,
    candidates: IntArray,
    candidate_offsets: IntArray,
    item_slots: IntArray,
) -> tuple[IntArray, IntArray, IntArray]:
    """Return the `offsets`, `entries` and `positions` of `_CovisitLinks`.

    `item_slots` [learned item] is zero on entry and on return. Meanwhile it holds candidates' positions + 1.
    """
    learned_count = len(row_offsets) - 1
    max_link_count = 0
    for event, item in enumerate(query_items):
        if weights[event] > 0 and item < learned_count:
            max_link_count += row_offsets[item + 1] - row_offsets[item]
    offsets = np.zeros(len(query_items) + 1, np.int64)
    entries, positions = np.empty(max_link_count + 1, np.int64), np.empty(max_link_count + 1, np.uint32)
    # Unsigned indices spare numba's test for negative indices.
    link_count = np.uint64(0)
    for query in range(len(query_offsets) - 1):
        start, stop = candidate_offsets[query], candidate_offsets[query + 1]
        for position in range(start, stop):
            if candidates[position] < learned_count:
                item_slots[candidates[position]] = position + 1
        for event in range(query_offsets[query], query_offsets[query + 1]):
            item = query_items[event]
            if weights[event] > 0 and item < learned_count:
                for entry in range(np.uint64(row_offsets[item]), np.uint64(row_offsets[item + 1])):
                    slot = item_slots[np.uint32(neighbours[entry])]
                    # Every entry is written and only a match is counted, which avoids a branch.
                    entries[link_count], positions[link_count] = entry, slot - 1
                    link_count += np.uint64(slot > 0)
            offsets[event + 1] = link_count
        for position in range(start, stop):
            if candidates[position] < learned_count:
                item_slots[candidates[position]] = 0
    return offsets, entries[: offsets[-1]], positions[: offsets[-1]]


@compile_kernel
def _accumulate_counts(
    links: _CovisitLinks,
    steps_from_end: IntArray,
    query_items: IntArray,
    candidates: IntArray,
    row_offsets: IntArray,
    fractions: FloatArray,
    recent_fractions: FloatArray,
    log_counts: FloatArray,
    totals: FloatArray,
) -> FloatArray:
    """Return the features of `compute_covisit_counts`.

    `fractions`, `recent_fractions` and `log_counts` are indexed by link, and `totals` by item.
    """
    offsets, entries, positions, event_weights = links
    sums = np.zeros((len(candidates), len(_COUNT_FEATURES)), np.float32)
    for event, item in enumerate(query_items):
        if offsets[event] == offsets[event + 1]:
            continue
        weight, is_last = np.float32(event_weights[event]), np.float32(steps_from_end[event] == 0)
        reverse_weight, cosine_weight = weight * totals[item], weight * np.sqrt(totals[item])
        rank_origin = row_offsets[item] - 1
        for link in range(np.uint64(offsets[event]), np.uint64(offsets[event + 1])):
            position, fraction = positions[link], fractions[link]
            sums[position, _LOG_COUNT] += weight * log_counts[link]
            sums[position, _SUPPORT] += weight
            sums[position, _STRONGEST] = max(sums[position, _STRONGEST], fraction)
            sums[position, _REVERSE] += reverse_weight * fraction
            sums[position, _COSINE] += cosine_weight * fraction
            sums[position, _RECENT] += weight * recent_fractions[link]
            sums[position, _LAST_LOG_COUNT] += is_last * log_counts[link]
            sums[position, _RANK] += weight / np.sqrt(np.float32(entries[link] - rank_origin))
    for position, candidate in enumerate(candidates):
        if sums[position, _SUPPORT]:
            candidate_total = totals[candidate] + np.float32(1)
            sums[position, _REVERSE] /= candidate_total
            sums[position, _COSINE] /= np.sqrt(candidate_total)
            for feature in range(_STRONGEST, _RECENT + 1):
                sums[position, feature] = np.sqrt(sums[position, feature])
    return sums.T
