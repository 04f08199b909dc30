"""The result of an analysis. It holds aggregates only, and its field names are keys of `--json` output."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from trailvec.experiments.definition import EXPERIMENT_TAG_PREFIX, VariantName

type MetricName = Literal["revenue_per_user", "conversion_rate", "click_through_rate"]
type Conclusion = Literal["treatment", "control", "equivalent", "undecided", "withheld"]

METRIC_LABELS: Mapping[MetricName, str] = {
    "revenue_per_user": "revenue per user",
    "conversion_rate": "conversion rate",
    "click_through_rate": "click-through rate",
}


class MetricResult(BaseModel, frozen=True):
    """One metric in both variants. A rate is a fraction of users.

    Attributes:
        control: The control's mean.
        treatment: The treatment's mean.
        difference: Treatment minus control, adjusted for behaviour before exposure.
        low: The lower end of the difference's 95% interval.
        high: Its upper end.
    """

    control: float
    treatment: float
    difference: float
    low: float
    high: float


class ExperimentResult(BaseModel, frozen=True):
    """What an experiment shows so far.

    Attributes:
        experiment: Its name, or None for impressions that belong to no experiment of the registry.
        labels: What each variant serves, such as "version 7".
        until: The time of the newest impression or event that was counted.
        users: The number of exposed users in each variant.
        traffic: The intended fraction of users in the treatment.
        sample_ratio_mismatch: Whether `users` is too far from `traffic` to be chance.
        sample_ratio_p_value: That test's p-value.
        users_in_both_variants: The users with impressions of both. Each counts under the first.
        metrics: Each metric's result. Revenue is present only if a revenue expression was given.
        primary_metric: The metric that decides the conclusion.
        revenue_cap: The most revenue that one user counts for, or None if there is no cap.
        impression_rows: The number of impression rows that were used, and dropped for each reason.
        log_rows: The same for the behaviour log.
        duplicate_purchases: The exposed users' purchase rows that repeat another, and count only once.
        conclusion: The better variant; "equivalent" if any difference is negligible; "undecided" if more
            users are needed; or "withheld" if the split is invalid.
        users_needed: If undecided, about how many more users are needed, where that can be estimated.
        sentence: The conclusion in plain words.
        run_id: The MLflow run of the analysis.
    """

    experiment: str | None
    labels: dict[VariantName, str]
    until: datetime
    users: dict[VariantName, int]
    traffic: float
    sample_ratio_mismatch: bool
    sample_ratio_p_value: float
    users_in_both_variants: int
    metrics: dict[MetricName, MetricResult]
    primary_metric: MetricName
    revenue_cap: float | None
    impression_rows: dict[str, int]
    log_rows: dict[str, int]
    duplicate_purchases: int
    conclusion: Conclusion = "undecided"
    users_needed: int | None = None
    sentence: str = ""
    run_id: str | None = None


def parse_experiment_results(version_tags: Mapping[str, str]) -> dict[str, ExperimentResult]:
    """Return the latest result of each experiment in a version's tags, by the experiment's name."""
    return {
        key.removeprefix(EXPERIMENT_TAG_PREFIX): ExperimentResult.model_validate_json(text)
        for key, text in version_tags.items()
        if key.startswith(EXPERIMENT_TAG_PREFIX)
    }


def format_metric_value(metric: MetricName, value: float, sign: Literal["", "+"] = "") -> str:
    """Return a value of metric as text: a rate in percent, and revenue with at least three digits."""
    if metric != "revenue_per_user":
        return f"{value:{sign}.2%}"
    return f"{value:{sign},.2f}" if abs(value) >= 1 else f"{value:{sign}.3g}"
