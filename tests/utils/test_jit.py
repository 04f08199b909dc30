"""A cached kernel is recompiled when, and only when, a file that it depends on changes."""

import importlib
import subprocess
import sys
import time
from pathlib import Path

import pytest
from numba.extending import is_jitted

from trailvec.utils import kernel_cache, source_dependencies

SOURCES = {
    "__init__": "from kernel_package.helpers import scale_value",
    "constants": "FACTOR = 2",
    "offsets": "OFFSET = 100",
    "unrelated": "TITLE = 'a'",
    "helpers": """
from kernel_package.constants import FACTOR as BASE_FACTOR
from kernel_package.unrelated import TITLE
from trailvec.utils.jit import compile_inline

SQUARED_FACTOR = BASE_FACTOR**2

@compile_inline
def scale_value(value):
    return SQUARED_FACTOR * value
""",
    "kernels": """
from kernel_package import offsets, scale_value
from trailvec.utils.jit import compile_kernel, compile_nonallocating_kernel
lazy from kernel_package.never_imported import Anything

type Value = Anything

@compile_kernel
def run_scale(value):
    return scale_value(value)

@compile_nonallocating_kernel
def run_shift(value: Value):
    return offsets.OFFSET + value
""",
    "never_imported": "raise AssertionError('computing a cache key must not import a module')",
}


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    directory = tmp_path / "kernel_package"
    directory.mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(kernel_cache, "_PACKAGE_DIRECTORY", directory)
    yield directory
    reset_import_state()


def reset_import_state():
    """Discard all that a new process would not have."""
    for name in [name for name in sys.modules if name.startswith("kernel_package")]:
        del sys.modules[name]
    kernel_cache._hash_source_file.cache_clear()
    source_dependencies._parse_bindings.cache_clear()
    source_dependencies._find_references.cache_clear()


def run_kernels():
    """Return each kernel's result for 1, and whether it had to be compiled."""
    reset_import_state()
    module = importlib.import_module("kernel_package.kernels")
    return [(kernel(1), bool(kernel.stats.cache_misses)) for kernel in (module.run_scale, module.run_shift)]


def test_edit_recompiles_only_dependent_kernels(package_directory):
    assert run_kernels() == [(4, True), (101, True)]
    (package_directory / "unrelated.py").write_text("TITLE = 'b'")
    assert run_kernels() == [(4, False), (101, False)]
    (package_directory / "constants.py").write_text("FACTOR = 3")
    assert run_kernels() == [(9, True), (101, False)]
    (package_directory / "offsets.py").write_text("OFFSET = 200")
    assert run_kernels() == [(9, False), (201, True)]


def test_edit_after_import_does_not_cache_the_old_code_under_the_new_key(package_directory):
    module = importlib.import_module("kernel_package.kernels")
    time.sleep(0.02)  # File times are coarser than the clock.
    (package_directory / "constants.py").write_text("FACTOR = 3")
    assert module.run_scale(1) == 4
    assert run_kernels()[0] == (9, True)


def test_new_dependency_enters_the_key(package_directory):
    run_kernels()
    (package_directory / "base.py").write_text("OFFSET = 200")
    (package_directory / "offsets.py").write_text("from kernel_package.base import OFFSET")
    assert run_kernels()[1] == (201, True)
    (package_directory / "base.py").write_text("OFFSET = 300")
    assert run_kernels()[1] == (301, True)


REDUCTION_SCRIPT = """
import sys
import numpy as np
from kernel_package.reductions import compute_maximum

assert compute_maximum(np.arange(3)) == 2
assert not {"numba.np.arraymath", "scipy.linalg"} & sys.modules.keys()
try:
    compute_maximum(np.arange(0))
except ValueError as error:
    print(error)
"""


def test_cached_kernel_loads_without_numbas_implementations_and_raises_their_errors(package_directory):
    (package_directory / "reductions.py").write_text(
        "from trailvec.utils.jit import compile_kernel\n"
        "@compile_kernel\n"
        "def compute_maximum(values): return values.max()"
    )
    command = [sys.executable, "-c", REDUCTION_SCRIPT]
    options = {"cwd": package_directory.parent, "capture_output": True, "text": True}
    assert "AssertionError" in subprocess.run(command, **options).stderr  # This process compiles.
    assert "zero-size array" in subprocess.run(command, **options, check=True).stdout


def collect_callee_paths(kernel):
    """Return the files of `kernel` and of the compiled functions that its bytecode names, transitively."""
    function = kernel.py_func
    paths = {Path(function.__code__.co_filename)}
    for name in function.__code__.co_names:
        if is_jitted(function.__globals__.get(name)):
            paths |= collect_callee_paths(function.__globals__[name])
    return paths


def test_sgns_kernel_depends_on_its_callees_but_not_on_other_kernels_or_settings():
    from trailvec.training.sgns.epoch import run_epoch_worker

    dependencies = kernel_cache.find_kernel_dependencies(run_epoch_worker.py_func)
    assert collect_callee_paths(run_epoch_worker) < dependencies
    relative_paths = {path.relative_to(kernel_cache._PACKAGE_DIRECTORY) for path in dependencies}
    assert {Path("training/kernels/simd.py"), Path("utils/jit.py")} < relative_paths
    assert not {"softmax", "settings", "ranking"} & {
        part for path in relative_paths for part in path.with_suffix("").parts
    }
