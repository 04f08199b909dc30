"""A process that starts while the state store is down still omits the last known unavailable items."""

import trailvec
from trailvec.serving.state_client import StateClient


def test_a_worker_that_starts_during_an_outage_uses_the_last_stock(redis_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first-machine"))
    state = trailvec.open_state(state_url=redis_server.url)
    running_worker = StateClient(state)
    state.set_unavailable(["boots"])
    running_worker.refresh_unavailable()
    redis_server.kill_process()

    new_worker = StateClient(state)
    assert new_worker.stock.unavailable_ids == {"boots"}
    assert "state store" in new_worker.problem
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second-machine"))
    other_worker = StateClient(state)
    assert other_worker.stock.unavailable_ids == set()
    assert "state store" in other_worker.problem

    redis_server.start_process()
    state.set_unavailable([])
    new_worker.refresh_unavailable()
    assert (new_worker.stock.unavailable_ids, new_worker.problem) == (set(), None)
