"""Features of a user's history, and of a candidate's occurrences in it.

Most features of a candidate's occurrences are MISSING_VALUE if it has none. So are the features of times and
event types if the caller omits those.
"""

import numpy as np

from trailvec.data.queries import QueryType
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.candidates.covisitation import get_covisit_matrix
from trailvec.ranking.features import MISSING_VALUE, register_features
from trailvec.ranking.history_profiles import (
    MAX_PROFILE_ITEMS,
    NO_DECAY,
    PREFERENCE_DECAY,
    RECENT_DECAY,
    compute_preference_weights,
    get_history_profiles,
)
from trailvec.ranking.memoization import memoize
from trailvec.ranking.sparse import SparseItemMatrix, sum_weighted_rows

_HISTORY: tuple[QueryType, ...] = ("history",)
_REPEAT_DECAYS = (NO_DECAY, 0.95, RECENT_DECAY, 0.6)
REPEAT_FEATURES = tuple(f"again_{decay}" for decay in _REPEAT_DECAYS)
TARGET_REPEAT_FEATURES = ("again_success", "again_success_lately")
_DAY_FEATURES = ("days_since_last", "days_between", "days_overdue", "again_by_days", "user_days", "user_gap")
_REPEAT_STATISTICS = (
    "buyers",
    "return_rate",
    "next_rate",
    "later_rate",
    "latest",
    "latest_few",
    "latest_many",
)
"""The columns of the learned array `habit_columns`."""
_VECTOR_DECAYS = (0.9, 0.3)
"""The session decays of `cosine_history` and `cosine_lately`."""
_ODDS_EPSILON = 1e-4
"""Keeps the log-odds of a frequency of 0 finite."""
_NON_TARGET_WEIGHT = 0.01
"""The weight of an occurrence with no target event, among the target repeats."""
_FIRST_OCCURRENCE_DISCOUNT = 0.7
"""An item's first occurrence starts the measured span, so it is weak evidence of a rate."""
_GAP_EPSILON_DAYS = 0.1
_HALF_WEIGHT_DAYS = 30
"""In `again_by_days`, an occurrence of this age has half the weight of a current one."""


@register_features(*REPEAT_FEATURES, query_types=_HISTORY)
def compute_repeat_odds(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return the log-odds of the decayed fraction of the user's sessions that hold a candidate."""
    return [_compute_frequency_log_odds(candidate_set, decay, 1.0) for decay in _REPEAT_DECAYS]


@register_features(*TARGET_REPEAT_FEATURES, required_arrays=("log_successes",), query_types=_HISTORY)
def compute_target_repeat_odds(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return those log-odds for target events, without and with decay. An event of unknown type counts."""
    batch = candidate_set.batch
    profiles, codes = get_history_profiles(batch), batch.queries.event_type_codes
    weights = np.ones(len(profiles.sessions_from_end))
    if codes is not None:
        is_target = np.append(batch.tables.arrays["log_successes"], True)[codes]
        has_target = np.bincount(profiles.occurrence_indices, is_target) > 0
        weights = np.maximum(has_target, _NON_TARGET_WEIGHT)
    return [_compute_frequency_log_odds(candidate_set, decay, weights) for decay in (NO_DECAY, RECENT_DECAY)]


@register_features(
    "own_sessions",
    "own_events",
    "since_last",
    "since_first",
    "share_since_first",
    "usual_gap",
    "overdue",
    "share_of_lines",
    "share_of_lines_lately",
    "last_session_size",
    query_types=_HISTORY,
)
def compute_occurrence_features(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return features of a candidate's occurrences in the history. Distances are in sessions.

    own_sessions: The number of occurrences.
    own_events: The mean number of events in one.
    since_last, since_first: The sessions after its last and its first occurrence.
    share_since_first: The fraction of sessions that hold it, from its first occurrence on.
    usual_gap: The mean distance between occurrences.
    overdue: The distance from its last occurrence to the next session, divided by that mean.
    share_of_lines: The sum of 1 / sqrt(session size) over its occurrences, divided by the session count.
    share_of_lines_lately: The decayed sum of the same.
    last_session_size: The number of distinct items in the session of its last occurrence.
    """
    profiles = get_history_profiles(candidate_set.batch)
    counts = profiles.occurrence_counts
    since_first = profiles.sessions_from_end[profiles.first_occurrences]
    since_last = profiles.sessions_from_end[profiles.last_occurrences]
    mean_gaps = (since_first - since_last) / np.maximum(counts - 1, 1)
    event_counts = np.bincount(profiles.occurrence_indices).astype(float)
    size_weights = profiles.session_sizes**-0.5
    rows = [
        counts,
        profiles.sum_by_item(event_counts) / counts,
        since_last,
        since_first,
        (counts - _FIRST_OCCURRENCE_DISCOUNT) / (since_first + 1),
        mean_gaps,
        np.where(counts > 1, (since_last + 1) / np.maximum(mean_gaps, 1), 0),
        profiles.sum_by_item(size_weights) / profiles.session_counts.repeat(profiles.items.lengths),
        profiles.sum_by_item(PREFERENCE_DECAY**profiles.sessions_from_end * size_weights),
        profiles.session_sizes[profiles.last_occurrences],
    ]
    return [_map_to_candidates(candidate_set, values) for values in rows]


@register_features(
    "sessions",
    "distinct_items",
    "usual_size",
    "last_size",
    "repeat_share",
    "last_repeat_share",
    "usual_count",
    query_types=_HISTORY,
)
def compute_user_features(candidate_set: CandidateSet) -> FloatArray:
    """Return features of each candidate's history.

    sessions, distinct_items: Their counts.
    usual_size, last_size: The distinct items in the mean session and in the last one.
    repeat_share, last_repeat_share: The fraction of occurrences that are repeats, overall and in the last.
    usual_count: The mean over its items of the log of their event count relative to the mean item's.
    """
    tables, profiles = candidate_set.batch.tables, get_history_profiles(candidate_set.batch)
    items, counts = profiles.items, profiles.occurrence_counts
    is_in_last_session = profiles.sessions_from_end[profiles.last_occurrences] == 0
    log_popularity = np.log(tables.get_item_values(None) / tables.counts.mean())
    occurrence_totals, last_sizes, last_repeat_counts, popularity_sums = (
        np.add.reduceat(values, items.offsets[:-1], dtype=float)
        for values in (
            counts,
            is_in_last_session,
            is_in_last_session & (counts > 1),
            log_popularity[items.values],
        )
    )
    rows = [
        profiles.session_counts,
        items.lengths,
        occurrence_totals / profiles.session_counts,
        last_sizes,
        1 - items.lengths / occurrence_totals,
        last_repeat_counts / last_sizes,
        popularity_sums / items.lengths,
    ]
    return np.array(rows, np.float32).take(candidate_set.query_indices, axis=1)


@register_features(*_DAY_FEATURES, required_arrays=("log_is_timed",), query_types=_HISTORY)
def compute_day_features(candidate_set: CandidateSet) -> FloatArray:
    """Return features in days, measured up to the user's last event.

    days_since_last: Since the candidate's last occurrence.
    days_between: The mean gap between its occurrences.
    days_overdue: The time from its last occurrence to the next session, divided by that mean. The next
        session is assumed to follow after `user_gap`.
    again_by_days: Its occurrences, weighted by their age.
    user_days: The span of the history.
    user_gap: The mean gap between the history's sessions.
    """
    profiles, query_indices = get_history_profiles(candidate_set.batch), candidate_set.query_indices
    age_days = profiles.age_days
    if age_days is None:
        return np.full((len(_DAY_FEATURES), len(query_indices)), MISSING_VALUE, np.float32)
    counts = profiles.occurrence_counts
    first_ages, last_ages = age_days[profiles.first_occurrences], age_days[profiles.last_occurrences]
    history_spans = np.maximum.reduceat(first_ages, profiles.items.offsets[:-1])
    session_gaps = history_spans / np.maximum(profiles.session_counts - 1, 1)
    item_gaps = (first_ages - last_ages) / np.maximum(counts - 1, 1)
    ages_at_next_session = last_ages + session_gaps.repeat(profiles.items.lengths)
    overdue_ratios = np.where(counts > 1, ages_at_next_session / (item_gaps + _GAP_EPSILON_DAYS), 0)
    decayed_counts = profiles.sum_by_item(1 / (1 + age_days / _HALF_WEIGHT_DAYS))
    item_rows = (last_ages, item_gaps, overdue_ratios, decayed_counts)
    rows = [_map_to_candidates(candidate_set, values) for values in item_rows]
    features = np.array([*rows, history_spans[query_indices], session_gaps[query_indices]], np.float32)
    features[:, np.isnan(history_spans)[query_indices]] = MISSING_VALUE
    return features


@register_features(
    "again_by_kind", "rarest_kind_ever", required_arrays=("log_kind_rarity",), query_types=_HISTORY
)
def compute_history_event_types(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return a candidate's decayed frequency weighted by event type rarity, and its highest rarity."""
    batch = candidate_set.batch
    profiles, codes = get_history_profiles(batch), batch.queries.event_type_codes
    max_rarities = np.full(len(profiles.sessions_from_end), MISSING_VALUE, np.float64)
    if codes is not None:
        event_rarities = np.append(batch.tables.arrays["log_kind_rarity"], MISSING_VALUE)[codes]
        np.maximum.at(max_rarities, profiles.occurrence_indices, event_rarities)
    rows = (
        profiles.compute_decayed_frequencies(RECENT_DECAY, max_rarities),
        np.maximum.reduceat(max_rarities, profiles.first_occurrences),
    )
    return [_map_to_candidates(candidate_set, values) for values in rows]


@register_features(
    *_REPEAT_STATISTICS, "latest_trend", "few_trend", required_arrays=("habit_columns",), query_types=_HISTORY
)
def compute_repeat_statistics(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return a candidate's statistics over all users. An inferred item gets the rarest learned item's.

    buyers: The log of the fraction of users who have it.
    return_rate, next_rate, later_rate: How often they repeat it: ever, in the next session, and per session.
    latest, latest_few, latest_many: The log of its fraction of users' last sessions, by increasing window.
    latest_trend, few_trend: The first two of those minus the third.
    """
    statistics = candidate_set.batch.tables.arrays["habit_columns"]
    rows = statistics.take(candidate_set.candidates.values, axis=0, mode="clip").T
    short_window, medium_window, long_window = rows[-3:]
    return [*rows, short_window - long_window, medium_window - long_window]


@register_features(
    "taste",
    "taste_lift",
    "sequel",
    "sequel_lift",
    "sequel_last",
    "company_last",
    required_arrays=("taste_values", "sequel_values", "covisits_shares"),
    query_types=_HISTORY,
)
def compute_history_cooccurrences(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return a candidate's co-occurrence with the history's items, among all users.

    taste: Its excess probability among the users of those items.
    sequel: Its excess probability in sessions adjacent to those items'.
    taste_lift, sequel_lift: Those two divided by the fraction of users who have the candidate.
    sequel_last: `sequel` for the items of the last session only.
    company_last: Its fraction of the co-visits of the last session's items.
    """
    batch, candidates = candidate_set.batch, candidate_set.candidates
    profiles, arrays = get_history_profiles(batch), batch.tables.arrays
    history_items = compute_preference_weights(batch)
    last_session_weights = profiles.sum_by_item((profiles.sessions_from_end == 0) / profiles.session_sizes)
    last_session_items = profiles.select_top_items(last_session_weights, MAX_PROFILE_ITEMS)
    user_matrix = SparseItemMatrix.from_named_arrays(arrays, "taste")
    next_session_matrix = SparseItemMatrix.from_named_arrays(arrays, "sequel")

    def sum_rows(matrix: SparseItemMatrix, items: RaggedArray, weights: FloatArray) -> FloatArray:
        return sum_weighted_rows(
            matrix, items.values, items.offsets, weights, candidates.values, candidates.offsets
        )

    user_scores = sum_rows(user_matrix, *history_items)
    next_session_scores = sum_rows(next_session_matrix, *history_items)
    log_user_fractions = arrays["habit_columns"][:, _REPEAT_STATISTICS.index("buyers")]
    user_fractions = np.exp(log_user_fractions.take(candidates.values, mode="clip"))
    return [
        user_scores,
        user_scores / user_fractions,
        next_session_scores,
        next_session_scores / user_fractions,
        sum_rows(next_session_matrix, *last_session_items),
        sum_rows(get_covisit_matrix(batch.tables, "shares"), *last_session_items),
    ]


@register_features("cosine_history", "cosine_lately", query_types=_HISTORY)
def compute_history_similarities(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return a candidate's similarity to the history's vector, with a slow and a fast session decay."""
    batch = candidate_set.batch
    profiles = get_history_profiles(batch)
    occurrences = profiles.occurrence_indices
    event_fractions = 1 / np.bincount(occurrences)[occurrences]  # Each occurrence counts once.
    sessions_from_end = profiles.sessions_from_end[occurrences]
    return [
        candidate_set.compute_query_similarity(batch.base.score, event_fractions * decay**sessions_from_end)
        for decay in _VECTOR_DECAYS
    ]


@memoize
def _find_profile_positions(candidate_set: CandidateSet) -> IntArray:
    """Return [candidate], its position among the profile items, or -1."""
    profile_keys = get_history_profiles(candidate_set.batch).items.pair_keys
    candidate_keys = candidate_set.query_indices << 32 | candidate_set.candidates.values
    positions = np.searchsorted(profile_keys, candidate_keys)
    return np.where(profile_keys.take(positions, mode="clip") == candidate_keys, positions, -1)


def _map_to_candidates(
    candidate_set: CandidateSet, values: FloatArray | IntArray, default: float = MISSING_VALUE
) -> FloatArray:
    """Return [candidate], its one of `values` [profile item], or `default` if it is not in the history."""
    candidate_values: FloatArray = np.append(values, default)[_find_profile_positions(candidate_set)]
    return candidate_values


def _compute_frequency_log_odds(
    candidate_set: CandidateSet, decay: float, weights: FloatArray | float
) -> FloatArray:
    item_frequencies = get_history_profiles(candidate_set.batch).compute_decayed_frequencies(decay, weights)
    frequencies = _map_to_candidates(candidate_set, item_frequencies, default=0)
    log_odds: FloatArray = np.log((frequencies + _ODDS_EPSILON) / (1 - frequencies + _ODDS_EPSILON))
    return log_odds
