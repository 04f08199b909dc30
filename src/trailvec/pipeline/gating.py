"""The gate stage: load the versions that a candidate must match, and evaluate the gate against them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trailvec.data.corpus import Corpus
from trailvec.errors import ArtifactError
from trailvec.gate.decision import GateDecision, evaluate_gate
from trailvec.gate.pair_rules import read_pair_rules
from trailvec.gate.thresholds import MAX_REFERENCE_CHAMPIONS
from trailvec.gate.versions import ModelVersion
from trailvec.model import Model
from trailvec.pipeline.candidate import ReleaseCandidate
from trailvec.pipeline.champion import find_holdout_model_directory
from trailvec.pipeline.context import RunContext
from trailvec.registry.versions import ModelRegistry


def run_gate(context: RunContext, candidate: ReleaseCandidate) -> GateDecision:
    """Return the gate's decision on a candidate, against the champion and any better recent champion.

    Args:
        context: The run's context.
        candidate: The final model. Its data is checked only if this run trained it.
    """
    registry, champion = context.registry, context.champion
    references: list[ModelVersion] = []
    notes = []
    if champion.directory:
        references.append(_load_reference(registry, champion.number, champion.directory))
        if best_number := _find_best_recent_number(registry, references[0].model):
            if best_version := _try_load_reference(registry, best_number):
                references.append(best_version)
            else:
                notes.append(
                    f"Not checked: ranking against version {best_number}, since it is deleted or corrupt."
                )
    decision = evaluate_gate(
        _load_candidate(candidate),
        references,
        context.settings,
        registry.get_day_decisions(),
        read_pair_rules(context.settings),
        str(champion.note),
    )
    return decision.with_notes(*notes)


def _load_candidate(candidate: ReleaseCandidate) -> ModelVersion:
    holdout_directory = candidate.holdout_model_directory
    holdout_model = Model.open(holdout_directory) if holdout_directory else None
    version = ModelVersion(Model.open(candidate.model_directory), holdout_model)
    if not candidate.is_trained:
        return version
    sessions = candidate.sessions
    return replace(version, corpus=sessions.open_corpus(), full_ingestion_report=sessions.ingestion_report)


def _find_best_recent_number(registry: ModelRegistry, champion_model: Model) -> int | None:
    """Return the recent former champion that the champion's audit records as ranking better, if any."""
    audit = champion_model.metadata.audit
    # Manually promoting a rejected version accepts its regression.
    if audit is None or champion_model.metadata.gate.status == "rejected":
        return None
    recent_numbers = registry.list_former_champions()[-MAX_REFERENCE_CHAMPIONS:]
    return audit.best if audit.best in recent_numbers else None


def _try_load_reference(registry: ModelRegistry, number: int) -> ModelVersion | None:
    """Return a registered version, or None if it is deleted or corrupt."""
    with suppress(ArtifactError):
        if version := registry.get_version(number):
            return _load_reference(registry, number, registry.fetch_model_directory(version))
    return None


def _load_reference(registry: ModelRegistry, number: int | None, model_directory: Path) -> ModelVersion:
    """Return a registered version. If its holdout model or snapshot is missing, the gate skips checks."""
    model = Model.open(model_directory)
    holdout_model = corpus = None
    with suppress(ArtifactError):
        if holdout_directory := find_holdout_model_directory(registry, number):
            holdout_model = Model.open(holdout_directory)
    with suppress(ArtifactError):
        metadata = model.metadata
        corpus = Corpus.open(registry.fetch_snapshot_directory(str(metadata.run_id), str(metadata.snapshot)))
    return ModelVersion(model, holdout_model, corpus, number)
