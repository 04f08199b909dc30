"""The scores and evidence of `explain`."""

import pytest
import synthetic_models

from trailvec.data.corpus_encoding import encode_sessions
from trailvec.model.explain import explain

FIRST, SECOND, SHARED, DISTANT, FILLER = "boots-0", "boots-6", "socks-1", "tents-4", "lamps-5"


@pytest.mark.parametrize("batch_size", [3, 1000])
def test_evidence_is_counted_from_the_sessions(plain_model, monkeypatch, batch_size):
    monkeypatch.setattr("trailvec.model.explain.EVENT_BATCH_SIZE", batch_size)
    sessions = [[FIRST, SECOND, FIRST], [FIRST, SHARED, FILLER, DISTANT], [DISTANT], [SHARED, SECOND, SHARED]]
    sessions += [[FILLER] * 3] * 3
    model = synthetic_models.with_metadata(plain_model, settings={"radius": 1, "task": "similar"})
    explanation = explain(model, FIRST, SECOND, encode_sessions(sessions))
    # SECOND is 2 of 20 events, and the sessions of FIRST have 1 and 3 other events.
    expected_count = 0.1 + (1 - 0.9**3)
    expected = {"sessions": 7, "with_first": 2, "with_second": 2, "with_both": 1}
    expected |= {"by_chance": expected_count, "lift": 1 / expected_count}
    assert explanation["together"] == pytest.approx(expected)
    expected_context = {"item": SHARED, "label": "Fine socks no. 1", "events_near": [1, 2]}
    assert explanation["shared_contexts"] == [expected_context]


def test_scores_match_those_of_queries(catalog_model):
    explanation = explain(catalog_model, FIRST, SECOND)
    assert explanation["similar"]["value"] == pytest.approx(dict(catalog_model.similar(FIRST, 200))[SECOND])
    assert list(explanation["scores"]) == ["input", "context", "input-context"]
    for score_name, score in explanation["scores"].items():
        expected_score = dict(catalog_model.similar(FIRST, 200, score=score_name))[SECOND]
        assert score == pytest.approx(expected_score, rel=1e-5)


def test_explanation_without_sessions_has_no_counts(catalog_model):
    explanation = explain(catalog_model, FIRST, "boots-new")
    assert explanation["together"] is None
    assert explanation["items"][1]["source"] == "inferred"
    contexts = {(context["item"][:5], context["events_near"]) for context in explanation["shared_contexts"]}
    assert contexts == {("boots", None)}


def test_item_outside_the_sessions_has_no_evidence(catalog_model):
    explanation = explain(catalog_model, FIRST, "boots-new", encode_sessions([[FIRST, SECOND]]))
    assert explanation["together"]["with_both"] == 0
    assert explanation["together"]["lift"] is None
    assert explanation["shared_contexts"] == []
