"""One epoch of SGNS on several threads, with the result that one thread would give.

The items are partitioned into blocks, and each chunk's pairs are sorted into buckets by centre block and
context block. A bucket updates one block of each table. It has a sequence number, and waits until both its
blocks have finished the bucket with the previous number, so every row sees one fixed order of updates.
"""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import BoolArray, FloatArray, IntArray
from trailvec.training.kernels.rng import generate_random_bits
from trailvec.training.kernels.workers import (
    FIRST_FREE_COUNTER,
    MAX_YIELD_COUNT,
    TICKET_COUNTER,
    allocate_counters,
    claim_task,
    increment_counter,
    is_stopped,
    read_counter,
    wait_with_backoff,
)
from trailvec.training.negative_sampling import SKIP, NoiseSampler, sample_negatives
from trailvec.training.pairs import PairSource, allocate_pair_buffers, fill_pairs
from trailvec.training.schedule import EpochPosition, compute_learning_rate_factor
from trailvec.training.sgns.buckets import SLOT_COUNT, PairBuckets, assign_negative_weights, fill_buckets
from trailvec.training.sgns.steps import (
    StepBuffers,
    allocate_step_buffers,
    train_positive_pairs,
    train_with_independent_negatives,
    train_with_shared_negatives,
)
from trailvec.utils.jit import compile_inline, compile_nonallocating_kernel

_WORK_STEALING_IDLE_COUNT = MAX_YIELD_COUNT - 50
"""Failed attempts before a thread trains a block whose rows are in another core's cache."""
_NEGATIVES_PER_BATCH = 8192
"""Negatives that one call of the sampler draws."""

# TICKET_COUNTER counts the chunks claimed for sorting. Each slot has a counter of the chunks sorted into it.
_FIRST_SLOT_COUNTER = FIRST_FREE_COUNTER
# Three runs of counters follow, each with one counter of buckets for each block.
_FIRST_BLOCK_COUNTER = _FIRST_SLOT_COUNTER + SLOT_COUNT
_CONTEXT_FINISHED, _CENTRE_FINISHED, _CONTEXT_CLAIMED = range(3)

LOSS_COLUMN, PAIR_COUNT_COLUMN = range(2)

_compute_learning_rate_factor = compile_inline(compute_learning_rate_factor)


class EpochState(NamedTuple):
    """What the threads of one epoch share.

    Attributes:
        position: The epoch's position in the learning rate schedule.
        learning_rate: The rate at the start of a round.
        pairs_per_draw: Pairs that share one draw of negatives. 1 means that each has its own.
        pairs_per_centre: Maximum number of a centre's pairs whose negatives one of them takes.
        inputs: The aligned input table, float32 [items, padded dim]. Written.
        contexts: The aligned context table, of the same shape. Written.
        pair_participation: bool [2, items]. Written: which items have been a centre, and which a context.
            It is empty once every item has been both.
        item_locations: int64 [items]. Each item's block << 32 | its row.
        buckets: The sorted chunks. Written.
        totals: float64 [blocks, 16]. Written: each context block's LOSS_COLUMN and PAIR_COUNT_COLUMN. The
            padding gives each block its own cache line.
        counters: From `allocate_epoch_counters`. Written.
    """

    position: EpochPosition
    learning_rate: float
    pairs_per_draw: int
    pairs_per_centre: int
    inputs: FloatArray
    contexts: FloatArray
    pair_participation: BoolArray
    item_locations: IntArray
    buckets: PairBuckets
    totals: FloatArray
    counters: IntArray


class WorkerBuffers(NamedTuple):
    """One thread's scratch memory.

    Attributes:
        retained_positions: int64. The events of a session that subsampling retains.
        pairs: int64 [2, chunk capacity]. A chunk's centre positions and context positions.
        run_starts: int32 [chunk capacity + 1]. For `assign_negative_weights`.
        negative_weights: int32 [chunk capacity + 1]. Each pair's weight, before sorting.
        negatives: int32 [draws, negatives]. One batch of draws.
        steps: For the step kernels.
    """

    retained_positions: IntArray
    pairs: IntArray
    run_starts: IntArray
    negative_weights: IntArray
    negatives: IntArray
    steps: StepBuffers


def allocate_epoch_counters(block_count: int) -> IntArray:
    """Return the zeroed counters of an epoch with `block_count` blocks."""
    return allocate_counters(SLOT_COUNT + 3 * block_count)


def allocate_worker_buffers(source: PairSource, table: FloatArray, negative_count: int) -> WorkerBuffers:
    """Return one thread's buffers.

    Args:
        source: Determines the size of a chunk.
        table: Determines the width of a row.
        negative_count: Negatives in one draw.
    """
    retained_positions, pairs = allocate_pair_buffers(source)
    draw_count = max(1, _NEGATIVES_PER_BATCH // negative_count)
    return WorkerBuffers(
        retained_positions=retained_positions,
        pairs=pairs,
        run_starts=np.empty(source.chunk_capacity + 1, np.int32),
        negative_weights=np.empty(source.chunk_capacity + 1, np.int32),
        negatives=np.empty((draw_count, negative_count), np.int32),
        steps=allocate_step_buffers(table, negative_count),
    )


@compile_inline
def _get_counter_index(epoch: EpochState, counter_type: int, block: int) -> int:
    return _FIRST_BLOCK_COUNTER + counter_type * epoch.buckets.block_count + block


@compile_inline
def _train_with_negatives(
    epoch: EpochState,
    noise: NoiseSampler,
    pairs: IntArray,
    weights: IntArray,
    block: int,
    key: int,
    rate: float,
    buffers: WorkerBuffers,
) -> None:
    """Train a bucket's pairs of positive weight in batches, with negatives from the context `block`."""
    batch_size = len(buffers.negatives) * epoch.pairs_per_draw
    is_independent = epoch.pairs_per_draw == 1
    for start in range(0, len(pairs), batch_size):
        if is_stopped(epoch.counters):
            return
        batch = pairs[start : start + batch_size]
        negatives = buffers.negatives[: -(-len(batch) // epoch.pairs_per_draw)]
        # A shared draw has no single positive, so the step kernel handles its collisions.
        positives = batch[: len(batch) if is_independent else 0, 1]
        sample_negatives(noise, block, generate_random_bits(key, start), positives, negatives)
        if is_independent:
            loss = train_with_independent_negatives(
                epoch.inputs, epoch.contexts, batch, negatives, rate, buffers.steps
            )
        else:
            skip_collisions = noise.collision_policy == SKIP
            loss = train_with_shared_negatives(
                epoch.inputs,
                epoch.contexts,
                batch,
                weights[start:],
                negatives,
                skip_collisions,
                rate,
                buffers.steps,
            )
        epoch.totals[block, LOSS_COLUMN] += loss
        epoch.totals[block, PAIR_COUNT_COLUMN] += len(batch)


@compile_inline
def _try_train_bucket(
    epoch: EpochState, chunk_count: int, noise: NoiseSampler, block: int, buffers: WorkerBuffers
) -> bool:
    """Train the context `block`'s next bucket if it is ready and unclaimed. Return whether it was."""
    block_count = epoch.buckets.block_count
    counters = epoch.counters
    context_counter = _get_counter_index(epoch, _CONTEXT_FINISHED, block)
    sequence_number = read_counter(counters, context_counter)
    chunk = sequence_number // block_count
    slot = chunk % SLOT_COUNT
    # XOR gives every context block a different centre block for the same sequence number.
    centre_block = block ^ (sequence_number % block_count)
    centre_counter = _get_counter_index(epoch, _CENTRE_FINISHED, centre_block)
    if (
        read_counter(counters, centre_counter) != sequence_number
        or read_counter(counters, _FIRST_SLOT_COUNTER + slot) <= chunk // SLOT_COUNT
        or not claim_task(counters, _get_counter_index(epoch, _CONTEXT_CLAIMED, block), sequence_number)
    ):
        return False

    epoch_fraction = sequence_number / (chunk_count * block_count)
    rate = epoch.learning_rate * _compute_learning_rate_factor(epoch.position, epoch_fraction)
    key = generate_random_bits(noise.key, sequence_number * block_count + block)
    offsets = epoch.buckets.offsets[slot, 2 * (centre_block * block_count + block) :]
    start, weighted_start, stop = offsets[0], offsets[1], offsets[2]
    pairs = epoch.buckets.pairs[slot]
    weights = epoch.buckets.negative_weights[slot]

    loss = train_positive_pairs(
        epoch.inputs, epoch.contexts, pairs[start:weighted_start], rate, buffers.steps
    )
    epoch.totals[block, LOSS_COLUMN] += loss
    epoch.totals[block, PAIR_COUNT_COLUMN] += weighted_start - start
    _train_with_negatives(
        epoch, noise, pairs[weighted_start:stop], weights[weighted_start:], block, key, rate, buffers
    )
    increment_counter(counters, centre_counter)
    increment_counter(counters, context_counter)
    return True


@compile_inline
def _sort_chunk(epoch: EpochState, source: PairSource, key: int, chunk: int, buffers: WorkerBuffers) -> None:
    """Generate a chunk's pairs, sort them into its slot, and publish the slot."""
    pair_count = fill_pairs(source, epoch.position.epoch, chunk, buffers.retained_positions, buffers.pairs)
    centres = buffers.pairs[0][:pair_count]
    contexts = buffers.pairs[1][:pair_count]
    weights = buffers.negative_weights
    # Buckets use the stream's non-negative counters.
    chunk_key = generate_random_bits(key, -1 - chunk)
    assign_negative_weights(centres, epoch.pairs_per_centre, chunk_key, buffers.run_starts, weights)
    fill_buckets(
        epoch.buckets,
        source,
        chunk,
        epoch.item_locations,
        epoch.pair_participation,
        centres,
        contexts,
        weights,
    )
    increment_counter(epoch.counters, _FIRST_SLOT_COUNTER + chunk % SLOT_COUNT)


@compile_nonallocating_kernel
def run_epoch_worker(
    epoch: EpochState,
    source: PairSource,
    noise: NoiseSampler,
    assigned_blocks: tuple[int, int],
    buffers: WorkerBuffers,
) -> None:
    """Work on an epoch until it is finished or stopped.

    The thread prefers its assigned context blocks, whose rows are in its core's cache. If none is ready, it
    sorts the next chunk. After a long idle period, it trains any block that is ready.

    Args:
        epoch: The tables and the shared state. Written.
        source: Generates the pairs.
        noise: Samples the negatives, with this epoch's key.
        assigned_blocks: Start and stop of this thread's range of context blocks.
        buffers: This thread's scratch memory. Written.
    """
    block_count = epoch.buckets.block_count
    counters = epoch.counters
    idle_count = 0
    eligible_blocks = assigned_blocks
    while not is_stopped(counters):
        made_progress = False
        for block in range(eligible_blocks[0], eligible_blocks[1]):
            made_progress = _try_train_bucket(epoch, source.chunk_count, noise, block, buffers)
            # Starting again from the first block visits the buckets depth first, which reuses cached rows.
            if made_progress:
                break
        if not made_progress:
            next_chunk = read_counter(counters, TICKET_COUNTER)
            finished_chunk_count = source.chunk_count
            for block in range(block_count):
                bucket_count = read_counter(counters, _get_counter_index(epoch, _CONTEXT_FINISHED, block))
                finished_chunk_count = min(finished_chunk_count, bucket_count // block_count)
            if finished_chunk_count == source.chunk_count:
                return
            has_free_slot = next_chunk < min(source.chunk_count, finished_chunk_count + SLOT_COUNT)
            if has_free_slot and claim_task(counters, TICKET_COUNTER, next_chunk):
                _sort_chunk(epoch, source, noise.key, next_chunk, buffers)
                made_progress = True
        idle_count = 0 if made_progress else wait_with_backoff(idle_count)
        eligible_blocks = (0, block_count) if idle_count > _WORK_STEALING_IDLE_COUNT else assigned_blocks
