"""Read an XML, RSS or Atom feed as a table with one row for each record. Entities are never expanded."""

import io
from collections import defaultdict
from collections.abc import Iterator
from typing import override
from xml.etree.ElementTree import Element, ParseError

import pyarrow as pa
lazy from defusedxml import DefusedXmlException
lazy from defusedxml.ElementTree import DefusedXMLParser, iterparse

from trailvec.errors import DataError
from trailvec.ingest.readers.batches import LogSource, to_row_batches
from trailvec.ingest.readers.file import LogFile
from trailvec.settings.log import LogSettings

MAX_FEED_BYTES = 512 * 2**20
"""The largest feed, after decompression. Its records are held in memory."""
MAX_FEED_DEPTH = 32
"""The deepest nesting of elements."""
MAX_FEED_COLUMNS = 2000
"""The most distinct fields. Each takes memory in every row."""
_RECORD_NAMES = ("item", "entry", "product", "offer", "shopitem", "article", "record", "row")

type _Record = dict[str, list[str]]
"""The values of each field, in document order."""


def open_xml_feed(file: LogFile, settings: LogSettings) -> list[LogSource]:
    """Return the source of a feed, or no source if it has no record.

    A record is an outermost element with one of _RECORD_NAMES, or else a child of the root. Its attributes
    and descendants are columns, named by their dotted path without namespaces. A repeated one is a list.

    Args:
        file: The feed.
        settings: An `encoding` other than UTF-8 overrides the one that the feed declares.

    Raises:
        DataError: The feed is not well-formed, declares entities or exceeds a limit.
    """
    encoding = None if settings.encoding == "utf-8" else settings.encoding
    with file.open() as stream:
        try:
            records = list(_iter_records(stream, file.name, encoding))
        except DefusedXmlException:
            raise DataError(f"{file.name} declares XML entities, which are unsafe. Remove them.") from None
        except (ParseError, LookupError, ValueError) as error:
            if isinstance(error, DataError | pa.ArrowException):
                raise
            raise DataError(
                f"{file.name} cannot be read as XML: {error}. Fix it there, or check its encoding."
            ) from None
    column_names = dict.fromkeys(name for record in records for name in record)
    if len(column_names) > MAX_FEED_COLUMNS:
        raise DataError(f"{file.name} has over {MAX_FEED_COLUMNS:,} distinct fields. Export fewer.")
    if not column_names:
        return []
    table = pa.table({name: _build_column(records, name) for name in column_names})
    return [LogSource(file.name, table.column_names, lambda: to_row_batches([table]), file.partitions)]


class _LimitedStream(io.RawIOBase):
    """A stream that starts at its first non-blank byte, and raises DataError after MAX_FEED_BYTES."""

    def __init__(self, stream: pa.NativeFile, file_name: str) -> None:
        self._stream = stream
        self._file_name = file_name
        self._byte_count = 0

    @override
    def read(self, size: int = -1, /) -> bytes:
        block: bytes = self._stream.read(size)
        is_first_block = not self._byte_count
        self._byte_count += len(block)
        if self._byte_count > MAX_FEED_BYTES:
            raise DataError(
                f"{self._file_name} is over {MAX_FEED_BYTES >> 20} MiB of XML, which is the limit. "
                "Split it into several files, or export it as CSV."
            )
        return (block.lstrip() or block) if is_first_block else block


def _iter_records(stream: pa.NativeFile, file_name: str, encoding: str | None) -> Iterator[_Record]:
    if encoding:
        stream = pa.transcoding_input_stream(stream, encoding, "utf-8")
    parser = DefusedXMLParser(encoding=encoding and "utf-8")
    ancestors: list[Element] = []
    record_depth = 0
    has_named_records = False
    events: Iterator[tuple[str, Element]] = iterparse(
        _LimitedStream(stream, file_name), ("start", "end"), parser
    )
    for event, element in events:
        if event == "start":
            if not record_depth and _split_tag(element.tag)[1].lower() in _RECORD_NAMES:
                record_depth = len(ancestors)  # The root has depth 0, so it is never a record.
            ancestors.append(element)
            if len(ancestors) > MAX_FEED_DEPTH:
                raise DataError(f"{file_name} nests over {MAX_FEED_DEPTH} elements deep. Flatten it.")
            continue
        ancestors.pop()
        if record_depth and len(ancestors) == record_depth:
            record_depth = 0
            if len(element) or (element.attrib and not element.text):  # Otherwise it is a record's field.
                has_named_records = True
                yield _flatten_record(element)
                element.clear()
        elif not ancestors and not has_named_records:
            yield from map(_flatten_record, element)


def _flatten_record(element: Element) -> _Record:
    """Return a record's fields. An extension such as g:id replaces the feed's own field of that name."""
    record_namespace, _ = _split_tag(element.tag)
    standard_fields: _Record = defaultdict(list)
    extension_fields: _Record = defaultdict(list)
    for key, value in element.attrib.items():
        standard_fields[_split_tag(key)[1]].append(value)
    for child in element:
        fields = standard_fields if _split_tag(child.tag)[0] == record_namespace else extension_fields
        for name, value in _iter_fields(child):
            fields[name].append(value)
    return standard_fields | extension_fields


def _iter_fields(element: Element) -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the text of each non-empty value in `element`."""
    _, name = _split_tag(element.tag)
    if element.text and element.text.strip():
        # <param name="Colour">Red</param> is the field Colour. Child elements within text are markup.
        yield element.get("name", name), "".join(element.itertext()).strip()
        return
    for key, value in element.attrib.items():
        yield f"{name}.{_split_tag(key)[1]}", value
    for child in element:
        for child_name, value in _iter_fields(child):
            # The elements of <tags><tag>...</tag></tags> are the values of tags.
            is_list_element = name.lower() in (f"{child_name}s".lower(), f"{child_name[:-1]}ies".lower())
            yield name if is_list_element else f"{name}.{child_name}", value


def _split_tag(tag: str) -> tuple[str, str]:
    """Return the namespace and the local name of a tag such as "{namespace}name"."""
    namespace, _, name = tag.rpartition("}")
    return namespace, name


def _build_column(records: list[_Record], name: str) -> pa.Array:
    """Return a field's values as text, or as lists of text if any record repeats the field."""
    value_lists = [record.get(name) for record in records]
    if any(values and len(values) > 1 for values in value_lists):
        return pa.array(value_lists, pa.list_(pa.string()))
    return pa.array([values[0] if values else None for values in value_lists], pa.string())
