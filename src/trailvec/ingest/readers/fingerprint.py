"""Compute the key under which the stage cache stores an ingested log."""

import hashlib
import json
import os
from pathlib import Path, PurePath
from typing import Any

from trailvec import sql
from trailvec.ingest.readers.discovery import FileListing, is_stream, list_files
from trailvec.ingest.readers.file import LogFile
from trailvec.ingest.readers.log_reader import DATABASE_FORMATS, to_paths
from trailvec.ingest.readers.remote import raise_read_error
from trailvec.settings.log import LogSettings
from trailvec.utils.databases import is_database_url
from trailvec.utils.hashing import fingerprint_file

_PURE_FUNCTIONS = (
    *("abs", "ceil", "floor", "greatest", "least", "round", "hash", "md5", "nullif"),
    *("list_contains", "list_value", "len", "length", "lower", "upper", "trim", "ltrim", "rtrim"),
    *("concat", "contains", "starts_with", "ends_with", "prefix", "suffix", "left", "right", "replace"),
    *("substr", "substring", "split_part", "regexp_extract", "regexp_matches", "regexp_replace"),
    *("date_part", "date_trunc", "year", "month", "day", "dayofweek", "hour", "strftime", "strptime"),
)
"""SQL functions whose result depends only on their arguments. A `where` with any other is not cached."""
_SESSION_KEYWORD_PREFIXES = ("current_", "localtime")
"""DuckDB parses keywords such as current_date as column names."""
_READ_BLOCK_BYTES = 2**20


def compute_log_fingerprint(sources: Any, settings: LogSettings) -> str | None:
    """Return a SHA-256 of the files' names and bytes, or None if the events can depend on anything else.

    Args:
        sources: The log, as for `open_log`.
        settings: Supplies `query` and `where`.
    """
    if settings.where and not is_pure_condition(settings.where):
        return None
    listing = _list_cacheable_files(sources, settings)
    if listing is None:
        return None
    # Directories are omitted, because names are relative to the working directory.
    skipped_names = [PurePath(source.name).name for source in listing.skipped]
    digest = hashlib.sha256(repr(skipped_names).encode())
    for file in listing.files:
        digest.update(repr((PurePath(file.name).name, file.partitions, _hash_content(file))).encode())
    return digest.hexdigest()


def is_pure_condition(condition: str) -> bool:
    """Return whether an SQL `condition` provably reads nothing but its row: no file, table or clock."""
    with sql.connect_shared_duckdb() as connection:
        [(serialized_tree,)] = connection.execute(
            "select json_serialize_sql($1::varchar)", [f"select ({condition}\n)"]
        ).fetchall()
    tree = json.loads(serialized_tree)
    return not tree["error"] and _is_pure_node(tree)


def _is_pure_node(node: object) -> bool:
    """Return whether a node of DuckDB's syntax tree, and every node under it, is pure."""
    if isinstance(node, list):
        return all(map(_is_pure_node, node))
    if not isinstance(node, dict):
        return True
    if node.get("class") == "SUBQUERY":
        return False
    function_name = node.get("function_name", "").lower()
    is_named_function = function_name[:1].isalpha() or function_name.startswith("_")
    if is_named_function and function_name not in _PURE_FUNCTIONS:
        return False
    if any(name.lower().startswith(_SESSION_KEYWORD_PREFIXES) for name in node.get("column_names", ())):
        return False
    return all(map(_is_pure_node, node.values()))


def _list_cacheable_files(sources: Any, settings: LogSettings) -> FileListing | None:
    """Return the log's files, or None for a data frame, a stream, a query or a database.

    A query or a database view may read other data, and a stream can be read only once.
    """
    paths = to_paths(sources)
    if not paths or settings.query:
        return None
    if any(is_database_url(path) or is_stream(os.fspath(path)) for path in paths):
        return None
    listing = list_files(paths)
    if any(isinstance(file.content, Path) and file.format in DATABASE_FORMATS for file in listing.files):
        return None
    return listing


def _hash_content(file: LogFile) -> str:
    """Return the file's ETag if it has one, and otherwise the hexadecimal SHA-256 of its stored bytes."""
    if file.version and file.version.is_checksum:
        return file.version.fingerprint
    if isinstance(file.content, Path):
        try:
            return fingerprint_file(file.content).hex()
        except OSError as error:
            raise_read_error(file.name, error)
    digest = hashlib.sha256()
    with file.open(decompress=False) as stream:
        while block := stream.read(_READ_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
