"""Evaluates models and baselines on the same cases, and builds the evaluation report."""

from collections.abc import Collection, Mapping

from trailvec.data.cases import Cases
from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_memory
from trailvec.data.ordering import order_for_evaluation
from trailvec.data.ragged import FloatArray
from trailvec.evaluation.case_ranking import RankingVariant, rank_variants
from trailvec.evaluation.metrics import (
    DIFFERENCE_KEYS,
    HIT_RATE,
    MRR,
    aggregate_metrics,
    build_slice_masks,
    compute_paired_difference,
    find_target_ranks,
    flatten_difference,
)
from trailvec.evaluation.page_lists import add_page_list_reports
from trailvec.evaluation.relations.reports import add_relation_reports
from trailvec.evaluation.splits import (
    MIN_EVALUATION_CASES,
    ListType,
    build_skipped_report,
    get_list_types,
    map_corpus_to_model,
    sample_period_cases,
)
from trailvec.evaluation.verdict import (
    IDS_ONLY_NAME,
    format_similar_verdict,
    format_vectors_name,
    format_verdict,
)
from trailvec.model import Model
from trailvec.model.metadata import MAX_REPEAT_FRACTION, EvaluationReport, MetricDifference, Metrics
from trailvec.ranking.config import BaseScorerConfig, RankerConfig
from trailvec.ranking.trending import ALL_TIME_SALES
from trailvec.settings import Settings

MIN_ITEMS_FOR_HIT_RATE = 200
"""Items below which the verdict uses MRR. Twenty slots hold so much of them that hit rates saturate."""
_DEFAULT_BASELINES = {
    "popularity": RankerConfig(name="popularity", base=BaseScorerConfig(score=None, decay=1, popularity=1))
}


def evaluate_models(
    models: Mapping[str, Model], corpus: Corpus, since: int, settings: Settings
) -> EvaluationReport:
    """Order `corpus` for evaluation, and return the result of `evaluate_on_ordered_corpus` for it."""
    ordered_corpus = order_for_evaluation(corpus, settings.resolved_task, settings.seed)
    return evaluate_on_ordered_corpus(models, ordered_corpus, since, settings)


def evaluate_on_ordered_corpus(
    models: Mapping[str, Model],
    corpus: Corpus,
    since: int,
    settings: Settings,
    baseline_model: Model | None = None,
) -> EvaluationReport:
    """Return the report on recommendations, similar items and relations, with its verdict.

    Args:
        models: The models by display name. The first is the subject, which the others are compared with.
        corpus: The sessions, as `order_for_evaluation` returns them.
        since: The start of the test period, in the unit of `find_split_boundaries`.
        settings: The run's settings.
        baseline_model: The model whose baselines and counts are used. By default it is the subject.
    """

    def evaluate_list_type(list_type: ListType) -> EvaluationReport:
        cases = sample_period_cases(corpus, settings, list_type, since)
        return evaluate_cases(models, corpus, cases, list_type, settings.thread_count, baseline_model)

    recommend, similar = get_list_types(settings)
    report, similar_report = evaluate_list_type(recommend), evaluate_list_type(similar)
    if not report.evaluated:
        return report
    lists_hold_user_items = recommend.query_type == "history" and not recommend.exclude_seen
    if lists_hold_user_items or report.repeat_fraction > MAX_REPEAT_FRACTION:
        # Repeats fill these lists, so new items are evaluated on lists that exclude them.
        new_report = evaluate_list_type(recommend.restrict_to_new_items())
        if new_report.evaluated:
            metrics = _select_metrics("new_to_user", new_report, (HIT_RATE, recommend.metric, "coverage"))
            report = report.with_changes(new_to_user=new_report, metrics=report.metrics | metrics)
    report = report.with_changes(verdict=format_verdict(report))
    subject = next(iter(models.values()))
    if ALL_TIME_SALES in subject.arrays:  # An external model has no sales.
        report = add_page_list_reports(report, subject, corpus, settings, since)
    if similar_report.evaluated:
        similar_report = similar_report.with_changes(verdict=format_similar_verdict(similar_report))
        metrics = _select_metrics("similar", similar_report, (HIT_RATE, MRR, "coverage", "popularity_bias"))
        report = report.with_changes(
            similar=similar_report,
            verdict=f"{report.verdict} {similar_report.verdict}",
            metrics=report.metrics | metrics,
        )
    return add_relation_reports(report, models, corpus, since, settings)


def evaluate_cases(
    models: Mapping[str, Model],
    corpus: Corpus,
    cases: Cases,
    list_type: ListType,
    thread_count: int,
    baseline_model: Model | None = None,
) -> EvaluationReport:
    """Return the metrics of each model, its vectors and the baselines on one set of cases, with no verdict.

    Args:
        models: The models by display name. The first is the subject, which the others are compared with.
        corpus: The corpus whose item indices `cases` use.
        cases: The cases. With under MIN_EVALUATION_CASES queries, the report only says so.
        list_type: The type of list that the cases query.
        thread_count: The number of threads for ranking.
        baseline_model: The model whose baselines and counts are used. By default it is the subject.
    """
    query_count = len(cases.queries)
    if query_count < MIN_EVALUATION_CASES:
        return build_skipped_report(query_count)
    release_memory()
    subject_name, subject = next(iter(models.items()))
    subject_cases = cases.remap_items(map_corpus_to_model(subject, corpus))
    slices = build_slice_masks(subject_cases, subject.retriever.counts)
    ranks: dict[str, FloatArray] = {}
    metrics: dict[str, Metrics] = {}

    def evaluate_variants(model: Model, variants: Mapping[str, RankingVariant]) -> None:
        model_cases = cases.remap_items(map_corpus_to_model(model, corpus))
        variant_lists = rank_variants(model, list(variants.values()), model_cases, thread_count)
        for name, lists in zip(variants, variant_lists, strict=True):
            ranks[name] = find_target_ranks(lists, model_cases.targets)
            metrics[name] = aggregate_metrics(ranks[name], lists, len(model.retriever.id_map), cases, slices)

    has_event_details = cases.queries.times is not None or cases.queries.event_type_codes is not None
    for name, model in models.items():
        deployed_ranker = model.rankers[list_type.name].deployed
        variants = {name: RankingVariant(list_type, deployed_ranker)}
        if model is subject and deployed_ranker.sources and has_event_details:
            variants[IDS_ONLY_NAME] = RankingVariant(list_type, deployed_ranker, is_ids_only=True)
        vector_ranker = model.retriever.get_ranker(list_type.name, blend=False)
        variants[format_vectors_name(name)] = RankingVariant(list_type, vector_ranker)
        evaluate_variants(model, variants)
        model.retriever.clear_tables()
        release_memory()
    baseline_model = baseline_model or subject
    baselines = baseline_model.rankers[list_type.name].baselines or _DEFAULT_BASELINES
    evaluate_variants(
        baseline_model, {name: RankingVariant(list_type, ranker) for name, ranker in baselines.items()}
    )
    metric = list_type.metric or (HIT_RATE if len(subject.vocabulary) >= MIN_ITEMS_FOR_HIT_RATE else MRR)

    def compare_rankers(name: str, other_name: str) -> MetricDifference:
        return compute_paired_difference(
            metric, ranks[name], ranks[other_name], cases.session_indices, cases.weights, cases.target_counts
        )

    subject_vectors = format_vectors_name(subject_name)
    report = EvaluationReport(
        evaluated=True,
        verdict="",
        cases=query_count,
        slices={name: int(mask.sum()) for name, mask in slices.items()},
        unseen_targets=float((subject_cases.targets < 0).mean()),
        rankers=metrics,
        best_baseline=max(sorted(baselines), key=lambda name: metrics[name][metric]),
        differences={name: compare_rankers(subject_name, name) for name in ranks if name != subject_name},
        vector_differences={
            name: compare_rankers(subject_vectors, format_vectors_name(name))
            for name in models
            if name != subject_name
        },
        metrics={},
    )
    return report.with_changes(metrics=_flatten_metrics(report, subject_name, baselines))


def _flatten_metrics(report: EvaluationReport, subject_name: str, baseline_names: Collection[str]) -> Metrics:
    """Return the metrics by MLflow key: the subject's, and with a prefix its variants' and the baselines'."""
    metrics = {"test_cases": report.cases, "unseen_targets": report.unseen_targets}
    metrics |= report.rankers[subject_name]
    names_by_prefix = {"vectors": format_vectors_name(subject_name), "ids_only": IDS_ONLY_NAME}
    names_by_prefix |= {name: name for name in baseline_names}
    for prefix, name in names_by_prefix.items():
        metrics |= {f"{prefix}.{key}": value for key, value in report.rankers.get(name, {}).items()}
        if difference := report.differences.get(name):
            metrics |= flatten_difference(prefix, difference)
    return metrics


def _select_metrics(prefix: str, report: EvaluationReport, metric_names: Collection[str | None]) -> Metrics:
    """Return `report`'s differences and its values of `metric_names`, with `prefix` on their keys."""
    suffixes = {*metric_names, *DIFFERENCE_KEYS}
    return {
        f"{prefix}.{key}": value
        for key, value in report.metrics.items()
        if key.rpartition(".")[2] in suffixes
    }
