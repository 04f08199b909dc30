"""Per-query filters and postprocessing: numeric conditions, caps, boosts and minimum scores."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic_models import get_ids

from trailvec import DataError
from trailvec.cli import main
from trailvec.model.export import export_neighbours
from trailvec.model.finalization import finalize_model
from trailvec.ranking.filters import Filters
from trailvec.registry.pyfunc import Predictor
from trailvec.settings import Settings


def get_price(item):
    return int(item.split("-")[1]) / 4


def get_category(item):
    return item.split("-")[0]


def get_tags(item_index):
    if item_index % 5 == 0:
        return "red|blue"
    return "green" if item_index % 7 else None


@pytest.fixture(scope="module")
def priced_model(plain_model):
    items = plain_model.items
    catalog = {
        "id": items,
        "price": ["n/a", *(f"£{get_price(item):.2f}" for item in items[1:])],
        "category": list(map(get_category, items)),
        "tags": list(map(get_tags, range(len(items)))),
    }
    return finalize_model(plain_model, Settings(min_events=0), pa.table(catalog))


@pytest.mark.parametrize(
    ("where", "predicate"),
    [
        ("price < 5", lambda price: price < 5),
        (["price>=9.5", "price<=10"], lambda price: 9.5 <= price <= 10),
        ({"price": {">": 2, "<": 10}}, lambda price: 2 < price < 10),
        ({"price": [3, 4.5]}, lambda price: price in (3, 4.5)),
    ],
)
def test_where_compares_numbers_numerically(priced_model, where, predicate):
    expected = [
        result for result in priced_model.similar("boots-0", 500) if predicate(get_price(result.item))
    ]
    assert expected
    assert priced_model.similar("boots-0", 500, where=where) == expected


def test_within_is_relative_to_value_of_query_item(priced_model):
    mid_priced, unpriced, expensive = priced_model.similar_batch(
        ["tents-40", "boots-0", "tents-100"], 500, within={"price": 0.3}
    )
    assert sorted(map(get_price, get_ids(mid_priced))) == [
        index / 4 for index in range(28, 53) if index != 40
    ]
    assert unpriced == []
    assert min(map(get_price, get_ids(expensive))) == 17.5
    assert priced_model.similar("tents-40", 500, within="price=30%") == mid_priced


@pytest.mark.parametrize("seed", range(12))
def test_postprocessing_equals_postprocessing_full_ranking(priced_model, seed):
    rng = np.random.default_rng(seed)
    k, category_cap, tag_cap = rng.integers(1, [12, 4, 9]).tolist()
    session = rng.choice(priced_model.items, 3).tolist()
    min_score = rng.choice([-9, -0.2, 0.3])
    tags = dict(zip(priced_model.items, priced_model.catalog["@tags"].to_pylist(), strict=True))

    def query_model(k, **options):
        options["denied"] = priced_model.items[seed::13]
        if seed % 2:
            return priced_model.recommend([session], k, **options)[0]
        return priced_model.similar(session[0], k, **options)

    def apply_boosts(item, score):
        factor = (3 if get_category(item) == "lamps" else 1) * (0.5 if 0 < get_price(item) < 5 else 1)
        return score * factor if score > 0 else score / factor

    boosted = [(item, apply_boosts(item, score)) for item, score in query_model(500)]
    expected, value_counts = {}, Counter()
    for item, score in sorted(boosted, key=lambda result: -result[1]):
        is_category_open = value_counts[get_category(item)] < category_cap
        are_tags_open = all(value_counts[tag] < tag_cap for tag in tags[item])
        if is_category_open and are_tags_open and score >= min_score and len(expected) < k:
            expected[item] = score
            value_counts.update([get_category(item), *tags[item]])

    boost = {"category": {"lamps": 3}, "price < 5": 0.5}
    actual = query_model(k, cap={"category": category_cap, "tags": tag_cap}, boost=boost, min_score=min_score)

    assert get_ids(actual) == list(expected)
    assert dict(actual) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "category < 5"}, "category is not a number"),
        ({"where": "price < cheap"}, "must be a number"),
        ({"where": {"price": {"~": 5}}}, "Compare price by"),
        ({"within": {"price": -1}}, "0 or more"),
        ({"within": "price"}, "attribute=number"),
        ({"cap": {"category": 0}}, "cap cannot be 0"),
        ({"cap": "category=1.5"}, "cap cannot be 1.5"),
        ({"cap": {"size": 1}}, "no attribute 'size'"),
        ({"boost": {"category": {"lamp": 2}}}, "nearest values are: 'lamps'"),
        ({"boost": "category=lamps"}, "condition:factor"),
        ({"boost": {"category=lamps": 0}}, "factor lies between"),
        ({"boost": {f"price>{price}": 2 for price in np.arange(1, 20, 0.5)}}, "different factors"),
        ({"min_score": float("nan")}, "min_score must be a number"),
        ({"min_events": -1}, "min_events cannot be -1"),
        ({"active_within": "recently"}, "such as 90d"),
        ({"active_within": "90d"}, "a log with times"),
    ],
)
def test_invalid_option_raises_error_with_cause(priced_model, options, message):
    with pytest.raises(DataError, match=message):
        priced_model.similar("socks-1", **options)


def test_cli_export_and_mlflow_accept_same_options(priced_model, tmp_path, capsys):
    text_options = {
        "where": ["price>1"],
        "within": ["price=80%"],
        "cap": ["category=2"],
        "boost": ["category=lamps:3"],
    }
    options = text_options | {"min_score": -0.3, "min_events": 100}
    expected = get_ids(priced_model.similar("tents-40", **options))
    assert 3 < len(expected) < len(priced_model.similar("tents-40", 500, **text_options))

    priced_model.save(tmp_path / "model")
    flags = [f"--{name}={value}" for name, (value,) in text_options.items()]
    flags += ["--min-score=-0.3", "--min-events=100"]
    assert main(["similar", "tents-40", "--model", str(tmp_path / "model"), "--json", *flags]) == 0
    assert [result["item"] for result in json.loads(capsys.readouterr().out)] == expected

    predictions = Predictor(priced_model).predict(pd.DataFrame({"items": [["tents-40"]]}), options)
    assert predictions["items"][0] == expected

    (path,) = export_neighbours(priced_model, tmp_path / "top.parquet", filters=Filters(**options))
    assert pq.read_table(path, filters=[("item", "=", "tents-40")])["neighbour"].to_pylist() == expected
