"""Embedding spaces: every named score between two items is the dot product of a query and a key vector."""

from dataclasses import dataclass

import numpy as np

from trailvec.data.ragged import FloatArray, RaggedArray

MIN_EVENT_WEIGHT = 1e-30
"""Smaller weights count as zero, because arithmetic on denormal numbers is slow."""
_ROW_BATCH_SIZE = 4096
_MAX_GATHERED_VALUES = 1 << 16
"""Coordinates that are gathered at a time, so that they stay in the CPU cache."""


@dataclass(frozen=True)
class EmbeddingSpace:
    """The vectors behind one score: `score(a, b) = queries[a] @ keys[b]`.

    Attributes:
        queries: float32 [item, dim].
        keys: float32 [item, dim]. The same array as `queries` if the score is symmetric.
    """

    queries: FloatArray
    keys: FloatArray


def build_space(
    score: str,
    inputs: FloatArray,
    contexts: FloatArray,
    reference_tables: tuple[FloatArray, FloatArray] | None = None,
) -> EmbeddingSpace:
    """Return the space of a named score.

    Args:
        score: "input" or "context" for the cosine within one table, "input-context" for the raw product,
            "cross" for the cosine between the centred tables, or "combined" for the cosine of their sum.
        inputs: Input vectors, float32 [item, dim].
        contexts: Context vectors, float32 [item, dim].
        reference_tables: The input and context tables on whose means a score centres, if not these two.
    """
    if score == "input-context":
        return EmbeddingSpace(inputs, contexts)
    if score not in ("cross", "combined"):
        vectors = normalize_rows({"input": inputs, "context": contexts}[score])
        return EmbeddingSpace(vectors, vectors)
    # Negative sampling shifts all vectors of a table in one direction, which says nothing about any item.
    input_mean, context_mean = (
        table.mean(axis=0, dtype=np.float64).astype(np.float32)
        for table in reference_tables or (inputs, contexts)
    )
    queries = np.empty(inputs.shape, np.float32)
    keys = np.empty_like(queries) if score == "cross" else queries
    for start in range(0, len(inputs), _ROW_BATCH_SIZE):
        batch = slice(start, start + _ROW_BATCH_SIZE)
        centred_inputs = normalize_rows(inputs[batch] - input_mean)
        centred_contexts = normalize_rows(contexts[batch] - context_mean)
        if score == "cross":
            queries[batch], keys[batch] = centred_inputs, centred_contexts
        else:
            keys[batch] = normalize_rows(centred_inputs + centred_contexts)
    return EmbeddingSpace(queries, keys)


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Return a copy of `vectors` [row, dim] with rows of unit length. A row of zeros is unchanged."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    normalized: FloatArray = vectors / np.where(norms > 0, norms, 1)[:, None]
    return normalized


def compute_session_vectors(sessions: RaggedArray, queries: FloatArray, *decays: float) -> FloatArray:
    """Return float32 [session, decay, dim], the normalised, decayed sum of each session's vectors.

    Args:
        sessions: The item indices of each session, oldest first. No session may be empty.
        queries: The items' query vectors, float32 [item, dim].
        decays: For each result, the factor by which an event's weight falls per step from the end.
    """
    lengths = sessions.lengths
    dim = queries.shape[1]
    sums = np.empty((len(sessions), len(decays), dim), np.float32)
    for length in set(lengths.tolist()):
        weights = np.power.outer(decays, np.arange(length - 1, -1, -1)).astype(np.float32)
        weights[weights < MIN_EVENT_WEIGHT] = 0
        session_indices = np.flatnonzero(lengths == length)
        batch_size = max(1, _MAX_GATHERED_VALUES // (length * dim))
        for start in range(0, len(session_indices), batch_size):
            batch = session_indices[start : start + batch_size]
            positions = sessions.offsets[batch, None] + np.arange(length)
            vectors = queries.take(sessions.values[positions], axis=0)
            sums[batch] = np.einsum("el,qld->qed", weights, vectors)
    return normalize_rows(sums.reshape(-1, dim)).reshape(sums.shape)
