"""Ownership of exported files, on any fsspec filesystem.

A published directory is marked by its version.json, which lists the files. A single file is marked by a
hidden file beside it, since CSV, NumPy and word2vec files have no room for metadata.
"""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem
from pydantic import BaseModel, ValidationError

from trailvec.model.export_formats import EXPORT_COLUMNS, read_csv_column_names
from trailvec.pipeline.destinations.ownership import ExportOwner, parse_marker

VERSION_FILE = "version.json"


class DirectoryManifest(BaseModel):
    """The content of a published directory's version.json.

    Attributes:
        name: The model that owns the listed files.
        version: The version last published in full, or None while the first one is being written.
        files: That version's files.
        other_files: Files written for the same model that are not part of that version.
    """

    name: str
    version: int | None
    files: list[str]
    other_files: list[str] = []

    def get_owned_files(self) -> set[str]:
        """Return the names of all files that were written for the model."""
        return {*self.files, *self.other_files}


def parse_directory_manifest(content: bytes) -> DirectoryManifest | None:
    """Return the manifest in content, or None if it is some other program's version.json."""
    try:
        return DirectoryManifest.model_validate_json(content)
    except ValidationError:
        return None


def get_marker_name(file_name: str) -> str:
    """Return the name of the hidden file that marks file_name."""
    return f".{file_name}.trailvec"


def read_optional_file(filesystem: AbstractFileSystem, path: str) -> bytes | None:
    """Return the file's content, or None if there is no such file."""
    try:
        return bytes(filesystem.cat_file(path))
    except FileNotFoundError, NotADirectoryError:
        return None


def check_files(
    filesystem: AbstractFileSystem, directory: str, file_names: Iterable[str], owner: ExportOwner
) -> None:
    """Raise DataError if one of file_names exists in directory and is not an export of owner's model."""
    filesystem.invalidate_cache()
    for file_name in file_names:
        path = f"{directory}/{file_name}"
        if not filesystem.isfile(path) or filesystem.size(path) == 0:
            continue
        marked_name = _read_marked_name(filesystem, directory, file_name)
        if file_name.lower().endswith((".csv", ".parquet")):
            # The columns identify an export that predates markers, and a user's file under a stale marker.
            is_export = _read_column_names(filesystem, path) in EXPORT_COLUMNS
            marked_name = (marked_name or owner.model_name) if is_export else None
        owner.check_destination(f"The file {path}", marked_name)


def _read_marked_name(filesystem: AbstractFileSystem, directory: str, file_name: str) -> str | None:
    """Return the model name that version.json or the file's own marker records for it, or None."""
    manifest = parse_directory_manifest(read_optional_file(filesystem, f"{directory}/{VERSION_FILE}") or b"")
    if manifest and file_name in manifest.get_owned_files():
        return manifest.name
    marker = read_optional_file(filesystem, f"{directory}/{get_marker_name(file_name)}") or b""
    return parse_marker(marker.decode(errors="replace"))


def _read_column_names(filesystem: AbstractFileSystem, path: str) -> tuple[str, ...]:
    """Return the columns of a CSV or Parquet file, or () if the file is not valid."""
    with filesystem.open(path, "rb") as file:
        if path.lower().endswith(".csv"):
            return read_csv_column_names(file)
        try:
            return tuple(pq.read_schema(file).names)
        except pa.ArrowInvalid:
            return ()
