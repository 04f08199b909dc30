"""Dictionary-encode items, so that staged events hold an integer in place of an id and a label.

An entry is one distinct pair of item id and label. Each chunk numbers its own entries, so chunks can be
written in parallel, and a small mapping file for each chunk translates those numbers to the whole log's.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trailvec.data.ragged import IntArray
from trailvec.ingest.scratch import map_arrow_file, write_arrow_file

MIN_MERGE_ENTRY_COUNT = 1_000_000
"""Pending entries below which merging is deferred."""
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_DICTIONARY_FILE = "entries"


class EncodedItems(NamedTuple):
    """The result of `encode_item_entries`.

    Attributes:
        entry_indices: Each input row's index in `entries`; int32, shape (row_count,).
        entries: The first input row of each entry, in order, plus item_code, which numbers the distinct ids.
    """

    entry_indices: IntArray
    entries: pa.Table


def encode_item_entries(rows: pa.Table) -> EncodedItems:
    """Return the entries of `rows`, numbered in order of first appearance. A null id gets an entry too.

    Args:
        rows: Has the columns item, label, label_hash (uint64) and row_location.
    """
    encoded_ids = rows["item"].dictionary_encode(null_encoding="encode")
    item_codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded_ids.chunks])
    label_hashes = rows["label_hash"].to_numpy()
    entry_indices = item_codes
    first_rows = _find_first_occurrences(item_codes)
    has_several_labels = (label_hashes[first_rows][item_codes] != label_hashes).any()
    if has_several_labels:
        entry_keys = label_hashes * _HASH_MULTIPLIER + item_codes.astype(np.uint64)
        entry_indices = pa.array(entry_keys).dictionary_encode().indices.to_numpy()
        first_rows = _find_first_occurrences(entry_indices)
    is_first_row = np.zeros(len(rows), bool)
    is_first_row[first_rows] = True
    entries = rows.select(["item", "label", "label_hash", "row_location"]).filter(is_first_row)
    return EncodedItems(entry_indices, entries.append_column("item_code", pa.array(item_codes[first_rows])))


def _find_first_occurrences(codes: IntArray) -> IntArray:
    """Return the position at which each code first occurs, for codes numbered in that order from 0."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=np.int32(-1)))


class ItemDictionaryBuilder:
    """Merges the chunks' entries, and writes the log's dictionary and each chunk's mapping to it."""

    def __init__(self, work_directory: Path) -> None:
        self._work_directory = work_directory
        self._merged: pa.Table | None = None
        self._pending: dict[int, pa.Table] = {}

    def add_chunk(self, chunk_index: int, entries: pa.Table) -> None:
        """Add a chunk's entries. Chunks must be added in the log's order."""
        self._pending[chunk_index] = entries
        pending_count = sum(map(len, self._pending.values()))
        # A merge encodes all earlier entries again, so waiting for twice as many keeps the total linear.
        if pending_count > max(MIN_MERGE_ENTRY_COUNT, 2 * self._merged_count):
            self._merge_pending()

    def write_dictionary(self) -> None:
        """Write the dictionary and the remaining mappings. At least one chunk must have been added."""
        if self._pending:
            self._merge_pending()
        assert self._merged is not None
        write_arrow_file(self._work_directory / _DICTIONARY_FILE, self._merged.combine_chunks())

    @property
    def _merged_count(self) -> int:
        return 0 if self._merged is None else len(self._merged)

    def _merge_pending(self) -> None:
        tables = list(self._pending.values())
        if self._merged is not None:
            tables.insert(0, self._merged)
        start = self._merged_count
        entry_indices, self._merged = encode_item_entries(pa.concat_tables(tables))
        for chunk_index, entries in self._pending.items():
            mapping = pa.table({"entry_index": entry_indices[start : start + len(entries)]})
            write_arrow_file(_get_mapping_path(self._work_directory, chunk_index), mapping)
            start += len(entries)
        self._pending = {}


def read_item_dictionary(work_directory: Path) -> pa.Table:
    """Return the whole log's entries, memory-mapped, with one Arrow chunk in each column."""
    return map_arrow_file(work_directory / _DICTIONARY_FILE)


def read_entry_mapping(work_directory: Path, chunk_index: int) -> pa.Array:
    """Return the index in the log's dictionary of each of a chunk's entries."""
    return map_arrow_file(_get_mapping_path(work_directory, chunk_index))["entry_index"].chunk(0)


def _get_mapping_path(work_directory: Path, chunk_index: int) -> Path:
    return work_directory / f"{chunk_index}.mapping"
