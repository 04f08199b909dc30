"""Compute the ingestion report's statistics from a finished corpus, one batch of sessions at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa

from trailvec import sql
from trailvec.data.corpus import Corpus
from trailvec.ingest.report import CorpusSummary, DayStats
from trailvec.ingest.sessionization.batches import iter_corpus_batches
from trailvec.ingest.timestamps import to_date, to_datetime, to_day_numbers

_EVENTS_SCHEMA = pa.schema({"day": pa.int32(), "event_type_code": pa.uint16()})


@dataclass(frozen=True)
class CorpusStats:
    """A corpus's statistics, overall and by day.

    Attributes:
        summary: The report's fields that describe the whole corpus.
        daily_event_counts: Each day's event count by event type, whose name is "" if the corpus has none.
    """

    summary: CorpusSummary
    daily_event_counts: dict[date, Counter[str]]

    def fill_event_counts(self, days: Iterable[DayStats]) -> tuple[DayStats, ...]:
        """Return copies of `days` that have the corpus's `events` and `event_mix`."""
        filled_days = []
        for day in days:
            event_counts = self.daily_event_counts.get(day.day, Counter())
            event_mix = dict(event_counts) if self.summary.event_mix else {}
            filled_days.append(
                day.model_copy(update={"events": event_counts.total(), "event_mix": event_mix})
            )
        return tuple(filled_days)


def compute_corpus_stats(
    connection: sql.DuckDBConnection, corpus: Corpus, timezone: str | None
) -> CorpusStats:
    """Return the corpus's statistics.

    Args:
        connection: Runs sql/daily_events.sql.
        corpus: A corpus that has a `times` array.
        timezone: The time zone of calendar days, or None if `times` holds row locations.
    """
    tie_count = repeat_count = 0
    time_extremes: list[int] = []
    for batch in iter_corpus_batches(corpus):
        is_tie = batch.times[1:] == batch.times[:-1]
        is_tie[batch.sessions.offsets[1:-1] - 1] = False  # These pairs span two sessions.
        tie_count += int(np.count_nonzero(is_tie))
        pair_keys = np.sort(batch.sessions.pair_keys)
        repeat_count += int(np.count_nonzero(pair_keys[1:] == pair_keys[:-1]))
        time_extremes += [int(batch.times.min()), int(batch.times.max())]

    event_type_names = corpus.event_type_names or ("",)
    daily_event_counts = defaultdict[date, Counter[str]](Counter)
    event_mix = Counter[str]()
    events = sql.BatchStream(_EVENTS_SCHEMA, _iter_event_days(corpus, timezone))
    for row in sql.run_query(connection, "daily_events", {"events": events}).to_pylist():
        event_type = event_type_names[row["event_type_code"]]
        daily_event_counts[to_date(row["day"])][event_type] = row["event_count"]
        event_mix[event_type] += row["event_count"]

    span = None
    if timezone:
        span = to_datetime(min(time_extremes), timezone), to_datetime(max(time_extremes), timezone)
    transition_count = len(corpus.tokens) - corpus.session_count
    summary = CorpusSummary(
        events=len(corpus.tokens),
        sessions=corpus.session_count,
        items=len(corpus.vocabulary),
        digest=corpus.digest(),
        repeats=repeat_count,
        tied_share=tie_count / max(transition_count, 1),
        session_lengths=_summarize_session_lengths(corpus),
        event_mix=dict(event_mix.most_common()) if corpus.event_type_names else {},
        span=span,
    )
    return CorpusStats(summary, dict(daily_event_counts))


def _iter_event_days(corpus: Corpus, timezone: str | None) -> Iterator[pa.RecordBatch]:
    """Yield each event's day and event type code. A log without times is one day."""
    for batch in iter_corpus_batches(corpus):
        days = to_day_numbers(batch.times, timezone) if timezone else np.zeros(len(batch.times), np.int32)
        yield pa.record_batch([days, batch.event_type_codes], schema=_EVENTS_SCHEMA)


def _summarize_session_lengths(corpus: Corpus) -> dict[str, float]:
    lengths = np.diff(corpus.offsets)
    median, p99 = np.percentile(lengths, [50, 99], method="lower")
    return {"mean": round(float(lengths.mean()), 1), "median": median, "p99": p99, "max": int(lengths.max())}
