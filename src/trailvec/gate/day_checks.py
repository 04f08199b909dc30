"""Checks of one day's event count and content against the valid days before it."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from trailvec.data.ragged import BoolArray, FloatArray
from trailvec.gate import thresholds
from trailvec.gate.coherence import CoherenceEstimate, check_coherence
from trailvec.gate.composition import check_duplicates, check_event_mix, check_session_length
from trailvec.gate.day_profiles import DayProfile, PairType
from trailvec.gate.id_changes import check_item_ids
from trailvec.gate.results import CheckResult, FailureCode
from trailvec.gate.volume import estimate_volume_baseline

_SATURDAY = 5
_COHERENCE_CODES = {"items": FailureCode.ITEM_COHERENCE, "users": FailureCode.REPEAT_COHERENCE}


def check_day_volume(
    profile: DayProfile, earlier: Sequence[DayProfile], *, may_be_partial: bool = False
) -> CheckResult | None:
    """Return a failure if the day is empty, far below its baseline, or below it with an outage of hours.

    Args:
        profile: The day to check.
        earlier: The valid days before it, oldest first.
        may_be_partial: Whether the log may have been exported during this day.
    """
    peers = _select_peer_days(profile, earlier)
    expected_sessions = median(peer.session_count for peer in peers) if peers else 0
    if expected_sessions < thresholds.MIN_BASELINE_SESSIONS:
        return None
    event_count, expected_count = profile.event_count, median(peer.event_count for peer in peers)
    if not event_count:
        return CheckResult(FailureCode.NO_EVENTS, baseline=expected_count)
    if failure := _check_outage(profile, peers, expected_count, may_be_partial):
        return failure
    noise_ratio = 1 - thresholds.EVENT_RATIO_Z_SCORE / expected_sessions**0.5
    min_ratio = max(min(thresholds.MIN_EVENT_RATIO, noise_ratio), thresholds.EVENT_RATIO_FLOOR)
    smallest_count = min(other.event_count for other in _select_recent_days(earlier))
    min_count = min(min_ratio * expected_count, thresholds.MIN_RATIO_TO_SMALLEST_DAY * smallest_count)
    if event_count >= min_count:
        return None
    return CheckResult(FailureCode.TOO_FEW_EVENTS, event_count, min_count, baseline=expected_count)


def check_day_content(profile: DayProfile, earlier: Sequence[DayProfile]) -> CheckResult | None:
    """Return the first failure in the day's item ids, duplicates, event types, sessions or coherence.

    Args:
        profile: The day to check.
        earlier: The valid days before it, oldest first.
    """
    recent = _select_recent_days(earlier)
    if not recent or profile.event_count < thresholds.MIN_DAILY_EVENTS:
        return None
    return (
        check_item_ids(profile, recent, estimate_volume_baseline(profile, earlier))
        or check_duplicates(profile.duplicate_fraction, [other.duplicate_fraction for other in recent])
        or _check_event_types(profile, recent)
        or check_event_mix(profile.event_mix, [other.event_mix for other in recent])
        or _check_session_length(profile, recent)
        or _check_top_item(profile, recent)
        or _check_day_coherence(profile, recent, "items")
        or _check_day_coherence(profile, recent, "users")
    )


def compute_outage_fraction(profile: DayProfile, others: Sequence[DayProfile]) -> float:
    """Return the median fraction of the other days' traffic that falls in one gap between the day's events.

    Args:
        profile: The day whose gaps are measured. For each other day, the gap with most traffic counts.
        others: The days that supply the distribution of traffic. Empty days are ignored.
    """
    fractions = []
    for other in others:
        if not other.event_count:
            continue
        times = other.time_offsets
        gap_starts = np.append(0, np.searchsorted(times, profile.time_offsets, "right"))
        gap_ends = np.append(np.searchsorted(times, profile.time_offsets), len(times))
        fractions.append(float((gap_ends - gap_starts).max()) / len(times))
    return median(fractions or [0])


def _select_recent_days(earlier: Sequence[DayProfile]) -> list[DayProfile]:
    return [other for other in earlier if other.event_count][-thresholds.RECENT_DAYS :]


def _select_peer_days(profile: DayProfile, earlier: Sequence[DayProfile]) -> list[DayProfile]:
    """Return the latest days on the same weekday. Without any, a working day gets all recent days."""
    weekday = profile.day.weekday()
    peers = [other for other in earlier if other.day.weekday() == weekday][-2 * thresholds.BASELINE_WEEKS :]
    if not peers and weekday < _SATURDAY:
        return _select_recent_days(earlier)
    open_peers = [peer for peer in peers if peer.event_count]
    if 2 * len(open_peers) <= len(peers):  # A weekday that is often closed has no expected volume.
        return []
    return open_peers[-thresholds.BASELINE_WEEKS :]


def _check_outage(
    profile: DayProfile, peers: Sequence[DayProfile], expected_count: float, may_be_partial: bool
) -> CheckResult | None:
    """Return a failure if the day lacks events and has a gap that sampling noise cannot explain."""
    outage_fraction = compute_outage_fraction(profile, peers)
    if outage_fraction <= thresholds.MIN_OUTAGE_FRACTION:
        return None
    # A union bound on the probability that independent sessions leave so long a gap.
    p_value = profile.session_count * (1 - outage_fraction) ** profile.session_count
    min_ratio = thresholds.MIN_EVENT_RATIO_WITH_OUTAGE
    if may_be_partial:
        min_ratio = thresholds.MIN_EVENT_RATIO_OF_LAST_DAY
    min_count = min_ratio * expected_count
    if p_value >= thresholds.MAX_OUTAGE_P_VALUE or profile.event_count >= min_count:
        return None
    return CheckResult(
        FailureCode.OUTAGE, profile.event_count, min_count, expected_count, traffic_fraction=outage_fraction
    )


def _check_event_types(profile: DayProfile, recent: Sequence[DayProfile]) -> CheckResult | None:
    """Return a failure if the day lacks an event type that is frequent on every recent day."""
    for event_type in sorted(recent[-1].event_mix.keys() - profile.event_mix.keys()):
        min_fraction = min(other.event_mix.get(event_type, 0) / other.event_count for other in recent)
        expected_count = min_fraction * profile.event_count
        if expected_count >= thresholds.MIN_EXPECTED_EVENTS_OF_TYPE:
            return CheckResult(
                FailureCode.MISSING_EVENT_TYPE, baseline=expected_count, subjects=(event_type,)
            )
    return None


def _check_session_length(profile: DayProfile, recent: Sequence[DayProfile]) -> CheckResult | None:
    if median(other.session_count for other in recent) < thresholds.MIN_DAILY_SESSIONS:
        return None
    return check_session_length(profile.mean_session_length, [other.mean_session_length for other in recent])


def _check_top_item(profile: DayProfile, recent: Sequence[DayProfile]) -> CheckResult | None:
    """Return a failure if one item is in most sessions, as when a tracking error adds it to all of them."""
    top_fraction, second_fraction = profile.top_item_fractions
    baseline = max(second_fraction, *(other.top_item_fractions[0] for other in recent))
    max_fraction = max(thresholds.MAX_TOP_ITEM_SESSION_FRACTION, thresholds.MAX_TOP_ITEM_RATIO * baseline)
    if profile.session_count < thresholds.MIN_DAILY_SESSIONS or top_fraction <= max_fraction:
        return None
    return CheckResult(FailureCode.DOMINANT_ITEM, top_fraction, max_fraction, baseline)


def _check_day_coherence(
    profile: DayProfile, recent: Sequence[DayProfile], pair_type: PairType
) -> CheckResult | None:
    """Return a failure if the day's pairs are incoherent, both with and without any promoted items."""
    recent = [
        other for other in recent[-thresholds.COHERENCE_BASELINE_DAYS :] if other.score_pairs(pair_type)
    ]
    if len(recent) < thresholds.MIN_COHERENCE_BASELINE_DAYS:
        return None
    # Items that are newer than the baseline days are excluded, so that a launch has no effect.
    item_mask = recent[0].mask_established_items()
    if not _compare_coherence(profile, recent, pair_type, item_mask):
        return None
    # A sale adds its items to sessions on any topic, so the failure must remain without them.
    is_promoted = _mask_promoted_items(profile, recent, pair_type, len(item_mask))
    return _compare_coherence(profile, recent, pair_type, item_mask & ~is_promoted)


def _compare_coherence(
    profile: DayProfile, recent: Sequence[DayProfile], pair_type: PairType, item_mask: BoolArray
) -> CheckResult | None:
    """Return a failure if the day's pairs of the masked items are significantly less coherent than before."""
    estimates = {}
    for other in (*recent, profile):
        scored_pairs = other.score_pairs(pair_type)
        estimates[other.day] = scored_pairs.estimate_coherence(item_mask) if scored_pairs else None
    estimate = estimates.pop(profile.day)
    means = {day: other.mean for day, other in estimates.items() if other}
    if estimate is None or len(means) < thresholds.MIN_COHERENCE_BASELINE_DAYS:
        return None
    deviation = _estimate_daily_deviation(np.array(list(means.values())))
    # A weekday may have its own users, so its latest mean can lower the baseline.
    weekday_means = [mean for day, mean in means.items() if day.weekday() == profile.day.weekday()]
    baseline_mean = min([median(means.values()), *weekday_means[-1:]])
    return check_coherence(
        _COHERENCE_CODES[pair_type],
        estimate=CoherenceEstimate(estimate.mean, max(estimate.standard_error, deviation)),
        baseline=CoherenceEstimate(baseline_mean, deviation / len(means) ** 0.5),
        min_ratio=thresholds.MIN_DAY_COHERENCE_RATIO,
        z_score=thresholds.DAY_COHERENCE_Z_SCORE,
    )


def _estimate_daily_deviation(means: FloatArray) -> float:
    """Return the standard deviation between days, from successive differences so that a trend cancels.

    It exceeds the standard error that the sessions within one day imply.
    """
    if len(means) > 2 * thresholds.MIN_COHERENCE_BASELINE_DAYS:
        # One outlier, such as a holiday or an undetected error, must not mask the next error.
        means = np.delete(means, np.abs(means - np.median(means)).argmax())
    return float(np.sqrt(np.square(np.diff(means)).mean() / 2))


def _mask_promoted_items(
    profile: DayProfile, recent: Sequence[DayProfile], pair_type: PairType, item_count: int
) -> BoolArray:
    """Return whether each item is in a large fraction of the day's pairs, far above its recent fraction."""
    pair_counts = np.bincount(profile.sample_pairs(pair_type).second_items, minlength=item_count)
    recent_items = np.concatenate([other.sample_pairs(pair_type).second_items for other in recent])
    recent_fractions = np.bincount(recent_items, minlength=item_count) / max(len(recent_items), 1)
    min_fractions = np.maximum(
        thresholds.MIN_PROMOTION_RATIO * recent_fractions, thresholds.MIN_PROMOTION_FRACTION
    )
    min_counts = np.maximum(min_fractions * pair_counts.sum(), thresholds.MIN_PROMOTION_PAIRS)
    is_promoted: BoolArray = pair_counts >= min_counts
    return is_promoted
