"""Compile kernels on a second core during the first training after an installation.

numba compiles one function at a time in a process, on its first call. `python -m` on this module compiles
the kernels of a default training into the disk cache, last used first, while the training compiles from the
other end. kernel_signatures.jsonl lists them. A stale entry only wastes time.
"""

import gc
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numba import types
from numba.core import event

from trailvec.utils.environment import get_child_environment

SIGNATURES_PATH = Path(__file__).with_name("kernel_signatures.jsonl")

type TypeDescription = str | list[TypeDescription]
"""A scalar's dtype, an array's "DTYPE NDIM LAYOUT [readonly]", or a tuple's class followed by its fields."""


class KernelSignature(NamedTuple):
    """One specialization of a kernel.

    Attributes:
        name: "MODULE:FUNCTION".
        argument_types: The type of each argument.
    """

    name: str
    argument_types: list[TypeDescription]


@contextmanager
def precompile_on_cold_cache(thread_count: int) -> Iterator[None]:
    """Within the block, start the compiling process if the first listed kernel turns out not to be cached.

    Args:
        thread_count: The cores that the run may use. With one, no process starts.
    """
    with ExitStack() as stack:
        if thread_count > 1:
            stack.enter_context(event.install_listener("numba:compile", _ColdCacheListener(stack)))
        yield


def read_signatures(path: Path) -> list[KernelSignature]:
    """Return the specializations that the file at `path` lists, in order of first use."""
    return [KernelSignature(*json.loads(line)) for line in path.read_text().splitlines()]


def get_qualified_name(definition: Any) -> str:
    """Return the name under which `pkgutil.resolve_name` finds a top-level function or class."""
    return f"{definition.__module__}:{definition.__name__}"


def describe_type(numba_type: Any) -> TypeDescription:
    """Return the description of a kernel argument's type, which `parse_type` reverses."""
    if isinstance(numba_type, types.BaseTuple):
        tuple_class = getattr(numba_type, "instance_class", tuple)
        return [get_qualified_name(tuple_class), *map(describe_type, cast(Any, numba_type))]
    if isinstance(numba_type, types.Array):
        description = f"{numba_type.dtype} {numba_type.ndim} {numba_type.layout}"
        return description if numba_type.mutable else f"{description} readonly"
    return str(numba_type)


def parse_type(description: TypeDescription) -> Any:
    """Return the numba type that `description` stands for."""
    if isinstance(description, list):
        class_name, *fields = description
        field_types = [parse_type(field) for field in fields]
        return types.BaseTuple.from_types(field_types, resolve_name(str(class_name)))
    match description.split():
        case [dtype, ndim, layout, *flags]:
            return types.Array(parse_type(dtype), int(ndim), cast(Any, layout), readonly="readonly" in flags)
        case ["none"]:
            return types.none
        case _:
            return numba.from_dtype(np.dtype(description))


class _ColdCacheListener(event.Listener):
    """Starts the compiling process, which `stack` kills when it closes."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._trigger_name: str | None = read_signatures(SIGNATURES_PATH)[0].name

    def on_start(self, event: Any) -> None:
        if get_qualified_name(event.data["dispatcher"].py_func) != self._trigger_name:
            return
        self._trigger_name = None
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, SIGNATURES_PATH],
            env=get_child_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)  # Cache entries are written atomically.

    def on_end(self, event: Any) -> None:
        pass


def _compile_listed_kernels(path: Path) -> None:
    gc.set_threshold(100_000, 20, 100)
    for signature in reversed(read_signatures(path)):
        with suppress(Exception):  # The training compiles what is missing, and reports any real error.
            resolve_name(signature.name).compile(tuple(map(parse_type, signature.argument_types)))


if __name__ == "__main__":
    _compile_listed_kernels(Path(sys.argv[1]))
