"""Choose the table of a database that holds the log."""

import re

from trailvec.ingest.readers.batches import AmbiguousInputError
from trailvec.settings.column_names import format_names

_LOG_TABLE_PATTERN = "(?i)event|line|order_?item|interaction|log"
"""Table names to suggest in an error message. They never select a table."""


class AmbiguousTableError(AmbiguousInputError):
    """No single table of a database matches the request.

    Attributes:
        description: The message without its remedy, for callers that select tables in another way.
    """

    description: str


def choose_table(database_name: str, table_names: list[str], requested_name: str | None) -> str:
    """Return the name of the requested table or, if none is requested, of the only table.

    Args:
        database_name: The database, without credentials.
        table_names: All of its tables.
        requested_name: A table's name. Case is ignored unless a name matches exactly.

    Raises:
        AmbiguousTableError: No table matches, or several do.
    """
    if requested_name is not None and requested_name in table_names:
        return requested_name
    matches = [name for name in table_names if not requested_name or name.lower() == requested_name.lower()]
    if len(matches) != 1:
        raise _build_error(database_name, sorted(table_names))
    return matches[0]


def _build_error(database_name: str, table_names: list[str]) -> AmbiguousTableError:
    description = f"{database_name} has the tables {format_names(table_names) or '(none)'}."
    likely_names = [name for name in table_names if re.search(_LOG_TABLE_PATTERN, name)]
    suggested_settings = {"table": likely_names[0]} if likely_names else {}
    error = AmbiguousTableError(f"{description} Name one with --table.", suggested_settings)
    error.description = description
    return error
