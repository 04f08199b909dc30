"""A user's next order on Online Retail and Ta-Feng: the task personal against its baselines, in one run.

For each user with three baskets or more, the last is the test and the rest may train. The whole catalogue is
ranked, bought items included. --validation drops each user's last basket first, for choosing settings.
"""

import argparse
import csv
import gzip
from collections import Counter, defaultdict

import numpy as np
from public_data import DATA_DIRECTORY

import trailvec
from trailvec.data.session_input import parse_histories

K = 10
COLUMNS = {
    "online_retail": ("CustomerID", "InvoiceNo", "StockCode"),
    "tafeng": ("user_id", "basket_id", "item_id"),
}


def read_baskets(name, timed=False):
    """Return each user's baskets, oldest first, without cancellations."""
    users, (user, basket, item) = defaultdict(lambda: defaultdict(dict)), COLUMNS[name]
    for path in sorted((DATA_DIRECTORY / name).glob("*.csv.gz")):
        with gzip.open(path, "rt") as file:
            for row in csv.DictReader(file):
                if row[user] and int(row.get("Quantity", 1)) > 0:
                    entry = {"item": row[item], "time": row["InvoiceDate"]} if timed else row[item]
                    users[row[user]][row[basket]][row[item]] = entry
    return [[[*lines.values()] for lines in baskets.values()] for baskets in users.values()]


def split_histories(users, validation=False):
    """Return the training histories, the query histories, and the basket that follows each query."""
    for _ in range(1 + validation):
        tested = [history for history in users if len(history) >= 3]
        users = [history[:-1] if len(history) >= 3 else history for history in users]
    return users, [history[:-1] for history in tested], [set(get_item_ids(history[-1])) for history in tested]


def get_item_ids(basket):
    return [entry["item"] if isinstance(entry, dict) else entry for entry in basket]


def score_lists(lists, baskets):
    """Return each user's Recall@10 and NDCG@10."""
    discounts = 1 / np.log2(np.arange(2, K + 2))
    hits = np.array(
        [[item in basket for item in items[:K]] for items, basket in zip(lists, baskets, strict=True)]
    )
    sizes = np.array([*map(len, baskets)])
    return hits.sum(axis=1) / sizes, hits @ discounts / discounts.cumsum()[np.minimum(sizes, K) - 1]


def rank_by_count(users, histories):
    """Yield the buy-again baseline's list for each history: by the user's count, and then by sales."""
    sales = Counter(item for user in users for basket in user for item in get_item_ids(basket))
    popular_items = [item for item, _ in sales.most_common(K)]
    for history in histories:
        user_counts = Counter(item for basket in history for item in get_item_ids(basket))
        yield sorted(
            {*user_counts, *popular_items}, key=lambda item: (-user_counts[item], -sales[item], item)
        )


def rank_with(model, ranker, histories):
    retriever = model.retriever
    queries, _ = retriever.encode_queries(parse_histories(histories), None, "popular")
    ranked_lists = retriever.rank_queries(
        "recommend", queries, K, ranker=ranker, exclude_seen=False, use_popular_fallback=True
    )
    return [[item for item, _ in results] for results in retriever.to_results(ranked_lists)]


def print_results(model, users, histories, baskets):
    baselines = model.rankers["recommend"].baselines
    lists = {
        "Recent best sellers": rank_with(model, baselines["recent_popularity"], histories),
        "Buying again, by count": rank_by_count(users, histories),
        "Buying again, as the run tuned it": rank_with(model, baselines["buy_again"], histories),
        "`personal`": [[item for item, _ in results] for results in model.recommend(histories, K)],
    }
    metrics = {name: score_lists(ranked, baskets) for name, ranked in lists.items()}
    print("| Ranker | Recall@10 | NDCG@10 | `personal`'s lead, with its 95% margin |\n" + "| --- " * 4 + "|")
    for name, (recall, ndcg) in metrics.items():
        differences = (metrics["`personal`"][1] - ndcg) / ndcg.mean()
        margin = 1.96 * differences.std() / np.sqrt(len(differences))
        print(
            f"| {name} | {recall.mean():.3f} | {ndcg.mean():.4f} | {differences.mean():+.1%} ± {margin:.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*COLUMNS])
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--timed", action="store_true", help="Give Online Retail's times too.")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    for name in options.sets:
        users = read_baskets(name, options.timed and name == "online_retail")
        users, histories, baskets = split_histories(users, options.validation)
        model = trailvec.fit(users, task="personal", threads=options.threads)
        print(f"\n{name}, {len(histories):,} users. The run's own verdict: {model.metadata.report.verdict}\n")
        print_results(model, users, histories, baskets)


if __name__ == "__main__":
    main()
