"""Infer the type of a catalogue's column, and convert its cells to the values of that type."""

import re
from collections import Counter
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.numbers import parse_numbers
from trailvec.errors import DataError
from trailvec.model.catalog.cells import CellValues
from trailvec.model.catalog.embedding import MIN_EMBEDDING_DIM, is_embedding, validate_embedding
from trailvec.ranking.column_spec import ColumnSpec
from trailvec.settings.catalog import ColumnType
from trailvec.settings.column_names import tokenize_column_name

_LIST_SEPARATORS = ("|", ",", ";")
_LIST_NAME_PATTERN = (
    r"\b(tags?|keywords?|categories|collections|genres|labels|topics|ids|skus|list)( names?)?$"
)
_PROSE_NAME_PATTERN = (
    r"\b((sub)?title|name|desc(ription)?|body|summary|excerpt|caption|text|content|notes?|comments?"
    r"|address)\b"
)
_SAMPLE_SIZE = 2000
"""Distinct values that decide between a list, text and a category."""
_MAX_NUMBER_LENGTH = 40
"""Characters. A longer value is not tested as a number."""
_MAX_ELEMENT_WORDS = 4
"""Parts with more words than this on average are clauses, and not a list's elements."""
_MAX_CATEGORY_WORDS = 8
"""Mostly distinct values with more words than this on average are text."""
_MIN_RECURRING_FRACTION = 0.5
"""In a list, this fraction of the parts also occur in a different cell."""
_MIN_MOVABLE_FRACTION = 0.2
"""In a list, this fraction of the later parts come first in another cell. None does in "Acme, Inc."."""


class NumberFormat(NamedTuple):
    """What is known about a catalogue's numbers apart from their text. See `parse_numbers`."""

    decimal_symbol: str | None
    trust_plain: bool


class TypedColumn(NamedTuple):
    """A column with its type. `values` has a list for each row: floats for an embedding, or else texts."""

    values: pa.Array
    spec: ColumnSpec


def convert_column(
    table: pa.Table, name: str, requested_type: ColumnType | None, number_format: NumberFormat
) -> TypedColumn:
    """Return a column with its numbers in plain notation and its lists split.

    Args:
        table: The catalogue.
        name: The column's name.
        requested_type: The type that the user set, or None to infer it.
        number_format: How to read a value such as "1,234".

    Raises:
        DataError: The values do not suit `requested_type`, or an embedding is invalid.
    """
    if requested_type in (None, "embedding"):
        validate_embedding(table[name], name)
        if is_embedding(table[name]):
            return TypedColumn(table[name].combine_chunks(), ColumnSpec("embedding"))
    cells = CellValues.from_column(table, name).trim_texts()
    if requested_type == "embedding":
        return TypedColumn(_parse_embeddings(cells, name), ColumnSpec("embedding"))
    if requested_type in ("category", "text"):
        return TypedColumn(cells.to_lists(), ColumnSpec(requested_type))

    dtype = table[name].type
    if requested_type != "list" and (pa.types.is_integer(dtype) or pa.types.is_floating(dtype)):
        return TypedColumn(cells.to_lists(), ColumnSpec("number"))
    if requested_type == "number":
        return _require_numbers(cells, name, number_format)

    distinct_texts = pc.unique(cells.texts)
    sample: list[str] = distinct_texts.take(_sample_indices(len(distinct_texts))).to_pylist()
    name_words = " ".join(tokenize_column_name(name))
    is_list = requested_type == "list" or bool(re.search(_LIST_NAME_PATTERN, name_words))
    has_several_values = bool((np.diff(cells.row_indices) == 0).any())
    if not (is_list or has_several_values) and _could_be_numbers(sample):
        column = _convert_numbers(cells, name, number_format, is_requested=False)
        if column is not None:
            return column

    has_prose_name = not is_list and bool(re.search(_PROSE_NAME_PATTERN, name_words))
    # The elements of a typed list are already separate.
    separators = ("|",) if has_several_values else _LIST_SEPARATORS
    separator = None if has_prose_name else _find_separator(sample, separators, name_words, is_list)
    if separator or is_list or has_several_values:
        elements = cells.split_texts(separator) if separator else cells
        return TypedColumn(elements.to_lists(), ColumnSpec("list"))
    is_mostly_distinct = 2 * len(distinct_texts) > len(cells.texts)
    is_long = _compute_mean_word_count(sample) > _MAX_CATEGORY_WORDS
    is_text = (has_prose_name + is_mostly_distinct + is_long) > 1
    return TypedColumn(cells.to_lists(), ColumnSpec("text" if is_text else "category"))


def _sample_indices(length: int) -> pa.Array:
    """Return at most _SAMPLE_SIZE evenly spaced indices below `length`."""
    return pa.array(range(0, length, 1 + length // _SAMPLE_SIZE), pa.int64())


def _compute_mean_word_count(texts: list[str]) -> float:
    return fmean(len(text.split()) for text in texts) if texts else 0


def _could_be_numbers(sample: list[str]) -> bool:
    """Return whether half of the values are short and have a digit, and none is a list such as "7,8,9"."""
    short_texts = [text for text in sample if len(text) <= _MAX_NUMBER_LENGTH and re.search(r"\d", text)]
    is_integer_list = re.compile(r"\d+(,\d+)+,(\d\d?|\d{4,})|\d+(, \d+)+").fullmatch
    return 2 * len(short_texts) >= max(len(sample), 1) and not any(map(is_integer_list, short_texts))


def _require_numbers(cells: CellValues, name: str, number_format: NumberFormat) -> TypedColumn:
    """Return a column that the user declared as numbers. A locale then also applies to plain values."""
    if number_format.decimal_symbol:
        number_format = number_format._replace(trust_plain=False)
    column = _convert_numbers(cells, name, number_format, is_requested=True)
    if column is None:
        raise DataError(
            f"catalog_types makes {name!r} a number, but it holds none: {_format_examples(cells.texts)}. "
            "Remove any units, or give another type."
        )
    if column.spec.ambiguity:
        raise DataError(column.spec.ambiguity)
    return column


def _convert_numbers(
    cells: CellValues, name: str, number_format: NumberFormat, is_requested: bool
) -> TypedColumn | None:
    """Return the column as numbers, or None if under half of its distinct values are numbers.

    If the user requested the type, one number is enough, and currencies may differ. An ambiguous column stays
    a category, so that only a query which compares its numbers fails.
    """
    encoded = cells.texts.dictionary_encode()
    texts = encoded.dictionary
    parsed = parse_numbers(texts, number_format.decimal_symbol, trust_plain=number_format.trust_plain)
    number_count = len(texts) - parsed.texts.null_count + int(parsed.is_ambiguous.sum())
    if number_count < (min(len(texts), 1) if is_requested else len(texts) / 2):
        return None

    ambiguity = None
    if parsed.is_ambiguous.any():
        examples = _format_examples(texts.filter(parsed.is_ambiguous))
        ambiguity = (
            f"The catalogue's column {name!r} is ambiguous: in {examples} the separator may mark thousands "
            "or decimals, so its numbers cannot be compared. "
            "Give --catalog-locale, such as en_US for 1,234.5 or de_DE for 1.234,5."
        )
    elif parsed.currencies and not is_requested:
        ambiguity = (
            f"The catalogue's column {name!r} is ambiguous: it mixes {' and '.join(parsed.currencies)}, so "
            "its numbers cannot be compared. Convert them to one currency, or make it a number in "
            "--catalog-types."
        )
    if ambiguity:
        return TypedColumn(cells.to_lists(), ColumnSpec("category", ambiguity=ambiguity))

    # A value such as "n/a" means no number, whereas "10-20" or "from 5" is probably a loss.
    unread_texts = texts.filter(pc.and_(parsed.texts.is_null(), pc.match_substring_regex(texts, r"\pN")))
    warning = None
    if len(unread_texts):
        warning = (
            f"The catalogue's column {name!r} has values that are not numbers ({len(unread_texts):,} "
            f"distinct), such as {_format_examples(unread_texts)}. No comparison matches them."
        )
    numbers = pc.coalesce(parsed.texts, texts).take(encoded.indices)
    return TypedColumn(cells._replace(texts=numbers).to_lists(), ColumnSpec("number", warning=warning))


def _format_examples(texts: pa.Array) -> str:
    return " and ".join(f"{text!r:.40}" for text in texts[:2].to_pylist())


def _find_separator(
    sample: list[str], separators: tuple[str, ...], name_words: str, is_list: bool
) -> str | None:
    """Return the most frequent of `separators` that splits the values into a list's elements, or None."""
    cell_counts = {separator: sum(separator in text for text in sample) for separator in separators}
    for separator in sorted(separators, key=lambda separator: -cell_counts[separator]):
        if not cell_counts[separator]:
            break
        if is_list or separator == "|" or _has_list_elements(sample, separator, name_words.endswith("s")):
            return separator
    return None


def _has_list_elements(sample: list[str], separator: str, has_plural_name: bool) -> bool:
    """Return whether the parts between separators are short, recur, and do not depend on their position."""
    cells = [[part.strip().casefold() for part in text.split(separator)] for text in sample]
    split_cells = [parts for parts in cells if len(parts) > 1]
    elements = [part for parts in split_cells for part in parts]
    if _compute_mean_word_count(elements) > _MAX_ELEMENT_WORDS:
        return False
    cell_counts = Counter(part for parts in cells for part in set(parts))
    if fmean(cell_counts[element] > 1 for element in elements) < _MIN_RECURRING_FRACTION:
        return False
    first_parts = {parts[0] for parts in cells}
    single_parts = {parts[0] for parts in cells if len(parts) == 1}
    movable_fraction = fmean(part in first_parts for parts in split_cells for part in parts[1:])
    standalone_fraction = fmean(parts[0] in single_parts for parts in split_cells)
    return (
        has_plural_name
        or movable_fraction >= _MIN_MOVABLE_FRACTION
        or standalone_fraction >= _MIN_RECURRING_FRACTION
    )


def _parse_embeddings(cells: CellValues, name: str) -> pa.Array:
    """Return float32 lists for cells that hold numbers between any separators or brackets."""
    texts = pc.replace_substring_regex(cells.texts, r"[\s,;|\[\](){}]+", ",")
    error = DataError(
        f"catalog_types makes {name!r} an embedding, so each cell needs the same count of "
        f"{MIN_EMBEDDING_DIM} or more numbers, unlike {_format_examples(cells.texts)}."
    )
    try:
        vectors = cells._replace(texts=texts).split_texts(",").to_lists().cast(pa.list_(pa.float32()))
    except pa.ArrowInvalid:
        raise error from None
    if not is_embedding(vectors):
        raise error
    validate_embedding(vectors, name)
    return vectors
