"""The next item that is new to a session of REES46: default settings against counting, in one run.

The events before 2021 train, with the catalogue. A case is an event of January, among its session's first 30,
whose item is new to the session. Counting adds the co-visits of the session's items, decayed from the last,
to the recent best sellers of the last item's category at a similar price. It is tuned on December.
"""

import argparse
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import pandas as pd
from dense_ease import tune_parameters
from public_data import DATA_DIRECTORY, Protocol

import trailvec

VALIDATION_START, TEST_START = "2020-12-01", "2021-01-01"
CATALOG_PATH = DATA_DIRECTORY / "rees46/products.csv.gz"
MAX_SESSION_EVENTS, K = 30, 20
COVISIT_RADIUS, MAX_NEIGHBOURS, MAX_COUNTED_EVENTS = 5, 60, 5
SALES_HALF_LIFE_DAYS, COVISIT_HALF_LIFE_DAYS = 14, 45
COVISIT_SMOOTHING = 5
"""Added to an item's co-visits, so that a rare item relies on its category."""
COUNTING_GRID = {"category_weight": (0.3, 0.1, 1), "price_weight": (2, 1, 4), "decay": (0.5, 0.3, 0.8)}
TUNING_CASE_COUNT = 6000


def group_sessions(events):
    """Return the items of each session's events, and the index of the last event of each."""
    sessions, last_indices = defaultdict(list), {}
    for index, (session, item) in enumerate(zip(events["user_session"], events["product_id"], strict=True)):
        sessions[session].append(item)
        last_indices[session] = index
    return list(sessions.values()), list(last_indices.values())


def build_protocol(events, max_cases=None):
    """Return the cases of `events`, or an evenly spaced sample of about `max_cases`."""
    cases = [
        (session[:index], item)
        for session in group_sessions(events)[0]
        for index, item in enumerate(session[:MAX_SESSION_EVENTS])
        if index and item not in session[:index]
    ]
    prefixes, targets = zip(*cases[:: max(1, len(cases) // (max_cases or len(cases)))], strict=True)
    return Protocol([], list(prefixes), list(targets), K, exclude_seen=True)


class CountingRanker:
    """Co-visit fractions and recent sales of some `events`, with the `catalog`'s categories and prices."""

    def __init__(self, events, catalog):
        times = pd.to_datetime(events["event_time"].str[:19])
        age_days = ((times.max() - times) / pd.Timedelta(days=1)).to_numpy()
        sales = (
            pd.Series(0.5 ** (age_days / SALES_HALF_LIFE_DAYS), events["product_id"]).groupby(level=0).sum()
        )
        self._best_sellers = sales.nlargest(K + MAX_SESSION_EVENTS).index.tolist()
        products = catalog.set_index("product_id").assign(sales=sales)
        products["log_price"] = np.log(products["price"].astype(float).clip(lower=0.01))
        self._products = dict(zip(products.index, products[["category_id", "log_price"]].values, strict=True))
        self._categories = {
            category: (rows.index.to_numpy(), rows["sales"].to_numpy(), rows["log_price"].to_numpy())
            for category, rows in products.dropna(subset="sales").groupby("category_id")
        }
        covisits = defaultdict(Counter)
        for session, last_index in zip(*group_sessions(events), strict=True):
            weight = 0.5 ** (age_days[last_index] / COVISIT_HALF_LIFE_DAYS)
            items = list(dict.fromkeys(session))
            for index, item in enumerate(items):
                for distance, other in enumerate(items[index + 1 : index + 1 + COVISIT_RADIUS], 1):
                    covisits[item][other] += weight / distance
                    covisits[other][item] += weight / distance
        self._neighbours = {}
        for item, counts in covisits.items():
            total = counts.total() + COVISIT_SMOOTHING
            self._neighbours[item] = {
                other: count / total for other, count in counts.most_common(MAX_NEIGHBOURS)
            }

    def rank_items(self, prefixes, category_weight, price_weight, decay):
        """Return the K best new items for each of `prefixes`."""

        @cache
        def score_category(item):
            category, log_price = self._products.get(item, (None, None))
            if category not in self._categories:
                return {}
            items, sales, log_prices = self._categories[category]
            scores = sales * np.exp(-price_weight * np.abs(log_prices - log_price))
            best = np.argsort(-scores)[:MAX_NEIGHBOURS]
            return dict(
                zip(items[best], (category_weight * scores[best] / scores.sum()).tolist(), strict=True)
            )

        lists = []
        for prefix in prefixes:
            scores = Counter(score_category(prefix[-1]))
            for steps, item in enumerate(list(dict.fromkeys(reversed(prefix)))[:MAX_COUNTED_EVENTS]):
                for other, fraction in self._neighbours.get(item, {}).items():
                    scores[other] += decay**steps * fraction
            items = dict.fromkeys([*sorted(scores, key=scores.get, reverse=True), *self._best_sellers])
            lists.append([item for item in items if item not in prefix][:K])
        return lists


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    events = pd.read_csv(DATA_DIRECTORY / "rees46/events.csv.gz", dtype=str)
    catalog = pd.read_csv(CATALOG_PATH, dtype=str)
    model = trailvec.fit(events, cutoff=TEST_START, catalog=str(CATALOG_PATH), threads=options.threads)

    events = events.dropna(subset="user_session")
    is_test, is_tuning = events["event_time"] >= TEST_START, events["event_time"] < VALIDATION_START
    data = build_protocol(events[is_test])
    results = model.recommend(data.prefixes, K, exclude_seen=True, unknown="attributes,popular")
    model_hit_rate, _ = data.score_lists([[item for item, _ in row] for row in results])

    validation = build_protocol(events[~is_test & ~is_tuning], TUNING_CASE_COUNT)
    tuning_ranker = CountingRanker(events[is_tuning], catalog)
    parameters = tune_parameters(
        COUNTING_GRID,
        lambda **trial: validation.score_lists(tuning_ranker.rank_items(validation.prefixes, **trial))[0],
    )
    counting_lists = CountingRanker(events[~is_test], catalog).rank_items(data.prefixes, **parameters)
    counting_hit_rate, _ = data.score_lists(counting_lists)
    print(f"rees46, {len(data.targets):,} cases. Counting has {parameters}.\n")
    print(f"| | `{model.metadata.task}` | Counting | Difference |\n" + "| --- " * 4 + "|")
    difference = model_hit_rate - counting_hit_rate
    print(f"| HR@{K} | {model_hit_rate:.2f} | {counting_hit_rate:.2f} | {difference:+.2f} |")


if __name__ == "__main__":
    main()
