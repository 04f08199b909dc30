"""The sampled-softmax trainer: it owns the table, shuffles the examples, and runs the epochs."""

from collections.abc import Iterable, Iterator

import numpy as np

from trailvec.data.ragged import IntArray
from trailvec.settings import Settings
from trailvec.training.kernels.algebra import TILE_ROWS
from trailvec.training.kernels.rng import derive_key
from trailvec.training.kernels.tables import allocate_aligned_zeros, initialize_random_table
from trailvec.training.kernels.workers import allocate_counters, run_workers
from trailvec.training.negative_sampling import NoiseSampler, build_noise_sampler, compute_noise_distribution
from trailvec.training.pairs import build_pair_source, iter_pair_chunks
from trailvec.training.schedule import EpochPosition, compute_learning_rate_factor
from trailvec.training.sequences import TrainingSequences
from trailvec.training.softmax.buffers import PARTITION_COUNT, SoftmaxState, allocate_batch_buffers
from trailvec.training.softmax.steps import TASKS_PER_BATCH, normalize_table, run_softmax_worker
from trailvec.training.trainer import EpochResult, ProgressCallback, count_workers

_SHUFFLE_BUFFER_EXAMPLES = 1 << 22
"""Examples are shuffled in runs of about this many, which bounds their memory."""
# A partition of a batch has one tile of examples for this many events, so a small corpus has enough steps.
_EVENTS_PER_TILE = 10_000
_MAX_TILES_PER_PARTITION = 16
_RUN_LENGTH = 4
"""Consecutive examples that are shuffled as a unit. Their prefixes overlap, so a batch updates fewer rows."""
_MAX_SELECTION_THRESHOLD = 1 / 12
"""On average, at most 12 negatives get an example's gradient. Validation hit rates are as with all."""


def _shuffle_runs(examples: IntArray, rng: np.random.Generator) -> IntArray:
    """Return the rows of `examples` in shuffled runs of _RUN_LENGTH, which start at a random offset."""
    run_starts = np.arange(-rng.integers(_RUN_LENGTH), len(examples), _RUN_LENGTH)
    rng.shuffle(run_starts)
    rows = np.add.outer(run_starts, np.arange(_RUN_LENGTH)).ravel()
    return examples.take(rows[(rows >= 0) & (rows < len(examples))], axis=0)


class SoftmaxTrainer:
    """A `Trainer` of one table of unit vectors, which serves as both inputs and contexts.

    Args:
        sequences: The sessions to train on.
        settings: The training settings.
    """

    def __init__(self, sequences: TrainingSequences, settings: Settings) -> None:
        item_count = len(sequences.counts)
        self._settings = settings
        self._pair_source = build_pair_source(sequences, settings)
        self._noise_distribution = compute_noise_distribution(sequences.counts, settings.noise_exponent)
        key = derive_key(settings.seed, "start")
        table = initialize_random_table(item_count, settings.dim, 1.0, key, settings.thread_count)
        self.inputs = self.contexts = table
        self.item_positions: IntArray = np.arange(item_count)
        self.pair_participation = np.zeros((2, item_count), np.bool_)
        self._state = SoftmaxState(
            table=table,
            squared_gradient_sums=np.zeros(item_count, np.float32),
            gradient_slots=np.full(item_count, -1, np.int32),
            tokens=sequences.tokens,
            session_positions=sequences.compute_session_positions(),
            inverse_temperature=1 / settings.temperature,
            decay=settings.decay,
            recency=settings.recency,
            max_selection_threshold=_MAX_SELECTION_THRESHOLD,
        )
        tile_count = min(_MAX_TILES_PER_PARTITION, max(1, len(sequences.tokens) // _EVENTS_PER_TILE))
        self._batch_size = PARTITION_COUNT * TILE_ROWS * tile_count
        self._batch = allocate_batch_buffers(
            self._batch_size, settings.negatives, settings.dim, settings.radius
        )

    def describe_sampling(self) -> dict[str, object]:
        """Return the effective sampling process, for the model's metadata."""
        return {
            "objective": "sampled softmax, tied unit vectors",
            "pairs_per_draw": self._batch_size,
            "blocks": [1],
        }

    def has_diverged(self, mean_loss: float) -> bool:
        """Return False for any `mean_loss`: the loss of unit vectors is bounded."""
        return False

    def run_epochs(
        self, schedule: Iterable[EpochPosition], report_progress: ProgressCallback
    ) -> Iterator[EpochResult]:
        """Train the epochs of `schedule` and yield each one's result. See `Trainer.run_epochs`."""
        normalize_table(self.inputs)
        distribution = self._noise_distribution
        noise = build_noise_sampler(
            distribution, distribution, max_block_count=1, settings=self._settings, epoch=0
        )
        for position in schedule:
            epoch_noise = noise._replace(key=derive_key(noise.key, position.epoch))
            yield self._run_epoch(position, epoch_noise, report_progress)

    def _run_epoch(
        self, position: EpochPosition, noise: NoiseSampler, report_progress: ProgressCallback
    ) -> EpochResult:
        self._batch.losses[:] = 0
        chunk_count = self._pair_source.chunk_count
        buffered_chunks: list[IntArray] = []
        example_count = 0
        start_chunk = 0
        for stop_chunk, pairs in enumerate(iter_pair_chunks(self._pair_source, position.epoch), start=1):
            buffered_chunks.append(pairs.copy())
            if sum(map(len, buffered_chunks)) < _SHUFFLE_BUFFER_EXAMPLES and stop_chunk < chunk_count:
                continue
            examples = np.concatenate(buffered_chunks)
            buffer_noise = noise._replace(key=derive_key(noise.key, stop_chunk))
            epoch_span = (start_chunk / chunk_count, stop_chunk / chunk_count)
            self._train_examples(examples, buffer_noise, position, epoch_span, report_progress)
            example_count += len(examples)
            buffered_chunks = []
            start_chunk = stop_chunk
        return EpochResult(position, float(self._batch.losses.sum()), example_count)

    def _train_examples(
        self,
        examples: IntArray,
        noise: NoiseSampler,
        position: EpochPosition,
        epoch_span: tuple[float, float],
        report_progress: ProgressCallback,
    ) -> None:
        """Shuffle and train `examples`, which lie between the two fractions `epoch_span` of the epoch."""
        settings = self._settings
        batch = self._batch
        self.pair_participation[0][self._pair_source.tokens.take(examples)] = True
        self.pair_participation[1] = self.pair_participation[0]
        shuffled_examples = _shuffle_runs(examples, np.random.default_rng(abs(noise.key)))
        start_fraction, stop_fraction = epoch_span
        learning_rates = (
            settings.learning_rate * compute_learning_rate_factor(position, start_fraction),
            settings.learning_rate * compute_learning_rate_factor(position, stop_fraction),
        )
        counters = allocate_counters(1)

        def run_worker(_thread_index: int) -> None:
            slot_items = np.empty(batch.items.size + len(batch.negatives), np.int32)
            gradients = allocate_aligned_zeros(min(len(slot_items), len(self.inputs)), settings.dim)
            run_softmax_worker(
                self._state, batch, noise, shuffled_examples, learning_rates, counters, slot_items, gradients
            )

        def report_scaled_progress(fraction: float) -> None:
            report_progress(fraction * (stop_fraction - start_fraction))

        batch_count = -(-len(examples) // self._batch_size)
        thread_count = count_workers(settings, PARTITION_COUNT)
        run_workers(run_worker, thread_count, counters, batch_count * TASKS_PER_BATCH, report_scaled_progress)
