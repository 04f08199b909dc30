"""A connection to MLflow for one model: its experiment, and local access to its artifacts."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from trailvec.errors import SettingsError
from trailvec.registry import local_database
from trailvec.registry.locations import resolve_uri, to_local_path
from trailvec.settings import Settings
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.redaction import redact_urls
from trailvec.utils.store import Store, list_newest_first

MAX_CACHED_DOWNLOADS = 8
MISSING_RESOURCE_CODE = "RESOURCE_DOES_NOT_EXIST"
EXISTING_RESOURCE_CODE = "RESOURCE_ALREADY_EXISTS"
WORKFLOW_QUERY = "workflowType=machine_learning"
"""Without it in a link, MLflow's UI switches to its menu for generative models."""
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Without this tag, the UI opens on its pages for language models."""


class MlflowConnection:
    """Access to the experiment and artifacts of the model that settings.name names.

    Attributes:
        client: The MLflow client.
        settings: The settings of the current command.
        store: The local store, which holds locks and downloads even if MLflow is shared.
        name: The registered model's name.
        uri: The tracking URI.
        is_local: Whether runs and versions are in the store's own database.
        experiment_name: The name of the experiment that holds the model's runs.
    """

    def __init__(self, client: MlflowClient, settings: Settings) -> None:
        self.client = client
        self.settings = settings
        self.store = Store.from_settings(settings)
        self.name = settings.name
        self.uri = local_database.get_tracking_uri(self.store)
        self.is_local = local_database.is_in_use(self.store)
        self.experiment_name = f"trailvec-{self.name}"

    @cached_property
    def experiment(self) -> Any:
        """MLflow's Experiment for new runs, which is created or restored if necessary."""
        client = self.client
        location = self._get_artifact_location()
        is_location_required = self.is_local or self.settings.artifact_root
        with self.store.acquire_lock("database"):
            existing = client.get_experiment_by_name(self.experiment_name)
            if existing:
                if existing.lifecycle_stage == "deleted":
                    client.restore_experiment(existing.experiment_id)
                if not is_location_required or existing.artifact_location == location:
                    return existing
                # An experiment's location cannot change, so another artifact_root needs a new experiment.
                archive_name = f"{self.experiment_name} ({existing.experiment_id})"
                client.rename_experiment(existing.experiment_id, archive_name)
            with skip_mlflow_error(EXISTING_RESOURCE_CODE):
                client.create_experiment(self.experiment_name, location, _EXPERIMENT_TAGS)
            return client.get_experiment_by_name(self.experiment_name)

    @property
    def experiment_id(self) -> str:
        """The id of the experiment for new runs."""
        return str(self.experiment.experiment_id)

    def list_experiment_ids(self) -> list[str]:
        """Return the ids of the model's experiment and of earlier ones with another artifact location."""
        experiments = self.client.search_experiments(filter_string=f"name LIKE '{self.experiment_name}%'")
        return [
            experiment.experiment_id
            for experiment in experiments
            if experiment.name.partition(" (")[0] == self.experiment_name
        ]

    def describe_sharing_limitation(self) -> str | None:
        """Return a note if the database is shared but the artifacts are in this store, and otherwise None."""
        directory = to_local_path(self.experiment.artifact_location)
        if self.is_local or not directory or not directory.is_relative_to(self.store.root):
            return None
        return f"Only those who can read {directory} can use this model. To share it, set artifact_root."

    def format_links(self, run_id: str, model_id: str) -> str:
        """Return Markdown links, for MLflow's UI, to the logged model's files and to the run's report."""
        experiment_page = f"#/experiments/{self.experiment_id}"
        return (
            f"[This version's files]({experiment_page}/models/{model_id}/artifacts?{WORKFLOW_QUERY}) | "
            f"[Its report]({experiment_page}/runs/{run_id}/artifacts/report.html?{WORKFLOW_QUERY})"
        )

    def relocate_uri(self, uri: str) -> str:
        """Return the current location of a recorded artifact URI, which differs if the store has moved."""
        return resolve_uri(self.store, uri) if self.is_local else uri

    def find_run(self, run_id: str | None) -> Any:
        """Return MLflow's Run, or None if run_id is None or `mlflow gc` has removed the run."""
        with skip_mlflow_error(MISSING_RESOURCE_CODE):
            return self.client.get_run(run_id) if run_id else None
        return None

    def find_run_artifact(self, run_id: str, name: str) -> Path | None:
        """Return a local path to the run's artifact directory of this name, or None if it has none."""
        run = self.find_run(run_id)
        if run is None:
            return None
        uri = f"{self.relocate_uri(run.info.artifact_uri)}/{name}"
        if directory := to_local_path(uri):
            return directory if directory.is_dir() else None
        return self.fetch_artifacts(uri) if self.client.list_artifacts(run_id, name) else None

    def fetch_artifacts(self, uri: str, local_copy: Path | None = None) -> Path:
        """Return a local directory with the artifacts at uri. Remote ones are cached in the store.

        Args:
            uri: The location of an artifact directory.
            local_copy: A directory with the same files, which are moved to the cache instead of downloaded.
        """
        if path := to_local_path(self.relocate_uri(uri)):
            return path
        downloads = self.store.ensure_directory("downloads")
        target = downloads / hashlib.sha256(uri.encode()).hexdigest()[:16]
        with self.store.acquire_lock("downloads"):
            if not target.exists():
                self._download_artifacts(uri, target, local_copy)
            os.utime(target)
            incomplete_downloads = downloads.glob(".*")
            for directory in [*list_newest_first(downloads)[MAX_CACHED_DOWNLOADS:], *incomplete_downloads]:
                shutil.rmtree(directory, ignore_errors=True)
        return target

    def discard_download(self, directory: Path) -> bool:
        """Delete directory if it is a cached download, so that it is fetched again. Return whether it was."""
        if directory.parent != self.store.root / "downloads":
            return False
        with self.store.acquire_lock("downloads"):
            shutil.rmtree(directory, ignore_errors=True)
        return True

    def _download_artifacts(self, uri: str, target: Path, local_copy: Path | None) -> None:
        with write_atomically(target) as temporary_directory:
            temporary_directory.mkdir()
            incoming = temporary_directory / ".incoming"
            source = local_copy or download_artifacts(uri, dst_path=str(incoming), tracking_uri=self.uri)
            for path in Path(source).iterdir():
                path.rename(temporary_directory / path.name)
            shutil.rmtree(incoming, ignore_errors=True)

    def _get_artifact_location(self) -> str | None:
        """Return the artifact URI for a new experiment, or None to let the tracking server choose."""
        if root := self.settings.artifact_root:
            if redact_urls(root) != root:
                raise SettingsError("MLflow records artifact_root, so give its login in the environment.")
            root = root.rstrip("/") if "://" in root else Path(root).expanduser().resolve().as_uri()
            return f"{root}/{self.name}"
        if self.uri.startswith("http"):
            return None
        # Whoever can open a shared SQLite file can also read the directory that holds it.
        sqlite_path = local_database.parse_sqlite_uri(self.uri)
        directory = sqlite_path.parent if sqlite_path else self.store.root
        return (directory / "artifacts" / self.name).as_uri()


@contextmanager
def skip_mlflow_error(error_code: str) -> Iterator[None]:
    """Suppress an MlflowException with this error_code, such as a request meets when it is retried."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise
