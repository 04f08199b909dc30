"""The refresh pipeline: the champion's vectors and rankers with a new catalogue or new rules."""

from dataclasses import replace

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import find_indices
from trailvec.errors import StoreError
from trailvec.gate.thresholds import MAX_GATE_CASES
from trailvec.gate.versions import parse_ingestion_report
from trailvec.model import Model
from trailvec.model.finalization import finalize_model, strip_catalog_weights
from trailvec.model.manifest import Manifest
from trailvec.model.persistence import read_manifest
from trailvec.pipeline.alignment import ROTATION_FILE, AlignmentResult
from trailvec.pipeline.candidate import ReleaseCandidate, save_final_model
from trailvec.pipeline.catalog_inputs import CatalogInputs, evaluate_with_catalog, validate_rule_settings
from trailvec.pipeline.champion import ChampionLocation, find_holdout_model_directory, run_champion_stage
from trailvec.pipeline.context import RunContext, RunResources
from trailvec.pipeline.inheritance import inherit_rules
from trailvec.pipeline.release import release_candidate
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.stages import PreparedSessions, write_stage_model
from trailvec.ranking.eligibility import IDLE_SECONDS_ARRAY
from trailvec.registry.version_storage import ALIGNMENT_ARTIFACT
from trailvec.registry.versions import ModelRegistry
from trailvec.settings import REFRESH_SETTINGS, Settings, parse_settings
from trailvec.settings.inheritance import inherit_settings
from trailvec.settings.retrieval import RetrievalSettings
from trailvec.settings.training import EvaluationSettings, TrainingSettings
from trailvec.training.statistics.activity import compute_item_activity
from trailvec.utils.redaction import redact_settings

_INHERITED_SETTINGS = {
    *TrainingSettings.model_fields,
    *EvaluationSettings.model_fields,
    *RetrievalSettings.model_fields,
    "item",
    "label",
} - {"threads", "catalog", "denied"}
"""`inherit_rules` takes the catalogue and the denied ids from the stored model, and not from their files."""


def run_refresh_pipeline(resources: RunResources, settings: Settings) -> TrainResult:
    """Release the champion again with another catalogue or other rules, and return the run's result.

    Args:
        resources: The open run. The caller holds the store's lock for the model.
        settings: The user's settings. Only those in REFRESH_SETTINGS are read.
    """
    run_stage, registry = resources.run_stage, resources.registry
    champion = run_stage("find champion", run_champion_stage, registry, settings)
    final_settings, catalog_inputs = run_stage("read catalog", _inherit_inputs, registry, champion, settings)
    changed_names = [name for name in RetrievalSettings.model_fields if name in settings.model_fields_set]
    changes = " and ".join(changed_names)
    context = RunContext(
        resources=resources,
        settings=final_settings,
        champion=champion,
        catalog_inputs=catalog_inputs,
        title=f"refresh of v{champion.number}",
        notes=(f"Version {champion.number} is refreshed with a new {changes}. Nothing was trained.",),
    )
    return release_candidate(context, run_stage("finish", _build_candidate, context))


def _inherit_inputs(
    registry: ModelRegistry, champion: ChampionLocation, settings: Settings
) -> tuple[Settings, CatalogInputs]:
    """Return the champion's settings and catalogue inputs, overridden by those that the user set."""
    if champion.directory is None:
        raise StoreError(
            f"{settings.name!r} has no champion that can be refreshed. Run `trailvec train` first."
        )
    explicit_values = settings.model_dump(include=settings.model_fields_set & REFRESH_SETTINGS)
    recorded = read_manifest(champion.directory).settings
    settings = inherit_settings(parse_settings(explicit_values), recorded, _INHERITED_SETTINGS)
    return inherit_rules(registry, champion, settings, explicit_values.keys())


def _build_candidate(context: RunContext) -> ReleaseCandidate:
    """Return the champion, finalized and evaluated with the run's catalogue and rules.

    The candidate has every artifact that a trained version has, so the champion can later be pruned.
    """
    registry, settings, inputs = context.registry, context.settings, context.catalog_inputs
    champion_number, champion_directory = context.champion.number, context.champion.require_directory()
    manifest, model = read_manifest(champion_directory), Model.open(champion_directory)
    sessions = _fetch_snapshot(registry, manifest)
    corpus = sessions.open_corpus()
    validate_rule_settings(corpus, settings)
    values = redact_settings(settings)
    recorded_settings = manifest.settings | {
        name: values[name] for name in (*RetrievalSettings.model_fields, "promote")
    }
    context.tracked_run.log_params(recorded_settings)

    notes = [*context.notes, *inputs.notes]
    model = _reset_finalization(model, corpus, recorded_settings)
    holdout_directory = find_holdout_model_directory(registry, champion_number)
    if holdout_directory:
        if manifest.update:
            notes.append("The verdict is that of the last full training's model, which had no updates.")
        holdout_model = _reset_finalization(Model.open(holdout_directory), corpus, recorded_settings)
        # Ranking as many cases as a full run does would take longer than the rest of the refresh.
        holdout_model = evaluate_with_catalog(inputs, holdout_model, corpus, settings, MAX_GATE_CASES)
        output_directory = context.workspace.create_directory()
        holdout_directory = write_stage_model(context.workspace, holdout_model, output_directory)
        rankers = dict(holdout_model.rankers)
        metadata = model.metadata.with_changes(evaluation=holdout_model.metadata.report)
    else:
        if manifest.report.evaluated:
            notes.append(
                f"The verdict is version {champion_number}'s, which has no model from before a refit."
            )
        rankers = strip_catalog_weights(model.rankers)
        metadata = model.metadata
    metadata = metadata.with_changes(
        notes=notes,
        run_id=context.tracked_run.id,
        refreshed_from=champion_number,
        trained_format=manifest.trained_format or manifest.format_version,
    )
    model = replace(model, rankers=rankers, metadata=metadata)
    model = finalize_model(model, settings, inputs.catalog, inputs.denied, corpus)
    return ReleaseCandidate(
        model_directory=save_final_model(context, model),
        holdout_model_directory=holdout_directory,
        sessions=sessions,
        alignment=_fetch_alignment(registry, manifest),
        reused_stages=("sessions", "pairs", "training"),
        is_warm_started=False,
        is_trained=False,
        catalog_content=model.content,
    )


def _fetch_snapshot(registry: ModelRegistry, manifest: Manifest) -> PreparedSessions:
    digest = str(manifest.snapshot)
    return PreparedSessions(
        corpus_directory=registry.fetch_snapshot_directory(str(manifest.run_id), digest),
        ingestion_report=parse_ingestion_report(manifest),
        snapshot_digest=digest,
        is_cached=True,
    )


def _fetch_alignment(registry: ModelRegistry, manifest: Manifest) -> AlignmentResult:
    """Return the rotation that the version's vectors already include, which `reproduce` needs."""
    directory = None
    if manifest.alignment.to:
        directory = registry.find_run_artifact(str(manifest.run_id), ALIGNMENT_ARTIFACT)
    return AlignmentResult(directory / ROTATION_FILE if directory else None, {})


def _reset_finalization(model: Model, corpus: Corpus, recorded_settings: dict[str, object]) -> Model:
    """Return a stored model with new settings, and without the metadata that its finalization added."""
    arrays = dict(model.arrays)
    if IDLE_SECONDS_ARRAY not in arrays:  # Format 1 has no item activity.
        item_indices = find_indices(corpus.vocabulary["item"], model.vocabulary["item"])
        item_count = len(model.vocabulary)
        arrays |= compute_item_activity(corpus, item_indices, item_count, model.metadata.trained_until)
    metadata = model.metadata.with_changes(notes=[], catalog={}, settings=recorded_settings)
    return replace(model, arrays=arrays, metadata=metadata)
