"""Hold the model in use, and replace it when the served alias or directory changes."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trailvec.data.id_map import MAX_LINEAR_SCANS
from trailvec.errors import ArtifactError, StoreError, TrailvecError
from trailvec.model import Model
from trailvec.ranking.relations import RELATIONS
from trailvec.registry.loading import resolve_model_directory
from trailvec.serving.shared_spaces import map_shared_spaces
from trailvec.settings import Settings
from trailvec.utils.filesystem import write_atomically

RETRY_SECONDS = 60
"""The delay before unchanged files that failed to load are read again, which takes CPU from requests."""
_LAST_GOOD_FILE = "last-good"

_logger = logging.getLogger(__name__)

type DirectoryFingerprint = frozenset[tuple[Path, int, int]]
"""The path, size and modification time of each file."""


@dataclass(frozen=True)
class ModelLocator:
    """Tells a server's workers where its model is.

    Attributes:
        reference: An alias, a version number or a directory.
        settings: Locates the registry.
        shared_directory: A temporary directory for this model, which all workers use.
        is_shared: Whether there are several workers, which then share the derived tables.
    """

    reference: str
    settings: Settings
    shared_directory: Path
    is_shared: bool

    def resolve_directory(self) -> Path:
        """Return the absolute directory of the model that the reference names now."""
        return resolve_model_directory(self.reference, self.settings).resolve()

    @property
    def last_good_directory(self) -> Path:
        """The model with which a worker starts, so that it can be restarted while the registry is down."""
        return Path((self.shared_directory / _LAST_GOOD_FILE).read_text(encoding="utf-8"))

    def record_last_good(self, directory: Path) -> None:
        """Set `last_good_directory` for all workers.

        Args:
            directory: A model's directory.
        """
        with write_atomically(self.shared_directory / _LAST_GOOD_FILE) as temporary_path:
            temporary_path.write_text(str(directory), encoding="utf-8")


class _LoadFailure(NamedTuple):
    fingerprint: DirectoryFingerprint
    retry_time: float
    message: str


class ModelReloader:
    """Holds one worker's model.

    Attributes:
        model: The model in use, always verified and warmed up. A batch reads this attribute once, so all of
            its lists come from one version.
        problem: Why the last reload failed, or None.
    """

    def __init__(self, locator: ModelLocator) -> None:
        self._locator = locator
        directory = locator.last_good_directory
        self._fingerprint = _compute_fingerprint(directory)
        self._last_failure: _LoadFailure | None = None
        self.model = self._load_model(directory)
        self.problem: str | None = None

    @property
    def version(self) -> int | None:
        """The version number of the model in use, if it is registered."""
        return self.model.metadata.model_version

    def reload_if_changed(self) -> None:
        """Switch to the model that the reference names now. A failure is stored in `problem`, not raised."""
        try:
            self._replace_model(self._locator.resolve_directory())
            problem = None
        except Exception as error:
            problem = str(error) if isinstance(error, TrailvecError) else repr(error)
        if problem and problem != self.problem:
            _logger.warning("%s: Keeping version %s. %s", self._locator.settings.name, self.version, problem)
        self.problem = problem

    def _replace_model(self, directory: Path) -> None:
        fingerprint = _compute_fingerprint(directory)
        if fingerprint == self._fingerprint:
            return
        failure = self._last_failure
        if failure and failure.fingerprint == fingerprint and time.monotonic() < failure.retry_time:
            raise ArtifactError(failure.message)
        try:
            self.model = self._load_model(directory)
        except Exception as error:
            is_expected = isinstance(error, TrailvecError)
            message = str(error) if is_expected else f"{directory} failed its warm-up queries: {error!r}."
            self._last_failure = _LoadFailure(fingerprint, time.monotonic() + RETRY_SECONDS, message)
            raise ArtifactError(message) from error
        self._fingerprint = fingerprint
        _logger.info("%s: Now serving version %s.", self._locator.settings.name, self.version)
        with suppress(StoreError):
            self._locator.record_last_good(directory)

    def _load_model(self, directory: Path) -> Model:
        model = Model.open(directory)
        if self._locator.is_shared:
            map_shared_spaces(model, directory, self._locator.shared_directory / "spaces")
        _warm_up_model(model)
        return model


def _warm_up_model(model: Model) -> None:
    """Run each type of query, which loads its kernels and tables and verifies that the model works."""
    id_map = model.retriever.id_map
    for _ in range(MAX_LINEAR_SCANS + 1):  # A large model indexes its ids only after this many lookups.
        id_map.lookup_indices([""])
    item_ids = id_map.lookup_ids([0, len(model.vocabulary) - 1])
    timed_session = [
        {"item": item_id, "event": "view", "time": index} for index, item_id in enumerate(item_ids)
    ]
    for denied in (None, item_ids):
        for relation in (None, *RELATIONS):
            model.similar_batch(item_ids, denied=denied, relation=relation)
        model.recommend([item_ids, []], denied=denied)
        model.recommend([timed_session], denied=denied)
        model.rank_candidates_batch([item_ids[:1], []], [item_ids] * 2, denied=denied, reasons=True)


def _compute_fingerprint(directory: Path) -> DirectoryFingerprint:
    """Return a value that changes when the model is overwritten or one of its files is restored."""
    try:
        file_stats = {file: file.stat() for file in directory.iterdir() if file.is_file()}
    except OSError as error:
        raise ArtifactError(f"Cannot read the model in {directory}: {error.strerror}.") from None
    return frozenset((file, stat.st_size, stat.st_mtime_ns) for file, stat in file_stats.items())
