"""The flow that analyses an experiment."""

from trailvec.experiments.analysis import AnalysisOptions, analyze_experiment
from trailvec.experiments.definition import parse_experiments
from trailvec.experiments.results import ExperimentResult
from trailvec.experiments.tracking import record_analysis
from trailvec.flows.adapters import FlowInput, make_flow
from trailvec.flows.executor import open_flow_run


@make_flow("trailvec-experiment")
def run_analysis_flow(flow_input: FlowInput, options: AnalysisOptions) -> ExperimentResult:
    """Analyse an experiment, store the result in MLflow, and return it.

    Args:
        flow_input: The behaviour log and the settings.
        options: Selects the experiment, and defines a purchase.
    """
    with open_flow_run("experiment analyze", flow_input) as resources:
        registry, directory = resources.registry, resources.workspace.create_directory()
        experiments = parse_experiments(registry.get_tags())
        analysis = resources.run_stage(
            "analysis",
            analyze_experiment,
            flow_input.log,
            flow_input.settings,
            options,
            experiments,
            directory,
        )
        return resources.run_stage(
            "record", record_analysis, registry, resources.tracked_run, analysis, directory
        )
