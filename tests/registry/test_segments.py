"""Updates' snapshots, which share daily segments."""

import pytest
from ingest_harness import HEADER, generate_shop_rows, to_csv

from trailvec.errors import ArtifactError
from trailvec.registry import segments, snapshots
from trailvec.utils.hashing import hash_directory


@pytest.mark.parametrize("column_count", [3, 4], ids=["without event types", "with event types"])
def test_a_segmented_snapshot_is_restored_byte_for_byte(harness, tmp_path, column_count):
    harness.ingest_log(to_csv([row[:column_count] for row in generate_shop_rows()], HEADER[:column_count]))
    segments.write_segmented(harness.output, tmp_path / "snapshots" / "one")
    segments.restore_corpus(tmp_path / "snapshots" / "one", tmp_path / "restored")
    assert hash_directory(tmp_path / "restored") == hash_directory(harness.output)


def test_a_new_item_and_a_moving_window_leave_the_days_between_shared(harness, tmp_path):
    rows = generate_shop_rows(400)
    rows[-1][1] = "!sorts first"
    first, second = tmp_path / "snapshots" / "first", tmp_path / "snapshots" / "second"
    harness.ingest_log(to_csv(rows[:-10]))
    segments.write_segmented(harness.output, first)
    harness.ingest_log(to_csv(rows[10:]))
    segments.write_segmented(harness.output, second)
    shared = set(segments.list_segments(first)) & set(segments.list_segments(second))
    assert len(shared) >= len(segments.list_segments(second)) - 3 > 5


def test_a_corrupt_segment_is_reported_and_repaired_by_the_next_write(harness, tmp_path):
    harness.ingest_log(to_csv(generate_shop_rows()))
    snapshot, digest = tmp_path / "snapshots" / "one", hash_directory(harness.output)
    segments.write_segmented(harness.output, snapshot)
    segments.list_segments(snapshot)[1].write_bytes(b"truncated")
    with pytest.raises(ArtifactError, match="corrupt"):
        snapshots.open_stored_snapshot(snapshot, digest)
    segments.write_segmented(harness.output, snapshot)
    assert snapshots.open_stored_snapshot(snapshot, digest).digest() == harness.corpus.digest()
