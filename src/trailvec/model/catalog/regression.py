"""Predict items' vectors from their content by ridge regression.

The content types are label words, attribute values and embeddings.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.model.catalog.ridge import FeatureRows, solve_ridge
from trailvec.ranking.content import ATTRIBUTE_SIMILARITY, EMBEDDING_SIMILARITY, WORD_SIMILARITY, ItemContent
from trailvec.ranking.search.batching import map_batches
from trailvec.ranking.search.spaces import normalize_rows

MAX_REGRESSION_EXAMPLES = 200_000
"""The largest number of learned items that the regression is fitted on, which bounds its time."""
MAX_TUNING_EXAMPLES = 10_000
"""The largest number of learned items on which the content weights are tuned."""
_HOLDOUT_DIVISOR = 5
"""Tuning holds out one in this many of its examples."""
MIN_HELD_OUT_EXAMPLES = 20
"""With fewer held-out items, the default weights are not tuned."""
DEFAULT_CONTENT_WEIGHTS = frozendict(
    {WORD_SIMILARITY: 0.7, ATTRIBUTE_SIMILARITY: 1.0, EMBEDDING_SIMILARITY: 1.0}
)
WEIGHT_FACTOR_GRID = (1.0, 0.3, 0.05)
"""Factors on a content type's default weight. None is 0, because some items have only one content type."""

type ContentMatrices = Mapping[str, sparse.csr_array]


class InferenceResult(NamedTuple):
    """Predictions for the unlearned items that share some content with a learned item.

    Attributes:
        item_indices: Those items' indices in the catalogue, [inferred_count].
        vectors: Their predicted rows of each table, float32 [inferred_count, dim].
        confidence: The length of each item's predicted unit vector, averaged over the tables. It is near 0
            if learned items with such content have unrelated vectors.
        content_weights: The tuned factor on each content type's default weight.
    """

    item_indices: IntArray
    vectors: list[FloatArray]
    confidence: FloatArray
    content_weights: dict[str, float]


def infer_vectors(
    content: ItemContent, item_count: int, tables: list[FloatArray], seed: int, thread_count: int
) -> InferenceResult:
    """Return predicted vectors for the items that follow the learned ones.

    Args:
        content: The content of the learned items, followed by that of the others.
        item_count: The number of all those items.
        tables: The learned tables to predict, each float32 [learned_count, dim]. The first tunes the weights.
        seed: The seed that samples the examples.
        thread_count: The number of tables that are predicted at a time.
    """
    learned_count = len(tables[0])
    matrices = build_content_matrices(content, item_count)
    example_indices = np.random.default_rng(seed).permutation(learned_count)[:MAX_REGRESSION_EXAMPLES]
    tuning_indices = example_indices[:MAX_TUNING_EXAMPLES]
    weight_factors = _tune_weight_factors(
        {content_type: matrix[tuning_indices] for content_type, matrix in matrices.items()},
        _normalize_centred_rows(tables[0][tuning_indices]),
    )

    features = stack_content_matrices(matrices, weight_factors, item_count)
    example_features = features[example_indices]
    used_columns = find_used_columns(example_features)
    example_rows = FeatureRows.from_matrix(example_features[:, used_columns])
    unlearned_features = features[learned_count:][:, used_columns]
    predictable_rows = np.flatnonzero(np.diff(unlearned_features.indptr))
    unlearned_features = unlearned_features[predictable_rows]

    def predict_table(table_index: int, _stop: int) -> tuple[FloatArray, FloatArray]:
        examples = tables[table_index][example_indices]
        mean = examples.mean(axis=0, dtype=np.float64).astype(np.float32)
        examples -= mean
        predictions = unlearned_features @ solve_ridge(example_rows, normalize_rows(examples))
        median_distance = np.median(np.linalg.norm(examples, axis=1))
        return mean + median_distance * normalize_rows(predictions), np.linalg.norm(predictions, axis=1)

    vectors, prediction_lengths = zip(*map_batches(predict_table, len(tables), 1, thread_count), strict=True)
    confidence = np.mean(prediction_lengths, axis=0)
    return InferenceResult(learned_count + predictable_rows, list(vectors), confidence, weight_factors)


def build_content_matrices(content: ItemContent, item_count: int) -> ContentMatrices:
    """Return a float32 feature matrix, [item_count, feature_count], for each content type that is present.

    Args:
        content: The items' content. Each word and attribute value becomes a binary feature.
        item_count: The number of items.
    """
    matrices = {
        content_type: sparse.csr_array(
            (np.ones_like(terms.values), terms.term_indices, terms.offsets), (item_count, terms.term_count)
        )
        for content_type, terms in content.terms.items()
    }
    if content.embedding is not None:
        matrices[EMBEDDING_SIMILARITY] = sparse.csr_array(content.embedding)
    return matrices


def stack_content_matrices(
    matrices: ContentMatrices, weight_factors: Mapping[str, float], item_count: int
) -> sparse.csr_array:
    """Return the weighted matrices side by side, [item_count, total_feature_count].

    Args:
        matrices: The result of `build_content_matrices`, which may be empty.
        weight_factors: The factor on each content type's default weight.
        item_count: The number of rows.
    """
    weighted_matrices = [
        matrix * np.float32(DEFAULT_CONTENT_WEIGHTS[content_type] * weight_factors[content_type])
        for content_type, matrix in matrices.items()
    ]
    empty_matrix = sparse.csr_array((item_count, 0), dtype=np.float32)
    return sparse.hstack([empty_matrix, *weighted_matrices], format="csr")


def _tune_weight_factors(matrices: ContentMatrices, targets: FloatArray) -> dict[str, float]:
    """Return the weight factors that best predict held-out items, tuning one content type at a time."""
    weight_factors = dict.fromkeys(matrices, 1.0)
    held_out_count = len(targets) // _HOLDOUT_DIVISOR
    if len(matrices) <= 1 or held_out_count < MIN_HELD_OUT_EXAMPLES:
        return weight_factors

    matrices = {name: matrix[:, find_used_columns(matrix)] for name, matrix in matrices.items()}

    @cache
    def compute_squared_error(candidate_factors: frozendict[str, float]) -> float:
        features = stack_content_matrices(matrices, candidate_factors, len(targets))
        coefficients = solve_ridge(
            FeatureRows.from_matrix(features[held_out_count:]), targets[held_out_count:]
        )
        errors = features[:held_out_count] @ coefficients - targets[:held_out_count]
        return float(np.square(errors).sum(dtype=np.float64))

    for content_type in matrices:
        candidates = [weight_factors | {content_type: factor} for factor in WEIGHT_FACTOR_GRID]
        # The best content type keeps its full weight. Less would lower the mean error, but blur rare values.
        candidates = [candidate for candidate in candidates if max(candidate.values()) == 1]
        weight_factors = min(candidates, key=lambda candidate: compute_squared_error(frozendict(candidate)))
    return weight_factors


def find_used_columns(features: sparse.csr_array) -> IntArray:
    """Return the ascending indices of the columns of `features` that have an entry."""
    return np.flatnonzero(np.bincount(features.indices))


def _normalize_centred_rows(vectors: FloatArray) -> FloatArray:
    return normalize_rows(vectors - vectors.mean(axis=0, dtype=np.float64).astype(np.float32))
