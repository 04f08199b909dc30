"""The plan of a run's training, and the export of the seeded pairs that its phases generate."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from trailvec.data.corpus import Corpus
from trailvec.data.ordering import order_for_evaluation, order_for_training
from trailvec.settings import Settings
from trailvec.training.incremental import sample_update_sessions
from trailvec.training.memory_estimate import check_training_memory
from trailvec.training.pairs import build_pair_source, count_contexts, iter_pair_chunks
from trailvec.training.schedule import TrainingPhase, cap_epochs
from trailvec.training.sequences import NoPairsError, TrainingSequences, select_sequences

_PAIR_SCHEMA = pa.schema({"epoch": pa.int32(), "centre": pa.string(), "context": pa.string()})


class PairPlan(BaseModel, frozen=True):
    """What a run will train on.

    Attributes:
        seed: The `seed` setting.
        items: Number of items in the last phase.
        phases: The phases, in order.
        first_epoch_pairs: Pairs in the last phase's first epoch. Training checks that it saw as many.
    """

    seed: int
    items: int
    phases: tuple[TrainingPhase, ...]
    first_epoch_pairs: int


def plan_pairs(corpus: Corpus, settings: Settings, phases: tuple[TrainingPhase, ...]) -> PairPlan:
    """Return the plan of a training, after checking that it is feasible.

    Args:
        corpus: The sessions.
        settings: The run's settings.
        phases: From `plan_phases`.

    Raises:
        MemoryLimitError: Training would exceed the memory limit.
        NoPairsError: The sessions give no training pair.
    """
    check_training_memory(corpus, settings)
    sequences = _select_phase_sequences(corpus, settings, phases[-1])
    item_count = len(sequences.counts)
    source = build_pair_source(sequences, phases[-1].derive_settings(settings))
    pair_count = int(count_contexts(source, item_count, settings.thread_count).sum())
    # Subsampling may leave one epoch without pairs although others have some.
    if not pair_count and not settings.subsample:
        raise NoPairsError
    return PairPlan(seed=settings.seed, items=item_count, phases=phases, first_epoch_pairs=pair_count)


def write_pairs(
    corpus: Corpus, settings: Settings, plan: PairPlan, path: Path, max_epochs: int | None = None
) -> None:
    """Write a Parquet file with the epoch (from 1), centre id and context id of every training pair.

    For the next task, the centre is the last item of the prefix.

    Args:
        corpus: The sessions.
        settings: The run's settings.
        plan: From `plan_pairs`.
        path: The file to write.
        max_epochs: The epochs after which validation stopped training, if it did.
    """
    previous_epoch_count = 0
    with pq.ParquetWriter(path, _PAIR_SCHEMA) as writer:
        for phase in cap_epochs(plan.phases, max_epochs):
            sequences = _select_phase_sequences(corpus, settings, phase)
            phase_settings = phase.derive_vector_settings(settings)
            source = build_pair_source(sequences, phase_settings)
            item_ids = sequences.vocabulary["item"].combine_chunks()
            for epoch in range(phase_settings.epochs):
                for pairs in iter_pair_chunks(source, epoch):
                    centres, contexts = sequences.tokens[pairs.T]
                    epoch_numbers = np.full(len(pairs), previous_epoch_count + epoch + 1)
                    columns = [epoch_numbers, item_ids.take(centres), item_ids.take(contexts)]
                    writer.write_table(pa.table(columns, schema=_PAIR_SCHEMA))
            previous_epoch_count += phase_settings.epochs


def _select_phase_sequences(corpus: Corpus, settings: Settings, phase: TrainingPhase) -> TrainingSequences:
    """Return the sequences that `phase` trains on, from a corpus that is not yet ordered."""
    order_corpus = order_for_training if phase.until is None else order_for_evaluation
    ordered_corpus = order_corpus(corpus, settings.resolved_task, settings.seed)
    sequences = select_sequences(ordered_corpus, settings, phase.until, phase.since)
    if phase.new_fraction is None:
        return sequences
    return sample_update_sessions(sequences, phase.new_fraction, settings.seed)
