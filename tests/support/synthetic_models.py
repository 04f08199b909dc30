"""Synthetic models with known neighbours, built without training."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from trailvec.model import Model
from trailvec.model.metadata import ModelMetadata
from trailvec.ranking.config import RankerSet, build_vector_rankers

CATEGORIES = ("boots", "socks", "teacups", "kettles", "tents", "lamps")
SPECIAL_IDS = ["007", "7", "1.10", "#5", "a b", 'say "hi"', "a,b", "茶", "12345678901234567890", "=1+1", "NA"]
"""Item ids that parsers and spreadsheets tend to alter."""


def build_model(items, inputs, contexts=None, labels=None, **fields):
    """Return a model of the item ids `items`, with event counts in descending order.

    Args:
        items: The item ids.
        inputs: The input vectors, [item, dim].
        contexts: The context vectors, [item, dim]. The default is `inputs`.
        labels: A label or None for each item.
        **fields: Further fields of Model.
    """
    vocabulary = pa.table(
        {
            "item": pa.array(items, pa.string()),
            "count": np.arange(len(items), 0, -1) * 3,
            "label": pa.array(labels or [None] * len(items), pa.string()),
        }
    )
    input_vectors = np.asarray(inputs, np.float32)
    context_vectors = input_vectors if contexts is None else np.asarray(contexts, np.float32)
    return Model(vocabulary, input_vectors, context_vectors, **fields)


def generate_clustered_vectors(count, dim, clusters, spread=0.5, seed=0):
    """Return float32 [count, dim], where row i is centre i % clusters plus noise of deviation `spread`."""
    centres = np.random.default_rng(0).standard_normal((clusters, dim), np.float32)
    noise = np.random.default_rng(seed + 1).standard_normal((count, dim), np.float32)
    return centres[np.arange(count) % clusters] + np.float32(spread) * noise


def build_shop_model(size=120, dim=16):
    """Return a model of `size` items such as boots-0 and socks-1, clustered by category.

    The only item co-visited with item i is item i + 1.
    """
    category_count = len(CATEGORIES)
    items = [f"{CATEGORIES[index % category_count]}-{index}" for index in range(size)]
    labels = [f"Fine {item.replace('-', ' no. ')}" for item in items]
    covisits = {
        "covisits_offsets": np.arange(size + 1),
        "covisits_items": ((np.arange(size) + 1) % size).astype(np.int32),
        "covisits_shares": np.ones(size, np.float32),
    }
    recommend_rankers = build_linear_rankers("cross", 0.02, {"seen": -0.2, "covisit": 2.0})
    rankers = build_vector_rankers("combined") | recommend_rankers
    input_vectors = generate_clustered_vectors(size, dim, category_count)
    context_vectors = generate_clustered_vectors(size, dim, category_count, seed=1)
    return build_model(items, input_vectors, context_vectors, labels, rankers=rankers, arrays=covisits)


def build_linear_rankers(score, popularity, weights):
    """Return rankers for `recommend` that add the features in `weights` to the vector score `score`."""
    vector_ranker = build_vector_rankers(score, 0.7, popularity)["recommend"].vectors
    sources = {"seen": 20_000}
    if "covisit" in weights:
        sources["covisited"] = 100
    deployed = vector_ranker.model_copy(update={"sources": sources, "weights": {"base": 1.0} | weights})
    return {"recommend": RankerSet(deployed=deployed, vectors=vector_ranker)}


def with_metadata(model, **record):
    """Return a copy of `model` with these metadata fields replaced."""
    return replace(model, metadata=ModelMetadata.model_validate(model.record | record))


def build_shop_catalog(model):
    """Return a catalog of the model's items, a cold-start item per category, and one of a new category."""
    items = [*model.items, *(f"{category}-new" for category in CATEGORIES), "piano-new"]
    categories = [item.split("-")[0] for item in items]
    colours = ["red|blue" if index % 5 == 0 else "green" for index in range(len(items) - 1)]
    return pa.table({"sku": items, "category": categories, "colour": [*colours, None]})


def build_special_ids_model():
    """Return a model of SPECIAL_IDS whose labels need escaping in HTML, terminals and spreadsheets."""
    labels = [
        "=SUM(A1)",
        "</script><img src=x onerror=alert(1)>",
        "-2+3",
        "@home",
        "line\nbreak",
        "\x1b[31mred",
    ]
    labels += [None] * (len(SPECIAL_IDS) - len(labels))
    return build_model(SPECIAL_IDS, generate_clustered_vectors(len(SPECIAL_IDS), 4, 2), labels=labels)


def get_ids(results):
    """Return the item ids of a list of (item id, score) results."""
    return [item for item, _ in results]
