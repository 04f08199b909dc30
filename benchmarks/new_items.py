"""Items without events: Beauty with a tenth of its items withheld from training.

python benchmarks/new_items.py DATA/beauty [--task next] [--validation] [--no-titles]
"""

import argparse
import csv
import gzip
import html
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import trailvec

K = 10


def read_beauty(directory, validation):
    """Return each user's history and target, the items' attributes, and the withheld items."""
    with gzip.open(directory / "sequences.txt.gz", "rt") as lines:
        sequences = [line.split()[1 : -1 if validation else None] for line in lines]
    with gzip.open(directory / "attributes.json.gz") as file:
        attributes = json.load(file)
    items = sorted(attributes)
    withheld = set(np.random.default_rng(0).choice(items, len(items) // 10, replace=False).tolist())
    histories = [sequence[:-1] for sequence in sequences]
    targets = [sequence[-1] for sequence in sequences]
    return histories, targets, attributes, withheld


def build_catalog(directory, attributes, with_titles):
    columns = {"item": list(attributes), "tags": list(attributes.values())}
    if with_titles:
        with gzip.open(directory / "titles.csv.gz", "rt") as file:
            titles = {row["item_id"]: html.unescape(row["title"]) for row in csv.DictReader(file)}
        columns["name"] = [titles.get(item) for item in attributes]
    return pa.table(columns)


def rank_by_attribute_popularity(histories, training, attributes, withheld, combine):
    """Return the baseline's lists, which give every slot to withheld items, in order of attribute counts."""
    events = Counter(value for session in training for item in session for value in attributes[item])
    order = sorted(withheld, key=lambda item: (-combine([events[value] for value in attributes[item]]), item))
    return [[item for item in order[: K + len(history)] if item not in history][:K] for history in histories]


def compute_hit_rates(lists, targets, withheld):
    hits = np.array([target in items for target, items in zip(targets, lists, strict=True)])
    new = np.array([target in withheld for target in targets])
    slots = np.mean([item in withheld for items in lists for item in items])
    return hits[new].mean(), hits[~new].mean(), slots


def recommend_items(model, histories, **options):
    return [
        [item for item, _ in results]
        for results in model.recommend(histories, K, exclude_seen=True, **options)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--task", default="next")
    parser.add_argument("--validation", action="store_true", help="Predict each user's last item but one.")
    parser.add_argument("--titles", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    histories, targets, attributes, withheld = read_beauty(arguments.directory, arguments.validation)
    training = [[item for item in history if item not in withheld] for history in histories]
    training = [session for session in training if session]
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "catalog.parquet"
        pq.write_table(build_catalog(arguments.directory, attributes, arguments.titles), file)
        model = trailvec.fit(training, task=arguments.task, catalog=file, threads=arguments.threads)
    model_without_catalog = trailvec.fit(training, task=arguments.task, threads=arguments.threads)
    rankers = {
        f"attribute popularity ({combine.__name__})": rank_by_attribute_popularity(
            histories, training, attributes, withheld, combine
        )
        for combine in (np.sum, np.mean, np.min)
    }
    rankers["trailvec, no catalogue"] = recommend_items(model_without_catalog, histories)
    rankers["trailvec"] = recommend_items(model, histories)
    rankers["trailvec, learned items only"] = recommend_items(model, histories, allowed=model.items)
    rankers["trailvec, withheld items only"] = recommend_items(model, histories, allowed=withheld)
    cases = sum(target in withheld for target in targets)
    print(f"{len(withheld):,} withheld items are the target of {cases:,} of {len(targets):,} cases")
    print(f"{'':34}{'HR@10 withheld':>16}{'HR@10 others':>16}{'slots withheld':>18}")
    for name, lists in rankers.items():
        print("{:34}{:16.4f}{:16.4f}{:18.1%}".format(name, *compute_hit_rates(lists, targets, withheld)))


if __name__ == "__main__":
    main()
