"""The candidate source of the learned items with the highest base score.

Without an index, keys that are quantised to one byte per coordinate are scanned in integer arithmetic. That
bounds each key's score, and only the keys that the bounds cannot rule out are scored in full, after the scan.
The result is therefore exact, and independent of the batch. Unlike a `Searcher`, the scan needs numba and
returns neither order nor scores.
"""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import register_source
from trailvec.ranking.config import BaseScorerConfig
from trailvec.ranking.intrinsics import prefetch_upcoming_row
from trailvec.ranking.kernels import multiply_rows, push_top_k
from trailvec.ranking.memoization import memoize
from trailvec.ranking.panel_products import (
    PANEL_ROWS,
    QUERY_BLOCK_SIZE,
    bound_query_block,
    bound_single_query,
)
from trailvec.ranking.search.adjustments import build_exclusions
from trailvec.ranking.search.approximate import FaissSearcher
from trailvec.ranking.search.searcher import Searcher
from trailvec.ranking.tables import RankingTables
from trailvec.utils.intrinsics import count_trailing_zeros, get_row_address
from trailvec.utils.jit import compile_inline, compile_kernel

_MAX_KEY_CODE, _MAX_QUERY_CODE = 127, 8191
"""At the largest permitted dim, the sum of their products still fits in 32 bits."""
_MIN_MAGNITUDE = 1e-20
"""Keeps the scale of a zero vector positive."""
_ROUNDING_MARGIN = 1e-4
"""Widens the error bound to cover float32 rounding."""
_PRUNING_FACTOR = 3
"""A query's shortlist is pruned once it exceeds this multiple of the requested size."""
_SCORING_FACTOR = 2
"""One that still exceeds this multiple has scores too close for the bounds, so it is scored in full."""
_BISECTION_STEPS = 10


class QuantizedMatrix(NamedTuple):
    """Vectors as integer codes. Row i equals its codes times `scales[i]`, to within a norm of `errors[i]`.

    Attributes:
        codes: [panel, column pair, row within the panel, 2], padded with zeros.
        scales: float32 [padded row].
        errors: float32 [padded row].
        max_norm: An upper bound on the norm of every row, original or quantised.
    """

    codes: IntArray
    scales: FloatArray
    errors: FloatArray
    max_norm: float


class _Shortlists(NamedTuple):
    """The keys that may be among each query's best. The bounds allow for the key's quantisation error only.

    Attributes:
        items: int32 [query, slot].
        lower_bounds: float32 [query, slot].
        upper_bounds: float32 [query, slot].
        lengths: [query], the number of used slots.
        thresholds: float32 [query]. A key whose upper bound does not exceed it is not among the best.
        tolerances: float32 [query], the largest effect of the query's own quantisation error on a score.
    """

    items: IntArray
    lower_bounds: FloatArray
    upper_bounds: FloatArray
    lengths: IntArray
    thresholds: FloatArray
    tolerances: FloatArray


@register_source("nearest", 80)
def find_nearest_items(batch: QueryBatch, size: int) -> IntArray:
    """Return [query, size], the items with the highest base score, excluding the query's own."""
    tables, base, items = batch.tables, batch.base, batch.queries.items
    vectors = batch.query_vectors
    searcher = None if batch.exact else _find_index_searcher(tables, base)
    if searcher is not None:
        item_indices, _ = searcher.search_top_k(vectors, size, adjustments=build_exclusions(items), threads=1)
        return item_indices
    return _scan_quantized_keys(
        vectors,
        _quantize_vectors(vectors, 1, np.int16, _MAX_QUERY_CODE),
        _get_learned_keys(tables, base.score),
        _quantize_keys(tables, base.score),
        tables.get_popularity_bias(base),
        _compute_score_margins(tables, base.score, base.popularity, base.counts),
        items.values,
        items.offsets,
        size,
    )


@memoize
def _find_index_searcher(tables: RankingTables, base: BaseScorerConfig) -> Searcher | None:
    """Return a searcher on the index of `base`, or None. It gets the bias even if that is all zeros."""
    index = tables.find_index(base)
    if index is None:
        return None
    return FaissSearcher(index, tables.get_space(base.score).keys, tables.get_popularity_bias(base))


def _get_learned_keys(tables: RankingTables, score: str | None) -> FloatArray:
    """Return the keys without those of inferred items, which `cold_start` scores."""
    return tables.get_space(score).keys[: len(tables.counts)]


@memoize
def _quantize_keys(tables: RankingTables, score: str | None) -> QuantizedMatrix:
    return _quantize_vectors(_get_learned_keys(tables, score), PANEL_ROWS, np.int8, _MAX_KEY_CODE)


@memoize
def _compute_score_margins(
    tables: RankingTables, score: str | None, popularity: float, counts: str | None
) -> FloatArray:
    """Return float32 [padded key], its bias plus its quantisation error, and -inf for padding."""
    learned_count = len(tables.counts)
    bias = tables.get_popularity_bias(BaseScorerConfig(popularity=popularity, counts=counts))
    margins = bias[:learned_count] + _quantize_keys(tables, score).errors[:learned_count]
    return np.pad(margins, (0, -learned_count % PANEL_ROWS), constant_values=-np.inf)


def _quantize_vectors(vectors: FloatArray, panel_rows: int, dtype: type, max_code: int) -> QuantizedMatrix:
    panel_count = -(-len(vectors) // panel_rows)
    pair_count = -(-vectors.shape[1] // 2)
    return _fill_codes(vectors, np.zeros((panel_count, pair_count, panel_rows, 2), dtype), max_code)


@compile_kernel
def _fill_codes(vectors: FloatArray, codes: IntArray, max_code: int) -> QuantizedMatrix:
    """Quantise `vectors` into `codes`, scaling each row so that its largest magnitude is `max_code`."""
    panel_rows = codes.shape[2]
    scales = np.zeros(len(codes) * panel_rows, np.float32)
    errors = np.zeros(len(codes) * panel_rows, np.float32)
    max_norm = 0.0
    for row in range(len(vectors)):
        row_codes = codes[row // panel_rows, :, row % panel_rows]
        max_magnitude = np.float32(_MIN_MAGNITUDE)
        for column in range(vectors.shape[1]):
            max_magnitude = max(max_magnitude, abs(vectors[row, column]))
        scale = np.float32(max_magnitude / max_code)
        squared_error = np.float32(0)
        for column in range(vectors.shape[1]):
            code = np.rint(vectors[row, column] / scale)
            row_codes[column >> 1, column & 1] = code
            squared_error += (vectors[row, column] - code * scale) ** 2
        scales[row] = scale
        errors[row] = np.sqrt(squared_error)
        max_norm = max(max_norm, np.sqrt(multiply_rows(vectors, row, vectors, row)) + errors[row])
    return QuantizedMatrix(codes, scales, errors, max_norm)


@compile_kernel
def _scan_quantized_keys(
    vectors: FloatArray,
    quantized_vectors: QuantizedMatrix,
    keys: FloatArray,
    quantized_keys: QuantizedMatrix,
    bias: FloatArray,
    margins: FloatArray,
    query_items: IntArray,
    query_offsets: IntArray,
    size: int,
) -> IntArray:
    """Return int32 [query, size], the best keys in heap order. Query `vectors` have a norm of at most 1."""
    query_count = len(vectors)
    best_items = np.full((query_count, size), -1, np.int32)
    best_scores = np.full((query_count, size), -np.inf, np.float32)
    capacity = _PRUNING_FACTOR * size + PANEL_ROWS
    shortlists = _Shortlists(
        np.empty((query_count, capacity), np.int32),
        np.empty((query_count, capacity), np.float32),
        np.empty((query_count, capacity), np.float32),
        np.zeros(query_count, np.int64),
        np.full(query_count, -np.inf, np.float32),
        np.empty(query_count, np.float32),
    )
    for query in range(query_count):
        query_error = quantized_vectors.errors[query] + _ROUNDING_MARGIN
        shortlists.tolerances[query] = query_error * quantized_keys.max_norm + _ROUNDING_MARGIN
    upper_bounds = np.empty((QUERY_BLOCK_SIZE, PANEL_ROWS), np.float32)
    row_masks = np.empty(QUERY_BLOCK_SIZE, np.int64)

    key_codes = quantized_keys.codes
    # Each query prefetches its part of the next panel, so that loading it overlaps with the arithmetic.
    prefetch_bytes = key_codes.strides[0] // max(query_count, 1)
    for panel in range(len(key_codes)):
        first_query = 0
        while first_query < query_count:
            block_size = QUERY_BLOCK_SIZE if first_query + QUERY_BLOCK_SIZE <= query_count else 1
            arguments = (
                get_row_address(key_codes, panel),
                get_row_address(quantized_keys.scales, panel * PANEL_ROWS),
                get_row_address(margins, panel * PANEL_ROWS),
                get_row_address(quantized_vectors.codes, first_query),
                get_row_address(quantized_vectors.scales, first_query),
                get_row_address(shortlists.thresholds, first_query),
                get_row_address(upper_bounds, 0),
                get_row_address(row_masks, 0),
                key_codes.shape[1],
                get_row_address(key_codes, panel + 1) + first_query * prefetch_bytes,
                block_size * prefetch_bytes,
            )
            if block_size == 1:
                bound_single_query(arguments)
            else:
                bound_query_block(arguments)
            for slot in range(block_size):
                query = first_query + slot
                row_mask = row_masks[slot]
                while row_mask:
                    row = count_trailing_zeros(row_mask)
                    row_mask &= row_mask - 1
                    item = PANEL_ROWS * panel + row
                    if not _is_seen(query_items, query_offsets, query, item):
                        key_error = quantized_keys.errors[item]
                        _append_item(shortlists, query, item, upper_bounds[slot, row], key_error)
                if shortlists.lengths[query] > _PRUNING_FACTOR * size:
                    _prune_shortlist(shortlists, query, size)
                    if shortlists.lengths[query] > _SCORING_FACTOR * size:
                        _score_shortlist(shortlists, query, vectors, keys, bias, best_items, best_scores)
            first_query += block_size
    for query in range(query_count):
        _prune_shortlist(shortlists, query, size)
        _score_shortlist(shortlists, query, vectors, keys, bias, best_items, best_scores)
    return best_items


@compile_inline
def _is_seen(query_items: IntArray, query_offsets: IntArray, query: int, item: int) -> bool:
    match_count = 0  # Counting vectorises, unlike a search that stops at the first match.
    for event in range(np.uint64(query_offsets[query]), np.uint64(query_offsets[query + 1])):
        match_count += query_items[event] == item
    return match_count > 0


@compile_inline
def _append_item(
    shortlists: _Shortlists, query: int, item: int, upper_bound: float, key_error: float
) -> None:
    position = shortlists.lengths[query]
    shortlists.items[query, position] = item
    shortlists.upper_bounds[query, position] = upper_bound
    shortlists.lower_bounds[query, position] = upper_bound - key_error - key_error
    shortlists.lengths[query] = position + 1


@compile_inline
def _prune_shortlist(shortlists: _Shortlists, query: int, size: int) -> None:
    """Raise a query's threshold to a score that `size` of its keys surely reach, and drop the keys below it.

    Bisection finds that score by counting, which vectorises. A heap would take a third of the scan's time.
    """
    length = shortlists.lengths[query]
    if length <= size:
        return
    items, upper_bounds = shortlists.items[query], shortlists.upper_bounds[query]
    lower_bounds = shortlists.lower_bounds[query]
    low = high = lower_bounds[0]
    for position in range(length):
        low, high = min(low, lower_bounds[position]), max(high, lower_bounds[position])
    for _ in range(_BISECTION_STEPS):
        middle = np.float32(0.5) * (low + high)
        count = np.int32(0)
        for position in range(length):
            count = np.int32(count + (lower_bounds[position] >= middle))
        low, high = (middle, high) if count >= size else (low, middle)
    shortlists.thresholds[query] = max(shortlists.thresholds[query], low - 2 * shortlists.tolerances[query])
    threshold = shortlists.thresholds[query]
    retained_count = np.uint64(0)
    for position in range(length):
        upper_bound = upper_bounds[position]
        items[retained_count] = items[position]
        lower_bounds[retained_count] = lower_bounds[position]
        upper_bounds[retained_count] = upper_bound
        retained_count += np.uint64(upper_bound > threshold)
    shortlists.lengths[query] = retained_count


@compile_inline
def _score_shortlist(
    shortlists: _Shortlists,
    query: int,
    vectors: FloatArray,
    keys: FloatArray,
    bias: FloatArray,
    best_items: IntArray,
    best_scores: FloatArray,
) -> None:
    """Move a query's shortlisted keys to its heap, with their exact scores."""
    items = shortlists.items[query, : shortlists.lengths[query]]
    for position in range(len(items)):
        prefetch_upcoming_row(keys, items, position)
        score = multiply_rows(vectors, query, keys, items[position]) + bias[items[position]]
        push_top_k(best_items[query], best_scores[query], items[position], score)
    shortlists.lengths[query] = 0
    exact_threshold = best_scores[query, 0] - shortlists.tolerances[query]
    shortlists.thresholds[query] = max(shortlists.thresholds[query], exact_threshold)
