"""`Model.rank_candidates`: every supplied candidate is scored by the ranker and returned."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_models import get_ids

from trailvec.errors import DataError
from trailvec.ranking.eligibility import DISCONTINUED_ARRAY, EligibilityRules

SESSION = ["boots-0", "socks-7"]


@pytest.mark.parametrize("blend", [True, False])
def test_scores_are_those_of_recommend(catalog_model, blend):
    # This ranker's features do not depend on the other candidates.
    (expected,) = catalog_model.recommend([SESSION], 1000, blend=blend)
    candidates = np.random.default_rng(0).permutation(get_ids(expected)).tolist()
    results = catalog_model.rank_candidates(SESSION, candidates, blend=blend)
    assert len(results) == 126
    assert dict(results) == pytest.approx(dict(expected), abs=1e-5)
    assert [result.score for result in results] == sorted(dict(results).values(), reverse=True)


def test_candidate_that_no_source_proposes_goes_through_the_ranker(catalog_model):
    ranker_set = catalog_model.rankers["recommend"]
    deployed = ranker_set.deployed.model_copy(update={"sources": {"seen": 10}})
    rankers = catalog_model.rankers | {"recommend": ranker_set.model_copy(update={"deployed": deployed})}
    model, candidates = replace(catalog_model, rankers=rankers), ["boots-6", "socks-1"]
    assert get_ids(model.recommend([["boots-0"]], allowed=candidates)[0]) == ["boots-6", "socks-1"]
    assert get_ids(model.rank_candidates(["boots-0"], candidates)) == ["socks-1", "boots-6"]


def test_unknown_ids_come_last_as_supplied_and_repeats_once(catalog_model):
    candidates = ["z", "tents-4", 7, "boots-new", "z", "a", "tents-4"]
    results = catalog_model.rank_candidates(["boots-0"], candidates)
    assert get_ids(results) == ["boots-new", "tents-4", "z", "7", "a"]
    assert [result.source for result in results] == ["inferred", "learned", *["unknown"] * 3]
    scores = [result.score for result in results]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("session", [[], ["nothing"]])
def test_query_without_known_items_orders_by_sales(catalog_model, session):
    results = catalog_model.rank_candidates(session, ["x", "tents-4", "socks-1", "lamps-5"])
    assert get_ids(results) == ["socks-1", "tents-4", "lamps-5", "x"]
    assert results[0].source == "fallback"


def test_batch_matches_single_queries(catalog_model):
    sessions = [SESSION, [], ["tents-4"], ["lamps-5"], SESSION]
    candidates = [
        catalog_model.items[:50],
        ["x", "socks-1"],
        [],
        ["y"],
        ["y", "x", *catalog_model.items[40:45]],
    ]
    expected = list(map(catalog_model.rank_candidates, sessions, candidates, strict=True))
    assert list(map(len, expected)) == [50, 2, 0, 1, 7]
    assert catalog_model.rank_candidates_batch(sessions, candidates) == expected
    with pytest.raises(DataError, match="5 sessions and 1 lists"):
        catalog_model.rank_candidates_batch(sessions, candidates[:1])


def test_only_denied_ids_are_removed_by_stored_rules(catalog_model):
    arrays = catalog_model.arrays | {DISCONTINUED_ARRAY: np.arange(120) == 4}
    rules = EligibilityRules(denied=("socks-1", "banned"), active_within="auto", min_events=30)
    model = replace(catalog_model, arrays=arrays, rules=rules)
    candidates = ["tents-4", "lamps-119", "socks-1", "banned", "x"]
    assert set(get_ids(model.rank_candidates(SESSION, candidates))) == {"tents-4", "lamps-119", "x"}
    assert len(model.rank_candidates(SESSION, candidates, stored_denied=False)) == 5


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        ({}, {"boots-0", "boots-6", "tents-4", "x", "y"}),
        ({"denied": ["x", "tents-4"]}, {"boots-0", "boots-6", "y"}),
        ({"allowed": ["x", "tents-4"]}, {"tents-4", "x"}),
        ({"where": "category=boots"}, {"boots-0", "boots-6"}),
        ({"exclude_seen": True}, {"boots-6", "tents-4", "x", "y"}),
        ({"cap": {"category": 1}, "exclude_seen": True}, {"boots-6", "tents-4", "x", "y"}),
    ],
)
def test_filters_apply_to_known_and_unknown_ids(catalog_model, options, expected_ids):
    results = catalog_model.rank_candidates(
        ["boots-0"], ["x", "boots-0", "tents-4", "boots-6", "y"], **options
    )
    assert set(get_ids(results)) == expected_ids


def test_model_that_excludes_seen_items_lists_them_after_the_other_known_ones(catalog_model):
    candidates = ["x", "boots-0", "tents-4", "boots-6"]
    results = replace(catalog_model, exclude_seen=True).rank_candidates(["boots-0"], candidates)
    assert get_ids(results) == ["boots-6", "tents-4", "boots-0", "x"]
    assert get_ids(catalog_model.rank_candidates(["boots-0"], candidates))[2] == "tents-4"


def test_a_batch_converts_to_a_table_with_its_unknown_ids(catalog_model):
    lists = catalog_model.rank_candidates_batch([["boots-0"]] * 3, [["absent", "socks-1"], [], ["boots-0"]])
    table = lists.to_arrow()
    assert table.schema == catalog_model.recommend([["boots-0"]]).to_arrow().schema
    assert table.select(["query", "rank", "item", "source"]).to_pydict() == {
        "query": [0, 0, 2],
        "rank": [1, 2, 1],
        "item": ["socks-1", "absent", "boots-0"],
        "source": ["learned", "unknown", "learned"],
    }
    assert table["score"].to_pylist() == [result.score for results in lists for result in results]
    assert table["label"].to_pylist() == catalog_model.labels(["socks-1", "absent", "boots-0"])
