"""The rounds of epochs after which training may stop, and the test that stops it."""

import numpy as np
import pytest
from synthetic_sessions import generate_chain_sessions, generate_topic_sessions

import trailvec
from trailvec.evaluation.early_stopping import has_converged
from trailvec.training.schedule import iter_epochs

pytestmark = pytest.mark.usefixtures("many_cores", "few_ranker_cases")

SETTINGS = {"dim": 16, "epochs": 12, "early_stopping": True, "task": "similar", "max_cases": 1000}


@pytest.mark.parametrize("epoch_count", range(1, 41))
def test_rounds_cover_all_epochs_once_and_double_in_length(epoch_count):
    check_epochs, positions = [], []
    for position in iter_epochs(epoch_count, lambda: check_epochs.append(len(positions))):
        positions.append(position)
    assert [position.epoch for position in positions] == list(range(epoch_count))
    assert check_epochs == [2**power for power in range(len(check_epochs))]
    assert len(check_epochs) != 1
    assert bool(check_epochs) == (epoch_count > 2)
    last_positions = [
        position for position in positions if position.epoch_in_round + 1 == position.round_length
    ]
    assert [position.epoch + 1 for position in last_positions] == [*check_epochs, epoch_count]
    rate_factors = [position.learning_rate_factor for position in iter_epochs(epoch_count)]
    assert rate_factors == [1 - epoch / epoch_count for epoch in range(epoch_count)]


@pytest.mark.parametrize(
    ("case_count", "improvement", "expected"), [(5000, 0, True), (5000, 0.03, False), (50, 0, False)]
)
def test_convergence_requires_a_small_improvement_and_enough_cases(case_count, improvement, expected):
    rng = np.random.default_rng(0)
    gains, noise = rng.uniform(0, 4, case_count), rng.normal(0, 0.3, case_count // 2)
    assert has_converged(gains, gains * (1 + improvement) + [*noise, *-noise]) == expected


@pytest.mark.parametrize("refit", ["continue", "update", "restart"])
def test_converged_training_stops_and_the_refit_uses_its_epoch_count(refit):
    sessions = generate_topic_sessions(9000, topics=10)
    model = trailvec.fit(sessions, **SETTINGS | {"refit": refit, "max_cases": 3000})
    metadata = model.metadata
    assert metadata.report.stopped_after == 2
    assert metadata.sampling.epochs_before_refit == (0 if refit == "restart" else 2)
    assert len(metadata.loss) - metadata.sampling.epochs_before_refit == 2
    assert "after 2 epochs" in " ".join(metadata.notes)
    assert {item.split("-")[0] for item, _ in model.similar("3-0", blend=False)} == {"3"}


def test_improving_training_continues_identically_on_any_thread_count():
    single_threaded, multi_threaded = (
        trailvec.fit(generate_chain_sessions(), learning_rate=0.01, threads=threads, **SETTINGS)
        for threads in (1, 3)
    )
    assert len(single_threaded.metadata.loss) > 4
    assert single_threaded.digest() == multi_threaded.digest()
