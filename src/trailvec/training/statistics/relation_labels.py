"""Extract the item pairs that label substitutes and complements in a log with views and purchases.

A substitute pair is an item that a session viewed and did not buy, and an item that it bought. A complement
pair is two items that one user bought. The learner counts them into these arrays:

    bought_instead_*     a `SparseItemMatrix` of the substitute pairs, with a row for each viewed item
    bought_by_user_*     the same for the complement pairs, if at least MIN_USERS_PER_PAIR users have them
    purchases            float32 [items], the sessions that bought the item
    recent_purchases     the same with exponential decay
"""

import re
from typing import NamedTuple

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, compute_offsets, compute_unique
from trailvec.ranking.relations import LABEL_MATRICES
from trailvec.ranking.sparse import SparseItemMatrix
from trailvec.ranking.tables import NamedArrays
from trailvec.settings import Settings
from trailvec.training.statistics import TrainingPeriod, register_learner

MIN_USERS_PER_PAIR = 2
"""A pair that only one user has would disclose part of that user's history."""
MAX_GROUP_PAIRS = 400
"""A session or user with more pairs is a reseller or a crawler, whose pairs say little. It is skipped."""
MAX_LABEL_PAIRS = 10_000_000
MAX_LABEL_EVENTS = 10_000_000
"""Only the newest pairs, from the newest events, are read. This bounds memory to about 0.5 GB."""
MAX_LABEL_NEIGHBOURS = 100
PURCHASE_HALF_LIFE = 0.1
"""As a fraction of all purchases, which suits any span of time."""

_PURCHASE_PATTERN = re.compile(r"purchas|order|buy|bought|transaction|check.?out|cart|basket|sale|paid")
_REVERSAL_PATTERN = re.compile(r"remov|delet|cancel|return|refund|view")


class LabelledPairs(NamedTuple):
    """Ordered pairs of different items, as parallel arrays [pair].

    Attributes:
        query_items: The corpus index of the item whose list should hold the target.
        targets: The corpus index of the purchased item.
        session_indices: A session in which the target was bought.
    """

    query_items: IntArray
    targets: IntArray
    session_indices: IntArray


def mask_purchase_types(corpus: Corpus, settings: Settings) -> BoolArray | None:
    """Return which event types are purchases, or None if all or none are, so that the log has no labels.

    They are the types in `target` and `conversion`, or else those with a name like purchase or cart.
    """
    names = corpus.event_type_names
    if configured_names := {*settings.target, settings.conversion} - {None}:
        mask = [name in configured_names for name in names]
    else:
        mask = [bool(_PURCHASE_PATTERN.search(name)) and not _REVERSAL_PATTERN.search(name) for name in names]
    return np.array(mask) if any(mask) and not all(mask) else None


class PeriodPurchases:
    """The purchases in one period of a corpus, and the views of the same sessions.

    Args:
        corpus: The sessions, which must have event types.
        is_purchase_type: bool [event types].
        starts: [sessions], the position of each session's first event in the period.
        stops: [sessions], the position after its last.

    Attributes:
        purchase_keys: `session << 32 | item` for each distinct purchase, ascending.
    """

    def __init__(
        self, corpus: Corpus, is_purchase_type: BoolArray, starts: IntArray, stops: IntArray
    ) -> None:
        assert corpus.kinds is not None
        has_events = stops > starts
        first_position = stops.max(where=has_events, initial=0) - MAX_LABEL_EVENTS
        sessions = np.flatnonzero(has_events & (starts >= first_position))
        positions = RaggedArray.from_ranges(starts[sessions], stops[sessions])
        is_purchase = is_purchase_type[corpus.kinds[positions.values]]
        has_purchase = positions.filter_values(is_purchase).lengths > 0
        is_purchase = is_purchase[has_purchase.repeat(positions.lengths)]
        positions = positions.take_rows(np.flatnonzero(has_purchase))
        event_keys = sessions[has_purchase][positions.row_indices] << 32 | corpus.tokens[positions.values]
        self.purchase_keys = compute_unique(event_keys[is_purchase])
        self._view_keys = np.setdiff1d(compute_unique(event_keys), self.purchase_keys, assume_unique=True)
        self._users = corpus.users
        release_mapped_pages()

    def list_pairs(self, relation: str) -> LabelledPairs:
        """Return the pairs that label `relation`. An anonymous session counts as a user."""
        query_keys, target_keys, sessions = self._view_keys, self.purchase_keys, self.purchase_keys >> 32
        if relation == "complement":
            if self._users is not None:
                users = self._users[sessions].astype(np.int64)
                groups = np.where(users >= 0, users, self._users.max(initial=0) + 1 + sessions)
                group_keys = groups << 32 | target_keys & 0xFFFFFFFF
                target_keys, first_indices = np.unique(group_keys, return_index=True)
                sessions = sessions[first_indices]
            query_keys = target_keys
        return _join_groups(query_keys, target_keys, sessions)


@register_learner("relation_labels")
def count_relation_labels(period: TrainingPeriod) -> NamedArrays:
    """Return the arrays that the module's docstring describes, or nothing if the log has no labels."""
    corpus = period.corpus
    is_purchase_type = mask_purchase_types(corpus, period.settings)
    if is_purchase_type is None or period.input_vectors is None:
        return {}
    stops = corpus.find_session_stops(period.until)
    purchases = PeriodPurchases(corpus, is_purchase_type, corpus.offsets[:-1], stops)
    model_indices, item_count = period.sequences.corpus_to_model_indices.astype(np.int64), period.item_count
    items = model_indices[purchases.purchase_keys & 0xFFFFFFFF]
    items = items[items >= 0]
    decay_factors = 0.5 ** (np.linspace(1, 0, len(items)) / PURCHASE_HALF_LIFE)
    arrays = {
        "purchases": np.bincount(items, minlength=item_count).astype(np.float32),
        "recent_purchases": np.bincount(items, decay_factors, item_count).astype(np.float32),
    }
    for relation, name in LABEL_MATRICES.items():
        pairs = purchases.list_pairs(relation)
        min_count = MIN_USERS_PER_PAIR if relation == "complement" else 1
        matrix = _count_pairs(
            model_indices[pairs.query_items], model_indices[pairs.targets], item_count, min_count
        )
        arrays |= matrix.to_named_arrays(name)
    return arrays


def _join_groups(query_keys: IntArray, target_keys: IntArray, target_sessions: IntArray) -> LabelledPairs:
    """Return the pairs of different items within each group. Keys are `group << 32 | item`, ascending."""
    query_groups, target_groups = query_keys >> 32, target_keys >> 32
    starts = np.searchsorted(target_groups, query_groups)
    target_counts = np.searchsorted(target_groups, query_groups, "right") - starts
    query_starts = np.searchsorted(query_groups, query_groups)
    query_counts = np.searchsorted(query_groups, query_groups, "right") - query_starts
    target_counts[query_counts * target_counts > MAX_GROUP_PAIRS] = 0
    target_counts[np.cumsum(target_counts[::-1])[::-1] > MAX_LABEL_PAIRS] = 0
    query_keys = query_keys.repeat(target_counts)
    targets = RaggedArray.from_ranges(starts, starts + target_counts).values
    is_distinct = query_keys != target_keys[targets]
    query_keys, targets = query_keys[is_distinct], targets[is_distinct]
    return LabelledPairs(query_keys & 0xFFFFFFFF, target_keys[targets] & 0xFFFFFFFF, target_sessions[targets])


def _count_pairs(rows: IntArray, columns: IntArray, item_count: int, min_count: int) -> SparseItemMatrix:
    """Return the counts of pairs of model item indices, in which -1 is an unknown item."""
    pair_keys, counts = np.unique_counts((rows << 32 | columns)[(rows >= 0) & (columns >= 0)])
    pair_keys, counts = pair_keys[counts >= min_count], counts[counts >= min_count]
    order = np.lexsort((-counts, pair_keys >> 32))
    offsets = compute_offsets(np.bincount(pair_keys >> 32, minlength=item_count))
    entries = RaggedArray.from_ranges(
        offsets[:-1], np.minimum(offsets[1:], offsets[:-1] + MAX_LABEL_NEIGHBOURS)
    )
    order = order[entries.values]
    return SparseItemMatrix.from_components(
        entries.offsets, pair_keys[order] & 0xFFFFFFFF, counts[order].astype(np.float32)
    )
