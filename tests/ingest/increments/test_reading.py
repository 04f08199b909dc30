"""An update's corpus and report, compared with those that `train` reads from the same rows."""

import itertools
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from trailvec.data.corpus import Corpus
from trailvec.errors import DataError
from trailvec.ingest import ingest_log
from trailvec.ingest.increments.reading import ChampionSnapshot, ingest_update
from trailvec.settings import parse_settings
from trailvec.utils.hashing import hash_directory

START = datetime(2025, 3, 1)
DAY_COUNT = 8
_directory_numbers = itertools.count()


class StoredCorpus:
    """A corpus on disk with its report. It is first ingested as by `train`, and `update` replaces it."""

    def __init__(self, log, excluded_days=(), **settings):
        self.directory = Path(f"corpus-{next(_directory_numbers)}").absolute()
        settings = parse_settings({"threads": 1} | settings)
        self.report = ingest_log(log, settings, self.directory, excluded_days=excluded_days)

    def update(self, log, excluded_days=(), **settings):
        directory = Path(f"update-{next(_directory_numbers)}").absolute()
        snapshot = ChampionSnapshot(Corpus.open(self.directory), self.report)
        settings = parse_settings({"threads": 1} | settings)
        result = ingest_update(log, settings, snapshot, directory, excluded_days=excluded_days)
        self.directory, self.report = directory / "corpus", result.ingestion_report
        self.report.validate_totals(Corpus.open(self.directory))
        return result

    def count_events(self):
        corpus = Corpus.open(self.directory)
        assert (np.diff(corpus.get_start_times()) >= 0).all()
        items = corpus.vocabulary.select(["item", "label"]).take(corpus.tokens).to_pydict().values()
        event_types = np.array(corpus.event_type_names)[corpus.kinds]
        return Counter(zip(*items, corpus.times.tolist(), event_types, strict=True))

    def assert_identical(self, expected):
        assert hash_directory(self.directory) == hash_directory(expected.directory)
        assert self.report.days == expected.report.days and self.report.dropped == expected.report.dropped


def generate_rows(seed=0):
    """Return DAY_COUNT days of sessions by returning users. Some run past midnight."""
    rng = np.random.default_rng(seed)
    rows = []
    for start in rng.uniform(0, DAY_COUNT * 86_400 - 7200, DAY_COUNT * 60):
        user = f"u{rng.integers(150)}"
        for seconds in start + rng.uniform(1, 900, rng.integers(2, 8)).cumsum():
            item = rng.integers(120)
            time = START + timedelta(seconds=seconds)
            rows.append((user, f"i{item}", f"Item {item}", time, rng.choice(["view", "purchase"]).item()))
    schema = ["user_id", "item_id", "product_name", "timestamp", "event_type"]
    return pl.DataFrame(rows, schema, orient="row").sort("timestamp")


def select_days(rows, first, last):
    return rows.filter(pl.col("timestamp").dt.day().is_between(first, last))


def shift_times(rows, **delta):
    return rows.with_columns(pl.col("timestamp") + timedelta(**delta))


def write_log(rows, layout):
    """Return the rows as a log in that layout, which replaces any earlier one."""
    shutil.rmtree("log", ignore_errors=True)
    Path("log").mkdir()
    if layout == "directory":
        for (day,), day_rows in rows.group_by(pl.col("timestamp").dt.date()):
            day_rows.write_csv(f"log/{day}.csv")
        return "log"
    if layout == "file":
        rows.write_parquet("log/events.parquet")
        return "log/events.parquet"
    if layout == "database":
        with closing(sqlite3.connect("log/shop.db")) as connection, connection:
            connection.execute(f"create table events ({', '.join(f'{name} text' for name in rows.columns)})")
            connection.executemany("insert into events values (?, ?, ?, ?, ?)", rows.cast(pl.String).rows())
        return "log/shop.db"
    return rows


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return generate_rows()


@pytest.mark.parametrize("seed", range(12))
def test_update_on_complete_log_has_the_corpus_of_train(rows, seed):
    """Between the two reads the log gains late rows and days, and loses users, a day and a future row."""
    rng, rows = np.random.default_rng(seed), generate_rows(seed)
    layout = ["directory", "file", "table", "database"][seed % 4]
    settings = [{}, {"timezone": "Asia/Tokyo", "min_count": 12}, {"lookback": "150h"}][seed % 3]
    if rng.random() < 0.5:
        rows = rows.with_columns(pl.col("timestamp").dt.truncate("1d"))
    earlier = select_days(rows, 1, 6)
    earlier = earlier[: -int(rng.integers(1, 200))].sample(fraction=0.97, seed=seed)
    future_row = shift_times(earlier.sort("timestamp")[-1:], days=3)
    stored = StoredCorpus(write_log(pl.concat([earlier, future_row]), layout), **settings)
    erased_users = [rows["user_id"][0], *(f"u{user}" for user in rng.integers(150, size=10))]
    rows = rows.filter(~pl.col("user_id").is_in(erased_users), pl.col("timestamp").dt.day() != 5)
    log = write_log(rows, layout)
    result = stored.update(log, **settings)
    assert result.snapshot_days == 0 and result.is_changed and result.removed_event_count > 0
    stored.assert_identical(StoredCorpus(log, **settings))
    assert not stored.update(log, **settings).is_changed


@pytest.mark.parametrize("settings", [{}, {"lookback": "100h", "timezone": "Asia/Tokyo"}])
def test_daily_files_add_up_to_the_complete_log(rows, settings):
    stored = StoredCorpus(select_days(rows, 1, 5), **settings)
    for day in (6, 7, 8):
        result = stored.update(select_days(rows, day, day), **settings)
        assert sum(result.new_event_counts.values()) == len(select_days(rows, day, day))
    expected = StoredCorpus(rows, **settings)
    assert stored.count_events() == expected.count_events()
    assert stored.report.days[1:] == expected.report.days[1:]
    assert result.snapshot_days == (4 if settings else 7)
    assert not stored.update(select_days(rows, 8, 8), **settings).is_changed


def test_late_rows_and_wrong_timestamps_do_not_replace_days(rows):
    late = pl.concat([select_days(rows, day, day).gather_every(90) for day in (1, 2, 4, 5)])
    misdated_rows = pl.concat([shift_times(rows[:1], days=days) for days in (-20, 7, 30)])
    stored = StoredCorpus(select_days(rows, 1, 5).join(late, on=rows.columns, how="anti"))
    new_file = pl.concat([late, select_days(rows, 6, 6), misdated_rows])
    assert stored.update(new_file).snapshot_days == 5
    assert not stored.update(new_file).is_changed
    for day in (7, 8):
        stored.update(select_days(rows, day, day))
    assert stored.count_events() == StoredCorpus(pl.concat([rows, misdated_rows])).count_events()


@pytest.mark.parametrize("is_date_only", [False, True])
def test_parts_of_one_day_add_up(rows, is_date_only):
    day = select_days(rows, 6, 6)
    parts = [day[:100], day[100:190], day[190:]]
    if is_date_only:
        parts = [part for _, part in day.group_by(pl.col("user_id").str.tail(1) < "5")]
    logs = [select_days(rows, 1, 5), *parts]
    if is_date_only:
        logs = [log.with_columns(pl.col("timestamp").dt.truncate("1d")) for log in logs]
    stored = StoredCorpus(logs[0])
    for log in logs[1:]:
        stored.update(log)
    assert stored.count_events() == StoredCorpus(pl.concat(logs)).count_events()


@pytest.mark.parametrize("skipped_fraction", [0.2, 0.9])
def test_export_starting_within_a_day_loses_and_duplicates_nothing(rows, skipped_fraction):
    skipped_rows = int(skipped_fraction * len(select_days(rows, 3, 3)))
    stored = StoredCorpus(select_days(rows, 1, 6))
    assert stored.update(select_days(rows, 3, 8)[skipped_rows:]).snapshot_days == 3
    assert stored.count_events() == StoredCorpus(rows).count_events()


def test_corrected_file_replaces_only_its_day(rows):
    corrupt = select_days(rows, 2, 2).with_columns(pl.col("item_id").str.to_uppercase() + "-variant")
    stored = StoredCorpus(pl.concat([select_days(rows, 1, 1), corrupt, select_days(rows, 3, 7)]))
    result = stored.update(pl.concat([select_days(rows, 2, 2), select_days(rows, 8, 8)]))
    assert result.snapshot_days == 6 and result.removed_event_count == len(corrupt)
    assert stored.count_events() == StoredCorpus(rows).count_events()


def test_snapshot_supplies_earlier_days_but_not_a_deleted_day(rows):
    stored = StoredCorpus(select_days(rows, 1, 7))
    rows = rows.filter(pl.col("timestamp").dt.day() != 5)
    assert stored.update(select_days(rows, 3, 8)).snapshot_days == 2
    assert stored.count_events() == StoredCorpus(rows).count_events()


def test_joined_item_gets_its_most_frequent_label(rows):
    stored = StoredCorpus(select_days(rows, 1, 7))
    new_day = select_days(rows, 8, 8).with_columns(product_name=pl.lit("Unnamed product"))
    stored.update(new_day)
    labels = Corpus.open(stored.directory).vocabulary["label"].to_pylist()
    assert len(labels) == 120 and all(label.startswith("Item ") for label in labels)


def test_label_correction_counts_as_a_change(rows):
    stored = StoredCorpus(rows.with_columns(product_name=pl.lit("Unnamed product")))
    assert stored.update(rows).is_changed
    stored.assert_identical(StoredCorpus(rows))


def test_excluded_day_keeps_its_stats_until_restated(rows):
    excluded_days = [date(2025, 3, 4)]
    stored = StoredCorpus(select_days(rows, 1, 5), excluded_days)
    day_stats = stored.report.days[3]
    stored.update(pl.concat([select_days(rows, 4, 4)[:3], select_days(rows, 6, 6)]), excluded_days)
    assert stored.report.days[3] == day_stats and day_stats.events == 0
    stored.update(select_days(rows, 4, 4))
    assert stored.count_events() == StoredCorpus(select_days(rows, 1, 6)).count_events()


def test_moved_window_does_not_count_as_a_change(rows):
    stored = StoredCorpus(rows, lookback="5d", cutoff="2025-03-09")
    assert not stored.update(rows, lookback="5d", cutoff="2025-03-10T06:00").is_changed
    assert not StoredCorpus(rows).update(rows, cutoff="2025-03-04T12:00").is_changed


def test_personal_task_requires_the_complete_log(rows):
    stored = StoredCorpus(select_days(rows, 1, 7))
    with pytest.raises(DataError, match="whole log"):
        stored.update(select_days(rows, 8, 8), task="personal")
    stored.update(rows, task="personal")
    stored.assert_identical(StoredCorpus(rows))
