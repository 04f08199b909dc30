"""Finds the similar-item lists that differ most between two models, for manual review."""

from collections.abc import Mapping, Sequence

import numpy as np

from trailvec.data.memory import release_memory
from trailvec.data.queries import Queries
from trailvec.data.ragged import RaggedArray, find_indices
from trailvec.model import Model
from trailvec.model.audit import LabelledItem, ListDifference
from trailvec.ranking.config import RankerConfig

COMPARED_ITEM_COUNT = 200
"""The first model's most frequent items whose lists are compared, since users see those lists most often."""


def find_list_differences(
    rankers: Mapping[str, tuple[Model, RankerConfig | None]], count: int = 5, k: int = 5
) -> list[ListDifference]:
    """Return the lists with the fewest shared items, among frequent items that both models have learned.

    Args:
        rankers: Two models by display name, each with its ranker, or None for its deployed one.
        count: The maximum number of differences. Lists that hold the same items are never returned.
        k: The number of slots in each list.
    """
    models = [model for model, _ in rankers.values()]
    first_ids = models[0].vocabulary["item"]
    shared_indices = np.flatnonzero(find_indices(first_ids, models[1].vocabulary["item"]) >= 0)
    item_ids = first_ids.take(shared_indices[:COMPARED_ITEM_COUNT]).to_pylist()
    lists = {name: _list_similar_ids(model, ranker, item_ids, k) for name, (model, ranker) in rankers.items()}
    first_sets, second_sets = ([set(ids) for ids in model_lists] for model_lists in lists.values())
    shared_counts = [len(first & second) for first, second in zip(first_sets, second_sets, strict=True)]
    differences = []
    for index in np.argsort(shared_counts, kind="stable")[:count]:
        if first_sets[index] == second_sets[index]:
            continue
        (query,) = _attach_labels([item_ids[index]], models)
        labelled = {name: _attach_labels(model_lists[index], models) for name, model_lists in lists.items()}
        differences.append(ListDifference(**query.to_json(), shared=shared_counts[index], lists=labelled))
    return differences


def _list_similar_ids(
    model: Model, ranker: RankerConfig | None, item_ids: list[str], k: int
) -> list[list[str]]:
    release_memory()
    retriever = model.retriever
    queries = Queries(RaggedArray.from_singletons(retriever.id_map.lookup_indices(item_ids)))
    ranked_lists = retriever.rank_queries("similar", queries, k, ranker=ranker)
    return [[result.item for result in results] for results in retriever.to_results(ranked_lists)]


def _attach_labels(item_ids: list[str], models: Sequence[Model]) -> list[LabelledItem]:
    """Return the items with the first model's labels, or with the second's where the first has none."""
    rows = zip(item_ids, *(model.labels(item_ids) for model in models), strict=True)
    return [LabelledItem(item=item_id, label=first or second) for item_id, first, second in rows]
