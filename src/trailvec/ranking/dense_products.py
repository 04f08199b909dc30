"""Products of a few queries with many dense keys, whose bits do not depend on the batch.

Each score is a chain of fused multiply-adds over the columns, in order. The keys are stored in panels of
LANE_COUNT rows, so that one vector instruction advances the chains of a whole panel.
"""

from functools import partial
from typing import Any

import numpy as np

from trailvec.data.ragged import FloatArray, make_read_only
from trailvec.ranking.intrinsics import FLOAT_VECTOR, LANE_COUNT, VectorEmitter, create_intrinsic
from trailvec.utils.intrinsics import FLOAT, INT64, get_row_address
from trailvec.utils.jit import compile_kernel

_BLOCK_SIZE = 6
"""Queries that share a panel, or panels that share a query. Their sums fill 12 of AVX2's 16 registers."""
_FLOAT_BYTES = 4
_VECTOR_BYTES = _FLOAT_BYTES * LANE_COUNT
_BLOCK_ROWS = _BLOCK_SIZE * LANE_COUNT


def pack_panels(keys: FloatArray) -> FloatArray:
    """Return `keys` [key, dim] as float32 [panel, dim, LANE_COUNT], padded with zeros to whole blocks."""
    padded_keys = np.pad(keys.astype(np.float32, copy=False), ((0, -len(keys) % _BLOCK_ROWS), (0, 0)))
    return make_read_only(np.ascontiguousarray(padded_keys.reshape(-1, LANE_COUNT, keys.shape[1]).mT))


def _emit_products(query_count: int, panel_count: int, emitter: VectorEmitter, *arguments: Any) -> None:
    """Emit the products of `query_count` queries with `panel_count` panels.

    The arguments are the addresses of the first query, the first panel and the output, and then `dim`.
    The output is float32 [query, _BLOCK_ROWS].
    """
    queries, panels, output, dim = arguments
    builder = emitter.builder
    sums = {
        (query, panel): emitter.create_variable(FLOAT_VECTOR(None))
        for query in range(query_count)
        for panel in range(panel_count)
    }
    with emitter.open_loop(INT64(0), dim) as loop:
        for (query, panel), total in sums.items():
            query_address = emitter.add_offset(
                queries, emitter.add_offset(loop.index, dim, query), _FLOAT_BYTES
            )
            key_address = emitter.add_offset(
                panels, emitter.add_offset(loop.index, dim, panel), _VECTOR_BYTES
            )
            operands = (
                emitter.load_broadcast(query_address, 0, FLOAT),
                emitter.load_value(key_address, 0, FLOAT_VECTOR),
                builder.load(total),
            )
            builder.store(
                emitter.call_function(f"llvm.fmuladd.v{LANE_COUNT}f32", FLOAT_VECTOR, *operands), total
            )
    for (query, panel), total in sums.items():
        emitter.store_value(output, _VECTOR_BYTES * (_BLOCK_SIZE * query + panel), builder.load(total))


_multiply_query_block = create_intrinsic(partial(_emit_products, _BLOCK_SIZE, 1))
_multiply_panel_block = create_intrinsic(partial(_emit_products, 1, _BLOCK_SIZE))


@compile_kernel
def add_dense_scores(query_vectors: FloatArray, panels: FloatArray, scores: FloatArray) -> None:
    """Add `query_vectors @ keys.T` to `scores` in place.

    Args:
        query_vectors: float32 [query, dim], C-contiguous.
        panels: The result of `pack_panels(keys)`.
        scores: float32 [query, key].
    """
    query_count, dim = query_vectors.shape
    products = np.empty((_BLOCK_SIZE, _BLOCK_ROWS), np.float32)
    output = get_row_address(products, 0)
    for first_panel in range(0, len(panels), _BLOCK_SIZE):
        first_key = first_panel * LANE_COUNT
        query = 0
        while query < query_count:
            query_address = get_row_address(query_vectors, query)
            block_size = _BLOCK_SIZE if query + _BLOCK_SIZE <= query_count else 1
            if block_size == 1:
                _multiply_panel_block((query_address, get_row_address(panels, first_panel), output, dim))
            else:
                for panel in range(_BLOCK_SIZE):
                    panel_address = get_row_address(panels, first_panel + panel)
                    _multiply_query_block((query_address, panel_address, output + panel * _VECTOR_BYTES, dim))
            for slot in range(block_size):
                query_scores = scores[query + slot, first_key : first_key + _BLOCK_ROWS]
                for key in range(len(query_scores)):
                    query_scores[key] += products[slot, key]
            query += block_size
