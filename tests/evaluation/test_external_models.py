"""Loading another system's vectors or neighbour table as a model."""

import numpy as np
import pytest
import synthetic_models
from synthetic_models import get_ids

from trailvec import DataError
from trailvec.data.corpus_encoding import encode_sessions
from trailvec.evaluation.external_models import load_external_model
from trailvec.model.export import export_neighbours, export_vectors
from trailvec.settings import Settings

SHOP_MODEL = synthetic_models.build_shop_model()
CORPUS = encode_sessions([SHOP_MODEL.items])


def load_file(path):
    return load_external_model(path, CORPUS, 0, Settings())


@pytest.mark.parametrize("name", ["v.txt", "v.vec", "v.bin", "v.npy", "v.parquet", "top.csv", "top.parquet"])
def test_exported_file_reproduces_the_models_lists(tmp_path, name):
    export = export_neighbours if name.startswith("top") else export_vectors
    export(SHOP_MODEL, tmp_path / name)
    for item in ("boots-0", "tents-4"):
        assert get_ids(load_file(tmp_path / name).similar(item)) == get_ids(SHOP_MODEL.similar(item))


def test_glove_text_and_unsorted_table_are_read(tmp_path):
    (tmp_path / "glove.txt").write_text("boots-0 1 0\r\nsocks-1 0 1\r\nnot in log 1 0.1\r\n")
    (tmp_path / "top.csv").write_text("Rank;Item;Neighbor\n2;boots-0;socks-1\n1;boots-0;tents-4\n")
    assert get_ids(load_file(tmp_path / "glove.txt").similar("boots-0")) == ["not in log", "socks-1"]
    assert get_ids(load_file(tmp_path / "top.csv").similar("boots-0")) == ["tents-4", "socks-1"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("v.txt", b"3 2\nboots-0 1 0\n", "declares 3 vectors, and it has 1"),
        ("v.txt", b"a 1 0\nb 0 1\n", "No id in"),
        ("v.txt", b"boots-0 1 nan\n", "not finite"),
        ("v.txt", b"boots-0 1 0\nboots-0 0 1\n", "several vectors"),
        ("v.bin", b"2 4\nboots-0 " + np.ones(2, np.float32).tobytes(), "Cannot read"),
        ("v.npy", b"", "NAME.items.json"),
        ("top.csv", b"item,other\nboots-0,socks-1\n", "its columns are 'item'"),
    ],
)
def test_invalid_file_raises_an_error_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        load_file(tmp_path / name)
