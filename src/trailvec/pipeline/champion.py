"""Locate the champion and the artifacts that a run reads from it."""

from dataclasses import dataclass
from pathlib import Path

from trailvec.errors import ArtifactError
from trailvec.gate.pair_rules import read_pair_rules
from trailvec.gate.versions import has_earlier_cutoff, parse_ingestion_report
from trailvec.ingest import IngestionReport
from trailvec.model import Model
from trailvec.model.persistence import read_manifest
from trailvec.registry.version_storage import HOLDOUT_MODEL_ARTIFACT
from trailvec.registry.versions import BASE_RUN_TAG, ModelRegistry
from trailvec.settings import Settings


@dataclass(frozen=True)
class ChampionLocation:
    """The champion at the start of a run.

    Attributes:
        number: Its version, or None if the model has no champion.
        directory: Its local files, or None if it is absent or cannot be loaded.
        note: Why `directory` is None.
    """

    number: int | None
    directory: Path | None = None
    note: str | None = None

    def require_directory(self) -> Path:
        """Return `directory`, which the caller has already checked."""
        assert self.directory is not None
        return self.directory


def run_champion_stage(registry: ModelRegistry, settings: Settings) -> ChampionLocation:
    """Return the champion, after validating the gate's pair files, so that a bad one fails before training.

    Args:
        registry: The model's registry.
        settings: Names the files `required_pairs` and `forbidden_pairs`.
    """
    read_pair_rules(settings)
    return find_champion(registry)


def find_champion(registry: ModelRegistry, retry_download: bool = True) -> ChampionLocation:
    """Return the champion's location. A corrupt champion is no error, so that it can be replaced.

    Args:
        registry: The model's registry.
        retry_download: Whether to download the champion once more if the local copy is corrupt.
    """
    version = registry.get_champion()
    if version is None:
        return ChampionLocation(None, note="There is no champion to compare with.")
    directory = registry.fetch_model_directory(version)
    try:
        parse_ingestion_report(Model.open(directory).metadata)
    except (ArtifactError, ValueError) as error:
        if retry_download and registry.discard_download(directory):
            return find_champion(registry, retry_download=False)
        cause = error if isinstance(error, ArtifactError) else "It was not made by `trailvec train`."
        return ChampionLocation(
            version.number,
            note=f"The champion cannot be compared with, so data and ranking were not checked. {cause}",
        )
    return ChampionLocation(version.number, directory)


def find_warm_start_directory(
    champion: ChampionLocation, ingestion_report: IngestionReport, settings: Settings
) -> Path | None:
    """Return the champion's directory if `warm_start` is set and its vectors are usable, and else None.

    Args:
        champion: The run's champion.
        ingestion_report: Describes the run's log.
        settings: The run's final settings.
    """
    if not settings.warm_start or champion.directory is None:
        return None
    manifest = read_manifest(champion.directory)
    if any(manifest.settings[name] != getattr(settings, name) for name in ("task", "dim")):
        return None
    # A newer champion was trained on events after this run's cutoff.
    if has_earlier_cutoff(ingestion_report, parse_ingestion_report(manifest)):
        return None
    return champion.directory


def find_holdout_model_directory(registry: ModelRegistry, number: int | None) -> Path | None:
    """Return the directory of a version's model from before its refit, or None if none is left.

    An update has trained on every event, so it is represented by the full training that began its chain.

    Args:
        registry: The model's registry.
        number: The version.
    """
    while version := registry.get_version(number):
        directory = registry.find_run_artifact(version.run_id, HOLDOUT_MODEL_ARTIFACT)
        if directory or "updates" not in version.tags:
            return directory
        if BASE_RUN_TAG in version.tags:
            return registry.find_run_artifact(version.tags[BASE_RUN_TAG], HOLDOUT_MODEL_ARTIFACT)
        number = int(version.tags["warm_start"])
    return None
