"""The text that is rendered from the gate's typed results."""

from dataclasses import replace
from datetime import date

import pytest

from trailvec.evaluation.metrics import HIT_RATE
from trailvec.gate.day_decisions import DayCheckResult
from trailvec.gate.decision import GateDecision
from trailvec.gate.messages import format_day_reason, format_result
from trailvec.gate.results import CheckResult, FailureCode, MetricComparison, NoteCode, SkipCode

COMPARISON = MetricComparison("deployed", HIT_RATE, 0.3, 0.4, 0.01, 500, "version 1", "cases", "neither")
DAY_REASON_NAMES = {
    FailureCode.NO_EVENTS: "missing",
    FailureCode.ALL_ROWS_LOST: "missing",
    FailureCode.OUTAGE: "cut short",
    FailureCode.ROWS_LOST: "cut short",
    FailureCode.LOW_VOLUME: "low volume",
    FailureCode.REPLACED_IDS: "replaced ids",
    FailureCode.MISSING_EVENT_TYPE: "event mix",
    FailureCode.DOMINANT_ITEM: "one item",
}
SHARED_REASON_NAMES = {
    FailureCode.TOO_FEW_EVENTS: "cut short",
    FailureCode.FOREIGN_IDS: "foreign ids",
    FailureCode.ALTERED_IDS: "altered ids",
    FailureCode.DUPLICATES: "duplicates",
    FailureCode.EVENT_MIX: "event mix",
    FailureCode.SESSION_LENGTH: "broken sessions",
    FailureCode.ITEM_COHERENCE: "scrambled",
    FailureCode.REPEAT_COHERENCE: "scrambled",
}


def build_result(code):
    return CheckResult(code, 1, 2, 3, "version 1", ("First.", "second"), 0.5, COMPARISON)


def test_day_reasons_keep_their_stored_names():
    for code, name in (DAY_REASON_NAMES | SHARED_REASON_NAMES).items():
        assert format_day_reason(build_result(code)).startswith(f"{name}: ")


def test_every_other_code_has_its_own_sentence():
    codes = [code for code in (*FailureCode, *SkipCode, *NoteCode) if code not in DAY_REASON_NAMES]
    sentences = {format_result(build_result(code)) for code in codes}
    assert len(sentences) == len(codes)
    assert all(sentence.endswith(".") for sentence in sentences)


@pytest.mark.parametrize("item_id", ["gate_tolerance", "{observed}"])
def test_item_id_does_not_change_how_the_summary_is_rendered(item_id):
    surge = replace(build_result(FailureCode.EXPOSURE_SURGE), subjects=(item_id,))
    summary = GateDecision(0.1, "version 1", (surge,)).summary
    assert summary.startswith(f"Against version 1: Lists: {item_id!r} is in")
    assert summary.endswith("; in ranking, gate_tolerance allows a loss of 10%.")


def test_summary_of_a_ranking_loss_names_the_tolerance_once():
    loss = CheckResult(FailureCode.RANKING_LOSS, 0.25, 0.1, comparison=COMPARISON)
    assert GateDecision(0.1, "version 1", (loss,)).summary == (
        "Ranking: HR@20 is 30.0% against version 1's 40.0%, on 500 cases: a loss of 25%, where "
        "gate_tolerance allows 10%."
    )


def test_record_lists_day_failures_first_and_added_notes_last():
    days = DayCheckResult({date(2025, 3, 1): CheckResult(FailureCode.NO_EVENTS, baseline=1200)})
    results = CheckResult(FailureCode.COLLAPSED_VECTORS), CheckResult(NoteCode.NO_NEW_EVENTS)
    assert GateDecision(0.1, "version 1", results, days).with_notes("Added.").to_record().to_json() == {
        "status": "rejected",
        "reasons": [
            "2025-03-01, missing: it has no events, where about 1,200 are expected.",
            "Health: all items have the same vector.",
        ],
        "notes": ["The log has no event that is newer than the champion's.", "Added."],
        "rejected_days": ["2025-03-01"],
    }
