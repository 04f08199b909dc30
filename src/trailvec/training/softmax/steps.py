"""The kernels of sampled-softmax training.

A batch passes through three phases: copy the negatives, compute the gradients, and update the rows. Each
phase is PARTITION_COUNT tasks that any thread may run, and it starts when the previous phase has finished.

Every example is scored against every negative, but a few negatives hold nearly all of its gradient. The
backward pass therefore takes an importance sample of them, whose expectation is the full gradient.
"""

import math

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.training.kernels import simd
from trailvec.training.kernels.algebra import (
    add_scaled,
    compute_dot_product,
    compute_exp,
    multiply_matrices,
    prefetch_row,
    set_scaled,
)
from trailvec.training.kernels.rng import generate_random_bits, to_bounded_integer
from trailvec.training.kernels.simd import FLOAT_BYTES, LANES, VECTOR_BYTES, Address
from trailvec.training.kernels.workers import (
    FIRST_FREE_COUNTER,
    TICKET_COUNTER,
    claim_task,
    increment_counter,
    is_stopped,
    read_counter,
    wait_with_backoff,
)
from trailvec.training.negative_sampling import KEEP, RESAMPLE, NoiseSampler, sample_negatives
from trailvec.training.softmax.buffers import (
    MASK_BITS,
    PARTITION_COUNT,
    THRESHOLD_OFFSET_COUNT,
    BatchBuffers,
    GradientTerms,
    SoftmaxState,
)
from trailvec.utils.intrinsics import count_trailing_zeros, get_row_address
from trailvec.utils.jit import compile_inline, compile_nonallocating_kernel

_COPY_PHASE, _GRADIENT_PHASE, _UPDATE_PHASE = range(3)
TASKS_PER_BATCH = 3 * PARTITION_COUNT
_FINISHED_COUNTER = FIRST_FREE_COUNTER
"""Counts the finished tasks, and one more for each batch's draw of negatives."""

_MIN_NORM = np.float32(1e-6)
_MAX_LOGIT = 60.0
"""Keeps the sum of the exponentials finite in float32."""
_EXCLUDED_COSINE = np.float32(-np.inf)
_ADAGRAD_EPSILON = np.float32(1e-2)
_MIN_TANGENT_FRACTION = np.float32(1e-6)
"""A smaller fraction of a gradient's squared norm cannot be told from rounding error."""
_PREFETCH_DISTANCE = 3
"""In rows."""


@compile_inline
def _normalize_row(row: Address, row_bytes: int) -> float:
    """Scale a row to unit length, and return its previous norm."""
    norm = max(math.sqrt(compute_dot_product(row, row, row_bytes)), float(_MIN_NORM))
    set_scaled(row, 1 / norm, row, row_bytes)
    return norm


@compile_nonallocating_kernel
def normalize_table(table: FloatArray) -> None:
    """Scale each row of an aligned float32 `table` to unit length, in place."""
    for row in range(len(table)):
        _normalize_row(get_row_address(table, row), table.strides[0])


@compile_inline
def _copy_negatives(table: FloatArray, batch: BatchBuffers, partition: int) -> None:
    """Copy the vectors of the partition's negatives to `negative_rows` and `negative_columns`."""
    row_bytes = table.strides[0]
    negative_count = len(batch.negatives) // PARTITION_COUNT
    start = partition * negative_count
    for index in range(start, start + negative_count):
        later_item = batch.negatives[min(index + _PREFETCH_DISTANCE, len(batch.negatives) - 1)]
        prefetch_row(get_row_address(table, later_item), row_bytes)
        vector = get_row_address(table, max(batch.negatives[index], 0))
        set_scaled(get_row_address(batch.negative_rows, index), 1.0, vector, row_bytes)
    for component in range(table.shape[1]):
        column = batch.negative_columns[component, start:]
        rows = batch.negative_rows[start:]
        for index in range(negative_count):
            column[index] = rows[index, component]


@compile_inline
def _build_queries(
    state: SoftmaxState, batch: BatchBuffers, examples: IntArray, start: int, stop: int
) -> None:
    """Fill `items`, `item_counts`, `query_norms` and the queries for the rows [start, stop) of `examples`."""
    table = state.table
    row_bytes = table.strides[0]
    for example in range(start, stop):
        simd.prefetch(state.tokens.ctypes.data, 4 * examples[example, 0])
        simd.prefetch(state.session_positions.ctypes.data, 2 * examples[example, 0])

    for example in range(start, stop):
        last_position = examples[example, 0]
        item_count = min(state.session_positions[last_position] + 2, batch.items.shape[1])
        batch.item_counts[example] = item_count
        for column in range(item_count):
            item = state.tokens[np.uint64(last_position + 1 - column if column else examples[example, 1])]
            batch.items[example, column] = item
            # The previous example of a run has already loaded the older items.
            if column < 2 or examples[max(example - 1, 0), 0] != last_position - 1:
                prefetch_row(get_row_address(table, item), row_bytes)

    for example in range(start, stop):
        query = get_row_address(batch.sources, example)
        set_scaled(query, 1.0, get_row_address(table, batch.items[example, 1]), row_bytes)
        weight = 1.0
        for column in range(2, batch.item_counts[example]):
            weight *= state.decay
            add_scaled(query, weight, get_row_address(table, batch.items[example, column]), row_bytes)
        batch.query_norms[example] = _normalize_row(query, row_bytes)


@compile_inline
def _exponentiate_logits(
    state: SoftmaxState, batch: BatchBuffers, example: int, target_cosine: float, collision_policy: int
) -> tuple[float, float]:
    """Replace one example's cosines in `batch.logits` with exponentials, relative to that of the target.

    Returns:
        The factor that turns an exponential into a probability, and the target's probability.
    """
    negatives = batch.negatives
    logits = batch.logits[example]
    excluded_item = np.int32(-1 if collision_policy == KEEP else batch.items[example, 0])
    has_exclusions = False
    for index in range(len(negatives)):
        has_exclusions |= (negatives[index] == excluded_item) | (negatives[index] < 0)
    correction = 1.0
    if has_exclusions:
        drawn_count = 0
        collision_count = 0
        for index in range(len(negatives)):
            is_drawn = negatives[index] >= 0
            is_retained = is_drawn & (negatives[index] != excluded_item)
            drawn_count += is_drawn
            collision_count += is_drawn ^ is_retained
            logits[index] = logits[index] if is_retained else _EXCLUDED_COSINE
        # Resampling a collision from the rest of the shared draw raises each other negative by this factor.
        if collision_policy == RESAMPLE:
            correction = drawn_count / max(drawn_count - collision_count, 1)

    address = get_row_address(batch.logits, example)
    sums = simd.broadcast(0.0)
    for offset in range(0, FLOAT_BYTES * len(negatives), VECTOR_BYTES):
        values = simd.subtract(simd.load(address, offset), target_cosine)
        values = simd.multiply(values, state.inverse_temperature)
        values = compute_exp(simd.select_if_greater(values, _MAX_LOGIT, _MAX_LOGIT, values))
        simd.store(address, offset, values)
        sums = simd.add(sums, values)
    target_probability = 1 / (1 + correction * simd.reduce_sum(sums))
    return correction * target_probability, target_probability


@compile_inline
def _append_term(
    terms: GradientTerms, partition: int, term: int, item: int, source_row: int, weight: float
) -> int:
    """Write element `term` of `terms` for the examples' `partition`, and return the next element's index."""
    # Runs of 16 items share a partition, so two threads seldom write one cache line of a per-item array.
    item_partition = np.uint64((item >> 4) % PARTITION_COUNT)
    index = np.uint64(term)
    terms.items[index] = item
    terms.source_rows[index] = source_row
    terms.weights[index] = weight
    terms.previous_terms[index] = terms.last_terms[partition, item_partition]
    terms.last_terms[partition, item_partition] = term
    return term + 1


@compile_inline
def _compute_gradients(
    state: SoftmaxState,
    batch: BatchBuffers,
    examples: IntArray,
    partition: int,
    collision_policy: int,
    key: int,
) -> None:
    """Write the gradient terms of the partition's rows of `examples`, and add its loss to `batch.losses`."""
    batch_size = len(batch.items)
    partition_size = batch_size // PARTITION_COUNT
    start = partition * partition_size
    # The last batch may be incomplete.
    stop = min(start + partition_size, len(examples))
    row_bytes = state.table.strides[0]
    logit_stride = batch.logits.strides[0]
    _build_queries(state, batch, examples, start, stop)
    multiply_matrices(
        (get_row_address(batch.logits, start), logit_stride),
        (get_row_address(batch.sources, start), row_bytes),
        (get_row_address(batch.negative_columns, 0), logit_stride),
        (partition_size, row_bytes // FLOAT_BYTES, FLOAT_BYTES * len(batch.negatives)),
    )

    terms = batch.terms
    term = partition * (len(terms.items) // PARTITION_COUNT)
    for item_partition in range(PARTITION_COUNT):
        terms.last_terms[partition, item_partition] = -1
    loss = 0.0
    for example in range(start, stop):
        query = get_row_address(batch.sources, example)
        gradient = get_row_address(batch.sources, batch_size + example)
        target = batch.items[example, 0]
        target_vector = get_row_address(state.table, target)
        target_cosine = compute_dot_product(query, target_vector, row_bytes)
        probability_factor, target_probability = _exponentiate_logits(
            state, batch, example, target_cosine, collision_policy
        )
        loss -= math.log(target_probability)
        example_weight = state.recency ** (examples[example, 0] / len(state.tokens) - 0.5)
        weight = example_weight * (target_probability - 1)
        set_scaled(gradient, weight, target_vector, row_bytes)
        term = _append_term(terms, partition, term, target, example, weight)

        # A negative below `max_exponential` is selected in proportion to its value, and then counts as that.
        max_exponential = state.max_selection_threshold / probability_factor
        threshold_offset = to_bounded_integer(generate_random_bits(key, example), THRESHOLD_OFFSET_COUNT)
        thresholds = get_row_address(batch.thresholds, threshold_offset)
        exponentials = get_row_address(batch.logits, example)
        for first_index in range(0, len(batch.negatives), MASK_BITS):
            mask = 0
            for bit in range(0, MASK_BITS, LANES):
                offset = FLOAT_BYTES * (first_index + bit)
                scaled_thresholds = simd.multiply(simd.load(thresholds, offset), max_exponential)
                mask |= simd.compare_greater(simd.load(exponentials, offset), scaled_thresholds) << bit
            while mask:
                negative = first_index + count_trailing_zeros(mask)
                index = np.uint64(negative)
                mask &= mask - 1
                exponential = max(batch.logits[example, index], max_exponential)
                weight = example_weight * probability_factor * exponential
                add_scaled(gradient, weight, get_row_address(batch.negative_rows, negative), row_bytes)
                term = _append_term(terms, partition, term, batch.negatives[index], example, weight)

        # Backpropagate through the query's normalization, and then through its decayed sum.
        add_scaled(gradient, -compute_dot_product(gradient, query, row_bytes), query, row_bytes)
        weight = 1 / np.float64(batch.query_norms[example])
        for column in range(1, batch.item_counts[example]):
            item = batch.items[example, column]
            term = _append_term(terms, partition, term, item, batch_size + example, weight)
            weight *= state.decay
    batch.losses[partition] += loss


@compile_inline
def _step_on_sphere(state: SoftmaxState, item: int, gradient: Address, learning_rate: float) -> None:
    """Take an AdaGrad step along the tangent part of `gradient`, renormalize the row, and zero `gradient`."""
    row_bytes = state.table.strides[0]
    vector = get_row_address(state.table, item)
    sums = simd.broadcast((0.0, 0.0, 0.0))
    for offset in range(0, row_bytes, VECTOR_BYTES):
        values, slopes = simd.load((vector, gradient), offset)
        sums = simd.fma((values, values, slopes), (values, slopes, slopes), sums)
    vector_square, product, gradient_square = simd.reduce_sum(sums)
    # The norm is 1 only up to rounding, and a projection that ignored this would amplify the error.
    radial_slope = product / max(vector_square, _MIN_NORM)
    tangent_square = max(gradient_square - radial_slope * product, _MIN_TANGENT_FRACTION * gradient_square)
    state.squared_gradient_sums[item] += tangent_square
    step_size = np.float32(learning_rate) / np.sqrt(state.squared_gradient_sums[item] + _ADAGRAD_EPSILON)
    # The tangent is orthogonal to the vector, which gives the new norm without another pass over the row.
    scale = np.float32(1) / max(np.sqrt(vector_square + step_size * step_size * tangent_square), _MIN_NORM)
    vector_factor = scale * (np.float32(1) + step_size * radial_slope)
    gradient_factor = -scale * step_size
    for offset in range(0, row_bytes, VECTOR_BYTES):
        values, slopes = simd.load((vector, gradient), offset)
        simd.store(vector, offset, simd.fma(slopes, gradient_factor, simd.multiply(values, vector_factor)))
        simd.store(gradient, offset, 0.0)


@compile_inline
def _update_rows(
    state: SoftmaxState,
    batch: BatchBuffers,
    partition: int,
    learning_rate: float,
    slot_items: IntArray,
    gradients: FloatArray,
) -> None:
    """Sum the gradient terms of the partition's items, and take one step for each item."""
    row_bytes = state.table.strides[0]
    terms = batch.terms
    slot_count = 0
    for example_partition in range(PARTITION_COUNT):
        term = terms.last_terms[example_partition, partition]
        while term >= 0:
            index = np.uint32(term)
            item = np.uint32(terms.items[index])
            # An item's first term assigns its slot. This has no branch, since a CPU could not predict it.
            slot = state.gradient_slots[item]
            is_first_term = slot < 0
            slot += is_first_term * (slot_count + 1)
            state.gradient_slots[item] = slot
            slot_items[np.uint64(slot)] = item
            slot_count += is_first_term
            source = get_row_address(batch.sources, terms.source_rows[index])
            add_scaled(get_row_address(gradients, slot), terms.weights[index], source, row_bytes)
            term = terms.previous_terms[index]

    for slot in range(slot_count):
        later_item = slot_items[min(slot + _PREFETCH_DISTANCE, slot_count - 1)]
        prefetch_row(get_row_address(state.table, later_item), row_bytes)
        _step_on_sphere(state, slot_items[slot], get_row_address(gradients, slot), learning_rate)
        state.gradient_slots[slot_items[slot]] = -1


@compile_nonallocating_kernel
def run_softmax_worker(
    state: SoftmaxState,
    batch: BatchBuffers,
    noise: NoiseSampler,
    examples: IntArray,
    learning_rates: tuple[float, float],
    counters: IntArray,
    slot_items: IntArray,
    gradients: FloatArray,
) -> None:
    """Take tasks in order until all `examples` are trained or the threads are stopped.

    Args:
        state: The table and the optimizer's state. Written.
        batch: The shared working memory. Written.
        noise: A sampler with one block.
        examples: int64 [examples, 2]. The event positions of the prefix's last item and of the target.
        learning_rates: The rates at the start and at the end of `examples`, interpolated linearly.
        counters: From `allocate_counters(1)`. Written.
        slot_items: int32 [slots], with a slot for each distinct item of a batch. This thread's. Written.
        gradients: float32 [slots, padded dim], aligned. This thread's. It is zero on entry and on return.
    """
    first_rate, last_rate = learning_rates
    idle_count = 0
    while not is_stopped(counters):
        ticket = read_counter(counters, TICKET_COUNTER)
        batch_index, task = divmod(ticket, TASKS_PER_BATCH)
        phase, partition = divmod(task, PARTITION_COUNT)
        start = batch_index * len(batch.items)
        if start >= len(examples):
            return
        # A batch's first task draws the negatives, and its other tasks wait for that.
        prerequisite_count = batch_index * (TASKS_PER_BATCH + 1) + (task > 0) + phase * PARTITION_COUNT
        # Only a ready task is claimed, or every thread would wait for a claimant that has lost its core.
        is_ready = read_counter(counters, _FINISHED_COUNTER) >= prerequisite_count
        if not (is_ready and claim_task(counters, TICKET_COUNTER, ticket)):
            idle_count = wait_with_backoff(idle_count)
            continue
        idle_count = 0
        if task == 0:
            no_positives = batch.items[:0, 0]
            draw_key = generate_random_bits(noise.key, batch_index)
            # With a literal 0, numba would compile the sampler again.
            sample_negatives(noise, np.int64(0), draw_key, no_positives, batch.draw)  # type: ignore[arg-type]
            increment_counter(counters, _FINISHED_COUNTER)
        if phase == _COPY_PHASE:
            _copy_negatives(state.table, batch, partition)
        elif phase == _GRADIENT_PHASE:
            # The draws of negatives use the stream's non-negative counters.
            key = generate_random_bits(noise.key, -1 - batch_index)
            _compute_gradients(state, batch, examples[start:], partition, noise.collision_policy, key)
        else:
            learning_rate = first_rate + (last_rate - first_rate) * start / len(examples)
            _update_rows(state, batch, partition, learning_rate, slot_items, gradients)
        increment_counter(counters, _FINISHED_COUNTER)
