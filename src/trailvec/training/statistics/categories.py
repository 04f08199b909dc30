"""Record each item's category, brand and price, and count the transitions between categories.

The arrays describe the catalogue at the time of training, so a later catalogue needs no new ranker:

    category_codes           int32 [items]: the finest category, or -1
    category_brands          int32 [items]: the brand, or -1
    category_prices          float32 [items], or 0
    category_pair_keys       int64 [pairs], ascending: `first category << 32 | second category`
    category_pair_fractions  float32 [pairs]: the second's fraction of the events that follow the first
"""

import re

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.attributes import AttributeTable
from trailvec.ranking.product_types import ProductTypes
from trailvec.ranking.tables import NamedArrays
from trailvec.training.statistics import TrainingPeriod, register_learner

MAX_COUNTED_EVENTS = 2_000_000
"""Transitions are counted among this many of the newest events."""
SMOOTHING_COUNT = 5
"""Added to a category's transitions, so that a few of them do not give large fractions."""
_BRAND_NAME_PATTERN = r"(?i)brand|vendor|manufacturer|artist|author"


@register_learner("categories", for_all_tasks=False)
def count_category_transitions(period: TrainingPeriod) -> NamedArrays:
    """Return the arrays that the module's docstring describes, or nothing without a category column."""
    attributes = AttributeTable(period.sequences.catalog)
    if not attributes.category_names:
        return {}
    product_types = ProductTypes(period.sequences.vocabulary["label"], attributes)
    pair_keys, pair_fractions = _count_transitions(period, product_types.category_codes)
    return {
        "category_codes": product_types.category_codes.astype(np.int32),
        "category_brands": _encode_brands(attributes, period.item_count),
        "category_prices": np.nan_to_num(np.exp(product_types.log_prices).astype(np.float32)),
        "category_pair_keys": pair_keys,
        "category_pair_fractions": pair_fractions,
    }


def _encode_brands(attributes: AttributeTable, item_count: int) -> IntArray:
    """Return int32 [items], the code of each item's first brand, or -1."""
    brand_codes = np.full(item_count, -1, np.int32)
    brand_names = [name for name in attributes.names if re.search(_BRAND_NAME_PATTERN, name)]
    if brand_names:
        codes = attributes[brand_names[0]].codes
        has_brand = codes.lengths > 0
        brand_codes[has_brand] = codes.values[codes.offsets[:-1][has_brand]]
    return brand_codes


def _count_transitions(period: TrainingPeriod, category_codes: IntArray) -> tuple[IntArray, FloatArray]:
    """Return the pair keys and fractions of the consecutive events of a session that differ in item."""
    tokens, offsets = period.sequences.tokens, period.sequences.offsets
    positions = np.arange(max(len(tokens) - MAX_COUNTED_EVENTS, 1), len(tokens))
    starts_session = np.isin(positions, offsets, kind="table")
    positions = positions[~starts_session & (tokens[positions] != tokens[positions - 1])]
    first_codes, second_codes = category_codes[tokens[positions - 1]], category_codes[tokens[positions]]
    is_known = (first_codes >= 0) & (second_codes >= 0)
    pair_keys, counts = np.unique_counts((first_codes.astype(np.int64) << 32 | second_codes)[is_known])
    totals = np.bincount(pair_keys >> 32, counts)[pair_keys >> 32]
    return pair_keys, (counts / (totals + SMOOTHING_COUNT)).astype(np.float32)
