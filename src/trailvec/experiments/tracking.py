"""Store an analysis in MLflow: on its own run, with a plot, and on the versions that it compares."""

from pathlib import Path

from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from trailvec.experiments.analysis import Analysis
from trailvec.experiments.definition import EXPERIMENT_TAG_PREFIX
from trailvec.experiments.results import METRIC_LABELS, ExperimentResult, parse_experiment_results
from trailvec.registry.runs import TrackedRun, escape_markdown
from trailvec.registry.versions import ModelRegistry

RESULT_FILE = "result.json"
PLOT_FILE = "difference.png"
_SENTENCE_TAG = "experiment_conclusion"
_PLOT_HEIGHT_RATIO = 4
"""The plot's vertical range on each side of zero, relative to the last interval's largest magnitude. The
first days' intervals are far wider, and would flatten the rest."""


def record_analysis(
    registry: ModelRegistry, run: TrackedRun, analysis: Analysis, directory: Path
) -> ExperimentResult:
    """Log analysis to run, tag its experiment's versions, and return the result with the run's id.

    Args:
        registry: The model's registry.
        run: The analysis's active run.
        analysis: What to store.
        directory: Receives a temporary file.
    """
    result = analysis.result.model_copy(update={"run_id": run.id})
    run.set_description(
        f"experiment analyze {result.experiment or ''}".strip(), escape_markdown(result.sentence)
    )
    run.log_tags({"experiment": result.experiment or "", _SENTENCE_TAG: result.sentence})
    run.log_metrics({f"users_{name}": count for name, count in result.users.items()})
    run.log_metrics(
        {f"{name}_{field}": value for name, metric in result.metrics.items() for field, value in metric}
    )
    run.log_json(RESULT_FILE, result.model_dump(mode="json"))
    _plot_history(analysis).savefig(directory / PLOT_FILE)
    run.log_file(directory / PLOT_FILE)
    if analysis.experiment:
        for number in analysis.experiment.list_version_numbers():
            _tag_version(registry, number, analysis.experiment.name, result)
    return result


def _tag_version(
    registry: ModelRegistry, number: int, experiment_name: str, result: ExperimentResult
) -> None:
    """Store result on a version that still exists. Its description gains a line if the conclusion changed."""
    version = registry.get_version(number)
    if version is None:
        return
    sentence = f"Experiment {experiment_name}. {result.sentence}"
    previous_result = parse_experiment_results(version.tags).get(experiment_name)
    if previous_result is None or previous_result.conclusion != result.conclusion:
        registry.append_description(number, sentence)
    registry.set_version_tag(number, _SENTENCE_TAG, sentence)
    registry.set_version_tag(number, EXPERIMENT_TAG_PREFIX + experiment_name, result.model_dump_json())


def _plot_history(analysis: Analysis) -> Figure:
    """Return the primary metric's difference and interval over time."""
    result, timestamps, points = analysis.result, list(analysis.history), list(analysis.history.values())
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="grey", linewidth=1)
    axes.errorbar(
        timestamps,  # type: ignore[arg-type]
        [point.difference for point in points],
        [point.high - point.difference for point in points],
        marker="o",
        ecolor="lightsteelblue",
    )
    limit = _PLOT_HEIGHT_RATIO * max(points[-1].high, -points[-1].low)
    if limit:
        axes.set_ylim(-limit, limit)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))  # type: ignore[no-untyped-call]
    axes.set_ylabel(f"Difference in {METRIC_LABELS[result.primary_metric]}")
    title = f"{result.labels['treatment']} minus {result.labels['control']}, with 95% intervals"
    axes.set_title(title, parse_math=False)
    return figure
