"""Batches of queries: the sessions, baskets, items or histories that lists are ranked for."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, compute_unique

MISSING_TIME = -(2**62)
MISSING_EVENT_TYPE = -1

type QueryType = Literal["session", "basket", "item", "history"]
"""Events in order, a set of items, one item whose neighbours are requested, or a user's sessions."""
DEFAULT_QUERY_TYPES: tuple[QueryType, ...] = ("session", "basket", "item")
"""The query types that a feature or candidate source applies to by default. Histories have their own."""


@dataclass(frozen=True)
class Queries:
    """A batch of queries. Every field after items is None, or has one element for each of items.values.

    Attributes:
        items: One row of item indices for each query, oldest event first.
        times: Microseconds since 1970 UTC, or MISSING_TIME.
        event_type_codes: Indices into the event type names, or MISSING_EVENT_TYPE.
        session_numbers: In a history, a number that changes where a new session starts.
    """

    items: RaggedArray
    times: IntArray | None = None
    event_type_codes: IntArray | None = None
    session_numbers: IntArray | None = None

    def __len__(self) -> int:
        return len(self.items)

    def take_queries(self, query_indices: IntArray) -> Queries:
        """Return the queries with these indices, in the given order."""
        offsets = self.items.offsets
        positions = RaggedArray.from_ranges(offsets[query_indices], offsets[query_indices + 1])
        return self._select_events(positions.values, positions.offsets)

    def filter_events(self, mask: BoolArray) -> Queries:
        """Return the same queries with only the events where mask is true."""
        return self._select_events(mask, self.items.filter_values(mask).offsets)

    def remap_items(self, new_indices: IntArray) -> Queries:
        """Return the queries with each item i replaced by new_indices[i]. Items mapped to -1 are dropped."""
        items = RaggedArray(new_indices[self.items.values].astype(np.int64), self.items.offsets)
        return replace(self, items=items).filter_events(items.values >= 0)

    def take_last_sessions(self) -> Queries:
        """Return each history's last session. Other queries are returned as they are."""
        if self.session_numbers is None:
            return self
        last_positions = (self.items.offsets[1:] - 1).repeat(self.items.lengths)
        return self.filter_events(self.session_numbers == self.session_numbers[last_positions])

    def to_baskets(self) -> Queries:
        """Return each query's distinct items in index order, without times or event types."""
        pair_keys = compute_unique(self.items.pair_keys)
        offsets = np.searchsorted(pair_keys, np.arange(len(self) + 1) << 32)
        return Queries(RaggedArray(pair_keys & 0xFFFFFFFF, offsets))

    def _select_events(self, selection: IntArray | BoolArray, offsets: IntArray) -> Queries:
        def select_values(values: IntArray | None) -> IntArray | None:
            return None if values is None else values[selection]

        return Queries(
            RaggedArray(self.items.values[selection], offsets),
            select_values(self.times),
            select_values(self.event_type_codes),
            select_values(self.session_numbers),
        )
