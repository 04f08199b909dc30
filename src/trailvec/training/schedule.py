"""The training schedule: phases, and the rounds of epochs in each of which the learning rate decays to zero.

Phases divide the epochs between the holdout model, which is evaluated, and its refit on all events.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import IntArray
from trailvec.settings import Settings
from trailvec.training.incremental import scale_settings_for_update

FIRST_PHASE_EPOCH_FRACTION = 0.6
MIN_EPOCHS_WITHOUT_RANKER = 6
MIN_EVENTS_FOR_TWO_PHASES = 50_000
"""A smaller log is refitted from scratch, which costs it little."""
_MAX_NEW_FRACTION_FOR_UPDATE = 0.3
"""An update trains on entire sessions. If long ones reach far back, it would train on nearly all events."""
_SOFTMAX_REFIT_RATE_FACTOR = 0.6
"""AdaGrad's accumulators restart at zero, so at the full rate the first steps would undo the first phase."""


class EpochPosition(NamedTuple):
    """An epoch's position in the schedule.

    Attributes:
        epoch: Index of the epoch in the training.
        epoch_in_round: Index of the epoch in its round.
        round_length: Number of epochs in its round.
    """

    epoch: int
    epoch_in_round: int
    round_length: int

    @property
    def learning_rate_factor(self) -> float:
        """The fraction of the full learning rate at the start of the epoch."""
        return compute_learning_rate_factor(self, 0.0)


def compute_learning_rate_factor(position: EpochPosition, epoch_fraction: float) -> float:
    """Return the fraction of the full learning rate, which falls linearly from 1 to 0 over a round.

    The SGNS kernel also compiles this function.

    Args:
        position: The current epoch.
        epoch_fraction: The completed fraction of that epoch.
    """
    return 1 - (position.epoch_in_round + epoch_fraction) / position.round_length


def iter_epochs(epoch_count: int, should_stop: Callable[[], bool] | None = None) -> Iterator[EpochPosition]:
    """Yield the epochs of one round or, with `should_stop`, of rounds that each double the epochs so far.

    Args:
        epoch_count: Maximum number of epochs.
        should_stop: Returns whether to stop early. It is called only between rounds, since within a round
            the vectors improve merely because the learning rate decays.
    """
    # The last round has at least a third of the epochs.
    checkpoints = [2**power for power in range(epoch_count.bit_length()) if 3 * 2**power <= 2 * epoch_count]
    # A single checkpoint could never stop training, since it has no earlier one to be compared with.
    if not should_stop or len(checkpoints) < 2:
        checkpoints = []
    for start, stop in pairwise([0, *checkpoints, epoch_count]):
        if start and should_stop and should_stop():
            return
        for epoch in range(start, stop):
            yield EpochPosition(epoch, epoch_in_round=epoch - start, round_length=stop - start)


def limit_epochs(settings: Settings, counts: IntArray, offsets: IntArray, target_pair_count: int) -> int:
    """Return `settings.epochs`, or fewer if they make the median item the centre of too many SGNS pairs.

    The epochs fall with the square of the excess. A sparse log needs its few pairs repeated, while the
    ranker's hit rate on a dense log is the same after four epochs as after seven. The vectors' own hit rate
    is not, so for a model without a ranker they fall only in proportion.

    Args:
        settings: Supplies the task, `radius` and `epochs`.
        counts: [items]. Each item's number of events.
        offsets: [sessions + 1]. Where each session starts.
        target_pair_count: The number of pairs, over all epochs, up to which no epoch is dropped.
    """
    session_lengths = np.diff(offsets)
    window_size = settings.radius * (1 if settings.resolved_task.is_ordered else 2)
    pairs_per_event = np.average(np.minimum(session_lengths - 1, window_size), weights=session_lengths)
    # The median, because a few popular items have most of the pairs and need them least.
    pairs_per_epoch = float(np.median(counts) * pairs_per_event)
    excess = max(settings.epochs * pairs_per_epoch / target_pair_count, 1)
    if settings.evaluate:
        epochs = max(round(settings.epochs / excess**2), settings.resolved_task.min_epochs)
    else:
        epochs = max(round(settings.epochs / excess), MIN_EPOCHS_WITHOUT_RANKER)
    return min(settings.epochs, epochs)


class TrainingPhase(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """One call of the trainer: its events and its part of the epochs. Times are on the corpus's time axis.

    Attributes:
        until: Only events before this time are used. None means all events.
        part: Whether the phase trains "all" the epochs, the "first" of them, or the "rest".
        since: For an update, or a refit by update: when the events begin that the previous model lacks.
        new_fraction: Those events' fraction of all events.
        max_epochs: The epochs after which validation stopped the holdout model. Its refit trains no more.
    """

    until: int | None = None
    part: Literal["all", "first", "rest"] = "all"
    since: int | None = None
    new_fraction: Annotated[float | None, Field(alias="new_share")] = None
    max_epochs: Annotated[int | None, Field(alias="most_epochs")] = None

    @property
    def is_update(self) -> bool:
        """Whether the phase trains a released model further on a later log, as opposed to a refit."""
        return self.new_fraction is not None and self.part == "all"

    def derive_vector_settings(self, settings: Settings) -> Settings:
        """Return `derive_settings(settings)` limited to `max_epochs`, for the model's two main tables."""
        phase_settings = self.derive_settings(settings)
        epochs = min(phase_settings.epochs, self.max_epochs or phase_settings.epochs)
        return phase_settings.model_copy(update={"epochs": epochs})

    def derive_settings(self, settings: Settings) -> Settings:
        """Return the run's `settings` with this phase's epochs, learning rate and seed."""
        if self.new_fraction is not None:
            return scale_settings_for_update(settings, self.new_fraction, is_refit=self.part == "rest")
        if self.part == "all":
            return settings
        first_epochs = max(1, min(round(FIRST_PHASE_EPOCH_FRACTION * settings.epochs), settings.epochs - 1))
        if self.part == "first":
            return settings.model_copy(update={"epochs": first_epochs})
        rate_factor = _SOFTMAX_REFIT_RATE_FACTOR if settings.resolved_task.objective == "softmax" else 1
        return settings.model_copy(
            update={
                "epochs": settings.epochs - first_epochs,
                "seed": settings.seed ^ 1,
                "learning_rate": settings.learning_rate * rate_factor,
            }
        )


FULL_TRAINING = TrainingPhase()


def cap_epochs(phases: tuple[TrainingPhase, ...], max_epochs: int | None) -> tuple[TrainingPhase, ...]:
    """Return copies of `phases` with the given `max_epochs`."""
    return tuple(phase.model_copy(update={"max_epochs": max_epochs}) for phase in phases)


def plan_phases(corpus: Corpus, settings: Settings, validation_start: int) -> tuple[TrainingPhase, ...]:
    """Return the one or two phases that train the final model. The first of two gives the holdout model.

    Args:
        corpus: The sessions, in evaluation order.
        settings: The run's settings.
        validation_start: The time at which the validation period begins.
    """
    event_count = len(corpus.tokens)
    if (
        not settings.evaluate
        or settings.refit == "restart"
        or settings.warm_start
        or settings.epochs < 2
        or event_count < MIN_EVENTS_FOR_TWO_PHASES
    ):
        return (FULL_TRAINING,)
    session_stops = corpus.find_session_stops(validation_start)
    # Where the times are only a few dates, the period before validation may be nearly empty.
    if np.sum(session_stops - corpus.offsets[:-1]) <= event_count / 3:
        return (FULL_TRAINING,)

    first_phase = TrainingPhase(until=validation_start, part="first")
    has_new_events = session_stops < corpus.offsets[1:]
    new_fraction = float(np.diff(corpus.offsets)[has_new_events].sum()) / event_count
    if (
        settings.refit == "update"
        and new_fraction < _MAX_NEW_FRACTION_FOR_UPDATE
        and settings.resolved_task.query_type != "history"
    ):
        return first_phase, TrainingPhase(part="rest", since=validation_start, new_fraction=new_fraction)
    return first_phase, TrainingPhase(part="rest")
