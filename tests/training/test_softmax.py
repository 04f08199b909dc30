"""The sampled-softmax kernel agrees with a plain NumPy implementation."""

import numpy as np
import pytest

from trailvec.settings import Settings
from trailvec.training.kernels.tables import allocate_aligned_zeros
from trailvec.training.kernels.workers import allocate_counters
from trailvec.training.negative_sampling import build_noise_sampler
from trailvec.training.softmax.buffers import SoftmaxState, allocate_batch_buffers
from trailvec.training.softmax.steps import run_softmax_worker
from trailvec.training.softmax.trainer import _RUN_LENGTH, _shuffle_runs

ITEM_COUNT, DIM, RADIUS, SESSION_LENGTH, BATCH_SIZE = 30, 20, 3, 6, 48
INVERSE_TEMPERATURE, DECAY, RECENCY = 4.0, 0.75, 8.0
TOKENS = np.random.default_rng(0).integers(ITEM_COUNT, size=9 * SESSION_LENGTH, dtype=np.int32)
SESSION_POSITIONS = (np.arange(len(TOKENS)) % SESSION_LENGTH).astype(np.uint16)
LAST_POSITIONS = np.flatnonzero(SESSION_POSITIONS < SESSION_LENGTH - 1)
"""Each example's last prefix position. They are fewer than BATCH_SIZE, so the batch is incomplete."""
VECTORS = np.random.default_rng(1).normal(size=(ITEM_COUNT, DIM))
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)


def run_batch(
    negative_count,
    collisions,
    max_selection_threshold,
    learning_rate,
    squared_sum=0.0,
    seed=0,
    initial_norm=1,
):
    """Train one batch from VECTORS. Return the new vectors, the drawn negatives and the loss."""
    table = allocate_aligned_zeros(ITEM_COUNT, DIM)
    table[:, :DIM] = initial_norm * VECTORS
    state = SoftmaxState(
        table=table,
        squared_gradient_sums=np.full(ITEM_COUNT, squared_sum, np.float32),
        gradient_slots=np.full(ITEM_COUNT, -1, np.int32),
        tokens=TOKENS,
        session_positions=SESSION_POSITIONS,
        inverse_temperature=INVERSE_TEMPERATURE,
        decay=DECAY,
        recency=RECENCY,
        max_selection_threshold=max_selection_threshold,
    )
    batch = allocate_batch_buffers(BATCH_SIZE, negative_count, DIM, RADIUS)
    uniform = np.full(ITEM_COUNT, 1 / ITEM_COUNT)
    noise = build_noise_sampler(uniform, uniform, 1, Settings(collisions=collisions, seed=seed), epoch=0)
    examples = np.column_stack([LAST_POSITIONS, LAST_POSITIONS + 1])
    slot_items, gradients = np.empty(ITEM_COUNT, np.int32), allocate_aligned_zeros(ITEM_COUNT, DIM)
    rates = (learning_rate, learning_rate)
    run_softmax_worker(state, batch, noise, examples, rates, allocate_counters(1), slot_items, gradients)
    return table[:, :DIM], batch.draw[0], batch.losses.sum()


def compute_tangent_gradients(draw, collisions):
    """Return the batch's gradient at VECTORS along the unit sphere, times the temperature, and its loss."""
    gradients = np.zeros_like(VECTORS)
    loss = 0
    for position in LAST_POSITIONS:
        prefix = TOKENS[position - np.arange(min(SESSION_POSITIONS[position] + 1, RADIUS))]
        prefix_weights = DECAY ** np.arange(len(prefix))
        prefix_sum = prefix_weights @ VECTORS[prefix]
        query = prefix_sum / np.linalg.norm(prefix_sum)
        target = TOKENS[position + 1]
        negatives = draw if collisions == "keep" else draw[draw != target]
        items = np.append(target, negatives)
        exponentials = np.exp(INVERSE_TEMPERATURE * VECTORS[items] @ query)
        if collisions == "resample":
            exponentials[1:] *= len(draw) / max(len(negatives), 1)
        derivatives = exponentials / exponentials.sum()
        loss -= np.log(derivatives[0])
        derivatives[0] -= 1
        derivatives *= RECENCY ** (position / len(TOKENS) - 0.5)
        np.add.at(gradients, items, np.outer(derivatives, query))
        query_gradient = derivatives @ VECTORS[items]
        sum_gradient = (query_gradient - query_gradient @ query * query) / np.linalg.norm(prefix_sum)
        np.add.at(gradients, prefix, np.outer(prefix_weights, sum_gradient))
    return gradients - np.vecdot(gradients, VECTORS)[:, None] * VECTORS, loss


@pytest.mark.parametrize("negative_count", [1, 64, 150])
@pytest.mark.parametrize("collisions", ["keep", "skip", "resample"])
def test_step_matches_numpy_when_every_negative_is_selected(negative_count, collisions):
    vectors, draw, loss = run_batch(
        negative_count, collisions, max_selection_threshold=1e-9, learning_rate=0.3
    )

    gradients, expected_loss = compute_tangent_gradients(draw, collisions)
    expected_vectors = VECTORS - 0.3 * gradients / np.sqrt(np.vecdot(gradients, gradients) + 0.01)[:, None]
    expected_vectors /= np.linalg.norm(expected_vectors, axis=1, keepdims=True)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    np.testing.assert_allclose(vectors, expected_vectors, atol=1e-4)


def test_sampled_gradient_is_unbiased():
    # A large accumulator makes each step proportional to its gradient.
    step_size = 1e-3
    errors = []
    for seed in range(200):
        vectors, draw, _ = run_batch(
            64, "skip", 0.25, learning_rate=1.0, squared_sum=step_size**-2, seed=seed
        )
        gradients, _ = compute_tangent_gradients(draw, "skip")
        errors.append((VECTORS - vectors) / step_size - gradients)

    typical_error = np.sqrt(np.mean(np.square(errors)))
    assert typical_error > 0.01
    assert np.sqrt(np.mean(np.mean(errors, axis=0) ** 2)) < 1.5 * typical_error / np.sqrt(len(errors))


@pytest.mark.parametrize("example_count", [0, 1, 1001])
def test_shuffling_keeps_each_example_once_and_in_its_run(example_count):
    examples = np.arange(2 * example_count).reshape(-1, 2)
    shuffled = _shuffle_runs(examples, np.random.default_rng(0))
    assert sorted(shuffled.tolist()) == examples.tolist()
    run_boundary_count = np.count_nonzero(np.diff(shuffled[:, 0]) != 2)
    assert run_boundary_count == pytest.approx(example_count / _RUN_LENGTH, abs=5)


def test_step_corrects_an_error_in_the_norm():
    vectors, _, _ = run_batch(64, "skip", 0.25, learning_rate=0.7, initial_norm=1.05)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
