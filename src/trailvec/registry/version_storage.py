"""Storage and deletion of versions. A version is registered only while all of its files exist."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput, Metric
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from trailvec.model import Model
from trailvec.model.persistence import MANIFEST_FILE, save_model
from trailvec.registry import snapshots
from trailvec.registry.connection import EXISTING_RESOURCE_CODE, MISSING_RESOURCE_CODE, skip_mlflow_error
from trailvec.registry.locations import list_shared_artifacts, to_local_path
from trailvec.registry.pyfunc import add_mlflow_files
from trailvec.registry.runs import escape_markdown, format_mlflow_value
from trailvec.registry.versions import BASE_RUN_TAG, ModelRegistry, RegisteredVersion, fetch_all_pages
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.redaction import redact_urls

# Artifact directories of a run that are deleted with its version.
HOLDOUT_MODEL_ARTIFACT = "before_refit"
ALIGNMENT_ARTIFACT = "alignment"
_HIGHEST_VERSION_TAG = "highest_version"
_MODEL_ID_TAG = "model_id"
_MAX_NOTE_LENGTH = 2000


def get_next_version_number(registry: ModelRegistry) -> int:
    """Return the number that the registry will assign next.

    MLflow neither reuses nor lists a deleted version's number, so a tag records the highest.
    """
    highest_recorded = int(registry.get_tags().get(_HIGHEST_VERSION_TAG, 0))
    highest_listed = max((version.number for version in registry.list_versions()), default=0)
    return max(highest_recorded, highest_listed) + 1


def add_version(
    registry: ModelRegistry,
    run_id: str,
    model: Model,
    tags: Mapping[str, Any],
    metrics: Mapping[str, float],
    note: str,
    scratch_directory: Path,
) -> RegisteredVersion:
    """Log a model's files, then register it, and return the version. Hold the store's registry lock.

    Args:
        registry: The model's registry.
        run_id: The run that created the model.
        model: The model to store.
        tags: The version's tags.
        metrics: The metrics to attach to the logged model.
        note: Plain text for the version's description.
        scratch_directory: The run's temporary directory, where files are written before an upload.
    """
    client = registry.client
    logged_model = _log_model(registry, run_id, model, scratch_directory)
    model_id = logged_model.model_id
    # With the run's start time, these points equal the run's own, so MLflow stores them once.
    timestamp = client.get_run(run_id).info.start_time
    points = [Metric(name, float(value), timestamp, 0, model_id=model_id) for name, value in metrics.items()]
    client.log_batch(run_id, points)
    with skip_mlflow_error("BAD_REQUEST"):  # A server's response to a repeated request.
        client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
    if registry.get_registered_model() is None:
        with skip_mlflow_error(EXISTING_RESOURCE_CODE):
            client.create_registered_model(registry.name, description="Item vectors learned by trailvec.")
    version_tags = {name: format_mlflow_value(value) for name, value in tags.items()}
    version_tags[_MODEL_ID_TAG] = model_id
    # The table of versions shows the start of the description as it is, so the links do not come first.
    description = f"{escape_markdown(note)[:_MAX_NOTE_LENGTH]}\n{registry.format_links(run_id, model_id)}"
    entity = client.create_model_version(
        registry.name,
        logged_model.artifact_location,
        run_id,
        version_tags,
        description=description,
        model_id=model_id,
    )
    return RegisteredVersion.from_mlflow(entity)


def _log_model(registry: ModelRegistry, run_id: str, model: Model, scratch_directory: Path) -> Any:
    """Store the model's files, and return MLflow's LoggedModel."""
    client = registry.client
    expected_number = get_next_version_number(registry)
    # Unset values are omitted: MLflow sends params beyond 100 in a second request that cannot be retried.
    settings = {name: value for name, value in model.metadata.settings.items() if value not in (None, [], {})}
    params = {name: format_mlflow_value(value) for name, value in settings.items()}
    name = f"{registry.name.replace('.', '_')}-v{expected_number}"  # MLflow allows no dot in this name.
    logged_model = client.create_logged_model(registry.experiment_id, name, run_id, params=params)
    local_directory = to_local_path(logged_model.artifact_location)
    directory = local_directory or scratch_directory / logged_model.model_id
    numbered_model = replace(model, metadata=model.metadata.with_changes(model_version=expected_number))
    save_model(numbered_model, directory, scratch_directory)
    add_mlflow_files(directory, run_id=run_id, model_id=logged_model.model_id, artifact_path="model")
    if not local_directory:
        client.log_model_artifacts(logged_model.model_id, str(directory))
        registry.fetch_artifacts(logged_model.artifact_location, local_copy=directory)
    client.finalize_logged_model(logged_model.model_id, "READY")
    return logged_model


def link_version(registry: ModelRegistry, version: RegisteredVersion) -> RegisteredVersion:
    """Leave the version's run with one logged model and one version, and return that version.

    Interrupted attempts, and requests that a proxy repeated, may have created several of each. The earliest
    version is kept, and the manifest is corrected to name it. The function is idempotent.
    """
    client = registry.client
    model_id = version.tags[_MODEL_ID_TAG]
    copies = [other for other in registry.list_versions() if other.tags.get(_MODEL_ID_TAG) == model_id]
    if copies[0].number > int(registry.get_tags().get(_HIGHEST_VERSION_TAG, 0)):
        registry.set_tag(_HIGHEST_VERSION_TAG, str(copies[0].number))
    *duplicates, version = copies
    unaliased = [other for other in duplicates if other.number not in registry.get_aliases().values()]
    _delete_registry_entries(registry, unaliased)

    manifest_path = registry.fetch_model_directory(version) / MANIFEST_FILE
    manifest = json.loads(manifest_path.read_bytes())
    if manifest["model_version"] != version.number:  # Another machine registered a version in the meantime.
        with write_atomically(manifest_path) as temporary_path:
            temporary_path.write_text(json.dumps(manifest | {"model_version": version.number}, indent=1))
    if not to_local_path(version.source):
        client.log_model_artifact(model_id, str(manifest_path))

    run_filter = f"source_run_id = '{version.run_id}'"
    for logged_model in client.search_logged_models(registry.list_experiment_ids(), run_filter):
        if logged_model.model_id != model_id and _delete_directory(registry, logged_model.artifact_location):
            _delete_logged_model(registry, logged_model.model_id)
    link = json.dumps([{"name": registry.name, "version": version.number}])
    client.set_logged_model_tags(model_id, {"mlflow.modelVersions": link})
    return version


def delete_versions(
    registry: ModelRegistry, versions: list[RegisteredVersion], *, delete_reports: bool = False
) -> list[str]:
    """Delete versions with their files and snapshots. Hold the model's lock and the registry lock.

    All files that no remaining version needs are deleted, including those left by a killed run or prune.
    Runs keep their params and metrics.

    Args:
        registry: The model's registry.
        versions: The versions to delete.
        delete_reports: Whether their runs also lose report.html.

    Returns:
        The URIs of the directories that their storage would not delete, or that another store may use.
    """
    experiment_ids = registry.list_experiment_ids()
    _delete_registry_entries(registry, versions)
    remaining_versions = registry.list_versions(include_all_models=True)
    retained_run_ids = {version.run_id for version in remaining_versions}
    base_run_ids = {version.tags.get(BASE_RUN_TAG) for version in remaining_versions}
    deleted_run_ids = {version.run_id for version in versions}
    search = partial(registry.client.search_logged_models, experiment_ids)
    shared_uris = list_shared_artifacts(registry.store) if registry.is_local else set()
    undeleted_uris = []
    for logged_model in fetch_all_pages(search) if experiment_ids else []:
        run_id = logged_model.source_run_id
        if run_id in retained_run_ids:
            continue
        run = registry.find_run(run_id)
        is_finished_trailvec_run = run and "command" in run.data.tags and run.info.status != "RUNNING"
        if not (is_finished_trailvec_run or run_id in deleted_run_ids):
            continue
        if logged_model.artifact_location in shared_uris:
            undeleted_uris.append(logged_model.artifact_location)
            continue
        is_base_run = run_id in base_run_ids
        uris = _list_version_artifacts(run.info.artifact_uri, is_base_run) if run else []
        uris.append(logged_model.artifact_location)
        if run and delete_reports:
            _delete_report(registry, run.info.artifact_uri)
        failed_uris = [redact_urls(uri) for uri in uris if not _delete_directory(registry, uri)]
        undeleted_uris += failed_uris
        # While the logged model exists, the next prune finds the run again.
        if not (failed_uris or is_base_run):
            _delete_logged_model(registry, logged_model.model_id)
    snapshots.prune_snapshots(registry, {version.tags.get("snapshot") for version in remaining_versions})
    return undeleted_uris


def _list_version_artifacts(artifact_uri: str, is_base_run: bool) -> list[str]:
    """Return the URIs to delete with a run's version. Later updates need their base run's holdout model."""
    names = [ALIGNMENT_ARTIFACT, snapshots.SNAPSHOT_ARTIFACT]
    if not is_base_run:
        names.append(HOLDOUT_MODEL_ARTIFACT)
    return [f"{artifact_uri}/{name}" for name in names]


def _delete_registry_entries(registry: ModelRegistry, versions: list[RegisteredVersion]) -> None:
    for version in versions:
        with skip_mlflow_error(MISSING_RESOURCE_CODE):
            registry.client.delete_model_version(registry.name, str(version.number))


def _delete_logged_model(registry: ModelRegistry, model_id: str) -> None:
    with skip_mlflow_error(MISSING_RESOURCE_CODE):
        registry.client.delete_logged_model(model_id)


def _delete_report(registry: ModelRegistry, artifact_uri: str) -> None:
    """Delete a run's report.html, where its storage allows that."""
    repository = get_artifact_repository(registry.relocate_uri(artifact_uri), tracking_uri=registry.uri)
    with suppress(MlflowException, NotImplementedError, OSError):
        repository.delete_artifacts("report.html")


def _delete_directory(registry: ModelRegistry, uri: str) -> bool:
    """Delete the artifacts at uri, and return False if the storage or the user's permissions forbid that."""
    repository = get_artifact_repository(registry.relocate_uri(uri), tracking_uri=registry.uri)
    try:
        if repository.list_artifacts():
            repository.delete_artifacts()
    except MlflowException, NotImplementedError, OSError:
        return False
    return True
