"""Catalogue tables, and the vectors and exposure of inferred items."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import synthetic_models
from synthetic_models import CATEGORIES, get_ids

import trailvec
from trailvec import DataError, Model, UnknownItemError
from trailvec.model.finalization import finalize_model
from trailvec.settings import Settings


def get_prefix(item_id):
    """Return the category or brand with which a synthetic id starts."""
    return item_id.split("-")[0]


def get_categories(results):
    return [get_prefix(item_id) for item_id in get_ids(results)]


def attach_columns(model, columns, **settings):
    return finalize_model(model, Settings(**settings), pa.table(columns))


@pytest.mark.parametrize(("category_index", "category"), list(enumerate(CATEGORIES)))
def test_inferred_item_is_a_query_and_a_result_in_its_category(catalog_model, category_index, category):
    inferred_id = f"{category}-new"
    for results in (catalog_model.similar(inferred_id), catalog_model.recommend([[inferred_id]], 10)[0]):
        assert set(get_categories(results)) == {category}
        assert all((result.source == "inferred") == result.item.endswith("new") for result in results)
    learned_item_results = catalog_model.similar(f"{category}-{category_index}", 20)
    sources = {result.item: result.source for result in learned_item_results}
    assert sources.pop(inferred_id) == "inferred"
    assert set(sources.values()) == {"learned"}


def test_inferred_items_change_no_learned_vector_or_score(plain_model, catalog_model):
    learned_ids = plain_model.items
    assert (catalog_model.items, catalog_model.digest()) == (learned_ids, plain_model.digest())
    assert catalog_model.input_vectors.shape == catalog_model.context_vectors.shape == (120, 16)
    assert catalog_model.similar("boots-0", 119, learned_ids) == plain_model.similar("boots-0", 119)
    assert catalog_model.recommend([["socks-1"]], allowed=learned_ids) == plain_model.recommend([["socks-1"]])


def test_item_without_shared_content_stays_unknown(catalog_model):
    assert catalog_model.record["catalog"] == {"inferred": 6, "without_usable_attributes": 1}
    with pytest.raises(UnknownItemError):
        catalog_model.similar("piano-new")


def test_inferred_share_limits_the_slots_of_inferred_items(plain_model):
    item_ids = [*plain_model.items, *(f"{CATEGORIES[index % 6]}-new{index}" for index in range(300))]
    columns = {"id": item_ids, "category": list(map(get_prefix, item_ids))}

    def measure_inferred_fraction(inferred_share):
        model = attach_columns(plain_model, columns, inferred_share=inferred_share)
        ranked_lists = model.similar_batch(plain_model.items)
        return np.mean([result.source == "inferred" for results in ranked_lists for result in results])

    assert measure_inferred_fraction(0.05) <= 0.07
    assert 0.2 < measure_inferred_fraction(0.4) <= 0.45


def test_label_words_suffice_for_inference(plain_model):
    model = attach_columns(plain_model, {"id": ["boots-0", "x"], "Product Name": [None, "Blue TEACUPS"]})
    assert get_categories(model.similar("x")) == ["teacups"] * 10
    assert model.labels(["x", "boots-0", "?"]) == ["Blue TEACUPS", "Fine boots no. 0", None]


def test_rotation_before_finalization_changes_no_score(plain_model, catalog_model):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16))).Q.astype(np.float32)
    rotated_model = replace(
        plain_model,
        input_vectors=plain_model.input_vectors @ rotation,
        context_vectors=plain_model.context_vectors @ rotation,
    )
    rotated_model = finalize_model(
        rotated_model, Settings(), synthetic_models.build_shop_catalog(plain_model)
    )
    expected_scores = dict(catalog_model.similar("boots-new"))
    assert dict(rotated_model.similar("boots-new")) == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize(
    "columns",
    [
        {"ItemID": ["1", "2", "9"], "tags": ["a|b", " b ", "a"]},
        {"item_id": [9, 2, 1], "tags": [["a"], ["b", None], ["a", "b"]]},
        {"id": [1.0, 2.0, None, 1.0, 9.0], "tags": ["a", "b", "dropped", "b", "a"]},
        {"id": pa.array(["1", "2", "9", ""]).dictionary_encode(), "tags": ["a|b|", "b", "a", None]},
    ],
)
def test_equivalent_catalog_layouts_give_the_same_table(columns):
    model = attach_columns(synthetic_models.build_model(["1", "2", "3"], np.eye(3)), columns)
    assert model.catalog["item"].to_pylist() == ["1", "2", "3", "9"]
    assert model.catalog["@tags"].to_pylist() == [["a", "b"], ["b"], [], ["a"]]


def test_id_and_label_columns_are_configurable(plain_model):
    columns = {"item": ["x"], "ref": ["boots-0"], "caption": ["Wellies"]}
    model = attach_columns(plain_model, columns, catalog_item="ref", catalog_label="Caption")
    assert model.labels(get_ids(model.similar("socks-1", where={"item": "x"}))) == ["Wellies"]


@pytest.mark.parametrize(
    ("columns", "settings", "expected_error"),
    [
        ({"id": []}, {}, "no rows"),
        ({"thing": ["boots-0"]}, {}, "Set catalog_item to one of: 'thing'"),
        ({"sku": ["a"], "item_id": ["b"]}, {}, "'sku' and 'item_id' could each be"),
        ({"id": ["boots-0"]}, {"catalog_label": "title"}, "'title' is not among"),
        ({"id": ["boots-0"], "text": [[0.5, float("nan"), 1.0]]}, {}, "not finite"),
        ({"id": ["boots-0", "b"], "text": [[0.5] * 64, [0.5] * 63]}, {}, "vectors of 63 and 64"),
        ({"id": ["BOOTS-0"]}, {}, "No id in the catalogue"),
        ({"id": ["boots-0"], "size": [{"width": 1}]}, {}, "column 'size' holds struct"),
    ],
)
def test_invalid_catalog_reports_its_cause(plain_model, columns, settings, expected_error):
    with pytest.raises(DataError, match=expected_error):
        attach_columns(plain_model, columns, **settings)


def test_close_numeric_values_count_as_similar(plain_model):
    """No two prices are equal, and each category has its own range."""
    prices = [10 * (index % 6) + index / 121 for index in range(120)]
    model = attach_columns(plain_model, {"id": [*plain_model.items, "x"], "price": [*prices, 20.555]})
    assert get_categories(model.similar("x")) == ["teacups"] * 10


@pytest.mark.parametrize("width", [8, 300])
def test_embedding_suffices_for_inference_and_is_not_an_attribute(plain_model, width, tmp_path):
    embeddings = (5 + synthetic_models.generate_clustered_vectors(126, width, 6, seed=7)).tolist()
    embeddings[3] = None
    item_ids = [*plain_model.items, *(f"{category}-new" for category in CATEGORIES)]
    columns = {"id": [*item_ids, "blank"], "image": [*embeddings, None]}
    attach_columns(plain_model, columns).save(tmp_path / "model")
    model = Model.open(tmp_path / "model")
    assert get_categories(model.similar("kettles-new")) == ["kettles"] * 10
    assert model.record["catalog"] == {"inferred": 6, "without_usable_attributes": 1}
    assert model.retriever.attributes.names == []


BRAND_FIT_SETTINGS = {"task": "next", "dim": 8, "epochs": 1, "threads": 1, "exclude_seen": True}


@pytest.fixture(scope="module")
def brand_data(tmp_path_factory):
    """Sessions that each stay within one of 60 brands, but are too few to reveal it, and their catalogue.

    Items 18 and 19 of each brand have no events. The names are random, so they carry no information.
    """
    rng = np.random.default_rng(0)
    item_ids = [f"{brand}-{number}" for brand in range(60) for number in range(20)]
    names = [" ".join(map(str, rng.integers(300, size=6))) for _ in item_ids]
    catalog_path = tmp_path_factory.mktemp("brands") / "catalog.parquet"
    catalog = pa.table({"id": item_ids, "name": names, "brand": list(map(get_prefix, item_ids))})
    pq.write_table(catalog, catalog_path)
    sessions = [
        [f"{brand}-{number}" for number in rng.choice(18, 2, replace=False)]
        for brand in rng.integers(60, size=3000)
    ]
    return sessions, catalog_path


@pytest.fixture(scope="module")
def brand_model(brand_data):
    sessions, catalog_path = brand_data
    return trailvec.fit(sessions, catalog=catalog_path, **BRAND_FIT_SETTINGS)


def test_validation_weights_only_the_informative_content(brand_data, brand_model):
    sessions, _ = brand_data
    baseline_model = trailvec.fit(sessions, **BRAND_FIT_SETTINGS)
    weights = brand_model.rankers["recommend"].deployed.weights
    assert weights["attribute_likeness"] > 1
    assert "word_likeness" not in weights
    baseline_hit_rate = baseline_model.metadata.report.metrics["hit_rate_at_20"]
    assert brand_model.metadata.report.metrics["hit_rate_at_20"] > baseline_hit_rate + 0.05
    assert brand_model.metadata.sampling.shared_rows > baseline_model.metadata.sampling.shared_rows == 0
    stripped_weights = finalize_model(brand_model, Settings()).rankers["recommend"].deployed.weights
    assert stripped_weights == {
        name: weight for name, weight in weights.items() if name != "attribute_likeness"
    }


def test_inferred_items_fill_their_share_of_a_rankers_lists_within_their_brand(brand_model):
    query_ids = brand_model.items[::5]
    sessions = [[f"{get_prefix(item_id)}-{index % 18}", item_id] for index, item_id in enumerate(query_ids)]
    for ranked_lists in (brand_model.similar_batch(query_ids), brand_model.recommend(sessions, 10)):
        is_same_brand = [
            get_prefix(query_id) == get_prefix(result.item)
            for query_id, results in zip(query_ids, ranked_lists, strict=True)
            for result in results
            if result.source == "inferred"
        ]
        assert 0.03 < len(is_same_brand) / (10 * len(query_ids)) < 0.13
        assert np.mean(is_same_brand) > 0.95


def test_inferred_scores_are_identical_for_single_batched_and_filtered_queries(brand_model):
    session = ["3-1", "7-18", "3-19"]
    _, all_results = brand_model.recommend([["5-5"], session], 2000, exclude_seen=False)
    assert sorted(get_ids(all_results)) == sorted(brand_model.catalog["item"].to_pylist())
    assert brand_model.recommend([session], 15, exclude_seen=False) == [all_results[:15]]
    allowed = ["3-18", "3-19", "7-19", "9-18", "3-2"]
    expected = [result for result in all_results if result.item in allowed and result.item not in session]
    assert brand_model.recommend([session], 9, allowed=allowed) == [expected]


def test_inferred_item_can_be_a_substitute(brand_model):
    substitute_ids = get_ids(brand_model.similar("3-1", 40, relation="substitute"))
    assert {"3-18", "3-19"} <= set(substitute_ids)
    assert set(map(get_prefix, substitute_ids[:5])) == {"3"}
