"""Progress bars on stderr."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from trailvec.utils.terminal import get_unescaped_stderr

_displays: list[Progress] = []
"""The live display, if any. Bars that overlap in time share it, since two would overwrite each other."""
_display_lock = threading.Lock()


@contextmanager
def show_progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar for the block if stderr is a terminal or a notebook.

    Args:
        description: The text beside the bar.
        total: The amount of work, or None if it is unknown.

    Yields:
        A function that advances the bar by the given amount.
    """
    console = Console(file=get_unescaped_stderr())
    if not (console.is_terminal or console.is_jupyter):
        yield lambda amount: None
        return
    with _display_lock:
        progress = _displays[0] if _displays else _start_display(console)
        task = progress.add_task(description, total=total)
    try:
        yield lambda amount: progress.advance(task, amount)
    finally:
        with _display_lock:
            progress.remove_task(task)
            if not progress.tasks:
                _displays.pop().stop()


def _start_display(console: Console) -> Progress:
    progress = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    progress.start()
    _displays.append(progress)
    return progress
