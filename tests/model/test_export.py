"""Exported vectors and lists, as other tools read them."""

import csv
import json
import os
import shutil
import subprocess

import duckdb
import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest
import synthetic_models
from peers import GENSIM_PYTHON
from synthetic_models import SPECIAL_IDS, get_ids

from trailvec import DataError
from trailvec.model import export
from trailvec.model.export import export_neighbours, export_vectors
from trailvec.ranking.filters import Filters

GENSIM_SCRIPT = """
import json, sys
from gensim.models import KeyedVectors
for path in sys.argv[1:]:
    vectors = KeyedVectors.load_word2vec_format(path, binary=path.endswith("bin"))
    print(json.dumps([vectors.index_to_key, vectors.vectors.tolist(), vectors.most_similar("boots-0")]))
"""


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Make every export of the shop model span several batches."""
    monkeypatch.setattr(export, "PARQUET_BATCH_SIZE", 1600)
    monkeypatch.setattr(export, "WORD2VEC_BATCH_SIZE", 400)
    monkeypatch.setattr(export, "LIST_BATCH_SIZE", 100)


def run_sql(query, *parameters):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        return connection.execute(query, list(map(str, parameters))).fetchall()


def assert_same_list(actual, expected):
    assert get_ids(actual) == get_ids(expected)
    assert dict(actual) == pytest.approx(dict(expected), abs=1e-5)


def test_gensim_reads_the_word2vec_formats(catalog_model, tmp_path):
    if not shutil.which("uv") or subprocess.run([*GENSIM_PYTHON, "-c", ""]).returncode:
        stop_test = pytest.fail if os.environ.get("TRAILVEC_TEST_EVERYTHING") else pytest.skip
        stop_test("gensim needs uv, and Python 3.13 or older")
    paths = [export_vectors(catalog_model, tmp_path / name, "input")[0] for name in ("a.txt", "a.bin")]
    lines = subprocess.check_output([*GENSIM_PYTHON, "-c", GENSIM_SCRIPT, *paths]).splitlines()
    assert len(lines) == 2
    expected_neighbours = catalog_model.similar("boots-0", allowed=catalog_model.items, score="input")
    for item_ids, vectors, neighbours in map(json.loads, lines):
        assert item_ids == catalog_model.items
        np.testing.assert_array_equal(np.float32(vectors), catalog_model.input_vectors)
        assert_same_list(neighbours, expected_neighbours)


@pytest.mark.parametrize("item_id", ["boots-0", "boots-new"])
def test_duckdb_reproduces_similar_from_parquet(catalog_model, tmp_path, item_id):
    (path,) = export_vectors(catalog_model, tmp_path / "keys.parquet")
    neighbours = run_sql(
        "select b.item, list_inner_product(a.vector, b.vector) as score "
        "from read_parquet($1) a, read_parquet($1) b "
        "where a.item = $2 and b.item <> $2 order by score desc limit 25",
        path,
        item_id,
    )
    assert_same_list(neighbours, catalog_model.similar(item_id, 25))
    assert run_sql("select count(*) from read_parquet($1) where source = 'inferred'", path) == [(6,)]


def test_faiss_reproduces_recommend_from_npy_with_popularity(catalog_model, tmp_path):
    keys_path, ids_path = export_vectors(catalog_model, tmp_path / "keys.npy", "keys", "recommend")
    queries_path, _ = export_vectors(catalog_model, tmp_path / "queries.npy", "queries", "recommend")
    item_ids = json.loads(ids_path.read_bytes())
    index = faiss.IndexFlatIP(17)
    index.add(np.load(keys_path))
    top_scores, top_indices = index.search(np.load(queries_path), 20)
    expected_lists = catalog_model.recommend([[item_id] for item_id in item_ids], blend=False)
    for scores, item_indices, expected in zip(top_scores, top_indices, expected_lists, strict=True):
        result_ids = [item_ids[item_index] for item_index in item_indices]
        assert_same_list(list(zip(result_ids, scores, strict=True)), expected)


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_neighbour_table_matches_similar(catalog_model, tmp_path, file_format):
    filters = Filters(different="category")
    (path,) = export_neighbours(catalog_model, tmp_path / f"top.{file_format}", 3, filters=filters)
    item_ids = catalog_model.catalog["item"].to_pylist()
    ranked_lists = catalog_model.similar_batch(item_ids, 3, different="category")
    expected_rows = [
        (item_id, rank, result.item, pytest.approx(result.score), result.source)
        for item_id, results in zip(item_ids, ranked_lists, strict=True)
        for rank, result in enumerate(results, 1)
    ]
    rows = run_sql(f"select item, rank, neighbour, score, source from read_{file_format}($1)", path)
    assert rows == expected_rows


def test_neighbour_table_for_recommend_matches_recommend(catalog_model, tmp_path):
    (path,) = export_neighbours(catalog_model, tmp_path / "top.parquet", 4, "recommend")
    expected_ids = get_ids(catalog_model.recommend([["boots-0"]], 4, exclude_seen=True)[0])
    assert pq.read_table(path)["neighbour"].to_pylist()[:4] == expected_ids


def test_formulas_are_escaped_in_csv_and_unchanged_in_parquet(tmp_path):
    model = synthetic_models.build_special_ids_model()
    (csv_path,) = export_neighbours(model, tmp_path / "top.csv", 1)
    with csv_path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [rows[index]["label"] for index in (0, 2, 3, 4)] == ["'=SUM(A1)", "'-2+3", "'@home", "line\nbreak"]
    assert [row["item"] for row in rows] == [item_id.replace("=", "'=") for item_id in SPECIAL_IDS]

    (parquet_path,) = export_neighbours(model, tmp_path / "top.parquet", 1)
    table = pq.read_table(parquet_path)
    assert table["item"].to_pylist() == SPECIAL_IDS
    assert table["label"][0].as_py() == "=SUM(A1)"


def test_failed_export_preserves_the_existing_file(tmp_path):
    model = synthetic_models.build_special_ids_model()
    path = tmp_path / "vectors.txt"
    path.write_text("old")
    with pytest.raises(DataError, match="whitespace in the id 'a b'"):
        export_vectors(model, path)
    with pytest.raises(DataError, match="End the name in"):
        export_neighbours(model, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
