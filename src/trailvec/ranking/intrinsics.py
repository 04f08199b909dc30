"""The parts of the ranking kernels' LLVM intrinsics, which only kernels can call.

Vectors have LANE_COUNT lanes, which LLVM splits on processors with narrower registers.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.utils.intrinsics import (
    CACHE_LINE_BYTES,
    FLOAT,
    INT32,
    INT64,
    L2_LOCALITY,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_prefetch,
    emit_store,
    get_row_address,
    make_int_vector,
)
from trailvec.utils.jit import compile_inline

LANE_COUNT = 16
INT32_VECTOR = ir.VectorType(INT32, LANE_COUNT)
FLOAT_VECTOR = ir.VectorType(FLOAT, LANE_COUNT)
_PREFETCH_DISTANCE = 4
"""Rows. Multiplying this many takes about as long as one cache miss."""


class VectorEmitter:
    """Emits loads, stores, loops and shuffles. Addresses are 64-bit integers, and offsets are in bytes.

    Attributes:
        builder: llvmlite's instruction builder.
    """

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def add_offset(self, address: Any, index: Any, stride: int) -> Any:
        """Return `address + index * stride`."""
        return self.builder.add(address, self.builder.mul(index, INT64(stride)))

    def load_value(self, address: Any, offset: int, value_type: Any) -> Any:
        """Return the value at an address, which need not be aligned."""
        return emit_load(self.builder, address, INT64(offset), value_type)

    def load_broadcast(self, address: Any, offset: int, value_type: Any) -> Any:
        """Return a vector with the scalar at an address in every lane."""
        return emit_broadcast(self.builder, self.load_value(address, offset, value_type), LANE_COUNT)

    def store_value(self, address: Any, offset: int, value: Any) -> None:
        """Write a value to an address, which need not be aligned."""
        emit_store(self.builder, address, INT64(offset), value)

    def select_lanes(self, vector: Any, lanes: Iterable[int]) -> Any:
        """Return these LANE_COUNT lanes of a vector."""
        return self.builder.shuffle_vector(vector, vector, make_int_vector(lanes))

    def create_variable(self, value: Any) -> Any:
        """Return a pointer to a variable that is set to value here. LLVM keeps it in registers."""
        return cgutils.alloca_once_value(self.builder, value)

    def open_loop(self, start: Any, stop: Any) -> Any:
        """Return a context manager whose block is a loop's body. Its value has the counter as `index`."""
        return cgutils.for_range(self.builder, stop, start, intp=INT64)

    def call_function(self, name: str, return_type: Any, *arguments: Any) -> Any:
        """Return the result of one of LLVM's built-in functions."""
        return emit_call(self.builder, name, return_type, *arguments)

    def prefetch_line(self, address: Any) -> None:
        """Start loading the cache line at an address, which need not be valid."""
        emit_prefetch(self.builder, address, INT64(0), L2_LOCALITY)


def create_intrinsic(emit_body: Callable[..., None]) -> Any:
    """Return a function that kernels call with one tuple of 64-bit integers, and that returns nothing.

    Args:
        emit_body: Takes a `VectorEmitter` and the tuple's elements.
    """

    def emit_call(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        emit_body(VectorEmitter(builder), *cgutils.unpack_tuple(builder, arguments[0]))

    return intrinsic(
        lambda _, arguments: (types.void(types.UniTuple(types.int64, len(arguments))), emit_call)
    )


_prefetch_line = create_intrinsic(VectorEmitter.prefetch_line)


@compile_inline
def prefetch_upcoming_row(table: FloatArray, rows: IntArray, position: int) -> None:
    """Start loading the row of `table` that a loop over `rows` needs a few steps after `position`."""
    address = get_row_address(table, rows[min(position + _PREFETCH_DISTANCE, len(rows) - 1)])
    for offset in range(0, table.strides[0], CACHE_LINE_BYTES):
        _prefetch_line((address + offset,))
