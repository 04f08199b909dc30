"""Ranking from queries to item indices."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray
from trailvec.ranking.config import BaseScorerConfig, RankerConfig
from trailvec.ranking.engine import rank_items
from trailvec.ranking.tables import RankingTables


@given(st.integers(1, 30), st.sampled_from([3, 400]), st.booleans(), st.integers(0, 1000))
def test_popularity_ranking_is_independent_of_batch(k, max_count, is_filtered, seed):
    rng = np.random.default_rng(seed)
    tables = RankingTables(rng.integers(1, max_count, 300), {})
    ranker = RankerConfig(base=BaseScorerConfig(score=None, popularity=1))
    popular_items = np.argsort(-tables.counts)[rng.integers(30, size=40)]
    queries = Queries(RaggedArray(popular_items, np.arange(0, 41, 5)))
    allowed = rng.random(300) < 0.1 if is_filtered else None

    def rank_queries(query_indices):
        subset = queries.take_queries(np.array(query_indices))
        item_indices, _ = rank_items(tables, ranker, subset, k, exclude_seen=True, allowed=allowed)
        return item_indices

    expected = np.concatenate([rank_queries([index]) for index in range(len(queries))])
    np.testing.assert_array_equal(rank_queries(range(len(queries))), expected)
