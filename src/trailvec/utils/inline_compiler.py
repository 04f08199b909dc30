"""A numba compiler for functions that are always inlined into their callers.

numba's own vectorizes each such function and generates its machine code, and then does both again in every
caller up to the kernel. Doing so only in the kernel halves the time to compile the trainers.
"""

from typing import Any, override

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"
"""Starts the name of the global variable in which numba stores the address of a function's environment."""


class InlineCompiler(Compiler):
    """Compiles a function to simplified LLVM IR, which its callers link. Python cannot call the result."""

    def __init__(self, typing_context: Any, target_context: Any, _library: Any, *args: Any) -> None:
        library = _InlineLibrary(target_context.codegen(), "inline")
        super().__init__(typing_context, target_context, library, *args)


class _InlineLibrary(JITCodeLibrary):
    @override
    def _optimize_final_module(self) -> None:
        """Leave the module passes to the calling kernel."""

    @override
    def _finalize_final_module(self) -> None:
        """Give the execution engine only the environment variables, which numba sets after compiling."""
        module: Any = vars(self)["_final_module"]
        names = [variable.name for variable in module.global_variables]
        definitions = [
            f'@"{name}" = common global ptr null' for name in names if name.startswith(_ENVIRONMENT_PREFIX)
        ]
        self._final_module = binding.parse_assembly("\n".join(definitions))
        super()._finalize_final_module()
        self._final_module = module
