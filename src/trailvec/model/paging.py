"""Pages of ranked lists: consecutive pages neither repeat nor skip an item."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trailvec.model.results import RankedLists
from trailvec.ranking.filters import Filters, validate_integer

type TopKFunction = Callable[[int, Filters, bool], RankedLists]
"""Takes k, filters without an offset and whether search is exact, and returns each list's first k slots."""


def rank_page(rank_top_k: TopKFunction, k: int, filters: Filters, exact: bool) -> RankedLists:
    """Return the k slots of each list that follow its first `filters.offset`.

    An approximate search finds more items at a greater depth, so its results for different depths do not
    form one order. The order that is paged is then the approximate first page, followed by all other items
    in their exact order.

    Args:
        rank_top_k: Returns the first slots of each list.
        k: The page size.
        filters: The filters, with the offset of the page.
        exact: False if the first page comes from an approximate index.
    """
    if not filters.offset:
        return rank_top_k(k, filters, exact)
    page = slice(filters.offset, filters.offset + validate_k(k))
    filters = filters.without_offset()
    ranked_lists = rank_top_k(page.stop, filters, True)
    if not exact:
        ranked_lists = _prepend_first_page(rank_top_k(k, filters, False), ranked_lists)
    item_indices, scores, source_codes = ranked_lists
    return RankedLists(item_indices[:, page], scores[:, page], source_codes[:, page])


def _prepend_first_page(first_page: RankedLists, exact_lists: RankedLists) -> RankedLists:
    """Return each first page, followed by the items of the exact list that it lacks."""
    item_indices = np.hstack([first_page.item_indices, exact_lists.item_indices])
    scores = np.hstack([first_page.scores, exact_lists.scores])
    source_codes = np.hstack([first_page.source_codes, exact_lists.source_codes])
    page_size = first_page.item_indices.shape[1]
    is_empty = item_indices < 0
    for query, row in enumerate(item_indices):
        is_empty[query, page_size:] |= np.isin(row[page_size:], row[:page_size])
    item_indices[is_empty] = -1
    scores[is_empty] = -np.inf
    order = np.arange(len(item_indices))[:, None], is_empty.argsort(axis=1, kind="stable")
    return RankedLists(item_indices[order], scores[order], source_codes[order])


def validate_k(k: Any) -> int:
    """Return k as an int, or raise a DataError unless it is a positive integer.

    Args:
        k: A caller's number of results.
    """
    return validate_integer(k, "k")
