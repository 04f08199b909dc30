"""Floods are dropped or bounded, buyers are kept, and the result does not depend on the shard count."""

from collections import Counter
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ingest_harness import HEADER, START

from trailvec.data.bots import drop_events, find_bot_events
from trailvec.data.corpus import Corpus
from trailvec.ingest import merge_shards, sessionize_shard, stage_log
from trailvec.ingest.sessionization import batches
from trailvec.settings import Settings

TARGET = "target"


def make_shopper_rows(seed=0):
    """Return 150 users' sessions of 1 to 8 events, many of which start at the same time."""
    rng = np.random.default_rng(seed)
    rows = []
    for user in range(150):
        start = START + timedelta(hours=int(rng.integers(100)))
        for step in range(rng.integers(1, 9)):
            event_type = "purchase" if rng.random() < 0.1 else "view"
            rows.append([f"u{user}", f"i{rng.integers(60)}", start + timedelta(seconds=step), event_type])
    return rows


def make_session_rows(user, items, event_types=("view",), hour=0):
    """Return one session of these items, cycling through event_types."""
    start = START + timedelta(hours=hour)
    return [
        [user, item, start + timedelta(seconds=step), event_types[step % len(event_types)]]
        for step, item in enumerate(items)
    ]


def interleave_target(pair_count):
    """Return item ids in which TARGET alternates with other items."""
    return [item for step in range(pair_count) for item in (TARGET, f"i{step % 20}")]


def to_table(rows):
    return pa.table(list(zip(*rows, strict=True)), HEADER)


def count_target_events(corpus):
    items = corpus.vocabulary["item"].take(corpus.tokens).to_pylist()
    return Counter(
        corpus.event_type_names[code]
        for item, code in zip(items, corpus.kinds, strict=True)
        if item == TARGET
    )


@pytest.mark.parametrize(
    "event_types",
    [["view"], ["purchase"], ["purchase", *["view"] * 79], ["view", "cart", "purchase"]],
    ids=["views", "purchases", "one purchase", "even mix"],
)
def test_flood_is_dropped_entirely(harness, event_types):
    rows = make_shopper_rows()
    expected = harness.ingest_log(to_table(rows))
    for bot in range(5):
        rows += make_session_rows(f"bot{bot}", interleave_target(40), event_types)
    report = harness.ingest_log(to_table(rows))
    assert (report.digest, report.dropped) == (expected.digest, {"bot": 400})


def test_flood_spread_over_days_keeps_only_its_purchase(harness):
    rows = make_shopper_rows() + make_session_rows("bot", [TARGET], ["purchase"], hour=5)
    for day in range(10):
        rows += make_session_rows("bot", interleave_target(6), hour=24 * day)
    assert harness.ingest_log(to_table(rows)).dropped == {"bot": 120}
    assert count_target_events(harness.corpus) == {"purchase": 1}


@pytest.mark.parametrize("event_type", ["view", "purchase"])
def test_flood_of_one_item_keeps_one_event_a_day(harness, event_type):
    harness.ingest_log(to_table(make_shopper_rows() + make_session_rows("bot", [TARGET] * 100, [event_type])))
    assert count_target_events(harness.corpus) == {event_type: 1}


def test_buyer_who_reloads_a_page_keeps_every_purchase(harness):
    session_rows = make_session_rows("buyer", [TARGET] * 80, ["view", "view", "view", "purchase"])
    harness.ingest_log(to_table(make_shopper_rows() + session_rows))
    assert count_target_events(harness.corpus) == {"view": 1, "purchase": 20}


def test_daily_repeat_purchase_is_not_a_flood(harness):
    rows = make_shopper_rows()
    for day in range(60):
        rows += make_session_rows("regular", [TARGET, f"i{day}"], hour=24 * day)
    assert harness.ingest_log(to_table(rows)).dropped == {}


def test_sessions_stay_in_time_order_after_losing_their_first_event(harness):
    rows = make_shopper_rows() + make_session_rows("bot", [TARGET] * 60)
    rows += make_session_rows("bot", [TARGET, "i1"], hour=1.99999)
    rows += make_session_rows("other", ["i2"], hour=2)
    harness.ingest_log(to_table(rows), bot_threshold=0)
    in_memory = drop_events(harness.corpus, find_bot_events(harness.corpus))
    assert harness.ingest_log(to_table(rows)).dropped == {"bot": 60}
    for corpus in (in_memory, harness.corpus):
        corpus.validate()
        assert (np.diff(corpus.get_start_times()) >= 0).all()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@settings(max_examples=5)
@example(seed=0, shard_count=3, floods=[(40, 7, True), (55, 50, False)])
@given(
    seed=st.integers(0, 1000),
    shard_count=st.integers(2, 6),
    floods=st.lists(
        st.tuples(st.integers(40, 70), st.integers(0, 99), st.booleans()), min_size=1, max_size=3
    ),
)
def test_corpus_without_bots_is_identical_for_any_shard_count(tmp_path_factory, seed, shard_count, floods):
    rows = make_shopper_rows(seed)
    for bot, (count, hour, is_interleaved) in enumerate(floods):
        items = interleave_target(count) if is_interleaved else [TARGET] * count
        rows += make_session_rows(f"bot{bot}", items, hour=hour)
    staged = stage_log(to_table(rows), Settings(), tmp_path_factory.mktemp("corpus"))
    results = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        for count in (1, shard_count):
            for shard in range(count):
                sessionize_shard(staged, Settings(), shard, count)
            results.append((merge_shards(staged, Settings(), count), read_files(staged.directory)))
            monkeypatch.setattr(batches, "BATCH_EVENT_COUNT", 100)
    assert results[0] == results[1]
    assert results[0][0].dropped["bot"] >= 39
    assert results[0][0].events == len(Corpus.open(staged.directory).tokens)
