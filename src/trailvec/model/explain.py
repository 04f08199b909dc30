"""Explain a pair of items: their vector scores, their co-occurrence and the contexts that they share.

The records are typed dictionaries, because they are also the output of `trailvec explain --json`.
"""

from collections.abc import Iterator
from typing import Literal, TypedDict

import numpy as np
import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.id_map import ItemId, normalize_ids
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray, find_indices
from trailvec.data.session_input import ParsedEvents
from trailvec.model.model import Model
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.tasks import get_tasks

EVENT_BATCH_SIZE = 1 << 21
"""The number of events that are scanned together, which bounds the temporary arrays."""
MAX_SHARED_CONTEXTS = 8
_MIN_EVENT_FRACTION = 1e-12
"""Prevents a division by zero for an item with no events."""


class ExplainedItem(TypedDict):
    """One item of the pair. `events` is its training event count."""

    item: str
    label: str | None
    events: int
    source: Literal["learned", "inferred"]


class StoredScore(TypedDict):
    """The name of the vector score by which the model ranks neighbours, and its value for the pair."""

    score: str | None
    value: float


class Cooccurrence(TypedDict):
    """The pair's session counts.

    Attributes:
        sessions: All sessions.
        with_first: The sessions that hold the first item.
        with_second: The sessions that hold the second item.
        with_both: The sessions that hold both.
        by_chance: The expected value of with_both if the items were independent.
        lift: with_both over by_chance, or None if by_chance is 0.
    """

    sessions: int
    with_first: int
    with_second: int
    with_both: int
    by_chance: float
    lift: float | None


class SharedContext(TypedDict):
    """An item that occurs near both. `events_near` counts its events near each, and is None if predicted."""

    item: str
    label: str | None
    events_near: list[int] | None


class Explanation(TypedDict):
    """The result of `explain`.

    Attributes:
        items: The two items.
        scores: Their input cosine, context cosine and input-context product, by score name.
        similar: The score by which the model's vectors rank neighbours.
        together: Their session counts, or None without sessions.
        shared_contexts: Up to MAX_SHARED_CONTEXTS items that occur near both, strongest first.
    """

    items: list[ExplainedItem]
    scores: dict[str, float]
    similar: StoredScore
    together: Cooccurrence | None
    shared_contexts: list[SharedContext]


def explain(model: Model, first: ItemId, second: ItemId, sessions: Corpus | None = None) -> Explanation:
    """Return the scores of a pair of items, and the evidence for them.

    Args:
        model: The model.
        first: The id of a learned or inferred item.
        second: The id of another.
        sessions: The training sessions, in which the evidence is counted. Without them, there are no counts,
            and the shared contexts are predicted from the vectors.

    Raises:
        UnknownItemError: The model has no vector for one of the ids.
    """
    retriever = model.retriever
    item_ids = normalize_ids([first, second], "items")
    queries, _ = retriever.encode_queries(ParsedEvents(item_ids, np.array([0, 2])), "attributes", "error")
    item_indices = queries.items.values
    input_vectors = _gather_vectors(model, "input_vectors", item_indices)
    context_vectors = _gather_vectors(model, "context_vectors", item_indices)
    space = retriever.get_space("similar")

    if sessions is None:
        cooccurrence = None
        shared_contexts = _predict_shared_contexts(model, input_vectors, item_indices)
    else:
        cooccurrence, shared_contexts = _count_evidence(model, sessions, item_ids)
    event_counts = retriever.counts[item_indices].tolist()
    return Explanation(
        items=[
            ExplainedItem(item=item_id, label=label, events=count, source="learned" if count else "inferred")
            for item_id, label, count in zip(item_ids, model.labels(item_ids), event_counts, strict=True)
        ],
        scores={
            "input": float(normalize_rows(input_vectors).prod(axis=0).sum()),
            "context": float(normalize_rows(context_vectors).prod(axis=0).sum()),
            "input-context": float(input_vectors[0] @ context_vectors[1]),
        },
        similar=StoredScore(
            score=model.rankers["similar"].vectors.base.score,
            value=float(space.queries[item_indices[0]] @ space.keys[item_indices[1]]),
        ),
        together=cooccurrence,
        shared_contexts=shared_contexts,
    )


def _gather_vectors(model: Model, table_name: str, item_indices: IntArray) -> FloatArray:
    """Return the learned or inferred rows of the named table, [len(item_indices), dim]."""
    learned_count = len(model.vocabulary)
    rows = []
    for item_index in item_indices:
        if item_index < learned_count:
            row = getattr(model, table_name)[item_index]
        else:
            row = getattr(model.inferred, table_name)[item_index - learned_count]
        rows.append(np.asarray(row))
    return np.stack(rows)


def _predict_shared_contexts(
    model: Model, input_vectors: FloatArray, item_indices: IntArray
) -> list[SharedContext]:
    """Return the other items whose lower input-context product with the pair is highest."""
    scores = (np.asarray(model.context_vectors) @ input_vectors.T).min(axis=1)
    scores[item_indices[item_indices < len(scores)]] = -np.inf
    return _build_shared_contexts(model, model.vocabulary["item"], _select_top_indices(scores, -np.inf), None)


def _count_evidence(
    model: Model, corpus: Corpus, item_ids: list[str]
) -> tuple[Cooccurrence, list[SharedContext]]:
    """Return the pair's session counts and shared contexts, from one pass over the corpus."""
    task = get_tasks().get(model.metadata.task or "")
    radius = model.metadata.settings.get("radius") if task and task.is_ordered else None
    pair_indices = find_indices(pa.array(item_ids), corpus.vocabulary["item"])
    event_fractions = corpus.vocabulary["count"].to_numpy() / len(corpus.tokens)
    second_fraction = event_fractions[pair_indices[1]] if pair_indices[1] >= 0 else 0.0

    nearby_counts = np.zeros((2, len(event_fractions)), np.int64)
    session_counts = [0, 0]
    joint_count = 0
    expected_count = 0.0
    for batch in _iter_session_batches(corpus):
        occurrences = []
        for side, item_index in enumerate(pair_indices):
            positions = np.flatnonzero(batch.values == item_index)
            session_indices = np.searchsorted(batch.offsets, positions, side="right") - 1
            distinct_sessions, occurrence_counts = np.unique(session_indices, return_counts=True)
            occurrences.append((distinct_sessions, occurrence_counts))
            session_counts[side] += len(distinct_sessions)
            is_nearby = _mask_nearby_events(batch, positions, session_indices, radius)
            nearby_counts[side] += np.bincount(batch.values[is_nearby], minlength=len(event_fractions))
        (first_sessions, first_occurrence_counts), (second_sessions, _) = occurrences
        joint_count += len(np.intersect1d(first_sessions, second_sessions, assume_unique=True))
        # A long session is more likely to hold any item, so the expectation uses each session's length.
        other_event_counts = batch.lengths[first_sessions] - first_occurrence_counts
        expected_count += float((1 - (1 - second_fraction) ** other_event_counts).sum())

    cooccurrence = Cooccurrence(
        sessions=corpus.session_count,
        with_first=session_counts[0],
        with_second=session_counts[1],
        with_both=joint_count,
        by_chance=expected_count,
        lift=joint_count / expected_count if expected_count else None,
    )
    nearby_counts[:, pair_indices[pair_indices >= 0]] = 0
    context_indices = _select_top_indices(_score_contexts(nearby_counts, event_fractions), 0)
    shared_contexts = _build_shared_contexts(model, corpus.vocabulary["item"], context_indices, nearby_counts)
    return cooccurrence, shared_contexts


def _iter_session_batches(corpus: Corpus) -> Iterator[RaggedArray]:
    """Yield the item indices of consecutive sessions, about EVENT_BATCH_SIZE events at a time."""
    event_offsets = np.arange(0, len(corpus.tokens), EVENT_BATCH_SIZE)
    starts = np.unique(np.searchsorted(corpus.offsets, event_offsets))
    for start, stop in zip(starts, [*starts[1:], corpus.session_count], strict=True):
        offsets = corpus.offsets[start : stop + 1]
        yield RaggedArray(corpus.tokens[offsets[0] : offsets[-1]], offsets - offsets[0])


def _mask_nearby_events(
    batch: RaggedArray, positions: IntArray, session_indices: IntArray, radius: int | None
) -> BoolArray:
    """Return the mask of the events within radius of one of the positions. None covers the whole session."""
    starts = batch.offsets[session_indices]
    stops = batch.offsets[session_indices + 1]
    if radius is not None:
        starts = np.maximum(starts, positions - radius)
        stops = np.minimum(stops, positions + radius + 1)
    length = len(batch.values) + 1
    open_window_counts = np.cumsum(
        np.bincount(starts, minlength=length) - np.bincount(stops, minlength=length)
    )
    return open_window_counts[:-1] > 0


def _score_contexts(nearby_counts: IntArray, event_fractions: FloatArray) -> FloatArray:
    """Return each item's fraction of nearby events times its positive log lift, for the weaker side."""
    nearby_fractions = nearby_counts / np.maximum(nearby_counts.sum(axis=1, keepdims=True), 1)
    lifts = nearby_fractions / np.maximum(event_fractions, _MIN_EVENT_FRACTION)
    scores: FloatArray = (nearby_fractions * np.log(np.maximum(lifts, 1))).min(axis=0)
    return scores


def _select_top_indices(scores: FloatArray, threshold: float) -> IntArray:
    """Return the indices of up to MAX_SHARED_CONTEXTS highest scores above the threshold."""
    indices = np.flatnonzero(scores > threshold)
    return indices[np.argsort(-scores[indices], kind="stable")[:MAX_SHARED_CONTEXTS]]


def _build_shared_contexts(
    model: Model, id_column: pa.ChunkedArray, indices: IntArray, nearby_counts: IntArray | None
) -> list[SharedContext]:
    """Return a record for each index into id_column. nearby_counts has the shape [2, len(id_column)]."""
    item_ids = [id_column[index].as_py() for index in indices]
    contexts = []
    for item_id, label, index in zip(item_ids, model.labels(item_ids), indices, strict=True):
        events_near = None if nearby_counts is None else nearby_counts[:, index].tolist()
        contexts.append(SharedContext(item=item_id, label=label, events_near=events_near))
    return contexts
