"""Trains LightGBM trees that correct a linear ranker's scores, through the process `lightgbm_worker`."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from trailvec.data.ragged import BoolArray, FloatArray
from trailvec.evaluation.ranker_training.examples import RankerExamples, compute_softmax_loss
from trailvec.evaluation.ranker_training.lightgbm_client import Derivatives, request_model_text
from trailvec.ranking.trees import MAX_LEAVES

MIN_TREE_EXAMPLES = 800
"""Cases with their target among the candidates that are required to train trees."""
MIN_TREES, MAX_TREES, EXAMPLES_PER_TREE = 65, 100, 1200
"""The number of trees grows from the minimum, by one for each EXAMPLES_PER_TREE cases, up to the maximum."""
MIN_L2_PENALTY, MAX_L2_PENALTY, EXAMPLES_PER_L2_UNIT = 10, 50, 100
"""The penalty on leaf values grows likewise. Few cases get few trees, which a high penalty would underfit."""
ROWS_PER_THREAD = 60_000
"""Training rows for which one more thread is used."""
MAX_REUSE_BYTES = 32 * 2**20
"""The size of the features up to which a worker is kept for the next call, which saves 0.6 CPU seconds of
imports. After a larger training it exits, so that its memory is returned."""
LIGHTGBM_PARAMETERS = {
    "num_leaves": MAX_LEAVES - 1,
    "max_bin": 63,
    "min_data_in_leaf": 50,
    "min_sum_hessian_in_leaf": 5,
    # Together these give the same trees on any number of threads.
    "deterministic": True,
    "force_col_wise": True,
    # Serving evaluates the trees with ranking.trees, which supports only numeric thresholds.
    "use_missing": False,
    "feature_pre_filter": False,
    "enable_bundle": False,
    "is_enable_sparse": False,
    "bin_construct_sample_cnt": 50_000,
    "verbosity": -1,
}
SOFTMAX_PARAMETERS = {
    "objective": "custom",
    "learning_rate": 0.22,
    "feature_fraction": 0.33,
    "bin_construct_sample_cnt": 15_000,
}
"""On validation cases, 50% more trees on half of the features gain at most 0.1 points of hit rate, and take
twice as long."""


def fit_softmax_trees(examples: RankerExamples, seed: int, thread_count: int) -> str:
    """Return LightGBM's text of trees that minimize the softmax loss when added to the initial scores.

    Args:
        examples: The cases to train on.
        seed: The seed of row and feature sampling.
        thread_count: The maximum number of threads. It does not affect the result.
    """
    row_weights = examples.weights.astype(np.float32).repeat(np.diff(examples.offsets))
    target_rows = examples.offsets[:-1]

    def compute_derivatives(scores: FloatArray) -> tuple[FloatArray, FloatArray]:
        total_scores = examples.initial_scores + scores
        probabilities, _ = compute_softmax_loss(total_scores, examples.offsets, examples.weights)
        hessians = row_weights * probabilities * (1 - probabilities)
        probabilities[target_rows] -= 1
        return row_weights * probabilities, hessians

    l2_penalty = min(MIN_L2_PENALTY + len(examples) / EXAMPLES_PER_L2_UNIT, MAX_L2_PENALTY)
    return train_lightgbm(
        examples.features,
        examples.feature_names,
        dataset_fields={"label": np.zeros(len(row_weights), np.float32)},
        parameter_overrides=SOFTMAX_PARAMETERS | {"lambda_l2": l2_penalty},
        tree_count=min(MAX_TREES, MIN_TREES + len(examples) // EXAMPLES_PER_TREE),
        seed=seed,
        thread_count=thread_count,
        derivatives=compute_derivatives,
    )


def train_lightgbm(
    features: FloatArray,
    feature_names: Sequence[str],
    dataset_fields: Mapping[str, FloatArray | BoolArray],
    parameter_overrides: Mapping[str, object],
    tree_count: int,
    seed: int,
    thread_count: int,
    derivatives: Derivatives | None = None,
) -> str:
    """Train trees in a child process, and return them as LightGBM's text.

    Args:
        features: The feature values, shape (rows, features).
        feature_names: The name of each column.
        dataset_fields: Further arguments of LightGBM's Dataset, such as `label`, each of shape (rows,).
        parameter_overrides: The parameters that add to LIGHTGBM_PARAMETERS or replace them.
        tree_count: The number of boosting rounds.
        seed: The seed of row and feature sampling.
        thread_count: The maximum number of threads.
        derivatives: The objective, if `parameter_overrides` sets `objective` to "custom".

    Raises:
        TrainingError: If the child process fails.
    """
    thread_count = min(thread_count, 1 + len(features) // ROWS_PER_THREAD)
    parameters = {
        **LIGHTGBM_PARAMETERS,
        **parameter_overrides,
        "seed": seed % 2**31,
        "num_threads": thread_count,
    }
    dataset_arguments = {"data": features, "feature_name": list(feature_names), **dataset_fields}
    request = (parameters, dataset_arguments, tree_count)
    model_text = request_model_text(request, derivatives, keep_worker=features.nbytes <= MAX_REUSE_BYTES)
    # The text ends with the parameters, and the number of threads must not affect the model's bytes.
    return re.sub(r"\[num_threads: \d+\]\n", "", model_text)
