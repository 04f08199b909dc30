"""Parse a query's filters, and compute the mask of the items that each query may return."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any, Unpack

import numpy as np

from trailvec.data.id_map import IdMap, ItemId, normalize_ids
from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, IntArray
from trailvec.errors import DataError
from trailvec.ranking.attributes import Attribute, AttributeTable
from trailvec.ranking.conditions import (
    AttributeCondition,
    parse_amounts,
    parse_boosts,
    parse_number,
    parse_where,
)
from trailvec.ranking.filter_options import FILTER_SPECS, AmountsInput, FilterOptions
from trailvec.ranking.postprocessing import Postprocessor
from trailvec.settings.retrieval import parse_active_within

_WITHIN_EPSILON = 1e-9
"""Added to a relative tolerance, so that 1.3 is within 30% of 1 despite floating-point rounding."""


@dataclass(init=False)
class Filters:
    """The validated form of `FilterOptions`, which describes each filter. All apply before the top k.

    Attributes:
        allowed: The normalized ids. They are a list, because an export filters many batches and an iterator
            can be read only once.
        denied: The normalized ids.
        conditions: The conditions of `where`.
        same: An attribute's name.
        different: An attribute's name.
        within_tolerances: The relative tolerance of each attribute in `within`.
        active_within: A duration, "auto" or "off". None applies the stored rule.
        min_events: An event count. None applies the stored rule.
        stored_denied: Whether the model's denied ids are excluded.
        offset: The number of leading results that are skipped.
        postprocessor: Applies `cap`, `boost` and `min_score`. None if the query has none of them.
    """

    allowed: list[str] | None
    denied: list[str] | None
    conditions: list[AttributeCondition]
    same: str | None
    different: str | None
    within_tolerances: dict[str, float]
    active_within: timedelta | str | None
    min_events: int | None
    stored_denied: bool
    offset: int
    postprocessor: Postprocessor | None

    def __init__(self, **options: Unpack[FilterOptions]) -> None:
        """Validate the filters.

        Args:
            **options: See `FilterOptions`.

        Raises:
            TypeError: A keyword is not the name of a filter.
            DataError: A value is invalid.
        """
        for name in options:
            if name not in FILTER_SPECS:
                raise TypeError(
                    f"Unexpected keyword argument {name!r}. The filters are: {', '.join(FILTER_SPECS)}."
                )
        allowed = options.get("allowed")
        self.allowed = None if allowed is None else normalize_ids(allowed, "allowed")
        denied = options.get("denied")
        self.denied = None if denied is None else normalize_ids(denied, "denied")
        where = options.get("where")
        self.conditions = [] if where is None else parse_where(where)
        self.same = options.get("same")
        self.different = options.get("different")
        within = options.get("within")
        self.within_tolerances = {} if within is None else _parse_tolerances(within)
        active_within = options.get("active_within")
        self.active_within = None if active_within is None else parse_active_within(active_within)
        min_events = options.get("min_events")
        self.min_events = None if min_events is None else validate_integer(min_events, "min_events", 0)
        self.stored_denied = options.get("stored_denied", True)
        offset = options.get("offset")
        self.offset = 0 if offset is None else validate_integer(offset, "offset", 0)
        self.postprocessor = _build_postprocessor(options)

    def without_offset(self) -> Filters:
        """Return a copy whose lists start at the first result."""
        filters = copy(self)
        filters.offset = 0
        return filters

    @property
    def needs_anchor_item(self) -> bool:
        """Whether a filter compares results with the query's items."""
        return self.same is not None or self.different is not None or bool(self.within_tolerances)

    def group_queries_by_mask(
        self,
        queries: Queries,
        id_map: IdMap,
        attributes: AttributeTable,
        eligible_mask: BoolArray | None,
    ) -> Iterator[tuple[IntArray, BoolArray | None]]:
        """Yield the indices of each group of queries that may return the same items, with those items' mask.

        Args:
            queries: The known items of each query. `different` compares with all of them, or with a history's
                last session. `same` and `within` compare with the last one.
            id_map: The model's item ids.
            attributes: The catalogue's attributes.
            eligible_mask: The items that the stored rules permit, [item_count]. Here and in the result, None
                permits every item.
        """
        shared_mask = eligible_mask
        if self.allowed is not None:
            shared_mask = combine_masks(shared_mask, mask_listed_items(self.allowed, id_map))
        if self.denied is not None:
            shared_mask = combine_masks(shared_mask, ~mask_listed_items(self.denied, id_map))
        for condition in self.conditions:
            shared_mask = combine_masks(shared_mask, condition.mask_items(attributes))
        if not self.needs_anchor_item:
            yield np.arange(len(queries)), shared_mask
            return

        anchor_attributes = [
            attributes[name] for name in (self.same, *self.within_tolerances) if name is not None
        ]
        different_attribute = None if self.different is None else attributes[self.different]
        groups: dict[tuple[object, frozenset[int]], tuple[int, list[int]]] = {}
        carts = queries.take_last_sessions().items
        for query_index, (start, stop) in enumerate(pairwise(carts.offsets.tolist())):
            cart = carts.values[start:stop].tolist()
            anchor_index = cart[-1] if cart else -1
            anchor_values = tuple(
                _collect_codes(attribute, [anchor_index]) for attribute in anchor_attributes
            )
            excluded_codes = _collect_codes(different_attribute, cart) if different_attribute else frozenset()
            groups.setdefault((anchor_values, excluded_codes), (anchor_index, []))[1].append(query_index)
        for (_, excluded_codes), (anchor_index, query_indices) in groups.items():
            mask = self._mask_by_anchor(anchor_index, attributes, shared_mask)
            if different_attribute:
                mask = combine_masks(mask, ~different_attribute.mask_items_with_codes(excluded_codes))
            yield np.array(query_indices), mask

    def _mask_by_anchor(
        self, anchor_index: int, attributes: AttributeTable, mask: BoolArray | None
    ) -> BoolArray | None:
        """Return mask, restricted by `same` and `within` for one anchor item, or for none if it is -1."""
        if self.same is not None:
            mask = combine_masks(mask, _mask_shared_values(attributes[self.same], anchor_index))
        for name, tolerance in self.within_tolerances.items():
            mask = combine_masks(mask, _mask_close_values(attributes[name], anchor_index, tolerance))
        return mask


def validate_integer(value: Any, name: str, minimum: int = 1) -> int:
    """Return value as an int.

    Args:
        value: A caller's argument.
        name: The parameter's name, for the error message.
        minimum: The smallest valid value.

    Raises:
        DataError: The value is not an integer, or is less than minimum. A bool is not an integer here.
    """
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise DataError(f"{name} cannot be {value!r:.80}: give an integer of {minimum} or more.")
    return int(value)


def mask_listed_items(items: Iterable[ItemId], id_map: IdMap) -> BoolArray:
    """Return a mask, [item_count], of the listed items.

    Args:
        items: Item ids. Unknown ones are ignored.
        id_map: The model's item ids.
    """
    # The extra last element receives the index -1 of unknown ids.
    mask = np.zeros(len(id_map) + 1, bool)
    mask[id_map.lookup_indices(list(map(str, items)))] = True
    return mask[:-1]


def combine_masks(mask: BoolArray | None, other_mask: BoolArray) -> BoolArray:
    """Return the intersection of two item masks.

    Args:
        mask: A mask, or None for all items.
        other_mask: A mask of the same shape.
    """
    return other_mask if mask is None else mask & other_mask


def _parse_tolerances(within: AmountsInput) -> dict[str, float]:
    tolerances = parse_amounts(within, "within")
    if any(tolerance < 0 for tolerance in tolerances.values()):
        raise DataError("within takes a fraction of 0 or more, such as 0.3 or 30%.")
    return tolerances


def _parse_caps(cap: AmountsInput) -> dict[str, int]:
    return {
        name: validate_integer(int(amount) if amount.is_integer() else amount, "cap")
        for name, amount in parse_amounts(cap, "cap").items()
    }


def _build_postprocessor(options: FilterOptions) -> Postprocessor | None:
    cap, boost, min_score = options.get("cap"), options.get("boost"), options.get("min_score")
    if cap is None and boost is None and min_score is None:
        return None
    return Postprocessor(
        {} if cap is None else _parse_caps(cap),
        [] if boost is None else parse_boosts(boost),
        None if min_score is None else parse_number(min_score, "min_score"),
    )


def _collect_codes(attribute: Attribute, item_indices: list[int]) -> frozenset[int]:
    return frozenset(code for index in item_indices for code in attribute.get_item_codes(index).tolist())


def _mask_shared_values(attribute: Attribute, anchor_index: int) -> BoolArray:
    """Return the mask of the items that share a value of the attribute with the anchor item."""
    return attribute.mask_items_with_codes(attribute.get_item_codes(anchor_index))


def _mask_close_values(attribute: Attribute, anchor_index: int, tolerance: float) -> BoolArray:
    """Return the mask of the items with a value within a relative tolerance of one of the anchor item's."""
    values = attribute.require_numeric_values()
    anchor_values = values[attribute.get_item_codes(anchor_index), None]
    is_close = np.abs(values - anchor_values) <= (tolerance + _WITHIN_EPSILON) * np.abs(anchor_values)
    return attribute.mask_items_with_codes(np.flatnonzero(is_close.any(axis=0)))
