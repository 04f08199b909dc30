"""Lets the open models of one process share a stored catalogue and the tables that are derived from it.

A release opens its model in several stages, and tokenizing 200,000 labels takes seconds each time.
"""

from collections.abc import Callable
from weakref import WeakValueDictionary

import pyarrow as pa

from trailvec.ranking.content import ItemContent

_contents: WeakValueDictionary[str, ItemContent] = WeakValueDictionary()
"""By the checksum of the catalogue's file. An entry lasts only while something else refers to it."""


def register_content(checksum: str, content: ItemContent) -> None:
    """Record that the catalogue file with this `checksum` holds the table of `content`."""
    _contents[checksum] = content


def load_content(checksum: str, read_catalog: Callable[[], pa.Table]) -> ItemContent:
    """Return the content of a verified catalogue file.

    Args:
        checksum: The file's SHA-256.
        read_catalog: Reads the file. It is not called if the content is already in memory.
    """
    content = _contents.get(checksum)
    if content is None:
        content = ItemContent.from_catalog(read_catalog())
        register_content(checksum, content)
    return content
