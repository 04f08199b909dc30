"""The impression log: private Parquet files in a directory or at an fsspec URL, one row for each list.

A file is always replaced whole, so a killed server leaves every file readable. Rows are appended by reading
the newest file and writing it again, so that an erasure is never undone from a worker's memory.
"""

import logging
import re
import secrets
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
lazy import fsspec
lazy import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from trailvec.errors import DataError, StoreError, TrailvecError
from trailvec.experiments.definition import Experiment
from trailvec.settings import Settings
from trailvec.utils.databases import is_database_url
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.redaction import redact_urls
from trailvec.utils.store import IMPRESSIONS_DIRECTORY, Store

FLUSH_SECONDS = 1.0
"""The interval between writes, and so the most that a killed worker loses."""
MAX_QUEUE_SIZE = 1_000_000
"""The total `Impression.size` that may wait for a write: about 40,000 lists of 20 items, or 70 MB."""
MAX_FILE_SIZE = 100_000
"""The total `Impression.size` after which a new file starts. It bounds the cost of each append."""
_ROW_OVERHEAD_SIZE = 5
_BYTES_PER_ITEM = 64

_FILE_NAME_PATTERN = re.compile(r"impressions-(?P<day>\d{4}-\d\d-\d\d)-[0-9a-f]{16}-(?P<model>.+)\.parquet")
_SCHEMA = pa.schema(
    {
        "time": pa.timestamp("us", "UTC"),
        "user": pa.string(),
        "experiment": pa.string(),
        "variant": pa.string(),
        "version": pa.int64(),
        "recommendation_id": pa.string(),
        "item": pa.list_(pa.string()),
    }
)

_logger = logging.getLogger("trailvec.serving.impressions")


class Impression(NamedTuple):
    """One served list. `time` is in microseconds since 1970 UTC, and `item` has the ids, best first."""

    time: int
    user: str
    experiment: str | None
    variant: str | None
    version: int | None
    recommendation_id: str
    item: list[str]

    @property
    def size(self) -> int:
        """Its approximate size in memory, in units of one item id."""
        return _ROW_OVERHEAD_SIZE + len(self.item) + len(self.user) // _BYTES_PER_ITEM


class ImpressionFile(NamedTuple):
    """A file of the log: its path in the file system, its rows' UTC day, and the model that served them."""

    path: str
    day: date
    model_name: str


@dataclass(frozen=True)
class ImpressionStore:
    """The files at one location. It reads, replaces and deletes only those that have trailvec's names.

    Attributes:
        location: A local path or an fsspec URL.
        model_name: The model whose impressions are written and analysed.
        retention: How long that model's files are kept.
        store: Holds the lock that serializes this machine's changes.
    """

    location: str
    model_name: str
    retention: timedelta
    store: Store

    @classmethod
    def from_settings(cls, settings: Settings) -> ImpressionStore:
        """Return the files at `settings.impressions`, which by default is a directory of the store."""
        store = Store.from_settings(settings)
        location = settings.impressions or str(store.root / IMPRESSIONS_DIRECTORY)
        return cls(location, settings.name, settings.impression_retention, store)

    def list_files(self) -> list[ImpressionFile]:
        """Return the files of all models, oldest day first. A database or an HTTP URL has none."""
        if is_database_url(self.location) or self.location.lower().startswith(("http://", "https://")):
            return []
        with self._open_filesystem("list") as (filesystem, root):
            filesystem.invalidate_cache()
            paths = sorted(filesystem.ls(root, detail=False)) if filesystem.isdir(root) else []
        matches = {path: _FILE_NAME_PATTERN.fullmatch(path.rpartition("/")[2]) for path in paths}
        return [
            ImpressionFile(path, date.fromisoformat(match["day"]), match["model"])
            for path, match in matches.items()
            if match
        ]

    def fetch_source(self, directory: Path) -> str:
        """Return what to analyse: a directory of the model's files, or else the location itself.

        The files are copied to directory, because a running server replaces them.
        """
        files = self.list_files()
        model_paths = [file.path for file in files if file.model_name == self.model_name]
        if not model_paths and (files or self.location == str(self.store.root / IMPRESSIONS_DIRECTORY)):
            raise DataError(
                f"{redact_urls(self.location)} has no impressions of {self.model_name!r}. The server logs "
                "requests that have a `user` while an experiment runs. Name other files with --impressions."
            )
        if not model_paths:
            return self.location
        copy_directory = directory / "impressions"
        copy_directory.mkdir(exist_ok=True)
        with self._open_filesystem("read") as (filesystem, _):
            for index, path in enumerate(model_paths):
                with suppress(FileNotFoundError):  # It has just expired.
                    (copy_directory / f"{index}.parquet").write_bytes(filesystem.cat_file(path))
        return str(copy_directory)

    def create_file_name(self, day: date) -> str:
        """Return a new, unique name for a file with the model's impressions of day."""
        return f"impressions-{day}-{secrets.token_hex(8)}-{self.model_name}.parquet"

    def append_rows(self, file_name: str, rows: pa.Table) -> None:
        """Add rows to the file of this name, which is created if it is missing."""
        with self._open_filesystem("write") as (filesystem, root), self.store.acquire_lock("impressions"):
            path = f"{root}/{file_name}"
            with suppress(FileNotFoundError):
                rows = pa.concat_tables([_parse_parquet(filesystem.cat_file(path)).cast(_SCHEMA), rows])
            _write_parquet(filesystem, path, rows)

    def erase_user(self, user_id: str, *, is_logging: bool = False) -> int:
        """Delete a user's impressions of all models, and return their number.

        If a server may have queued more, this waits for its next write and erases those too.

        Args:
            user_id: The user.
            is_logging: Whether a server is known to log. Otherwise, recent files are the evidence of one.
        """
        yesterday = datetime.now(UTC).date() - timedelta(1)
        files = self.list_files()
        row_count = sum(self._erase_from_file(file.path, user_id) for file in files)
        if is_logging or any(file.day >= yesterday for file in files):
            time.sleep(2 * FLUSH_SECONDS)
            recent_paths = [file.path for file in self.list_files() if file.day >= yesterday]
            row_count += sum(self._erase_from_file(path, user_id) for path in recent_paths)
        return row_count

    def delete_expired_files(self, experiments: Iterable[Experiment]) -> None:
        """Delete the model's files whose day ended more than `retention` ago.

        Args:
            experiments: The model's experiments. Their days are kept until `retention` after their stop,
                because an analysis that lacked the first days would be wrong.
        """
        expiry_time = datetime.now(UTC) - self.retention
        start_times = [
            experiment.started
            for experiment in experiments
            if experiment.stopped is None or experiment.stopped >= expiry_time
        ]
        first_retained_day = min([expiry_time, *start_times]).astimezone(UTC).date()
        for file in self.list_files():
            if file.model_name == self.model_name and file.day < first_retained_day:
                with self._open_filesystem("delete") as (filesystem, _), suppress(FileNotFoundError):
                    filesystem.rm_file(file.path)

    def _erase_from_file(self, path: str, user_id: str) -> int:
        """Return the number of erased rows. The search takes no lock, so that it cannot starve a writer."""
        with self._open_filesystem("erase") as (filesystem, _), suppress(FileNotFoundError):
            user_ids = _parse_parquet(filesystem.cat_file(path), ["user"])["user"]
            if pc.index(user_ids, user_id).as_py() >= 0:
                with self.store.acquire_lock("impressions"):
                    rows = _parse_parquet(filesystem.cat_file(path))
                    retained_rows = rows.filter(pc.not_equal(rows["user"], user_id))
                    _write_parquet(filesystem, path, retained_rows)
                return len(rows) - len(retained_rows)
        return 0

    @contextmanager
    def _open_filesystem(self, action: str) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
        """Yield the file system and the location's path in it. An error in the block becomes a StoreError."""
        try:
            yield fsspec.core.url_to_fs(self.location)
        except TrailvecError:
            raise
        except Exception as error:  # Each fsspec backend has its own exception types.
            raise StoreError(
                redact_urls(f"Cannot {action} the impressions in {self.location}: {error!r}.")
            ) from error


def _parse_parquet(content: bytes, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read(columns, use_threads=False)


def _write_parquet(filesystem: fsspec.AbstractFileSystem, path: str, rows: pa.Table) -> None:
    """Replace the file at path in one step. A local one is readable by its owner only."""
    buffer = pa.BufferOutputStream()
    pq.write_table(rows, buffer, use_dictionary=False)  # A dictionary doubles the time, and saves a fifth.
    content = buffer.getvalue().to_pybytes()
    if "file" in filesystem.protocol:
        Path(path).parent.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        with write_atomically(Path(path), private=True) as temporary_path:
            temporary_path.write_bytes(content)
    else:
        filesystem.pipe_file(path, content)


class ImpressionWriter:
    """A bounded queue of one worker's impressions, which a thread writes. Adding to it never blocks or fails.

    Args:
        impression_store: Receives the files.
        count_impressions: Called with "written" or "dropped", and a number of impressions.
    """

    def __init__(
        self, impression_store: ImpressionStore, count_impressions: Callable[[str, int], None]
    ) -> None:
        self._store = impression_store
        self._count_impressions = count_impressions
        self._queue: deque[Impression] = deque()
        # Each total has one writing thread, so their difference needs no lock.
        self._added_size = 0
        self._removed_size = 0
        self._file_name = ""
        self._file_day: date | None = None
        self._file_size = 0
        self._problem: str | None = None
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._flush_until_closed, daemon=True)
        self._thread.start()

    def add_impression(self, impression: Impression) -> None:
        """Queue impression, or count it as dropped if the queue is full."""
        added_size = self._added_size + impression.size
        if added_size - self._removed_size <= MAX_QUEUE_SIZE:
            self._added_size = added_size
            self._queue.append(impression)
        else:
            self._count_impressions("dropped", 1)

    def close(self, timeout_seconds: float | None = None) -> None:
        """Write the queued impressions, and wait up to timeout_seconds for that."""
        self._is_closed.set()
        self._thread.join(timeout_seconds)

    def _flush_until_closed(self) -> None:
        while not self._is_closed.wait(FLUSH_SECONDS):
            self._flush_queue()
        self._flush_queue()

    def _flush_queue(self) -> None:
        """Write the queued impressions. If that fails, they are dropped, and each new cause is logged."""
        impressions = [self._queue.popleft() for _ in range(len(self._queue))]
        if not impressions:
            return
        total_size = sum(impression.size for impression in impressions)
        self._removed_size += total_size
        today = datetime.now(UTC).date()
        if today != self._file_day or self._file_size >= MAX_FILE_SIZE:
            self._file_name, self._file_day = self._store.create_file_name(today), today
            self._file_size = 0
        try:
            rows = pa.Table.from_arrays(list(zip(*impressions, strict=True)), schema=_SCHEMA)
            self._store.append_rows(self._file_name, rows)
        except Exception as error:
            if str(error) != self._problem:
                _logger.warning("Dropping impressions. %s", error)
            self._problem = str(error)
            self._file_day = None  # The file itself may be the cause.
            self._count_impressions("dropped", len(impressions))
        else:
            self._problem = None
            self._file_size += total_size
            self._count_impressions("written", len(impressions))
