"""Ownership of published directories and files, and the ids in CSV exports."""

import csv
import gzip
import json
import tempfile
from pathlib import Path

import pytest
import synthetic_models

from trailvec import DataError
from trailvec.evaluation.external_models.readers import read_external_model
from trailvec.model.export import export_neighbours
from trailvec.pipeline.destinations.ownership import ExportOwner
from trailvec.pipeline.exports import FilesystemDirectory, write_exports
from trailvec.settings import Settings

ITEMS = ["-aB3x", "@home", "'-aB3x", "''=x", "'tis", "+1", "-5", " padded ", "007", "NULL", "a\nb", "[1, 2]"]
ITEMS += ["+aB/3x==", "=1+1", "-2+3", "@SUM(A1)", "+cmd|' /c calc'!A0", "-a\n=1", "\tx"]
MODEL = synthetic_models.build_model(
    ITEMS, synthetic_models.generate_clustered_vectors(len(ITEMS), 4, 2), labels=["=SUM(A1)"] * len(ITEMS)
)
TABLES = ["neighbours.csv", "keys", "input.npy"]


def publish_model(destination, name="shop", version=1, adopt=False, tables=TABLES):
    settings = Settings(publish_tables=tables, publish_k=1)
    with tempfile.TemporaryDirectory() as scratch:
        write_exports(MODEL, version, str(destination), settings, Path(scratch), ExportOwner(name, adopt))


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def read_manifest(directory):
    return json.loads((directory / "version.json").read_text())


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("file_name", ["", "keys.parquet", "input.npy"])
def test_another_model_cannot_publish_over_a_directory(tmp_path, file_name):
    publish_model(tmp_path)
    original_files = read_files(tmp_path)
    with pytest.raises(DataError, match="belongs to the model 'shop'"):
        publish_model(tmp_path / file_name, "blog")
    assert read_files(tmp_path) == original_files


def test_a_directory_can_be_adopted(tmp_path):
    publish_model(tmp_path)
    publish_model(tmp_path, "blog", adopt=True)
    publish_model(tmp_path, "blog", version=2)
    assert (read_manifest(tmp_path)["name"], read_manifest(tmp_path)["version"]) == ("blog", 2)


@pytest.mark.parametrize("file_name", ["version.json", "neighbours.csv", "keys.parquet", "input.items.json"])
def test_a_users_file_in_the_directory_is_refused_before_any_change(tmp_path, file_name):
    (tmp_path / file_name).write_text('{"version": "1.2"}')
    with pytest.raises(DataError, match="not marked"):
        publish_model(tmp_path)
    assert read_files(tmp_path) == {file_name: b'{"version": "1.2"}'}


def test_a_directory_from_release_0_3_is_replaced_by_the_same_model(tmp_path):
    publish_model(tmp_path)
    files = ["neighbours.csv", "keys.parquet", "input.npy", "input.items.json"]
    (tmp_path / "version.json").write_text(json.dumps({"name": "shop", "version": 1, "files": files}))
    (tmp_path / "index.html").write_text("mine")
    publish_model(tmp_path, version=2)
    assert read_manifest(tmp_path) == {"name": "shop", "version": 2, "files": files}
    assert (tmp_path / "index.html").read_text() == "mine"


def test_files_stay_owned_when_publish_tables_changes(tmp_path):
    for version, tables in enumerate([["input.npy"], ["keys"], ["input.npy"]], 1):
        publish_model(tmp_path, version=version, tables=tables)
    assert read_manifest(tmp_path)["files"] == ["input.npy", "input.items.json"]


def test_an_interrupted_first_publish_can_be_retried(tmp_path, monkeypatch):
    upload_file = FilesystemDirectory.upload_file

    def fail_on_last_file(directory, file):
        if file.name == "input.items.json":
            raise ConnectionResetError
        upload_file(directory, file)

    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):
        patch.setattr(FilesystemDirectory, "upload_file", fail_on_last_file)
        publish_model(tmp_path)
    assert read_manifest(tmp_path)["version"] is None
    publish_model(tmp_path)
    assert read_manifest(tmp_path)["version"] == 1


@pytest.mark.parametrize("file_name", ["top.csv", "keys.parquet", "input.npy"])
@pytest.mark.parametrize("protocol", ["", "memory:/"])
def test_a_single_file_belongs_to_one_model(tmp_path, protocol, file_name):
    destination = f"{protocol}{tmp_path}/{file_name}"
    publish_model(destination)
    publish_model(destination, version=2)
    with pytest.raises(DataError, match="belongs to the model 'shop'"):
        publish_model(destination, "blog")


def test_an_unmarked_export_is_recognised_by_its_columns(tmp_path):
    (path,) = export_neighbours(MODEL, tmp_path / "top.csv", 3)
    publish_model(path)
    assert len(read_csv_rows(path)) == len(ITEMS)
    path.write_text("item,price\n")
    with pytest.raises(DataError, match="not marked"):
        publish_model(path)


def test_a_published_feed_keeps_plain_ids_and_escapes_formulas(tmp_path):
    publish_model(tmp_path / "top.csv")
    rows = read_csv_rows(tmp_path / "top.csv")
    escaped_ids = {"'-aB3x", "''=x", *ITEMS[-6:]}
    expected_ids = [f"'{item}" if item in escaped_ids else item for item in ITEMS]
    assert [row["item"] for row in rows] == expected_ids
    assert {row["neighbour"] for row in rows} <= set(expected_ids)
    assert {row["label"] for row in rows} == {"'=SUM(A1)"}


def test_an_exported_csv_escapes_ids(tmp_path):
    rows = read_csv_rows(export_neighbours(MODEL, tmp_path / "top.csv", 1)[0])
    assert [row["item"] for row in rows][:7] == ["'-aB3x", "'@home", "''-aB3x", "'''=x", "'tis", "'+1", "-5"]


@pytest.mark.parametrize("is_feed", [False, True])
@pytest.mark.parametrize("file_name", ["top.csv", "top.csv.gz", "top.parquet"])
def test_evaluate_reads_exported_ids_exactly(tmp_path, file_name, is_feed):
    (path,) = export_neighbours(MODEL, tmp_path / file_name.removesuffix(".gz"), 1, is_feed=is_feed)
    if file_name.endswith(".gz"):
        (tmp_path / file_name).write_bytes(gzip.compress(path.read_bytes()))
    table = read_external_model(tmp_path / file_name, Settings())
    assert table.items.to_pylist() == ITEMS
    assert table.neighbours.to_pylist() == [MODEL.similar(item, 1)[0].item for item in ITEMS]
