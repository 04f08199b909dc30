"""The gate's checks of single days and of the whole log. Nothing is trained."""

from datetime import date, timedelta
from functools import cache, partial

import damage
import numpy as np
import polars as pl
import pytest
from commands import get_day
from deployment import build_untrained_version, simulate_rows

from trailvec.gate.decision import check_data
from trailvec.gate.versions import VersionPair
from trailvec.settings import parse_settings

event_date = pl.col("time").dt.date()
truncate_day = partial(damage.truncate_rows, divisor=3)


@pytest.fixture(scope="module")
def rows():
    return simulate_rows(21_000, day_count=21)


@pytest.fixture(scope="module")
def untyped_rows(rows):
    return rows.drop("event")


@pytest.fixture(scope="module")
def get_version(rows):
    """A function that returns the cached version of the unchanged `rows` for some settings."""
    return cache(partial(build_version, rows))


@pytest.fixture(scope="module")
def early_champion(untyped_rows):
    return build_version(untyped_rows, cutoff=get_day(12))


def build_version(rows, **settings):
    return build_untrained_version(rows, parse_settings(settings))


def run_checks(rows, champion, **settings):
    return check_data(VersionPair(build_version(rows, **settings), champion), {}, parse_settings(settings))


def get_reasons(rows, champion, **settings):
    return " ".join(run_checks(rows, champion, **settings).reasons)


def transform_days(rows, day_numbers, transform):
    return damage.on_days(map(get_day, day_numbers), transform)(rows)


def keep_users(fraction):
    return lambda rows: rows.filter(pl.col("user") < f"u{int(1050 * fraction):07}")


def mark_as_purchases(rows):
    return rows.with_columns(event=pl.lit("purchase"))


@pytest.mark.parametrize("day_number", [10, 21], ids=["old", "new"])
@pytest.mark.parametrize(
    ("corrupt", "reason_name"),
    [
        (damage.drop_all_rows, "missing"),
        (truncate_day, "cut short"),
        (lambda rows: rows.head(100), "cut short"),
        (damage.use_foreign_ids, "foreign ids"),
        (damage.duplicate_rows, "duplicates"),
        (mark_as_purchases, "event mix"),
    ],
)
def test_corrupt_day_is_reported_with_its_reason(rows, get_version, day_number, corrupt, reason_name):
    corrupt_rows = transform_days(rows, [day_number], corrupt)
    reasons = get_reasons(corrupt_rows, get_version(cutoff=get_day(16)), cutoff=get_day(22))
    assert reasons.startswith(f"{get_day(day_number)}, {reason_name}")
    assert reasons.count("2025-") == 1


@pytest.mark.parametrize(
    ("corrupt", "reason_name"), [(truncate_day, "cut short"), (damage.use_foreign_ids, "foreign ids")]
)
@pytest.mark.parametrize("window", [{}, {"lookback": "3d", "cutoff": get_day(22)}])
def test_corrupt_last_day_is_rejected_without_cutoff_or_in_short_window(
    rows, get_version, corrupt, reason_name, window
):
    champion = get_version(**window | {"cutoff": get_day(21)})
    reasons = get_reasons(transform_days(rows, [21], corrupt), champion, **window)
    assert reasons.startswith(f"{get_day(21)}, {reason_name}")


def test_rejected_day_is_no_baseline_for_the_next(rows, get_version):
    corrupt_rows = transform_days(rows, [18, 19], damage.use_foreign_ids)
    assert get_reasons(corrupt_rows, get_version(cutoff=get_day(16))).count("foreign ids") == 2


@pytest.mark.parametrize(
    ("champion_settings", "settings"),
    [
        ({}, {}),
        ({}, {"event_types": "purchase"}),
        ({}, {"where": "\"user\" < 'u0000100'"}),
        ({}, {"min_count": 40}),
        ({}, {"lookback": "2d"}),
        ({}, {"timezone": "Asia/Tokyo"}),
        ({"lookback": "5d"}, {}),
        ({"cutoff": get_day(3)}, {}),
        ({"cutoff": "2025-03-17T03:00", "lookback": "7d"}, {"cutoff": "2025-03-18T03:00", "lookback": "7d"}),
        ({"cutoff": "2026-01-01"}, {"cutoff": "2026-01-01"}),
    ],
)
def test_retraining_with_other_settings_passes(get_version, champion_settings, settings):
    pair = VersionPair(get_version(**settings), get_version(**champion_settings))
    assert check_data(pair, {}, parse_settings(settings)).reasons == ()


def test_closed_weekdays_quiet_weekends_holidays_and_growth_pass(rows):
    rows = transform_days(rows, [1, 8, 15, 18], damage.drop_all_rows)
    rows = transform_days(rows, [2, 9, 16], keep_users(0.2))
    rows = transform_days(rows, [19], keep_users(0.45))
    busy_day = simulate_rows(100_000, day_count=21, item_count=500).filter(event_date == get_day(20))
    rows = transform_days(rows, [20], lambda _: busy_day)
    champion = build_version(rows, cutoff=get_day(14))
    assert get_reasons(rows, champion, cutoff=get_day(22), holidays=[get_day(18)]) == ""


def test_log_that_is_always_exported_at_midday_passes(rows):
    champion = build_version(transform_days(rows.filter(event_date <= get_day(18)), [18], truncate_day))
    assert get_reasons(transform_days(rows, [21], truncate_day), champion) == ""


@pytest.mark.parametrize("seed", range(3))
def test_small_log_is_not_rejected_for_sampling_noise(seed):
    rows = simulate_rows(1200, day_count=28, item_count=60, seed=seed)
    assert get_reasons(rows, build_version(rows, cutoff=get_day(5)), cutoff=get_day(29)) == ""


@pytest.mark.parametrize(
    ("corrupt", "reason_name"),
    [
        (keep_users(0.3), "Volume"),
        (damage.use_foreign_ids, "Item ids"),
        (damage.duplicate_rows, "Duplicates"),
        (mark_as_purchases, "Event mix"),
    ],
)
def test_corruption_of_every_day_fails_the_log_totals(rows, get_version, corrupt, reason_name):
    assert reason_name in get_reasons(corrupt(rows), get_version())


def test_stale_log_is_rejected(rows, get_version):
    reasons = get_reasons(rows, get_version(), cutoff="2025-04-10")
    assert reasons == "19 days from 2025-03-22 to 2025-04-09, missing."
    assert get_reasons(transform_days(rows, [21], damage.drop_all_rows), get_version()).startswith(
        "Freshness"
    )


def test_day_without_a_regular_event_type_is_rejected():
    rows = simulate_rows(63_000, day_count=21)
    corrupt_rows = transform_days(rows, [18], lambda rows: rows.filter(pl.col("event") != "purchase"))
    assert "no 'purchase' events" in get_reasons(corrupt_rows, build_version(rows, cutoff=get_day(16)))


@pytest.mark.parametrize(
    ("corrupt", "log_reason_name", "day_reason_name"),
    [
        (damage.shuffle_column("item", 0.2), "Scrambled log", "scrambled"),
        (damage.shuffle_column("item", 0.95), "Scrambled log", "scrambled"),
        (damage.swap_ids, "Scrambled log", "scrambled"),
        (damage.shuffle_column("user"), "Sessions", "broken sessions"),
        (damage.shuffle_column("time"), "Sessions", "broken sessions"),
        (damage.merge_users, "Sessions", "broken sessions"),
    ],
)
def test_shuffled_sessions_are_rejected_in_the_log_and_in_one_day(
    untyped_rows, early_champion, corrupt, log_reason_name, day_reason_name
):
    assert log_reason_name in get_reasons(corrupt(untyped_rows), early_champion)
    reasons = get_reasons(transform_days(untyped_rows, [18], corrupt), early_champion)
    assert reasons.startswith(f"{get_day(18)}, {day_reason_name}")


def test_shuffled_day_of_unrelated_baskets_fails_repeat_coherence():
    rng, basket_count, basket_size = np.random.default_rng(0), 2100, 5
    users = np.repeat(rng.integers(150, size=basket_count), basket_size)
    day_indices = np.repeat(np.arange(basket_count) // 100, basket_size)
    items_by_user = rng.integers(3000, size=(150, 300))
    items = items_by_user[users, rng.integers(300, size=len(users))]
    milliseconds = day_indices * 86_400_000 + np.repeat(rng.integers(8e7, size=basket_count), basket_size)
    times = np.datetime64(get_day(1), "ms") + milliseconds
    rows = pl.DataFrame({"user": users, "item": items, "time": times}).cast({"user": str, "item": str})
    champion = build_version(rows, cutoff=get_day(20), task="together")
    assert get_reasons(rows, champion, task="together") == ""
    reasons = get_reasons(
        transform_days(rows, [21], damage.shuffle_column("item")), champion, task="together"
    )
    assert reasons.startswith(f"{get_day(21)}, scrambled: the rate at which its users return")


def test_item_in_every_session_of_a_day_is_rejected(untyped_rows, early_champion):
    corrupt_rows = transform_days(untyped_rows, [18], damage.add_to_every_session("bag"))
    assert "one item" in get_reasons(corrupt_rows, early_champion)


@pytest.mark.parametrize(
    "transform", [damage.launch_items(3), damage.launch_items(200), damage.multiply_users(5)]
)
def test_lasting_launch_or_traffic_growth_passes(untyped_rows, early_champion, transform):
    assert get_reasons(transform_days(untyped_rows, range(12, 22), transform), early_champion) == ""


def test_untimed_sessions_may_be_reordered_but_not_altered(untyped_rows):
    rows = damage.remove_times(untyped_rows)
    champion = build_version(rows, task="next")
    assert get_reasons(damage.sort_within_sessions(rows), champion, task="next").startswith("Order")
    assert get_reasons(damage.shuffle_column("item", 0.2)(rows), champion, task="next").startswith(
        "Scrambled"
    )
    assert get_reasons(damage.reorder_sessions(rows), champion, task="next") == ""


def test_new_untimed_sessions_must_pair_the_same_items(untyped_rows):
    rows = damage.remove_times(untyped_rows)
    old_rows, new_rows = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    champion = build_version(old_rows)
    assert get_reasons(new_rows, champion) == ""
    assert "Scrambled" in get_reasons(pl.concat([old_rows, damage.swap_ids(new_rows)]), champion)


def test_empty_day_is_rejected_unless_listed_or_empty_a_year_before(untyped_rows):
    week = untyped_rows.filter(pl.col("time").dt.day() <= 7, pl.col("user") < "u0000150")
    shift = date(2023, 10, 7) - get_day(1)
    rows = pl.concat(week.with_columns(pl.col("time") + (shift + timedelta(weeks=n))) for n in range(66))
    is_christmas = event_date.is_between(date(2023, 12, 24), date(2023, 12, 26))
    long_log = rows.filter(~is_christmas, event_date < date(2024, 12, 20))
    short_log = long_log.filter(event_date > date(2024, 10, 1))

    def list_rejected_days(rows, **settings):
        champion = build_version(rows, cutoff="2024-12-19", **settings)
        return [day.day for day in run_checks(rows, champion, cutoff="2024-12-28", **settings).days.rejected]

    assert list_rejected_days(short_log) == list(range(20, 28))
    assert list_rejected_days(short_log, holidays="2024-12-20,2024-12-22..2024-12-26") == [21, 27]
    assert list_rejected_days(long_log) == [20, 21, 27]
    assert list_rejected_days(long_log, lookback="60d") == [20, 21, 27]


def test_online_retail_passes_except_for_its_bank_holiday(shared_data):
    files = sorted((shared_data / "online_retail").glob("2011-0[789]*"))
    rows = pl.concat(pl.read_csv(file, infer_schema=False) for file in files)
    rows = rows.filter(pl.col("Quantity").cast(int) > 0)
    settings = {"session": "InvoiceNo", "item": "StockCode", "time": "InvoiceDate", "task": "together"}
    champion = build_version(rows, cutoff="2011-08-20", **settings)
    reasons = get_reasons(rows, champion, cutoff="2011-09-10", **settings)
    assert reasons.startswith("2011-08-29, missing")
    assert reasons.count("2011-") == 1
