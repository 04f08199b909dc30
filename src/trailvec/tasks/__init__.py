"""The recommendation tasks. Each is a subclass of `Task` in its own module; no code branches on its name."""

from collections.abc import Mapping

from trailvec.tasks.base import Task
from trailvec.utils.plugins import import_submodules

DEFAULT_TASK = "similar"

__all__ = ["DEFAULT_TASK", "Task", "get_tasks"]


def get_tasks() -> Mapping[str, Task]:
    """Return every task by its name, sorted by name regardless of the import order."""
    import_submodules(__name__)
    return dict(sorted(Task.by_name.items()))
