"""Builds the report that compares the model's order of some items with simpler orders of them."""

from collections.abc import Mapping

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.evaluation.metrics import (
    HIT_RATE,
    MRR,
    compute_case_metrics,
    compute_paired_difference,
    flatten_difference,
)
from trailvec.evaluation.splits import MIN_EVALUATION_CASES, build_skipped_report
from trailvec.model.metadata import EvaluationReport


def compare_orders(
    ranks: Mapping[str, FloatArray], metric: str, session_indices: IntArray, weights: FloatArray | None = None
) -> EvaluationReport:
    """Return the hit rate and MRR of each order, and the model's difference from the others, with no verdict.

    Args:
        ranks: Each case's target rank, by the name of the order. The first is the model's.
        metric: HIT_RATE or MRR, on which the orders are compared.
        session_indices: Each case's session.
        weights: Each case's weight. By default they are equal.
    """
    case_count = len(session_indices)
    if case_count < MIN_EVALUATION_CASES:
        return build_skipped_report(case_count)
    means = {}
    for name, order_ranks in ranks.items():
        case_metrics = compute_case_metrics(order_ranks)
        means[name] = {key: float(np.average(case_metrics[key], weights=weights)) for key in (HIT_RATE, MRR)}
    subject, *baselines = ranks
    differences = {
        name: compute_paired_difference(metric, ranks[subject], ranks[name], session_indices, weights)
        for name in baselines
    }
    metrics = dict(means[subject])
    for name, difference in differences.items():
        metrics[f"{name}.{metric}"] = means[name][metric]
        metrics |= flatten_difference(name, difference)
    return EvaluationReport(
        evaluated=True,
        verdict="",
        cases=case_count,
        rankers=means,
        best_baseline=max(baselines, key=lambda name: means[name][metric]),
        differences=differences,
        vector_differences={},
        metrics=metrics,
    )
