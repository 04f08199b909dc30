"""Find the strongest evidence for each result, such as the query item that it most often occurred with.

A ranker combines many features, so a reason is the evidence to show with a result, not a term of its score.
"""

from collections.abc import Iterator

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.model.evidence import lookup_pair_evidence
from trailvec.model.results import Reason, Result
from trailvec.model.retriever import Retriever
from trailvec.ranking.content import WeightedQueries

MAX_REASON_ITEMS = 50
"""A result is compared with this many of its query's latest distinct items."""
MIN_SESSIONS_TOGETHER = 3
"""The sessions that a pair must share for the reason "together". One or two may be a coincidence."""
MIN_LIFT = 1.5
"""The multiple of the expected count that they must reach. Two best sellers share sessions by chance."""
MIN_SIMILARITY_QUANTILE = 0.9
"""For the reason "similar", a result's vector score must reach this quantile of all items' scores. Callers
supply unrelated candidates too, and a score's scale depends on the model."""
_QUANTILE_SAMPLE_SIZE = 256


def find_reasons(
    retriever: Retriever,
    list_type: str,
    queries: Queries | None,
    result_lists: list[list[Result]],
    item_indices: IntArray,
) -> list[Reason]:
    """Return the reason for each result of all lists, in order.

    Args:
        retriever: The model's retriever.
        list_type: The list type whose vectors ranked the results.
        queries: The query of each list, or None if the queries were vectors.
        result_lists: The results of each query.
        item_indices: The item index of each result of all lists. An unknown id has -1.
    """
    if queries is None:
        return [Reason(type="similar", item=None) for _ in item_indices]
    reasons: list[Reason] = []
    values, offsets = queries.items.values, queries.items.offsets
    for query, results in enumerate(result_lists):
        query_items = values[offsets[query] : offsets[query + 1]]
        result_items = item_indices[len(reasons) : len(reasons) + len(results)]
        reasons += _iter_list_reasons(retriever, list_type, query_items, results, result_items)
    return reasons


def _iter_list_reasons(
    retriever: Retriever, list_type: str, query_items: IntArray, results: list[Result], result_items: IntArray
) -> Iterator[Reason]:
    """Yield the reason for each result of one query."""
    if not len(query_items) or not results or results[0].source == "trending":
        for result in results:
            yield Reason(type="unknown" if result.source == "unknown" else "trending", item=None)
        return
    seen_items = dict.fromkeys(query_items[::-1].tolist())
    latest_items = np.array(list(seen_items)[:MAX_REASON_ITEMS], np.int64)
    latest_ids = retriever.id_map.lookup_ids(latest_items.tolist())
    strengths = _compute_cooccurrence_strengths(retriever, latest_items, result_items)
    is_fallback = results[0].source == "fallback"
    if is_fallback:
        similarities = _compute_content_similarities(retriever, latest_items, result_items)
    else:
        similarities = _compute_vector_margins(retriever, list_type, latest_items, result_items)

    for position, (result, item_index) in enumerate(zip(results, result_items.tolist(), strict=True)):
        if result.source == "unknown":
            yield Reason(type="unknown", item=None)
        elif item_index in seen_items:
            yield Reason(type="seen", item=result.item)
        elif strengths[:, position].any():
            yield Reason(type="together", item=latest_ids[strengths[:, position].argmax()])
        elif is_fallback and similarities[:, position].max() <= 0:
            yield Reason(type="trending", item=None)
        else:
            nearest = similarities[:, position].argmax()
            is_similar = similarities[nearest, position] >= 0
            yield Reason(type="similar" if is_similar else "weak", item=latest_ids[nearest])


def _compute_vector_margins(
    retriever: Retriever, list_type: str, query_items: IntArray, result_items: IntArray
) -> FloatArray:
    """Return [query item, result]: their vector score, less the query item's MIN_SIMILARITY_QUANTILE."""
    space = retriever.get_space(list_type)
    query_vectors = space.queries[query_items]
    sampled_keys = space.keys[:: 1 + len(space.keys) // _QUANTILE_SAMPLE_SIZE]
    quantile_index = int(MIN_SIMILARITY_QUANTILE * (len(sampled_keys) - 1))
    thresholds = np.sort(query_vectors @ sampled_keys.T)[:, quantile_index, None]
    margins: FloatArray = query_vectors @ space.keys[result_items].T - thresholds
    return margins


def _compute_content_similarities(
    retriever: Retriever, query_items: IntArray, result_items: IntArray
) -> FloatArray:
    """Return [query item, result]: the sum of the cosines of their label words, attributes and embeddings."""
    query_count, result_count = len(query_items), len(result_items)
    queries = WeightedQueries.from_weights(RaggedArray.from_singletons(query_items), np.ones(query_count))
    candidates = RaggedArray(
        np.tile(result_items.clip(0), query_count), np.arange(query_count + 1) * result_count
    )
    similarities = np.zeros(query_count * result_count)
    for feature in retriever.content.feature_names:
        similarities += retriever.content.compute_similarity(feature, queries, candidates)
    return similarities.reshape(query_count, result_count)


def _compute_cooccurrence_strengths(
    retriever: Retriever, query_items: IntArray, result_items: IntArray
) -> FloatArray:
    """Return [query item, result]: shared sessions times their log lift, or 0 without sufficient evidence."""
    session_counts, lifts = lookup_pair_evidence(
        retriever.model, query_items.repeat(len(result_items)), np.tile(result_items, len(query_items))
    )
    is_sufficient = (session_counts >= MIN_SESSIONS_TOGETHER) & (lifts >= MIN_LIFT)
    strengths = np.zeros(len(lifts))
    strengths[is_sufficient] = session_counts[is_sufficient] * np.log(lifts[is_sufficient])
    return strengths.reshape(len(query_items), -1)
