"""Release a candidate: run the gate, register the version, and deliver exports and notifications."""

from dataclasses import replace
from typing import Any

from trailvec.evaluation.metrics import HIT_RATE
from trailvec.gate.decision import GateDecision
from trailvec.gate.freshness import check_feed_freshness
from trailvec.ingest.report import DROP_REASONS
from trailvec.model import Model
from trailvec.model.metadata import ModelMetadata
from trailvec.model.persistence import read_manifest
from trailvec.pipeline import publishing, registration
from trailvec.pipeline.candidate import ReleaseCandidate
from trailvec.pipeline.context import RunContext
from trailvec.pipeline.gating import run_gate
from trailvec.pipeline.reporting import log_report
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.validation import validate_model
from trailvec.registry import CHALLENGER_ALIAS, snapshots
from trailvec.registry.runs import escape_markdown
from trailvec.registry.version_storage import ALIGNMENT_ARTIFACT, HOLDOUT_MODEL_ARTIFACT, add_version
from trailvec.registry.versions import PASSED_STATUS, REFERENCE_TAG, RegisteredVersion
from trailvec.report.explorer import MAX_RUN_EXPLORER_ITEMS, build_explorer_data
from trailvec.training.memory_estimate import count_concurrent_steps
from trailvec.utils.concurrency import call_both
from trailvec.utils.redaction import redact_urls

_COLD_START_NOTE = "Started cold: a warm start needs an earlier champion of the same task and dim."


def release_candidate(context: RunContext, candidate: ReleaseCandidate) -> TrainResult:
    """Gate, register and deliver a candidate, and return the run's result.

    Args:
        context: The run's context.
        candidate: The final model of a training, an update or a refresh.
    """
    run_stage = context.resources.run_stage
    decision = run_stage("gate", run_gate, context, candidate)
    result = run_stage("register", register_candidate, context, candidate, decision)
    if context.settings.publish or context.settings.notify:
        result = run_stage("deliver", _deliver_result, context, result)
    return result


def register_candidate(
    context: RunContext, candidate: ReleaseCandidate, decision: GateDecision
) -> TrainResult:
    """Register a candidate, apply the gate's decision to the aliases, and return the run's result.

    The call is idempotent: after any error, a retry continues with the version that is already registered.

    Args:
        context: The run's context.
        candidate: The final model.
        decision: The gate's decision on it.
    """
    registry, settings = context.registry, context.settings
    model = Model.open(candidate.model_directory)
    metadata = model.metadata.with_changes(audit=decision.audit)
    model = replace(model, metadata=metadata)
    if settings.warm_start and not candidate.is_warm_started:
        decision = decision.with_notes(_COLD_START_NOTE)
    neighbours = validate_model(model)
    metrics = {
        **metadata.report.metrics,
        **candidate.alignment.metrics,
        **decision.metrics,
        "learned_items": len(model.vocabulary),
        "pairs": sum(metadata.pairs),
    }

    idempotency_key = registration.compute_idempotency_key(context, candidate.sessions.snapshot_digest)
    existing_version = registration.find_previous_attempt(context, idempotency_key)
    if existing_version:
        model = Model.open(registry.fetch_model_directory(existing_version))

    def register_version() -> RegisteredVersion:
        if existing_version is None:
            _log_metrics_and_artifacts(context, candidate, metadata, metrics)
        with registry.store.acquire_lock("registry"):
            version = existing_version or _add_version(
                context, candidate, model, decision, metrics, idempotency_key
            )
            version = registration.finalize_registration(registry, version, settings.promote)
        _describe_run(context, version, metadata.report.verdict)
        return version

    corpus = candidate.sessions.open_corpus()
    version, explorer = call_both(
        register_version,
        lambda: build_explorer_data(model, sessions=corpus, max_items=MAX_RUN_EXPLORER_ITEMS),
        count_concurrent_steps(corpus, settings),
    )
    model_directory = registry.fetch_model_directory(version)
    champion = registry.get_champion()
    manifest = read_manifest(model_directory)
    log_report(context, replace(model, metadata=manifest.to_metadata()), version, explorer)

    ingestion_report = candidate.sessions.ingestion_report
    result = TrainResult(
        run_id=context.tracked_run.id,
        name=registry.name,
        version=version.number,
        model_dir=str(model_directory),
        model_uri=f"models:/{registry.name}/{version.number}",
        tracking_uri=redact_urls(registry.uri),
        digest=str(manifest.digest),
        metrics=metrics | {"loss": metadata.loss[-1]},
        promoted=champion is not None and champion.number == version.number,
        status=version.tags["gate"],
        decision=version.tags["decision"],
        champion=champion.number if champion else None,
        reasons=manifest.gate.reasons,
        notes=manifest.gate.notes,
        rejected_days=manifest.gate.rejected_days,
        verdict=metadata.report.verdict,
        task=str(metadata.task),
        choices=metadata.notes,
        reused=list(candidate.reused_stages),
        ledger={name: value for name, value in metadata.ledger.items() if name != "days"},
        summary=ingestion_report.format_summary(include_samples=False),
        neighbours=neighbours,
        stale=check_feed_freshness(ingestion_report, settings),
        is_challenger=not settings.promote,
        snapshot_days=metadata.update.snapshot_days if metadata.update and candidate.is_trained else None,
    )
    # The event comes first, so that later runs never exclude a day whose rejection went unreported.
    context.resources.executor.emit_version_event(result)
    _record_day_decisions(context, decision)
    return result


def _deliver_result(context: RunContext, result: TrainResult) -> TrainResult:
    """Publish and notify, and return the result with any delivery errors."""
    if result.is_challenger and not context.resources.is_scheduled:  # A manual experiment alerts no one.
        return result
    return replace(result, delivery_faults=publishing.deliver_run_result(context.registry, result))


def _record_day_decisions(context: RunContext, decision: GateDecision) -> None:
    """Store the days that the gate rejected, and delete the records of those that it cleared."""
    if not context.settings.promote:  # A challenger must not change what later runs read.
        return
    day_decisions = {**dict.fromkeys(decision.days.cleared), **decision.days.rejected}
    for day, day_decision in day_decisions.items():
        context.registry.set_day_decision(day, day_decision)


def _add_version(
    context: RunContext,
    candidate: ReleaseCandidate,
    model: Model,
    decision: GateDecision,
    metrics: dict[str, float],
    idempotency_key: str,
) -> RegisteredVersion:
    """Store the snapshot and the model, and return the new version. No alias is moved yet."""
    registry, sessions, run_id = context.registry, candidate.sessions, context.tracked_run.id
    status: str = decision.status
    if status == "promoted" and not context.settings.promote:
        status = CHALLENGER_ALIAS
    elif status == "promoted":
        blocked_status = registration.find_promotion_blocker(registry, context.champion.number)
        if blocked_status:
            status = blocked_status
            decision = decision.with_notes(registration.BLOCKED_PROMOTION_NOTES[blocked_status])
    if sharing_note := registry.describe_sharing_limitation():
        decision = decision.with_notes(sharing_note)

    is_update = model.metadata.update is not None
    snapshots.save_snapshot(
        registry, run_id, sessions.corpus_directory, sessions.snapshot_digest, is_update=is_update
    )
    decision_tags = {
        "gate": PASSED_STATUS if status == "promoted" else status,
        "gate_tolerance": context.settings.gate_tolerance,
        "grounds": decision.summary,
        REFERENCE_TAG: context.champion.number,
        registration.IDEMPOTENCY_KEY_TAG: idempotency_key,
        HIT_RATE: f"{metrics[HIT_RATE]:.4f}" if HIT_RATE in metrics else None,
    }
    tags = _build_descriptive_tags(model, candidate, decision)
    tags |= {name: value for name, value in decision_tags.items() if value is not None}
    # A key with a dot belongs to a baseline or a slice.
    headline_metrics = {
        name: value for name, value in metrics.items() if name.endswith("_at_20") and "." not in name
    }
    description = " ".join([model.metadata.report.verdict, *decision.notes])
    metadata = model.metadata.with_changes(gate=decision.to_record().with_changes(status=status))
    model = replace(model, metadata=metadata)
    return add_version(
        registry, run_id, model, tags, headline_metrics, description, context.workspace.directory
    )


def _build_descriptive_tags(
    model: Model, candidate: ReleaseCandidate, decision: GateDecision
) -> dict[str, Any]:
    """Return the non-empty version tags that describe the model and its data."""
    metadata, ingestion_report = model.metadata, candidate.sessions.ingestion_report
    tags = {
        "task": metadata.settings["task"],
        "dim": metadata.settings["dim"],
        "gate_reasons": " ".join(decision.reasons),
        "rejected_days": list(decision.days.rejected),
        "events": ingestion_report.events,
        "items": len(model.vocabulary),
        "data_until": ingestion_report.span[1] if ingestion_report.span else None,
        "cutoff": ingestion_report.cutoff,
        "snapshot": candidate.sessions.snapshot_digest,
        "warm_start": metadata.warm_start,
        "updates": metadata.update.steps if metadata.update else None,
    }
    return {name: value for name, value in tags.items() if value}


def _log_metrics_and_artifacts(
    context: RunContext, candidate: ReleaseCandidate, metadata: ModelMetadata, metrics: dict[str, float]
) -> None:
    tracked_run, ledger = context.tracked_run, metadata.ledger
    sizes = {name: ledger[name] for name in ("rows", "events", "sessions", "items")}
    dropped_counts = {f"dropped_{reason}": ledger["dropped"].get(reason, 0) for reason in DROP_REASONS}
    other_metrics = {name: value for name, value in metrics.items() if name != HIT_RATE}
    if HIT_RATE in metrics:  # MLflow's compare view opens on the metric that was logged first.
        tracked_run.log_metrics({HIT_RATE: metrics[HIT_RATE]})
    tracked_run.log_metrics(other_metrics | sizes | dropped_counts)
    tracked_run.log_curve("loss", metadata.loss)
    tracked_run.log_json("evaluation.json", metadata.report.to_json())
    if candidate.holdout_model_directory:
        tracked_run.log_directory(candidate.holdout_model_directory, HOLDOUT_MODEL_ARTIFACT)
    if candidate.alignment.rotation_path:
        tracked_run.log_file(candidate.alignment.rotation_path, ALIGNMENT_ARTIFACT)


def _describe_run(context: RunContext, version: RegisteredVersion, verdict: str) -> None:
    """Set the MLflow run's tags, name and description from its registered version."""
    registry, tracked_run = context.registry, context.tracked_run
    gate_tags = {name: version.tags.get(name, "") for name in ("gate", "gate_reasons")}
    tracked_run.log_tags(gate_tags | {"version": version.number})
    hit_rate = f" HR {float(version.tags[HIT_RATE]):.1%}" if HIT_RATE in version.tags else ""
    holdout_note = (
        f"The run's {HOLDOUT_MODEL_ARTIFACT}/ holds another model, which only the gate and "
        "`trailvec compare` use."
    )
    links = registry.format_links(version.run_id, version.tags["model_id"])
    paragraphs = [escape_markdown(text) for text in (version.tags["decision"], verdict, holdout_note)]
    run_name = f"v{version.number} {gate_tags['gate']}{hit_rate} {context.title}"
    tracked_run.set_description(run_name, "\n\n".join([links, *paragraphs]))
    if version.run_id != tracked_run.id and registry.find_run(version.run_id):
        registry.client.set_tag(version.run_id, registration.FINISHED_BY_TAG, tracked_run.id)
