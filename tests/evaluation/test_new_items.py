"""Where most targets repeat an item of the query, the lists of new items decide."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from deployment import Deployment, train_version
from synthetic_sessions import generate_chain_sessions

from trailvec.evaluation.metrics import HIT_RATE
from trailvec.evaluation.splits import get_list_types, sample_period_cases
from trailvec.evaluation.validation import ValidationSet
from trailvec.ranking.config import BaseScorerConfig, RankerConfig
from trailvec.report.summaries import summarize_quality
from trailvec.settings import parse_settings

SETTINGS = {"task": "similar", "dim": 16, "epochs": 3, "max_cases": 1000, "threads": 1}
REPEAT_COUNT = 15
REPEATS_ONLY_RANKER = RankerConfig(
    base=BaseScorerConfig(score=None, popularity=1e-3),
    sources={"seen": 20},
    weights={"base": 1, "seen_recently": 100},
    coverage=1,
)


@pytest.fixture(scope="module")
def version():
    """A version of a log in which 28 of each session's 29 targets are repeats."""
    start = datetime(2025, 3, 1, tzinfo=UTC)
    rows = [
        (f"u{user}", item, start + timedelta(minutes=10 * user, seconds=20 * step))
        for user, session in enumerate(generate_chain_sessions(count=2000, topics=15))
        for step, item in enumerate(session[:1] * REPEAT_COUNT + session[1:2] * REPEAT_COUNT)
    ]
    frame = pl.DataFrame(rows, ["user", "item", "time"], orient="row")
    return train_version(frame, parse_settings(SETTINGS | {"holdout": 0.1}))


def deploy_ranker(model, ranker):
    ranker_set = model.rankers["recommend"].model_copy(update={"deployed": ranker})
    return replace(model, rankers={**model.rankers, "recommend": ranker_set})


def test_verdict_and_report_lead_with_new_items(version):
    report = version.model.metadata.report
    hit_rate = report.new_to_user.rankers["model"][HIT_RATE]
    assert report.new_to_user.slices["repeat"] == 0
    assert report.metrics[f"new_to_user.{HIT_RATE}"] == hit_rate
    first_sentence, *_ = report.verdict.split(" test cases.")
    assert first_sentence.startswith("On items new to the user, the model")
    assert f"HR@20 {hit_rate:.1%}" in first_sentence
    assert f"of which {report.repeat_fraction:.0%} repeat an item" in report.verdict
    assert f"On {report.new_to_user.cases:,} held-out cases" in summarize_quality(report).detail


def test_new_items_weigh_as_much_as_all_cases_in_the_choice_of_ranker(version):
    settings, model = parse_settings(SETTINGS), version.holdout_model
    list_type, _ = get_list_types(settings)
    cases = sample_period_cases(version.corpus, settings, list_type, model.metadata.trained_until)
    validation = ValidationSet.from_cases(model, list_type, version.corpus, cases, thread_count=1)
    rankers = [model.rankers["recommend"].deployed, REPEATS_ONLY_RANKER]
    deployed_gains, repeats_only_gains = validation.score_rankers(rankers)
    assert repeats_only_gains.sum() < 0.7 * deployed_gains.sum()


def test_gate_rejects_a_ranker_that_loses_only_on_new_items(version):
    candidate = replace(
        version,
        model=deploy_ranker(version.model, REPEATS_ONLY_RANKER),
        holdout_model=deploy_ranker(version.holdout_model, REPEATS_ONLY_RANKER),
    )
    deployment = Deployment(SETTINGS | {"max_cases": 2000}, [replace(version, number=1)], version_count=1)
    decision = deployment.submit_candidate(candidate)
    assert decision.status == "rejected"
    assert "on items new to the user" in decision.reasons[0]
