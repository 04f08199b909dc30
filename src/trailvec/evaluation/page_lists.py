"""Adds the evaluations of `trending` and `rank` to a run's report."""

from trailvec.data.corpus import Corpus
from trailvec.evaluation.metrics import HIT_RATE, METRIC_K, MRR
from trailvec.evaluation.reranking import CANDIDATE_COUNT, evaluate_reranking
from trailvec.evaluation.trending import evaluate_trending
from trailvec.evaluation.verdict import format_difference
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport
from trailvec.settings import Settings

_VERDICT_TEMPLATES = frozendict(
    trending=(
        "Recent best sellers, which an empty query gets too: "
        f"HR@{METRIC_K} {{value:.1%}} against {{baseline:.1%}} for all-time best sellers ({{difference}})."
    ),
    rank=(
        f"Re-ranking {CANDIDATE_COUNT} candidates: "
        f"MRR@{METRIC_K} {{value:.1%}} against {{baseline:.1%}} in order of popularity ({{difference}})."
    ),
)


def add_page_list_reports(
    report: EvaluationReport, model: Model, corpus: Corpus, settings: Settings, since: int
) -> EvaluationReport:
    """Return `report` with both evaluations. Its verdict gains a sentence if one loses to popularity.

    Args:
        report: The evaluation of `model`'s recommendations.
        model: The model, trained on events before `since`.
        corpus: The sessions, as `order_for_evaluation` returns them.
        settings: The run's settings.
        since: The start of the test period.
    """
    for name, evaluate_list, metric in (
        ("trending", evaluate_trending, HIT_RATE),
        ("rank", evaluate_reranking, MRR),
    ):
        list_report = evaluate_list(model, corpus, settings, since)
        if not list_report.evaluated:
            continue
        difference = list_report.differences["popularity"]
        verdict = _VERDICT_TEMPLATES[name].format(
            value=list_report.rankers["model"][metric],
            baseline=list_report.rankers["popularity"][metric],
            difference=format_difference(difference),
        )
        report = report.with_changes(
            verdict=f"{report.verdict} {verdict}" if difference.high < 0 else report.verdict,
            metrics=report.metrics | {f"{name}.{key}": value for key, value in list_report.metrics.items()},
            **{name: list_report.with_changes(verdict=verdict)},
        )
    return report
