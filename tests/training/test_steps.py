"""The SGNS step kernels agree with a plain NumPy implementation."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trailvec.training.kernels.tables import allocate_aligned_zeros
from trailvec.training.sgns.steps import (
    PAIRS_PER_GROUP,
    allocate_step_buffers,
    train_positive_pairs,
    train_with_independent_negatives,
    train_with_shared_negatives,
)


def to_aligned_table(values):
    row_count, dim = np.shape(values)
    table = allocate_aligned_zeros(row_count, dim)
    table[:, :dim] = values
    return table


def run_kernel(inputs, contexts, pairs, draws, rate, is_shared, skip_collisions=False, weights=(1,)):
    """Update the two tables with one of the kernels that use negatives, and return the loss."""
    pairs = np.array(pairs, np.int32)
    draws = np.array(draws, np.int32)
    buffers = allocate_step_buffers(inputs, draws.shape[1])
    if not is_shared:
        return train_with_independent_negatives(inputs, contexts, pairs, draws, rate, buffers)
    weights = np.array(weights, np.uint8)
    return train_with_shared_negatives(
        inputs, contexts, pairs, weights, draws, skip_collisions, rate, buffers
    )


def run_numpy_step(inputs, contexts, pairs, weights, draw, rate, skip_collisions):
    """Apply one simultaneous update for pairs that share a draw, and return the loss."""
    comparisons = [(centre, context, 1) for centre, context in pairs]
    for (centre, context), weight in zip(pairs, weights, strict=True):
        negatives = [row for row in draw if row >= 0 and not (skip_collisions and row == context)]
        comparisons += [(centre, negative, 0) for negative in negatives] * weight
    input_rows, context_rows, labels = np.array(comparisons).T
    old_inputs = inputs[input_rows]
    old_contexts = contexts[context_rows]
    scores = (old_inputs * old_contexts).sum(axis=1)
    step_sizes = rate * (labels - 1 / (1 + np.exp(-scores)))[:, None]
    np.add.at(inputs, input_rows, step_sizes * old_contexts)
    np.add.at(contexts, context_rows, step_sizes * old_inputs)
    return np.logaddexp(0, np.where(labels, -scores, scores)).sum()


@pytest.mark.parametrize("is_shared", [True, False])
def test_losses_match_the_worked_example(is_shared):
    inputs = to_aligned_table([[1, 0], [0.2, 0.1], [0.1, -0.2], [-0.1, 0.2]])
    contexts = to_aligned_table([[0.3, 0.2], [0, 1], [0, -1], [0, -0.5]])
    losses = [run_kernel(inputs, contexts, [[0, 1]], [[2, 3]], 0.2, is_shared) for _ in range(21)]
    assert [losses[0], losses[1], losses[20]] == pytest.approx([2.079442, 1.653726, 0.094677], abs=2e-6)


@given(
    dim=st.sampled_from([1, 7, 16, 50, 100, 256]),
    negative_count=st.integers(1, 23),
    pair_count=st.integers(1, 20),
    item_count=st.sampled_from([2, 5, 60]),
    mode=st.sampled_from([(True, True), (True, False), (False, False)]),
    seed=st.integers(0, 1000),
)
def test_steps_match_numpy_with_repeated_ids(dim, negative_count, pair_count, item_count, mode, seed):
    is_shared, skip_collisions = mode
    rng = np.random.default_rng(seed)
    expected_tables = rng.normal(size=(2, item_count, dim)) / dim**0.25
    inputs, contexts = map(to_aligned_table, expected_tables)
    pairs = rng.integers(item_count, size=(pair_count, 2))
    step_count = -(-pair_count // PAIRS_PER_GROUP) if is_shared else pair_count
    draw_count = rng.integers(1, step_count + 1) if is_shared else step_count
    draws = rng.integers(-1, item_count, size=(draw_count, negative_count))
    weights = rng.integers(1, 4 if is_shared else 2, size=pair_count)
    expected_loss = 0
    for step in range(step_count):
        group = slice(step, None, step_count)
        draw = draws[step * draw_count // step_count]
        expected_loss += run_numpy_step(
            *expected_tables, pairs[group], weights[group], draw, 0.01, skip_collisions
        )

    loss = run_kernel(inputs, contexts, pairs, draws, 0.01, is_shared, skip_collisions, weights)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    np.testing.assert_allclose([inputs[:, :dim], contexts[:, :dim]], expected_tables, atol=1e-4)
    assert not inputs[:, dim:].any()


@given(
    dim=st.sampled_from([1, 16, 50, 256]),
    pair_count=st.integers(1, 20),
    item_count=st.sampled_from([2, 60]),
    seed=st.integers(0, 1000),
)
def test_steps_without_negatives_match_numpy(dim, pair_count, item_count, seed):
    rng = np.random.default_rng(seed)
    expected_tables = rng.normal(size=(2, item_count, dim)) / dim**0.25
    inputs, contexts = map(to_aligned_table, expected_tables)
    pairs = rng.integers(item_count, size=(pair_count, 2), dtype=np.int32)
    step_count = -(-pair_count // PAIRS_PER_GROUP)
    expected_loss = 0
    for step in range(step_count):
        group = pairs[step::step_count]
        expected_loss += run_numpy_step(*expected_tables, group, [0] * len(group), [], 0.05, False)

    loss = train_positive_pairs(inputs, contexts, pairs, 0.05, allocate_step_buffers(inputs, 5))
    assert loss == pytest.approx(expected_loss, abs=1e-3)
    np.testing.assert_allclose([inputs[:, :dim], contexts[:, :dim]], expected_tables, atol=1e-4)


def test_loss_without_negatives_is_summed_over_many_groups():
    inputs, contexts = to_aligned_table(np.zeros((4, 8))), to_aligned_table(np.zeros((4, 8)))
    pairs = np.zeros((5001, 2), np.int32)
    loss = train_positive_pairs(inputs, contexts, pairs, 0.05, allocate_step_buffers(inputs, 5))
    assert loss == pytest.approx(len(pairs) * np.log(2), rel=1e-5)


def test_steps_match_numpy_with_the_other_simd_width():
    script = Path(__file__).with_name("other_simd_width.py")
    # numba's cache key does not include the width, so these kernels need a cache of their own. It persists
    # between runs.
    cache_directory = script.parent / "__pycache__" / script.stem
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    subprocess.run([sys.executable, script], env=environment, check=True)
