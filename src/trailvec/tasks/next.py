"""The `next` task."""

from trailvec.tasks.base import Task


class NextTask(Task):
    """Predict the item that follows the prefix of a session."""

    name = "next"
    pair_type = "prefix"
    objective = "softmax"
    extra_learners = ("categories", "positions", "window_vectors")
    max_training_cases = 60_000
    defaults = Task.defaults | {
        "negatives": 576,
        "noise_exponent": 0.0,
        "epochs": 5,
        "learning_rate": 0.7,
        "refit": "restart",
    }
