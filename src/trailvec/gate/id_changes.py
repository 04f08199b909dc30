"""Detects a day on which all or part of the traffic logs known products under new item ids.

A product launch also brings new ids, but they are few, share sessions with known ids, or add traffic.
"""

from collections.abc import Sequence
from statistics import median

import numpy as np

from trailvec.data.ragged import BoolArray, IntArray, RaggedArray
from trailvec.gate import thresholds
from trailvec.gate.day_profiles import DayProfile, SessionSample
from trailvec.gate.id_aliases import get_min_alias_fraction
from trailvec.gate.results import CheckResult, FailureCode
from trailvec.gate.volume import VolumeBaseline


def check_item_ids(
    profile: DayProfile, recent: Sequence[DayProfile], baseline: VolumeBaseline | None
) -> CheckResult | None:
    """Return a failure if the day has foreign, altered or replaced item ids.

    Args:
        profile: The day to check.
        recent: The latest valid days with events. It must not be empty.
        baseline: The day's expected session count, if the log is long enough to have one.
    """
    # All items are new on the log's first day, so its fraction of 0 is no baseline.
    seen_fractions = [other.seen_fraction for other in recent if other.seen_fraction]
    expected_fraction = median(seen_fractions or [thresholds.DEFAULT_SEEN_FRACTION])
    excess_fraction = expected_fraction - profile.known_fraction
    return (
        _check_foreign_ids(profile, recent, expected_fraction)
        or _check_id_aliases(profile, recent, excess_fraction)
        or _check_id_replacement(profile, baseline, excess_fraction)
    )


def _check_foreign_ids(
    profile: DayProfile, recent: Sequence[DayProfile], expected_fraction: float
) -> CheckResult | None:
    """Return a failure if known items have lost most of their fraction, and also much of their traffic."""
    min_fraction = thresholds.MIN_KNOWN_FRACTION_RATIO * expected_fraction
    expected_count = median(other.event_count for other in recent)
    min_known_count = thresholds.MIN_KNOWN_EVENT_RATIO * expected_fraction * expected_count
    known_count = profile.known_fraction * profile.event_count
    if profile.known_fraction >= min_fraction or known_count >= min_known_count:
        return None
    return CheckResult(
        FailureCode.FOREIGN_IDS, 1 - profile.known_fraction, 1 - min_fraction, baseline=1 - expected_fraction
    )


def _check_id_aliases(
    profile: DayProfile, recent: Sequence[DayProfile], excess_fraction: float
) -> CheckResult | None:
    """Return a failure if the day's new ids are known ids in another case, or truncated."""
    min_fraction = get_min_alias_fraction(excess_fraction)
    if 1 - profile.known_fraction < min_fraction:  # An upper bound, which avoids the search for aliases.
        return None
    fraction = profile.compute_alias_fraction()
    if fraction < min_fraction:
        return None
    recent_fraction = median(other.compute_alias_fraction() for other in recent)
    if fraction < thresholds.MIN_ALIAS_GROWTH * recent_fraction:
        return None
    return CheckResult(FailureCode.ALTERED_IDS, fraction, min_fraction, baseline=recent_fraction)


def _check_id_replacement(
    profile: DayProfile, baseline: VolumeBaseline | None, excess_fraction: float
) -> CheckResult | None:
    """Return a failure if sessions on a separate set of new ids replace sessions on the known ids."""
    if excess_fraction < thresholds.MIN_EXCESS_NEW_FRACTION:
        return None
    sample = profile.sample_sessions()
    is_new = sample.is_new_item[sample.items.values]
    if _compute_assortativity(sample.items, is_new) < thresholds.MIN_ASSORTATIVITY:
        return None
    diversity_ratio = _compute_diversity_ratio(sample.items, is_new)
    if diversity_ratio < thresholds.MIN_DIVERSITY_RATIO:
        return None
    is_foreign = sample.items.filter_values(~is_new).lengths == 0
    known_count = profile.session_count * (1 - excess_fraction)
    returning_ratio = _compute_returning_ratio(sample, is_foreign)
    if returning_ratio is not None and returning_ratio < thresholds.MAX_NEW_AUDIENCE_RATIO:
        # New users indicate a new market, unless the known items have lost sessions.
        is_replaced = baseline is not None and baseline.get_z_score(known_count) < -thresholds.VOLUME_Z_SCORE
    elif returning_ratio is not None and diversity_ratio >= thresholds.CATALOG_DIVERSITY_RATIO:
        is_replaced = True  # Existing users are on an entirely different catalogue, at any volume.
    elif sample.is_rejected_item[sample.items.values[is_new]].mean() >= thresholds.MIN_REJECTED_ID_FRACTION:
        is_replaced = True  # The error of a rejected day continues, at any volume.
    else:
        is_replaced = baseline is None or not _has_added_traffic(baseline, profile.session_count, known_count)
    return CheckResult(FailureCode.REPLACED_IDS, float(is_foreign.mean())) if is_replaced else None


def _compute_assortativity(items: RaggedArray, is_new: BoolArray) -> float:
    """Return how far above random the items that share a session with a new item are new too, up to 1."""
    is_paired = items.lengths > 1
    lengths, new_counts = items.lengths[is_paired], items.filter_values(is_new).lengths[is_paired]
    if np.count_nonzero(new_counts) < thresholds.MIN_ID_CHANGE_SESSIONS:
        return 0
    new_fraction = new_counts.sum() / lengths.sum()
    if new_fraction == 1:
        return 1
    new_partner_fraction = np.average((new_counts - 1) / (lengths - 1), weights=new_counts)
    return float((new_partner_fraction - new_fraction) / (1 - new_fraction))


def _compute_diversity_ratio(items: RaggedArray, is_new: BoolArray) -> float:
    """Return distinct new items over distinct known items, in samples of equal size."""
    new_items, known_items = items.values[is_new], items.values[~is_new]
    sample_size = min(len(new_items), len(known_items))
    if not sample_size:
        return np.inf
    return _count_distinct_items(new_items, sample_size) / _count_distinct_items(known_items, sample_size)


def _count_distinct_items(items: IntArray, sample_size: int) -> int:
    """Return the number of distinct values in an evenly spaced sample of the sorted `items`."""
    positions = np.linspace(0, len(items) - 1, sample_size).astype(np.int64)
    return len(np.unique(np.sort(items)[positions]))


def _compute_returning_ratio(sample: SessionSample, is_foreign: BoolArray) -> float | None:
    """Return returning users' fraction of the foreign sessions over that of the others. None if too few."""
    if is_foreign.all():
        return None
    expected_count = sample.is_returning[~is_foreign].mean() * is_foreign.sum()
    if expected_count < thresholds.MIN_ID_CHANGE_SESSIONS:
        return None
    return float(sample.is_returning[is_foreign].sum() / expected_count)


def _has_added_traffic(baseline: VolumeBaseline, session_count: int, known_count: float) -> bool:
    """Return whether the sessions on new ids are in addition to the baseline, and not part of it."""
    min_z_score = max(thresholds.GROWTH_Z_SCORE, -baseline.get_z_score(known_count))
    return baseline.get_z_score(session_count) > min_z_score
