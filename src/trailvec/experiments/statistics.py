"""Estimate a difference between variants, with an interval that is valid however often it is computed.

The interval is the normal-mixture asymptotic confidence sequence, around a regression-adjusted difference
of means. SciPy has no sequential interval, so its one formula is written here.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, stats

from trailvec.data.ragged import BoolArray, FloatArray

ALPHA = 0.05
"""The probability that an interval ever excludes the true difference, over all looks together."""
TUNING_USER_COUNT = 10_000
"""The sample size at which the interval is tightest, at 3.0 standard errors. It is below 3.9 from a thousand
users to ten million, and far wider for samples too small for the normal approximation."""
MIN_USERS_FOR_ADJUSTMENT = 100
"""With fewer users, estimating the covariates' coefficients adds more variance than it removes."""
REVENUE_CAP_QUANTILE = 0.999
"""The quantile of buyers' revenue at which it is capped. A lower one would bias a proportional lift."""
MIN_BUYERS_FOR_CAP = 100
"""With fewer buyers, the largest is a substantial part of ordinary revenue."""
SAMPLE_RATIO_P_VALUE = 0.001
"""The p-value below which the split is a mismatch. benchmarks/experiments.py measures both error rates."""
_MIXTURE_PRECISION = (-2 * math.log(ALPHA) + math.log(1 - 2 * math.log(ALPHA))) / TUNING_USER_COUNT
_MIN_COVARIATE_VARIANCE = 1e-9
"""A direction of the standardized covariates with less variance is constant, apart from rounding."""
_MAX_LOG_GROWTH = 60
"""The natural log of the largest factor by which a sample may have to grow."""


class Estimate(NamedTuple):
    """A difference of means, treatment minus control, and its interval's half-width, in the metric's unit."""

    difference: float
    half_width: float


def estimate_difference(values: FloatArray, is_treated: BoolArray, covariates: FloatArray) -> Estimate:
    """Return the difference between the variants' means, adjusted for behaviour before exposure (CUPED).

    Args:
        values: Each user's outcome; float64, shape (user_count,).
        is_treated: Whether each user has the treatment. Each variant needs at least one user.
        covariates: Standardized values from before exposure; shape (covariate_count, user_count).
    """
    user_count = len(values)
    if user_count < MIN_USERS_FOR_ADJUSTMENT:
        covariates = covariates[:0]
    indicators = np.stack([~is_treated, is_treated]).astype(np.float64)
    mean_weights = indicators / indicators.sum(axis=1, keepdims=True)
    covariate_means = covariates @ mean_weights.T
    centred_covariates = covariates - covariate_means @ indicators
    centred_values = values - (mean_weights @ values) @ indicators

    # The least-squares coefficient of the treatment is weights @ values.
    gram = centred_covariates @ centred_covariates.T
    inverse_gram = linalg.pinvh(gram, atol=_MIN_COVARIATE_VARIANCE * user_count)
    imbalance = covariate_means[:, 1] - covariate_means[:, 0]
    weights = mean_weights[1] - mean_weights[0] - (inverse_gram @ imbalance) @ centred_covariates
    coefficients = inverse_gram @ (centred_covariates @ centred_values)
    residuals = centred_values - coefficients @ centred_covariates

    # The robust variance is too small if the smaller variant has had no large order yet, and the pooled one
    # if it has had one.
    robust_variance = np.square(weights * residuals).sum()
    pooled_variance = (weights @ weights) * (residuals @ residuals) / max(user_count - 2, 1)
    standard_error = math.sqrt(max(robust_variance, pooled_variance))
    return Estimate(float(weights @ values), standard_error * compute_critical_value(user_count))


def compute_critical_value(user_count: float) -> float:
    """Return the interval's half-width in standard errors, for a sample of user_count users."""
    information = user_count * _MIXTURE_PRECISION
    return math.sqrt((1 + 1 / information) * math.log((1 + information) / ALPHA**2))


def estimate_additional_users(user_count: int, half_width: float, target_half_width: float) -> int:
    """Return how many more users would shrink an interval, if the variance of their outcomes is unchanged.

    Args:
        user_count: The users so far.
        half_width: The interval's present half-width.
        target_half_width: The half-width to reach, which is positive and at most half_width.
    """

    def compute_excess_width(log_growth: float) -> float:
        growth = math.exp(log_growth)
        critical_ratio = compute_critical_value(user_count * growth) / compute_critical_value(user_count)
        return half_width * critical_ratio / math.sqrt(growth) - target_half_width

    return math.ceil(user_count * math.expm1(optimize.brentq(compute_excess_width, 0, _MAX_LOG_GROWTH)))


def find_revenue_cap(revenues: FloatArray) -> float | None:
    """Return the cap for revenues, one for each user of both variants, or None for too few buyers."""
    positive_revenues = revenues[revenues > 0]
    if len(positive_revenues) < MIN_BUYERS_FOR_CAP:
        return None
    return float(np.quantile(positive_revenues, REVENUE_CAP_QUANTILE, method="lower"))


def cap_revenues(revenues: FloatArray) -> FloatArray:
    """Return revenues, limited in magnitude to `find_revenue_cap(revenues)`."""
    cap = find_revenue_cap(revenues)
    return revenues if cap is None else np.clip(revenues, -cap, cap)


def compute_sample_ratio_p_value(treated_count: int, user_count: int, traffic: float) -> float:
    """Return the two-sided p-value of treated_count among user_count, if each has the probability traffic."""
    return float(stats.binomtest(treated_count, user_count, traffic).pvalue)
