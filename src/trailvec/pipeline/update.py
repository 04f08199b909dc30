"""The update pipeline: a new version from the champion and the events that it has not seen."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trailvec.data.ordering import select_sessions_since
from trailvec.evaluation.evaluator import evaluate_models
from trailvec.gate.thresholds import MAX_GATE_CASES
from trailvec.gate.versions import parse_ingestion_report
from trailvec.ingest.timestamps import to_microseconds
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport
from trailvec.model.persistence import read_manifest
from trailvec.pipeline.alignment import align_to_champion
from trailvec.pipeline.candidate import TrainedModel, finalize_candidate
from trailvec.pipeline.champion import ChampionLocation, find_champion, run_champion_stage
from trailvec.pipeline.context import RunContext, RunResources
from trailvec.pipeline.fitting import update_model
from trailvec.pipeline.inheritance import inherit_rules
from trailvec.pipeline.release import release_candidate
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.stages import EvaluationOutput, write_stage_model
from trailvec.pipeline.tracking import format_run_title, log_settings, normalize_log_paths
from trailvec.pipeline.update_data import (
    RetrainingRequiredError,
    SkippedUpdate,
    UpdateData,
    fetch_champion_snapshot,
    get_full_training_end,
    prepare_update_data,
)
from trailvec.registry import open_registry
from trailvec.registry.runs import escape_markdown
from trailvec.settings import Settings
from trailvec.settings.inheritance import inherit_settings
from trailvec.settings.run import RunSettings
from trailvec.training.memory_estimate import count_concurrent_steps
from trailvec.utils.concurrency import call_both
from trailvec.utils.redaction import REDACTED_SQL_PREFIX, redact_settings

_INHERITED_SETTINGS = Settings.model_fields.keys() - {*RunSettings.model_fields, "cutoff", "threads"}
_FIXED_SETTINGS = (
    *("task", "dim", "exclude_seen", "target", "score", "evaluate"),
    *("timezone", "where", "event_types", "session_gap", "drop_cancellations", "drop_repeats", "join_twins"),
    "drop_negative_feedback",
)
"""The champion's rankers depend on the first group and its sessions on the second, so neither may change."""


def run_update_pipeline(resources: RunResources, log: Any, settings: Settings) -> TrainResult | SkippedUpdate:
    """Train the champion further on a log, and release the result.

    Args:
        resources: The open run. The caller holds the store's lock for the model.
        log: The complete log or its new part: paths, globs, URLs or a table in memory.
        settings: The user's settings, which override the champion's.

    Returns:
        The run's result, or a `SkippedUpdate` if the log has nothing that the champion lacks.

    Raises:
        RetrainingRequiredError: The champion cannot be updated with these settings.
    """
    run_stage, registry = resources.run_stage, resources.registry
    champion = run_stage("find champion", run_champion_stage, registry, settings)
    inherited_settings = _inherit_champion_settings(champion, settings)
    final_settings, catalog_inputs = run_stage(
        "read catalog", inherit_rules, registry, champion, inherited_settings, settings.model_fields_set
    )
    log_settings(resources.tracked_run, final_settings)
    title = f"update {format_run_title(final_settings)}"
    data = run_stage("prepare sessions", prepare_update_data, resources, log, final_settings, champion)
    if isinstance(data, SkippedUpdate):
        resources.tracked_run.set_description(f"skipped {title}", escape_markdown(data.reason))
        return data
    context = RunContext(
        resources=resources,
        settings=final_settings,
        champion=champion,
        catalog_inputs=catalog_inputs,
        title=title,
        notes=(data.note,),
        log_paths=normalize_log_paths(log),
    )
    model_directory, evaluation = call_both(
        lambda: run_stage("train", _train_update, context, data),
        lambda: run_stage("judge champion", _evaluate_champion, context, data),
        count_concurrent_steps(data.sessions.open_corpus(), final_settings),
    )
    report, evaluation_notes = evaluation
    trained = TrainedModel(
        directory=model_directory,
        sessions=data.sessions,
        evaluation=EvaluationOutput(report),
        is_warm_started=True,
        notes=evaluation_notes,
    )
    # The vectors continue from the champion's, so they are already in its space.
    alignment = run_stage(
        "measure change",
        align_to_champion,
        context.workspace,
        trained.directory,
        champion,
        should_rotate=False,
    )
    return release_candidate(context, run_stage("finish", finalize_candidate, context, trained, alignment))


def is_update_due(settings: Settings) -> bool:
    """Return whether a scheduled run should update the champion instead of training in full.

    It should if the champion can be updated, and its last full training is within `retrain_every`.

    Args:
        settings: The scheduled run's settings, which have a `cutoff`.
    """
    if not settings.retrain_every:
        return False
    assert settings.cutoff is not None
    with open_registry(settings, create=True) as registry:
        champion = find_champion(registry)
        try:
            _inherit_champion_settings(champion, settings)
            manifest = read_manifest(champion.require_directory())
            fetch_champion_snapshot(registry, manifest)
        except RetrainingRequiredError:
            return False
    interval_start = settings.apply_timezone(settings.cutoff) - settings.retrain_every
    return to_microseconds(interval_start) < get_full_training_end(manifest)


def _inherit_champion_settings(champion: ChampionLocation, settings: Settings) -> Settings:
    """Return the champion's settings overridden by the user's, or raise RetrainingRequiredError."""
    if champion.directory is None:
        cause = f"cannot open version {champion.number}" if champion.number else "finds no champion"
        raise RetrainingRequiredError(f"An update {cause} of {settings.name!r}. Run `trailvec train` first.")
    manifest = read_manifest(champion.directory)
    if not parse_ingestion_report(manifest).days:
        raise RetrainingRequiredError(
            "The champion's log has no times, so no event is later. Run `trailvec train`."
        )
    recorded = manifest.settings
    recorded_values = {name: value for name, value in recorded.items() if value is not None}
    settings = inherit_settings(settings, recorded_values, _INHERITED_SETTINGS)
    settings = settings.with_changes(warm_start=False, task=settings.task or recorded["task"])
    values = redact_settings(settings)
    for name in _FIXED_SETTINGS:
        if name in recorded and _is_changed(name, values[name], recorded[name]):
            raise RetrainingRequiredError(
                f"An update keeps the champion's {name}, and this run has another. Leave it out, or run "
                "`trailvec train`."
            )
    return settings


def _is_changed(name: str, value: Any, recorded_value: Any) -> bool:
    """Return whether a setting's redacted value is known to differ from the one in a manifest."""
    if name == "where" and value and recorded_value and not recorded_value.startswith(REDACTED_SQL_PREFIX):
        return False  # Format 1 records SQL in a form that cannot be compared with a hash.
    return bool(value != recorded_value)


def _evaluate_champion(context: RunContext, data: UpdateData) -> tuple[EvaluationReport, tuple[str, ...]]:
    """Return the champion's report on the new events, or its stored report if they are too few, and notes."""
    settings, number = context.settings, context.champion.number
    model = Model.open(context.champion.require_directory())
    if not settings.evaluate:
        return model.metadata.report, ()
    corpus = data.sessions.open_corpus()
    if len(data.seen_session_indices):
        corpus = corpus.take_sessions(np.delete(np.arange(corpus.session_count), data.seen_session_indices))
    corpus = select_sessions_since(corpus, settings.resolved_task, data.test_start)
    if corpus.session_count:
        # Ranking as many cases as a full run does would take longer than the update's training.
        settings = settings.model_copy(update={"max_cases": min(settings.max_cases, MAX_GATE_CASES)})
        report = evaluate_models({"model": model}, corpus, data.test_start, settings)
        if report.evaluated:
            note = f"The metrics are version {number}'s, on the new events before it saw them."
            return report.with_changes(test_start=data.test_start), (note,)
    note = f"The new events are too few to evaluate on, so version {number}'s metrics are retained."
    return model.metadata.report, (note,)


def _train_update(context: RunContext, data: UpdateData) -> Path:
    """Train the champion further on the new events, and return the saved model's directory."""
    champion_model = Model.open(context.champion.require_directory())
    model = update_model(data.sessions.open_corpus(), context.settings, champion_model, data.record.since)
    del champion_model  # Frees its memory before the new model is saved.
    model = replace(model, metadata=model.metadata.with_changes(update=data.record))
    return write_stage_model(context.workspace, model, context.workspace.create_directory())
