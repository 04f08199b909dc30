"""Candidate sources."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray
from trailvec.ranking.candidate_set import QueryBatch
from trailvec.ranking.candidates import list_usable_sources
from trailvec.ranking.candidates.nearest import find_nearest_items
from trailvec.ranking.config import BaseScorerConfig
from trailvec.ranking.search.spaces import EmbeddingSpace
from trailvec.ranking.tables import RankingTables


@given(
    item_count=st.sampled_from([3, 50, 3001]),
    dim=st.sampled_from([1, 15, 64, 130]),
    spread=st.sampled_from([1e-3, 1, 30]),
    seed=st.integers(0, 1000),
)
def test_quantized_scan_returns_exact_nearest_items(item_count, dim, spread, seed):
    rng = np.random.default_rng(seed)
    vectors = (1 + spread * rng.normal(size=(item_count, dim))).astype(np.float32)
    tables = RankingTables(rng.integers(1, 99, item_count), {}, lambda _: EmbeddingSpace(vectors, vectors))
    queries = Queries(RaggedArray(rng.integers(item_count, size=10), np.arange(0, 11, 2)))
    batch = QueryBatch(tables, BaseScorerConfig(popularity=0.05 * spread), queries)
    all_scores = batch.query_vectors.astype(float) @ vectors.T + tables.get_popularity_bias(batch.base)
    all_scores[queries.items.row_indices, queries.items.values] = -np.inf
    for item_indices, scores in zip(find_nearest_items(batch, 20), all_scores, strict=True):
        expected = np.sort(scores[np.isfinite(scores)])[-20:]
        actual = np.sort(scores[item_indices[item_indices >= 0]])
        np.testing.assert_allclose(actual, expected, atol=1e-5 * (1 + spread))


def test_sources_are_listed_by_stored_keys():
    array_names = ("covisits_shares", "covisits_successes", "sales_medium", "taste_values")
    tables = RankingTables(np.ones(1), dict.fromkeys(array_names, np.ones(1)))
    expected = {
        "session": ["best_sellers", "covisited", "led_to_success", "nearest", "seen"],
        "item": ["nearest", "partners", "seen"],
        "history": ["same_taste", "taken_before"],
    }
    assert {
        name: list(list_usable_sources(tables, name, exclude_seen=False)) for name in expected
    } == expected
    assert list(list_usable_sources(RankingTables(np.ones(1), {}), "session", exclude_seen=True)) == [
        "nearest"
    ]
