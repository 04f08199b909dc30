"""Fits a linear ranker by maximizing the softmax likelihood of each target among its candidates."""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.evaluation.ranker_training.examples import (
    RankerExamples,
    collect_examples,
    compute_softmax_loss,
)
from trailvec.evaluation.validation import ValidationSet
from trailvec.ranking.candidates import list_usable_sources
from trailvec.ranking.config import LAST_ITEM_DECAY, BaseScorerConfig, RankerConfig
from trailvec.utils.jit import compile_kernel

RIDGE_PENALTY = 10.0
"""The default L2 penalty on the weights of standardized features."""
MIN_STANDARD_DEVIATION = 1e-6
"""The standard deviation at or below which a feature counts as constant."""
MAX_NEWTON_STEPS, MAX_STEP_HALVINGS = 20, 12
"""The limits of Newton's method, and of the line search in each step."""
MIN_LOSS_REDUCTION = 1e-3
"""The reduction of the loss in one step, in nats per case, below which the fit has converged."""
CALIBRATION_NEGATIVES_PER_CASE, CALIBRATION_RIDGE_PENALTY = 60, 0.1
"""The sample size and the penalty for fitting the single factor of `calibrate_ranker`."""
MIN_CALIBRATED_DEVIATION = 0.05
"""The smallest standard deviation of calibrated scores. With less, rounding would erase their order."""
MIN_COVERAGE = 1e-3
"""The floor of a calibrated ranker's coverage, which keeps its scores positive."""


def fit_linear_weights(examples: RankerExamples, ridge_penalty: float = RIDGE_PENALTY) -> dict[str, float]:
    """Return the weight of each feature that varies within cases, by name, rounded to float32.

    Args:
        examples: The cases to fit. The weighted features are added to their initial scores.
        ridge_penalty: The L2 penalty on the weights of the standardized features.
    """
    row_counts = np.diff(examples.offsets)
    # Only differences within a case affect a softmax, and the penalty should treat all features equally.
    case_sums = np.add.reduceat(examples.features, examples.offsets[:-1], dtype=np.float64)
    case_means = case_sums / row_counts[:, None]
    features = examples.features - case_means.astype(np.float32).repeat(row_counts, axis=0)
    deviations = np.sqrt(np.square(features).mean(axis=0, dtype=np.float64))
    columns = np.flatnonzero(deviations > MIN_STANDARD_DEVIATION)
    features = np.ascontiguousarray(features[:, columns]) / deviations[columns].astype(np.float32)
    # How BLAS divides a long sum among threads would change the last digits of the weights.
    with threadpool_limits(1, "blas"):
        weights = _run_newton_method(features, examples, ridge_penalty) / deviations[columns]
    return {
        examples.feature_names[column]: float(np.float32(weight))
        for column, weight in zip(columns, weights, strict=True)
    }


def refine_linear_ranker(
    ranker: RankerConfig, examples: RankerExamples
) -> tuple[RankerConfig, RankerExamples]:
    """Return `ranker` with its weights fitted further on `examples`, and those examples with its new scores.

    Args:
        ranker: A linear ranker.
        examples: Cases that were sampled and scored by `ranker`.
    """
    corrections = fit_linear_weights(examples)
    weights = ranker.weights | {
        name: ranker.weights.get(name, 0) + value for name, value in corrections.items()
    }
    column_corrections = np.array([corrections.get(name, 0) for name in examples.feature_names], np.float32)
    scores = examples.initial_scores + np.einsum("rf,f->r", examples.features, column_corrections)
    refined_ranker = ranker.model_copy(update={"weights": weights, "coverage": examples.coverage})
    return refined_ranker, replace(examples, initial_scores=scores)


def get_candidate_base(vector_ranker: RankerConfig) -> BaseScorerConfig:
    """Return `vector_ranker`'s base scorer for a ranker with sources, with LAST_ITEM_DECAY replaced by 1."""
    base = vector_ranker.base
    return base.model_copy(update={"decay": 1.0}) if base.decay == LAST_ITEM_DECAY else base


def calibrate_ranker(validation: ValidationSet, ranker: RankerConfig, seed: int) -> RankerConfig:
    """Return `ranker` with one fitted factor on its weights, so that its scores are probabilities.

    Args:
        validation: The model and the cases to fit on.
        ranker: A baseline or a vector ranker. Its order of items is preserved.
        seed: The seed of the sampling of negatives.
    """
    list_type = validation.list_type
    if not ranker.sources:
        usable_sources = list_usable_sources(validation.tables, list_type.query_type, list_type.exclude_seen)
        sources = {name: size for name, size in usable_sources.items() if name in ("nearest", "seen")}
        base = get_candidate_base(ranker)
        ranker = ranker.model_copy(update={"base": base, "sources": sources, "weights": {"base": 1.0}})
    unweighted = ranker.model_copy(update={"weights": {"base": 0.0}})
    feature_names = list(ranker.weights)
    examples = collect_examples(validation, unweighted, feature_names, seed, CALIBRATION_NEGATIVES_PER_CASE)
    factor = 1.0
    if len(examples):
        scores = np.einsum("rf,f->r", examples.features, np.array(list(ranker.weights.values()), np.float32))
        score_examples = replace(examples, feature_names=("score",), features=scores[:, None])
        fitted_factor = fit_linear_weights(score_examples, CALIBRATION_RIDGE_PENALTY).get("score", 1)
        min_factor = MIN_CALIBRATED_DEVIATION / max(float(scores.std()), MIN_STANDARD_DEVIATION)
        factor = max(fitted_factor, min_factor)
    weights = {name: factor * weight for name, weight in ranker.weights.items()}
    return ranker.model_copy(update={"weights": weights, "coverage": max(examples.coverage, MIN_COVERAGE)})


@compile_kernel
def _centre_cases(
    features: FloatArray,
    offsets: IntArray,
    probabilities: FloatArray,
    scales: FloatArray,
    residuals: FloatArray,
) -> FloatArray:
    """Return each case's mean features, and write each row's scaled difference from them to `residuals`.

    Args:
        features: float32, shape (rows, features).
        offsets: The first row of each case, and the end of the last. Shape (cases + 1,).
        probabilities: Each row's weight in its case's mean, float32, shape (rows,).
        scales: The factor on each row's difference, float32, shape (rows,).
        residuals: The output, with the shape of `features`.
    """
    means = np.zeros((len(offsets) - 1, features.shape[1]), np.float32)
    for case in range(len(means)):
        case_means = means[case]
        for row in range(offsets[case], offsets[case + 1]):
            values, probability = features[row], probabilities[row]
            for column in range(len(values)):
                case_means[column] += probability * values[column]
        for row in range(offsets[case], offsets[case + 1]):
            values, row_residuals, scale = features[row], residuals[row], scales[row]
            for column in range(len(values)):
                row_residuals[column] = scale * (values[column] - case_means[column])
    return means


def _run_newton_method(features: FloatArray, examples: RankerExamples, ridge_penalty: float) -> FloatArray:
    """Return the weights of `features`, shape (rows, features), that minimize the penalized softmax loss."""
    offsets, case_weights = examples.offsets, examples.weights.astype(np.float32)
    row_counts, target_rows = np.diff(offsets), offsets[:-1]
    row_weights = case_weights.repeat(row_counts)
    target_sums = (case_weights @ features[target_rows]).astype(np.float64)

    def compute_penalized_loss(weights: FloatArray) -> tuple[FloatArray, float]:
        scores = examples.initial_scores + features @ weights.astype(np.float32)
        probabilities, loss = compute_softmax_loss(scores, offsets, examples.weights)
        return probabilities, loss + ridge_penalty / 2 * float(weights @ weights)

    weights, residuals = np.zeros(features.shape[1]), np.empty_like(features)
    probabilities, loss = compute_penalized_loss(weights)
    for _ in range(MAX_NEWTON_STEPS):
        expected = _centre_cases(
            features, offsets, probabilities, np.sqrt(probabilities * row_weights), residuals
        )
        hessian = residuals.T @ residuals + ridge_penalty * np.eye(len(weights))
        step = np.linalg.solve(hessian, target_sums - case_weights @ expected - ridge_penalty * weights)
        for step_size in 0.5 ** np.arange(MAX_STEP_HALVINGS):
            probabilities, new_loss = compute_penalized_loss(weights + step_size * step)
            if new_loss < loss:
                break
        else:
            return weights
        weights = weights + step_size * step
        if loss - new_loss < MIN_LOSS_REDUCTION * len(examples):
            break
        loss = new_loss
    return weights
