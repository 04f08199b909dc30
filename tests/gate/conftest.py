"""A simulated log and trained versions of it, which the gate's tests share."""

import pytest
from commands import get_day
from deployment import Deployment, simulate_rows, train_version

from trailvec.settings import parse_settings

SETTINGS = {"task": "next", "dim": 16, "epochs": 3, "holdout": 0.01, "max_cases": 400, "threads": 1}


def deploy_first_version(rows, settings):
    deployment = Deployment(settings)
    decision = deployment.run(rows, cutoff=get_day(14))
    assert decision.skipped_checks == ("data and ranking against a champion",)
    return deployment


@pytest.fixture(scope="session")
def training_rows():
    """Fourteen days of events."""
    return simulate_rows(14_000, day_count=14).drop("event")


@pytest.fixture(scope="session")
def evaluated_deployment(training_rows):
    """A deployment whose champion was trained and evaluated on the first 13 days. Tests use copies."""
    return deploy_first_version(training_rows, SETTINGS)


@pytest.fixture(scope="session")
def unevaluated_deployment(training_rows):
    """The same as `evaluated_deployment`, with `evaluate` off."""
    return deploy_first_version(training_rows, SETTINGS | {"evaluate": False})


@pytest.fixture(scope="session")
def valid_candidate(training_rows):
    """A version that was trained and evaluated on all 14 days."""
    return train_version(training_rows, parse_settings(SETTINGS))
