"""The flows that evaluate stored models and register nothing: compare and reproduce."""

from trailvec.flows.adapters import FlowInput, make_flow
from trailvec.flows.executor import open_flow_run
from trailvec.pipeline.comparison import ComparisonReport, run_comparison_pipeline
from trailvec.pipeline.comparison_inputs import ComparisonInputs
from trailvec.pipeline.reproduction import ReproductionResult, run_reproduction_pipeline


@make_flow("trailvec-judge")
def run_comparison_flow(flow_input: FlowInput, command: str, models: ComparisonInputs) -> ComparisonReport:
    """Return the evaluation of several models on the same test cases.

    Args:
        flow_input: The log, if any, and the settings.
        command: "evaluate" or "compare".
        models: The models to evaluate.
    """
    with open_flow_run(command, flow_input) as resources:
        return run_comparison_pipeline(resources, flow_input.log, flow_input.settings, command, models)


@make_flow("trailvec-reproduce")
def run_reproduction_flow(flow_input: FlowInput, reference: str) -> ReproductionResult:
    """Retrain a version, and return how the result compares with the stored model.

    Args:
        flow_input: The settings.
        reference: A version number or an alias.
    """
    with open_flow_run("reproduce", flow_input) as resources:
        return run_reproduction_pipeline(resources, reference, flow_input.settings)
