"""The stored vectors of the catalogue's items that have no learned vector."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray
from trailvec.ranking.search.spaces import EmbeddingSpace, build_space


class InferredItems(NamedTuple):
    """Vectors predicted from content. Their item indices follow those of the learned items.

    Each field's name is part of a file name in a saved model.

    Attributes:
        input_vectors: The predicted input vectors, float32 [inferred_count, dim].
        context_vectors: The predicted context vectors, of the same shape.
        similar_scales: The factor on each item's rows for similar, [inferred_count], which keeps inferred
            items from displacing learned ones.
        recommend_scales: The same for recommend.
        next_vectors: The predicted rows of the model's next-item table, if it has one.
        confidence: Each item's `InferenceResult.confidence`. A model of format 1 has none.
    """

    input_vectors: FloatArray
    context_vectors: FloatArray
    similar_scales: FloatArray
    recommend_scales: FloatArray
    next_vectors: FloatArray | None = None
    confidence: FloatArray | None = None

    def build_space(
        self, score: str, learned_inputs: FloatArray, learned_contexts: FloatArray
    ) -> EmbeddingSpace:
        """Return the space of the unscaled inferred items, centred as the learned tables are.

        Args:
            score: A score name.
            learned_inputs: The model's input table.
            learned_contexts: The model's context table.
        """
        return build_space(
            score, self.input_vectors, self.context_vectors, (learned_inputs, learned_contexts)
        )

    def extend_space(
        self, learned_space: EmbeddingSpace, inferred_space: EmbeddingSpace, list_type: str
    ) -> EmbeddingSpace:
        """Return the learned rows, followed by the scaled inferred rows.

        Args:
            learned_space: The learned items' rows.
            inferred_space: The inferred items' rows.
            list_type: "similar" or "recommend", which selects the scales.
        """
        scales = self.recommend_scales if list_type == "recommend" else self.similar_scales
        keys = np.concatenate([learned_space.keys, inferred_space.keys * scales[:, None]])
        if learned_space.queries is learned_space.keys:
            return EmbeddingSpace(keys, keys)
        inferred_queries = inferred_space.queries * scales[:, None]
        return EmbeddingSpace(np.concatenate([learned_space.queries, inferred_queries]), keys)
