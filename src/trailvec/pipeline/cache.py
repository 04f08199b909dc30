"""A run's scratch directory, and the cache of stage outputs that the runs of a store share.

A run is alive while its process holds the lock file in `work/RUN_ID/`. It pins each cache entry that it
uses with a file in that directory, so that no other run evicts the entry.
"""

import hashlib
import json
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trailvec.model.persistence import get_library_versions
from trailvec.registry.snapshots import RESTORED_STAGE
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.hashing import CHECKSUM_FILE, hash_directory, hash_named_files
from trailvec.utils.store import QUARANTINE_FILE, Store, list_newest_first, measure_directory_size

MAX_ENTRIES_PER_STAGE = 4
"""Unpinned outputs that the cache retains for each stage, however much of cache_limit is unused."""
_SOURCE_PACKAGES = ("trailvec", "trailvec.sql", "trailvec.schemas")
_RUN_LOCK_FILE = "alive"


@dataclass(frozen=True)
class StageOutput:
    """The directory that a stage wrote, and whether it came from the cache."""

    directory: Path
    is_cached: bool


@dataclass(frozen=True)
class Workspace:
    """One run's scratch directory and its access to the cache.

    Attributes:
        store: The store that contains both.
        id: The run's id, which names its directory.
    """

    store: Store
    id: str

    @property
    def directory(self) -> Path:
        return self.store.root / "work" / self.id

    @property
    def owner_id(self) -> str:
        """Identifies this run among those of all stores that share a tracking server."""
        return f"{_ensure_store_id(self.store)}/{self.id}"

    def create_directory(self) -> Path:
        """Return a new empty directory, which is deleted when the run ends."""
        directory = self.directory / secrets.token_hex(6)
        directory.mkdir()
        return directory

    def pin_cache_entry(self, name: str, inputs: Any) -> Path:
        """Return the path of a cache entry, which may not exist yet, and protect it from eviction.

        Args:
            name: The stage's name.
            inputs: JSON-serializable values. The key covers them, the source code and the library versions.
        """
        key = json.dumps([inputs, hash_source_code(), get_library_versions()], sort_keys=True, default=str)
        key_hash = hashlib.sha256(key.encode()).hexdigest()[:24]
        entry = self.store.ensure_directory("cache") / f"{name}-{key_hash}"
        with self.store.acquire_lock("cache"):
            (self.directory / f"{entry.name}.pin").touch()
            if entry.exists():
                os.utime(entry)
        return entry

    def run_cached_stage(self, name: str, inputs: Any, build: Callable[[Path], bool | None]) -> StageOutput:
        """Return a stage's output, from the cache if it has a valid entry.

        Args:
            name: The stage's name.
            inputs: JSON-serializable values that determine the output.
            build: Writes the output into the given directory. If it returns False, this run uses the output
                and does not cache it.
        """
        entry = self.pin_cache_entry(name, inputs)
        if _is_valid_entry(entry):
            return StageOutput(entry, is_cached=True)
        build_directory = self.create_directory()
        if build(build_directory) is False:
            return StageOutput(build_directory, is_cached=False)
        (build_directory / CHECKSUM_FILE).write_text(hash_directory(build_directory))
        with self.store.acquire_lock("cache"):
            if _is_valid_entry(entry):  # A concurrent run has built the entry, and may be reading it.
                shutil.rmtree(build_directory)
            else:
                shutil.rmtree(entry, ignore_errors=True)
                build_directory.rename(entry)
        return StageOutput(entry, is_cached=False)

    def release_cache_entries(self, cache_limit: int) -> None:
        """Unpin this run's entries, and evict the least recently used beyond `cache_limit` bytes."""
        with self.store.acquire_lock("cache"):
            for pin_path in self.directory.glob("*.pin"):
                pin_path.unlink()
            _evict_entries(self.store, cache_limit, finished_run=self.directory)


@contextmanager
def open_workspace(store: Store, run_id: str, cache_limit: int) -> Iterator[Workspace]:
    """Yield a new workspace, and delete its directory when the block ends.

    Args:
        store: The store that contains the workspace.
        run_id: A unique name for the run.
        cache_limit: The bytes that may remain in the cache after the run.
    """
    workspace = Workspace(store, run_id)
    run_lock = FileLock(workspace.directory / _RUN_LOCK_FILE)
    with store.acquire_lock("cache"):
        store.enforce_private_permissions()
        (store.ensure_directory("work") / run_id).mkdir(exist_ok=True)
        run_lock.acquire()
    try:
        # A full disk must be detected here, before deleting the run's files frees space.
        with store.translate_errors():
            yield workspace
    finally:
        with suppress(OSError):
            workspace.release_cache_entries(cache_limit)
        run_lock.release()
        shutil.rmtree(workspace.directory, ignore_errors=True)


def clear_dead_workspaces(store: Store) -> list[str]:
    """Delete the directories of the killed runs in `store`, which may hold user ids. Return the runs' ids."""
    with store.acquire_lock("cache"):
        directories = store.ensure_directory("work").iterdir()
        dead_directories = [directory for directory in directories if not _is_alive(directory)]
        for directory in dead_directories:
            shutil.rmtree(directory, ignore_errors=True)
    return [directory.name for directory in dead_directories]


def delete_cached_data(store: Store) -> None:
    """Delete the cache, downloads, quarantined rows and killed runs' files in `store`, unless in use."""
    clear_dead_workspaces(store)
    with store.acquire_lock("cache"):
        _evict_entries(store, cache_limit=0)
        for temporary_directory in store.ensure_directory("cache").glob(".*/"):
            shutil.rmtree(temporary_directory)
    with store.acquire_lock("downloads"):
        shutil.rmtree(store.ensure_directory("downloads"))
    (store.root / QUARANTINE_FILE).unlink(missing_ok=True)


def is_owner_dead(store: Store, owner_id: str) -> bool:
    """Return whether `owner_id`, a `Workspace.owner_id`, names a run of `store` whose process has ended."""
    store_id, _, run_id = owner_id.partition("/")
    return store_id == _ensure_store_id(store) and not _is_alive(store.root / "work" / run_id)


@cache
def hash_source_code() -> str:
    """Return a hash of trailvec's Python and SQL, which is equal in a checkout and an installed wheel."""
    files = {}
    for package in _SOURCE_PACKAGES:
        root = Path(import_module(package).__path__[0])
        for path in (*root.rglob("*.py"), *root.rglob("*.sql")):
            name = "/".join([*package.split("."), *path.relative_to(root).parts])
            files[name] = path
    return hash_named_files({name: path for name, path in files.items() if "/flows/" not in name})


def _evict_entries(store: Store, cache_limit: int, finished_run: Path | None = None) -> None:
    """Delete the least recently used entries that no run has pinned. Call it under the cache lock.

    Args:
        store: The store of the cache.
        cache_limit: The bytes that may remain.
        finished_run: The directory of a run that needs no entry, though it still holds its lock.
    """
    pinned_names = {pin_path.stem for pin_path in store.root.glob("work/*/*.pin")}
    has_active_run = any(_is_alive(run) for run in store.root.glob("work/*") if run != finished_run)
    entry_counts: Counter[str] = Counter()
    remaining_bytes = cache_limit
    for entry in list_newest_first(store.ensure_directory("cache")):
        stage_name = entry.name.rpartition("-")[0]
        entry_bytes = measure_directory_size(entry)
        if stage_name == RESTORED_STAGE:
            is_retained = has_active_run
        else:
            has_capacity = entry_counts[stage_name] < MAX_ENTRIES_PER_STAGE and entry_bytes <= remaining_bytes
            is_retained = has_capacity or entry.name in pinned_names
        if is_retained:
            entry_counts[stage_name] += 1
            remaining_bytes -= entry_bytes
        else:
            shutil.rmtree(entry)


def _is_valid_entry(entry: Path) -> bool:
    """Return whether the entry exists and matches its checksum."""
    checksum_path = entry / CHECKSUM_FILE
    return checksum_path.exists() and checksum_path.read_text() == hash_directory(entry)


def _is_alive(run_directory: Path) -> bool:
    """Return whether a process holds the run's lock."""
    if not run_directory.is_dir():
        return False
    try:
        with FileLock(run_directory / _RUN_LOCK_FILE, blocking=False):
            return False
    except Timeout:
        return True


def _ensure_store_id(store: Store) -> str:
    """Return the store's random id, which is created on first use."""
    id_path = store.root / "id"
    with store.acquire_lock("id"):
        if not id_path.exists():
            with write_atomically(id_path) as temporary_path:
                temporary_path.write_text(secrets.token_hex(8))
        return id_path.read_text()
