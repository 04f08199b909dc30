"""Keep text from logs and catalogues inert in a terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""C0 and C1 controls other than tab and newline, and the overrides of text direction."""


def escape_control_characters(text: str) -> str:
    """Return text with each control character written as its Python escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class EscapingStream:
    """A text stream that escapes control characters before it writes to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(escape_control_characters(text))
        return len(text)

    def isatty(self) -> bool:
        """Return False, so that libraries write no colour codes, which would be escaped too."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def escape_output() -> Iterator[None]:
    """Escape control characters in all that the block writes to sys.stdout and sys.stderr."""
    with (
        redirect_stdout(cast(TextIO, EscapingStream(sys.stdout))),
        redirect_stderr(cast(TextIO, EscapingStream(sys.stderr))),
    ):
        yield


def get_unescaped_stderr() -> TextIO:
    """Return standard error for a writer, such as a progress bar, that emits its own escape sequences."""
    stream: object = sys.stderr
    return stream.stream if isinstance(stream, EscapingStream) else sys.stderr
