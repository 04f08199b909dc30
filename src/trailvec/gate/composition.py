"""Checks of duplicates, event types and session length, which apply alike to one day and to a whole log.

A day's baselines are the recent valid days. A whole log's only baseline is the champion's log.
"""

from collections.abc import Mapping, Sequence
from statistics import median

from trailvec.gate import thresholds
from trailvec.gate.results import CheckResult, FailureCode


def check_duplicates(fraction: float, baselines: Sequence[float]) -> CheckResult | None:
    """Return a failure if the fraction of duplicate rows is far above every baseline.

    Args:
        fraction: The fraction of rows that duplicate another row.
        baselines: The same fraction for each baseline. It must not be empty.
    """
    max_fraction = max(baselines) + thresholds.MAX_DUPLICATE_INCREASE
    if fraction <= max_fraction:
        return None
    return CheckResult(FailureCode.DUPLICATES, fraction, max_fraction, baseline=max(baselines))


def check_event_mix(
    event_mix: Mapping[str, int], baselines: Sequence[Mapping[str, int]]
) -> CheckResult | None:
    """Return a failure if the distribution of event types is far from every baseline.

    Args:
        event_mix: The number of events of each type.
        baselines: The same counts for each baseline. It must not be empty.
    """
    distance = min(_compute_total_variation(event_mix, baseline) for baseline in baselines)
    if distance <= thresholds.MAX_EVENT_MIX_DISTANCE:
        return None
    return CheckResult(FailureCode.EVENT_MIX, distance, thresholds.MAX_EVENT_MIX_DISTANCE)


def check_session_length(mean_length: float, baselines: Sequence[float]) -> CheckResult | None:
    """Return a failure if sessions are far shorter or far longer than in every baseline.

    Args:
        mean_length: The mean number of events per session.
        baselines: The same mean for each baseline. It must not be empty.
    """
    # Every session has a first event, so only the following events are compared.
    following_events = mean_length - 1
    lower_limit = (min(baselines) - 1) / thresholds.MAX_SESSION_SHRINKAGE
    upper_limit = thresholds.MAX_SESSION_GROWTH * max(baselines)
    if lower_limit <= following_events <= upper_limit:
        return None
    limit = lower_limit if following_events < lower_limit else upper_limit
    return CheckResult(FailureCode.SESSION_LENGTH, mean_length, limit + 1, baseline=median(baselines))


def _compute_total_variation(first: Mapping[str, int], second: Mapping[str, int]) -> float:
    """Return the fraction of events whose type must change to turn one distribution into the other."""
    first_total, second_total = sum(first.values()), sum(second.values())
    if not (first_total and second_total):
        return 0
    differences = (
        abs(first.get(event_type, 0) / first_total - second.get(event_type, 0) / second_total)
        for event_type in {**first, **second}
    )
    return sum(differences) / 2
