"""Resolution of a model reference: a version number, an alias, a models:/ URI or a directory."""

import os
import re
from pathlib import Path
from typing import Any

from trailvec.data.corpus import Corpus
from trailvec.errors import ArtifactError
from trailvec.model import Model
from trailvec.model.persistence import MANIFEST_FILE, read_manifest
from trailvec.registry import CHAMPION_ALIAS, local_database, open_registry, snapshots
from trailvec.registry.locations import find_model_uri, to_local_path
from trailvec.settings import Settings, parse_settings
from trailvec.utils.filesystem import restore_directory
from trailvec.utils.store import Store

ModelReference = str | int | os.PathLike[str]


def load(model: ModelReference = CHAMPION_ALIAS, **settings: Any) -> Model:
    """Return a stored model, with its checksums verified and its tables memory-mapped.

    Args:
        model: An alias, a version's number, a URI such as "models:/items@champion", or a model's directory.
        **settings: `store` and `name` say where to look for an alias or a number. trailvec.toml is not read.
    """
    return Model.open(resolve_model_directory(model, parse_settings(settings)))


def resolve_model_directory(model: ModelReference | None, settings: Settings) -> Path:
    """Return the local directory of a model. MLflow is imported only for a shared registry or remote storage.

    Args:
        model: The reference, or None for the champion.
        settings: Provides the store and the model's name.
    """
    if directory := _parse_directory(model):
        return directory
    reference, settings = resolve_registered_reference(model, settings)
    store = Store.from_settings(settings)
    uri = find_model_uri(store, settings.name, reference) if local_database.is_in_use(store) else ""
    if directory := to_local_path(uri):
        return directory
    with open_registry(settings) as registry:
        return registry.fetch_model_directory(registry.resolve_version(reference))


def load_snapshot(model: ModelReference | None, settings: Settings) -> Corpus:
    """Return the sessions that a model was trained on. The arguments are resolve_model_directory's."""
    manifest = read_manifest(resolve_model_directory(model, settings))
    if not (manifest.snapshot and manifest.run_id):
        raise ArtifactError(f"{model} was not made by `trailvec train`, so its sessions were not kept.")
    directory = snapshots.find_local_snapshot(Store.from_settings(settings), manifest.snapshot)
    if not directory:
        with open_registry(settings) as registry:
            directory = snapshots.find_snapshot(registry, manifest.run_id, manifest.snapshot)
    return snapshots.open_stored_snapshot(directory, manifest.snapshot)


def resolve_registered_reference(model: ModelReference | None, settings: Settings) -> tuple[str, Settings]:
    """Return the version number or alias that model stands for, and settings with that model's name."""
    if directory := _parse_directory(model):
        manifest = read_manifest(directory)
        if not manifest.model_version:
            raise ArtifactError(f"The model in {directory} was never registered, so it has no recorded run.")
        return str(manifest.model_version), settings.with_changes(name=manifest.settings["name"])
    text = CHAMPION_ALIAS if model is None else str(model)
    if not text.startswith("models:"):
        return text.removeprefix("@"), settings
    match = re.fullmatch(r"models:/(?P<name>[^/@]+)[/@](?P<version>[^/@]+)/?", text)
    if not match:
        raise ArtifactError(f"Cannot read {text}. Write models:/NAME/VERSION or models:/NAME@ALIAS.")
    return match["version"], settings.with_changes(name=match["name"])


def _parse_directory(model: ModelReference | None) -> Path | None:
    """Return model as a path, or None if it is a registry reference. A bare word can be either."""
    if model is None or isinstance(model, int) or str(model).startswith("models:"):
        return None
    path = Path(model).expanduser()
    restore_directory(path)
    is_bare_word = isinstance(model, str) and re.fullmatch(r"@?[\w-]+", model)
    return None if is_bare_word and not (path / MANIFEST_FILE).exists() else path
