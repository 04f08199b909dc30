"""Estimates coherence: how far above random the items of one session also co-occur in other sessions.

The estimate needs no model and no evaluation cases. Shuffling a fraction f of a log's items multiplies its
coherence by (1 - f) ** 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.histories import group_sessions_by_user
from trailvec.data.ordering import hash_sessions, shuffle_ties
from trailvec.data.ragged import (
    BoolArray,
    FloatArray,
    IntArray,
    RaggedArray,
    compute_offsets,
    compute_unique,
    find_indices,
)
from trailvec.gate import thresholds
from trailvec.gate.results import CheckResult, FailureCode

ORDERED_RADIUS, BASKET_RADIUS = 2, 8
"""The largest distance, in events, between the items of a pair in an ordered session and in a basket."""
MAX_EVENTS_PER_SESSION = 100
"""Events at the start of each session from which pairs are formed."""
MAX_SESSION_WEIGHT = 60
"""A session's weight is its number of pairs, up to this limit."""
MAX_SAMPLED_SESSION_PAIRS = 10_000
"""Pairs of one user's successive sessions from which repeat coherence is estimated."""
PSEUDOCOUNT = 0.5
"""Added to the observed and the expected count of a pair, so that their ratio is positive and finite."""


class CoherenceEstimate(NamedTuple):
    """A mean over sessions, and its standard error."""

    mean: float
    standard_error: float


@dataclass(frozen=True)
class ItemPairs:
    """Pairs of items that are near each other in a session. All arrays have shape (pairs,).

    Attributes:
        first_items: The item index of the earlier event, if order is meaningful. See also `from_users`.
        second_items: The item index of the other event.
        session_indices: The index of the pair's session within the sample.
    """

    first_items: IntArray
    second_items: IntArray
    session_indices: IntArray

    @classmethod
    def from_sessions(cls, corpus: Corpus, sessions: IntArray, is_ordered: bool, max_events: int) -> Self:
        """Return the pairs of a sample that depends on neither the order of sessions nor that of ties.

        Args:
            corpus: The log's sessions.
            sessions: The indices of the sessions to sample from.
            is_ordered: Whether order is meaningful. If not, each pair is formed in both directions.
            max_events: The number of events after which no further session is sampled.
        """
        events = _sample_events(corpus, sessions, is_ordered, max_events)
        session_indices, items = events.row_indices, events.values
        starts, ends = [], []
        for distance in range(1, 1 + (ORDERED_RADIUS if is_ordered else BASKET_RADIUS)):
            is_same_session = session_indices[distance:] == session_indices[:-distance]
            positions = np.flatnonzero(is_same_session & (items[distance:] != items[:-distance]))
            starts.append(positions)
            ends.append(positions + distance)
        if not is_ordered:
            starts, ends = starts + ends, ends + starts
        first_positions, second_positions = np.concatenate(starts), np.concatenate(ends)
        return cls(items[first_positions], items[second_positions], session_indices[first_positions])

    @classmethod
    def from_users(cls, corpus: Corpus, sessions: IntArray, max_events: int) -> Self:
        """Return a pair of each sampled session's user with each of its distinct items.

        `first_items` then holds the user's index plus the vocabulary's size.

        Args:
            corpus: The log's sessions. Anonymous sessions give no pairs.
            sessions: The indices of the sessions to sample from.
            max_events: The approximate limit of the sample's size, in events.
        """
        users = (
            np.full(len(sessions), -1) if corpus.users is None else corpus.users[sessions].astype(np.int64)
        )
        event_count = (corpus.offsets[sessions + 1] - corpus.offsets[sessions]).sum()
        # The stride is a power of two, so that days of different sizes sample the same users.
        stride = 1 << int(event_count // max_events).bit_length()
        is_sampled = (users >= 0) & (users % stride == 0)
        items = deduplicate_items(RaggedArray(corpus.tokens, corpus.offsets).take_rows(sessions[is_sampled]))
        session_indices = items.row_indices
        return cls(users[is_sampled][session_indices] + len(corpus.vocabulary), items.values, session_indices)

    def deduplicate_pairs(self) -> ItemPairs:
        """Return the pairs without repetitions within a session."""
        _, pair_numbers = np.unique(self.first_items << 32 | self.second_items, return_inverse=True)
        _, first_positions = np.unique(self.session_indices << 32 | pair_numbers, return_index=True)
        return self.filter_pairs(first_positions)

    def filter_pairs(self, selection: BoolArray | IntArray) -> ItemPairs:
        """Return the pairs that `selection`, a mask or an array of positions, selects."""
        return ItemPairs(
            self.first_items[selection], self.second_items[selection], self.session_indices[selection]
        )

    def remap_items(self, source: pa.Table, target: pa.Table) -> ItemPairs:
        """Return the pairs in the indices of another vocabulary, without those whose items it lacks.

        Args:
            source: The vocabulary that the pairs now index.
            target: The vocabulary that the result indexes.
        """
        item_map = find_indices(source["item"], target["item"]).astype(np.int64)
        pairs = ItemPairs(item_map[self.first_items], item_map[self.second_items], self.session_indices)
        return pairs.filter_pairs((pairs.first_items >= 0) & (pairs.second_items >= 0))


@dataclass(frozen=True)
class ScoredPairs:
    """Pairs with their scores.

    Attributes:
        pairs: The pairs whose items the background sessions hold.
        excess_information: Each pair's pointwise mutual information in the background sessions, less that of
            its first item with a random second item. In nats, shape (pairs,).
    """

    pairs: ItemPairs
    excess_information: FloatArray

    def estimate_coherence(self, item_mask: BoolArray | None = None) -> CoherenceEstimate | None:
        """Return the weighted mean of the sessions' scores, or None if too few sessions have a pair.

        Args:
            item_mask: If supplied, only pairs of these items count. Shape (items,).
        """
        session_indices, scores = self.pairs.session_indices, self.excess_information
        if item_mask is not None:
            # Users are numbered after the items, so they are clipped to the appended True.
            is_selected = np.append(item_mask, True).take(self.pairs.first_items, mode="clip")
            is_selected &= item_mask[self.pairs.second_items]
            session_indices, scores = session_indices[is_selected], scores[is_selected]
        pair_counts, score_sums = np.bincount(session_indices), np.bincount(session_indices, scores)
        has_pairs = pair_counts > 0
        if np.count_nonzero(has_pairs) < thresholds.MIN_COHERENCE_SESSIONS:
            return None
        session_means = score_sums[has_pairs] / pair_counts[has_pairs]
        weights = np.minimum(pair_counts[has_pairs], MAX_SESSION_WEIGHT)
        mean = float(np.average(session_means, weights=weights))
        return CoherenceEstimate(
            mean, float(np.linalg.norm(weights * (session_means - mean)) / weights.sum())
        )


def check_coherence(
    code: FailureCode,
    estimate: CoherenceEstimate | None,
    baseline: CoherenceEstimate | None,
    min_ratio: float,
    z_score: float = thresholds.Z_SCORE,
) -> CheckResult | None:
    """Return a failure if `estimate` is under `min_ratio` of a positive `baseline`, and significantly lower.

    Args:
        code: The failure's code.
        estimate: The coherence to check. None passes.
        baseline: The coherence to compare with. None passes.
        min_ratio: The smallest ratio of the two means that always passes.
        z_score: The standard errors by which the means must differ.
    """
    if estimate is None or baseline is None or baseline.mean <= 0:
        return None
    standard_error = float(np.hypot(estimate.standard_error, baseline.standard_error))
    is_significant = baseline.mean - estimate.mean > z_score * standard_error
    if is_significant and estimate.mean < min_ratio * baseline.mean:
        return CheckResult(code, max(estimate.mean / baseline.mean, 0), min_ratio)
    return None


def score_pairs(pairs: ItemPairs, background: Sequence[ItemPairs], item_count: int) -> ScoredPairs:
    """Return `pairs` scored by their frequency in `background`. Pairs with an item that it lacks are dropped.

    Args:
        pairs: The pairs to score.
        background: The pairs of other sessions. If empty, each session is scored by the rest of `pairs`.
        item_count: The size of the vocabulary that all pairs index.
    """
    is_leave_one_out = not background
    if is_leave_one_out:
        pairs = pairs.deduplicate_pairs()
        background = [pairs]
    first_items = np.concatenate([part.first_items for part in background])
    second_items = np.concatenate([part.second_items for part in background])
    first_counts = np.bincount(first_items, minlength=pairs.first_items.max(initial=0) + 1)
    second_counts = np.bincount(second_items, minlength=item_count)
    pairs = pairs.filter_pairs(
        (first_counts[pairs.first_items] > 0) & (second_counts[pairs.second_items] > 0)
    )
    background_keys = np.sort(first_items << 32 | second_items)

    def compute_information(partners: IntArray, excluded_count: int) -> FloatArray:
        keys, key_indices = np.unique(pairs.first_items << 32 | partners, return_inverse=True)
        key_counts = np.searchsorted(background_keys, keys, "right") - np.searchsorted(background_keys, keys)
        observed = key_counts[key_indices] - excluded_count
        expected = first_counts[pairs.first_items] * second_counts[partners] / max(len(background_keys), 1)
        information = np.log((observed + PSEUDOCOUNT) / (expected + PSEUDOCOUNT))
        return np.where(pairs.first_items == partners, 0.0, information)

    random_partners = np.random.default_rng(0).permutation(pairs.second_items)
    information = compute_information(pairs.second_items, excluded_count=int(is_leave_one_out))
    return ScoredPairs(pairs, information - compute_information(random_partners, excluded_count=0))


def estimate_repeat_coherence(corpus: Corpus) -> CoherenceEstimate | None:
    """Return how much more of a session's items its user's previous session holds than a random one does.

    Args:
        corpus: The log's sessions.

    Returns:
        The mean difference of the two fractions, or None if too few users have a second session.
    """
    user_sessions = group_sessions_by_user(corpus)
    positions = np.flatnonzero(np.diff(user_sessions.row_indices) == 0)
    positions = positions[:: 1 + len(positions) // MAX_SAMPLED_SESSION_PAIRS]
    if len(positions) < thresholds.MIN_COHERENCE_SESSIONS:
        return None
    session_items = RaggedArray(corpus.tokens, corpus.offsets)
    later = session_items.take_rows(user_sessions.values[positions + 1])

    def compute_repeat_fractions(earlier_sessions: IntArray) -> FloatArray:
        earlier = session_items.take_rows(earlier_sessions)
        is_repeat = np.isin(later.pair_keys, earlier.pair_keys)
        return np.bincount(later.row_indices, is_repeat) / later.lengths

    previous_sessions = user_sessions.values[positions]
    random_sessions = np.random.default_rng(0).permutation(previous_sessions)
    differences = compute_repeat_fractions(previous_sessions) - compute_repeat_fractions(random_sessions)
    return CoherenceEstimate(float(differences.mean()), float(differences.std() / len(differences) ** 0.5))


def deduplicate_items(sessions: RaggedArray) -> RaggedArray:
    """Return the distinct item indices of each row of `sessions`, ascending, as int64."""
    keys = compute_unique(sessions.pair_keys)
    return RaggedArray(keys & 0xFFFFFFFF, compute_offsets(np.bincount(keys >> 32, minlength=len(sessions))))


def _sample_events(corpus: Corpus, sessions: IntArray, is_ordered: bool, max_events: int) -> RaggedArray:
    """Return the item indices of the sessions with the lowest content hashes, with ties shuffled."""
    lengths = corpus.offsets[sessions + 1] - corpus.offsets[sessions]
    sessions, lengths = sessions[lengths > 1], lengths[lengths > 1]
    order = np.argsort(hash_sessions(corpus, sessions), kind="stable")
    order = order[compute_offsets(lengths[order])[:-1] < max_events]
    sample = corpus.take_sessions(sessions[order])
    if not is_ordered:
        sample = replace(sample, times=None, kinds=None)
    sample = shuffle_ties(sample, 0, shuffle_untimed=not is_ordered)
    events = RaggedArray(sample.tokens.astype(np.int64), sample.offsets)
    positions_in_session = np.arange(len(events.values)) - sample.offsets[events.row_indices]
    return events.filter_values(positions_in_session < MAX_EVENTS_PER_SESSION)
