"""Substitutes and complements on REES46 and on the demo shop, beside a few lines of counting.

rees46: trains on the events before 2021 with the catalogue, and gives HR@10 on January's pairs. A substitute
case is a session that viewed A and purchased B. A complement case is a user who purchased A, and B of another
category. Counting lists the most frequent targets of A among the same pairs of the training events, backed
off to those of A's category and then to best sellers.

demo: the fraction of the 100 best sellers' top 3 substitutes that are of the same product type. Counting
lists the items that users purchased most often on a day on which they viewed the item.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from public_data import DATA_DIRECTORY

import trailvec
from trailvec.simulation import write_log

REES46_CUTOFF, REES46_K = "2021-01-01", 10
DEMO_ITEM_COUNT, DEMO_K = 100, 3


def read_rees46():
    """Return the events, with the columns time, event, item, session, user and category."""
    columns = {"event_time": "time", "event_type": "event", "product_id": "item", "user_session": "session"}
    columns |= {"user_id": "user", "category_id": "category"}
    return pd.read_csv(DATA_DIRECTORY / "rees46/events.csv.gz", dtype=str, usecols=list(columns)).rename(
        columns=columns
    )


def list_pairs(events, relation):
    """Return the relation's cases, with the columns item, category and item_target."""
    group, query_event = ("session", "view") if relation == "substitute" else ("user", "purchase")
    queries, targets = (
        events.loc[events["event"] == event, [group, "item", "category"]]
        .dropna()
        .drop_duplicates([group, "item"])
        for event in (query_event, "purchase")
    )
    pairs = queries.merge(targets, on=group, suffixes=("", "_target"))
    column = "item" if relation == "substitute" else "category"
    return pairs[pairs[column] != pairs[f"{column}_target"]]


def list_by_counting(events, relation, cases, k):
    """Return the k items that counting lists for each query item of the cases."""
    pairs = list_pairs(events, relation)
    by_item, by_category = (
        pairs.value_counts([column, "item_target"]).reset_index().groupby(column)["item_target"].agg(list)
        for column in ("item", "category")
    )
    best_sellers = events.loc[events["event"] == "purchase", "item"].value_counts().index[: k + 1].tolist()
    lists = {}
    for item, category in cases[["item", "category"]].drop_duplicates().itertuples(index=False):
        items = dict.fromkeys([*by_item.get(item, []), *by_category.get(category, []), *best_sellers])
        lists[item] = [other for other in items if other != item][:k]
    return lists


def list_by_model(model, items, k, **options):
    lists = model.similar_batch(items, k, unknown="attributes,popular", **options)
    return {item: [other for other, _ in results] for item, results in zip(items, lists, strict=True)}


def compute_hit_rate(lists, cases):
    pairs = zip(cases["item"], cases["item_target"], strict=True)
    return 100 * sum(target in lists[item] for item, target in pairs) / len(cases)


def print_rees46(model, training_events, test_events):
    print("| HR@10 | Cases | `relation` | `similar` | Counting | Gain |\n" + "| --- " * 6 + "|")
    for relation in ("substitute", "complement"):
        cases = list_pairs(test_events, relation)
        items = cases["item"].unique().tolist()
        ours = compute_hit_rate(list_by_model(model, items, REES46_K, relation=relation), cases)
        similar = compute_hit_rate(list_by_model(model, items, REES46_K), cases)
        counting = compute_hit_rate(list_by_counting(training_events, relation, cases, REES46_K), cases)
        hit_rates = " | ".join(f"{hit_rate:.1f}" for hit_rate in (ours, similar, counting))
        print(f"| {relation} | {len(cases):,} | {hit_rates} | {ours / counting - 1:+.0%} |")


def measure_rees46(store, thread_count):
    result = trailvec.train(
        DATA_DIRECTORY / "rees46/events.csv.gz",
        catalog=str(DATA_DIRECTORY / "rees46/products.csv.gz"),
        cutoff=REES46_CUTOFF,
        store=store,
        threads=thread_count,
    )
    model, events = trailvec.load(result.model_dir), read_rees46()
    print(model.metadata.report.verdict)
    print_rees46(model, events[events["time"] < REES46_CUTOFF], events[events["time"] >= REES46_CUTOFF])


def print_demo(model, log_directory):
    events = pd.read_parquet(log_directory).rename(columns={"item_id": "item", "event_type": "event"})
    events["session"] = events["user_id"] + events["event_time"].dt.date.astype(str)
    events["category"] = ""
    # A name is a colour, the product type, "by" and a brand.
    types = dict(zip(events["item"], events["product_name"].str.extract(r"\w+ (.*) by")[0], strict=True))
    items = model.items[:DEMO_ITEM_COUNT]
    for name, lists in {
        "`substitute`": list_by_model(model, items, DEMO_K, relation="substitute"),
        "Counting": list_by_counting(
            events, "substitute", pd.DataFrame({"item": items, "category": ""}), DEMO_K
        ),
    }.items():
        same_count = sum(types[other] == types[item] for item in items for other in lists[item])
        print(f"| {name} | {same_count / (DEMO_ITEM_COUNT * DEMO_K):.0%} of the same type |")


def measure_demo(store, thread_count):
    with tempfile.TemporaryDirectory() as log_directory:
        write_log(Path(log_directory))
        model = trailvec.load(trailvec.train(log_directory, store=store, threads=thread_count).model_dir)
        print(model.metadata.report.verdict)
        print_demo(model, log_directory)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    measurements = {"rees46": measure_rees46, "demo": measure_demo}
    parser.add_argument("data_set", choices=measurements)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--store", help="A store to keep the model in. By default it is temporary.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        measurements[options.data_set](options.store or store, options.threads)


if __name__ == "__main__":
    main()
