"""Renders an evaluation report as a verdict in sentences, and as text tables."""

from trailvec.evaluation.metrics import HIT_RATE, HIT_RATE_AT_10, METRIC_K, MRR, NDCG, NDCG_AT_10
from trailvec.model.metadata import EvaluationReport, MetricDifference

IDS_ONLY_NAME = "ids only"
"""The name of the subject's results on queries without times and event types."""
NO_FALLBACK_NAME = "no fallback"
"""The name of the subject's results on rare items if its ranker ranks them."""
BASELINE_DISPLAY_NAMES = {
    "popularity": "popularity",
    "recent_popularity": "recent best sellers",
    "covisitation": "co-visitation",
    "buy_again": "buying again",
    "cooccurrence": "co-occurrence",
    "ease": "EASE",
}
_COLUMN_TITLES = {
    HIT_RATE_AT_10: "HR@10",
    HIT_RATE: f"HR@{METRIC_K}",
    MRR: f"MRR@{METRIC_K}",
    NDCG: f"NDCG@{METRIC_K}",
    NDCG_AT_10: "NDCG@10",
    "coverage": "coverage",
    "popularity_bias": "pop. bias",
    **{f"{HIT_RATE}_{name}": f"HR {name}" for name in ("head", "tail", "cold", "repeat", "new")},
}


def format_vectors_name(model_name: str) -> str:
    """Return the name under which a report holds the results of `model_name`'s vector ranker."""
    return "vectors" if model_name == "model" else f"{model_name} vectors"


def format_verdict(report: EvaluationReport) -> str:
    """Return sentences that compare the subject of `report` with the best baseline, the headline first."""
    subject, headline = _get_subject_name(report), report.headline
    metric = _get_best_baseline(report)[1].metric
    title = "the model" if subject == "model" else subject
    if report.leads_with_new_items:
        title = f"on items new to the user, {title}"
    comparison = _format_comparison(headline, report.leads_with_new_items, "the best baseline, ")
    sentences = [f"{title[0].upper()}{title[1:]} {comparison} on {headline.cases:,} test cases."]
    popularity_baselines = headline.differences.keys() & {"popularity", "recent_popularity"}
    if any(headline.differences[name].low <= 0 for name in popularity_baselines):
        sentences.append("It is no better than popularity: a list of best sellers does as well.")
    if report.leads_with_new_items:
        sentences.append(
            f"On all targets, of which {report.repeat_fraction:.0%} repeat an item of the query, "
            f"it {_format_comparison(report, excludes_seen=False)}."
        )
    elif report.new_to_user:
        new_item_comparison = _format_comparison(report.new_to_user, excludes_seen=True)
        sentences.append(f"On items new to the user, it {new_item_comparison}.")
    elif f"{metric}_new" in report.rankers[subject] and report.slices["repeat"] and report.slices["new"]:
        values = _format_values(report, f"{metric}_new")
        sentences.append(f"On the {report.slices['new']:,} targets new to their session: {values}.")
    if IDS_ONLY_NAME in report.rankers:
        sentences.append(f"Asked with ids only: {report.rankers[IDS_ONLY_NAME][metric]:.1%}.")
    sentences.append(f"The vectors alone: {report.rankers[format_vectors_name(subject)][metric]:.1%}.")
    return " ".join(sentences)


def format_similar_verdict(report: EvaluationReport) -> str:
    """Return the sentence on the subject against the best baseline, for a `report` on similar items."""
    baseline, difference = _get_best_baseline(report)
    vector_value = report.rankers[format_vectors_name(_get_subject_name(report))][difference.metric]
    return (
        f"Its similar items {_format_outcome(difference, is_plural=True)} {_get_display_name(baseline)}: "
        f"weighted {_format_values(report, difference.metric)} ({format_difference(difference)}), and "
        f"{vector_value:.1%} by the vectors alone."
    )


def format_relation_verdict(relation: str, report: EvaluationReport, case_description: str) -> str:
    """Return the sentence on one relation against counting.

    Args:
        relation: "substitute" or "complement".
        report: The relation's report.
        case_description: What its cases are, such as "purchases".
    """
    if not report.evaluated:
        return f"Its {relation}s have too few test cases to be evaluated."
    baseline, difference = _get_best_baseline(report)
    outcome = _format_outcome(difference, is_plural=True)
    return (
        f"Its {relation}s {outcome} {_get_display_name(baseline)} on {case_description}: "
        f"{_format_values(report, difference.metric)} ({format_difference(difference)})."
    )


def format_fallback_verdict(report: EvaluationReport) -> str:
    """Return the sentence on the fallback for rare items against having none."""
    return f"Its fallback for rare items {_format_comparison(report, excludes_seen=True)}."


def render_evaluation(report: EvaluationReport) -> str:
    """Render `report`: metrics in percent, the difference from each other model, and the verdict."""
    if not report.evaluated:
        return report.verdict
    lines = _render_table(report)
    if report.new_to_user:
        lines += [
            "",
            "Items new to the user, with the user's own items excluded:",
            *_render_table(report.new_to_user),
        ]
    if report.similar:
        lines += ["", "Similar items, with rare targets weighing more:", *_render_table(report.similar), ""]
    for relation, relation_report in report.relations.items():
        if relation_report.evaluated:
            lines += [f"{relation.capitalize()}s:", *_render_table(relation_report), ""]
    for list_report in (report.trending, report.rank):
        if list_report and list_report.verdict not in report.verdict:
            lines.append(list_report.verdict)
    return "\n".join([*lines, report.verdict])


def format_difference(difference: MetricDifference) -> str:
    """Return `difference` and its interval in percentage points."""
    return (
        f"{100 * difference.difference:+.1f} points, "
        f"95% interval {100 * difference.low:+.1f} to {100 * difference.high:+.1f}"
    )


def _get_subject_name(report: EvaluationReport) -> str:
    return next(iter(report.rankers))


def _get_best_baseline(report: EvaluationReport) -> tuple[str, MetricDifference]:
    """Return the best baseline's key, and the subject's difference from it."""
    baseline = str(report.best_baseline)
    return baseline, report.differences[baseline]


def _get_display_name(baseline: str) -> str:
    return BASELINE_DISPLAY_NAMES.get(baseline, baseline)


def _format_comparison(report: EvaluationReport, excludes_seen: bool, name_prefix: str = "") -> str:
    """Return a predicate such as "beats co-visitation: HR@20 ...", on the subject and the best baseline."""
    baseline, difference = _get_best_baseline(report)
    # Without a user's own items, the repeat baseline lists only popular items.
    name = _get_display_name("popularity" if excludes_seen and baseline == "buy_again" else baseline)
    return (
        f"{_format_outcome(difference)} {name_prefix}{name}: "
        f"{_format_values(report, difference.metric)} ({format_difference(difference)})"
    )


def _format_outcome(difference: MetricDifference, is_plural: bool = False) -> str:
    """Return the verb phrase for an interval that is above zero, is below it, or includes it."""
    if difference.low > 0:
        return "beat" if is_plural else "beats"
    if difference.high < 0:
        return "lose to" if is_plural else "loses to"
    return "are level with" if is_plural else "is level with"


def _format_values(report: EvaluationReport, metric: str) -> str:
    """Return the subject's and the best baseline's values of `metric`, which may be for one slice."""
    baseline, difference = _get_best_baseline(report)
    value = report.rankers[_get_subject_name(report)][metric]
    baseline_value = report.rankers[baseline][metric]
    return f"{_COLUMN_TITLES[difference.metric]} {value:.1%} against {baseline_value:.1%}"


def _list_other_models(report: EvaluationReport) -> list[str]:
    """Return the models that the subject is compared with, if `report` is on a relation."""
    if format_vectors_name(_get_subject_name(report)) in report.rankers:
        return []
    return [name for name in report.differences if name != report.best_baseline]


def _render_table(report: EvaluationReport) -> list[str]:
    """Return a line of metrics for each ranker, and a line for the difference from each other model."""
    subject, name_width = _get_subject_name(report), max(map(len, report.rankers))
    columns = {metric: title for metric, title in _COLUMN_TITLES.items() if metric in report.rankers[subject]}
    if not report.slices.get("repeat"):
        columns.pop(f"{HIT_RATE}_new", None)
    for metric in (HIT_RATE_AT_10, NDCG_AT_10):
        if all(difference.metric != metric for difference in report.differences.values()):
            columns.pop(metric, None)
    lines = [" " * name_width + "".join(f"  {title}" for title in columns.values())]
    for name, metrics in report.rankers.items():
        cells = (f"{100 * metrics[metric]:{len(title) + 2}.1f}" for metric, title in columns.items())
        lines.append(name.ljust(name_width) + "".join(cells))
    for name in report.vector_differences or _list_other_models(report):
        difference = report.differences[name]
        title = _COLUMN_TITLES[difference.metric]
        lines.append(f"{subject} against {name}: {title} {format_difference(difference)}")
    return lines
