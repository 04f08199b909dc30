"""Error rates of the experiment analysis, over seeded A/B tests with a look on each day.

python benchmarks/experiments.py [--tests 1000] [--only synthetic rees46 mismatch]

An error is an interval that excludes the true difference at any look. The naive column is the same
estimate with a fixed-horizon interval of 1.96 standard errors.
"""

import argparse
import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from public_data import DATA_DIRECTORY
from timing import print_header, print_row

from trailvec import sql
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.experiments import statistics
from trailvec.experiments.analysis import UserOutcomes, join_user_outcomes
from trailvec.experiments.inputs import stage_events, stage_impressions
from trailvec.settings import parse_settings

DAY_COUNT = 21
USER_COUNT = 20_000
PURCHASES_PER_USER_DAY = 0.01
LOG_REVENUE_MEAN, LOG_REVENUE_DEVIATION = 3.0, 1.5
MEAN_ORDER_REVENUE = np.exp(LOG_REVENUE_MEAN + LOG_REVENUE_DEVIATION**2 / 2)
LIFT = 0.2
LOST_FRACTION = 0.05
REES46_START = pd.Timestamp("2021-01-04", tz="UTC")
NAIVE_CRITICAL_VALUE = 1.96


def simulate_outcomes(rng, traffic, order_lift=0.0, amount_lift=0.0):
    """Return users who arrive evenly and keep buying at their own rates, for lognormal amounts.

    The treatment multiplies the rate of orders by 1 + order_lift, and their amounts by 1 + amount_lift.
    """
    exposure_days = np.sort(rng.uniform(0, DAY_COUNT, USER_COUNT))
    is_treated = rng.random(USER_COUNT) < traffic
    rates = PURCHASES_PER_USER_DAY * rng.gamma(0.3, 1 / 0.3, USER_COUNT)
    prior_counts = rng.poisson(60 * rates)
    prior_revenues = prior_counts * rng.lognormal(LOG_REVENUE_MEAN, LOG_REVENUE_DEVIATION, USER_COUNT)
    covariates = np.stack([statistics.cap_revenues(prior_revenues), np.log1p(prior_counts)])
    purchase_counts = rng.poisson(rates * (1 + order_lift * is_treated) * (DAY_COUNT - exposure_days))
    buyers = np.repeat(np.arange(USER_COUNT), purchase_counts)
    amounts = rng.lognormal(LOG_REVENUE_MEAN, LOG_REVENUE_DEVIATION, len(buyers))
    return UserOutcomes(
        exposure_times=(exposure_days * MICROSECONDS_PER_DAY).astype(np.int64),
        is_treated=is_treated,
        has_clicked=np.zeros(USER_COUNT, bool),
        covariates=covariates / covariates.std(axis=1, keepdims=True),
        purchase_users=buyers,
        purchase_times=(rng.uniform(exposure_days[buyers], DAY_COUNT) * MICROSECONDS_PER_DAY).astype(
            np.int64
        ),
        purchase_revenues=amounts * (1 + amount_lift * is_treated[buyers]),
    )


def read_rees46_outcomes():
    """Return REES46's users of DAY_COUNT days, each exposed at the first event, through the real queries."""
    log_path = DATA_DIRECTORY / "rees46" / "events.csv.gz"
    end = REES46_START + timedelta(DAY_COUNT)
    events = pd.read_csv(log_path, usecols=["event_time", "product_id", "user_id"], dtype=str)
    events["event_time"] = pd.to_datetime(events["event_time"].str.removesuffix(" UTC"), utc=True)
    first_events = events[events["event_time"] >= REES46_START].drop_duplicates("user_id")
    variants = np.resize(["control", "treatment"], len(first_events))
    with tempfile.TemporaryDirectory() as directory, sql.connect_duckdb() as connection:
        path = Path(directory, "impressions.parquet")
        first_events.assign(variant=variants).to_parquet(path, index=False)
        settings = parse_settings({"impressions": str(path), "cutoff": end.isoformat(), "threads": 1})
        impressions, _ = stage_impressions(settings, None, [], Path(directory))
        staged_events = stage_events(log_path, settings, "price", (), end.value // 1000, Path(directory))
        return UserOutcomes.from_table(join_user_outcomes(connection, impressions, staged_events))


def measure_error_rates(name, experiments, metric="revenue_per_user", start_time=0, lift=0.0):
    """Print the fraction of experiments in which some daily interval excludes the true difference."""
    errors = []
    for outcomes in experiments:
        z_scores, critical_values = [], []
        for day in range(1, DAY_COUNT + 1):
            until = start_time + day * MICROSECONDS_PER_DAY
            result = outcomes.compare_variants(metric, until)
            # A simulated user has been exposed for half of the days so far, on average.
            true_difference = lift * PURCHASES_PER_USER_DAY * MEAN_ORDER_REVENUE * day / 2
            critical_value = statistics.compute_critical_value(
                np.searchsorted(outcomes.exposure_times, until)
            )
            standard_error = (result.high - result.difference) / critical_value
            z_scores.append(
                abs(result.difference - true_difference) / standard_error if standard_error else 0
            )
            critical_values.append(critical_value)
        errors.append([np.greater(z_scores, critical_values).any(), max(z_scores) > NAIVE_CRITICAL_VALUE])
    print_row(name, metric, *(f"{rate:.1%}" for rate in np.mean(errors, axis=0)))


def measure_mismatch_rate(rng, test_count, user_count, lost_fraction, look_days):
    """Return the fraction of even splits that are flagged on some look, if the treatment loses some users."""
    flagged_count = 0
    for _ in range(test_count):
        assigned_counts = rng.binomial(user_count // DAY_COUNT, 0.5, DAY_COUNT)
        control_counts = np.cumsum(user_count // DAY_COUNT - assigned_counts)
        treated_counts = np.cumsum(rng.binomial(assigned_counts, 1 - lost_fraction))
        flagged_count += any(
            statistics.compute_sample_ratio_p_value(treated, treated + control, 0.5)
            < statistics.SAMPLE_RATIO_P_VALUE
            for treated, control in zip(treated_counts[look_days], control_counts[look_days], strict=True)
        )
    return flagged_count / test_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=1000)
    parser.add_argument("--only", nargs="+", default=["synthetic", "rees46", "mismatch"])
    arguments = parser.parse_args()
    test_indices = range(arguments.tests)
    print_header("Test", "Metric", "Errors", "Naive errors")
    if "synthetic" in arguments.only:
        rng = np.random.default_rng(0)
        for traffic in (0.5, 0.1):
            experiments = (simulate_outcomes(rng, traffic) for _ in test_indices)
            measure_error_rates(f"A/A, traffic {traffic}", experiments)
        experiments = (simulate_outcomes(rng, 0.5) for _ in test_indices)
        measure_error_rates("A/A, traffic 0.5", experiments, "conversion_rate")
        for name in ("order_lift", "amount_lift"):
            experiments = (simulate_outcomes(rng, 0.5, **{name: LIFT}) for _ in test_indices)
            measure_error_rates(f"{name} {LIFT}", experiments, lift=LIFT)
    if "rees46" in arguments.only:
        rng = np.random.default_rng(1)
        outcomes = read_rees46_outcomes()
        user_count = len(outcomes.is_treated)
        for traffic in (0.5, 0.1):
            experiments = (
                replace(outcomes, is_treated=rng.random(user_count) < traffic) for _ in test_indices
            )
            name = f"REES46 A/A, {user_count:,} users, traffic {traffic}"
            measure_error_rates(name, experiments, start_time=REES46_START.value // 1000)
    if "mismatch" in arguments.only:
        rng = np.random.default_rng(2)
        print()
        print_header("Sample ratio", "Users", "Flagged")
        rate = measure_mismatch_rate(rng, arguments.tests, USER_COUNT, 0, slice(None))
        print_row("No loss, on any day", f"{USER_COUNT:,}", f"{rate:.1%}")
        for user_count in (USER_COUNT, 50_000, 100_000):
            rate = measure_mismatch_rate(rng, arguments.tests, user_count, LOST_FRACTION, slice(-1, None))
            print_row(f"{LOST_FRACTION:.0%} lost, on the last day", f"{user_count:,}", f"{rate:.1%}")


if __name__ == "__main__":
    main()
