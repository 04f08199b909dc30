"""The training pipeline: from a log to a registered version."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq

from trailvec import schemas
from trailvec.errors import TrailvecError
from trailvec.gate.day_decisions import DayDecisionMap
from trailvec.pipeline import stages
from trailvec.pipeline.alignment import align_to_champion
from trailvec.pipeline.cache import StageOutput, Workspace
from trailvec.pipeline.candidate import ReleaseCandidate, TrainedModel, finalize_candidate
from trailvec.pipeline.catalog_inputs import read_catalog_inputs, validate_rule_settings
from trailvec.pipeline.champion import find_warm_start_directory, run_champion_stage
from trailvec.pipeline.context import RunContext, RunResources
from trailvec.pipeline.inheritance import drop_unrelated_catalog, inherit_rules
from trailvec.pipeline.release import release_candidate
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.stages import EvaluationOutput, PreparedSessions
from trailvec.pipeline.task_selection import AUTO_SELECTED_SETTINGS, describe_basket_column, select_task
from trailvec.pipeline.tracking import format_run_title, log_dataset, log_settings, normalize_log_paths
from trailvec.settings import Settings
from trailvec.settings.inheritance import save_local_sql
from trailvec.settings.retrieval import RetrievalSettings
from trailvec.training import write_pairs
from trailvec.training.memory_estimate import count_concurrent_steps
from trailvec.utils.concurrency import call_both

_PAIR_VALIDATION_BATCH_SIZE = 2**20


@dataclass(frozen=True)
class PreparedLog:
    """A log's sessions, and the settings that were selected for them.

    Attributes:
        sessions: The log's sessions.
        settings: The settings with a task and an epoch count.
        notes: Sentences that explain the selection.
    """

    sessions: PreparedSessions
    settings: Settings
    notes: tuple[str, ...]


def run_train_pipeline(resources: RunResources, log: Any, settings: Settings) -> TrainResult:
    """Train a model on a log, release it, and return the run's result.

    Args:
        resources: The open run. The caller holds the store's lock for the model.
        log: Paths, globs, URLs or a table in memory.
        settings: The user's settings.
    """
    context, sessions = _resolve_inputs(resources, log, settings)
    return release_candidate(context, _build_candidate(context, sessions))


def prepare_log(resources: RunResources, log: Any, settings: Settings) -> PreparedLog:
    """Read a log, record it in MLflow, and return its sessions with the settings that suit them.

    Args:
        resources: The open run.
        log: Paths, globs, URLs or a table in memory.
        settings: The settings before a task is selected.
    """
    day_decisions = resources.registry.get_day_decisions()
    shard_runner = resources.executor.get_shard_runner(settings)
    sessions = stages.run_ingest_stage(resources.workspace, log, settings, day_decisions, shard_runner)
    save_local_sql(settings)
    log_dataset(resources.tracked_run, log, sessions.ingestion_report)
    prepared = _select_settings(sessions, settings)
    validate_rule_settings(sessions.open_corpus(), prepared.settings)
    return prepared


def prefetch_training_stages(
    workspace: Workspace, log: Any, settings: Settings, day_decisions: DayDecisionMap
) -> None:
    """Fill the cache with the stages of a later training run that do not depend on the champion.

    Args:
        workspace: The workspace that pins the outputs until that run has used them.
        log: Paths, globs or URLs.
        settings: The user's settings for that run.
        day_decisions: The days that the gate has rejected.
    """
    with suppress(TrailvecError):  # The run itself raises the same error, and records it.
        prepared = _select_settings(
            stages.run_ingest_stage(workspace, log, settings, day_decisions), settings
        )
        settings = prepared.settings
        catalog_inputs = read_catalog_inputs(settings)
        sessions = stages.run_catalog_stage(workspace, prepared.sessions, catalog_inputs, settings)
        pairs = stages.run_pair_plan_stage(workspace, sessions, settings)
        holdout = stages.run_holdout_stage(workspace, sessions, settings)
        stages.run_evaluation_stage(workspace, sessions, holdout, catalog_inputs, settings)
        if not settings.warm_start:
            stages.run_training_stage(workspace, sessions, pairs, holdout, settings)


def _resolve_inputs(
    resources: RunResources, log: Any, user_settings: Settings
) -> tuple[RunContext, PreparedSessions]:
    """Run the input stages, and return the run's context and the log's sessions."""
    run_stage, registry = resources.run_stage, resources.registry
    # Logged early, so that a run which fails on its inputs still shows its settings.
    unresolved_names = [*AUTO_SELECTED_SETTINGS, *RetrievalSettings.model_fields]
    log_settings(resources.tracked_run, user_settings, unresolved_names)
    champion = run_stage("find champion", run_champion_stage, registry, user_settings)
    settings, catalog_inputs = run_stage(
        "read catalog", inherit_rules, registry, champion, user_settings, user_settings.model_fields_set
    )
    prepared = run_stage("prepare sessions", prepare_log, resources, log, settings)
    log_settings(resources.tracked_run, prepared.settings)
    context = RunContext(
        resources=resources,
        settings=prepared.settings,
        champion=champion,
        catalog_inputs=drop_unrelated_catalog(catalog_inputs, prepared.sessions.open_corpus()),
        title=format_run_title(prepared.settings),
        notes=prepared.notes,
        log_paths=normalize_log_paths(log),
    )
    return context, prepared.sessions


def _build_candidate(context: RunContext, sessions: PreparedSessions) -> ReleaseCandidate:
    """Evaluate, train, align and finalize a model on the sessions."""
    run_stage = context.resources.run_stage
    workspace, settings, catalog_inputs = context.workspace, context.settings, context.catalog_inputs
    if catalog_inputs.catalog is not None:
        sessions = run_stage(
            "add catalog", stages.run_catalog_stage, workspace, sessions, catalog_inputs, settings
        )
    pairs = run_stage("generate pairs", _plan_pairs, context, sessions)
    holdout = run_stage("evaluate", stages.run_holdout_stage, workspace, sessions, settings)
    if settings.write_pairs:
        run_stage("write pairs", _log_pairs, context, sessions, pairs, holdout)
    warm_start_directory = find_warm_start_directory(context.champion, sessions.ingestion_report, settings)
    training_arguments = (workspace, sessions, pairs, holdout, settings, warm_start_directory)
    evaluation_arguments = (workspace, sessions, holdout, catalog_inputs, settings)
    training, evaluation = call_both(
        lambda: run_stage("train", stages.run_training_stage, *training_arguments),
        lambda: run_stage("judge lists", stages.run_evaluation_stage, *evaluation_arguments),
        count_concurrent_steps(sessions.open_corpus(), settings),
    )
    is_cached = {
        "sessions": sessions.is_cached,
        "pairs": pairs.is_cached,
        "evaluation": evaluation.is_cached,
        "training": training.is_cached,
    }
    trained = TrainedModel(
        directory=training.directory / stages.MODEL_DIRECTORY,
        sessions=sessions,
        evaluation=evaluation,
        is_warm_started=warm_start_directory is not None,
        reused_stages=tuple(name for name in is_cached if is_cached[name]),
    )
    alignment = run_stage(
        "align", align_to_champion, workspace, trained.directory, context.champion, settings.align
    )
    return run_stage("finish", finalize_candidate, context, trained, alignment)


def _select_settings(sessions: PreparedSessions, settings: Settings) -> PreparedLog:
    basket_evidence = describe_basket_column(sessions.ingestion_report)
    selected_settings, notes = select_task(sessions.open_corpus(), settings, basket_evidence)
    return PreparedLog(sessions, selected_settings, tuple(notes))


def _plan_pairs(context: RunContext, sessions: PreparedSessions) -> StageOutput:
    """Return the pair plan, and log it to MLflow. The pairs themselves are streamed and never stored."""
    pairs = stages.run_pair_plan_stage(context.workspace, sessions, context.settings)
    context.tracked_run.log_file(pairs.directory / stages.PAIR_PLAN_FILE)
    return pairs


def _log_pairs(
    context: RunContext, sessions: PreparedSessions, pairs: StageOutput, holdout: EvaluationOutput
) -> None:
    """Log every training pair to MLflow, up to the epoch at which validation stopped the training."""
    path = context.workspace.create_directory() / "pairs.parquet"
    plan = stages.read_pair_plan(pairs)
    write_pairs(sessions.open_corpus(), context.settings, plan, path, holdout.report.stopped_after)
    schemas.validate_table("pairs", pq.ParquetFile(path).iter_batches(_PAIR_VALIDATION_BATCH_SIZE))
    context.tracked_run.log_file(path)
