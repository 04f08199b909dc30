"""Pair generation for windows, baskets, subsampling and event types, and the plan that records it."""

from collections import Counter

import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from synthetic_sessions import build_typed_corpus, generate_topic_sessions

from trailvec import SettingsError
from trailvec.data.corpus_encoding import encode_sessions
from trailvec.settings import parse_settings
from trailvec.training import plan_pairs, train_model, write_pairs
from trailvec.training.pairs import build_pair_source, iter_pair_chunks
from trailvec.training.schedule import FULL_TRAINING
from trailvec.training.sequences import select_sequences

SESSIONS = st.lists(st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=30), min_size=1, max_size=12)


def count_pairs(sessions, chunk_events=1000, **options):
    """Return the first epoch's count of each (centre id, context id), from a list of sessions or a corpus."""
    settings = parse_settings(options)
    corpus = encode_sessions(sessions) if isinstance(sessions, list) else sessions
    sequences = select_sequences(corpus, settings)
    item_ids = sequences.vocabulary["item"].to_pylist()
    counts = Counter()
    for chunk in iter_pair_chunks(build_pair_source(sequences, settings, chunk_events), epoch=0):
        item_pairs = sequences.tokens[chunk].tolist()
        counts.update((item_ids[centre], item_ids[context]) for centre, context in item_pairs)
    return counts


@given(SESSIONS, st.integers(1, 6), st.integers(1, 9), st.booleans())
def test_fixed_windows_stay_inside_sessions(sessions, radius, chunk_events, forward_only):
    expected = Counter(
        (centre, context)
        for session in sessions
        for i, centre in enumerate(session)
        for j, context in enumerate(session)
        if 0 < (j - i if forward_only else abs(j - i)) <= radius
    )
    assume(expected)
    pairs = count_pairs(sessions, chunk_events, radius=radius, shrink_window=False, forward_only=forward_only)
    assert pairs == expected


@given(SESSIONS, st.integers(1, 9), st.sampled_from(["similar", "together", "next"]))
def test_chunk_size_does_not_change_the_pairs(sessions, chunk_events, task):
    settings = {"task": task, "radius": 2, "subsample": 0.03}
    sessions = [*sessions, ["a", "b"]]
    assert count_pairs(sessions, chunk_events, **settings) == count_pairs(sessions, **settings)


def test_shrinking_windows_weight_contexts_by_distance():
    pairs = count_pairs([list("abcde")] * 4000, radius=4)
    frequencies = [pairs["a", context] / 4000 for context in "bcde"]
    assert frequencies == pytest.approx([1, 0.75, 0.5, 0.25], abs=0.03)


def test_subsampling_drops_only_frequent_items():
    sessions = [["common", f"x{index}", f"y{index}"] for index in range(3000)]
    pairs = count_pairs(sessions, subsample=1e-2, shrink_window=False)
    assert all(pairs[f"x{index}", f"y{index}"] == 1 for index in range(3000))
    retained_fraction = sum(pairs["common", f"x{index}"] for index in range(3000)) / 3000
    assert retained_fraction == pytest.approx(0.03**0.5 + 0.03, abs=0.02)


def test_long_session_is_not_truncated():
    pairs = count_pairs([[str(index) for index in range(25_000)]], radius=1)
    assert pairs.total() == 2 * 24_999
    assert pairs["24999", "24998"] == 1


def test_basket_pairs_are_complete_when_small_and_linear_when_large():
    expected = Counter((centre, context) for centre in "abc" for context in "abc" if centre != context)
    assert count_pairs([list("cabca")], task="together") == expected
    pairs = count_pairs([[str(index) for index in range(5000)]], task="together", radius=3)
    assert pairs.total() == 5000 * 6
    assert all(centre != context for centre, context in pairs)


def test_event_weights_repeat_pairs_and_conversions_pair_at_any_distance():
    corpus = build_typed_corpus([[("a", "view"), ("b", "view"), ("c", "view"), ("z", "buy")]] * 2000)
    weighted_pairs = count_pairs(corpus, radius=1, event_weights="Buy=2.5")
    assert weighted_pairs["c", "z"] == pytest.approx(5000, rel=0.02)
    assert weighted_pairs["z", "c"] == 2000
    assert weighted_pairs["a", "z"] == 0
    assert count_pairs(corpus, radius=1, conversion="buy")["a", "z"] == 2000
    with pytest.raises(SettingsError, match=r"'purchase'.*buy, view"):
        count_pairs(corpus, conversion="purchase")


@pytest.mark.parametrize("task", ["similar", "together", "next"])
def test_plan_export_and_training_have_equal_pair_counts(task, tmp_path):
    corpus = encode_sessions(generate_topic_sessions(800))
    settings = parse_settings({"task": task, "epochs": 3, "subsample": 1e-3, "dim": 8})
    plan = plan_pairs(corpus, settings, (FULL_TRAINING,))
    write_pairs(corpus, settings, plan, tmp_path / "pairs.parquet")
    exported_counts = Counter(pq.read_table(tmp_path / "pairs.parquet")["epoch"].to_pylist())
    assert [exported_counts[epoch] for epoch in (1, 2, 3)] == train_model(corpus, settings).metadata.pairs
    assert exported_counts[2] != exported_counts[1] == plan.first_epoch_pairs
