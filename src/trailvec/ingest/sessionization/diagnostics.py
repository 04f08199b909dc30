"""Detect signs that a log was misread or is incomplete, and describe them in notes for the user.

Notes are stored with the model, so they quote no id.
"""

import difflib
from collections.abc import Iterator
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import IntArray
from trailvec.ingest.normalization.quarantine import iter_row_samples
from trailvec.ingest.readers.batches import AmbiguousInputError
from trailvec.ingest.readers.log_reader import LogChunk
from trailvec.ingest.report import MAX_LISTED_EVENT_TYPES, IngestionReport, LogSummary, RowSample
from trailvec.ingest.sessionization.batches import iter_corpus_batches
from trailvec.ingest.sessionization.ledger import Ledger, count_rows_by_reason
from trailvec.settings import Settings

MAX_COMPARED_EVENT_TYPES = 32
"""Event types whose items are compared. Each takes one byte for every item."""
MIN_OVERLAP_FRACTION = 0.05
"""The fraction of an event type's items that should also occur under the most common type."""
MIN_OVERLAP_ITEM_COUNT = 3
"""Items that an event type needs for its overlap to be meaningful."""
MIN_EVENTS_PER_ITEM = 2
"""The most common type's mean events per item. Below it, types share few items whatever their ids."""
MAX_SESSIONS_PER_EVENT = 0.9
"""The ratio above which nearly every session has a single event."""
MAX_DROPPED_FRACTION = 0.1
"""The fraction of rows above which duplicates or bots suggest a wrong setting."""
MIN_WEEKLY_PATTERN_DAYS = 21
"""The span from which a weekday that never has rows counts as a weekly closure."""
MAX_LISTED_NAMES = 8
"""Files or days that a note lists."""

_ROUNDED_ID_PATTERN = r"^\d[.,]\d+[eE]\+\d\d$"
_ID_ROLES_BY_REASON = {"no_item": ("item",), "no_user": ("user", "session")}


class ItemIdWarning(NamedTuple):
    """A note about item ids, and an example row that `IngestionReport.samples` holds under `name`."""

    name: str
    note: str
    sample: RowSample


def validate_id_coverage(log: LogSummary, ledger: Ledger, settings: Settings) -> None:
    """Raise AmbiguousInputError if most rows lack an id in a column that was inferred, and so may be wrong.

    Event types that never have an item, such as page views, are not counted.

    Args:
        log: Has the log's columns and preset.
        ledger: The log's row counts.
        settings: A column that these name is not checked.
    """
    types_with_items = {total.event_type for total in ledger.totals if total.has_passed("no_item")}
    # "cancellation" is the last rule before those on ids.
    totals = [
        total
        for total in ledger.totals
        if total.event_type in types_with_items and total.has_passed("cancellation")
    ]
    row_counts = count_rows_by_reason(totals)
    missing_count = 0
    suspect_columns: dict[str, str] = {}
    for reason, roles in _ID_ROLES_BY_REASON.items():
        is_configured = log.preset or any(getattr(settings, role) for role in roles)
        is_expected = reason == "no_user" and settings.anonymous_ids
        if row_counts[reason] and not (is_configured or is_expected):
            missing_count += row_counts[reason]
            suspect_columns |= {role: log.columns[role] for role in roles if role in log.columns}
    if missing_count > row_counts.total() / 2:
        column_names = " or ".join(map(repr, suspect_columns.values()))
        flags = " or ".join(f"--{role}" for role in suspect_columns)
        raise AmbiguousInputError(
            f"{missing_count:,} of {row_counts.total():,} rows have no id in {column_names}. "
            f"Name another column with {flags}, or this one if it is right.",
            suspect_columns,
        )


def describe_event_types(ledger: Ledger, settings: Settings) -> Iterator[str]:
    """Yield a note for each name in event_types that never occurs, or on types excluded by default."""
    logged_types = sorted({total.event_type for total in ledger.totals if total.has_passed("where")})
    for name in settings.event_types:
        if logged_types and name not in logged_types:
            closest = difflib.get_close_matches(name, logged_types, n=MAX_LISTED_EVENT_TYPES, cutoff=0)
            yield f"event_types names {name!r}, which never occurs. The log has: {', '.join(closest)}."
    excluded_types = ledger.list_event_types("event_type")[:MAX_LISTED_EVENT_TYPES]
    if excluded_types and not settings.event_types:
        yield f"Not taken as interest: {', '.join(excluded_types)}. List them in event_types to use them."


def describe_item_overlap(corpus: Corpus, event_mix: dict[str, int]) -> Iterator[str]:
    """Yield a note if some event types share almost no items with the most common type.

    Args:
        corpus: A corpus that has a `times` array.
        event_mix: Its event count for each event type.
    """
    names = corpus.event_type_names[:MAX_COMPARED_EVENT_TYPES]
    if len(names) < 2:
        return
    # The extra row collects all the types that are not compared.
    item_masks = np.zeros((len(names) + 1, len(corpus.vocabulary)), bool)
    for batch in iter_corpus_batches(corpus):
        item_masks[np.minimum(batch.event_type_codes, len(names)), batch.sessions.values] = True
    main_type = max(names, key=lambda name: event_mix.get(name, 0))
    main_item_mask = item_masks[names.index(main_type)]
    if event_mix.get(main_type, 0) < MIN_EVENTS_PER_ITEM * np.count_nonzero(main_item_mask):
        return
    disjoint_types = []
    for name, item_mask in zip(names, item_masks[:-1], strict=True):
        item_count = np.count_nonzero(item_mask)
        shared_count = np.count_nonzero(item_mask & main_item_mask)
        if item_count >= MIN_OVERLAP_ITEM_COUNT and shared_count / item_count < MIN_OVERLAP_FRACTION:
            disjoint_types.append(name)
    if disjoint_types:
        yield (
            f"The item ids of {', '.join(disjoint_types)} events hardly overlap with those of {main_type} "
            "events. If they are two types of id, a model treats one product as two, and lists join "
            "them only by their labels. Choose with event_types or item."
        )


def get_item_sample(ids: pa.Table, row: int, source_names: list[str]) -> RowSample:
    """Return the id in one row of `ItemIdCounts.table`, with the source and line where it first occurs."""
    id_row = ids.slice(row, 1)
    chunk = LogChunk(id_row.select(["item"]), np.asarray(id_row["row_location"]))
    return next(iter_row_samples(chunk, source_names))


def find_rounded_ids(ids: pa.Table, source_names: list[str]) -> Iterator[ItemIdWarning]:
    """Yield a warning if `ids`, an `ItemIdCounts.table`, has ids in scientific notation such as 1.2E+12."""
    rounded_ids = ids.filter(pc.match_substring_regex(ids["item"], _ROUNDED_ID_PATTERN))
    if len(rounded_ids):
        note = f"{len(rounded_ids):,} item ids were rounded by a spreadsheet. Export them as text."
        yield ItemIdWarning("rounded_ids", note, get_item_sample(rounded_ids, 0, source_names))


def find_id_variants(
    ids: pa.Table, canonical_indices: IntArray, source_names: list[str]
) -> Iterator[ItemIdWarning]:
    """Yield a warning if some ids are variants of others.

    Args:
        ids: An `ItemIdCounts.table`.
        canonical_indices: The result of `find_canonical_ids(ids)`.
        source_names: The name of each source of the log.
    """
    variant_rows = np.flatnonzero(canonical_indices != np.arange(len(ids)))
    if not len(variant_rows):
        return
    note = (
        f"{len(variant_rows):,} item ids differ from another only by case, spaces, Unicode form or a final "
        ".0, and are separate items. To join them, give --join-twins."
    )
    first_row = int(variant_rows[0])
    variant_id, canonical_id = ids["item"].take([first_row, canonical_indices[first_row]]).to_pylist()
    sample = get_item_sample(ids, first_row, source_names)
    yield ItemIdWarning(
        "twin_ids", note, sample.model_copy(update={"text": f'"{variant_id}" and "{canonical_id}"'})
    )


def describe_skipped_files(skipped: dict[str, str]) -> Iterator[str]:
    """Yield a note that lists the files that were not read, given the reason for each."""
    if not skipped:
        return
    # Marker files and hidden files come last, so that a file which may hold rows is always listed.
    names = sorted(skipped, key=lambda name: skipped[name] in ("marker", "hidden"))
    listing = ", ".join(f"{name} ({skipped[name]})" for name in names[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        listing += f" and {len(names) - MAX_LISTED_NAMES:,} more, which --json lists"
    yield f"Not read: {listing}. To read such a file, give its own path."


def describe_session_anomalies(report: IngestionReport) -> Iterator[str]:
    """Yield a note for each of the report's totals that suggests a wrong setting."""
    if not report.has_times:
        yield "The log has no time column, so events keep the order of its rows. If it has one, set time."
    if report.sessions > MAX_SESSIONS_PER_EVENT * report.events:
        yield "Nearly every session has a single event. Check user, session and session_gap."
    if report.dropped.get("duplicate", 0) / report.rows > MAX_DROPPED_FRACTION:
        yield "Many rows are duplicates. If they are real repeats, turn off drop_duplicates."
    if report.dropped.get("bot", 0) / report.rows > MAX_DROPPED_FRACTION:
        yield "Many rows are in bots' sessions. If one id stands for all guests, add it to anonymous_ids."


def describe_missing_days(days: list[date]) -> Iterator[str]:
    """Yield a note that lists the gaps in `days`, the sorted days that have rows."""
    if not days:
        return
    span_length = (days[-1] - days[0]).days + 1
    missing_days = sorted({days[0] + timedelta(offset) for offset in range(span_length)} - set(days))
    if not missing_days:
        return
    weekdays = {day.weekday() for day in days}
    closure_days, other_days = [], []
    for day in missing_days:
        if span_length >= MIN_WEEKLY_PATTERN_DAYS and day.weekday() not in weekdays:
            closure_days.append(day)
        else:
            other_days.append(day)
    names = list(dict.fromkeys(f"every {day:%A}" for day in closure_days))
    names += map(str, other_days[:MAX_LISTED_NAMES])
    if len(other_days) > MAX_LISTED_NAMES:
        names.append(f"{len(other_days) - MAX_LISTED_NAMES:,} more")
    yield f"Days missing from the span, {len(missing_days):,} of {span_length:,}: {', '.join(names)}."
