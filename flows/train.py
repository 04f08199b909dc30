"""The flows that register a version: train, update and refresh."""

from trailvec.flows.adapters import FlowInput, make_flow
from trailvec.flows.executor import open_flow_run
from trailvec.pipeline.refresh import run_refresh_pipeline
from trailvec.pipeline.result import TrainResult
from trailvec.pipeline.train import run_train_pipeline
from trailvec.pipeline.update import run_update_pipeline
from trailvec.pipeline.update_data import SkippedUpdate


@make_flow("trailvec-train")
def run_training_flow(flow_input: FlowInput) -> TrainResult:
    """Train a version on the log and settings in `flow_input`, and return the result."""
    with open_flow_run("train", flow_input, lock_model=True) as resources:
        return run_train_pipeline(resources, flow_input.log, flow_input.settings)


@make_flow("trailvec-update")
def run_update_flow(flow_input: FlowInput) -> TrainResult | SkippedUpdate:
    """Update the champion as `flow_input` specifies, and return the result or why it was skipped."""
    with open_flow_run("update", flow_input, lock_model=True) as resources:
        return run_update_pipeline(resources, flow_input.log, flow_input.settings)


@make_flow("trailvec-refresh")
def run_refresh_flow(flow_input: FlowInput) -> TrainResult:
    """Register the champion again with the catalogue and rules in `flow_input`, and return the result."""
    with open_flow_run("refresh", flow_input, lock_model=True) as resources:
        return run_refresh_pipeline(resources, flow_input.settings)
