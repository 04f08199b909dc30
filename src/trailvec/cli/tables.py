"""Plain-text layouts for command output: tables and headed sections."""

from collections.abc import Iterable, Sequence

_HEADING_WIDTH = 10


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return header and rows, which have equal lengths, as left-aligned columns."""
    text_rows = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in text_rows)


def format_section(heading: str, lines: Iterable[str]) -> list[str]:
    """Return the non-empty lines, indented, with heading in the margin of the first."""
    return [
        f"{'' if index else heading:{_HEADING_WIDTH}}{line}" for index, line in enumerate(filter(None, lines))
    ]
