"""Atomic replacement of files and directories, and the per-user cache directory."""

import hashlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import ctypes

from trailvec.errors import StoreError

PRIVATE_FILE_MODE = 0o600
"""For files that can hold secrets or user data: only the owner may read or write."""
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
"""The flag that swaps two paths, in Linux's renameat2 and, as RENAME_SWAP, in macOS's renamex_np."""


@contextmanager
def write_atomically(target: Path, durable: bool = True, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path. The file or directory written there replaces target if the block succeeds.

    Args:
        target: The path to create or replace. A replaced file gains no permission that it lacked.
        durable: Whether to flush the contents to disk first.
        private: Whether target is a file that only its owner may read, also while it is written.

    Raises:
        StoreError: If the block or the replacement raises OSError. target is then unchanged.
    """
    target = target.resolve()
    temporary_path = target.with_name(f".trailvec-{secrets.token_hex(6)}{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        restore_directory(target)
        if private:
            temporary_path.touch(PRIVATE_FILE_MODE)
        yield temporary_path
        if durable:
            for file in temporary_path.iterdir() if temporary_path.is_dir() else [temporary_path]:
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        if private:
            temporary_path.chmod(PRIVATE_FILE_MODE)
        elif target.is_file() and temporary_path.is_file():
            temporary_path.chmod(temporary_path.stat().st_mode & target.stat().st_mode & 0o777)
        if temporary_path.is_dir() and target.is_dir():
            _swap_directories(temporary_path, target)
        else:
            temporary_path.replace(target)
    except OSError as error:
        raise StoreError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        elif temporary_path.exists():
            temporary_path.unlink()


def restore_directory(target: Path) -> None:
    """Restore target if a process was killed while replacing it on a file system with no atomic swap."""
    with suppress(OSError):
        if not target.exists():
            _get_backup_path(target.resolve()).rename(target.resolve())


def _swap_directories(source: Path, target: Path) -> None:
    """Exchange two directories, so that a process killed at any point leaves one of them as target."""
    if _swap_atomically(source, target):
        return
    backup_path = _get_backup_path(target)
    shutil.rmtree(backup_path, ignore_errors=True)
    try:
        target.rename(backup_path)
        source.rename(target)
    finally:
        restore_directory(target)
    backup_path.rename(source)


def _swap_atomically(source: Path, target: Path) -> bool:
    """Exchange two paths in one system call. Return False where that is unsupported, as on NFS."""
    libc = ctypes.CDLL(None)
    status: int = -1
    if sys.platform == "darwin":
        status = libc.renamex_np(bytes(source), bytes(target), _RENAME_EXCHANGE)
    elif hasattr(libc, "renameat2"):
        status = libc.renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE)
    return status == 0


def _get_backup_path(target: Path) -> Path:
    """Return the hidden path that holds the old directory during a non-atomic swap."""
    name_hash = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    return target.parent / f".trailvec-{name_hash}.old"


def list_files_recursively(directory: Path) -> list[Path]:
    """Return the paths of all regular files under directory, sorted."""
    return sorted(path for path in directory.rglob("*") if path.is_file())


def get_user_cache_directory() -> Path:
    """Return a writable directory that belongs to this user, creating it if necessary.

    It is under XDG_CACHE_HOME or the home directory, or else under the system's temporary directory.
    """
    with suppress(OSError, RuntimeError):
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trailvec"
        directory.mkdir(parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    user_id = os.getuid()
    directory = Path(tempfile.gettempdir()) / f"trailvec-{user_id}"
    directory.mkdir(mode=0o700, exist_ok=True)
    # Compiled code is loaded from this directory, so one that another user created is unsafe.
    if directory.lstat().st_uid != user_id:
        return Path(tempfile.mkdtemp(prefix="trailvec-"))
    return directory


def copy_atomically(source: Path, target: Path) -> None:
    """Copy the file source to target, so that readers see either the old or the complete new content."""
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)


def copy_template(name: str, target: Path, build: Callable[[Path], object]) -> None:
    """Create a file that is slow to build and always identical, such as an empty database.

    Args:
        name: The template's file name in the user's cache directory. It must change when the content does.
        target: The file to create.
        build: Writes the file at the given path. It is called only if the template is not cached.
    """
    template_path = get_user_cache_directory() / name
    with write_atomically(target) as temporary_path:
        try:
            shutil.copyfile(template_path, temporary_path)
        except FileNotFoundError:
            build(temporary_path)
            with suppress(StoreError):
                copy_atomically(temporary_path, template_path)
