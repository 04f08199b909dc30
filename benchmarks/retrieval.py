"""Search beside gensim and faiss, and every use of a large model, on vectors trained on a simulated log.

python benchmarks/retrieval.py {exact,approximate,large} [--keep DIRECTORY]
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from peers import time_gensim
from timing import measure_seconds, time_call

from trailvec.data.corpus import Corpus
from trailvec.model import Model
from trailvec.model.export import export_vectors
from trailvec.model.finalization import finalize_model
from trailvec.ranking.config import build_vector_rankers
from trailvec.settings import Settings

DIM = 64
K = 20


def load_trained_model(items, cache_directory):
    """Return this many of the most frequent items of a simulated shop's model, which is cached."""
    from trailvec.ingest import ingest_log
    from trailvec.simulation import write_log
    from trailvec.training import train_model

    directory = cache_directory / f"trained-{items}"
    if not directory.exists():
        settings = Settings(dim=DIM, radius=5, epochs=5, evaluate=False)
        with tempfile.TemporaryDirectory() as work_directory:
            ingest_log(
                write_log(Path(work_directory, "log"), 12 * items, items * 3 // 2),
                settings,
                Path(work_directory, "corpus"),
            )
            train_model(Corpus.open(Path(work_directory, "corpus")), settings).save(directory)
    model = Model.open(directory)
    assert len(model.vocabulary) >= items
    return Model(model.vocabulary.slice(0, items), model.input_vectors[:items], model.context_vectors[:items])


def benchmark_exact(cache_directory):
    """Print the time of exact search beside gensim's and faiss's."""
    import faiss

    full_model = load_trained_model(100_000, cache_directory)
    for size in (4000, 20_000, 100_000):
        model = Model(
            full_model.vocabulary.slice(0, size),
            full_model.input_vectors[:size],
            full_model.context_vectors[:size],
        )
        (file,) = export_vectors(model, cache_directory / "gensim_seconds.bin", "input")
        gensim_seconds = time_gensim("query", file, K, 2000)
        model.similar(model.items[0])
        own_seconds = np.mean(
            [measure_seconds(model.similar, item, K) for item in model.items[:: size // 2000]]
        )
        print(f"One query, {size:,} items: {1e6 * own_seconds:.0f} us, gensim {1e6 * gensim_seconds:.0f} us")
    gensim_total_seconds = gensim_seconds * size
    retriever, flat = model.retriever, faiss.IndexFlatIP(DIM)
    keys = retriever.get_space("similar").keys
    flat.add(keys)
    faiss_seconds, (scores, _) = time_call(flat.search, keys, K + 1)
    own_seconds, lists = time_call(model.similar_batch, model.items, K)
    assert np.allclose([[score for _, score in results] for results in lists], scores[:, 1:], atol=1e-5)
    print(
        f"Top {K} of all {size:,}: {own_seconds:.1f} s, "
        f"faiss flat {faiss_seconds:.1f} s, gensim {gensim_total_seconds:.0f} s (from 2,000)"
    )


def benchmark_approximate(cache_directory):
    """Print the recall and speed of the approximate index on 1M items."""
    model = replace(
        load_trained_model(1_000_000, cache_directory), rankers=build_vector_rankers("combined", 0.7, 0.05)
    )
    for settings in (Settings(index="approximate"), Settings(index="approximate", index_recall=0.95)):
        time_indexes(model, settings)


def time_indexes(unindexed_model, settings):
    seconds, model = time_call(finalize_model, unindexed_model, settings)
    print(f"Building and tuning both indexes for recall {settings.index_recall}: {seconds:.0f} s")
    items = np.random.default_rng(1).choice(model.items, 20_000).tolist()
    sessions = [[item] for item in items]
    for list_type, call, queries in (
        ("similar", model.similar_batch, items),
        ("recommend", model.recommend, sessions),
    ):
        call(queries[:10])
        exact_seconds, exact_lists = time_call(call, queries[:4096], K, exact=True)
        approximate_seconds, approximate_lists = time_call(call, queries, K)
        recall = np.mean(
            [len(set(a) & set(b)) / K for a, b in zip(exact_lists, approximate_lists, strict=False)]
        )
        rates = len(approximate_lists) / approximate_seconds, len(exact_lists) / exact_seconds
        print(
            f"{list_type}: recall@{K} {recall:.3f}, {rates[0]:,.0f} queries/s, exact {rates[1]:,.0f}",
            end="; ",
        )
        print(f"{rates[0] / rates[1]:.1f}x; stored {model.indexes[list_type].config}")


def benchmark_large(cache_directory):
    """Time complete commands on 2M items. The vectors are random, which does not affect the times."""
    rng, size = np.random.default_rng(0), 2_000_000
    names = [f"SKU-{row}" for row in range(size)]
    vocabulary = pa.table({"item": names, "count": 10**7 // np.arange(1, size + 1), "label": names})
    tables = (rng.standard_normal((size, DIM), np.float32) for _ in range(2))
    Model(vocabulary, *tables, build_vector_rankers("combined", 0.7, 0.05)).save(cache_directory / "large")
    commands = ["similar SKU-7", "recommend SKU-7 SKU-8", "report"]
    commands += [f"export keys.{suffix}" for suffix in ("npy", "parquet", "bin", "txt")]
    for command in commands:
        arguments = [*command.split(), "--model", str(cache_directory / "large")]
        time_subprocess(command, f"from trailvec.cli import main; assert not main({arguments})")
    script = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import retrieval"
    script += f"; retrieval.add_catalog({str(cache_directory / 'large')!r})"
    time_subprocess("200,000 inferred items", script)


def add_catalog(directory):
    model, rows = Model.open(directory), np.arange(2_200_000)
    items = [f"SKU-{row}" for row in rows]
    finalize_model(
        model, Settings(), pa.table({"item": items, "category": rows % 1000, "brand": rows % 20_011})
    )


def time_subprocess(name, script):
    # The child reports its own peak, since Linux would start its ru_maxrss at ours.
    script += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    with tempfile.TemporaryDirectory() as work_directory:
        seconds, output = time_call(
            subprocess.check_output, [sys.executable, "-c", script], cwd=work_directory
        )
    print(f"{name:24}{seconds:6.1f} s{int(output.split()[-1]) / 1e6:6.1f} GB", flush=True)


if __name__ == "__main__":
    parts = {"exact": benchmark_exact, "approximate": benchmark_approximate, "large": benchmark_large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--keep", type=Path, help="Keep the trained vectors here for the next run.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        parts[arguments.part]((arguments.keep or Path(temporary_directory)).resolve())
