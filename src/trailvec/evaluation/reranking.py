"""Evaluates `rank` on held-out sessions, against a caller who orders the same candidates by popularity.

A log does not say what a page showed, so a case's candidates are its target and a uniform sample of the
eligible items, as if a category were a random subset of the catalogue. Sampling by popularity would reduce
the baseline to chance.
"""

from dataclasses import replace

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.queries import Queries
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.evaluation.metrics import MRR, find_target_ranks
from trailvec.evaluation.order_comparison import compare_orders
from trailvec.evaluation.splits import get_list_types, map_corpus_to_model, sample_period_cases
from trailvec.evaluation.trending import with_trending_sales
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport
from trailvec.model.reranking import rank_candidate_indices
from trailvec.ranking.filters import Filters
from trailvec.ranking.trending import ALL_TIME_SALES
from trailvec.settings import Settings

MAX_CASES = 1000
CANDIDATE_COUNT = 100
"""With MAX_CASES, the evaluation scores as many candidates as about 500 cases of `recommend` do."""


def evaluate_reranking(model: Model, corpus: Corpus, settings: Settings, since: int) -> EvaluationReport:
    """Return how high the model and two orders by popularity rank a target that is new to its query.

    Args:
        model: The model, trained on events before `since`.
        corpus: The sessions, as `order_for_evaluation` returns them.
        settings: The run's settings.
        since: The start of the test period.
    """
    list_type, _ = get_list_types(settings)
    sampling_settings = settings.model_copy(update={"max_cases": min(settings.max_cases, MAX_CASES)})
    cases = sample_period_cases(corpus, sampling_settings, replace(list_type, exclude_seen=True), since)
    cases = cases.remap_items(map_corpus_to_model(model, corpus))
    rng = np.random.default_rng(settings.seed)
    known_cases = np.flatnonzero((cases.targets >= 0) & ~cases.is_repeat)
    cases = cases.take_cases(np.sort(rng.permutation(known_cases)[:MAX_CASES]))
    candidates = _sample_candidates(model, cases.targets, rng)

    def rank_targets(ranking_model: Model, queries: Queries) -> FloatArray:
        ranked_lists = rank_candidate_indices(
            ranking_model.retriever, queries, candidates, Filters(), threads=settings.thread_count
        )
        return find_target_ranks(ranked_lists.item_indices, cases.targets)

    empty_queries = Queries(RaggedArray(np.empty(0, np.int64), np.zeros(len(cases) + 1, np.int64)))
    ranks = {
        "model": rank_targets(model, cases.queries.take_queries(cases.query_indices)),
        "popularity": rank_targets(with_trending_sales(model, ALL_TIME_SALES), empty_queries),
        "recent_popularity": rank_targets(model, empty_queries),
    }
    return compare_orders(ranks, MRR, cases.session_indices, cases.weights)


def _sample_candidates(model: Model, targets: IntArray, rng: np.random.Generator) -> RaggedArray:
    """Return CANDIDATE_COUNT item indices for each target: itself, and a sample with replacement."""
    eligible_mask = model.retriever.eligibility.mask_eligible_items(Filters(), apply_automatic_rules=True)
    population = len(model.retriever.id_map) if eligible_mask is None else np.flatnonzero(eligible_mask)
    item_indices = rng.choice(population, (len(targets), CANDIDATE_COUNT))
    item_indices[:, 0] = targets
    return RaggedArray(item_indices.ravel(), np.arange(len(targets) + 1) * CANDIDATE_COUNT)
