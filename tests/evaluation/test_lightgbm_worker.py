"""LightGBM runs in a child process, so no process loads its OpenMP runtime beside another."""

import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
from commands import wait_until

from trailvec.errors import TrainingError
from trailvec.evaluation.ranker_training import boosting
from trailvec.evaluation.ranker_training.boosting import train_lightgbm
from trailvec.evaluation.ranker_training.lightgbm_client import stop_idle_workers

FEATURES = np.random.default_rng(0).random((500, 2), np.float32)
DATASET_FIELDS = {"label": FEATURES[:, 0] > 0.5}
TRAIN_AND_INDEX_SCRIPT = """
import json, numpy, threadpoolctl
from trailvec.evaluation.ranker_training.boosting import train_lightgbm
from trailvec.ranking.search.inverted_lists import build_inverted_lists

values = numpy.random.default_rng(0).random((1000, 2), numpy.float32)
trees = train_lightgbm(values, "ab", {"label": values[:, 0] > 0.5}, {"objective": "binary"}, 2, 0, 1)
assert "Tree=0" in trees
build_inverted_lists(values, None, 16, 0)
pools = threadpoolctl.threadpool_info()
print(json.dumps([pool["filepath"] for pool in pools if pool["user_api"] == "openmp"]))
"""


def find_workers():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if any("lightgbm_worker" in word for word in child.cmdline())]


def train_trees(seed=0):
    return train_lightgbm(FEATURES, "ab", DATASET_FIELDS, {"objective": "binary"}, 5, seed, 1)


def test_training_trees_and_building_an_index_load_one_openmp_runtime():
    runtimes = json.loads(subprocess.check_output([sys.executable, "-c", TRAIN_AND_INDEX_SCRIPT]))
    assert len(runtimes) == 1
    assert "faiss" in runtimes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the worker's memory maps.")
def test_worker_loads_one_openmp_runtime():
    runtimes = set()

    def record_runtimes(scores):
        for worker in find_workers():
            runtimes.update(
                region.path for region in worker.memory_maps() if "omp" in region.path.rpartition("/")[2][:7]
            )
        return scores - FEATURES[:, 0], np.ones(len(scores))

    train_lightgbm(FEATURES, "ab", DATASET_FIELDS, {"objective": "custom"}, 1, 0, 1, record_runtimes)
    assert len(runtimes) == 1


def test_worker_failure_raises_its_cause_and_the_next_call_succeeds():
    with pytest.raises(TrainingError, match=r"(?s)exited with status 1.*no_such_objective"):
        train_lightgbm(FEATURES, "ab", DATASET_FIELDS, {"objective": "no_such_objective"}, 1, 0, 1)
    assert "Tree=0" in train_lightgbm(FEATURES, "ab", DATASET_FIELDS, {"objective": "binary"}, 1, 0, 1)


def test_worker_is_reused_without_affecting_results_unless_it_died_or_the_data_was_large(monkeypatch):
    stop_idle_workers()
    expected = train_trees()
    (worker,) = find_workers()
    assert train_trees(seed=1) != expected
    assert train_trees() == expected
    assert find_workers() == [worker]
    worker.kill()
    wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1)
    monkeypatch.setattr(boosting, "MAX_REUSE_BYTES", FEATURES.nbytes - 1)
    assert train_trees() == expected
    assert not find_workers()
