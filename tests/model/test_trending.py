"""Recent best sellers: their order, their filters, and the fallback that shares them."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_models import get_ids

from trailvec.errors import DataError, UnknownItemError
from trailvec.ranking.eligibility import DISCONTINUED_ARRAY, EligibilityRules


@pytest.fixture(scope="module")
def model(catalog_model):
    """A model whose recent sales rise with the item index, while its all-time counts fall."""
    recent_sales = np.arange(1, 121, dtype=np.float32)
    arrays = {"log_is_timed": np.ones(1), "sales_medium": recent_sales, "sales_ever": recent_sales[::-1]}
    return replace(catalog_model, arrays=catalog_model.arrays | arrays)


def test_items_are_scored_by_their_fraction_of_recent_sales(model):
    results = model.get_trending(3)
    assert get_ids(results) == ["lamps-119", "tents-118", "kettles-117"]
    assert [result.score for result in results] == pytest.approx(np.array([120, 119, 118]) / 7260)
    assert {result.source for result in results} == {"trending"}


def test_empty_and_unknown_queries_get_the_same_list(model):
    expected = model.get_trending(10)
    for results in (*model.recommend([[], ["nothing"]], 10), model.similar("nothing", unknown="popular")):
        assert results == expected
        assert {result.source for result in results} == {"fallback"}


def test_untimed_log_and_model_without_sales_list_all_time_best_sellers(model, catalog_model):
    untimed_arrays = {name: array for name, array in model.arrays.items() if name != "log_is_timed"}
    for other_model in (replace(model, arrays=untimed_arrays), catalog_model):
        assert get_ids(other_model.get_trending(2)) == ["boots-0", "socks-1"]


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        ({"where": {"category": "boots"}}, ["boots-114", "boots-108"]),
        ({"allowed": ["boots-0", "socks-7"]}, ["socks-7", "boots-0"]),
        ({"denied": ["lamps-119"]}, ["tents-118", "kettles-117"]),
        ({"cap": {"colour": 1}}, ["lamps-119", "socks-115"]),
        ({"boost": {"category": {"socks": 2}}}, ["socks-115", "socks-109"]),
        ({"min_score": 119.5 / 7260}, ["lamps-119"]),
        ({"min_events": 30}, ["teacups-110", "socks-109"]),
        ({"offset": 2}, ["kettles-117", "teacups-116"]),
        ({"item": "tents-118", "same": "category"}, ["tents-112", "tents-106"]),
        ({"item": "lamps-5", "different": "category"}, ["tents-118", "kettles-117"]),
        ({"item": "nothing"}, ["lamps-119", "tents-118"]),
    ],
)
def test_filters_apply(model, options, expected_ids):
    assert get_ids(model.get_trending(2, **options)) == expected_ids


def test_stored_rules_apply(model):
    arrays = model.arrays | {DISCONTINUED_ARRAY: np.arange(120) == 118}
    model = replace(model, arrays=arrays, rules=EligibilityRules(denied=("lamps-119",), active_within="auto"))
    assert get_ids(model.get_trending(1)) == ["kettles-117"]


def test_comparing_filter_needs_a_known_item(model):
    with pytest.raises(DataError, match="Give item, or use where"):
        model.get_trending(same="category")
    with pytest.raises(UnknownItemError):
        model.get_trending(item="nothing", same="category")


def test_items_without_recent_sales_are_ordered_by_the_longest_half_life(model):
    recent_sales = np.zeros(120, np.float32)
    recent_sales[[7, 3]] = 10, 1e-3
    arrays = model.arrays | {"sales_medium": recent_sales, "sales_long": np.arange(120, dtype=np.float32)}
    assert get_ids(replace(model, arrays=arrays).get_trending(3)) == ["socks-7", "lamps-119", "tents-118"]
