"""Replicas of the most frequent items, one in each block, so that threads do not all wait for one row.

An item's replicas share its events and its noise probability equally, and are averaged after each epoch.
"""

from dataclasses import dataclass

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels.rng import derive_key
from trailvec.training.pairs import PairSource


@dataclass(frozen=True)
class ItemReplicas:
    """Maps item indices to expanded indices, which number the replicas, item by item, and then other items.

    Attributes:
        item_count: The items with an index below this have replicas.
        replicas_per_item: Number of replicas of each.
    """

    item_count: int
    replicas_per_item: int

    @property
    def row_count(self) -> int:
        """The number of replicas of all items."""
        return self.item_count * self.replicas_per_item

    def repeat_values(self, values: FloatArray) -> FloatArray:
        """Return per-item `values` by expanded index: every replica has its item's value."""
        replica_values = np.repeat(values[: self.item_count], self.replicas_per_item)
        return np.concatenate([replica_values, values[self.item_count :]])

    def split_probabilities(self, probabilities: FloatArray) -> FloatArray:
        """Return per-item `probabilities` by expanded index: an item's replicas share its probability."""
        expanded = self.repeat_values(probabilities)
        expanded[: self.row_count] /= self.replicas_per_item
        return expanded

    def remap_pair_source(self, source: PairSource) -> PairSource:
        """Return `source` with expanded indices. Each event of a replicated item gets a random replica."""
        tokens = source.tokens + np.int32(self.row_count - self.item_count)
        is_replicated = source.tokens < self.item_count
        first_replicas = source.tokens[is_replicated] * np.int32(self.replicas_per_item)
        rng = np.random.default_rng(abs(derive_key(source.key, "replicas")))
        choices = rng.integers(self.replicas_per_item, size=len(first_replicas), dtype=np.uint8)
        tokens[is_replicated] = first_replicas + choices
        keep_probabilities = self.repeat_values(source.keep_probabilities)
        return source._replace(tokens=tokens, keep_probabilities=keep_probabilities)

    def get_first_replica_indices(self, expanded_count: int) -> IntArray:
        """Return each item's first expanded index, out of `expanded_count` indices."""
        first_replicas = np.arange(0, self.row_count, self.replicas_per_item)
        return np.concatenate([first_replicas, np.arange(self.row_count, expanded_count)])

    def compute_final_positions(self, expanded_count: int) -> IntArray:
        """Return a row for each of `expanded_count` indices, such that item i's first replica has row i."""
        first_indices = self.get_first_replica_indices(expanded_count)
        positions = np.full(expanded_count, -1)
        positions[first_indices] = np.arange(len(first_indices))
        positions[positions < 0] = np.arange(len(first_indices), expanded_count)
        return positions

    def average_replicas(self, table: FloatArray, positions: IntArray, source_count: int) -> None:
        """Set all replicas of each item to the mean of its first `source_count` replicas.

        Args:
            table: float32 [expanded indices, padded dim]. Written.
            positions: The row in `table` of each expanded index.
            source_count: 1 copies the first replica, and `replicas_per_item` averages all.
        """
        rows = positions[: self.row_count].reshape(self.item_count, self.replicas_per_item)
        table[rows] = table[rows[:, :source_count]].mean(axis=1, keepdims=True)
