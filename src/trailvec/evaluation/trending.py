"""Selects the half-life of recent best sellers, and evaluates them against all-time best sellers.

One list serves `trending` and every empty or unknown query, so every target event of a period is a case.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trailvec.data.cases import list_events_by_item
from trailvec.data.corpus import Corpus
from trailvec.data.queries import Queries
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.evaluation.metrics import (
    HIT_RATE,
    METRIC_K,
    NDCG,
    compute_case_metrics,
    find_target_ranks,
    select_significant_best,
)
from trailvec.evaluation.order_comparison import compare_orders
from trailvec.evaluation.splits import map_corpus_to_model
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport
from trailvec.ranking.filters import Filters
from trailvec.ranking.trending import ALL_TIME_SALES, get_default_sales_name
from trailvec.settings import Settings
from trailvec.training.statistics.items import HALF_LIVES

MAX_CASES = 50_000
"""Sampled events. A case costs only a comparison with one list, so there are more than for other lists."""


class _TargetEvents(NamedTuple):
    """A sample of a period's target events, as arrays of the shape [case]. An unknown item is -1."""

    item_indices: IntArray
    session_indices: IntArray


def select_trending_sales(model: Model, corpus: Corpus, settings: Settings, period: tuple[int, int]) -> str:
    """Return the name of the sales array whose top items best predict the validation period.

    The default remains unless another is significantly better, so that noise does not change the list.
    Where demand is constant, that may be the array without decay.

    Args:
        model: A holdout model, trained on the events before `period`.
        corpus: The sessions, as `order_for_evaluation` returns them.
        settings: The run's settings.
        period: The start and the exclusive end of the validation period.
    """
    events = _sample_target_events(model, corpus, settings, *period)
    _, session_numbers = np.unique_inverse(events.session_indices)
    decayed_names = [f"sales_{name}" for name in HALF_LIVES]
    sales_names = [get_default_sales_name(model.arrays), *decayed_names, ALL_TIME_SALES]
    session_gains: dict[str, FloatArray] = {}
    for name in dict.fromkeys(sales_names):
        metrics = compute_case_metrics(_rank_targets(with_trending_sales(model, name), events))
        session_gains[name] = np.bincount(session_numbers, metrics[HIT_RATE] + metrics[NDCG])
    return select_significant_best(session_gains)


def evaluate_trending(model: Model, corpus: Corpus, settings: Settings, since: int) -> EvaluationReport:
    """Return the fraction of a period's target events that the list holds, beside all-time best sellers'.

    Args:
        model: The model, trained on events before `since`.
        corpus: The sessions, as `order_for_evaluation` returns them.
        settings: The run's settings.
        since: The start of the test period.
    """
    events = _sample_target_events(model, corpus, settings, since, None)
    ranks = {
        "model": _rank_targets(model, events),
        "popularity": _rank_targets(with_trending_sales(model, ALL_TIME_SALES), events),
    }
    return compare_orders(ranks, HIT_RATE, events.session_indices)


def with_trending_sales(model: Model, sales_name: str) -> Model:
    """Return a copy of `model` whose recent best sellers are ordered by the array `sales_name`."""
    ranker_set = model.rankers["recommend"].model_copy(update={"trending_sales": sales_name})
    return replace(model, rankers={**model.rankers, "recommend": ranker_set})


def _sample_target_events(
    model: Model, corpus: Corpus, settings: Settings, since: int, until: int | None
) -> _TargetEvents:
    """Return a seeded sample of the target events, including those that start a session."""
    events = list_events_by_item(corpus, corpus.find_session_stops(since), corpus.find_session_stops(until))
    if corpus.kinds is not None:
        is_target_type = corpus.mask_target_event_types(settings.target)
        events = events.filter_values(is_target_type[corpus.kinds[events.values]])
    event_count = len(events.values)
    sample = np.random.default_rng(settings.seed).choice(event_count, min(event_count, MAX_CASES), False)
    item_indices = map_corpus_to_model(model, corpus)[corpus.tokens[events.values[sample]]]
    return _TargetEvents(item_indices, np.searchsorted(events.offsets, sample, "right") - 1)


def _rank_targets(model: Model, events: _TargetEvents) -> FloatArray:
    """Return each event's rank in the list that an empty query gets, or inf."""
    empty_query = Queries(RaggedArray(np.empty(0, np.int64), np.zeros(2, np.int64)))
    ranked_lists = model.retriever.rank_trending(empty_query, METRIC_K, Filters())
    return find_target_ranks(ranked_lists.item_indices, events.item_indices)
