"""The conclusions that head the report's sections."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from trailvec.evaluation.metrics import HIT_RATE, METRIC_K
from trailvec.evaluation.verdict import BASELINE_DISPLAY_NAMES, IDS_ONLY_NAME, format_vectors_name
from trailvec.model.metadata import EvaluationReport, MetricDifference, ModelMetadata
from trailvec.report.context import RegistryStatus

_DISPLAY_NAMES = {
    "model": "this model",
    "vectors": "its vectors alone",
    IDS_ONLY_NAME: "queries with ids only",
    "popularity": "best sellers",
    "covisitation": "co-visitation",
    "cooccurrence": "co-occurrence",
    "ease": "a linear model (EASE)",
}
_STATUS_DESCRIPTIONS = {
    "rejected": "was rejected: it failed the gate",
    "held": "passed the gate, but another version was pinned",
    "challenger": "passed the gate, and was registered as a challenger only",
    "superseded": "was superseded by a version with newer data, or by a change during its run",
    "promoted": "passed the gate",
}
_RUNTIME_SETTINGS = ("store", "threads", "memory_limit", "cache_limit")
"""These do not affect a model, so a change in them is not listed."""

type Tone = Literal["good", "bad", "neutral"]


class Summary(NamedTuple):
    """A conclusion. Its tone selects the colour of the box that shows it."""

    tone: Tone
    headline: str
    detail: str = ""


def summarize_status(metadata: ModelMetadata, registry_status: RegistryStatus | None) -> Summary:
    """Return whether the version was the champion, and why. A page is read later, so it uses the past tense.

    Args:
        metadata: The version's metadata.
        registry_status: Its state when the page was written, or None if the registry was not read.
    """
    version = metadata.model_version
    if version is None:
        return Summary("neutral", "This model is not a registered version.")
    status = registry_status.status if registry_status else metadata.gate.status
    outcome = f"Version {version} {_STATUS_DESCRIPTIONS.get(status or '', 'had no recorded decision')}."
    tone: Tone = "bad" if status == "rejected" else "neutral"
    if registry_status is None:
        return Summary(tone, outcome, "The registry was not read, so this page cannot name the champion.")
    champion = registry_status.champion
    champion_name = f"version {champion}" if champion else "no version"
    champion_sentence = f"On {registry_status.as_of:%Y-%m-%d at %H:%M} UTC, {champion_name} was the champion."
    if champion == version and status == "promoted":
        return Summary("good", champion_sentence, outcome)
    if champion == version:
        return Summary("neutral", champion_sentence, f"{outcome} It was then promoted manually.")
    if status == "promoted":
        return Summary(tone, f"Version {version} was promoted, and later replaced.", champion_sentence)
    return Summary(tone, outcome, champion_sentence)


def summarize_quality(report: EvaluationReport, is_rejected: bool = False) -> Summary:
    """Return whether the first ranker of report is significantly better than the best baseline.

    Args:
        report: The evaluation.
        is_rejected: Whether the gate rejected the version, whose own test cases then prove nothing.
    """
    if not report.evaluated:
        return Summary("neutral", "Not known: this model was not evaluated.", report.verdict)
    scope = _describe_scope(report)
    report = report.headline
    subject = next(iter(report.rankers))
    baseline = str(report.best_baseline)
    hit_rates = {name: metrics[HIT_RATE] for name, metrics in report.rankers.items()}
    difference = report.differences[baseline]
    detail = (
        f"On {report.cases:,} held-out cases, its top {METRIC_K} held the item that the user chose "
        f"{hit_rates[subject]:.1%} of the time. The best baseline, {get_display_name(baseline)}, "
        f"scored {hit_rates[baseline]:.1%}.{scope}"
    )
    if difference.metric != HIT_RATE:
        detail += " The verdict uses a metric that also depends on the item's rank."
    for name in report.vector_differences:
        detail += (
            f" {subject} was {_describe_difference(report.differences[name])} {name} ({hit_rates[name]:.1%})."
        )
    tone = _get_tone(difference)
    if is_rejected and tone != "bad":
        return Summary(
            "neutral", "Not known: the test cases come from the log of a rejected version.", detail
        )
    headlines = {
        "good": "Yes. They beat the best baseline.",
        "bad": "No. A baseline did better.",
        "neutral": "They were about as good as the best baseline.",
    }
    return Summary(tone, headlines[tone], detail)


def summarize_comparison(report: EvaluationReport, names: tuple[str, str]) -> Summary:
    """Return whether the ranker names[0] of report is significantly better or worse than names[1]."""
    subject, reference = names
    scope = _describe_scope(report)
    report = report.headline
    difference = report.differences[reference]
    subject_rate, reference_rate = (report.rankers[name][HIT_RATE] for name in names)
    return Summary(
        _get_tone(difference),
        f"{subject} was {_describe_difference(difference)} {reference}.",
        f"On the same cases, its top {METRIC_K} held the target item "
        f"{subject_rate:.1%} of the time, against {reference_rate:.1%}.{scope}",
    )


def iter_list_summaries(report: EvaluationReport) -> Iterator[tuple[str, EvaluationReport]]:
    """Yield a sentence against its best baseline, and the evaluation, for each further list of report."""
    evaluations = {
        "Its recommendations of items new to the user": report.new_to_user,
        "Its similar items": report.similar,
        **{f"Its {relation}s": evaluation for relation, evaluation in report.relations.items()},
        "Its fallback lists for rare items": report.rare_items,
        "Its trending lists, which an empty query also gets,": report.trending,
        "Its re-ranked candidates": report.rank,
    }
    for title, evaluation in evaluations.items():
        if evaluation and evaluation.evaluated:
            baseline = str(evaluation.best_baseline)
            outcome = _describe_difference(evaluation.differences[baseline])
            yield f"{title} were {outcome} the baseline, {get_display_name(baseline)}.", evaluation


def get_display_name(ranker_name: str) -> str:
    """Return the page's name for a key of EvaluationReport.rankers."""
    model_name = ranker_name.removesuffix(format_vectors_name(""))
    if model_name != ranker_name:
        return f"{model_name}, vectors alone"
    return _DISPLAY_NAMES.get(ranker_name) or BASELINE_DISPLAY_NAMES.get(ranker_name, ranker_name)


def iter_input_changes(current: ModelMetadata, previous: ModelMetadata) -> Iterator[tuple[str, Any, Any]]:
    """Yield (name, current value, previous value) for the sizes of the data and each setting that differs."""
    if current.ledger and previous.ledger:
        for name in ("events", "sessions", "items"):
            yield name.capitalize(), f"{current.ledger[name]:,}", f"{previous.ledger[name]:,}"
        if current.ledger.get("span") and previous.ledger.get("span"):
            yield "Last event", _get_last_event_date(current), _get_last_event_date(previous)
    for name, value in current.settings.items():
        if previous.settings.get(name, value) != value and name not in _RUNTIME_SETTINGS:
            yield f"Setting {name}", value, previous.settings[name]


def _get_last_event_date(metadata: ModelMetadata) -> str:
    _, last_event_time = metadata.ledger["span"]
    return str(last_event_time)[: len("2026-01-31")]


def _get_tone(difference: MetricDifference) -> Tone:
    """Return "neutral" unless the confidence interval of difference excludes 0."""
    if difference.low > 0:
        return "good"
    return "bad" if difference.high < 0 else "neutral"


def _describe_difference(difference: MetricDifference) -> str:
    return {"good": "better than", "bad": "worse than", "neutral": "about as good as"}[_get_tone(difference)]


def _describe_scope(report: EvaluationReport) -> str:
    """Return a sentence, after a space, if the headline of report is on new items only, or else nothing."""
    if not report.leads_with_new_items:
        return ""
    return f" These cases exclude the {report.repeat_fraction:.0%} that repeat one of the user's own items."
