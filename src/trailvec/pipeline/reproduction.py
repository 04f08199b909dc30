"""Retrain a version from its recorded settings and snapshot, and compare the result with the stored model."""

from typing import TypedDict

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.errors import ArtifactError
from trailvec.evaluation import fit_holdout_model
from trailvec.evaluation.relations.fitting import set_rare_item_ranking
from trailvec.model import Model
from trailvec.model.finalization import strip_catalog_weights
from trailvec.model.manifest import FORMAT_VERSION, Manifest
from trailvec.model.persistence import get_library_versions, read_manifest
from trailvec.pipeline import alignment
from trailvec.pipeline.context import RunResources
from trailvec.pipeline.fitting import refit_model, update_model
from trailvec.pipeline.provenance import collect_provenance
from trailvec.registry import snapshots
from trailvec.registry.version_storage import ALIGNMENT_ARTIFACT
from trailvec.registry.versions import ModelRegistry, RegisteredVersion
from trailvec.settings import Settings, parse_settings
from trailvec.settings.inheritance import inherit_settings
from trailvec.utils.hashing import hash_directory
from trailvec.utils.redaction import SQL_SETTINGS

_COMPARISON_BATCH_SIZE = 65_536
_RECORDED_SETTINGS = Settings.model_fields.keys() - SQL_SETTINGS
"""The snapshot replaces the log, so the SQL that read the log is not needed."""


class InputChange(TypedDict):
    """The recorded and the current value of one input."""

    recorded: str | None
    now: str | None


class ReproductionResult(TypedDict):
    """The fields of `trailvec reproduce --json`.

    Attributes:
        identical: Whether the retrained model equals the stored one.
        same_scoring: Whether its rankers and statistics do.
        version: The version that was retrained.
        digest: The retrained model's digest, before any rotation.
        recorded_digest: The digest in the version's manifest.
        warm_start: The version whose vectors initialized the training.
        aligned_to: The version onto which the vectors were rotated.
        differs: Each of the data, the code, the CPU and the libraries that has changed since.
        distance: If the models are not identical, measures of their difference.
        run_id: The MLflow run of the reproduction.
    """

    identical: bool
    same_scoring: bool
    version: int
    digest: str
    recorded_digest: str | None
    warm_start: int | None
    aligned_to: int | None
    differs: dict[str, InputChange]
    distance: dict[str, float | None]
    run_id: str


def run_reproduction_pipeline(
    resources: RunResources, reference: str, settings: Settings
) -> ReproductionResult:
    """Retrain a version, record the comparison in MLflow, and return it.

    Args:
        resources: The open run.
        reference: A version number or an alias.
        settings: The user's settings, of which only `threads` and `memory_limit` affect the training.
    """
    result = resources.run_stage("retrain", _reproduce_version, resources, reference, settings)
    tracked_run = resources.tracked_run
    tracked_run.log_json(
        "reproduction.json", {key: value for key, value in result.items() if key != "run_id"}
    )
    tracked_run.log_tags(
        {"identical": result["identical"], "mlflow.runName": f"reproduce v{result['version']}"}
    )
    return result


def _reproduce_version(resources: RunResources, reference: str, settings: Settings) -> ReproductionResult:
    """Retrain without the stage cache, which would only compare the version with itself."""
    registry = resources.registry
    version = registry.resolve_version(reference)
    directory = registry.fetch_model_directory(version)
    stored_model, manifest = Model.open(directory), read_manifest(directory)
    snapshot_directory = snapshots.find_snapshot(registry, version.run_id, str(manifest.snapshot))
    model = _retrain_model(registry, version, manifest, Corpus.open(snapshot_directory), settings)
    digest = model.digest()
    if manifest.alignment.to:
        rotation_directory = registry.find_run_artifact(version.run_id, ALIGNMENT_ARTIFACT)
        if rotation_directory is None:
            raise ArtifactError(
                f"The rotation of version {version.number} is missing from its run's artifacts."
            )
        model = alignment.rotate_model(model, np.load(rotation_directory / alignment.ROTATION_FILE))

    has_same_vectors = digest == manifest.digest and model.digest() == stored_model.digest()
    has_same_scoring = _has_same_scoring(model, stored_model)
    # The current code cannot produce the rankers of an older format.
    is_older_format = (manifest.trained_format or manifest.format_version) < FORMAT_VERSION
    is_identical = has_same_vectors and (has_same_scoring or is_older_format)
    return ReproductionResult(
        identical=is_identical,
        same_scoring=has_same_scoring,
        version=version.number,
        digest=digest,
        recorded_digest=manifest.digest,
        warm_start=manifest.warm_start,
        aligned_to=manifest.alignment.to,
        differs=_find_changed_inputs(manifest, hash_directory(snapshot_directory)),
        distance={} if is_identical else _measure_distance(model, stored_model),
        run_id=resources.tracked_run.id,
    )


def _retrain_model(
    registry: ModelRegistry,
    version: RegisteredVersion,
    manifest: Manifest,
    corpus: Corpus,
    user_settings: Settings,
) -> Model:
    """Return the version's model as the current code trains it, before any rotation."""
    machine_settings = parse_settings(user_settings.model_dump(include={"threads", "memory_limit"}))
    # A manifest without `refit` predates the setting, and its refit restarted.
    recorded = {"refit": "restart"} | manifest.settings
    settings = inherit_settings(machine_settings, recorded, _RECORDED_SETTINGS)
    parent_model = None
    if manifest.warm_start:
        parent = registry.get_version(manifest.warm_start)
        if parent is None:
            raise ArtifactError(
                f"Version {version.number} was trained on from version {manifest.warm_start}, which has been "
                "deleted. Reproduce a newer version, or keep more with `prune --keep` or keep_versions."
            )
        parent_model = Model.open(registry.fetch_model_directory(parent))
    if manifest.update and parent_model:
        return update_model(corpus, settings, parent_model, manifest.update.since)
    return refit_model(corpus, settings, fit_holdout_model(corpus, settings), parent_model)


def _has_same_scoring(model: Model, stored_model: Model) -> bool:
    """Return whether the rankers, apart from their catalogue weights, and the statistics are equal."""
    return _list_rankers(model) == _list_rankers(stored_model) and all(
        np.array_equal(array, stored_model.arrays.get(name, ())) for name, array in model.arrays.items()
    )


def _list_rankers(model: Model) -> list[object]:
    rankers = sorted(strip_catalog_weights(model.rankers).items())
    # The rare items' fallback is selected with the catalogue, as the content weights are.
    return [
        (list_type, set_rare_item_ranking(ranker_set.deployed, False), ranker_set.vectors)
        for list_type, ranker_set in rankers
    ]


def _find_changed_inputs(manifest: Manifest, snapshot_digest: str) -> dict[str, InputChange]:
    recorded = {"data": str(manifest.snapshot), "code": manifest.code, "cpu": manifest.cpu}
    recorded |= manifest.libraries
    current = {"data": snapshot_digest} | collect_provenance() | get_library_versions()
    return {
        name: InputChange(recorded=recorded.get(name), now=current.get(name))
        for name in recorded | current
        if recorded.get(name) != current.get(name)
    }


def _measure_distance(model: Model, stored_model: Model) -> dict[str, float | None]:
    rotation = alignment.find_rotation(model, stored_model)
    return {
        "largest_difference": _find_largest_difference(model, stored_model),
        "drift": alignment.measure_drift(model, stored_model, rotation),
        "neighbour_churn": alignment.measure_neighbour_churn(model, stored_model),
    }


def _find_largest_difference(model: Model, stored_model: Model) -> float | None:
    """Return the largest absolute difference of a vector component, or None if the vocabularies differ."""
    if not model.vocabulary["item"].equals(stored_model.vocabulary["item"]):
        return None
    batch_maxima = []
    for table_name in ("input_vectors", "context_vectors"):
        table, stored_table = getattr(model, table_name), getattr(stored_model, table_name)
        for start in range(0, len(table), _COMPARISON_BATCH_SIZE):
            batch = slice(start, start + _COMPARISON_BATCH_SIZE)
            batch_maxima.append(float(np.abs(table[batch] - stored_table[batch]).max()))
    return max(batch_maxima)
