"""Retention over a chain of updates, and erasure of a user's data from a store."""

from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
from commands import DAY_COUNT, get_day, open_test_registry, rewrite_day, run_command, run_json_command, train

import trailvec
from trailvec.data.corpus import Corpus
from trailvec.registry.segments import list_segments
from trailvec.registry.version_storage import HOLDOUT_MODEL_ARTIFACT

STORE = Path(".trailvec")


def read_stored_times():
    """Return the times of all events that the store holds, in any corpus or segment."""
    times = set()
    for path in STORE.rglob("times.npy"):
        times.update(Corpus.open(path.parent).times.tolist())
    for path in STORE.glob("snapshots/segments/*"):
        times.update(pq.read_table(path)["time"].to_pylist())
    return times


def test_retention_bounds_a_chain_of_updates_and_keeps_it_usable(champion):
    for day_number in (17, 18, 19, 20):
        assert trailvec.update("log", cutoff=get_day(day_number), keep_versions=2, threads=1).promoted
    assert [version["version"] for version in run_json_command("versions")] == [3, 4, 5]
    assert len(list(STORE.glob("artifacts/**/report.html"))) == 3
    snapshots = [path.parent for path in STORE.glob("snapshots/*/segments.txt")]
    used_segments = {segment for snapshot in snapshots for segment in list_segments(snapshot)}
    assert len(snapshots) == 3
    assert used_segments == set(STORE.glob("snapshots/segments/*"))
    # One segment for each of 19 days, and one more for the last day of each older snapshot.
    assert len(used_segments) <= 19 + 2
    assert not list(STORE.glob("cache/restored-*"))
    with open_test_registry() as registry:
        base_run_id = registry.get_champion().tags["base_run"]
        assert registry.find_run_artifact(base_run_id, HOLDOUT_MODEL_ARTIFACT)
    assert run_json_command("reproduce", 4)["identical"]
    assert "has been deleted" in run_command("reproduce", 3, status=2)


def test_documented_erasure_leaves_no_event_or_id_of_the_user(champion):
    events = pq.read_table("log")
    user = events["user_id"][0]
    is_user = pc.equal(events["user_id"], user)
    times = events["event_time"].cast("timestamp[us]").cast("int64")
    user_times = set(times.filter(is_user).to_pylist()) - set(times.filter(pc.invert(is_user)).to_pylist())
    assert trailvec.update("log", cutoff=get_day(17), promote=False, threads=1).is_challenger
    (STORE / "set_aside.jsonl").write_text(f"{user}\n")
    (STORE / "downloads" / "model").mkdir(parents=True)
    assert user_times & read_stored_times()

    for day_number in range(1, DAY_COUNT + 1):
        rewrite_day(day_number, lambda table: table.filter(pc.not_equal(table["user_id"], user)))
    assert train(cutoff=get_day(17)).promoted
    assert run_json_command("prune", "--purge")["kept"] == [3]
    stored_times = read_stored_times()
    assert stored_times
    assert not user_times & stored_times
    purged_patterns = ("cache/*", "downloads/*", "set_aside.jsonl")
    assert not [path for pattern in purged_patterns for path in STORE.glob(pattern)]
    assert trailvec.update("log", cutoff=get_day(18), threads=1).promoted
