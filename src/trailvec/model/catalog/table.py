"""Convert a user's catalogue to the table that a model stores, and back."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.ragged import IntArray, find_indices
from trailvec.errors import DataError
from trailvec.model.catalog.cells import CellValues, clean_ids, encode_texts
from trailvec.model.catalog.embedding import build_embedding_column
from trailvec.model.catalog.normalization import (
    ID_COLUMN_KEY,
    ITEM_KEY,
    LABEL_KEY,
    PRODUCT_KEY,
    RESERVED_PREFIX,
    find_role_column,
    normalize_catalog,
)
from trailvec.ranking.attributes import ATTRIBUTE_PREFIX
from trailvec.ranking.column_spec import ColumnSpec
from trailvec.ranking.content import EMBEDDING_COLUMN
from trailvec.ranking.products import PRODUCT_COLUMN
from trailvec.settings import Settings
from trailvec.settings.column_names import format_names


def extract_item_ids(table: pa.Table, settings: Settings) -> list[str]:
    """Return the ids in a table's only column, or else in the column that would be a catalogue's ids.

    Args:
        table: The table that the setting denied names.
        settings: Supplies the configured column names.
    """
    column_names = table.column_names
    id_column = (
        column_names[0] if len(column_names) == 1 else find_role_column("item", column_names, settings)
    )
    if id_column is None:
        raise DataError(
            f"denied needs one column of item ids, and its table has: {format_names(column_names)}."
        )
    item_ids: list[str] = CellValues.from_column(table, id_column).texts.to_pylist()
    return item_ids


def match_catalog_ids(table: pa.Table, learned_ids: pa.Array) -> pa.Array:
    """Return each row's id: as written if the log spells it so, and otherwise after `clean_ids`.

    Args:
        table: A normalized catalogue.
        learned_ids: The log's item ids.
    """
    written_ids = table[ITEM_KEY].combine_chunks()
    return pc.if_else(pc.is_in(written_ids, learned_ids), written_ids, clean_ids(written_ids))


def align_catalog(table: pa.Table, vocabulary: pa.Table, settings: Settings) -> pa.Table:
    """Return one row for each item: the vocabulary's items in order, and then the others sorted by id.

    The columns are item, label, a list of texts with a `ColumnSpec` for each attribute, any embedding, and
    PRODUCT_COLUMN if there are parents. An item with several rows has the distinct values of all of them.

    Args:
        table: The catalogue, which is normalized unless it already is.
        vocabulary: The learned items. Their labels apply where the catalogue has none.
        settings: Supplies the catalogue's settings.

    Raises:
        DataError: The catalogue is invalid, or shares no id with the vocabulary.
    """
    if ID_COLUMN_KEY not in (table.schema.metadata or {}):
        table = normalize_catalog(table, settings).table
    learned_ids = vocabulary["item"].combine_chunks().cast(pa.string())
    catalog_ids = match_catalog_ids(table, learned_ids)
    unlearned_ids = pc.unique(catalog_ids.filter(pc.invert(pc.is_in(catalog_ids, learned_ids)))).sort()
    if len(unlearned_ids) == len(pc.unique(catalog_ids)):
        id_column = table.schema.metadata[ID_COLUMN_KEY].decode()
        raise DataError(
            f"No id in the catalogue's column {id_column!r} (such as {catalog_ids[:3].to_pylist()}) is an "
            f"item of the log (such as {learned_ids[:3].to_pylist()}). Check catalog_item."
        )
    item_ids = pa.concat_arrays([learned_ids, unlearned_ids])
    row_item_indices = find_indices(catalog_ids, item_ids)

    def group_by_item(name: str) -> CellValues:
        return _regroup_values(CellValues.from_column(table, name), row_item_indices, len(item_ids))

    log_labels = vocabulary["label"].combine_chunks().cast(pa.string())
    labels = pa.concat_arrays([log_labels, pa.nulls(len(unlearned_ids), "string")])
    aligned = pa.table(
        {"item": item_ids, "label": pc.coalesce(group_by_item(LABEL_KEY).to_first_values(), labels)}
    )
    embedding_columns = []
    for field in table.schema:
        spec = ColumnSpec.from_field(field)
        if spec is not None and spec.type == "embedding":
            embedding_columns.append(table[field.name])
        elif spec is not None:
            lists = group_by_item(field.name).to_lists()
            aligned = aligned.append_column(spec.to_field(ATTRIBUTE_PREFIX + field.name, lists.type), lists)
    if embedding_columns:
        embeddings = build_embedding_column(embedding_columns, row_item_indices, len(item_ids))
        aligned = aligned.append_column(EMBEDDING_COLUMN, embeddings)
    if PRODUCT_KEY in table.column_names:
        first_rows = pc.index_in(item_ids, catalog_ids)
        aligned = aligned.append_column(PRODUCT_COLUMN, table[PRODUCT_KEY].take(first_rows))
    return aligned


def to_input_catalog(catalog: pa.Table) -> pa.Table:
    """Return a stored catalogue with column names that `align_catalog` accepts again.

    Args:
        catalog: A model's `catalog`.
    """
    input_names = [
        name.removeprefix(ATTRIBUTE_PREFIX) if name.startswith(ATTRIBUTE_PREFIX) else RESERVED_PREFIX + name
        for name in catalog.column_names
    ]
    return catalog.rename_columns(input_names)


def _regroup_values(cells: CellValues, row_item_indices: IntArray, item_count: int) -> CellValues:
    """Return the distinct values of each item's rows, in their original order, with the items as rows."""
    item_indices = row_item_indices[cells.row_indices].astype(np.int64)
    _, first_positions = np.unique(item_indices << 32 | encode_texts(cells.texts), return_index=True)
    order = first_positions[np.lexsort((first_positions, item_indices[first_positions]))]
    return CellValues(item_indices[order], cells.texts.take(order), item_count)
