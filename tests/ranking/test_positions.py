"""The learner of item positions, with the features that read its arrays."""

import numpy as np
import pytest
from synthetic_sessions import build_timed_corpus

from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.config import BaseScorerConfig
from trailvec.ranking.features import FeatureExtractor, list_usable_features
from trailvec.ranking.tables import RankingTables
from trailvec.settings import parse_settings
from trailvec.training import train_model
from trailvec.training.schedule import TrainingPhase

SETTINGS = parse_settings({"task": "next", "dim": 8, "epochs": 1, "threads": 1, "min_count": 1})
SESSIONS = [["first", "old"]] * 27 + [["first", "new"]] * 27
LATER_SESSIONS = [["old", "first"]] * 27
EXPECTED_FEATURES = {
    "session_position": [0.725, 0.725],
    "session_position_step_last": [0, 0],
    "session_position_step_mean": [0.23092, 0.23092],
    "log_position_step_last": [-0.45, 0],
    "log_position_step_mean": [-0.3375, 0.1125],
    "log_position_gap_last": [0.45, 0],
    "exit_rate": [0.95, 0.95],
}
"""For the query "first", "new" and the candidates "old", "new". Each has 27 events and 3 at the mean."""


@pytest.fixture(scope="module")
def model():
    corpus = build_timed_corpus(SESSIONS + LATER_SESSIONS)
    phase = TrainingPhase(until=int(corpus.get_start_times()[len(SESSIONS)]))
    return train_model(corpus, SETTINGS, phase=phase)


def compute_features(model, query_indices, candidate_indices):
    query, candidates = (
        RaggedArray(np.array(indices), np.array([0, len(indices)]))
        for indices in (query_indices, candidate_indices)
    )
    tables = RankingTables(model.counts, model.arrays, inferred_count=1)
    batch = QueryBatch(tables, BaseScorerConfig(score=None), Queries(query))
    extractor = FeatureExtractor(EXPECTED_FEATURES)
    return dict(zip(extractor.feature_indices, extractor(CandidateSet(batch, candidates)), strict=True))


def test_features_use_only_the_training_period(model):
    first, old, new = map(model.items.index, ["first", "old", "new"])
    features = compute_features(model, [first, new], [old, new])
    for name, expected in EXPECTED_FEATURES.items():
        assert features[name] == pytest.approx(expected, abs=1e-5), name


def test_inferred_item_gets_the_median_position(model):
    inferred_index = len(model.counts)
    features = compute_features(model, [model.items.index("old")], [inferred_index])
    assert features["log_position_step_last"] == pytest.approx([0.225])


def test_ranker_uses_the_features_only_if_the_model_has_the_arrays(model):
    other_arrays = {name: array for name, array in model.arrays.items() if name != "item_log_position"}
    with_arrays, without_arrays = (
        set(list_usable_features(RankingTables(model.counts, arrays), "session"))
        for arrays in (model.arrays, other_arrays)
    )
    assert with_arrays - without_arrays == set(EXPECTED_FEATURES)
