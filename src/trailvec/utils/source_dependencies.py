"""Find the source files that a top-level definition depends on, by parsing them and importing nothing.

The search follows names, not whole modules: a module's import is followed only if the definition refers to
the imported name, directly or through other definitions. Annotations count as references. Only absolute
`from package.module import name` statements are followed, which is the one form that this package uses.
"""

import ast
from collections import defaultdict
from collections.abc import Collection
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple


class _Symbol(NamedTuple):
    """A top-level name in a source file. A name of None stands for the entire module."""

    path: Path
    name: str | None


def find_source_dependencies(
    path: Path, name: str, package_directory: Path, leaf_paths: Collection[Path] = ()
) -> set[Path]:
    """Return `path` and every file of the package that the definition refers to, transitively.

    Args:
        path: The source file that holds the definition.
        name: The definition's top-level name.
        package_directory: The top-level package. Imports from other packages are not followed.
        leaf_paths: Files that are included when reached, but whose own references are not followed.
    """
    visited = set[_Symbol]()
    pending = [_Symbol(path, name)]
    while pending:
        symbol = pending.pop()
        if symbol in visited:
            continue
        visited.add(symbol)
        if symbol.path not in leaf_paths:
            pending += _find_references(symbol, package_directory)
    return {symbol.path for symbol in visited}


@cache
def _find_references(symbol: _Symbol, package_directory: Path) -> list[_Symbol]:
    """Return the symbols that the statements which bind `symbol` refer to."""
    bindings = _parse_bindings(symbol.path)
    if symbol.name is None:
        return [_Symbol(symbol.path, name) for name in bindings]
    references = []
    for statement in bindings.get(symbol.name, ()):
        if isinstance(statement, ast.ImportFrom):
            references += _resolve_import(statement, symbol.name, package_directory)
        else:
            names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            references += [_Symbol(symbol.path, name) for name in names & bindings.keys()]
    return references


@lru_cache(maxsize=8)  # A syntax tree takes about 0.5 MB.
def _parse_bindings(path: Path) -> dict[str, list[ast.stmt]]:
    """Return, for each top-level name in the file, the statements that bind it."""
    bindings = defaultdict(list)
    for statement in ast.parse(path.read_bytes()).body:
        for name in _list_bound_names(statement):
            bindings[name].append(statement)
    return dict(bindings)


def _list_bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.ImportFrom):
        return [alias.asname or alias.name for alias in statement.names]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]


def _resolve_import(statement: ast.ImportFrom, local_name: str, package_directory: Path) -> list[_Symbol]:
    """Return the symbol that `statement` imports as `local_name`, unless it comes from another package."""
    package, *parts = (statement.module or "").split(".")
    if package != package_directory.name:
        return []
    name = next(alias.name for alias in statement.names if (alias.asname or alias.name) == local_name)
    submodule_path = _get_module_path(package_directory.joinpath(*parts, name))
    if submodule_path.is_file():
        return [_Symbol(submodule_path, None)]
    return [_Symbol(_get_module_path(package_directory.joinpath(*parts)), name)]


def _get_module_path(stem: Path) -> Path:
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
