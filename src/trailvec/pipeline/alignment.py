"""Rotate a new model's vector space onto the champion's, and measure how far its items moved."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import FloatArray, IntArray, find_indices
from trailvec.model import Model
from trailvec.model.finalization import strip_catalog_weights
from trailvec.pipeline.cache import Workspace
from trailvec.pipeline.champion import ChampionLocation
from trailvec.ranking.search.spaces import normalize_rows

ROTATION_FILE = "rotation.npy"
MAX_ANCHOR_ITEMS = 50_000
"""The most frequent shared items on which the rotation and the drift are computed, which bounds memory."""
MAX_CHURN_ITEMS = 200
"""The items whose neighbour lists are compared. Each costs one search in each model."""
CHURN_LIST_LENGTH = 10
_ROTATION_BATCH_SIZE = 65_536


@dataclass(frozen=True)
class AlignmentResult:
    """How a model relates to the champion.

    Attributes:
        rotation_path: The file of the rotation matrix, or None if the model is not rotated.
        metrics: `drift` and `neighbour_churn`, where they are defined.
    """

    rotation_path: Path | None
    metrics: dict[str, float]


def align_to_champion(
    workspace: Workspace, model_directory: Path, champion: ChampionLocation, should_rotate: bool
) -> AlignmentResult:
    """Return a trained model's rotation onto the champion, and its drift and neighbour churn.

    Args:
        workspace: Receives the rotation's file.
        model_directory: The trained model, which is not modified.
        champion: The run's champion.
        should_rotate: If false, only the metrics are computed.
    """
    if champion.directory is None:
        return AlignmentResult(None, {})
    model, champion_model = Model.open(model_directory), Model.open(champion.directory)
    rotation = find_rotation(model, champion_model) if should_rotate else None
    rotation_path = None
    if rotation is not None:
        rotation_path = workspace.create_directory() / ROTATION_FILE
        np.save(rotation_path, rotation)
    metrics = {
        "drift": measure_drift(model, champion_model, rotation),
        "neighbour_churn": measure_neighbour_churn(model, champion_model),
    }
    defined_metrics = {name: value for name, value in metrics.items() if value is not None}
    return AlignmentResult(rotation_path, defined_metrics)


def find_rotation(model: Model, reference: Model) -> FloatArray | None:
    """Solve the orthogonal Procrustes problem over the shared items of both vector tables.

    Args:
        model: The model to rotate.
        reference: The model to rotate it onto.

    Returns:
        An orthogonal matrix of shape (dim, dim), or None if the models share no space or no item.
    """
    item_indices, reference_indices = _find_shared_items(model, reference)
    if not _is_comparable(model, reference) or not len(item_indices):
        return None
    # A rare item's vector is mostly noise, so it has a lower weight.
    weights = np.log1p(model.counts[item_indices])[:, None]
    cross_covariance = sum(
        (normalize_rows(getattr(model, table_name)[item_indices]) * weights).T
        @ normalize_rows(getattr(reference, table_name)[reference_indices])
        for table_name in ("input_vectors", "context_vectors")
    )
    left, _, right = np.linalg.svd(cross_covariance)
    rotation: FloatArray = left @ right
    return rotation


def rotate_model(model: Model, rotation: FloatArray) -> Model:
    """Return `model` with both vector tables multiplied by `rotation`, a float64 matrix (dim, dim)."""
    input_vectors = _rotate_table(model.input_vectors, rotation)
    is_tied = model.context_vectors is model.input_vectors
    context_vectors = input_vectors if is_tied else _rotate_table(model.context_vectors, rotation)
    return replace(model, input_vectors=input_vectors, context_vectors=context_vectors)


def measure_drift(model: Model, reference: Model, rotation: FloatArray | None) -> float | None:
    """Return the mean cosine distance between a shared item's input vectors, or None if it is undefined.

    Args:
        model: The new model.
        reference: The model to compare it with.
        rotation: A matrix (dim, dim) that is first applied to `model`, if any.
    """
    item_indices, reference_indices = _find_shared_items(model, reference)
    if not _is_comparable(model, reference) or not len(item_indices):
        return None
    vectors = model.input_vectors[item_indices]
    if rotation is not None:
        vectors = vectors @ rotation
    differences = normalize_rows(vectors) - normalize_rows(reference.input_vectors[reference_indices])
    return float(np.einsum("ij,ij->i", differences, differences).mean() / 2)


def measure_neighbour_churn(model: Model, reference: Model) -> float | None:
    """Return the fraction of the neighbours in `reference` that `model` replaces, or None if it has none.

    The items are evenly spaced over the frequency ranks of the shared items.
    """
    item_indices, _ = _find_shared_items(model, reference)
    stride = 1 + len(item_indices) // MAX_CHURN_ITEMS
    item_ids = model.vocabulary["item"].take(item_indices[::stride]).to_pylist()
    old_lists = _find_neighbour_sets(reference, item_ids)
    new_lists = _find_neighbour_sets(model, item_ids)
    neighbour_count = sum(map(len, old_lists))
    replaced_count = sum(len(old - new) for old, new in zip(old_lists, new_lists, strict=True))
    return replaced_count / neighbour_count if neighbour_count else None


def _is_comparable(model: Model, reference: Model) -> bool:
    """Return whether both models have the same task and dimension, without which they share no space."""
    has_same_task = model.metadata.task == reference.metadata.task
    return has_same_task and model.input_vectors.shape[1] == reference.input_vectors.shape[1]


def _rotate_table(table: FloatArray, rotation: FloatArray) -> FloatArray:
    rotated = np.empty(table.shape, np.float32)
    for start in range(0, len(table), _ROTATION_BATCH_SIZE):
        batch = slice(start, start + _ROTATION_BATCH_SIZE)
        # The product is float64, so that the CPU's summation order does not affect the float32 result.
        rotated[batch] = table[batch] @ rotation
    release_mapped_pages()
    return rotated


def _find_neighbour_sets(model: Model, item_ids: list[str]) -> list[set[str]]:
    """Return the ids of each item's nearest neighbours, ignoring the catalogue."""
    if not item_ids:
        return []
    release_mapped_pages()
    # The search tables are cached on this copy, and freed with it.
    behavioural_model = replace(
        model, rankers=strip_catalog_weights(model.rankers), catalog=None, inferred=None, indexes={}
    )
    neighbour_lists = behavioural_model.similar_batch(item_ids, CHURN_LIST_LENGTH)
    return [{neighbour.item for neighbour in neighbours} for neighbours in neighbour_lists]


def _find_shared_items(model: Model, reference: Model) -> tuple[IntArray, IntArray]:
    """Return the indices, in `model` and in `reference`, of the most frequent items that both have."""
    frequent_ids = model.vocabulary["item"][: 2 * MAX_ANCHOR_ITEMS].combine_chunks()
    indices_in_model = find_indices(reference.vocabulary["item"], frequent_ids)
    reference_indices = np.flatnonzero(indices_in_model >= 0)
    frequency_order = np.argsort(indices_in_model[reference_indices])
    reference_indices = reference_indices[frequency_order][:MAX_ANCHOR_ITEMS]
    return indices_in_model[reference_indices], reference_indices
