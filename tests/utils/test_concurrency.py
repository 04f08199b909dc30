"""Running independent steps at the same time."""

import threading

import pytest

from trailvec.utils.concurrency import map_concurrently


def test_calls_overlap_and_results_keep_their_order():
    barrier = threading.Barrier(2, timeout=30)

    def double_value(value):
        barrier.wait()
        return 2 * value

    assert map_concurrently(double_value, [1, 2], thread_count=2) == [2, 4]


def test_one_thread_is_the_calling_thread():
    threads = map_concurrently(lambda _: threading.current_thread(), [1, 2], thread_count=1)
    assert threads == [threading.current_thread()] * 2


def test_no_values_give_no_results():
    assert map_concurrently(str, [], thread_count=2) == []


def test_interrupt_does_not_wait_for_other_calls():
    started, released, finished = threading.Event(), threading.Event(), threading.Event()

    def run_step(is_first):
        if is_first:
            started.wait(30)
            raise KeyboardInterrupt
        started.set()
        released.wait(30)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        map_concurrently(run_step, [True, False], thread_count=2)
    assert not finished.is_set()
    released.set()


def test_calling_thread_takes_values_that_are_still_queued():
    started, last_done = threading.Event(), threading.Event()
    calling_thread = threading.current_thread()

    def run_step(index):
        if index == 0:
            assert started.wait(30)
        elif index == 1:
            started.set()
            assert last_done.wait(30)
        else:
            last_done.set()
        return index, threading.current_thread() is calling_thread

    assert map_concurrently(run_step, range(3), thread_count=2) == [(0, True), (1, False), (2, True)]
