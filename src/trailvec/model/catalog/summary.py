"""Describe how a catalogue was interpreted, for `inspect` and for a model's notes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from trailvec.model.catalog.normalization import ITEM_KEY, PRODUCT_KEY, NormalizedCatalog
from trailvec.model.catalog.table import match_catalog_ids
from trailvec.ranking.column_spec import ColumnSpec
from trailvec.settings.catalog import ColumnType

_EXAMPLE_COUNT = 3


class ColumnSummary(BaseModel):
    """One attribute or embedding.

    Attributes:
        type: Its inferred or configured type.
        filled_rows: The number of rows with a value, including an inherited one.
        examples: Its first distinct values, as they are stored. An embedding has none.
    """

    type: ColumnType
    filled_rows: int
    examples: list[str]


class CatalogSummary(BaseModel):
    """A catalogue as it was interpreted. The field names are keys of `inspect --json`.

    Attributes:
        items: The number of distinct ids.
        products: The number of products that they form.
        logged_items: How many of the ids are in the log, or None if no log was read.
        totals_rows: The number of totals rows that were dropped.
        item: The id column.
        label: The label column.
        parent: The column that links variations.
        columns: The other columns, by name.
        warnings: A message for each column with values that cannot be compared.
    """

    items: int
    products: int
    logged_items: int | None
    totals_rows: int
    item: str
    label: str | None
    parent: str | None
    columns: dict[str, ColumnSummary]
    warnings: list[str]


def summarize_catalog(catalog: NormalizedCatalog, logged_ids: pa.Array | None) -> CatalogSummary:
    """Return the summary of a catalogue.

    Args:
        catalog: The catalogue.
        logged_ids: The log's item ids, or None.
    """
    table = catalog.table
    columns = {}
    for field in table.schema:
        if spec := ColumnSpec.from_field(field):
            lists = table[field.name]
            values = [] if spec.type == "embedding" else pc.unique(pc.list_flatten(lists))[:_EXAMPLE_COUNT]
            columns[field.name] = ColumnSummary(
                type=spec.type,
                filled_rows=int(np.count_nonzero(pc.list_value_length(lists).fill_null(0))),
                examples=list(map(str, values)),
            )
    logged_count = None
    if logged_ids is not None:
        logged_count = pc.is_in(logged_ids, match_catalog_ids(table, logged_ids)).true_count
    return CatalogSummary(
        items=len(pc.unique(table[ITEM_KEY])),
        products=len(pc.unique(table[PRODUCT_KEY if PRODUCT_KEY in table.column_names else ITEM_KEY])),
        logged_items=logged_count,
        totals_rows=catalog.totals_row_count,
        item=catalog.id_column,
        label=catalog.label_column,
        parent=catalog.parent_column,
        columns=columns,
        warnings=list_column_warnings(table),
    )


def list_column_warnings(table: pa.Table) -> list[str]:
    """Return a message for each column of a normalized or aligned `table` that has unusable numbers."""
    specs = filter(None, map(ColumnSpec.from_field, table.schema))
    return [message for spec in specs for message in (spec.ambiguity, spec.warning) if message]
