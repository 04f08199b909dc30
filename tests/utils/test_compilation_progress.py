"""A terminal shows compilation beneath the current stage's bar."""

import numba

from trailvec.utils.compilation_progress import show_compilation_progress
from trailvec.utils.progress import show_progress


def test_only_compilation_adds_a_bar_to_the_stages_display(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    callee = numba.njit(lambda value: value + 1)
    kernel = numba.njit(lambda value: callee(value) * 2)

    def run_stage():
        with show_compilation_progress(), show_progress("Training"):
            assert kernel(1) == 4
        return capsys.readouterr().err

    first_output, second_output = run_stage(), run_stage()
    assert "Compiling kernel 1, first run only" in first_output
    assert "kernel 2" not in first_output
    hide_cursor, show_cursor = "\x1b[?25l", "\x1b[?25h"
    assert (first_output.count(hide_cursor), first_output.count(show_cursor)) == (1, 1)
    assert "Training" in second_output
    assert "Compiling" not in second_output
