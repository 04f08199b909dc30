"""Open all of a log's sources, and read them as one sequence of chunks with the same columns."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from trailvec import sql
from trailvec.data.ragged import IntArray
from trailvec.errors import DataError, NoEventsError
from trailvec.ingest.readers.batches import LogSource, RowBatch, SkippedSource, UnreadableRow
from trailvec.ingest.readers.conversion import to_contiguous_array
from trailvec.ingest.readers.database import open_database
from trailvec.ingest.readers.delimited import open_delimited
from trailvec.ingest.readers.discovery import FileListing, iter_archive_members, list_files
from trailvec.ingest.readers.file import CorruptFileError, LogFile
from trailvec.ingest.readers.item_lists import ITEM_LIST_PRESETS, open_item_lists
from trailvec.ingest.readers.json_lines import open_json_lines
from trailvec.ingest.readers.typed import ConnectionFactory, open_duckdb, open_frame, open_parquet, open_query
from trailvec.ingest.readers.workbook import open_workbook
from trailvec.ingest.readers.xml_feed import open_xml_feed
from trailvec.settings.column_names import normalize_column_name
from trailvec.settings.log import LogSettings
from trailvec.utils import databases
from trailvec.utils.databases import is_database_url

LINE_NUMBER_BITS = 40
"""A row location is `source_index << LINE_NUMBER_BITS | line`, so locations sort in the log's order."""
MAX_CORRUPT_FILE_FRACTION = 0.05
"""Fraction of files that may be corrupt. `max_bad_share` then limits the rows that are lost in them."""
DATABASE_FORMATS = ("duckdb", "sqlite")
_ROW_OVERHEAD_BYTES = 32
"""Added to each row's size, so that a chunk of narrow rows also has a bounded row count."""
_FIRST_CHUNK_BYTES = 16 * 2**20
"""Chunks grow from this size with the bytes read, so that a small log also occupies several threads."""
_QUERY_CHUNK_BYTES = 16 * 2**20
_FILE_READERS: dict[str, Callable[[LogFile, LogSettings], Sequence[LogSource | SkippedSource]]] = {
    "csv": open_delimited,
    "parquet": open_parquet,
    "json": open_json_lines,
    "workbook": open_workbook,
    "xml": open_xml_feed,
}


class LogChunk(NamedTuple):
    """Consecutive rows of a log, from one or more sources.

    Attributes:
        table: The rows.
        row_locations: Each row's source and line (see LINE_NUMBER_BITS); int64, shape (len(table),).
    """

    table: pa.Table
    row_locations: IntArray


@dataclass
class LogReader:
    """An open log, which can be read more than once.

    Attributes:
        sources: The files, sheets, tables or queries to read, in order.
        skipped: The files and sheets that are not read.
        corrupt_files: The names of the files that could not be read to their end. Reading adds to it.
        lost_fraction: The estimated fraction of all rows that those files lost. A full pass sets it.
        local_paths: The path of each local file, by its name.
    """

    sources: list[LogSource]
    skipped: list[SkippedSource] = field(default_factory=list)
    corrupt_files: set[str] = field(default_factory=set)
    lost_fraction: float = 0.0
    local_paths: dict[str, Path] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The union of all sources' columns and partition keys, each spelled as it first appears."""
        names_by_key: dict[str, str] = {}
        for source in self.sources:
            for name in chain(source.columns, source.partitions):
                names_by_key.setdefault(normalize_column_name(name), name.strip())
        return list(names_by_key.values())

    def iter_chunks(
        self,
        chunk_bytes: int,
        on_unreadable: Callable[[str, UnreadableRow], None] = lambda source_name, row: None,
        sampled_sources: Sequence[int] | None = None,
    ) -> Iterator[LogChunk]:
        """Yield the rows in order, in non-empty chunks. A column that a source lacks is null.

        Args:
            chunk_bytes: The size at which a chunk ends at the latest. It also ends where the column types
                change.
            on_unreadable: Called with the source's name and the row, for each row that cannot be parsed.
            sampled_sources: Indices of the sources to sample, of which a database yields only its first
                rows. None reads every source in full.
        """
        is_sampling = sampled_sources is not None
        source_indices = range(len(self.sources)) if sampled_sources is None else sampled_sources
        column_names = self.columns
        row_counts = Counter[str]()
        pending_chunks: list[LogChunk] = []
        pending_bytes = total_bytes = 0
        for source_index in source_indices:
            source = self.sources[source_index]
            for batch in self._read_source(source, is_sampling):
                for row in batch.unreadable_rows:
                    on_unreadable(source.name, row)
                if not len(batch.line_numbers):
                    continue
                row_counts[source.name] += len(batch.line_numbers)
                table = _align_columns(batch.table, source, column_names)
                if pending_chunks and table.schema != pending_chunks[0].table.schema:
                    yield _concatenate_chunks(pending_chunks)
                    pending_chunks, pending_bytes = [], 0
                pending_chunks.append(
                    LogChunk(table, batch.line_numbers + (source_index << LINE_NUMBER_BITS))
                )
                batch_bytes = table.nbytes + _ROW_OVERHEAD_BYTES * len(table)
                pending_bytes += batch_bytes
                total_bytes += batch_bytes
                if pending_bytes >= min(chunk_bytes, max(_FIRST_CHUNK_BYTES, total_bytes // 3)):
                    yield _concatenate_chunks(pending_chunks)
                    pending_chunks, pending_bytes = [], 0
        if pending_chunks:
            yield _concatenate_chunks(pending_chunks)
        if not is_sampling and self.corrupt_files & {source.name for source in self.sources}:
            self.lost_fraction = self._estimate_lost_fraction(row_counts)

    def _read_source(self, source: LogSource, is_sampling: bool) -> Iterator[RowBatch]:
        """Yield a source's batches. If few files are corrupt, each ends in one unreadable row."""
        read_batches = source.read_sample if is_sampling and source.read_sample else source.read_batches
        last_line = 0
        try:
            for batch in read_batches():
                if len(batch.line_numbers):
                    last_line = int(batch.line_numbers[-1])
                yield batch
        except CorruptFileError as error:
            self.corrupt_files.add(source.name)
            if len(self.corrupt_files) > MAX_CORRUPT_FILE_FRACTION * len(self.sources):
                raise
            yield RowBatch.from_unreadable_rows([UnreadableRow(last_line + 1, str(error))])

    def _estimate_lost_fraction(self, row_counts: Counter[str]) -> float:
        """Return the fraction of rows lost, given the number of rows read from each source.

        A corrupt file is assumed to have had the mean row count of the intact ones, or proportionally more
        if it has more bytes. Fewer bytes are no evidence, since it may be truncated.
        """
        intact_names = {source.name for source in self.sources} - self.corrupt_files
        mean_row_count = sum(row_counts[name] for name in intact_names) / len(intact_names)
        byte_counts = {name: path.stat().st_size for name, path in self.local_paths.items()}
        intact_byte_counts = [byte_counts[name] for name in intact_names & byte_counts.keys()]
        mean_byte_count = fmean(intact_byte_counts) if intact_byte_counts else math.inf
        lost_row_count = 0.0
        for name in self.corrupt_files:
            expected_row_count = mean_row_count * max(byte_counts.get(name, 0) / mean_byte_count, 1)
            lost_row_count += max(expected_row_count - row_counts[name], 1)
        return lost_row_count / (lost_row_count + row_counts.total())


def to_paths(sources: Any) -> Sequence[str | os.PathLike[str]] | None:
    """Return `sources` as a sequence of paths, globs and URLs, or None if it holds a data frame."""
    if sources is None:
        return []
    elements = sources if isinstance(sources, list | tuple) else [sources]
    return elements if all(isinstance(element, str | os.PathLike) for element in elements) else None


def open_log(
    sources: Any, settings: LogSettings, connect: ConnectionFactory = sql.connect_duckdb
) -> LogReader:
    """Return a reader of a log.

    Args:
        sources: One or more paths, globs or URLs; or one data frame; or nothing, if `query` is set.
        settings: How to read them. A `query` runs in the database if the log is one. Otherwise it runs in
            DuckDB, where the log's rows are the table `log`.
        connect: Opens connections for DuckDB files and for `query`.

    Raises:
        NoEventsError: Every file is empty.
        DataError: A source is missing or cannot be read.
    """
    paths = to_paths(sources)
    if paths is None:
        is_wrapped = isinstance(sources, list | tuple) and len(sources) == 1
        log = LogReader([open_frame(sources[0] if is_wrapped else sources)])
    elif not paths:
        if not settings.query:
            raise DataError("No log was given. Name a file, a directory or a glob.")
        return LogReader([open_query(settings.query, connect)])
    elif any(map(is_database_url, paths)):
        if not all(map(is_database_url, paths)):
            raise DataError("The log mixes database URLs with files. Give only databases, or only files.")
        return LogReader([_open_database_url(str(url), settings, connect) for url in paths])
    else:
        listing = list_files(paths)
        log = _open_files(listing, settings, connect)
        if settings.query and listing.files[0].format in DATABASE_FORMATS:
            return log
    if not settings.query:
        return log
    query_source = _apply_query(log, settings.query, connect())
    return LogReader([query_source], log.skipped, log.corrupt_files, log.lost_fraction)


def _open_files(listing: FileListing, settings: LogSettings, connect: ConnectionFactory) -> LogReader:
    files = listing.files
    allows_corruption = len(files) * MAX_CORRUPT_FILE_FRACTION >= 1
    entries = [entry for file in files for entry in _open_file(file, settings, connect, allows_corruption)]
    sources = [entry for entry in entries if isinstance(entry, LogSource)]
    if not sources:
        raise NoEventsError(f"The log is empty: {files[0].name} has no rows.")
    skipped = listing.skipped + [entry for entry in entries if isinstance(entry, SkippedSource)]
    local_paths = {file.name: file.content for file in files if isinstance(file.content, Path)}
    return LogReader(sources, skipped, local_paths=local_paths)


def _open_file(
    file: LogFile, settings: LogSettings, connect: ConnectionFactory, allows_corruption: bool
) -> Sequence[LogSource | SkippedSource]:
    """Return a file's sources. With `allows_corruption`, a CorruptFileError is deferred until reading."""
    try:
        if file.format in DATABASE_FORMATS:
            return [_open_database_file(file, settings, connect)]
        if file.format == "zip":
            return _open_archive(file, settings, connect, allows_corruption)
        open_sources = open_item_lists if settings.preset in ITEM_LIST_PRESETS else _FILE_READERS[file.format]
        return open_sources(file, settings) or [SkippedSource(file.name, "empty")]
    except CorruptFileError as error:
        if not allows_corruption:
            raise
        return [LogSource(file.name, (), partial(_raise_error, error))]


def _open_database_url(url: str, settings: LogSettings, connect: ConnectionFactory) -> LogSource:
    """Return a database's source. DuckDB's ADBC driver takes no URL, so its file is opened directly."""
    if databases.get_driver_name(url) != "duckdb":
        return open_database(url, settings)
    url, table_name = databases.split_table_fragment(url)
    path = databases.get_sqlite_path(url)
    table_settings = settings.model_copy(update={"table": table_name or settings.table})
    return open_duckdb(str(path), partial(connect, path), table_settings)


def _open_database_file(file: LogFile, settings: LogSettings, connect: ConnectionFactory) -> LogSource:
    if not isinstance(file.content, Path):
        raise DataError(f"{file.name} is a database, which must be a file on a local disk.")
    if file.format == "sqlite":
        return open_database(f"sqlite:///{file.content}", settings, file.name)
    return open_duckdb(file.name, partial(connect, file.content), settings)


def _open_archive(
    archive: LogFile, settings: LogSettings, connect: ConnectionFactory, allows_corruption: bool
) -> list[LogSource | SkippedSource]:
    # `table` selects a member of the archive, so it must not also select a sheet of that member.
    member_settings = settings.model_copy(update={"table": None})
    entries: list[LogSource | SkippedSource] = []
    for member in iter_archive_members(archive, settings.table):
        if isinstance(member, LogFile):
            entries += _open_file(member, member_settings, connect, allows_corruption)
        else:
            entries.append(member)
    return entries


def _raise_error(error: Exception) -> NoReturn:
    raise error


def _apply_query(log: LogReader, query: str, connection: sql.DuckDBConnection) -> LogSource:
    """Load the rows into the table `log`, and return the query's result with the log's unreadable rows."""
    unreadable_rows: list[UnreadableRow] = []

    def record_unreadable_row(source_name: str, row: UnreadableRow) -> None:
        unreadable_rows.append(UnreadableRow(row.line, f"{source_name}: {row.text}"))

    has_table = False
    for table, _ in log.iter_chunks(_QUERY_CHUNK_BYTES, record_unreadable_row):
        # A column that the first files lack has no type yet.
        schema = pa.schema(
            column.with_type(pa.string()) if column.type == pa.null() else column for column in table.schema
        )
        connection.register("rows", table.cast(schema))
        connection.execute(
            "insert into log by name from rows" if has_table else "create table log as from rows"
        )
        has_table = True
    if not has_table:
        raise NoEventsError(f"The log is empty: {log.sources[0].name} has no rows.")
    result = open_query(query, connection.cursor)
    final_batch = RowBatch.from_unreadable_rows(unreadable_rows)
    return LogSource(result.name, result.columns, lambda: chain(result.read_batches(), [final_batch]))


def _align_columns(table: pa.Table, source: LogSource, column_names: list[str]) -> pa.Table:
    """Return a source's rows under the log's `column_names`, with its partition values and nulls added."""
    keys = [normalize_column_name(name) for name in table.column_names]
    columns_by_key = dict(zip(keys, table.columns, strict=True))
    if len(columns_by_key) < len(keys):
        name = next(name for name in table.column_names if keys.count(normalize_column_name(name)) > 1)
        raise DataError(f"{source.name} has two columns named {name!r}. Rename one of them.")
    for name, value in source.partitions.items():
        columns_by_key.setdefault(normalize_column_name(name), pa.repeat(value, len(table)))
    aligned_columns = {}
    for name in column_names:
        column = columns_by_key.pop(normalize_column_name(name), None)
        aligned_columns[name] = pa.nulls(len(table)) if column is None else column
    # The remaining columns are JSON keys that first appear after the file's first batch.
    return pa.table(aligned_columns | columns_by_key)


def _concatenate_chunks(chunks: list[LogChunk]) -> LogChunk:
    table = pa.concat_tables(chunk.table for chunk in chunks)
    columns = [to_contiguous_array(column) for column in table.columns]
    row_locations = np.concatenate([chunk.row_locations for chunk in chunks])
    return LogChunk(pa.table(columns, table.column_names), row_locations)
