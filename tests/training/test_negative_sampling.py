"""The sampler follows the noise distribution and applies the collision and repeat policies."""

import numpy as np
import pytest
from scipy.stats import chisquare

from trailvec.settings import parse_settings
from trailvec.training.negative_sampling import (
    SKIPPED_NEGATIVE,
    build_noise_sampler,
    compute_noise_distribution,
    sample_negatives,
)

EXAMPLE_COUNTS = np.array([64, 64, 8, 8, 1, 1])
ZIPF_COUNTS = 20_000 // np.arange(1, 3001)
DOMINANT_ITEM_COUNTS = np.array([ZIPF_COUNTS.sum(), *ZIPF_COUNTS])


def sample_items(noise, block, draw_count, negative_count=5, positive=None):
    """Return [draw_count, negative_count] item indices, or SKIPPED_NEGATIVE."""
    positions = np.empty((draw_count, negative_count), np.int32)
    # A strided column, as in training, so that the kernel is compiled only once.
    pairs = np.full((0 if positive is None else draw_count, 2), positive or 0, np.int32)
    sample_negatives(noise, block, block + 1, pairs[:, 1], positions)
    items = np.argsort(noise.item_positions)[positions]
    return np.where(positions == SKIPPED_NEGATIVE, SKIPPED_NEGATIVE, items)


def count_sampled_items(counts, exponent, max_block_count):
    """Return each item's draws and the block count. As in training, a pair uses its context's block."""
    context_distribution = counts / counts.sum()
    noise_distribution = compute_noise_distribution(counts, exponent)
    noise = build_noise_sampler(
        noise_distribution, context_distribution, max_block_count, parse_settings({}), epoch=0
    )
    pair_counts = np.bincount(noise.item_blocks, context_distribution) * 300_000
    draws = [sample_items(noise, block, round(pair_count)) for block, pair_count in enumerate(pair_counts)]
    return np.bincount(np.concatenate(draws).ravel(), minlength=len(counts)), len(pair_counts)


def build_example_sampler(**settings):
    distribution = compute_noise_distribution(EXAMPLE_COUNTS, 1)
    return build_noise_sampler(distribution, distribution, 1, parse_settings(settings), epoch=0)


@pytest.mark.parametrize("exponent", [-1, 0, 0.75, 1])
@pytest.mark.parametrize(
    "counts", [EXAMPLE_COUNTS, ZIPF_COUNTS, DOMINANT_ITEM_COUNTS], ids=["example", "zipf", "dominant item"]
)
def test_noise_is_proportional_to_count_to_the_exponent(counts, exponent):
    observed, block_count = count_sampled_items(counts, exponent, 1 if counts is EXAMPLE_COUNTS else 8)
    weights = counts.astype(float) ** exponent
    assert chisquare(observed, weights / weights.sum() * observed.sum()).pvalue > 0.001
    assert block_count == 8 or counts is not ZIPF_COUNTS


@pytest.mark.parametrize(("exponent", "expected_percent"), [(1, 0.68), (0.75, 1.76)])
def test_rare_items_match_the_worked_example(exponent, expected_percent):
    observed, _ = count_sampled_items(EXAMPLE_COUNTS, exponent, 1)
    assert 100 * observed[4:] / observed.sum() == pytest.approx([expected_percent] * 2, abs=0.03)


@pytest.mark.parametrize(("exponent", "expected_item"), [(1e6, 0), (-1e6, 2)])
def test_extreme_exponent_draws_one_item_without_overflow(exponent, expected_item):
    observed, _ = count_sampled_items(np.array([1000, 30, 2]), exponent, 1)
    assert observed[expected_item] == observed.sum()


@pytest.mark.parametrize(
    ("policy", "kept_fraction", "skipped_fraction"),
    [("keep", 0.44, 0), ("skip", 0, 0.44), ("resample", 0, 0)],
)
def test_collisions_follow_the_policy(policy, kept_fraction, skipped_fraction):
    items = sample_items(build_example_sampler(collisions=policy), 0, 20_000, positive=1)
    assert np.mean(items == 1) == pytest.approx(kept_fraction, abs=0.01)
    assert np.mean(items == SKIPPED_NEGATIVE) == pytest.approx(skipped_fraction, abs=0.01)


@pytest.mark.parametrize("policy", ["keep", "skip", "resample"])
def test_repeated_negatives_follow_the_policy(policy):
    noise = build_example_sampler(repeated_negatives=policy)
    first, second = sample_items(noise, 0, 1000, negative_count=2).T
    assert (first == second).any() == (policy == "keep")
    assert (second == SKIPPED_NEGATIVE).any() == (policy == "skip")
