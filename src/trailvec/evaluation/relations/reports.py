"""Evaluate substitutes and complements against counting, and the rare items' fallback against having none."""

from collections.abc import Mapping

from trailvec.data.corpus import Corpus
from trailvec.evaluation.case_ranking import rank_cases
from trailvec.evaluation.metrics import (
    HIT_RATE,
    HIT_RATE_AT_10,
    MRR,
    aggregate_metrics,
    compute_paired_difference,
    find_target_ranks,
    flatten_difference,
)
from trailvec.evaluation.relations.cases import build_rare_item_list_type, build_relation_list_type
from trailvec.evaluation.relations.fitting import set_rare_item_ranking
from trailvec.evaluation.splits import (
    MIN_EVALUATION_CASES,
    ListType,
    build_skipped_report,
    map_corpus_to_model,
    sample_period_cases,
)
from trailvec.evaluation.verdict import NO_FALLBACK_NAME, format_fallback_verdict, format_relation_verdict
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.relations import COUNTING_RANKERS, RELATIONS, has_cooccurrence_counts
from trailvec.settings import Settings
from trailvec.training.statistics.relation_labels import mask_purchase_types

_LOGGED_METRICS = (HIT_RATE_AT_10, HIT_RATE, MRR, "coverage", "popularity_bias")


def add_relation_reports(
    report: EvaluationReport, models: Mapping[str, Model], corpus: Corpus, since: int, settings: Settings
) -> EvaluationReport:
    """Return `report` with the results, verdicts and MLflow metrics of both relations and of the fallback.

    Args:
        report: The report on the same models and period.
        models: The models by display name. The first is the subject. If it has no co-occurrence counts, as
            an external model does not, `report` is returned unchanged.
        corpus: The sessions, as `order_for_evaluation` returns them.
        since: The start of the test period.
        settings: The run's settings.
    """
    subject_name, subject = next(iter(models.items()))
    if not has_cooccurrence_counts(subject.arrays):
        return report
    if mask_purchase_types(corpus, settings) is not None:
        case_description = "purchases"
    elif subject.retriever.content.product_types.has_types:
        case_description = "pairs within sessions"
    else:
        case_description = "pairs within sessions, which mix both relations"
    relations = {}
    for relation in RELATIONS:
        list_type = build_relation_list_type(relation, list(models.values()), settings)
        rankers = {
            name: (model, model.retriever.get_ranker("similar", relation=relation))
            for name, model in models.items()
        }
        rankers["cooccurrence"] = subject, COUNTING_RANKERS[relation]
        result = _compare_rankers(rankers, corpus, list_type, since, settings)
        relations[relation] = result.with_changes(
            verdict=format_relation_verdict(relation, result, case_description)
        )
    results = dict(relations)

    ranker = subject.rankers["similar"].deployed
    if not ranker.ranks_rare_items:
        rankers = {
            subject_name: (subject, ranker),
            NO_FALLBACK_NAME: (subject, set_rare_item_ranking(ranker, True)),
        }
        result = _compare_rankers(rankers, corpus, build_rare_item_list_type(subject), since, settings)
        if result.evaluated:
            results["rare_items"] = result.with_changes(verdict=format_fallback_verdict(result))
            report = report.with_changes(rare_items=results["rare_items"])
    metrics = {
        f"{name}.{key}": value for name, result in results.items() for key, value in result.metrics.items()
    }
    verdict = " ".join([report.verdict, *(result.verdict for result in results.values())])
    return report.with_changes(relations=relations, verdict=verdict, metrics=report.metrics | metrics)


def _compare_rankers(
    rankers: Mapping[str, tuple[Model, RankerConfig]],
    corpus: Corpus,
    list_type: ListType,
    since: int,
    settings: Settings,
) -> EvaluationReport:
    """Return a report with no verdict. The first of `rankers` is the subject, and the last the baseline."""
    cases = sample_period_cases(corpus, settings, list_type, since)
    if len(cases) < MIN_EVALUATION_CASES:
        return build_skipped_report(len(cases))
    ranks, metrics = {}, {}
    for name, (model, ranker) in rankers.items():
        model_cases = cases.remap_items(map_corpus_to_model(model, corpus))
        lists = rank_cases(model, list_type, ranker, model_cases, settings.thread_count)
        ranks[name] = find_target_ranks(lists, model_cases.targets)
        metrics[name] = aggregate_metrics(ranks[name], lists, len(model.retriever.id_map), cases, {})
    subject_name, *other_names = rankers
    metric, baseline_name = list_type.metric or HIT_RATE, other_names[-1]
    differences = {
        name: compute_paired_difference(
            metric, ranks[subject_name], ranks[name], cases.session_indices, cases.weights
        )
        for name in other_names
    }
    baseline_key = baseline_name.replace(" ", "_")
    logged_metrics = {name: metrics[subject_name][name] for name in _LOGGED_METRICS}
    logged_metrics[f"{baseline_key}.{metric}"] = metrics[baseline_name][metric]
    logged_metrics |= flatten_difference(baseline_key, differences[baseline_name])
    return EvaluationReport(
        evaluated=True,
        verdict="",
        cases=len(cases),
        rankers=metrics,
        best_baseline=baseline_name,
        differences=differences,
        vector_differences={},
        metrics=logged_metrics | {"test_cases": len(cases)},
    )
