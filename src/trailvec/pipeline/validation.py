"""Validate a final model against the pandera schemas before it is registered."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from trailvec import schemas
from trailvec.errors import DataError, TrainingError
from trailvec.model import Model
from trailvec.pipeline.result import SampleNeighbour

_VECTOR_BATCH_SIZE = 250_000
_SAMPLE_ITEM_COUNT = 20
_SAMPLE_NEIGHBOUR_COUNT = 3


def validate_model(model: Model) -> list[SampleNeighbour]:
    """Validate every vector of `model` and a sample of its neighbours.

    Returns:
        The sampled neighbours, most frequent item first.

    Raises:
        TrainingError: A vector or a neighbour violates its schema.
    """
    item_ids = model.vocabulary["item"]
    try:
        for table in (model.input_vectors, model.context_vectors):
            for start in range(0, len(item_ids), _VECTOR_BATCH_SIZE):
                batch = slice(start, start + _VECTOR_BATCH_SIZE)
                vectors = pa.FixedSizeListArray.from_arrays(np.ravel(table[batch]), table.shape[1])
                schemas.validate_table("vectors", pa.table({"item": item_ids[batch], "vector": vectors}))
        # The search tables are cached on a copy, and freed with it.
        neighbours = _sample_neighbours(replace(model))
        if neighbours:
            neighbour_table = pa.Table.from_pylist(neighbours).drop(["label", "neighbour_label"])
            schemas.validate_table("neighbours", neighbour_table)
    except DataError as error:
        raise TrainingError(f"{error} Nothing was registered.") from None
    return neighbours


def _sample_neighbours(model: Model) -> list[SampleNeighbour]:
    """Return the nearest neighbours of items at geometrically spaced frequency ranks."""
    frequency_ranks = np.geomspace(1, len(model.vocabulary), _SAMPLE_ITEM_COUNT).astype(np.int64)
    item_ids = model.vocabulary["item"].take(np.unique(frequency_ranks) - 1).to_pylist()
    neighbour_lists = model.similar_batch(item_ids, _SAMPLE_NEIGHBOUR_COUNT)
    samples = []
    for item_id, neighbours in zip(item_ids, neighbour_lists, strict=True):
        for rank, neighbour in enumerate(neighbours, 1):
            label, neighbour_label = model.labels([item_id, neighbour.item])
            samples.append(
                SampleNeighbour(
                    item=item_id,
                    rank=rank,
                    neighbour=neighbour.item,
                    score=neighbour.score,
                    label=label,
                    neighbour_label=neighbour_label,
                )
            )
    return samples
