"""Ranks evaluation cases through the same code path that serves requests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trailvec.data.cases import Cases
from trailvec.data.queries import Queries
from trailvec.data.ragged import IntArray
from trailvec.evaluation.metrics import METRIC_K
from trailvec.evaluation.splits import ListType
from trailvec.model import Model
from trailvec.ranking.candidate_sharing import share_candidates
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.search.batching import map_batches

SHARED_BATCH_SIZE = 256
"""Queries whose candidates and features are retained while every variant ranks them."""


class RankingVariant(NamedTuple):
    """One way to request the lists of some cases.

    Attributes:
        list_type: The type of list.
        ranker: The ranker to apply.
        is_ids_only: Whether the queries omit their times and event types.
    """

    list_type: ListType
    ranker: RankerConfig
    is_ids_only: bool = False


def rank_variants(
    model: Model, variants: Sequence[RankingVariant], cases: Cases, thread_count: int, k: int = METRIC_K
) -> list[IntArray]:
    """Return, for each variant, the item indices that a request for each case would get, shape (cases, k).

    Variants with the same base scorer and sources retrieve their candidates and compute each feature once.
    A query without known items gets the most popular items. An empty slot is -1. Every id of a product is
    ranked, so that models with and without a catalogue's parents are scored on the same targets.

    Args:
        model: The model that ranks.
        variants: Their list types have the same name and query type.
        cases: Cases in the model's item indices.
        thread_count: The number of threads.
        k: The number of slots in each list.
    """
    retriever, list_type = model.retriever, variants[0].list_type
    retriever.get_tables(list_type.name)  # Otherwise each thread would create its own.
    queries, query_indices = deduplicate_queries(cases, list_type)

    def rank_variant(variant: RankingVariant, batch: Queries) -> IntArray:
        ranked_lists = retriever.rank_queries(
            list_type.name,
            replace(batch, times=None, event_type_codes=None) if variant.is_ids_only else batch,
            k,
            ranker=variant.ranker,
            exclude_seen=variant.list_type.exclude_seen,
            use_popular_fallback=True,
            threads=1,
            one_per_product=False,
        )
        return ranked_lists.item_indices

    def rank_batch(start: int, stop: int) -> list[IntArray]:
        batch = queries.take_queries(np.arange(start, stop))
        with share_candidates():
            return [rank_variant(variant, batch) for variant in variants]

    batches = map_batches(rank_batch, len(queries), SHARED_BATCH_SIZE, thread_count) or [rank_batch(0, 0)]
    return [np.concatenate(lists)[query_indices] for lists in zip(*batches, strict=True)]


def rank_cases(
    model: Model,
    list_type: ListType,
    ranker: RankerConfig,
    cases: Cases,
    thread_count: int,
    k: int = METRIC_K,
) -> IntArray:
    """Return the result of `rank_variants` for the single variant of `list_type` and `ranker`."""
    return rank_variants(model, [RankingVariant(list_type, ranker)], cases, thread_count, k)[0]


def deduplicate_queries(cases: Cases, list_type: ListType) -> tuple[Queries, IntArray]:
    """Return the queries to rank, and each case's index among them. Many cases query the same single item."""
    queries = cases.queries
    if list_type.query_type != "item":
        return queries, cases.query_indices
    items = np.full(len(queries), -1)
    items[queries.items.row_indices] = queries.items.values
    _, first_queries, distinct_indices, _ = np.unique_all(items)
    return queries.take_queries(first_queries), distinct_indices[cases.query_indices]
