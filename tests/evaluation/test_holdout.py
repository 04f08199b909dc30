"""The time split, the holdout evaluation, and the refit that follows it."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic_sessions import build_timed_corpus, generate_chain_sessions, generate_topic_sessions

import trailvec
from trailvec.data.corpus import Corpus
from trailvec.data.corpus_encoding import encode_sessions
from trailvec.evaluation import (
    evaluate_models,
    plan_training_phases,
    render_evaluation,
    run_holdout_evaluation,
)
from trailvec.evaluation.metrics import HIT_RATE
from trailvec.evaluation.splits import find_split_boundaries, get_list_types, sample_period_cases
from trailvec.pipeline.fitting import refit_model
from trailvec.pipeline.task_selection import select_task
from trailvec.ranking.config import build_vector_rankers
from trailvec.settings import parse_settings
from trailvec.training import plan_pairs, train_model, write_pairs
from trailvec.training.schedule import TrainingPhase

pytestmark = pytest.mark.usefixtures("few_ranker_cases")

SETTINGS = parse_settings({"dim": 16, "epochs": 5, "max_cases": 200})
RECOMMEND, _ = get_list_types(SETTINGS)


def decode_cases(cases, corpus):
    """Return each case's query and target as item ids."""
    item_ids, items = np.array(corpus.vocabulary["item"]), cases.queries.items
    return np.split(item_ids[items.values], items.offsets[1:-1]), item_ids[cases.targets]


def get_array_bytes(model):
    return {name: array.tobytes() for name, array in model.arrays.items()}


def count_written_pairs(corpus, settings, plan, directory):
    write_pairs(corpus, settings, plan, directory / "pairs.parquet")
    return pq.read_metadata(directory / "pairs.parquet").num_rows


def test_session_across_the_boundary_trains_on_its_start_and_tests_on_the_rest():
    corpus = build_timed_corpus([list("abcd"), list("ef")], gap=25, step=10)
    queries, targets = decode_cases(sample_period_cases(corpus, SETTINGS, RECOMMEND, since=15), corpus)
    assert sorted(zip(map("".join, queries), targets, strict=True)) == [("ab", "c"), ("abc", "d"), ("e", "f")]
    assert train_model(corpus, SETTINGS, phase=TrainingPhase(until=15)).items == ["a", "b"]


def test_log_with_few_distinct_dates_is_split_by_day():
    corpus = build_timed_corpus(generate_topic_sessions(), gap=1, step=0)
    corpus = replace(corpus, times=corpus.times // 750)
    assert find_split_boundaries(corpus, SETTINGS) == (2, 3)
    assert run_holdout_evaluation(corpus, SETTINGS).report.evaluated


@pytest.mark.parametrize("task", ["similar", "together", "next"])
def test_events_after_a_boundary_do_not_leak_into_training(task):
    sessions, settings = generate_topic_sessions(), SETTINGS.with_changes(task=task)
    corpus = build_timed_corpus(sessions, gap=10, step=7)
    validation_start, test_start = find_split_boundaries(corpus, settings)

    def replace_items_since(boundary):
        altered_sessions = [
            [
                item
                if 10 * session_index + 7 * position < boundary
                else f"!{(session_index + position) % 99}"
                for position, item in enumerate(session)
            ]
            for session_index, session in enumerate(sessions)
        ]
        return build_timed_corpus(altered_sessions, gap=10, step=7)

    original = run_holdout_evaluation(corpus, settings)
    altered = run_holdout_evaluation(replace_items_since(test_start), settings)
    assert (altered.model.digest(), altered.rankers) == (original.model.digest(), original.rankers)
    assert original.rankers["recommend"].deployed.sources
    assert altered.report.metrics[HIT_RATE] < 0.05 < 0.8 < original.report.metrics[HIT_RATE]
    phase = TrainingPhase(until=validation_start)
    model = train_model(replace_items_since(validation_start), settings, phase=phase)
    assert model.digest() == original.model.digest()
    assert get_array_bytes(model) == get_array_bytes(original.model)


def test_refit_learns_items_of_the_test_period():
    sessions = [*generate_topic_sessions(1000, topics=20), *[["late-1", "late-2"] * 2] * 10]
    model = trailvec.fit(sessions, dim=16, score="context")
    report = model.record["evaluation"]
    assert model.similar("late-1", 1)[0][0] == "late-2"
    assert {rankers.vectors.base.score for rankers in model.rankers.values()} == {"context"}
    assert report["unseen_targets"] * report["cases"] == pytest.approx(30)
    assert set(report["rankers"]) == {"model", "vectors", "popularity", "recent_popularity", "covisitation"}
    assert report["differences"]["popularity"]["low"] > 0.5
    assert report["verdict"] in render_evaluation(model.metadata.evaluation)


def test_evaluation_scores_what_recommend_returns():
    corpus, settings = encode_sessions(generate_topic_sessions(size=60)), SETTINGS.with_changes(max_cases=300)
    holdout = run_holdout_evaluation(corpus, settings)
    cases = sample_period_cases(corpus, settings, RECOMMEND, holdout.report.test_start)
    queries, targets = decode_cases(cases, corpus)
    for ranker_name, blend in (("model", True), ("vectors", False)):
        lists = holdout.model.recommend(queries, blend=blend)
        hits = [target in dict(results) for target, results in zip(targets, lists, strict=True)]
        assert (len(hits), np.mean(hits)) == (300, holdout.report.rankers[ranker_name][HIT_RATE])


def test_verdict_reports_that_constant_vectors_lose():
    corpus = encode_sessions(generate_chain_sessions())
    holdout = run_holdout_evaluation(corpus, SETTINGS)
    ones, baselines = np.ones_like(holdout.model.input_vectors), holdout.rankers["recommend"].baselines
    rankers = {
        name: ranker_set.model_copy(update={"baselines": baselines})
        for name, ranker_set in build_vector_rankers().items()
    }
    broken_model = replace(holdout.model, input_vectors=ones, context_vectors=ones, rankers=rankers)
    models = {"broken": broken_model, "valid": holdout.model}
    report = evaluate_models(models, corpus, holdout.report.test_start, SETTINGS)
    assert report.rankers["broken"][HIT_RATE] < 0.1
    assert report.vector_differences["valid"].high < 0
    assert "Broken loses to the best baseline, co-visitation" in report.verdict
    assert "no better than popularity" in report.verdict


def test_covisitation_counts_are_weighted_by_distance_and_direction():
    model = train_model(encode_sessions([list("abcd"), list("xa")]), SETTINGS)
    item_index = model.items.index("b")
    start, stop = model.arrays["covisits_offsets"][item_index : item_index + 2]
    neighbours, shares, follows, precedes, skips = (
        model.arrays[f"covisits_{name}"][start:stop].tolist()
        for name in ("items", "shares", "follows", "precedes", "skips")
    )
    weights = np.array([1, 2**-0.5, 0.6])
    assert [model.items[index] for index in neighbours] == ["c", "d", "a"]
    assert shares == pytest.approx(weights / weights.sum())
    assert (follows, skips, precedes) == ([1, 0, 0], [0, 1, 0], [0, 0, 1])


def test_large_log_divides_its_epochs_between_holdout_model_and_refit(tmp_path):
    corpus = encode_sessions([*generate_topic_sessions(8400), *[["late-1", "late-2"] * 2] * 30])
    settings = SETTINGS.with_changes(dim=8, max_cases=200, task="similar")
    plan = plan_pairs(corpus, settings, plan_training_phases(corpus, settings))
    holdout = run_holdout_evaluation(corpus, settings)
    model = refit_model(corpus, settings, holdout, plan=plan)
    assert (len(holdout.model.metadata.loss), len(model.metadata.loss)) == (3, 5)
    assert model.metadata.loss[3] < 0.8 * model.metadata.loss[0]
    assert model.similar("late-1", 1, blend=False)[0].item == "late-2"
    assert count_written_pairs(corpus, settings, plan, tmp_path) == sum(model.metadata.pairs)
    with pytest.raises(trailvec.TrainingError, match="where its plan has 7"):
        refit_model(corpus, settings, holdout, plan=plan.model_copy(update={"first_epoch_pairs": 7}))


def test_refit_by_update_follows_its_plan_and_keeps_every_item(tmp_path):
    early_sessions, late_sessions = [["early-1", "early-2"]] * 2, [["late-1", "late-2"]] * 30
    corpus = encode_sessions([*early_sessions, *generate_topic_sessions(30_000), *late_sessions])
    settings = SETTINGS.with_changes(dim=32, max_cases=200, task="similar", refit="update")
    plan = plan_pairs(corpus, settings, plan_training_phases(corpus, settings))
    model = refit_model(corpus, settings, run_holdout_evaluation(corpus, settings), plan=plan)
    assert model.metadata.pairs[-1] < 0.8 * model.metadata.pairs[0]
    assert sorted(model.items) == corpus.vocabulary["item"].to_pylist()
    assert model.similar("late-1", 1, blend=False)[0].item == "late-2"
    assert count_written_pairs(corpus, settings, plan, tmp_path) == sum(model.metadata.pairs)


def test_large_log_is_refitted_by_update_unless_overridden_or_sessions_span_the_split():
    positions = np.arange(5_000_000)
    vocabulary = pa.table({"item": ["a", "b"], "count": [len(positions) // 2] * 2})
    corpus = Corpus(
        vocabulary, positions.astype(np.int32) % 2, np.arange(0, len(positions) + 1, 10), positions
    )

    def resolve_settings(corpus, **overrides):
        settings, _ = select_task(corpus, parse_settings({"task": "similar"} | overrides))
        return settings

    def get_new_fraction(corpus, **overrides):
        return plan_training_phases(corpus, resolve_settings(corpus, **overrides))[-1].new_fraction

    assert get_new_fraction(corpus) == pytest.approx(0.1, abs=0.001)
    assert get_new_fraction(corpus, epochs=20) is None
    assert get_new_fraction(corpus, refit="continue") is None
    assert get_new_fraction(replace(corpus, times=positions % 10 * len(positions) + positions)) is None
    assert resolve_settings(corpus, epochs=20).early_stopping is None
    assert resolve_settings(corpus, refit="continue").early_stopping is True
    assert resolve_settings(corpus, early_stopping=False).early_stopping is False
