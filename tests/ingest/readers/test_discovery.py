"""Directories, archives and object stores are expanded into files, and each skipped file has a reason."""

import gzip
import uuid
import zipfile
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
from ingest_harness import to_csv
from sample_logs import SHOP_ROWS, SHOP_TABLE, to_parquet

from trailvec import DataError


def test_every_file_is_read_or_reported_as_skipped(harness, clean_report):
    for index, name in enumerate(["license_events.csv", "readme_export.csv", "_2025.csv", "_old/~x.csv"]):
        harness.write_file(to_csv(SHOP_ROWS[index::4]), f"log/{name}")
    expected_reasons = {
        "README.md": "document",
        "_SUCCESS": "marker",
        ".a.csv": "hidden",
        "b.csv.part": "unfinished",
    }
    for name in expected_reasons:
        harness.write_file("no log", f"log/{name}")
    harness.write_file("", "log/none.csv")
    for pattern in ("log", "log/*"):
        report = harness.ingest_log(harness.directory / pattern)
        assert report.digest == clean_report.digest
        reasons = {Path(name).name: reason for name, reason in report.skipped.items()}
        assert reasons == expected_reasons | {"none.csv": "empty"}
        assert "b.csv.part (unfinished)" in report.format_summary()


def test_partition_directories_become_columns(harness, clean_report):
    directory = harness.directory / "log"
    pq.write_to_dataset(SHOP_TABLE, directory, partition_cols=["event_type"])
    for name in ("_SUCCESS", "README.txt", "_temporary/part-0.parquet", ".part-0.parquet.crc"):
        harness.write_file("no log", f"log/{name}")
    next(directory.glob("event_type=view/*")).rename(directory / "event_type=view/export.0001")
    report = harness.ingest_log(directory)
    assert report.digest == clean_report.digest
    assert report.event_mix == clean_report.event_mix


def test_zip_archive_is_read_like_a_directory(harness, clean_report):
    path = harness.directory / "log.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/1.csv", to_csv(SHOP_ROWS[:50]))
        archive.writestr("a/2.parquet", to_parquet(SHOP_TABLE[50:]))
        archive.writestr("__MACOSX/._1.csv", "\0")
    report = harness.ingest_log(path)
    assert report.digest == clean_report.digest
    assert list(report.skipped.values()) == ["hidden"]
    assert harness.ingest_log(path, table="1.csv").rows == 50
    with pytest.raises(DataError, match="truncated"):
        harness.ingest_log(harness.write_file(path.read_bytes()[:-99], "cut.zip"))


def test_fsspec_url_is_read_as_a_directory_or_a_glob(harness, clean_report):
    root = f"memory://{uuid.uuid4()}"
    fsspec.filesystem("memory").pipe(
        {
            f"{root}/a.csv.gz": gzip.compress(to_csv(SHOP_ROWS[:40]).encode()),
            f"{root}/b.parquet": to_parquet(SHOP_TABLE[40:]),
        }
    )
    assert harness.ingest_log(root).digest == clean_report.digest
    assert harness.ingest_log(f"{root}/*").digest == clean_report.digest
    with pytest.raises(DataError, match="nowhere"):
        harness.ingest_log("nowhere://bucket/log.csv")
