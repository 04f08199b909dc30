"""Relation rankers that are fitted on views and purchases, their evaluation, and their gate check."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from synthetic_models import get_ids

import trailvec
from trailvec.data.corpus_encoding import encode_events
from trailvec.data.session_input import parse_sessions
from trailvec.evaluation import render_evaluation
from trailvec.evaluation.evaluator import evaluate_models
from trailvec.gate.comparisons import run_plan
from trailvec.gate.plans import ComparisonPlan
from trailvec.gate.versions import ModelVersion, VersionPair
from trailvec.pipeline.destinations.ownership import ExportOwner
from trailvec.pipeline.exports import write_exports
from trailvec.settings import Settings
from trailvec.training import train_model
from trailvec.training.schedule import TrainingPhase
from trailvec.training.statistics.relation_labels import PeriodPurchases, mask_purchase_types

CATEGORY_COUNT, ITEMS_PER_CATEGORY = 8, 40
SETTINGS = {"task": "similar", "dim": 16, "epochs": 2, "threads": 1, "max_cases": 300}


def build_sessions(session_count, seed):
    """Each views three items of a category and buys the next cheaper one, with one of the paired category."""
    rng, sessions = np.random.default_rng(seed), []
    for category in rng.integers(CATEGORY_COUNT, size=session_count):
        ranks = rng.integers(1, ITEMS_PER_CATEGORY, size=3)
        events = [(category, rank, "view") for rank in ranks]
        events += [(category, ranks[0] - 1, "purchase"), (category ^ 1, rng.integers(4), "purchase")]
        sessions.append([{"item": f"{category}-{rank}", "event": event} for category, rank, event in events])
    return sessions


def build_corpus(sessions):
    return encode_events(parse_sessions(sessions, True))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    catalog = tmp_path_factory.mktemp("catalog") / "catalog.csv"
    rows = [
        (f"{category}-{rank}", f"category {category}", round(1.2**rank, 2))
        for category in range(CATEGORY_COUNT)
        for rank in range(ITEMS_PER_CATEGORY)
    ]
    pd.DataFrame(rows, columns=["item", "category", "price"]).to_csv(catalog, index=False)
    return trailvec.fit(build_sessions(1500, seed=0), catalog=str(catalog), **SETTINGS)


def with_relations(model, relations):
    rankers = model.rankers["similar"].model_copy(update={"relations": relations})
    return replace(model, rankers={**model.rankers, "similar": rankers})


def test_labels_are_viewed_then_bought_and_bought_by_one_user():
    sessions = [
        [("a", "view"), ("b", "view"), ("b", "purchase"), ("c", "remove_from_cart")],
        [("d", "view")],
        [("e", "purchase")],
        [("f", "purchase")],
    ]
    corpus = build_corpus([[{"item": item, "event": event} for item, event in events] for events in sessions])
    corpus = replace(corpus, users=np.array([0, 0, 0, -1], np.int32))
    is_purchase_type = mask_purchase_types(corpus, Settings())
    purchases = PeriodPurchases(corpus, is_purchase_type, corpus.offsets[:-1], corpus.offsets[1:])
    item_ids = corpus.vocabulary["item"].to_pylist()
    for relation, expected in {"substitute": ["ab", "cb"], "complement": ["be", "eb"]}.items():
        query_items, targets, _ = purchases.list_pairs(relation)
        assert [
            item_ids[first] + item_ids[second] for first, second in zip(query_items, targets, strict=True)
        ] == expected


def test_holdout_counts_do_not_depend_on_later_events():
    earlier = build_sessions(300, seed=0)
    first, second = (
        train_model(
            build_corpus(earlier + build_sessions(100, seed)),
            Settings(**SETTINGS),
            phase=TrainingPhase(until=300),
        )
        for seed in (1, 2)
    )
    for name in (
        "bought_instead_values",
        "bought_by_user_values",
        "recent_purchases",
        "bought_values",
        "alike_values",
    ):
        assert len(first.arrays[name])
        np.testing.assert_array_equal(first.arrays[name], second.arrays[name])


def test_fitted_rankers_learn_what_is_bought_and_survive_saving(model, tmp_path):
    model.save(tmp_path / "model")
    model = trailvec.Model.open(tmp_path / "model")
    assert model.rankers["similar"].relations.keys() == {"substitute", "complement"}
    items = [f"2-{rank}" for rank in range(5, 35)]
    cheaper_counts = [
        sum(f"2-{rank - 1}" in get_ids(results) for rank, results in enumerate(lists, 5))
        for lists in (
            variant.similar_batch(items, 2, relation="substitute")
            for variant in (model, with_relations(model, {}))
        )
    ]
    assert cheaper_counts[0] > max(cheaper_counts[1], 15)
    complements = get_ids(model.similar("2-20", 4, relation="complement"))
    assert sorted(complements) == ["3-0", "3-1", "3-2", "3-3"]


def test_run_reports_both_relations_against_counting(model):
    report = model.metadata.report
    for relation in ("substitute", "complement"):
        assert report.relations[relation].best_baseline == "cooccurrence"
        assert report.metrics[f"{relation}.cooccurrence.hit_rate_at_10"] > 0.2
        assert report.metrics[f"{relation}.lead_over_cooccurrence.high"] > 0
        assert f"Its {relation}s " in report.verdict


def test_gate_and_comparison_detect_a_broken_relation(model):
    relations = model.rankers["similar"].relations
    negated_weights = {name: -weight for name, weight in relations["complement"].weights.items()}
    broken_ranker = relations["complement"].model_copy(update={"weights": negated_weights})
    broken = with_relations(model, relations | {"complement": broken_ranker})
    corpus, settings = build_corpus(build_sessions(400, seed=1)), Settings(**SETTINGS)

    pair = VersionPair(ModelVersion(broken), ModelVersion(model, number=1))
    plan = ComparisonPlan(broken, model, corpus, 0, "new cases", "neither")
    comparisons = run_plan(plan, pair, settings, ("substitute", "complement"))
    is_regression = {
        result.list_variant: result.is_regression(settings.gate_tolerance) for result in comparisons
    }
    assert is_regression == {"substitute": False, "complement": True}

    report = evaluate_models({"new": broken, "old": model}, corpus, 0, settings)
    assert report.relations["complement"].differences["old"].high < 0
    assert "new against old: HR@10 -" in render_evaluation(report).partition("Complements:")[2]


def test_publish_writes_both_relations(model, tmp_path):
    settings = Settings(publish_tables="substitutes,complements.csv", publish_k=100)
    write_exports(model, 1, str(tmp_path / "site"), settings, tmp_path, ExportOwner("items"))
    tables = {
        "substitute": pd.read_parquet(tmp_path / "site/substitutes.parquet"),
        "complement": pd.read_csv(tmp_path / "site/complements.csv"),
    }
    for relation, table in tables.items():
        expected = get_ids(model.similar("2-20", 100, relation=relation, min_score=0.5))
        assert 0 < len(expected) < 20
        assert table[table["item"] == "2-20"]["neighbour"].tolist() == expected
