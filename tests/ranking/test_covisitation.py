"""The co-visit source and features, against dense NumPy matrices."""

import numpy as np
import pytest

from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray, compute_offsets
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.candidates.covisitation import find_covisited_items
from trailvec.ranking.config import BaseScorerConfig
from trailvec.ranking.features.covisitation import compute_covisit_counts, compute_covisit_fractions
from trailvec.ranking.scratch import get_item_scratch
from trailvec.ranking.tables import RankingTables

ITEM_COUNT, ROW_LENGTH, DECAY = 30, 8, 0.75
INFERRED_ITEM = ITEM_COUNT
QUERIES = [[3], [0, 7, INFERRED_ITEM, 7, 29], [INFERRED_ITEM]]
_rng = np.random.default_rng(0)
NEIGHBOURS = np.array([_rng.permutation(ITEM_COUNT)[:ROW_LENGTH] for _ in range(ITEM_COUNT)], np.int32)
FRACTIONS, RECENT_FRACTIONS = _rng.random((2, ITEM_COUNT, ROW_LENGTH)).astype(np.float16).astype(np.float32)
TOTALS = _rng.uniform(1, 50, ITEM_COUNT + 1).astype(np.float32)


def to_dense(values):
    matrix = np.zeros((ITEM_COUNT + 1, ITEM_COUNT + 1))
    np.put_along_axis(matrix[:ITEM_COUNT], NEIGHBOURS, values, axis=1)
    return matrix


def compute_weights(query):
    weights = DECAY ** np.arange(len(query))[::-1]
    return weights / weights.sum()


@pytest.fixture
def batch():
    arrays = {
        "covisits_offsets": np.arange(ITEM_COUNT + 1) * ROW_LENGTH,
        "covisits_items": NEIGHBOURS.ravel(),
        "covisits_shares": FRACTIONS.ravel(),
        "covisits_lately": RECENT_FRACTIONS.ravel().astype(np.float16),
        "covisits_mass": TOTALS[:ITEM_COUNT],
    }
    items = RaggedArray(np.concatenate(QUERIES), compute_offsets(np.array([*map(len, QUERIES)])))
    tables = RankingTables(np.ones(ITEM_COUNT, int), arrays, inferred_count=1)
    yield QueryBatch(tables, BaseScorerConfig(score=None, decay=DECAY), Queries(items))
    assert not get_item_scratch(ITEM_COUNT).any()


def test_source_lists_the_strongest_covisits_outside_the_query(batch):
    for query, items in zip(QUERIES, find_covisited_items(batch, 5), strict=True):
        scores = compute_weights(query) @ to_dense(FRACTIONS)[query]
        scores[query] = 0
        assert set(items) - {-1} == {item for item in np.argsort(-scores)[:5] if scores[item]}


def test_features_match_their_definitions(batch):
    candidates = np.arange(1, ITEM_COUNT + 1)
    offsets = np.arange(len(QUERIES) + 1) * len(candidates)
    candidate_set = CandidateSet(batch, RaggedArray(np.tile(candidates, len(QUERIES)), offsets))
    features = np.vstack([compute_covisit_fractions(candidate_set)[0], compute_covisit_counts(candidate_set)])
    for query, query_features in zip(QUERIES, np.split(features, len(QUERIES), axis=1), strict=True):
        weights, fractions = compute_weights(query), to_dense(FRACTIONS)[query]
        counts = fractions * TOTALS[query, None]
        expected = [
            weights @ fractions,
            weights @ np.log1p(counts),
            weights @ (fractions > 0),
            np.sqrt(fractions.max(axis=0)),
            np.sqrt(weights @ counts / (TOTALS + 1)),
            np.sqrt(weights @ (counts / np.sqrt(TOTALS[query, None] * (TOTALS + 1)))),
            np.sqrt(weights @ to_dense(RECENT_FRACTIONS)[query]),
            np.log1p(counts[-1]),
            weights @ to_dense(np.arange(1, ROW_LENGTH + 1) ** -0.5)[query],
        ]
        np.testing.assert_allclose(query_features, np.array(expected)[:, candidates], rtol=1e-5)
