"""Runs the gate's checks in order, and combines their results into one immutable decision."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from trailvec.data.memory import release_memory
from trailvec.gate import data_checks, messages
from trailvec.gate.comparisons import compare_ranking
from trailvec.gate.day_decisions import DayCheckResult, DayDecisionMap, check_days
from trailvec.gate.list_audit import audit_lists
from trailvec.gate.model_checks import (
    check_model_health,
    check_ranking,
    check_recorded_hit_rate,
    has_holdout_loss,
)
from trailvec.gate.pair_rules import PairRule
from trailvec.gate.results import CheckResult, FailureCode, MetricCode, MetricComparison, NoteCode, SkipCode
from trailvec.gate.versions import ModelVersion, VersionPair, has_earlier_cutoff
from trailvec.model.audit import ListAudit
from trailvec.model.metadata import GateRecord
from trailvec.settings import Settings

type GateStatus = Literal["promoted", "rejected", "superseded"]

_TOLERANCE_CODES = (FailureCode.RANKING_LOSS, FailureCode.SAME_EVENTS_LOSS)
"""Failures whose own message names the reference and `gate_tolerance`."""


@dataclass(frozen=True)
class GateDecision:
    """The results of the gate's checks. The status and all text are derived from them.

    Attributes:
        tolerance: The run's `gate_tolerance`.
        champion_name: The champion's display name, or None if there is no champion to compare with.
        results: The findings on the whole log, the model and its lists, in the order of the checks.
        days: The findings on single days.
        comparison: The most reliable ranking comparison, which the summary quotes.
        audit: The description of the candidate's lists. It is None if only the data was checked.
        extra_notes: Sentences that the pipeline has added.
    """

    tolerance: float
    champion_name: str | None = None
    results: tuple[CheckResult, ...] = ()
    days: DayCheckResult = field(default_factory=DayCheckResult)
    comparison: MetricComparison | None = None
    audit: ListAudit | None = None
    extra_notes: tuple[str, ...] = ()

    @property
    def failures(self) -> tuple[CheckResult, ...]:
        """The results that reject the candidate, starting with those of single days."""
        other_failures = (result for result in self.results if isinstance(result.code, FailureCode))
        return (*self.days.failures.values(), *other_failures)

    @property
    def has_earlier_cutoff(self) -> bool:
        """Whether the champion has newer data than the run was asked to read."""
        return any(result.code is NoteCode.EARLIER_CUTOFF for result in self.results)

    @property
    def status(self) -> GateStatus:
        """The outcome. A candidate that passes is superseded if the champion has newer data."""
        if self.failures:
            return "rejected"
        return "superseded" if self.has_earlier_cutoff else "promoted"

    @property
    def metrics(self) -> dict[str, float]:
        """The first measurement of each metric, by its MLflow key."""
        metrics: dict[str, float] = {}
        for result in self.results:
            if isinstance(result.code, MetricCode):
                metrics.setdefault(result.code.value, result.observed)
        return metrics

    @property
    def reasons(self) -> tuple[str, ...]:
        """The sentences that describe the failures."""
        failures = (result for result in self.results if isinstance(result.code, FailureCode))
        return (*messages.format_day_failures(self.days.failures), *map(messages.format_result, failures))

    @property
    def notes(self) -> tuple[str, ...]:
        """The sentences that describe skipped checks and other findings."""
        findings = (result for result in self.results if isinstance(result.code, SkipCode | NoteCode))
        return (*map(messages.format_result, findings), *self.extra_notes)

    @property
    def skipped_checks(self) -> tuple[str, ...]:
        """The names of the checks that could not run."""
        skipped = (result for result in self.results if isinstance(result.code, SkipCode))
        return tuple(map(messages.format_skipped_check, skipped))

    @property
    def summary(self) -> str:
        """One sentence with the reference, the metrics and the threshold. It is recorded on the version."""
        allowance = f"gate_tolerance allows a loss of {self.tolerance:.0%}"
        if self.failures:
            first_reason, *other_reasons = self.reasons
            finding = first_reason.removesuffix(".")
            if other_reasons:
                finding += f" ({len(other_reasons)} more in gate_reasons)"
            if self.champion_name is None or self.failures[0].code in _TOLERANCE_CODES:
                return f"{finding}."
            return f"Against {self.champion_name}: {finding}; in ranking, {allowance}."
        if self.comparison:
            finding = messages.format_comparison(self.comparison)
        elif self.champion_name and self.has_earlier_cutoff:
            finding = f"{self.champion_name.capitalize()} has newer data"
        else:
            finding = "No check failed"
        skipped = f"; not checked: {', '.join(self.skipped_checks)}" if self.skipped_checks else ""
        return f"{finding}, and {allowance}{skipped}."

    def with_results(self, results: Iterable[CheckResult]) -> GateDecision:
        """Return a copy that also has `results`."""
        return replace(self, results=(*self.results, *results))

    def with_notes(self, *notes: str) -> GateDecision:
        """Return a copy that also has the sentences `notes`."""
        return replace(self, extra_notes=(*self.extra_notes, *notes))

    def to_record(self) -> GateRecord:
        """Return the part of the decision that a model's manifest stores."""
        return GateRecord(
            status=self.status,
            reasons=list(self.reasons),
            notes=list(self.notes),
            rejected_days=[str(day) for day in self.days.failures],
        )


def evaluate_gate(
    candidate: ModelVersion,
    references: Sequence[ModelVersion],
    settings: Settings,
    day_decisions: DayDecisionMap | None = None,
    pair_rules: Sequence[PairRule] = (),
    no_champion_note: str = "There is no champion to compare with.",
) -> GateDecision:
    """Check the candidate's data, health, ranking and lists, and return the decision.

    Args:
        candidate: The version to decide on.
        references: The champion, if there is one, followed by any earlier champion that ranked better.
        settings: The run's settings.
        day_decisions: The stored decisions on days that earlier runs rejected.
        pair_rules: The item pairs that must, or must not, be neighbours.
        no_champion_note: The sentence that explains why `references` is empty.
    """
    pairs = [VersionPair(candidate, reference) for reference in references]
    if not pairs:
        skipped = CheckResult(SkipCode.NO_CHAMPION, subjects=(no_champion_note,))
        decision = GateDecision(settings.gate_tolerance, results=(skipped,))
    elif candidate.corpus is None:
        decision = GateDecision(settings.gate_tolerance, references[0].name)
    else:
        decision = check_data(pairs[0], day_decisions or {}, settings)
    decision = decision.with_results(check_model_health(candidate.model))
    decision, best_version = _compare_with_references(decision, pairs, settings)
    champion_pair = pairs[0] if pairs and not decision.has_earlier_cutoff else None
    audit, list_results = audit_lists(candidate, champion_pair, pair_rules)
    return replace(decision.with_results(list_results), audit=audit.with_changes(best=best_version))


def check_data(pair: VersionPair, day_decisions: DayDecisionMap, settings: Settings) -> GateDecision:
    """Compare each new or changed day, and then the whole log, with the champion's data.

    Args:
        pair: The candidate, which must have a corpus, and the champion.
        day_decisions: The stored decisions on days that earlier runs rejected.
        settings: The run's settings.

    Returns:
        A decision that holds the results of the data checks only.
    """
    champion = pair.reference
    decision = GateDecision(settings.gate_tolerance, champion.name)
    if has_earlier_cutoff(pair.candidate.ingestion_report, champion.ingestion_report):
        # An old window may legitimately share few items with the champion's.
        decision = decision.with_results([CheckResult(NoteCode.EARLIER_CUTOFF)])
    elif failure := data_checks.check_item_overlap(pair):
        return decision.with_results([failure])
    decision = replace(decision, days=check_days(pair, day_decisions, settings))
    release_memory()
    if decision.has_earlier_cutoff:
        return decision
    decision = decision.with_results(data_checks.describe_unchecked_days(pair, day_decisions))
    decided_days = {*day_decisions, *decision.days.failures}
    decision = decision.with_results(data_checks.check_log_totals(pair, decided_days))
    if decision.failures:
        return decision
    decision = decision.with_results(data_checks.check_session_coherence(pair))
    if champion.corpus is None:
        decision = decision.with_results(check_recorded_hit_rate(pair, settings))
    return decision


def _compare_with_references(
    decision: GateDecision, pairs: Sequence[VersionPair], settings: Settings
) -> tuple[GateDecision, int | None]:
    """Return the decision with the results on ranking, and any version that the next one must match too."""
    best_version = None
    for index, pair in enumerate(pairs):
        candidate, reference, is_champion = pair.candidate, pair.reference, index == 0
        if not is_champion and candidate.corpus is None:
            # A refresh has the champion's vectors, which were already compared with this reference.
            best_version = reference.number
            continue
        if not is_champion and decision.status == "promoted":
            decision = decision.with_results(data_checks.check_session_coherence(pair))
        if decision.status != "promoted":  # Cases from a corrupt log would give misleading metrics.
            continue
        if not is_champion and candidate.is_update:
            # An update has no holdout model, so the comparison is deferred to the next full training.
            best_version = reference.number
            continue
        plan_results = compare_ranking(pair, settings, run_all_plans=is_champion)
        decision = decision.with_results(check_ranking(pair, plan_results, settings))
        comparisons = plan_results[0] if plan_results else []
        if comparisons and decision.comparison is None:
            decision = replace(decision, comparison=comparisons[0])
        is_worse = has_holdout_loss(comparisons) or _is_less_coherent(decision, reference)
        if is_worse and candidate.corpus is not None:
            best_version = reference.number
    return decision, best_version


def _is_less_coherent(decision: GateDecision, reference: ModelVersion) -> bool:
    """Return whether the candidate's sessions were less coherent than `reference`'s, by any margin."""
    return any(
        result.observed < 1
        for result in decision.results
        if result.code is MetricCode.COHERENCE_RATIO and result.reference_name == reference.name
    )
