"""The category learner, with the candidate source and the features that read its arrays."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from synthetic_sessions import build_timed_corpus

from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray
from trailvec.model.finalization import finalize_model
from trailvec.pipeline.catalog_inputs import CatalogInputs
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.candidates import collect_candidates, list_usable_sources
from trailvec.ranking.config import BaseScorerConfig
from trailvec.ranking.features import FeatureExtractor
from trailvec.ranking.tables import RankingTables
from trailvec.settings import parse_settings
from trailvec.training import train_model
from trailvec.training.schedule import TrainingPhase

SETTINGS = parse_settings({"task": "similar", "dim": 8, "epochs": 1, "threads": 1, "min_count": 1})
CATALOG = pa.table(
    {
        "item": ["tent", "cheap-tent", "luxury-tent", "rare-tent", "stove", "boots", "other"],
        "category": ["tents", "tents", "tents", "tents", "stoves", "shoes", None],
        "brand": ["north", "north", "south", "south", "north", "south", None],
        "price": ["100", "80", "2000", "80", "30", "90", None],
    }
)
SESSIONS = [
    ["rare-tent", "other"],
    *[["tent", "stove"], ["cheap-tent", "other"], ["luxury-tent", "other"], ["boots", "other"]] * 20,
]
LATER_SESSIONS = [["tent", "boots"]] * 20


@pytest.fixture(scope="module")
def model():
    corpus = CatalogInputs(CATALOG).attach_to_corpus(build_timed_corpus(SESSIONS + LATER_SESSIONS), SETTINGS)
    phase = TrainingPhase(until=int(corpus.get_start_times()[len(SESSIONS)]))
    return train_model(corpus, SETTINGS, phase=phase)


def to_row(model, item_ids):
    return RaggedArray(np.array([*map(model.items.index, item_ids)]), np.array([0, len(item_ids)]))


def build_batch(model, item_ids):
    tables = RankingTables(model.counts, model.arrays, inferred_count=1)
    return QueryBatch(tables, BaseScorerConfig(score=None, decay=0.5), Queries(to_row(model, item_ids)))


def find_category_items(model, item_ids, size):
    candidate_set = collect_candidates(build_batch(model, item_ids), {"same_category": size})
    return {model.items[index] for index in candidate_set.candidates.values}


def compute_features(model, query_ids, candidate_ids):
    extractor = FeatureExtractor(["category_last"])
    values = extractor(CandidateSet(build_batch(model, query_ids), to_row(model, candidate_ids)))
    assert np.isfinite(values).all()
    return dict(zip(extractor.feature_indices, values, strict=True))


def test_source_prefers_best_sellers_of_the_last_category_at_a_similar_price(model):
    assert find_category_items(model, ["stove", "tent"], 2) == {"cheap-tent"}
    assert find_category_items(model, ["stove", "tent"], 9) == {"cheap-tent", "luxury-tent", "rare-tent"}
    assert find_category_items(model, ["tent", "other"], 9) == set()


def test_features_compare_a_candidate_with_the_last_item_and_with_the_session(model):
    features = compute_features(model, ["boots", "tent"], ["luxury-tent", "stove", "other"])
    np.testing.assert_array_equal(features["category_last"], [1, 0, 0])
    np.testing.assert_allclose(features["category_mean"], [2 / 3, 0, 0], rtol=1e-6)
    np.testing.assert_allclose(features["brand_mean"], [1 / 3, 2 / 3, 0], rtol=1e-6)
    np.testing.assert_allclose(features["price_step_last"], np.log([20, 0.3, 1]), atol=1e-5)


def test_transitions_are_counted_within_sessions_of_the_training_period(model):
    features = compute_features(model, ["luxury-tent"], ["stove", "boots", "other"])
    np.testing.assert_allclose(np.exp(features["category_transition"]), [0.801, 0.001, 0.001], rtol=1e-4)
    features = compute_features(model, ["stove"], ["cheap-tent"])
    np.testing.assert_allclose(np.exp(features["category_transition"]), [0.001], rtol=1e-4)


def test_items_without_a_category_or_brand_do_not_match_each_other(model):
    features = compute_features(model, ["other"], ["other"])
    assert features["category_last"] == features["brand_last"] == 0


def test_ranker_still_works_after_an_update_without_categories(model):
    arrays = {name: array for name, array in model.arrays.items() if not name.startswith("category_")}
    updated_model = replace(model, arrays=arrays)
    assert "same_category" in list_usable_sources(build_batch(model, ["tent"]).tables, "session", False)
    assert "same_category" not in list_usable_sources(
        build_batch(updated_model, ["tent"]).tables, "session", False
    )
    assert find_category_items(updated_model, ["tent"], 9) == set()
    assert not compute_features(updated_model, ["tent"], ["cheap-tent"])["category_last"].any()


def test_item_without_events_takes_its_category_and_price_from_the_current_catalog(model):
    new_rows = pa.table(
        {"item": ["new-tent", "new-hat"], "category": ["tents", "hats"], "price": ["2100", "80"]}
    )
    catalog = pa.concat_tables([new_rows, CATALOG.select(new_rows.column_names)])
    retriever = finalize_model(model, SETTINGS, catalog).retriever
    queries = Queries(RaggedArray.from_singletons(retriever.id_map.lookup_indices(["new-tent", "new-hat"])))
    assert (queries.items.values >= retriever.learned_count).all()
    batch = QueryBatch(retriever.get_tables("recommend"), BaseScorerConfig(score=None), queries)
    candidates = collect_candidates(batch, {"same_category": 1}).candidates
    assert candidates.lengths.tolist() == [1, 0]
    assert model.items[candidates.values[0]] == "luxury-tent"
