"""Ridge regression from sparse features to dense vectors, whose bits do not depend on the thread count."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.kernels import multiply_rows
from trailvec.utils.jit import compile_inline, compile_kernel

RIDGE_PENALTY = 1.0
SOLVER_ITERATIONS = 10
_CONVERGED_RESIDUAL = 1e-12
"""The squared preconditioned residual norm below which the solver stops."""


class FeatureRows(NamedTuple):
    """A CSR matrix of examples by features, in the dtypes for which the kernels are compiled.

    Attributes:
        offsets: int64 [example + 1].
        columns: uint32 [entry].
        values: float32 [entry].
        feature_count: The number of columns.
    """

    offsets: IntArray
    columns: IntArray
    values: FloatArray
    feature_count: int

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array) -> FeatureRows:
        """Return the rows of `matrix`."""
        offsets, columns = matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32)
        return cls(offsets, columns, matrix.data.astype(np.float32), matrix.shape[1])


def solve_ridge(
    features: FeatureRows, targets: FloatArray, iteration_count: int = SOLVER_ITERATIONS
) -> FloatArray:
    """Return the ridge coefficients, [feature_count, dim], by Jacobi-preconditioned conjugate gradients.

    All target columns are solved together. SciPy's solvers take one at a time.

    Args:
        features: The examples' features.
        targets: Their target vectors, float32 [example_count, dim].
        iteration_count: The maximum number of iterations.
    """
    diagonal = np.bincount(features.columns, features.values**2, features.feature_count) + RIDGE_PENALTY
    coefficients = np.zeros((features.feature_count, targets.shape[1]), np.float32)
    residual, direction, product = np.zeros((3, *coefficients.shape), np.float32)
    _run_conjugate_gradients(
        features,
        np.ascontiguousarray(targets, np.float32),
        (1 / diagonal).astype(np.float32),
        iteration_count,
        coefficients,
        (residual, direction, product),
        np.empty((1, targets.shape[1]), np.float32),
    )
    return coefficients


@compile_inline
def predict_row(features: FeatureRows, example: int, coefficients: FloatArray, output: FloatArray) -> None:
    """Overwrite `output`, float32 [1, dim], with an example's features times `coefficients`."""
    for column in range(output.shape[1]):
        output[0, column] = 0
    for entry in range(features.offsets[example], features.offsets[example + 1]):
        _add_scaled_row(output, 0, features.values[entry], coefficients, features.columns[entry])


@compile_inline
def _add_scaled_row(
    target: FloatArray, target_row: int, factor: float, source: FloatArray, source_row: int
) -> None:
    target_values, source_values = target[target_row], source[source_row]
    for column in range(len(target_values)):
        target_values[column] += np.float32(factor) * source_values[column]


@compile_inline
def _scatter_row(
    features: FeatureRows, example: int, source: FloatArray, source_row: int, sums: FloatArray
) -> None:
    """Add `source[source_row]` times each of an example's values to that feature's row of `sums`."""
    for entry in range(features.offsets[example], features.offsets[example + 1]):
        _add_scaled_row(sums, features.columns[entry], features.values[entry], source, source_row)


@compile_kernel
def _run_conjugate_gradients(
    features: FeatureRows,
    targets: FloatArray,
    inverse_diagonal: FloatArray,
    iteration_count: int,
    coefficients: FloatArray,
    buffers: tuple[FloatArray, FloatArray, FloatArray],
    prediction: FloatArray,
) -> None:
    """Write the solution to the zeroed `coefficients`. `buffers` are zeroed too, and have its shape."""
    residual, direction, product = buffers
    feature_count, dim = coefficients.shape
    for example in range(len(targets)):
        _scatter_row(features, example, targets, example, residual)
    previous_norm = np.inf
    for _ in range(iteration_count):
        residual_norm = 0.0
        for feature in range(feature_count):
            residual_norm += inverse_diagonal[feature] * multiply_rows(residual, feature, residual, feature)
        if residual_norm < _CONVERGED_RESIDUAL:
            return
        momentum = np.float32(residual_norm / previous_norm)
        previous_norm = residual_norm
        for feature in range(feature_count):
            factor = inverse_diagonal[feature]
            for column in range(dim):
                value = factor * residual[feature, column] + momentum * direction[feature, column]
                direction[feature, column] = value
                product[feature, column] = np.float32(RIDGE_PENALTY) * value
        # Each example's prediction is scattered at once, so no matrix of predictions is stored.
        for example in range(len(targets)):
            predict_row(features, example, direction, prediction)
            _scatter_row(features, example, prediction, 0, product)
        curvature = 0.0
        for feature in range(feature_count):
            curvature += multiply_rows(direction, feature, product, feature)
        step_size = residual_norm / curvature
        for feature in range(feature_count):
            _add_scaled_row(coefficients, feature, step_size, direction, feature)
            _add_scaled_row(residual, feature, -step_size, product, feature)
