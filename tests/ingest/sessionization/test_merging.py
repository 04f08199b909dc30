"""The merged corpus and its report do not depend on how the work is divided."""

import pickle
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from trailvec.errors import SettingsError
from trailvec.ingest import IngestionReport, merge_shards, sessionize_shard, stage_log
from trailvec.ingest.normalization import item_dictionary, staging
from trailvec.ingest.readers import typed
from trailvec.ingest.sessionization import batches
from trailvec.settings import Settings
from trailvec.simulation import write_log


@pytest.fixture(scope="module")
def simulated_log(tmp_path_factory):
    directory = tmp_path_factory.mktemp("log")
    write_log(directory, 60_000, 600, 4, seed=1)
    return directory


def read_files(directory):
    """Return the bytes of each file in the directory, by name."""
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.is_file()}


def test_simulated_log_is_reproducible_and_has_topics_and_order(harness, simulated_log):
    write_log(harness.directory / "again", 60_000, 600, 4, seed=1)
    assert read_files(harness.directory / "again") == read_files(simulated_log)
    report = harness.ingest_log(simulated_log)
    assert (report.rows, len(report.days), len(report.columns)) == (60_000, 4, 5)
    assert set(report.dropped) == {"event_type", "duplicate"}
    labels = harness.corpus.vocabulary["label"].take(harness.corpus.tokens).to_numpy()
    next_labels = Counter(labels[1:][labels[:-1] == "Black hiking boots by Alder"])
    assert next_labels.most_common(1)[0][0] == "Black wool socks by Alder"
    assert IngestionReport.model_validate_json(report.model_dump_json()).model_dump() == report.model_dump()


def test_larger_simulated_log_has_bots(harness):
    write_log(harness.directory / "log", 600_000, 5000, 1, seed=3)
    assert harness.ingest_log(harness.directory / "log").dropped["bot"] > 2000


def test_corpus_is_identical_for_any_shard_thread_and_batch_count(harness, simulated_log, monkeypatch):
    # Times rounded to hours make many start times tie, and each session id is shared by several users.
    table = pq.read_table(simulated_log)
    row_indices = np.arange(len(table))
    table = table.set_column(2, "event_time", pc.floor_temporal(table["event_time"], unit="hour"))
    table = table.append_column(
        "session", pc.if_else(row_indices % 3 > 0, pc.utf8_slice_codeunits(table["user_id"], 0, 7), None)
    )
    table = table.set_column(0, "user_id", pc.if_else(row_indices % 7 > 0, table["user_id"], None))
    log = harness.directory / "log.parquet"
    pq.write_table(table, log)
    expected = harness.ingest_log(log, min_count=5, threads=1)
    monkeypatch.setattr(batches, "BATCH_EVENT_COUNT", 1000)
    monkeypatch.setattr(item_dictionary, "MIN_MERGE_ENTRY_COUNT", 100)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 1)
    monkeypatch.setattr(typed, "ROW_BATCH_SIZE", 20_000)
    for shard_count, settings in (
        (2, Settings(min_count=5, threads=3)),
        (7, Settings(min_count=5, memory_limit="1MB")),
    ):
        staged = pickle.loads(pickle.dumps(stage_log(log, settings, harness.directory / str(shard_count))))
        for shard_index in [*reversed(range(shard_count)), 0]:
            sessionize_shard(staged, settings, shard_index, shard_count)
        assert (
            merge_shards(staged, settings, shard_count)
            == merge_shards(staged, settings, shard_count)
            == expected
        )
        shutil.rmtree(staged.work_directory)
        assert read_files(staged.directory) == read_files(harness.output)
    assert (np.diff(harness.corpus.times[harness.corpus.offsets[:-1]]) >= 0).all()


def test_partition_larger_than_memory_is_rejected_with_a_remedy(harness):
    rows = np.arange(700_000)
    log = pa.table({"user": np.where(rows < 10, 1, 0), "item": rows % 50, "time": 1_740_000_000 + rows})
    with pytest.raises(SettingsError, match=r"about 0\.5\d GB.*anonymous_ids"):
        harness.ingest_log(log, memory_limit="400MB")
    assert harness.ingest_log(log, memory_limit="400MB", anonymous_ids="0").events == 10


def test_empty_shards_are_merged(harness):
    log, settings = harness.write_file("session,item\n1,a\n1,b\n"), Settings()
    staged = stage_log(log, settings, harness.directory / "sharded")
    for shard_index in range(3):
        sessionize_shard(staged, settings, shard_index, 3)
    assert merge_shards(staged, settings, 3) == harness.ingest_log(log)
