"""What `tune` maximizes, and when a trial replaces the defaults."""

import numpy as np
import pytest
from synthetic_sessions import generate_topic_sessions

from trailvec.data.corpus_encoding import encode_sessions
from trailvec.evaluation import holdout, tuning
from trailvec.settings import parse_settings

SETTINGS = parse_settings({"task": "next", "dim": 16, "epochs": 2, "threads": 1, "max_cases": 500})


@pytest.mark.usefixtures("few_ranker_cases")
def test_objective_scores_the_deployed_ranker_on_sessions_that_it_was_not_fitted_on(monkeypatch):
    calls = {}
    fit_rankers, compute_target_ranks = holdout.fit_rankers, holdout.compute_target_ranks

    def record_fit(validation, *arguments):
        calls["fitted_sessions"] = set(validation.cases.session_indices)
        calls["rankers"] = fit_rankers(validation, *arguments)
        return calls["rankers"]

    def record_scoring(model, list_type, ranker, corpus, cases, thread_count):
        calls["scored_ranker"], calls["scored_sessions"] = ranker, set(cases.session_indices)
        return compute_target_ranks(model, list_type, ranker, corpus, cases, thread_count)

    monkeypatch.setattr(holdout, "fit_rankers", record_fit)
    monkeypatch.setattr(holdout, "compute_target_ranks", record_scoring)
    scores = holdout.score_deployed_lists(encode_sessions(generate_topic_sessions()), SETTINGS)
    assert calls["scored_ranker"] is calls["rankers"].deployed
    assert calls["fitted_sessions"].isdisjoint(calls["scored_sessions"])
    assert len(scores) == len(calls["scored_sessions"])
    assert 0 < scores.sum() < 1


@pytest.mark.usefixtures("counted_seconds")
@pytest.mark.parametrize(("extra_hit_count", "keeps_defaults"), [(3, True), (80, False)])
def test_defaults_are_replaced_only_by_a_significant_gain(extra_hit_count, keeps_defaults, monkeypatch):
    sessions, trials = np.arange(1000), []
    default_scores = (sessions < 200) / 1000
    trial_scores = ((sessions >= 100) & (sessions < 300 + extra_hit_count)) / 1000
    monkeypatch.setattr(tuning, "score_deployed_lists", lambda *_: default_scores)
    best = tuning.tune_settings(
        None, SETTINGS, 20, trials.append, run_trials=lambda batch: [trial_scores] * len(batch)
    )
    assert any(not trial.pruned and trial.value > trials[0].value for trial in trials)
    assert (best.model_dump(include=set(tuning.SEARCH_SPACE)) == trials[0].params) == keeps_defaults


@pytest.mark.usefixtures("counted_seconds")
def test_tuning_improves_a_poor_default_and_keeps_explicit_settings(monkeypatch):
    # A real ranker makes up for untrained vectors with counts, so this objective depends on them directly.
    def score_by_learning_rate(_, settings):
        return (np.arange(1000) < 100 + 1000 * settings.learning_rate) / 1000

    monkeypatch.setattr(tuning, "score_deployed_lists", score_by_learning_rate)
    explicit_settings = parse_settings({"dim": 16, "epochs": 4, "radius": 2, "subsample": 0})
    settings, trials = explicit_settings.model_copy(update={"learning_rate": 1e-6}), []
    settings.model_fields_set.discard("learning_rate")
    best = tuning.tune_settings(None, settings, 22, trials.append)
    assert {trial.params["dim"] for trial in trials} == {16}
    best_trial = max((trial for trial in trials if not trial.pruned), key=lambda trial: trial.value)
    assert best_trial.value > 1.2 * trials[0].value
    assert best.learning_rate == best_trial.params["learning_rate"]
