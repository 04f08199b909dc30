"""The results of a batch of queries: a list of lists that also converts to a table."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import numpy as np
import pyarrow as pa
lazy import polars as pl

from trailvec.data.ragged import FloatArray, IntArray, expand_ranges
from trailvec.model.results import RESULT_SOURCES, RankedLists, Result
from trailvec.model.retriever import Retriever

_COLUMNS = ["query", "rank", "item", "score", "source", "label"]


class ListEntries(NamedTuple):
    """The filled slots of ranked lists as table columns, each of the shape [entry_count].

    Attributes:
        query_indices: The index of each entry's query in its batch.
        ranks: Its int32 rank, from 1.
        item_indices: Its item.
        scores: Its float32 score.
        sources: Its source's name.
    """

    query_indices: IntArray
    ranks: IntArray
    item_indices: IntArray
    scores: FloatArray
    sources: pa.Array


def flatten_lists(ranked_lists: RankedLists) -> ListEntries:
    """Return one entry for each filled slot, ordered by query and then by rank.

    Args:
        ranked_lists: The lists of a batch of queries.
    """
    query_indices, slots = np.nonzero(ranked_lists.item_indices >= 0)
    return ListEntries(
        query_indices=query_indices,
        ranks=slots.astype(np.int32) + 1,
        item_indices=ranked_lists.item_indices[query_indices, slots],
        scores=ranked_lists.scores[query_indices, slots],
        sources=pa.array(RESULT_SOURCES).take(ranked_lists.source_codes[query_indices, slots]),
    )


def tabulate_ranked_lists(
    ranked_lists: RankedLists, item_table: pa.Table, query_ids: Sequence[str] | None = None
) -> pa.Table:
    """Return the table of `ResultLists.to_arrow`.

    Args:
        ranked_lists: The lists of a batch of queries.
        item_table: The columns item and label, for every item index.
        query_ids: Each query's item id, or None to identify queries by their index in the batch.
    """
    entries = flatten_lists(ranked_lists)
    queries = entries.query_indices
    if query_ids is not None:
        queries = pa.array(query_ids, pa.string()).take(queries)
    item_ids, labels = (item_table[name].take(entries.item_indices) for name in ("item", "label"))
    return pa.table([queries, entries.ranks, item_ids, entries.scores, entries.sources, labels], _COLUMNS)


def tabulate_results(result_lists: Sequence[Sequence[Result]], retriever: Retriever) -> pa.Table:
    """Return the table of `ResultLists.to_arrow` for results that may hold ids which retriever lacks."""
    results = [result for results in result_lists for result in results]
    lengths = np.array(list(map(len, result_lists)), np.int64)
    item_ids = [result.item for result in results]
    columns = [
        np.arange(len(lengths)).repeat(lengths),
        expand_ranges(np.ones_like(lengths), lengths + 1).astype(np.int32),
        pa.array(item_ids, pa.string()),
        np.array([result.score for result in results], np.float32),
        pa.array([result.source for result in results], pa.string()),
        pa.array(retriever.get_labels(retriever.id_map.lookup_indices(item_ids)), pa.string()),
    ]
    return pa.table(columns, _COLUMNS)


class ResultLists(list[list[Result]]):
    """One list of results for each query. The `to_` methods return the lists as they were ranked.

    Args:
        lists: Each query's results.
        build_table: Returns the same results as the table of `to_arrow`.
    """

    __slots__ = ("_build_table",)

    def __init__(self, lists: list[list[Result]], build_table: Callable[[], pa.Table]) -> None:
        super().__init__(lists)
        self._build_table = build_table

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy as a plain list, which does not carry the model's item table."""
        return list, (list(self),)

    def to_arrow(self) -> pa.Table:
        """Return a row for each result, with the columns query, rank, item, score, source and label.

        `query` is the item id for `similar_batch`, and otherwise the session's index. Ranks start at 1.
        """
        return self._build_table()

    def to_pandas(self) -> Any:
        """Return the table of `to_arrow` as a pandas DataFrame."""
        return self.to_arrow().to_pandas()

    def to_polars(self) -> Any:
        """Return the table of `to_arrow` as a polars DataFrame. It needs polars to be installed."""
        return pl.from_arrow(self.to_arrow())
