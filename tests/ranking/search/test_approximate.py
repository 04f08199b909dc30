"""Approximate indexes: their recall, their fallback to exact search, and which models get one."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_models import build_linear_rankers, build_model, generate_clustered_vectors, get_ids

from trailvec.model import Model
from trailvec.model.finalization import finalize_model
from trailvec.ranking.config import build_vector_rankers
from trailvec.ranking.search.approximate import IndexConfig
from trailvec.settings import Settings

ITEM_COUNT = 12_000


@pytest.fixture(scope="module")
def indexed_model(tmp_path_factory):
    rankers = build_vector_rankers() | build_linear_rankers("input", 0.05, {"seen": -0.5})
    vectors = generate_clustered_vectors(ITEM_COUNT, 15, 60)
    model = build_model(list(map(str, range(ITEM_COUNT))), vectors, rankers=rankers)
    directory = tmp_path_factory.mktemp("indexed")
    finalize_model(model, Settings(index="approximate")).save(directory)
    return Model.open(directory)


def compute_recall(actual_lists, expected_lists):
    """Return the mean fraction of expected (item, score) pairs that are in the actual list."""
    pairs = zip(actual_lists, expected_lists, strict=True)
    return np.mean([len(set(actual) & set(expected)) / len(expected) for actual, expected in pairs])


def test_index_reaches_recorded_recall_with_exact_scores(indexed_model):
    items = indexed_model.items[::20]
    expected = indexed_model.similar_batch(items, 20, exact=True)
    recall = compute_recall(indexed_model.similar_batch(items, 20), expected)
    assert 0.95 <= recall < 1
    assert recall == pytest.approx(indexed_model.indexes["similar"].config.recall_at_20, abs=0.02)


def test_index_serves_blended_ranker_with_popularity(indexed_model):
    sessions = [[index, index + 60] for index in range(300)]
    expected = indexed_model.recommend(sessions, exact=True)
    assert compute_recall(indexed_model.recommend(sessions), expected) >= 0.93


@pytest.mark.parametrize(
    "allowed", [range(7), range(0, ITEM_COUNT, 3), [index for index in range(ITEM_COUNT) if index % 60 > 30]]
)
def test_index_fills_every_slot_under_filter(indexed_model, allowed):
    lists = indexed_model.similar_batch(range(100, 160), 20, allowed)
    assert len(lists) == 60
    for results in lists:
        assert len(set(get_ids(results))) == min(20, len(allowed))
        assert {int(item) for item in get_ids(results)} <= set(allowed)


def test_exhausted_shortlist_falls_back_to_exact_search(indexed_model):
    config = IndexConfig(score="input", popularity=0, probe_count=1, shortlist_factor=1)
    model = replace(
        indexed_model, indexes={"similar": replace(indexed_model.indexes["similar"], config=config)}
    )
    assert model.similar("5", 100) == indexed_model.similar("5", 100, exact=True)


def test_huge_session_in_batch_falls_back_to_exact_search(indexed_model):
    sessions = [range(11_000), *([index] for index in range(500))]
    assert indexed_model.recommend(sessions)[0] == indexed_model.recommend(sessions[:1], exact=True)[0]


def test_index_config_keeps_stored_keys():
    stored = {"score": "input", "popularity": 0.1, "probes": 7, "widen": 5, "recall_at_20": 0.96}
    config = IndexConfig.model_validate(stored)
    assert (config.probe_count, config.shortlist_factor) == (7, 5)
    assert config.model_dump() == stored


def test_small_model_gets_no_index(plain_model):
    assert finalize_model(plain_model, Settings(index="approximate")).indexes == {}


def test_large_model_gets_lazy_index_by_default(indexed_model, monkeypatch):
    assert finalize_model(indexed_model, Settings()).indexes == {}
    monkeypatch.setattr("trailvec.model.indexing.AUTO_INDEX_MIN_ITEMS", ITEM_COUNT)
    model = replace(indexed_model, rankers={"similar": indexed_model.rankers["similar"]})
    with monkeypatch.context() as patch:
        patch.delattr("trailvec.model.indexing.build_index")  # Finalisation must not build the index.
        final_model = finalize_model(model, Settings())
    assert list(final_model.indexes) == ["similar"]
    assert finalize_model(model, Settings(index="exact")).indexes == {}


def test_index_below_target_recall_is_noted_or_discarded(monkeypatch):
    # Each tuning query scans the whole index here, so only 200 are used.
    monkeypatch.setattr("trailvec.model.indexing.sample_weighted_indices", lambda *_: np.arange(200))
    # No probe count can separate vectors that differ by less than the precision of the codes.
    vectors = np.ones((10_000, 4), np.float32) + generate_clustered_vectors(10_000, 4, 1, spread=1e-3)
    vectors[::2] *= np.random.default_rng(0).choice([-1, 1], (5000, 4))
    model = finalize_model(build_model(list(map(str, range(10_000))), vectors), Settings(index="approximate"))
    assert model.indexes["similar"].config.recall_at_20 < 0.9
    assert any("The index for similar finds only" in note for note in model.metadata.notes)
    monkeypatch.setattr("trailvec.model.indexing.AUTO_INDEX_MIN_ITEMS", 10_000)
    assert finalize_model(model, Settings()).indexes == {}
