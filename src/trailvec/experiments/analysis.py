"""Join impressions with the behaviour log, and compare the outcomes of the variants' users."""

import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import schemas, sql
from trailvec.data.ragged import BoolArray, FloatArray, IntArray
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.errors import DataError
from trailvec.experiments import statistics
from trailvec.experiments.conclusion import add_conclusion
from trailvec.experiments.definition import DEFAULT_TRAFFIC, VARIANT_NAMES, Experiment
from trailvec.experiments.inputs import StagedRows, stage_events, stage_impressions
from trailvec.experiments.results import ExperimentResult, MetricName, MetricResult
from trailvec.ingest.error_translation import translate_ingest_errors
from trailvec.ingest.resources import get_worker_count, get_working_memory
from trailvec.ingest.timestamps import to_datetime, to_microseconds
from trailvec.settings import Settings

CLICK_WINDOW_MICROSECONDS = 30 * 60 * 10**6
"""An event on a listed item is a click for this long after the impression: the default session gap."""
MAX_HISTORY_POINTS = 60
"""The history has a point for each day, or for every few days of a longer experiment."""


@dataclass(frozen=True)
class AnalysisOptions:
    """The arguments of an analysis that are not settings.

    Attributes:
        experiment: The experiment's name. Default: the latest, if the impressions name their experiments.
        revenue: A column of the log, or a SQL expression of its columns, with a purchase's amount.
        target: The event types that are purchases. Default: those whose names say so.
        traffic: The intended fraction of users in the treatment. Default: the experiment's, or one half.
    """

    experiment: str | None = None
    revenue: str | None = None
    target: tuple[str, ...] = ()
    traffic: float | None = None


class Analysis(NamedTuple):
    """A result, the registry's experiment that it belongs to, and its primary metric at earlier times."""

    result: ExperimentResult
    experiment: Experiment | None
    history: dict[datetime, MetricResult]


@dataclass(frozen=True)
class UserOutcomes:
    """The exposed users, by the time of their first impression. Times are microseconds since 1970 UTC.

    Attributes:
        exposure_times: Each user's first impression.
        is_treated: Whether it was the treatment's.
        has_clicked: Whether the user had an event on a listed item.
        covariates: Standardized behaviour before exposure; shape (covariate_count, user_count).
        purchase_users: For each purchase after exposure, its user's index.
        purchase_times: Its time.
        purchase_revenues: Its amount.
    """

    exposure_times: IntArray
    is_treated: BoolArray
    has_clicked: BoolArray
    covariates: FloatArray
    purchase_users: IntArray
    purchase_times: IntArray
    purchase_revenues: FloatArray

    @classmethod
    def from_table(cls, users: pa.Table) -> UserOutcomes:
        """Return the outcomes in users, the result of sql/experiment_users.sql."""
        covariates = np.stack(
            [
                statistics.cap_revenues(users["prior_revenue"].to_numpy()),
                np.log1p(users["prior_purchase_count"].to_numpy()),
                np.log1p(users["prior_event_count"].to_numpy()),
            ]
        )
        deviations = covariates.std(axis=1, keepdims=True)
        purchases = pc.list_flatten(users["purchases"])
        return cls(
            exposure_times=users["exposure_time"].to_numpy(),
            is_treated=users["is_treated"].to_numpy(),
            has_clicked=users["has_clicked"].to_numpy(),
            covariates=covariates / np.where(deviations > 0, deviations, 1),
            purchase_users=pc.list_parent_indices(users["purchases"]).to_numpy(),
            purchase_times=pc.struct_field(purchases, "time").to_numpy(),
            purchase_revenues=pc.struct_field(purchases, "revenue").to_numpy(),
        )

    def compute_values(self, metric: MetricName, until: int) -> FloatArray:
        """Return metric's value for each user who was exposed by `until`, from the purchases made by then."""
        user_count = int(np.searchsorted(self.exposure_times, until, side="right"))
        if metric == "click_through_rate":
            return self.has_clicked[:user_count].astype(np.float64)
        is_counted = self.purchase_times <= until
        buyers = self.purchase_users[is_counted]
        if metric == "conversion_rate":
            return (np.bincount(buyers, minlength=user_count) > 0).astype(np.float64)
        revenues = np.bincount(buyers, self.purchase_revenues[is_counted], minlength=user_count)
        return statistics.cap_revenues(revenues.astype(np.float64))

    def compare_variants(self, metric: MetricName, until: int) -> MetricResult | None:
        """Return metric's result at the time `until`, or None if a variant had no user by then."""
        values = self.compute_values(metric, until)
        is_treated = self.is_treated[: len(values)]
        if is_treated.all() or not is_treated.any():
            return None
        covariates = self.covariates[:, : len(values)]
        difference, half_width = statistics.estimate_difference(values, is_treated, covariates)
        return MetricResult(
            control=float(values[~is_treated].mean()),
            treatment=float(values[is_treated].mean()),
            difference=difference,
            low=difference - half_width,
            high=difference + half_width,
        )


@translate_ingest_errors()
def analyze_experiment(
    log: Any, settings: Settings, options: AnalysisOptions, experiments: list[Experiment], directory: Path
) -> Analysis:
    """Return what an experiment's impressions and the behaviour log show.

    Args:
        log: The behaviour log's paths, globs or URLs, or a table in memory.
        settings: Locates the impressions, and says how to read the log. `cutoff` ends the analysis.
        options: Selects the experiment, and defines a purchase.
        experiments: The model's experiments, oldest first.
        directory: An empty private directory for temporary files.

    Raises:
        DataError: An input is unreadable, a variant has no user, or no exposed user is in the log.
        SettingsError: An option does not fit the inputs.
    """
    with sql.connect_duckdb(
        threads=get_worker_count(settings),
        memory_limit=get_working_memory(settings),
        spill_directory=directory / "spill",
    ) as connection:
        impressions, experiment = stage_impressions(settings, options.experiment, experiments, directory)
        end_time = _find_end_time(settings, experiment)
        events = stage_events(log, settings, options.revenue, options.target, end_time, directory)
        users = join_user_outcomes(connection, impressions, events)
    outcomes = UserOutcomes.from_table(users)
    until = max(pc.max(rows.table["time"]).as_py() for rows in (impressions, events))

    metric_names: list[MetricName] = ["revenue_per_user"] if options.revenue else []
    metric_names += ["conversion_rate", "click_through_rate"]
    treated_count = int(outcomes.is_treated.sum())
    traffic = options.traffic or (experiment.traffic if experiment else DEFAULT_TRAFFIC)
    p_value = statistics.compute_sample_ratio_p_value(treated_count, len(users), traffic)
    result = ExperimentResult(
        experiment=experiment.name if experiment else None,
        labels={
            name: experiment.variants[name].label if experiment else f"the {name}" for name in VARIANT_NAMES
        },
        until=to_datetime(until, settings.timezone),
        users={"control": len(users) - treated_count, "treatment": treated_count},
        traffic=traffic,
        sample_ratio_mismatch=p_value < statistics.SAMPLE_RATIO_P_VALUE,
        sample_ratio_p_value=p_value,
        users_in_both_variants=pc.sum(users["has_both_variants"]).as_py(),
        metrics={name: metric for name in metric_names if (metric := outcomes.compare_variants(name, until))},
        primary_metric=metric_names[0],
        revenue_cap=statistics.find_revenue_cap(outcomes.compute_values("revenue_per_user", until)),
        impression_rows=impressions.row_counts,
        log_rows=events.row_counts,
        duplicate_purchases=pc.sum(users["duplicate_count"]).as_py(),
    )
    history = _compute_history(outcomes, result.primary_metric, until, settings.timezone)
    return Analysis(add_conclusion(result), experiment, history)


def join_user_outcomes(
    connection: sql.DuckDBConnection, impressions: StagedRows, events: StagedRows
) -> pa.Table:
    """Return the validated result of sql/experiment_users.sql, which has a row for each exposed user.

    Raises:
        DataError: A variant has no user, or no exposed user has any event.
    """
    users = sql.run_query(
        connection,
        "experiment_users",
        {"impressions": impressions.table, "events": events.table},
        click_window=CLICK_WINDOW_MICROSECONDS,
    ).combine_chunks()
    schemas.validate_table("experiment_users", users.drop_columns("purchases"))
    treated_count = pc.sum(users["is_treated"]).as_py()
    if treated_count in (0, len(users)):
        variant = "control" if treated_count else "treatment"
        raise DataError(
            f"No user has an impression of the {variant} yet. Analyze again once both have users."
        )
    if not pc.any(users["is_in_log"]).as_py():
        raise DataError(
            f"None of the {len(users):,} exposed users has an event in the log. Give a log that covers the "
            "experiment, and name the column that holds the impressions' user ids with --user."
        )
    return users


def _find_end_time(settings: Settings, experiment: Experiment | None) -> int | None:
    """Return the earlier of the cutoff and the experiment's stop, in microseconds, or None."""
    ends = [settings.cutoff, experiment.stopped if experiment else None]
    return min((to_microseconds(settings.apply_timezone(end)) for end in ends if end), default=None)


def _compute_history(
    outcomes: UserOutcomes, metric: MetricName, until: int, timezone: str
) -> dict[datetime, MetricResult]:
    """Return metric's result at intervals of whole days that end at `until`, oldest first."""
    start_time = int(outcomes.exposure_times[0])
    step_days = max(math.ceil((until - start_time) / MICROSECONDS_PER_DAY / MAX_HISTORY_POINTS), 1)
    look_times = reversed(range(until, start_time - 1, -step_days * MICROSECONDS_PER_DAY))
    results = {to_datetime(time, timezone): outcomes.compare_variants(metric, time) for time in look_times}
    return {timestamp: result for timestamp, result in results.items() if result}
