"""Intervals, sample size estimates and assignment, on seeded synthetic users."""

from datetime import UTC, datetime

import numpy as np
import pytest

from trailvec.experiments import statistics
from trailvec.experiments.definition import Experiment


def create_experiment(salt, traffic):
    return Experiment(name="a", variants={}, traffic=traffic, salt=salt, run_id="", started=datetime.now(UTC))


def test_assignment_follows_traffic_and_is_independent_between_salts():
    first, second = (
        np.array([experiment.assign_variant(str(user)) == "treatment" for user in range(20_000)])
        for experiment in (create_experiment("x", 0.2), create_experiment("y", 0.5))
    )
    assert first.mean() == pytest.approx(0.2, abs=0.01)
    assert second[first].mean() == pytest.approx(0.5, abs=0.025)


def test_difference_equals_the_least_squares_coefficient():
    rng = np.random.default_rng(0)
    covariates, is_treated = rng.normal(size=(3, 500)), rng.random(500) < 0.3
    values = covariates[0] + is_treated + rng.normal(size=500)
    design = np.column_stack([is_treated, np.ones(500), covariates.T])
    expected = np.linalg.lstsq(design, values)[0][0]
    assert statistics.estimate_difference(values, is_treated, covariates).difference == pytest.approx(
        expected
    )


def test_predictive_covariates_narrow_the_interval_and_constant_ones_do_not():
    rng = np.random.default_rng(0)
    covariates, is_treated = rng.normal(size=(1, 5000)), rng.random(5000) < 0.5
    values = 3 * covariates[0] + rng.normal(size=5000)
    unadjusted = statistics.estimate_difference(values, is_treated, covariates[:0])
    adjusted = statistics.estimate_difference(values, is_treated, covariates)
    assert adjusted.half_width < 0.35 * unadjusted.half_width
    assert statistics.estimate_difference(values, is_treated, np.ones((2, 5000))) == pytest.approx(unadjusted)


@pytest.mark.parametrize("traffic", [0.5, 0.1])
def test_repeated_looks_at_heavy_tailed_revenue_rarely_find_a_difference(traffic):
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(100):
        revenues = (rng.random(4000) < 0.05) * rng.lognormal(3, 2, 4000)
        is_treated = rng.random(4000) < traffic
        estimates = [
            statistics.estimate_difference(revenues[:count], is_treated[:count], np.zeros((0, count)))
            for count in range(200, 4001, 200)
        ]
        false_positive_count += any(abs(difference) > half_width for difference, half_width in estimates)
    assert false_positive_count <= 5


def test_additional_users_reach_the_target_half_width():
    user_count = 5000 + statistics.estimate_additional_users(5000, 2.0, 1.0)
    critical_ratio = statistics.compute_critical_value(user_count) / statistics.compute_critical_value(5000)
    assert 2.0 * critical_ratio * (5000 / user_count) ** 0.5 == pytest.approx(1.0, rel=1e-3)
