"""Side-information embeddings: a vector for each attribute value and label word, added to its items' vectors.

This is GES (Wang et al., 2018), except that the embeddings are fitted by ridge regression between epochs.
Updating them at each step would make every thread write them, and the result depend on the threads' order.
"""

import numpy as np
import pyarrow as pa

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.model.catalog import regression
from trailvec.model.catalog.ridge import FeatureRows, predict_row, solve_ridge
from trailvec.ranking.content import ItemContent
from trailvec.ranking.kernels import multiply_rows
from trailvec.training.kernels.workers import map_ranges
from trailvec.training.schedule import EpochPosition
from trailvec.training.trainer import Trainer
from trailvec.utils.jit import compile_kernel
lazy from trailvec.training.softmax.steps import normalize_table

HALF_WEIGHT_EVENT_COUNT = 10
"""An item with this many events has half the maximum shrinkage, and half the maximum regression weight."""
MAX_SHRINKAGE = 2.0
"""The factor of the predicted vector that is added to an item with no events, at the full learning rate."""
SOLVER_ITERATIONS = 5
MAX_REGRESSION_ITEMS = 50_000
EPOCHS_PER_FIT = 2
"""A fit costs as much as an epoch of a small log, and one after every epoch ranks no better."""


def is_fitting_epoch(position: EpochPosition) -> bool:
    """Return whether the embeddings are applied after the epoch at `position`."""
    return position.epoch_in_round % EPOCHS_PER_FIT == 0


class SideInformationEmbeddings:
    """Shrinks the vectors of rare items towards what their catalogue features predict.

    Args:
        catalog: One row of attributes for each item.
        counts: [items], descending. Each item's number of events.
        thread_count: The number of tables that are fitted at a time.

    Attributes:
        feature_count: Number of embeddings, or 0 if there are too few items to validate them.
    """

    def __init__(self, catalog: pa.Table, counts: IntArray, thread_count: int) -> None:
        item_count = len(counts)
        content = ItemContent.from_catalog(catalog)
        matrices = regression.build_content_matrices(content, item_count)
        features = regression.stack_content_matrices(matrices, dict.fromkeys(matrices, 1.0), item_count)

        # A tenth of the more frequent items are neither fitted nor shrunk, so they can validate the fit.
        frequent_items = np.arange(min(item_count, MAX_REGRESSION_ITEMS))
        self._validation_items = frequent_items[5 : len(frequent_items) // 2 : 10]
        self._training_items = np.setdiff1d(frequent_items, self._validation_items)
        confidence = (counts / (counts + HALF_WEIGHT_EVENT_COUNT)).astype(np.float32)[:, None]
        confidence[self._validation_items] = 1
        self._shrinkage = MAX_SHRINKAGE * (1 - confidence[:, 0])
        self._sample_weights = np.sqrt(confidence[self._training_items])

        used_columns = regression.find_used_columns(features[self._training_items])
        features = features[:, used_columns]
        self._feature_rows = FeatureRows.from_matrix(features)
        weighted_features = features[self._training_items].multiply(self._sample_weights)
        self._weighted_rows = FeatureRows.from_matrix(weighted_features.tocsr())
        # A feature's group is the matrix that it came from, such as label words or attribute values.
        group_sizes = [matrix.shape[1] for matrix in matrices.values()]
        self._feature_groups = np.repeat(np.arange(len(matrices)), group_sizes)[used_columns]
        self._validation_features = [
            features[self._validation_items].multiply(self._feature_groups == group).tocsr()
            for group in range(len(matrices))
        ]
        self._thread_count = thread_count
        self.feature_count = len(used_columns) if len(self._validation_items) else 0

    def apply_to_trainer(self, trainer: Trainer, learning_rate_factor: float) -> None:
        """Fit the embeddings to each table, and shrink its rows in place.

        Args:
            trainer: A trainer between two epochs.
            learning_rate_factor: Scales the shrinkage, so that it decays with the learning rate.
        """
        if not self.feature_count:
            return
        positions, is_tied = trainer.item_positions.astype(np.int64), trainer.contexts is trainer.inputs
        tables = [trainer.inputs] if is_tied else [trainer.inputs, trainer.contexts]

        def shrink_table(table_index: int, _stop: int) -> None:
            self._shrink_table(tables[table_index], positions, learning_rate_factor)

        map_ranges(shrink_table, len(tables), 1, self._thread_count)
        if is_tied:  # A tied table holds unit vectors.
            normalize_table(trainer.inputs)

    def _shrink_table(self, table: FloatArray, positions: IntArray, learning_rate_factor: float) -> None:
        targets = table.take(positions[self._training_items], axis=0)
        mean = targets.mean(axis=0, dtype=np.float64).astype(np.float32)
        targets -= mean
        targets *= self._sample_weights
        embeddings = solve_ridge(self._weighted_rows, targets, SOLVER_ITERATIONS)
        group_factors = self._fit_group_factors(embeddings, table[positions[self._validation_items]] - mean)
        embeddings *= group_factors[self._feature_groups, None]
        shrinkage = np.float32(learning_rate_factor) * self._shrinkage
        _shrink_rows(table, positions, mean, self._feature_rows, embeddings, shrinkage)

    def _fit_group_factors(self, embeddings: FloatArray, validation_vectors: FloatArray) -> FloatArray:
        """Return each feature group's least-squares factor in [0, 1]. It is near 0 if it predicts nothing."""
        predictions = np.stack([features @ embeddings for features in self._validation_features])
        gram = np.einsum("aij,bij->ab", predictions, predictions) + 1e-9 * np.eye(len(predictions))
        factors = np.linalg.solve(gram, np.einsum("aij,ij->a", predictions, validation_vectors))
        return factors.clip(0, 1).astype(np.float32)


@compile_kernel
def _shrink_rows(
    table: FloatArray,
    positions: IntArray,
    mean: FloatArray,
    features: FeatureRows,
    embeddings: FloatArray,
    shrinkage: FloatArray,
) -> None:
    """Add each item's predicted vector times its `shrinkage` to its row of `table`, at `positions[item]`.

    A row's distance from `mean` is preserved, or items with few updates would grow with each epoch.
    """
    dim = table.shape[1]
    centred, blended = np.empty((1, dim), np.float32), np.empty((1, dim), np.float32)
    for item in range(len(positions)):
        row, factor = table[positions[item]], shrinkage[item]
        predict_row(features, item, embeddings, blended)
        for column in range(dim):
            centred[0, column] = row[column] - mean[column]
        for column in range(dim):
            blended[0, column] = centred[0, column] + factor * blended[0, column]
        squared_norm = multiply_rows(blended, 0, blended, 0)
        scale = np.float32(
            np.sqrt(multiply_rows(centred, 0, centred, 0) / squared_norm) if squared_norm else 0
        )
        for column in range(dim):
            row[column] = mean[column] + scale * blended[0, column]
