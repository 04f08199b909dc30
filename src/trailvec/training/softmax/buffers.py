"""The arrays that the softmax kernels read and write."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels.tables import CACHE_LINE_FLOATS, allocate_aligned_zeros, round_up

PARTITION_COUNT = 8
"""Tasks in each phase of a batch. It is fixed, so that the result does not depend on the thread count."""
MASK_BITS = 64
"""Negatives whose selection fits one int64 mask. A draw is padded to a multiple of this."""
THRESHOLD_OFFSET_COUNT = 2048
"""Offsets at which an example's run of selection thresholds can start."""


class SoftmaxState(NamedTuple):
    """The parameters, the optimizer's state and the training data.

    Attributes:
        table: The aligned table of unit vectors, float32 [items, padded dim]. Written.
        squared_gradient_sums: float32 [items]. Written: AdaGrad's accumulator.
        gradient_slots: int32 [items]. Written: where a row's gradient is being summed, or -1.
        tokens: int32 [events]. Each event's item.
        session_positions: uint16 [events]. The number of earlier events in each event's session.
        inverse_temperature: Scales the cosines before the softmax.
        decay: The factor by which an item's weight in a query falls with each step back.
        recency: The weight of the newest example divided by that of the oldest.
        max_selection_threshold: A negative of softmax probability p gets a gradient with probability
            min(1, p / max_selection_threshold).
    """

    table: FloatArray
    squared_gradient_sums: FloatArray
    gradient_slots: IntArray
    tokens: IntArray
    session_positions: IntArray
    inverse_temperature: float
    decay: float
    recency: float
    max_selection_threshold: float


class GradientTerms(NamedTuple):
    """The terms `weight * source row` whose sum for each item is its gradient in one batch.

    A partition of the examples appends to its own range of terms, and links each term into the list of the
    partition that updates the term's item.

    Attributes:
        items: int32 [terms]. The item whose gradient the term belongs to.
        source_rows: int32 [terms]. A row of `BatchBuffers.sources`.
        weights: float32 [terms].
        previous_terms: int32 [terms]. The previous term of the same list, or -1.
        last_terms: int32 [example partitions, 16]. The last term of each item partition's list, or -1. The
            padding gives each example partition its own cache line.
    """

    items: IntArray
    source_rows: IntArray
    weights: FloatArray
    previous_terms: IntArray
    last_terms: IntArray


class BatchBuffers(NamedTuple):
    """The working memory of one batch, which all threads share and write. Floats are float32 unless stated.

    Attributes:
        negatives: int32 [padded negatives]. The batch's negatives, with -1 as padding and where skipped.
        draw: int32 [1, negatives]. A view of `negatives` without the padding, for the sampler.
        negative_rows: [padded negatives, padded dim]. The negatives' vectors.
        negative_columns: The transpose of `negative_rows`, with the row stride of `logits`.
        logits: [examples, at least padded negatives]. First the cosines, then their exponentials.
        thresholds: [THRESHOLD_OFFSET_COUNT + padded negatives]. Uniform in (0, 1].
        sources: [2 * examples, padded dim]. First each example's query, which is the normalized, decayed sum
            of its prefix's vectors, and then the gradient of each sum.
        query_norms: [examples]. The norms of those sums.
        items: int32 [examples, radius + 1]. The target, and then the prefix from its last item back.
        item_counts: int32 [examples]. The number of entries in each row of `items`.
        terms: The gradients.
        losses: float64 [partitions]. The loss, summed over the epoch.
    """

    negatives: IntArray
    draw: IntArray
    negative_rows: FloatArray
    negative_columns: FloatArray
    logits: FloatArray
    thresholds: FloatArray
    sources: FloatArray
    query_norms: FloatArray
    items: IntArray
    item_counts: IntArray
    terms: GradientTerms
    losses: FloatArray


def allocate_batch_buffers(batch_size: int, negative_count: int, dim: int, radius: int) -> BatchBuffers:
    """Return the buffers of a batch.

    Args:
        batch_size: Examples in a batch, a multiple of PARTITION_COUNT * TILE_ROWS.
        negative_count: Negatives that a batch shares.
        dim: Length of a vector.
        radius: Maximum length of a prefix.
    """
    padded_count = round_up(negative_count, MASK_BITS)
    negatives = np.full(padded_count, -1, np.int32)
    # An odd number of cache lines per row keeps a column from mapping to only a few cache sets.
    logit_columns = padded_count | CACHE_LINE_FLOATS
    threshold_count = THRESHOLD_OFFSET_COUNT + padded_count
    quantiles = (1 + np.random.default_rng(0).permutation(threshold_count)) / threshold_count
    # Few of these terms are ever written, and the others take no physical memory.
    max_term_count = batch_size * (radius + 1 + padded_count)
    return BatchBuffers(
        negatives=negatives,
        draw=negatives[None, :negative_count],
        negative_rows=allocate_aligned_zeros(padded_count, dim),
        negative_columns=allocate_aligned_zeros(round_up(dim), logit_columns),
        logits=allocate_aligned_zeros(batch_size, logit_columns),
        thresholds=quantiles.astype(np.float32),
        sources=allocate_aligned_zeros(2 * batch_size, dim),
        query_norms=np.zeros(batch_size, np.float32),
        items=np.zeros((batch_size, radius + 1), np.int32),
        item_counts=np.zeros(batch_size, np.int32),
        terms=GradientTerms(
            items=np.empty(max_term_count, np.int32),
            source_rows=np.empty(max_term_count, np.int32),
            weights=np.empty(max_term_count, np.float32),
            previous_terms=np.empty(max_term_count, np.int32),
            last_terms=np.empty((PARTITION_COUNT, CACHE_LINE_FLOATS), np.int32),
        ),
        losses=np.zeros(PARTITION_COUNT),
    )
