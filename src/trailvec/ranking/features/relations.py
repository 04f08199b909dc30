"""The scores of a candidate as one item's substitute or complement.

They are log odds with fixed weights, for logs without labels. benchmarks/relations.py shows how the behaviour
weights were selected. A ranker that is fitted on labels adds the features of `relation_labels`. The ranker of
similar items uses the behavioural signals too.
"""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.candidate_set import CandidateSet
from trailvec.ranking.content import (
    DESIGN_SIMILARITY,
    EMBEDDING_SIMILARITY,
    TRAIT_SIMILARITY,
    TYPE_SIMILARITY,
    WORD_SIMILARITY,
)
from trailvec.ranking.features import register_features
from trailvec.ranking.features.content_similarity import weight_query_events
from trailvec.ranking.features.vectors import (
    CONTEXT_PRODUCT_ROW,
    LAST_INPUT_COSINE_ROW,
    compute_input_context_features,
)
from trailvec.ranking.memoization import memoize
from trailvec.ranking.probabilities import apply_sigmoid
from trailvec.ranking.product_types import compare_codes
from trailvec.ranking.relations import compute_log_lift, list_cooccurrence_matrices, lookup_cooccurrence
from trailvec.ranking.sparse import SparseItemMatrix, compute_row_products
from trailvec.ranking.tables import NamedArrays, RankingTables
from trailvec.ranking.type_counts import get_type_counts, get_type_marginals

BEHAVIOUR_WEIGHTS = frozendict(
    user_overlap=7.5, shared_context=3.0, input_cosine=2.5, event_lift=0.7, purchase_lift=-1.2
)
"""Substitutes have the same users and the same context, but are seldom purchased together."""
CONTENT_WEIGHTS = frozendict(type=7.0, words=2.0, category=6.0, traits=1.0, embedding=3.0, price_gap=-0.7)
"""A narrow category adds its weight if it is shared, and subtracts it if not, so it outweighs the words."""
_SAME_TYPE_BEHAVIOUR_FACTOR, _OTHER_TYPE_BEHAVIOUR_FACTOR = 0.6, 0.2
"""The factors on behaviour where items have types. Different types of one design share their buyers too."""
_SUBSTITUTE_INTERCEPT, _SUBSTITUTE_SCALE = -5.0, 0.5
"""The signals are correlated, so their plain sum would be overconfident."""
_UNTYPED_TRAIT_WEIGHT = 5.0
"""Added to the weight of the attributes where no column is known to be a category and labels name no type."""
_POPULARITY_WEIGHT = 0.35
"""The weight of a candidate's log count, relative to the mean. A rare item's similarity is noisier."""
_MAX_PRICE_GAP = 2.0
_SIGNAL_PRIOR_SESSIONS = 2
"""Shrinks the log lifts among the similarity signals towards 0."""

_MIN_PENALIZED_SIMILARITY = 1.0
"""From about this behavioural similarity, a candidate is penalised as a complement."""
_SUBSTITUTE_MARGIN = 6.0
"""A candidate this far below the similarity of the item's best substitute is not penalised."""
_TYPED_PENALTY_FACTOR = 0.1
"""Scales that penalty where items have types, which identify substitutes better."""
_CONTENT_PENALTIES = frozendict(type=12.0, words=3.0, category=12.0, traits=3.0, embedding=9.0)
"""The weights of the squared content similarities. A shared word of a design then costs little."""
_PRIOR_SESSIONS, _PRIOR_EVENT_FRACTION = 0.5, 0.002
"""A complement's lift is shrunk by these sessions plus this fraction of the query item's events, so that a
popular item needs more evidence."""
_BACKGROUND_RANK, _BACKGROUND_WEIGHT = 30, 0.4
"""A candidate with a high lift for many items complements none in particular. Its log lift with its
co-occurring item of this rank is subtracted, with this weight."""
_MIN_RETAINED_LIFT_FRACTION = 0.1
"""That subtraction leaves at least this fraction of the log lift."""
_EVENT_LIFT_WEIGHT, _VECTOR_WEIGHT = 0.01, 0.002
"""Small weights that order the candidates with no purchase lift, and new items with no counts."""
_TYPE_LIFT_WEIGHT, _PRIOR_TYPE_SESSIONS = 0.3, 10
"""The weight of the log lift between the two items' types, and the sessions by which it is shrunk."""
_DESIGN_LIFT, _DESIGN_WEIGHT = 0.5, 3.0
"""A shared design counts as this log lift, and adds these log odds, each times its cosine."""
_TYPED_COSINE_WEIGHT, _NEUTRAL_COSINE = 3.0, 0.45
"""Where types exclude the substitutes, similar vectors confirm that a shared word is a design."""
_UNTYPED_COMPLEMENT_INTERCEPT = 1.4
"""On Complete Journey's validation split, pairs that score just above 0.5 have a held-out lift of 3.7."""
_LIFT_EXPONENT = 1.5
_LOG_EPSILON = 1e-9
_CONTENT_SIGNALS = frozendict(
    type=TYPE_SIMILARITY,
    design=DESIGN_SIMILARITY,
    words=WORD_SIMILARITY,
    traits=TRAIT_SIMILARITY,
    embedding=EMBEDDING_SIMILARITY,
)


class _PairCounts(NamedTuple):
    """The observed and expected sessions that hold each pair of items, both [pair]."""

    observed: FloatArray
    expected: FloatArray

    def compute_lift(self) -> FloatArray:
        """Return the positive part of the log lift."""
        return np.maximum(compute_log_lift(self.observed, self.expected, _SIGNAL_PRIOR_SESSIONS), 0)

    def compute_significant_lift(self, prior: FloatArray | float) -> FloatArray:
        """Return the positive part of the log lift, after removing one standard error from each count.

        Among many co-occurring items, some exceed their expected count at random.
        """
        return np.maximum(compute_log_lift(self.observed - np.sqrt(self.observed), self.expected, prior), 0)


@register_features("substitute", query_types=())
def compute_substitute_scores(candidate_set: CandidateSet) -> FloatArray:
    """Return the log odds that each candidate can replace its query's item."""
    tables = candidate_set.batch.tables
    scores = _sum_signals(candidate_set, BEHAVIOUR_WEIGHTS)
    if tables.product_types.has_types:
        is_same_type = tables.product_types.mask_same_type(
            get_query_items(candidate_set), candidate_set.candidates.values
        )
        scores = np.where(is_same_type, _SAME_TYPE_BEHAVIOUR_FACTOR, _OTHER_TYPE_BEHAVIOUR_FACTOR) * scores
    else:
        scores += _UNTYPED_TRAIT_WEIGHT * compute_similarity_signals(candidate_set)["traits"]
    scores += _POPULARITY_WEIGHT * _get_centred_log_counts(tables)[candidate_set.candidates.values]
    return _SUBSTITUTE_SCALE * (scores + _sum_signals(candidate_set, CONTENT_WEIGHTS) + _SUBSTITUTE_INTERCEPT)


@register_features("complement", query_types=())
def compute_complement_scores(candidate_set: CandidateSet) -> FloatArray:
    """Return the log of a candidate's purchase lift times the probability that it is not a substitute."""
    batch, signals = candidate_set.batch, compute_similarity_signals(candidate_set)
    designs = signals["design"]
    query_event_counts = batch.tables.get_item_values(None)[batch.queries.items.last_values]
    priors = _PRIOR_SESSIONS + _PRIOR_EVENT_FRACTION * query_event_counts[candidate_set.query_indices]
    event_counts, purchase_counts = count_query_pairs(candidate_set)
    event_lift = event_counts.compute_significant_lift(priors)
    purchase_lift = purchase_counts.compute_significant_lift(priors)
    specific_lift = np.maximum(
        purchase_lift - _BACKGROUND_WEIGHT * _compute_background_lift(candidate_set),
        _MIN_RETAINED_LIFT_FRACTION * purchase_lift,
    )
    vector_probability = apply_sigmoid(_get_input_context_features(candidate_set)[CONTEXT_PRODUCT_ROW])
    affinity = specific_lift + _EVENT_LIFT_WEIGHT * event_lift + _VECTOR_WEIGHT * vector_probability
    affinity += _TYPE_LIFT_WEIGHT * _compute_type_lift(candidate_set) + _DESIGN_LIFT * designs
    scores: FloatArray = _LIFT_EXPONENT * np.log(affinity + _LOG_EPSILON) + _DESIGN_WEIGHT * designs
    if batch.tables.product_types.has_types:
        scores += _TYPED_COSINE_WEIGHT * (signals["input_cosine"] - _NEUTRAL_COSINE)
    else:
        scores += _UNTYPED_COMPLEMENT_INTERCEPT
    return scores - compute_substitute_penalty(candidate_set, candidate_set)


@register_features("user_overlap", "shared_context", required_arrays=("alike_items",), query_types=("item",))
def compute_row_cosines(candidate_set: CandidateSet) -> list[FloatArray]:
    """Return each candidate's cosines to its query's item: by shared users, and by co-occurring items."""
    batch, candidates = candidate_set.batch, candidate_set.candidates
    query_items = batch.queries.items.last_values
    matrices = (
        SparseItemMatrix.from_named_arrays(batch.tables.arrays, name) for name in ("alike", "company")
    )
    return [
        compute_row_products(matrix, query_items, candidates.values, candidates.offsets)
        for matrix in matrices
    ]


@register_features("pair_lift", required_arrays=("pairs_items",), query_types=("item",))
def compute_pair_lifts(candidate_set: CandidateSet) -> FloatArray:
    """Return the positive part of each candidate's log lift with its query's item, among all events."""
    arrays, query_items = candidate_set.batch.tables.arrays, get_query_items(candidate_set)
    return _count_pairs(arrays, "pairs", query_items, candidate_set.candidates.values).compute_lift()


@memoize
def compute_similarity_signals(candidate_set: CandidateSet) -> dict[str, FloatArray]:
    """Return the signals of similarity between each candidate and its query's item, each [candidate].

    The keys are those of BEHAVIOUR_WEIGHTS, those of CONTENT_WEIGHTS and "design".
    Content that is missing gives 0.
    """
    batch, candidates = candidate_set.batch, candidate_set.candidates
    user_overlap, shared_context = compute_row_cosines(candidate_set)
    signals = {"user_overlap": user_overlap, "shared_context": shared_context}
    content, queries = batch.tables.content, weight_query_events(batch)
    assert content is not None
    for signal, feature in _CONTENT_SIGNALS.items():
        signals[signal] = np.maximum(content.compute_similarity(feature, queries, candidates), 0)
    types, query_items = content.product_types, get_query_items(candidate_set)
    category_signs = compare_codes(types.category_codes, query_items, candidates.values)
    signals["category"] = types.category_weights[query_items] * category_signs
    price_gaps = types.compute_price_gaps(query_items, candidates.values)
    signals["price_gap"] = np.minimum(np.abs(price_gaps), _MAX_PRICE_GAP)
    event_counts, purchase_counts = count_query_pairs(candidate_set)
    signals["event_lift"] = event_counts.compute_lift()
    signals["purchase_lift"] = purchase_counts.compute_lift()
    signals["input_cosine"] = _get_input_context_features(candidate_set)[LAST_INPUT_COSINE_ROW]
    return signals


@memoize
def get_query_items(candidate_set: CandidateSet) -> IntArray:
    """Return [candidate], the item of its query."""
    return candidate_set.batch.queries.items.last_values[candidate_set.query_indices]


@memoize
def _get_centred_log_counts(tables: RankingTables) -> FloatArray:
    log_counts: FloatArray = np.log1p(tables.get_item_values(None))
    return log_counts - log_counts.mean()


def _compute_type_lift(candidate_set: CandidateSet) -> FloatArray:
    """Return the significant log lift of purchases between each candidate's type and its query item's."""
    tables = candidate_set.batch.tables
    name, codes = list_cooccurrence_matrices(tables.arrays)[-1], tables.product_types.codes
    query_types, types = codes[get_query_items(candidate_set)], codes[candidate_set.candidates.values]
    marginals = get_type_marginals(tables, name)
    observed = get_type_counts(tables, name).by_type.lookup_sums(query_types, types)
    counts = _PairCounts(observed, marginals[query_types] * marginals[types])
    return counts.compute_significant_lift(_PRIOR_TYPE_SESSIONS)


@memoize
def _get_input_context_features(candidate_set: CandidateSet) -> FloatArray:
    return np.asarray(compute_input_context_features(candidate_set))


def _sum_signals(candidate_set: CandidateSet, weights: frozendict[str, float]) -> FloatArray:
    signals = compute_similarity_signals(candidate_set)
    weighted_signals = [weight * signals[name] for name, weight in weights.items()]
    total: FloatArray = np.sum(weighted_signals, axis=0)
    return total


def compute_substitute_penalty(candidate_set: CandidateSet, proposed_set: CandidateSet) -> FloatArray:
    """Return [candidate], the negative log probability that it is not a substitute of its query's item.

    Args:
        candidate_set: The candidates to penalise.
        proposed_set: The sources' candidates for the same queries, which include each item's best substitute.
    """
    signals = compute_similarity_signals(candidate_set)
    similarity = _sum_signals(candidate_set, BEHAVIOUR_WEIGHTS)
    # The appended value keeps the offset of a last query with no candidates in bounds.
    proposed_similarity = np.append(_sum_signals(proposed_set, BEHAVIOUR_WEIGHTS), 0)
    max_similarity = np.maximum.reduceat(proposed_similarity, proposed_set.candidates.offsets[:-1])
    threshold = np.maximum(_MIN_PENALIZED_SIMILARITY, max_similarity - _SUBSTITUTE_MARGIN)
    penalty: FloatArray = np.logaddexp(0, similarity - threshold[candidate_set.query_indices])
    if candidate_set.batch.tables.product_types.has_types:
        penalty *= _TYPED_PENALTY_FACTOR
    for name, weight in _CONTENT_PENALTIES.items():
        penalty += weight * np.maximum(signals[name], 0) ** 2
    return penalty


@memoize
def count_query_pairs(candidate_set: CandidateSet) -> tuple[_PairCounts, _PairCounts]:
    """Return the counts of each candidate with its query's item, among all events and among purchases.

    The two are equal if the log does not distinguish purchases.
    """
    arrays = candidate_set.batch.tables.arrays
    query_items = get_query_items(candidate_set)
    counts = [
        _count_pairs(arrays, name, query_items, candidate_set.candidates.values)
        for name in list_cooccurrence_matrices(arrays)
    ]
    return counts[0], counts[-1]


def _compute_background_lift(candidate_set: CandidateSet) -> FloatArray:
    """Return each candidate's significant log lift with its co-purchased item of rank _BACKGROUND_RANK."""
    arrays, candidates = candidate_set.batch.tables.arrays, candidate_set.candidates.values
    name = list_cooccurrence_matrices(arrays)[-1]
    matrix, marginals = SparseItemMatrix.from_named_arrays(arrays, name), arrays[f"{name}_reach"]
    entries = matrix.offsets.take(candidates, mode="clip") + _BACKGROUND_RANK - 1
    has_entry = entries < matrix.offsets.take(candidates + 1, mode="clip")
    entries = entries[has_entry]
    expected = marginals[candidates[has_entry]] * marginals[matrix.items[entries]]
    lifts = np.zeros(len(candidates), np.float32)
    lifts[has_entry] = _PairCounts(matrix.values[entries], expected).compute_significant_lift(_PRIOR_SESSIONS)
    return lifts


def _count_pairs(
    arrays: NamedArrays, name: str, first_items: IntArray, second_items: IntArray
) -> _PairCounts:
    matrix = SparseItemMatrix.from_named_arrays(arrays, name)
    return _PairCounts(*lookup_cooccurrence(matrix, arrays[f"{name}_reach"], first_items, second_items))
