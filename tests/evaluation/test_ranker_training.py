"""Fitted rankers: their scores, their inputs, and the selection of the one to deploy."""

from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import pytest
from synthetic_models import get_ids
from synthetic_sessions import generate_chain_sessions, generate_topic_sessions, get_topic

import trailvec
from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray
from trailvec.evaluation.metrics import HIT_RATE, estimate_standard_error
from trailvec.ranking import features
from trailvec.ranking.scoring import CandidateScorer, generate_candidates

pytestmark = pytest.mark.usefixtures("many_cores")

SETTINGS = {"dim": 16, "epochs": 5}


def generate_typed_sessions(count=3000, seed=0):
    """Return sessions on 20 topics, with event types and times.

    The items "bait" are viewed most and never bought. Only a purchase of a "good" is followed by the "case".
    """
    rng, sessions = np.random.default_rng(seed), []
    for session_index, topic in enumerate(rng.integers(20, size=count)):
        events = [(f"{topic}-bait{number}", "view") for number in rng.integers(12, size=rng.geometric(0.2))]
        product = f"{topic}-good{rng.integers(8)}"
        if rng.random() < 0.5:
            events += [(product, "purchase"), (f"{topic}-case", "view")]
        else:
            events += [(product, "view"), (f"{topic}-bait0", "view")]
        sessions.append(
            [
                {"item": item, "event": event_type, "time": 600 * session_index + 30 * position}
                for position, (item, event_type) in enumerate(events)
            ]
        )
    return sessions


@pytest.fixture(scope="module")
def sessions():
    return generate_typed_sessions()


@pytest.fixture(scope="module")
def model(sessions):
    return trailvec.fit(sessions, **SETTINGS)


def test_tree_scores_match_lightgbm(model):
    ranker = model.rankers["recommend"].deployed
    assert ranker.name == "trees"
    queries = Queries(RaggedArray(np.arange(300), np.arange(0, 301, 3)))
    candidate_set = generate_candidates(model.retriever.get_tables("recommend"), ranker, queries)
    scorer = CandidateScorer(ranker)
    values = scorer.features(candidate_set)
    columns = [scorer.features.feature_indices[name] for name in ranker.features]
    tree_scores = lightgbm.Booster(model_str=ranker.trees).predict(values[columns].T)
    assert tree_scores.std() > 0.1
    expected = scorer.weights @ values + tree_scores
    assert scorer.compute_raw_scores(candidate_set) == pytest.approx(expected, abs=1e-3)


def test_event_types_in_a_query_change_its_list(model):
    last_events = {"item": "3-good1", "event": "Purchase"}, {"item": "3-good1", "event": "view"}, "3-good1"
    queries = [["3-bait1", "3-bait2", "3-bait5", "3-bait7", event] for event in last_events]
    after_purchase, after_view, without_type = model.recommend(queries)
    assert dict(after_purchase)["3-case"] > 1.5 * dict(after_view)["3-case"]
    assert set(get_ids(without_type[:2])) == {"3-case", "3-bait0"}
    assert "Asked with ids only" in model.record["evaluation"]["verdict"]


def test_scores_are_calibrated_probabilities(model):
    sessions = generate_typed_sessions(400, seed=1)
    cases = [(session[:end], session[end]["item"]) for session in sessions for end in range(1, len(session))]
    top_results = [results[0] for results in model.recommend([query for query, _ in cases], 1)]
    hits = [result.item == target for result, (_, target) in zip(top_results, cases, strict=True)]
    assert np.mean([result.score for result in top_results]) == pytest.approx(np.mean(hits), abs=0.05)


def test_list_is_independent_of_batching_length_filters_and_saving(model, tmp_path):
    queries = [session[: 1 + index % 5] for index, session in enumerate(generate_typed_sessions(200, seed=2))]
    lists = model.recommend(queries, 30)
    assert lists[:20] == [model.recommend([query], 30)[0] for query in queries[:20]]
    (full_list,) = model.recommend(queries[:1], 10**6)
    assert len(full_list) == len(model.items)
    assert full_list[:30] == lists[0]
    scores = [result.score for result in full_list]
    assert scores == sorted(scores, reverse=True)
    assert model.recommend(queries[:1], 50, allowed=get_ids(full_list[::9]))[0] == full_list[::9][:50]
    model.save(tmp_path)
    assert (tmp_path / "ranker_recommend.txt").read_text().startswith("tree\n")
    assert trailvec.load(tmp_path).recommend(queries, 30) == lists


def test_ranker_is_identical_on_any_thread_count(sessions, model):
    other = trailvec.fit(sessions, threads=3, **SETTINGS)
    assert other.rankers == model.rankers
    assert other.metadata.evaluation == model.metadata.evaluation


def test_target_and_event_weights_favour_purchased_items(sessions, model):
    def compute_purchased_fraction(model):
        lists = model.recommend([[f"{topic}-bait1", f"{topic}-bait4"] for topic in range(20)], 5)
        return np.mean(["good" in result.item for results in lists for result in results])

    target_model = trailvec.fit(sessions, target="purchase", **SETTINGS)
    weighted_model = trailvec.fit(sessions, event_weights={"purchase": 20}, max_cases=100, **SETTINGS)
    assert compute_purchased_fraction(model) < 0.1
    assert compute_purchased_fraction(target_model) > 0.95
    assert compute_purchased_fraction(weighted_model) > 0.6
    assert target_model.record["evaluation"]["cases"] < model.record["evaluation"]["cases"] / 5


@pytest.mark.usefixtures("few_ranker_cases")
def test_exclude_seen_sets_the_cases_and_the_default():
    model = trailvec.fit(generate_topic_sessions(), exclude_seen=True, max_cases=300, **SETTINGS)
    assert model.record["evaluation"]["slices"]["repeat"] == 0
    assert "0-0" not in get_ids(model.recommend([["0-0", "0-1"]], 600)[0])
    assert "0-0" in get_ids(model.recommend([["0-0", "0-1"]], 600, exclude_seen=False)[0])


def test_similar_items_are_evaluated_and_their_vector_ranker_remains_available(model):
    report = model.metadata.evaluation
    assert report.similar.differences["popularity"].low > 0.3
    assert report.similar.verdict in report.verdict
    assert report.metrics[f"similar.{HIT_RATE}"] == report.similar.rankers["model"][HIT_RATE]
    deployed_results, vector_results = model.similar("3-good1"), model.similar("3-good1", blend=False)
    assert {get_topic(item) for item in get_ids(deployed_results)} == {"3"}
    assert vector_results == model.similar("3-good1", score=model.rankers["similar"].vectors.base.score)
    assert vector_results != deployed_results


@pytest.mark.parametrize(
    ("training_sessions", "settings"),
    [
        (generate_chain_sessions(), {"dim": 1, "epochs": 1}),
        (generate_topic_sessions(300, topics=8, size=40), SETTINGS),
        (generate_topic_sessions(1500, size=60, length=12), SETTINGS | {"task": "together"}),
        (generate_topic_sessions(1500, size=60), SETTINGS | {"task": "next"}),
    ],
)
def test_deployed_ranker_is_not_significantly_worse_than_any_alternative(training_sessions, settings):
    report = trailvec.fit(training_sessions, **settings).metadata.evaluation
    for list_report in (report, report.similar):
        # The test makes about 30 comparisons, so each gets three standard errors and not the interval's two.
        for difference in list_report.differences.values():
            assert difference.difference >= -3 * estimate_standard_error(difference)


def test_few_cases_give_no_trees_and_still_give_probabilities():
    model = trailvec.fit(generate_topic_sessions(120, topics=6), **SETTINGS)
    assert model.metadata.evaluation.evaluated
    assert model.rankers["recommend"].deployed.trees is None
    scores = [result.score for result in model.recommend([["0-1"]], 120)[0]]
    assert min(scores) > 0
    assert 0.5 < sum(scores) < 1.1


def test_random_sessions_are_reported_as_no_better_than_popularity():
    model = trailvec.fit(
        (np.random.default_rng(0).zipf(1.3, (3000, 5)) % 400).tolist(), max_cases=500, **SETTINGS
    )
    assert "no better than popularity" in model.record["evaluation"]["verdict"]
    assert replace(model).recommend([[1]])[0][0].item == "1"


def test_extension_example_in_the_docs_adds_a_feature(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    features.list_recency_features()  # Registers the built-in features before the registry is copied.
    monkeypatch.setattr(features, "_GROUPS", dict(features._GROUPS))
    exec(page.split("```python")[1].split("```")[0], {})
    model = trailvec.fit(generate_topic_sessions(400, topics=6), **SETTINGS)
    tables, queries = (
        model.retriever.get_tables("recommend"),
        Queries(RaggedArray.from_singletons(np.array([3]))),
    )
    candidate_set = generate_candidates(tables, model.rankers["recommend"].deployed, queries)
    assert "count_over_last" in features.list_usable_features(tables, "session")
    expected = model.counts[candidate_set.candidates.values] / model.counts[3]
    assert features.FeatureExtractor(["count_over_last"])(candidate_set)[0] == pytest.approx(expected)
