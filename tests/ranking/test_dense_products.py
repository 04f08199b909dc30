"""Products of queries with keys that are packed into panels."""

import numpy as np
import pytest

from trailvec.ranking.dense_products import add_dense_scores, pack_panels


@pytest.mark.parametrize(("key_count", "dim"), [(1, 1), (96, 7), (211, 128)])
def test_scores_match_numpy_and_do_not_depend_on_the_batch(key_count, dim):
    rng = np.random.default_rng(0)
    queries, keys = (rng.standard_normal((count, dim), np.float32) for count in (14, key_count))
    initial_scores = rng.standard_normal((len(queries), key_count), np.float32)
    panels, batch_scores, single_scores = pack_panels(keys), initial_scores.copy(), initial_scores.copy()
    add_dense_scores(queries, panels, batch_scores)
    for query in range(len(queries)):
        add_dense_scores(queries[query : query + 1], panels, single_scores[query : query + 1])
    np.testing.assert_allclose(batch_scores, initial_scores + queries @ keys.T, atol=1e-4)
    assert batch_scores.tobytes() == single_scores.tobytes()
