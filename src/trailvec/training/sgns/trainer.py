"""The SGNS trainer: it owns the two tables, partitions their rows into blocks, and runs the epochs."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.settings import Settings
from trailvec.training.kernels.rng import derive_key
from trailvec.training.kernels.tables import allocate_aligned_zeros, initialize_random_table, move_rows
from trailvec.training.kernels.workers import run_workers
from trailvec.training.negative_sampling import NoiseSampler, build_noise_sampler, compute_noise_distribution
from trailvec.training.pairs import build_pair_source, count_contexts
from trailvec.training.schedule import EpochPosition
from trailvec.training.sequences import TrainingSequences
from trailvec.training.sgns.buckets import allocate_buckets
from trailvec.training.sgns.epoch import (
    LOSS_COLUMN,
    PAIR_COUNT_COLUMN,
    EpochState,
    allocate_epoch_counters,
    allocate_worker_buffers,
    run_epoch_worker,
)
from trailvec.training.sgns.replicas import ItemReplicas
from trailvec.training.sgns.steps import PAIRS_PER_GROUP
from trailvec.training.trainer import EpochResult, ProgressCallback, count_workers

_CHUNK_EVENTS = 4096
"""Few enough that a row is still in the CPU cache when its other pairs are trained."""
_BLOCK_COUNT_BY_MIN_ITEMS = frozendict({500_000: 32, 250_000: 16, 2000: 8, 500: 4})
"""Blocks must be large enough to give varied negatives."""
_BASELINE_BLOCK_COUNT = 8
"""With more blocks than this, chunks are larger and items are replicated sooner."""
_MIN_PAIRS_PER_ITEM_TO_REPARTITION = 40
"""A new partition moves every row, which pays off only after this many pairs per item."""

_MAX_STABLE_STEP = 0.65
"""The largest sum of learning rates over the steps that push one row the same way, without overshooting."""
_MAX_GROUPS_PER_DRAW = 4
"""Reusing a draw for several groups saves loading its rows, but costs ranking quality at a high rate."""
_MIN_EVENTS_TO_MERGE_NEGATIVES = 1_000_000
_MAX_PAIRS_PER_CENTRE = 8
"""A centre's pairs that share a draw make the same comparisons with it, so one pair can make them for all.

That costs up to 4% of validation NDCG on small logs or at the default rates, where it is therefore disabled.
"""
_DIVERGENCE_LOSS_RATIO = 10
"""Untrained vectors lose log 2 per comparison. At this multiple of that, the steps are overshooting."""


def choose_block_count(item_count: int) -> int:
    """Return the number of blocks for `item_count` items. It never depends on the machine."""
    for min_item_count, block_count in _BLOCK_COUNT_BY_MIN_ITEMS.items():
        if item_count >= min_item_count:
            return block_count
    return 1


def _choose_replicas(context_counts: IntArray, block_count: int) -> ItemReplicas:
    """Replicate the items with more pairs than a block should have, or half of that among many blocks."""
    sensitivity = 2 if block_count > _BASELINE_BLOCK_COUNT else 1
    is_contended = context_counts * block_count * sensitivity > context_counts.sum()
    # Items are sorted by event count, which is nearly the order of their pair counts.
    last_contended = np.flatnonzero(is_contended[: 4 * block_count]).max(initial=-1)
    return ItemReplicas(item_count=int(last_contended) + 1, replicas_per_item=block_count)


class SkipGramTrainer:
    """A `Trainer` of two tables, which minimizes the summed logistic loss of each pair and its negatives.

    Until training ends, its arrays and its pair source use the expanded indices of `ItemReplicas`.

    Args:
        sequences: The sessions to train on.
        settings: The training settings.
    """

    def __init__(self, sequences: TrainingSequences, settings: Settings) -> None:
        row_count = len(sequences.counts)
        self._settings = settings
        self._max_block_count = choose_block_count(row_count)
        # Buckets shrink with the square of the block count, and a tiny one costs more to schedule than train.
        chunk_events = _CHUNK_EVENTS * max(1, self._max_block_count // _BASELINE_BLOCK_COUNT)
        self.pair_source = build_pair_source(sequences, settings, chunk_events)
        self._noise_distribution = compute_noise_distribution(sequences.counts, settings.noise_exponent)
        context_counts = count_contexts(self.pair_source, row_count, settings.thread_count)

        self._replicas = _choose_replicas(context_counts, self._max_block_count)
        if self._replicas.item_count:
            self.pair_source = self._replicas.remap_pair_source(self.pair_source)
            self._noise_distribution = self._replicas.split_probabilities(self._noise_distribution)
            row_count = len(self._noise_distribution)
            context_counts = count_contexts(self.pair_source, row_count, settings.thread_count)

        # word2vec starts nearer the origin, and spends a rare item's few updates on leaving it.
        bound = 0.5 / settings.dim**0.5
        key = derive_key(settings.seed, "start")
        self.inputs = initialize_random_table(row_count, settings.dim, bound, key, settings.thread_count)
        self.contexts = allocate_aligned_zeros(row_count, settings.dim)
        self.pair_participation = np.zeros((2, row_count), np.bool_)

        pair_count = max(int(context_counts.sum()), 1)
        self._context_distribution = context_counts / pair_count
        self._epochs_per_partition = -(-_MIN_PAIRS_PER_ITEM_TO_REPARTITION * row_count // pair_count)
        self._used_block_counts: set[int] = set()
        self.noise = self._partition_items(epoch=0)

        # How many of a group's updates can push one row the same way.
        max_fraction_of_block = min(1, self._max_block_count * self._context_distribution.max())
        self._updates_per_row = max(PAIRS_PER_GROUP / 2, PAIRS_PER_GROUP * max_fraction_of_block)
        self._pairs_per_centre = self._choose_pairs_per_centre(len(sequences.tokens))
        self._pairs_per_draw_by_epoch: list[int] = []

    @property
    def item_positions(self) -> IntArray:
        """Each item's row until training ends.

        A block's rows are contiguous, or a CPU's prefetcher would load rows that other cores write.
        """
        first_indices = self._replicas.get_first_replica_indices(len(self._noise_distribution))
        return self.noise.item_positions[first_indices]

    def describe_sampling(self) -> dict[str, object]:
        """Return the effective sampling process, for the model's metadata."""
        return {
            "objective": "sgns",
            "pairs_per_draw": max(self._pairs_per_draw_by_epoch) * self._pairs_per_centre,
            "pairs_per_centre": self._pairs_per_centre,
            "first_epochs_unshared": self._pairs_per_draw_by_epoch.count(1),
            "blocks": sorted(self._used_block_counts),
            "replicated_items": self._replicas.item_count,
        }

    def has_diverged(self, mean_loss: float) -> bool:
        """Return whether an epoch's `mean_loss` per pair is NaN or far above that of untrained vectors."""
        return not mean_loss < _DIVERGENCE_LOSS_RATIO * math.log(2) * (self._settings.negatives + 1)

    def run_epochs(
        self, schedule: Iterable[EpochPosition], report_progress: ProgressCallback
    ) -> Iterator[EpochResult]:
        """Train the epochs of `schedule` and yield each one's result. See `Trainer.run_epochs`."""
        # A warm start has written only each item's first replica.
        self._average_replicas(source_count=1)
        for position in schedule:
            if position.epoch and position.epoch % self._epochs_per_partition == 0:
                old_positions = self.noise.item_positions
                self.noise = self._partition_items(position.epoch)
                self._move_rows(old_positions, self.noise.item_positions)
            yield self._run_epoch(position, report_progress)
            self._average_replicas(source_count=self._replicas.replicas_per_item)
        self._restore_item_order()

    def _move_rows(self, old_positions: IntArray, new_positions: IntArray) -> None:
        move_rows((self.inputs, self.contexts), old_positions, new_positions, self._settings.thread_count)

    def _average_replicas(self, source_count: int) -> None:
        for table in (self.inputs, self.contexts):
            self._replicas.average_replicas(table, self.noise.item_positions, source_count)

    def _restore_item_order(self) -> None:
        """Move item i to row i, and drop the other replicas."""
        expanded_count = len(self._noise_distribution)
        first_indices = self._replicas.get_first_replica_indices(expanded_count)
        self._move_rows(self.noise.item_positions, self._replicas.compute_final_positions(expanded_count))
        self.inputs = self.inputs[: len(first_indices)]
        self.contexts = self.contexts[: len(first_indices)]
        if self._replicas.item_count:
            self.pair_participation = np.logical_or.reduceat(self.pair_participation, first_indices, axis=1)

    def _count_stable_groups(self, learning_rate_factor: float) -> int:
        """Return how many groups can share a draw without overshooting, or 0 if each pair needs its own."""
        settings = self._settings
        if not settings.shared_negatives or settings.collisions == "resample":
            return 0
        return int(_MAX_STABLE_STEP / (settings.learning_rate * learning_rate_factor * self._updates_per_row))

    def _choose_pairs_per_centre(self, event_count: int) -> int:
        """Return how many of a centre's pairs may have their negatives taken by one of them.

        It does not grow as the rate decays, or the last steps would be as noisy as the first.
        """
        if event_count < _MIN_EVENTS_TO_MERGE_NEGATIVES:
            return 1
        group_count = self._count_stable_groups(learning_rate_factor=1)
        return min(group_count, _MAX_PAIRS_PER_CENTRE) if group_count >= _MAX_GROUPS_PER_DRAW else 1

    def _choose_pairs_per_draw(self, learning_rate_factor: float) -> int:
        """Return how many pairs are scored against one draw. Each may stand for several of its centre's."""
        if self._pairs_per_centre > 1:
            return PAIRS_PER_GROUP
        group_count = min(self._count_stable_groups(learning_rate_factor), _MAX_GROUPS_PER_DRAW)
        return PAIRS_PER_GROUP * group_count if group_count else 1

    def _partition_items(self, epoch: int) -> NoiseSampler:
        noise = build_noise_sampler(
            self._noise_distribution,
            self._context_distribution,
            self._max_block_count,
            self._settings,
            epoch,
            pinned_count=self._replicas.row_count,
        )
        self._used_block_counts.add(len(noise.block_offsets) - 1)
        return noise

    def _run_epoch(self, position: EpochPosition, report_progress: ProgressCallback) -> EpochResult:
        settings = self._settings
        source = self.pair_source
        noise = self.noise._replace(key=derive_key(self.noise.key, position.epoch))
        block_count = len(noise.block_offsets) - 1
        # One thread can sort chunks while the others train a block each.
        thread_count = count_workers(settings, block_count + 1)
        pairs_per_draw = self._choose_pairs_per_draw(position.learning_rate_factor)
        self._pairs_per_draw_by_epoch.append(pairs_per_draw)
        participation = self.pair_participation
        epoch = EpochState(
            position=position,
            learning_rate=settings.learning_rate,
            pairs_per_draw=pairs_per_draw,
            pairs_per_centre=self._pairs_per_centre,
            inputs=self.inputs,
            contexts=self.contexts,
            pair_participation=participation[:0] if participation.all() else participation,
            item_locations=noise.item_blocks.astype(np.int64) << 32 | noise.item_positions,
            buckets=allocate_buckets(source.chunk_capacity, block_count),
            totals=np.zeros((block_count, 16)),
            counters=allocate_epoch_counters(block_count),
        )

        def run_worker(thread_index: int) -> None:
            first_block = thread_index * block_count // thread_count
            stop_block = (thread_index + 1) * block_count // thread_count
            buffers = allocate_worker_buffers(source, self.inputs, settings.negatives)
            run_epoch_worker(epoch, source, noise, (first_block, stop_block), buffers)

        run_workers(run_worker, thread_count, epoch.counters, source.chunk_count, report_progress)
        totals = epoch.totals.sum(axis=0)
        return EpochResult(position, float(totals[LOSS_COLUMN]), int(totals[PAIR_COUNT_COLUMN]))
