"""A progress bar for numba's compilation, which takes most of the first run after an installation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numba.core import event

from trailvec.utils.progress import show_progress


class _CompilationListener(event.Listener):
    """Shows a bar while a kernel compiles. numba's global lock keeps events of two threads apart."""

    def __init__(self) -> None:
        self._bar = ExitStack()
        self._depth = 0
        self._kernel_count = 0

    def on_start(self, event: Any) -> None:
        self._depth += 1
        if self._depth == 1:  # Deeper events are for the functions that the kernel calls.
            self._kernel_count += 1
            self._bar.enter_context(show_progress(f"Compiling kernel {self._kernel_count}, first run only"))

    def on_end(self, event: Any) -> None:
        self._depth = max(self._depth - 1, 0)  # A compilation may have started before this listener.
        if not self._depth:
            self._bar.close()


@contextmanager
def show_compilation_progress() -> Iterator[None]:
    """Show a bar whenever a kernel is compiled within the block. A cached kernel shows none."""
    with event.install_listener("numba:compile", _CompilationListener()):
        yield
