"""Removal of row values and SQL from an error message that is stored or sent to a webhook.

Any part of a message may come from a log row or from the user's SQL, so only text of a known origin is kept:
trailvec's own literals, the operating system's error texts, counts, and the log's column names.
"""

import errno
import os
import re
import sys
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

_MIN_PHRASE_LENGTH = 6
"""Characters. A shorter literal could match part of a user's value by coincidence."""
_MAX_MESSAGE_LENGTH = 2000
_MAX_COLUMN_COUNT = 200
"""A table with more columns is likely keyed by users or items."""
_OWN_TERM = re.compile(r"(--)?[a-z]+([_-][a-z]+)*")
"""The form of a setting, flag or role in trailvec's source."""
_COLUMN_NAME = re.compile(r"[^\W\d]+([ .:-][^\W\d]+)*")
"""Names with a digit or an @ are excluded, because a first row of ids may have been read as the header."""
_COUNT = re.compile(
    r"(?<![^\s(])(?:\d[\d,.]*(?: of \d[\d,]*)? (?:rows|events|sessions|items|files|columns|cases|[KMG]i?B)\b"
    r"|\d{1,3}(?:\.\d+)?%(?!\w))"
)
_PUNCTUATION = " ,.:;()'\""

_column_names: set[str] = set()


def register_column_names(names: Collection[str]) -> None:
    """Let later messages keep the column `names` of a log that this process reads."""
    if len(names) <= _MAX_COLUMN_COUNT:
        _column_names.update(filter(_COLUMN_NAME.fullmatch, names))


def redact_error_message(error: BaseException) -> str:
    """Return the error's type and message, with an ellipsis for each span of unknown origin."""
    message = str(error)[:_MAX_MESSAGE_LENGTH]
    is_kept = [False] * len(message)
    for start, stop in _find_storable_spans(message):
        is_kept[start:stop] = [True] * (stop - start)
    if not any(is_kept):
        return type(error).__name__
    masked = "".join(
        character if keep or character in _PUNCTUATION else "\0"
        for character, keep in zip(message, is_kept, strict=True)
    )
    # Punctuation within a value is dropped with it.
    redacted = re.sub(f"\0(?:[\0{_PUNCTUATION}]*\0)?", "…", masked)
    return f"{type(error).__name__}: {redacted}"


def _find_storable_spans(message: str) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each span of `message` whose origin is known. Spans may overlap."""
    known_texts = {*_iter_source_literals(), *map(os.strerror, errno.errorcode), *_column_names}
    for text in filter(message.__contains__, known_texts):
        if " " in text and len(text) >= _MIN_PHRASE_LENGTH:
            pattern = re.escape(text)
        elif text in _column_names or _OWN_TERM.fullmatch(text):
            # Only a whole word is kept, and not a part of an id or an address.
            pattern = rf"""(?<![^\s('"]){re.escape(text)}(?=[.,:;)'"]*(?:\s|$))"""
        else:
            continue
        yield from (match.span() for match in re.finditer(pattern, message))
    yield from (match.span() for match in _COUNT.finditer(message))


def _iter_source_literals() -> Iterator[str]:
    """Yield the string literals of every imported trailvec module."""
    modules: dict[str, Any] = sys.modules.copy()
    for name, module in modules.items():
        if name.startswith("trailvec."):
            yield from _iter_code_literals(module.__spec__.loader.get_code(name))


def _iter_code_literals(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_literals(constant)
        elif isinstance(constant, str):
            yield constant
