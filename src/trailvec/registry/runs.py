"""MLflow runs: their creation, logging and termination."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from trailvec.registry.connection import MlflowConnection
from trailvec.utils.error_redaction import redact_error_message
from trailvec.utils.redaction import redact_urls

WORKSPACE_TAG = "trailvec.workspace"
_REQUEST_ID_TAG = "trailvec.request"
_MAX_VALUE_LENGTH = 5000
"""Characters. MLflow truncates params at 6,000 and tags at 8,000."""
_MAX_DATASET_NAME_LENGTH = 200
_DATASET_DIGEST_LENGTH = 12


@dataclass(frozen=True)
class TrackedRun:
    """An active MLflow run. Logging the same value again has no effect, so a task can be retried.

    Attributes:
        connection: The connection that created it.
        id: Its run id.
        start_time: Milliseconds since 1970. It is the timestamp of every metric, because MLflow stores
            identical points only once.
    """

    connection: MlflowConnection
    id: str
    start_time: int

    def log_params(self, params: Mapping[str, Any]) -> None:
        """Log params by name, as text. MLflow does not allow a logged param to change."""
        entities = [Param(name, format_mlflow_value(value)) for name, value in params.items()]
        self.connection.client.log_batch(self.id, params=entities)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log metrics by name, at step 0."""
        entities = [Metric(name, float(value), self.start_time, 0) for name, value in metrics.items()]
        self.connection.client.log_batch(self.id, metrics=entities)

    def log_curve(self, name: str, values: list[float]) -> None:
        """Log values as the metric of this name, at steps from 1."""
        points = [Metric(name, float(value), self.start_time, step) for step, value in enumerate(values, 1)]
        self.connection.client.log_batch(self.id, metrics=points)

    def log_tags(self, tags: Mapping[str, Any]) -> None:
        """Set tags by name, as text."""
        entities = [RunTag(name, format_mlflow_value(value)) for name, value in tags.items()]
        self.connection.client.log_batch(self.id, tags=entities)

    def log_dataset(self, name: str, digest: str, source: str, profile: Mapping[str, int]) -> None:
        """Record the run's training data.

        Args:
            name: The name that the UI shows.
            digest: The hex digest of the data, of which a prefix is recorded.
            source: The data's paths or URLs.
            profile: Sizes by name, such as the number of events.
        """
        dataset = Dataset(
            name=name[:_MAX_DATASET_NAME_LENGTH],
            digest=digest[:_DATASET_DIGEST_LENGTH],
            source_type="local",
            source=json.dumps({"uri": format_mlflow_value(source)}),
            profile=json.dumps(profile),
        )
        tags = [InputTag("mlflow.data.context", "training")]
        self.connection.client.log_inputs(self.id, [DatasetInput(dataset, tags)])

    def log_json(self, name: str, value: Any) -> None:
        """Log a JSON value as the artifact file of this name."""
        self.connection.client.log_text(self.id, json.dumps(value, indent=1), name)

    def log_file(self, path: Path, artifact_directory: str | None = None) -> None:
        """Log the file at path, in artifact_directory or else at the root of the run's artifacts."""
        self.connection.client.log_artifact(self.id, str(path), artifact_directory)

    def log_directory(self, directory: Path, name: str) -> None:
        """Log the contents of directory as the artifact directory of this name."""
        self.connection.client.log_artifacts(self.id, str(directory), name)

    def set_description(self, name: str, description: str) -> None:
        """Set the run's name and its Markdown description."""
        self.log_tags({"mlflow.runName": name, "mlflow.note.content": description})


@contextmanager
def start_tracked_run(
    connection: MlflowConnection, name: str, tags: Mapping[str, str]
) -> Iterator[TrackedRun]:
    """Yield a new run with this name and these tags. It ends as FAILED if the block raises, else FINISHED."""
    client = connection.client
    request_id = secrets.token_hex(8)
    info = client.create_run(
        connection.experiment_id, tags={**tags, _REQUEST_ID_TAG: request_id}, run_name=name
    ).info
    if not connection.is_local:
        # A request that was retried after its response was lost has created a duplicate run.
        for created_run in client.search_runs(
            [connection.experiment_id], f"tags.`{_REQUEST_ID_TAG}` = '{request_id}'"
        ):
            if created_run.info.run_id != info.run_id:
                client.delete_run(created_run.info.run_id)
    run = TrackedRun(connection, info.run_id, info.start_time)
    try:
        yield run
    except BaseException as error:
        # If the server or the disk has failed, this fails too, and the next run calls fail_dead_runs.
        with suppress(Exception):
            client.set_terminated(run.id, "FAILED")
            message = redact_error_message(error)
            run.log_tags({"error": message, "mlflow.note.content": f"**Failed.** {escape_markdown(message)}"})
        raise
    client.set_terminated(run.id)


def fail_dead_runs(connection: MlflowConnection, is_owner_dead: Callable[[str], bool]) -> None:
    """Mark as FAILED every RUNNING run, of any model, whose process was killed.

    Args:
        connection: The connection to search.
        is_owner_dead: Returns whether the process that a WORKSPACE_TAG value identifies has ended.
    """
    client = connection.client
    experiments = client.search_experiments(filter_string="name LIKE 'trailvec-%'")
    if not experiments:
        return
    experiment_ids = [experiment.experiment_id for experiment in experiments]
    for run in client.search_runs(experiment_ids, "attributes.status = 'RUNNING'"):
        run_id = run.info.run_id
        # The status is read again because the run may have ended normally since the search.
        if (
            is_owner_dead(run.data.tags.get(WORKSPACE_TAG, ""))
            and client.get_run(run_id).info.status == "RUNNING"
        ):
            client.set_tag(run_id, "error", "The process died.")
            client.set_terminated(run_id, "FAILED")


def escape_markdown(text: str) -> str:
    """Return text, which may hold item ids or file names, escaped for a Markdown description."""
    return re.sub(r"[\\`*\[\]]|(?<![^\W_])_", r"\\\g<0>", text).replace("<", "&lt;")


def format_mlflow_value(value: Any) -> str:
    """Return value as the text of a param or tag: comma-separated if a collection, redacted and truncated."""
    if isinstance(value, dict):
        value = [f"{key}={element}" for key, element in value.items()]
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return str(redact_urls(text))[:_MAX_VALUE_LENGTH]
