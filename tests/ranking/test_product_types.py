"""Product types from labels and categories, and the relation lists that follow from them."""

from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from synthetic_models import get_ids

import trailvec
from trailvec.model.finalization import finalize_model
from trailvec.ranking.attributes import AttributeTable
from trailvec.ranking.product_types import ProductTypes
from trailvec.settings import Settings

DESIGNS = ("Rose", "Paisley", "Woodland", "Skull", "Retrospot", "Gingham", "Regency", "Pantry")
TYPES = ("teapot", "cake stand", "lunch bag", "mug", "apron", "doormat")
ITEMS = [f"{design} {product_type}" for design, product_type in product(DESIGNS, TYPES)]


def build_types(labels):
    return ProductTypes(pa.chunked_array([labels], pa.string()), AttributeTable(None))


def get_type(item):
    return item.partition(" ")[2]


@pytest.fixture(scope="module")
def plain_model():
    """Each basket holds one design, so behaviour alone takes a design's items for substitutes."""
    rng = np.random.default_rng(0)
    baskets = [
        [f"{design} {product_type}" for product_type in rng.choice(TYPES, 3, replace=False)]
        for design in rng.choice(DESIGNS, 1200)
    ]
    baskets.insert(0, ["Rare mug", "Rose apron"])
    return trailvec.fit(baskets, task="together", dim=16, epochs=3, threads=1, max_cases=100)


def attach_catalog(model, **columns):
    return finalize_model(model, Settings(), pa.table({"item": model.items, **columns}))


@pytest.fixture(scope="module")
def model(plain_model):
    types = list(map(get_type, plain_model.items))
    return attach_catalog(plain_model, label=plain_model.items, category=types)


@pytest.mark.parametrize(
    ("label", "same_type_label"),
    [
        ("Large mug, blue", "Rose mug"),
        ("Set of 4 mugs 250 ml", "Rose mug"),
        ("Mug Paisley", "Rose mug"),
        ("Navy apron by Alder", "Skull apron"),
        ("Teapot with mug", "Rose teapot"),
    ],
)
def test_head_word_is_detected_among_modifiers(label, same_type_label):
    *codes, code = build_types([*ITEMS, label]).codes
    assert code == codes[ITEMS.index(same_type_label)] >= 0


def test_head_is_first_in_romance_labels():
    codes = build_types(["Tasse de Paris", "Tasse en verre", "Sac de Paris", "Sac en verre"]).codes
    assert codes[0] == codes[1] != codes[2] == codes[3]


@pytest.mark.parametrize("labels", [[None] * 3, ["", "12", "|"], [f"Product {index}" for index in range(30)]])
def test_labels_without_information_give_no_types(labels):
    assert (build_types(labels).codes == -1).all()


@pytest.mark.parametrize("column", ["label", "category"])
def test_type_outweighs_design(plain_model, column):
    values = plain_model.items if column == "label" else list(map(get_type, plain_model.items))
    model = attach_catalog(plain_model, **{column: values})
    substitutes = get_ids(model.similar("Rose cake stand", 20, relation="substitute", min_score=0.5))
    assert sorted(substitutes) == sorted(f"{design} cake stand" for design in DESIGNS[1:])
    complements = get_ids(model.similar("Rose cake stand", 20, relation="complement", min_score=0.5))
    assert sorted(complements) == sorted(f"Rose {name}" for name in TYPES if name != "cake stand")


def test_category_overrides_label(plain_model):
    categories = [
        "toy" if item in ("Rose mug", "Skull apron") else get_type(item) for item in plain_model.items
    ]
    model = attach_catalog(plain_model, label=plain_model.items, category=categories)
    assert get_ids(model.similar("Rose mug", 1, relation="substitute")) == ["Skull apron"]


def test_cart_complements_cover_every_item_and_replace_none(model):
    cart = ["Rose teapot", "Skull mug"]
    (results,) = model.recommend([cart], 8, relation="complement")
    expected = [
        f"{design} {name}" for design in ("Rose", "Skull") for name in TYPES if name not in ("teapot", "mug")
    ]
    assert sorted(get_ids(results)) == sorted(expected)
    single_results = model.similar("Rose teapot", 8, relation="complement")
    batch = model.recommend([cart[:1], {*cart}, []], 8, relation="complement")
    assert batch[:2] == [single_results, results]
    assert {result.source for result in batch[2]} == {"fallback"}
    with pytest.raises(trailvec.DataError, match="applies to one item"):
        model.recommend([cart], relation="substitute")


def test_different_excludes_the_values_of_every_cart_item(model):
    carts = [["Rose teapot", "Rose mug"], ["Rose apron", "Rose mug"]]
    for cart, results in zip(carts, model.recommend(carts, 50, different="category"), strict=True):
        assert set(map(get_type, get_ids(results))) == set(TYPES) - set(map(get_type, cart))


def test_rare_item_lists_come_from_its_type_not_its_price(plain_model):
    prices = [
        9.5 if item in ("Rare mug", "Skull doormat") else 1.25 + index
        for index, item in enumerate(plain_model.items)
    ]
    model = attach_catalog(plain_model, label=plain_model.items, price=prices)
    fallback_results = model.similar("Rare mug", 5)
    assert {result.source for result in fallback_results} == {"fallback"}
    for results in (fallback_results, model.similar("Rare mug", 5, relation="substitute")):
        assert set(map(get_type, get_ids(results))) == {"mug"}


@pytest.mark.parametrize(
    ("item", "relation"), [("Rose mug", "complement"), ("Rose mug", "substitute"), ("Rare mug", None)]
)
def test_item_out_of_season_is_not_listed(model, item, relation):
    (first_item,) = get_ids(model.similar(item, 1, relation=relation, denied=["Rare mug"]))
    sales = model.arrays["sales_ever"]
    recent_sales = np.where(np.array(model.items) == first_item, 0, sales / 2)
    model = replace(model, arrays={**model.arrays, "log_is_timed": np.ones(1), "sales_medium": recent_sales})
    assert first_item not in get_ids(model.similar(item, 4, relation=relation))


def test_partial_categories_extend_to_items_with_the_same_head(plain_model):
    categories = ["drinkware" if item in ("Rose mug", "Skull mug") else None for item in plain_model.items]
    model = attach_catalog(plain_model, label=plain_model.items, category=categories)
    indices = model.retriever.id_map.lookup_indices(["Rose mug", "Paisley mug", "Rose apron"])
    first_code, second_code, other_code = model.retriever.content.product_types.codes[indices]
    assert first_code == second_code != other_code
