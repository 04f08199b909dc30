"""The interface that the SGNS and softmax trainers share."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from trailvec.data.ragged import BoolArray, FloatArray, IntArray
from trailvec.settings import Settings
from trailvec.training.schedule import EpochPosition
from trailvec.utils.resources import get_cpu_count

type ProgressCallback = Callable[[float], None]
"""Called with the fraction of an epoch that was completed since its previous call."""


def count_workers(settings: Settings, max_count: int) -> int:
    """Return the number of threads for an epoch that can use at most `max_count`.

    Workers wait for each other's tasks. With more of them than cores, a descheduled one stalls the rest.
    """
    return min(settings.thread_count, get_cpu_count(), max_count)


class EpochResult(NamedTuple):
    """The outcome of one epoch.

    Attributes:
        position: The epoch's position in the schedule.
        total_loss: The loss, summed over the pairs.
        pair_count: Number of pairs trained.
    """

    position: EpochPosition
    total_loss: float
    pair_count: int


class Trainer(Protocol):
    """Trains item vectors. The caller may read and modify the tables before and between epochs.

    Attributes:
        inputs: The aligned input table, float32 [rows, padded dim].
        contexts: The aligned context table. It is the same object as `inputs` if the two are tied.
        pair_participation: bool [2, rows]. Which items have been a centre, and which a context.
    """

    inputs: FloatArray
    contexts: FloatArray
    pair_participation: BoolArray

    @property
    def item_positions(self) -> IntArray:
        """Each item's row in the tables, until `run_epochs` is exhausted."""

    def run_epochs(
        self, schedule: Iterable[EpochPosition], report_progress: ProgressCallback
    ) -> Iterator[EpochResult]:
        """Train one epoch at a time and yield its result.

        Once the iterator is exhausted, the tables and `pair_participation` are indexed by item.

        Args:
            schedule: The epochs to train. Each is requested only after the previous one has finished.
            report_progress: Called several times during each epoch.
        """

    def has_diverged(self, mean_loss: float) -> bool:
        """Return whether an epoch's `mean_loss` per pair shows that training has diverged."""

    def describe_sampling(self) -> dict[str, object]:
        """Return the effective sampling process after training, as JSON values for the model's metadata."""
