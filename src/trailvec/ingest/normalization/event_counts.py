"""Accumulate, chunk by chunk, the statistics of the whole log that sessionizing any shard depends on."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.ragged import BoolArray, IntArray
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.ingest.normalization.normalizer import BUCKET_COUNT
from trailvec.ingest.normalization.staged_log import LINE_NUMBER_MASK
from trailvec.ingest.readers.log_reader import LINE_NUMBER_BITS
from trailvec.ingest.timestamps import MICROSECONDS_PER_QUARTER_HOUR, to_datetime

DIRECTION_SAMPLE_LINES = 50_000
"""The first lines of a source from which its sort direction is inferred."""
MIN_BACKWARD_STEPS = 5
"""Steps back in time that a descending source needs, if it has no step forward."""
BACKWARD_STEPS_PER_FORWARD_STEP = 20
"""Additional steps back in time that a descending source needs for each step forward."""


@dataclass
class EventCounts:
    """Counts of normalized events. A dated event has a valid time before the cutoff.

    Attributes:
        row_count: The number of events.
        byte_count: Their size in memory.
        rows_by_bucket: The number of events in each bucket; shape (BUCKET_COUNT,).
        rows_by_day: The number of dated events on each day, in days since 1970-01-01.
        day_time_ranges: The first and last time of each day's dated events, in microseconds.
        forward_steps: For each source index, how often the next row of a session or user has a later time.
        backward_steps: The same for an earlier time.
    """

    row_count: int = 0
    byte_count: int = 0
    rows_by_bucket: IntArray = field(default_factory=lambda: np.zeros(BUCKET_COUNT, np.int64))
    rows_by_day: Counter[int] = field(default_factory=Counter)
    day_time_ranges: dict[int, tuple[int, int]] = field(default_factory=dict)
    forward_steps: Counter[int] = field(default_factory=Counter)
    backward_steps: Counter[int] = field(default_factory=Counter)

    @classmethod
    def from_events(cls, events: pa.Table, is_dated: BoolArray) -> EventCounts:
        """Return the counts of one chunk.

        Args:
            events: `NormalizedChunk.events`, stably sorted by bucket.
            is_dated: Whether each event is dated; shape (len(events),).
        """
        dated_events = events.select(["day", "time"])
        if not is_dated.all():
            dated_events = dated_events.filter(is_dated)
        aggregates = [("time", "count"), ("time", "min_max")]
        days = dated_events.group_by("day", use_threads=False).aggregate(aggregates).to_pylist()
        is_sampled = (events["row_location"].to_numpy() & LINE_NUMBER_MASK) <= DIRECTION_SAMPLE_LINES
        forward_steps, backward_steps = _count_time_steps(events.filter(is_sampled & is_dated))
        return cls(
            row_count=len(events),
            byte_count=events.nbytes,
            rows_by_bucket=np.bincount(events["bucket"].to_numpy(), minlength=BUCKET_COUNT),
            rows_by_day=Counter({row["day"]: row["time_count"] for row in days}),
            day_time_ranges={
                row["day"]: (row["time_min_max"]["min"], row["time_min_max"]["max"]) for row in days
            },
            forward_steps=forward_steps,
            backward_steps=backward_steps,
        )

    def add_counts(self, other: EventCounts) -> None:
        """Add another chunk's counts to these, in place."""
        self.row_count += other.row_count
        self.byte_count += other.byte_count
        self.rows_by_bucket = self.rows_by_bucket + other.rows_by_bucket
        self.rows_by_day.update(other.rows_by_day)
        self.forward_steps.update(other.forward_steps)
        self.backward_steps.update(other.backward_steps)
        for day, time_range in other.day_time_ranges.items():
            times = [*time_range, *self.day_time_ranges.get(day, ())]
            self.day_time_ranges[day] = min(times), max(times)

    def find_date_only_days(self, first_day: int, last_day: int, timezone: str) -> list[int]:
        """Return the sorted days, from first_day to last_day inclusive, whose times are only dates.

        Such a day has a single time, which is midnight in `timezone` or in UTC. If each of several days has a
        single time, midnight in any time zone qualifies.
        """
        ranges = {day: times for day, times in self.day_time_ranges.items() if first_day <= day <= last_day}
        single_times = {
            day: first_time
            for day, (first_time, last_time) in ranges.items()
            if first_time == last_time and first_time % MICROSECONDS_PER_QUARTER_HOUR == 0
        }
        if len(single_times) == len(ranges) > 1:
            return sorted(single_times)
        return sorted(
            day
            for day, timestamp in single_times.items()
            if timestamp % MICROSECONDS_PER_DAY == 0 or to_datetime(timestamp, timezone).time() == time()
        )

    def find_descending_sources(self) -> list[int]:
        """Return the sorted indices of the sources that list their newest events first."""
        return sorted(
            source_index
            for source_index, step_count in self.backward_steps.items()
            if step_count
            >= MIN_BACKWARD_STEPS + BACKWARD_STEPS_PER_FORWARD_STEP * self.forward_steps[source_index]
        )


def _count_time_steps(events: pa.Table) -> tuple[Counter[int], Counter[int]]:
    """Return each source's forward and backward time steps between adjacent rows of one session or user.

    `events` is sorted by bucket, which makes many rows of one session or user adjacent.
    """
    ids = pc.coalesce(*(events[role] for role in ("session", "user") if role in events.column_names))
    source_indices = events["row_location"].to_numpy() >> LINE_NUMBER_BITS
    is_same_id = np.asarray(pc.equal(ids[1:], ids[:-1]).fill_null(False), bool)
    is_step = is_same_id & (source_indices[1:] == source_indices[:-1])
    time_steps = np.diff(events["time"].to_numpy())

    def count_by_source(step_mask: BoolArray) -> Counter[int]:
        counts = np.bincount(source_indices[1:][is_step & step_mask])
        return Counter({int(index): int(counts[index]) for index in np.flatnonzero(counts)})

    return count_by_source(time_steps > 0), count_by_source(time_steps < 0)
