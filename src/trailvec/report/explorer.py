"""The data of the report's item explorer and map, limited to a size that a browser can load."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import orjson

from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_memory
from trailvec.data.queries import Queries
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, find_indices
from trailvec.model import Model
from trailvec.model.evidence import lookup_pair_evidence
from trailvec.model.results import RESULT_SOURCES
from trailvec.model.retriever import Retriever
from trailvec.ranking.relations import RELATIONS
from trailvec.report.context import ComparisonContext
from trailvec.report.item_map import build_colour_groupings, project_to_2d
from trailvec.report.pair_counts import MAX_PAIR_SESSIONS, count_pair_sessions

LIST_LENGTH = 10
MAX_EXPLORER_ITEMS = 4000
MAX_RUN_EXPLORER_ITEMS = 1000
"""The limit in the report that every run stores. With more, its three lists would take a fifth of a run."""
MIN_EXPLORER_ITEMS = 200
MAX_INFERRED_ITEMS = 200
MAX_SCORED_PAIRS = 80_000_000
"""Each item is scored against the whole catalogue, so a larger catalogue gets fewer items."""
MAX_EXPLORER_BYTES = 4_500_000
MAX_TEXT_LENGTH = 100


class ExplorerData(NamedTuple):
    """What the explorer's template needs.

    Attributes:
        json: The data that explorer.js reads. It is safe inside a script element.
        item_count: The number of items that can be looked up.
        list_names: The lists that each item has: "similar", any relations, and "other" in a comparison.
        has_map: Whether the items have 2-D coordinates.
    """

    json: str
    item_count: int
    list_names: list[str]
    has_map: bool


class _NeighbourLists(NamedTuple):
    """Arrays of shape [item_count, LIST_LENGTH]. An empty slot has index -1, and unknown evidence is NaN."""

    indices: IntArray
    is_fallback: IntArray
    together: FloatArray
    lift: FloatArray
    similarity: FloatArray


def build_explorer_data(
    model: Model,
    comparison: ComparisonContext | None = None,
    sessions: Corpus | None = None,
    max_items: int = MAX_EXPLORER_ITEMS,
) -> ExplorerData:
    """Return the lists of up to `max_items` most popular items and of new ones. See `write_report`."""
    # A shallow copy has its own retriever, so the search tables are freed on return.
    model = replace(model)
    other_model = replace(comparison.other) if comparison else None
    item_indices = _select_items(model.retriever, max_items)
    relations = (None,) if comparison and comparison.is_external else (None, *RELATIONS)
    lists = {relation or "similar": _rank_neighbours(model, item_indices, relation) for relation in relations}
    if sessions is not None:
        _fill_missing_counts(model, sessions, item_indices, list(lists.values()))
    points = None
    if _has_vectors(model):
        points = project_to_2d(model.retriever.get_space("similar").keys[item_indices])

    while True:
        payload = serialize_for_script(_build_payload(model, item_indices, lists, points, other_model))
        if len(payload) <= MAX_EXPLORER_BYTES:
            break
        item_indices = item_indices[: len(item_indices) * 2 // 3]
    list_names = [*lists, "other"] if other_model else list(lists)
    return ExplorerData(payload.decode(), len(item_indices), list_names, has_map=points is not None)


def serialize_for_script(value: Any) -> bytes:
    """Return value, which may hold NumPy arrays, as JSON that cannot close a script element."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).replace(b"<", rb"\u003c")


def _select_items(retriever: Retriever, max_items: int) -> IntArray:
    """Return the indices of the most frequent learned items, followed by the first inferred items."""
    item_count, learned_count = len(retriever.id_map), retriever.learned_count
    affordable_count = max(MAX_SCORED_PAIRS // item_count, MIN_EXPLORER_ITEMS)
    learned_indices = np.arange(min(learned_count, max_items, affordable_count))
    inferred_indices = np.arange(learned_count, min(item_count, learned_count + MAX_INFERRED_ITEMS))
    return np.append(learned_indices, inferred_indices)


def _has_vectors(model: Model) -> bool:
    """Return False for an external table of neighbours, whose vectors are all zero."""
    return bool(model.input_vectors[:MAX_EXPLORER_ITEMS].any())


def _rank_neighbours(model: Model, item_indices: IntArray, relation: str | None) -> _NeighbourLists:
    """Return the deployed list of each item, with its evidence. An index of -1 gets an empty list."""
    release_memory()
    retriever = model.retriever
    queries = Queries(RaggedArray.from_singletons(item_indices)).filter_events(item_indices >= 0)
    ranker = retriever.get_ranker("similar", relation=relation)
    neighbours, _, sources = retriever.rank_queries("similar", queries, LIST_LENGTH, ranker=ranker)
    together, lift = lookup_pair_evidence(model, item_indices.repeat(neighbours.shape[1]), neighbours.ravel())
    similarity = np.full(neighbours.shape, np.nan)
    if _has_vectors(model):
        vectors = retriever.get_space("similar", "input").keys
        similarity[:] = np.einsum("qd,qkd->qk", vectors[item_indices], vectors[neighbours])
    return _NeighbourLists(
        indices=neighbours,
        is_fallback=(sources == RESULT_SOURCES.index("fallback")).astype(np.int8),
        together=together.reshape(neighbours.shape),
        lift=lift.reshape(neighbours.shape).round(1),
        similarity=similarity.round(2),
    )


def _fill_missing_counts(
    model: Model, corpus: Corpus, item_indices: IntArray, lists: list[_NeighbourLists]
) -> None:
    """Count in corpus the listed pairs whose `together` is NaN. In a huge one, frequent items come first."""
    neighbours = np.hstack([arrays.indices for arrays in lists])
    together = np.hstack([arrays.together for arrays in lists])
    rows, slots = np.nonzero(np.isnan(together) & (neighbours >= 0))
    if not len(rows):
        return
    corpus_indices = find_indices(model.retriever.item_table["item"], corpus.vocabulary["item"])
    pairs = corpus_indices[np.column_stack([item_indices[rows], neighbours[rows, slots]])]
    has_events = (pairs >= 0).all(axis=1)
    together[rows[~has_events], slots[~has_events]] = 0
    counted = np.flatnonzero(has_events)[: MAX_PAIR_SESSIONS // corpus.session_count]
    together[rows[counted], slots[counted]] = count_pair_sessions(corpus, pairs[counted])
    for arrays, columns in zip(lists, np.hsplit(together, len(lists)), strict=True):
        arrays.together[:] = columns


def _build_payload(
    model: Model,
    item_indices: IntArray,
    lists: dict[str, _NeighbourLists],
    points: FloatArray | None,
    other_model: Model | None,
) -> dict[str, Any]:
    """Return the JSON object for explorer.js, with lists and points truncated to len(item_indices) rows.

    The page numbers items itself: first item_indices, and then the items that appear only in lists.
    """
    retriever = model.retriever
    item_count = len(item_indices)
    lists = {
        name: _NeighbourLists._make(array[:item_count] for array in arrays) for name, arrays in lists.items()
    }
    listed_indices = np.concatenate([arrays.indices.ravel() for arrays in lists.values()])
    page_items = np.append(item_indices, np.setdiff1d(listed_indices[listed_indices >= 0], item_indices))
    # The extra last element maps an empty slot, -1, to itself.
    page_indices = np.full(len(retriever.id_map) + 1, -1)
    page_indices[page_items] = np.arange(len(page_items))
    lists = {name: arrays._replace(indices=page_indices[arrays.indices]) for name, arrays in lists.items()}
    columns = _describe_items(retriever, page_items)
    if other_model:
        lists["other"], extra_columns = _rank_other_model(other_model, retriever, page_items, item_count)
        columns = {name: values + extra_columns[name] for name, values in columns.items()}
    groupings = [
        grouping._replace(groups=list(map(_truncate_text, grouping.groups)))
        for grouping in build_colour_groupings(retriever, item_indices)
    ]
    return columns | {
        "count": item_count,
        "hasCounts": "pairs_items" in model.arrays,
        "lists": {name: arrays._asdict() for name, arrays in lists.items()},
        "points": None if points is None else np.ascontiguousarray(points[:item_count].T, float).round(4),
        "groupings": [grouping._asdict() for grouping in groupings],
    }


def _rank_other_model(
    other_model: Model, retriever: Retriever, page_items: IntArray, item_count: int
) -> tuple[_NeighbourLists, dict[str, list[Any]]]:
    """Return the other model's lists in the page's numbering, and the columns of the items that they add."""
    page_ids = retriever.item_table["item"].take(page_items)
    other_ids = other_model.retriever.item_table["item"]
    query_indices = find_indices(page_ids[:item_count], other_ids).astype(np.int64)
    lists = _rank_neighbours(other_model, query_indices, relation=None)
    page_indices = np.append(find_indices(other_ids, page_ids), -1)
    listed_indices = np.unique(lists.indices[lists.indices >= 0])
    added_indices = listed_indices[page_indices[listed_indices] < 0]
    page_indices[added_indices] = len(page_items) + np.arange(len(added_indices))
    added_columns = _describe_items(other_model.retriever, added_indices)
    return lists._replace(indices=page_indices[lists.indices]), added_columns


def _describe_items(retriever: Retriever, item_indices: IntArray) -> dict[str, list[Any]]:
    """Return the id, label and event count of each item, as columns."""
    item_ids = retriever.item_table["item"].take(item_indices).to_pylist()
    labels = retriever.item_table["label"].take(item_indices).to_pylist()
    return {
        "ids": list(map(_truncate_text, item_ids)),
        "labels": [_truncate_text((label or "").strip()) for label in labels],
        "events": retriever.counts[item_indices].tolist(),
    }


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 1]}…"
