"""Item ids: their normalization to text, the mapping between ids and indices, and files that list ids."""

import csv
from collections.abc import Iterable, Mapping, Set
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from trailvec.data.ragged import IntArray
from trailvec.errors import DataError

type ItemId = str | int

LAZY_INDEX_MIN_ITEMS = 100_000
"""A dict of millions of ids takes a second to build, so a larger map starts with linear scans."""
MAX_LINEAR_SCANS = 16
"""The lookups after which a large map builds its dict."""
MAX_BYTE_SCAN_IDS = 12
"""Up to this many ids are found with NumPy, which is faster than importing Arrow's kernels and pandas."""
_MIN_ARROW_TAKE_INDICES = 1000
"""Fewer ids are read one by one, because Arrow imports pandas when it first converts a list."""


def normalize_id(item_id: Any) -> str:
    """Return item_id as text. An integer means its decimal text, never an index.

    Raises:
        DataError: If item_id is neither text nor an integer.
    """
    if isinstance(item_id, str):
        return item_id
    if isinstance(item_id, int | np.integer) and not isinstance(item_id, bool):
        return str(item_id)
    raise DataError(f"An item id is text or an integer, not {item_id!r:.80}.")


def normalize_ids(item_ids: Any, parameter_name: str) -> list[str]:
    """Return a collection of ids as a list of text. The arguments are those of to_iterable."""
    elements = to_iterable(item_ids, parameter_name)
    return [element if type(element) is str else normalize_id(element) for element in elements]


def to_iterable(collection: Any, parameter_name: str, ordered: bool = False) -> Iterable[Any]:
    """Return the elements of a collection that a caller passed.

    Args:
        collection: An iterable, an Arrow array or a table with one column.
        parameter_name: The subject of the error message.
        ordered: Whether order matters, in which case sets and mappings are rejected.

    Raises:
        DataError: If collection is text, is not iterable or has several columns.
    """
    if type(collection) is list:
        return collection
    collection = _unwrap_single_column(collection, parameter_name)
    if isinstance(collection, pa.Array | pa.ChunkedArray):
        collection = collection.to_pylist()
    rejected_types = (str, bytes, Mapping, Set) if ordered else (str, bytes)
    if isinstance(collection, rejected_types) or not isinstance(collection, Iterable):
        raise DataError(f"{parameter_name} must be a list of item ids, not {collection!r:.80}.")
    return collection


def _unwrap_single_column(collection: Any, parameter_name: str) -> Any:
    """Return a table's only column, or any other collection unchanged. Iterating a table yields names."""
    column_names = getattr(collection, "column_names", None)
    if column_names is None:
        column_names = getattr(collection, "columns", None)
    if column_names is None:
        return collection
    if len(column_names) != 1:
        raise DataError(
            f"{parameter_name} is a table of {len(column_names)} columns. Give only its column of item ids."
        )
    return collection[column_names[0]]


class IdMap:
    """The mapping between item ids and their indices in a vocabulary.

    Args:
        column: Distinct ids. The id at position i has index i.
        join_variants: Whether an unknown id resolves to the first id with its `compute_variant_keys` key.
    """

    def __init__(self, column: pa.ChunkedArray, join_variants: bool = False) -> None:
        self.column = column
        self._join_variants = join_variants
        self._remaining_scans = MAX_LINEAR_SCANS if len(column) > LAZY_INDEX_MIN_ITEMS else 0
        self._scanned_indices: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.column)

    @cached_property
    def _ids(self) -> list[str]:
        item_ids: list[str] = self.column.to_pylist()
        return item_ids

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return dict(zip(self._ids, range(len(self)), strict=True))

    @cached_property
    def _index_by_variant_key(self) -> dict[str, int]:
        keys = compute_variant_keys(self.column.combine_chunks()).to_pylist()
        return dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))

    def lookup_indices(self, item_ids: list[str]) -> IntArray:
        """Return int64 [len(item_ids)]: the index of each id, or -1 where it is unknown."""
        index_by_id = self._scan_column(item_ids) if self._remaining_scans > 0 else self._index_by_id
        indices = np.array([index_by_id.get(item_id, -1) for item_id in item_ids], np.int64)
        if self._join_variants and (indices < 0).any():
            positions = np.flatnonzero(indices < 0)
            unknown_ids = [item_ids[position].encode(errors="backslashreplace") for position in positions]
            keys = compute_variant_keys(pa.array(unknown_ids, pa.string())).to_pylist()
            indices[positions] = [self._index_by_variant_key.get(key, -1) for key in keys]
        return indices

    def lookup_ids(self, indices: list[int]) -> list[str]:
        """Return the id at each of indices."""
        if self._remaining_scans <= 0:
            return [self._ids[index] for index in indices]
        item_ids: list[str]
        if len(indices) >= _MIN_ARROW_TAKE_INDICES:
            item_ids = self.column.take(indices).to_pylist()
            return item_ids
        item_ids = [self.column[index].as_py() for index in indices]
        if len(indices) <= MAX_BYTE_SCAN_IDS:
            # Callers often look up the labels of these ids next.
            self._scanned_indices |= zip(item_ids, indices, strict=True)
        return item_ids

    def _scan_column(self, item_ids: list[str]) -> dict[str, int]:
        """Return a mapping that covers the known ids among item_ids, without building the complete dict."""
        self._remaining_scans -= 1
        if len(item_ids) <= MAX_BYTE_SCAN_IDS and self.column.type == pa.string():
            new_ids = [item_id for item_id in item_ids if item_id not in self._scanned_indices]
            self._scanned_indices |= {item_id: _find_by_bytes(self.column, item_id) for item_id in new_ids}
            return self._scanned_indices
        encoded_ids = pa.array([item_id.encode(errors="surrogatepass") for item_id in item_ids], pa.binary())
        indices = pc.indices_nonzero(pc.is_in(self.column, encoded_ids))
        return dict(zip(self.column.take(indices).to_pylist(), indices.to_pylist(), strict=True))


def _find_by_bytes(column: pa.ChunkedArray, item_id: str) -> int:
    """Return the index of item_id in a string column, or -1.

    Matches are narrowed by length, and then byte by byte from the end, where ids differ most.
    """
    encoded_id = item_id.encode(errors="surrogatepass")
    chunk_start = 0
    for chunk in column.chunks:
        _, offset_buffer, data_buffer = chunk.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32, count=len(chunk) + 1, offset=4 * chunk.offset)
        data = np.frombuffer(data_buffer or b"", np.uint8)
        matches = np.flatnonzero(np.diff(offsets) == len(encoded_id))
        if len(matches):
            for position in reversed(range(len(encoded_id))):
                matches = matches[data[offsets[matches] + position] == encoded_id[position]]
        if len(matches):
            return chunk_start + int(matches[0])
        chunk_start += len(chunk)
    return -1


def compute_variant_keys(item_ids: pa.Array) -> pa.Array:
    """Return a key for each id, which its variants share.

    Variants differ only in case, surrounding whitespace, Unicode normal form or a final ".0" after digits.
    """
    keys = pc.utf8_lower(pc.utf8_trim_whitespace(item_ids))
    if pc.string_is_ascii(keys).false_count:
        keys = pc.utf8_normalize(keys, "NFC")
    if pc.ends_with(keys, ".0").true_count:
        keys = pc.replace_substring_regex(keys, r"^(\d+)\.0$", r"\1")
    return keys


def format_float_ids(values: pa.Array) -> pa.Array:
    """Return an array of floating-point ids as text, in which 7.0 is "7" and NaN is null."""
    doubles = values.cast(pa.float64())
    is_integer = pc.and_(pc.equal(pc.floor(doubles), doubles), pc.less(pc.abs(doubles), 2.0**63))
    integer_text = pc.if_else(is_integer, doubles, None).cast(pa.int64()).cast(pa.string())
    if integer_text.null_count == values.null_count:
        return integer_text
    float_text = pc.if_else(pc.is_nan(doubles), None, values).cast(pa.string())
    return pc.coalesce(integer_text, float_text)


class IdList(NamedTuple):
    """Item ids that were given directly, or as the lines of a file.

    Attributes:
        entries: The ids, or the file's non-blank lines.
        is_from_file: Whether entries are lines, which may have quotes or further cells.
    """

    entries: tuple[str, ...] = ()
    is_from_file: bool = False

    @classmethod
    def from_file(cls, path: Path) -> IdList:
        """Return the non-blank lines of the UTF-8 file at path."""
        return cls(tuple(line for line in read_lines(path) if line.strip()), is_from_file=True)

    def resolve_ids(self, id_map: IdMap) -> list[str]:
        """Return the id that each entry stands for.

        Args:
            id_map: The known ids. A line that is not among them stands for its first cell, because
                spreadsheets add quotes and columns.
        """
        entries = list(self.entries)
        if not self.is_from_file:
            return entries
        indices = id_map.lookup_indices(entries)
        return [
            line if index >= 0 else parse_first_cell(line)
            for line, index in zip(entries, indices, strict=True)
        ]


def read_lines(path: Path) -> list[str]:
    """Return the lines of the UTF-8 file at path, without line endings or a byte order mark."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return [line.removesuffix("\n") for line in file]
    except (OSError, UnicodeError) as error:
        raise DataError(f"Cannot read {path} as UTF-8 text: {error}.") from None


def parse_first_cell(line: str) -> str:
    """Return the first cell of `line`, without its quotes and outer spaces."""
    return split_cells(line)[0].strip()


def split_cells(line: str) -> list[str]:
    """Return the cells of a CSV line, which is split at tabs if it has any and otherwise at commas."""
    delimiter = "\t" if "\t" in line else ","
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise DataError(f"Cannot read the line {line[:80]!r} as ids: {error}.") from None
