"""Derive a model's embedding spaces: the query and key tables whose dot product is a named score.

A large model is saved with the spaces that its lists search, so that opening it derives none.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trailvec.data.ragged import FloatArray
from trailvec.ranking.search.spaces import EmbeddingSpace, build_space, normalize_rows
lazy from trailvec.model.model import Model

MIN_ITEMS_FOR_STORED_SPACES = 500_000
"""From this many learned items, normalizing the tables dominates the time of a one-shot query."""
_STORABLE_SCORES = ("input", "context", "combined", "cross")
"""The scores that need a derived table. input-context uses the learned tables as they are."""


@dataclass(frozen=True)
class StoredSpaces:
    """The spaces that a model was saved with.

    Attributes:
        input_vectors: The input table that they derive from. A modified copy of the model may have another.
        context_vectors: The context table that they derive from.
        by_score: The space of each score name.
    """

    input_vectors: FloatArray
    context_vectors: FloatArray
    by_score: Mapping[str, EmbeddingSpace]


def build_item_space(model: Model, list_type: str, score: str) -> EmbeddingSpace:
    """Return the space of the learned items, followed by the inferred items.

    Args:
        model: The model.
        list_type: "similar" or "recommend", which scale the inferred rows differently.
        score: A score name, or the name of an additional table of unit vectors in `model.arrays`.
    """
    inferred = model.inferred
    if score not in model.arrays:
        learned_space = _load_learned_space(model, score)
        if inferred is None:
            return learned_space
        inferred_space = inferred.build_space(
            score, np.asarray(model.input_vectors), np.asarray(model.context_vectors)
        )
        return inferred.extend_space(learned_space, inferred_space, list_type)

    table = np.asarray(model.arrays[score])
    learned_space = EmbeddingSpace(table, table)
    if inferred is None:
        return learned_space
    inferred_vectors = getattr(inferred, score, None)
    if inferred_vectors is None:
        inferred_table = np.zeros((len(inferred.input_vectors), table.shape[1]), np.float32)
    else:
        inferred_table = normalize_rows(inferred_vectors)
    return inferred.extend_space(learned_space, EmbeddingSpace(inferred_table, inferred_table), list_type)


def serialize_spaces(model: Model) -> dict[str, FloatArray]:
    """Return the artifact parts of the spaces that the deployed rankers search. A small model has none.

    Args:
        model: The model to be saved.
    """
    if len(model.vocabulary) < MIN_ITEMS_FOR_STORED_SPACES:
        return {}
    deployed_scores = {rankers.deployed.base.score for rankers in model.rankers.values()}
    parts = {}
    for score in _STORABLE_SCORES:
        if score not in deployed_scores:
            continue
        space = _load_learned_space(model, score)
        parts[f"space_{score}_keys"] = space.keys
        if space.queries is not space.keys:
            parts[f"space_{score}_queries"] = space.queries
    return parts


def pop_stored_spaces(
    parts: dict[str, Any], input_vectors: FloatArray, context_vectors: FloatArray
) -> StoredSpaces:
    """Return the spaces that `serialize_spaces` wrote.

    Args:
        parts: An artifact's parts, from which those of the spaces are removed.
        input_vectors: The artifact's input table.
        context_vectors: The artifact's context table.
    """
    spaces = {}
    for score in _STORABLE_SCORES:
        if f"space_{score}_keys" in parts:
            keys = np.asarray(parts.pop(f"space_{score}_keys"))
            queries = np.asarray(parts.pop(f"space_{score}_queries", keys))
            spaces[score] = EmbeddingSpace(queries, keys)
    return StoredSpaces(input_vectors, context_vectors, spaces)


def _load_learned_space(model: Model, score: str) -> EmbeddingSpace:
    """Return the stored space if it derives from the model's current tables, and otherwise build it."""
    stored = model.spaces
    if (
        stored is not None
        and stored.input_vectors is model.input_vectors
        and stored.context_vectors is model.context_vectors
        and score in stored.by_score
    ):
        return stored.by_score[score]
    return build_space(score, np.asarray(model.input_vectors), np.asarray(model.context_vectors))
