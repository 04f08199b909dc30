"""Convert a catalogue's cells, of any Arrow type, to text values and back to one list for each row."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.id_map import format_float_ids
from trailvec.data.ragged import IntArray, compute_offsets
from trailvec.errors import DataError

_ESCAPE_PLACEHOLDER = "\x1f"


class CellValues(NamedTuple):
    """The non-empty values of one column. A row may have any number of them.

    Attributes:
        row_indices: [value], the row of each, ascending.
        texts: [value].
        row_count: The number of rows, including those with no value.
    """

    row_indices: IntArray
    texts: pa.Array
    row_count: int

    @classmethod
    def from_column(cls, table: pa.Table, name: str) -> CellValues:
        """Return the values of the column `name`, with lists flattened, or raise DataError for its type."""
        values = table[name].combine_chunks()
        row_indices = np.arange(len(values))
        try:
            while pa.types.is_nested(values.type):
                row_indices = row_indices[pc.list_parent_indices(values).to_numpy()]
                values = values.flatten()
            if pa.types.is_floating(values.type):
                values = format_float_ids(values)
            texts = values.cast(pa.string())
        except pa.ArrowException:
            raise DataError(
                f"The catalogue's column {name!r} holds {values.type}. Use text, numbers or lists."
            ) from None
        return cls(row_indices, texts, len(table))._drop_empty_texts()

    def trim_texts(self) -> CellValues:
        """Return the values without outer whitespace, and without those that had nothing else."""
        return self._replace(texts=pc.utf8_trim_whitespace(self.texts))._drop_empty_texts()

    def split_texts(self, separator: str) -> CellValues:
        """Return the trimmed parts of each value. A backslash escapes the `separator`."""
        texts = pc.replace_substring(self.texts, f"\\{separator}", _ESCAPE_PLACEHOLDER)
        part_lists = pc.split_pattern(texts, separator)
        parts = pc.replace_substring(part_lists.flatten(), _ESCAPE_PLACEHOLDER, separator)
        row_indices = self.row_indices[pc.list_parent_indices(part_lists).to_numpy()]
        return CellValues(row_indices, parts, self.row_count).trim_texts()

    def to_lists(self) -> pa.ListArray:
        """Return a list of texts for each row."""
        offsets = compute_offsets(np.bincount(self.row_indices, minlength=self.row_count))
        return pa.ListArray.from_arrays(offsets.astype(np.int32), self.texts)

    def to_first_values(self) -> pa.Array:
        """Return each row's first text, or null if it has none."""
        value_counts = np.bincount(self.row_indices, minlength=self.row_count)
        return self.texts.take(pa.array(compute_offsets(value_counts)[:-1], mask=value_counts == 0))

    def _drop_empty_texts(self) -> CellValues:
        is_present = pc.not_equal(self.texts, "").fill_null(False)
        row_indices = self.row_indices[np.asarray(is_present, bool)]
        return CellValues(row_indices, self.texts.filter(is_present), self.row_count)


def clean_ids(item_ids: pa.Array) -> pa.Array:
    """Return ids without outer whitespace, and without the apostrophe that keeps digits as text in Excel."""
    return pc.replace_substring_regex(pc.utf8_trim_whitespace(item_ids), r"^'(\d+)$", r"\1")


def encode_texts(texts: pa.Array) -> IntArray:
    """Return a code for each of `texts` that equal texts share, or -1 for null."""
    codes: IntArray = texts.dictionary_encode().indices.fill_null(-1).to_numpy()
    return codes
