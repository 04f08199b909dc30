"""Probabilities for inferred items. A ranker's features need event counts, so these are scored separately."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import BoolArray, FloatArray, IntArray, make_read_only
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.config import NewItemScorerConfig
from trailvec.ranking.content import ContentScorer, WeightedQueries
from trailvec.ranking.dense_products import add_dense_scores, pack_panels
from trailvec.ranking.features.content_similarity import weight_query_events
from trailvec.ranking.kernels import push_top_k
from trailvec.ranking.memoization import memoize_with_lock
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.ranking.search.top_k import TopK, concatenate_slots, create_empty_top_k, sort_top_k
from trailvec.ranking.tables import RankingTables
from trailvec.utils.jit import compile_kernel

VECTOR_WEIGHT = 10.0
"""The weight of the vector cosine in the logit of an item with confidence 1."""
MIN_SOFTMAX_ITEMS = 512
"""A softmax over a few new items would favour them for any query, so learned items pad it to this size."""
_MAX_BATCH_LOGITS = 1 << 22
"""Logits in memory at a time, which is 16 MiB."""
_MAX_CACHED_LOGITS = 1 << 17
"""Logits that pass through all steps of the softmax together, so that they stay in a core's cache."""
_MIN_LOGIT = -60
"""Relative to the highest logit. Lower ones would give denormal probabilities."""
_MEAN_SAMPLE_SIZE = 20_000
"""The maximum number of learned items from which mean vectors are estimated."""


class _SoftmaxItems(NamedTuple):
    """The items of the softmax: all inferred items, followed by any learned items that pad it.

    Attributes:
        content_scorer: Gives the content part of their logits.
        item_count: Their number.
        key_panels: Their keys, centred, scaled by VECTOR_WEIGHT and confidence, and packed by `pack_panels`.
        query_mean: float32 [dim], subtracted from query vectors.
    """

    content_scorer: ContentScorer
    item_count: int
    key_panels: FloatArray
    query_mean: FloatArray


def score_new_items(
    batch: QueryBatch, config: NewItemScorerConfig, k: int, exclude_seen: bool, allowed: BoolArray | None
) -> TopK:
    """Return the k most probable inferred items for each query.

    An item's logit is the sum of its vector and content similarities to the query. The softmax is scaled by
    `config.factor` and by the fraction of all items that it covers.

    Args:
        batch: The queries.
        config: The scorer's parameters.
        k: Slots per query.
        exclude_seen: Whether to exclude each query's own items.
        allowed: bool [item], the items that may be returned. None allows all.
    """
    tables = batch.tables
    learned_count = len(tables.counts)
    softmax_items = _build_softmax_items(tables, config)
    total_probability = np.float32(config.factor * softmax_items.item_count / len(tables))
    queries = weight_query_events(batch)
    mean_vectors = queries.average_vectors(tables.get_space(config.vectors).queries)
    vectors = normalize_rows(mean_vectors - softmax_items.query_mean)
    is_allowed = make_read_only(
        np.ones(tables.inferred_count, bool) if allowed is None else allowed[learned_count:]
    )
    item_indices, scores = create_empty_top_k(len(vectors), k)
    chunk_size = max(1, _MAX_BATCH_LOGITS // softmax_items.item_count)
    for start in range(0, len(vectors), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_queries = queries._replace(offsets=queries.offsets[start : start + chunk_size + 1])
        logits = softmax_items.content_scorer(chunk_queries)
        add_dense_scores(vectors[chunk], softmax_items.key_panels, logits)
        _push_new_items(
            _apply_softmax(logits, total_probability),
            chunk_queries,
            learned_count,
            exclude_seen,
            is_allowed,
            item_indices[chunk],
            scores[chunk],
        )
    order = np.arange(len(item_indices))[:, None], np.lexsort((item_indices, -scores), axis=1)
    return item_indices[order], np.minimum(scores[order], 1)


def merge_new_items(top_k: TopK, new_items: TopK) -> TopK:
    """Return the k best of two results. An item in both, such as one in the query, keeps its higher score.

    Args:
        top_k: The ranker's result.
        new_items: The result of `score_new_items` for the same queries and k.
    """
    k = top_k[0].shape[1]
    item_indices, scores = sort_top_k(*concatenate_slots(top_k, new_items), 2 * k)
    slots_by_item = item_indices.argsort(axis=1, kind="stable")
    sorted_items = item_indices[np.arange(len(item_indices))[:, None], slots_by_item]
    query_indices, positions = np.nonzero(np.diff(sorted_items, axis=1) == 0)
    duplicates = query_indices, slots_by_item[query_indices, positions + 1]
    item_indices[duplicates] = -1
    scores[duplicates] = -np.inf
    return sort_top_k(item_indices, scores, k)


def _apply_softmax(logits: FloatArray, total_probability: np.float32) -> FloatArray:
    """Replace each row of `logits` with probabilities that sum to `total_probability`, and return it."""
    row_count = max(1, _MAX_CACHED_LOGITS // logits.shape[1])
    for start in range(0, len(logits), row_count):
        rows = logits[start : start + row_count]
        rows -= rows.max(axis=1, keepdims=True)
        np.exp(rows.clip(_MIN_LOGIT, out=rows), out=rows)
        rows *= total_probability / rows.sum(axis=1, keepdims=True)
    return logits


@memoize_with_lock
def _build_softmax_items(tables: RankingTables, config: NewItemScorerConfig) -> _SoftmaxItems:
    assert tables.content is not None and tables.confidence is not None
    learned_count, inferred_count = len(tables.counts), tables.inferred_count
    space = tables.get_space(config.vectors)
    padding_count = np.clip(MIN_SOFTMAX_ITEMS - inferred_count, 0, learned_count)
    padding_items = np.linspace(0, learned_count - 1, padding_count, dtype=np.int64)
    item_indices = np.append(np.arange(learned_count, len(tables)), padding_items)
    sample = slice(0, learned_count, 1 + learned_count // _MEAN_SAMPLE_SIZE)
    query_mean = space.queries[sample].mean(axis=0, dtype=np.float32)
    key_mean = space.keys[sample].mean(axis=0, dtype=np.float32)
    mean_key_norm = np.linalg.norm(space.keys[sample], axis=1).mean()
    keys = space.keys[item_indices]
    keys[:inferred_count] = normalize_rows(keys[:inferred_count]) * mean_key_norm
    confidence = np.pad(tables.confidence, (0, len(padding_items)), "median")[:, None]
    keys = np.float32(VECTOR_WEIGHT) * confidence * normalize_rows(keys - key_mean)
    content_scorer = ContentScorer(tables.content, item_indices, dict(config.content_weights))
    return _SoftmaxItems(content_scorer, len(keys), pack_panels(keys), query_mean)


@compile_kernel
def _push_new_items(
    probabilities: FloatArray,
    queries: WeightedQueries,
    learned_count: int,
    exclude_seen: bool,
    is_allowed: BoolArray,
    best_items: IntArray,
    best_scores: FloatArray,
) -> None:
    """Fill `best_items` and `best_scores` [query, k] with the most probable inferred items, unsorted."""
    heap_size = min(best_items.shape[1], len(is_allowed))
    for query in range(len(probabilities)):
        if exclude_seen:
            for item in queries.items[queries.offsets[query] : queries.offsets[query + 1]]:
                if item >= learned_count:
                    probabilities[query, item - learned_count] = -1
        heap_items, heap_scores = best_items[query, :heap_size], best_scores[query, :heap_size]
        query_probabilities, threshold = probabilities[query], np.float32(0)
        for column in range(len(is_allowed)):
            if query_probabilities[column] >= threshold and is_allowed[column]:
                push_top_k(heap_items, heap_scores, learned_count + column, query_probabilities[column])
                threshold = max(heap_scores[0], threshold)
