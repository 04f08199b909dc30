"""Memoisation on an owner's cache."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from trailvec.ranking.memoization import memoize, memoize_with_lock


def test_result_is_computed_once_per_owner_function_and_arguments():
    calls = []

    @memoize
    def record_call(owner, value):
        calls.append((owner.name, value))

    @memoize
    def get_negative(_owner, value):
        return -value

    first, second = SimpleNamespace(name="first", cache={}), SimpleNamespace(name="second", cache={})
    for owner, value in [(first, 1), (first, 1), (first, 2), (second, 1)]:
        assert record_call(owner, value) is None
    assert calls == [("first", 1), ("first", 2), ("second", 1)]
    assert get_negative(first, 1) == -1


def test_lock_computes_a_result_once_for_concurrent_threads():
    calls = []

    @memoize_with_lock
    def build_table(_owner):
        calls.append(threading.get_ident())
        time.sleep(0.05)
        return object()

    with ThreadPoolExecutor(4) as executor:
        tables = set(executor.map(build_table, [SimpleNamespace(cache={})] * 4))
    assert len(calls) == len(tables) == 1
