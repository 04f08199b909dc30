"""Save and open a model's directory: a manifest, and the tables and arrays whose checksums it holds."""

import json
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trailvec.data.memory import get_backing_file, map_array, release_mapped_pages
from trailvec.errors import ArtifactError, TrainingError
from trailvec.model.catalog.content_cache import load_content, register_content
from trailvec.model.catalog.inferred_items import InferredItems
from trailvec.model.manifest import FORMAT_VERSION, Manifest, parse_manifest
from trailvec.model.spaces import pop_stored_spaces, serialize_spaces
from trailvec.ranking.config import RankerSet
from trailvec.ranking.search.approximate import ApproximateIndex
from trailvec.utils.filesystem import restore_directory, write_atomically
from trailvec.utils.hashing import compute_checksums, link_file
lazy from trailvec.model.model import Model

MANIFEST_FILE = "manifest.json"
_CATALOG_FILE = "catalog.parquet"
RECORDED_LIBRARIES = (
    "trailvec",
    "numpy",
    "numba",
    "llvmlite",
    "scipy",
    "pyarrow",
    "duckdb",
    "faiss-cpu",
    "lightgbm",
)

type ArtifactParts = dict[str, Any]
"""Arrow tables, NumPy arrays and texts, by the name of their file without its suffix."""


def save_model(
    model: Model, directory: Path, scratch_directory: Path | None = None, store_spaces: bool = True
) -> None:
    """Write a model atomically.

    Args:
        model: The model.
        directory: A new or empty directory, or one that holds only a model, which is replaced.
        scratch_directory: A directory that is deleted when the run ends. Arrays that are mapped from it are
            hard-linked instead of copied, and a model that is written into it is not synced to disk.
        store_spaces: Whether a large model stores the derived tables that speed up its first query. A model
            that only passes between stages does not need them.

    Raises:
        TrainingError: A vector table holds a value that is not finite.
        ArtifactError: The directory holds something other than a model.
    """
    parts = _collect_parts(model)
    if store_spaces:
        parts |= serialize_spaces(model)
    manifest = _build_manifest(model)
    _validate_replaceable(directory)
    is_durable = not _is_inside(directory, scratch_directory)
    with write_atomically(directory, durable=is_durable) as temporary_directory:
        temporary_directory.mkdir()
        for name, part in parts.items():
            _write_part(temporary_directory, name, part, scratch_directory)
        checksums = compute_checksums(sorted(temporary_directory.iterdir()))
        manifest = manifest.with_changes(libraries=get_library_versions(), checksums=checksums)
        values = {"format_version": FORMAT_VERSION} | manifest.to_json()
        (temporary_directory / MANIFEST_FILE).write_text(json.dumps(values, indent=1))
    if model.catalog is not None:
        register_content(checksums[_CATALOG_FILE], model.content)


def read_model_fields(directory: Path) -> dict[str, Any]:
    """Return the arguments of `Model` for a saved model. Tables are read, and arrays are memory-mapped.

    Args:
        directory: A directory that `save_model` wrote, in any supported format.

    Raises:
        ArtifactError: A file is missing or does not match its checksum.
    """
    manifest = read_manifest(directory)
    parts = _read_verified_parts(directory, manifest)
    try:
        return _build_model_fields(manifest, parts)
    except (KeyError, TypeError) as error:
        raise _build_corruption_error(directory, f"{MANIFEST_FILE} lists no file for {error}") from None


def read_manifest(directory: Path) -> Manifest:
    """Return a model's manifest in the current format, without reading its other files.

    Args:
        directory: The model's directory.

    Raises:
        ArtifactError: The manifest is missing, corrupt or of a newer format.
    """
    restore_directory(directory)
    try:
        values = json.loads((directory / MANIFEST_FILE).read_bytes())
        format_version = values["format_version"]
        if format_version > FORMAT_VERSION:
            raise ArtifactError(
                f"The model in {directory} has format version {format_version}, newer than the "
                f"{FORMAT_VERSION} that this trailvec reads. Upgrade trailvec."
            )
        manifest = parse_manifest(values)
    except OSError as error:
        raise ArtifactError(
            f"{directory} is not a model directory: cannot read {MANIFEST_FILE} ({error.strerror})."
        ) from None
    except ValueError, KeyError, TypeError, AttributeError:
        raise _build_corruption_error(directory, f"{MANIFEST_FILE} is not a trailvec manifest") from None
    if not manifest.checksums or any(Path(name).name != name for name in manifest.checksums):
        raise _build_corruption_error(
            directory, f"{MANIFEST_FILE} names no files, or one outside the directory"
        )
    return manifest


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed `RECORDED_LIBRARIES`, by name."""
    versions = {"python": platform.python_version()}
    for name in RECORDED_LIBRARIES:
        for distribution in distributions(name=name):
            versions[name] = distribution.version
    return versions


def _collect_parts(model: Model) -> ArtifactParts:
    """Return the content of each of the model's files, other than its stored spaces."""
    parts: ArtifactParts = {"vocabulary": model.vocabulary, "catalog": model.catalog, **model.arrays}
    for name in ("input_vectors", "context_vectors"):
        table = np.ascontiguousarray(getattr(model, name), np.float32)
        # The extremes reveal any NaN or infinity without a temporary array of the table's size.
        if not np.isfinite([table.min(), table.max()]).all():
            raise TrainingError(f"The model's {name} are not all finite, so it was not saved.")
        parts[name] = table
    if model.inferred:
        parts |= {f"inferred_{name}": array for name, array in model.inferred._asdict().items()}
    parts |= {f"index_{name}": index.data for name, index in model.indexes.items()}
    parts |= {f"ranker_{list_type}": rankers.deployed.trees for list_type, rankers in model.rankers.items()}
    if model.rules.denied:
        parts["denied"] = pa.table({"item": model.rules.denied})
    return {name: part for name, part in parts.items() if part is not None}


def _build_manifest(model: Model) -> Manifest:
    """Return the model's manifest, without its library versions and checksums."""
    model_values = {
        "rules": model.rules,
        "format_version": FORMAT_VERSION,
        "shape": model.input_vectors.shape,
        "tied": model.input_vectors is model.context_vectors,
        "rankers": {list_type: rankers.model_dump() for list_type, rankers in model.rankers.items()},
        "unknown": model.unknown,
        "exclude_seen": model.exclude_seen,
        "event_types": model.event_types,
        "indexes": {name: index.config.model_dump() for name, index in model.indexes.items()},
    }
    return Manifest.model_validate({"model_version": None} | model.metadata.to_json() | model_values)


def _build_model_fields(manifest: Manifest, parts: ArtifactParts) -> dict[str, Any]:
    """Return the arguments of `Model`. The parts that no other field consumes become `arrays`."""
    vocabulary = parts.pop("vocabulary")
    input_vectors = parts.pop("input_vectors")
    context_vectors = parts.pop("context_vectors")
    if manifest.tied:
        context_vectors = input_vectors
    inferred_arrays = {
        name: np.asarray(parts.pop(f"inferred_{name}"))
        for name in InferredItems._fields
        if f"inferred_{name}" in parts
    }
    denied_ids = tuple(parts.pop("denied")["item"].to_pylist()) if "denied" in parts else ()
    spaces = pop_stored_spaces(parts, input_vectors, context_vectors)
    rankers = {
        list_type: _attach_trees(ranker_set, parts, f"ranker_{list_type}")
        for list_type, ranker_set in manifest.rankers.items()
    }
    catalog_content = parts.pop("catalog", None)
    indexes = {
        name: ApproximateIndex(parts.pop(f"index_{name}"), config)
        for name, config in manifest.indexes.items()
    }
    return {
        "vocabulary": vocabulary,
        "input_vectors": input_vectors,
        "context_vectors": context_vectors,
        "rankers": rankers,
        "arrays": {name: np.asarray(array) for name, array in parts.items()},
        "metadata": manifest.to_metadata(),
        "catalog": catalog_content.table if catalog_content else None,
        "inferred": InferredItems(**inferred_arrays) if inferred_arrays else None,
        "unknown": manifest.unknown,
        "indexes": indexes,
        "exclude_seen": manifest.exclude_seen,
        "event_types": manifest.event_types,
        "rules": manifest.rules.model_copy(update={"denied": denied_ids}),
        "spaces": spaces,
        **({"content": catalog_content} if catalog_content else {}),
    }


def _attach_trees(rankers: RankerSet, parts: ArtifactParts, part_name: str) -> RankerSet:
    """Return rankers with the deployed ranker's boosted trees, if it has any, removing them from parts."""
    if not rankers.deployed.features:
        return rankers
    deployed = rankers.deployed.model_copy(update={"trees": parts.pop(part_name)})
    return rankers.model_copy(update={"deployed": deployed})


def _validate_replaceable(directory: Path) -> None:
    """Raise an ArtifactError unless the directory is absent, is empty or holds only a model's files."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    with suppress(ArtifactError):
        model_file_names = {MANIFEST_FILE, *read_manifest(directory).checksums}
        if all(file.name in model_file_names for file in directory.iterdir()):
            return
    raise ArtifactError(f"{directory} holds something other than a model. Save to a new or empty directory.")


def _write_part(directory: Path, name: str, part: Any, scratch_directory: Path | None) -> None:
    if isinstance(part, pa.Table):
        # The vocabulary's ids are all distinct, so dictionary encoding would gain nothing.
        use_dictionary = name != "vocabulary"
        pq.write_table(part, directory / f"{name}.parquet", compression="zstd", use_dictionary=use_dictionary)
    elif isinstance(part, str):
        (directory / f"{name}.txt").write_bytes(part.encode())
    else:
        _write_array(part, directory / f"{name}.npy", scratch_directory)


def _write_array(array: Any, path: Path, scratch_directory: Path | None) -> None:
    """Write an array, as a hard link if it maps a complete file in scratch_directory."""
    backing_file = get_backing_file(array)
    if backing_file and _is_inside(backing_file, scratch_directory):
        with suppress(OSError):  # The two paths may be on different file systems.
            link_file(backing_file, path)
            return
    np.save(path, array, allow_pickle=False)
    release_mapped_pages()


def _is_inside(path: Path, directory: Path | None) -> bool:
    return directory is not None and path.resolve().is_relative_to(directory.resolve())


def _read_verified_parts(directory: Path, manifest: Manifest) -> ArtifactParts:
    files = [directory / name for name in manifest.checksums]
    try:
        for name, checksum in compute_checksums(files).items():
            if checksum != manifest.checksums[name]:
                raise _build_corruption_error(directory, f"{name} does not match its checksum")
        return {file.stem: _read_part(file, manifest.checksums[file.name]) for file in files}
    except OSError as error:
        file_name = Path(error.filename or "").name
        raise _build_corruption_error(directory, f"{file_name} cannot be read ({error.strerror})") from None


def _read_part(file: Path, checksum: str) -> Any:
    """Return a verified file's text, array or table. The catalogue's is wrapped in its `ItemContent`."""
    if file.name == _CATALOG_FILE:
        return load_content(checksum, lambda: pq.ParquetFile(file).read())
    if file.suffix == ".parquet":
        return pq.ParquetFile(file).read()
    if file.suffix == ".txt":
        return file.read_bytes().decode()
    return map_array(file)


def _build_corruption_error(directory: Path, cause: str) -> ArtifactError:
    return ArtifactError(
        f"The model in {directory} is corrupt: {cause}. Restore it from a copy, or train again."
    )
