"""SIMD operations on float32 vectors for numba kernels, emitted as generic LLVM IR that suits any CPU.

There are two vector types. A row vector has LANES lanes, the CPU's native width, and holds part of a table's
row. A score vector has SCORE_LANES lanes. An operation with a score vector among its arguments returns a
score vector, and a float argument is broadcast to all lanes. Memory is addressed by a base address and an
offset, both in bytes.

If some arguments are tuples, the operation is applied to each position in turn, with the other arguments
repeated, and returns a tuple. A kernel thus processes several rows at once and keeps them all in registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from trailvec.utils.intrinsics import (
    FLOAT,
    INT32,
    INT64,
    L1_LOCALITY,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_prefetch,
    emit_store,
    make_int_vector,
)

_CPU_FEATURES = cast(Any, numba.config).CPU_FEATURES
if _CPU_FEATURES is None:
    _CPU_FEATURES = binding.get_host_cpu_features().flatten()

LANES = 16 if "+avx512f" in _CPU_FEATURES else 8
SCORE_LANES = 8
FLOAT_BYTES = 4
VECTOR_BYTES = FLOAT_BYTES * LANES
SCORE_BYTES = FLOAT_BYTES * SCORE_LANES

Vector = Any
"""In a kernel's annotations: a vector, or a tuple of vectors."""
Address = Any
"""In a kernel's annotations: an int64 byte address, or a tuple of addresses."""

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127

_IR_ROW_VECTOR = ir.VectorType(FLOAT, LANES)
_IR_SCORE_VECTOR = ir.VectorType(FLOAT, SCORE_LANES)


class _VectorType(types.Type):
    """numba's type for a vector of `lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        super().__init__(f"vector{lanes}")
        self.lanes = lanes


register_model(_VectorType)(
    lambda manager, vector: models.PrimitiveModel(manager, vector, ir.VectorType(FLOAT, vector.lanes))
)
_ROW_VECTOR = _VectorType(LANES)
_SCORE_VECTOR = _VectorType(SCORE_LANES)
_INFERRED = object()
"""As a result type: a score vector if any argument is one, and otherwise a row vector."""


def _create_operation(result_type: Any, emit: Callable[..., Any]) -> Any:
    """Return a numba intrinsic that applies `emit(builder, *values)` to each position of its arguments."""

    def declare_signature(_typing_context: Any, *argument_types: Any) -> Any:
        tuple_types = [argument for argument in argument_types if isinstance(argument, types.BaseTuple)]
        tuple_length = max(map(len, tuple_types), default=0)
        element_types = [getattr(argument, "dtype", argument) for argument in argument_types]
        vector_type = _SCORE_VECTOR if _SCORE_VECTOR in (result_type, *element_types) else _ROW_VECTOR
        element_result_type = vector_type if result_type is _INFERRED else result_type

        def generate_code(context: Any, builder: Any, signature: Any, packed_arguments: Any) -> Any:
            arguments = cgutils.unpack_tuple(builder, packed_arguments[0])
            results = []
            for index in range(tuple_length or 1):
                operands = [
                    _emit_operand(context, builder, argument_type, argument, index, vector_type.lanes)
                    for argument_type, argument in zip(argument_types, arguments, strict=True)
                ]
                results.append(emit(builder, *operands))
            if element_result_type is types.none:
                return context.get_dummy_value()
            if tuple_length:
                return context.make_tuple(builder, signature.return_type, results)
            return results[0]

        return_type = element_result_type
        if tuple_length and element_result_type is not types.none:
            return_type = types.UniTuple(element_result_type, tuple_length)
        return return_type(types.StarArgTuple.from_types(argument_types)), generate_code

    return intrinsic(declare_signature)


def _emit_operand(context: Any, builder: Any, value_type: Any, value: Any, index: int, lanes: int) -> Any:
    """Return an argument, or element `index` of a tuple argument, as a vector or an int64."""
    if isinstance(value_type, types.BaseTuple):
        value_type = cast(Any, value_type)[index]
        value = builder.extract_value(value, index)
    if isinstance(value_type, types.Float):
        return emit_broadcast(builder, context.cast(builder, value, value_type, types.float32), lanes)
    if isinstance(value_type, _VectorType):
        return value
    return context.cast(builder, value, value_type, types.int64)


def _emit_math_call(builder: Any, name: str, *vectors: Any) -> Any:
    vector_type = vectors[0].type
    return emit_call(builder, f"llvm.{name}.v{vector_type.count}f32", vector_type, *vectors)


def _emit_load(builder: Any, base: Any, offset: Any) -> Any:
    return emit_load(builder, base, offset, _IR_ROW_VECTOR)


def _emit_load_broadcast(builder: Any, base: Any, offset: Any) -> Any:
    return emit_broadcast(builder, emit_load(builder, base, offset, FLOAT), LANES)


def _emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _emit_math_call(builder, "fmuladd", left, right, addend)


def _emit_fma_load(builder: Any, base: Any, offset: Any, factor: Any, addend: Any) -> Any:
    return _emit_fma(builder, _emit_load(builder, base, offset), factor, addend)


def _emit_fma_broadcast(builder: Any, base: Any, offset: Any, factor: Any, addend: Any) -> Any:
    return _emit_fma(builder, _emit_load_broadcast(builder, base, offset), factor, addend)


def _emit_add_to(builder: Any, base: Any, offset: Any, value: Any) -> None:
    emit_store(builder, base, offset, builder.fadd(_emit_load(builder, base, offset), value))


def _emit_add_product_to(builder: Any, base: Any, offset: Any, left: Any, right: Any) -> None:
    emit_store(builder, base, offset, _emit_fma(builder, left, right, _emit_load(builder, base, offset)))


def _emit_add_scaled_to(builder: Any, base: Any, offset: Any, factor: Any, source_base: Any) -> None:
    _emit_add_product_to(builder, base, offset, factor, _emit_load(builder, source_base, offset))


def _emit_select_if_greater(builder: Any, left: Any, right: Any, if_greater: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), if_greater, otherwise)


def _emit_compare_greater(builder: Any, left: Any, right: Any) -> Any:
    lane_bits = builder.bitcast(builder.fcmp_ordered(">", left, right), ir.IntType(left.type.count))
    return builder.zext(lane_bits, INT64)


def _emit_zero_if_equal(builder: Any, list_address: Any, excluded: Any, value: Any) -> Any:
    entries = emit_load(builder, list_address, excluded.type(0), ir.VectorType(excluded.type, SCORE_LANES))
    is_excluded = builder.icmp_signed("==", entries, emit_broadcast(builder, excluded, SCORE_LANES))
    return builder.select(is_excluded, value.type(None), value)


def _emit_extract_exponent(builder: Any, value: Any) -> Any:
    shift = make_int_vector([_MANTISSA_BITS] * value.type.count)
    bias = make_int_vector([_EXPONENT_BIAS] * value.type.count)
    biased_exponent = builder.lshr(builder.bitcast(value, shift.type), shift)
    return builder.sitofp(builder.sub(biased_exponent, bias), value.type)


def _emit_scale_by_power_of_two(builder: Any, value: Any, power: Any) -> Any:
    shift = make_int_vector([_MANTISSA_BITS] * value.type.count)
    exponent_bits = builder.shl(builder.fptosi(power, shift.type), shift)
    return builder.bitcast(builder.add(builder.bitcast(value, shift.type), exponent_bits), value.type)


def _emit_add_lanes(builder: Any, left: Any, right: Any, lanes: list[int], distance: int) -> Any:
    """Return joined[lanes] + joined[lanes + distance], where joined concatenates `left` and `right`."""
    first = builder.shuffle_vector(left, right, make_int_vector(lanes))
    second = builder.shuffle_vector(left, right, make_int_vector([lane + distance for lane in lanes]))
    return builder.fadd(first, second)


def _emit_add_adjacent_lanes(builder: Any, left: Any, right: Any) -> Any:
    lanes = [group + lane for group in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
    return _emit_add_lanes(builder, left, right, lanes, 1)


def _emit_add_lane_groups(builder: Any, left: Any, right: Any) -> Any:
    half = LANES // 2
    sums = _emit_add_lanes(builder, left, right, [*range(half), *range(LANES, LANES + half)], half)
    if LANES == SCORE_LANES:
        return sums
    return _emit_add_lanes(builder, sums, sums, [0, 1, 2, 3, 8, 9, 10, 11], 4)


def _emit_reduce_sum(builder: Any, value: Any) -> Any:
    while value.type.count > 1:
        half = value.type.count // 2
        value = _emit_add_lanes(builder, value, value, [*range(half)], half)
    return builder.extract_element(value, INT32(0))


# Memory access. Tuple positions are applied in turn, so an address that occurs twice gets both additions.
load = _create_operation(_INFERRED, _emit_load)
"""load(base, offset): the row vector at that address."""
load_scores = _create_operation(_SCORE_VECTOR, partial(emit_load, value_type=_IR_SCORE_VECTOR))
"""load_scores(base, offset): the score vector at that address."""
load_broadcast = _create_operation(_INFERRED, _emit_load_broadcast)
"""load_broadcast(base, offset): a row vector with the float32 at that address in every lane."""
load_address = _create_operation(types.int64, partial(emit_load, value_type=INT64))
"""load_address(base, offset): the int64 at that address."""
store = _create_operation(types.none, emit_store)
"""store(base, offset, vector): write the vector to that address."""
add_to = _create_operation(types.none, _emit_add_to)
"""add_to(base, offset, vector): add the vector to the one at that address."""
add_product_to = _create_operation(types.none, _emit_add_product_to)
"""add_product_to(base, offset, x, y): add x * y to the vector at that address."""
add_scaled_to = _create_operation(types.none, _emit_add_scaled_to)
"""add_scaled_to(base, offset, factor, source): add factor * load(source, offset) at that address."""
prefetch = _create_operation(types.none, partial(emit_prefetch, locality=L1_LOCALITY))
"""prefetch(base, offset): start loading the cache line at that address."""
compute_addresses = _create_operation(
    types.int64, lambda builder, base, stride, index: builder.add(base, builder.mul(stride, index))
)
"""compute_addresses(base, stride, indices): base + stride * index for each index."""

# Lane-wise arithmetic.
broadcast = _create_operation(_INFERRED, lambda builder, value: value)
add = _create_operation(_INFERRED, lambda builder, x, y: builder.fadd(x, y))
subtract = _create_operation(_INFERRED, lambda builder, x, y: builder.fsub(x, y))
multiply = _create_operation(_INFERRED, lambda builder, x, y: builder.fmul(x, y))
divide = _create_operation(_INFERRED, lambda builder, x, y: builder.fdiv(x, y))
absolute = _create_operation(_INFERRED, lambda builder, x: _emit_math_call(builder, "fabs", x))
round_to_nearest = _create_operation(_INFERRED, lambda builder, x: _emit_math_call(builder, "rint", x))
fma = _create_operation(_INFERRED, _emit_fma)
"""fma(x, y, addend): x * y + addend."""
# Loading each factor where it is used needs fewer registers than loading all of them first.
fma_load = _create_operation(_INFERRED, _emit_fma_load)
"""fma_load(base, offset, y, addend): load(base, offset) * y + addend."""
fma_broadcast = _create_operation(_INFERRED, _emit_fma_broadcast)
"""fma_broadcast(base, offset, y, addend): load_broadcast(base, offset) * y + addend."""
select_if_greater = _create_operation(_INFERRED, _emit_select_if_greater)
"""select_if_greater(x, y, a, b): a where x > y, and b elsewhere."""
compare_greater = _create_operation(types.int64, _emit_compare_greater)
"""compare_greater(x, y): an integer whose bit i is set if x > y in lane i."""
zero_if_equal = _create_operation(_SCORE_VECTOR, _emit_zero_if_equal)
"""zero_if_equal(address, excluded, scores): 0 in lane i if the i-th int64 at address equals excluded."""
extract_exponent = _create_operation(_INFERRED, _emit_extract_exponent)
"""extract_exponent(x): floor(log2(x)), for positive x."""
scale_by_power_of_two = _create_operation(_INFERRED, _emit_scale_by_power_of_two)
"""scale_by_power_of_two(x, power): x * 2 ** power, for an integral power."""

# Operations across lanes.
add_adjacent_lanes = _create_operation(_ROW_VECTOR, _emit_add_adjacent_lanes)
"""add_adjacent_lanes(x, y): in each group of four lanes, (x0 + x1, x2 + x3, y0 + y1, y2 + y3)."""
add_lane_groups = _create_operation(_SCORE_VECTOR, _emit_add_lane_groups)
"""add_lane_groups(x, y): the sum of x's groups of four lanes, followed by the sum of y's."""
reduce_sum = _create_operation(types.float32, _emit_reduce_sum)
"""reduce_sum(x): the sum of all lanes."""
get_lane_indices = _create_operation(
    _SCORE_VECTOR, lambda builder: _IR_SCORE_VECTOR([float(lane) for lane in range(SCORE_LANES)])
)
"""get_lane_indices(): the score vector (0, 1, ..., 7)."""
