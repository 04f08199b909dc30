"""A log's fingerprint depends on its content, and exists only for plain files."""

import pytest
from ingest_harness import to_csv
from sample_logs import SHOP_ROWS, SHOP_TABLE

from trailvec import DataError
from trailvec.ingest import compute_log_fingerprint
from trailvec.settings import Settings


def test_fingerprint_changes_with_the_content(harness):
    path = harness.write_file(to_csv(SHOP_ROWS))
    original_fingerprint = compute_log_fingerprint([path], Settings())
    assert compute_log_fingerprint(harness.directory, Settings()) == original_fingerprint
    harness.write_file(to_csv(SHOP_ROWS).replace("u1", "u9"))
    assert compute_log_fingerprint([path], Settings()) != original_fingerprint


def test_data_frames_and_queries_have_no_fingerprint(harness):
    path = harness.write_file(to_csv(SHOP_ROWS))
    assert compute_log_fingerprint(SHOP_TABLE, Settings()) is None
    assert compute_log_fingerprint([path], Settings(query="from log")) is None


def test_unreadable_file_raises_an_error_that_names_it(tmp_path):
    (tmp_path / "dangling.csv").symlink_to(tmp_path / "missing.csv")
    with pytest.raises(DataError, match=r"Cannot read .*dangling\.csv"):
        compute_log_fingerprint(tmp_path, Settings())
