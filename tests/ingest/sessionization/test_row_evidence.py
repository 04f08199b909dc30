"""Duplicates, id variants and the order of tied events are decided from evidence in the rows."""

import pandas as pd
import pytest
from ingest_harness import get_timestamp, to_csv
from sample_logs import ITEM_IDS, ORDER_IDS, ORDERS, TIMES, USER_IDS


@pytest.mark.parametrize(
    ("times", "zone"),
    [
        (["2024-03-12"], "UTC"),
        (["2024-03-12 00:00:00"], "Asia/Kolkata"),
        (["1710201600"], "America/New_York"),
        (["2024-03-12T00:00-08:00", "2024-03-13T00:00-08:00"], "UTC"),
    ],
)
def test_revisit_is_not_a_duplicate_if_times_are_only_dates(harness, times, zone):
    text = to_csv([[time, item_id, time] for time in times for item_id in "aba"], ["session", "item", "time"])
    assert harness.ingest_log(text, timezone=zone).dropped == {}
    assert harness.sessions == [["a", "b", "a"]] * len(times)


def test_midnight_is_a_time_of_day_on_a_day_with_other_times(harness):
    rows = [[1, "a", "2024-03-12 00:00"]] * 2 + [[2, "a", "2024-03-12 00:01"]] + [[3, "a", "2024-03-13"]] * 2
    assert harness.ingest_log(to_csv(rows, ["session", "item", "time"])).dropped == {"duplicate": 1}
    assert harness.sessions == [["a"], ["a"], ["a", "a"]]


def test_repeated_event_id_is_a_duplicate_at_any_time(harness):
    rows = [[f"e{index}", "u", f"i{index % 3}", get_timestamp(index)] for index in range(9)]
    rows += [
        ["e1", "u", "i1", get_timestamp(500)],
        ["", "u", "i0", get_timestamp(10)],
        ["", "u", "i0", get_timestamp(11)],
        ["", "u", "i0", get_timestamp(11)],
        ["e9", "u", "i2", get_timestamp(8)],
    ]
    text = to_csv(rows, ["event_id", "user", "item", "time"])
    report = harness.ingest_log(text)
    assert report.sessions == 1
    assert report.dropped == {"duplicate_id": 1, "duplicate": 1}
    assert report.samples["duplicate_id"].line == 11
    assert report.days[0].duplicates == 2
    assert harness.ingest_log(text, event_id="").dropped == {"duplicate": 1}
    assert harness.ingest_log(text, drop_duplicates=False).dropped == {}


def test_id_variants_are_reported_and_joined_on_request(harness):
    item_ids = ["Café", "Cafe\u0301", "CAFÉ ", "Café", "7.0", "7", "07"]
    text = to_csv([[1, item_id] for item_id in item_ids], ["session", "item"])
    assert "3 item ids differ" in harness.ingest_log(text).notes[0]
    report = harness.ingest_log(text, join_twins=True, min_count=2)
    assert harness.sessions == [["Café"] * 4 + ["7"] * 2]
    assert report.dropped == {"rare_item": 1}


def test_descending_time_order_is_detected_per_file(harness):
    frame = pd.DataFrame({"user": USER_IDS, "item": ITEM_IDS, "time": TIMES.dt.floor("2min")})
    harness.write_file(frame[ORDER_IDS < 15].to_csv(index=False), "log/1.csv")
    harness.write_file(frame[ORDER_IDS >= 15][::-1].to_csv(index=False), "log/2.csv")
    harness.ingest_log(harness.directory / "log")
    assert harness.sessions == ORDERS


def test_notes_report_disjoint_ids_id_variants_and_empty_days(harness):
    views = [["u", f"i{index % 5}", get_timestamp(index), "view"] for index in range(20)]
    assert harness.ingest_log(to_csv(views)).notes == ()
    purchases = [
        ["u", item_id, get_timestamp(3 * 1440 + index), "purchase"]
        for index, item_id in enumerate(["1", "1.0", "2"])
    ]
    notes = "\n".join(harness.ingest_log(to_csv(views + purchases)).notes)
    assert "ids of purchase events hardly overlap with those of view events" in notes
    assert "1 item ids differ from another only by" in notes
    assert "2 of 4: 2024-03-13, 2024-03-14" in notes
