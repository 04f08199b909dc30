"""Train a small table with the objective that the model's main tables do not use.

Next-item vectors find better candidates than SGNS windows do. Window vectors, in turn, capture a wider
neighbourhood than the next event.
"""

import numpy as np

from trailvec.data.ragged import find_indices
from trailvec.ranking.search.spaces import build_space, normalize_rows
from trailvec.ranking.tables import NEXT_VECTORS, NamedArrays
from trailvec.settings import Settings
from trailvec.tasks import Task
from trailvec.tasks.next import NextTask
from trailvec.tasks.similar import SimilarTask
from trailvec.training.incremental import initialize_new_item_vectors
from trailvec.training.schedule import limit_epochs
from trailvec.training.statistics import TrainingPeriod, register_learner
from trailvec.training.vector_training import WarmStart, train_vectors

WINDOW_VECTORS = "window_vectors"
MAX_DIM = 64
NEXT_NEGATIVE_COUNT = 192
# Next-item vectors train for a quarter of the model's epochs, and window vectors for twice as many.
MIN_NEXT_EPOCHS = 2
MAX_NEXT_EPOCHS = 5
MAX_WINDOW_EPOCHS = 10
WINDOW_PAIRS_PER_ITEM = 350
"""The median item's pairs from which window vectors take fewer epochs, at no cost in hit rate."""


@register_learner("next_vectors", for_all_tasks=False)
def train_next_vectors(period: TrainingPeriod) -> NamedArrays:
    """Return softmax-trained unit vectors of `period`, float32 [items, at most MAX_DIM]."""
    epochs = min(max(period.settings.epochs // 4, MIN_NEXT_EPOCHS), MAX_NEXT_EPOCHS)
    settings = _derive_task_settings(period.settings, NextTask, epochs=epochs, negatives=NEXT_NEGATIVE_COUNT)
    warm_start = _find_warm_start(period, NEXT_VECTORS)
    vectors = train_vectors(period.sequences, period.phase.derive_settings(settings), warm_start)
    return {NEXT_VECTORS: vectors.pad_to_vocabulary(vectors.inputs, period.item_count)}


@register_learner("window_vectors", for_all_tasks=False)
def train_window_vectors(period: TrainingPeriod) -> NamedArrays:
    """Return SGNS vectors of `period` in the combined space, float32 [items, at most MAX_DIM]."""
    previous = None if period.phase.new_fraction is None else _find_warm_start(period, WINDOW_VECTORS)
    if previous is not None:
        # Only the sum of the two tables is stored, and training cannot resume from it. An update therefore
        # keeps the vectors, and only adds the new items.
        indices = previous.item_indices
        table = np.where(indices[:, None] >= 0, previous.inputs[indices], np.float32(0))
        new_items, (means,) = initialize_new_item_vectors(period.sequences, indices, previous.inputs)
        table[new_items] = normalize_rows(means)
        return {WINDOW_VECTORS: table}
    epochs = min(2 * period.settings.epochs, MAX_WINDOW_EPOCHS)
    settings = _derive_task_settings(period.settings, SimilarTask, epochs=epochs)
    sequences = period.sequences
    epochs = limit_epochs(settings, sequences.counts, sequences.offsets, WINDOW_PAIRS_PER_ITEM)
    vectors = train_vectors(sequences, settings.model_copy(update={"epochs": epochs}))
    table = build_space("combined", vectors.inputs, vectors.contexts).keys
    return {WINDOW_VECTORS: vectors.pad_to_vocabulary(table, period.item_count)}


def _derive_task_settings(settings: Settings, task: type[Task], **overrides: int) -> Settings:
    """Return `settings` with another task and its defaults but `radius`, a small `dim` and no subsampling."""
    changes = {
        "task": task.name,
        "dim": min(settings.dim, MAX_DIM),
        "radius": settings.radius,
        "subsample": 0.0,
    }
    return settings.model_copy(update={**task.defaults, **changes, **overrides})


def _find_warm_start(period: TrainingPeriod, array_name: str) -> WarmStart | None:
    """Return the previous model's table of this name as a warm start, if it has one."""
    previous_model = period.previous_model
    if previous_model is None or array_name not in previous_model.arrays:
        return None
    table = previous_model.arrays[array_name]
    item_indices = find_indices(period.sequences.vocabulary["item"], previous_model.vocabulary["item"])
    return WarmStart(item_indices, table, table, period.phase)
