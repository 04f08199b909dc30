"""Reads another system's model from a file: item vectors, or a table of each item's neighbours."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.id_map import format_float_ids
from trailvec.data.ragged import FloatArray
from trailvec.errors import DataError
from trailvec.ingest import read_table
from trailvec.model.export_formats import read_neighbours_csv
from trailvec.settings import Settings
from trailvec.settings.column_names import find_column, format_names, normalize_column_name

_NEIGHBOUR_COLUMNS = ("neighbour", "neighbor")


@dataclass(frozen=True)
class ItemVectors:
    """One vector for each item.

    Attributes:
        items: The distinct item ids, as strings.
        vectors: Their vectors, float32, shape (items, dim).
    """

    items: pa.Array
    vectors: FloatArray


@dataclass(frozen=True)
class NeighbourTable:
    """Ranked pairs of items, in any order. All attributes have one value for each pair.

    Attributes:
        items: The query item's id.
        neighbours: The neighbour's id.
        ranks: The neighbour's rank in that item's list. Lower is better.
    """

    items: pa.Array
    neighbours: pa.Array
    ranks: FloatArray


def read_external_model(path: Path, settings: Settings) -> ItemVectors | NeighbourTable:
    """Return the content of a model file, whose suffix determines its format.

    Args:
        path: A word2vec or GloVe file (.txt, .vec, .bin), an .npy matrix with its ids in NAME.items.json, or
            a table with the columns item and vector, or item, rank and neighbour.
        settings: The settings with which a table is read.

    Raises:
        DataError: If the file cannot be parsed, or its ids or vectors are invalid.
    """
    try:
        match path.suffix.lower():
            case ".npy":
                content: ItemVectors | NeighbourTable = _read_npy(path)
            case ".txt" | ".vec":
                content = _read_word2vec_text(path)
            case ".bin":
                content = _read_word2vec_binary(path)
            case _:
                content = _read_model_table(path, settings)
    except DataError:
        raise
    except (OSError, ValueError, TypeError, EOFError, pa.ArrowException) as error:
        raise DataError(
            f"Cannot read {path} as a model: {error}. Supply word2vec vectors (.txt, .vec, .bin), .npy rows "
            "with ids in NAME.items.json, or a table of item and vector, or of item, rank and neighbour."
        ) from None
    if isinstance(content, ItemVectors):
        _validate_vectors(content.items, content.vectors, path)
    return content


def _validate_vectors(item_ids: pa.Array, vectors: FloatArray, path: Path) -> None:
    if vectors.ndim != 2 or len(vectors) != len(item_ids) or not vectors.size:
        raise DataError(f"{path} has {len(item_ids):,} ids and vectors of shape {vectors.shape}.")
    if not np.isfinite(vectors).all():
        raise DataError(f"Some vectors in {path} are not finite.")
    if len(pc.unique(item_ids)) < len(item_ids) or item_ids.null_count:
        raise DataError(f"An id in {path} is missing or has several vectors.")


def _read_npy(path: Path) -> ItemVectors:
    item_ids = json.loads(path.with_suffix(".items.json").read_bytes())
    return ItemVectors(_to_ids(pa.array(item_ids)), np.load(path, allow_pickle=False).astype(np.float32))


def _read_word2vec_text(path: Path) -> ItemVectors:
    with path.open(encoding="utf-8-sig") as file:
        rows = [line.rstrip().split(" ") for line in file if not line.isspace()]
    # GloVe files lack the header line with the shape.
    has_header = len(rows) > 1 and len(rows[0]) == 2 and all(map(str.isdecimal, rows[0]))
    if has_header:
        count, dim = map(int, rows.pop(0))
        if count != len(rows):
            raise ValueError(f"its header declares {count:,} vectors, and it has {len(rows):,}")
    else:
        dim = len(rows[0]) - 1 if rows else 0
    item_ids = pa.array([" ".join(fields[:-dim]) for fields in rows], pa.string())
    return ItemVectors(item_ids, np.array([fields[-dim:] for fields in rows], np.float32))


def _read_word2vec_binary(path: Path) -> ItemVectors:
    data = path.read_bytes()
    offset = data.index(b"\n") + 1
    count, dim = map(int, data[:offset].split())
    item_ids, vectors = [], []
    for _ in range(count):
        id_end = data.index(b" ", offset)
        item_ids.append(data[offset:id_end].strip().decode())
        vectors.append(np.frombuffer(data, "<f4", dim, id_end + 1))
        offset = id_end + 1 + 4 * dim
    return ItemVectors(pa.array(item_ids, pa.string()), np.array(vectors, np.float32))


def _read_model_table(path: Path, settings: Settings) -> ItemVectors | NeighbourTable:
    table = read_neighbours_csv(path) if path.is_file() else None
    if table is None:
        table = read_table(str(path), settings)
    columns = {normalize_column_name(name): table[name].combine_chunks() for name in table.column_names}
    item_column = "item"
    if item_column not in columns:
        item_column = normalize_column_name(find_column("item", table.column_names) or "id")
    neighbour_column = next((name for name in _NEIGHBOUR_COLUMNS if name in columns), None)
    nested_columns = [column for column in columns.values() if pa.types.is_nested(column.type)]
    if item_column in columns and neighbour_column and "rank" in columns:
        item_ids, neighbour_ids = _to_ids(columns[item_column]), _to_ids(columns[neighbour_column])
        is_complete = pc.and_(item_ids.is_valid(), neighbour_ids.is_valid())
        ranks = columns["rank"].filter(is_complete).cast(pa.float64()).to_numpy()
        return NeighbourTable(item_ids.filter(is_complete), neighbour_ids.filter(is_complete), ranks)
    if item_column in columns and len(nested_columns) == 1:
        (vector_column,) = nested_columns
        if len(pc.unique(pc.list_value_length(vector_column))) != 1:
            raise ValueError("its vectors differ in length")
        values = vector_column.flatten().cast(pa.float32()).to_numpy(zero_copy_only=False)
        return ItemVectors(_to_ids(columns[item_column]), values.reshape(len(table), -1))
    raise ValueError(f"its columns are {format_names(table.column_names)}")


def _to_ids(column: pa.Array) -> pa.Array:
    return format_float_ids(column) if pa.types.is_floating(column.type) else column.cast(pa.string())
