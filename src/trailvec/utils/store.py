"""The store: the directory that holds runs, models and caches, with its locks and permissions."""

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

lazy from filelock import FileLock, Timeout

from trailvec.errors import StoreError, TrailvecError, iter_causes
from trailvec.utils.filesystem import PRIVATE_FILE_MODE, list_files_recursively

_MIN_FREE_BYTES = 2**20
"""A disk with less free space counts as full."""
QUARANTINE_FILE = "set_aside.jsonl"
"""The latest run's invalid rows, as they were logged."""
IMPRESSIONS_DIRECTORY = "impressions"
STATE_DIRECTORY = "state"
_PRIVATE_NAME = re.compile(
    rf"cache|work|downloads|impressions|state|snapshots(-\w+)?|{re.escape(QUARANTINE_FILE)}"
)
"""The store's entries that can hold user ids or single sessions."""


class _StoreSettings(Protocol):
    @property
    def store(self) -> Path: ...


@dataclass(frozen=True)
class Store:
    """A store directory, which need not exist yet.

    Attributes:
        root: Its absolute path.
    """

    root: Path

    @classmethod
    def from_settings(cls, settings: _StoreSettings) -> Store:
        """Return the store that settings.store names."""
        return cls(settings.store.expanduser().resolve())

    def ensure_directory(self, name: str) -> Path:
        """Return the store's directory of this name, created if missing. One for user data is private."""
        mode = stat.S_IRWXU if _PRIVATE_NAME.fullmatch(name) else 0o777
        (self.root / name).mkdir(mode, parents=True, exist_ok=True)
        return self.root / name

    def enforce_private_permissions(self) -> None:
        """Make the entries that can hold user data private, and delete those that only 0.3.0 used.

        Its event cache holds unkeyed hashes of user ids, and its inventories hold hashes of file names.
        """
        for pattern in ("cache/events-*", "inventories", "inventories-????????"):
            for directory in self.root.glob(pattern):
                shutil.rmtree(directory, ignore_errors=True)
        for path in filter(lambda entry: _PRIVATE_NAME.fullmatch(entry.name), self.root.glob("*")):
            status = path.stat()
            if status.st_uid == os.getuid() and status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                path.chmod(status.st_mode & stat.S_IRWXU)

    @contextmanager
    def acquire_lock(self, name: str, wait_message: str | None = None) -> Iterator[None]:
        """Hold an exclusive lock for the block. The operating system releases it if the process dies.

        Args:
            name: The lock's file name under locks/.
            wait_message: Printed to stderr if another process holds the lock.
        """
        lock = FileLock(self.ensure_directory("locks") / name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if wait_message:
                print(wait_message, file=sys.stderr)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def acquire_model_lock(self, name: str) -> AbstractContextManager[None]:
        """Return the lock that serializes the runs of the registered model with this name."""
        return self.acquire_lock(f"model-{name}", f"Waiting for another run of the model {name!r} to end.")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert a disk error in the block to StoreError, whichever library raises it."""
        try:
            yield
        except Exception as error:
            is_input_error = isinstance(error, TrailvecError) and not isinstance(error, StoreError)
            if is_disk_full_error(error) or (not is_input_error and self._is_disk_full()):
                raise self._build_disk_full_error() from error
            if isinstance(error, OSError):
                raise self.build_error(f"use the store {self.root}", error) from error
            raise

    def build_error(self, action: str, cause: object) -> StoreError:
        """Return the error "Cannot {action}: {cause}.", or the disk-full error if the disk is full.

        Args:
            action: The operation that failed, as a verb phrase.
            cause: An exception or message, of which the first line is shown.
        """
        if self._is_disk_full():
            return self._build_disk_full_error()
        first_line = str(cause).strip().partition("\n")[0]
        return StoreError(f"Cannot {action}: {first_line.rstrip('.')}.")

    def _is_disk_full(self) -> bool:
        """Check the free space directly, because libraries report a full disk in many ways."""
        return os.path.isdir(self.root) and shutil.disk_usage(self.root).free < _MIN_FREE_BYTES  # noqa: PTH112

    def _build_disk_full_error(self) -> StoreError:
        return StoreError(
            f"The disk that holds {self.root} is full. Free some space, for example by deleting "
            f"{self.root / 'cache'} and running `trailvec prune`, then run again."
        )


def is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether error, or any error that caused it, reports a full disk or an exceeded quota."""
    messages = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "disk is full")
    return any(message in str(cause) for cause in iter_causes(error) for message in messages)


def set_owner_only_permissions(directory: Path) -> None:
    """Give every file under `directory` mode 600, which a copy outside the store then keeps."""
    for path in list_files_recursively(directory):
        path.chmod(PRIVATE_FILE_MODE)


def measure_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under directory."""
    return sum(file.stat().st_size for file in list_files_recursively(directory))


def list_newest_first(directory: Path) -> list[Path]:
    """Return the directory's entries, except hidden ones, by descending modification time."""
    return sorted(directory.glob("[!.]*"), key=os.path.getmtime, reverse=True)
