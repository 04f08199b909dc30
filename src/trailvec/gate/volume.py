"""Detects a day that lacks part of its traffic at all hours, as when one platform's events are missing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import islice, takewhile
from math import log, sqrt
from statistics import median

import numpy as np

from trailvec.gate import thresholds
from trailvec.gate.day_profiles import DayProfile
from trailvec.gate.results import CheckResult, FailureCode

MAD_TO_STANDARD_DEVIATION = 1.4826
"""A normal distribution's standard deviation divided by its median absolute deviation."""


@dataclass(frozen=True)
class VolumeBaseline:
    """The session count to expect on one day.

    Attributes:
        expected_count: The median session count of the latest comparable days.
        min_count: The smallest session count of any comparable day.
        log_deviation: The standard deviation of the logarithm of a valid day's session count.
    """

    expected_count: float
    min_count: float
    log_deviation: float

    def get_z_score(self, session_count: float) -> float:
        """Return the standard deviations by which `session_count` exceeds the baseline, in log scale."""
        return log(max(session_count, 1) / self.expected_count) / self.log_deviation


def estimate_volume_baseline(profile: DayProfile, earlier: Sequence[DayProfile]) -> VolumeBaseline | None:
    """Return the baseline of `profile`'s day, or None if `earlier` lacks its weekday or is too sparse.

    Args:
        profile: The day to estimate. The baseline covers only the hours up to its last event.
        earlier: The valid days before it, oldest first. The first is ignored, since it may be partial.
    """
    history = _select_history(profile.day, earlier[1:])
    peers = [other for other in history if other.day.weekday() == profile.day.weekday()]
    if not peers or len(history) < thresholds.MIN_VOLUME_SAMPLE_SIZE:
        return None
    session_counts = {other.day: other.session_count for other in history}
    weekly_changes = [
        abs(log(count / session_counts[day - timedelta(weeks=1)]))
        for day, count in session_counts.items()
        if day - timedelta(weeks=1) in session_counts
    ]
    deviations = []
    if len(peers) < 2 or len(weekly_changes) < thresholds.MIN_VOLUME_SAMPLE_SIZE:
        peers = history  # A short log has no weekday pattern to measure.
    else:
        deviations.append(median(weekly_changes) * MAD_TO_STANDARD_DEVIATION / sqrt(2))
    peer_counts = [peer.session_count for peer in peers]
    if len(peers) >= thresholds.BASELINE_WEEKS:  # Some weekdays vary more than the others.
        deviations.append(sqrt(np.square(np.diff(np.log(peer_counts))).mean() / 2))
    covered_fraction = _compute_covered_fraction(profile, peers[-thresholds.BASELINE_WEEKS :])
    expected_count = covered_fraction * median(peer_counts[-thresholds.BASELINE_WEEKS :])
    if expected_count < thresholds.MIN_BASELINE_SESSIONS:
        return None
    poisson_deviation = 1 / sqrt(expected_count)
    return VolumeBaseline(
        expected_count=expected_count,
        min_count=covered_fraction * min(peer_counts),
        log_deviation=max(poisson_deviation, *deviations),
    )


def check_low_volume(
    profile: DayProfile, earlier: Sequence[DayProfile], later: Iterable[DayProfile]
) -> CheckResult | None:
    """Return a failure if the day, alone or with adjacent low days, has significantly too few sessions.

    Args:
        profile: The day to check.
        earlier: The valid days before it, oldest first.
        later: The trading days after it, in order. It is consumed only if the day is low.
    """
    baseline = estimate_volume_baseline(profile, earlier)
    if baseline is None:
        return None
    min_count = min(
        thresholds.MAX_LOW_VOLUME_RATIO * baseline.expected_count,
        thresholds.MAX_LOW_VOLUME_RATIO_TO_MINIMUM * baseline.min_count,
    )
    if profile.session_count >= min_count:
        return None
    z_score = baseline.get_z_score(profile.session_count)
    earlier_z_scores = (
        _compute_low_z_score(earlier[index], earlier[:index])
        for index in reversed(range(len(earlier)))
        if earlier[index].event_count
    )
    later_z_scores = (_compute_low_z_score(other, earlier) for other in later)
    z_scores = [z_score]
    for adjacent_z_scores in (earlier_z_scores, later_z_scores):
        z_scores += takewhile(bool, islice(adjacent_z_scores, thresholds.MAX_ADJACENT_DAYS))
    pooled_z_score = sum(z_scores) / sqrt(len(z_scores))  # Stouffer's method
    if min(z_score, pooled_z_score) > -thresholds.VOLUME_Z_SCORE:
        return None
    return CheckResult(FailureCode.LOW_VOLUME, profile.session_count, min_count, baseline.expected_count)


def _select_history(day: date, earlier: Sequence[DayProfile]) -> list[DayProfile]:
    """Return the latest trading days of `earlier`, back to the last gap longer than MAX_HISTORY_GAP."""
    history, next_day = list[DayProfile](), day
    for profile in reversed(earlier[-thresholds.VOLUME_HISTORY_DAYS :]):
        if next_day - profile.day > thresholds.MAX_HISTORY_GAP:
            break
        if profile.event_count:
            history.append(profile)
            next_day = profile.day
    return history[::-1]


def _compute_low_z_score(profile: DayProfile, earlier: Sequence[DayProfile]) -> float:
    """Return the day's z-score if its volume is low, and otherwise 0."""
    baseline = estimate_volume_baseline(profile, earlier)
    if baseline is None or profile.session_count >= thresholds.MAX_LOW_VOLUME_RATIO * baseline.expected_count:
        return 0
    return baseline.get_z_score(profile.session_count)


def _compute_covered_fraction(profile: DayProfile, peers: Sequence[DayProfile]) -> float:
    """Return the fraction of the peers' traffic that precedes the time of day of `profile`'s last event."""
    last_offset = profile.time_offsets.max(initial=0)
    return median(float(np.mean(peer.time_offsets <= last_offset)) for peer in peers)
