"""The inputs of the gate: a model version, and the relation between two versions' logs."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.ordering import hash_sessions
from trailvec.data.ragged import BoolArray, IntArray
from trailvec.gate import thresholds
from trailvec.gate.calendar import get_end_time
from trailvec.ingest import IngestionReport
from trailvec.ingest.timestamps import to_microseconds
from trailvec.model import Model
from trailvec.model.metadata import ModelMetadata
from trailvec.tasks import DEFAULT_TASK, Task, get_tasks

MAX_SAMPLED_SESSIONS = 50_000
"""Sessions of the reference that are looked up in the candidate's corpus."""
_FILTER_SETTINGS = (
    *("where", "query", "preset", "table", "event", "event_types", "timezone"),
    *("bot_threshold", "drop_cancellations", "drop_duplicates", "drop_repeats", "session_gap", "min_count"),
    "drop_negative_feedback",
)
"""Settings that legitimately turn the same log into different sessions."""


@dataclass(frozen=True)
class ModelVersion:
    """A candidate or a reference version, with the data that the gate needs.

    Attributes:
        model: The final model, with its catalogue and rules.
        holdout_model: The model from before the refit. For an updated reference, it is that of the full
            training which began its chain of updates.
        corpus: The sessions that it trained on. It is None for a refresh, or if the snapshot is unavailable.
        number: The registered version number.
        full_ingestion_report: A candidate's ingestion report, which has more fields than a model stores.
    """

    model: Model
    holdout_model: Model | None = None
    corpus: Corpus | None = None
    number: int | None = None
    full_ingestion_report: IngestionReport | None = None

    @property
    def name(self) -> str:
        """The version's name in messages."""
        return f"version {self.number}"

    @property
    def task(self) -> Task:
        """The task that the model was trained for."""
        return get_tasks()[self.model.metadata.task or DEFAULT_TASK]

    @property
    def is_update(self) -> bool:
        """Whether the version is an incremental update, and not a full training."""
        return self.model.metadata.update is not None

    @cached_property
    def ingestion_report(self) -> IngestionReport:
        """The full ingestion report if there is one, and otherwise the one that the model stores."""
        return self.full_ingestion_report or parse_ingestion_report(self.model.metadata)


@dataclass(frozen=True)
class VersionPair:
    """A candidate and one reference. Sessions are matched by their content hash, in any order.

    Attributes:
        candidate: The version that the gate decides on.
        reference: The champion, or an earlier champion that ranked better.
    """

    candidate: ModelVersion
    reference: ModelVersion

    @property
    def candidate_corpus(self) -> Corpus:
        """The corpus of a candidate that is known to have one."""
        assert self.candidate.corpus is not None
        return self.candidate.corpus

    @cached_property
    def changed_filter(self) -> str | None:
        """The name of the first filter setting that differs between the versions, if any."""
        settings = self.candidate.model.metadata.settings
        reference_settings = self.reference.model.metadata.settings
        for name in _FILTER_SETTINGS:
            if name in reference_settings and reference_settings[name] != settings.get(name):
                return name
        return None

    @property
    def has_different_event_filter(self) -> bool:
        """Whether a filter other than `min_count` differs. Items under `min_count` remain valid targets."""
        return self.changed_filter not in (None, "min_count")

    @cached_property
    def reference_end_time(self) -> int | None:
        """The reference's last event time in microseconds, ignoring outliers, if both logs have times."""
        end_time = get_end_time(self.reference.ingestion_report)
        if end_time is None or self.candidate_corpus.times is None:
            return None
        return to_microseconds(end_time)

    @property
    def is_untimed(self) -> bool:
        """Whether neither log has times."""
        return not (self.candidate.ingestion_report.span or self.reference.ingestion_report.span)

    @property
    def has_same_events(self) -> bool:
        """Whether both versions read the same events, before `min_count` was applied."""
        report, reference_report = self.candidate.ingestion_report, self.reference.ingestion_report
        if report.digest == reference_report.digest:
            return True
        event_count = _count_events_before_min_count(report)
        reference_event_count = _count_events_before_min_count(reference_report)
        return event_count == reference_event_count and report.span == reference_report.span

    @cached_property
    def retained_session_fraction(self) -> float | None:
        """The fraction of the reference's sessions in the candidate's period that the candidate also holds.

        Sessions of one event do not count. It is None if there are no others, or no reference corpus.
        """
        corpus, span = self.reference.corpus, self.candidate.ingestion_report.span
        if corpus is None:
            return None
        sessions = np.arange(corpus.session_count)
        if corpus.times is not None and span:
            sessions = np.flatnonzero(corpus.get_start_times() >= to_microseconds(span[0]))
        sessions = sessions[np.diff(corpus.offsets)[sessions] > 1]
        if not len(sessions):
            return None
        hashes = hash_sessions(corpus, sessions[:: 1 + len(sessions) // MAX_SAMPLED_SESSIONS])
        candidate_hashes = np.sort(self._candidate_hashes)
        nearest_hashes = candidate_hashes.take(candidate_hashes.searchsorted(hashes), mode="clip")
        return float(np.mean(nearest_hashes == hashes))

    @property
    def is_reference_data_retained(self) -> bool:
        """Whether the candidate holds nearly all of the reference's sessions in its period, unchanged."""
        fraction = self.retained_session_fraction
        return fraction is not None and fraction >= thresholds.MIN_RETAINED_SESSION_FRACTION

    @property
    def is_disjoint(self) -> bool:
        """Whether the two logs cover different periods."""
        fraction = self.retained_session_fraction
        if self.reference_end_time is not None:
            return fraction is None and self.reference.corpus is not None
        return fraction is not None and fraction < 1 - thresholds.MIN_RETAINED_SESSION_FRACTION

    def mask_new_sessions(self) -> BoolArray | None:
        """Return whether each candidate session is new since the reference, or None if that is unknown."""
        if self.reference_end_time is not None:
            return self.candidate_corpus.get_end_times() > self.reference_end_time
        corpus = self.reference.corpus
        if corpus is None or not self.is_untimed:
            return None
        return ~np.isin(self._candidate_hashes, hash_sessions(corpus, np.arange(corpus.session_count)))

    @cached_property
    def _candidate_hashes(self) -> IntArray:
        return hash_sessions(self.candidate_corpus, np.arange(self.candidate_corpus.session_count))


def parse_ingestion_report(metadata: ModelMetadata) -> IngestionReport:
    """Return the ingestion report that `metadata` stores. It has no samples of rows."""
    return IngestionReport.model_validate(metadata.ledger | {"samples": {}, "set_aside": None})


def get_test_start(holdout_model: Model) -> int:
    """Return the start of the first period that had no effect on `holdout_model`.

    Its vectors were trained before the validation period, but its rankers were fitted on that period. The
    result is a time in microseconds, or a session index for a log without times.
    """
    return holdout_model.metadata.report.test_start or 0


def has_earlier_cutoff(report: IngestionReport, champion_report: IngestionReport) -> bool:
    """Return whether the run's cutoff precedes the end of the champion's data, as in a backfill.

    Args:
        report: The run's ingestion report.
        champion_report: The champion's ingestion report.
    """
    end_time, champion_cutoff = get_end_time(champion_report), champion_report.cutoff
    if report.cutoff is None or end_time is None:
        return False
    if champion_cutoff and report.cutoff < champion_cutoff <= datetime.now(UTC):
        return True
    return report.cutoff <= end_time


def _count_events_before_min_count(report: IngestionReport) -> int:
    return report.events + report.dropped.get("rare_item", 0)
