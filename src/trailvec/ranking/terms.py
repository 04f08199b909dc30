"""Sparse IDF-weighted term vectors of items, built from label words or attribute values."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from trailvec.data.ragged import (
    FloatArray,
    IntArray,
    RaggedArray,
    compute_offsets,
    compute_unique,
    make_read_only,
)
from trailvec.ranking.attributes import Attribute

NUMERIC_BIN_COUNT = 8
"""The quantile bins into which a numeric attribute is divided."""
MAX_LABEL_CHARACTERS = 200
"""Words are read from this many characters of a label, about 30 words. A longer one is a description."""
PLURAL_PATTERN = r"(\pL{3})[sS]\b"
"""A final s after at least three letters."""


class TermMatrix(NamedTuple):
    """A CSR matrix of items by terms. In the result of `transpose_rows`, items and terms change roles.

    Attributes:
        offsets: [item + 1]. Item i has the entries in `offsets[i]:offsets[i + 1]`.
        term_indices: [entry], its column.
        values: float32 [entry].
        term_count: The number of columns.
    """

    offsets: IntArray
    term_indices: IntArray
    values: FloatArray
    term_count: int

    def transpose_rows(self, item_indices: IntArray) -> TermMatrix:
        """Return the inverted index of some items: a row per term, and a column per one of `item_indices`."""
        entries = RaggedArray.from_ranges(self.offsets[item_indices], self.offsets[item_indices + 1])
        terms = self.term_indices[entries.values]
        # Sorting packed keys is several times as fast as a stable argsort.
        order = np.sort(terms.astype(np.int64) << 32 | np.arange(len(terms))) & 0xFFFFFFFF
        offsets = compute_offsets(np.bincount(terms, minlength=self.term_count))
        values = self.values[entries.values][order]
        columns = np.arange(len(item_indices), dtype=np.int32).repeat(entries.lengths)[order]
        return TermMatrix(offsets, columns, values, len(item_indices))


def build_term_matrix(fields: list[RaggedArray], item_count: int) -> TermMatrix:
    """Return unit-length rows weighted by inverse document frequency, without the terms of only one item.

    Args:
        fields: In each, row i holds the term codes of item i. Different fields share no terms.
        item_count: The number of rows in each field.
    """
    items, terms = _list_distinct_terms(fields)
    document_counts = np.bincount(terms)
    is_shared = document_counts > 1
    items, terms = items[is_shared[terms]], terms[is_shared[terms]]
    values = np.log((item_count + 1) / np.maximum(document_counts, 1))[terms]
    return _build_unit_rows(items, (np.cumsum(is_shared) - 1)[terms], values, item_count)


def build_weighted_term_matrix(
    item_indices: IntArray, term_codes: IntArray, weights: FloatArray, item_count: int
) -> TermMatrix:
    """Return unit-length rows of weighted terms. The weights of a repeated (item, term) pair are added.

    Args:
        item_indices: int64 [entry], in any order.
        term_codes: int64 [entry].
        weights: [entry]. An entry with a weight of 0 is dropped.
        item_count: The number of rows.
    """
    is_weighted = weights > 0
    pair_keys, entries = np.unique_inverse((item_indices << 32 | term_codes)[is_weighted])
    values = np.bincount(entries, weights[is_weighted]).astype(np.float64)
    return _build_unit_rows(pair_keys >> 32, pair_keys & 0xFFFFFFFF, values, item_count)


def normalize_labels(labels: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the first MAX_LABEL_CHARACTERS of each of `labels` in lower case. A null label becomes empty."""
    text = labels.cast(pa.string()).fill_null("")
    return pc.utf8_lower(pc.utf8_slice_codeunits(text, 0, MAX_LABEL_CHARACTERS))


def tokenize_labels(labels: pa.ChunkedArray) -> RaggedArray:
    """Return, for each of `labels`, the codes of its lower-case words. A null label has none."""
    codes, _ = split_words(normalize_labels(labels), lambda text: pc.split_pattern_regex(text, r"[^\pL\pN]+"))
    return codes


def split_words(
    texts: pa.ChunkedArray, split_tokens: Callable[[pa.Array], pa.Array]
) -> tuple[RaggedArray, pa.Array]:
    """Return the codes of each text's non-empty words, and each code's word.

    Texts are first split at whitespace, so that a regular expression runs once for each distinct token.

    Args:
        texts: Strings, none of them null.
        split_tokens: Returns a list of words for each of its strings, which have no ASCII whitespace.
    """
    token_lists = pc.ascii_split_whitespace(texts.combine_chunks())
    tokens = token_lists.flatten().dictionary_encode()
    words = Attribute("label", pa.chunked_array([split_tokens(tokens.dictionary)]))
    is_word = pc.not_equal(words.values, "").to_numpy(zero_copy_only=False)
    codes = words.codes.filter_values(is_word[words.codes.values]).take_rows(tokens.indices.to_numpy())
    return RaggedArray(codes.values, codes.offsets[token_lists.offsets.to_numpy()]), words.values


def iter_attribute_fields(attribute: Attribute) -> Iterator[RaggedArray]:
    """Yield the fields of `attribute` for `build_term_matrix`.

    A numeric attribute gives two sets of quantile bins that overlap by half, so that close numbers share a
    term. Integers may be identifiers, so they also count as categories. An attribute with few distinct
    values, or with several values for one item, is categorical only.
    """
    codes = attribute.codes
    half_bin_count = 2 * NUMERIC_BIN_COUNT
    can_be_binned = len(attribute.values) > half_bin_count and codes.lengths.max() == 1
    if not (can_be_binned and attribute.has_fractions):
        yield codes
    if can_be_binned and attribute.numeric_values is not None:
        codes = codes.filter_values(np.isfinite(attribute.numeric_values)[codes.values])
        numbers = attribute.numeric_values[codes.values]
        edges = np.quantile(numbers, np.arange(1, half_bin_count) / half_bin_count)
        half_bins = np.searchsorted(edges, numbers)
        for shift in (0, 1):
            yield RaggedArray((half_bins + shift) // 2, codes.offsets)


def _list_distinct_terms(fields: list[RaggedArray]) -> tuple[IntArray, IntArray]:
    """Return the distinct (item, term) pairs, as int32 because millions of labels hold tens of millions."""
    first_terms = compute_offsets(np.array([field.values.max(initial=-1) + 1 for field in fields]))[:-1]
    keys_by_field = (
        field.row_indices << 32 | (field.values + first_term)
        for field, first_term in zip(fields, first_terms, strict=True)
    )
    pair_keys = compute_unique(np.concatenate(list(keys_by_field)))
    return (pair_keys >> 32).astype(np.int32), pair_keys.astype(np.int32)


def _build_unit_rows(items: IntArray, terms: IntArray, values: FloatArray, item_count: int) -> TermMatrix:
    """Return the matrix of these entries, which are sorted by item, with each row scaled to unit length."""
    values = values / np.sqrt(np.bincount(items, values**2, item_count))[items]
    return TermMatrix(
        make_read_only(compute_offsets(np.bincount(items, minlength=item_count))),
        make_read_only(terms.astype(np.int32)),
        make_read_only(values.astype(np.float32)),
        int(terms.max(initial=-1)) + 1,
    )
