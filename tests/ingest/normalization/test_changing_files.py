"""A log whose files change while they are read is read again."""

from datetime import date

import pytest
from ingest_harness import get_timestamp, to_csv
from sample_logs import SHOP_ROWS

from trailvec import DataError
from trailvec.ingest.normalization import staging
from trailvec.ingest.normalization.staging import ChunkWriter
from trailvec.pipeline.retry import is_transient_error
from trailvec.settings import Settings


@pytest.mark.parametrize(
    "initial_text", [to_csv(SHOP_ROWS[:70]), "user,item,time\n" + "u,a,soon\n" * 9], ids=["valid", "invalid"]
)
def test_log_is_read_again_after_a_concurrent_write(harness, clean_report, monkeypatch, initial_text):
    path = harness.write_file(initial_text)
    pending_texts = [to_csv(SHOP_ROWS)]
    write_chunk = ChunkWriter.__call__

    def write_log_and_chunk(*arguments):
        if pending_texts:
            harness.write_file(pending_texts.pop())
        return write_chunk(*arguments)

    monkeypatch.setattr(ChunkWriter, "__call__", write_log_and_chunk)
    assert harness.ingest_log(path).digest == clean_report.digest
    pending_texts += [to_csv(SHOP_ROWS[:row_count]) for row_count in (50, 60, 70)]
    with pytest.raises(DataError, match=r"log\.csv changed each of the 3 times") as error_info:
        harness.ingest_log(path)
    assert is_transient_error(error_info.value)


def test_second_read_keeps_an_iterator_of_excluded_days(harness, monkeypatch):
    path = harness.write_file(to_csv([["u", "a", get_timestamp(0), "view"]]))
    versions = iter([1, 2, 2, 2])
    monkeypatch.setattr(staging, "get_file_versions", lambda paths: {"log.csv": next(versions)})
    day = date(2024, 3, 13)
    staged = staging.stage_log(path, Settings(), harness.directory / "staged", excluded_days=iter([day]))
    assert staged.excluded_days == (day,)
