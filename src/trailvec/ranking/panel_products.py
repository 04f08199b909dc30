"""LLVM intrinsics that bound the scores of a panel of quantised keys. Only kernels can call them.

The dot products are written as vector instructions, because numba's own loops run at half the speed. A panel
holds PANEL_ROWS int8 rows in the layout [column pair, row, 2], which gives each row one lane.
"""

from functools import partial
from typing import Any

from llvmlite import ir

from trailvec.ranking.intrinsics import (
    FLOAT_VECTOR,
    INT32_VECTOR,
    LANE_COUNT,
    VectorEmitter,
    create_intrinsic,
)
from trailvec.utils.intrinsics import FLOAT, INT32, INT64

PANEL_ROWS = 64
"""One row for each bit of a mask."""
QUERY_BLOCK_SIZE = 4
"""Queries that share each load of keys. Their sums fill half of the 16 registers of AVX2."""
_KEY_PAIRS, _QUERY_PAIRS, _PRODUCT_PAIRS = (
    ir.VectorType(ir.IntType(bits), 2 * LANE_COUNT) for bits in (8, 16, 32)
)
_FLOAT_BYTES, _QUERY_PAIR_BYTES, _KEY_PAIR_BYTES = 4, 4, 2
_GROUP_COUNT = PANEL_ROWS // LANE_COUNT


def _emit_bounds(query_count: int, emitter: VectorEmitter, *arguments: Any) -> None:
    """Emit the LLVM instructions of `bound_query_block` for query_count queries."""
    panel, key_scales, margins, query_codes, query_scales, thresholds, bounds, masks = arguments[:8]
    pair_count, prefetch_start, prefetch_bytes = arguments[8:]
    builder = emitter.builder
    groups_per_loop = QUERY_BLOCK_SIZE // query_count
    iteration_count = builder.mul(pair_count, INT64(_GROUP_COUNT // groups_per_loop))
    prefetch_step = builder.udiv(
        builder.add(prefetch_bytes, iteration_count), builder.or_(iteration_count, INT64(1))
    )
    prefetch_address = emitter.create_variable(prefetch_start)
    for first_group in range(0, _GROUP_COUNT, groups_per_loop):
        sums = {
            (query, group): emitter.create_variable(INT32_VECTOR(None))
            for query in range(query_count)
            for group in range(first_group, first_group + groups_per_loop)
        }
        with emitter.open_loop(INT64(0), pair_count) as loop:
            emitter.prefetch_line(builder.load(prefetch_address))
            builder.store(builder.add(builder.load(prefetch_address), prefetch_step), prefetch_address)
            key_address = emitter.add_offset(panel, loop.index, _KEY_PAIR_BYTES * PANEL_ROWS)
            for (query, group), total in sums.items():
                pair_index = emitter.add_offset(loop.index, pair_count, query)
                query_address = emitter.add_offset(query_codes, pair_index, _QUERY_PAIR_BYTES)
                products = _multiply_pairs(emitter, key_address, group, query_address)
                builder.store(builder.add(builder.load(total), products), total)
        for (query, group), total in sums.items():
            row_offset = _FLOAT_BYTES * LANE_COUNT * group
            scales = builder.fmul(
                emitter.load_value(key_scales, row_offset, FLOAT_VECTOR),
                emitter.load_broadcast(query_scales, _FLOAT_BYTES * query, FLOAT),
            )
            scores = builder.fmul(builder.sitofp(builder.load(total), FLOAT_VECTOR), scales)
            upper_bounds = builder.fadd(scores, emitter.load_value(margins, row_offset, FLOAT_VECTOR))
            emitter.store_value(bounds, _FLOAT_BYTES * PANEL_ROWS * query + row_offset, upper_bounds)
            threshold = emitter.load_broadcast(thresholds, _FLOAT_BYTES * query, FLOAT)
            bits = builder.bitcast(builder.fcmp_ordered(">", upper_bounds, threshold), ir.IntType(LANE_COUNT))
            emitter.store_value(masks, (PANEL_ROWS * query + LANE_COUNT * group) // 8, bits)


def _multiply_pairs(emitter: VectorEmitter, key_address: Any, group: int, query_address: Any) -> Any:
    """Return, for each row of a group, the int32 dot product of one column pair with the query's."""
    builder = emitter.builder
    key_codes = emitter.load_value(key_address, _KEY_PAIR_BYTES * LANE_COUNT * group, _KEY_PAIRS)
    query_pair = builder.bitcast(emitter.load_broadcast(query_address, 0, INT32), _QUERY_PAIRS)
    products = builder.mul(builder.sext(key_codes, _PRODUCT_PAIRS), builder.sext(query_pair, _PRODUCT_PAIRS))
    even_products = emitter.select_lanes(products, range(0, 2 * LANE_COUNT, 2))
    odd_products = emitter.select_lanes(products, range(1, 2 * LANE_COUNT, 2))
    return builder.add(even_products, odd_products)


bound_query_block = create_intrinsic(partial(_emit_bounds, QUERY_BLOCK_SIZE))
"""For each of QUERY_BLOCK_SIZE queries q and each row i, sets `bounds[q, i]` to `(panel row i @ query q) *
key_scales[i] * query_scales[q] + margins[i]`. Bit i of `masks[q]` is set if that exceeds `thresholds[q]`.

Args:
    panel: The address of int8 [pair, PANEL_ROWS, 2].
    key_scales: The address of float32 [PANEL_ROWS].
    margins: The address of float32 [PANEL_ROWS].
    query_codes: The address of int16 [query, pair, 2].
    query_scales: The address of float32 [query].
    thresholds: The address of float32 [query].
    bounds: The address of float32 [query, PANEL_ROWS].
    masks: The address of little-endian int64 [query].
    pair_count: Half the number of columns.
    prefetch_start: The address of memory that is loaded into the cache meanwhile.
    prefetch_bytes: Its size.
"""
bound_single_query = create_intrinsic(partial(_emit_bounds, 1))
"""The same for one query."""
