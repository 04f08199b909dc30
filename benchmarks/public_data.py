"""The public data sets under their published protocols. docs/evaluation.md credits their makers."""

import csv
import gzip
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
VALIDATION_DIVISOR = 25
"""The newest 1/25 of the training sessions are the validation set."""
BASKET_TRAINING_FRACTION = 0.95
MAX_TARGETS_PER_BASKET = 5
MAX_QUERY_LENGTH = 200
TAFENG_ITEM_COUNT = 4000
"""Basket completion on Ta-Feng keeps this many of the most frequent items."""


@dataclass(frozen=True)
class Protocol:
    """A data set's training sessions and test cases.

    Attributes:
        sessions: The item ids of each training session.
        prefixes: The query of each case.
        targets: The item to predict in each case.
        k: The length of a list.
        exclude_seen: Whether a list may not contain its query's items.
    """

    sessions: list[list[str]]
    prefixes: list[list[str]]
    targets: list[str]
    k: int
    exclude_seen: bool

    def compute_ranks(self, lists: list[list[str]]) -> np.ndarray:
        """Return each target's rank in its list, from 1, or infinity where it is absent."""
        pairs = zip(lists, self.targets, strict=True)
        return np.array([items.index(target) + 1 if target in items else np.inf for items, target in pairs])

    def score_lists(self, lists: list[list[str]]) -> tuple[float, float]:
        """Return the hit rate, and MRR@20 or NDCG@10 as the papers report them, in percent."""
        ranks = self.compute_ranks(lists)
        discounts = ranks if self.k == 20 else np.log2(1 + ranks)
        return 100 * np.mean(ranks <= self.k), 100 * np.mean((ranks <= self.k) / discounts)


def read_protocol(name: str, validation: bool = False) -> Protocol:
    """Return the named data set. With validation, the cases come from its training part, for tuning."""
    if name == "beauty":
        histories = [line[1 : -1 if validation else None] for line in _read_lines("beauty/sequences.txt.gz")]
        prefixes = [history[:-1] for history in histories]
        return Protocol(prefixes, prefixes, [history[-1] for history in histories], 10, exclude_seen=True)
    if name == "online_retail":
        return _split_baskets(_read_retail_baskets(), validation)
    if name == "tafeng":
        return _split_baskets(_read_tafeng_baskets(), validation)
    sessions = _read_lines(f"{name}/train_sessions.txt.gz")
    if validation:
        boundary = -len(sessions) // VALIDATION_DIVISOR
        sessions, later_sessions = sessions[:boundary], sessions[boundary:]
        vocabulary = {item for session in sessions for item in session}
        later_sessions = [[item for item in session if item in vocabulary] for session in later_sessions]
        cases = [session[:end] for session in later_sessions for end in range(2, len(session) + 1)]
    else:
        cases = _read_lines(f"{name}/test_prefix_target.tsv.gz")
    return Protocol(
        sessions, [case[:-1] for case in cases], [case[-1] for case in cases], 20, exclude_seen=False
    )


def read_grocery() -> tuple[list[list[str]], dict[str, dict[str, set[str]]]]:
    """Return each user's items in time order, and Amazon's own list for each relation and item."""
    histories = defaultdict(list)
    related_items = defaultdict(lambda: defaultdict(set))
    with gzip.open(DATA_DIRECTORY / "grocery/events.csv.gz", "rt") as file:
        for row in sorted(csv.DictReader(file), key=lambda row: int(row["timestamp"])):
            histories[row["user_id"]].append(row["item_id"])
    with gzip.open(DATA_DIRECTORY / "grocery/related.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            related_items[row["relation"]][row["item_id"]].add(row["related_id"])
    return list(histories.values()), related_items


def _read_retail_baskets() -> list[list[str]]:
    """Return the distinct items of each invoice of Online Retail, oldest first, without cancellations."""
    invoices = defaultdict(dict)
    for path in sorted((DATA_DIRECTORY / "online_retail").glob("*.csv.gz")):
        with gzip.open(path, "rt") as file:
            for row in csv.DictReader(file):
                if int(row["Quantity"]) > 0:
                    invoices[row["InvoiceNo"]][row["StockCode"]] = None
    return [list(items) for items in invoices.values()]


def _read_tafeng_baskets() -> list[list[str]]:
    """Return the distinct frequent items of each user's day in Ta-Feng, oldest first."""
    columns = pq.read_table(DATA_DIRECTORY / "tafeng/purchases.parquet").sort_by("timestamp").to_pydict()
    frequent_items = {item for item, _ in Counter(columns["item_id"]).most_common(TAFENG_ITEM_COUNT)}
    baskets = defaultdict(dict)
    for user, item, day in zip(columns["user_id"], columns["item_id"], columns["timestamp"], strict=True):
        if item in frequent_items:
            baskets[user, day][item] = None
    return [list(items) for items in baskets.values()]


def _split_baskets(baskets: list[list[str]], validation: bool) -> Protocol:
    """Return the protocol whose targets are up to five items of each basket in the newest 5% of rows."""
    for _ in range(2 if validation else 1):
        row_counts = np.cumsum([len(basket) for basket in baskets])
        boundary = int(np.searchsorted(row_counts, BASKET_TRAINING_FRACTION * row_counts[-1]))
        baskets, test_baskets = baskets[:boundary], baskets[boundary:]
    rng = np.random.default_rng(0)
    prefixes, targets = [], []
    for basket in test_baskets:
        if len(basket) < 2:
            continue
        items = rng.permutation(basket).tolist()
        for index, target in enumerate(items[:MAX_TARGETS_PER_BASKET]):
            prefixes.append((items[:index] + items[index + 1 :])[:MAX_QUERY_LENGTH])
            targets.append(target)
    return Protocol(baskets, prefixes, targets, 20, exclude_seen=True)


def _read_lines(name: str) -> list[list[str]]:
    with gzip.open(DATA_DIRECTORY / name, "rt") as file:
        return [line.split() for line in file]
