"""Find the rows of a catalogue that are variations of one product, and the rows that they inherit from."""

import re
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.ragged import BoolArray, IntArray, find_indices
from trailvec.model.catalog.cells import CellValues, clean_ids, encode_texts
from trailvec.ranking.products import merge_groups
from trailvec.settings.column_names import resolve_column, strip_punctuation, tokenize_column_name

_PARENT_NAME_PATTERN = (
    "(parent|master)(product|item|article)?(sku|asin)|(parent|master)(product|item|article)(id|code|no|number)?"
    "|(item|variant|variation)groupid|variantof|productid"
)
_POSSIBLE_PARENT_NAME_PATTERN = (
    "(post)?parent(id|code)?|(url|product)?handle|(group|master|style)id|itemgroup(code)?"
)
"""Names that may also denote a parent category or a part of the item, so the values must confirm them."""
_CHILDREN_NAME_PATTERN = "(configurable)?(variations|variants|children)|(child|variant|variation)(ids|skus)"
_ROW_KEY_NAME_PATTERN = "(post|entity|product)?id"
"""A reference to a parent may use such a column instead of the item ids."""
_MISSING_KEYS = ("0", "-1", "-", "\\n", "na", "n/a", "#n/a", "nan", "none", "null", "false")
_MAX_DEPTH = 4
"""Levels of parents that are followed, as from a size to a colour to a style."""
_MAX_MEAN_GROUP_SIZE = 50
"""Rows for each shared key. Larger groups may be categories, as an ERP system's item groups are."""
_LABEL_SAMPLE_SIZE = 1000
_MIN_SHARED_WORD_FRACTION = 0.5
"""Variations' labels share this fraction of their words, as "Red shirt" and "Blue shirt" do."""


class ProductStructure(NamedTuple):
    """How a catalogue's rows form products. Each array has one element for each row.

    Attributes:
        column: The column that names each row's parent, or lists its children.
        parent_rows: The row's parent, or itself if it has none.
        first_rows: The first row with the same parent key, or itself.
        product_codes: A code that the rows of one product share.
    """

    column: str
    parent_rows: IntArray
    first_rows: IntArray
    product_codes: IntArray

    @property
    def is_continuation(self) -> BoolArray:
        """Whether the row follows another with the same parent key."""
        mask: BoolArray = self.first_rows != np.arange(len(self.first_rows))
        return mask

    def find_source_rows(self, has_value: BoolArray, inherits_from_first_row: bool) -> IntArray:
        """Return the row from which each row takes its value in a column.

        Args:
            has_value: Whether each row's own cell is filled.
            inherits_from_first_row: Whether the export writes a product's fields on its first row only.
        """
        source_rows: IntArray = np.arange(len(has_value))
        if inherits_from_first_row and not has_value[self.is_continuation].any():
            source_rows = self.first_rows
        for _ in range(_MAX_DEPTH):
            source_rows = np.where(has_value[source_rows], source_rows, self.parent_rows[source_rows])
        return source_rows


def find_product_structure(
    attributes: pa.Table, item_ids: pa.Array, labels: pa.Array, requested_column: str | None
) -> ProductStructure | None:
    """Return the structure that a column of parents or of children gives, or None if there is none.

    Args:
        attributes: The catalogue's columns other than its id and label, as read.
        item_ids: Each row's id, or null.
        labels: Each row's label, or null.
        requested_column: The setting catalog_parent. "" means that there is no such column.
    """
    if requested_column == "":
        return None
    item_ids = clean_ids(item_ids)
    if requested_column:
        name = resolve_column("parent", requested_column, attributes.column_names)
        return _link_to_parents(attributes, name, item_ids)
    likely_names = _match_names(attributes, _PARENT_NAME_PATTERN)
    for name in likely_names + _match_names(attributes, _POSSIBLE_PARENT_NAME_PATTERN):
        structure = _link_to_parents(attributes, name, item_ids)
        is_likely = name in likely_names and _has_small_groups(structure)
        if is_likely or _has_parent_rows(structure) or _has_similar_labels(structure, labels):
            return structure
    for name in _match_names(attributes, _CHILDREN_NAME_PATTERN):
        structure = _link_to_children(attributes, name, item_ids)
        if _has_parent_rows(structure):
            return structure
    return None


def is_variant_column(name: str) -> bool:
    """Return whether a column's `name` says that it describes one variation, which no sibling inherits."""
    return not {"variant", "variation"}.isdisjoint(tokenize_column_name(name))


def _match_names(table: pa.Table, pattern: str) -> list[str]:
    return [name for name in table.column_names if re.fullmatch(pattern, strip_punctuation(name))]


def _read_keys(table: pa.Table, name: str) -> pa.Array:
    """Return each row's value in a column of ids, or null if it is empty or a placeholder such as 0."""
    keys = clean_ids(CellValues.from_column(table, name).trim_texts().to_first_values())
    return pc.if_else(pc.is_in(pc.utf8_lower(keys), pa.array(_MISSING_KEYS)), None, keys)


def _find_rows(keys: pa.Array, row_keys: pa.Array) -> IntArray:
    """Return the first row whose element of `row_keys` equals each of `keys`, or -1. Null matches nothing."""
    return np.where(np.asarray(keys.is_valid(), bool), find_indices(keys, row_keys), -1)


def _link_to_parents(attributes: pa.Table, name: str, item_ids: pa.Array) -> ProductStructure:
    """Return the structure of a column whose keys are shared by variations, and may be another row's id."""
    keys = _read_keys(attributes, name)
    key_codes = encode_texts(keys)
    own_rows = np.arange(len(keys))
    unprefixed_keys = pc.replace_substring_regex(keys, r"(?i)^id:\s*", "")
    lookups = [_find_rows(keys, item_ids)] + [
        _find_rows(unprefixed_keys, _read_keys(attributes, key_name))
        for key_name in _match_names(attributes, _ROW_KEY_NAME_PATTERN)
        if key_name != name
    ]
    parent_rows = np.full(len(keys), -1)
    for rows in sorted(lookups, key=lambda rows: np.count_nonzero(rows < 0)):
        parent_rows = np.where(parent_rows < 0, rows, parent_rows)
    # Where group keys and ids are both numbers, a key can equal the id of an item in another group.
    is_in_other_group = (key_codes[parent_rows] >= 0) & (key_codes[parent_rows] != key_codes)
    is_hierarchy = "parent" in name.casefold() and (key_codes[parent_rows[parent_rows >= 0]] < 0).any()
    has_parent = (parent_rows >= 0) & (is_hierarchy | ~is_in_other_group)
    parent_rows = np.where(has_parent, parent_rows, own_rows)
    first_rows = np.where(key_codes >= 0, _find_rows(keys, keys), own_rows)
    return _build_structure(name, parent_rows, first_rows, item_ids)


def _link_to_children(attributes: pa.Table, name: str, item_ids: pa.Array) -> ProductStructure:
    """Return the structure of a column that lists ids, as in "a,b" or "sku=a,size=S|sku=b,size=M"."""
    children = CellValues.from_column(attributes, name).split_texts("|").split_texts(",")
    child_rows = _find_rows(pc.replace_substring_regex(children.texts, r"(?i)^(sku|id)=", ""), item_ids)
    parent_rows = np.arange(len(item_ids))
    parent_rows[child_rows[child_rows >= 0]] = children.row_indices[child_rows >= 0]
    # Counts of variants, or lists of sizes, match numeric ids by chance. A real child has no children.
    if np.isin(child_rows, children.row_indices).any():
        parent_rows = np.arange(len(item_ids))
    return _build_structure(name, parent_rows, np.arange(len(item_ids)), item_ids)


def _build_structure(
    name: str, parent_rows: IntArray, first_rows: IntArray, item_ids: pa.Array
) -> ProductStructure:
    root_rows = parent_rows
    for _ in range(_MAX_DEPTH):
        root_rows = parent_rows[root_rows]
    product_codes = merge_groups([root_rows, first_rows, encode_texts(item_ids)])
    return ProductStructure(name, parent_rows, first_rows, product_codes)


def _has_small_groups(structure: ProductStructure) -> bool:
    """Return whether some rows share a key, and such groups are small enough to be variations."""
    group_sizes = np.bincount(structure.first_rows)
    shared_sizes = group_sizes[group_sizes > 1]
    return bool(len(shared_sizes) and shared_sizes.mean() <= _MAX_MEAN_GROUP_SIZE)


def _has_parent_rows(structure: ProductStructure) -> bool:
    """Return whether some rows have a parent row, including most of those that share a key."""
    has_parent = structure.parent_rows != np.arange(len(structure.parent_rows))
    return bool(has_parent.any() and 2 * has_parent.sum() >= structure.is_continuation.sum())


def _has_similar_labels(structure: ProductStructure, labels: pa.Array) -> bool:
    """Return whether the rows that share a key have the first row's label, a similar one or none."""
    rows = np.flatnonzero(structure.is_continuation)[:_LABEL_SAMPLE_SIZE]
    shared_fractions = []
    label_pairs = zip(
        labels.take(rows).to_pylist(), labels.take(structure.first_rows[rows]).to_pylist(), strict=True
    )
    for label, first_label in label_pairs:
        words, first_words = (
            set(re.findall(r"\w+", (text or "").casefold())) for text in (label, first_label)
        )
        if first_words:
            shared_fractions.append(
                len(words & first_words) / min(len(words), len(first_words)) if words else 1
            )
    return bool(shared_fractions) and fmean(shared_fractions) >= _MIN_SHARED_WORD_FRACTION
