"""A corpus is validated when it is opened, since kernels index it without bounds checks."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from ingest_harness import IngestHarness, generate_shop_rows, to_csv

from trailvec.data.corpus import Corpus
from trailvec.errors import CorruptCorpusError


@pytest.fixture(scope="module")
def ingested(tmp_path_factory):
    harness = IngestHarness(tmp_path_factory.mktemp("corpus"))
    harness.report = harness.ingest_log(to_csv(generate_shop_rows()))
    return harness


@pytest.fixture
def directory(ingested, tmp_path, monkeypatch):
    """A copy of the corpus's files, which a test may corrupt."""
    monkeypatch.setattr("trailvec.data.corpus.VALIDATION_CHUNK_SIZE", 7)
    return ingested.output.copy(tmp_path / "corpus")


def replace_element(index, compute_value):
    """Return a function that sets array[index] to compute_value(array)."""

    def update_array(array):
        array[index] = compute_value(array)
        return array

    return update_array


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("offsets", replace_element(-1, lambda array: array[-1] + 6), "offsets span 0 to 126"),
        ("offsets", replace_element(0, lambda array: -1), "offsets span -1"),
        ("offsets", replace_element(7, lambda array: array[6]), "strictly increasing"),
        ("offsets", lambda array: array[:0], "offsets has dtype"),
        ("tokens", replace_element(-1, lambda array: 8), "tokens has a value outside"),
        ("tokens", replace_element(50, lambda array: -1), "tokens has a value outside"),
        ("tokens", replace_element(50, lambda array: (array[50] + 1) % 8), "counts differ"),
        ("tokens", lambda array: array.astype(float), "tokens has dtype float64"),
        ("times", lambda array: array[:-1], r"times has .* shape \(119,\)"),
        ("kinds", replace_element(-1, lambda array: 2), "kinds has a value outside"),
        ("users", lambda array: array[:-1], "users has dtype"),
        ("users", replace_element(-1, lambda array: -2), "users has a value outside"),
    ],
)
def test_open_rejects_violated_invariant(directory, name, corrupt, message):
    path = directory / f"{name}.npy"
    np.save(path, corrupt(np.load(path)))
    with pytest.raises(CorruptCorpusError, match=f"{message}.*trailvec train"):
        Corpus.open(directory)


@pytest.mark.parametrize("name", ["tokens.npy", "offsets.npy", "vocabulary.parquet", "kinds.json"])
def test_open_rejects_truncated_or_missing_file(directory, name):
    path = directory / name
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(CorruptCorpusError):
        Corpus.open(directory)
    path.unlink()
    with pytest.raises(CorruptCorpusError):
        Corpus.open(directory)


def test_open_rejects_catalog_of_wrong_length(ingested, directory):
    pq.write_table(ingested.corpus.vocabulary[1:], directory / "catalog.parquet")
    with pytest.raises(CorruptCorpusError, match="catalog has 7 rows, expected 8"):
        Corpus.open(directory)


@pytest.mark.parametrize(
    "change", [{"dropped": {"bot": 6}}, {"events": 1}, {"sessions": 1}, {"items": 1}, {"event_mix": {"a": 1}}]
)
def test_ledger_totals_must_match_corpus(ingested, change):
    ingested.report.validate_totals(ingested.corpus)
    with pytest.raises(CorruptCorpusError, match="The ledger counts"):
        ingested.report.model_copy(update=change).validate_totals(ingested.corpus)
