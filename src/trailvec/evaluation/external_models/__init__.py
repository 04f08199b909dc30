"""Wraps another system's vectors or neighbour table as a Model, so that it is evaluated like any other."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import IntArray, compute_offsets, find_indices
from trailvec.errors import DataError
from trailvec.evaluation import baselines
from trailvec.evaluation.external_models.readers import ItemVectors, NeighbourTable, read_external_model
from trailvec.evaluation.splits import (
    MAX_SAMPLED_TIMES,
    MIN_EVALUATION_CASES,
    ListType,
    get_list_types,
    sample_period_cases,
)
from trailvec.evaluation.validation import ValidationSet
from trailvec.evaluation.vector_scoring import replace_base_config, tune_decay_and_popularity
from trailvec.model import Model
from trailvec.ranking.config import RankerConfig, RankerSet, build_vector_rankers
from trailvec.settings import Settings
from trailvec.training import build_count_model
from trailvec.training.sequences import NoPairsError

TUNING_FRACTION, MAX_TUNING_QUERIES = 0.1, 3000
"""The newest fraction of the data before the test period, and the queries from it that tune a ranker."""
DEFAULT_SESSION_DECAY = 0.7
"""The decay of external vectors in a session query, if there are too few cases to tune it."""
RANK_OFFSET = 5
"""A table's neighbour at zero-based rank r has the weight 1 / (r + RANK_OFFSET)."""
MAX_TABLE_NEIGHBOURS = 1000
"""A table's neighbours of one item that are candidates."""


def load_external_model(path: Path, corpus: Corpus, since: int, settings: Settings) -> Model:
    """Return the model in a file. How it combines a query's items is tuned on cases before `since`.

    Args:
        path: A file in a format that `read_external_model` supports.
        corpus: The sessions, as `order_for_evaluation` returns them. They supply counts and labels.
        since: The start of the test period, in the unit of `find_split_boundaries`.
        settings: The run's settings.

    Raises:
        DataError: If the file is invalid, or shares no item id with `corpus`.
    """
    content = read_external_model(path, settings)
    list_type, _ = get_list_types(settings)
    if isinstance(content, ItemVectors):
        vocabulary, order = _build_vocabulary(content.items, path, corpus, since)
        vectors = content.vectors[order]
        decay = DEFAULT_SESSION_DECAY if list_type.query_type == "session" else 1
        model = Model(vocabulary, vectors, vectors, build_vector_rankers(decay=decay))
    else:
        item_ids = pc.unique(pa.concat_arrays([content.items, content.neighbours]))
        vocabulary, _ = _build_vocabulary(item_ids, path, corpus, since)
        model = _build_table_model(content, vocabulary, list_type)
    validation = _sample_tuning_cases(model, list_type, corpus, since, settings)
    if validation is None:
        return model
    ranker = model.rankers[list_type.name].deployed
    if isinstance(content, ItemVectors):
        ranker, _ = tune_decay_and_popularity(validation, ranker)
    else:
        ranker = validation.select_best_ranker(_list_table_rankers(ranker))
    return replace(
        model, rankers={**model.rankers, list_type.name: RankerSet(deployed=ranker, vectors=ranker)}
    )


def fit_baselines_before(corpus: Corpus, since: int, settings: Settings) -> Model | None:
    """Return a model with counts and tuned baselines only, or None if too little data precedes `since`.

    Args:
        corpus: The sessions, as `order_for_evaluation` returns them.
        since: The start of the test period, in the unit of `find_split_boundaries`.
        settings: The run's settings.
    """
    try:
        tuning_model = build_count_model(corpus, settings, _find_tuning_start(corpus, since))
        rankers = {}
        for list_type in get_list_types(settings):
            validation = _sample_tuning_cases(tuning_model, list_type, corpus, since, settings)
            if validation is None:
                return None
            rankers[list_type.name] = RankerSet(baselines=baselines.tune_baselines(validation))
        return replace(build_count_model(corpus, settings, since), rankers=rankers)
    except NoPairsError:
        return None


def _build_vocabulary(
    item_ids: pa.Array, path: Path, corpus: Corpus, since: int
) -> tuple[pa.Table, IntArray]:
    """Return the vocabulary of `item_ids` by descending count before `since`, and the order that sorts it."""
    corpus_indices = find_indices(item_ids, corpus.vocabulary["item"])
    is_known = corpus_indices >= 0
    if not is_known.any():
        raise DataError(
            f"No id in {path} (such as {item_ids[:3].to_pylist()}) is an item of the log "
            f"(such as {corpus.vocabulary['item'][:3].to_pylist()})."
        )
    corpus_counts = corpus.count_items_before(corpus.find_session_stops(since))
    counts = np.maximum(corpus_counts[corpus_indices] * is_known, 1)
    order = np.argsort(-counts, kind="stable")
    labels = corpus.vocabulary["label"].take(pa.array(corpus_indices[order], mask=~is_known[order]))
    return pa.table({"item": item_ids.take(order), "count": counts[order], "label": labels}), order


def _build_table_model(table: NeighbourTable, vocabulary: pa.Table, list_type: ListType) -> Model:
    """Return a model that stores `table` as its co-visitation counts. Popular items fill remaining slots."""
    items = find_indices(table.items, vocabulary["item"])
    neighbours = find_indices(table.neighbours, vocabulary["item"])
    order = np.lexsort((table.ranks, items))
    # A repeated pair keeps its best rank.
    _, first_positions = np.unique((items.astype(np.int64) << 32 | neighbours)[order], return_index=True)
    order = order[np.sort(first_positions)]
    offsets = compute_offsets(np.bincount(items[order], minlength=len(vocabulary)))
    ranks = np.arange(len(order)) - offsets[items[order]]
    arrays = {
        "covisits_offsets": offsets,
        "covisits_items": neighbours[order].astype(np.int32),
        "covisits_shares": (1 / (ranks + RANK_OFFSET)).astype(np.float32),
    }
    similar_ranker = RankerConfig(
        name="table",
        base=baselines.TIE_BREAKING_BASE,
        sources={"partners": MAX_TABLE_NEIGHBOURS},
        weights={"covisit": baselines.COUNT_WEIGHT_SCALE},
        coverage=1,
    )
    is_ordered = list_type.query_type == "session"
    sources = {"covisited": baselines.COVISITED_CANDIDATES}
    if is_ordered and not list_type.exclude_seen:
        sources["seen"] = baselines.SEEN_CANDIDATES
    ranker = similar_ranker.model_copy(update={"is_basket": not is_ordered, "sources": sources})
    ranker = replace_base_config(ranker, decay=baselines.COVISITATION_DECAY_GRID[0] if is_ordered else 1)
    rankers = {
        "similar": RankerSet(deployed=similar_ranker, vectors=similar_ranker),
        list_type.name: RankerSet(deployed=ranker, vectors=ranker),
    }
    placeholder_vectors = np.zeros((len(vocabulary), 1), np.float32)
    return Model(vocabulary, placeholder_vectors, placeholder_vectors, rankers, arrays)


def _list_table_rankers(ranker: RankerConfig) -> list[RankerConfig]:
    """Return `ranker` with each decay and repeat weight that the co-visitation baseline tries."""
    decays = (1.0,) if ranker.is_basket else baselines.COVISITATION_DECAY_GRID
    weight_sets = [ranker.weights]
    if "seen" in ranker.sources:
        weight_sets = [
            ranker.weights | {"seen_recently": baselines.COUNT_WEIGHT_SCALE * repeat_weight}
            for repeat_weight in baselines.REPEAT_WEIGHT_GRID
        ]
    return [
        replace_base_config(ranker, decay=decay).model_copy(update={"weights": weights})
        for decay, weights in product(decays, weight_sets)
    ]


def _sample_tuning_cases(
    model: Model, list_type: ListType, corpus: Corpus, since: int, settings: Settings
) -> ValidationSet | None:
    """Return the cases just before `since`, or None if `model` knows too few of them."""
    cases = sample_period_cases(corpus, settings, list_type, _find_tuning_start(corpus, since), since)
    cases = cases.take_first_queries(MAX_TUNING_QUERIES)
    validation = ValidationSet.from_cases(model, list_type, corpus, cases, settings.thread_count)
    return validation if len(validation.cases) >= MIN_EVALUATION_CASES else None


def _find_tuning_start(corpus: Corpus, since: int) -> int:
    if corpus.times is None:
        return int(since * (1 - TUNING_FRACTION))
    times = corpus.times[:: 1 + len(corpus.times) // MAX_SAMPLED_TIMES]
    if times.min() >= since:
        return since
    return int(np.quantile(times[times < since], 1 - TUNING_FRACTION, method="lower"))
