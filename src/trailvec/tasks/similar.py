"""The `similar` task, which is the default."""

from trailvec.tasks.base import Task


class SimilarTask(Task):
    """Find the items that occur near each other in ordered sessions."""

    name = "similar"
