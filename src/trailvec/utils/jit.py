"""Decorators that compile kernels with numba: they release the GIL and are cached on disk."""

from collections.abc import Callable
from typing import Any, cast

import numba

from trailvec.utils.inline_compiler import InlineCompiler
from trailvec.utils.kernel_cache import KernelCache

_COMMON_OPTIONS = frozendict[str, Any](nogil=True, error_model="numpy", no_cfunc_wrapper=True)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return the compiled form of a top-level function that Python calls. It may allocate arrays."""
    return _compile_cached(function, uses_runtime=True)


def compile_nonallocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return the compiled form of a top-level function that Python calls and that allocates no array.

    It runs without numba's reference counting, whose atomic operations threads would contend for.
    """
    return _compile_cached(function, uses_runtime=False)


def compile_inline[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Return the compiled form of a function that only kernels call.

    Args:
        function: It is inlined into its callers, and must not allocate an array.
        **options: Further options of `numba.njit`, such as `fastmath`.
    """
    options |= {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**_COMMON_OPTIONS, **options, pipeline_class=InlineCompiler)(function))


def _compile_cached[Function: Callable[..., Any]](function: Function, uses_runtime: bool) -> Function:
    dispatcher = numba.njit(**_COMMON_OPTIONS, _nrt=uses_runtime)(function)  # type: ignore[call-overload]
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)
