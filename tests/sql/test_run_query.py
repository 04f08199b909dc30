"""Running a query on a table that is generated while the query runs."""

import pyarrow as pa
import pytest

from trailvec import sql

BATCH = pa.record_batch({"day": [2, 1, 2], "event_type_code": [0, 0, 0]})


def count_daily_events(batches):
    with sql.connect_duckdb() as connection:
        return sql.run_query(connection, "daily_events", {"events": sql.BatchStream(BATCH.schema, batches)})


def test_query_reads_every_batch_of_a_stream():
    result = count_daily_events(iter([BATCH, BATCH]))
    assert result.to_pydict() == {"day": [1, 2], "event_type_code": [0, 0], "event_count": [2, 4]}


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_exception_in_a_stream_keeps_its_type(error_type):
    def iter_batches():
        yield BATCH
        raise error_type

    with pytest.raises(error_type):
        count_daily_events(iter_batches())
