"""The release candidate: a trained model with its rotation, catalogue, rules and metadata applied."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trailvec.model import Model
from trailvec.model.finalization import finalize_model
from trailvec.model.persistence import save_model
from trailvec.pipeline.alignment import AlignmentResult, rotate_model
from trailvec.pipeline.context import RunContext
from trailvec.pipeline.provenance import collect_provenance
from trailvec.pipeline.stages import EvaluationOutput, PreparedSessions
from trailvec.ranking.content import ItemContent
from trailvec.registry.version_storage import get_next_version_number
from trailvec.utils.redaction import redact_settings


@dataclass(frozen=True)
class TrainedModel:
    """The output of a full training or an update, before it is finalized.

    Attributes:
        directory: The saved model.
        sessions: The data that it was trained on.
        evaluation: The metrics that the version records.
        is_warm_started: Whether its vectors were initialized from the champion's.
        reused_stages: The names of the stages that came from the cache.
        notes: Sentences that follow the context's notes in the manifest.
    """

    directory: Path
    sessions: PreparedSessions
    evaluation: EvaluationOutput
    is_warm_started: bool
    reused_stages: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReleaseCandidate:
    """A final model that is ready for the gate.

    Attributes:
        model_directory: The model as it would be deployed.
        holdout_model_directory: The model from before its refit, or None if there is none.
        sessions: The version's snapshot.
        alignment: Its rotation onto the champion, and its drift from the champion.
        reused_stages: The names of the stages that this run did not compute.
        is_warm_started: Whether this run initialized its vectors from the champion's.
        is_trained: False for a refresh, which has the champion's sessions and vectors.
        catalog_content: Keeps the model's entry in `content_cache` alive for the stages that open it.
    """

    model_directory: Path
    holdout_model_directory: Path | None
    sessions: PreparedSessions
    alignment: AlignmentResult
    reused_stages: tuple[str, ...]
    is_warm_started: bool
    is_trained: bool
    catalog_content: ItemContent | None = None


def finalize_candidate(
    context: RunContext, trained: TrainedModel, alignment: AlignmentResult
) -> ReleaseCandidate:
    """Apply the rotation, catalogue and rules to a trained model, save it, and return it as a candidate.

    Args:
        context: The run's context.
        trained: The output of the training stage.
        alignment: The output of `align_to_champion` for that model.
    """
    model = _record_run(context, trained, alignment)
    holdout_model = trained.evaluation.open_holdout_model()
    if holdout_model:  # Its rankers have the content weights that were fitted for the catalogue.
        model = replace(model, rankers=holdout_model.rankers)
    if alignment.rotation_path:
        model = rotate_model(model, np.load(alignment.rotation_path))
    inputs = context.catalog_inputs
    corpus = trained.sessions.open_corpus()
    model = finalize_model(model, context.settings, inputs.catalog, inputs.denied, corpus)
    del holdout_model, corpus  # Saving derives the search spaces, so their memory is freed first.
    return ReleaseCandidate(
        model_directory=save_final_model(context, model),
        holdout_model_directory=trained.evaluation.holdout_model_directory,
        sessions=trained.sessions,
        alignment=alignment,
        reused_stages=trained.reused_stages,
        is_warm_started=trained.is_warm_started,
        is_trained=True,
        catalog_content=model.content,
    )


def save_final_model(context: RunContext, model: Model) -> Path:
    """Save `model` with its search spaces in the workspace of `context`, and return its directory."""
    directory = context.workspace.create_directory() / "model"
    save_model(model, directory, context.workspace.directory)
    return directory


def _record_run(context: RunContext, trained: TrainedModel, alignment: AlignmentResult) -> Model:
    """Return the trained model with metadata that describes this run."""
    model = Model.open(trained.directory)
    ingestion_report = trained.sessions.ingestion_report
    champion_number = context.champion.number
    metadata = model.metadata.with_changes(
        **collect_provenance(),
        notes=[*context.notes, *trained.notes, *context.catalog_inputs.notes, *model.metadata.notes],
        log=list(context.log_paths) if model.takes_histories else [],
        evaluation=trained.evaluation.report,
        settings=redact_settings(context.settings),
        model_version=get_next_version_number(context.registry),
        run_id=context.tracked_run.id,
        digest=model.digest(),
        data_digest=ingestion_report.digest,
        snapshot=trained.sessions.snapshot_digest,
        ledger=ingestion_report.to_stored_json(),
        warm_start=champion_number if trained.is_warm_started else None,
        alignment={"to": champion_number if alignment.rotation_path else None} | alignment.metrics,
    )
    return replace(model, metadata=metadata)
