"""The linear item-to-item model: its weights, its limits, and its use by rankers and updates."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_sessions import build_timed_corpus, generate_topic_sessions, get_topic
from threadpoolctl import threadpool_limits

from trailvec.data.corpus_encoding import encode_events
from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray, compute_offsets
from trailvec.data.session_input import parse_histories
from trailvec.evaluation import run_holdout_evaluation
from trailvec.evaluation.external_models import fit_baselines_before
from trailvec.pipeline.fitting import update_model
from trailvec.ranking.config import BaseScorerConfig, RankerConfig, build_vector_rankers
from trailvec.ranking.ease import EASE_ARRAY_NAMES, EaseModel
from trailvec.ranking.features import FeatureExtractor
from trailvec.ranking.scoring import generate_candidates
from trailvec.ranking.tables import RankingTables
from trailvec.settings import parse_settings
from trailvec.training.sequences import select_sequences
from trailvec.training.statistics import TrainingPeriod, ease

SETTINGS = parse_settings({"task": "together", "dim": 8, "epochs": 1, "threads": 1, "min_count": 1})
RIDGE_PENALTY = 3.0


def to_ragged_array(rows):
    return RaggedArray(np.concatenate(rows), compute_offsets(np.array([len(row) for row in rows])))


def generate_groups(item_count, group_count):
    """Return random groups of 2 to 11 distinct items, in which items with low indices are more frequent."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.sqrt(np.arange(1, item_count + 1))
    sizes = rng.integers(2, 12, group_count)
    return to_ragged_array(
        [rng.choice(item_count, size, False, frequencies / frequencies.sum()) for size in sizes]
    )


def solve_unweighted(groups, item_count):
    return ease.solve_ease(groups, np.ones(len(groups.values)), item_count, RIDGE_PENALTY)


def to_dense_weights(model, item_count):
    weights = np.zeros((item_count, item_count))
    weights[model.items[:, None], model.items[model.columns]] = model.weights
    return weights


def fit_weights_by_id(corpus, settings, until=None):
    """Return a function of two item ids that gives the first's weight in the second's score."""
    period = TrainingPeriod(corpus, until, select_sequences(corpus, settings, until), settings)
    weights = to_dense_weights(EaseModel(*ease.fit_ease(period).values()), period.item_count)
    item_ids = period.sequences.vocabulary["item"].to_pylist()
    return lambda first, second: weights[item_ids.index(first), item_ids.index(second)]


def test_weights_equal_a_ridge_regression_of_each_item_on_the_others(monkeypatch):
    monkeypatch.setattr(ease, "_ROW_BATCH_SIZE", 7)
    groups = generate_groups(30, 400)
    occurrence_weights = np.random.default_rng(1).uniform(0.1, 5, len(groups.values))
    actual = to_dense_weights(ease.solve_ease(groups, occurrence_weights, 30, RIDGE_PENALTY), 30)
    design = np.zeros((len(groups), 30))
    design[groups.row_indices, groups.values] = np.sqrt(occurrence_weights / occurrence_weights.mean())
    for item in range(30):
        others = np.delete(design, item, axis=1)
        penalties = RIDGE_PENALTY + ease.RELATIVE_RIDGE_PENALTY * np.square(others).sum(axis=0)
        expected = np.linalg.solve(others.T @ others + np.diag(penalties), others.T @ design[:, item])
        np.testing.assert_allclose(actual[:, item], np.insert(expected, item, 0), atol=1e-5)


def test_only_the_strongest_weights_of_the_most_frequent_items_are_stored(monkeypatch):
    groups = generate_groups(200, 1000)
    monkeypatch.setattr(ease, "MAX_HEAD_ITEMS", 50)
    complete = to_dense_weights(solve_unweighted(groups, 200), 200)
    monkeypatch.setattr(ease, "MAX_WEIGHTS_PER_ITEM", 10)
    model = solve_unweighted(groups, 200)
    counts = np.bincount(groups.values)
    assert counts[model.items].min() >= np.delete(counts, model.items).max()
    expected = np.sort(np.abs(complete[model.items]), axis=1)[:, -10:]
    assert expected.shape == (50, 10)
    np.testing.assert_array_equal(np.sort(np.abs(model.weights), axis=1), expected)


def test_small_log_with_millions_of_items_gets_a_small_head():
    groups = RaggedArray(np.arange(10_000) * 300, np.arange(0, 10_001, 2))
    assert len(solve_unweighted(groups, 3_000_000).items) < 1000


def test_groups_without_pairs_give_zero_weights():
    assert not solve_unweighted(RaggedArray.from_singletons(np.arange(5)), 5).weights.any()


def test_bytes_do_not_depend_on_the_blas_thread_count():
    groups, results = generate_groups(700, 2000), []
    for thread_count in (1, 3):
        with threadpool_limits(thread_count, "blas"):
            results.append([array.tobytes() for array in solve_unweighted(groups, 700)])
    assert results[0] == results[1]


def test_recent_and_small_baskets_weigh_more():
    large_basket = ["a", "large", *map(str, range(20))]
    corpus = build_timed_corpus([["a", "old"]] * 50 + [large_basket, ["a", "small"]] * 50)
    get_weight = fit_weights_by_id(corpus, SETTINGS)
    assert get_weight("a", "small") > 2 * get_weight("a", "large") > 0
    assert get_weight("a", "small") > 2 * get_weight("a", "old") > 0


def test_sessions_beyond_the_event_limit_or_the_period_are_ignored(monkeypatch):
    monkeypatch.setattr(ease, "MAX_FITTED_EVENTS", 100)
    corpus = build_timed_corpus([["a", "b"]] * 100 + [["a", "c"], ["b", "d"]] * 50 + [["a", "b"]] * 100)
    get_weight = fit_weights_by_id(corpus, SETTINGS, until=int(corpus.get_start_times()[200]))
    assert get_weight("a", "b") == 0 < get_weight("a", "c")


def test_personal_task_links_the_items_of_one_user_across_sessions():
    histories = [[["a", "b"], ["c", "d"]], [["e", "f"], ["g", "h"]]] * 20
    settings = parse_settings({"task": "personal", "min_count": 1})
    get_weight = fit_weights_by_id(encode_events(parse_histories(histories)), settings)
    assert get_weight("a", "g") == 0 < get_weight("a", "c")


def test_source_and_feature_use_the_sum_of_the_query_rows(monkeypatch):
    monkeypatch.setattr(ease, "MAX_HEAD_ITEMS", 40)
    model = solve_unweighted(generate_groups(60, 500), 60)
    arrays = dict(zip(EASE_ARRAY_NAMES, model, strict=True))
    tables = RankingTables(np.ones(60, np.int64), arrays, inferred_count=1)
    tail_item = np.setdiff1d(np.arange(60), model.items)[0]
    baskets = [[0], [1, 5, 9, tail_item], [tail_item, 60]]
    ranker = RankerConfig(base=BaseScorerConfig(score=None, decay=1), is_basket=True, sources={"ease": 5})
    candidate_set = generate_candidates(tables, ranker, Queries(to_ragged_array(baskets)))
    scores = FeatureExtractor(["ease"])(candidate_set)[0]
    assert candidate_set.candidates.lengths.tolist() == [5, 5, 0]
    for index, basket in enumerate(baskets[:2]):
        expected_scores = to_dense_weights(model, 60)[basket].sum(axis=0)
        expected_scores[basket] = 0
        expected_items = np.sort(np.argsort(-expected_scores)[:5])
        in_query = candidate_set.query_indices == index
        np.testing.assert_array_equal(candidate_set.candidates.values[in_query], expected_items)
        np.testing.assert_allclose(scores[in_query], expected_scores[expected_items], rtol=1e-5)


@pytest.fixture(scope="module")
def sessions():
    return generate_topic_sessions(count=600, topics=12, length=4)


@pytest.fixture(scope="module")
def holdout(sessions):
    return run_holdout_evaluation(build_timed_corpus(sessions), SETTINGS)


def test_basket_runs_report_the_baseline(holdout):
    metrics = holdout.report.metrics
    assert metrics["ease.hit_rate_at_20"] > 3 * metrics["popularity.hit_rate_at_20"]


def test_external_models_are_compared_with_the_baseline(sessions, holdout):
    model = fit_baselines_before(build_timed_corpus(sessions), holdout.report.test_start, SETTINGS)
    assert "ease" in model.rankers["recommend"].baselines


def test_update_refits_the_weights_for_new_item_indices(sessions, holdout):
    new_sessions = [["new-1", "new-2"]] * 100
    corpus = build_timed_corpus(sessions + new_sessions)
    model = update_model(corpus, SETTINGS, holdout.model, int(corpus.get_start_times()[len(sessions)]))
    rankers = model.rankers["recommend"]
    rankers = rankers.model_copy(update={"deployed": rankers.baselines["ease"]})
    model = replace(model, rankers={**model.rankers, "recommend": rankers})
    old_item = sessions[0][0]
    new_results, old_results = model.recommend([["new-1"], [old_item]], 1, active_within="off")
    assert new_results[0].item == "new-2"
    assert get_topic(old_results[0].item) == get_topic(old_item)


def test_update_of_a_model_without_weights_fits_none(sessions, holdout):
    corpus = build_timed_corpus(sessions)
    previous_model = replace(holdout.model, rankers=build_vector_rankers(), arrays={})
    model = update_model(corpus, SETTINGS, previous_model, holdout.report.validation_start)
    assert "covisits_items" in model.arrays
    assert model.arrays.keys().isdisjoint(EASE_ARRAY_NAMES)
