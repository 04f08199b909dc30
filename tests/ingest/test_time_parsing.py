"""Times in many formats, types and time zones."""

import time
from datetime import UTC, date, datetime, timedelta, timezone

import pandas as pd
import pyarrow as pa
import pytest
from ingest_harness import get_timestamp, to_csv

from trailvec import DataError

UTC_TIMES = [
    datetime(2024, 3, 2, 0, 5, 7),
    datetime(2024, 3, 12, 12, 0, 1),
    datetime(2024, 3, 13, 21, 30, 59),
]


def make_log(times):
    """Return CSV text in which one user has an event on a new item at each time."""
    rows = [["u", f"i{index}", timestamp] for index, timestamp in enumerate(times)]
    return to_csv(rows, ["user", "item", "time"])


def to_epoch_seconds(utc_time):
    return int(utc_time.replace(tzinfo=UTC).timestamp())


def to_offset(utc_time, offset_hours):
    return utc_time.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=offset_hours)))


def format_by_day(utc_time):
    """Return epoch seconds, epoch nanoseconds or ISO 8601, depending on the day."""
    seconds = to_epoch_seconds(utc_time)
    return {2: seconds, 12: seconds * 10**9, 13: utc_time}[utc_time.day]


TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%S.000000000Z",
    " %Y-%m-%d %H:%M:%S UTC ",
    "%Y/%m/%d %I:%M:%S %p",
    "%Y%m%d%H%M%S",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S\u202f%p",
    "%B %d, %Y %H:%M:%S",
    "%d-%b-%y %H:%M:%S",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S UTC %Y",
    datetime.ctime,
    lambda utc_time: f"{to_offset(utc_time, -8):%a %b %d %H:%M:%S PST %Y}",
    lambda utc_time: f"{to_offset(utc_time, 1):%a %b %d %Y %H:%M:%S GMT%z} (Central European Standard Time)",
    lambda utc_time: f"{to_offset(utc_time, 1):%Y-%m-%d %H:%M:%S %z} CET m=+0.001",
    lambda utc_time: f"/Date({to_epoch_seconds(utc_time)}000+0100)/",
    lambda utc_time: to_offset(utc_time, 5.5).isoformat(),
    lambda utc_time: f"{to_offset(utc_time, -3.5):%d/%b/%Y:%H:%M:%S %z}",
    lambda utc_time: to_offset(utc_time, 2).isoformat() if utc_time.day == 13 else utc_time,
    lambda utc_time: f"{to_epoch_seconds(utc_time)}.0",
    to_epoch_seconds,
    lambda utc_time: to_epoch_seconds(utc_time) * 10**3,
    lambda utc_time: to_epoch_seconds(utc_time) * 10**6,
    lambda utc_time: to_epoch_seconds(utc_time) * 10**9,
    format_by_day,
]


@pytest.mark.parametrize("time_format", TIME_FORMATS)
def test_time_format_is_detected(harness, time_format):
    if callable(time_format):
        cells = map(time_format, UTC_TIMES)
    else:
        cells = (utc_time.strftime(time_format) for utc_time in UTC_TIMES)
    harness.ingest_log(make_log(cells))
    assert harness.times == UTC_TIMES


@pytest.mark.parametrize(
    ("text", "time_format", "expected_time"),
    [
        ("01/02/2024 10:00", "day-first", datetime(2024, 2, 1, 10)),
        ("01/02/2024 10:00", "month-first", datetime(2024, 1, 2, 10)),
        ("24|01|02 +0100", "%y|%m|%d %z", datetime(2024, 1, 1, 23)),
        ("45292.75", "excel", datetime(2024, 1, 1, 18)),
        ("9", "days", datetime(1970, 1, 10)),
        ("1500", "milliseconds", datetime(1970, 1, 1, 0, 0, 1, 500_000)),
        ("24-01-15 10:00", "%y-%m-%d %H:%M", datetime(2024, 1, 15, 10)),
    ],
)
def test_ambiguous_time_requires_time_format(harness, text, time_format, expected_time):
    with pytest.raises(DataError, match="time_format"):
        harness.ingest_log(make_log([text]))
    harness.ingest_log(make_log([text]), time_format=time_format)
    assert harness.times == [expected_time]


def test_time_in_scientific_notation_is_rejected(harness):
    with pytest.raises(DataError, match="time_format"):
        harness.ingest_log(make_log(["1.43322E+12"]))


def test_date_order_is_detected_once_for_all_files(harness):
    harness.write_file(make_log(["01/02/2024 10:00"]), "log/1.csv")
    # The extra column puts this file in a separate chunk.
    harness.write_file(make_log(["01/13/2024 10:00"]).replace("\n", ",x\n"), "log/2.csv")
    harness.ingest_log(harness.directory / "log")
    assert harness.times == [datetime(2024, 1, 2, 10), datetime(2024, 1, 13, 10)]
    harness.write_file(make_log(["14/01/2024 10:00"]), "log/3.csv")
    with pytest.raises(DataError, match=r"order of day and month is inconsistent.*time_format"):
        harness.ingest_log(harness.directory / "log")


@pytest.mark.parametrize(
    "values",
    [
        pa.array([get_timestamp(0)], pa.timestamp("ns")),
        pa.array([to_offset(get_timestamp(0), 9)], pa.timestamp("s", "Asia/Tokyo")),
        pa.array([float(to_epoch_seconds(get_timestamp(0)))]),
        pa.array([to_epoch_seconds(get_timestamp(0))], pa.uint32()),
    ],
)
def test_typed_times_are_parsed(harness, values):
    harness.ingest_log(pa.table({"user": ["u"], "item": ["a"], "time": values}))
    assert harness.times == [get_timestamp(0)]


def test_pandas_column_may_mix_utc_offsets(harness):
    times = [to_offset(get_timestamp(0), 9), to_offset(get_timestamp(1), -5), get_timestamp(2)]
    harness.ingest_log(pd.DataFrame({"user": "u", "item": "a", "time": times}))
    assert harness.times == [get_timestamp(0), get_timestamp(1), get_timestamp(2)]


def test_daylight_saving_is_independent_of_the_system_time_zone(harness, monkeypatch):
    # New York's clocks jump from 2:00 to 3:00, so the first two events are 20 minutes apart.
    text = make_log(["2024-03-10 01:50", "2024-03-10 03:10", "2024-03-10 23:59", "2024-03-11 00:00"])
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        report = harness.ingest_log(text, timezone="America/New_York", cutoff="2024-03-11")
    time.tzset()
    assert harness.sessions == [["i0", "i1"], ["i2"]]
    assert harness.times[0] == datetime(2024, 3, 10, 6, 50)
    assert [(day.day, day.events) for day in report.days] == [(date(2024, 3, 10), 3)]


@pytest.mark.parametrize("zone", ["UTC", "Europe/Paris"])
def test_invalid_times_are_quarantined_and_excluded_from_the_span(harness, zone):
    unreadable = ["", "infinity", "epoch", "01/02/03", "2024-02-30 10:00:00", "2024-03-12 09:", "9" * 30]
    implausible = ["15", "-1", "0001-01-01", "9999-12-31 23:59:59", "2001-01-01", "2090-01-01"]
    text = make_log([*map(get_timestamp, range(1500)), *unreadable, *implausible])
    report = harness.ingest_log(text, timezone=zone)
    assert report.dropped == {"unreadable_time": 7, "implausible_time": 6}
    local_span = [timestamp.replace(tzinfo=None) for timestamp in report.span]
    assert local_span == [get_timestamp(0), get_timestamp(1499)]
    assert len(report.set_aside.read_text().splitlines()) == 13
