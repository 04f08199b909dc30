"""Basket completion on Online Retail and Ta-Feng: the task together against dense EASE, in one run.

EASE's half-life, basket-size weight and penalty are tuned on the newest 5% of the training rows.
"""

import argparse

import numpy as np
from dense_ease import DenseEase, tune_parameters
from public_data import Protocol, read_protocol

import trailvec

EASE_GRID = {"half_life": (0.3, 0.1, 1), "size_exponent": (0.5, 0, 1), "penalty": (300, 100, 1000)}
QUERY_LENGTH_RANGES = {"All": (1, np.inf), "1-5 items": (1, 5), "6-20": (6, 20), "21+": (21, np.inf)}


def rank_by_ease(data: Protocol, **parameters: float) -> list[list[str]]:
    row_counts = np.cumsum([len(basket) for basket in data.sessions])
    ages = (1 - row_counts / row_counts[-1]).tolist()
    groups = [dict.fromkeys(basket, age) for basket, age in zip(data.sessions, ages, strict=True)]
    queries = [dict.fromkeys(prefix, 1) for prefix in data.prefixes]
    return DenseEase(groups, **parameters).rank_items(queries, data.k)


def measure_data_set(name: str, thread_count: int) -> None:
    data, validation = read_protocol(name), read_protocol(name, validation=True)
    parameters = tune_parameters(
        EASE_GRID, lambda **trial: validation.score_lists(rank_by_ease(validation, **trial))[0]
    )
    model = trailvec.fit(data.sessions, task="together", threads=thread_count)
    lists = {
        "`together`": [[item for item, _ in results] for results in model.recommend(data.prefixes, data.k)],
        "EASE": rank_by_ease(data, **parameters),
    }
    lengths = np.array([len(prefix) for prefix in data.prefixes])
    masks = [(low <= lengths) & (lengths <= high) for low, high in QUERY_LENGTH_RANGES.values()]
    print(f"\n{name}, {len(lengths):,} cases. EASE has {parameters}.\n")
    print(f"| HR@{data.k} | {' | '.join(QUERY_LENGTH_RANGES)} |\n" + "| --- " * (1 + len(masks)) + "|")
    for ranker, ranked in lists.items():
        hits = data.compute_ranks(ranked) <= data.k
        print(f"| {ranker} | {' | '.join(f'{100 * hits[mask].mean():.2f}' for mask in masks)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["online_retail", "tafeng"])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    for name in options.sets:
        measure_data_set(name, options.threads)


if __name__ == "__main__":
    main()
