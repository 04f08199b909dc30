"""Errors for unknown items, and their isolation, so that one query of a batch does not fail the others."""

from collections.abc import Callable

import numpy as np

from trailvec.data.ragged import BoolArray, IntArray
from trailvec.errors import UnknownItemError
from trailvec.model.results import Result

type QueryOutcome = list[Result] | UnknownItemError
type BatchFunction[Query] = Callable[[list[Query]], list[list[Result]]]
"""Passes a batch of queries to one call of the model, and returns a list for each."""


def build_unknown_item_error(
    item_ids: list[str], query_indices: IntArray, is_known: BoolArray
) -> UnknownItemError:
    """Return the error for the first unknown item, with a message for each query that has one.

    Args:
        item_ids: The id of each event of all queries.
        query_indices: [event], the index of its query.
        is_known: [event], whether the model can use its item.
    """
    unknown_positions = np.flatnonzero(~is_known)
    failed_queries, first_indices = np.unique(query_indices[unknown_positions], return_index=True)
    messages = [
        f"Unknown item {item_ids[position]!r:.200}: the model learned no vector for it. "
        "Check the id, or set unknown to skip or popular."
        for position in unknown_positions[first_indices].tolist()
    ]
    error = UnknownItemError(messages[0])
    error.query_messages = dict(zip(failed_queries.tolist(), messages, strict=True))
    return error


def isolate_unknown_items[Query](
    rank_queries: BatchFunction[Query], queries: list[Query]
) -> list[QueryOutcome]:
    """Return each query's results, or the error for its unknown item. Other errors propagate.

    Args:
        rank_queries: Ranks a batch. It is called again without the queries that have an unknown item.
        queries: The queries.
    """
    try:
        return [*rank_queries(queries)]
    except UnknownItemError as error:
        messages = error.query_messages
    result_lists = iter(rank_queries([query for index, query in enumerate(queries) if index not in messages]))
    return [
        UnknownItemError(messages[index]) if index in messages else next(result_lists)
        for index in range(len(queries))
    ]
