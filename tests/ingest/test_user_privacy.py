"""Ingestion stores user ids, rows and conditions only where the caller asks for them."""

import re

import pyarrow.parquet as pq
import pytest
from ingest_harness import get_timestamp
from leaks import assert_not_in_files

from trailvec import SettingsError
from trailvec.ingest import ingest_log
from trailvec.settings import Settings

BASKET_LOG = "user,basket,item\nbob,9,a\n,5,b\n,1,c\nalice,1,d\nbob,3,e\ncarol,4,"


def test_corpus_holds_user_indices(harness):
    harness.ingest_log(BASKET_LOG)
    assert harness.sessions == [["a"], ["b"], ["c", "d"], ["e"]]
    assert harness.corpus.users.tolist() == [0, -1, 1, 0]
    harness.ingest_log("user,basket,item\n,1,a\n")
    assert harness.corpus.users is None


def test_user_ids_are_written_only_outside_the_corpus(harness):
    log_path = harness.write_file(BASKET_LOG)
    corpus_directory = harness.directory / "corpus"
    user_ids_path = harness.directory / "users.parquet"
    ingest_log(log_path, Settings(), corpus_directory, user_ids_path=user_ids_path)
    assert pq.read_table(user_ids_path).to_pydict() == {"user": [0, 1], "user_id": ["bob", "alice"]}
    assert_not_in_files(corpus_directory, b"alice")
    with pytest.raises(SettingsError, match="outside"):
        ingest_log(log_path, Settings(), corpus_directory, user_ids_path=corpus_directory / "users.parquet")


def test_stored_report_quotes_no_row_and_no_condition(harness):
    for index in range(20):
        timestamp = get_timestamp(index)
        text = f"item,time,qty\nkept,{timestamp},-1\nkept ,{timestamp},-2\n"
        harness.write_file(text, f"log/user=alice/{index}.csv")
    harness.write_file("", "log/user=alice/_SUCCESS")
    harness.write_file(b"PAR1alice", "log/user=alice/cut.parquet")
    report = harness.ingest_log(harness.directory / "log", where="user != 'bob'", max_bad_share=0.1)
    stored_text = report.model_dump_json(exclude={"samples"}) + report.format_summary(include_samples=False)
    assert len(report.notes) == 4
    assert not re.search('alice|bob|kept "', stored_text)
    assert '"kept " and "kept"' in report.format_summary()
