"""The LLVM instructions and address arithmetic that the training and ranking kernels share.

In each `emit_*` function, `builder` is llvmlite's instruction builder. Memory is addressed by a base address
and an offset, both 64-bit integers in bytes, and need not be aligned.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from trailvec.utils.jit import compile_inline

CACHE_LINE_BYTES = 64
INT64, INT32, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
L1_LOCALITY, L2_LOCALITY = 3, 2
"""LLVM's codes for the innermost cache that a prefetch fills."""

count_trailing_zeros: Any = trailing_zeros
"""Returns the index of an integer's lowest set bit."""


@compile_inline
def get_row_address(array: NDArray[Any], row: int) -> Any:
    """Return the int64 byte address of `array[row]`."""
    return np.int64(array.ctypes.data) + row * array.strides[0]


def make_int_vector(values: Iterable[int]) -> Any:
    """Return a constant vector of int32 `values`."""
    elements = list(values)
    return ir.Constant(ir.VectorType(INT32, len(elements)), elements)


def emit_load(builder: Any, base: Any, offset: Any, value_type: Any) -> Any:
    """Return the value of `value_type` at an address."""
    return builder.load(_emit_pointer(builder, base, offset, value_type), align=1)


def emit_store(builder: Any, base: Any, offset: Any, value: Any) -> None:
    """Write `value` to an address."""
    builder.store(value, _emit_pointer(builder, base, offset, value.type), align=1)


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Return a vector with `scalar` in each of `lane_count` lanes."""
    vector = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
    return builder.shuffle_vector(vector, vector, make_int_vector([0] * lane_count))


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Return the result of LLVM's built-in function `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_prefetch(builder: Any, base: Any, offset: Any, locality: int) -> None:
    """Start loading the cache line at an address, which need not be valid, into the cache of `locality`."""
    pointer = _emit_pointer(builder, base, offset, ir.IntType(8))
    is_write, is_data = INT32(0), INT32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, is_write, INT32(locality), is_data)


def _emit_pointer(builder: Any, base: Any, offset: Any, value_type: Any) -> Any:
    base_pointer = builder.inttoptr(base, cgutils.voidptr_t)
    return builder.bitcast(builder.gep(base_pointer, [offset]), value_type.as_pointer())
