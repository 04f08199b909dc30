"""The columns of exported tables, and their encodings: Parquet, word2vec and CSV.

A spreadsheet evaluates a CSV cell that starts with =, +, - or @, so such a value gets a leading apostrophe. A
feed for a program exempts plain ids such as -aB3x, which can call no function. No CSV file holds a formula,
and one rule removes the escapes from both forms.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from trailvec.data.ragged import FloatArray
from trailvec.errors import DataError

VECTOR_COLUMNS = ("item", "label", "source", "vector")
USER_COLUMNS = ("user", "rank", "item", "label", "score", "source")
NEIGHBOUR_COLUMNS = (
    "item",
    "label",
    "rank",
    "neighbour",
    "neighbour_label",
    "score",
    "source",
    "sessions_together",
    "lift",
)
EXPORT_COLUMNS = (VECTOR_COLUMNS, USER_COLUMNS, NEIGHBOUR_COLUMNS)

_ID_COLUMNS = ("item", "neighbour", "user")
_MAX_HEADER_BYTES = 256
"""More than the longest header that an export writes."""
_FORMULA_PATTERN = r"'*(?:\s*[=+@]|[\t\r]|\s*-\d*\D)"
"""A negative integer is not a formula. Matching leading apostrophes too makes the escape reversible."""
_PLAIN_ID_PATTERN = r"^[-+@](?:\pN+|[\pL\pN_.+/=-]*\pL[\pL\pN_.+/=-]*)$"
"""A number, a handle or base64 text: no parenthesis, quote, | or !, and no arithmetic on digits."""
_WHITESPACE_PATTERN = re.compile(r"\s", re.ASCII)


def write_parquet(path: Path, batches: Iterator[pa.Table]) -> None:
    """Write tables as one Parquet file, with dictionary encoding for text columns only.

    Args:
        path: The file.
        batches: At least one table. All have the same schema.
    """
    first_batch = next(batches)
    text_column_names = [field.name for field in first_batch.schema if field.type == pa.string()]
    with pq.ParquetWriter(path, first_batch.schema, use_dictionary=text_column_names) as writer:
        for batch in chain([first_batch], batches):
            writer.write_table(batch)


def write_word2vec(
    path: Path, item_ids: pa.ChunkedArray, vectors: FloatArray, batch_row_count: int, is_binary: bool
) -> None:
    """Write vectors in a word2vec format.

    Args:
        path: The file.
        item_ids: The id of each row.
        vectors: The rows, float32 [item_count, width].
        batch_row_count: The number of rows that are encoded together.
        is_binary: True for the binary format, and False for the text format.

    Raises:
        DataError: An id contains whitespace, which is the formats' separator.
    """
    with path.open("wb") as file:
        file.write(b"%d %d\n" % vectors.shape)
        for start in range(0, len(vectors), batch_row_count):
            batch_ids = item_ids.slice(start, batch_row_count).to_pylist()
            invalid_id = next(filter(_WHITESPACE_PATTERN.search, batch_ids), None)
            if invalid_id is not None:
                raise DataError(
                    f"The word2vec formats cannot hold the whitespace in the id {invalid_id!r}. Use .parquet."
                )
            encoded_rows = _encode_word2vec_rows(vectors[start : start + batch_row_count], is_binary)
            file.writelines(
                b"%b %b\n" % (item_id.encode(), row)
                for item_id, row in zip(batch_ids, encoded_rows, strict=True)
            )


def write_csv(path: Path, batches: Iterable[pa.Table], is_feed: bool) -> None:
    """Write tables as one CSV file, escaping text that a spreadsheet would evaluate.

    Args:
        path: The file.
        batches: Tables with the same schema.
        is_feed: Whether ids that match _PLAIN_ID_PATTERN are exempt from escaping.
    """
    with path.open("wb") as file:
        for batch_index, batch in enumerate(batches):
            columns = {name: batch[name] for name in batch.column_names}
            for name, column in columns.items():
                if column.type == pa.string():
                    columns[name] = _escape_formulas(column, keep_plain_ids=is_feed and name in _ID_COLUMNS)
            options = pyarrow.csv.WriteOptions(include_header=batch_index == 0)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def read_csv_column_names(file: BinaryIO) -> tuple[str, ...]:
    """Return the names in a file's first line, interpreted as a header that `write_csv` wrote.

    Args:
        file: Any file, positioned at its start.
    """
    first_line, _, _ = file.read(_MAX_HEADER_BYTES).partition(b"\n")
    header = first_line.decode(errors="replace").rstrip("\r")
    return tuple(header.replace('"', "").split(","))


def read_neighbours_csv(path: Path) -> pa.Table | None:
    """Return the columns item, rank and neighbour with the original ids, or None for another type of file.

    Args:
        path: A CSV file, which may be compressed, as in top.csv.gz.
    """
    with pa.input_stream(path) as file:
        if read_csv_column_names(file) != NEIGHBOUR_COLUMNS:
            return None
    column_types = {"item": pa.string(), "rank": pa.int32(), "neighbour": pa.string()}
    table = pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=column_types, include_columns=list(column_types)
        ),
    )
    return pa.table(
        {
            "item": _remove_formula_escapes(table["item"]),
            "rank": table["rank"],
            "neighbour": _remove_formula_escapes(table["neighbour"]),
        }
    )


def _encode_word2vec_rows(vectors: FloatArray, is_binary: bool) -> list[bytes]:
    """Return each row as little-endian float32 bytes, or as decimal numbers separated by spaces."""
    if is_binary:
        return [row.tobytes() for row in vectors.astype("<f4")]
    offsets = np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32)
    component_texts = pa.ListArray.from_arrays(offsets, pa.array(vectors.ravel()).cast(pa.string()))
    encoded_rows: list[bytes] = pc.binary_join(component_texts, " ").cast(pa.binary()).to_pylist()
    return encoded_rows


def _escape_formulas(column: pa.ChunkedArray, keep_plain_ids: bool) -> pa.ChunkedArray:
    escaped = _replace_prefix(column, f"({_FORMULA_PATTERN})", r"'\1")
    if not keep_plain_ids:
        return escaped
    return pc.if_else(pc.match_substring_regex(column, _PLAIN_ID_PATTERN), column, escaped)


def _remove_formula_escapes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return _replace_prefix(column, f"'({_FORMULA_PATTERN})", r"\1")


def _replace_prefix(column: pa.ChunkedArray, pattern: str, replacement: str) -> pa.ChunkedArray:
    return pc.replace_substring_regex(column, f"^{pattern}", replacement, max_replacements=1)
