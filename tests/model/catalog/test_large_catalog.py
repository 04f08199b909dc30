"""The limits and caches that bound the cost of a large catalog."""

import gc
import weakref

import numpy as np
import pyarrow as pa
from synthetic_models import build_shop_catalog

from trailvec.data.ragged import RaggedArray
from trailvec.model import Model
from trailvec.model.finalization import finalize_model
from trailvec.ranking import content
from trailvec.ranking.content import WORD_SIMILARITY, ContentScorer, ItemContent, WeightedQueries
from trailvec.settings import Settings


def test_most_common_words_are_ignored_beyond_the_posting_limit(monkeypatch):
    labels = ["mug red teal"] * 2 + ["mug red"] * 3 + ["mug"] * 10 + ["cup"] * 5
    scorer = ContentScorer(
        ItemContent.from_catalog(pa.table({"label": labels})), np.arange(len(labels)), {WORD_SIMILARITY: 1}
    )
    query = WeightedQueries.from_weights(RaggedArray.from_singletons(np.array([0])), np.ones(1))
    for max_postings, expected_count in [(22, 15), (21, 5), (6, 2), (1, 0)]:
        monkeypatch.setattr(content, "MAX_WORD_POSTINGS", max_postings)
        assert np.flatnonzero(scorer(query)).tolist() == list(range(expected_count))


def test_sample_of_new_items_is_stable_across_catalog_versions(plain_model):
    def sample_new_ids(new_count):
        new_items = {"sku": [f"new-{index}" for index in range(new_count)], "category": ["boots"] * new_count}
        tables = [build_shop_catalog(plain_model)[: len(plain_model.items)], pa.table(new_items)]
        catalog = pa.concat_tables(tables, promote_options="default")
        model = finalize_model(plain_model, Settings(), catalog, max_new_items=50)
        return set(model.catalog["item"][len(plain_model.items) :].to_pylist())

    first_sample, second_sample = sample_new_ids(500), sample_new_ids(505)
    assert len(first_sample) == len(second_sample) == 50
    assert len(first_sample & second_sample) >= 45


def test_open_models_share_their_catalog_content_until_both_are_freed(plain_model, tmp_path):
    catalog = build_shop_catalog(plain_model)[:-3]
    model = finalize_model(plain_model, Settings(), catalog)
    model.save(tmp_path / "model")
    saved_catalog, content_reference = model.catalog, weakref.ref(model.content)
    assert Model.open(tmp_path / "model").content is model.content
    del model
    gc.collect()
    assert content_reference() is None
    assert Model.open(tmp_path / "model").catalog == saved_catalog
