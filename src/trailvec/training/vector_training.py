"""Train the input and context vectors with the task's trainer, from scratch or from a warm start."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import FloatArray, IntArray
from trailvec.errors import SettingsError, TrainingError
from trailvec.settings import Settings
from trailvec.training.incremental import (
    compute_step_fractions,
    damp_vector_changes,
    initialize_new_item_vectors,
    sample_update_sessions,
)
from trailvec.training.kernels.tables import pack_rows
from trailvec.training.schedule import FULL_TRAINING, TrainingPhase, iter_epochs
from trailvec.training.sequences import NoPairsError, TrainingSequences
from trailvec.training.sgns.trainer import SkipGramTrainer
from trailvec.training.softmax.trainer import SoftmaxTrainer
from trailvec.training.trainer import Trainer
from trailvec.utils.progress import show_progress
lazy from trailvec.training.side_information import SideInformationEmbeddings, is_fitting_epoch

_TRAINERS_BY_OBJECTIVE: Mapping[str, Callable[[TrainingSequences, Settings], Trainer]] = {
    "sgns": SkipGramTrainer,
    "softmax": SoftmaxTrainer,
}
_WARM_START_BATCH_COUNT = 64
"""The previous vectors are memory-mapped, and their pages are released after each batch."""


@dataclass(frozen=True)
class WarmStart:
    """Vectors to start from.

    Attributes:
        item_indices: [items]. Each item's row in the two tables, or -1.
        inputs: float32 [previous items, dim].
        contexts: float32 [previous items, dim].
        phase: The phase to be trained. If it has a `new_fraction`, the training is an incremental update.
    """

    item_indices: IntArray
    inputs: FloatArray
    contexts: FloatArray
    phase: TrainingPhase = FULL_TRAINING


@dataclass(frozen=True)
class TrainedVectors:
    """The result of `train_vectors`.

    Attributes:
        learned_indices: The ascending indices of the items that took part in a pair. Only they have rows.
        inputs: float32 [learned items, dim].
        contexts: float32 [learned items, dim]. The same object as `inputs` if the tables are tied.
        losses: Each epoch's mean loss per pair.
        pair_counts: Each epoch's number of pairs.
        sampling: The effective sampling process, as JSON values for the model's metadata.
    """

    learned_indices: IntArray
    inputs: FloatArray
    contexts: FloatArray
    losses: list[float]
    pair_counts: list[int]
    sampling: dict[str, object]

    def pad_to_vocabulary(self, table: FloatArray, item_count: int) -> FloatArray:
        """Return a `table` of the learned items expanded to `item_count` rows, with zeros for the others."""
        if len(table) == item_count:
            return table
        padded_table = np.zeros((item_count, table.shape[1]), np.float32)
        padded_table[self.learned_indices] = table
        return padded_table


def train_vectors(
    sequences: TrainingSequences,
    settings: Settings,
    warm_start: WarmStart | None = None,
    should_stop: Callable[[FloatArray, FloatArray], bool] | None = None,
) -> TrainedVectors:
    """Return vectors trained on `sequences`.

    Args:
        sequences: The sessions. An incremental update trains on a sample of them.
        settings: The settings of this phase.
        warm_start: Vectors to start from.
        should_stop: Called between rounds with the current input and context vectors, each float32
            [items, dim]. Returns whether to stop early.

    Raises:
        NoPairsError: No epoch had a pair.
        SettingsError: The warm start's vectors have another `dim`.
        TrainingError: Training diverged.
    """
    # An update keeps the previous model's items, whether or not its sample holds them.
    inherited_items = np.empty(0, np.int64)
    if warm_start is not None and warm_start.phase.new_fraction is not None:
        # Only a later log, not a refit, can have new items in old sessions.
        is_new_item = warm_start.item_indices < 0 if warm_start.phase.is_update else None
        new_fraction = warm_start.phase.new_fraction
        sequences = sample_update_sessions(sequences, new_fraction, settings.seed, is_new_item)
        inherited_items = np.flatnonzero(warm_start.item_indices >= 0)
    trainer = _TRAINERS_BY_OBJECTIVE[settings.resolved_task.objective](sequences, settings)
    if warm_start is not None:
        _copy_warm_start(warm_start, trainer, settings.dim)
        if warm_start.phase.new_fraction is not None:
            _copy_warm_start(_initialize_new_items(sequences, warm_start), trainer, settings.dim)

    def should_stop_training() -> bool:
        return should_stop is not None and should_stop(*_copy_current_vectors(trainer, settings.dim))

    schedule = iter_epochs(settings.epochs, should_stop and should_stop_training)
    side_information = sequences.catalog and SideInformationEmbeddings(
        sequences.catalog, sequences.counts, settings.thread_count
    )
    losses = []
    pair_counts = []
    with show_progress("Training", settings.epochs) as report_progress:
        for result in trainer.run_epochs(schedule, report_progress):
            mean_loss = result.total_loss / max(result.pair_count, 1)
            if trainer.has_diverged(mean_loss):
                raise _create_divergence_error(settings)
            losses.append(mean_loss)
            pair_counts.append(result.pair_count)
            if side_information and is_fitting_epoch(result.position):
                side_information.apply_to_trainer(trainer, result.position.learning_rate_factor)

    trainer.pair_participation[:, inherited_items] = True
    learned_indices, inputs, contexts = _extract_learned_vectors(trainer, settings)
    if warm_start is not None and warm_start.phase.is_update:
        previous_indices = warm_start.item_indices[learned_indices]
        step_fractions = compute_step_fractions(sequences)[learned_indices]
        damp_vector_changes(inputs, warm_start.inputs, previous_indices, step_fractions)
        if contexts is not inputs:
            damp_vector_changes(contexts, warm_start.contexts, previous_indices, step_fractions)
    sampling = {
        "distribution": f"count ** {settings.noise_exponent}",
        "negatives": settings.negatives,
        "collisions": settings.collisions,
        "repeated_negatives": settings.repeated_negatives,
        "subsample": settings.subsample,
        "shared_rows": side_information.feature_count if side_information else 0,
        **trainer.describe_sampling(),
    }
    return TrainedVectors(learned_indices, inputs, contexts, losses, pair_counts, sampling)


def _copy_warm_start(warm_start: WarmStart, trainer: Trainer, dim: int) -> None:
    """Overwrite the trainer's rows of the items that `warm_start` has."""
    if warm_start.inputs.shape[1] != dim:
        raise SettingsError(
            f"A warm start needs the same dim, but that model has {warm_start.inputs.shape[1]} "
            f"and this run has {dim}."
        )
    positions = trainer.item_positions
    known_items = np.flatnonzero(warm_start.item_indices >= 0)
    for items in np.array_split(known_items, _WARM_START_BATCH_COUNT):
        source_rows = warm_start.item_indices[items]
        # The inputs are written last, so that a tied table gets them.
        trainer.contexts[positions[items], :dim] = warm_start.contexts[source_rows]
        trainer.inputs[positions[items], :dim] = warm_start.inputs[source_rows]
        release_mapped_pages()


def _initialize_new_items(sequences: TrainingSequences, warm_start: WarmStart) -> WarmStart:
    """Return vectors among the new items' neighbours, since an update's steps cannot move an item far."""
    new_items, (inputs, contexts) = initialize_new_item_vectors(
        sequences, warm_start.item_indices, warm_start.inputs, warm_start.contexts
    )
    item_indices = np.full(len(warm_start.item_indices), -1)
    item_indices[new_items] = np.arange(len(new_items))
    return WarmStart(item_indices, inputs, contexts)


def _copy_current_vectors(trainer: Trainer, dim: int) -> tuple[FloatArray, FloatArray]:
    """Return the input and context vectors in item order, while training is still in progress."""
    inputs = trainer.inputs[trainer.item_positions, :dim]
    if trainer.contexts is trainer.inputs:
        return inputs, inputs
    return inputs, trainer.contexts[trainer.item_positions, :dim]


def _extract_learned_vectors(trainer: Trainer, settings: Settings) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return the items that took part in a pair, with their inputs and contexts. It consumes the tables."""
    learned_indices = np.flatnonzero(trainer.pair_participation.any(axis=0))
    if not len(learned_indices):
        raise NoPairsError
    # An item that was only ever a context must not keep its random input row.
    trainer.inputs[~trainer.pair_participation[0]] = 0
    inputs = pack_rows(trainer.inputs, learned_indices, settings.dim)
    contexts = inputs
    if trainer.contexts is not trainer.inputs:
        contexts = pack_rows(trainer.contexts, learned_indices, settings.dim)
    if not all(math.isfinite(np.einsum("ij,ij->", table, table)) for table in (inputs, contexts)):
        raise _create_divergence_error(settings)
    return learned_indices, inputs, contexts


def _create_divergence_error(settings: Settings) -> TrainingError:
    return TrainingError(
        "Training diverged: the loss or the vectors grew without bound. "
        f"Lower learning_rate (it is {settings.learning_rate:g})."
    )
