"""Link the ids of one product in a log whose purchases use other ids than its views, as GA4's often does."""

import html
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.ragged import BoolArray, IntArray, RaggedArray
from trailvec.ranking.column_spec import normalize_values
from trailvec.ranking.products import PRODUCT_ARRAY
from trailvec.ranking.tables import NamedArrays
from trailvec.training.statistics import TrainingPeriod
from trailvec.training.statistics.item_groups import collect_distinct_items, select_counted_sessions

_VIEW_TYPE_PATTERN = "view|click|detail|select|visit|^pv$"
_PLACEHOLDER_LABELS = ("", "-", "(not set)", "n/a", "none", "null", "undefined", "unknown")
_MIN_UNVIEWED_FRACTION = 0.5
"""If this fraction of the ids in other events is never viewed, the log has two id schemes. Only labels
identify products then, so they also link several viewed ids, or ids of which none was viewed."""


def link_product_ids(period: TrainingPeriod) -> NamedArrays:
    """Return PRODUCT_ARRAY, if an id that is bought but never viewed has the label of a viewed id.

    It is not a registered learner, because lists need it even if no ranker is fitted.

    Args:
        period: The events and their items' labels.
    """
    type_names = period.corpus.event_type_names
    is_view_type = np.array([bool(re.search(_VIEW_TYPE_PATTERN, name)) for name in type_names], bool)
    if is_view_type.all() or not is_view_type.any():
        return {}
    label_codes = _encode_labels(period)
    has_label = label_codes >= 0
    if np.bincount(label_codes[has_label]).max(initial=0) <= 1:
        return {}

    is_viewed = _mask_items_with_events(period, is_view_type)
    has_other_events = _mask_items_with_events(period, ~is_view_type)
    is_unviewed = has_other_events & ~is_viewed
    has_two_schemes = is_unviewed.sum() >= _MIN_UNVIEWED_FRACTION * has_other_events.sum()

    def count_ids_with_label(mask: BoolArray) -> IntArray:
        return np.bincount(label_codes[has_label & mask], minlength=label_codes.max() + 1)[label_codes]

    is_linked = has_label & (count_ids_with_label(is_unviewed) > 0) & (count_ids_with_label(has_label) > 1)
    if not has_two_schemes:
        is_linked &= count_ids_with_label(is_viewed) == 1
    return {PRODUCT_ARRAY: np.where(is_linked, label_codes, -1).astype(np.int32)} if is_linked.any() else {}


def _encode_labels(period: TrainingPeriod) -> IntArray:
    """Return a code for each model item's label, or -1 if it has none."""
    corpus = period.corpus
    labels = (corpus.vocabulary if corpus.catalog is None else corpus.catalog)["label"]
    labels = labels.combine_chunks().cast(pa.string()).fill_null("")
    # One tracker may escape a label that another sends as it is.
    is_escaped = pc.match_substring(labels, "&")
    unescaped_labels = pa.array(map(html.unescape, labels.filter(is_escaped).to_pylist()), pa.string())
    keys = normalize_values(pc.replace_with_mask(labels, is_escaped, unescaped_labels))
    is_placeholder = np.asarray(pc.is_in(keys, pa.array(_PLACEHOLDER_LABELS)), bool)
    corpus_codes = np.where(is_placeholder, -1, keys.dictionary_encode().indices.to_numpy())

    model_indices = period.sequences.corpus_to_model_indices
    label_codes = np.full(period.item_count, -1)
    label_codes[model_indices[model_indices >= 0]] = corpus_codes[model_indices >= 0]
    return label_codes


def _mask_items_with_events(period: TrainingPeriod, event_type_mask: BoolArray) -> BoolArray:
    """Return whether each model item has a counted event of one of the types."""
    sessions = select_counted_sessions(period)
    all_sessions = RaggedArray(sessions, np.array([0, len(sessions)]))
    mask = np.zeros(period.item_count, bool)
    mask[collect_distinct_items(period, all_sessions, event_type_mask).values] = True
    return mask
