"""The registry of learners, which compute the named arrays that candidate sources and features read.

To add a learner, put a function with the `register_learner` decorator in any module of this package.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_memory
from trailvec.data.ragged import FloatArray
from trailvec.model import Model
from trailvec.ranking.tables import NamedArrays
from trailvec.settings import Settings
from trailvec.training.memory_estimate import count_concurrent_steps
from trailvec.training.schedule import FULL_TRAINING, TrainingPhase
from trailvec.training.sequences import TrainingSequences
from trailvec.utils.concurrency import map_concurrently
from trailvec.utils.plugins import import_submodules


@dataclass(frozen=True)
class TrainingPeriod:
    """The input of a learner.

    Attributes:
        corpus: All sessions. A learner may read each only up to `corpus.find_session_stops(until)`.
        until: The exclusive end of the period, or None for all events.
        sequences: The period's events with the model's item indices, without the sessions of one event.
        settings: The run's settings.
        previous_model: A model to warm-start from.
        input_vectors: float32 [items, dim]. The vectors just trained, or None in a count model.
        phase: The phase being trained.
    """

    corpus: Corpus
    until: int | None
    sequences: TrainingSequences
    settings: Settings
    previous_model: Model | None = None
    input_vectors: FloatArray | None = None
    phase: TrainingPhase = FULL_TRAINING

    @property
    def item_count(self) -> int:
        """The number of items in the model."""
        return len(self.sequences.counts)


type LearnerFunction = Callable[[TrainingPeriod], NamedArrays]


class _Learner(NamedTuple):
    function: LearnerFunction
    for_all_tasks: bool


_LEARNERS: dict[str, _Learner] = {}


def register_learner(key: str, for_all_tasks: bool = True) -> Callable[[LearnerFunction], LearnerFunction]:
    """Return a decorator that registers a learner. The arrays that it returns are stored with the model.

    Args:
        key: A unique name. Learners may run at the same time.
        for_all_tasks: If False, it runs only for the tasks that list `key` in `Task.extra_learners`.
    """

    def register_function(function: LearnerFunction) -> LearnerFunction:
        _LEARNERS[key] = _Learner(function, for_all_tasks)
        return function

    return register_function


def run_learners(period: TrainingPeriod, extra_keys: Collection[str] = ()) -> NamedArrays:
    """Return the arrays of `period` from the learners for all tasks and those with `extra_keys`."""
    import_submodules(__name__)
    learners = [
        learner for key, learner in sorted(_LEARNERS.items()) if learner.for_all_tasks or key in extra_keys
    ]

    def run_learner(learner: _Learner) -> NamedArrays:
        release_memory()
        return learner.function(period)

    results = map_concurrently(run_learner, learners, count_concurrent_steps(period.corpus, period.settings))
    release_memory()
    return {name: array for arrays in results for name, array in arrays.items()}
