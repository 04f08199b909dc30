"""SHA-256 fingerprints of files and directories. A large file's is cached until the file changes."""

import hashlib
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from trailvec.errors import StoreError
from trailvec.utils.filesystem import get_user_cache_directory, list_files_recursively, write_atomically

CHECKSUM_FILE = "sha256"
MIN_CACHED_FILE_BYTES = 2**23
"""A smaller file is hashed in about the time that a cache entry takes to write."""
MIN_MEMOIZED_FILE_BYTES = 2**16
"""From this size, a file's fingerprint is kept in memory, since a run opens the same model in many stages."""
_MAX_MEMOIZED_FILES = 1024
CHECKSUM_TTL_SECONDS = 86_400
"""Bit rot changes no timestamp, so a cached fingerprint expires after this time."""
_FINE_CLOCK_SECONDS = 0.02
"""An upper bound on the timestamp resolution of file systems such as ext4 and APFS."""
_COARSE_CLOCK_SECONDS = 2.0
"""The timestamp resolution of FAT, which is assumed for any timestamp that is a multiple of 10 ms."""
_HASHING_THREADS = 4
_memoized_fingerprints: dict[str, tuple[bytes, float]] = {}
"""A fingerprint and its `time.monotonic()`, by `_get_file_version`."""


def hash_directory(directory: Path) -> str:
    """Return the hex SHA-256 of the relative names and contents of all files under directory.

    Files named CHECKSUM_FILE are excluded, because they store this hash.
    """
    files = [path for path in list_files_recursively(directory) if path.name != CHECKSUM_FILE]
    return hash_named_files({path.relative_to(directory).as_posix(): path for path in files})


def hash_named_files(files: Mapping[str, Path]) -> str:
    """Return the hex SHA-256 of a set of files.

    Args:
        files: The path of each file, keyed by the name that is hashed with its content.
    """
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + fingerprint_file(files[name]))
    return digest.hexdigest()


def compute_checksums(files: list[Path]) -> dict[str, str]:
    """Return the hex SHA-256 of each file, keyed by file name."""
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        fingerprints = pool.map(fingerprint_file, files)
        return {file.name: fingerprint.hex() for file, fingerprint in zip(files, fingerprints, strict=True)}


def fingerprint_file(path: Path) -> bytes:
    """Return the SHA-256 of the content of the local file at path."""
    status = path.stat()
    if status.st_size >= MIN_CACHED_FILE_BYTES:
        return _fingerprint_large_file(path, status)
    if status.st_size < MIN_MEMOIZED_FILE_BYTES or _get_seconds_until_clock_tick(status) > 0:
        return hash_file(path)
    fingerprint, hashed_time = _memoized_fingerprints.get(_get_file_version(status), (None, 0))
    if fingerprint is None or time.monotonic() - hashed_time >= CHECKSUM_TTL_SECONDS:
        fingerprint = hash_file(path)
        _store_fingerprint(status, fingerprint)
    return fingerprint


def link_file(source: Path, destination: Path) -> None:
    """Create a hard link to `source`, which nothing may be writing, and retain its cached fingerprint.

    Linking changes a file's ctime, so it would otherwise be hashed again.
    """
    fingerprint = fingerprint_file(source)
    destination.hardlink_to(source)
    _store_fingerprint(destination.stat(), fingerprint)


def _fingerprint_large_file(path: Path, status: os.stat_result) -> bytes:
    cache_entry = _get_cache_entry(status)
    with suppress(OSError):
        if not _is_expired(cache_entry):
            return bytes.fromhex(cache_entry.read_text())
    is_cacheable = _wait_for_clock_tick(status)
    fingerprint = hash_file(path)
    with suppress(OSError):
        if is_cacheable and _get_file_version(path.stat()) == cache_entry.name:
            _store_fingerprint(status, fingerprint)
    return fingerprint


def _store_fingerprint(status: os.stat_result, fingerprint: bytes) -> None:
    """Cache the fingerprint of a file's version: on disk if it is large, and otherwise in memory."""
    if status.st_size >= MIN_CACHED_FILE_BYTES:
        with suppress(OSError, StoreError):
            _write_cache_entry(_get_cache_entry(status), fingerprint)
        return
    if len(_memoized_fingerprints) >= _MAX_MEMOIZED_FILES:
        _memoized_fingerprints.clear()
    _memoized_fingerprints[_get_file_version(status)] = fingerprint, time.monotonic()


def _get_cache_entry(status: os.stat_result) -> Path:
    return get_user_cache_directory() / "checksums" / _get_file_version(status)


def hash_file(path: Path) -> bytes:
    """Read the whole file at path and return its SHA-256, bypassing the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _get_file_version(status: os.stat_result) -> str:
    """Return a key that any write changes. A program can reset the mtime, but not the ctime."""
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return "-".join(map(str, fields))


def _get_seconds_until_clock_tick(status: os.stat_result) -> float:
    """Return the seconds until another write would get a new timestamp, or at most 0 if it already would."""
    changed_ns = max(status.st_mtime_ns, status.st_ctime_ns)
    resolution_seconds = _FINE_CLOCK_SECONDS if changed_ns % 10**7 else _COARSE_CLOCK_SECONDS
    return resolution_seconds - (time.time_ns() - changed_ns) / 1e9


def _wait_for_clock_tick(status: os.stat_result) -> bool:
    """Wait until another write would get a new timestamp. Return False if that would take too long."""
    remaining_seconds = _get_seconds_until_clock_tick(status)
    if remaining_seconds > _FINE_CLOCK_SECONDS:
        return False
    time.sleep(max(remaining_seconds, 0))
    return True


def _write_cache_entry(cache_entry: Path, fingerprint: bytes) -> None:
    """Store the fingerprint, and delete the expired entries beside it."""
    with write_atomically(cache_entry) as temporary_path:
        temporary_path.write_text(fingerprint.hex())
    for other_entry in list(cache_entry.parent.glob("[!.]*")):
        if _is_expired(other_entry):
            other_entry.unlink()


def _is_expired(cache_entry: Path) -> bool:
    return abs(time.time() - cache_entry.stat().st_mtime) >= CHECKSUM_TTL_SECONDS
