"""Interpret a user's catalogue once: find its id, label and parent columns, and type the other columns."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from babel.numbers import get_decimal_symbol

from trailvec.data.numbers import PLAIN_NUMBERS_KEY
from trailvec.data.ragged import BoolArray
from trailvec.errors import DataError
from trailvec.model.catalog.cells import CellValues
from trailvec.model.catalog.column_types import NumberFormat, TypedColumn, convert_column
from trailvec.model.catalog.parents import ProductStructure, find_product_structure, is_variant_column
from trailvec.model.catalog.totals import mask_totals_rows
from trailvec.ranking.column_spec import ColumnSpec
from trailvec.ranking.products import PRODUCT_COLUMN
from trailvec.settings import Settings
from trailvec.settings.catalog import ColumnType
from trailvec.settings.column_names import (
    find_column,
    format_names,
    normalize_column_name,
    resolve_column,
)

RESERVED_PREFIX = "\0"
"""Marks the columns that are not attributes. No attribute's name starts with it."""
ITEM_KEY, LABEL_KEY, PRODUCT_KEY = (RESERVED_PREFIX + name for name in ("item", "label", PRODUCT_COLUMN))
ID_COLUMN_KEY = b"trailvec.id_column"
"""The schema metadata that marks a normalized table, and holds the original name of its id column."""


class NormalizedCatalog(NamedTuple):
    """A catalogue after `normalize_catalog`.

    Attributes:
        table: The rows that have an id, in the columns ITEM_KEY, LABEL_KEY, PRODUCT_KEY if there are parents,
            and a `TypedColumn` under each other name.
        id_column: The name of the user's id column.
        label_column: The name of the label column, if any.
        parent_column: The name of the column that links variations, if any.
        totals_row_count: The number of totals rows that were dropped.
    """

    table: pa.Table
    id_column: str
    label_column: str | None
    parent_column: str | None
    totals_row_count: int


def normalize_catalog(table: pa.Table, settings: Settings) -> NormalizedCatalog:
    """Return a catalogue with typed columns, inherited values and no totals rows.

    It is called before training, so that an invalid file fails early.

    Args:
        table: The catalogue as read, or a model's catalogue from `to_input_catalog`, which keeps its types.
        settings: Supplies the settings that start with catalog_, and the log's column names.

    Raises:
        DataError: The catalogue is empty, has no id column, or has a column that does not suit its type.
    """
    if not len(table):
        raise DataError("The catalogue has no rows.")
    id_column = find_role_column("item", table.column_names, settings)
    label_column = find_role_column("label", table.column_names, settings)
    if id_column is None:
        raise DataError(
            f"No column of the catalogue is recognised as the item id. Set catalog_item to one of: "
            f"{format_names(table.column_names)}."
        )
    is_stored = id_column == ITEM_KEY
    number_format = NumberFormat(
        decimal_symbol=get_decimal_symbol(settings.catalog_locale) if settings.catalog_locale else None,
        trust_plain=is_stored or PLAIN_NUMBERS_KEY in (table.schema.metadata or {}),
    )
    table = _expand_id_lists(table, id_column)
    item_ids = CellValues.from_column(table, id_column).to_first_values()
    labels = pa.nulls(len(table), pa.string())
    if label_column is not None:
        labels = CellValues.from_column(table, label_column).to_first_values()
    product_codes = table[PRODUCT_KEY] if PRODUCT_KEY in table.column_names else None
    attributes = table.select(
        [name for name in table.column_names if name not in (id_column, label_column, PRODUCT_KEY)]
    )

    is_total = np.zeros(len(table), bool) if is_stored else mask_totals_rows(attributes, item_ids, labels)
    columns = _convert_columns(
        _clear_rows(attributes, is_total), _resolve_types(attributes, settings, is_stored), number_format
    )
    structure = None
    if product_codes is None or _is_parent_changed(columns, settings):
        structure = find_product_structure(attributes, item_ids, labels, settings.catalog_parent)
        product_codes = None if structure is None else pa.array(structure.product_codes, pa.int32())
    if structure is not None:
        labels, columns = _inherit_values(structure, labels, columns)

    fields = [pa.field(ITEM_KEY, pa.string()), pa.field(LABEL_KEY, pa.string())]
    fields += [column.spec.to_field(name, column.values.type) for name, column in columns.items()]
    schema = pa.schema(fields, {ID_COLUMN_KEY: id_column})
    normalized = pa.table([item_ids, labels, *(column.values for column in columns.values())], schema=schema)
    if product_codes is not None:
        normalized = normalized.append_column(PRODUCT_KEY, product_codes)
    is_item = np.asarray(item_ids.is_valid(), bool) & ~is_total
    parent_column = structure.column if structure else None
    return NormalizedCatalog(
        normalized.filter(is_item), id_column, label_column, parent_column, int(is_total.sum())
    )


def find_role_column(role: Literal["item", "label"], names: list[str], settings: Settings) -> str | None:
    """Return the configured column, or else one named as in the log, or else one with a common name.

    Unlike in a log, `id` and `name` count as common names.

    Args:
        role: The role to find.
        names: The table's column names.
        settings: Supplies catalog_item and catalog_label, for which "" means that there is no column.
    """
    if RESERVED_PREFIX + role in names:
        return RESERVED_PREFIX + role
    configured_name = getattr(settings, f"catalog_{role}")
    if configured_name is not None:
        return find_column(role, names, configured_name) if configured_name else None
    names_by_normal_form = {normalize_column_name(name): name for name in names if name}
    log_column = names_by_normal_form.get(normalize_column_name(getattr(settings, role) or ""))
    if role == "label":
        return (
            log_column or names_by_normal_form.get("name") or find_column(role, names, flag="catalog-label")
        )
    return log_column or find_column(role, names, flag="catalog-item") or names_by_normal_form.get("id")


def _expand_id_lists(table: pa.Table, id_column: str) -> pa.Table:
    """Return one row for each id. The ids in one cell are variations of one product."""
    if not pa.types.is_nested(table[id_column].type):
        return table
    ids = CellValues.from_column(table, id_column)
    if not len(ids.texts):
        return table
    expanded = table.take(ids.row_indices).drop_columns(id_column).append_column(id_column, ids.texts)
    return expanded.append_column(PRODUCT_KEY, pa.array(ids.row_indices, pa.int32()))


def _clear_rows(table: pa.Table, mask: BoolArray) -> pa.Table:
    """Return `table` with nulls in the rows where `mask` is true."""
    return table.take(pa.array(np.arange(len(mask)), mask=mask)) if mask.any() and table.columns else table


def _resolve_types(attributes: pa.Table, settings: Settings, is_stored: bool) -> dict[str, ColumnType]:
    """Return catalog_types by the columns' exact names."""
    # A stored catalogue has merged its embeddings into one column.
    return {
        resolve_column("catalog_types", name, attributes.column_names): column_type
        for name, column_type in settings.catalog_types.items()
        if not (is_stored and column_type == "embedding")
    }


def _convert_columns(
    attributes: pa.Table, requested_types: dict[str, ColumnType], number_format: NumberFormat
) -> dict[str, TypedColumn]:
    """Return each column with its type. A stored type stays, unless it is overridden or was ambiguous."""
    columns = {}
    for field in attributes.schema:
        spec = ColumnSpec.from_field(field)
        requested_type = requested_types.get(field.name)
        if spec is not None and requested_type in (None, spec.type) and not spec.ambiguity:
            columns[field.name] = TypedColumn(attributes[field.name].combine_chunks(), spec)
        else:
            column_format = (
                number_format._replace(trust_plain=False) if spec and spec.ambiguity else number_format
            )
            columns[field.name] = convert_column(attributes, field.name, requested_type, column_format)
    return columns


def _is_parent_changed(columns: dict[str, TypedColumn], settings: Settings) -> bool:
    """Return whether catalog_parent is set, and not to the column that gave the stored products."""
    if not settings.catalog_parent:
        return settings.catalog_parent == ""
    return not columns[resolve_column("parent", settings.catalog_parent, columns)].spec.is_parent


def _inherit_values(
    structure: ProductStructure, labels: pa.Array, columns: dict[str, TypedColumn]
) -> tuple[pa.Array, dict[str, TypedColumn]]:
    """Return the labels and the columns, with each variation's empty cells filled from its parent."""
    has_label = np.asarray(labels.is_valid(), bool)
    is_first_row_layout = bool(has_label.any() and not has_label[structure.is_continuation].any())
    filled_columns = {}
    for name, (values, spec) in columns.items():
        if name == structure.column:
            filled_columns[name] = TypedColumn(values, spec._replace(is_parent=True))
            continue
        has_value = pc.list_value_length(values).fill_null(0).to_numpy() > 0
        source_rows = structure.find_source_rows(
            has_value, is_first_row_layout and not is_variant_column(name)
        )
        filled_columns[name] = TypedColumn(values.take(source_rows), spec)
    return labels.take(structure.find_source_rows(has_label, is_first_row_layout)), filled_columns
