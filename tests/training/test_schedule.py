"""The automatic reduction of the epochs."""

import numpy as np
import pytest

from trailvec.settings import Settings
from trailvec.training.schedule import limit_epochs


@pytest.mark.parametrize(
    ("task", "median_count", "expected_epochs"),
    [("similar", 1, 20), ("similar", 10, 20), ("similar", 20, 5), ("similar", 900, 4), ("together", 900, 6)],
)
def test_epochs_fall_with_the_median_items_pairs(task, median_count, expected_epochs):
    counts = np.array([10_000, median_count, 1])
    offsets = np.arange(0, 60, 6)  # Each event has five pairs.
    assert limit_epochs(Settings(task=task), counts, offsets, target_pair_count=1000) == expected_epochs


def test_epochs_are_never_raised_to_the_minimum():
    assert limit_epochs(Settings(epochs=2), np.array([900]), np.array([0, 6]), target_pair_count=1000) == 2


def test_a_model_without_a_ranker_keeps_more_epochs():
    counts, offsets = np.array([20]), np.arange(0, 60, 6)
    assert limit_epochs(Settings(evaluate=False), counts, offsets, target_pair_count=1000) == 10
