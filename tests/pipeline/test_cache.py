"""The stage cache: its keys, its bounds, and the entries that active runs hold."""

import pytest

from trailvec.pipeline.cache import MAX_ENTRIES_PER_STAGE, clear_dead_workspaces, open_workspace
from trailvec.utils.store import Store, measure_directory_size


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def write_kilobyte(directory):
    (directory / "data").write_bytes(bytes(1000))


def run_stage(store, inputs, cache_limit=10**6):
    """Run one stage in a workspace of its own, and return its StageOutput."""
    with open_workspace(store, "run", cache_limit) as workspace:
        return workspace.run_cached_stage("stage", inputs, write_kilobyte)


def test_stage_is_rebuilt_for_other_inputs_other_code_or_a_corrupt_entry(store, monkeypatch):
    assert [run_stage(store, inputs).is_cached for inputs in (1, 1, 2)] == [False, True, False]
    (run_stage(store, 1).directory / "data").write_text("corrupt")
    assert [run_stage(store, 1).is_cached for _ in range(2)] == [False, True]
    monkeypatch.setattr("trailvec.pipeline.cache.hash_source_code", lambda: "another release")
    assert not run_stage(store, 1).is_cached


def test_cache_is_bounded_in_entries_and_in_bytes(store):
    cache_directory = store.ensure_directory("cache")
    for inputs in range(10):
        run_stage(store, inputs)
    assert len(list(cache_directory.iterdir())) == MAX_ENTRIES_PER_STAGE
    run_stage(store, "last", cache_limit=2500)
    assert measure_directory_size(cache_directory) <= 2500
    assert run_stage(store, "last").is_cached


def test_entry_of_an_active_run_is_neither_evicted_nor_cleared(store):
    with open_workspace(store, "active", 0) as workspace:
        pinned_output = workspace.run_cached_stage("stage", "pinned", write_kilobyte)
        run_stage(store, "other", cache_limit=0)
        (store.ensure_directory("work") / "dead").mkdir()
        assert clear_dead_workspaces(store) == ["dead"]
        assert pinned_output.directory.exists()
    assert not pinned_output.directory.exists()
    assert not workspace.directory.exists()
