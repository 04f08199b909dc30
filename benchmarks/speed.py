"""The whole trailvec.fit call against gensim's whole Word2Vec call, at equal settings and threads.

python benchmarks/speed.py [shapes untuned defaults contention schedule]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from peers import time_gensim
from public_data import Protocol, read_protocol
from timing import measure_seconds, print_header, print_row, time_call

import trailvec
from trailvec.data.corpus import Corpus
from trailvec.data.corpus_encoding import encode_sessions
from trailvec.data.ragged import compute_offsets
from trailvec.evaluation.external_models import load_external_model
from trailvec.pipeline.task_selection import select_task
from trailvec.ranking.config import build_vector_rankers
from trailvec.settings import Settings, parse_settings
from trailvec.training.pairs import iter_pair_chunks
from trailvec.training.sequences import select_sequences
from trailvec.training.sgns.trainer import SkipGramTrainer

EQUAL_SETTINGS = {
    "epochs": 5,
    "radius": 5,
    "negatives": 5,
    "noise_exponent": 0.75,
    "subsample": 0,
    "learning_rate": 0.025,
}
"""gensim's defaults, without its subsampling."""
REAL_LOGS = ("diginetica", "nowplaying")
REAL_LOG_DIVISOR = 4
"""The newest 1/4 of a real log's training sessions are used."""
MAX_CASES = 10_000
CONTENDED_CORE_COUNT, CONTENDED_THREAD_COUNT = 2, 5


class Shape(NamedTuple):
    """A simulated log, and the settings that differ from EQUAL_SETTINGS.

    Attributes:
        item_count: The size of the catalogue.
        settings: They include `dim`.
        mean_session_length: In events.
        event_fraction: The log's size relative to `--events`.
    """

    item_count: int
    settings: dict[str, float]
    mean_session_length: int = 10
    event_fraction: float = 1


SHAPES = [
    Shape(20_000, {"dim": 32}),
    Shape(20_000, {"dim": 128}),
    Shape(100_000, {"dim": 64}),
    Shape(100_000, {"dim": 256}),
    Shape(1_000_000, {"dim": 32}),
    Shape(1_000_000, {"dim": 256}),
]
UNTUNED_SHAPES = [
    Shape(3000, {"dim": 100}, event_fraction=0.25),
    Shape(300_000, {"dim": 50}, mean_session_length=3),
    Shape(50_000, {"dim": 96, "radius": 12, "epochs": 1}, mean_session_length=60),
    Shape(8000, {"dim": 300, "negatives": 12, "subsample": 1e-3, "epochs": 3}, event_fraction=0.25),
]
"""The trainer was neither profiled nor tuned on these."""


class TrainerResult(NamedTuple):
    """A trainer's wall time, and the result of `Protocol.score_lists` for its vectors."""

    seconds: float
    metrics: tuple[float, float]


def simulate_tokens(
    events: int, items: int, rng: np.random.Generator, mean_length: int = 10
) -> tuple[np.ndarray, np.ndarray]:
    """Return item indices and session lengths. A session stays in one topic of 200 items."""
    lengths = 1 + rng.geometric(1 / (mean_length - 1), events // mean_length)

    def sample_zipf(choices: int, size: int, exponent: float) -> np.ndarray:
        weights = np.arange(1, choices + 1) ** -exponent
        return rng.choice(choices, size, p=weights / weights.sum())

    tokens = np.repeat(sample_zipf(items // 200, len(lengths), 0.6), lengths) * 200 + sample_zipf(
        200, lengths.sum(), 0.6
    )
    return tokens, lengths


def simulate_sessions(events: int, items: int, seed: int = 0, mean_length: int = 10) -> list[list[str]]:
    """Return simulate_tokens's sessions as lists of item ids."""
    rng = np.random.default_rng(seed)
    tokens, lengths = simulate_tokens(events, items, rng, mean_length)
    names = [f"sku{number}" for number in rng.permutation(items)]
    return [[names[token] for token in part.tolist()] for part in np.split(tokens, lengths.cumsum()[:-1])]


def time_word2vec(sessions: list[list[str]], settings: dict[str, object], output: Path | str = "") -> float:
    """Return gensim's seconds on `sessions` with trailvec's `settings`. It saves its vectors to `output`."""
    with tempfile.TemporaryDirectory() as directory:
        corpus_file = Path(directory) / "corpus.txt"
        corpus_file.write_text("".join(" ".join(session) + "\n" for session in sessions))
        return time_gensim("train", corpus_file, output, parse_settings(settings).model_dump_json())


def compare_trainers(data: Protocol, settings: dict[str, object]) -> dict[str, TrainerResult]:
    """Return gensim's and trailvec's results at `settings`, ranking by input cosine to the last item."""
    with tempfile.TemporaryDirectory() as directory:
        vectors_file = Path(directory) / "vectors.bin"
        gensim_seconds = time_word2vec(data.sessions, settings, vectors_file)
        gensim_model = load_external_model(vectors_file, encode_sessions(data.sessions), 0, Settings())
    runs = {
        "gensim": (gensim_seconds, gensim_model),
        "trailvec": time_call(trailvec.fit, data.sessions, evaluate=False, **settings),
    }
    results = {}
    for trainer, (seconds, model) in runs.items():
        cosine_model = replace(model, rankers=build_vector_rankers(decay=1e-9))
        lists = cosine_model.recommend(data.prefixes, data.k, data.exclude_seen, blend=False)
        metrics = data.score_lists([[item for item, _ in entries] for entries in lists])
        results[trainer] = TrainerResult(seconds, metrics)
    return results


def compare_shapes(shapes: list[Shape], events: int, threads: int) -> None:
    """Print both trainers' times on each simulated shape, and the geometric mean of the ratios."""
    print_header(
        "Events",
        "Catalogue",
        "Items seen",
        "Session",
        "Settings",
        "gensim",
        "trailvec",
        "`shared_negatives=False`",
    )
    ratios = []
    for shape in shapes:
        event_count = int(events * shape.event_fraction)
        sessions = simulate_sessions(event_count, shape.item_count, mean_length=shape.mean_session_length)
        settings = {**EQUAL_SETTINGS, "threads": threads, **shape.settings}
        gensim_seconds = time_word2vec(sessions, settings)
        times = [
            measure_seconds(trailvec.fit, sessions, shared_negatives=is_shared, evaluate=False, **settings)
            for is_shared in (True, False)
        ]
        ratios.append([gensim_seconds / seconds for seconds in times])
        seen_count = len({item for session in sessions for item in session})
        print_row(
            *(
                f"{count:,}"
                for count in (event_count, shape.item_count, seen_count, shape.mean_session_length)
            ),
            ", ".join(f"{name} {value}" for name, value in shape.settings.items()),
            f"{gensim_seconds:.1f} s",
            *(f"{seconds:.1f} s, {gensim_seconds / seconds:.1f}x" for seconds in times),
        )
    means = [f"{statistics.geometric_mean(column):.1f}x" for column in zip(*ratios, strict=True)]
    print_row("Geometric mean", *[""] * 5, *means)


def compare_defaults(threads: int) -> None:
    """Print both trainers' times and hit rates on the real logs, at the settings that trailvec selects."""
    print_header("Log", "Events", "Epochs", "gensim", "HR@20", "trailvec", "HR@20", "Ratio")
    for name in REAL_LOGS:
        data = read_protocol(name)
        sessions = data.sessions[-len(data.sessions) // REAL_LOG_DIVISOR :]
        items = {item for session in sessions for item in session}
        cases = [
            (prefix, target)
            for prefix, target in zip(data.prefixes, data.targets, strict=True)
            if prefix[-1] in items and target in items
        ]
        prefixes, targets = zip(*cases[:: 1 + len(cases) // MAX_CASES], strict=True)
        data = replace(data, sessions=sessions, prefixes=list(prefixes), targets=list(targets))
        corpus = encode_sessions(sessions)
        defaults, _ = select_task(corpus, Settings())
        results = compare_trainers(data, {"epochs": defaults.epochs, "threads": threads})
        cells = [f"{result.seconds:.1f} s | {result.metrics[0]:.2f}%" for result in results.values()]
        ratio = results["gensim"].seconds / results["trailvec"].seconds
        print_row(name, f"{len(corpus.tokens):,}", defaults.epochs, *cells, f"{ratio:.1f}x")


@contextmanager
def occupy_cores(process_count: int) -> Iterator[None]:
    """Run `process_count` processes that spin, for the duration of the block."""
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(process_count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def measure_contention(events: int) -> None:
    """Print the time of training with too many threads, on two cores that are idle or each run a busy loop.

    With a busy loop on each core, training has about half of the CPU time, and so should take twice as long.
    """
    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(original_cores)[:CONTENDED_CORE_COUNT])
    sessions = simulate_sessions(events, 20_000)
    print_header("Task", "Threads", "Busy processes", "Time", "CPU time", "Slowdown")
    for task, epochs in (("similar", 3), ("next", 1)):
        settings = {"task": task, "epochs": epochs, "evaluate": False}
        trailvec.fit(sessions[:1000], **settings)
        times = []
        for process_count in (0, CONTENDED_CORE_COUNT):
            for threads in (CONTENDED_CORE_COUNT, CONTENDED_THREAD_COUNT):
                with occupy_cores(process_count):
                    start_cpu_seconds = time.process_time()
                    times.append(measure_seconds(trailvec.fit, sessions, threads=threads, **settings))
                    cpu_seconds = time.process_time() - start_cpu_seconds
                cells = [f"{times[-1]:.1f} s", f"{cpu_seconds:.1f} s", f"{times[-1] / times[0]:.2f}"]
                print_row(task, threads, process_count, *cells)
    os.sched_setaffinity(0, original_cores)


def simulate_schedule(events: int) -> None:
    """Print the parallel efficiency if each block has a core and a bucket's time is its number of pairs."""
    print_header("Catalogue", "Largest item", "Cores", "Simulated efficiency")
    for items, dominant_fraction in ((20_000, 0), (20_000, 0.5), (1_000_000, 0), (1_000_000, 0.5)):
        rng = np.random.default_rng(0)
        tokens, lengths = simulate_tokens(events, items, rng)
        tokens[rng.random(len(tokens)) < dominant_fraction] = 0
        vocabulary = pa.table({"item": np.arange(items), "count": np.bincount(tokens, minlength=items)})
        corpus = Corpus(vocabulary, tokens.astype(np.int32), compute_offsets(lengths))
        settings = parse_settings({"dim": 1, "threads": 1})
        trainer = SkipGramTrainer(select_sequences(corpus, settings), settings)
        cores = len(trainer.noise.block_offsets) - 1
        event_blocks = trainer.noise.item_blocks[trainer.pair_source.tokens]
        blocks = np.arange(cores)
        # The time at which each block's input rows, and its context rows, are next free.
        centres, contexts = np.zeros((2, cores))
        pair_count = 0
        for pairs in iter_pair_chunks(trainer.pair_source, 0):
            buckets = event_blocks[pairs].astype(np.int64) @ [cores, 1]
            sizes = np.bincount(buckets, minlength=cores**2).reshape(cores, cores)
            pair_count += len(pairs)
            for round_index in range(cores):
                centre_blocks = blocks ^ round_index
                centres[centre_blocks] = contexts = (
                    np.maximum(centres[centre_blocks], contexts) + sizes[centre_blocks, blocks]
                )
        largest_fraction = np.bincount(tokens).max() / len(tokens)
        efficiency = pair_count / cores / contexts.max()
        print_row(f"{items:,}", f"{largest_fraction:.1%}", cores, f"{efficiency:.0%}")


def main() -> None:
    parts = {
        "shapes": lambda: compare_shapes(SHAPES, options.events, options.threads),
        "untuned": lambda: compare_shapes(UNTUNED_SHAPES, options.events, options.threads),
        "defaults": lambda: compare_defaults(options.threads),
        "contention": lambda: measure_contention(options.events // 2),
        "schedule": lambda: simulate_schedule(options.events),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="By default, all of them.")
    parser.add_argument("--events", type=int, default=1_200_000, help="The size of a simulated log.")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    # Imports and compilation are left out on both sides.
    trailvec.fit(simulate_sessions(10_000, 1000), evaluate=False, **EQUAL_SETTINGS)
    for name in options.parts or parts:
        print(f"\n{name}:\n")
        parts[name]()


if __name__ == "__main__":
    main()
