"""Catalogue attributes, dictionary-encoded for filters, boosts, caps and content similarity."""

import heapq
import math
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
lazy from difflib import get_close_matches

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from trailvec.data.numbers import parse_numbers
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray, compute_offsets
from trailvec.errors import DataError
from trailvec.ranking.column_spec import ColumnSpec, normalize_values
from trailvec.ranking.memoization import Cache, memoize
from trailvec.settings.catalog import ColumnType
from trailvec.settings.column_names import strip_punctuation

ATTRIBUTE_PREFIX = "@"
"""Starts the name of an attribute's column, because an attribute may itself be called item or label."""
_CATEGORY_NAME_PATTERN = (
    "(product|item|main|primary|googleproduct)?(sub)?"
    "(categor(y|ies)|department|class|family|genres?|aisle|commodity|taxonomy|kategorie|cat[eé]gor[ií][ae])"
    r"(id|code|name|path|desc|description|level)?\d?|(product|item|article)type|type"
)
_PRICE_NAME_PATTERNS = (
    "(variant|product|item|unit)?(price|preis|prix|precio|prezzo)",
    "(regular|list|retail|base|selling|current|gross|net)price|price(usd|eur|gbp|amount|value)|msrp|rrp",
    "(?!.*(cost|compare|shipping|purchase)).*price.*",
)
"""Lower-case names without punctuation, the most likely first."""
_MAX_COMPARED_LENGTH = 80
_MAX_COMPARED_VALUES = 10_000
_SUGGESTION_CANDIDATE_COUNT = 50
"""difflib takes seconds on thousands of values, so it gets only those that share the most characters."""
_SUGGESTION_COUNT = 5


type AttributeValue = str | int | float | list[str | int | float] | None


class ItemCodes:
    """Any number of integer codes for each item, with an inverted index.

    Args:
        codes: Row i holds the codes of item i.
        code_count: The codes range from 0 to this, exclusive.
    """

    def __init__(self, codes: RaggedArray, code_count: int) -> None:
        self.codes = codes
        self._code_count = code_count

    def get_item_codes(self, item_index: int) -> IntArray:
        """Return the codes of one item. An `item_index` of -1 has none."""
        return self.codes.values[self.codes.offsets[item_index] : self.codes.offsets[item_index + 1]]

    def mask_items_with_codes(self, codes: Iterable[int] | IntArray) -> BoolArray:
        """Return bool [item], the items that have at least one of `codes`."""
        code_array = codes if isinstance(codes, np.ndarray) else np.fromiter(codes, np.int64)
        mask = np.zeros(len(self.codes), bool)
        mask[self._items_by_code.take_rows(code_array).values] = True
        return mask

    @cached_property
    def _items_by_code(self) -> RaggedArray:
        """The inverted index: row c holds the items that have code c."""
        item_counts: IntArray = np.bincount(self.codes.values, minlength=self._code_count)
        return RaggedArray(
            self.codes.row_indices[np.argsort(self.codes.values)], compute_offsets(item_counts)
        )


class Attribute(ItemCodes):
    """One catalogue column, in which each item has any number of text values.

    Values that differ only in case, outer spaces or Unicode form have one code.

    Args:
        name: The attribute's name, without ATTRIBUTE_PREFIX.
        value_lists: A list of strings for each item.
        spec: The column's stored type. A model from before types were stored has none.

    Attributes:
        values: The first spelling of each distinct value. A value's position in it is its code.
        codes: Row i holds the codes of item i.
    """

    def __init__(self, name: str, value_lists: pa.ChunkedArray, spec: ColumnSpec | None = None) -> None:
        lists = value_lists.combine_chunks()
        spellings = lists.flatten().dictionary_encode()
        keys = normalize_values(spellings.dictionary).dictionary_encode()
        spelling_codes = keys.indices.to_numpy()
        self.name = name
        self.values: pa.Array = spellings.dictionary.take(np.unique(spelling_codes, return_index=True)[1])
        self._keys: pa.Array = keys.dictionary
        self._spec = spec
        offsets = compute_offsets(lists.value_lengths().to_numpy())
        super().__init__(RaggedArray(spelling_codes[spellings.indices.to_numpy()], offsets), len(self.values))

    @cached_property
    def type(self) -> ColumnType:
        """The column's type: number, category, list or text."""
        if self._spec is not None:
            return self._spec.type
        if self.numeric_values is not None:
            return "number"
        return "list" if self.is_multivalued else "category"

    @property
    def is_parent(self) -> bool:
        """Whether the values name each item's parent."""
        return self._spec is not None and self._spec.is_parent

    @cached_property
    def is_multivalued(self) -> bool:
        """Whether the column is a list, or some item has several values."""
        is_list = self._spec is not None and self._spec.type == "list"
        return is_list or bool(self.codes.lengths.max(initial=0) > 1)

    @cached_property
    def numeric_values(self) -> FloatArray | None:
        """float64 [code], with NaN for a value such as "n/a". None if the attribute is not numeric."""
        if self._spec is not None and (self._spec.ambiguity or self._spec.type in ("category", "text")):
            return None
        parsed = parse_numbers(self.values, trust_plain=True)
        numbers = parsed.values
        if self._spec is not None and self._spec.type == "number":
            return numbers
        is_numeric = 2 * np.isfinite(numbers).sum() >= max(len(numbers), 1)
        return numbers if is_numeric and not parsed.is_ambiguous.any() else None

    @cached_property
    def item_numbers(self) -> FloatArray:
        """float64 [item], each item's first value, or NaN. The attribute must be numeric."""
        has_value = self.codes.lengths > 0
        numbers = np.full(len(self.codes), np.nan)
        first_codes = self.codes.values[self.codes.offsets[:-1][has_value]]
        numbers[has_value] = self.require_numeric_values()[first_codes]
        return numbers

    @cached_property
    def has_fractions(self) -> bool:
        """Whether the values are numbers with decimal points. Integers may be identifiers: 007 is not 7."""
        return self.numeric_values is not None and bool(pc.match_substring(self.values, ".").true_count)

    @cached_property
    def has_identifiers(self) -> bool:
        """Whether a value has a leading zero or is too long for a float, so the values are not quantities."""
        return bool(pc.match_substring_regex(self.values, r"^0\d|^\d{16,}$").true_count)

    def require_numeric_values(self) -> FloatArray:
        """Return `numeric_values`, or raise DataError if the attribute is not numeric."""
        if self._spec is not None and self._spec.ambiguity:
            raise DataError(self._spec.ambiguity)
        if self.numeric_values is None:
            examples = ", ".join(f"{value!r:.40}" for value in self.values[:3].to_pylist()) or "nothing"
            raise DataError(
                f"{self.name} is not a number: it holds {examples}. "
                "`trailvec inspect --catalog` shows each column's type, and catalog_types overrides it."
            )
        return self.numeric_values

    def encode_values(self, values: Iterable[str]) -> list[int]:
        """Return the codes of those `values` that some item has."""
        # A lone surrogate cannot be encoded, and is no item's value.
        texts = pa.array([value.encode(errors="replace") for value in values], pa.string())
        keys = normalize_values(texts).to_pylist()
        return [self._code_by_key[key] for key in keys if key in self._code_by_key]

    def build_unknown_value_error(self, value: str) -> DataError:
        """Return the error for a `value` that no item has, which suggests the most similar values."""
        prefix = value[:_MAX_COMPARED_LENGTH]
        characters = set(prefix)
        candidates = heapq.nsmallest(
            _SUGGESTION_CANDIDATE_COUNT,
            self.values[:_MAX_COMPARED_VALUES].to_pylist(),
            key=lambda candidate: len(characters.symmetric_difference(candidate[:_MAX_COMPARED_LENGTH])),
        )
        suggestions = ", ".join(map(repr, get_close_matches(prefix, candidates, _SUGGESTION_COUNT, cutoff=0)))
        return DataError(f"No item's {self.name} is {value!r:.80}. The nearest values are: {suggestions}.")

    @cached_property
    def _code_by_key(self) -> dict[str, int]:
        return {key: code for code, key in enumerate(self._keys.to_pylist())}


class AttributeTable:
    """The attributes of a catalogue by name, each encoded on first use.

    Args:
        catalog: A model's catalogue table, or None.

    Attributes:
        names: The attributes' names, without ATTRIBUTE_PREFIX.
    """

    def __init__(self, catalog: pa.Table | None) -> None:
        columns = [] if catalog is None else catalog.column_names
        self.names: list[str] = [
            name.removeprefix(ATTRIBUTE_PREFIX) for name in columns if name.startswith(ATTRIBUTE_PREFIX)
        ]
        self.cache: Cache = {}
        self._catalog = catalog

    def __getitem__(self, name: str) -> Attribute:
        """Return the attribute `name`, or raise DataError if the catalogue lacks it."""
        if not self.names:
            raise DataError(
                f"Cannot filter by {name!r:.80}: the model has no attributes. Train it with a catalog."
            )
        if name not in self.names:
            raise DataError(f"The catalogue has no attribute {name!r:.80}. It has: {', '.join(self.names)}.")
        return self._encode_attribute(name)

    @cached_property
    def category_names(self) -> list[str]:
        """The attributes whose names denote a category, the one with the most distinct values first."""
        names = [name for name in self.names if re.fullmatch(_CATEGORY_NAME_PATTERN, strip_punctuation(name))]
        names = [name for name in names if len(self[name].values) > 1]
        # Beside a column of categories, "Type" is the type of the record, such as simple or variation.
        names = [name for name in names if strip_punctuation(name) != "type"] or names
        return sorted(names, key=lambda name: -len(self[name].values))

    @cached_property
    def price_name(self) -> str | None:
        """The numeric attribute whose name most likely denotes the price, or None."""
        for pattern in _PRICE_NAME_PATTERNS:
            for name in self.names:
                if re.fullmatch(pattern, strip_punctuation(name)) and self[name].type == "number":
                    return name
        return None

    def get_values(self, name: str, item_indices: IntArray) -> list[AttributeValue]:
        """Return an attribute's value for each item: numbers as numbers, and text as the item spells it.

        Args:
            name: The attribute. If it is multivalued, each value is a list. Otherwise a missing one is None.
            item_indices: The items.
        """
        attribute = self[name]
        assert self._catalog is not None
        value_lists = self._catalog[ATTRIBUTE_PREFIX + name].take(item_indices).to_pylist()
        if attribute.type == "number" and not attribute.has_identifiers:
            codes = attribute.codes.take_rows(item_indices).values
            numbers = iter(attribute.require_numeric_values()[codes].tolist())
            to_number = float if attribute.has_fractions else _to_integer_if_exact
            value_lists = [
                [to_number(number) for number in islice(numbers, len(texts)) if not math.isnan(number)]
                for texts in value_lists
            ]
        if attribute.is_multivalued:
            return list(value_lists)
        return [values[0] if values else None for values in value_lists]

    @memoize
    def _encode_attribute(self, name: str) -> Attribute:
        assert self._catalog is not None
        column_name = ATTRIBUTE_PREFIX + name
        return Attribute(
            name, self._catalog[column_name], ColumnSpec.from_field(self._catalog.field(column_name))
        )


def _to_integer_if_exact(number: float) -> int | float:
    return int(number) if number.is_integer() else number
