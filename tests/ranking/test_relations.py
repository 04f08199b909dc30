"""Substitutes and complements, on synthetic logs in which both are known.

The id "3a-0" has theme 3, product type "3a" and brand 0. Items of one product type are substitutes,
and items of different product types in one theme are complements.
"""

import json
from collections import Counter
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic_models import get_ids

import trailvec
from trailvec.cli import main
from trailvec.model.evidence import evidence
from trailvec.model.finalization import finalize_model
from trailvec.registry.pyfunc import Predictor
from trailvec.settings import Settings

THEME_COUNT, BRAND_COUNT = 12, 5
FAST_SETTINGS = {"dim": 16, "epochs": 8, "threads": 1, "max_cases": 100}


@pytest.fixture(scope="module")
def baskets():
    """Each holds one brand of each product type in a theme, a random item, and sometimes a second brand."""
    rng = np.random.default_rng(0)
    baskets = []
    for _ in range(2500):
        theme = rng.integers(THEME_COUNT)
        product_types = [f"{theme}{letter}" for letter in "abc"[: 2 + theme % 2]]
        if rng.random() < 0.2:
            product_types.append(product_types[0])
        product_types.append(f"{rng.integers(THEME_COUNT)}a")
        items = [f"{product_type}-{rng.integers(BRAND_COUNT)}" for product_type in product_types]
        baskets.append(rng.permutation(items).tolist())
    return baskets


@pytest.fixture(scope="module")
def model(baskets):
    return trailvec.fit(baskets, task="together", **FAST_SETTINGS)


def get_product_type(item):
    return item.partition("-")[0]


def compute_min_precision(model, **options):
    """Return the lower of the precisions at 4 of the substitute and the complement lists."""

    def list_type_pairs(relation):
        lists = model.similar_batch(model.items, 4, relation=relation, **options)
        return [
            (get_product_type(item), get_product_type(other))
            for item, results in zip(model.items, lists, strict=True)
            for other in get_ids(results)
        ]

    is_substitute = [first == second for first, second in list_type_pairs("substitute")]
    is_complement = [
        first != second and first[:-1] == second[:-1] for first, second in list_type_pairs("complement")
    ]
    return min(np.mean(is_substitute), np.mean(is_complement))


def test_behaviour_separates_substitutes_from_complements(model, baskets):
    assert compute_min_precision(model) > 0.9
    assert compute_min_precision(model, blend=False) > 0.8
    assert compute_min_precision(trailvec.fit(baskets, task="next", **FAST_SETTINGS)) > 0.9


def test_items_compared_before_purchase_are_substitutes_not_complements():
    rng = np.random.default_rng(0)
    sessions = []
    for _ in range(1500):
        theme = rng.integers(THEME_COUNT)
        first, second = rng.permutation(["a", "b"])
        viewed = [f"{theme}{first}-{brand}" for brand in rng.permutation(BRAND_COUNT)[:4]]
        complement = f"{theme}{second}-{rng.integers(BRAND_COUNT)}"
        purchased = [viewed[0], complement] if rng.random() < 0.5 else [viewed[0]]
        events = [(item, "view") for item in viewed] + [(item, "purchase") for item in purchased]
        sessions.append([{"item": item, "event": event} for item, event in events])
    assert compute_min_precision(trailvec.fit(sessions, task="similar", **FAST_SETTINGS)) > 0.95


@pytest.mark.parametrize("column", ["label", "category"])
def test_identical_content_overrides_behaviour(model, column):
    item = "2a-0"
    complement = model.similar(item, 1, relation="complement")[0].item
    texts = [
        "hot water bottle" if other in (item, complement) else f"thing{get_product_type(other)}"
        for other in model.items
    ]
    catalog_model = finalize_model(model, Settings(), pa.table({"item": model.items, column: texts}))
    complements = get_ids(catalog_model.similar(item, 4, relation="complement"))
    assert complement not in complements
    # The other "2a" items now have another category than the item, and a category decides.
    assert set(map(get_product_type, complements)) <= ({"2b"} if column == "label" else {"2a", "2b"})
    assert complement in get_ids(catalog_model.similar(item, 5, relation="substitute"))


def test_rules_and_filters_apply_in_python_cli_export_and_mlflow(model, tmp_path, capsys):
    denied_item, *expected = get_ids(model.similar("3a-0", 5, relation="complement"))
    model = replace(model, rules=model.rules.model_copy(update={"denied": (denied_item,)}))
    assert get_ids(model.similar("3a-0", 3, denied=[expected[0]], relation="complement")) == expected[1:]

    model.save(tmp_path / "model")
    flags = ["--model", str(tmp_path / "model"), "--relation", "complement", "-k", "4", "--json"]
    assert main(["similar", "3a-0", *flags]) == 0
    assert [result["item"] for result in json.loads(capsys.readouterr().out)] == expected

    assert main(["recommend", "3a-0", "3b-0", *flags]) == 0
    cart_types = [get_product_type(result["item"]) for result in json.loads(capsys.readouterr().out)]
    assert cart_types.count("3c") >= 3
    assert not {"3a", "3b"} & set(cart_types)

    assert main(["export", str(tmp_path / "complements.parquet"), *flags]) == 0
    table = pq.read_table(tmp_path / "complements.parquet").to_pandas()
    assert table[table["item"] == "3a-0"]["neighbour"].tolist() == expected
    assert table["lift"].median() > 2

    predictions = Predictor(model).predict(
        pd.DataFrame({"items": [["3a-0"]]}), {"relation": "complement", "k": 4}
    )
    assert predictions["items"][0] == expected


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("3a-0", {"relation": "accessory"}),
        ("3a-0", {"relation": "complement", "score": "input"}),
        ([0.5] * 16, {"relation": "substitute"}),
    ],
)
def test_invalid_relation_query_is_rejected(model, query, options):
    with pytest.raises(trailvec.DataError, match="relation"):
        model.similar(query, **options)


def test_evidence_is_true_count_or_nan_if_not_stored(model, baskets):
    pair_counts = Counter(pair for basket in baskets for pair in permutations(set(basket), 2))
    pairs = list(permutations(model.items[::3], 2))
    session_counts, lifts = evidence(model, *zip(*pairs, strict=True))
    assert session_counts.tolist() == [pair_counts[pair] for pair in pairs]
    assert 0 in session_counts
    assert np.mean(lifts) == pytest.approx(1, abs=0.15)
    assert np.isnan(evidence(model, ["nothing"], ["3a-0"])).all()
    assert np.isnan(evidence(replace(model, arrays={}), ["3b-0"], ["3a-0"])).all()
