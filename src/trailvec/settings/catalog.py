"""The types of the catalogue's settings."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema
lazy from babel import Locale, UnknownLocaleError

ColumnType = Literal["number", "category", "list", "text", "embedding"]


class InMemoryTable:
    """A pandas, polars or Arrow table as a setting's value. Stored settings hold a placeholder for it.

    Args:
        frame: The table.
    """

    def __init__(self, frame: Any) -> None:
        self.frame = frame

    def __repr__(self) -> str:
        return "(a table in memory)"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        serialization = core_schema.to_string_ser_schema(when_used="json")
        return core_schema.is_instance_schema(cls, serialization=serialization)


def is_table(value: Any) -> bool:
    """Return whether `value` is a data frame, a lazy frame, or has Arrow's stream interface."""
    return any(hasattr(type(value), name) for name in ("__arrow_c_stream__", "collect"))


def _parse_column_types(value: Any) -> Any:
    """Convert text such as "price=number,tags=list" to a dictionary."""
    if not isinstance(value, str):
        return value
    pairs = [entry.rpartition("=") for entry in value.split(",") if entry.strip()]
    if not all(name.strip() for name, _, _ in pairs):
        raise ValueError("give columns with their types, such as price=number,tags=list")
    return {name.strip(): type_name.strip().lower() for name, _, type_name in pairs}


def _validate_locale(name: str) -> str:
    try:
        return name and str(Locale.parse(name.replace("-", "_")))
    except ValueError, UnknownLocaleError:
        raise ValueError("give a locale's name, such as en_US or de_DE") from None


ColumnTypes = Annotated[dict[str, ColumnType], BeforeValidator(_parse_column_types)]
LocaleName = Annotated[str, AfterValidator(_validate_locale)]
