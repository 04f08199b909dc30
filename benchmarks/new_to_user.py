"""Items that are new to a customer of Online Retail: the task personal against dense EASE, in one run.

The oldest 90% of the customers' rows train. A customer's targets are the items of their later rows that they
had not bought. EASE is tuned by splitting the training rows in the same way.
"""

import argparse
import csv
import gzip
from collections import defaultdict

from dense_ease import DenseEase, tune_parameters
from next_order import K, score_lists
from public_data import DATA_DIRECTORY

import trailvec

TRAINING_FRACTION = 0.9
EASE_GRID = {
    "half_life": (0.1, 0.04, 0.3),
    "query_half_life": (0.3, 0.1, 1),
    "size_exponent": (0.5, 0),
    "penalty": (500, 150, 1500),
}


def read_rows():
    """Return the rows that have a customer, oldest first, without cancellations."""
    rows = []
    for path in sorted((DATA_DIRECTORY / "online_retail").glob("*.csv.gz")):
        with gzip.open(path, "rt") as file:
            rows += [row for row in csv.DictReader(file) if row["CustomerID"] and int(row["Quantity"]) > 0]
    return rows


def split_rows(rows):
    """Return the training rows, and the new items that each of their customers bought afterwards."""
    boundary_time = rows[int(TRAINING_FRACTION * len(rows))]["InvoiceDate"]
    training_rows = [row for row in rows if row["InvoiceDate"] < boundary_time]
    bought_items, new_items = defaultdict(set), defaultdict(set)
    for row in training_rows:
        bought_items[row["CustomerID"]].add(row["StockCode"])
    for row in rows:
        if row["CustomerID"] in bought_items and row["StockCode"] not in bought_items[row["CustomerID"]]:
            new_items[row["CustomerID"]].add(row["StockCode"])
    return training_rows, new_items


def rank_by_ease(rows, users, query_half_life, **parameters):
    ages = defaultdict(dict)
    for index, row in enumerate(rows):
        ages[row["CustomerID"]][row["StockCode"]] = 1 - index / len(rows)
    queries = [{item: 0.5 ** (age / query_half_life) for item, age in ages[user].items()} for user in users]
    return DenseEase(list(ages.values()), **parameters).rank_items(queries, K)


def rank_by_model(rows, users, thread_count):
    orders = defaultdict(lambda: defaultdict(list))
    for row in rows:
        orders[row["CustomerID"]][row["InvoiceNo"]].append(
            {"item": row["StockCode"], "time": row["InvoiceDate"]}
        )
    histories = {user: list(user_orders.values()) for user, user_orders in orders.items()}
    model = trailvec.fit(list(histories.values()), task="personal", threads=thread_count)
    lists = model.recommend([histories[user] for user in users], K, exclude_seen=True)
    return [[item for item, _ in results] for results in lists]


def compute_ndcg(lists, new_items):
    return 100 * score_lists(lists, new_items.values())[1].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    rows, new_items = split_rows(read_rows())
    tuning_rows, tuning_items = split_rows(rows)
    parameters = tune_parameters(
        EASE_GRID,
        lambda **trial: compute_ndcg(rank_by_ease(tuning_rows, tuning_items, **trial), tuning_items),
    )
    ease_ndcg = compute_ndcg(rank_by_ease(rows, new_items, **parameters), new_items)
    model_ndcg = compute_ndcg(rank_by_model(rows, new_items, options.threads), new_items)
    print(f"online_retail, {len(new_items):,} users. EASE has {parameters}.\n")
    print("| | `personal` | EASE | Gain |\n" + "| --- " * 4 + "|")
    print(f"| NDCG@{K} | {model_ndcg:.2f} | {ease_ndcg:.2f} | {model_ndcg / ease_ndcg - 1:+.1%} |")


if __name__ == "__main__":
    main()
