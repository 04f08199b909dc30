"""The heuristics that drop rows or choose the task, on every public log and with default settings."""

import numpy as np
import pytest

from trailvec.data.bots import drop_events, find_bot_events
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.pipeline.task_selection import describe_basket_column, select_task
from trailvec.settings import Settings

SEQUENCES = {"preset": "sequences"}
MAX_LOST_PURCHASE_FRACTION = 0.001


@pytest.mark.parametrize(
    ("path", "settings", "expected_task", "expected_dropped"),
    [
        ("online_retail", {}, "together", {"cancellation": 10_624, "duplicate": 5231}),
        ("tafeng/purchases.parquet", {}, "together", {}),
        ("tafeng/baskets.csv.gz", {}, "together", {}),
        ("complete_journey/transactions.parquet", {}, "together", {}),
        # One review predates all others by three years, and cannot be told from a wrong clock.
        ("grocery/events.csv.gz", {}, "together", {"implausible_time": 1}),
        ("yoochoose_100k/train.tsv.gz", {}, "similar", {"duplicate": 1}),
        ("deezer_ecommerce/sessions.jsonl.gz", {}, "similar", {}),
        ("diginetica/train_sessions.txt.gz", SEQUENCES, "similar", {}),
        ("nowplaying/train_sessions.txt.gz", SEQUENCES, "similar", {}),
        ("beauty/sequences.txt.gz", SEQUENCES, "similar", {}),
    ],
)
def test_real_log_has_expected_task_and_dropped_rows(
    harness, shared_data, path, settings, expected_task, expected_dropped
):
    report = harness.ingest_log(shared_data / path, **settings)
    selected_settings, _ = select_task(harness.corpus, Settings(), describe_basket_column(report))
    assert (selected_settings.task, report.dropped) == (expected_task, expected_dropped)


def test_rees46_is_a_clickstream_and_keeps_its_purchases_in_any_window(harness, shared_data):
    harness.ingest_log(shared_data / "rees46/events.csv.gz", bot_threshold=0)
    corpus = harness.corpus
    purchase = corpus.event_type_names.index("purchase")
    days = corpus.times // MICROSECONDS_PER_DAY - corpus.times.min() // MICROSECONDS_PER_DAY
    # The whole log, and the windows in which single buyers weigh most.
    for first_day, day_count in [(0, 130), (15, 30), (123, 7), (34, 3), (58, 1), (102, 1)]:
        window = drop_events(corpus, np.flatnonzero((days < first_day) | (days >= first_day + day_count)))
        is_purchase = window.kinds == purchase
        bot_indices = find_bot_events(window)
        assert is_purchase[bot_indices].sum() <= MAX_LOST_PURCHASE_FRACTION * is_purchase.sum()
        assert len(bot_indices) < 0.02 * len(window.tokens)
        assert select_task(window, Settings())[0].task == "similar"
