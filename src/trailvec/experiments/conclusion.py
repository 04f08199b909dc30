"""Decide which variant to keep, and say so in one sentence."""

from trailvec.experiments.results import METRIC_LABELS, Conclusion, ExperimentResult, format_metric_value
from trailvec.experiments.statistics import estimate_additional_users

MIN_CONVERTED_USERS = 20
"""With fewer in both variants together, the variance of an outcome is too uncertain for any conclusion."""
EQUIVALENCE_MARGIN = 0.02
"""A difference below this fraction of the control's mean is negligible, so that every experiment can end."""


def add_conclusion(result: ExperimentResult) -> ExperimentResult:
    """Return result with its fields conclusion, users_needed and sentence."""
    conclusion = _choose_conclusion(result)
    users_needed = _estimate_users_needed(result) if conclusion == "undecided" else None
    result = result.model_copy(update={"conclusion": conclusion, "users_needed": users_needed})
    return result.model_copy(update={"sentence": _format_sentence(result)})


def _count_converted_users(result: ExperimentResult) -> int:
    rates = result.metrics["conversion_rate"]
    return round(rates.control * result.users["control"] + rates.treatment * result.users["treatment"])


def _choose_conclusion(result: ExperimentResult) -> Conclusion:
    metric = result.metrics[result.primary_metric]
    if result.sample_ratio_mismatch or result.users_in_both_variants:
        return "withheld"
    if _count_converted_users(result) < MIN_CONVERTED_USERS:
        return "undecided"
    if metric.low > 0:
        return "treatment"
    if metric.high < 0:
        return "control"
    is_negligible = max(metric.high, -metric.low) <= EQUIVALENCE_MARGIN * abs(metric.control)
    return "equivalent" if is_negligible else "undecided"


def _estimate_users_needed(result: ExperimentResult) -> int | None:
    """Return the users that would make the present difference significant or negligible, to two digits."""
    metric = result.metrics[result.primary_metric]
    magnitude = abs(metric.difference)
    target_half_width = max(magnitude, EQUIVALENCE_MARGIN * abs(metric.control) - magnitude)
    half_width = metric.high - metric.difference
    if _count_converted_users(result) < MIN_CONVERTED_USERS or not 0 < target_half_width < half_width:
        return None
    user_count = estimate_additional_users(sum(result.users.values()), half_width, target_half_width)
    return int(float(f"{user_count:.2g}"))


def _format_sentence(result: ExperimentResult) -> str:
    name = result.primary_metric
    metric = result.metrics[name]
    difference, low, high = (
        format_metric_value(name, value, "+") for value in (metric.difference, metric.low, metric.high)
    )
    if name != "revenue_per_user":
        difference = f"{difference.removesuffix('%')} points"
        low, high = low.removesuffix("%"), high.removesuffix("%")
    user_count = sum(result.users.values())
    evidence = (
        f"{result.labels['treatment']} changes {METRIC_LABELS[name]} by {difference} "
        f"(95% interval {low} to {high}) from {format_metric_value(name, metric.control)} with "
        f"{result.labels['control']}, over {user_count:,} users"
    )
    match result.conclusion:
        case "withheld" if result.users_in_both_variants:
            return (
                f"No conclusion: {result.users_in_both_variants:,} of {user_count:,} users saw both "
                "variants, so check that each user keeps one id and one variant."
            )
        case "withheld":
            return (
                f"No conclusion: the treatment has {result.users['treatment'] / user_count:.1%} of "
                f"{user_count:,} users instead of {result.traffic:.1%}, a sample ratio mismatch, so check "
                "the traffic and whether one variant loses impressions."
            )
        case "treatment" | "control":
            return f"Keep {result.labels[result.conclusion]}: {evidence}."
        case "equivalent":
            return f"Keep either variant, as they differ by less than {EQUIVALENCE_MARGIN:.0%}: {evidence}."
    if result.users_needed:
        return f"About {result.users_needed:,} more users are needed to decide: so far {evidence}."
    return (
        f"More users are needed to decide: {_count_converted_users(result):,} of {user_count:,} have "
        f"converted, and a conclusion needs at least {MIN_CONVERTED_USERS}."
    )
