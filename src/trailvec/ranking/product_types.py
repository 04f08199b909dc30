"""Each item's product type, from the catalogue's category column and the head words of the labels."""

from functools import cached_property

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray, compute_offsets
from trailvec.ranking.attributes import Attribute, AttributeTable
from trailvec.ranking.head_words import LabelTerms, split_label_terms
from trailvec.ranking.memoization import Cache, memoize_with_lock
from trailvec.ranking.terms import TermMatrix, build_weighted_term_matrix

_NARROW_CATEGORY_PURITY = 0.15
"""A category is narrow if two of its items share their head word with at least this probability. A broad
one, such as "Home" or "Other", holds many types."""
_MIN_CATEGORY_WEIGHT = 0.25
_MODIFIER_ATTRIBUTE_PATTERN = r"(?i)brand|vendor|manufacturer|colou?r|material|pattern|collection"


class ProductTypes:
    """The items' types and prices, each derived on first use. Every array has one element for each item.

    Args:
        labels: A string or null for each item.
        attributes: The attributes of the same items.
    """

    def __init__(self, labels: pa.ChunkedArray, attributes: AttributeTable) -> None:
        self._labels = labels
        self._attributes = attributes
        self.cache: Cache = {}

    @cached_property
    def log_prices(self) -> FloatArray:
        """The logarithm of the price, or NaN if it is unknown or not positive."""
        name = self._attributes.price_name
        prices = np.full(len(self._labels), np.nan) if name is None else self._attributes[name].item_numbers
        log_prices: FloatArray = np.log(np.where(prices > 0, prices, np.nan))
        return log_prices

    @property
    @memoize_with_lock
    def label_terms(self) -> LabelTerms:
        """The labels' words, by role."""
        names = pa.array(self._attributes.names, pa.string())
        modifier_names = names.filter(pc.match_substring_regex(names, _MODIFIER_ATTRIBUTE_PATTERN))
        values = [self._attributes[name].values.cast(pa.string()) for name in modifier_names.to_pylist()]
        modifiers = pc.utf8_lower(pa.chunked_array(values, pa.string())).combine_chunks()
        return split_label_terms(self._labels, modifiers, self.log_prices)

    @cached_property
    def category_codes(self) -> IntArray:
        """The code of the finest category, or -1."""
        return self._encode_category_level(0)

    @cached_property
    def category_terms(self) -> TermMatrix:
        """The finest category, as each item's only term."""
        codes = self.category_codes
        return build_weighted_term_matrix(
            np.arange(len(codes)), codes, (codes >= 0).astype(float), len(codes)
        )

    @cached_property
    def parent_codes(self) -> IntArray:
        """The code of the category in the second finest column, or -1."""
        return self._encode_category_level(1)

    @cached_property
    def category_weights(self) -> FloatArray:
        """How far the category determines the type: 1 for a narrow one, and 0 for an item without one."""
        categories, heads = self.category_codes, self.label_terms.head_codes
        is_known = (categories >= 0) & (heads >= 0)
        pair_keys, head_counts = np.unique_counts((categories << 32 | heads)[is_known])
        category_count = categories.max() + 2
        sizes = np.bincount(pair_keys >> 32, head_counts, category_count)
        squares = np.bincount(pair_keys >> 32, head_counts**2, category_count)
        purities = np.where(sizes > 0, squares / np.maximum(sizes, 1) ** 2, 1)
        weights = np.clip(purities / _NARROW_CATEGORY_PURITY, _MIN_CATEGORY_WEIGHT, 1)
        return np.where(categories >= 0, weights[categories], 0)

    @cached_property
    def codes(self) -> IntArray:
        """The code of the type: a narrow category, or else the head word, or -1.

        An item without a category takes the narrow category that is most common among items with its head.
        """
        categories, heads = self.category_codes, self.label_terms.head_codes
        is_narrow = self.category_weights == 1
        pair_keys, item_counts = np.unique_counts((heads << 32 | categories)[is_narrow & (heads >= 0)])
        pair_keys = pair_keys[np.argsort(item_counts, kind="stable")]
        categories_by_head = np.full(heads.max() + 2, -1)
        categories_by_head[pair_keys >> 32] = pair_keys & 0xFFFFFFFF  # The last and most common one remains.
        narrow_codes = np.select([is_narrow, categories < 0], [categories, categories_by_head[heads]], -1)
        head_codes = np.where(heads >= 0, categories.max() + 1 + heads, -1)
        return np.where(narrow_codes >= 0, narrow_codes, head_codes)

    @cached_property
    def has_types(self) -> bool:
        """Whether most items share a type with another item."""
        item_counts = np.bincount(self.codes[self.codes >= 0])
        return bool(2 * item_counts[item_counts > 1].sum() > len(self.codes))

    @cached_property
    def items_by_type(self) -> RaggedArray:
        """Row `code + 1` holds the indices of that type's items, ascending. Row 0, for no type, is empty."""
        typed_items = np.flatnonzero(self.codes >= 0)
        rows = self.codes[typed_items] + 1
        order = np.argsort(rows, kind="stable")
        return RaggedArray(typed_items[order], compute_offsets(np.bincount(rows, minlength=1)))

    def mask_same_type(self, first_items: IntArray, second_items: IntArray) -> BoolArray:
        """Return whether each pair of item indices is known to be of one type."""
        return compare_codes(self.codes, first_items, second_items) > 0

    def compute_price_gaps(self, first_items: IntArray, second_items: IntArray) -> FloatArray:
        """Return the log of each second item's price over the first's, or 0 if either is unknown."""
        return np.nan_to_num(self.log_prices[second_items] - self.log_prices[first_items])

    def _encode_category_level(self, level: int) -> IntArray:
        names = self._attributes.category_names
        if level >= len(names):
            return np.full(len(self._labels), -1)
        return _select_rarest_values(self._attributes[names[level]])


def compare_codes(codes: IntArray, first_items: IntArray, second_items: IntArray) -> IntArray:
    """Return, for each pair of items, 1 for equal `codes`, -1 for different ones, or 0 if one is -1."""
    first_codes, second_codes = codes[first_items], codes[second_items]
    are_known = (first_codes >= 0) & (second_codes >= 0)
    signs: IntArray = np.where(first_codes == second_codes, 1, -1) * are_known
    return signs


def _select_rarest_values(attribute: Attribute) -> IntArray:
    """Return each item's code with the fewest items, which is the leaf of a category path, or -1."""
    codes = attribute.codes
    value_counts = np.bincount(codes.values)[codes.values]
    has_value = codes.lengths > 0
    order = np.lexsort((value_counts, value_counts == 1, codes.row_indices))
    item_codes = np.full(len(codes), -1)
    item_codes[has_value] = codes.values[order[codes.offsets[:-1][has_value]]]
    return item_codes
