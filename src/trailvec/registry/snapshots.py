"""Snapshots: the corpus of each version. They hold single sessions, so they stay in the store by default."""

import hashlib
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

from trailvec.errors import ArtifactError
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.hashing import hash_directory
from trailvec.utils.redaction import redact_urls
from trailvec.utils.store import Store, is_disk_full_error, set_owner_only_permissions
lazy from trailvec.data.corpus import Corpus
lazy from trailvec.registry import segments
lazy from trailvec.registry.connection import MlflowConnection

SNAPSHOT_ARTIFACT = "snapshot"
"""The directory among a run's artifacts, under share_snapshots."""
RESTORED_STAGE = "restored"
"""The name in the cache of a segmented snapshot's corpus, which stays there only while runs are active."""


def save_snapshot(
    connection: MlflowConnection, run_id: str, directory: Path, digest: str, *, is_update: bool = False
) -> None:
    """Store a version's corpus. Versions share one copy of equal sessions, and a corrupt copy is replaced.

    Args:
        connection: The registry that holds the version.
        run_id: The version's run.
        directory: The corpus directory.
        digest: The `hash_directory` of `directory`.
        is_update: Whether to store only the days that no earlier update has stored.
    """
    target = connection.store.ensure_directory(_get_snapshot_root(connection).name) / digest
    if not target.is_dir() or hash_directory(target) != digest:
        if is_update or segments.is_segmented(target):
            segments.write_segmented(directory, target)
        else:
            with write_atomically(target) as temporary_directory:
                shutil.copytree(directory, temporary_directory)
        set_owner_only_permissions(target)
    if connection.settings.share_snapshots and not connection.is_local:
        connection.client.log_artifacts(run_id, str(directory), SNAPSHOT_ARTIFACT)


def find_local_snapshot(store: Store, digest: str) -> Path | None:
    """Return the directory of the store's snapshot with this digest, or None."""
    return next(iter(sorted(store.root.glob(f"snapshots*/{Path(digest).name}"))), None)


def open_stored_snapshot(directory: Path, digest: str) -> Corpus:
    """Return the verified corpus in a snapshot's directory, without writing to the store."""
    if not segments.is_segmented(directory):
        return Corpus.open(verify_snapshot(directory, digest))
    # The arrays stay mapped after their files are deleted.
    with tempfile.TemporaryDirectory(prefix="trailvec-") as temporary_directory:
        _restore_snapshot(directory, Path(temporary_directory))
        return Corpus.open(verify_snapshot(Path(temporary_directory), digest))


def find_snapshot(connection: MlflowConnection, run_id: str, digest: str) -> Path:
    """Return a corpus directory with the version's sessions, which is not yet verified.

    Args:
        connection: The registry that holds the version.
        run_id: The version's run, whose artifacts are searched if the store lacks the snapshot.
        digest: The snapshot's digest.

    Raises:
        ArtifactError: If neither has the snapshot.
    """
    directory = find_local_snapshot(connection.store, digest)
    directory = directory or connection.find_run_artifact(run_id, SNAPSHOT_ARTIFACT)
    if directory:
        return (
            _restore_in_cache(connection.store, directory) if segments.is_segmented(directory) else directory
        )
    remedy = (
        "Restore it." if connection.is_local else "Use the store that trained it, or set share_snapshots."
    )
    raise ArtifactError(
        f"The sessions of run {run_id} are not in {_get_snapshot_root(connection) / digest}. {remedy}"
    )


def verify_snapshot(directory: Path, digest: str) -> Path:
    """Return directory, or raise ArtifactError if its hash differs from digest."""
    if hash_directory(directory) != digest:
        raise ArtifactError(
            f"The sessions in {directory} are corrupt. "
            "Restore them from a copy, or train on the same log again."
        )
    return directory


def prune_snapshots(connection: MlflowConnection, digests: Collection[str | None]) -> None:
    """Delete the registry's snapshots that are not among digests, and the segments that only they use."""
    used_segments: set[Path] = set()
    for directory in _get_snapshot_root(connection).glob("*"):
        if directory.name in digests:
            if segments.is_segmented(directory):
                used_segments.update(segments.list_segments(directory))
        elif directory.name != segments.SEGMENT_DIRECTORY:
            shutil.rmtree(directory)
    for path in set(_get_snapshot_root(connection).glob(f"{segments.SEGMENT_DIRECTORY}/*")) - used_segments:
        path.unlink()


def _restore_in_cache(store: Store, directory: Path) -> Path:
    target = store.ensure_directory("cache") / f"{RESTORED_STAGE}-{directory.name}"
    with store.acquire_lock("cache"):
        if not target.is_dir() or hash_directory(target) != directory.name:
            with write_atomically(target, durable=False) as temporary_directory:
                _restore_snapshot(directory, temporary_directory)
                set_owner_only_permissions(temporary_directory)
    return target


def _restore_snapshot(directory: Path, output_directory: Path) -> None:
    try:
        segments.restore_corpus(directory, output_directory)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        if is_disk_full_error(error):
            raise
        raise ArtifactError(
            f"The sessions in {directory} are corrupt ({error}). Restore them and "
            f"{directory.with_name(segments.SEGMENT_DIRECTORY)} from a copy, or run `trailvec train`."
        ) from None


def _get_snapshot_root(connection: MlflowConnection) -> Path:
    """Return the registry's own snapshot directory, so that pruning one registry affects no other."""
    uri_hash = hashlib.sha256(redact_urls(connection.uri).encode()).hexdigest()[:8]
    return connection.store.root / ("snapshots" if connection.is_local else f"snapshots-{uri_hash}")
