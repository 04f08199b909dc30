"""Decode a text file to UTF-8, for the delimited, JSON and item-list readers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

import pyarrow as pa

from trailvec.errors import DataError
from trailvec.ingest.readers.file import LogFile
from trailvec.settings.log import LogSettings

MAX_ROW_BYTES = 2 * 2**20
"""The block size of the text readers. Arrow cannot parse a row that is longer than a block."""


class EncodingError(DataError):
    """A file is not text in the configured encoding.

    Args:
        file_name: The file's name.
        encoding: The configured encoding.
        flag: The flag that sets it.
    """

    def __init__(self, file_name: str, encoding: str, flag: str = "--encoding") -> None:
        super().__init__(file_name, encoding, flag)
        self.file_name = file_name

    @override
    def __str__(self) -> str:
        file_name, encoding, flag = self.args
        return (
            f"{file_name} is not {encoding} text. Name its encoding, such as {flag} cp1252 or {flag} utf-16."
        )


@contextmanager
def open_text(file: LogFile, settings: LogSettings) -> Iterator[pa.NativeFile]:
    """Yield a file's text as a stream of UTF-8 bytes.

    Args:
        file: The file, which may be compressed.
        settings: Supplies `encoding`.

    Raises:
        DataError: The text is not valid in that encoding, or has a row longer than MAX_ROW_BYTES.
    """
    with file.open() as stream:
        try:
            # Arrow passes "utf-8" through without validating it.
            encoding = "utf-8-sig" if settings.encoding == "utf-8" else settings.encoding
            yield pa.transcoding_input_stream(stream, encoding, "utf-8")
        except UnicodeError:
            raise EncodingError(file.name, settings.encoding) from None
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):  # Arrow has no error code for a row that straddles two blocks.
                raise DataError(
                    f"{file.name} has a row of more than {MAX_ROW_BYTES >> 20} MB, which is the limit. "
                    "Look for a quote that is never closed."
                ) from None
            raise


def read_text_prefix(file: LogFile, settings: LogSettings, byte_count: int) -> str:
    """Return the first `byte_count` UTF-8 bytes of `open_text(file, settings)` as whole characters."""
    with open_text(file, settings) as stream:
        prefix: bytes = stream.read(byte_count)
    return prefix.decode(errors="ignore")
