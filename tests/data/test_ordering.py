"""How `fit` treats the order of events: ties, an order by id, and the task that it selects."""

import numpy as np
import pytest
from synthetic_sessions import generate_topic_sessions

import trailvec
from trailvec import DataError
from trailvec.evaluation.metrics import HIT_RATE

pytestmark = pytest.mark.usefixtures("few_ranker_cases")

SMALL_SETTINGS = {"dim": 8, "epochs": 3}


def generate_baskets(order):
    """Return baskets whose items share one time, in the sequence that `order` returns."""
    baskets = [
        order(sorted(set(basket))) for basket in generate_topic_sessions(1200, topics=10, size=60, length=10)
    ]
    return [
        [{"item": item, "time": 1e9 + 60 * (number // 2)} for item in basket]
        for number, basket in enumerate(baskets)
    ]


def shuffle_items(items):
    return np.random.default_rng(len(items)).permutation(items).tolist()


@pytest.mark.parametrize("task", [None, "similar", "next"])
def test_the_order_of_tied_rows_changes_nothing(task):
    first, second = (
        trailvec.fit(generate_baskets(order), task=task, max_cases=100, **SMALL_SETTINGS)
        for order in (list, shuffle_items)
    )
    assert first.metadata.evaluation.evaluated
    assert (first.metadata.evaluation, first.digest()) == (second.metadata.evaluation, second.digest())
    assert first.metadata.task == (task or "together")
    assert "share their time" in first.metadata.notes[0]


def test_order_by_item_id_is_reported_and_not_learned():
    sessions = [
        sorted(set(session)) for session in generate_topic_sessions(1500, topics=10, size=60, length=10)
    ]
    assert trailvec.fit(sessions, evaluate=False, **SMALL_SETTINGS).metadata.task == "together"
    sorted_model, shuffled_model = (
        trailvec.fit(log, task="next", **SMALL_SETTINGS)
        for log in (sessions, [*map(shuffle_items, sessions)])
    )
    assert "sorted by item id" in sorted_model.metadata.notes[-1]
    assert not shuffled_model.metadata.notes
    hit_rates = [model.metadata.evaluation.metrics[HIT_RATE] for model in (sorted_model, shuffled_model)]
    assert hit_rates[0] == pytest.approx(hit_rates[1], abs=0.05)


def test_clicks_get_similar_and_sets_get_together():
    for sessions, task in (
        (generate_topic_sessions(200), "similar"),
        ([*map(set, generate_topic_sessions(200))], "together"),
    ):
        model = trailvec.fit(sessions, evaluate=False, **SMALL_SETTINGS)
        assert model.metadata.task == task
        assert model.metadata.notes[0].startswith(f"The task is {task}, since")


def test_missing_ids_are_dropped_and_counted():
    model = trailvec.fit([["a", "", "b", "nan"], ["NA", " ", "a"]], **SMALL_SETTINGS)
    assert sorted(model.items) == ["NA", "a", "b"]
    assert model.metadata.notes[-1].startswith("3 entries")
    with pytest.raises(DataError, match="every entry a time"):
        trailvec.fit([["a", {"item": "b", "time": 5}]])
