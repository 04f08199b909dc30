"""Build the vocabulary from the item dictionary: count ids, choose labels, join variants, apply min_count."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.data.id_map import compute_variant_keys
from trailvec.data.memory import release_memory
from trailvec.data.ragged import IntArray

MISSING_LABELS = ["", "NULL", "null", "\\N", "NA", "N/A", "nan", "NaN", "None", "(not set)"]


class ItemIdCounts(NamedTuple):
    """The logged item ids that have events.

    Attributes:
        table: One row for each id, sorted by its bytes: item, count, label and its first row_location.
        id_indices: Each dictionary entry's row in `table`, or -1; int32, shape (entry_count,).
    """

    table: pa.Table
    id_indices: IntArray


class Vocabulary(NamedTuple):
    """The items of a corpus.

    Attributes:
        table: As in `Corpus.vocabulary`.
        item_indices: Each dictionary entry's row in `table`, or -1; int32, shape (entry_count,).
        rare_items: The items with fewer than min_count events, with the columns of `ItemIdCounts.table`.
    """

    table: pa.Table
    item_indices: IntArray
    rare_items: pa.Table


def count_item_ids(
    connection: sql.DuckDBConnection, entries: pa.Table, entry_counts: IntArray
) -> ItemIdCounts:
    """Return each id's event count and most frequent label.

    Args:
        connection: Runs sql/labels.sql.
        entries: The log's item dictionary.
        entry_counts: The number of kept events of each entry; shape (len(entries),).
    """
    item_codes = entries["item_code"].to_numpy()
    used_entries = np.flatnonzero(entry_counts)
    _, first_positions = np.unique(item_codes[used_entries], return_index=True)
    first_entries = used_entries[first_positions]
    first_entries = first_entries[pc.sort_indices(entries["item"].chunk(0).take(first_entries)).to_numpy()]
    id_indices_by_code = np.full(len(entries), -1, np.int32)
    id_indices_by_code[item_codes[first_entries]] = np.arange(len(first_entries))
    id_indices = id_indices_by_code[item_codes]
    used_id_indices = id_indices[used_entries]

    entry_labels = pc.utf8_trim(entries["label"].chunk(0), " \xa0")
    entry_labels = pc.if_else(pc.is_in(entry_labels, pa.array(MISSING_LABELS)), None, entry_labels)
    labels = entry_labels.take(first_entries)
    has_several_labels = np.bincount(used_id_indices) > 1
    if has_several_labels.any():  # Most ids have one entry, so their labels need not be grouped.
        candidates = used_entries[has_several_labels[used_id_indices]]
        columns = {
            "id_index": id_indices[candidates],
            "label": entry_labels.take(candidates),
            "event_count": entry_counts[candidates],
        }
        top_labels = sql.run_query(connection, "labels", {"entries": pa.table(columns)})
        labels = pc.replace_with_mask(labels, has_several_labels, top_labels["label"].combine_chunks())

    table = pa.table(
        {
            "item": entries["item"].take(first_entries),
            "count": np.bincount(used_id_indices, entry_counts[used_entries]).astype(np.int64),
            "label": labels,
            "row_location": entries["row_location"].take(first_entries),
        }
    )
    return ItemIdCounts(table, id_indices)


def find_canonical_ids(items: pa.Table) -> IntArray:
    """Return the row of each id's most frequent variant; shape (len(items),).

    Variants share a `compute_variant_keys` key. Ties go to the shortest id, and then to the first.

    Args:
        items: Has the columns item and count.
    """
    keys = compute_variant_keys(items["item"].combine_chunks())
    group_indices = keys.dictionary_encode().indices.to_numpy()
    release_memory()
    are_all_distinct = not len(items) or group_indices[-1] == len(items) - 1
    if are_all_distinct:
        return np.arange(len(items))
    id_lengths = pc.binary_length(items["item"]).to_numpy()
    order = np.lexsort([id_lengths, -items["count"].to_numpy(), group_indices])
    group_starts = np.flatnonzero(np.diff(group_indices[order], prepend=-1))
    canonical_indices: IntArray = order[group_starts][group_indices]
    return canonical_indices


def build_vocabulary(
    connection: sql.DuckDBConnection, ids: ItemIdCounts, canonical_indices: IntArray, min_count: int
) -> Vocabulary:
    """Return the items that have at least min_count events.

    Args:
        connection: Runs sql/vocabulary.sql.
        ids: The logged ids.
        canonical_indices: The row in `ids.table` of the id that each id counts as; shape (len(ids.table),).
        min_count: The fewest events that an item, with all its variants, must have.
    """
    item_ids = pa.table({"canonical_index": canonical_indices, "event_count": ids.table["count"]})
    totals = sql.run_query(connection, "vocabulary", {"item_ids": item_ids}, min_count=min_count)
    canonical_rows = totals["canonical_index"].to_numpy()
    is_rare = np.asarray(totals["is_rare"], bool)
    items = ids.table.take(canonical_rows).set_column(1, "count", totals["total_count"])

    item_indices_by_id = np.full(len(ids.table), -1, np.int32)
    item_indices_by_id[canonical_rows[~is_rare]] = np.arange(np.count_nonzero(~is_rare))
    # The appended element maps the id index -1 to the item index -1.
    item_indices = np.append(item_indices_by_id[canonical_indices], np.int32(-1))[ids.id_indices]
    return Vocabulary(
        items.filter(~is_rare).drop_columns("row_location"), item_indices, items.filter(is_rare)
    )
