"""The cached stages: ingestion, pair planning, evaluation and training.

Each output is cached under the content of the stage's inputs and the settings that it reads. These stages
take a workspace and settings instead of a `RunContext`, so that a Dask worker can run them with no registry.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import pyarrow.parquet as pq

from trailvec import ingest
from trailvec.data.corpus import CATALOG_FILE, Corpus
from trailvec.errors import NoEventsError
from trailvec.evaluation import HoldoutResult, fit_holdout_model, plan_training_phases
from trailvec.evaluation.vector_scoring import build_default_rankers
from trailvec.gate.day_decisions import DayDecisionMap, list_excluded_days
from trailvec.ingest import IngestionReport, ShardRunner
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport
from trailvec.model.persistence import read_manifest, save_model
from trailvec.pipeline.cache import StageOutput, Workspace
from trailvec.pipeline.catalog_inputs import CatalogInputs, evaluate_with_catalog
from trailvec.pipeline.fitting import refit_model
from trailvec.settings import Settings
from trailvec.settings.inheritance import INGESTION_SETTINGS
from trailvec.settings.retrieval import RetrievalSettings
from trailvec.settings.training import EvaluationSettings, TrainingSettings
from trailvec.training import PairPlan, plan_pairs
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.hashing import hash_directory
from trailvec.utils.redaction import redact_settings
from trailvec.utils.store import QUARANTINE_FILE, set_owner_only_permissions

PAIR_PLAN_FILE = "pair_plan.json"
MODEL_DIRECTORY = "model"
"""The subdirectory of a stage's output that holds its model."""
_EVALUATION_REPORT_FILE = "report.json"
_TRAINING_KEY_SETTINGS = {
    *TrainingSettings.model_fields,
    *EvaluationSettings.model_fields,
    "min_count",
    "warm_start",
} - {"threads"}
_CATALOG_KEY_SETTINGS = {*RetrievalSettings.model_fields, "item", "label"}


@dataclass(frozen=True)
class PreparedSessions:
    """A corpus on disk, which becomes the snapshot of the version that is trained on it.

    Attributes:
        corpus_directory: The corpus's files.
        ingestion_report: How the log was read.
        snapshot_digest: The hash of `corpus_directory`.
        is_cached: Whether the corpus existed before this run.
    """

    corpus_directory: Path
    ingestion_report: IngestionReport
    snapshot_digest: str
    is_cached: bool

    def open_corpus(self) -> Corpus:
        """Return the corpus, with its arrays memory-mapped."""
        return Corpus.open(self.corpus_directory)


@dataclass(frozen=True)
class EvaluationOutput:
    """The result of an evaluation stage.

    Attributes:
        report: The metrics and the verdict.
        holdout_model_directory: The evaluated model from before its refit, or None if there is none.
        is_cached: Whether the result came from the cache.
    """

    report: EvaluationReport
    holdout_model_directory: Path | None = None
    is_cached: bool = False

    def open_holdout_model(self) -> Model | None:
        """Return the holdout model, or None if there is none."""
        return Model.open(self.holdout_model_directory) if self.holdout_model_directory else None


class _IngestionResult(Protocol):
    @property
    def ingestion_report(self) -> IngestionReport: ...


def ingest_without_rejected_days[T: _IngestionResult](
    day_decisions: DayDecisionMap, read_log: Callable[[list[date]], T]
) -> T:
    """Return the result of reading a log without the rejected days whose rows are still unchanged.

    Only reading the log shows which days have changed, so it may be read more than once.

    Args:
        day_decisions: The days that the gate has rejected.
        read_log: Reads the log without the given days.
    """
    excluded_days = list_excluded_days(day_decisions)
    try:
        result = read_log(excluded_days)
    except NoEventsError:
        if not excluded_days:
            raise
        # The log may hold only a rejected day, which has since been corrected.
        excluded_days = []
        result = read_log(excluded_days)
    unchanged_days = list_excluded_days(day_decisions, result.ingestion_report)
    return result if unchanged_days == excluded_days else read_log(unchanged_days)


def run_ingest_stage(
    workspace: Workspace,
    log: Any,
    settings: Settings,
    day_decisions: DayDecisionMap,
    shard_runner: ShardRunner | None = None,
) -> PreparedSessions:
    """Return the sessions of a log, without its rejected days.

    Args:
        workspace: The run's workspace.
        log: Paths, globs, URLs or a table in memory.
        settings: How to read the log.
        day_decisions: The days that the gate has rejected.
        shard_runner: Sessionizes the shards. By default, local threads do.
    """
    read_log = partial(_ingest_through_cache, workspace, log, settings, shard_runner)
    return ingest_without_rejected_days(day_decisions, read_log)


def run_catalog_stage(
    workspace: Workspace, sessions: PreparedSessions, catalog_inputs: CatalogInputs, settings: Settings
) -> PreparedSessions:
    """Return a copy of the sessions that includes the catalogue, or `sessions` if there is no catalogue.

    The catalogue affects the vectors, so the snapshot that reproduces them must contain it.

    Args:
        workspace: Receives the copy.
        sessions: The log's sessions.
        catalog_inputs: The run's catalogue.
        settings: Names the catalogue's columns.
    """
    catalog = catalog_inputs.attach_to_corpus(sessions.open_corpus(), settings).catalog
    if catalog is None:
        return sessions
    corpus_directory = workspace.create_directory() / "corpus"
    shutil.copytree(sessions.corpus_directory, corpus_directory)
    pq.write_table(catalog, corpus_directory / CATALOG_FILE)
    return replace(
        sessions, corpus_directory=corpus_directory, snapshot_digest=hash_directory(corpus_directory)
    )


def run_pair_plan_stage(workspace: Workspace, sessions: PreparedSessions, settings: Settings) -> StageOutput:
    """Return a directory with PAIR_PLAN_FILE, the seeded plan from which training streams its pairs.

    Args:
        workspace: The run's workspace.
        sessions: The training data.
        settings: The run's final settings.
    """

    def build_pair_plan(directory: Path) -> None:
        corpus = sessions.open_corpus()
        plan = plan_pairs(corpus, settings, plan_training_phases(corpus, settings))
        (directory / PAIR_PLAN_FILE).write_text(plan.model_dump_json())

    return workspace.run_cached_stage("pairs", _build_training_key(sessions, settings), build_pair_plan)


def read_pair_plan(pairs: StageOutput) -> PairPlan:
    """Return the plan in `pairs`, the output of `run_pair_plan_stage`."""
    return PairPlan.model_validate_json((pairs.directory / PAIR_PLAN_FILE).read_bytes())


def run_holdout_stage(
    workspace: Workspace, sessions: PreparedSessions, settings: Settings
) -> EvaluationOutput:
    """Train a model without the holdout period, and return it with its rankers and validation metrics.

    Args:
        workspace: The run's workspace.
        sessions: The data to split.
        settings: The run's final settings.
    """

    def build_holdout_model(directory: Path) -> None:
        holdout = fit_holdout_model(sessions.open_corpus(), settings)
        model = holdout.model
        if model is not None:
            # A later run may reuse this model with other settings, so it records those that produced it.
            model = replace(model, metadata=model.metadata.with_changes(settings=redact_settings(settings)))
        _write_evaluation(workspace, holdout.report, model, directory)

    key = _build_training_key(sessions, settings)
    return _read_evaluation(workspace.run_cached_stage("holdout", key, build_holdout_model))


def run_evaluation_stage(
    workspace: Workspace,
    sessions: PreparedSessions,
    holdout: EvaluationOutput,
    catalog_inputs: CatalogInputs,
    settings: Settings,
) -> EvaluationOutput:
    """Return the evaluation of the holdout model with the run's catalogue and rules applied.

    This is a separate stage so that changing a rule retrains nothing.

    Args:
        workspace: The run's workspace.
        sessions: The data that `holdout` split.
        holdout: The output of `run_holdout_stage`. It is returned as it is if it has no model.
        catalog_inputs: The run's catalogue and denied ids.
        settings: The run's final settings.
    """
    holdout_directory = holdout.holdout_model_directory
    if holdout_directory is None:
        return holdout

    def build_evaluation(directory: Path) -> None:
        holdout_model = Model.open(holdout_directory)
        model = evaluate_with_catalog(catalog_inputs, holdout_model, sessions.open_corpus(), settings)
        _write_evaluation(workspace, model.metadata.report, model, directory)

    rules = settings.model_dump(include=_CATALOG_KEY_SETTINGS)
    key = [_build_training_key(sessions, settings), rules, catalog_inputs.digest()]
    return _read_evaluation(workspace.run_cached_stage("evaluation", key, build_evaluation))


def run_training_stage(
    workspace: Workspace,
    sessions: PreparedSessions,
    pairs: StageOutput,
    evaluation: EvaluationOutput,
    settings: Settings,
    warm_start_directory: Path | None = None,
) -> StageOutput:
    """Refit on all sessions, and return a directory with the model in MODEL_DIRECTORY.

    Args:
        workspace: The run's workspace.
        sessions: The training data.
        pairs: The output of `run_pair_plan_stage`.
        evaluation: The output of `run_holdout_stage`, which supplies the rankers and the epoch count.
        settings: The run's final settings.
        warm_start_directory: The model whose vectors initialize the training, if any.
    """

    def build_model(directory: Path) -> None:
        warm_start_model = Model.open(warm_start_directory) if warm_start_directory else None
        holdout_model = evaluation.open_holdout_model()
        rankers = holdout_model.rankers if holdout_model else build_default_rankers(settings)
        holdout = HoldoutResult(holdout_model, rankers, evaluation.report)
        plan = read_pair_plan(pairs)
        model = refit_model(sessions.open_corpus(), settings, holdout, warm_start_model, plan)
        write_stage_model(workspace, model, directory)

    warm_start_checksums = read_manifest(warm_start_directory).checksums if warm_start_directory else None
    key = [_build_training_key(sessions, settings), warm_start_checksums]
    return workspace.run_cached_stage("training", key, build_model)


def write_stage_model(workspace: Workspace, model: Model, directory: Path) -> Path:
    """Save an intermediate model, without its derived search spaces, and return its directory.

    Args:
        workspace: Provides scratch space.
        model: The model to save.
        directory: The parent of MODEL_DIRECTORY.
    """
    save_model(model, directory / MODEL_DIRECTORY, workspace.directory, store_spaces=False)
    return directory / MODEL_DIRECTORY


def copy_quarantine_file(
    workspace: Workspace, ingestion_report: IngestionReport, directory: Path
) -> IngestionReport:
    """Copy the file of invalid rows to the store's root, and return a report that points to the copy.

    Args:
        workspace: The workspace whose store receives the copy, which outlives the run.
        ingestion_report: Names the file, if there is one.
        directory: Contains the file.
    """
    if not ingestion_report.set_aside:
        return ingestion_report
    quarantine_path = workspace.store.root / QUARANTINE_FILE
    with write_atomically(quarantine_path, durable=False, private=True) as temporary_path:
        shutil.copyfile(directory / ingestion_report.set_aside.name, temporary_path)
    return ingestion_report.model_copy(update={"set_aside": quarantine_path})


def _ingest_through_cache(
    workspace: Workspace,
    log: Any,
    settings: Settings,
    shard_runner: ShardRunner | None,
    excluded_days: list[date],
) -> PreparedSessions:
    fingerprint = ingest.compute_log_fingerprint(log, settings)

    def build_corpus(directory: Path) -> bool:
        report = ingest.ingest_log(
            log, settings, directory / "corpus", excluded_days=excluded_days, shard_runner=shard_runner
        )
        if report.set_aside:  # Its rows may hold user ids, and the corpus directory becomes the snapshot.
            report.set_aside.rename(directory / report.set_aside.name)
        (directory / "prepared.json").write_text(report.model_copy(update={"samples": {}}).model_dump_json())
        (directory / "snapshot").write_text(hash_directory(directory / "corpus"))
        set_owner_only_permissions(directory)
        # A file that changed while it was read must not be cached under its previous fingerprint.
        return fingerprint is not None and fingerprint == ingest.compute_log_fingerprint(log, settings)

    key = [fingerprint, excluded_days, settings.model_dump(include=set(INGESTION_SETTINGS))]
    output = workspace.run_cached_stage("sessions", key, build_corpus)
    report = IngestionReport.model_validate_json((output.directory / "prepared.json").read_bytes())
    return PreparedSessions(
        corpus_directory=output.directory / "corpus",
        ingestion_report=copy_quarantine_file(workspace, report, output.directory),
        snapshot_digest=(output.directory / "snapshot").read_text(),
        is_cached=output.is_cached,
    )


def _write_evaluation(
    workspace: Workspace, report: EvaluationReport, holdout_model: Model | None, directory: Path
) -> None:
    if holdout_model is not None:
        write_stage_model(workspace, holdout_model, directory)
    (directory / _EVALUATION_REPORT_FILE).write_text(json.dumps(report.to_json()))


def _read_evaluation(output: StageOutput) -> EvaluationOutput:
    report = EvaluationReport.model_validate_json((output.directory / _EVALUATION_REPORT_FILE).read_bytes())
    model_directory = output.directory / MODEL_DIRECTORY
    return EvaluationOutput(report, model_directory if model_directory.exists() else None, output.is_cached)


def _build_training_key(sessions: PreparedSessions, settings: Settings) -> list[Any]:
    """Return the cache key's part that determines the pairs, the holdout model and the refit."""
    return [sessions.snapshot_digest, settings.model_dump(include=_TRAINING_KEY_SETTINGS)]
