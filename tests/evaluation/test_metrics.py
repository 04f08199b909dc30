"""Ranks, metrics and significance tests on literal inputs."""

import numpy as np
import pytest

from trailvec.evaluation.metrics import (
    HIT_RATE,
    MRR,
    NDCG,
    NDCG_AT_10,
    compute_case_metrics,
    compute_paired_difference,
    find_target_ranks,
    select_significant_best,
)


def test_listed_target_has_its_rank_and_any_other_is_a_miss():
    ranks = find_target_ranks(np.tile([4, 2, 9, -1], (4, 1)), np.array([4, 9, 7, -1]))
    assert ranks.tolist() == [1, 3, np.inf, np.inf]
    metrics = compute_case_metrics(ranks)
    assert metrics[MRR].tolist() == [1, 1 / 3, 0, 0]
    assert metrics[NDCG].tolist() == [1, 0.5, 0, 0]


def test_ndcg_of_a_basket_is_normalized_by_the_ideal_list():
    ranks = np.array([1, 3, np.inf])
    assert compute_case_metrics(ranks, 3)[NDCG_AT_10].mean() == pytest.approx(1.5 / (1.5 + 1 / np.log2(3)))
    assert compute_case_metrics(np.arange(1.0, 31), 30)[NDCG_AT_10].mean() == pytest.approx(1)


def test_interval_treats_a_session_as_one_unit():
    ranks, other_ranks = np.where(np.random.default_rng(0).random((2, 400)) < 0.5, 1, np.inf)
    sessions = np.arange(400)
    single = compute_paired_difference(HIT_RATE, ranks, other_ranks, sessions)
    repeated = compute_paired_difference(HIT_RATE, ranks.repeat(9), other_ranks.repeat(9), sessions.repeat(9))
    assert (repeated.low, repeated.high) == pytest.approx((single.low, single.high))
    assert single.high - single.difference == pytest.approx(1.96 * (0.5 / 400) ** 0.5, rel=0.1)


@pytest.mark.parametrize(("extra_hit_count", "expected"), [(3, "combined"), (60, "input")])
def test_default_choice_is_replaced_only_by_a_significantly_better_one(extra_hit_count, expected):
    cases = np.arange(1500)
    hits = {"combined": cases < 200, "input": (cases >= 100) & (cases < 300 + extra_hit_count)}
    assert select_significant_best({score: mask.astype(float) for score, mask in hits.items()}) == expected
