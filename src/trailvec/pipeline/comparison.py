"""Evaluate stored versions and external models on test cases that none of them has seen."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trailvec.data.corpus import Corpus
from trailvec.data.ordering import order_for_evaluation
from trailvec.errors import DataError
from trailvec.evaluation.evaluator import evaluate_on_ordered_corpus
from trailvec.evaluation.external_models import fit_baselines_before, load_external_model
from trailvec.evaluation.list_differences import find_list_differences
from trailvec.evaluation.verdict import BASELINE_DISPLAY_NAMES, format_vectors_name
from trailvec.gate.versions import get_test_start, parse_ingestion_report
from trailvec.ingest.timestamps import to_microseconds
from trailvec.model import Model
from trailvec.model.audit import ListDifference
from trailvec.model.manifest_record import ManifestRecord
from trailvec.model.metadata import EvaluationReport, Metrics
from trailvec.model.persistence import read_manifest
from trailvec.pipeline.comparison_inputs import ComparisonInputs
from trailvec.pipeline.context import RunResources
from trailvec.pipeline.reporting import find_registry_status
from trailvec.pipeline.stages import PreparedSessions
from trailvec.pipeline.train import prepare_log
from trailvec.ranking.config import RankerConfig
from trailvec.registry import open_registry
from trailvec.registry.version_storage import HOLDOUT_MODEL_ARTIFACT
from trailvec.report import ComparisonContext, write_report
from trailvec.settings import Settings


class ModelSummary(ManifestRecord):
    """One compared model's size and metrics. An external model has no version or task.

    Attributes:
        model: Its display name.
        items: The number of items that have a vector.
        bytes: The size of its files.
        metrics: The metrics of its deployed lists.
        vector_metrics: The metrics of ranking by its vectors only.
    """

    model: str
    version: int | None
    task: str | None
    dim: int | None
    items: int
    bytes: int
    metrics: Metrics
    vector_metrics: Metrics


class ComparisonReport(EvaluationReport):
    """The result of `trailvec evaluate` and `trailvec compare`.

    Attributes:
        basis: Describes the test cases.
        models: A summary of each model.
        differing_lists: The popular items whose neighbours differ most between the first two models.
    """

    basis: str
    models: list[ModelSummary]
    differing_lists: list[ListDifference]


@dataclass(frozen=True)
class _TestPeriod:
    """The events of `corpus` from `start` on, in the unit of `EvaluationReport.test_start`."""

    corpus: Corpus
    start: int
    description: str
    remedy: str
    """What the user can do if the period has too few cases."""


def run_comparison_pipeline(
    resources: RunResources, log: Any, settings: Settings, command: str, inputs: ComparisonInputs
) -> ComparisonReport:
    """Compare models, record the report in MLflow, and return it.

    Args:
        resources: The open run.
        log: The paths of a later log. With no path and no `query`, a version's snapshot supplies the cases.
        settings: The settings from `resolve_comparison_inputs`.
        command: "evaluate" or "compare", for the run's name.
        inputs: The models.
    """
    if log or settings.query:
        prepared = resources.run_stage("prepare sessions", prepare_log, resources, log, settings)
        report = resources.run_stage("judge", _compare_on_log, inputs, prepared.sessions, prepared.settings)
    else:
        report = resources.run_stage("judge", _compare_on_snapshot, inputs, settings)
    tracked_run = resources.tracked_run
    tracked_run.log_metrics(report.metrics)
    tracked_run.log_json("evaluation.json", report.to_json())
    tracked_run.set_description(f"{command} {' '.join(inputs.paths)}", f"{report.verdict} On {report.basis}.")
    return report.with_changes(run_id=tracked_run.id)


def _compare_on_log(
    inputs: ComparisonInputs, sessions: PreparedSessions, settings: Settings
) -> ComparisonReport:
    """Evaluate the final models on the log's events after the last one that any of them was trained on."""
    models = {name: Model.open(directory) for name, directory in inputs.model_directories.items()}
    log_report = sessions.ingestion_report
    training_reports = [
        parse_ingestion_report(model.metadata) for model in models.values() if model.metadata.ledger
    ]
    if any(report.digest == log_report.digest for report in training_reports):
        raise DataError(
            "A model was trained on exactly these sessions, so they cannot evaluate it. Give a later log."
        )
    corpus = sessions.open_corpus()
    end_times = [report.span[1] for report in training_reports if report.span and log_report.span]
    start, description = 0, "the whole log"
    if end_times:
        start = to_microseconds(max(end_times)) + 1
        description = f"the log's events after {max(end_times):%Y-%m-%d %H:%M %Z}"
    if len(end_times) < len(models) or corpus.times is None:
        description += " (a model or the log has no times, so an overlap with training is not ruled out)"
    period = _TestPeriod(corpus, start, description, remedy="Give a later or longer log.")
    return _compare_models(inputs, models, period, settings)


def _compare_on_snapshot(inputs: ComparisonInputs, settings: Settings) -> ComparisonReport:
    """Evaluate the versions' holdout models on the latest test period among them, which is new to all."""
    manifests = {name: read_manifest(directory) for name, directory in inputs.model_directories.items()}
    models = {}
    with open_registry(settings) as registry:
        for name, manifest in manifests.items():
            directory = manifest.run_id and registry.find_run_artifact(
                manifest.run_id, HOLDOUT_MODEL_ARTIFACT
            )
            if not directory:
                raise DataError(
                    f"{name} has no evaluated run, so it has seen all its events. Give a later --log."
                )
            models[name] = Model.open(directory)
        latest_name = max(models, key=lambda name: get_test_start(models[name]))
        latest = manifests[latest_name]
        snapshot_directory = registry.fetch_snapshot_directory(str(latest.run_id), str(latest.snapshot))
    period = _TestPeriod(
        corpus=Corpus.open(snapshot_directory),
        start=get_test_start(models[latest_name]),
        description=f"the test period of {latest_name}, with each version's model from before its refit",
        remedy="Give a later --log.",
    )
    return _compare_models(inputs, models, period, settings)


def _compare_models(
    inputs: ComparisonInputs, version_models: dict[str, Model], period: _TestPeriod, settings: Settings
) -> ComparisonReport:
    corpus = order_for_evaluation(period.corpus, settings.resolved_task, settings.seed)
    if inputs.external_files and corpus.times is not None:
        period = _exclude_external_training(period, inputs)
    external_models = {
        name: load_external_model(path, corpus, period.start, settings)
        for name, path in inputs.external_files.items()
    }
    models_by_name = version_models | external_models
    models = {name: models_by_name[name] for name in inputs.paths}
    baseline_model = None
    if next(iter(models)) in external_models:  # An external subject has no statistics for the baselines.
        baseline_model = fit_baselines_before(corpus, period.start, settings)
        baseline_model = baseline_model or next(iter(version_models.values()), None)
    report = evaluate_on_ordered_corpus(models, corpus, period.start, settings, baseline_model)
    if not report.evaluated:
        raise DataError(
            f"Only {report.cases} cases are new to all of these models, in {period.description}. "
            f"{period.remedy}"
        )
    if inputs.report_path:
        _write_comparison_page(inputs, external_models, report, period.description, settings)
    return ComparisonReport(
        **{name: getattr(report, name) for name in report.model_fields_set},
        basis=period.description,
        models=[_summarize_model(name, path, models[name], report) for name, path in inputs.paths.items()],
        differing_lists=_find_differing_lists(models, baseline_model),
    )


def _exclude_external_training(period: _TestPeriod, inputs: ComparisonInputs) -> _TestPeriod:
    """Return the part of the period that the external models were not trained on."""
    if inputs.since is None:
        raise DataError(
            f"When does the training data of {next(iter(inputs.external_files.values()))} end? Give "
            "--since DATE. On events that it was trained on, a model looks far better than it is."
        )
    start = to_microseconds(inputs.since)
    if start <= period.start:
        return period
    prefix = f"{period.description}," if inputs.model_directories else "the log's events"
    return replace(period, start=start, description=f"{prefix} from {inputs.since:%Y-%m-%d %H:%M %Z} on")


def _find_differing_lists(models: dict[str, Model], baseline_model: Model | None) -> list[ListDifference]:
    """Compare the first two models' lists, or a single external model's with the co-occurrence baseline's."""
    rankers: dict[str, tuple[Model, RankerConfig | None]] = {
        name: (models[name], None) for name in list(models)[:2]
    }
    if len(rankers) == 1 and baseline_model:
        baselines = baseline_model.rankers["similar"].baselines
        if "cooccurrence" in baselines:
            rankers[BASELINE_DISPLAY_NAMES["cooccurrence"]] = (baseline_model, baselines["cooccurrence"])
    return find_list_differences(rankers) if len(rankers) > 1 else []


def _write_comparison_page(
    inputs: ComparisonInputs,
    external_models: dict[str, Model],
    report: EvaluationReport,
    case_description: str,
    settings: Settings,
) -> None:
    """Write the HTML report. Its lists are the deployed models', though `report` may be on holdout models."""
    assert inputs.report_path is not None
    first_name, second_name, *_ = inputs.paths
    model, other_model = (
        external_models.get(name) or Model.open(inputs.paths[name]) for name in (first_name, second_name)
    )
    is_external = first_name in external_models
    comparison = ComparisonContext(
        (first_name, second_name), other_model, report, case_description, is_external
    )
    write_report(model, inputs.report_path, find_registry_status(model.metadata, settings), comparison)


def _summarize_model(name: str, path: Path, model: Model, report: EvaluationReport) -> ModelSummary:
    if path.is_file():
        item_count, vector_dim = model.input_vectors.shape
        # A table of neighbours is loaded with zero vectors.
        dim = vector_dim if model.input_vectors.any() else None
        version, task, size_bytes = None, None, path.stat().st_size
    else:
        manifest = read_manifest(path)
        item_count, dim = manifest.shape
        version, task = manifest.model_version, manifest.task
        size_bytes = sum((path / file_name).stat().st_size for file_name in manifest.checksums)
    return ModelSummary(
        model=name,
        version=version,
        task=task,
        dim=dim,
        items=item_count,
        bytes=size_bytes,
        metrics=report.rankers[name],
        vector_metrics=report.rankers[format_vectors_name(name)],
    )
