"""Skip the imports that libraries make for features which trailvec does not use.

The policy changes the whole process, so only trailvec's own programs install it, never the Python API.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import override

BLOCKED_MODULES = ("httpx._main", "hypothesis", "polars")
"""Libraries import these if they can, and otherwise do without: httpx its CLI, and pandera the other two."""
LAZY_PACKAGES = ("mlflow", "numpy.f2py")
"""Their modules' top-level imports become lazy. A training uses a third of what `import mlflow` loads."""
EAGER_PACKAGES = ("mlflow.protos", "mlflow.store.db", "mlflow.store.db_migrations")
"""Exceptions to LAZY_PACKAGES. They import protobuf schemas and table definitions for their side effects."""


def install_import_policy() -> None:
    """Apply the policy to every module that this process imports from now on."""
    for name in BLOCKED_MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Importing it raises ImportError.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # The search reads every package's metadata.
    sys.meta_path.insert(0, _LazyPackageFinder())


class _AllModuleNames:
    def __contains__(self, name: str) -> bool:
        return True


class _LazyImportLoader(SourceFileLoader):
    """Executes a module as if each import outside a function or `try` block had the `lazy` keyword."""

    @override
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = _AllModuleNames()
        super().exec_module(module)


class _LazyPackageFinder:
    """Assigns _LazyImportLoader to the modules of LAZY_PACKAGES.

    `sys.set_lazy_imports_filter` cannot do this: it would also make other modules' `lazy` imports eager.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_in_packages(name, LAZY_PACKAGES) or _is_in_packages(name, EAGER_PACKAGES):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LazyImportLoader(name, spec.loader.path)
        return spec


def _is_in_packages(module_name: str, packages: Sequence[str]) -> bool:
    return any(module_name == package or module_name.startswith(f"{package}.") for package in packages)
