"""Exact top-k search, against a full sort."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_models import generate_clustered_vectors

from trailvec.ranking.search.adjustments import SparseScores
from trailvec.ranking.search.exact import ExactSearcher, find_top_k


def search_with_rescoring(queries, keys, k, bias, **options):
    return ExactSearcher(keys, bias).search_top_k(queries, k, **options)


@pytest.mark.parametrize("search", [find_top_k, search_with_rescoring])
@given(
    query_count=st.sampled_from([0, 1, 3, 300, 600]),
    key_count=st.sampled_from([1, 7, 500, 9000]),
    k=st.sampled_from([1, 5, 40]),
    allowed_fraction=st.sampled_from([None, 0, 0.05, 0.7]),
    is_adjusted=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_search_equals_full_stable_sort(
    search, query_count, key_count, k, allowed_fraction, is_adjusted, seed
):
    # Small integers multiply exactly and tie often.
    rng = np.random.default_rng(seed)
    queries = rng.integers(-3, 4, (query_count, 4)).astype(np.float32)
    keys = rng.integers(-3, 4, (key_count, 4)).astype(np.float32)
    scores = queries @ keys.T
    bias = adjustments = allowed = None
    if is_adjusted:
        bias = rng.integers(-2, 3, key_count).astype(np.float32)
        positions = np.unique(rng.integers(max(scores.size, 1), size=4 * query_count))
        pairs = np.divmod(positions, key_count)
        adjustments = SparseScores(
            *pairs, rng.choice(np.array([-np.inf, -9, 30], np.float32), len(positions))
        )
        scores += bias
        scores[pairs] += adjustments.values
    if allowed_fraction is not None:
        allowed = rng.random(key_count) < allowed_fraction
        scores[:, ~allowed] = -np.inf
    scores = np.pad(scores, ((0, 0), (0, k)), constant_values=-np.inf)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    expected_scores = np.take_along_axis(scores, order, axis=1)

    item_indices, actual_scores = search(
        queries, keys, k, bias=bias, adjustments=adjustments, allowed=allowed
    )

    np.testing.assert_array_equal(actual_scores, expected_scores)
    np.testing.assert_array_equal(item_indices, np.where(expected_scores > -np.inf, order, -1))


def test_thread_count_does_not_change_result():
    keys = generate_clustered_vectors(5000, 24, 10)
    np.testing.assert_array_equal(*(find_top_k(keys[:900], keys, 20, threads=count) for count in (1, 3)))


def test_peak_memory_is_far_below_full_score_matrix():
    keys = generate_clustered_vectors(100_000, 8, 50)
    queries = keys[:2000]
    tracemalloc.start()
    find_top_k(queries, keys, 20, threads=2)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < len(queries) * len(keys) * keys.itemsize / 20
