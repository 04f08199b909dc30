"""Ranking quality and cost on the public sets, through trailvec.fit with default settings.

With --released, the previous release is measured too, in its own environment.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from peers import RELEASED_PYTHON, RELEASED_VERSION
from public_data import Protocol, read_grocery, read_protocol

import trailvec

RELATIONS = ("substitute", "complement")
RUNS = {
    "diginetica": ("next", "similar"),
    "nowplaying": ("next", "similar"),
    "beauty": ("next", "similar"),
    "online_retail": ("together",),
    "grocery": ("similar",),
}
MAX_RARE_EVENTS = 10


def format_metrics(*values: float) -> str:
    return " / ".join(f"{value:.2f}" for value in values)


def get_item_ids(lists) -> list[list[str]]:
    return [[item for item, _ in results] for results in lists]


def with_deployed_ranker(model: trailvec.Model, list_type: str, ranker) -> trailvec.Model:
    return replace(
        model,
        rankers={
            **model.rankers,
            list_type: model.rankers[list_type].model_copy(update={"deployed": ranker}),
        },
    )


def recommend_for_cases(model: trailvec.Model, data: Protocol, blend: bool = True) -> list[list[str]]:
    return get_item_ids(model.recommend(data.prefixes, data.k, data.exclude_seen, blend=blend))


def measure_latency_ms(model: trailvec.Model, data: Protocol) -> float:
    times = []
    for prefix in data.prefixes[:: len(data.prefixes) // 500]:
        start = time.perf_counter()
        model.recommend([prefix], data.k, data.exclude_seen)
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def compute_precision(model: trailvec.Model, related, **options) -> str:
    """Return the percentage of ten neighbours that are in Amazon's also-bought and also-viewed lists."""
    lists = dict(zip(model.items, get_item_ids(model.similar_batch(model.items, 10, **options)), strict=True))
    relations = (related["also_bought"], related["also_viewed"])
    return format_metrics(
        *(
            10 * np.mean([len(relation[item] & {*lists[item]}) for item in relation if item in lists])
            for relation in relations
        )
    )


def measure_data_set(name: str, task: str, options: argparse.Namespace) -> dict[str, str]:
    data = None if name == "grocery" else read_protocol(name, options.validation)
    sessions, related = (data.sessions, None) if data else read_grocery()
    start = time.perf_counter()
    model = trailvec.fit(sessions, task=task, threads=options.threads)
    row = {"fit, s": f"{time.perf_counter() - start:.1f}"}
    if options.keep:
        model.save(options.keep / f"{name}-{task}")
    list_type = "recommend" if data else "similar"
    has_baselines = task == RUNS[name][-1] and not options.brief
    baselines = model.rankers[list_type].baselines if has_baselines else {}
    if data is None:
        row |= {"as shipped": compute_precision(model, related)}
        row |= {"vectors alone": compute_precision(model, related, blend=False)}
        row |= {relation: compute_precision(model, related, relation=relation) for relation in RELATIONS}
        return row | {
            baseline_name: compute_precision(with_deployed_ranker(model, list_type, ranker), related)
            for baseline_name, ranker in baselines.items()
        }
    lists, counts = (
        recommend_for_cases(model, data),
        dict(zip(model.items, model.counts.tolist(), strict=True)),
    )
    rare = np.mean([counts[item] <= MAX_RARE_EVENTS for items in lists for item in items[:10]])
    row |= {
        "as shipped": format_metrics(*data.score_lists(lists)),
        "one call, ms": f"{measure_latency_ms(model, data):.2f}",
    }
    row |= {f"top-10 slots to items with {MAX_RARE_EVENTS} events or fewer": f"{rare:.2%}"}
    if not options.brief:
        row |= {
            "vectors alone": format_metrics(*data.score_lists(recommend_for_cases(model, data, blend=False)))
        }
        row |= {
            baseline_name: format_metrics(
                *data.score_lists(recommend_for_cases(with_deployed_ranker(model, list_type, ranker), data))
            )
            for baseline_name, ranker in baselines.items()
        }
    return row


def compare_with_gensim(name: str, threads: int) -> dict[str, str]:
    """Return both trainers' metrics at word2vec's defaults, ranking by input cosine to the last item."""
    # This is imported here because this script also runs under the previous release.
    from speed import EQUAL_SETTINGS, compare_trainers

    results = compare_trainers(read_protocol(name), {**EQUAL_SETTINGS, "dim": 64, "threads": threads})
    return {trainer: format_metrics(*result.metrics) for trainer, result in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*RUNS])
    parser.add_argument("--task", help="Only this one.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--validation", action="store_true", help="Cases cut from the training parts.")
    parser.add_argument("--brief", action="store_true", help="Only the lists as shipped.")
    parser.add_argument("--keep", type=Path, help="A directory to save the models in.")
    parser.add_argument("--released", action="store_true")
    parser.add_argument("--gensim", action="store_true", help="Compare the two trainers instead.")
    options = parser.parse_args()
    if options.gensim:
        for name in (name for name in options.sets if name != "grocery"):  # It has no next items.
            print(name, json.dumps(compare_with_gensim(name, options.threads)), flush=True)
        return
    runs = [(name, task) for name in options.sets for task in RUNS[name] if options.task in (None, task)]
    warm_up_sessions = read_protocol("diginetica").sessions[:4000]
    for task in dict.fromkeys(task for _, task in runs):  # Compilation is excluded from the times.
        trailvec.fit(warm_up_sessions, task=task, epochs=2, threads=options.threads)
    for name, task in runs:
        print(name, task, json.dumps(measure_data_set(name, task, options)), flush=True)
    if options.released:
        print(f"{RELEASED_VERSION}:", flush=True)
        flags = [f"--threads={options.threads}", "--brief"]
        if options.task:
            flags += ["--task", options.task]
        if options.validation:
            flags.append("--validation")
        subprocess.run(
            [*RELEASED_PYTHON, __file__, *options.sets, *flags],
            check=True,
        )


if __name__ == "__main__":
    sys.exit(main())
