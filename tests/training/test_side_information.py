"""Catalogue attributes improve the vectors of rare items, and uninformative ones change little."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trailvec

pytestmark = pytest.mark.usefixtures("many_cores")

CATEGORY_COUNT = 10
COMMON_ITEMS_PER_CATEGORY = 20
RARE_ITEMS_PER_CATEGORY = 10
SETTINGS = {"dim": 16, "min_count": 1, "evaluate": False}


@cache
def generate_sessions():
    """Common items occur with their category. Each rare item occurs twice, with a random common item.

    An id's first character is its category.
    """
    rng = np.random.default_rng(0)
    common_sessions = [
        [f"{session % CATEGORY_COUNT}-{item}" for item in rng.integers(COMMON_ITEMS_PER_CATEGORY, size=5)]
        for session in range(2000)
    ]
    rare_sessions = [
        [f"{category}-rare{item}", common_sessions[rng.integers(2000)][0]]
        for category in range(CATEGORY_COUNT)
        for item in range(RARE_ITEMS_PER_CATEGORY)
        for _ in range(2)
    ]
    return common_sessions + rare_sessions


@cache
def fit_without_catalog(task):
    return trailvec.fit(generate_sessions(), task=task, **SETTINGS)


def fit_with_catalog(directory, get_category, **settings):
    item_ids = sorted({item_id for session in generate_sessions() for item_id in session})
    catalog_path = directory / "catalog.parquet"
    pq.write_table(pa.table({"id": item_ids, "category": list(map(get_category, item_ids))}), catalog_path)
    return trailvec.fit(generate_sessions(), catalog=catalog_path, **SETTINGS, **settings)


def compute_rare_item_accuracy(model):
    """Return the fraction of rare items whose nearest common item is in their category."""
    rare_ids = [item_id for item_id in model.items if "rare" in item_id]
    common_ids = sorted(set(model.items) - set(rare_ids))
    ranked_lists = model.similar_batch(rare_ids, 1, allowed=common_ids, blend=False)
    nearest_ids = [neighbours[0].item for neighbours in ranked_lists]
    return np.mean([rare[0] == nearest[0] for rare, nearest in zip(rare_ids, nearest_ids, strict=True)])


@pytest.mark.parametrize("task", ["similar", "next"])
def test_rare_items_move_to_their_category_regardless_of_thread_count(tmp_path, task):
    baseline = fit_without_catalog(task)
    model = fit_with_catalog(tmp_path, lambda item_id: item_id[0], task=task, threads=1)
    threaded_model = fit_with_catalog(tmp_path, lambda item_id: item_id[0], task=task, threads=3)
    assert compute_rare_item_accuracy(baseline) < 0.3
    assert compute_rare_item_accuracy(model) > 0.7
    assert baseline.metadata.sampling.shared_rows == 0
    assert model.metadata.sampling.shared_rows == CATEGORY_COUNT
    assert model.digest() == threaded_model.digest()


def test_random_attributes_barely_change_the_vectors(tmp_path):
    baseline = fit_without_catalog("next")
    rng = np.random.default_rng(1)
    model = fit_with_catalog(tmp_path, lambda _: f"category {rng.integers(CATEGORY_COUNT)}", task="next")
    assert np.sum(model.input_vectors * baseline.input_vectors, axis=1).mean() > 0.97
