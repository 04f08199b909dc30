"""Finds aliases: new item ids that are known ids in another letter case, or truncated."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.ragged import BoolArray, IntArray
from trailvec.gate import thresholds


def get_min_alias_fraction(excess_fraction: float) -> float:
    """Return the fraction of events on aliases from which a day or a log is rejected.

    Args:
        excess_fraction: The fraction of events on new ids, less the baseline's fraction.
    """
    return max(thresholds.MIN_ALIAS_FRACTION, thresholds.MIN_ALIAS_FRACTION_OF_EXCESS * excess_fraction)


@dataclass(frozen=True)
class AliasFinder:
    """Matches new ids with known ids within one vocabulary.

    Attributes:
        item_ids: The vocabulary's item ids, in byte order.
    """

    item_ids: pa.ChunkedArray

    def compute_alias_fraction(self, event_counts: IntArray, is_known: BoolArray) -> float:
        """Return the fraction of events on aliases, or 0 if under MIN_ALIASED_IDS known ids have one.

        Args:
            event_counts: The number of events of each item, shape (items,).
            is_known: Whether valid data holds each item, shape (items,).
        """
        new_items = np.flatnonzero((event_counts > 0) & ~is_known)
        known_per_group = np.bincount(self._case_groups[is_known], minlength=len(is_known))
        case_match_counts = known_per_group[self._case_groups[new_items]]
        match_counts = case_match_counts + self._count_extensions(new_items, is_known)
        if match_counts.sum() < thresholds.MIN_ALIASED_IDS:
            return 0
        return float(event_counts[new_items[match_counts > 0]].sum() / event_counts.sum())

    @cached_property
    def _case_groups(self) -> IntArray:
        """For each id, a number shared by the ids that differ from it only in case."""
        return np.asarray(pc.utf8_lower(self.item_ids).combine_chunks().dictionary_encode().indices)

    def _count_extensions(self, item_indices: IntArray, is_known: BoolArray) -> IntArray:
        """Return, for each of `item_indices`, the number of known ids that start with its id."""
        prefixes = self.item_ids.take(item_indices).to_pylist()
        next_ids = self.item_ids.take(np.minimum(item_indices + 1, len(self.item_ids) - 1)).to_pylist()
        counts = np.zeros(len(item_indices), np.int64)
        for position, (prefix, next_id) in enumerate(zip(prefixes, next_ids, strict=True)):
            if next_id.startswith(prefix):  # In byte order, an id's extensions follow it directly.
                start = int(item_indices[position])
                counts[position] = np.count_nonzero(is_known[start : self._find_prefix_end(prefix, start)])
        return counts

    def _find_prefix_end(self, prefix: str, start: int) -> int:
        """Return the first index from `start` on whose id does not start with `prefix`."""
        indices = range(len(self.item_ids))
        return bisect_right(
            indices, prefix, start, key=lambda index: self.item_ids[index].as_py()[: len(prefix)]
        )
