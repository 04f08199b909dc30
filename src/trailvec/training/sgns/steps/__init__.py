"""SGD steps of SGNS. Every derivative uses the rows from before the step, and repeated ids accumulate.

Negatives are processed in tiles of five, which fill a CPU's registers. Each loop also prefetches some rows of
a later step, one cache line at a time, so that memory latency overlaps the arithmetic.
"""

from trailvec.training.sgns.steps.buffers import PAIRS_PER_GROUP, StepBuffers, allocate_step_buffers
from trailvec.training.sgns.steps.independent_negatives import train_with_independent_negatives
from trailvec.training.sgns.steps.positives import train_positive_pairs
from trailvec.training.sgns.steps.shared_negatives import train_with_shared_negatives

__all__ = [
    "PAIRS_PER_GROUP",
    "StepBuffers",
    "allocate_step_buffers",
    "train_positive_pairs",
    "train_with_independent_negatives",
    "train_with_shared_negatives",
]
