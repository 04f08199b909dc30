"""Look up how often two items shared a session, in the counts that a model stores."""

from typing import NamedTuple

import numpy as np

from trailvec.data.id_map import normalize_ids
from trailvec.data.ragged import FloatArray, IntArray, make_read_only
from trailvec.model.model import ItemIds, Model
from trailvec.ranking.relations import has_cooccurrence_counts, lookup_cooccurrence
lazy from trailvec.ranking.sparse import SparseItemMatrix


class PairEvidence(NamedTuple):
    """The co-occurrence of item pairs, as arrays of the shape [pair_count].

    A value is NaN if the model does not store the count, as for weak pairs of frequent items.

    Attributes:
        sessions_together: The number of sessions that hold both items.
        lift: That count over the count expected by chance, which is higher in long sessions.
    """

    sessions_together: FloatArray
    lift: FloatArray


def evidence(model: Model, items: ItemIds, neighbours: ItemIds) -> PairEvidence:
    """Return the co-occurrence of each item with the neighbour at the same position.

    Args:
        model: A trained model.
        items: The first id of each pair.
        neighbours: The second id of each pair.
    """
    id_map = model.retriever.id_map
    item_indices = id_map.lookup_indices(normalize_ids(items, "items"))
    neighbour_indices = id_map.lookup_indices(normalize_ids(neighbours, "neighbours"))
    return lookup_pair_evidence(model, item_indices, neighbour_indices)


def lookup_pair_evidence(model: Model, item_indices: IntArray, neighbour_indices: IntArray) -> PairEvidence:
    """Return the co-occurrence of pairs of item indices.

    Args:
        model: A trained model.
        item_indices: The first item of each pair, [pair_count]. An unknown item is -1.
        neighbour_indices: The second item of each pair, in the same form.
    """
    if not has_cooccurrence_counts(model.arrays):
        return PairEvidence(*np.full((2, len(item_indices)), np.nan))
    learned_count = len(model.vocabulary)
    is_valid_pair = (item_indices >= 0) & (neighbour_indices >= 0) & (item_indices != neighbour_indices)
    first_indices = np.where(item_indices < 0, learned_count, item_indices).astype(np.int64)
    second_indices = np.where(neighbour_indices < 0, learned_count, neighbour_indices).astype(np.int64)

    count_matrix = SparseItemMatrix.from_named_arrays(model.arrays, "pairs")
    count_matrix = count_matrix._replace(values=make_read_only(model.arrays["pairs_counts"]))
    observed_counts, expected_counts = lookup_cooccurrence(
        count_matrix, model.arrays["pairs_count_reach"], first_indices, second_indices
    )

    # A missing count means zero if either item's row is untruncated. The last entry is for unlearned items.
    is_complete = np.append(model.arrays["pairs_whole"], True)
    is_known = observed_counts > 0
    is_known |= is_complete[np.minimum(first_indices, learned_count)]
    is_known |= is_complete[np.minimum(second_indices, learned_count)]
    session_counts = np.where(is_known & is_valid_pair, observed_counts.astype(float), np.nan)
    lifts = session_counts / np.where(expected_counts > 0, expected_counts, np.nan)
    return PairEvidence(session_counts, lifts)
