"""The cases that are sampled for fitting a ranker."""

import numpy as np
import pytest

from trailvec.data.cases import SamplingSpec, sample_basket_cases, sample_sequence_cases
from trailvec.data.corpus_encoding import encode_sessions


def build_spec(corpus, max_cases, for_training=True):
    starts, stops = corpus.offsets[:-1], corpus.offsets[1:]
    return SamplingSpec(starts, stops, max_cases, np.random.default_rng(0), for_training=for_training)


@pytest.mark.parametrize("seed", range(3))
def test_basket_queries_hold_none_of_their_targets(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 40, 200)
    corpus = encode_sessions([rng.choice(500, size, replace=False).astype(str).tolist() for size in sizes])
    cases = sample_basket_cases(corpus, build_spec(corpus, max_cases=2000))
    assert 1990 < len(cases) <= 2000
    assert len(cases.queries) < len(cases) / 2
    queries = cases.queries.items.take_rows(cases.query_indices)
    assert queries.lengths.min() > 0
    assert not np.any(queries.values == cases.targets[queries.row_indices])
    basket_sizes = np.diff(corpus.offsets)[cases.session_indices]
    assert np.all(cases.target_counts <= np.maximum(basket_sizes / 4, 1))
    assert len(set(cases.target_positions)) == len(cases)


def test_subsampled_repeats_keep_their_total_weight():
    corpus = encode_sessions([[f"a{index}"] * 10 + [f"b{index}"] for index in range(2000)])
    all_cases = sample_sequence_cases(corpus, build_spec(corpus, max_cases=20_000, for_training=False))
    cases = sample_sequence_cases(corpus, build_spec(corpus, max_cases=20_000))
    assert len(cases) < len(all_cases) / 3
    assert np.sum(~cases.is_repeat) == np.sum(~all_cases.is_repeat) == 2000
    assert cases.weights[cases.is_repeat].sum() == pytest.approx(all_cases.is_repeat.sum(), rel=0.05)
