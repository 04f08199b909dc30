"""Hyperparameter search on the validation period, with Optuna. The test period is never read."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import FloatArray
from trailvec.errors import DataError, TrainingError
from trailvec.evaluation.holdout import InsufficientDataError, score_deployed_lists
from trailvec.evaluation.metrics import compute_lower_bound
from trailvec.settings import Settings
from trailvec.training.memory_estimate import MemoryLimitError

SEARCH_SPACE: dict[str, BaseDistribution] = {
    "noise_exponent": FloatDistribution(-1.0, 1.0, step=0.05),
    "subsample": CategoricalDistribution([0.0, 1e-2, 1e-3, 1e-4, 1e-5]),
    "radius": IntDistribution(1, 30, log=True),
    "learning_rate": FloatDistribution(0.01, 0.8, log=True),
    "epochs": IntDistribution(3, 60, log=True),
    "dim": CategoricalDistribution([16, 32, 64, 128, 256]),
}
PREVIEW_EPOCH_DIVISOR = 4
"""A trial first runs its epochs divided by this, and is pruned unless that preview beats the median."""
MIN_GAIN_Z_SCORE = 2
"""Standard errors by which a trial must beat trial 0, since the best of many trials always wins by noise."""
SAMPLER_STARTUP_TRIALS, PRUNER_STARTUP_TRIALS = 6, 3
"""Trials before the sampler stops drawing at random, and before any trial is pruned."""

TrialRunner = Callable[[list[Settings]], list[FloatArray]]
"""Returns the result of `evaluate_settings` for each of a batch of settings."""


@dataclass(frozen=True)
class TuningTrial:
    """The outcome of one trial.

    Attributes:
        number: The trial's number. Trial 0 has the supplied settings.
        params: Its value of each setting in SEARCH_SPACE.
        value: The validation NDCG@20 of its deployed recommendations. For a pruned trial, of its preview.
        pruned: Whether it stopped after its preview.
    """

    number: int
    params: dict[str, float]
    value: float
    pruned: bool


def evaluate_settings(corpus: Corpus, settings: Settings) -> FloatArray:
    """Return `score_deployed_lists`, or a single 0 for `settings` that diverge or do not fit in memory."""
    try:
        return score_deployed_lists(corpus, settings)
    except InsufficientDataError, TrainingError, MemoryLimitError:
        return np.zeros(1)


def tune_settings(
    corpus: Corpus,
    settings: Settings,
    budget_seconds: float,
    on_trial: Callable[[TuningTrial], None],
    parallel_trials: int = 1,
    run_trials: TrialRunner | None = None,
    fixed_names: Collection[str] | None = None,
) -> Settings:
    """Return the best settings that are significantly better than `settings`, or else `settings`.

    Args:
        corpus: All sessions.
        settings: The settings of trial 0, which the other trials modify.
        budget_seconds: The time after which no trial starts.
        on_trial: Called with the outcome of each trial.
        parallel_trials: The number of trials in each batch.
        run_trials: Scores a batch. By default, its trials run in this process, one after another.
        fixed_names: The settings that are not searched, unless that would leave none. By default, those that
            were set explicitly.

    Raises:
        DataError: If `corpus` is too small to split.
    """
    deadline = time.monotonic() + budget_seconds
    run_trials = run_trials or partial(_run_trials_in_process, corpus)
    fixed_names = settings.model_fields_set if fixed_names is None else fixed_names
    space = {name: values for name, values in SEARCH_SPACE.items() if name not in fixed_names} or SEARCH_SPACE
    try:
        baseline_scores = score_deployed_lists(corpus, settings)
    except InsufficientDataError as error:
        raise DataError(f"There is nothing to tune on: {error}. Use a longer log.") from None
    best_value = float(baseline_scores.sum())
    best_settings = settings.with_changes(**_get_searched_values(settings))
    on_trial(TuningTrial(0, _get_searched_values(best_settings), best_value, pruned=False))
    study = _create_study(settings, space, best_value)
    while time.monotonic() < deadline:
        trials = [study.ask(space) for _ in range(parallel_trials)]
        trial_settings = {trial: settings.with_changes(**_round_params(trial)) for trial in trials}
        preview_values, continued_trials = _run_previews(trial_settings, run_trials, deadline)
        full_scores = run_trials([trial_settings[trial] for trial in continued_trials])
        scores = dict(zip(continued_trials, full_scores, strict=True))
        for trial in trials:
            params = _get_searched_values(trial_settings[trial])
            if trial not in scores:
                study.tell(trial, None, TrialState.PRUNED)
                on_trial(TuningTrial(trial.number, params, preview_values[trial], pruned=True))
                continue
            value = float(scores[trial].sum())
            study.tell(trial, value, TrialState.COMPLETE)
            on_trial(TuningTrial(trial.number, params, value, pruned=False))
            min_gain = compute_lower_bound(scores[trial] - baseline_scores, MIN_GAIN_Z_SCORE)
            if value > best_value and min_gain > 0:
                best_settings, best_value = settings.with_changes(**params), value
    return best_settings


def _round_params(trial: optuna.Trial) -> dict[str, float]:
    """Return the trial's values to three significant digits, so that 0.1 is not 0.10000000000000009."""
    return {name: type(value)(f"{value:.3g}") for name, value in trial.params.items()}


def _get_searched_values(settings: Settings) -> dict[str, float]:
    return settings.model_dump(include=set(SEARCH_SPACE))


def _run_trials_in_process(corpus: Corpus, batch: list[Settings]) -> list[FloatArray]:
    return [evaluate_settings(corpus, settings) for settings in batch]


def _create_study(settings: Settings, space: dict[str, BaseDistribution], first_value: float) -> optuna.Study:
    """Return a seeded study whose trial 0 has `settings` and `first_value`."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(
            seed=settings.seed % 2**32, n_startup_trials=SAMPLER_STARTUP_TRIALS
        ),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=PRUNER_STARTUP_TRIALS),
    )
    try:
        params = settings.model_dump(include=set(space))
        first_trial = optuna.trial.create_trial(params=params, distributions=space, value=first_value)
    except ValueError:  # The supplied settings lie outside the search space.
        first_trial = optuna.trial.create_trial(value=first_value)
    study.add_trial(first_trial)
    return study


def _run_previews(
    trial_settings: dict[optuna.Trial, Settings], run_trials: TrialRunner, deadline: float
) -> tuple[dict[optuna.Trial, float], list[optuna.Trial]]:
    """Return each trial's value after fewer epochs, and the trials that are promising and can end in time."""
    start_time = time.monotonic()
    preview_settings = [
        settings.with_changes(epochs=max(1, settings.epochs // PREVIEW_EPOCH_DIVISOR))
        for settings in trial_settings.values()
    ]
    preview_scores = zip(trial_settings, run_trials(preview_settings), strict=True)
    values = {trial: float(scores.sum()) for trial, scores in preview_scores}
    expected_end_time = start_time + (1 + PREVIEW_EPOCH_DIVISOR) * (time.monotonic() - start_time)
    for trial, value in values.items():
        trial.report(value, step=0)
    if expected_end_time >= deadline:
        return values, []
    return values, [trial for trial in trial_settings if not trial.should_prune()]
