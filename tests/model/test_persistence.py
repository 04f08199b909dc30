"""Saving and opening a model's directory."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import synthetic_models

from trailvec import ArtifactError, StoreError, TrainingError
from trailvec.model import Model, spaces
from trailvec.model.persistence import save_model
from trailvec.ranking.config import build_vector_rankers
from trailvec.utils import hashing


@pytest.fixture
def directory(model_directory, tmp_path):
    """A copy of the saved catalogue model, which a test may modify."""
    return shutil.copytree(model_directory, tmp_path / "copy")


def test_opened_model_is_memory_mapped_and_returns_the_same_lists(catalog_model, model_directory):
    model = Model.open(model_directory)
    assert isinstance(model.input_vectors, np.memmap)
    assert isinstance(model.context_vectors, np.memmap)
    assert model.digest() == catalog_model.digest()
    assert model.rankers == catalog_model.rankers
    assert model.items == catalog_model.items
    sessions = [["boots-0", "tents-new"], ["nothing"]]
    assert model.recommend(sessions, same="colour") == catalog_model.recommend(sessions, same="colour")
    assert {file.suffix for file in model_directory.iterdir()} == {".json", ".npy", ".parquet"}


def test_special_ids_metadata_and_tied_tables_round_trip(tmp_path):
    record = {"noise_exponent": -0.5, "model_version": 3}
    synthetic_models.with_metadata(synthetic_models.build_special_ids_model(), **record).save(tmp_path)
    model = Model.open(tmp_path)
    assert model.items == synthetic_models.SPECIAL_IDS
    assert model.input_vectors is model.context_vectors
    assert model.record == record
    assert json.loads((tmp_path / "manifest.json").read_bytes())["noise_exponent"] == -0.5


def test_nested_records_are_typed_and_store_exactly_their_keys(plain_model, tmp_path):
    record = {
        "sampling": {"objective": "sgns", "blocks": [1], "key_of_a_later_release": 1},
        "catalog": {},
        "alignment": {"to": None},
        "gate": {"status": "rejected", "reasons": ["A reason."], "notes": [], "rejected_days": []},
    }
    metadata = plain_model.metadata.with_changes(**record)
    assert (metadata.gate.status, metadata.alignment.to, metadata.sampling.blocks) == ("rejected", None, [1])
    replace(plain_model, metadata=metadata).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    assert {key: manifest[key] for key in record} == record
    assert Model.open(tmp_path).record == record | {"model_version": None}


def test_digest_covers_ids_counts_and_both_tables(plain_model):
    def replace_column(name, values):
        vocabulary = plain_model.vocabulary
        return vocabulary.set_column(vocabulary.column_names.index(name), name, [values])

    variants = [
        plain_model,
        replace(plain_model, input_vectors=-plain_model.input_vectors),
        replace(plain_model, context_vectors=-plain_model.context_vectors),
        replace(plain_model, vocabulary=replace_column("item", plain_model.items[::-1])),
        replace(plain_model, vocabulary=replace_column("count", [1] * 120)),
    ]
    assert len({model.digest() for model in variants}) == 5


def test_corrupt_or_missing_file_is_reported_by_name(directory):
    for file in sorted(directory.iterdir()):
        content = file.read_bytes()
        flipped_content = content[:-1] + bytes([content[-1] ^ 1])
        truncated_content = content[: len(content) // 2]
        for corrupt_content in (flipped_content, truncated_content):
            file.write_bytes(corrupt_content)
            with pytest.raises(ArtifactError, match=file.name):
                Model.open(directory)
        file.unlink()
        with pytest.raises(ArtifactError, match=file.name):
            Model.open(directory)
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"format_version": 4}, "format version 4, newer than the 3"),
        ({"format_version": None}, "not a trailvec manifest"),
        ({"checksums": {}}, "names no files"),
        ({"checksums": {"../other.npy": ""}}, "outside the directory"),
        ({"rankers": {"similar": 3}}, "not a trailvec manifest"),
    ],
)
def test_newer_or_invalid_manifest_is_rejected(directory, changes, expected_error):
    manifest_path = directory / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_bytes()) | changes))
    with pytest.raises(ArtifactError, match=expected_error):
        Model.open(directory)


def test_save_replaces_a_model_while_it_is_mapped(directory, plain_model):
    mapped_model = Model.open(directory)
    mapped_model.save(directory)
    plain_model.save(directory)
    assert Model.open(directory).catalog is None
    assert mapped_model.similar("boots-new")[0].item.startswith("boots")
    assert list(directory.parent.iterdir()) == [directory]


def test_only_complete_arrays_in_the_scratch_directory_are_hard_linked(plain_model, tmp_path):
    scratch_directory = tmp_path / "scratch"
    plain_model.save(scratch_directory / "model")
    mapped_model = Model.open(scratch_directory / "model")
    modified_model = replace(
        mapped_model,
        context_vectors=mapped_model.context_vectors[::-1],
        arrays={"part": mapped_model.input_vectors[:2]},
    )
    save_model(modified_model, tmp_path / "linked", scratch_directory=scratch_directory)
    save_model(mapped_model, tmp_path / "copied", scratch_directory=tmp_path / "other")
    saved_files = [*(tmp_path / "linked").iterdir(), *(tmp_path / "copied").iterdir()]
    assert [file.name for file in saved_files if file.stat().st_nlink > 1] == ["input_vectors.npy"]
    shutil.rmtree(scratch_directory)
    assert Model.open(tmp_path / "linked").digest() == modified_model.digest() != plain_model.digest()


def test_save_never_replaces_other_files(directory, plain_model, tmp_path):
    (directory / "notes.txt").write_text("mine")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text('{"name": "my app"}')
    for destination in (directory, directory / "notes.txt", tmp_path / "site", tmp_path):
        with pytest.raises(ArtifactError, match="other than a model"):
            plain_model.save(destination)
    assert (directory / "notes.txt").read_text() == "mine"


def test_failed_save_preserves_the_existing_model_and_leaves_no_files(directory, catalog_model, plain_model):
    with pytest.raises(ValueError, match="pickle"):
        replace(plain_model, arrays={"objects": np.array([object()])}).save(directory)
    with pytest.raises(TrainingError, match="not all finite"):
        replace(plain_model, context_vectors=plain_model.context_vectors * np.inf).save(directory)
    with pytest.raises(StoreError, match="Cannot write"):
        plain_model.save(directory / "manifest.json" / "below a file")
    assert Model.open(directory).catalog.equals(catalog_model.catalog)
    assert list(directory.parent.iterdir()) == [directory]


def test_vector_query_on_a_directory_imports_no_heavy_library(model_directory):
    script = (
        "import sys; from trailvec.cli import main\n"
        "for command in ('similar', 'recommend'):\n"
        "    assert main([command, 'boots-0', '--no-blend', '--model', sys.argv[1]]) == 0\n"
        "heavy = {'prefect', 'mlflow', 'numba', 'faiss', 'scipy', 'pandas', 'fastapi'} & set(sys.modules)\n"
        "assert not heavy, heavy"
    )
    subprocess.run([sys.executable, "-c", script, model_directory], check=True)


def test_cached_checksum_does_not_hide_corruption(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hashing, "MIN_CACHED_FILE_BYTES", 0)
    hash_file = Mock(wraps=hashing.hash_file)
    monkeypatch.setattr(hashing, "hash_file", hash_file)
    file = directory / "input_vectors.npy"

    def is_hashed_on_open():
        hash_file.reset_mock()
        Model.open(directory)
        return any(call.args == (file,) for call in hash_file.call_args_list)

    assert is_hashed_on_open()
    assert not is_hashed_on_open()
    with monkeypatch.context() as patch:
        patch.setattr(hashing, "CHECKSUM_TTL_SECONDS", 0)
        assert is_hashed_on_open()

    Model.open(directory)
    original_stat = file.stat()
    with file.open("r+b") as handle:
        handle.seek(1000)
        handle.write(b"corrupt")
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(ArtifactError, match=file.name):
            Model.open(directory)


@pytest.mark.parametrize("score", ["input", "cross", "combined"])
def test_large_model_stores_its_spaces_and_returns_the_same_lists(plain_model, score, tmp_path, monkeypatch):
    monkeypatch.setattr(spaces, "MIN_ITEMS_FOR_STORED_SPACES", 100)
    model = replace(plain_model, rankers=build_vector_rankers(score))
    model.save(tmp_path)
    opened_model = Model.open(tmp_path)
    item_ids = plain_model.items[:5]
    assert opened_model.similar_batch(item_ids) == model.similar_batch(item_ids)
    assert opened_model.arrays.keys() <= plain_model.arrays.keys()
    searched_keys = opened_model.retriever.get_space("similar").keys
    assert np.shares_memory(searched_keys, opened_model.spaces.by_score[score].keys)

    other_vectors = plain_model.input_vectors[::-1].copy()
    expected_lists = replace(model, input_vectors=other_vectors).similar_batch(item_ids)
    assert replace(opened_model, input_vectors=other_vectors).similar_batch(item_ids) == expected_lists
