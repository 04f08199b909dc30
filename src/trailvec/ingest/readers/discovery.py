"""Expand paths, directories, globs, URLs and zip archives into files. Each file is listed or skipped."""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn
from urllib.parse import unquote

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from trailvec.errors import DataError, TrailvecError
from trailvec.ingest.readers import remote
from trailvec.ingest.readers.batches import SkippedSource
from trailvec.ingest.readers.file import FileVersion, LogFile
from trailvec.settings.column_names import format_names
from trailvec.utils.databases import format_display_url, is_database_url

_SKIP_PATTERNS = {
    "hidden": r"(^|/)(\.|~\$|__macosx/)",
    "marker": r"(^|/)_(success|(common_)?metadata|(started|committed)_\w+|(delta_log|spark_metadata)/.*)$"
    r"|\$folder\$$|\.(crc|md5|sha256|wal|lock)$|-(wal|shm|journal)$",
    "unfinished": r"(^|/)_(temporary|temp|tmp|staging)[^/=]*/|(\.(tmp|part|bak|crdownload|_copying_)|~)$",
    "document": r"(^|/)(readme|licen[cs]e)(\.txt)?$|\.(md|rst|toml|ya?ml|py|ipynb|sh|sql|html|pdf|png|jpg)$",
}
"""A regex of lower-case paths for each skip reason. Any other file is read, however unusual its name."""


@dataclass(frozen=True)
class FileListing:
    """The files to read, and the files that are skipped."""

    files: list[LogFile]
    skipped: list[SkippedSource]


class _Expansion(NamedTuple):
    """The files that one pattern matches.

    Attributes:
        filesystem: The file system that holds them.
        root: The path below which `key=value` directories are partition columns.
        skip_reasons: For each file's path, the reason to skip it, or None to read it.
    """

    filesystem: AbstractFileSystem
    root: str
    skip_reasons: dict[str, str | None]


def list_files(patterns: Sequence[str | os.PathLike[str]]) -> FileListing:
    """Return each matching file once: streams by name, and then all other files by URL.

    Args:
        patterns: Paths, directories, globs and URLs. A stream is copied to a temporary file.

    Raises:
        DataError: A pattern matches no log file, or cannot be listed.
    """
    files = []
    expansions = []
    for pattern in dict.fromkeys(os.fspath(pattern) for pattern in patterns):
        try:
            if is_stream(pattern):
                files.append(_copy_stream(pattern))
            else:
                expansions.append(_expand_pattern(pattern))
                _require_log_file(pattern, expansions[-1])
        except TrailvecError:
            raise
        except Exception as error:  # Each file system library has its own exception types.
            remote.raise_read_error(_format_file_name(pattern), error)
    files.sort(key=lambda file: file.name)

    locations_by_url: dict[str, tuple[AbstractFileSystem, str]] = {}
    skip_reasons_by_url: dict[str, str] = {}
    for filesystem, _, skip_reasons in expansions:
        for path, reason in skip_reasons.items():
            if reason:
                skip_reasons_by_url[filesystem.unstrip_protocol(path)] = reason
            else:
                locations_by_url[filesystem.unstrip_protocol(path)] = (filesystem, path)

    roots = [expansion.root.lstrip("/") for expansion in expansions]
    common_root_length = len(os.path.commonpath(roots)) if roots else 0
    for url, (filesystem, path) in sorted(locations_by_url.items()):
        content = Path(path) if isinstance(filesystem, LocalFileSystem) else partial(filesystem.open, path)
        partitions = _parse_partitions(path.lstrip("/")[common_root_length:])
        files.append(LogFile(_format_file_name(url), content, partitions, _read_version(filesystem, path)))
    skipped = [
        SkippedSource(_format_file_name(url), reason)
        for url, reason in sorted(skip_reasons_by_url.items())
        if url not in locations_by_url
    ]
    return FileListing(files, skipped)


def get_file_versions(patterns: Sequence[str | os.PathLike[str]]) -> dict[str, FileVersion | None]:
    """Return each file's version by its name. The result changes if a file is written, added or removed.

    Args:
        patterns: As for `list_files`. Database URLs are ignored, as are streams, whose copies never change.
    """
    file_patterns = [
        pattern for pattern in patterns if not is_stream(os.fspath(pattern)) and not is_database_url(pattern)
    ]
    return {file.name: file.version for file in list_files(file_patterns).files}


def is_stream(pattern: str) -> bool:
    """Return whether `pattern` can be read only sequentially: standard input, a FIFO or an HTTP URL."""
    if "://" in pattern:
        return bool(re.fullmatch(r"(?i)https?://[^*?]*[^*?/](\?.*)?", pattern))
    return pattern == "-" or Path(pattern).is_fifo()


def iter_archive_members(archive: LogFile, requested_name: str | None) -> Iterator[LogFile | SkippedSource]:
    """Yield the members of a zip archive in name order, with the skip rules of a directory.

    Args:
        archive: The zip file.
        requested_name: The path, name or stem of the members to yield, or None for all.
    """
    with archive.open() as stream:
        zip_file = zipfile.ZipFile(stream)
    names = sorted(member.filename for member in zip_file.infolist() if not member.is_dir())
    matching_names = [name for name in names if requested_name in (name, Path(name).name, Path(name).stem)]
    if requested_name and not matching_names:
        raise DataError(f"{archive.name} has no file {requested_name!r}, only {format_names(names)}.")
    for name in matching_names or names:
        display_name = f"{archive.name}/{name}"
        if reason := _find_skip_reason(name):
            yield SkippedSource(display_name, reason)
        else:
            partitions = archive.partitions | _parse_partitions(name)
            yield LogFile(display_name, partial(zip_file.open, name), partitions)


def _copy_stream(pattern: str) -> LogFile:
    if pattern == "-":
        return LogFile("standard input", remote.copy_standard_input())
    name = _format_file_name(pattern)
    if "://" in pattern:
        return LogFile(name, remote.download_url(pattern, name))
    return LogFile(name, remote.copy_named_pipe(Path(pattern)))


def _expand_pattern(pattern: str) -> _Expansion:
    """Return the files of a path, a directory or a glob. An existing name such as g[1].csv is no glob."""
    if "://" in pattern:
        filesystem, path = fsspec.url_to_fs(pattern)
        filesystem.invalidate_cache()
    else:
        filesystem = LocalFileSystem()
        path = Path(pattern).expanduser().absolute().as_posix()
    entry_type = None
    with suppress(FileNotFoundError):
        entry_type = filesystem.info(path)["type"]  # `isfile` would return False for any I/O error.
    if not entry_type:
        return _expand_glob(filesystem, path)
    if not filesystem.isdir(path):
        return _Expansion(filesystem, path, {path: None})
    skip_reasons = {file: _find_skip_reason(file[len(path) :]) for file in _list_directory(filesystem, path)}
    return _Expansion(filesystem, path, skip_reasons)


def _expand_glob(filesystem: AbstractFileSystem, glob: str) -> _Expansion:
    literal_prefix = re.split(r"[*?\[]", glob)[0]
    root = literal_prefix.rpartition("/")[0]
    paths: list[str] = []
    for match in filesystem.glob(glob):
        paths += _list_directory(filesystem, match) if filesystem.isdir(match) else [match]
    skip_reasons = {path: _find_skip_reason(path[len(root) :]) for path in paths}
    if all(skip_reasons.values()) and not glob.endswith("*"):
        skip_reasons = dict.fromkeys(paths)  # A glob such as *.bak requests exactly those files.
    return _Expansion(filesystem, root, skip_reasons)


def _require_log_file(pattern: str, expansion: _Expansion) -> None:
    """Raise DataError unless the expansion has a file that is not skipped."""
    if not all(expansion.skip_reasons.values()):
        return
    skipped_names = [Path(path).name for path in expansion.skip_reasons]
    detail = f" It holds only {format_names(skipped_names)}." if skipped_names else ""
    raise DataError(
        f"Found no log file at {_format_file_name(pattern)}.{detail} Give a file, a directory or a glob."
    )


def _list_directory(filesystem: AbstractFileSystem, directory: str) -> list[str]:
    """Return the paths of all files under a directory, recursively."""
    if not isinstance(filesystem, LocalFileSystem):
        return [path for path in filesystem.find(directory) if not path.endswith("/")]

    def raise_error(error: OSError) -> NoReturn:
        raise error

    # fsspec would not follow symbolic links to directories, and would ignore an unreadable directory.
    entries = Path(directory).walk(on_error=raise_error, follow_symlinks=True)
    return [(parent / name).as_posix() for parent, _, names in entries for name in names]


def _find_skip_reason(relative_path: str) -> str | None:
    path = relative_path.lower()
    return next((reason for reason, pattern in _SKIP_PATTERNS.items() if re.search(pattern, path)), None)


def _read_version(filesystem: AbstractFileSystem, path: str) -> FileVersion | None:
    """Return a file's current version, or None if the file does not exist."""
    try:
        if isinstance(filesystem, LocalFileSystem):
            status = Path(path).stat()
            return FileVersion(f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
        metadata = {key.lower(): value for key, value in filesystem.info(path).items()}
    except FileNotFoundError:
        return None
    except Exception as error:
        remote.raise_read_error(_format_file_name(filesystem.unstrip_protocol(path)), error)
    if metadata.get("etag"):
        return FileVersion(str(metadata["etag"]), is_checksum=True)
    size_and_times = [metadata.get(key) for key in ("size", "mtime", "modify", "lastmodified", "created")]
    return FileVersion(str(size_and_times))


def _parse_partitions(path: str) -> dict[str, str]:
    """Return the values of the Hive-style `key=value` directories in a path. A null value is empty."""
    pairs = (directory.split("=", 1) for directory in path.split("/")[:-1] if "=" in directory)
    return {unquote(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def _format_file_name(url: str) -> str:
    """Return a name for messages: relative to the working directory if under it, and without credentials."""
    if url.startswith("file://"):
        return url.removeprefix("file://").removeprefix(f"{Path.cwd()}/")
    return format_display_url(url)
