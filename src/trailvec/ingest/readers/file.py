"""Open one local or remote file, and detect its compression and its format."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import pyarrow as pa

from trailvec import sql
from trailvec.errors import DataError, TrailvecError
from trailvec.ingest.readers.remote import raise_read_error


class _Signature(NamedTuple):
    """How a codec or a format is recognized: a regex for the first bytes, and file name suffixes."""

    magic_pattern: bytes
    suffixes: tuple[str, ...]


_CODECS = {
    "gzip": _Signature(rb"\x1f\x8b", (".gz", ".gzip")),
    "zstd": _Signature(rb"\x28\xb5\x2f\xfd", (".zst", ".zstd")),
    "bz2": _Signature(rb"BZh\d1AY", (".bz2",)),
}
# The first match wins, so a workbook precedes the zip archive that it also is.
_FORMATS = {
    "parquet": _Signature(rb"PAR1", (".parquet", ".parq", ".pq")),
    "duckdb": _Signature(rb"(?s).{8}DUCK", (".duckdb", ".ddb")),
    "sqlite": _Signature(rb"SQLite format 3", ()),
    "workbook": _Signature(
        rb"(?s)PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/)", (".xlsx", ".xlsm", ".xls")
    ),
    "zip": _Signature(rb"PK\x03\x04", (".zip",)),
    "json": _Signature(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', (".jsonl", ".ndjson", ".json")),
    "xml": _Signature(rb"(\xef\xbb\xbf)?\s*<(\?xml|rss|feed)\b", (".xml", ".rss", ".atom")),
    "csv": _Signature(rb"", (".csv", ".tsv", ".tab", ".psv")),
}
_CODEC_MAGIC_BYTES = 8
_FORMAT_MAGIC_BYTES = 256
_CORRUPTION_MESSAGE_PATTERN = "compressed (stream|data)|decompress|inflate|thrift|corrupt"
"""Arrow raises OSError both for corrupt data and for transient I/O errors. Only the message differs."""


class CorruptFileError(DataError):
    """A file is truncated or corrupt."""


class FileVersion(NamedTuple):
    """Metadata that changes when a file is written.

    Attributes:
        fingerprint: The file's size and timestamps as text, or an object store's ETag.
        is_checksum: Whether `fingerprint` is an ETag, which identifies the content.
    """

    fingerprint: str
    is_checksum: bool = False


@dataclass(frozen=True)
class LogFile:
    """One file of a log.

    Attributes:
        name: The name to show in messages, without credentials.
        content: The path of a local file, or a function that opens any other file for binary reading.
        partitions: The values of `key=value` directories between the log's root and this file.
        version: The version at the time of listing. None for a stream or an archive member.
    """

    name: str
    content: Path | Callable[[], IO[bytes]]
    partitions: dict[str, str] = field(default_factory=dict)
    version: FileVersion | None = None

    @cached_property
    def format(self) -> str:
        """The format's name, from the file name's suffix or, failing that, from the first bytes."""
        uncompressed_name = PurePosixPath(self.name.lower())
        if _match_suffix(_CODECS, uncompressed_name):
            uncompressed_name = uncompressed_name.with_suffix("")
        if format_name := _match_suffix(_FORMATS, uncompressed_name):
            return format_name
        with self.open() as stream:
            return _match_magic(_FORMATS, stream.read(_FORMAT_MAGIC_BYTES)) or "csv"

    @contextmanager
    def open(self, *, decompress: bool = True) -> Iterator[pa.NativeFile]:
        """Yield a binary stream, and translate the errors of reading it into errors that name the file.

        Args:
            decompress: Whether to decompress a gzip, zstd or bz2 file.

        Raises:
            CorruptFileError: The file is truncated or corrupt.
            DataError: The file cannot be read for another reason.
        """
        content = self.content
        try:
            # Not closed here: Arrow's readers read ahead on background threads, and close it when they end.
            stream = pa.OSFile(str(content)) if isinstance(content, Path) else pa.PythonFile(content(), "r")
            codec = self._detect_codec(stream) if decompress else None
            yield pa.CompressedInputStream(stream, codec) if codec else stream
        except TrailvecError, MemoryError:
            raise
        except Exception as error:  # Each file system library has its own exception types.
            if _is_corruption_error(error):
                raise CorruptFileError(
                    f"{self.name} is truncated or corrupt: {sql.summarize_error(error)}"
                ) from None
            if isinstance(content, Path) and not isinstance(error, OSError | pa.ArrowException):
                raise
            raise_read_error(self.name, error)

    def _detect_codec(self, stream: pa.NativeFile) -> str | None:
        """Return the codec's name, or None for an uncompressed file. Leaves `stream` at its start."""
        magic = stream.read(_CODEC_MAGIC_BYTES)
        stream.seek(0)
        if magic.startswith(b"PAR1"):  # In x.parquet.gzip the pages are compressed, not the file.
            return None
        return _match_magic(_CODECS, magic) or _match_suffix(_CODECS, PurePosixPath(self.name.lower()))


def _is_corruption_error(error: Exception) -> bool:
    if isinstance(error, pa.ArrowInvalid | zipfile.BadZipFile | zlib.error | EOFError):
        return True
    return re.search(_CORRUPTION_MESSAGE_PATTERN, str(error).lower()) is not None


def _match_suffix(signatures: dict[str, _Signature], path: PurePosixPath) -> str | None:
    return next((name for name, signature in signatures.items() if path.suffix in signature.suffixes), None)


def _match_magic(signatures: dict[str, _Signature], magic: bytes) -> str | None:
    matches = (name for name, signature in signatures.items() if re.match(signature.magic_pattern, magic))
    return next(matches, None)
