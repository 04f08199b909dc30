"""The gate's checks of a trained model's health and ranking. No server runs."""

from dataclasses import replace

import damage
import numpy as np
import polars as pl
import pytest
from deployment import Deployment
from synthetic_models import with_metadata

from trailvec.gate.messages import format_result
from trailvec.gate.model_checks import check_model_health
from trailvec.model import Model
from trailvec.ranking.config import build_vector_rankers


def add_noise_to_vectors(version, fraction):
    """Return `version` with noise for the same `fraction` of the items in both of its models."""

    def add_noise_to_model(model):
        vectors, rng = np.array(model.input_vectors), np.random.default_rng(0)
        is_replaced = np.array([int(item[-3:]) * 37 % 100 < 100 * fraction for item in model.items])
        vectors[is_replaced] = rng.normal(size=vectors.shape)[is_replaced] / 4
        return replace(model, input_vectors=vectors, context_vectors=vectors)

    return replace(
        version,
        model=add_noise_to_model(version.model),
        holdout_model=add_noise_to_model(version.holdout_model),
    )


def test_collapsed_vectors_and_rising_loss_fail_the_health_check(unevaluated_deployment):
    model = unevaluated_deployment.references[0].model
    assert list(check_model_health(model)) == []
    (collapse,) = check_model_health(replace(model, input_vectors=np.ones_like(model.input_vectors)))
    assert "same vector" in format_result(collapse)
    (divergence,) = check_model_health(with_metadata(model, loss=[2, 9]))
    assert "loss rose from 2 to 9" in format_result(divergence)


def test_valid_version_passes_with_summary_and_audit(evaluated_deployment, valid_candidate, tmp_path):
    decision = evaluated_deployment.copy_state().submit_candidate(valid_candidate)
    assert (decision.status, decision.skipped_checks) == ("promoted", ())
    assert all(part in decision.summary for part in ("HR@20 is", "version 1's", "10%"))
    audit, model = decision.audit, valid_candidate.model
    assert (audit.lists, audit.champion, len(audit.changed_lists)) == (200, 1, 5)
    replace(model, metadata=model.metadata.with_changes(audit=audit)).save(tmp_path / "model")
    assert Model.open(tmp_path / "model").metadata.audit == audit


def test_small_declines_accumulate_against_the_best_recent_version(evaluated_deployment):
    deployment, first_version = evaluated_deployment.copy_state(), evaluated_deployment.references[0]
    report = first_version.ingestion_report
    for step in range(1, 7):
        # gate_tolerance applies only to new data, so each version's report gains an event.
        new_report = report.model_copy(update={"digest": f"step {step}", "events": report.events + step})
        candidate = replace(
            add_noise_to_vectors(first_version, 0.02 * step), full_ingestion_report=new_report
        )
        decision = deployment.submit_candidate(candidate, gate_tolerance=0.15)
        if decision.failures:
            break
    assert step > 1
    assert decision.reasons[0].startswith("Ranking")
    assert "version 1's" in decision.reasons[0]


def test_broken_final_model_is_rejected_despite_a_valid_holdout_model(evaluated_deployment, valid_candidate):
    broken_model = replace(add_noise_to_vectors(valid_candidate, 1).model, rankers=build_vector_rankers())
    decision = evaluated_deployment.copy_state().submit_candidate(
        replace(valid_candidate, model=broken_model)
    )
    assert "final model" in decision.reasons[0]


def test_untimed_sessions_pass_if_reordered_and_fail_if_reversed(training_rows, evaluated_deployment):
    deployment, rows = Deployment(evaluated_deployment.settings), damage.remove_times(training_rows)
    deployment.run(rows)
    assert deployment.copy_state().run(damage.reorder_sessions(rows)).status == "promoted"
    assert "version 1's own cases" in deployment.run(damage.reverse_within_sessions(rows)).reasons[0]


def test_shuffled_log_fails_the_recorded_hit_rate_without_a_snapshot(
    training_rows, evaluated_deployment, valid_candidate
):
    deployment = replace(
        evaluated_deployment, references=[replace(evaluated_deployment.references[0], corpus=None)]
    )
    decision = deployment.copy_state().submit_candidate(valid_candidate)
    assert decision.status == "promoted"
    assert "not checked: the sessions" in decision.summary
    decision = deployment.run(damage.shuffle_column("item", 0.3)(training_rows), evaluate=False)
    assert decision.reasons[0].startswith("Scrambled log: version 1 has HR@20")


def test_unevaluated_versions_are_compared_by_their_vectors(training_rows, unevaluated_deployment):
    assert "Ranking" in unevaluated_deployment.copy_state().run(training_rows, learning_rate=1e-4).reasons[0]
    assert "not checked: the ranker" in unevaluated_deployment.copy_state().run(training_rows).summary


def test_smaller_vocabulary_is_evaluated_on_the_champions_items(
    training_rows, evaluated_deployment, unevaluated_deployment
):
    decision = evaluated_deployment.copy_state().run(training_rows, min_count=60, evaluate=False)
    assert "version 1's own cases" in decision.reasons[0]
    assert "Coverage" in " ".join(
        unevaluated_deployment.copy_state().run(training_rows, min_count=120).reasons
    )


@pytest.mark.parametrize("is_timed", [True, False])
def test_personal_versions_are_compared_on_histories_and_need_stable_users(
    training_rows, evaluated_deployment, is_timed
):
    rows = training_rows.sort("time").with_columns(session=pl.col("user") + pl.col("time").dt.strftime("-%F"))
    first_item_number = pl.col("item").first().over("session").str.tail(3).cast(int)
    rows = rows.with_columns(user=(first_item_number // 2).cast(str))
    if not is_timed:
        rows = rows.drop("time")
    # On so small a log, the similar items of two valid runs can differ by a fifth.
    overrides = {"task": "personal", "holdout": 0.05, "max_cases": 100, "gate_tolerance": 0.35}
    deployment = Deployment(evaluated_deployment.settings | overrides)
    deployment.run(rows[:-700])
    decision = deployment.copy_state().run(rows)
    assert (decision.reasons, decision.skipped_checks) == ((), ())
    mixed_rows = rows.with_columns(user=(pl.col("session").hash(0) % 200).cast(str))
    assert "users return to their items" in deployment.copy_state().run(mixed_rows, evaluate=False).reasons[0]
    assert "gate_cases" in deployment.run(rows, task="together", evaluate=False).metrics
