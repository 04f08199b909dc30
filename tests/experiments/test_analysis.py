"""The analysis of impressions and a behaviour log, from files to the conclusion."""

import io
import json
import sqlite3
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from trailvec.errors import DataError, SettingsError
from trailvec.experiments.analysis import AnalysisOptions, analyze_experiment
from trailvec.experiments.definition import Experiment, Variant
from trailvec.settings import parse_settings

IMPRESSIONS = """user,variant,item,time
a,control,x,2026-01-05 10:00:00
a,control,y,2026-01-06 10:00:00
b,control,x,2026-01-05 10:00:00
c,treatment,y,2026-01-05 10:00:00
d,treatment,y,2026-01-05 10:00:00
,treatment,y,2026-01-05 10:00:00
"""
LOG = """user_id,item_id,time,event,price,quantity
a,x,2026-01-05 09:00:00,purchase,500,1
a,z,2026-01-05 11:00:00,purchase,10,2
a,z,2026-01-05 11:00:00,purchase,10,2
b,x,2026-01-05 10:31:00,view,7,1
c,y,2026-01-05 10:05:00,add_to_cart,30,1
c,y,2026-01-05 10:06:00,purchase,30,1
c,y,2026-01-07 10:06:00,purchase,30,-1
d,z,2026-01-07 10:01:00,purchase,"2,5",4
e,z,2026-01-07 10:01:00,purchase,900,1
"""


def analyze(log=LOG, impressions=IMPRESSIONS, experiments=(), settings=None, suffix=".csv", **options):
    for name, content in {f"log{suffix}": log, "impressions.csv": impressions}.items():
        Path(name).write_text(content if isinstance(content, str) else content.to_csv(index=False))
    settings = parse_settings({"impressions": "impressions.csv", "threads": 1} | (settings or {}))
    directory = Path(tempfile.mkdtemp(dir="."))
    return analyze_experiment([f"log{suffix}"], settings, AnalysisOptions(**options), experiments, directory)


def get_means(result, metric):
    return result.metrics[metric].control, result.metrics[metric].treatment


def simulate_users(user_count, control_rate, treatment_rate):
    """Return a log and impressions in which each user buys with the probability of the user's variant."""
    rng = np.random.default_rng(0)
    is_treated = np.arange(user_count) % 2 == 1
    times = pd.Timestamp("2026-01-05") + pd.to_timedelta(rng.integers(1, 7 * 86_400, user_count), "s")
    users = pd.DataFrame({"user": [f"u{index}" for index in range(user_count)], "item": "x", "time": times})
    log = users.assign(time=times + timedelta(seconds=60), event="purchase")
    log["price"] = rng.uniform(10, 30, user_count)
    is_buyer = rng.random(user_count) < np.where(is_treated, treatment_rate, control_rate)
    return log[is_buyer].copy(), users.assign(variant=np.where(is_treated, "treatment", "control"))


def test_only_original_purchases_after_exposure_count():
    result = analyze(revenue="price * quantity").result
    assert result.users == {"control": 2, "treatment": 2}
    assert get_means(result, "revenue_per_user") == (10, 20)
    assert result.metrics["revenue_per_user"].difference == 10
    assert get_means(result, "conversion_rate") == (0.5, 1)
    assert get_means(result, "click_through_rate") == (0, 0.5)
    assert result.impression_rows == {"used": 5, "no_user": 1}
    assert (result.log_rows, result.duplicate_purchases) == ({"used": 8, "cancellation": 1}, 1)
    assert (result.conclusion, result.users_needed) == ("undecided", None)


def test_returns_are_subtracted_without_drop_cancellations():
    result = analyze(revenue="price * quantity", settings={"drop_cancellations": False}).result
    assert get_means(result, "revenue_per_user") == (10, 5)


def test_registered_experiment_selects_its_impressions_and_ends_at_its_stop():
    variant = Variant(source="version", version=1, label="version 1")
    times = {"started": datetime(2026, 1, 5, tzinfo=UTC), "stopped": datetime(2026, 1, 7, tzinfo=UTC)}
    variants = {"control": variant, "treatment": variant}
    experiment = Experiment(name="new", variants=variants, traffic=0.4, salt="", run_id="", **times)
    impressions = IMPRESSIONS.replace("00\n", "00,new\n").replace("time\n", "time,experiment\n")
    impressions += "a,treatment,x,2026-01-01 10:00:00,old\n"
    result = analyze(impressions=impressions, experiments=[experiment]).result
    assert (result.experiment, result.traffic, result.users_in_both_variants) == ("new", 0.4, 0)
    assert get_means(result, "conversion_rate") == (0.5, 0.5)
    with pytest.raises(SettingsError, match="Choose one with --experiment"):
        analyze(impressions=impressions)


def test_impressions_may_be_a_database_table():
    with closing(sqlite3.connect("site.db")) as connection:
        pd.read_csv(io.StringIO(IMPRESSIONS)).to_sql("shown", connection, index=False)
        connection.execute("create table other (value)")
    result = analyze(impressions="", settings={"impressions": "sqlite:///site.db#shown"}).result
    assert get_means(result, "conversion_rate") == (0.5, 1)


def test_purchase_with_only_the_date_of_the_exposure_is_not_an_outcome():
    log = "user,item,date\na,x,2026-01-05\nc,x,2026-01-06\nc,x,2026-01-06\n"
    result = analyze(log).result
    assert (get_means(result, "conversion_rate"), result.duplicate_purchases) == ((0, 0.5), 0)


def test_log_without_event_types_converts_only_rows_with_revenue():
    log = "user,item,time,order total\na,x,2026-01-05 11:00:00,0\nc,x,2026-01-05 11:00:00,8\n"
    result = analyze(log, revenue="order total").result
    assert get_means(result, "conversion_rate") == (0, 0.5)


@pytest.mark.parametrize(("revenue", "expected_mean"), [("total", 6), ("items.price", 5)])
def test_order_with_a_list_of_items_counts_its_total_once(revenue, expected_mean):
    items = [{"item_id": "x", "price": 4}, {"item_id": "y", "price": 6}]
    log = json.dumps({"user_id": "c", "time": "2026-01-05 11:00:00", "total": 12, "items": items})
    result = analyze(log + "\n", suffix=".jsonl", revenue=revenue).result
    assert get_means(result, "revenue_per_user") == (0, expected_mean)


@pytest.mark.parametrize(("rates", "winner"), [((0.1, 0.16), "treatment"), ((0.16, 0.1), "control")])
def test_clear_difference_names_the_better_variant_despite_an_extreme_order(rates, winner):
    log, impressions = simulate_users(8000, *rates)
    log.iloc[0, log.columns.get_loc("price")] = 1e6
    analysis = analyze(log, impressions, revenue="price")
    metric = analysis.result.metrics["revenue_per_user"]
    assert metric.low < 20 * (rates[1] - rates[0]) < metric.high
    assert analysis.result.sentence.startswith(f"Keep the {winner}:")
    assert analysis.result.revenue_cap < 30
    assert len(analysis.history) >= 7
    assert list(analysis.history.values())[-1] == metric


def test_unclear_difference_states_the_users_needed():
    result = analyze(*simulate_users(4000, 0.1, 0.11)).result
    assert result.primary_metric == "conversion_rate"
    assert result.sentence.startswith(f"About {result.users_needed:,} more users")


def test_negligible_difference_ends_the_experiment():
    assert analyze(*simulate_users(8000, 0.99, 0.99)).result.conclusion == "equivalent"


def test_invalid_split_withholds_a_clear_conclusion():
    log, impressions = simulate_users(4000, 0.1, 0.3)
    uneven = impressions.drop(impressions.index[:800:2])
    result = analyze(log, uneven).result
    assert (result.sample_ratio_mismatch, result.conclusion) == (True, "withheld")
    assert analyze(log, uneven, traffic=0.55).result.conclusion == "treatment"
    result = analyze(log, pd.concat([impressions, impressions[:1].assign(variant="treatment")])).result
    assert (result.users_in_both_variants, result.conclusion) == (1, "withheld")


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"impressions": IMPRESSIONS.replace("variant", "arm")}, DataError, "no column 'variant'"),
        ({"impressions": IMPRESSIONS.replace("treatment", "B")}, DataError, "2 unknown_variant"),
        ({"impressions": IMPRESSIONS.replace("treatment", "control")}, DataError, "of the treatment yet"),
        ({"log": LOG.replace("\n", "\nx").removesuffix("x")}, DataError, "None of the 4 exposed users"),
        ({"log": LOG.replace("purchase", "kauf")}, SettingsError, "--target"),
        ({"revenue": "cost"}, SettingsError, "Cannot compute revenue"),
        ({"revenue": "item_id"}, SettingsError, "not a number"),
        ({"revenue": "price * 0"}, SettingsError, "blank or 0 in every purchase"),
        ({"experiment": "typo"}, SettingsError, "no experiment 'typo'"),
    ],
)
def test_bad_input_raises_an_error_that_names_it(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        analyze(**arguments)
