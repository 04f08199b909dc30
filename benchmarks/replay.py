"""Measures how many corrupted and valid runs the gate rejects.

python benchmarks/replay.py scenarios simulated|online_retail
python benchmarks/replay.py days online_retail|complete_journey [--days 90] [--seed 0]
python benchmarks/replay.py data LOG [--end DATE]
python benchmarks/replay.py valid LOG

`data` and `valid` run only the data checks, with no training.
"""

import argparse
import random
from datetime import date, timedelta
from typing import NamedTuple
from unittest.mock import patch

import damage
import polars as pl
from deployment import Deployment, build_untrained_version, simulate_rows
from public_data import DATA_DIRECTORY

from trailvec.gate.day_decisions import check_days
from trailvec.gate.decision import GateDecision, check_data
from trailvec.gate.versions import VersionPair
from trailvec.settings import parse_settings

FAST_SETTINGS = {"dim": 16, "epochs": 3, "max_cases": 500, "holdout": 0.02, "threads": 1}
LOGS = {
    "simulated": ({"task": "next"}, date(2025, 3, 22)),
    "online_retail": ({"task": "together", "lookback": "21d"}, date(2011, 11, 1)),
    "complete_journey": ({"task": "together", "lookback": "21d"}, date(2018, 1, 1)),
    "rees46": ({"task": "next", "lookback": "21d"}, date(2020, 11, 15)),
    "tafeng": ({"task": "together", "lookback": "21d"}, date(2000, 12, 11)),
}
"""Each log's settings, and the cutoff of its last run."""
DAY_TRANSFORMS = {
    "nothing": (True, lambda rows: rows),
    "a flash sale doubles the traffic": (True, damage.add_flash_sale(1)),
    "a launch of 100 items takes half of the events": (True, damage.launch_items(100)),
    "a launch of 20 items takes 30% of the users": (True, damage.launch_category(0.3)),
    "a new country adds 50%": (True, damage.add_country(0.5, has_own_ids=False)),
    "a new country adds 50%, with its own ids": (True, damage.add_country(0.5)),
    "variant ids for 25% of users": (False, damage.use_variant_ids(0.25)),
    "variant ids for 60% of users": (False, damage.use_variant_ids(0.6)),
    "ids lower-cased for 20% of users": (False, damage.use_lowercase_ids(0.2)),
    "ids lower-cased for 40% of users": (False, damage.use_lowercase_ids(0.4)),
    "ids truncated for 20% of users": (False, damage.truncate_ids(0.2)),
    "ids truncated for 40% of users": (False, damage.truncate_ids(0.4)),
    "40% of users missing": (False, damage.drop_platform(0.4)),
    "55% of users missing": (False, damage.drop_platform(0.55)),
}
"""For each change of three days: whether it is valid, and the transform that applies it."""
CLOCK_TRANSFORMS = {
    "three rows dated three days ahead": damage.add_future_rows(3, 3),
    "2% of clocks a month fast": damage.advance_clocks(0.02, 30),
}
"""Valid changes that date some rows ahead of the others."""
event_date = pl.col("time").dt.date()


class Outcome(NamedTuple):
    """One run: the change to its log, whether that change is valid, and the gate's decision."""

    description: str
    is_valid: bool
    decision: GateDecision


def read_log(name):
    """Return the log with this key of LOGS, as a frame that `damage` can transform."""
    if name == "simulated":
        return simulate_rows(21_000, day_count=21).drop("event")
    if name == "online_retail":
        files = sorted((DATA_DIRECTORY / name).glob("*.csv.gz"))
        rows = pl.concat(pl.read_csv(file, infer_schema=False) for file in files)
        rows, time = rows.filter(pl.col("Quantity").cast(int) > 0), pl.col("InvoiceDate").str.to_datetime()
        return rows.select(user="CustomerID", session="InvoiceNo", item="StockCode", time=time)
    if name == "rees46":
        rows = pl.read_csv(DATA_DIRECTORY / name / "events.csv.gz", infer_schema=False)
        time = pl.col("event_time").str.strip_suffix(" UTC").str.to_datetime()
        return rows.select(user="user_id", session="user_session", item="product_id", time=time)
    if name == "tafeng":
        rows = pl.read_parquet(DATA_DIRECTORY / name / "purchases.parquet")
        return rows.select(user="user_id", item="item_id", time=pl.from_epoch("timestamp"))
    rows = pl.read_parquet(DATA_DIRECTORY / name / "transactions.parquet")
    rows = rows.select(
        user="household_id", session="basket_id", item="product_id", time="transaction_timestamp"
    )
    return rows.cast({"user": str, "session": str, "item": str})


def select_rare_item(rows):
    """Return the id of the least frequent item that has at least three events in `rows`."""
    return rows["item"].value_counts().filter(pl.col("count") >= 3).sort("count", "item")["item"][0]


def list_last_days(rows, count):
    """Return the last `count` days on which `rows` has events."""
    return rows["time"].dt.date().unique().sort()[-count:].to_list()


def replay_scenarios(rows, settings, cutoff):
    """Yield the Outcome of each scenario on the 31 days before `cutoff`. The champion is two days older."""
    rows = rows.filter(event_date.is_between(cutoff - timedelta(31), cutoff, "left"))
    catalog = rows.select("item").unique().sort("item").with_columns(group=pl.col("item").str.head(-2))
    catalog, new_days, item_id = catalog.to_arrow(), list_last_days(rows, 2), select_rare_item(rows)
    deployment = Deployment(settings | {"cutoff": cutoff})
    deployment.run(rows, catalog, cutoff=new_days[0])
    valid_transforms = {
        "nothing": lambda rows: rows,
        "a launch of 100 items takes half of two days": damage.on_days(new_days, damage.launch_items(100)),
        "a launch of 5 items does": damage.on_days(new_days, damage.launch_items(5)),
        "five times the traffic": damage.on_days(new_days, damage.multiply_users(5)),
        "ten bots of 1,900 events, which are dropped": damage.inject_bots(item_id, 10, 1900),
    }
    last_day = new_days[1:]
    corruptions = {
        "items shuffled": damage.shuffle_column("item"),
        "20% of items shuffled": damage.shuffle_column("item", 0.2),
        "40% of a new day's items shuffled": damage.on_days(last_day, damage.shuffle_column("item", 0.4)),
        "ids swapped": damage.swap_ids,
        "sessions shuffled": damage.shuffle_sessions,
        "one user": damage.merge_users,
        "an item added to a day's sessions": damage.on_days(last_day, damage.add_to_every_session(item_id)),
        "200 new accounts promote an item": damage.inject_bots(item_id, 200, 8),
    }
    for name, transform in (valid_transforms | corruptions).items():
        yield Outcome(name, name in valid_transforms, deployment.copy_state().run(transform(rows), catalog))
    yield Outcome("the catalogue cut to 39 rows", False, deployment.copy_state().run(rows, catalog[:39]))

    def shuffle_more(state, step):
        return state.run(damage.shuffle_column("item", 0.02 * step)(rows), catalog)

    def train_slower(state, step):
        return state.run(rows, catalog, learning_rate=parse_settings(settings).learning_rate * 0.8**step)

    yield replay_decline("2% more of the items shuffled", deployment.copy_state(), shuffle_more)
    yield replay_decline("a lower learning rate", deployment.copy_state(), train_slower)
    yield from replay_untimed_scenarios(damage.remove_times(rows), settings)


def replay_decline(name, deployment, run_step):
    """Call `run_step(deployment, step)` until a run is rejected, at most six times. Return its Outcome."""
    for step in range(1, 7):
        decision = run_step(deployment, step)
        if decision.failures:
            break
    return Outcome(f"{name} in each of six runs (run {step})", False, decision)


def replay_untimed_scenarios(rows, settings):
    """Yield the Outcome of each change to the order of `rows`, which have no times."""
    deployment = Deployment(settings | {"lookback": None})
    deployment.run(rows)
    transforms = {"in another order": (True, damage.reorder_sessions)}
    if settings["task"] == "next":
        transforms["sorted by item"] = (False, damage.sort_within_sessions)
        transforms["reversed"] = (False, damage.reverse_within_sessions)
    for name, (is_valid, transform) in transforms.items():
        yield Outcome(f"untimed sessions {name}", is_valid, deployment.copy_state().run(transform(rows)))


def replay_days(rows, deployment, cutoff, day_count, seed):
    """Yield the Outcome of `day_count` daily runs up to `cutoff`. `seed` selects ten days to corrupt."""
    corruptions = {
        "missing": damage.drop_all_rows,
        "truncated": damage.truncate_rows,
        "foreign ids": damage.use_foreign_ids,
        "rows duplicated": damage.duplicate_rows,
        "items shuffled": damage.shuffle_column("item"),
        "half of the items shuffled": damage.shuffle_column("item", 0.5),
        "ids swapped": damage.swap_ids,
        "sessions shuffled": damage.shuffle_sessions,
        "one user": damage.merge_users,
        "an item added to every session": damage.add_to_every_session(select_rare_item(rows)),
    }
    days = [cutoff - timedelta(age) for age in range(day_count, 0, -1)]
    active_days = set(rows["time"].dt.date())
    corrupt_days = random.Random(seed).sample([day for day in days if day in active_days], len(corruptions))
    corruption_names = dict(zip(corrupt_days, corruptions, strict=True))
    for day, name in corruption_names.items():
        rows = damage.on_days([day], corruptions[name])(rows)

    def run_day(day):
        window = rows.filter(event_date.is_between(day - timedelta(24), day))
        return deployment.run(window, cutoff=day + timedelta(1))

    run_day(days[0] - timedelta(1))  # This run creates the first champion.
    for day in days:
        yield Outcome(
            f"{day}, {corruption_names.get(day, 'nothing')}", day not in corruption_names, run_day(day)
        )


def replay_data_checks(rows, settings, cutoff):
    """Yield an Outcome for each change to the last 3 trading days of the 24 before `cutoff`."""
    settings = parse_settings(settings | {"lookback": None})
    rows = rows.filter(event_date.is_between(cutoff - timedelta(24), cutoff, "left"))
    new_days = list_last_days(rows, 3)
    old_rows = rows.filter(event_date < new_days[0])
    champion = build_untrained_version(old_rows, settings)

    def run_checks(candidate_rows, champion):
        return check_data(
            VersionPair(build_untrained_version(candidate_rows, settings), champion), {}, settings
        )

    for name, (is_valid, transform) in DAY_TRANSFORMS.items():
        changed_rows = damage.on_days(new_days, transform)(rows)
        # A corruption can have no effect, as lower case has on numeric ids.
        if is_valid or not changed_rows.sort(pl.all()).equals(rows.sort(pl.all())):
            yield Outcome(name, is_valid, run_checks(changed_rows, champion))
    variant_rows = damage.on_days(new_days, damage.use_variant_ids(0.6))(rows)
    corrupt_champion = build_untrained_version(variant_rows, settings)
    yield Outcome("a valid log after variant ids were promoted", True, run_checks(rows, corrupt_champion))
    for name, transform in CLOCK_TRANSFORMS.items():
        yield Outcome(name, True, run_checks(transform(rows), champion))
        skewed_champion = build_untrained_version(transform(old_rows), settings)
        yield Outcome(f"a valid log after {name}", True, run_checks(rows, skewed_champion))


def print_rejected_days(rows, settings, champion_day_count=21):
    """Print the days of unchanged `rows` that are rejected against a champion of their first days."""
    settings = parse_settings(settings | {"lookback": None})
    first_new_day = rows["time"].min().date() + timedelta(champion_day_count)
    champion = build_untrained_version(rows.filter(event_date < first_new_day), settings)
    pair = VersionPair(build_untrained_version(rows, settings), champion)
    # Nightly runs would have checked each empty day, however old it is now.
    with patch("trailvec.gate.thresholds.MAX_MISSING_DAY_AGE", 10_000):
        rejected = check_days(pair, {}, settings).rejected
    for day, decision in rejected.items():
        print(f"{day}, {decision.reason}")
    print(f"Days rejected: {len(rejected)} of {(rows['time'].max().date() - first_new_day).days + 1}.")


def print_outcomes(outcomes):
    """Print a Markdown table of `outcomes`, and how many corrupted and valid runs were rejected."""
    rejections_by_validity = {True: [], False: []}
    print("| Change | Status | Reason |\n| --- | --- | --- |")
    for description, is_valid, decision in outcomes:
        is_rejected = bool(decision.failures)
        rejections_by_validity[is_valid].append(is_rejected)
        status = f"{decision.status} (wrong)" if is_valid == is_rejected else decision.status
        print(f"| {description} | {status} | {' '.join(decision.reasons) or decision.summary} |", flush=True)
    corrupted, valid = rejections_by_validity[False], rejections_by_validity[True]
    print(f"\nCorrupted runs rejected: {sum(corrupted)} of {len(corrupted)}.")
    print(f"Valid runs rejected: {sum(valid)} of {len(valid)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["scenarios", "days", "data", "valid"])
    parser.add_argument("log", choices=LOGS)
    parser.add_argument("--days", type=int, default=90)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--end", type=date.fromisoformat, help="the last run's cutoff")
    parser.add_argument("--no-evaluate", action="store_true", help="train only the vectors, with no ranker")
    arguments = parser.parse_args()
    rows = read_log(arguments.log)
    log_settings, default_cutoff = LOGS[arguments.log]
    settings, cutoff = log_settings | {"evaluate": not arguments.no_evaluate}, arguments.end or default_cutoff
    match arguments.mode:
        case "valid":
            print_rejected_days(rows, settings)
        case "data":
            print_outcomes(replay_data_checks(rows, settings, cutoff))
        case "scenarios":
            print_outcomes(replay_scenarios(rows, FAST_SETTINGS | settings, cutoff))
        case "days":
            deployment = Deployment(FAST_SETTINGS | settings)
            print_outcomes(replay_days(rows, deployment, cutoff, arguments.days, arguments.seed))
            print(f"Training: {deployment.training_seconds:.0f} CPU seconds.")
            print(f"Gate: {deployment.gate_seconds:.0f} CPU seconds.")


if __name__ == "__main__":
    main()
