"""Corruptions of only some users' rows, valid changes that resemble them, and outlier dates."""

from datetime import timedelta

import damage
import polars as pl
import pytest
from commands import get_day
from deployment import build_untrained_version, simulate_rows
from replay import read_log

from trailvec.data.day_decision import DayDecision
from trailvec.gate.calendar import get_end_time, is_recurring_closure
from trailvec.gate.day_decisions import list_excluded_days
from trailvec.gate.decision import check_data
from trailvec.gate.freshness import check_feed_freshness
from trailvec.gate.results import FailureCode
from trailvec.gate.versions import VersionPair
from trailvec.settings import parse_settings

NEW_DAYS = [get_day(22), get_day(23), get_day(24)]
event_date = pl.col("time").dt.date()


@pytest.fixture(scope="module")
def long_log():
    return simulate_rows(40_000, day_count=40).drop("event")


@pytest.fixture(scope="module")
def rows(long_log):
    return long_log.filter(event_date <= NEW_DAYS[-1])


@pytest.fixture(scope="module")
def champion(rows):
    return build_version(rows.filter(event_date < NEW_DAYS[0]))


def build_version(rows, **settings):
    return build_untrained_version(rows, parse_settings({"task": "next"} | settings))


def run_checks(rows, champion, **settings):
    return check_data(VersionPair(build_version(rows, **settings), champion), {}, parse_settings(settings))


def get_day_codes(decision):
    return {day: failure.code for day, failure in decision.days.failures.items()}


@pytest.mark.parametrize(
    ("corrupt", "expected_code"),
    [
        (damage.use_variant_ids(0.25), FailureCode.REPLACED_IDS),
        (damage.use_variant_ids(0.6), FailureCode.REPLACED_IDS),
        (damage.use_lowercase_ids(0.05), FailureCode.ALTERED_IDS),
        (damage.use_lowercase_ids(0.4), FailureCode.ALTERED_IDS),
        (damage.truncate_ids(0.4), FailureCode.ALTERED_IDS),
        (damage.truncate_ids(0.4, removed_characters=3), FailureCode.ALTERED_IDS),
        (damage.drop_platform(0.55), FailureCode.LOW_VOLUME),
    ],
)
def test_partly_corrupt_days_are_all_rejected(rows, champion, corrupt, expected_code):
    decision = run_checks(damage.on_days(NEW_DAYS, corrupt)(rows), champion)
    assert get_day_codes(decision) == dict.fromkeys(NEW_DAYS, expected_code)


@pytest.mark.parametrize(
    "transform",
    [
        damage.add_flash_sale(1, item_count=5),
        damage.launch_category(0.3),
        damage.add_country(0.5),
        damage.add_country(0.15),
    ],
    ids=["flash sale", "launch", "large country", "small country"],
)
def test_valid_changes_pass(rows, champion, transform):
    assert run_checks(damage.on_days(NEW_DAYS, transform)(rows), champion).reasons == ()


def test_replaced_item_ids_are_rejected_despite_new_user_ids(rows, champion):
    def migrate_users(rows):
        migrated_rows = damage.use_variant_ids(1)(damage.copy_users(rows, 0.6, "-app"))
        return pl.concat([damage.drop_platform(0.6)(rows), migrated_rows])

    decision = run_checks(damage.on_days(NEW_DAYS, migrate_users)(rows), champion)
    assert get_day_codes(decision) == dict.fromkeys(NEW_DAYS, FailureCode.REPLACED_IDS)


def test_variant_ids_are_rejected_where_session_ids_span_days(rows):
    long_sessions = rows.with_columns(session="user")
    champion = build_version(long_sessions.filter(event_date < NEW_DAYS[0]))
    decision = run_checks(damage.on_days(NEW_DAYS, damage.use_variant_ids(0.6))(long_sessions), champion)
    assert get_day_codes(decision) == dict.fromkeys(NEW_DAYS, FailureCode.REPLACED_IDS)


def test_ids_of_a_rejected_day_are_rejected_again_at_high_volume(rows):
    anonymous_rows = rows.select("item", "time", session=pl.col("user") + event_date.cast(pl.String))
    busy_rows = damage.on_days(NEW_DAYS[1:], damage.multiply_users(3))(anonymous_rows)
    corrupt_rows = damage.on_days(NEW_DAYS, damage.use_variant_ids(0.6))(busy_rows)
    decision = run_checks(corrupt_rows, build_version(anonymous_rows, cutoff=NEW_DAYS[0]))
    assert get_day_codes(decision) == dict.fromkeys(NEW_DAYS, FailureCode.REPLACED_IDS)


def test_ids_altered_on_every_day_are_rejected(rows, champion):
    (reason,) = run_checks(damage.use_lowercase_ids(0.4)(rows), champion).reasons
    assert "truncated or in another case" in reason


def test_valid_log_passes_against_a_champion_with_variant_ids(rows):
    corrupt_champion = build_version(damage.on_days(NEW_DAYS, damage.use_variant_ids(0.6))(rows))
    assert run_checks(rows, corrupt_champion).reasons == ()


def test_single_day_without_a_platform_is_rejected(rows, champion):
    corrupt_rows = damage.on_days(NEW_DAYS, damage.drop_platform(0.55))(rows)
    decision = run_checks(corrupt_rows, champion, cutoff=NEW_DAYS[1])
    assert get_day_codes(decision) == {NEW_DAYS[0]: FailureCode.LOW_VOLUME}


def test_end_of_a_long_sale_is_not_low_volume(rows):
    sale_rows = damage.on_days(map(get_day, range(12, 22)), damage.multiply_users(3))(rows)
    assert run_checks(sale_rows, build_version(sale_rows, cutoff=NEW_DAYS[0])).reasons == ()


def test_lasting_decline_becomes_the_baseline(long_log, champion):
    declined_rows = damage.on_days(map(get_day, range(22, 41)), damage.drop_platform(0.55))(long_log)
    assert list(run_checks(declined_rows, champion).days.rejected) == list(map(get_day, range(22, 29)))


@pytest.mark.parametrize("transform", [damage.add_future_rows(3, 3), damage.advance_clocks(0.02, 30)])
def test_rows_dated_ahead_affect_neither_this_run_nor_the_next(rows, champion, transform):
    assert run_checks(transform(rows), champion).reasons == ()
    skewed_champion = build_version(transform(rows.filter(event_date < NEW_DAYS[0])))
    assert get_end_time(skewed_champion.ingestion_report).date() == get_day(21)
    decision = run_checks(rows, skewed_champion, cutoff=NEW_DAYS[1])
    assert decision.reasons == ()
    assert not decision.has_earlier_cutoff
    # Days that the champion holds only through those rows are still checked as new.
    decision = run_checks(rows.filter(event_date != NEW_DAYS[0]), skewed_champion)
    assert list(decision.days.rejected) == NEW_DAYS[:1]


def test_stale_feed_is_detected_despite_rows_dated_ahead(rows):
    settings = {"cutoff": get_day(30)}
    report = build_version(damage.add_future_rows(3, 5)(rows), **settings).ingestion_report
    assert f"last event was at {NEW_DAYS[-1]}" in check_feed_freshness(report, parse_settings(settings))


@pytest.mark.parametrize(("row_count", "expected_days"), [(0, NEW_DAYS[:1]), (3, NEW_DAYS[:1]), (1000, [])])
def test_rejected_day_is_excluded_until_it_is_supplied_again(rows, row_count, expected_days):
    day_decisions = {NEW_DAYS[0]: DayDecision(reason="altered ids", fingerprint="other")}
    version = build_version(damage.on_days(NEW_DAYS[:1], lambda rows: rows.head(row_count))(rows))
    assert list_excluded_days(day_decisions, version.ingestion_report) == expected_days


def test_empty_day_passes_after_three_similar_closures(rows):
    open_rows = rows.filter(~event_date.is_in([get_day(4), get_day(10), get_day(19), get_day(23)]))
    assert run_checks(open_rows, build_version(open_rows, cutoff=NEW_DAYS[0])).reasons == ()


def test_outages_and_shorter_closures_do_not_make_a_closure_recurring():
    closed_days = [get_day(number) for number in (4, 10, 19, 30, 31)]
    row_counts = {get_day(number): 100 for number in range(1, 40) if get_day(number) not in closed_days}
    assert is_recurring_closure(get_day(30), row_counts, rejected_days=[])
    assert not is_recurring_closure(get_day(30), row_counts, rejected_days=[get_day(10)])
    assert not is_recurring_closure(get_day(31), row_counts, rejected_days=[])


@pytest.mark.usefixtures("shared_data")
def test_online_retail_passes_before_christmas():
    rows = read_log("online_retail").filter(event_date >= pl.date(2011, 10, 15))
    last_day = rows["time"].max().date()
    champion = build_version(rows, cutoff=last_day - timedelta(21), task="together")
    assert run_checks(rows, champion, task="together").reasons == ()
