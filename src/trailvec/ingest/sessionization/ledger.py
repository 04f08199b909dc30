"""Combine the shards' ledgers into the log's row counts by drop reason, by event type and by day."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import pyarrow as pa

from trailvec import sql
from trailvec.ingest.report import DROP_REASON_CODES, DayStats
from trailvec.ingest.timestamps import to_date, to_datetime

MAX_DAYS_BEFORE_WINDOW = 1130
"""Days before the window that are reported for seasonal baselines: three years and five weeks."""


class ReasonTotal(NamedTuple):
    """One row of sql/reason_totals.sql. `reason` is a value of DROP_REASON_CODES."""

    event_type: str
    reason: int
    row_count: int

    def has_passed(self, reason: str) -> bool:
        """Return whether these rows were kept, or dropped by a rule that comes after `reason`."""
        return self.reason == DROP_REASON_CODES["kept"] or self.reason > DROP_REASON_CODES[reason]


@dataclass(frozen=True)
class Ledger:
    """What became of the staged rows, before min_count and the detection of bots in the whole corpus.

    Attributes:
        totals: The row count of each pair of event type and drop reason.
        days: The window's days, in order. Their event counts are 0, since those come from the corpus.
        rows_before: The row counts of the last MAX_DAYS_BEFORE_WINDOW days before the window that have rows.
    """

    totals: list[ReasonTotal]
    days: list[DayStats]
    rows_before: dict[date, int]

    def list_event_types(self, reason: str) -> list[str]:
        """Return the sorted event types that have rows under `reason`, a key of DROP_REASON_CODES."""
        return sorted(total.event_type for total in self.totals if total.reason == DROP_REASON_CODES[reason])


def merge_ledgers(
    connection: sql.DuckDBConnection, shard_ledgers: list[pa.Table], timezone: str | None
) -> Ledger:
    """Return the whole log's ledger.

    Args:
        connection: Runs the queries.
        shard_ledgers: Each shard's result of sql/ledger.sql.
        timezone: The time zone of the days, or None if the log has no times.
    """
    tables = {"ledger": pa.concat_tables(shard_ledgers)}
    totals = [ReasonTotal(**row) for row in sql.run_query(connection, "reason_totals", tables).to_pylist()]
    if timezone is None:
        return Ledger(totals, days=[], rows_before={})
    daily_rows = sql.run_query(connection, "daily_rows", tables, **DROP_REASON_CODES).to_pylist()
    days = [
        DayStats(
            day=to_date(row["day"]),
            rows=row["row_count"],
            events=0,
            duplicates=row["duplicate_count"],
            event_mix={},
            first=to_datetime(row["first_time"], timezone),
            last=to_datetime(row["last_time"], timezone),
            fingerprint=f"{row['fingerprint']:016x}",
        )
        for row in daily_rows
        if not row["is_before_window"]
    ]
    earlier_days = [row for row in daily_rows if row["is_before_window"]][-MAX_DAYS_BEFORE_WINDOW:]
    return Ledger(totals, days, rows_before={to_date(row["day"]): row["row_count"] for row in earlier_days})


def count_rows_by_reason(totals: Iterable[ReasonTotal]) -> Counter[str]:
    """Return the sum of the totals for each key of DROP_REASON_CODES."""
    reason_names = list(DROP_REASON_CODES)
    row_counts = Counter[str]()
    for total in totals:
        row_counts[reason_names[total.reason]] += total.row_count
    return row_counts
