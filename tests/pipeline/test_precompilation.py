"""The list of kernels that a second process compiles. Run this file as a script to rewrite the list."""

import inspect
import json
import sys
import tempfile
import time
from pkgutil import resolve_name
from unittest.mock import patch

import numba
import numpy as np
import pytest

from trailvec.cli import main
from trailvec.pipeline import precompilation
from trailvec.pipeline.precompilation import describe_type, get_qualified_name, parse_type, read_signatures
from trailvec.ranking.terms import TermMatrix
from trailvec.utils.kernel_cache import KernelCache

REMEDY = "Run `python tests/pipeline/test_precompilation.py`."


def test_listed_signatures_match_the_kernels_parameters():
    for name, argument_types in read_signatures(precompilation.SIGNATURES_PATH):
        parameters = inspect.signature(resolve_name(name).py_func).parameters
        assert len(parameters) == len(argument_types), f"{name} has changed. {REMEDY}"
        for argument_type in map(parse_type, argument_types):
            if fields := getattr(argument_type, "fields", None):
                assert len(fields) == len(argument_type), f"An argument of {name} has changed. {REMEDY}"


def test_type_description_round_trips():
    read_only = np.frombuffer(b"abcd", np.int32)
    matrix = TermMatrix(np.zeros(2, np.int64), read_only, np.zeros((2, 3), np.float32).T, 3)
    for value in (matrix, (1, 2), (True, 0.5), np.zeros(4, bool)[::2], np.uint16(1), None):
        numba_type = numba.typeof(value)
        assert parse_type(json.loads(json.dumps(describe_type(numba_type)))) == numba_type


KERNELS_SOURCE = """
from trailvec.utils.jit import compile_kernel

@compile_kernel
def compute_first(value):
    return value + 1

@compile_kernel
def compute_last(value):
    return value * 2
"""


def test_second_process_compiles_the_last_kernel_when_the_first_is_not_cached(tmp_path, monkeypatch):
    (tmp_path / "listed_kernels.py").write_text(KERNELS_SOURCE)
    names = ["compute_first", "compute_last", "deleted_kernel"]
    lines = [json.dumps([f"listed_kernels:{name}", ["int64"]]) for name in names]
    (tmp_path / "signatures.jsonl").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(precompilation, "SIGNATURES_PATH", tmp_path / "signatures.jsonl")
    import listed_kernels

    del sys.modules["listed_kernels"]
    with precompilation.precompile_on_cold_cache(thread_count=2):
        assert listed_kernels.compute_first(1) == 2
        deadline = time.monotonic() + 120
        while not listed_kernels.compute_last._cache._dependency_list_path.exists():
            if time.monotonic() > deadline:
                pytest.fail("The second process cached no kernel.")
            time.sleep(0.05)
    assert listed_kernels.compute_last(3) == 6
    assert not listed_kernels.compute_last.stats.cache_misses


def write_signatures():
    """Run the demo, and list each specialization that Python calls, rather than another kernel."""
    lines = []
    load_overload = KernelCache.load_overload

    def record_signature(cache, signature, target_context):
        if not target_context.typing_context.callstack:
            lines.append(json.dumps([get_qualified_name(cache._function), [*map(describe_type, signature)]]))
        return load_overload(cache, signature, target_context)

    with tempfile.TemporaryDirectory() as store, patch.object(KernelCache, "load_overload", record_signature):
        assert main(["demo", "--store", store]) == 0
    precompilation.SIGNATURES_PATH.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_signatures()
