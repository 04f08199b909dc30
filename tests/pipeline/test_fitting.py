"""Fitting and updating models in memory, on synthetic sessions with known structure."""

import gzip
import json
import signal
import sys
import time

import numpy as np
import pyarrow as pa
import pytest
from commands import start_process
from scipy.spatial.distance import cdist
from synthetic_models import get_ids
from synthetic_sessions import build_typed_corpus, generate_chain_sessions, generate_topic_sessions, get_topic

import trailvec
from trailvec import DataError, SettingsError, TrainingError
from trailvec.data.corpus import Corpus
from trailvec.data.corpus_encoding import encode_sessions
from trailvec.pipeline.fitting import update_model
from trailvec.settings import Settings, parse_settings
from trailvec.training import train_model, trainer

pytestmark = pytest.mark.usefixtures("many_cores")

TASKS = ["similar", "together", "next"]
VECTORS_ONLY = {"dim": 24, "evaluate": False}
SMALL_EVALUATION = {"holdout": 0.025, "max_cases": 100}
"""Fitting rankers is most of a small fit's work, and is proportional to the holdout."""


def test_workers_never_outnumber_the_cores(monkeypatch):
    settings = Settings(threads=5)
    assert trainer.count_workers(settings, max_count=8) == 5
    monkeypatch.setattr(trainer, "get_cpu_count", lambda: 2)
    assert trainer.count_workers(settings, max_count=8) == 2


def compute_topic_precision(model, items, k, **options):
    """Return the fraction of the items' top `k` similar items that are from the same topic."""
    neighbour_lists = zip(items, model.similar_batch(items, k, **options), strict=True)
    return np.mean(
        [
            get_topic(item) == get_topic(other)
            for item, results in neighbour_lists
            for other in get_ids(results)
        ]
    )


def interleave_item(sessions, item_id):
    """Return the sessions with `item_id` inserted after every event."""
    return [[event for item in session for event in (item, item_id)] for session in sessions]


@pytest.mark.parametrize("task", TASKS)
def test_neighbours_come_from_the_same_topic(task):
    model = trailvec.fit(generate_topic_sessions(1000, topics=10), task=task, dim=50, **SMALL_EVALUATION)
    assert compute_topic_precision(model, model.items, 5) > 0.97
    assert model.input_vectors.shape == model.context_vectors.shape == (len(model.items), 50)
    assert (model.input_vectors is model.context_vectors) == (task == "next")
    assert model.record["loss"][-1] < model.record["loss"][0]


@pytest.mark.parametrize("settings", [{"task": "next"}, {"forward_only": True, "radius": 1}])
def test_direction_is_learned(settings):
    model = trailvec.fit(generate_chain_sessions(1000, topics=10), **SMALL_EVALUATION, **settings)
    ranked_lists = model.recommend([[f"{topic}-3", f"{topic}-4"] for topic in range(10)], k=1)
    assert [get_ids(results) for results in ranked_lists] == [[f"{topic}-5"] for topic in range(10)]


@pytest.mark.parametrize(
    "settings", [{}, {"shared_negatives": False}, {"task": "together"}, {"task": "next", "negatives": 50}]
)
def test_digest_depends_on_the_seed_and_not_on_the_thread_count(settings):
    sessions = generate_topic_sessions(6000, topics=150)
    settings = VECTORS_ONLY | {"epochs": 2} | settings
    models = [trailvec.fit(sessions, threads=threads, **settings) for threads in (1, 2, 3, 8)]
    assert len({(model.digest(), tuple(model.record["loss"])) for model in models}) == 1
    assert models[0].record["sampling"]["blocks"] == [1 if "negatives" in settings else 8]
    assert trailvec.fit(sessions, seed=1, **settings).digest() != models[0].digest()


OTHER_PROCESS_SCRIPT = """
from synthetic_sessions import generate_topic_sessions

import trailvec
from trailvec.training.sgns.epoch import run_epoch_worker

model = trailvec.fit(generate_topic_sessions(1500, topics=10), dim=16, max_cases=100, threads=3)
print(model.digest(), model.rankers, len(run_epoch_worker.stats.cache_misses))
"""


def test_another_process_gives_the_same_model_from_cached_kernels():
    model = trailvec.fit(generate_topic_sessions(1500, topics=10), dim=16, max_cases=100)
    with start_process(
        "-c", OTHER_PROCESS_SCRIPT, program=[sys.executable], PYTHONHASHSEED="random"
    ) as process:
        stdout, stderr = process.communicate()
    assert stdout == f"{model.digest()} {model.rankers} 0\n", stderr


LONG_EPOCH_SCRIPT = """
import signal, sys

from synthetic_sessions import generate_topic_sessions

import trailvec

task = sys.argv[1]
signal.signal(signal.SIGINT, signal.default_int_handler)
trailvec.fit([["a", "b"]], task=task)  # Loads the kernels.
sessions = generate_topic_sessions(40_000)
print(flush=True)
trailvec.fit(sessions, task=task, dim=1024, negatives=4000, learning_rate=1e-6, evaluate=False)
"""


@pytest.mark.parametrize("task", ["similar", "next"])
def test_sigint_stops_a_long_epoch(task):
    with start_process("-c", LONG_EPOCH_SCRIPT, task, program=[sys.executable]) as process:
        process.stdout.readline()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=10)
    assert "KeyboardInterrupt" in stderr


def test_item_order_in_baskets_has_no_effect():
    baskets = generate_topic_sessions(1000, topics=10)
    reversed_baskets = [basket[::-1] for basket in baskets]
    expected, actual = (
        trailvec.fit(sessions, task="together", dim=16, **SMALL_EVALUATION)
        for sessions in (baskets, reversed_baskets)
    )
    assert expected.metadata.report.evaluated
    assert actual.digest() == expected.digest()
    assert actual.rankers == expected.rankers
    assert actual.record["evaluation"] == expected.record["evaluation"]


@pytest.mark.parametrize("task", TASKS)
def test_weighted_event_type_scores_higher(task):
    query_count = 40
    sessions = [
        [(f"a{index}", "view"), (f"{event_type}{index}", event_type)]
        for index in range(query_count)
        for event_type in ("view", "buy")
    ]
    corpus = build_typed_corpus(sessions * 50)
    for weighted, unweighted in (("buy", "view"), ("view", "buy")):
        settings = {"task": task, "event_weights": {weighted: 6}, "forward_only": task == "similar"}
        model = train_model(corpus, parse_settings(settings))
        is_higher = []
        for index in range(query_count):
            scores = dict(model.similar(f"a{index}", 200, score="input-context"))
            is_higher.append(scores[f"{weighted}{index}"] > scores[f"{unweighted}{index}"])
        assert np.mean(is_higher) > 0.9


@pytest.mark.parametrize(("conversion", "is_linked"), [(None, False), ("buy", True)])
def test_conversion_links_items_that_share_no_window(conversion, is_linked):
    query_count = 40
    sessions = [
        [
            (f"a{index % query_count}", "view"),
            *((item, "view") for item in filler),
            (f"z{index % query_count}", "buy"),
        ]
        for index, filler in enumerate(generate_topic_sessions(2000, topics=1))
    ]
    model = train_model(build_typed_corpus(sessions), parse_settings({"radius": 2, "conversion": conversion}))
    purchases = [f"z{index}" for index in range(query_count)]
    is_correct = [
        get_ids(model.similar(f"a{index}", 1, purchases, score="input-context")) == [purchase]
        for index, purchase in enumerate(purchases)
    ]
    assert (np.mean(is_correct) > 0.8) == is_linked


@pytest.mark.parametrize("task", TASKS)
def test_defaults_are_stable_when_one_item_has_half_the_events(task):
    sessions = interleave_item([session[:3] for session in generate_topic_sessions(8000, topics=120)], "home")
    model = trailvec.fit(sessions, task=task, **VECTORS_ONLY)
    assert max(model.record["loss"]) < 1.5 * model.record["loss"][0]
    assert compute_topic_precision(model, model.items[1:500], 1, denied=["home"]) > 0.9


def test_only_paired_items_have_vectors_and_their_counts_include_all_events():
    sessions = [["single"], ["a"], ["a", "b", "a", "b"], [], ["rare", "unpaired"], ["unpaired"]]
    model = trailvec.fit(sessions, min_count=2)
    assert model.vocabulary.select(["item", "count"]).to_pydict() == {"item": ["a", "b"], "count": [3, 2]}
    assert "too small" in model.record["evaluation"]["verdict"]


def test_integer_ids_equal_their_text_in_any_container():
    texts = [["7", "10", "-3"], ["10", "99999999999999999999"]]
    integers = [[int(item) for item in session] for session in texts]
    inputs = [
        texts,
        integers,
        [np.array(integers[0]), tuple(texts[1])],
        iter([[7, "10", np.int8(-3)], integers[1]]),
    ]
    assert len({trailvec.fit(sessions, **VECTORS_ONLY).digest() for sessions in inputs}) == 1
    assert trailvec.fit([[7, 10, 7]], **VECTORS_ONLY).items == ["7", "10"]


@pytest.mark.parametrize(
    ("sessions", "settings", "error_type", "message"),
    [
        ("boots socks", {}, DataError, "list of lists"),
        (["boots", "socks"], {}, DataError, "Each session"),
        ([["a", True]], {}, DataError, "True"),
        ([[1, 2.5]], {}, DataError, "2.5"),
        ([], {}, DataError, "no events"),
        ([["a"], ["b"]], {}, DataError, "no training pairs"),
        ([["a", "b"]], {"subsample": 1e-12}, DataError, "no training pairs"),
        ([["a", "b"]], {"threads": -1}, SettingsError, "threads"),
        ([["a", "b"]], {"negatives": 0}, SettingsError, "negatives"),
        ([["a", "b"]], {"dim": 10**9}, SettingsError, "2048"),
        ([["a", "b"]], {"noise_exponent": float("nan")}, SettingsError, "finite"),
        ([["a", "b"]], {"epoch": 3}, SettingsError, "Did you mean 'epochs'"),
        ([["a", "b"]], {"cutoff": "2026-01-01"}, SettingsError, "trailvec.train"),
        (
            generate_topic_sessions(topics=3000),
            {"dim": 2048, "memory_limit": "300MB"},
            SettingsError,
            "needs about",
        ),
        (generate_topic_sessions(200), {"learning_rate": 1e6}, TrainingError, "learning_rate"),
        (
            generate_topic_sessions(200),
            {"learning_rate": 1e38, "task": "next"},
            TrainingError,
            "learning_rate",
        ),
    ],
)
def test_invalid_input_raises_an_error_that_names_it(sessions, settings, error_type, message):
    with pytest.raises(error_type, match=message):
        trailvec.fit(sessions, **settings)


def test_warm_start_keeps_known_vectors_and_handles_new_and_discontinued_items():
    previous_model = trailvec.fit([["a", "b", "discontinued"]] * 50, dim=8)
    settings = parse_settings({"dim": 8, "epochs": 1, "learning_rate": 1e-9})
    model = train_model(encode_sessions([["new", "new", "b", "b", "a"]]), settings, previous_model)
    assert model.items == ["b", "new", "a"]
    np.testing.assert_allclose(model.context_vectors[[2, 0]], previous_model.context_vectors[:2], atol=1e-6)


def test_warm_start_keeps_vectors_across_block_partitions():
    sessions = generate_topic_sessions(12_000)
    previous_model = trailvec.fit(sessions, epochs=1, **VECTORS_ONLY)
    settings = parse_settings(VECTORS_ONLY | {"epochs": 3, "learning_rate": 1e-9, "seed": 1})
    model = train_model(encode_sessions(sessions), settings, previous_model)
    assert model.record["sampling"]["blocks"] == [4]
    np.testing.assert_allclose(model.input_vectors, previous_model.input_vectors, atol=1e-5)
    np.testing.assert_allclose(model.context_vectors, previous_model.context_vectors, atol=1e-5)


@pytest.mark.parametrize(("learning_rate", "pairs_per_draw"), [(0.3, 1), (0.15, 8), (0.07, 16), (0.025, 32)])
def test_lower_learning_rate_lets_more_pairs_share_negatives(learning_rate, pairs_per_draw):
    model = trailvec.fit(generate_topic_sessions(), learning_rate=learning_rate, epochs=1, **VECTORS_ONLY)
    assert model.record["sampling"]["pairs_per_draw"] == pairs_per_draw


def test_pairs_of_a_centre_share_comparisons_in_a_large_log():
    corpus = encode_sessions(generate_topic_sessions(170_000))
    assert len(corpus.tokens) >= 1_000_000

    def train_one_epoch(**settings):
        return train_model(corpus, parse_settings(VECTORS_ONLY | {"epochs": 1, "radius": 3} | settings))

    shared = train_one_epoch(learning_rate=0.025, threads=1)
    assert train_one_epoch(learning_rate=0.025, threads=3).digest() == shared.digest()
    unshared = train_one_epoch(learning_rate=0.025, shared_negatives=False)
    default = train_one_epoch()
    assert [model.record["sampling"]["pairs_per_centre"] for model in (shared, unshared, default)] == [
        6,
        1,
        1,
    ]
    assert shared.metadata.pairs == unshared.metadata.pairs
    assert shared.metadata.loss == pytest.approx(unshared.metadata.loss, rel=0.1)
    # Before any step, each comparison has loss log 2, so the loss counts the comparisons.
    untrained = train_one_epoch(learning_rate=1e-9, collisions="keep")
    assert untrained.metadata.loss == pytest.approx([6 * np.log(2)], rel=1e-4)


def test_hit_rates_match_the_deezer_paper(shared_data):
    with gzip.open(shared_data / "deezer_ecommerce" / "sessions.jsonl.gz") as file:
        records = [json.loads(line) for line in file]
    training_sessions = [record["items"][:-1] for record in records]
    queries, targets = zip(
        *(record["items"][-2:] for record in records if record["split"] == "test"), strict=True
    )
    paper_settings = {"task": "similar", "dim": 50, "negatives": 5, "subsample": 1e-3, "learning_rate": 0.025}

    def measure_hit_rate(**settings):
        """Return HR@10 in percent, by Euclidean distance. The nearest of the 11 items is the query itself."""
        model = trailvec.fit(training_sessions, evaluate=False, threads=1, **paper_settings, **settings)
        item_indices = {item: index for index, item in enumerate(model.items)}
        query_vectors = model.input_vectors[[item_indices[query] for query in queries]]
        nearest = cdist(query_vectors, model.input_vectors).argpartition(10)[:, :11]
        target_indices = np.array([item_indices.get(target, -1) for target in targets])
        return 100 * (nearest == target_indices[:, None]).any(axis=1).mean()

    baseline = measure_hit_rate(radius=5, epochs=5, noise_exponent=0.75)
    tuned = measure_hit_rate(radius=3, epochs=140, noise_exponent=1)
    assert (baseline, tuned) == pytest.approx((22.21, 26.34), abs=2.7)
    # The two intervals overlap, but on the same cases the paper's gain of 4 points must be visible.
    assert tuned - baseline > 2


def test_item_with_half_the_events_is_replicated_and_all_blocks_are_used():
    sessions = interleave_item(generate_topic_sessions(12_000, topics=120), "dominant")
    settings = VECTORS_ONLY | {"epochs": 6}
    model = trailvec.fit(sessions, threads=1, **settings)
    assert trailvec.fit(sessions, threads=5, **settings).digest() == model.digest()
    assert model.items[0] == "dominant"
    assert model.record["sampling"]["blocks"] == [8]
    assert model.record["sampling"]["replicated_items"] == 1
    assert compute_topic_precision(model, model.items[1::10], 3) > 0.9
    # The dominant item is every other item's most probable context.
    assert np.mean((model.input_vectors[1:] @ model.context_vectors[0]) > 0) > 0.95
    frozen_settings = parse_settings(settings | {"epochs": 1, "learning_rate": 1e-9})
    warm_started = train_model(encode_sessions(sessions), frozen_settings, model)
    np.testing.assert_allclose(warm_started.input_vectors, model.input_vectors, atol=1e-5)


def test_large_vocabulary_gives_the_same_digest_on_32_threads():
    item_count = 520_000
    rng = np.random.default_rng(0)
    item_indices = rng.permutation(np.concatenate([np.arange(item_count), rng.zipf(1.5, 80_000) % 1000]))
    item_ids = pa.array(np.arange(item_count)).cast(pa.string())
    vocabulary = pa.table({"item": item_ids, "count": np.bincount(item_indices)})
    corpus = Corpus(vocabulary, item_indices.astype(np.int32), np.arange(0, len(item_indices) + 1, 4))
    serial, parallel = (
        train_model(corpus, parse_settings(VECTORS_ONLY | {"dim": 8, "epochs": 2, "threads": threads}))
        for threads in (1, 32)
    )
    assert serial.digest() == parallel.digest()
    assert serial.record["loss"] == parallel.record["loss"]
    assert serial.record["sampling"]["blocks"] == [32]
    assert serial.record["sampling"]["replicated_items"]


@pytest.mark.parametrize("task", TASKS)
def test_update_embeds_new_items_and_keeps_the_others(task):
    old_sessions = generate_topic_sessions(4000, topics=20)
    # In the new sessions, each topic's most frequent item has a new id.
    new_sessions = [
        [f"{item}x" if item.endswith("-0") else item for item in session]
        for session in generate_topic_sessions(500, topics=20, seed=1)
    ]
    settings = parse_settings({"task": task, "dim": 16})
    previous_model = train_model(encode_sessions(old_sessions), settings)
    corpus = encode_sessions([*old_sessions, *new_sessions])
    model = update_model(corpus, settings, previous_model, since=len(old_sessions))
    assert len(model.items) == len(previous_model.items) + 20
    assert sum(model.record["pairs"]) < sum(previous_model.record["pairs"]) / 2

    topics = np.array([get_topic(item) for item in model.items])
    is_new = np.array([item.endswith("x") for item in model.items])
    tables = {name: array for name, array in model.arrays.items() if name.endswith("_vectors")}
    for name, vectors in ({"input": model.input_vectors} | tables).items():
        nearest = cdist(vectors, vectors, "cosine").argsort(axis=1)[:, 1]
        is_same_topic = topics[nearest] == topics
        assert is_same_topic.mean() > 0.95, name
        assert is_same_topic[is_new].sum() >= 17, name
