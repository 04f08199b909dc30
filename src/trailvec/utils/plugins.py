"""Discovery of modules that register features, candidate sources, learners or tasks when imported."""

import pkgutil
from functools import cache
from importlib import import_module


@cache
def import_submodules(package: str) -> None:
    """Import every module of the package with this dotted name, in alphabetical order."""
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")
