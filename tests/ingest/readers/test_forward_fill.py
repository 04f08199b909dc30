"""Fields that are only on an order's first line are copied to its other lines."""

import pyarrow as pa
from sample_logs import IS_FIRST_LINE, ITEM_IDS, ORDER_IDS, USER_IDS

from trailvec.ingest.readers.conversion import to_contiguous_array
from trailvec.ingest.readers.forward_fill import detect_forward_fill
from trailvec.ingest.readers.log_reader import LogChunk


def test_forward_fill_continues_across_chunks():
    columns = {
        "Name": ORDER_IDS,
        "Total": ORDER_IDS.where(IS_FIRST_LINE),
        "Paid": USER_IDS.where(IS_FIRST_LINE),
        "SKU": ITEM_IDS,
    }
    table = pa.table({name: to_contiguous_array(pa.array(values)) for name, values in columns.items()})
    chunks = [LogChunk(table[start : start + 7], None) for start in range(0, len(table), 7)]
    filled_chunks = detect_forward_fill(table, ["Name"], []).fill_chunks(chunks)
    filled_table = pa.concat_tables(chunk.table for chunk in filled_chunks)
    assert filled_table["Paid"].to_pylist() == USER_IDS.tolist()
