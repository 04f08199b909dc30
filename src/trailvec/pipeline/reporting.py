"""Supply a version's HTML report with its status in the registry, and log the report to MLflow."""

from contextlib import suppress
from datetime import UTC, datetime

from trailvec.errors import ArtifactError, StoreError
from trailvec.experiments.results import parse_experiment_results
from trailvec.model import Model
from trailvec.model.metadata import ModelMetadata
from trailvec.model.persistence import read_manifest
from trailvec.registry import CHAMPION_ALIAS, open_registry
from trailvec.report import RegistryStatus, write_report
from trailvec.report.explorer import ExplorerData
from trailvec.settings import Settings
lazy from trailvec.pipeline.context import RunContext
lazy from trailvec.registry.versions import REFERENCE_TAG, ModelRegistry, RegisteredVersion


def log_report(context: RunContext, model: Model, version: RegisteredVersion, explorer: ExplorerData) -> None:
    """Write a version's report and log it to the run. Call it after the alias has moved.

    Args:
        context: The run's context.
        model: The version's model.
        version: The registered version. If an interrupted run registered it, that run gets a copy too.
        explorer: The lists that the report shows.
    """
    registry = context.registry
    report_path = context.workspace.create_directory() / "report.html"
    write_report(model, report_path, _read_registry_status(registry, version), explorer=explorer)
    context.tracked_run.log_file(report_path)
    if version.run_id != context.tracked_run.id and registry.find_run(version.run_id):
        registry.client.log_artifact(version.run_id, str(report_path))


def find_registry_status(metadata: ModelMetadata, settings: Settings) -> RegistryStatus | None:
    """Return a model's status, or None if the registry is unreachable or does not hold this exact model.

    Args:
        metadata: The metadata of a model, which may have been copied from another store.
        settings: Locates the registry.
    """
    if not (metadata.model_version and metadata.run_id):
        return None
    model_settings = settings.with_changes(name=metadata.settings["name"])
    with suppress(ArtifactError, StoreError), open_registry(model_settings) as registry:
        version = registry.get_version(metadata.model_version)
        if version and version.run_id == metadata.run_id:
            return _read_registry_status(registry, version)
    return None


def _read_registry_status(registry: ModelRegistry, version: RegisteredVersion) -> RegistryStatus:
    tags = version.tags
    reference_manifest = None
    if reference := registry.get_version(int(tags.get(REFERENCE_TAG, 0))):
        with suppress(ArtifactError, StoreError):  # The version may have replaced a corrupt champion.
            reference_manifest = read_manifest(registry.fetch_model_directory(reference))
    champion_number = registry.get_aliases().get(CHAMPION_ALIAS)
    return RegistryStatus(
        datetime.now(UTC),
        champion_number,
        tags.get("gate"),
        tags.get("decision"),
        reference_manifest,
        parse_experiment_results(tags),
    )
