"""Settings for ranking with a trained model: its catalogue, stored rules and search index."""

import os
from datetime import timedelta
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from trailvec.data.id_map import normalize_ids
from trailvec.errors import DataError
from trailvec.settings.base import SettingsGroup
from trailvec.settings.catalog import ColumnTypes, InMemoryTable, LocaleName, is_table
from trailvec.settings.log import Duration, EncodingName

UnknownItemPolicy = Literal[
    "error", "skip", "popular", "attributes", "attributes,error", "attributes,skip", "attributes,popular"
]
_ACTIVE_WITHIN_REMEDY = "give a span such as 90d, or auto or off"


def _validate_active_within(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Report one error, where pydantic would report one for each member of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(_ACTIVE_WITHIN_REMEDY) from None


ActiveWithin = Annotated[Literal["auto", "off"] | Duration, WrapValidator(_validate_active_within)]


class RetrievalSettings(SettingsGroup):
    """Retrieval"""

    catalog: str | InMemoryTable | None = None
    """A file, feed or database table of item ids, labels and attributes; in Python, also a data frame."""
    catalog_item: str | None = None
    """The catalogue's id column, if it is not found."""
    catalog_label: str | None = None
    """The catalogue's label column, if it is not found."""
    catalog_parent: str | None = None
    """The catalogue's column that names each variation's parent, if it is not found. An empty name makes
    every id a separate product."""
    catalog_types: ColumnTypes = Field(default_factory=dict)
    """Types that replace the inferred ones, such as price=number,tags=list. The others are category, text and
    embedding."""
    catalog_locale: LocaleName | None = None
    """The locale, such as en_US or de_DE, that decides whether 1,234 in the catalogue is a fraction."""
    catalog_encoding: EncodingName = "utf-8"
    """The encoding of the catalogue's text files."""
    denied: str | tuple[str, ...] | None = None
    """A file of ids that no list may hold, one on each line; in Python or TOML, also a list."""
    active_within: ActiveWithin = "auto"
    """List only items with an event in this period before the log's end, such as 90d. auto excludes
    discontinued items, and off excludes none."""
    min_events: int | None = Field(default=None, ge=0)
    """List only items with at least this many events. 0 also turns off the fallback for rare items."""
    unknown: UnknownItemPolicy = "attributes"
    """What a query does with an id that has no learned vector: error, skip, popular, attributes, or a pair
    such as attributes,popular."""
    inferred_share: float = Field(default=0.09, gt=0, lt=1)
    """The largest fraction of top-10 slots that catalogue items with no events may fill, on average over
    sampled queries."""
    index: Literal["auto", "exact", "approximate"] = "auto"
    """The search method: exact, approximate (a faiss index stored with the model) or auto. auto is
    approximate from 500,000 items on, if the index reaches index_recall."""
    index_recall: float = Field(default=0.96, gt=0, lt=1)
    """The fraction of the exact top 20 that the approximate index is tuned to find."""

    @field_validator("min_events", mode="before")
    @classmethod
    def _parse_empty_as_none(cls, value: Any) -> Any:
        """Neither a flag nor TOML can express None, so "" removes a stored min_events."""
        return None if value == "" else value

    @field_validator("catalog", mode="before")
    @classmethod
    def _parse_path_or_table(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if value is None or isinstance(value, str | InMemoryTable):
            return value
        if not is_table(value):
            raise ValueError("give a file's name, or a pandas, polars or Arrow table")
        return InMemoryTable(value)

    @field_validator("denied", mode="before")
    @classmethod
    def _parse_path_or_ids(cls, value: Any) -> Any:
        if value is None or isinstance(value, str | os.PathLike):
            return value and os.fspath(value)
        try:
            return sorted(normalize_ids(value, "denied"))
        except DataError:
            raise ValueError("give a file's name or a list of ids") from None


def parse_active_within(value: Any) -> timedelta | str:
    """Return the active_within value of a query as a duration, "auto" or "off", or raise DataError."""
    try:
        return _get_active_within_adapter().validate_python(value)
    except ValidationError:
        raise DataError(f"active_within cannot be {value!r:.80}: {_ACTIVE_WITHIN_REMEDY}.") from None


@cache
def _get_active_within_adapter() -> TypeAdapter[timedelta | str]:
    return TypeAdapter(ActiveWithin)
