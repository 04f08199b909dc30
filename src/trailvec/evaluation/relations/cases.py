"""Sample the cases on which substitutes, complements and the lists of rare items are fitted and evaluated."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from trailvec.data.cases import Cases, SamplingSpec, list_events_by_item
from trailvec.data.corpus import Corpus
from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray
from trailvec.evaluation.metrics import HIT_RATE_AT_10
from trailvec.evaluation.splits import ListType, map_corpus_to_model
from trailvec.model import Model
from trailvec.ranking.filters import Filters
from trailvec.ranking.product_types import compare_codes
from trailvec.settings import Settings
from trailvec.training.statistics.relation_labels import LabelledPairs, PeriodPurchases, mask_purchase_types

RELATION_CASE_FRACTION = 0.1
"""The fraction of the case limit that each relation gets."""
_MAX_SESSION_PAIRS = 100_000
"""Pairs that are drawn before they are filtered by type."""
_DRAWS_PER_EVENT = _PAIRS_PER_CASE = 4
"""A weighted sample takes at most one pair in this many, so that the weights take effect."""
_POPULARITY_SMOOTHING = 10
"""Events added to a target's count before it is weighted, so that the rarest items do not dominate."""


def build_relation_list_type(relation: str, models: Sequence[Model], settings: Settings) -> ListType:
    """Return the list type of a relation.

    In a log with views and purchases, the cases are its labels. In any other they are two items of one
    session, and a target is drawn in inverse proportion to its count, so that best sellers score no better
    than other items. A substitute must not be of another product type, nor a complement of the same one.

    Args:
        relation: "substitute" or "complement".
        models: The models whose product types a case must agree with.
        settings: The run's settings, which name the purchases.
    """
    sample_cases = partial(_sample_relation_cases, relation, models, settings)
    return replace(_build_item_list_type(sample_cases), metric=HIT_RATE_AT_10, relation=relation)


def build_rare_item_list_type(model: Model) -> ListType:
    """Return the list type whose cases are two items of a session, the first a rare one in `model`."""

    def sample_cases(corpus: Corpus, spec: SamplingSpec) -> Cases:
        retriever, item_map = model.retriever, map_corpus_to_model(model, corpus)
        counts = np.append(retriever.counts, 0)[item_map]
        is_rare = (counts > 0) & (counts < retriever.eligibility.get_low_support_threshold(Filters()))
        pairs = _sample_session_pairs(corpus, spec, is_rare)
        return _build_cases(corpus, spec, pairs, favours_rare_targets=True)

    return _build_item_list_type(sample_cases)


def _build_item_list_type(sample_cases: Callable[[Corpus, SamplingSpec], Cases]) -> ListType:
    return ListType(
        name="similar",
        query_type="item",
        exclude_seen=True,
        baselines=(),
        sample_cases=sample_cases,
        case_fraction=RELATION_CASE_FRACTION,
    )


def _sample_relation_cases(
    relation: str, models: Sequence[Model], settings: Settings, corpus: Corpus, spec: SamplingSpec
) -> Cases:
    is_purchase_type = mask_purchase_types(corpus, settings)
    if is_purchase_type is None:
        pairs = _sample_session_pairs(corpus, spec, np.ones(len(corpus.vocabulary), bool))
    else:
        purchases = PeriodPurchases(corpus, is_purchase_type, spec.period_starts, spec.period_stops)
        pairs = purchases.list_pairs(relation)
    is_retained = np.ones(len(pairs.targets), bool)
    for model in models:
        types = model.retriever.content.product_types
        if types.has_types:
            codes = np.append(types.codes, -1)[map_corpus_to_model(model, corpus)]
            signs = compare_codes(codes, pairs.query_items, pairs.targets)
            is_retained &= signs >= 0 if relation == "substitute" else signs <= 0
    pairs = LabelledPairs(*(column[is_retained] for column in pairs))
    return _build_cases(corpus, spec, pairs, favours_rare_targets=is_purchase_type is None)


def _sample_session_pairs(corpus: Corpus, spec: SamplingSpec, is_query_item: BoolArray) -> LabelledPairs:
    """Return events of the period with one of the items `is_query_item`, each with another of its session."""
    sessions = np.flatnonzero(spec.period_stops > spec.period_starts + 1)
    events = list_events_by_item(corpus, spec.period_starts[sessions], spec.period_stops[sessions])
    positions = events.filter_values(is_query_item[corpus.tokens[events.values]])
    event_count = len(positions.values)
    draw_count = min(_DRAWS_PER_EVENT * event_count, _MAX_SESSION_PAIRS)
    draws = spec.rng.integers(max(event_count, 1), size=draw_count)
    rows = positions.row_indices[draws]
    query_items = corpus.tokens[positions.values[draws]]
    targets = corpus.tokens[events.values[spec.rng.integers(events.offsets[rows], events.offsets[rows + 1])]]
    is_distinct = query_items != targets
    return LabelledPairs(query_items[is_distinct], targets[is_distinct], sessions[rows[is_distinct]])


def _build_cases(
    corpus: Corpus, spec: SamplingSpec, pairs: LabelledPairs, favours_rare_targets: bool
) -> Cases:
    """Return a sample of `pairs` as cases. A target's position is its session's first in the period."""
    sample: IntArray
    if favours_rare_targets:
        event_counts = corpus.count_items_before(spec.period_stops)[pairs.targets] + _POPULARITY_SMOOTHING
        case_count = min(spec.max_cases, len(event_counts) // _PAIRS_PER_CASE)
        # The lowest of these exponential draws are a sample with weights of 1 / event_counts.
        sample = np.argsort(spec.rng.exponential(event_counts))[:case_count]
    else:
        sample = spec.sample_indices(len(pairs.targets))
    return Cases(
        queries=Queries(RaggedArray.from_singletons(pairs.query_items[sample])),
        targets=pairs.targets[sample],
        target_positions=spec.period_starts[pairs.session_indices[sample]],
        session_indices=pairs.session_indices[sample],
        is_repeat=np.zeros(len(sample), bool),
        weights=np.ones(len(sample)),
    )
