"""Patches that make a flow cheap, for tests whose subject is neither Prefect nor how a stage is built.

DuckDB, training, the gate and MLflow stay real. Tests marked `real_flows` run without these patches.
"""

import hashlib
import json
import shutil
from contextlib import contextmanager
from uuid import uuid4

from filelock import FileLock
lazy import prefect
lazy from prefect.utilities.annotations import BaseAnnotation

from trailvec.utils.environment import limit_garbage_collection, patch_environment, use_library_environment
from trailvec.utils.store import Store
lazy from trailvec.pipeline.cache import Workspace
lazy from trailvec.registry.wheel import write_wheel


def build_once(path, build):
    """Return the directory `path`, which build(directory) fills in the first test process to request it."""
    with FileLock(f"{path}.lock"):
        if not path.exists():
            path.mkdir()
            try:
                build(path)
            except BaseException:
                shutil.rmtree(path)
                raise
    return path


def bypass_prefect(monkeypatch):
    """Call the functions of flows and tasks directly, with no Prefect engine, retries or server."""

    @contextmanager
    def connect_without_server(settings, *_, **__):
        store = Store.from_settings(settings)
        with store.translate_errors(), use_library_environment(), limit_garbage_collection():
            yield None

    def call_flow(flow, *arguments, **options):
        with patch_environment({"PREFECT__RUNTIME__FLOW_RUN__ID": str(uuid4())}):
            return flow.fn(*arguments, **options)

    def call_task(task, *arguments, **options):
        options = {name: _unwrap_annotation(value) for name, value in options.items()}
        return task.fn(*map(_unwrap_annotation, arguments), **options)

    monkeypatch.setattr("trailvec.flows.api.connect_prefect", connect_without_server)
    monkeypatch.setattr(prefect.Flow, "__call__", call_flow)
    monkeypatch.setattr(prefect.Task, "__call__", call_task)
    monkeypatch.setattr("prefect.events.utilities.should_emit_events", lambda: False)


def _unwrap_annotation(value):
    return value.unwrap() if isinstance(value, BaseAnnotation) else value


def share_builds(monkeypatch, shared_directory):
    """Build each distinct stage once in `shared_directory`, and copy it for later tests.

    A store's own cache works as usual, so a copied stage counts as built and not as reused.
    """
    run_cached_stage = Workspace.run_cached_stage

    def run_shared_stage(workspace, name, inputs, build):
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()
        shared_output = shared_directory / f"{name}-{key}"

        def copy_or_build(output_directory):
            with FileLock(f"{shared_output}.lock"):
                if shared_output.exists():
                    shutil.copytree(shared_output, output_directory, dirs_exist_ok=True)
                    return True
                is_cacheable = build(output_directory) is not False
                if is_cacheable:
                    shutil.copytree(output_directory, shared_output)
                return is_cacheable

        return run_cached_stage(workspace, name, inputs, copy_or_build)

    monkeypatch.setattr(Workspace, "run_cached_stage", run_shared_stage)


def share_wheel(monkeypatch, shared_directory):
    """Build the wheel that each model stores once in `shared_directory`, and copy it for later models."""

    def copy_wheel(output_directory):
        (wheel,) = build_once(shared_directory / "wheel", write_wheel).iterdir()
        return wheel.copy_into(output_directory)

    monkeypatch.setattr("trailvec.registry.pyfunc.write_wheel", copy_wheel)
