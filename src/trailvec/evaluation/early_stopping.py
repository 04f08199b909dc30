"""Stops training once a round of epochs no longer improves the vectors on validation cases."""

from dataclasses import replace

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import FloatArray
from trailvec.evaluation.metrics import compute_lower_bound
from trailvec.evaluation.splits import get_list_types, sample_period_cases
from trailvec.evaluation.validation import ValidationSet
from trailvec.evaluation.vector_scoring import build_default_rankers
from trailvec.model import Model
from trailvec.settings import Settings

MIN_RELATIVE_GAIN = 0.01
"""The relative improvement in one round below which training stops."""
STOPPING_Z_SCORE = 2
"""Standard errors by which the improvement must be below MIN_RELATIVE_GAIN."""
MAX_QUERIES = 4000
"""Validation queries that are ranked after each round."""
CASE_FRACTION = 2
"""The factor on the default number of cases, which in a large catalogue cannot show that a gain is small."""
RANK_DEPTH = 200
"""Slots that are ranked. NDCG@20 can plateau for several rounds and then rise, while deeper ranks improve."""


class EarlyStopping:
    """A callback that takes the model after each round, and returns whether training should stop.

    Args:
        corpus: The sessions, as `order_for_evaluation` returns them.
        settings: The run's settings.
        period: The start and the exclusive end of the validation period.

    Attributes:
        has_stopped: The result of the latest call.
    """

    def __init__(self, corpus: Corpus, settings: Settings, period: tuple[int, int]) -> None:
        self._corpus, self._settings = corpus, settings
        self._list_type, _ = get_list_types(settings)
        enlarged_type = replace(self._list_type, case_fraction=CASE_FRACTION)
        cases = sample_period_cases(corpus, settings, enlarged_type, *period)
        self._cases = cases.take_first_queries(MAX_QUERIES)
        self._previous_gains: FloatArray | None = None
        self.has_stopped = False

    def __call__(self, model: Model) -> bool:
        validation = ValidationSet.from_cases(
            model, self._list_type, self._corpus, self._cases, self._settings.thread_count
        )
        ranker = build_default_rankers(self._settings)[self._list_type.name].vectors
        ranks = np.minimum(validation.rank_targets(ranker, RANK_DEPTH), RANK_DEPTH + 1)
        gains = np.log((RANK_DEPTH + 1) / ranks)
        self.has_stopped = self._previous_gains is not None and has_converged(self._previous_gains, gains)
        self._previous_gains = gains
        return self.has_stopped


def has_converged(previous_gains: FloatArray, gains: FloatArray) -> bool:
    """Return whether the improvement is significantly below MIN_RELATIVE_GAIN. With few cases it is not.

    Args:
        previous_gains: Each case's gain after the previous round, shape (cases,).
        gains: Each case's gain after the latest round, shape (cases,).
    """
    max_improvement = -compute_lower_bound(previous_gains - gains, STOPPING_Z_SCORE)
    return bool(max_improvement < MIN_RELATIVE_GAIN * previous_gains.sum())
