"""Each run selects the half-life of recent best sellers, and evaluates `trending` and `rank`."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_sessions import build_timed_corpus, get_topic

from trailvec.evaluation import render_evaluation, run_holdout_evaluation
from trailvec.evaluation.metrics import HIT_RATE, MRR
from trailvec.evaluation.page_lists import add_page_list_reports
from trailvec.evaluation.trending import select_trending_sales, with_trending_sales
from trailvec.model import Model
from trailvec.settings import Settings
from trailvec.training import train_model

SETTINGS = Settings(task="similar", dim=16, epochs=3, threads=1, holdout=0.02, max_cases=300)
SESSION_COUNT = 3000


@pytest.fixture(scope="module")
def corpus():
    """Sessions within one of 20 topics. Topics 0 and 1 sell best, until 2 and 3 do in the last 15%."""
    rng = np.random.default_rng(0)
    sessions = []
    for index in range(SESSION_COUNT):
        best_topics = (0, 1) if index < 0.85 * SESSION_COUNT else (2, 3)
        topic = rng.choice(best_topics) if rng.random() < 0.5 else rng.integers(20)
        sessions.append([f"{topic}-{number}" for number in rng.choice(10, 3, replace=False)])
    return build_timed_corpus(sessions, gap=60_000_000, step=1_000_000)


@pytest.fixture(scope="module")
def holdout(corpus):
    return run_holdout_evaluation(corpus, SETTINGS)


def test_validation_selects_the_half_life_that_follows_the_change(holdout, corpus, tmp_path):
    report, arrays = holdout.report, holdout.model.arrays
    period = report.validation_start, report.test_start
    stale_sales = arrays["sales_ever"]
    for name in ("sales_short", "sales_long"):
        changed_arrays = {"sales_short": stale_sales, "sales_medium": stale_sales, "sales_long": stale_sales}
        model = replace(holdout.model, arrays=arrays | changed_arrays | {name: 100 * arrays["sales_short"]})
        assert select_trending_sales(model, corpus, SETTINGS, period) == name

    assert holdout.rankers["recommend"].trending_sales == "sales_short"
    holdout.model.save(tmp_path / "model")
    assert {get_topic(result.item) for result in Model.open(tmp_path / "model").get_trending(10)} <= {
        "2",
        "3",
    }


def test_default_half_life_remains_without_evidence(holdout, corpus):
    empty_period = holdout.report.test_start, holdout.report.test_start
    assert select_trending_sales(holdout.model, corpus, SETTINGS, empty_period) == "sales_medium"


def test_trending_beats_all_time_best_sellers(holdout, corpus):
    test_items = corpus.vocabulary["item"].take(corpus.tokens[corpus.times >= holdout.report.test_start])
    listed_ids = [result.item for result in holdout.model.recommend([[]])[0]]
    metrics = holdout.report.metrics
    assert metrics[f"trending.{HIT_RATE}"] == pytest.approx(
        np.isin(test_items.to_pylist(), listed_ids).mean()
    )
    assert metrics[f"trending.popularity.{HIT_RATE}"] < 0.15 < metrics["trending.lead_over_popularity.low"]


def test_reranking_beats_the_order_by_popularity(holdout):
    metrics = holdout.report.metrics
    assert (
        metrics[f"rank.{MRR}"] > metrics[f"rank.recent_popularity.{MRR}"] > metrics[f"rank.popularity.{MRR}"]
    )
    assert metrics["rank.lead_over_popularity.low"] > 0.1
    assert "Re-ranking 100 candidates: MRR@20" in render_evaluation(holdout.report)


def test_verdict_names_a_list_only_if_it_loses(holdout, corpus):
    assert "Recent best sellers" not in holdout.report.verdict
    arrays = holdout.model.arrays
    model = replace(
        holdout.model, arrays=arrays | {"sales_ever": arrays["sales_short"], "stale": arrays["sales_ever"]}
    )
    model = with_trending_sales(model, "stale")
    report = add_page_list_reports(holdout.report, model, corpus, SETTINGS, holdout.report.test_start)
    assert "for all-time best sellers (-" in report.verdict


def test_reason_names_the_item_that_shares_sessions(corpus):
    results = train_model(corpus, SETTINGS).rank_candidates(
        ["0-1", "1-1"], ["0-2", "1-2", "7-2"], reasons=True
    )
    reasons = {result.item: result.reason for result in results}
    assert reasons["0-2"] == {"type": "together", "item": "0-1"}
    assert reasons["1-2"] == {"type": "together", "item": "1-1"}
    assert reasons["7-2"]["type"] == "weak"
