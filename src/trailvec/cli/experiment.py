"""The commands that start, stop, show and analyse A/B tests."""

from argparse import Namespace
from functools import partial
from typing import Annotated

from pydantic import Field

from trailvec.cli.exit_status import get_exit_status
from trailvec.cli.options import (
    CommandParser,
    CommandResult,
    Subparsers,
    add_command,
    add_log_argument,
    parse_flag_value,
    require_log_paths,
)
from trailvec.cli.tables import format_section, format_table
from trailvec.cli.train import add_prefect_port_flag, run_schedule_command
from trailvec.registry import CHALLENGER_ALIAS, CHAMPION_ALIAS, open_registry
from trailvec.settings import Settings
from trailvec.settings.log import LogSettings, NameList
lazy from trailvec.experiments.analysis import AnalysisOptions
lazy from trailvec.experiments.definition import DEFAULT_TRAFFIC, Experiment, parse_experiments
lazy from trailvec.experiments.results import (
    METRIC_LABELS,
    ExperimentResult,
    format_metric_value,
    parse_experiment_results,
)
lazy from trailvec.flows.api import run_analysis, run_analysis_schedule
lazy from trailvec.pipeline.experiments import start_experiment, stop_experiment

_REGISTRY_SETTINGS = ("name", "store")
_ANALYSIS_SETTINGS = (
    *_REGISTRY_SETTINGS,
    *LogSettings.model_fields,
    *("impressions", "cutoff", "anonymous_ids", "drop_duplicates", "drop_cancellations"),
    *("notify", "threads", "memory_limit"),
)
_VARIANT_HELP = "A version, an alias, trending, or the file of another model."

type _Fraction = Annotated[float, Field(gt=0, lt=1)]


def add_commands(commands: Subparsers[CommandParser]) -> None:
    """Add experiment and its subcommands to commands."""
    description = "Split the server's users between two variants, and find out which one sells more."
    group = commands.add_parser("experiment", help=description, description=description)
    subcommands = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    parser = add_command(subcommands, "start", handle_start, _REGISTRY_SETTINGS)
    parser.add_argument("experiment", metavar="NAME")
    parser.add_argument("--control", default=CHAMPION_ALIAS, help=f"{_VARIANT_HELP} Default: champion.")
    parser.add_argument(
        "--treatment",
        default=CHALLENGER_ALIAS,
        help="The variant to test, given like --control. Default: challenger.",
    )
    parser.add_argument(
        "--traffic", metavar="FRACTION", help="The fraction of users who get the treatment. Default: 0.5."
    )
    for name, handler in (("stop", handle_stop), ("status", handle_status)):
        parser = add_command(subcommands, name, handler, _REGISTRY_SETTINGS)
        parser.add_argument("experiment", nargs="?", metavar="NAME")

    parser = add_log_argument(add_command(subcommands, "analyze", handle_analyze, _ANALYSIS_SETTINGS))
    parser.add_argument(
        "--revenue",
        metavar="COLUMN",
        help='The amount of a purchase: a column, or SQL such as "price * quantity".',
    )
    parser.add_argument(
        "--target", default="", metavar="TYPES", help="The event types of purchases. Default: found by name."
    )
    parser.add_argument(
        "--experiment",
        metavar="NAME",
        help="The experiment to analyse. Default: the latest, if the impressions name their experiments.",
    )
    parser.add_argument(
        "--traffic",
        metavar="FRACTION",
        help="The treatment's intended fraction of users. Default: the experiment's, or 0.5.",
    )
    parser.add_argument("--cron", help='Analyse on this schedule until stopped: "0 6 * * *" is 06:00 daily.')
    add_prefect_port_flag(parser)


def handle_start(arguments: Namespace, settings: Settings) -> CommandResult:
    """Make running servers split the requests that have a user, and log their impressions."""
    traffic = _parse_traffic(arguments) or DEFAULT_TRAFFIC
    with open_registry(settings) as registry:
        experiment = start_experiment(
            registry,
            arguments.experiment,
            {"control": arguments.control, "treatment": arguments.treatment},
            traffic,
        )
    text = f"{_describe_experiment(experiment)} Send `user` with each request."
    return CommandResult(experiment.model_dump(mode="json"), text)


def handle_stop(arguments: Namespace, settings: Settings) -> CommandResult:
    """End the running experiment. Servers return to their own model, and nothing is promoted."""
    with open_registry(settings) as registry:
        experiment = stop_experiment(registry, arguments.experiment)
    return CommandResult(experiment.model_dump(mode="json"), _describe_experiment(experiment))


def handle_status(arguments: Namespace, settings: Settings) -> CommandResult:
    """Show the model's experiments, oldest first, each with its latest conclusion."""
    with open_registry(settings) as registry:
        experiments = parse_experiments(registry.get_tags())
        results: dict[str, ExperimentResult] = {}
        for version in registry.list_versions():
            results |= parse_experiment_results(version.tags)
    records, lines = [], []
    for experiment in experiments:
        if arguments.experiment in (None, experiment.name):
            result = results.get(experiment.name)
            state = {"running": not experiment.stopped, "result": result and result.model_dump(mode="json")}
            records.append(experiment.model_dump(mode="json") | state)
            lines += [_describe_experiment(experiment), *([f"  {result.sentence}"] if result else [])]
    return CommandResult(records, "\n".join(lines) or "There is no experiment to show.")


def handle_analyze(arguments: Namespace, settings: Settings) -> CommandResult:
    """Compare the variants' users in a behaviour log, and say which variant to keep."""
    target = parse_flag_value(NameList, "--target", arguments.target.lower())
    options = AnalysisOptions(arguments.experiment, arguments.revenue, target, _parse_traffic(arguments))
    if arguments.cron:
        return run_schedule_command(arguments, settings, "Analysing", partial(run_analysis_schedule, options))
    result, delivery_errors = run_analysis(require_log_paths(arguments, settings), settings, options)
    value = result.model_dump(mode="json") | {"delivery_faults": delivery_errors}
    text = "\n".join([_format_result(result), *delivery_errors])
    return CommandResult(value, text, get_exit_status(delivery_errors=delivery_errors))


def _parse_traffic(arguments: Namespace) -> float | None:
    if arguments.traffic is None:
        return None
    return float(parse_flag_value(_Fraction, "--traffic", arguments.traffic))


def _describe_experiment(experiment: Experiment) -> str:
    period = f"is running, since {experiment.started:%Y-%m-%d %H:%M}"
    if experiment.stopped:
        period = f"ran from {experiment.started:%Y-%m-%d %H:%M} to {experiment.stopped:%Y-%m-%d %H:%M}"
    return (
        f"Experiment {experiment.name} {period} UTC: {experiment.variants['treatment'].label} for "
        f"{100 * experiment.traffic:g}% of users, against {experiment.variants['control'].label}."
    )


def _format_result(result: ExperimentResult) -> str:
    rows = [["users", *(f"{count:,}" for count in result.users.values()), "", ""]]
    for name, metric in result.metrics.items():
        means = [format_metric_value(name, value) for value in (metric.control, metric.treatment)]
        difference, low, high = (
            format_metric_value(name, value, "+") for value in (metric.difference, metric.low, metric.high)
        )
        rows.append([METRIC_LABELS[name], *means, difference, f"{low} to {high}"])
    input_lines = [
        f"{name}: {', '.join(f'{count:,} {reason}' for reason, count in row_counts.items())}."
        for name, row_counts in (("Impressions", result.impression_rows), ("Log", result.log_rows))
    ]
    if result.duplicate_purchases:
        input_lines.append(f"Duplicate purchases that count once: {result.duplicate_purchases:,}.")
    if result.revenue_cap:
        input_lines.append(f"Each user's revenue is capped at {result.revenue_cap:,.2f}.")
    table = format_table(["", *result.labels.values(), "difference", "95% interval"], rows)
    return "\n".join([table, "", *format_section("Rows", input_lines), "", result.sentence])
