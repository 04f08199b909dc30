"""gensim's side of the benchmarks. It runs under peers.GENSIM_PYTHON, and prints its seconds."""

import json
import sys
import time

from gensim.models import KeyedVectors, Word2Vec

GENSIM_NAMES = {
    "dim": "vector_size",
    "epochs": "epochs",
    "threads": "workers",
    "radius": "window",
    "negatives": "negative",
    "noise_exponent": "ns_exponent",
    "subsample": "sample",
    "learning_rate": "alpha",
    "min_count": "min_count",
}
"""The argument of Word2Vec for each of trailvec's settings."""


def train(corpus_file: str, output: str, settings_json: str) -> float:
    """Return the seconds of training with trailvec's settings. The vectors are saved if output is set."""
    settings = json.loads(settings_json)
    arguments = {gensim_name: settings[name] for name, gensim_name in GENSIM_NAMES.items()}
    start = time.perf_counter()
    model = Word2Vec(corpus_file=corpus_file, sg=1, **arguments)
    seconds = time.perf_counter() - start
    if output:
        model.wv.save_word2vec_format(output, binary=True)
    return seconds


def time_query(vectors_file: str, k: str, query_count: str) -> float:
    """Return the mean seconds of one most_similar call."""
    vectors = KeyedVectors.load_word2vec_format(vectors_file, binary=True)
    items = vectors.index_to_key[:: max(1, len(vectors) // int(query_count))]
    vectors.most_similar(items[0])
    start = time.perf_counter()
    for item in items:
        vectors.most_similar(item, topn=int(k))
    return (time.perf_counter() - start) / len(items)


if __name__ == "__main__":
    print({"train": train, "query": time_query}[sys.argv[1]](*sys.argv[2:]))
