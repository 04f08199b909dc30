"""The rules that drop rows and split the rest into sessions."""

import math
from collections import Counter, defaultdict, namedtuple
from datetime import UTC, date
from itertools import groupby
from operator import attrgetter

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ingest_harness import IngestHarness, get_timestamp, to_csv

from trailvec import DataError, SettingsError

SESSION_HEADER = ["user_id", "session_id", "item_id", "timestamp"]


def format_views(*events):
    """Return a CSV log with a view for each (user, item, minute)."""
    return to_csv([[user, item, get_timestamp(minute), "view"] for user, item, minute in events])


def test_session_ends_only_after_more_than_session_gap(harness):
    log = format_views(("u", "a", 0), ("u", "b", 30), ("u", "c", 60.02), ("v", "d", 1))
    harness.ingest_log(log)
    assert harness.sessions == [["a", "b"], ["d"], ["c"]]
    harness.ingest_log(log, session_gap="1h")
    assert harness.sessions == [["a", "b", "c"], ["d"]]


def test_session_ids_set_boundaries_unless_session_gap_is_set(harness):
    log = to_csv(
        [["u", 1, "a", get_timestamp(0)], ["u", 2, "b", get_timestamp(1)], ["u", 1, "c", get_timestamp(500)]],
        SESSION_HEADER,
    )
    harness.ingest_log(log)
    assert harness.sessions == [["a", "c"], ["b"]]
    harness.ingest_log(log, session_gap="30m")
    assert harness.sessions == [["a"], ["b"], ["c"]]


def test_anonymous_rows_join_a_sole_user_and_users_never_share_a_session(harness):
    id_pairs = [
        ("", 1),
        ("u", 1),
        ("NA", 1),
        ("u", 2),
        ("v", 2),
        ("null", 2),
        ("", ""),
        (" ", "NULL"),
        ("w", ""),
    ]
    report = harness.ingest_log(
        to_csv(
            [[*id_pair, "abcdefghi"[index], get_timestamp(index)] for index, id_pair in enumerate(id_pairs)],
            SESSION_HEADER,
        )
    )
    assert harness.sessions == [["a", "b", "c"], ["d"], ["e"], ["f"], ["i"]]
    assert report.dropped == {"no_user": 2}


def test_anonymous_ids_setting_adds_placeholders(harness):
    assert harness.ingest_log(format_views(("0", "a", 0), ("1", "b", 1)), anonymous_ids="0,-1").dropped == {
        "no_user": 1
    }


def test_ties_keep_file_and_row_order(harness):
    second = harness.write_file(format_views(("u", "b", 0), ("u", "a", 0)), "2.csv")
    first = harness.write_file(format_views(("u", "z", 0), ("u", "y", 1)), "1.csv")
    report = harness.ingest_log([second, first])
    assert harness.sessions == [["z", "b", "a", "y"]]
    assert report.tied_share == pytest.approx(2 / 3)


def test_duplicates_must_match_in_every_column(harness):
    rows = [
        ["u", "a", get_timestamp(0), "x"],
        ["u", "a", get_timestamp(0), "y"],
        ["u", "a", get_timestamp(0), "x"],
        ["u", "a", get_timestamp(1), "x"],
    ]
    log = to_csv(rows, ["user", "item", "time", "page"])
    report = harness.ingest_log(log)
    assert (report.events, report.dropped, report.repeats) == (3, {"duplicate": 1}, 2)
    assert report.samples["duplicate"].line == 4
    assert harness.ingest_log(log, drop_duplicates=False).events == 4
    assert harness.ingest_log(log, drop_repeats=True).dropped == {"duplicate": 1, "repeat": 2}


def test_rows_after_cutoff_do_not_affect_the_corpus(harness):
    header = [*SESSION_HEADER, "title"]
    before = [
        ["u", 1, "a", get_timestamp(0), "Old"],
        ["", 1, "b", get_timestamp(1), "B"],
        ["u", 1, "b", get_timestamp(2), "B"],
    ]
    after = [["v", 1, "a", get_timestamp(10 + index), "New"] for index in range(9)]
    results = []
    for rows in (before, before + after):
        report = harness.ingest_log(to_csv(rows, header), cutoff=get_timestamp(10), bot_threshold=5)
        results.append((report.digest, report.days, harness.corpus.vocabulary, harness.sessions))
    assert results[0] == results[1]
    assert harness.sessions == [["a", "b", "b"]]
    assert report.dropped == {"after_cutoff": 9}


def test_lookback_counts_from_cutoff_or_newest_plausible_event(harness):
    days = [("u", f"d{day}", day * 1440) for day in range(5)]
    log = format_views(*days, ("u", "outlier", 60 * 365 * 1440))
    report = harness.ingest_log(log, lookback="2d")
    assert harness.sessions == [["d2"], ["d3"], ["d4"]]
    assert report.dropped == {"implausible_time": 1, "before_since": 2}
    assert report.since == get_timestamp(2 * 1440).replace(tzinfo=UTC)
    harness.ingest_log(log, lookback="2d", cutoff=get_timestamp(3 * 1440))
    assert harness.sessions == [["d1"], ["d2"]]
    harness.ingest_log(log, lookback="2d", since=get_timestamp(4 * 1440))
    assert harness.sessions == [["d4"]]


def test_day_fingerprint_depends_only_on_row_content(harness):
    events = [("u", "a", 0), ("u", "b", 1440), ("v", "c", 1441)]
    original = harness.ingest_log(format_views(*events))
    with_exclusion = harness.ingest_log(format_views(*events[::-1]), excluded_days=[date(2024, 3, 13)])
    assert with_exclusion.dropped == {"left_out_day": 2}
    assert [(day.rows, day.events) for day in with_exclusion.days] == [(1, 1), (2, 0)]
    assert [day.fingerprint for day in original.days] == [day.fingerprint for day in with_exclusion.days]
    changed = harness.ingest_log(format_views(*events[:2], ("v", "x", 1441)))
    day_pairs = zip(original.days, changed.days, strict=True)
    assert [before.fingerprint == after.fingerprint for before, after in day_pairs] == [True, False]


def test_bot_threshold_drops_long_sessions_but_not_wholesale_baskets(harness):
    bot = [("bot", f"i{index}", index / 60) for index in range(2001)]
    basket = [("shop", f"i{index}", 0) for index in range(25_000)]
    report = harness.ingest_log(format_views(*bot, *basket))
    assert (report.dropped, report.session_lengths["max"]) == ({"bot": 2001}, 25_000)
    assert harness.ingest_log(format_views(*bot), bot_threshold=0).events == 2001


def test_impressions_and_negative_events_are_kept_only_on_request(harness):
    event_types = [
        " View",
        "VIEW ",
        "remove_from_cart",
        "Product Impression",
        "unlike",
        "like",
        "returning_visit",
    ]
    log = to_csv([["u", f"i{index}", get_timestamp(index), name] for index, name in enumerate(event_types)])
    assert harness.ingest_log(log).event_mix == {"view": 2, "like": 1, "returning_visit": 1}
    first_types = [harness.corpus.event_type_names[code] for code in harness.corpus.kinds[:3]]
    assert first_types == ["view", "view", "like"]
    report = harness.ingest_log(log, event_types="View, remove_from_cart, purchase")
    assert report.event_mix == {"view": 2, "remove_from_cart": 1}
    assert "'purchase', which never occurs" in report.notes[0]
    with pytest.raises(DataError, match=r"No events are left.*'veiw', which never occurs. The log has: view"):
        harness.ingest_log(log, event_types="veiw")


def test_min_count_drops_rare_items_and_emptied_sessions(harness):
    report = harness.ingest_log(
        format_views(("u", "x", 0), ("u", "a", 3), ("v", "y", 1), ("w", "a", 2), ("w", "a", 4)), min_count=2
    )
    assert harness.sessions == [["a", "a"], ["a"]]
    assert (report.dropped, report.samples["rare_item"].line) == ({"rare_item": 2}, 2)


def test_item_gets_its_most_frequent_label(harness):
    names = ["damaged", "Mug ", "", "", "", "Mug"]
    rows = [["u", "a", get_timestamp(index), name] for index, name in enumerate(names)] + [
        ["u", "b", get_timestamp(9), ""]
    ]
    harness.ingest_log(to_csv(rows, ["user", "item", "time", "product_name"]))
    assert harness.corpus.vocabulary["label"].to_pylist() == ["Mug", None]


def test_log_without_times_keeps_row_order(harness):
    log = "order_id,sku\n9,b\n2,z\n9,a\n2,y\n9,b\n"
    report = harness.ingest_log(log)
    assert harness.sessions == [["b", "a", "b"], ["z", "y"]]
    assert (harness.corpus.times, harness.corpus.kinds) == (None, None)
    assert (report.span, report.days) == (None, ())
    assert report.dropped == {}
    with pytest.raises(SettingsError, match="cutoff is set, but the log has no time column"):
        harness.ingest_log(log, cutoff="2024-01-01")


def test_only_samples_and_quarantine_file_hold_user_ids(harness):
    report = harness.ingest_log(
        format_views(*[("alice", "a", index // 2) for index in range(4)]) + "alice,a,soon,view\n"
    )
    assert "alice" in report.format_summary()
    assert "alice" not in report.model_dump_json(exclude={"samples"}) + report.format_summary(
        include_samples=False
    )
    assert [file.name for file in harness.output.iterdir() if b"alice" in file.read_bytes()] == [
        "set_aside.jsonl"
    ]


def compute_reference_sessions(rows, drop_repeats, bot_threshold):
    """Return each session's items by the rules of sql/sessions.sql, in plain Python."""
    rows = [row for row in dict.fromkeys(rows) if row.user or row.session]
    session_users = defaultdict(set)
    for row in rows:
        if row.user:
            session_users[row.session].add(row.user)

    partitions = defaultdict(list)
    for row in sorted(rows, key=attrgetter("minute")):
        is_split_by_user = not row.session or len(session_users[row.session]) > 1
        partition = partitions[row.session, row.user if is_split_by_user else None]
        if not partition or (not row.session and row.minute - partition[-1][-1].minute > 30):
            partition.append([])
        partition[-1].append(row)

    sessions = [session for partition in partitions.values() for session in partition]
    sessions = [session for session in sessions if len({row.minute for row in session}) <= bot_threshold]
    if drop_repeats:
        sessions = [[next(run) for _, run in groupby(session, attrgetter("item"))] for session in sessions]
    end_marker = (math.inf, "")
    sessions.sort(key=lambda session: [*((row.minute, row.item) for row in session), end_marker])
    return [[row.item for row in session] for session in sessions]


Row = namedtuple("Row", ["user", "session", "item", "minute"])
ROW_STRATEGY = st.builds(
    Row,
    st.sampled_from([None, "u", "v", "w"]),
    st.sampled_from([None, "1", "2", "3"]),
    st.sampled_from("abc"),
    st.sampled_from([0, 1, 30, 31, 62, 200]),
)


@settings(max_examples=30)
@given(st.lists(ROW_STRATEGY, min_size=12, max_size=40), st.booleans(), st.sampled_from([2, 3, 4, 2000]))
def test_sessions_match_reference_implementation(tmp_path_factory, rows, drop_repeats, bot_threshold):
    rows = [*rows, Row("x", None, "a", 5)]
    values = [(row.user, row.session, row.item, get_timestamp(row.minute)) for row in rows]
    log = pa.table(list(zip(*values, strict=True)), SESSION_HEADER)
    harness = IngestHarness(tmp_path_factory.mktemp("log"))
    harness.ingest_log(log, user="user_id", drop_repeats=drop_repeats, bot_threshold=bot_threshold)
    assert harness.sessions == compute_reference_sessions(rows, drop_repeats, bot_threshold)
    expected_counts = Counter(item for session in harness.sessions for item in session)
    vocabulary = harness.corpus.vocabulary.to_pylist()
    assert [(row["item"], row["count"]) for row in vocabulary] == sorted(expected_counts.items())
