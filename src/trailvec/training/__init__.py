"""Train a model on sessions: the two tables of vectors, and in `statistics` all else that ranking reads."""

from trailvec.training.model_training import build_count_model, train_model
from trailvec.training.pair_plan import PairPlan, plan_pairs, write_pairs

__all__ = ["PairPlan", "build_count_model", "plan_pairs", "train_model", "write_pairs"]
