"""The fields and the reason of each result."""

import pickle
from dataclasses import replace
from itertools import chain

import pytest
from synthetic_models import build_model, generate_clustered_vectors

from trailvec.errors import DataError
from trailvec.ranking.eligibility import EligibilityRules


def test_fields_hold_the_label_and_attributes(catalog_model):
    results = catalog_model.rank_candidates([], ["x", "boots-0"], fields=["label", "category", "colour"])
    assert [result.fields for result in results] == [
        {"label": "Fine boots no. 0", "category": "boots", "colour": ["red", "blue"]},
        {"label": None, "category": None, "colour": None},
    ]
    assert results[1].to_dict() == {"item": "x", "score": 0, "source": "unknown", "fields": results[1].fields}
    assert pickle.loads(pickle.dumps(results))[0].to_dict() == results[0].to_dict()


def test_details_change_no_list(catalog_model):
    plain_lists = catalog_model.similar_batch(["boots-0", "tents-new"], 30)
    detailed_lists = catalog_model.similar_batch(
        ["boots-0", "tents-new"], 30, fields="category", reasons=True
    )
    assert detailed_lists == plain_lists
    assert plain_lists[0][0].to_dict().keys() == {"item", "score", "source"}
    for plain, detailed in zip(chain(*plain_lists), chain(*detailed_lists), strict=True):
        assert (detailed.source, detailed.fields) == (plain.source, {"category": plain.item.split("-")[0]})


def test_unknown_field_lists_the_valid_ones(plain_model, catalog_model):
    with pytest.raises(DataError, match=r"'price'\. The model has: label, category, colour"):
        catalog_model.get_trending(fields=["price"])
    with pytest.raises(DataError, match="Train it with a catalog"):
        plain_model.similar("boots-0", fields=["price"])


def test_reason_names_the_nearest_query_item(catalog_model):
    nearest_boots, nearest_tent = (
        results[0].item
        for results in catalog_model.recommend([["boots-0"], ["tents-4"]], 1, True, blend=False)
    )
    candidates = [nearest_boots, nearest_tent, "tents-4", "x"]
    results = catalog_model.rank_candidates(["boots-0", "tents-4"], candidates, reasons=True)
    assert {result.item: result.reason for result in results} == {
        nearest_boots: {"type": "similar", "item": "boots-0"},
        nearest_tent: {"type": "similar", "item": "tents-4"},
        "tents-4": {"type": "seen", "item": "tents-4"},
        "x": {"type": "unknown", "item": None},
    }


def test_unrelated_candidate_is_not_called_similar(catalog_model):
    (result,) = catalog_model.rank_candidates(["boots-0"], ["kettles-3"], reasons=True)
    assert result.reason == {"type": "weak", "item": "boots-0"}


def test_reason_without_a_query_item(catalog_model):
    vector = catalog_model.retriever.get_space("similar").queries[0]
    assert catalog_model.similar(vector, 1, reasons=True)[0].reason == {"type": "similar", "item": None}
    trending_lists = [catalog_model.get_trending(item="boots-0", reasons=True)]
    for results in trending_lists + catalog_model.recommend([[]], reasons=True):
        assert results[0].reason == {"type": "trending", "item": None}


def test_reason_of_a_rare_query_distinguishes_content_from_sales():
    labels = ["oak table", "steel kettle", "linen sheet", "copper kettle"]
    model = build_model(list("abcd"), generate_clustered_vectors(4, 4, 2), labels=labels)
    model = replace(model, rules=EligibilityRules(min_events=5))
    reasons = {result.item: result.reason for result in model.similar("d", reasons=True)}
    assert reasons["b"] == {"type": "similar", "item": "d"}
    assert reasons["a"] == {"type": "trending", "item": None}
