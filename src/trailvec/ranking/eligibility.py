"""A model's stored eligibility rules, and the masks of the items that its lists may hold."""

from datetime import timedelta
from functools import cached_property

import numpy as np
from pydantic import BaseModel, Field

from trailvec.data.id_map import IdMap
from trailvec.data.ragged import BoolArray, IntArray, make_read_only
from trailvec.errors import DataError
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.filters import Filters, mask_listed_items
from trailvec.ranking.memoization import Cache, memoize
from trailvec.ranking.tables import NamedArrays
from trailvec.settings.retrieval import ActiveWithin

IDLE_SECONDS_ARRAY = "item_idle_seconds"
"""The learned array of seconds from each item's last event to the end of a timed log."""
DISCONTINUED_ARRAY = "item_retired"
"""The learned array that marks discontinued items in a timed log."""
MAX_LOW_SUPPORT_THRESHOLD = 5
"""An item with this many events always has sufficient support as a query."""
_MAX_LOW_SUPPORT_TO_MEAN = 0.1
"""By default, a low-support item has at most this fraction of the mean item's events."""
_MAX_LOW_SUPPORT_EVENT_FRACTION = 0.01
"""By default, all low-support items together have at most this fraction of the events."""
_MAX_CACHED_MASKS = 16
"""Queries choose the rules, so the cache of masks must be bounded."""


class EligibilityRules(BaseModel, frozen=True):
    """The rules that a model applies to every list. The defaults, for a model without rules, exclude nothing.

    Attributes:
        denied: Item ids that are never listed. They are stored in a separate file.
        active_within: Excludes items with no event in this period, or discontinued items if "auto".
        min_events: Excludes items with fewer events. None excludes nothing, and derives the low-support
            threshold from the counts.
    """

    denied: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
    active_within: ActiveWithin = "off"
    min_events: int | None = 0


class ItemEligibility:
    """Combines the stored rules with a query's overrides into cached item masks.

    Args:
        rules: The stored rules.
        id_map: The ids of all items, learned and inferred.
        counts: [item], the number of events.
        arrays: The learned arrays, which cover learned items only.
        unavailable_ids: The items that are out of stock. No query can override their exclusion.
    """

    def __init__(
        self,
        rules: EligibilityRules,
        id_map: IdMap,
        counts: IntArray,
        arrays: NamedArrays,
        unavailable_ids: frozenset[str] = frozenset(),
    ) -> None:
        self.rules = rules
        self.unavailable_ids = unavailable_ids
        self.cache: Cache = {}
        self._id_map = id_map
        self._counts = counts
        self._arrays = arrays

    def mask_eligible_items(self, filters: Filters, apply_automatic_rules: bool) -> BoolArray | None:
        """Return a read-only bool [item] of the eligible items, or None if all are eligible.

        Args:
            filters: The query's overrides of the stored rules.
            apply_automatic_rules: Whether a stored `active_within` of "auto" applies.
        """
        active_within = filters.active_within or self.rules.active_within
        is_automatic = filters.active_within is None and active_within == "auto"
        # A caller who supplies `allowed` knows better than the log which items are available.
        if is_automatic and (not apply_automatic_rules or filters.allowed is not None):
            active_within = "off"
        if len(self.cache) > _MAX_CACHED_MASKS:
            self.cache = {}
        return self._build_mask(
            active_within, self._get_min_events(filters) or 0, bool(filters.stored_denied)
        )

    @memoize
    def get_excluded_indices(self, apply_automatic_rules: bool) -> IntArray:
        """Return the items that are not eligible for a query with no filters."""
        mask = self.mask_eligible_items(Filters(), apply_automatic_rules)
        return np.empty(0, np.int64) if mask is None else np.flatnonzero(~mask)

    def get_low_support_threshold(self, filters: Filters, ranker: RankerConfig | None = None) -> int:
        """Return the event count that a learned item needs for `ranker` to rank it as a query.

        Args:
            filters: The query's overrides of the stored rules.
            ranker: By default, one that leaves rare items to the fallback.
        """
        min_events = self._get_min_events(filters)
        if ranker and ranker.ranks_rare_items and (min_events is None or ranker.relation):
            return 0
        if min_events is None:
            return self._default_low_support_threshold
        return min(min_events, MAX_LOW_SUPPORT_THRESHOLD)

    def mask_inactive_items(self, active_within: timedelta | str) -> BoolArray:
        """Return bool [item], the inactive items. Inferred items are assumed to be new, and so active.

        Args:
            active_within: The maximum time since an item's last event, "auto" or "off".

        Raises:
            DataError: If `active_within` is a duration and the model has no event times.
        """
        is_inactive = np.zeros(len(self._id_map), bool)
        if isinstance(active_within, timedelta):
            if IDLE_SECONDS_ARRAY not in self._arrays:
                raise DataError(
                    "active_within needs the time of each item's last event, and this model has none. "
                    "Train it on a log with times, or omit active_within."
                )
            idle_seconds = self._arrays[IDLE_SECONDS_ARRAY]
            is_inactive[: len(idle_seconds)] = idle_seconds > active_within.total_seconds()
        elif active_within == "auto" and DISCONTINUED_ARRAY in self._arrays:
            is_discontinued = self._arrays[DISCONTINUED_ARRAY]
            is_inactive[: len(is_discontinued)] = is_discontinued
        return is_inactive

    def _get_min_events(self, filters: Filters) -> int | None:
        return self.rules.min_events if filters.min_events is None else filters.min_events

    @cached_property
    def _default_low_support_threshold(self) -> int:
        """A threshold relative to the log: in a sparse one, a few events are typical and beat a fallback."""
        limit = MAX_LOW_SUPPORT_THRESHOLD
        counts = self._counts[self._counts > 0]
        events_by_count = np.bincount(np.minimum(counts, limit), counts, limit)[:limit]
        has_few_events = events_by_count.cumsum() <= _MAX_LOW_SUPPORT_EVENT_FRACTION * counts.sum()
        is_far_below_mean = np.arange(limit) <= _MAX_LOW_SUPPORT_TO_MEAN * counts.mean()
        return int(np.count_nonzero(has_few_events & is_far_below_mean))

    @memoize
    def _build_mask(
        self, active_within: timedelta | str, min_events: int, apply_denied: bool
    ) -> BoolArray | None:
        mask = ~self.mask_inactive_items(active_within) & (self._counts >= min_events)
        if apply_denied and self.rules.denied:
            mask &= ~mask_listed_items(self.rules.denied, self._id_map)
        if self.unavailable_ids:
            mask &= self._available_mask
        return None if mask.all() else make_read_only(mask)

    @cached_property
    def _available_mask(self) -> BoolArray:
        return ~mask_listed_items(self.unavailable_ids, self._id_map)
