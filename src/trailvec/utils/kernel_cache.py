"""The disk cache of compiled kernels, which takes the place of numba's `cache=True`.

numba invalidates a kernel only when the kernel's own file changes. Here, the key covers every file that the
kernel depends on, so an edit recompiles exactly the affected kernels. numba also imports its whole compiler
and SciPy before it loads a kernel, which would take a third of a one-shot query.
"""

import hashlib
import os
import pickle
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, override

import numba
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.runtime.nrt import rtsys
from numba.core.serialize import dumps

from trailvec.errors import StoreError
from trailvec.utils.filesystem import get_user_cache_directory, write_atomically
lazy from trailvec.utils.source_dependencies import find_source_dependencies

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class KernelCache(NullCache):
    """Stores each specialization of one kernel in its own file, so that processes can compile concurrently.

    Args:
        function: The uncompiled kernel. Nothing is read or written until its first call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._import_time = time.time()

    @override
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return numba's CompileResult for the argument types in `signature`, or None if it is not cached."""
        # The recorded list saves parsing the sources. If it is stale, so is the key: a listed file changed.
        try:
            names = self._dependency_list_path.read_text().splitlines()
            payload = self._get_entry_path(names, signature, target_context.codegen()).read_bytes()
        except FileNotFoundError:
            return None
        if self._has_changed_source(names):
            return None
        rtsys.initialize(target_context)
        return self._serializer.rebuild(target_context, pickle.loads(payload))

    @override
    def save_overload(self, signature: Any, result: Any) -> None:
        """Store the CompileResult `result`. A failure only slows the next process, so it is ignored."""
        with suppress(OSError, StoreError, SyntaxError):
            paths = find_kernel_dependencies(self._function)
            names = sorted(os.path.relpath(path, _PACKAGE_DIRECTORY) for path in paths)
            entry_path = self._get_entry_path(names, signature, result.codegen)
            if self._has_changed_source(names) or not self._serializer.check_cachable(result):
                return
            with write_atomically(entry_path) as temporary_path:
                temporary_path.write_bytes(self._serialize_result(result))
            with write_atomically(self._dependency_list_path) as temporary_path:
                temporary_path.write_text("\n".join(names))

    def _serialize_result(self, result: Any) -> bytes:
        """Return `result` pickled, without the environments of callees that its code never reads.

        Unpickling an environment imports its function's module, which for `array.max()` imports SciPy.
        """
        *fields, environments = self._serializer.reduce(result)
        llvm_ir = result.library.get_llvm_str()
        # One occurrence of the name is the definition.
        used_environments = [value for value in environments if llvm_ir.count(value.env_name) > 1]
        return bytes(dumps((*fields, used_environments)))

    def _has_changed_source(self, dependency_names: Iterable[str]) -> bool:
        """Return whether a file was written since the import, so that its hash describes other code."""
        change_times = ((_PACKAGE_DIRECTORY / name).stat().st_ctime for name in dependency_names)
        return max(change_times) > self._import_time

    @cached_property
    def _serializer(self) -> Any:
        try:
            return CompileResultCacheImpl(self._function)
        except RuntimeError:  # numba can write neither beside the source nor in the user's home directory.
            config: Any = numba.config
            previous_directory = config.CACHE_DIR
            config.CACHE_DIR = str(get_user_cache_directory() / "numba")
            try:
                return CompileResultCacheImpl(self._function)
            finally:
                config.CACHE_DIR = previous_directory

    @cached_property
    def _path_prefix(self) -> Path:
        source_digest = _hash_source_file(Path(self._function.__code__.co_filename))
        directory = Path(self._serializer.locator.get_cache_path())
        return directory / f"{self._serializer.filename_base}.{source_digest[:8]}"

    @property
    def _dependency_list_path(self) -> Path:
        return Path(f"{self._path_prefix}.dependencies")

    def _get_entry_path(self, dependency_names: Iterable[str], signature: Any, codegen: Any) -> Path:
        digests = {name: _hash_source_file(_PACKAGE_DIRECTORY / name) for name in dependency_names}
        key = repr([digests, signature, codegen.magic_tuple(), numba.__version__])
        return Path(f"{self._path_prefix}.{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc")


def find_kernel_dependencies(function: Callable[..., Any]) -> set[Path]:
    """Return the source files whose contents are part of the cache key of the uncompiled `function`."""
    path = Path(function.__code__.co_filename)
    # Neither this file nor what it imports has any effect on the compiled code.
    ignored_paths = {Path(__file__)}
    return (
        find_source_dependencies(path, function.__name__, _PACKAGE_DIRECTORY, ignored_paths) - ignored_paths
    )


@cache
def _hash_source_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
