"""The queries of `Model`."""

import gc
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import synthetic_models
from hypothesis import given
from hypothesis import strategies as st
from synthetic_models import CATEGORIES, get_ids

from trailvec import DataError, UnknownItemError

UNLIMITED_K = 10**9
SHOP_IDS = st.sets(st.sampled_from([f"{CATEGORIES[index % 6]}-{index}" for index in range(131)]))
"""The shop model's 120 ids, and some that it does not know."""


def compute_cosines(table, item_index):
    return table @ table[item_index] / np.linalg.norm(table, axis=1) / np.linalg.norm(table[item_index])


def get_categories(results):
    return {item_id.split("-")[0] for item_id in get_ids(results)}


def test_named_scores_match_their_definitions(plain_model):
    input_vectors, context_vectors = plain_model.input_vectors, plain_model.context_vectors
    expected_scores = {
        "input": compute_cosines(input_vectors, 3),
        "context": compute_cosines(context_vectors, 3),
        "input-context": context_vectors @ input_vectors[3],
    }
    for score_name, scores in expected_scores.items():
        top_indices = [index for index in np.argsort(-scores) if index != 3][:5]
        results = plain_model.similar("kettles-3", 5, score=score_name)
        assert get_ids(results) == [plain_model.items[index] for index in top_indices]
        assert [result.score for result in results] == pytest.approx(scores[top_indices], rel=1e-5)


def test_result_unpacks_and_serializes(catalog_model):
    (result,) = catalog_model.similar("boots-0", 1, ["boots-new"])
    item_id, score = result
    assert (type(item_id), type(score), result.source) == (str, float, "inferred")
    assert json.loads(json.dumps(result)) == [item_id, score]
    assert pickle.loads(pickle.dumps(result)).source == "inferred"


def test_scores_are_identical_for_single_batched_and_filtered_queries():
    model = synthetic_models.build_shop_model(5000)
    item_ids = model.items[:300]
    single_results = [model.similar(item_id) for item_id in item_ids]
    assert model.similar_batch(item_ids) == single_results
    assert model.similar(item_ids[0], allowed=get_ids(single_results[0])) == single_results[0]
    sessions = [item_ids[start : start + 3] for start in range(300)]
    assert model.recommend(sessions) == [model.recommend([session])[0] for session in sessions]


def test_ties_are_broken_by_popularity():
    model = synthetic_models.build_model(list("abcdefghi"), np.ones((9, 5)))
    assert get_ids(model.similar("c", 4)) == get_ids(model.similar_batch(["c"], 4)[0]) == list("abde")


@given(allowed=SHOP_IDS, denied=SHOP_IDS, k=st.integers(1, 140))
def test_id_filters_return_the_top_eligible_items(plain_model, allowed, denied, k):
    def query_similar(k, **filters):
        return plain_model.similar("boots-0", k, **filters)

    def query_session(k, **filters):
        return plain_model.recommend([["boots-0", "socks-1"]], k, exclude_seen=True, **filters)[0]

    def query_fallback(k, **filters):
        return plain_model.recommend([["nothing"]], k, **filters)[0]

    for run_query, result_count in ((query_similar, 119), (query_session, 118), (query_fallback, 120)):
        all_results = run_query(UNLIMITED_K)
        assert len(all_results) == result_count
        eligible_results = [result for result in all_results if result.item in allowed - denied]
        assert run_query(k, allowed=iter(allowed), denied=denied) == eligible_results[:k]


def test_attribute_filters_are_evaluated_per_query(catalog_model):
    boots, socks = catalog_model.similar_batch(["boots-0", "socks-1"], 500, same="category")
    assert (get_categories(boots), get_categories(socks), len(boots)) == ({"boots"}, {"socks"}, 20)
    (other_categories,) = catalog_model.recommend([["socks-1", "boots-0"]], 500, different="category")
    assert get_categories(other_categories) == set(CATEGORIES) - {"boots", "socks"}
    red_tents = catalog_model.similar(
        "boots-0", 500, where={"colour": "red", "category": ["tents", "no such"]}
    )
    assert sorted(get_ids(red_tents)) == ["tents-10", "tents-100", "tents-40", "tents-70"]
    assert len(catalog_model.similar("boots-0", 500, same="category", different="colour")) == 16


def test_blend_adds_repeats_and_covisits_to_the_vector_score(plain_model):
    (vector_results,) = plain_model.recommend([["boots-0"]], 120, blend=False)
    (blended_results,) = plain_model.recommend([["boots-0"]], 120, blend=True)
    blended_scores = dict(blended_results)
    gains = {item_id: round(blended_scores[item_id] - score, 4) for item_id, score in vector_results}
    assert {item_id: gain for item_id, gain in gains.items() if gain} == {"boots-0": -0.2, "socks-1": 2.0}
    assert vector_results[0].item.startswith("boots")
    assert blended_results[0].item == "socks-1"


def test_integer_id_means_its_text_and_not_an_index():
    model = synthetic_models.build_special_ids_model()
    assert model.similar(7) == model.similar(np.int32(7)) == model.similar("7") != model.similar("007")
    with pytest.raises(UnknownItemError, match="'0'"):
        model.similar(0)


def test_large_model_resolves_ids_equally_before_and_after_indexing_them():
    item_count = 100_001
    item_ids = [f"é{index}" for index in range(item_count)]
    model = synthetic_models.build_model(
        item_ids, synthetic_models.generate_clustered_vectors(item_count, 4, 9)
    )
    session = ["é5", "?", "\ud800", "é100000"]
    repeated_results = [model.recommend([session], 3, denied=["é5"])[0] for _ in range(20)]
    assert repeated_results[0] == repeated_results[-1]
    assert repeated_results[0][0].source == "learned"


def test_default_policy_raises_in_similar_and_falls_back_in_recommend(plain_model):
    with pytest.raises(UnknownItemError, match="nothing"):
        plain_model.similar("nothing")
    sessions = [["boots-0", "nothing"], ["boots-0"], ["nothing"], []]
    partly_known_results, known_results, *fallback_lists = plain_model.recommend(sessions, 2)
    assert partly_known_results == known_results
    for results in fallback_lists:
        assert get_ids(results) == ["boots-0", "socks-1"]
        assert {result.source for result in results} == {"fallback"}


def classify_outcome(run_query, item_id):
    try:
        sources = {result.source for result in run_query(item_id)}
    except UnknownItemError:
        return "error"
    if not sources:
        return "empty"
    return "fallback" if "fallback" in sources else "ranked"


@pytest.mark.parametrize(
    ("policy", "expected_for_inferred", "expected_for_unknown"),
    [
        ("error", "error", "error"),
        ("skip", "empty", "empty"),
        ("popular", "fallback", "fallback"),
        ("attributes,error", "ranked", "error"),
        ("attributes,skip", "ranked", "empty"),
        ("attributes,popular", "ranked", "fallback"),
    ],
)
def test_unknown_policy_applies_when_stored_or_requested(
    catalog_model, policy, expected_for_inferred, expected_for_unknown
):
    model_with_policy = replace(catalog_model, unknown=policy)
    for run_query in (
        model_with_policy.similar,
        lambda item_id: catalog_model.similar(item_id, unknown=policy),
        lambda item_id: model_with_policy.recommend([[item_id]])[0],
    ):
        assert classify_outcome(run_query, "boots-new") == expected_for_inferred
        assert classify_outcome(run_query, "nothing") == expected_for_unknown


@pytest.mark.parametrize(
    ("run_query", "expected_error"),
    [
        (lambda model: model.recommend(["boots-0", "socks-1"]), "Each session must be a list"),
        (lambda model: model.recommend([{"boots-0", "socks-1"}]), "Each session must be a list"),
        (lambda model: model.recommend(None), "sessions must be a list"),
        (lambda model: model.recommend([[1.5]]), "text or an integer"),
        (lambda model: model.recommend([[{"id": "boots-0"}]]), "has the key item"),
        (lambda model: model.recommend([[{"item": "boots-0", "time": "noon"}]]), "A time is a datetime"),
        (lambda model: model.similar([0.5, 0.5]), "16 finite numbers"),
        (lambda model: model.similar("boots-0", where={"colour": "gren"}), "nearest values are: 'green'"),
        (lambda model: model.similar("boots-0", denied=pd.DataFrame({"a": [], "b": []})), "2 columns"),
        (lambda model: model.similar(1.5), "text or an integer"),
        (lambda model: model.similar("boots-0", 0), "k cannot be 0"),
        (lambda model: model.recommend([["boots-0"]], 2.5), "k cannot be 2.5"),
        (lambda model: model.similar("boots-0", allowed="socks-1"), "allowed must be a list"),
        (lambda model: model.similar("boots-0", same="size"), "It has: category, colour"),
        (lambda model: model.similar("boots-0", where=5), "where is a mapping or text"),
        (lambda model: model.similar("boots-0", score="cosine"), "Unknown score.*combined"),
        (lambda model: model.similar("boots-0", unknown="guess"), "unknown cannot be"),
        (
            lambda model: synthetic_models.build_shop_model().similar("boots-0", same="category"),
            "Train it with a catalog",
        ),
    ],
)
def test_invalid_query_reports_its_cause(catalog_model, run_query, expected_error):
    with pytest.raises(DataError, match=expected_error):
        run_query(catalog_model)


@pytest.mark.parametrize("create_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_single_column_table_is_a_list_of_ids(plain_model, create_table):
    nearest_ids = get_ids(plain_model.similar("boots-0", 4))
    table = create_table({"sku": nearest_ids[:2]})
    assert get_ids(plain_model.similar("boots-0", 2, denied=table)) == nearest_ids[2:]
    assert get_ids(plain_model.similar("boots-0", 9, allowed=table)) == nearest_ids[:2]


def test_vector_query_matches_its_items_neighbours(catalog_model):
    vector = catalog_model.retriever.get_space("similar").queries[3]
    first_result, *other_results = catalog_model.similar(vector, 6)
    assert first_result.item == "kettles-3"
    assert get_ids(other_results) == get_ids(catalog_model.similar("kettles-3", 5))
    scaled_vector = (3 * catalog_model.input_vectors[4]).tolist()
    results = catalog_model.similar(scaled_vector, 3, score="input", where={"colour": "green"})
    assert results[0] == ("tents-4", pytest.approx(1))


def test_timed_events_are_sorted_by_time(plain_model):
    events = [
        {"item": "socks-1", "time": "2026-01-01T10:05:00+01:00"},
        {"item": "boots-0", "time": 1767258000},
    ]
    assert plain_model.recommend([events]) == plain_model.recommend([["boots-0", "socks-1"]])
    assert plain_model.recommend([["socks-1", "boots-0"]]) != plain_model.recommend([["boots-0", "socks-1"]])


def test_concurrent_queries_leave_garbage_collection_enabled(plain_model):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: plain_model.similar_batch(plain_model.items, 100), range(64)))
    assert gc.isenabled()


@pytest.mark.parametrize("magnitude", [3e38, 1e300, 1e-30, 1e-300])
def test_cosine_scores_do_not_depend_on_the_query_vectors_magnitude(catalog_model, magnitude):
    vector = np.linspace(-0.5, 1, 16)
    expected_scores = dict(catalog_model.similar(vector, 5, score="input"))
    scores = dict(catalog_model.similar((magnitude * vector).tolist(), 5, score="input"))
    assert scores == pytest.approx(expected_scores, 1e-5)
    with pytest.raises(DataError, match="Rescale the vector"):
        catalog_model.similar(magnitude * vector, score="input-context")
