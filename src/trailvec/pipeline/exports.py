"""Writes the champion's exports to one `publish` destination. Each file is replaced atomically."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import fsspec
import httpx
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from trailvec.model import Model
from trailvec.model.export import VECTOR_TABLES, export_neighbours, export_vectors
from trailvec.pipeline.destinations.files import (
    VERSION_FILE,
    DirectoryManifest,
    check_files,
    get_marker_name,
    parse_directory_manifest,
    read_optional_file,
)
from trailvec.pipeline.destinations.ownership import ExportOwner
from trailvec.pipeline.destinations.tables import replace_table
from trailvec.ranking.filters import Filters
from trailvec.settings import Settings
from trailvec.settings.run import EXPORT_SUFFIXES
from trailvec.utils import databases
from trailvec.utils.filesystem import copy_atomically

HTTP_TIMEOUT_SECONDS = 60
"""Limits each read and write on the socket, not the whole upload."""
_RELATIONS_BY_TABLE = frozendict(substitutes="substitute", complements="complement")
_ATOMIC_UPLOAD_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az"}


@dataclass(frozen=True)
class FilesystemDirectory:
    """A directory on a local or fsspec filesystem."""

    filesystem: fsspec.AbstractFileSystem
    path: str

    def read_manifest(self) -> bytes | None:
        """Return the content of version.json, or None if there is none."""
        return read_optional_file(self.filesystem, f"{self.path}/{VERSION_FILE}")

    def check_files(self, files: list[Path], owner: ExportOwner) -> None:
        """Raise DataError if one of the local `files` would replace a file that is not `owner`'s."""
        check_files(self.filesystem, self.path, [file.name for file in files], owner)

    def mark_file(self, file: Path, owner: ExportOwner) -> None:
        """Upload the hidden marker that records `owner` for the local `file`'s name."""
        marker_file = file.with_name(get_marker_name(file.name))
        marker_file.write_text(owner.format_marker())
        self.upload_file(marker_file)

    def upload_file(self, file: Path) -> None:
        """Copy the local `file` into the directory, so that readers never see a part of it."""
        target = f"{self.path}/{file.name}"
        protocol = self.filesystem.protocol
        if isinstance(self.filesystem, LocalFileSystem):
            copy_atomically(file, Path(target))
        elif _ATOMIC_UPLOAD_PROTOCOLS.intersection([protocol] if isinstance(protocol, str) else protocol):
            self.filesystem.put_file(str(file), target)
        else:
            self.filesystem.makedirs(self.path, exist_ok=True)
            temporary_path = f"{self.path}/.trailvec-{secrets.token_hex(6)}"
            try:
                self.filesystem.put_file(str(file), temporary_path)
                self.filesystem.mv(temporary_path, target)
            except Exception:
                with suppress(Exception):
                    self.filesystem.rm_file(temporary_path)
                raise


@dataclass(frozen=True)
class HttpDirectory:
    """A URL prefix that accepts PUT requests. `query` is empty, or "?" and a signature."""

    path: str
    query: str

    def read_manifest(self) -> bytes | None:
        """Return version.json, or None if the server does not provide it, as with write-only access."""
        response = httpx.get(f"{self.path}/{VERSION_FILE}{self.query}", timeout=HTTP_TIMEOUT_SECONDS)
        return response.content if response.is_success else None

    def check_files(self, files: list[Path], owner: ExportOwner) -> None:
        """Do nothing: a presigned URL does not permit reading the object that it names."""

    def mark_file(self, file: Path, owner: ExportOwner) -> None:
        """Do nothing: a presigned URL does not permit writing a second object."""

    def upload_file(self, file: Path) -> None:
        """PUT the local `file` under its name, and raise HTTPStatusError if that is refused."""
        # httpx sends a file object with its Content-Length. S3 refuses chunked transfer encoding.
        with file.open("rb") as content:
            url = f"{self.path}/{file.name}{self.query}"
            httpx.put(url, content=content, timeout=HTTP_TIMEOUT_SECONDS).raise_for_status()


type Directory = FilesystemDirectory | HttpDirectory


def write_exports(
    model: Model,
    version: int,
    destination: str,
    settings: Settings,
    scratch_directory: Path,
    owner: ExportOwner,
) -> None:
    """Write a version's exports. A destination that is not owner's raises DataError and is not changed.

    Args:
        model: The model to export.
        version: Its version number, for version.json.
        destination: A directory, a file, or a database URL that ends in #table.
        settings: Provides publish_tables, publish_k, publish_for and publish_min_score.
        scratch_directory: An empty local directory for the files before they are uploaded.
        owner: The model name with which the destination is marked.
    """
    if databases.is_database_url(destination):
        url, table = databases.split_table_fragment(destination)
        table_type = _infer_table_type(str(table), "neighbours")
        (file,) = _export_table(model, scratch_directory / "rows.parquet", table_type, settings)
        with pq.ParquetFile(file) as parquet_file:
            replace_table(url, str(table), parquet_file.iter_batches(), owner)
        return
    directory, file_name = _parse_destination(destination)
    table_files = [name if "." in name else f"{name}.parquet" for name in settings.publish_tables]
    files = []
    for path in map(scratch_directory.joinpath, [file_name] if file_name else table_files):
        default_type = "neighbours" if path.suffix.lower() == ".csv" else "keys"
        files += _export_table(model, path, _infer_table_type(path.stem, default_type), settings)
    if not file_name:
        _publish_directory(directory, files, version, owner)
        return
    directory.check_files(files, owner)
    for file in files:
        directory.mark_file(file, owner)
        directory.upload_file(file)


def _parse_destination(destination: str) -> tuple[Directory, str | None]:
    """Return the directory to write to and, if destination names a single file, that file's name."""
    if destination.startswith(("http://", "https://")):
        url, separator, signature = destination.partition("?")
        path, file_name = _split_file_name(url)
        return HttpDirectory(path, separator + signature), file_name
    if "://" in destination:
        filesystem, path = fsspec.url_to_fs(destination)
    else:
        filesystem, path = LocalFileSystem(), Path(destination).expanduser().absolute().as_posix()
    path, file_name = _split_file_name(path)
    return FilesystemDirectory(filesystem, path), file_name


def _split_file_name(path: str) -> tuple[str, str | None]:
    if PurePosixPath(path).suffix.lower() not in EXPORT_SUFFIXES:
        return path.rstrip("/"), None
    directory, _, file_name = path.rpartition("/")
    return directory, file_name


def _publish_directory(directory: Directory, files: list[Path], version: int, owner: ExportOwner) -> None:
    """Upload files and then version.json, so that a reader who finds `version` there finds its files."""
    content = directory.read_manifest()
    previous = parse_directory_manifest(content or b"")
    if content:
        owner.check_destination(f"The directory's {VERSION_FILE}", previous.name if previous else None)
    directory.check_files(files, owner)
    if previous is None or previous.name != owner.model_name:
        previous = DirectoryManifest(name=owner.model_name, version=None, files=[])
    owned_names = previous.get_owned_files() | {file.name for file in files}

    def upload_manifest(listed_version: int | None, listed_names: list[str]) -> None:
        other_names = sorted(owned_names.difference(listed_names))
        manifest = DirectoryManifest(
            name=owner.model_name, version=listed_version, files=listed_names, other_files=other_names
        )
        manifest_file = files[0].with_name(VERSION_FILE)
        manifest_file.write_text(manifest.model_dump_json(exclude_defaults=True), encoding="utf-8")
        directory.upload_file(manifest_file)

    # New names are claimed first, so that an interrupted upload leaves no unmarked file to block a retry.
    if isinstance(directory, FilesystemDirectory) and owned_names != previous.get_owned_files():
        upload_manifest(previous.version, previous.files)
    for file in files:
        directory.upload_file(file)
    upload_manifest(version, [file.name for file in files])


def _infer_table_type(name: str, default_type: str) -> str:
    """Return the table type that a name such as shop_neighbours ends in, or default_type."""
    table_types = (*VECTOR_TABLES, "neighbours", *_RELATIONS_BY_TABLE)
    return next((table_type for table_type in table_types if name.lower().endswith(table_type)), default_type)


def _export_table(model: Model, path: Path, table_type: str, settings: Settings) -> list[Path]:
    if relation := _RELATIONS_BY_TABLE.get(table_type):
        filters = Filters(min_score=settings.publish_min_score)
        return export_neighbours(
            model, path, settings.publish_k, filters=filters, relation=relation, is_feed=True
        )
    if table_type == "neighbours":
        return export_neighbours(model, path, settings.publish_k, settings.publish_for, is_feed=True)
    return export_vectors(model, path, table_type, settings.publish_for)
