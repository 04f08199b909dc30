"""Score the substitutes or complements of an item, and the complements of a whole cart.

A score is a confidence from 0 to 1, on one scale for every query, so that `min_score` applies to all lists.
"""

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, compute_offsets
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.probabilities import apply_sigmoid, apply_softmax
from trailvec.ranking.relations import has_cooccurrence_counts
from trailvec.ranking.scoring import generate_candidates, get_candidate_scorer
from trailvec.ranking.seasonality import compute_season_penalties
from trailvec.ranking.tables import RankingTables
lazy from trailvec.ranking.features.relations import compute_substitute_penalty, compute_substitute_scores

MIDPOINT_PROBABILITY = 0.02
"""A fitted ranker scores 0.5 for an item with this probability of being the one that is bought."""
MAX_CART_ITEMS = 30
"""Only this many of a cart's last items propose complements."""
_MAX_CART_CANDIDATES = 400
"""Only this many of a cart's best complements are candidates, since each is compared with all its items."""
_MAX_FILL_SCORE = 0.01
"""Items that only fill a list have no evidence, so they score below this and below every candidate."""
_MIN_LOG_ODDS, _MAX_LOG_ODDS = -60, 12
"""Within these bounds, float32 scores are positive and below 1."""


def score_related_items(
    tables: RankingTables, ranker: RankerConfig, queries: Queries, exact: bool
) -> tuple[CandidateSet, FloatArray, FloatArray]:
    """Return each query's candidates, their scores [candidate], and a bound on other items' scores [query].

    In a cart, a candidate's odds are the sum of its odds for each item, times the probability that it
    substitutes none of them.

    Args:
        tables: The model's tables.
        ranker: A relation's ranker.
        queries: Single items or carts, none of them empty.
        exact: Whether to ignore approximate indexes.
    """
    offsets = queries.items.offsets
    positions = RaggedArray.from_ranges(np.maximum(offsets[:-1], offsets[1:] - MAX_CART_ITEMS), offsets[1:])
    carts = Queries(RaggedArray(queries.items.values[positions.values], positions.offsets)).to_baskets().items
    candidate_set = generate_candidates(
        tables, ranker, Queries(RaggedArray.from_singletons(carts.values)), exact
    )
    log_odds = _compute_log_odds(candidate_set, ranker)
    candidates = candidate_set.candidates
    if len(carts.values) > len(carts):
        candidates, log_odds = _sum_cart_odds(carts, candidate_set, log_odds)
        log_odds -= _compute_cart_penalties(carts, candidate_set, candidates)
    batch = QueryBatch(tables, ranker.base, queries.to_baskets(), exact)
    scores = apply_sigmoid(log_odds.clip(_MIN_LOG_ODDS, _MAX_LOG_ODDS).astype(np.float32))
    min_scores = np.full(len(carts), _MAX_FILL_SCORE, np.float32)
    np.minimum.at(min_scores, candidates.row_indices, scores)
    return CandidateSet(batch, candidates), scores, min_scores


def _compute_log_odds(candidate_set: CandidateSet, ranker: RankerConfig) -> FloatArray:
    """Return float32 [candidate] for queries of one item."""
    tables, candidates = candidate_set.batch.tables, candidate_set.candidates
    log_odds = get_candidate_scorer(tables, ranker).compute_raw_scores(candidate_set)
    if not ranker.is_pointwise:
        apply_softmax(log_odds, candidates.offsets, ranker.coverage or 1.0)
        log_odds = np.log(log_odds / np.float32(MIDPOINT_PROBABILITY))
    if ranker.is_vectors_only:
        return log_odds
    if not ranker.is_pointwise and has_cooccurrence_counts(tables.arrays) and tables.product_types.has_types:
        # A softmax has a winner even if no candidate is suitable, so the product types bound its confidence.
        sign = -1 if ranker.relation == "substitute" else 1
        log_odds -= np.logaddexp(0, sign * np.asarray(compute_substitute_scores(candidate_set)))
    query_items = candidate_set.batch.queries.items.values[candidate_set.query_indices]
    return log_odds - compute_season_penalties(tables, query_items, candidates.values)


def _sum_cart_odds(
    carts: RaggedArray, candidate_set: CandidateSet, log_odds: FloatArray
) -> tuple[RaggedArray, FloatArray]:
    """Return each cart's candidates, and the log of the sum of their odds over its items.

    In a cart of several items, each item's own substitute penalty is removed from the odds, because the
    highest one in the cart replaces it.
    """
    cart_indices = carts.row_indices[candidate_set.query_indices]
    pair_keys, entries = np.unique_inverse(cart_indices << 32 | candidate_set.candidates.values)
    odds = np.exp(log_odds.astype(np.float64))
    summed_odds = np.bincount(entries, odds, len(pair_keys))
    if has_cooccurrence_counts(candidate_set.batch.tables.arrays):
        odds *= np.exp(
            compute_substitute_penalty(candidate_set, candidate_set) * (carts.lengths > 1)[cart_indices]
        )
    summed_log_odds = np.log(np.bincount(entries, odds, len(pair_keys)))
    offsets = compute_offsets(np.bincount(pair_keys >> 32, minlength=len(carts)))
    limits = np.where(carts.lengths > 1, _MAX_CART_CANDIDATES, np.diff(offsets))
    ranks = RaggedArray.from_ranges(offsets[:-1], np.minimum(offsets[1:], offsets[:-1] + limits))
    best = np.lexsort((-summed_odds, pair_keys >> 32))[ranks.values]
    return RaggedArray(pair_keys[best] & 0xFFFFFFFF, ranks.offsets), summed_log_odds[best].astype(np.float32)


def _compute_cart_penalties(
    carts: RaggedArray, item_set: CandidateSet, candidates: RaggedArray
) -> FloatArray:
    """Return [candidate], the negative log probability that it is not a substitute of a cart item.

    It is 0 for a cart of one item, whose complement scores already account for that.
    """
    penalties = np.zeros(len(candidates.values), np.float32)
    if not has_cooccurrence_counts(item_set.batch.tables.arrays):
        return penalties
    cart_indices: IntArray = carts.row_indices
    positions = RaggedArray.from_ranges(
        candidates.offsets[cart_indices], candidates.offsets[cart_indices + 1]
    )
    pairs = CandidateSet(item_set.batch, RaggedArray(candidates.values[positions.values], positions.offsets))
    np.maximum.at(penalties, positions.values, compute_substitute_penalty(pairs, item_set))
    return penalties * (carts.lengths > 1)[candidates.row_indices]
