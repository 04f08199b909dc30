"""Scores the candidate and a reference on the cases of a comparison plan."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from trailvec.data.cases import Cases
from trailvec.data.corpus import Corpus
from trailvec.data.memory import release_memory
from trailvec.data.ordering import hash_sessions, order_for_evaluation, select_sessions_since
from trailvec.data.ragged import BoolArray, FloatArray
from trailvec.evaluation.metrics import (
    HIT_RATE,
    NDCG,
    compute_case_metrics,
    compute_paired_difference,
    estimate_standard_error,
)
from trailvec.evaluation.relations.cases import build_relation_list_type
from trailvec.evaluation.splits import ListType, get_list_types, map_corpus_to_model, sample_period_cases
from trailvec.evaluation.validation import compute_target_ranks
from trailvec.gate import thresholds
from trailvec.gate.list_statistics import mask_recommendable_items
from trailvec.gate.plans import (
    ComparisonPlan,
    plan_final_model_comparisons,
    plan_holdout_comparisons,
    retains_learned_scores,
)
from trailvec.gate.results import ListVariant, MetricComparison
from trailvec.gate.versions import VersionPair
from trailvec.model import Model
from trailvec.ranking.config import RankerConfig
from trailvec.settings import Settings

MAX_SHARED_TABLE_BYTES = 2**27
"""Up to this size of a vector table, the variants of a list type share a model's derived tables. A larger
model derives them for each variant, so that only one model's are in memory at a time."""
_ALL_VARIANTS: tuple[ListVariant, ...] = (
    "deployed",
    "new_items",
    "vectors",
    "similar",
    "substitute",
    "complement",
)


def compare_ranking(
    pair: VersionPair, settings: Settings, run_all_plans: bool
) -> list[list[MetricComparison]]:
    """Return the comparisons of each plan that has enough cases, the most reliable plan first.

    Args:
        pair: The candidate and one reference.
        settings: The run's settings. At most MAX_GATE_CASES cases are drawn for each plan.
        run_all_plans: If false, only the first such plan is run.
    """
    release_memory()
    case_limit = thresholds.REDUCED_GATE_CASES if retains_learned_scores(pair) else thresholds.MAX_GATE_CASES
    settings = settings.model_copy(update={"max_cases": min(settings.max_cases, case_limit)})
    plan_results = []
    for plan in plan_holdout_comparisons(pair, settings):
        if comparisons := run_plan(plan, pair, settings, _ALL_VARIANTS):
            plan_results.append(comparisons)
        if plan_results and not run_all_plans:
            return plan_results
    variants = _ALL_VARIANTS
    if plan_results:
        variants = ("deployed",)
        model = pair.candidate.model
        inferred_count = len(model.retriever.id_map) - len(model.vocabulary)
        affordable_count = thresholds.MAX_NEW_ITEM_PAIRS // max(inferred_count, 1)
        max_cases = min(settings.max_cases, max(affordable_count, thresholds.REDUCED_GATE_CASES))
        settings = settings.model_copy(update={"max_cases": max_cases})
    for plan in plan_final_model_comparisons(pair, settings):
        if comparisons := run_plan(plan, pair, settings, variants):
            return [*plan_results, comparisons]
    return plan_results


def run_plan(
    plan: ComparisonPlan, pair: VersionPair, settings: Settings, variants: Collection[ListVariant]
) -> list[MetricComparison]:
    """Return the hit rate and NDCG of each variant that applies and has at least MIN_GATE_CASES cases.

    Args:
        plan: The two models, and the sessions from which cases are drawn.
        pair: The versions that the models belong to.
        settings: The run's settings. Each list type uses up to `max_cases` queries.
        variants: The list variants to compare.
    """
    corpus = select_sessions_since(plan.corpus, settings.resolved_task, plan.since)
    if not corpus.session_count:
        return []
    corpus = order_for_evaluation(corpus, settings.resolved_task, settings.seed)
    # Targets that the user's rules hide are excluded. The list audit bounds how much those rules may hide.
    item_map = map_corpus_to_model(pair.candidate.model, corpus)
    is_allowed = (item_map < 0) | mask_recommendable_items(pair.candidate.model)[item_map]
    comparisons: list[MetricComparison] = []
    previous_list_name = None
    for list_type, comparable_variants in _iter_comparable_variants(pair, settings):
        selected = [variant for variant in comparable_variants if variant in variants]
        if not selected:
            continue
        cases = _sample_cases(plan, corpus, list_type, is_allowed, settings)
        if len(cases) < thresholds.MIN_GATE_CASES:
            continue
        # Identical sessions form one independent unit, since they may have been logged repeatedly.
        cases = replace(cases, session_indices=hash_sessions(corpus, cases.session_indices))
        scorer = CaseScorer(list_type, corpus, cases, settings.thread_count)
        if list_type.name != previous_list_name:  # New copies free the tables of the previous list type.
            previous_list_name = list_type.name
            plan = replace(
                plan,
                candidate_model=replace(plan.candidate_model),
                reference_model=replace(plan.reference_model),
            )
        for variant in selected:
            comparisons += _compare_variant(variant, plan, pair, scorer)
    return comparisons


class CaseScorer:
    """Ranks one set of cases with different models.

    Args:
        list_type: The type of list that the cases query.
        corpus: The corpus whose item indices the cases use.
        cases: The queries and their targets.
        thread_count: The number of threads for ranking.
    """

    def __init__(self, list_type: ListType, corpus: Corpus, cases: Cases, thread_count: int) -> None:
        self.list_type, self.corpus, self.cases, self.thread_count = list_type, corpus, cases, thread_count

    def rank_targets(self, model: Model, ranker: RankerConfig) -> FloatArray:
        """Return each target's rank in the list that `model` builds with `ranker`, or inf. Shape (cases,)."""
        release_memory()
        if model.input_vectors.nbytes > MAX_SHARED_TABLE_BYTES:
            model = replace(model)  # The copy's cached search tables are freed when this call returns.
        return compute_target_ranks(model, self.list_type, ranker, self.corpus, self.cases, self.thread_count)

    def rank_variant(self, model: Model, variant: ListVariant) -> FloatArray:
        """Return the result of `rank_targets` for the ranker with which `model` builds `variant`."""
        if self.list_type.relation:
            return self.rank_targets(model, model.retriever.get_ranker("similar", relation=variant))
        rankers = model.rankers[self.list_type.name]
        return self.rank_targets(model, rankers.vectors if variant == "vectors" else rankers.deployed)

    def compare_ranks(
        self, metric: str, ranks: FloatArray, other_ranks: FloatArray
    ) -> tuple[float, float, float]:
        """Return the mean `metric` of `ranks` and of `other_ranks`, and the paired standard error."""
        sessions, weights = self.cases.session_indices, self.cases.weights
        difference = compute_paired_difference(metric, ranks, other_ranks, sessions, weights)
        other_mean = float(np.average(compute_case_metrics(other_ranks)[metric], weights=weights))
        return other_mean + difference.difference, other_mean, estimate_standard_error(difference)


def _iter_comparable_variants(
    pair: VersionPair, settings: Settings
) -> Iterator[tuple[ListType, list[ListVariant]]]:
    """Yield each list type with its variants in which the two versions are comparable."""
    recommend, similar = get_list_types(settings)
    report = pair.candidate.model.metadata.report
    if not report.evaluated:  # It has no ranker, only its vectors.
        yield recommend, ["vectors"]
        return
    # Vectors of two tasks serve different purposes.
    has_same_task = pair.reference.model.metadata.task == settings.task
    yield recommend, ["deployed", "vectors"] if has_same_task else ["deployed"]
    if report.leads_with_new_items:
        # It keeps the whole case limit, which is small already.
        yield replace(recommend, exclude_seen=True), ["new_items"]
    if has_same_task:
        yield similar, ["similar"]
    models = [pair.candidate.model, pair.reference.model]
    yield build_relation_list_type("substitute", models, settings), ["substitute"]
    # Without product types, these cases include substitutes, on which a worse model can score better.
    if pair.candidate.model.retriever.content.product_types.has_types:
        yield build_relation_list_type("complement", models, settings), ["complement"]


def _sample_cases(
    plan: ComparisonPlan, corpus: Corpus, list_type: ListType, is_allowed: BoolArray, settings: Settings
) -> Cases:
    """Return the plan's cases whose target `is_allowed` and whose session the plan does not exclude."""
    sampling_settings = settings
    if plan.excluded_hashes is not None:
        # Sessions are excluded after sampling, which must not take a small max_cases below MIN_GATE_CASES.
        max_cases = max(settings.max_cases, thresholds.MAX_GATE_CASES)
        sampling_settings = settings.model_copy(update={"max_cases": max_cases})
    cases = sample_period_cases(corpus, sampling_settings, list_type, plan.since, is_dense=plan.is_dense)
    cases = cases.filter_cases(is_allowed[cases.targets])
    if plan.excluded_hashes is not None and len(cases):
        target_sessions = np.searchsorted(corpus.offsets, cases.target_positions, "right") - 1
        cases = cases.filter_cases(~np.isin(hash_sessions(corpus, target_sessions), plan.excluded_hashes))
    return cases.take_first_queries(settings.max_cases)


def _compare_variant(
    variant: ListVariant, plan: ComparisonPlan, pair: VersionPair, scorer: CaseScorer
) -> Iterator[MetricComparison]:
    reference_ranks = scorer.rank_variant(plan.reference_model, variant)
    # Vectors that are no better than popularity only track its weight, so beside a ranker they are ignored.
    is_secondary = variant == "vectors" and pair.candidate.model.metadata.report.evaluated
    if is_secondary and not _is_better_than_popularity(reference_ranks, plan.reference_model, scorer):
        return
    candidate_ranks = scorer.rank_variant(plan.candidate_model, variant)
    for metric in (HIT_RATE, NDCG):
        candidate_value, reference_value, standard_error = scorer.compare_ranks(
            metric, candidate_ranks, reference_ranks
        )
        yield MetricComparison(
            list_variant=variant,
            metric=metric,
            candidate_value=candidate_value,
            reference_value=reference_value,
            standard_error=standard_error,
            case_count=len(scorer.cases),
            reference_name=pair.reference.name,
            case_description=plan.case_description,
            exposure=plan.exposure,
        )


def _is_better_than_popularity(ranks: FloatArray, model: Model, scorer: CaseScorer) -> bool:
    """Return whether `ranks` have a significantly higher NDCG than `model`'s popularity baseline, if any."""
    popularity_ranker = model.rankers[scorer.list_type.name].baselines.get("popularity")
    if popularity_ranker is None:
        return True
    popularity_ranks = scorer.rank_targets(model, popularity_ranker)
    ndcg, popularity_ndcg, standard_error = scorer.compare_ranks(NDCG, ranks, popularity_ranks)
    return ndcg - popularity_ndcg > thresholds.Z_SCORE * standard_error
