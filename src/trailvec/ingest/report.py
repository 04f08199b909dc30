"""The ingestion report: how a log was read, what became of each row, and statistics of the corpus.

Field names and drop reasons are keys in stored manifests and in `--json` output.
"""

from collections.abc import Iterator
from datetime import date, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from trailvec.errors import CorruptCorpusError
from trailvec.utils.redaction import redact_urls
lazy from trailvec.data.corpus import Corpus

DROP_REASONS = {
    "unreadable": "cannot be split into the log's columns",
    "unreadable_time": "the time is missing or cannot be read",
    "implausible_time": "the time is far from the rest of the log",
    "after_cutoff": "at or after cutoff",
    "before_since": "before since, or older than lookback",
    "left_out_day": "on a day that the gate rejected",
    "where": "fails the where condition",
    "event_type": "not a sign of interest; see event_types",
    "negative_feedback": "labelled 0, not clicked, disliked or rated below 0; see drop_negative_feedback",
    "cancellation": "a cancellation, a return or a negative quantity; see drop_cancellations",
    "no_item": "has no item id",
    "no_user": "has neither a user nor a session id",
    "duplicate_id": "repeats an earlier row's event id; see drop_duplicates",
    "duplicate": "repeats another row in every column, time of day included; see drop_duplicates",
    "bot": "an excessive event on one item, or in an oversized session; see bot_threshold",
    "repeat": "the same as the event before it; see drop_repeats",
    "rare_item": "the item has fewer events than min_count",
}
"""Each drop reason's description, in order of precedence: a row counts under the first that applies."""
DROP_REASON_CODES = {reason: code for code, reason in enumerate(["kept", *DROP_REASONS])}
"""The integer for each reason in the `reason` column of queries. A kept row has 0."""

MAX_SAMPLE_LENGTH = 200
"""Characters of a row that a message shows."""
MAX_LISTED_EVENT_TYPES = 12
"""Event types that a summary or a note lists."""


class FrozenRecord(BaseModel):
    """An immutable pydantic model."""

    model_config = ConfigDict(frozen=True)


class RowSample(FrozenRecord):
    """An example row and its location. It may hold a user id, so it must not be stored with a model."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.text[:MAX_SAMPLE_LENGTH]!r}"


class DayStats(FrozenRecord):
    """Statistics of one calendar day of the window, in the report's time zone.

    Attributes:
        day: The date.
        rows: The number of rows, kept or dropped.
        events: The number of kept rows.
        duplicates: The number of rows dropped as duplicates.
        event_mix: The number of kept rows of each event type. Empty if the log has no event column.
        first: The time of the earliest row.
        last: The time of the latest row.
        fingerprint: 16 hex digits that change with the rows' content, but not with their order.
    """

    day: date
    rows: int
    events: int
    duplicates: int
    event_mix: dict[str, int]
    first: datetime
    last: datetime
    fingerprint: str


def _decode_stored_composite_time(fields: dict[str, Any]) -> bool:
    """Return `has_composite_time` for a stored report, whose format records it only within `columns`."""
    return " + " in fields.get("columns", {}).get("time", "")


class LogSummary(FrozenRecord):
    """The part of the report that is known once the log has been read.

    Attributes:
        rows: The number of rows read, invalid ones included.
        columns: The log's column for each role that has one. A composite time is shown as "date + time".
        has_composite_time: Whether times are assembled from two columns. It is not serialized.
        baskets: Whether the session column is named like an order, an invoice or a receipt.
        preset: The name of the preset that was applied, if any.
        timezone: The time zone of calendar days.
        since: The window's inclusive start, from the settings since and lookback together.
        cutoff: The window's exclusive end.
        skipped: The reason for each file or sheet that was not read.
        samples: The first row dropped for each reason, and a row for each warning about item ids.
        set_aside: The quarantine file of unreadable and implausible rows, if there are any.
        notes: Warnings and explanations for the user. They quote no id.
    """

    rows: int
    columns: dict[str, str]
    has_composite_time: bool = Field(default_factory=_decode_stored_composite_time, exclude=True)
    baskets: bool = False
    preset: str | None
    timezone: str
    since: datetime | None
    cutoff: datetime | None
    skipped: dict[str, str] = {}
    samples: dict[str, RowSample]
    set_aside: Path | None
    notes: tuple[str, ...]

    @property
    def has_times(self) -> bool:
        """Whether the log has a time column."""
        return "time" in self.columns

    @property
    def configurable_columns(self) -> dict[str, str]:
        """The entries of `columns` that are valid as settings, which a composite time is not."""
        return {
            role: name for role, name in self.columns.items() if role != "time" or not self.has_composite_time
        }


class CorpusSummary(FrozenRecord):
    """The part of the report that is computed from the corpus.

    Attributes:
        events: The number of events.
        sessions: The number of sessions.
        items: The number of items.
        digest: The result of `Corpus.digest`.
        repeats: The number of events whose item occurs earlier in their session.
        tied_share: The fraction of transitions within sessions whose two events have the same time.
        session_lengths: The mean, median, p99 and max of the sessions' event counts.
        event_mix: The event count of each event type, largest first. Empty if there is no event column.
        span: The times of the first and the last event, or None if the log has no times.
    """

    events: int
    sessions: int
    items: int
    digest: str
    repeats: int
    tied_share: float
    session_lengths: dict[str, float]
    event_mix: dict[str, int]
    span: tuple[datetime, datetime] | None


class IngestionReport(CorpusSummary, LogSummary):
    """Both summaries and the ledger, which accounts for every row: rows = events + the sum of dropped.

    Apart from `samples`, the only values of the log's rows that a report holds are event types.

    Attributes:
        dropped: The row count of each drop reason that occurred.
        days: The days of the window that have rows, in order.
        rows_before: The row count of each day before the window, as far as read, for up to three years.
    """

    dropped: dict[str, int]
    days: tuple[DayStats, ...]
    rows_before: dict[date, int] = {}

    def validate_totals(self, corpus: Corpus) -> None:
        """Raise CorruptCorpusError unless the ledger's totals agree with each other and with the corpus."""
        event_count = len(corpus.tokens)
        totals = {
            "rows": (self.rows, event_count + sum(self.dropped.values())),
            "events": (self.events, event_count),
            "sessions": (self.sessions, corpus.session_count),
            "items": (self.items, len(corpus.vocabulary)),
        }
        if self.days:
            totals["daily events"] = (sum(day.events for day in self.days), event_count)
        if self.event_mix:
            totals["events by type"] = (sum(self.event_mix.values()), event_count)
        for name, (actual, expected) in totals.items():
            if actual != expected:
                raise CorruptCorpusError(
                    f"The ledger counts {actual:,} {name}, but the corpus implies {expected:,}. "
                    "Run `trailvec train` on the log again, and report a bug if this recurs."
                )

    def to_stored_json(self) -> dict[str, Any]:
        """Return the report as a model stores it: without the sample rows, which may contain user ids."""
        ledger = self.model_dump(mode="json", exclude={"samples", "set_aside", "rows_before"})
        return dict(redact_urls(ledger))

    def format_summary(self, *, include_samples: bool = True) -> str:
        """Return the report as lines of text for a terminal.

        Args:
            include_samples: Whether to quote example rows. They may hold user ids, so stored text must not.
        """
        samples = self.samples if include_samples else {}
        lines = [*self._iter_ledger_lines(samples), *self._iter_corpus_lines()]
        if self.set_aside:
            lines.append(f"Set aside {self.set_aside}")
        lines += [f"Note      {note}" for note in self.notes]
        lines += [f"Check ids {sample}" for name, sample in samples.items() if name not in DROP_REASONS]
        return "\n".join(lines)

    def _iter_ledger_lines(self, samples: dict[str, RowSample]) -> Iterator[str]:
        columns = ", ".join(f"{role} = {column}" for role, column in self.columns.items())
        preset = f" (preset {self.preset})" if self.preset else ""
        yield f"Columns   {columns}{preset}"
        yield f"Rows      {self.rows:,} read, {self.events:,} kept, {self.rows - self.events:,} dropped"
        width = len(f"{self.rows:,}")
        for reason, row_count in self.dropped.items():
            yield f"          {row_count:>{width},} {reason}: {DROP_REASONS[reason]}"
            if reason in samples:
                yield f"          {'':{width}} {samples[reason]}"

    def _iter_corpus_lines(self) -> Iterator[str]:
        lengths = ", ".join(f"{name} {length:,g}" for name, length in self.session_lengths.items())
        yield f"Sessions  {self.sessions:,}; events per session: {lengths}"
        yield f"Items     {self.items:,}; {self.repeats:,} events repeat an item of their session"
        if self.event_mix:
            largest = islice(self.event_mix.items(), MAX_LISTED_EVENT_TYPES)
            counts = ", ".join(f"{event_type or '(none)'} {count:,}" for event_type, count in largest)
            yield f"Events    {counts}"
        if self.span:
            first_time, last_time = self.span
            yield (
                f"Time      {first_time:%Y-%m-%d %H:%M} to {last_time:%Y-%m-%d %H:%M %Z}; "
                f"{self.tied_share:.1%} of consecutive events share a time"
            )
