"""Ranking metrics over the ranks of targets, and confidence intervals of paired differences."""

import numpy as np
lazy from scipy.special import stdtrit

from trailvec.data.cases import Cases
from trailvec.data.ragged import BoolArray, FloatArray, IntArray
from trailvec.model.metadata import MetricDifference, Metrics

METRIC_K = 20
"""Slots of the lists that are evaluated."""
HIT_RATE, MRR, NDCG = f"hit_rate_at_{METRIC_K}", f"mrr_at_{METRIC_K}", f"ndcg_at_{METRIC_K}"
HIT_RATE_AT_10, NDCG_AT_10 = "hit_rate_at_10", "ndcg_at_10"
COLD_ITEM_THRESHOLD = 5
"""Training events below which a target is in the slice "cold"."""
HEAD_FRACTION = 0.1
"""Fraction of the learned items, most frequent first, that forms the slice "head"."""
DIFFERENCE_KEYS = ("difference", "low", "high")
"""The fields of a `MetricDifference` that are logged to MLflow."""
_INTERVAL_QUANTILE = 0.975
"""The upper end of a two-sided 95% interval."""
_IDEAL_DCG = np.cumsum(1 / np.log2(np.arange(2, METRIC_K + 2)))
"""The discounted cumulative gain of the best list for 1 to METRIC_K targets."""


def find_target_ranks(lists: IntArray, targets: IntArray) -> FloatArray:
    """Return each target's rank in its list, starting at 1, or inf if it is not listed. Shape (cases,).

    Args:
        lists: Item indices, shape (cases, k). An empty slot is -1.
        targets: Item indices, shape (cases,). An unknown item is -1, and is never listed.
    """
    is_target = (lists == targets[:, None]) & (lists >= 0)
    return np.where(is_target.any(axis=1), is_target.argmax(axis=1) + 1, np.inf)


def compute_case_metrics(ranks: FloatArray, target_counts: IntArray | int = 1) -> dict[str, FloatArray]:
    """Return each metric's value for each case, by the metric's key.

    Args:
        ranks: The result of `find_target_ranks`, shape (cases,).
        target_counts: The number of targets that share each case's query and its weight. With several, the
            mean hit rate is the recall, and NDCG is normalized by the best list for that many targets.
    """
    is_hit = ranks <= METRIC_K
    return {
        HIT_RATE: is_hit.astype(float),
        MRR: is_hit / ranks,
        NDCG: _compute_ndcg(ranks, target_counts, METRIC_K),
        NDCG_AT_10: _compute_ndcg(ranks, target_counts, 10),
        HIT_RATE_AT_10: (ranks <= 10).astype(float),
    }


def build_slice_masks(cases: Cases, item_counts: IntArray) -> dict[str, BoolArray]:
    """Return a mask of the cases for each slice: by the target's frequency, and by whether it is a repeat.

    Args:
        cases: Cases in a model's item indices.
        item_counts: The training events of each of the model's items, most frequent first.
    """
    is_cold = (cases.targets < 0) | (item_counts[cases.targets] < COLD_ITEM_THRESHOLD)
    is_head = ~is_cold & (cases.targets < HEAD_FRACTION * np.count_nonzero(item_counts))
    return {
        "head": is_head,
        "tail": ~is_head & ~is_cold,
        "cold": is_cold,
        "repeat": cases.is_repeat,
        "new": ~cases.is_repeat,
    }


def aggregate_metrics(
    ranks: FloatArray, lists: IntArray, item_count: int, cases: Cases, slices: dict[str, BoolArray]
) -> Metrics:
    """Return the weighted mean of each metric, overall and for each slice that has cases.

    Args:
        ranks: The targets' ranks, shape (cases,).
        lists: The listed item indices, shape (cases, k).
        item_count: The number of items that the model can list.
        cases: The cases, which supply the weights.
        slices: The result of `build_slice_masks`. A slice's name is appended to its metrics' keys.
    """
    case_metrics, weights = compute_case_metrics(ranks, cases.target_counts), cases.weights
    metrics = {name: float(np.average(values, weights=weights)) for name, values in case_metrics.items()}
    masks = {"": np.ones(len(ranks), bool)} | {f"_{name}": mask for name, mask in slices.items()}
    for suffix, mask in masks.items():
        if not mask.any():
            continue
        for name in (HIT_RATE, MRR, NDCG):
            metrics[name + suffix] = float(np.average(case_metrics[name][mask], weights=weights[mask]))
        slice_lists = lists[mask]
        listed_items = slice_lists[slice_lists >= 0]
        metrics[f"coverage{suffix}"] = np.count_nonzero(np.bincount(listed_items)) / item_count
        # Item indices are in order of frequency, so this is the mean popularity percentile.
        mean_index = listed_items.sum() / max(len(listed_items), 1)
        metrics[f"popularity_bias{suffix}"] = float(1 - mean_index / item_count)
    return metrics


def compute_paired_difference(
    metric: str,
    ranks: FloatArray,
    other_ranks: FloatArray,
    session_indices: IntArray,
    weights: FloatArray | None = None,
    target_counts: IntArray | int = 1,
) -> MetricDifference:
    """Return the mean difference between two rankers on the same cases, with its 95% interval.

    Args:
        metric: The key of the metric to compare.
        ranks: The first ranker's target ranks, shape (cases,).
        other_ranks: The ranks of the ranker whose metric is subtracted, shape (cases,).
        session_indices: Each case's session. Sessions, and not cases, are the independent units.
        weights: Each case's weight. By default they are equal.
        target_counts: See `compute_case_metrics`.
    """
    values = compute_case_metrics(ranks, target_counts)[metric]
    differences = values - compute_case_metrics(other_ranks, target_counts)[metric]
    weights = np.ones(len(ranks)) if weights is None else weights
    mean = float(np.average(differences, weights=weights))
    _, clusters = np.unique(session_indices, return_inverse=True)
    residuals = np.bincount(clusters, weights * (differences - mean))
    session_count, margin = len(residuals), 1.0
    if session_count > 1:
        standard_error = np.sqrt(session_count / (session_count - 1) * (residuals**2).sum()) / weights.sum()
        margin = float(stdtrit(session_count - 1, _INTERVAL_QUANTILE) * standard_error)
    return MetricDifference(metric=metric, difference=mean, low=mean - margin, high=mean + margin)


def flatten_difference(baseline_key: str, difference: MetricDifference) -> Metrics:
    """Return the `difference` from the baseline `baseline_key`, and its interval, by MLflow key."""
    return {f"lead_over_{baseline_key}.{key}": getattr(difference, key) for key in DIFFERENCE_KEYS}


def estimate_standard_error(difference: MetricDifference) -> float:
    """Return the standard error that `difference`'s 95% interval implies, at two on each side."""
    return (difference.high - difference.low) / 4


def compute_lower_bound(differences: FloatArray, z_score: float) -> float:
    """Return the sum of paired differences, less `z_score` standard errors of that sum.

    Args:
        differences: The difference between two choices on each independent case.
        z_score: The number of standard errors to subtract.
    """
    return float(differences.sum() - z_score * np.linalg.norm(differences))


def select_significant_best[Choice](gains_by_choice: dict[Choice, FloatArray], z_score: float = 2) -> Choice:
    """Return the first choice, unless another is significantly better on the same cases.

    Args:
        gains_by_choice: Each choice's gain on each case. The first choice is the default.
        z_score: The standard errors by which another choice must exceed it. The highest lower bound wins.
    """
    default_gains = next(iter(gains_by_choice.values()))
    return max(
        gains_by_choice,
        key=lambda choice: compute_lower_bound(gains_by_choice[choice] - default_gains, z_score),
    )


def _compute_ndcg(ranks: FloatArray, target_counts: IntArray | int, k: int) -> FloatArray:
    discounted_gains = (ranks <= k) / np.log2(ranks + 1)
    ndcg: FloatArray = discounted_gains * target_counts / _IDEAL_DCG[np.minimum(target_counts, k) - 1]
    return ndcg
