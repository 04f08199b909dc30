"""Reduce a catalogue's text or image embeddings to one short unit vector for each item."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.errors import DataError
from trailvec.ranking.search.spaces import normalize_rows

MIN_EMBEDDING_DIM = 3
"""A shorter list of floats is an attribute with several values."""
MAX_EMBEDDING_DIM = 64
"""A longer embedding is reduced to this many principal components."""
_MAX_ATTRIBUTE_LIST_LENGTH = 32
"""A longer list of floats cannot be sizes or prices, so it is an embedding even if lengths vary."""
_PCA_SAMPLE_SIZE = 20_000
"""The largest number of rows from which the principal components are estimated."""


def is_embedding(column: pa.ChunkedArray) -> bool:
    """Return whether a column's non-empty cells are float lists of one length, at least MIN_EMBEDDING_DIM.

    Args:
        column: A catalogue column.
    """
    lengths = _find_list_lengths(column)
    return len(lengths) == 1 and lengths[0] >= MIN_EMBEDDING_DIM


def validate_embedding(column: pa.ChunkedArray, name: str) -> None:
    """Raise a DataError if a column holds embeddings that differ in length or are not finite.

    Args:
        column: A catalogue column of any type.
        name: Its name, for the error message.
    """
    lengths = _find_list_lengths(column)
    if len(lengths) > 1 and max(lengths) > _MAX_ATTRIBUTE_LIST_LENGTH:
        raise DataError(
            f"The catalogue's {name!r} holds vectors of {min(lengths)} and {max(lengths)} numbers."
        )
    if not is_embedding(column):
        return
    is_finite = pc.is_finite(pc.list_flatten(column)).fill_null(False)
    if not pc.all(is_finite).as_py():
        raise DataError(
            f"The catalogue's {name!r} holds numbers that are not finite. Leave such cells empty."
        )


def build_embedding_column(
    columns: Iterable[pa.ChunkedArray], row_item_indices: IntArray, item_count: int
) -> pa.Array:
    """Return a float32 unit vector for each item, or zeros for an item with no embedding.

    Args:
        columns: The catalogue's embedding columns, which are concatenated with equal weight.
        row_item_indices: The item index of each catalogue row, or -1 for a row with no id.
        item_count: The number of items.
    """
    blocks = []
    for column in columns:
        lists = column.combine_chunks()
        width = _find_list_lengths(column)[0]
        filled_rows = np.flatnonzero(pc.list_value_length(lists).fill_null(0).to_numpy())
        item_indices = row_item_indices[filled_rows]
        vectors = lists.flatten().cast(pa.float32()).to_numpy().reshape(-1, width)
        is_usable = (item_indices >= 0) & vectors.any(axis=1)
        block = np.zeros((item_count, min(width, MAX_EMBEDDING_DIM)), np.float32)
        if is_usable.any():
            block[item_indices[is_usable]] = _reduce_dimension(normalize_rows(vectors[is_usable]))
        blocks.append(block)
    embeddings = normalize_rows(np.hstack(blocks))
    return pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])


def _reduce_dimension(vectors: FloatArray) -> FloatArray:
    """Centre vectors in place, and return unit vectors of at most MAX_EMBEDDING_DIM principal components."""
    vectors -= vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    if vectors.shape[1] > MAX_EMBEDDING_DIM:
        sample = vectors[:: 1 + len(vectors) // _PCA_SAMPLE_SIZE]
        with threadpool_limits(1, "blas"):  # The result must not depend on the thread count.
            _, eigenvectors = np.linalg.eigh(sample.T @ sample)
            vectors = vectors @ eigenvectors[:, -MAX_EMBEDDING_DIM:]
    return normalize_rows(vectors)


def _find_list_lengths(column: pa.ChunkedArray) -> list[int]:
    """Return the distinct non-zero lengths of a column of float lists. Any other column has none."""
    if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return []
    if not pa.types.is_floating(column.type.value_type):
        return []
    return [length for length in pc.unique(pc.list_value_length(column)).to_pylist() if length]
