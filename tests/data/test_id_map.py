"""Lookup of item ids."""

import pyarrow as pa
import synthetic_models

from trailvec.data import id_map


def test_linear_scan_finds_ids_in_sliced_and_empty_chunks(monkeypatch):
    monkeypatch.setattr(id_map, "LAZY_INDEX_MIN_ITEMS", 0)
    item_ids = [*synthetic_models.SPECIAL_IDS, "ab", "xb"]
    sliced_chunk = pa.array(["before", *item_ids[:3]])[1:]
    column = pa.chunked_array([sliced_chunk, pa.array([], pa.string()), item_ids[3:]])
    for item_index, item_id in enumerate(item_ids):
        assert id_map.IdMap(column).lookup_indices([item_id, "before", "bb"]).tolist() == [item_index, -1, -1]
