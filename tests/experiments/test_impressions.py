"""Writing, erasing and expiring the impression log, on a local disk and at a URL."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import fsspec
import pyarrow.parquet as pq
import pytest
from commands import wait_until

import trailvec
from trailvec.experiments import impressions
from trailvec.experiments.impressions import Impression, ImpressionStore, ImpressionWriter
from trailvec.settings import parse_settings

IMPRESSION = Impression(1_767_600_000_000_000, "a", "test", "control", 1, "id", ["x", "y"])


@pytest.fixture(params=["local", "url"])
def store(request, monkeypatch):
    monkeypatch.setattr(impressions, "FLUSH_SECONDS", 0.05)
    location = f"memory://{uuid4()}" if request.param == "url" else None
    return ImpressionStore.from_settings(parse_settings({"impressions": location}))


def start_writer(store):
    counts = Counter()
    return ImpressionWriter(store, lambda status, count: counts.update({status: count})), counts


def add_impressions(writer, user_ids):
    for user_id in user_ids:
        writer.add_impression(IMPRESSION._replace(user=user_id))


def read_user_ids(store):
    directory = Path(str(uuid4()))
    directory.mkdir()
    return sorted(pq.read_table(store.fetch_source(directory))["user"].to_pylist())


def test_rows_are_appended_until_a_file_is_full(store, monkeypatch):
    monkeypatch.setattr(impressions, "MAX_FILE_SIZE", 2 * IMPRESSION.size)
    writer, counts = start_writer(store)
    for user_id in "abc":
        expected_count = counts["written"] + 1
        add_impressions(writer, user_id)
        wait_until(lambda expected_count=expected_count: counts["written"] == expected_count)
    writer.close()
    assert (len(store.list_files()), read_user_ids(store)) == (2, ["a", "b", "c"])


def test_erasure_covers_written_and_queued_rows_and_is_not_undone(store):
    writer, counts = start_writer(store)
    add_impressions(writer, "ab")
    wait_until(lambda: counts["written"] == 2)
    add_impressions(writer, "a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(impressions, "time", SimpleNamespace(sleep=lambda _: writer.close()))
        assert store.erase_user("a") == 2
    add_impressions(writer, "c")
    writer._flush_queue()
    assert read_user_ids(store) == ["b", "c"]


def test_retention_deletes_only_this_models_expired_files(store):
    filesystem, root = fsspec.core.url_to_fs(store.location)
    today = datetime.now(UTC).date()
    expired_name = store.create_file_name(today - timedelta(91))
    retained_names = {
        store.create_file_name(today - timedelta(90)),
        expired_name.replace("-items", "-other"),
        "impressions-2020-01-01.parquet",
    }
    filesystem.makedirs(root)
    for name in (expired_name, *retained_names):
        filesystem.pipe_file(f"{root}/{name}", b"x")
    store.delete_expired_files([])
    assert {Path(path).name for path in filesystem.ls(root, detail=False)} == retained_names


@pytest.mark.parametrize(("days_since_stop", "expected_count"), [(None, 1), (89, 1), (91, 0)])
def test_an_experiments_files_expire_together_after_its_stop(days_since_stop, expected_count):
    store = ImpressionStore.from_settings(parse_settings({}))
    now = datetime.now(UTC)
    Path(store.location).mkdir(parents=True)
    for age_days in (120, 121):
        Path(store.location, store.create_file_name(now.date() - timedelta(age_days))).touch()
    stopped = days_since_stop and now - timedelta(days_since_stop)
    store.delete_expired_files([SimpleNamespace(started=now - timedelta(120), stopped=stopped)])
    assert len(store.list_files()) == expected_count


def test_the_python_call_erases_impressions_too(store):
    writer, _ = start_writer(store)
    writer.add_impression(IMPRESSION._replace(user="7"))
    writer.close()
    trailvec.open_state(impressions=store.location).erase_user(7)
    (file,) = store.list_files()
    with fsspec.core.url_to_fs(store.location)[0].open(file.path) as content:
        assert pq.read_metadata(content).num_rows == 0


def test_full_queue_drops_and_counts_and_files_are_private(monkeypatch):
    monkeypatch.setattr(impressions, "MAX_QUEUE_SIZE", 2 * IMPRESSION.size)
    monkeypatch.setattr(impressions, "FLUSH_SECONDS", 60)
    store = ImpressionStore.from_settings(parse_settings({}))
    writer, counts = start_writer(store)
    add_impressions(writer, "abc")
    writer.close()
    assert counts == {"written": 2, "dropped": 1}
    path = Path(store.list_files()[0].path)
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_unwritable_location_drops_and_counts():
    Path("file").touch()
    writer, counts = start_writer(ImpressionStore.from_settings(parse_settings({"impressions": "file/x"})))
    add_impressions(writer, "ab")
    writer.close()
    assert counts == {"dropped": 2}
