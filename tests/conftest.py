"""Process-wide test settings, and the order in which xdist's workers take the tests."""

import gc
import os
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from requirements import skip_or_fail

from trailvec.tasks import get_tasks
from trailvec.utils.environment import disable_telemetry

# Some test modules import MLflow or Prefect during collection.
disable_telemetry()
os.environ["MLFLOW_CONFIGURE_LOGGING"] = "false"
# Idle native threads spin, and would take the core of the other test process.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
# The libraries hold a million objects, which the default thresholds would scan several times in each test.
gc.set_threshold(100_000, 20, 100)

pytest_plugins = [
    "browser",
    "database_fixtures",
    "flow_fixtures",
    "ingest_fixtures",
    "model_fixtures",
    "postgres",
    "redis_server",
]

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
GROUP_ORDER = (
    # One worker compiles the kernels, while the other runs tests that need none.
    "tests/pipeline/test_fitting.py",
    "tests/ingest/",
    # The longest groups follow, so that both workers finish on short ones.
    "servers",
    "tests/registry/",
    "tests/serving/",
)
"""Prefixes of the xdist groups that run first, in order."""

FEW_RANKER_CASES = 250
"""Enough to fit and select a linear ranker, and too few for trees."""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give each test an xdist group, so that only one worker sets up a server or a module's fixtures."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(_choose_group(item)))
    items.sort(key=_get_group_position)


def _choose_group(item):
    if item.get_closest_marker("real_flows") or "tracking_url" in item.fixturenames:
        return "servers"
    return item.nodeid.partition("::")[0]


def _get_group_position(item):
    (group,) = item.get_closest_marker("xdist_group").args
    positions = [position for position, prefix in enumerate(GROUP_ORDER) if group.startswith(prefix)]
    return min(positions, default=len(GROUP_ORDER))


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the public data sets."""
    if not SHARED_DATA.is_dir():
        skip_or_fail("the public data sets are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def counted_seconds(monkeypatch):
    """Advance tuning's clock by one second per reading, so a budget allows the same trials on any machine."""
    monkeypatch.setattr("trailvec.evaluation.tuning.time", SimpleNamespace(monotonic=count().__next__))


@pytest.fixture
def few_ranker_cases(monkeypatch):
    """Fit rankers on FEW_RANKER_CASES. They are most of a small fit's time, and most tests need no trees."""
    for task in get_tasks().values():
        monkeypatch.setattr(type(task), "max_training_cases", FEW_RANKER_CASES)


@pytest.fixture
def many_cores(monkeypatch):
    """Let the trainers start as many workers as `threads` names, so that equal results prove something."""
    monkeypatch.setattr("trailvec.training.trainer.get_cpu_count", lambda: 64)
