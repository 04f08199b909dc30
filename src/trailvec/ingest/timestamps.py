"""Convert between microseconds since 1970-01-01 UTC, datetimes, calendar days and local times."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.ragged import IntArray
from trailvec.data.time_units import EPOCH, MICROSECONDS_PER_DAY

MICROSECONDS_PER_QUARTER_HOUR = MICROSECONDS_PER_DAY // 96
"""Every UTC offset, and so midnight in any time zone, is a multiple of it."""
_MAX_OFFSET_LOOKUP_MICROSECONDS = 10**16
"""About 317 years. Times further from 1970 use the offset at this bound, which `datetime` can represent."""


def to_microseconds(timestamp: datetime) -> int:
    """Return a timezone-aware `timestamp` as microseconds since the epoch."""
    return (timestamp - EPOCH) // timedelta(microseconds=1)


def to_datetime(microseconds: int, zone: str) -> datetime:
    """Return `microseconds` since the epoch as a datetime in the IANA time zone `zone`."""
    return (EPOCH + timedelta(microseconds=int(microseconds))).astimezone(ZoneInfo(zone))


def to_date(day_number: int) -> date:
    """Return the date that is `day_number` days after 1970-01-01."""
    return EPOCH.date() + timedelta(int(day_number))


def to_day_numbers(times: IntArray, zone: str) -> IntArray:
    """Return the local date of each time, as days since 1970-01-01; int32, shape (len(times),).

    Args:
        times: Microseconds since the epoch; int64.
        zone: An IANA time zone.
    """
    utc_days = (times // MICROSECONDS_PER_DAY).astype(np.int32)
    if zone == "UTC" or not len(times):
        return utc_days
    distinct_days = pc.unique(pa.array(utc_days)).to_numpy()
    candidate_days = np.unique([distinct_days - 1, distinct_days, distinct_days + 1])
    midnights = [
        to_microseconds(datetime.combine(to_date(day), time(), ZoneInfo(zone))) for day in candidate_days
    ]
    local_days: IntArray = candidate_days[np.searchsorted(midnights, times, side="right") - 1]
    return local_days


def convert_local_to_utc(local_times: pa.Array, zone: str) -> pa.Array:
    """Return local times as microseconds since the epoch. An ambiguous time is its first occurrence.

    Args:
        local_times: Microseconds since 1970-01-01 00:00 local time; int64. Nulls are preserved.
        zone: An IANA time zone.
    """
    if zone == "UTC":
        return local_times
    limit = _MAX_OFFSET_LOOKUP_MICROSECONDS
    clipped_times = np.clip(local_times.fill_null(0).to_numpy(), -limit, limit)
    # UTC offsets change only on a quarter hour, so one lookup serves all times in it.
    quarter_hours = pa.array(clipped_times // MICROSECONDS_PER_QUARTER_HOUR).dictionary_encode()
    quarter_hour_starts = quarter_hours.dictionary.to_numpy() * MICROSECONDS_PER_QUARTER_HOUR
    corrections = [
        to_microseconds(to_datetime(start, "UTC").replace(tzinfo=ZoneInfo(zone))) - start
        for start in quarter_hour_starts.tolist()
    ]
    return pc.add(local_times, pa.array(corrections, pa.int64()).take(quarter_hours.indices))
