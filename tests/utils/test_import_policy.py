"""The `trailvec` program skips the imports that it does not need, and the libraries still work."""

import subprocess
import sys

from commands import TRAILVEC

REGISTRY_SCRIPT = """
import sys

from trailvec.utils.import_policy import install_import_policy

install_import_policy()
import pyarrow as pa

from trailvec import DataError, schemas
from trailvec.registry import open_registry
from trailvec.registry.runs import start_tracked_run
from trailvec.settings import Settings

with open_registry(Settings(), create=True) as registry, start_tracked_run(registry, "run", {}) as run:
    run.log_metrics({"loss": 0.5})
    run.log_json("values.json", [1])
    registry.client.create_registered_model("items")
    assert registry.find_run(run.id).data.metrics == {"loss": 0.5}
try:
    schemas.validate_table("vectors", pa.table({"item": ["a", "a"], "vector": [[1.0], [1.0]]}))
except DataError as error:
    print(error)
assert not any(map(sys.modules.get, ["mlflow.genai.judges", "hypothesis", "polars"]))
"""


def test_mlflow_and_pandera_work_without_their_unused_modules(tmp_path):
    command = [sys.executable, "-c", REGISTRY_SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "violates its schema" in process.stdout


def test_program_exits_with_the_commands_status_and_output(tmp_path):
    process = subprocess.run([*TRAILVEC, "similar", "a"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2
    assert "There are no models" in process.stderr
