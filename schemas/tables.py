"""The pandera schema of each table that passes from one pipeline stage to the next."""

from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandera.pyarrow import Check, Column, DataFrameSchema

MAX_ID_BYTES = 16_384
"""The maximum UTF-8 length of a user, session or item id."""


class CheckInput(Protocol):
    """What pandera passes to a check function: the table and, in a column's check, that column's name."""

    table: pa.Table
    key: str


def _has_valid_id_lengths(data: CheckInput) -> bool:
    lengths = pc.min_max(pc.binary_length(data.table[data.key])).as_py()
    return lengths["min"] is None or 1 <= lengths["min"] <= lengths["max"] <= MAX_ID_BYTES


def _build_id_column(*, nullable: bool = False, unique: bool = False) -> Column:
    length_check = Check(_has_valid_id_lengths, name="id_length")
    return Column(pa.string(), length_check, nullable=nullable, unique=unique)


def _is_finite(data: CheckInput) -> bool:
    """Return whether a column of floats, or of lists of floats, has no null, NaN or infinity."""
    values = data.table[data.key]
    if not pa.types.is_floating(values.type):
        values = pc.list_flatten(values)
    return bool(pc.all(pc.is_finite(values), skip_nulls=False, min_count=0).as_py())


def _has_complete_usable_rows(data: CheckInput) -> bool:
    """Return whether each row without a drop reason has an item, a time, and a user or a session."""
    events = data.table
    has_user_or_session = pc.or_(events["user"].is_valid(), events["session"].is_valid())
    has_item_and_time = pc.and_(events["item"].is_valid(), events["time"].is_valid())
    is_complete = pc.and_(has_user_or_session, has_item_and_time)
    is_dropped = pc.not_equal(events["reason"], 0)
    return bool(pc.all(pc.or_(is_complete, is_dropped), min_count=0).as_py())


def _has_no_self_neighbours(data: CheckInput) -> bool:
    return not pc.any(pc.equal(data.table["item"], data.table["neighbour"])).as_py()


def _has_ordered_sessions(data: CheckInput) -> bool:
    """Return whether sessions are contiguous, numbered consecutively, and each sorted by time."""
    session_steps = np.diff(data.table["session"])
    time_steps = np.diff(data.table["time"])
    return bool(((session_steps == 1) | ((session_steps == 0) & (time_steps >= 0))).all())


def _has_one_user_per_session(data: CheckInput) -> bool:
    identified = data.table.select(["session", "user"]).drop_null()
    is_same_session = np.diff(identified["session"]) == 0
    is_other_user = np.diff(identified["user"]) != 0
    return not (is_same_session & is_other_user).any()


def build_sessions_schema(since: int | None, cutoff: int | None) -> DataFrameSchema:
    """Return the schema of a shard's sessionized events, where one row is one kept event.

    Args:
        since: The window's inclusive start in microseconds since 1970 UTC, or None for no limit.
        cutoff: The window's exclusive end, likewise.
    """

    def is_in_window(data: CheckInput) -> bool:
        min_time, max_time = pc.min_max(data.table[data.key]).as_py().values()
        if min_time is None:
            return True
        return (since is None or min_time >= since) and (cutoff is None or max_time < cutoff)

    return DataFrameSchema(
        {
            "session": Column(),
            "user": Column(nullable=True),
            "entry_index": Column(),
            "time": Column(pa.int64(), Check(is_in_window, name="from_since_and_before_cutoff")),
        },
        checks=[
            Check(_has_ordered_sessions, name="sessions_sorted_by_time"),
            Check(_has_one_user_per_session, name="one_user_per_session"),
        ],
    )


SCHEMAS = {
    # One row is one row of the log. Its reason is 0 if it is usable.
    "events": DataFrameSchema(
        {
            "user": _build_id_column(nullable=True),
            "session": _build_id_column(nullable=True),
            "item": _build_id_column(nullable=True),
            "time": Column(pa.int64(), nullable=True),
            "reason": Column(pa.uint8()),
        },
        checks=Check(_has_complete_usable_rows, name="usable_rows_are_complete"),
    ),
    # One row is one item.
    "vocabulary": DataFrameSchema(
        {
            "item": _build_id_column(unique=True),
            "count": Column(pa.int64(), Check.ge(1)),
            "label": Column(nullable=True),
        }
    ),
    # One row is one training pair. Centre and context are item ids or item indices.
    "pairs": DataFrameSchema({"epoch": Column(checks=Check.ge(0)), "centre": Column(), "context": Column()}),
    # One row is one item's vector, as a list of floats.
    "vectors": DataFrameSchema(
        {"item": _build_id_column(unique=True), "vector": Column(checks=Check(_is_finite, name="finite"))}
    ),
    # One row is one item in a user's ranked list.
    "users": DataFrameSchema(
        {
            "user": _build_id_column(),
            "rank": Column(checks=Check.ge(1)),
            "item": _build_id_column(),
            "score": Column(checks=Check(_is_finite, name="finite")),
        }
    ),
    # One row is one item that was listed to a user. Ids are hashes.
    "experiment_impressions": DataFrameSchema(
        {
            "user": Column(pa.uint64()),
            "is_treated": Column(pa.bool_()),
            "time": Column(pa.int64()),
            "item": Column(pa.uint64()),
        }
    ),
    # One row is one user who was exposed to an experiment.
    "experiment_users": DataFrameSchema(
        {
            "exposure_time": Column(pa.int64()),
            "is_treated": Column(pa.bool_()),
            "has_clicked": Column(pa.bool_()),
            "prior_event_count": Column(pa.int64(), Check.ge(0)),
            "prior_purchase_count": Column(pa.int64(), Check.ge(0)),
            "prior_revenue": Column(pa.float64(), Check(_is_finite, name="finite")),
        }
    ),
    # One row is one of an item's nearest neighbours.
    "neighbours": DataFrameSchema(
        {
            "item": _build_id_column(),
            "rank": Column(checks=Check.ge(1)),
            "neighbour": _build_id_column(),
            "score": Column(checks=Check(_is_finite, name="finite")),
        },
        checks=Check(_has_no_self_neighbours, name="no_item_is_its_own_neighbour"),
    ),
}
