"""Builds the similar-item lists that the gate audits, and computes their statistics."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_memory
from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, IntArray, RaggedArray, find_indices
from trailvec.gate import thresholds
from trailvec.model import Model
from trailvec.model.audit import ListStatistics
from trailvec.ranking.attributes import ATTRIBUTE_PREFIX
from trailvec.ranking.filters import Filters


def mask_recommendable_items(model: Model) -> BoolArray:
    """Return whether the rules of `model` allow each of its items in a list, shape (items,)."""
    mask = model.retriever.eligibility.mask_eligible_items(Filters(), apply_automatic_rules=True)
    return np.ones(len(model.retriever.id_map), bool) if mask is None else mask


def select_audit_items(model: Model, champion: Model | None) -> pa.ChunkedArray:
    """Return the ids of the most frequent items that `model` has learned, up to AUDITED_ITEM_COUNT.

    Args:
        model: The candidate's model.
        champion: If supplied, its frequencies select the items, since the candidate's log may be corrupt.
    """
    item_ids = (champion or model).vocabulary["item"]
    shared_indices = np.flatnonzero(find_indices(item_ids, model.vocabulary["item"]) >= 0)
    return item_ids.take(shared_indices[: thresholds.AUDITED_ITEM_COUNT])


def rank_similar_items(
    model: Model,
    item_ids: pa.ChunkedArray | pa.Array,
    k: int = thresholds.AUDIT_K,
    one_per_product: bool = True,
) -> IntArray:
    """Return the indices of each item's similar items, shape (len(item_ids), k). An empty slot is -1.

    Args:
        model: The model that ranks.
        item_ids: The query items. One that the model lacks gives an empty query.
        k: The number of slots in each list.
        one_per_product: As for `Retriever.rank_queries`.
    """
    release_memory()
    retriever = replace(model).retriever  # The copy's cached search tables are freed when this call returns.
    item_indices = find_indices(item_ids, retriever.item_table["item"]).astype(np.int64)
    queries = Queries(RaggedArray.from_singletons(item_indices).filter_values(item_indices >= 0))
    return retriever.rank_queries("similar", queries, k, one_per_product=one_per_product).item_indices


def count_recent_events(corpus: Corpus) -> pa.Table:
    """Return the columns `item` and `count` for the newest RECENT_SESSION_FRACTION of `corpus`'s sessions."""
    first_session = int((1 - thresholds.RECENT_SESSION_FRACTION) * corpus.session_count)
    counts = np.bincount(corpus.tokens[corpus.offsets[first_session] :], minlength=len(corpus.vocabulary))
    return pa.table({"item": corpus.vocabulary["item"], "count": counts})


def compute_list_statistics(
    model: Model, other_model: Model | None, lists: IntArray, demand: pa.Table, is_timed: bool
) -> ListStatistics:
    """Return the statistics of one model's audited lists.

    Args:
        model: The model that built `lists`.
        other_model: The model that it is compared with. An item is rare only if it is rare in both.
        lists: The result of `rank_similar_items`, shape (queries, k).
        demand: The columns `item` and `count`, with each item's recent events.
        is_timed: Whether `demand` comes from a log with times. If not, no item counts as inactive.
    """
    retriever, listed_items = model.retriever, lists[lists >= 0]
    filled_count = max(len(listed_items), 1)
    demand_counts = demand["count"].to_numpy()
    demand_items = find_indices(demand["item"], retriever.item_table["item"])
    is_known = demand_items >= 0
    recent_counts = np.bincount(demand_items[is_known], demand_counts[is_known], len(retriever.id_map))
    learned_items = listed_items[listed_items < retriever.learned_count]
    event_counts = retriever.counts[learned_items]
    if other_model is not None:
        learned_ids = retriever.item_table["item"].take(learned_items)
        other_items = find_indices(learned_ids, other_model.vocabulary["item"])
        # The index -1 of an unknown item selects the appended 0.
        event_counts = np.maximum(event_counts, np.append(other_model.counts, 0)[other_items])
    return ListStatistics(
        filled=len(listed_items) / max(lists.size, 1),
        distinct=len(np.unique(listed_items)),
        rare=np.count_nonzero(event_counts < thresholds.RARE_ITEM_EVENTS) / filled_count,
        dead=np.count_nonzero(recent_counts[learned_items] == 0) / filled_count if is_timed else None,
        reach=float(recent_counts[mask_recommendable_items(model)].sum() / max(demand_counts.sum(), 1)),
        catalog=None if model.catalog is None else _count_attribute_values(model.catalog),
    )


def _count_attribute_values(catalog: pa.Table) -> dict[str, int]:
    """Return the number of items with a value for each attribute, or with a label if there are none."""
    counts = {}
    for column_name in catalog.column_names:
        if column_name.startswith(ATTRIBUTE_PREFIX):
            lengths = pc.list_value_length(catalog[column_name]).fill_null(0).to_numpy()
            counts[column_name.removeprefix(ATTRIBUTE_PREFIX)] = int(np.count_nonzero(lengths))
    return counts or {"label": len(catalog) - catalog["label"].null_count}
