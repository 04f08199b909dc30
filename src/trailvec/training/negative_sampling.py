"""Sample negatives from the noise distribution, split into blocks of items so that threads share no row."""

from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray, compute_offsets
from trailvec.settings import Settings
from trailvec.training.kernels import simd
from trailvec.training.kernels.rng import derive_key, generate_random_bits, to_bounded_integer, to_unit_float
from trailvec.utils.jit import compile_inline, compile_nonallocating_kernel

KEEP, SKIP, RESAMPLE = range(3)
COLLISION_POLICY_CODES = frozendict(keep=KEEP, skip=SKIP, resample=RESAMPLE)
SKIPPED_NEGATIVE = -1
PARTITION_TOLERANCE = 0.005
"""The maximum relative change that partitioning may cause in any item's probability of being drawn."""
_MAX_RESAMPLE_ATTEMPTS = 200
_BALANCING_ATTEMPTS_PER_ITEM = 8
_MIN_FALLBACK_BLOCK_COUNT = 8
"""A block count that cannot be balanced is halved down to this, and below it becomes 1."""
_PROBABILITY_SCALE = 1 << 30
"""The fixed-point value of probability 1 in the alias table."""


class NoiseSampler(NamedTuple):
    """A partition of the items into blocks, with an alias table for each block.

    An item's position is its index in block order, and is also its row in the SGNS tables during training.

    Attributes:
        item_blocks: uint8 [items]. Each item's block.
        item_positions: int32 [items]. Each item's position. With one block, it is the item's index.
        block_offsets: int64 [blocks + 1]. Block b has the positions block_offsets[b]:block_offsets[b + 1].
        alias_table: int64 [items]. For each position, its alias << 32 | the probability that it is drawn
            rather than its alias, in units of 2 ** -30.
        collision_policy: KEEP, SKIP or RESAMPLE, for a negative that equals the positive context.
        repeat_policy: The same, for a negative that occurs earlier in its draw.
        key: Key of the random stream of draws.
    """

    item_blocks: IntArray
    item_positions: IntArray
    block_offsets: IntArray
    alias_table: IntArray
    collision_policy: int
    repeat_policy: int
    key: int


def compute_noise_distribution(counts: IntArray, exponent: float) -> FloatArray:
    """Return float64 probabilities proportional to `counts ** exponent`, for positive `counts`."""
    # Relative to the most probable item, no finite exponent can overflow.
    reference_count = counts.max() if exponent > 0 else counts.min()
    probabilities: FloatArray = (counts / reference_count) ** exponent
    probabilities /= probabilities.sum()
    return probabilities


def build_noise_sampler(
    noise_distribution: FloatArray,
    context_distribution: FloatArray,
    max_block_count: int,
    settings: Settings,
    epoch: int,
    pinned_count: int = 0,
) -> NoiseSampler:
    """Return a sampler whose blocks each hold the same fraction of the noise as of the contexts.

    A pair draws its negatives from its context's block, so equal fractions give `noise_distribution` overall.

    Args:
        noise_distribution: float64 [items]. Each item's probability of being a negative.
        context_distribution: float64 [items]. Each item's fraction of the contexts.
        max_block_count: A power of two. There are fewer blocks if no balanced partition is found.
        settings: Supplies `seed`, `collisions` and `repeated_negatives`.
        epoch: Each epoch gives a different partition and stream of draws.
        pinned_count: Balancing does not move this many first items, so each run of `max_block_count` of them
            stays spread over all blocks.
    """
    item_count = len(noise_distribution)
    key = derive_key(settings.seed, "noise", epoch)
    item_blocks = np.zeros(item_count, np.uint8)
    block_count = max_block_count
    while block_count > 1:
        scratch = np.zeros((3, block_count))
        if _partition_items(
            noise_distribution, context_distribution, key, pinned_count, item_blocks, scratch
        ):
            break
        item_blocks[:] = 0
        block_count = block_count // 2 if block_count > _MIN_FALLBACK_BLOCK_COUNT else 1

    block_offsets = compute_offsets(np.bincount(item_blocks, minlength=block_count))
    items_in_block_order = np.argsort(item_blocks, kind="stable")
    item_positions = np.empty(item_count, np.int32)
    item_positions[items_in_block_order] = np.arange(item_count)
    alias_table = np.empty(item_count, np.int64)
    _fill_alias_table(noise_distribution[items_in_block_order], block_offsets, alias_table)
    return NoiseSampler(
        item_blocks=item_blocks,
        item_positions=item_positions,
        block_offsets=block_offsets,
        alias_table=alias_table,
        collision_policy=COLLISION_POLICY_CODES[settings.collisions],
        repeat_policy=COLLISION_POLICY_CODES[settings.repeated_negatives],
        key=derive_key(settings.seed, "draws", epoch),
    )


@compile_inline
def _sample_uniform_position(noise: NoiseSampler, block: int, bits: int) -> int:
    start = noise.block_offsets[np.uint64(block)]
    stop = noise.block_offsets[np.uint64(block + 1)]
    position: int = start + to_bounded_integer(bits, stop - start)
    return position


@compile_inline
def _sample_position(noise: NoiseSampler, block: int, bits: int) -> int:
    """Return a position in `block`, drawn from the noise distribution by the alias method."""
    position = _sample_uniform_position(noise, block, bits)
    entry = noise.alias_table[np.uint64(position)]
    # All ones where the position itself is drawn. A branch here would wait for each cache miss in turn.
    keep_mask = ((bits & (_PROBABILITY_SCALE - 1)) - (entry & 0xFFFFFFFF)) >> 63
    drawn_position: int = position & keep_mask | entry >> 32 & ~keep_mask
    return drawn_position


@compile_inline
def _choose_policy(noise: NoiseSampler, draw: IntArray, index: int, positive: int) -> int:
    """Return the policy that applies to `draw[index]`: KEEP unless it is a collision or a repeat."""
    if draw[index] == positive and noise.collision_policy != KEEP:
        return noise.collision_policy
    if noise.repeat_policy != KEEP:
        for earlier_index in range(index):
            if draw[earlier_index] == draw[index]:
                return noise.repeat_policy
    return KEEP


@compile_nonallocating_kernel
def sample_negatives(
    noise: NoiseSampler, block: int, key: int, positives: IntArray, negatives: IntArray
) -> None:
    """Fill each row of `negatives` with one draw, and apply the collision and repeat policies.

    Args:
        noise: The sampler.
        block: The block to draw from.
        key: Key of the random stream.
        positives: int32 [draws]. The position of each draw's positive context. Empty if pairs share draws.
        negatives: int32 [draws, negatives]. Written: positions, or SKIPPED_NEGATIVE.
    """
    negative_count = negatives.shape[1]
    for counter in range(negatives.size):
        position = _sample_uniform_position(noise, block, generate_random_bits(key, counter))
        simd.prefetch(noise.alias_table.ctypes.data, 8 * position)
    for row in range(len(negatives)):
        for index in range(negative_count):
            bits = generate_random_bits(key, row * negative_count + index)
            negatives[row, index] = _sample_position(noise, block, bits)
    if noise.repeat_policy == KEEP and (noise.collision_policy == KEEP or not len(positives)):
        return

    for row in range(len(negatives)):
        draw = negatives[row]
        positive = positives[row] if len(positives) else SKIPPED_NEGATIVE
        for index in range(negative_count):
            policy = _choose_policy(noise, draw, index, positive)
            attempt = 0
            while policy == RESAMPLE and attempt < _MAX_RESAMPLE_ATTEMPTS:
                attempt += 1
                resample_key = generate_random_bits(key, row * negative_count + index)
                draw[index] = _sample_position(noise, block, generate_random_bits(resample_key, attempt))
                policy = _choose_policy(noise, draw, index, positive)
            if policy != KEEP:
                draw[index] = SKIPPED_NEGATIVE


@compile_nonallocating_kernel
def _partition_items(
    noise_distribution: FloatArray,
    context_distribution: FloatArray,
    key: int,
    pinned_count: int,
    item_blocks: IntArray,
    scratch: FloatArray,
) -> bool:
    """Assign the items to blocks. Return whether every block is balanced within PARTITION_TOLERANCE.

    Args:
        noise_distribution: float64 [items].
        context_distribution: float64 [items].
        key: Key of the random stream.
        pinned_count: Balancing does not move this many first items.
        item_blocks: uint8 [items]. Written: each item's block.
        scratch: float64 [3, blocks] of zeros. Written.
    """
    noise_masses = scratch[0]
    imbalances = scratch[1]  # Each block's context mass minus its noise mass.
    block_order = scratch[2]
    block_count = len(block_order)
    item_count = len(noise_distribution)
    for block in range(block_count):
        block_order[block] = block

    # Spread each run of items of similar frequency over all blocks, by an incremental Fisher-Yates shuffle.
    for item in range(item_count):
        index = item % block_count
        swap_index = index + to_bounded_integer(generate_random_bits(key, item), block_count - index)
        block_order[index], block_order[swap_index] = block_order[swap_index], block_order[index]
        block = int(block_order[index])
        item_blocks[item] = block
        noise_masses[block] += noise_distribution[item]
        imbalances[block] += context_distribution[item] - noise_distribution[item]

    # Move random items wherever that reduces the sum of squared imbalances.
    for attempt in range(_BALANCING_ATTEMPTS_PER_ITEM * item_count):
        max_violation = 0.0
        lowest_block = 0
        highest_block = 0
        for block in range(block_count):
            violation = abs(imbalances[block]) - PARTITION_TOLERANCE * noise_masses[block]
            max_violation = max(max_violation, violation)
            lowest_block = block if imbalances[block] < imbalances[lowest_block] else lowest_block
            highest_block = block if imbalances[block] > imbalances[highest_block] else highest_block
        if max_violation == 0:
            return True
        item = int(to_unit_float(generate_random_bits(key, item_count + attempt)) * item_count)
        excess = context_distribution[item] - noise_distribution[item]
        source = item_blocks[item]
        target = lowest_block if excess > 0 else highest_block
        if item >= pinned_count and excess * (imbalances[source] - imbalances[target]) > excess * excess:
            item_blocks[item] = target
            imbalances[source] -= excess
            imbalances[target] += excess
            noise_masses[source] -= noise_distribution[item]
            noise_masses[target] += noise_distribution[item]
    return False


@compile_nonallocating_kernel
def _fill_alias_table(weights: FloatArray, block_offsets: IntArray, alias_table: IntArray) -> None:
    """Build each block's table for Walker's alias method, in one sweep over its positions.

    Args:
        weights: float64 [items]. The noise probabilities by position. Overwritten.
        block_offsets: int64 [blocks + 1].
        alias_table: int64 [items]. Written: see `NoiseSampler.alias_table`.
    """
    for block in range(len(block_offsets) - 1):
        start = block_offsets[block]
        stop = block_offsets[block + 1]
        block_mass = 0.0
        for position in range(start, stop):
            block_mass += weights[position]
        for position in range(start, stop):
            weights[position] = weights[position] / block_mass * (stop - start)
            alias_table[position] = position << 32 | _PROBABILITY_SCALE
        # The mean weight is now 1. A position below 1 takes the remainder from a donor, which is its alias.
        donor = start
        for position in range(start, stop):
            recipient = position
            while weights[recipient] < 1:
                while donor < stop and weights[donor] < 1:
                    donor += 1
                if donor == stop:
                    break
                alias_table[recipient] = donor << 32 | max(0, int(weights[recipient] * _PROBABILITY_SCALE))
                weights[donor] -= 1 - weights[recipient]
                # A donor that falls below 1 behind the sweep must be filled at once.
                if donor > position:
                    break
                recipient = donor
