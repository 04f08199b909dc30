"""Attach a catalogue to a model: infer vectors for its items with no events, and calibrate their exposure.

Inferred items may fill at most a set fraction of the top slots. Under a vector score, their vectors are
shortened until they do. Under a ranker that scores probabilities, their probabilities are scaled instead.
"""

import math
from bisect import bisect_left
from dataclasses import replace

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from trailvec.data.corpus import Corpus
from trailvec.data.queries import Queries
from trailvec.data.ragged import (
    BoolArray,
    FloatArray,
    IntArray,
    RaggedArray,
    compute_offsets,
    expand_ranges,
    find_indices,
)
from trailvec.model.catalog.inferred_items import InferredItems
from trailvec.model.catalog.regression import infer_vectors
from trailvec.model.metadata import CatalogCounts
from trailvec.model.model import Model
from trailvec.model.retriever import Retriever
from trailvec.ranking.config import NewItemScorerConfig, RankerSet
from trailvec.ranking.content import ItemContent
from trailvec.ranking.engine import RANKING_BATCH_SIZE, rank_items
from trailvec.ranking.search.adjustments import build_self_exclusions
from trailvec.ranking.search.batching import map_batches
from trailvec.ranking.search.exact import find_top_k
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.ranking.search.top_k import TopK, concatenate_queries
from trailvec.ranking.tables import NEXT_VECTORS
from trailvec.settings import Settings
lazy from trailvec.ranking.candidate_set import QueryBatch
lazy from trailvec.ranking.cold_start import score_new_items

SAMPLE_QUERY_COUNT = 2000
"""The maximum number of queries on which exposure is calibrated."""
MAX_CALIBRATION_PAIRS, MIN_CALIBRATION_SLOTS = 15_000_000, 300
"""Each query scores every item, so a large catalogue gets fewer queries: as many as give this many pairs,
provided that inferred items are due this many of their slots."""
MAX_SAMPLE_SESSION_LENGTH = 30
"""A sampled session is truncated to this many of its last events."""
CALIBRATION_K = 10
"""The number of top slots that the setting inferred_share refers to."""
MIN_SLOT_FRACTION = 0.005
"""The fraction of slots that inferred items may fill even if they are a smaller fraction of the items."""
CONFIDENCE_POWER = 0.25
"""A more confident prediction gets a longer vector. In full proportion, a few would displace the others."""
SIMILARITY_WEIGHT = 3.5
"""The weight of content similarity for an inferred item, added to its weight for learned items."""
MAX_SCORE_FACTOR = 2.0
"""A few inferred items cannot fill their fraction of slots, and must not outrank every learned item."""
_MIN_LOG_SCORE_FACTOR = -20
"""Keeps the score factor positive if learned items leave slots empty."""
_MIN_CONFIDENCE = 1e-9
"""Prevents a division by zero."""
_LENGTH_FACTOR_GRID = (0.05, 4, 10_000)
"""The smallest and largest factor on inferred vectors' lengths, and the number of geometric steps."""


def attach_catalog(model: Model, catalog: pa.Table, settings: Settings, corpus: Corpus | None) -> Model:
    """Return the model with its catalogue and inferred items.

    Args:
        model: A model with no catalogue.
        catalog: The result of `align_catalog` for the model's vocabulary.
        settings: Supplies inferred_share and the seed.
        corpus: The sessions on which recommend is calibrated, or None to calibrate it on single items.
    """
    learned_count = len(model.vocabulary)
    unlearned_count = len(catalog) - learned_count
    content = ItemContent.from_catalog(catalog.slice(0, learned_count))
    model = replace(model, catalog=content.table, content=content)
    if unlearned_count:
        # The way in which BLAS splits a sum among threads would change the last digits.
        with threadpool_limits(1, "blas"):
            model = _attach_inferred_items(model, catalog, settings, corpus)

    inferred_count = len(model.retriever.id_map) - learned_count
    unusable_count = unlearned_count - inferred_count
    notes = list(model.metadata.notes)
    if unlearned_count:
        note = f"{inferred_count:,} catalogue items have no learned vector, and get one from their content."
        if unusable_count:
            note += f" {unusable_count:,} more share nothing with a learned item, and stay unknown."
        notes.append(note)
    counts = CatalogCounts(inferred=inferred_count, without_usable_attributes=unusable_count)
    return replace(model, metadata=model.metadata.with_changes(catalog=counts, notes=notes))


def sample_weighted_indices(
    weights: IntArray | FloatArray | BoolArray, seed: int, count: int = SAMPLE_QUERY_COUNT
) -> IntArray:
    """Return indices, drawn with replacement.

    Args:
        weights: The unnormalized weight of each index.
        seed: The random seed.
        count: The number of indices.
    """
    weights = weights.astype(float)
    return np.random.default_rng(seed).choice(len(weights), count, p=weights / weights.sum())


def _attach_inferred_items(
    model: Model, catalog: pa.Table, settings: Settings, corpus: Corpus | None
) -> Model:
    """Return the model with calibrated vectors for the unlearned items that have usable content."""
    tables = {"input": model.input_vectors}
    if model.context_vectors is not model.input_vectors:
        tables["context"] = model.context_vectors
    if NEXT_VECTORS in model.arrays:
        tables["next"] = model.arrays[NEXT_VECTORS]
    content = ItemContent.from_catalog(catalog)
    inference = infer_vectors(
        content, len(catalog), list(tables.values()), settings.seed, settings.thread_count
    )
    inferred_count = len(inference.item_indices)
    if not inferred_count:
        return model

    vectors = dict(zip(tables, inference.vectors, strict=True))
    unit_scales = np.ones(inferred_count, np.float32)
    inferred = InferredItems(
        input_vectors=vectors["input"],
        context_vectors=vectors.get("context", vectors["input"]),
        similar_scales=unit_scales,
        recommend_scales=unit_scales,
        next_vectors=vectors.get("next"),
        confidence=inference.confidence,
    )
    retained_indices = np.append(np.arange(len(model.vocabulary)), inference.item_indices)
    if len(retained_indices) < len(catalog):
        content = ItemContent.from_catalog(catalog.take(retained_indices))
    model = replace(model, catalog=content.table, content=content, inferred=inferred)

    item_fraction = inferred_count / len(retained_indices)
    slot_fraction = min(settings.inferred_share, max(item_fraction, MIN_SLOT_FRACTION))
    relative_lengths = inference.confidence**CONFIDENCE_POWER
    similar_scales, recommend_scales = (
        _calibrate_scales(model, list_type, relative_lengths, slot_fraction, settings.seed)
        for list_type in ("similar", "recommend")
    )
    inferred = inferred._replace(similar_scales=similar_scales, recommend_scales=recommend_scales)
    model = replace(model, inferred=inferred)

    query_count = _compute_query_count(model, slot_fraction)
    sampled_items = {
        list_type: RaggedArray.from_singletons(
            _sample_query_items(model.retriever, list_type, settings.seed, query_count)
        )
        for list_type in model.rankers
    }
    if corpus is not None:
        sessions = _sample_sessions(model, corpus, settings.seed, query_count)
        if len(sessions):
            sampled_items["recommend"] = sessions
    rankers = {
        list_type: _calibrate_ranker(
            model, list_type, Queries(items), inference.content_weights, slot_fraction, settings.thread_count
        )
        for list_type, items in sampled_items.items()
    }
    return replace(model, rankers=rankers)


def _compute_query_count(model: Model, slot_fraction: float) -> int:
    """Return the number of queries on which an exposure of `slot_fraction` is calibrated."""
    affordable_count = MAX_CALIBRATION_PAIRS // len(model.retriever.id_map)
    required_count = math.ceil(MIN_CALIBRATION_SLOTS / (CALIBRATION_K * slot_fraction))
    return min(SAMPLE_QUERY_COUNT, max(affordable_count, required_count))


def _sample_query_items(retriever: Retriever, list_type: str, seed: int, count: int) -> IntArray:
    """Return item indices: learned items uniformly for similar, and all items by count for recommend."""
    if list_type == "recommend":
        return sample_weighted_indices(retriever.get_tables(list_type).get_item_values(None), seed, count)
    return sample_weighted_indices(retriever.counts > 0, seed, count)


def _sample_sessions(model: Model, corpus: Corpus, seed: int, count: int) -> RaggedArray:
    """Return the last items of sampled training sessions, whose scores are flatter than a single item's."""
    session_starts = corpus.offsets[:-1]
    session_stops = corpus.find_session_stops(model.metadata.trained_until)
    session_indices = sample_weighted_indices(session_stops > session_starts, seed, count)
    stops = session_stops[session_indices]
    starts = np.maximum(session_starts[session_indices], stops - MAX_SAMPLE_SESSION_LENGTH)
    corpus_items = RaggedArray(corpus.tokens[expand_ranges(starts, stops)], compute_offsets(stops - starts))
    model_indices = find_indices(corpus.vocabulary["item"], model.retriever.item_table["item"])
    model_items = Queries(corpus_items).remap_items(model_indices).items
    return model_items.take_rows(np.flatnonzero(model_items.lengths))


def _calibrate_scales(
    model: Model, list_type: str, relative_lengths: FloatArray, slot_fraction: float, seed: int
) -> FloatArray:
    """Return a scale of at most 1 for each inferred vector, so that they fill at most slot_fraction.

    An inferred vector is near the centroid of the items with the same content, so at full length it would be
    a top neighbour of all of them.
    """
    retriever = Retriever(model)  # A temporary one, so that its tables are released on return.
    learned_count = retriever.learned_count
    space = retriever.get_space(list_type)
    query_count = _compute_query_count(model, slot_fraction)
    query_indices = _sample_query_items(retriever, list_type, seed, query_count)
    query_vectors = space.queries[query_indices]
    if list_type == "recommend":
        query_vectors = normalize_rows(query_vectors)

    bias = retriever.get_tables(list_type).get_popularity_bias(model.rankers[list_type].vectors.base)
    _, learned_scores = find_top_k(
        query_vectors,
        space.keys[:learned_count],
        CALIBRATION_K,
        bias=bias[:learned_count] - bias[-1],  # Relative to the bias of an inferred item.
        adjustments=build_self_exclusions(np.where(query_indices < learned_count, query_indices, -1)),
    )
    inferred_keys = space.keys[learned_count:] * relative_lengths[:, None]
    inferred_indices, inferred_scores = find_top_k(
        query_vectors,
        inferred_keys,
        min(CALIBRATION_K, len(inferred_keys)),
        adjustments=build_self_exclusions(query_indices - learned_count),
    )
    max_factors = 1 / np.maximum(relative_lengths[inferred_indices], _MIN_CONFIDENCE)

    def is_overexposed(factor: float) -> bool:
        scaled_scores = -np.sort(-inferred_scores * np.minimum(factor, max_factors), axis=1)
        slot_count = np.count_nonzero(_compute_margins(scaled_scores, learned_scores) > 0)
        return bool(slot_count > slot_fraction * learned_scores.size)

    factors = np.geomspace(*_LENGTH_FACTOR_GRID)
    first_overexposed = bisect_left(factors, True, key=is_overexposed)
    factor = factors[max(first_overexposed - 1, 0)]
    scales: FloatArray = np.minimum(1, factor * relative_lengths).astype(np.float32)
    return scales


def _calibrate_ranker(
    model: Model,
    list_type: str,
    queries: Queries,
    content_weights: dict[str, float],
    slot_fraction: float,
    thread_count: int,
) -> RankerSet:
    """Return the rankers with a scorer under which inferred items fill at most slot_fraction of the slots.

    A deployed ranker whose scores are not probabilities is returned unchanged.
    """
    rankers = model.rankers[list_type]
    ranker = rankers.deployed
    if ranker.coverage is None:
        return rankers
    similarity_weights = tuple(
        (content_type, weight * (SIMILARITY_WEIGHT + max(ranker.weights.get(content_type, 0), 0)))
        for content_type, weight in content_weights.items()
    )
    score_name = str(ranker.base.score or rankers.vectors.base.score)
    scorer = NewItemScorerConfig(vectors=score_name, content_weights=similarity_weights)

    retriever = Retriever(model)  # A temporary one, so that its tables are released on return.
    tables = retriever.get_tables(list_type)
    if ranker.is_basket:
        queries = queries.to_baskets()
    is_learned = np.arange(len(tables)) < retriever.learned_count
    _, learned_scores = rank_items(
        tables, ranker, queries, CALIBRATION_K, exclude_seen=True, allowed=is_learned, threads=thread_count
    )

    def score_batch(start: int, stop: int) -> TopK:
        batch = QueryBatch(tables, ranker.base, queries.take_queries(np.arange(start, stop)))
        return score_new_items(batch, scorer, CALIBRATION_K, True, None)

    _, inferred_scores = concatenate_queries(
        map_batches(score_batch, len(queries), RANKING_BATCH_SIZE, thread_count)
    )

    with np.errstate(divide="ignore", invalid="ignore"):
        log_margins = _compute_margins(np.log(inferred_scores), np.log(learned_scores.clip(0)))
        log_margins = np.nan_to_num(log_margins, nan=-np.inf)
    log_factor = -np.quantile(log_margins, 1 - slot_fraction, method="lower")
    factor = float(np.exp(np.clip(log_factor, _MIN_LOG_SCORE_FACTOR, np.log(MAX_SCORE_FACTOR))))
    deployed = ranker.model_copy(update={"new_items": scorer.model_copy(update={"factor": factor})})
    return rankers.model_copy(update={"deployed": deployed})


def _compute_margins(inferred_scores: FloatArray, learned_scores: FloatArray) -> FloatArray:
    """Return the n-th best inferred score minus the n-th worst learned score, for each query and n.

    The inferred item takes a slot if its margin is positive. Each row of both inputs is descending.
    """
    with np.errstate(invalid="ignore"):
        return inferred_scores - learned_scores[:, ::-1][:, : inferred_scores.shape[1]]
