"""The description of an exported table, and the checks that all database drivers share."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trailvec.errors import DataError
from trailvec.pipeline.destinations.ownership import ExportOwner
from trailvec.utils.databases import quote_identifier


@dataclass(frozen=True)
class TableSpec:
    """A table to replace.

    Attributes:
        schema_name: The database schema, or None for the connection's default.
        name: The unquoted table name.
        fields: The exported columns. The first holds the item or user id, and a vector is a fixed-size list.
        owner: The model that the rows belong to.
    """

    schema_name: str | None
    name: str
    fields: pa.Schema
    owner: ExportOwner

    def format_columns(self) -> str:
        """Return the quoted column names, separated by commas."""
        return ", ".join(map(quote_identifier, self.fields.names))

    def format_primary_key(self) -> str:
        """Return the SQL constraint: a list is keyed by id and rank, and a vector by id."""
        key_columns = [self.fields.names[0], *(["rank"] if "rank" in self.fields.names else [])]
        return f"primary key ({', '.join(map(quote_identifier, key_columns))})"

    def check_existing_table(
        self, table: str, column_names: Collection[str], marked_name: str | None
    ) -> None:
        """Raise DataError unless the existing table has every exported column and may be replaced.

        Args:
            table: The table's name for messages.
            column_names: The columns that it has.
            marked_name: The model name in its marker, or None if it has no marker.
        """
        missing_names = [name for name in self.fields.names if name not in column_names]
        if missing_names:
            raise DataError(
                f"The table {table} has other columns than this export, so it was not changed: "
                f"it lacks {', '.join(missing_names)}. Choose another table name."
            )
        self.owner.check_destination(f"The table {table}", marked_name)

    def check_added_columns(
        self, cursor: Any, table: str, column_names: Collection[str], driver: str
    ) -> None:
        """Raise DataError if replacing the rows would erase values in a column that the user added.

        Args:
            cursor: A DB-API cursor.
            table: The quoted table name.
            column_names: The table's columns, without the generated ones, which the database recomputes.
            driver: The database driver, which determines how names are quoted.
        """
        for name in column_names:
            if name in self.fields.names:
                continue
            ((value_count,),) = cursor.execute(
                f"select count({quote_identifier(name, driver)}) from {table}"
            ).fetchall()
            if value_count:
                raise DataError(
                    f"The table {table} has values in the column {name!r}, which an export would erase, so "
                    "it was not changed. Move that column to another table, or choose another table name."
                )
