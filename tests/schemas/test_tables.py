"""The pandera schemas reject invalid tables."""

import numpy as np
import pyarrow as pa
import pytest

from trailvec import DataError, schemas

VALID_COLUMNS = {
    "events": {
        "user": ["u"],
        "session": pa.nulls(1, pa.string()),
        "item": ["a"],
        "time": [1],
        "reason": np.uint8([0]),
    },
    "vocabulary": {"item": ["a", "b"], "count": [1, 2], "label": ["A", None]},
    "pairs": {"epoch": [0], "centre": ["a"], "context": ["b"]},
    "vectors": {"item": ["a"], "vector": [[0.5, 1.0]]},
    "neighbours": {"item": ["a"], "rank": [1], "neighbour": ["b"], "score": [0.5]},
}


@pytest.mark.parametrize(
    ("name", "invalid_columns"),
    [
        ("events", {"user": pa.nulls(1, pa.string())}),
        ("events", {"item": [""]}),
        ("vocabulary", {"item": ["a", "a"]}),
        ("vocabulary", {"item": [1, 2]}),
        ("vocabulary", {"count": [0, 1]}),
        ("pairs", {"context": pa.nulls(1, pa.string())}),
        ("vectors", {"vector": [[0.5, float("inf")]]}),
        ("neighbours", {"neighbour": ["a"]}),
        ("neighbours", {"score": [float("nan")]}),
    ],
)
def test_invalid_value_in_any_batch_is_rejected(name, invalid_columns):
    schemas.validate_table(name, pa.table(VALID_COLUMNS[name]))
    with pytest.raises(DataError, match=f"The {name} table violates its schema"):
        schemas.validate_table(
            name,
            [pa.record_batch(VALID_COLUMNS[name]), pa.record_batch(VALID_COLUMNS[name] | invalid_columns)],
        )


@pytest.mark.parametrize(
    ("invalid_columns", "check_name"),
    [
        ({"time": [5, 6, 7, 10]}, "before_cutoff"),
        ({"time": [4, 6, 7, 5]}, "from_since"),
        ({"time": [5, 7, 6, 5]}, "sorted_by_time"),
        ({"session": [0, 1, 0, 1]}, "sorted_by_time"),
        ({"user": pa.array([1, None, 2, 2], pa.int32())}, "one_user_per_session"),
    ],
)
def test_sessions_must_be_in_window_sorted_and_of_one_user(invalid_columns, check_name):
    valid_columns = {
        "session": [0, 0, 0, 1],
        "user": pa.array([1, None, 1, 2], pa.int32()),
        "time": [5, 6, 9, 5],
    }
    valid_columns["entry_index"] = np.zeros(4, np.int32)
    schemas.validate_sessions(pa.table(valid_columns), 5, 10)
    with pytest.raises(DataError, match=check_name):
        schemas.validate_sessions(pa.table(valid_columns | invalid_columns), 5, 10)
