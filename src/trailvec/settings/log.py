"""Settings for reading a log and splitting it into sessions."""

import codecs
import re
from datetime import date, datetime, time, timedelta
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from trailvec.settings.base import SettingsGroup

_SECONDS_PER_UNIT = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_AMOUNT_WITH_UNIT = r"(\d{1,9}(?:\.\d+)?)\s*([a-z]+)\s*"
DEFAULT_SESSION_GAP = timedelta(minutes=30)
SECONDS_PER_CALENDAR_UNIT = {"minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
MICROSECONDS_PER_EPOCH_UNIT = {"seconds": 1e6, "milliseconds": 1e3, "microseconds": 1.0, "nanoseconds": 1e-3}


def _parse_duration(value: Any) -> Any:
    """Convert text such as "1h 30m" to seconds. pydantic parses timedeltas and the stored ISO 8601 form."""
    text = str(value).strip().lower()
    if isinstance(value, timedelta) or text.startswith("p"):
        return value
    amounts = re.findall(_AMOUNT_WITH_UNIT, text)
    has_known_units = all(unit in _SECONDS_PER_UNIT for _, unit in amounts)
    if not re.fullmatch(f"(?:{_AMOUNT_WITH_UNIT})+", text) or not has_known_units:
        raise ValueError("give a number with a unit, such as 90s, 30m, 12h or 28d")
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in amounts)


def _parse_timestamp(value: Any) -> Any:
    if isinstance(value, date):
        return value if isinstance(value, datetime) else datetime.combine(value, time())
    try:
        return datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise ValueError("give a date or time such as 2026-01-31 or 2026-01-31T18:00+01:00") from None


def _parse_name_list(value: Any) -> Any:
    """Convert comma-separated text, or a list of any values, to a list of strings."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [str(name) for name in value] if isinstance(value, list | tuple) else value


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("give a codec's name, such as utf-8, cp1252 or utf-16") from None
    return codecs.lookup(name).name


PresetName = Literal[
    "baskets", "sequences", "diginetica", "ga4", "otto", "retailrocket", "taobao", "yoochoose"
]
Duration = Annotated[
    timedelta, Field(gt=timedelta(0), le=timedelta(days=36_500)), BeforeValidator(_parse_duration)
]
Timestamp = Annotated[datetime, BeforeValidator(_parse_timestamp)]
EncodingName = Annotated[str, AfterValidator(_validate_encoding)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_parse_name_list)]


class LogSettings(SettingsGroup):
    """Reading the log"""

    user: str | None = None
    """The column of user ids. By default, each column is inferred from its name and values. An empty name
    means that the log has no such column."""
    session: str | None = None
    """The column of session or basket ids."""
    item: str | None = None
    """The column of item ids. "A + B" joins two columns, and "column names" reads a column for each item."""
    time: str | None = None
    """The column of event times."""
    event: str | None = None
    """The column of event types."""
    label: str | None = None
    """The column of item names."""
    event_id: str | None = None
    """The column of event ids."""
    preset: PresetName | None = None
    """A known log format: diginetica, ga4, otto, retailrocket, taobao or yoochoose. Use baskets or sequences
    for a file with one basket or session on each line."""
    where: str | None = None
    """A SQL condition that rows must meet, such as "Quantity > 0"."""
    timezone: str = "UTC"
    """The time zone of calendar days and of every time with no offset, including since and cutoff."""
    time_format: str | None = None
    """A pattern such as "%d/%m/%Y %H:%M", day-first, month-first, excel, or a unit from nanoseconds to weeks,
    counted from any start."""
    encoding: EncodingName = "utf-8"
    """The encoding of text files."""
    separator: str | None = Field(default=None, min_length=1, max_length=8)
    """The field separator of text files. By default, a comma, semicolon, tab, |, :: or space is detected."""
    columns: NameList = ()
    """Column names, for files with no header."""
    table: str | None = None
    """The database's table, workbook's sheet or zip archive's file."""
    query: str | None = None
    """A SQL query whose result is the log. It can read a database's tables, or the log's files as the table
    `log`."""
    max_bad_share: float = Field(default=0.01, ge=0, le=1)
    """The largest fraction of rows that may be unreadable, lost in a corrupt file or implausibly timed. With
    more, the run fails."""

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            return "UTC" if name.upper() == "UTC" else ZoneInfo(name).key
        except LookupError, OSError, ValueError:
            raise ValueError("give a zone's name, such as UTC or Europe/London") from None

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, time_format: str | None) -> str | None:
        keywords = (
            "day-first",
            "month-first",
            "excel",
            *MICROSECONDS_PER_EPOCH_UNIT,
            *SECONDS_PER_CALENDAR_UNIT,
        )
        if time_format is not None and "%" not in time_format and time_format not in keywords:
            raise ValueError(f"give a pattern such as %d/%m/%Y %H:%M, or one of {', '.join(keywords)}")
        return time_format

    @field_validator("separator", mode="before")
    @classmethod
    def _parse_separator(cls, separator: Any) -> Any:
        if isinstance(separator, str) and (not separator.isascii() or set(separator) & set('"\r\n')):
            raise ValueError("give ASCII characters other than a quote or a line break")
        return "\t" if separator in ("tab", "\\t") else separator

    def apply_timezone(self, timestamp: datetime) -> datetime:
        """Return timestamp unchanged if it has an offset, and otherwise as a local time in `timezone`."""
        return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=ZoneInfo(self.timezone))


class SessionSettings(SettingsGroup):
    """Sessions"""

    event_types: NameList = ()
    """The event types to learn from. By default, all except impressions and negative events such as
    remove_from_cart."""
    since: Timestamp | None = None
    """Exclude events before this date or time."""
    cutoff: Timestamp | None = None
    """Exclude events from this date or time on."""
    lookback: Duration | None = None
    """Use only the events of this period, such as 90d, before the cutoff or else before the newest event."""
    session_gap: Duration | None = None
    """A pause longer than this ends a session. The default is 30m, or no limit if the log has session ids."""
    anonymous_ids: NameList = ()
    """User and session ids that mean an anonymous user, in addition to built-in ones such as guest."""
    drop_duplicates: bool = True
    """Drop a row that repeats another's event id, or every column including a time of day."""
    drop_cancellations: bool = True
    """Drop a row with a negative quantity, or whose status or flag says cancelled, refunded or returned."""
    drop_negative_feedback: bool = True
    """Drop a row whose label or click flag is 0, whose rating is negative, or that is marked as disliked."""
    drop_repeats: bool = False
    """Drop an event that has the same item and type as the previous event."""
    join_twins: bool = False
    """Merge item ids that differ only by case, outer spaces, Unicode form or a final .0, under the most
    frequent spelling."""
    bot_threshold: int = Field(2000, ge=0)
    """Drop sessions with more distinct times than this. Any value but 0 also drops oversized sessions, and
    one user's excessive events on one item."""
    min_count: int = Field(1, ge=1, le=2**62)
    """Drop the events of items that have fewer events than this."""

    @field_validator("event_types")
    @classmethod
    def _normalize_event_types(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.strip().lower() for name in names)

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        since, cutoff = self.since, self.cutoff
        # A time with an offset cannot be compared with one without.
        if since and cutoff and bool(since.tzinfo) == bool(cutoff.tzinfo) and since >= cutoff:
            raise ValueError(f"since ({since}) must be before cutoff ({cutoff})")
        return self
