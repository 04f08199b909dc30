"""Incremental updates: their sessions, their epochs and learning rate, and new items' initial vectors."""

from dataclasses import replace

import numpy as np
lazy from scipy.sparse import csr_array

from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import BoolArray, FloatArray, IntArray, RaggedArray
from trailvec.settings import Settings
from trailvec.training.sequences import TrainingSequences

REPLAY_RATIO = 2.0
"""Old sessions sampled for each new one. They keep the other items' vectors from drifting."""
MIN_UPDATE_EVENTS = 20_000
"""The minimum expected number of replayed events."""
# Fractions of a full training's settings that an update uses when almost no event is new.
MIN_EPOCH_FRACTION = 0.25
MIN_RATE_FRACTION = 0.1
MIN_REFIT_RATE_FRACTION = 0.5
FULL_STEP_NEW_FRACTION = 0.1
"""An item takes the whole step of an update if this fraction of its events is new, and less in proportion.
Otherwise the noise of SGD replaces a quarter of a best seller's neighbours, however little is new."""
_DAMPING_BATCH_SIZE = 16_384
"""Rows that are interpolated at once."""
# A new item starts at the mean of the items within this many steps of it, over at most this many events.
_INITIALIZATION_RADIUS = 3
_MAX_INITIALIZATION_EVENTS = 2_000_000


def scale_settings_for_update(settings: Settings, new_fraction: float, is_refit: bool) -> Settings:
    """Return `settings` with fewer epochs and a lower learning rate, both linear in `new_fraction`.

    Args:
        settings: The settings of a full training, which an update equals if every event is new.
        new_fraction: The fraction of the events that the previous model has not seen.
        is_refit: Whether the update refits a holdout model on all events, which takes a higher rate.
    """
    min_rate_fraction = MIN_REFIT_RATE_FRACTION if is_refit else MIN_RATE_FRACTION
    epoch_fraction = MIN_EPOCH_FRACTION + (1 - MIN_EPOCH_FRACTION) * new_fraction
    rate_fraction = min_rate_fraction + (1 - min_rate_fraction) * new_fraction
    return settings.model_copy(
        update={
            "epochs": max(1, round(epoch_fraction * settings.epochs)),
            "learning_rate": rate_fraction * settings.learning_rate,
        }
    )


def sample_update_sessions(
    sequences: TrainingSequences, new_fraction: float, seed: int, is_new_item: BoolArray | None = None
) -> TrainingSequences:
    """Return the recent sessions, those with a new item, and a sample of the rest.

    Args:
        sequences: All sessions. The result keeps their vocabulary and item counts.
        new_fraction: The fraction of the events that the previous model has not seen.
        seed: Seeds the sample.
        is_new_item: bool [items]. The items whose sessions are all included.
    """
    starts = sequences.offsets[:-1]
    stops = sequences.offsets[1:]
    event_count = len(sequences.tokens)
    replay_probability = max(REPLAY_RATIO * new_fraction, MIN_UPDATE_EVENTS / event_count)
    # With the event count in the seed, each update samples different sessions.
    rng = np.random.default_rng([seed, event_count])
    is_selected = rng.random(len(starts)) < replay_probability
    is_selected |= sequences.is_recent
    if is_new_item is not None:
        is_selected |= np.logical_or.reduceat(is_new_item[sequences.tokens], starts)
    selected_events = RaggedArray.from_ranges(starts[is_selected], stops[is_selected])
    positions = selected_events.values
    return replace(
        sequences,
        tokens=sequences.tokens[positions],
        offsets=selected_events.offsets,
        is_recent=sequences.is_recent[is_selected],
        event_type_codes=sequences.take_event_type_codes(positions),
        conversion_positions=np.flatnonzero(np.isin(positions, sequences.conversion_positions)),
    )


def compute_step_fractions(sequences: TrainingSequences) -> FloatArray:
    """Return float32 [items]: the fraction of an update's change that each item's vectors retain.

    Args:
        sequences: All sessions, or a sample that holds all the recent ones.
    """
    recent_tokens = sequences.tokens[sequences.is_recent.repeat(np.diff(sequences.offsets))]
    new_fractions = np.bincount(recent_tokens, minlength=len(sequences.counts)) / sequences.counts
    step_fractions: FloatArray = np.minimum(new_fractions / FULL_STEP_NEW_FRACTION, 1).astype(np.float32)
    return step_fractions


def damp_vector_changes(
    table: FloatArray, previous_table: FloatArray, previous_indices: IntArray, step_fractions: FloatArray
) -> None:
    """Move rows of `table` back towards their previous values, in place.

    Direction and length are interpolated separately, so unit vectors stay unit vectors.

    Args:
        table: The updated vectors, float32 [items, dim].
        previous_table: The previous model's vectors, float32 [previous items, dim].
        previous_indices: [items]. Each item's row in `previous_table`, or -1 for a new item, which is kept.
        step_fractions: [items]. 0 restores the previous row, and 1 keeps the updated one.
    """
    damped_items = np.flatnonzero((previous_indices >= 0) & (step_fractions < 1))
    for start in range(0, len(damped_items), _DAMPING_BATCH_SIZE):
        items = damped_items[start : start + _DAMPING_BATCH_SIZE]
        previous_rows, rows = previous_table[previous_indices[items]], table[items]
        fractions = step_fractions[items, None]
        mixed_rows = (1 - fractions) * previous_rows + fractions * rows
        norms = (1 - fractions) * _compute_norms(previous_rows) + fractions * _compute_norms(rows)
        mixed_norms = np.maximum(_compute_norms(mixed_rows), np.finfo(np.float32).tiny)
        table[items] = mixed_rows * (norms / mixed_norms)
        release_mapped_pages()


def _compute_norms(rows: FloatArray) -> FloatArray:
    norms: FloatArray = np.linalg.vector_norm(rows, axis=1, keepdims=True)
    return norms


def initialize_new_item_vectors(
    sequences: TrainingSequences, previous_indices: IntArray, *tables: FloatArray
) -> tuple[IntArray, list[FloatArray]]:
    """Compute a vector for each new item: the mean over the known items near it in its sessions.

    Args:
        sequences: The sessions.
        previous_indices: [items]. Each item's row in `tables`, or -1 for a new item.
        *tables: The previous model's vectors, each float32 [previous items, dim].

    Returns:
        The indices of the new items that have a known neighbour, and for each table their vectors.
    """
    tokens = sequences.tokens
    offsets = sequences.offsets
    # Each of these arrays has a row for each event of a new item.
    positions = np.flatnonzero((previous_indices < 0)[tokens])[-_MAX_INITIALIZATION_EVENTS:, None]
    sessions = np.searchsorted(offsets, positions, "right") - 1
    windows = positions + np.arange(-_INITIALIZATION_RADIUS, _INITIALIZATION_RADIUS + 1)
    neighbour_rows = previous_indices[tokens.take(windows, mode="clip")]
    is_neighbour = (windows >= offsets[sessions]) & (windows < offsets[sessions + 1]) & (neighbour_rows >= 0)

    centre_items = np.broadcast_to(tokens[positions], windows.shape)[is_neighbour]
    new_items, output_rows, neighbour_counts = np.unique(
        centre_items, return_inverse=True, return_counts=True
    )
    weights = (1 / neighbour_counts[output_rows]).astype(np.float32)
    averaging_matrix = csr_array(
        (weights, (output_rows, neighbour_rows[is_neighbour])), shape=(len(new_items), len(tables[0]))
    )
    return new_items, [averaging_matrix @ np.asarray(table) for table in tables]
