"""A list holds one id of each product, and none of its query's product."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from synthetic_models import get_ids

from trailvec.data.corpus_encoding import encode_sessions
from trailvec.model.finalization import finalize_model
from trailvec.settings import Settings
from trailvec.training import train_model


def get_product(item_id):
    """Return one of 6 products of 15 ids, which fill any first pass, or of 12 products of 2 or 3 ids."""
    category, number = item_id.split("-")
    position = int(number) // 6
    return f"{category}{0 if position < 15 else position // 3}"


def get_colour(item_id):
    return f"colour{int(item_id.split('-')[1]) // 6 % 4}"


def build_variant_model(model, **settings):
    item_ids = model.items
    columns = {
        "id": item_ids,
        "item_group_id": list(map(get_product, item_ids)),
        "colour": list(map(get_colour, item_ids)),
    }
    return finalize_model(model, Settings(**settings), pa.table(columns))


@pytest.fixture(scope="module")
def variant_model(plain_model):
    return build_variant_model(plain_model)


@pytest.fixture(scope="module")
def reference_model(plain_model):
    return build_variant_model(plain_model, catalog_parent="")


def drop_repeats(results, excluded_products=(), colour_cap=99):
    listed_products, colour_counts, retained = set(excluded_products), Counter(), []
    for result in results:
        if (
            get_product(result.item) not in listed_products
            and colour_counts[get_colour(result.item)] < colour_cap
        ):
            listed_products.add(get_product(result.item))
            colour_counts[get_colour(result.item)] += 1
            retained.append(result)
    return retained


@pytest.mark.parametrize("k", [1, 3, 10, 500])
@pytest.mark.parametrize("options", [{}, {"relation": "substitute"}, {"boost": "colour=colour1:2"}])
def test_similar_equals_the_full_ranking_without_repeats(variant_model, reference_model, k, options):
    query_ids = variant_model.items[::17]
    full_lists = reference_model.similar_batch(query_ids, 500, **options)
    expected = [
        get_ids(drop_repeats(results, [get_product(query_id)])[:k])
        for query_id, results in zip(query_ids, full_lists, strict=True)
    ]
    assert list(map(get_ids, variant_model.similar_batch(query_ids, k, **options))) == expected
    assert get_ids(variant_model.similar(query_ids[0], k, **options)) == expected[0]


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_recommend_excludes_seen_products_only_with_exclude_seen(
    variant_model, reference_model, exclude_seen
):
    sessions = [["boots-0", "socks-1"], []]
    full_lists = reference_model.recommend(sessions, 500, exclude_seen)
    expected = [
        get_ids(drop_repeats(results, map(get_product, session * exclude_seen))[:5])
        for session, results in zip(sessions, full_lists, strict=True)
    ]
    assert list(map(get_ids, variant_model.recommend(sessions, 5, exclude_seen))) == expected


def test_capped_id_does_not_stand_for_its_product(variant_model, reference_model):
    expected = drop_repeats(reference_model.similar("boots-0", 500), ["boots0"], colour_cap=2)
    assert len(expected) == 8
    assert get_ids(variant_model.similar("boots-0", 10, cap={"colour": 2})) == get_ids(expected)


def test_variations_follow_all_products_under_where_but_are_no_substitutes(variant_model, reference_model):
    where = {"item_group_id": ["boots0", "socks0"]}
    results = variant_model.similar("boots-0", 50, where=where)
    assert sorted(get_ids(results)) == sorted(get_ids(reference_model.similar("boots-0", 50, where=where)))
    assert get_product(results[0].item) == "socks0"
    assert (np.diff([result.score for result in results]) <= 0).all()
    substitutes = variant_model.similar("boots-0", 50, where=where, relation="substitute")
    assert list(map(get_product, get_ids(substitutes))) == ["socks0"]


def test_same_parent_lists_the_variations(variant_model):
    results = variant_model.similar("boots-0", 50, same="item_group_id")
    assert list(map(get_product, get_ids(results))) == ["boots0"] * 14


@pytest.mark.parametrize("purchase_prefix", ["sku", "page"])
def test_purchase_id_is_linked_to_the_viewed_id_with_its_label(purchase_prefix):
    """Items 0 and 1 share a label. They are one product only in the log with two id schemes."""
    sessions = [
        [
            {"item": f"page{first}", "event": "view_item"},
            {"item": f"page{second}", "event": "view_item"},
            {"item": f"{purchase_prefix}{second}", "event": "purchase"},
        ]
        for first, second in np.random.default_rng(0).integers(8, size=(200, 2))
    ]
    corpus = encode_sessions(sessions)
    labels = [f"Mug {max(int(item_id[-1]), 1)}" for item_id in corpus.vocabulary["item"].to_pylist()]
    vocabulary = corpus.vocabulary.drop_columns("label").append_column("label", pa.array(labels))
    model = train_model(
        replace(corpus, vocabulary=vocabulary), Settings(dim=8, epochs=1, threads=1, evaluate=False)
    )
    listed_labels = sorted(model.labels(get_ids(model.similar("page7", 20, relation="substitute"))))
    distinct_labels = [f"Mug {number}" for number in range(1, 7)]
    assert listed_labels == (distinct_labels if purchase_prefix == "sku" else ["Mug 1", *distinct_labels])
