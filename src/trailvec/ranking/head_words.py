"""Split each label's words into those that name its product type and those that describe its design.

The type is the label's head noun, such as "stand" in "Red polka dot cake stand", with the word before it if
the two form a compound. A word's position is only a prior. Expectation maximization over all labels finds
the words that are usually heads, so "Lunch bag woodland" is a bag.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray
from trailvec.ranking.terms import (
    PLURAL_PATTERN,
    TermMatrix,
    build_weighted_term_matrix,
    normalize_labels,
    split_words,
)

MAX_LABEL_WORDS = 16
"""Only this many of a label's first words are read. The rest of a long title lists features."""
_PHRASE_BREAK = "|"
_PHRASE_BREAK_PATTERN = r"\s[\p{Pd}/]\s|[,;:()\[\]|]|\b(by|with|for|in|from|on|w/|mit|für|von|met|voor)\s"
_HEAD_FIRST_WORDS = ("de", "del", "en", "pour", "avec", "con", "para", "com", "di", "per", "à")
_MIN_HEAD_FIRST_FRACTION = 0.15
"""If this fraction of the labels has one of _HEAD_FIRST_WORDS, they are in a language with the head first."""
_MODIFIER_WORDS = (
    "black white grey gray red pink blue navy green yellow orange purple brown beige cream ivory silver gold "
    "turquoise lilac clear colour color coloured small medium large mini giant big tall size xs xl xxl cm mm "
    "ml kg oz ounce pound inch count pack pcs piece set pair of and the a assorted design style pattern "
    "print new vintage wood wooden metal"
)
"""Colours, sizes and filler, which name no type wherever they stand."""
_MAX_HEAD_FRACTION, _MIN_FILLER_LABELS = 0.5, 10
"""A word in more than this fraction and this number of labels is filler, as in "Product 12"."""
_MODIFIER_PRIOR = 0.01
_POSITION_DECAY = 0.4
"""The factor on a word's prior for each word between it and the head's usual position."""
_PHRASE_DECAY = 0.03
"""The factor on a word's prior for each phrase before its own."""
_DEFAULT_HEAD_RATE, _PRIOR_LABEL_COUNT = 0.15, 1.0
"""A word's fraction of labels in which it is the head is smoothed with this many labels at this rate."""
_RATE_EXPONENT = 2
"""Above 1, a word that is usually a head prevails over one that is merely in the head's position."""
_PRICE_WEIGHT, _PRIOR_PRICE_COUNT = 2.0, 2
"""A word's log prior falls by this weight times the relative variance of its items' log prices."""
_ITERATION_COUNT = 4
_MIN_HEAD_PROBABILITY = 0.1
"""A less probable head gets no weight in its label's type."""
_COMPOUND_WEIGHT = 1.2
"""The weight of a compound beside its head's 1. Different compounds of one head have a cosine of 0.4."""
_FULL_COMPOUND_FRACTION = 0.2
"""A word forms a compound in full if at least this fraction of its labels have it just before one head."""


class LabelTerms(NamedTuple):
    """The words of all labels, by role. Both matrices have unit rows, so row products are cosines.

    Attributes:
        head_codes: int64 [item], a code for its most probable head, or -1 for an item with only modifiers.
        type_terms: Heads and compounds.
        design_terms: The other words, weighted by their rarity.
    """

    head_codes: IntArray
    type_terms: TermMatrix
    design_terms: TermMatrix


def split_label_terms(
    labels: pa.ChunkedArray, attribute_values: pa.Array, log_prices: FloatArray
) -> LabelTerms:
    """Return the type and design terms of `labels`.

    Args:
        labels: A string or null for each item.
        attribute_values: Lower-case strings that name no type, such as the catalogue's brands and colours.
        log_prices: [item], NaN if unknown.
    """
    words, phrase_numbers, vocabulary = _tokenize_phrases(labels)
    item_indices, word_codes = words.row_indices, words.values
    is_modifier_code = _mask_words(vocabulary, _get_singulars(*_MODIFIER_WORDS.split()))
    is_modifier_code |= pc.match_substring_regex(vocabulary, r"\d|^.$").to_numpy(zero_copy_only=False)
    label_counts = np.bincount(word_codes, minlength=len(vocabulary))
    is_modifier_code |= label_counts > max(_MAX_HEAD_FRACTION * len(words), _MIN_FILLER_LABELS)
    is_modifier = (is_modifier_code | _mask_words(vocabulary, _remove_plurals(attribute_values)))[word_codes]
    head_first_count = _mask_words(vocabulary, _get_singulars(*_HEAD_FIRST_WORDS))[word_codes].sum()
    is_head_first = head_first_count > _MIN_HEAD_FIRST_FRACTION * np.count_nonzero(words.lengths)

    priors = _compute_position_priors(item_indices, phrase_numbers, is_modifier, bool(is_head_first))
    priors *= _compute_price_factors(words, log_prices)[word_codes]
    del phrase_numbers  # With millions of labels, each array of words takes 100 MB.
    probabilities = _estimate_head_probabilities(words, priors)
    del priors
    probabilities *= ~is_modifier_code[word_codes]
    max_probabilities = np.zeros(len(words))
    np.maximum.at(max_probabilities, item_indices, probabilities)
    is_head = (probabilities == max_probabilities[item_indices]) & (probabilities > 0)
    head_codes = np.full(len(words), -1)
    head_codes[item_indices[is_head]] = word_codes[is_head]  # Of tied words, the last remains.

    head_positions = type_positions = np.flatnonzero(probabilities >= _MIN_HEAD_PROBABILITY)
    positions = (head_positions + (1 if is_head_first else -1)).clip(0, len(word_codes) - 1)
    is_compound = (item_indices[positions] == item_indices[head_positions]) & (positions != head_positions)
    is_compound &= ~is_modifier[positions]
    positions, head_positions = positions[is_compound], head_positions[is_compound]
    _, compound_codes, compound_counts = np.unique(
        word_codes[positions] << 32 | word_codes[head_positions], return_inverse=True, return_counts=True
    )
    fractions = (compound_counts[compound_codes] - 1) / label_counts[word_codes[positions]]
    strengths = np.minimum(fractions / _FULL_COMPOUND_FRACTION, 1) * probabilities[head_positions]

    type_terms = build_weighted_term_matrix(
        np.append(item_indices[type_positions], item_indices[positions]),
        np.append(word_codes[type_positions], len(vocabulary) + compound_codes),
        np.append(probabilities[type_positions], _COMPOUND_WEIGHT * strengths),
        len(words),
    )
    design_weights = np.log((len(words) + 1) / label_counts[word_codes]) * (1 - probabilities)
    del probabilities
    design_weights[positions] *= 1 - strengths
    design_weights *= ~is_modifier_code[word_codes] & (label_counts[word_codes] > 1)
    design_terms = build_weighted_term_matrix(item_indices, word_codes, design_weights, len(words))
    return LabelTerms(head_codes, type_terms, design_terms)


def _tokenize_phrases(labels: pa.ChunkedArray) -> tuple[RaggedArray, IntArray, pa.Array]:
    """Return each label's word codes, each word's phrase number within its label, and each code's word."""
    text = normalize_labels(labels)
    text = pc.replace_substring_regex(text, _PHRASE_BREAK_PATTERN, f" {_PHRASE_BREAK} ")
    codes, vocabulary = split_words(
        text, lambda tokens: pc.split_pattern_regex(_remove_plurals(tokens), rf"[^\pL\pN{_PHRASE_BREAK}]+")
    )
    is_word = ~_mask_words(vocabulary, pa.array([_PHRASE_BREAK]))[codes.values]
    word_positions = np.flatnonzero(is_word)
    word_offsets = np.searchsorted(word_positions, codes.offsets)
    starts = word_offsets[:-1]
    retained = RaggedArray.from_ranges(starts, np.minimum(word_offsets[1:], starts + MAX_LABEL_WORDS))
    positions = word_positions[retained.values]
    # A word's position among all tokens exceeds its index among the words by the breaks before it.
    break_counts = positions - retained.values
    phrase_numbers = break_counts - break_counts[retained.offsets[:-1].repeat(retained.lengths)]
    return RaggedArray(codes.values[positions].astype(np.int64), retained.offsets), phrase_numbers, vocabulary


def _mask_words(vocabulary: pa.Array, words: pa.Array) -> BoolArray:
    """Return which words of `vocabulary` are among `words`."""
    mask: BoolArray = pc.is_in(vocabulary, words.cast(vocabulary.type)).to_numpy(zero_copy_only=False)
    return mask


def _remove_plurals(texts: pa.Array) -> pa.Array:
    """Return `texts` with each word in the singular. Compiling the pattern takes 20 ms in each call."""
    return pc.replace_substring_regex(texts, PLURAL_PATTERN, r"\1") if len(texts) else texts


@cache
def _get_singulars(*words: str) -> pa.Array:
    return _remove_plurals(pa.array(words))


def _compute_position_priors(
    item_indices: IntArray, phrase_numbers: IntArray, is_modifier: BoolArray, is_head_first: bool
) -> FloatArray:
    """Return [word], its unnormalized prior of being the head. Modifiers do not count as steps."""
    steps_before = np.append(0, np.cumsum(~is_modifier))
    phrase_offsets = np.flatnonzero(np.diff(item_indices << 32 | phrase_numbers, prepend=-1, append=-2))
    phrase_lengths = np.diff(phrase_offsets)
    if is_head_first:
        steps = steps_before[:-1] - steps_before[phrase_offsets[:-1]].repeat(phrase_lengths)
    else:
        steps = steps_before[phrase_offsets[1:]].repeat(phrase_lengths) - steps_before[1:]
    priors: FloatArray = _POSITION_DECAY**steps
    priors *= _PHRASE_DECAY**phrase_numbers
    priors[is_modifier] *= _MODIFIER_PRIOR * _PHRASE_DECAY
    return priors


def _compute_price_factors(words: RaggedArray, log_prices: FloatArray) -> FloatArray:
    """Return [word code], a factor on its priors. The items of a type have closer prices than a design's."""
    prices = log_prices[words.row_indices]
    has_price = np.isfinite(prices)
    codes, prices, code_count = words.values[has_price], prices[has_price], words.values.max(initial=-1) + 1
    if not len(prices) or not prices.var():
        return np.ones(code_count)
    counts = np.bincount(codes, minlength=code_count)
    means = np.bincount(codes, prices, code_count) / np.maximum(counts, 1)
    squares = np.bincount(codes, (prices - means[codes]) ** 2, code_count) / prices.var()
    variances = (squares + _PRIOR_PRICE_COUNT) / (np.maximum(counts - 1, 0) + _PRIOR_PRICE_COUNT)
    factors: FloatArray = np.exp(-_PRICE_WEIGHT * np.minimum(variances, 1))
    return factors


def _estimate_head_probabilities(words: RaggedArray, priors: FloatArray) -> FloatArray:
    """Return [word], the probability that it is its label's head. A label does not vote for its own words."""
    item_indices, word_codes = words.row_indices, words.values
    smoothed_label_counts = (np.bincount(word_codes) - 1 + _PRIOR_LABEL_COUNT)[word_codes]
    weights = priors
    for _ in range(_ITERATION_COUNT):
        probabilities = weights / np.bincount(item_indices, weights)[item_indices]
        head_rates = np.maximum(np.bincount(word_codes, probabilities)[word_codes] - probabilities, 0)
        head_rates += _PRIOR_LABEL_COUNT * _DEFAULT_HEAD_RATE
        head_rates /= smoothed_label_counts
        weights = priors * head_rates**_RATE_EXPONENT
        del probabilities, head_rates
    normalized: FloatArray = weights / np.bincount(item_indices, weights)[item_indices]
    return normalized
