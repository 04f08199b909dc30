"""The flow that searches for better settings, with one child run in MLflow for each trial."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_memory
from trailvec.data.ragged import FloatArray
from trailvec.evaluation.tuning import SEARCH_SPACE, TuningTrial, evaluate_settings, tune_settings
from trailvec.flows.adapters import FlowInput, make_flow, make_task, run_task
from trailvec.flows.cluster import DaskCluster, open_cluster
from trailvec.flows.executor import open_flow_run
from trailvec.model.metadata import EvaluationReport
from trailvec.pipeline.champion import run_champion_stage
from trailvec.pipeline.context import RunResources
from trailvec.pipeline.inheritance import drop_unrelated_catalog, inherit_rules
from trailvec.pipeline.stages import (
    PreparedSessions,
    run_catalog_stage,
    run_evaluation_stage,
    run_holdout_stage,
)
from trailvec.pipeline.tracking import format_run_title, log_settings
from trailvec.pipeline.train import prepare_log
from trailvec.registry.runs import WORKSPACE_TAG, start_tracked_run
from trailvec.settings import Settings

type TrialCallback = Callable[[TuningTrial], None]


@dataclass(frozen=True)
class TuningResult:
    """The outcome of a search.

    Attributes:
        run_id: The parent MLflow run.
        settings: The user's settings with the best values.
        best_values: The best value of each setting in SEARCH_SPACE.
        test_report: The evaluation of those settings on the test period.
    """

    run_id: str
    settings: Settings
    best_values: dict[str, float]
    test_report: EvaluationReport


@make_flow("trailvec-tune")
def run_tuning_flow(flow_input: FlowInput, budget_seconds: float, on_trial: TrialCallback) -> TuningResult:
    """Search settings on the validation period, and return the best with their test evaluation.

    Args:
        flow_input: The log and the settings. An explicitly set value is not searched.
        budget_seconds: The wall time after which no trial starts.
        on_trial: Called after each trial.
    """
    explicit_names = flow_input.settings.model_fields_set
    with open_flow_run("tune", flow_input) as resources:
        run_stage, registry, workspace = resources.run_stage, resources.registry, resources.workspace
        prepared = run_stage("prepare sessions", prepare_log, resources, flow_input.log, flow_input.settings)
        sessions, settings = prepared.sessions, prepared.settings
        # The catalogue that `train` would use affects the vectors. Inherited settings stay out of the result.
        champion = run_stage("find champion", run_champion_stage, registry, settings)
        _, catalog_inputs = inherit_rules(registry, champion, settings, explicit_names)
        catalog_inputs = drop_unrelated_catalog(catalog_inputs, sessions.open_corpus())
        sessions = run_stage("add catalog", run_catalog_stage, workspace, sessions, catalog_inputs, settings)

        release_memory()
        # A retry would spend the budget again.
        search_task = make_task("search", _search_settings, is_retried=False)
        record_trial = partial(_record_trial, resources, on_trial)
        best = run_task(search_task, sessions, settings, explicit_names, budget_seconds, record_trial)
        best_values = best.model_dump(include=set(SEARCH_SPACE))
        # The search has selected the epoch count, so a large log's default of early stopping does not apply.
        tuned_settings = settings.with_changes(
            **best_values, early_stopping=flow_input.settings.early_stopping
        )

        tracked_run = resources.tracked_run
        log_settings(tracked_run, tuned_settings)
        holdout = run_stage("evaluate", run_holdout_stage, workspace, sessions, tuned_settings)
        report = run_stage(
            "judge lists", run_evaluation_stage, workspace, sessions, holdout, catalog_inputs, tuned_settings
        ).report
        tracked_run.log_metrics(report.metrics)
        tracked_run.set_description(f"tune {format_run_title(tuned_settings)}", report.verdict)
        return TuningResult(tracked_run.id, tuned_settings, best_values, report)


def _search_settings(
    sessions: PreparedSessions,
    settings: Settings,
    fixed_names: Set[str],
    budget_seconds: float,
    on_trial: TrialCallback,
) -> Settings:
    """Return the best settings. On a Dask cluster, each worker runs one trial at a time."""
    search = partial(
        tune_settings, sessions.open_corpus(), settings, budget_seconds, on_trial, fixed_names=fixed_names
    )
    if not settings.dask_scheduler:
        return search()
    with open_cluster(settings) as cluster:
        run_trials = partial(_run_trials_on_cluster, cluster, sessions.corpus_directory)
        return search(parallel_trials=cluster.worker_count, run_trials=run_trials)


def _run_trials_on_cluster(
    cluster: DaskCluster, corpus_directory: Path, trial_settings: list[Settings]
) -> list[FloatArray]:
    arguments = [{"settings": settings} for settings in trial_settings]
    return cluster.map_task(make_task("trial", _run_trial), arguments, corpus_directory=corpus_directory)


def _run_trial(corpus_directory: Path, settings: Settings) -> FloatArray:
    return evaluate_settings(Corpus.open(corpus_directory), settings)


def _record_trial(resources: RunResources, on_trial: TrialCallback, trial: TuningTrial) -> None:
    """Log a trial as a child run in MLflow, and pass it to `on_trial`."""
    run_name = f"trial {trial.number} (pruned)" if trial.pruned else f"trial {trial.number}"
    # In other runs, validation_ndcg_at_20 scores the vectors alone, so the runs table shows the first name.
    metric_names = ["preview_ndcg_at_20"] if trial.pruned else ["trial_ndcg_at_20", "validation_ndcg_at_20"]
    tags = {
        "mlflow.parentRunId": resources.tracked_run.id,
        WORKSPACE_TAG: resources.workspace.owner_id,
        "command": "trial",
    }
    with start_tracked_run(resources.registry, run_name, tags) as child_run:
        child_run.log_params(trial.params)
        child_run.log_metrics(dict.fromkeys(metric_names, trial.value))
    on_trial(trial)
