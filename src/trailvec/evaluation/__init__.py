"""Offline evaluation: time splits, metrics and baselines, and the rankers that are fitted on validation."""

from trailvec.evaluation.evaluator import evaluate_models
from trailvec.evaluation.holdout import (
    HoldoutResult,
    fit_holdout_model,
    plan_training_phases,
    run_holdout_evaluation,
)
from trailvec.evaluation.verdict import render_evaluation

__all__ = [
    "HoldoutResult",
    "evaluate_models",
    "fit_holdout_model",
    "plan_training_phases",
    "render_evaluation",
    "run_holdout_evaluation",
]
