"""Renders the gate's results as text.

A template's named fields are attributes of `CheckResult`, and its numbered fields index `subjects`. The name
that starts each reason is documented in docs/gate.md and stored in the registry, so it must not change.
"""

from collections.abc import Mapping
from datetime import date
from enum import Enum
from itertools import groupby

from trailvec.evaluation.metrics import HIT_RATE, NDCG
from trailvec.gate import thresholds
from trailvec.gate.results import CheckResult, FailureCode, MetricComparison, NoteCode, SkipCode

MAX_LISTED_DAYS = 3
"""Successive rejected days with one reason name that are described one by one. More are summarized."""

_EVENT_COUNT = "{observed:,} events where about {baseline:,.0f} are expected"
_ROW_COUNT = "it has {observed:,} rows, and the champion read {baseline:,}"
_DAY_COHERENCE = "is {observed:.0%} of the baseline, and {threshold:.0%} is required"
_DAY_TEMPLATES: dict[Enum, tuple[str, str]] = {
    FailureCode.NO_EVENTS: ("missing", "it has no events, where about {baseline:,.0f} are expected"),
    FailureCode.ALL_ROWS_LOST: ("missing", _ROW_COUNT),
    FailureCode.ROWS_LOST: ("cut short", _ROW_COUNT),
    FailureCode.TOO_FEW_EVENTS: ("cut short", _EVENT_COUNT),
    FailureCode.OUTAGE: (
        "cut short",
        _EVENT_COUNT + ", and none in hours that normally hold {traffic_fraction:.0%} of the traffic",
    ),
    FailureCode.LOW_VOLUME: (
        "low volume",
        "{observed:,} sessions where about {baseline:,.0f} are expected, as when one platform's events are "
        "missing",
    ),
    FailureCode.FOREIGN_IDS: ("foreign ids", "{observed:.0%} of its events are on items never seen before"),
    FailureCode.ALTERED_IDS: (
        "altered ids",
        "{observed:.0%} of its events are on known ids that are truncated or in another case",
    ),
    FailureCode.REPLACED_IDS: (
        "replaced ids",
        "{observed:.0%} of its sessions hold only items never seen before, instead of known items",
    ),
    FailureCode.DUPLICATES: ("duplicates", "{observed:.0%} of its rows duplicate another row"),
    FailureCode.MISSING_EVENT_TYPE: ("event mix", "it has no {0!r} events, unlike every recent day"),
    FailureCode.EVENT_MIX: ("event mix", "{observed:.0%} of its events differ in type from any recent day's"),
    FailureCode.SESSION_LENGTH: (
        "broken sessions",
        "{observed:,.1f} events per session, where {baseline:,.1f} are expected",
    ),
    FailureCode.DOMINANT_ITEM: (
        "one item",
        "it is in {observed:.0%} of the sessions, and at most {threshold:.0%} is expected of any item",
    ),
    FailureCode.ITEM_COHERENCE: ("scrambled", "the coherence of its item pairs " + _DAY_COHERENCE),
    FailureCode.REPEAT_COHERENCE: (
        "scrambled",
        "the rate at which its users return to their items " + _DAY_COHERENCE,
    ),
}
"""For each code, the reason's name and the template of its description."""

_SESSION_REMEDY = " Check the item, user, session and time columns."
_LOG_COHERENCE = "is {observed:.0%} of {reference_name}'s, and {threshold:.0%} is required." + _SESSION_REMEDY
_MAX_FRACTION = "against {reference_name}'s {baseline:.0%}, and at most {threshold:.0%} is allowed."
_MIN_FRACTION = "against {reference_name}'s {baseline:.0%}, and {threshold:.0%} is required."
_MIN_COUNT = "against {reference_name}'s {baseline:,}, and {threshold:,.0f} are required."
_SURGE = (
    "{0!r:.60} is in {observed:.0%} of the best sellers' lists, against {baseline:.0%} in {reference_name}"
)
_TEMPLATES: dict[Enum, str] = {
    FailureCode.FOREIGN_IDS: (
        "Item ids: only {observed:.0%} of events are on items that this log and the champion share, and "
        "{threshold:.0%} is required. If it is another log, give it its own --name."
    ),
    FailureCode.ALTERED_IDS: (
        "Item ids: {observed:.0%} of events are on ids of {reference_name} that are truncated or in another "
        "case."
    ),
    FailureCode.TOO_FEW_EVENTS: (
        "Volume: the log has {observed:,} events, against the champion's {baseline:,}, and {threshold:,.0f} "
        "are required."
    ),
    FailureCode.EARLIER_END: "Freshness: the log ends on {0}, and the champion's on {1}.",
    FailureCode.SESSION_LENGTH: (
        "Sessions: they hold {observed:,.1f} events on average, and the champion's held {baseline:,.1f}. "
        "Check the user, session and time columns."
    ),
    FailureCode.EVENT_MIX: (
        "Event mix: {observed:.0%} of events differ in type from the champion's, and at most {threshold:.0%} "
        "is allowed."
    ),
    FailureCode.DUPLICATES: (
        "Duplicates: {observed:.0%} of rows duplicate another row, against the champion's {baseline:.0%}."
    ),
    FailureCode.ORDER_LOST: (
        "Order: events within sessions are sorted by item id or share one time, unlike {reference_name}'s."
    ),
    FailureCode.ITEM_COHERENCE: "Scrambled log: the coherence of its item pairs " + _LOG_COHERENCE,
    FailureCode.CROSS_COHERENCE: (
        "Scrambled log: the coherence of its item pairs in {reference_name}'s sessions " + _LOG_COHERENCE
    ),
    FailureCode.REPEAT_COHERENCE: (
        "Scrambled log: the rate at which users return to their items " + _LOG_COHERENCE
    ),
    FailureCode.RECORDED_HIT_RATE: (
        "Scrambled log: {reference_name} has HR@20 {observed:.1%} on it, against {baseline:.1%} on its own "
        "log, and {threshold:.1%} is required."
    ),
    FailureCode.COLLAPSED_VECTORS: "Health: all items have the same vector.",
    FailureCode.DIVERGED_LOSS: (
        "Health: the loss rose from {baseline:.3g} to {observed:.3g}. Lower learning_rate."
    ),
    FailureCode.NOT_EVALUATED: (
        "Evaluation: {reference_name} had {baseline:,} test cases, and this log has too few to fit a ranker."
    ),
    FailureCode.RANKING_LOSS: (
        "Ranking: {comparison}: a loss of {observed:.0%}, where gate_tolerance allows {threshold:.0%}."
    ),
    FailureCode.SAME_EVENTS_LOSS: (
        "Ranking: {comparison}: significantly worse on the same events, and gate_tolerance ({threshold:.0%}) "
        "applies only to new data."
    ),
    FailureCode.RARE_ITEMS: (
        f"Lists: {{observed:.0%}} of slots hold items with under {thresholds.RARE_ITEM_EVENTS} events, "
        + _MAX_FRACTION
    ),
    FailureCode.INACTIVE_ITEMS: (
        "Lists: {observed:.0%} of slots hold items with no recent event, " + _MAX_FRACTION
    ),
    FailureCode.LOW_REACH: (
        "Coverage: the items that it can show have {observed:.0%} of recent events, " + _MIN_FRACTION
    ),
    FailureCode.EMPTY_SLOTS: "Coverage: {observed:.0%} of slots are filled, " + _MIN_FRACTION,
    FailureCode.FEW_DISTINCT_ITEMS: "Coverage: lists hold {observed:,} distinct items, " + _MIN_COUNT,
    FailureCode.ATTRIBUTE_LOST: "Catalogue: {observed:,} items have a value for {0!r}, " + _MIN_COUNT,
    FailureCode.EXPOSURE_SURGE: (
        "Lists: " + _SURGE + ". Exposure over {threshold:.0%} requires a rise in demand."
    ),
    FailureCode.REQUIRED_PAIR: (
        "Pairs: {1!r:.60} is not among the first {threshold} neighbours of {0!r:.60}, which violates "
        "required_pairs."
    ),
    FailureCode.FORBIDDEN_PAIR: (
        "Pairs: {1!r:.60} is neighbour {observed} of {0!r:.60}, which violates forbidden_pairs."
    ),
    FailureCode.MORE_PAIR_RULES: "Pairs: {observed:,} more rules are violated.",
    NoteCode.EARLIER_CUTOFF: "The champion has newer data, so it is not replaced.",
    NoteCode.EXCLUDED_DAYS: "Rejected days are excluded: {observed}, up to {0}.",
    NoteCode.NO_NEW_EVENTS: "The log has no event that is newer than the champion's.",
    NoteCode.NO_CATALOG: "This version has no catalogue, and {reference_name} has one.",
    NoteCode.EXPLAINED_SURGE: (
        _SURGE + ", and {traffic_fraction:.0%} of the users since then viewed or bought it."
    ),
    NoteCode.UNKNOWN_FORBIDDEN_ITEMS: (
        "The model lacks {observed:,} of the items in forbidden_pairs, such as {0!r:.60}."
    ),
}

_SESSION_CHECK = "the sessions against {reference_name}'s"
_RANKING_CHECK = "ranking against {reference_name}"
_SKIP_TEMPLATES: dict[Enum, tuple[str, str]] = {
    SkipCode.NO_CHAMPION: ("data and ranking against a champion", "{0}"),
    SkipCode.INCOMPARABLE_DAYS: (
        "the days",
        "the champion's log has another timezone, or only one log has times",
    ),
    SkipCode.CHANGED_SETTING: ("the log's totals", "{0} differs from the champion's"),
    SkipCode.NO_SNAPSHOT_FOR_SESSIONS: (_SESSION_CHECK, "its snapshot is missing or corrupt"),
    SkipCode.TOO_FEW_PAIRS: (_SESSION_CHECK, "too few sessions have two events"),
    SkipCode.NO_SNAPSHOT_FOR_RANKING: (_RANKING_CHECK, "its snapshot is missing"),
    SkipCode.TOO_FEW_CASES: (_RANKING_CHECK, "under {threshold} cases are new to it"),
    SkipCode.NO_RANKER: (
        "the ranker against {reference_name}'s",
        "this run was not evaluated and has only vectors",
    ),
    SkipCode.TOO_FEW_LISTS: ("items that are in most lists", "there are under {threshold} lists"),
}
"""For each code, the templates of the check's name and of the cause."""

_METRIC_NAMES = {HIT_RATE: "HR@20", NDCG: "NDCG@20"}
_VARIANT_SUFFIXES = {
    "deployed": "",
    "new_items": " on items new to the user",
    "vectors": " of the vectors alone",
    "similar": " of similar items",
    "substitute": " of substitutes",
    "complement": " of complements",
}


def format_result(result: CheckResult) -> str:
    """Return the sentence for a failure, a skipped check or a note on the whole log or the model."""
    if not isinstance(result.code, SkipCode):
        return _fill_template(_TEMPLATES[result.code], result)
    _, cause_template = _SKIP_TEMPLATES[result.code]
    cause = _fill_template(cause_template, result)
    if result.code is SkipCode.NO_CHAMPION:  # The caller supplies the whole sentence.
        return cause
    return f"Not checked: {format_skipped_check(result)}, since {cause}."


def format_skipped_check(result: CheckResult) -> str:
    """Return the name of the check that `result` reports as skipped."""
    name_template, _ = _SKIP_TEMPLATES[result.code]
    return _fill_template(name_template, result)


def get_day_reason_name(failure: CheckResult) -> str:
    """Return the documented name of a day's failure, such as "cut short"."""
    name, _ = _DAY_TEMPLATES[failure.code]
    return name


def format_day_reason(failure: CheckResult) -> str:
    """Return the name and the description of a day's failure, as stored in its `DayDecision`."""
    name, template = _DAY_TEMPLATES[failure.code]
    return f"{name}: {_fill_template(template, failure)}"


def format_day_failures(failures: Mapping[date, CheckResult]) -> list[str]:
    """Return a sentence for each rejected day, or for each long run of days with one reason name.

    Args:
        failures: The failure of each rejected day, oldest first.
    """
    sentences = []
    for name, group in groupby(failures, lambda day: get_day_reason_name(failures[day])):
        days = list(group)
        if len(days) > MAX_LISTED_DAYS:
            sentences.append(f"{len(days)} days from {days[0]} to {days[-1]}, {name}.")
        else:
            sentences += [f"{day}, {format_day_reason(failures[day])}." for day in days]
    return sentences


def format_comparison(comparison: MetricComparison) -> str:
    """Return a clause with the metric, both models' values and the cases of `comparison`."""
    subject = _METRIC_NAMES[comparison.metric] + _VARIANT_SUFFIXES[comparison.list_variant]
    if comparison.is_final_model:
        subject += " in the final model, which has trained on the cases,"
    return (
        f"{subject} is {comparison.candidate_value:.1%} against {comparison.reference_name}'s "
        f"{comparison.reference_value:.1%}, on {comparison.case_count:,} {comparison.case_description}"
    )


def _fill_template(template: str, result: CheckResult) -> str:
    comparison = format_comparison(result.comparison) if result.comparison else None
    return template.format(*result.subjects, **vars(result) | {"comparison": comparison})
