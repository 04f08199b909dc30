"""Which cases the gate scores each version on, and how it treats a candidate on the same events."""

from dataclasses import replace

import numpy as np
import pytest
from commands import get_day
from deployment import Deployment, train_version

from trailvec.data.id_map import IdList
from trailvec.gate.comparisons import CaseScorer
from trailvec.gate.versions import get_test_start
from trailvec.ingest.timestamps import to_microseconds
from trailvec.model.finalization import finalize_model
from trailvec.model.metadata import UpdateRecord
from trailvec.settings import parse_settings

SETTINGS = {"task": "next", "dim": 16, "epochs": 3, "holdout": 0.05, "max_cases": 2000, "threads": 1}


@pytest.fixture(scope="module")
def older_version(training_rows):
    return replace(train_version(training_rows, parse_settings(SETTINGS | {"cutoff": get_day(14)})), number=1)


@pytest.fixture(scope="module")
def newer_version(training_rows):
    return train_version(training_rows, parse_settings(SETTINGS))


def run_gate(candidate, *references, **overrides):
    return Deployment(SETTINGS, list(references), version_count=2).submit_candidate(candidate, **overrides)


def mark_as_update(version, holdout_model=None):
    metadata = version.model.metadata.with_changes(update=UpdateRecord(since=0, retrained_until=0, steps=1))
    return replace(version, model=replace(version.model, metadata=metadata), holdout_model=holdout_model)


def add_noise_to_holdout_vectors(version, fraction):
    """Return `version` with noise in place of `fraction` of its holdout model's vectors."""
    model, rng = version.holdout_model, np.random.default_rng(0)
    vectors = np.array(model.input_vectors)
    is_replaced = rng.random(len(vectors)) < fraction
    vectors[is_replaced] = rng.normal(size=vectors.shape)[is_replaced] / 4
    return replace(version, holdout_model=replace(model, input_vectors=vectors, context_vectors=vectors))


@pytest.mark.parametrize("candidate_type", ["trained", "updated", "unevaluated"])
@pytest.mark.parametrize("reference_type", ["trained", "updated", "updated, root pruned"])
def test_only_the_final_candidate_is_scored_on_its_training_events(
    older_version, newer_version, candidate_type, reference_type, monkeypatch
):
    reference = {
        "trained": older_version,
        "updated": mark_as_update(older_version, older_version.holdout_model),
        "updated, root pruned": mark_as_update(older_version),
    }[reference_type]
    candidate = {
        "trained": newer_version,
        "updated": mark_as_update(newer_version),
        "unevaluated": replace(newer_version, holdout_model=None),
    }[candidate_type]
    first_case_times, rank_targets = [], CaseScorer.rank_targets

    def record_first_case(scorer, model, ranker):
        if model.metadata is not candidate.model.metadata:  # The gate ranks with copies.
            first_case_times.append((model, scorer.corpus.times[scorer.cases.target_positions].min()))
        return rank_targets(scorer, model, ranker)

    monkeypatch.setattr(CaseScorer, "rank_targets", record_first_case)
    decision = run_gate(candidate, reference, max_cases=200)
    assert (decision.status, decision.skipped_checks) == ("promoted", ())
    assert first_case_times
    for model, time in first_case_times:
        if model.metadata is reference.model.metadata:
            assert time > to_microseconds(reference.ingestion_report.span[1])
        else:
            assert time >= get_test_start(model)
    has_holdout_models = candidate.holdout_model is not None and reference.holdout_model is not None
    assert ("gate_difference" in decision.metrics) == has_holdout_models


def test_update_defers_the_best_recent_version_to_the_next_training(older_version, newer_version):
    decision = run_gate(
        mark_as_update(newer_version), replace(older_version, number=2), older_version, max_cases=200
    )
    assert (decision.status, decision.audit.best) == ("promoted", 1)


def test_gate_tolerance_covers_a_significant_loss_only_with_new_data(older_version, newer_version):
    worse_version = add_noise_to_holdout_vectors(newer_version, 0.3)
    assert run_gate(worse_version, older_version, gate_tolerance=0.9).status == "promoted"
    (reason,) = run_gate(worse_version, replace(newer_version, number=1), gate_tolerance=0.9).reasons
    assert "significantly worse on the same events" in reason
    assert run_gate(newer_version, replace(worse_version, number=1)).status == "promoted"


def test_another_seed_passes_on_the_same_events(training_rows, newer_version):
    candidate = train_version(training_rows, parse_settings(SETTINGS | {"seed": 7}))
    assert run_gate(candidate, replace(newer_version, number=1)).reasons == ()


def test_stricter_rules_pass_on_the_same_events(newer_version):
    settings = parse_settings(SETTINGS | {"min_events": 8})
    denied = IdList(tuple(newer_version.model.items[:5]))
    candidate = replace(
        newer_version,
        model=finalize_model(newer_version.model, settings, None, denied),
        holdout_model=finalize_model(newer_version.holdout_model, settings, None, denied),
    )
    assert run_gate(candidate, replace(newer_version, number=1)).reasons == ()
