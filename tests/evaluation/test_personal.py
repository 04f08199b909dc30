"""The task `personal`: its cases, its ranker, and the lists for a user's history."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import synthetic_histories
from synthetic_histories import SMALL, generate_histories
from synthetic_models import get_ids

import trailvec
from trailvec.data.corpus_encoding import encode_events
from trailvec.data.ordering import order_for_evaluation
from trailvec.data.session_input import parse_histories
from trailvec.evaluation.metrics import NDCG_AT_10
from trailvec.evaluation.splits import find_split_boundaries, get_list_types, sample_period_cases
from trailvec.registry.pyfunc import Predictor
from trailvec.settings import parse_settings

SETTINGS = parse_settings(SMALL)


@pytest.fixture(scope="module")
def model():
    return trailvec.fit(generate_histories(), **SMALL)


def add_times(histories):
    """Return `histories` with each item as an event at its order's time."""
    order_times = {row["order_id"]: row["time"] for row in synthetic_histories.to_log_rows(histories)}
    return [
        [
            [{"item": item, "time": order_times[f"{user}-{number}"]} for item in basket]
            for number, basket in enumerate(baskets)
        ]
        for user, baskets in enumerate(histories)
    ]


def test_report_shows_gains_over_the_baselines_on_all_and_on_new_items(model):
    report = model.metadata.report
    assert report.best_baseline == "buy_again"
    assert report.differences["buy_again"].low > 0
    assert report.differences["buy_again"].metric == NDCG_AT_10
    assert report.new_to_user.differences["recent_popularity"].low > 0
    assert report.metrics["new_to_user.ndcg_at_10"] == report.new_to_user.rankers["model"][NDCG_AT_10]
    assert "buying again" in report.verdict
    assert "new to the user" in report.verdict


def test_scores_follow_repeat_cycles_and_new_items_match_the_users_group(model):
    history = [["t3-1", "t3-2", "milk"], ["t3-1", "t3-5", "bread"], ["t3-1", "t3-7", "milk", "kettle-0"]]
    (scores,) = map(dict, model.recommend([history], 200))
    assert scores["t3-1"] > 0.8
    assert scores["bread"] > 0.6 > 0.3 > scores["milk"]
    assert scores["kettle-0"] < 0.1
    new_items = get_ids(model.recommend([history], 8, exclude_seen=True)[0])
    assert sum(item.startswith("t3-") for item in new_items) >= 6
    assert "t3-1" not in new_items


def test_list_is_independent_of_its_batch_and_of_the_order_within_a_session(model, tmp_path):
    histories = generate_histories(20, seed=1)
    model.save(tmp_path / "model")
    batch_lists = trailvec.load(tmp_path / "model").recommend(histories, 10)
    for history, expected in zip(histories, batch_lists, strict=True):
        (results,) = model.recommend([[basket[::-1] for basket in history]], 10)
        assert get_ids(results) == get_ids(expected)
        assert dict(results) == pytest.approx(dict(expected), rel=1e-4)


def test_supplied_candidates_are_ranked_for_a_history(model):
    history = generate_histories()[0]
    (recommended,) = model.recommend([history], 3)
    unrelated_ids = [item for item in model.items[-20:] if item not in get_ids(recommended)]
    results = model.rank_candidates(history, [*unrelated_ids, *get_ids(recommended)])
    assert results[0].item in get_ids(recommended)
    assert len(results) == len(unrelated_ids) + 3
    assert model.metadata.report.rank.differences["popularity"].difference > 0


def test_user_without_history_gets_the_labelled_fallback(model):
    lists = model.recommend([[], [[]], [["never-seen"]], [["t1-1"], []], ["t1-1"]], 3)
    sources = [{result.source for result in results} for results in lists]
    assert sources == [{"fallback"}] * 3 + [{"learned"}] * 2
    assert lists[3] == lists[4]
    assert {"milk", "bread"} < set(get_ids(lists[0]))


def test_pyfunc_accepts_one_session_id_per_item(model):
    request = {"items": [["t1-1", "milk", "t1-1", "bread"]], "sessions": [["x", "x", "a", "a"]]}
    response = Predictor(model).predict(pd.DataFrame(request), {"mode": "recommend", "k": 5})
    (expected,) = model.recommend([[["t1-1", "milk"], ["t1-1", "bread"]]], 5)
    assert list(zip(response["items"][0], response["scores"][0], strict=True)) == expected


@pytest.mark.parametrize("has_times", [False, True])
def test_target_session_is_excluded_from_training_and_from_its_query(has_times):
    histories = generate_histories(120)
    corpus = encode_events(parse_histories(add_times(histories) if has_times else histories))
    corpus = order_for_evaluation(corpus, SETTINGS.resolved_task, 0)
    item_ids = np.array(corpus.vocabulary["item"])
    validation_start, test_start = find_split_boundaries(corpus, SETTINGS)
    is_training_session = corpus.find_session_stops(validation_start) > corpus.offsets[:-1]
    baskets = [set(item_ids[items]) for items in np.split(corpus.tokens, corpus.offsets[1:-1])]
    evaluated_users = set()
    for since, until in ((validation_start, test_start), (test_start, None)):
        cases = sample_period_cases(corpus, SETTINGS, get_list_types(SETTINGS)[0], since, until)
        for query_index in range(len(cases.queries)):
            query_cases = cases.filter_cases(cases.shared_query_indices == query_index)
            (session,) = set(np.searchsorted(corpus.offsets, query_cases.target_positions, "right") - 1)
            user = corpus.users[session]
            earlier_sessions = np.flatnonzero(corpus.users[:session] == user)
            assert not is_training_session[session]
            assert set(item_ids[query_cases.targets]) == baskets[session]
            assert len(query_cases.queries.items.values) == sum(
                len(baskets[index]) for index in earlier_sessions
            )
            assert query_cases.weights.sum() == pytest.approx(1)
            if not has_times:
                assert baskets[session] == set(histories[user][-1])
            evaluated_users.add(user)
    if has_times:
        assert len(evaluated_users) > 60
        assert corpus.times[corpus.offsets[:-1][is_training_session]].max() < validation_start < test_start
    else:
        assert len(evaluated_users) == 120


def test_single_item_orders_with_times_and_a_target_are_learned():
    """Each user views an advert before every purchase of their one favourite item."""
    rng = np.random.default_rng(0)
    histories = [
        [
            [{"item": item, "event": event_type, "time": 1.7e9 + 86_400 * day + 3600 * hour}]
            for day in np.sort(rng.choice(60, 5, replace=False)).tolist()
            for hour, (item, event_type) in enumerate([("advert", "view"), (f"pet-{user % 40}", "purchase")])
        ]
        for user in range(400)
    ]
    model = trailvec.fit(histories, target="purchase", **SMALL)
    assert model.metadata.report.rankers["buy_again"][NDCG_AT_10] > 0.95
    lists = model.recommend([history[:-1] for history in histories[:2]], 1)
    assert list(map(get_ids, lists)) == [["pet-0"], ["pet-1"]]


def test_catalog_provides_filters_and_new_items(tmp_path):
    groups, suffixes = range(synthetic_histories.SEGMENT_COUNT), (*range(15), "new")
    items = [f"t{group}-{suffix}" for group in groups for suffix in suffixes]
    catalog = pd.DataFrame({"item": items, "shelf": [item[:2] for item in items]})
    catalog.to_csv(tmp_path / "items.csv", index=False)
    model = trailvec.fit(generate_histories(), catalog=str(tmp_path / "items.csv"), **SMALL)
    (results,) = model.recommend([[["t3-1", "t3-2"], ["t3-1", "t3-new"]]], 20, where={"shelf": "t3"})
    assert len(results) == 16
    assert results[0].item == "t3-1"
    assert all(0 < score < 1 for _, score in results)
    assert [result.item for result in results if result.source == "inferred"] == ["t3-new"]


def test_unevaluated_model_ranks_by_repeat_purchases():
    model = trailvec.fit(generate_histories(10), **SMALL)
    assert not model.metadata.report.evaluated
    assert get_ids(model.recommend([[["milk", "bread"], ["milk"]]], 2)[0]) == ["milk", "bread"]


def test_model_is_identical_on_any_thread_count(model):
    other = trailvec.fit(generate_histories(), **SMALL | {"threads": 2})
    assert other.rankers == model.rankers
    assert other.arrays
    assert other.arrays.keys() == model.arrays.keys()
    assert all(np.array_equal(array, model.arrays[name]) for name, array in other.arrays.items())


def test_sessions_without_user_histories_are_rejected():
    with pytest.raises(trailvec.DataError, match="no user has two sessions"):
        trailvec.fit([["a", "b"], ["b", "c"]], **SMALL)
    with pytest.raises(trailvec.DataError, match="Each session"):
        trailvec.fit([[["a", "b"], "c"]], **SMALL)
    corpus = replace(encode_events(parse_histories([[["a"], ["b"]]])), users=None)
    with pytest.raises(trailvec.DataError, match="--user"):
        order_for_evaluation(corpus, SETTINGS.resolved_task, 0)
