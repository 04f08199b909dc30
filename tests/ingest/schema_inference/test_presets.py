"""Presets, on synthetic logs and on samples of the public ones."""

import pytest
from sample_logs import to_json_lines


@pytest.mark.parametrize(
    ("name", "preset", "row_count", "session_count", "dropped"),
    [
        ("diginetica.csv", "diginetica", 12_391, 2988, {}),
        ("ga4.parquet", "ga4", 44_180, 2338, {"event_type": 1185, "no_item": 20_545}),
        ("otto.jsonl", "otto", 862, 144, {}),
        ("retailrocket.csv", "retailrocket", 100, 93, {}),
        ("taobao.csv.gz", "taobao", 96_169, 62_116, {"implausible_time": 1}),
        ("yoochoose.dat", "yoochoose", 1000, 272, {}),
    ],
)
def test_preset_reads_its_public_log(harness, shared_data, name, preset, row_count, session_count, dropped):
    report = harness.ingest_log(shared_data / "shapes" / name, preset=preset)
    assert (report.rows, report.sessions, report.dropped) == (row_count, session_count, dropped)
    assert any("hardly overlap" in note for note in report.notes) == (preset == "ga4")


def test_online_retail_needs_no_preset_and_keeps_its_largest_basket(harness, shared_data):
    report = harness.ingest_log(shared_data / "online_retail", where="Quantity > 0")
    assert report.rows == 541_909
    assert report.dropped == {"where": 10_624, "duplicate": 5231}
    assert report.session_lengths["max"] == 1114
    assert "every Saturday" in report.notes[-1]


def test_diginetica_events_are_ordered_by_timeframe(harness):
    harness.ingest_log(
        "session_id;user_id;item_id;timeframe;eventdate\n1;NA;b;1000;2016-05-09\n1;4;a;999;2016-05-09\n"
    )
    assert harness.sessions == [["a", "b"]]


def test_otto_users_are_split_at_the_session_gap(harness):
    events = [
        {"aid": index, "ts": 1659304800000 + minute * 60_000, "type": "clicks"}
        for index, minute in enumerate([0, 1, 99])
    ]
    harness.ingest_log(harness.write_file(to_json_lines([{"session": 0, "events": events}]), "otto.jsonl"))
    assert harness.sessions == [["0", "1"], ["2"]]


def test_ga4_json_gives_one_row_per_item(harness):
    def build_event(session_id, second, item_ids):
        return {
            "event_timestamp": str((1_700_000_000 + second) * 10**6),
            "event_name": "view_item",
            "user_pseudo_id": "1.2",
            "event_params": [{"key": "ga_session_id", "value": {"int_value": session_id}}],
            "items": [{"item_id": item_id, "item_name": item_id.upper()} for item_id in item_ids],
        }

    events = [
        build_event("5", 0, ["b", "a", "(not set)"]),
        build_event("5", 1, []),
        build_event("6", 2, ["c"]),
    ]
    report = harness.ingest_log(harness.write_file(to_json_lines(events), "ga4.json"))
    assert report.preset == "ga4"
    assert report.rows == 5
    assert harness.sessions == [["b", "a"], ["c"]]


def test_ga4_batch_is_ordered_after_a_first_block_without_items(harness):
    def build_event(item_ids, page_id=0, event_index=0):
        return {
            "event_timestamp": "1700000000000000",
            "event_name": "view_item" if item_ids else "page_view",
            "user_pseudo_id": "1.2",
            "event_params": [
                {"key": "ga_session_id", "value": {"int_value": "5", "string_value": "x" * 2000}}
            ],
            "batch_page_id": page_id,
            "batch_event_index": event_index,
            "items": [{"item_id": item_id} for item_id in item_ids],
        }

    page_views = [build_event([])] * 1200
    item_views = [build_event(["c"], 2, 1), build_event(["b"], 1, 10), build_event(["a"], 1, 9)]
    harness.ingest_log(harness.write_file(to_json_lines(page_views + item_views), "ga4.json"))
    assert harness.sessions == [["a", "b", "c"]]
