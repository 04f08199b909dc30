"""Boosts, a minimum score and caps. Each gives the result of applying it to a ranking of all items."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, FloatArray, IntArray
from trailvec.errors import DataError
from trailvec.ranking.attributes import AttributeTable, ItemCodes
from trailvec.ranking.conditions import AttributeCondition
from trailvec.ranking.search.top_k import TopK, concatenate_slots, create_empty_top_k, sort_top_k

type RankFunction = Callable[[Queries, int, BoolArray | None], TopK]
"""Takes queries, k and a mask of allowed items, and returns the k best. The mask changes no score."""
type _Cap = tuple[ItemCodes, int]
"""Codes of items, and the maximum number of listed items that share one."""

MAX_BOOST_FACTORS = 32
"""Each distinct factor costs one ranking pass."""
_MIN_BOOST, _MAX_BOOST = 1e-12, 1e12
"""Bounds on a product of factors, which keep boosted scores within float32."""
_CAP_DEPTH_FACTOR = 4
"""Under a cap, each ranking pass requests this many times k items."""


@dataclass(frozen=True)
class Postprocessor:
    """The options of a query that change scores or truncate lists.

    Attributes:
        caps: For each attribute name, the maximum number of listed items that share a value.
        boosts: Conditions, each with the factor for the scores of the items that meet it.
        min_score: Items with a lower score after boosting are removed.
    """

    caps: dict[str, int]
    boosts: list[tuple[AttributeCondition, float]]
    min_score: float | None

    def wrap_ranker(
        self, rank: RankFunction, attributes: AttributeTable, products: ItemCodes | None = None
    ) -> RankFunction:
        """Return `rank` followed by the boosts, the minimum score and the caps, in that order.

        Args:
            rank: The function to wrap. It may be called several times for one query.
            attributes: The attributes that the boosts and caps name.
            products: Each item's product. If there are caps, each product is also capped at one item.

        Raises:
            DataError: If an attribute is unknown, or the boosts give too many distinct factors.
        """
        if self.boosts:
            rank = partial(_rank_with_boosts, rank, self._mask_items_by_factor(attributes))
        if self.min_score is not None:
            rank = partial(_rank_with_min_score, rank, self.min_score)
        if self.caps:
            caps: list[_Cap] = [(attributes[name], limit) for name, limit in self.caps.items()]
            if products is not None:
                caps.append((products, 1))
            rank = partial(_rank_with_caps, rank, caps)
        return rank

    def _mask_items_by_factor(self, attributes: AttributeTable) -> dict[float, BoolArray]:
        """Return, for each distinct product of boost factors, the mask of the items that have it."""
        products: FloatArray = np.ones(1)
        for condition, factor in self.boosts:
            products = products * np.where(condition.mask_items(attributes), factor, 1.0)
        products = products.clip(_MIN_BOOST, _MAX_BOOST)
        factors = np.unique(products).tolist()
        if len(factors) > MAX_BOOST_FACTORS:
            raise DataError(
                f"boost gives items {len(factors)} different factors, and the limit is {MAX_BOOST_FACTORS}. "
                "Use fewer conditions."
            )
        return {factor: products == factor for factor in factors}


class _CapCounter:
    """Counts the attribute values of the items that one list has accepted."""

    def __init__(self, caps: list[_Cap]) -> None:
        self._caps = [(attribute, limit, Counter[int]()) for attribute, limit in caps]

    def accept_item(self, item_index: int) -> bool:
        """Count the item and return True, unless one of its values has reached its cap."""
        updates = []
        for attribute, limit, counts in self._caps:
            codes = set(attribute.get_item_codes(item_index).tolist())
            if any(counts[code] >= limit for code in codes):
                return False
            updates.append((counts, codes))
        for counts, codes in updates:
            counts.update(codes)
        return True

    def mask_remaining_items(self, allowed: BoolArray, accepted_indices: IntArray) -> BoolArray:
        """Return `allowed` without the accepted items and those with a value that has reached its cap."""
        remaining = allowed.copy()
        remaining[accepted_indices] = False
        for attribute, limit, counts in self._caps:
            capped_codes = [code for code, count in counts.items() if count == limit]
            remaining &= ~attribute.mask_items_with_codes(capped_codes)
        return remaining


def _rank_with_boosts(
    rank: RankFunction, masks: dict[float, BoolArray], queries: Queries, k: int, allowed: BoolArray | None
) -> TopK:
    """Rank the items of each boost factor separately, scale their scores and merge the results."""
    results = []
    for factor, mask in masks.items():
        item_indices, scores = rank(queries, k, mask if allowed is None else mask & allowed)
        # A negative score is divided, so that a factor above 1 never lowers an item.
        multipliers = np.where(scores > 0, factor, 1 / factor).astype(np.float32)
        results.append((item_indices, scores * multipliers))
    return sort_top_k(*concatenate_slots(*results), k)


def _rank_with_min_score(
    rank: RankFunction, min_score: float, queries: Queries, k: int, allowed: BoolArray | None
) -> TopK:
    item_indices, scores = rank(queries, k, allowed)
    is_retained = scores >= np.float64(min_score)
    return np.where(is_retained, item_indices, -1), np.where(is_retained, scores, -np.inf)


def _rank_with_caps(
    rank: RankFunction, caps: list[_Cap], queries: Queries, k: int, allowed: BoolArray | None
) -> TopK:
    """Accept each query's items greedily, in ranked order, while no attribute value exceeds its cap."""
    item_count = len(caps[0][0].codes)
    depth = min(_CAP_DEPTH_FACTOR * k, item_count)
    item_indices, scores = create_empty_top_k(len(queries), k)
    for query, (ranked_items, ranked_scores) in enumerate(zip(*rank(queries, depth, allowed), strict=True)):
        counter = _CapCounter(caps)
        accepted_count = 0
        while True:
            for item, score in zip(ranked_items.tolist(), ranked_scores.tolist(), strict=True):
                if item < 0 or accepted_count == k:
                    break
                if counter.accept_item(item):
                    item_indices[query, accepted_count] = item
                    scores[query, accepted_count] = score
                    accepted_count += 1
            if accepted_count == k or ranked_items[-1] < 0:
                break
            # A few values filled all `depth` slots, so rank again without their items.
            eligible = np.ones(item_count, bool) if allowed is None else allowed
            remaining = counter.mask_remaining_items(eligible, item_indices[query, :accepted_count])
            (ranked_items,), (ranked_scores,) = rank(
                queries.take_queries(np.array([query])), depth, remaining
            )
    return item_indices, scores
