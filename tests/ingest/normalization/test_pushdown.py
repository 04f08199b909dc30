"""A database's table gives the same sessions, or the same error, as its rows in memory."""

import random
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from trailvec import DataError
from trailvec.errors import NoEventsError

START = datetime(2023, 3, 1)
DAY_COUNT = 40
"""The span of a log, which includes the start of daylight saving time in New York."""
ROW_COUNT = 400


def to_epoch_milliseconds(time):
    return int(time.replace(tzinfo=UTC).timestamp() * 1000)


def to_midnight(time):
    return datetime.combine(time, datetime.min.time())


TIME_TYPES = {
    "timestamp": ({"ts": "timestamp"}, lambda time: [time]),
    "timestamptz": ({"ts": "timestamptz"}, lambda time: [time.replace(tzinfo=UTC)]),
    "date": ({"ts": "date"}, lambda time: [time.date()]),
    "text with offset": ({"ts": "text"}, lambda time: [f"{time.isoformat()}+11:00"]),
    "epoch": ({"ts": "bigint"}, lambda time: [to_epoch_milliseconds(time)]),
    "date and time": ({"date": "timestamp", "time": "time"}, lambda time: [to_midnight(time), time.time()]),
}
"""For each case, the SQL type of each time column, and a function that returns their values."""
IRREGULARITIES = {
    "none": [],
    "few null times": [None] * 3,
    "many null times": [None] * 40,
    "stray time a year later": [START + timedelta(days=500)],
    "stray times around the log": [datetime(1970, 1, 2), START - timedelta(days=800), datetime(2099, 1, 1)],
    "many stray times": [datetime(1970, 1, 2)] * 10,
}
"""The times of the rows that are added to a log."""


def generate_times(rng, irregularity):
    """Return a log's times in the order of its rows."""
    seconds = sorted(rng.randrange(DAY_COUNT * 86_400) for _ in range(ROW_COUNT))
    times = [START + timedelta(seconds=second) for second in seconds]
    for time in IRREGULARITIES[irregularity]:
        times.insert(rng.randrange(len(times)), time)
    return times


def generate_window(rng, names):
    """Return the settings `names`, with bounds at any hour, and a time zone."""
    since = START + timedelta(days=rng.randrange(10, 20), hours=rng.randrange(24))
    values = {
        "since": since,
        "cutoff": since + timedelta(hours=rng.randrange(24, 240)),
        "lookback": timedelta(hours=rng.randrange(24, 200)),
    }
    timezone = rng.choice(["UTC", "America/New_York", "Asia/Tokyo"])
    return {name: values[name] for name in names} | {"timezone": timezone}


def ingest_or_fail(harness, source, window):
    """Return the number of rows read and a summary of the sessions, or 0 and the error's first clause."""
    try:
        report = harness.ingest_log(source, **window)
    except NoEventsError:
        return 0, "no events"
    except DataError as error:
        return 0, str(error).partition(".")[0]
    return report.rows, (harness.sessions, harness.times, report.since, report.dropped.get("unreadable_time"))


def assert_same_result_in_memory(harness, database, rng, time_type, irregularity, window_names):
    sql_types, to_values = TIME_TYPES[time_type]
    rows = [
        [
            index,
            f"u{rng.randrange(5)}",
            f"i{rng.randrange(30)}",
            *(to_values(time) if time else [None] * len(sql_types)),
        ]
        for index, time in enumerate(generate_times(rng, irregularity))
    ]
    columns = {"id": "integer primary key", "user_id": "text", "item_id": "text"} | sql_types
    database.create_table("events", columns, rows)
    database.execute_statement(f'create index by_time on events ("{next(iter(sql_types))}")')
    table = pa.table([pa.array(column) for column in zip(*rows, strict=True)], list(columns))
    window = generate_window(rng, window_names)

    fetched_count, result = ingest_or_fail(harness, database.url, window)
    assert result == ingest_or_fail(harness, table, window)[1], (irregularity, window)
    assert isinstance(result, str) == irregularity.startswith("many")
    assert fetched_count < len(rows) if window_names else fetched_count in (0, len(rows))


WINDOWS = [["since", "cutoff"], ["lookback"], ["cutoff", "lookback"], ["since", "lookback"], ["since"], []]


@pytest.mark.parametrize("time_type", TIME_TYPES)
def test_random_table_gives_the_same_result_as_in_memory(harness, database, time_type):
    rng = random.Random(f"{time_type} {database.is_sqlite}")
    irregularity = rng.choice(list(IRREGULARITIES))
    assert_same_result_in_memory(harness, database, rng, time_type, irregularity, rng.choice(WINDOWS))


@pytest.mark.parametrize("irregularity", ["stray time a year later", "few null times", "many null times"])
def test_lookback_treats_invalid_times_as_in_memory(harness, database, irregularity):
    assert_same_result_in_memory(harness, database, random.Random(0), "timestamp", irregularity, ["lookback"])


def test_window_may_start_within_a_date(harness, database):
    assert_same_result_in_memory(
        harness, database, random.Random(1), "date and time", "none", ["since", "cutoff"]
    )
