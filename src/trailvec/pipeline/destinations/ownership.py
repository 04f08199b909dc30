"""The rule that decides whether an existing file or table may be replaced, and the marker of a table."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from trailvec.errors import DataError

MARKER_PATTERN = re.compile(r"\[trailvec model=([^\s\]]+)\]")


@dataclass(frozen=True)
class ExportOwner:
    """The model that an export is written for.

    Attributes:
        model_name: The name with which destinations are marked.
        adopt: Whether to take over a destination that is unmarked or marked for another model.
    """

    model_name: str
    adopt: bool = False

    def check_destination(self, description: str, marked_name: str | None) -> None:
        """Raise DataError unless an existing destination may be replaced.

        Args:
            description: The destination as the message names it, such as "The table items".
            marked_name: The model name in the destination's marker, or None if it has no marker.
        """
        if self.adopt or marked_name == self.model_name:
            return
        if marked_name is None:
            reason = "exists and is not marked as a trailvec export"
        else:
            reason = f"belongs to the model {marked_name!r}"
        raise DataError(
            f"{description} {reason}, so it was not changed. Choose another destination, or take it over "
            f"for the model {self.model_name!r} by running `trailvec export` or `trailvec publish` once "
            "with --adopt."
        )

    def format_marker(self) -> str:
        """Return the text for a table's comment. Percent-encoding keeps it inert inside a SQL comment."""
        return f"[trailvec model={quote(self.model_name, safe='')}]"


def parse_marker(text: str) -> str | None:
    """Return the model name of the marker in text, or None if there is no marker."""
    match = MARKER_PATTERN.search(text)
    return unquote(match[1]) if match else None
